"""Twenty series whose memory is known: does a default search find it? Usage: python -m benchmarks.memory OUT.csv [SEED]

A method is correct if it gives the true memory or up to 15% more. The peers are the order of an autoregression by AIC,
false nearest neighbours, and pyEDM's `EmbedDimension` if it is installed. Rows that OUT.csv already holds are kept.
"""

import importlib.util
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial import KDTree

import l96exp
from benchmarks.harness import print_table
from l96exp.arrays import Array

MAX_LAG = 250  # the longest lag that the peers consider
type Recurrence = Callable[[Array], float]  # the next value from the past, in which past[-k] lies k steps back


def build_autoregression(weights: dict[int, float]) -> Recurrence:
    """Return an autoregression with these weights by lag."""
    return lambda past: sum(weight * past[-lag] for lag, weight in weights.items())


def build_logistic_map(lag: int) -> Recurrence:
    """Return the logistic map with the delay `lag`."""
    return lambda past: 3.9 * np.clip(past[-lag], 0.001, 0.999) * (1 - np.clip(past[-lag], 0.001, 0.999))


def build_mackey_glass(delay: int) -> Recurrence:
    """Return the Mackey-Glass equation, in Euler steps of one time unit."""
    return lambda past: 0.9 * past[-1] + 0.2 * past[-delay] / (1 + past[-delay] ** 10)


def build_ikeda_map(delay: int) -> Recurrence:
    """Return the Ikeda delay map."""
    return lambda past: 0.3 * past[-1] + 2.5 * np.sin(past[-delay])


# By name: the memory, the recurrence, the rows, and the standard deviation of the noise that drives it.
SERIES: dict[str, tuple[int, Recurrence, int, float]] = {
    "AR(2)": (2, build_autoregression({1: 1.7, 2: -0.95}), 500, 1),
    "AR(5)": (5, build_autoregression({1: 0.1, 5: 0.85}), 2000, 1),
    "AR(7)": (7, build_autoregression({1: 0.2, 7: 0.7}), 20_000, 1),
    "AR(12)": (12, build_autoregression({2: -0.1, 12: 0.8}), 1000, 1),
    "AR(30)": (30, build_autoregression({1: 0.3, 30: -0.65}), 5000, 1),
    "AR(75)": (75, build_autoregression({1: 0.2, 75: 0.75}), 4000, 1),
    "AR(200)": (200, build_autoregression({1: 0.15, 200: 0.8}), 10_000, 1),
    "Henon": (2, lambda past: 1 - 1.4 * past[-1] ** 2 + 0.3 * past[-2], 500, 0),
    "Henon, lag 4": (4, lambda past: 1.76 - past[-3] ** 2 - 0.1 * past[-4], 2000, 0),
    "Lozi, noisy": (2, lambda past: 1 - 1.6 * abs(past[-1]) + 0.4 * past[-2], 2000, 0.005),
    "logistic, lag 9": (9, build_logistic_map(9), 1000, 0),
    "logistic, lag 25, noisy": (25, build_logistic_map(25), 3000, 0.01),
    "logistic, lag 120": (120, build_logistic_map(120), 6000, 0),
    "threshold, lag 16": (16, lambda past: 0.2 * past[-1] + (2 if past[-16] < 0 else -2) + 0.2 * past[-16], 3000, 0.7),
    "square, lag 50": (50, lambda past: 0.2 * past[-1] + 3 * np.cos(past[-50]), 5000, 0.3),
    "Ikeda, lag 20": (20, build_ikeda_map(20), 3000, 0),
    "Ikeda, lag 60, noisy": (60, build_ikeda_map(60), 8000, 0.1),
    "Mackey-Glass, 17": (17, build_mackey_glass(17), 3000, 0.002),
    "Mackey-Glass, 50": (50, build_mackey_glass(50), 5000, 0),
    "Mackey-Glass, 150": (150, build_mackey_glass(150), 10_000, 0),
}


def simulate_series(recurrence: Recurrence, rows: int, noise: float, rng: np.random.Generator) -> Array:
    """Return `rows` values after a spin-up."""
    values = np.concatenate([rng.uniform(0.2, 0.6, MAX_LAG), np.empty(rows + 5000)])
    for row in range(MAX_LAG, len(values)):
        values[row] = recurrence(values[row - MAX_LAG : row]) + noise * rng.normal()
    return values[-rows:]


def estimate_by_search(series: Array) -> float:
    """Return the window that `search` recommends with default settings."""
    return l96exp.search(data=series, track=False).metrics.get("recommended_t_l", 0)


def estimate_by_aic(series: Array) -> float:
    """Return the order of the autoregression with the lowest AIC, from statsmodels' partial autocorrelations."""
    from statsmodels.tsa.stattools import pacf

    partial = pacf(series, min(MAX_LAG, len(series) // 4), method="ldb")[1:]
    return 1 + int(np.argmin(len(series) * np.cumsum(np.log(1 - partial**2)) + 2 * np.arange(len(partial))))


def estimate_by_false_neighbours(series: Array) -> float:
    """Return the first dimension with under 1% false nearest neighbours, or else that with the fewest."""
    false_fractions, values = {}, series[:3000]
    for dimension in np.unique(np.geomspace(1, min(MAX_LAG, len(values) // 4), 60).round().astype(int)):
        points, following = sliding_window_view(values[:-1], dimension), values[dimension:]
        distances, nearest = (item[:, 1] for item in KDTree(points).query(points[::5], 2))
        next_distances = np.abs(following[::5] - following[nearest])
        false_fractions[dimension] = np.mean(
            (next_distances > 10 * distances) | (np.hypot(next_distances, distances) > 2 * values.std())
        )
        if false_fractions[dimension] < 0.01:
            break
    return min(false_fractions, key=false_fractions.__getitem__)


def estimate_by_embed_dimension(series: Array) -> float:
    """Return the dimension at which pyEDM's simplex forecasts best, up to 60."""
    import pyEDM

    rows = min(len(series), 2000)
    frame = pd.DataFrame({"time": np.arange(rows), "x": series[:rows]})
    splits = {"lib": [1, rows // 2], "pred": [rows // 2 + 1, rows]}
    skill = pyEDM.EmbedDimension(
        dataFrame=frame, columns="x", target="x", maxE=60, numProcess=1, showPlot=False, **splits
    )
    return skill["E"][skill["rho"].idxmax()]


def main(output_path: str, seed: str = "101") -> None:
    """Evaluate each method on each series, saving the table after each row."""
    methods = {"l96exp": estimate_by_search, "AIC": estimate_by_aic, "false neighbours": estimate_by_false_neighbours}
    methods |= {"EmbedDimension": estimate_by_embed_dimension} if importlib.util.find_spec("pyEDM") else {}
    rows = pd.read_csv(output_path).to_dict("records") if Path(output_path).exists() else []
    for index, (name, (memory, recurrence, length, noise)) in enumerate(SERIES.items()):
        series = simulate_series(recurrence, length, noise, np.random.default_rng([int(seed), index]))
        for method in (
            method for method in methods if not any((r["series"], r["method"]) == (name, method) for r in rows)
        ):
            start_time, estimate = time.perf_counter(), int(methods[method](series))
            row = {"series": name, "rows": length, "memory": memory, "method": method, "estimate": estimate}
            rows.append(
                row | {"correct": memory <= estimate <= 1.15 * memory, "seconds": time.perf_counter() - start_time}
            )
            pd.DataFrame(rows).to_csv(output_path, index=False, float_format="%.2g")
    table = pd.DataFrame(rows)
    print_table(table.pivot(index=["series", "memory"], columns="method", values="estimate").reset_index())
    print_table(table.groupby("method")[["correct", "seconds"]].sum().reset_index())


if __name__ == "__main__":
    main(*sys.argv[1:])
