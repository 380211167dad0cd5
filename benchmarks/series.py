"""Usage: python -m benchmarks.series DATA_DIRECTORY [TASK ...]

The default model beyond Lorenz 96, through the public interface and with no parameter chosen for a task.
DATA_DIRECTORY holds the published files. A TASK is a key of `ROWS` (default: all). Develop on `dysts_train`.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import l96exp
from benchmarks.harness import print_table
from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.evaluation.baselines import TITLES

type Figures = Iterator[tuple[str, float]]

WORST_SMAPE = 200.0  # scored for a series that is refused
SIMULATIONS: dict[str, dict[str, Any]] = {
    "Lorenz 63": {"system": "lorenz63"},
    "Lorenz 63, x alone": {"system": "lorenz63", "s": 3},
    "Mackey-Glass": {"system": "mackey_glass"},
    "Lorenz 63, x alone, 1% noise": {"system": "lorenz63", "s": 3, "noise": 0.01},
    "Kuramoto-Sivashinsky, s = 4": {"system": "kuramoto_sivashinsky", "s": 4},
}
train: Callable[..., Any] = functools.partial(l96exp.train, track=False)


def forecast_series(series: Array, horizon: int) -> Array:
    """Train the default model on `series` (rows,), and return its forecast (horizon,) of the following rows."""
    return train(data=series).model.forecast(series, horizon=horizon)["x0"].to_numpy()


def measure_dysts(directory: Path, part: str, every: int = 1) -> Figures:
    """Gilpin (2021): train on ten periods of every `every`th of 131 chaotic systems, and forecast the next two."""
    for points in (15, 100):
        scores, seconds = [], []
        with np.load(directory / "dysts2021" / f"{part}_{points}.npz") as systems:
            for name in systems.files[::every]:
                history, truth = np.split(systems[name][: 12 * points - 1], [10 * points])
                start_time = time.process_time()
                try:
                    forecast = forecast_series(history, len(truth))
                    scores.append(200 * np.mean(np.abs(truth - forecast) / (np.abs(truth) + np.abs(forecast))))
                except UserError:
                    scores.append(WORST_SMAPE)
                seconds.append(time.process_time() - start_time)
        scores = list(np.nan_to_num(scores, nan=WORST_SMAPE))
        yield f"dysts {part}, {points} points a period: median sMAPE", float(np.median(scores))
        yield "  mean sMAPE", float(np.mean(scores))
        yield "  median processor seconds for a system", float(np.median(seconds))


def measure_simulations(_: Path) -> Figures:
    """Valid times, in Lyapunov times."""
    for name, parameters in SIMULATIONS.items():
        start_time = time.process_time()
        metrics = train(**parameters).metrics
        yield f"{name}: valid time", metrics["valid_time"]
        yield "  histogram difference over its floor", metrics["hist_diff_mean"] / metrics["floor_hist_diff_mean"]
        yield "  processor seconds", time.process_time() - start_time


def measure_laser(directory: Path) -> Figures:
    """Set A of the Santa Fe competition, whose entrants saw 1,000 values and forecast the next 100."""
    metrics = train(data=str(directory / "santafe_laser.npy"), leads=20, starts=100).metrics
    yield "Laser: valid steps", metrics["valid_steps"]
    yield "  histogram difference", metrics["hist_diff_mean"]
    history, truth = np.split(np.load(directory / "santafe_laser.npy").ravel()[:1100].astype(float), [1000])
    yield "  the competition: error over variance", np.mean((forecast_series(history, 100) - truth) ** 2) / truth.var()


def measure_electricity(directory: Path) -> Figures:
    """Half-hourly demand, a day ahead."""
    metrics = train(data=str(directory / "taylor.csv"), leads=48).metrics
    yield "taylor.csv: error over last week's", metrics["forecast_error"] / metrics["seasonal_forecast_error"]


def measure_electricity_by_lead(directory: Path) -> Figures:
    """Half-hourly demand at each lead up to a week, from every origin in the last 15% of the rows."""
    values, week = pd.read_csv(directory / "taylor.csv").to_numpy(np.float32), 336
    test_start = int(0.85 * len(values))
    model, origins = train(data=values[:test_start]).model, np.arange(test_start, len(values) - week + 1)[:, None]
    truth, last_week = values[origins + np.arange(week)], values[origins + np.arange(-week, 0)]
    forecast = model.rollout(values[origins + np.arange(-model.window, 0)], week)
    ratios = np.abs(forecast - truth).mean(axis=0) / np.abs(last_week - truth).mean(axis=0)
    yield "taylor.csv, leads 1 to 336: largest error over last week's", ratios.max()
    yield "  mean over the leads", ratios.mean()
    yield "  leads that are worse", np.sum(ratios > 1)


def measure_transformer(directory: Path) -> Figures:
    """ETTh1 as it is usually scored: 96 leads from every row of the test months, in training standard deviations."""
    table = pd.read_csv(directory / "ETTh1.csv", index_col=0, parse_dates=True)
    training_end, validation_end, test_end, leads = 8640, 11_520, 14_400, 96
    model, values = train(data=table[:validation_end], leads=leads).model, table.to_numpy()
    origins = np.arange(validation_end, test_end - leads + 1)[:, None]
    errors = model.rollout(values[origins + np.arange(-model.window, 0)], leads) - values[origins + np.arange(leads)]
    yield "ETTh1.csv: mean squared error", np.mean(np.square(errors / values[:training_end].std(axis=0)))


def measure_weather(directory: Path) -> Figures:
    """Noisy series, in which little can be gained over a linear autoregression."""
    for name in ("wind.data", "elnino.dat"):
        metrics = train(data=str(directory / name)).metrics
        baseline_error = min(metrics.get(f"{baseline}_forecast_error", np.inf) for baseline in TITLES)
        yield f"{name}: error over the best baseline's", metrics["forecast_error"] / baseline_error


def measure_coupled_maps(_: Path) -> Figures:
    """The two coupled logistic maps of Sugihara and others (Science 2012)."""
    rows = [(0.31, 0.57)]
    for _step in range(499):
        x, y = rows[-1]
        rows.append((x * (3.8 - 3.8 * x - 0.02 * y), y * (3.5 - 3.5 * y - 0.1 * x)))
    yield "Coupled maps: one-step error", train(data=np.array(rows), leads=1).metrics["forecast_error"]


ROWS: dict[str, Callable[[Path], Figures]] = {
    "dysts_train": functools.partial(measure_dysts, part="train"),
    "dysts_test": functools.partial(measure_dysts, part="test"),
    "simulations": measure_simulations,
    "laser": measure_laser,
    "electricity": measure_electricity,
    "electricity_by_lead": measure_electricity_by_lead,
    "transformer": measure_transformer,
    "weather": measure_weather,
    "coupled_maps": measure_coupled_maps,
}

if __name__ == "__main__":
    for task_name in sys.argv[2:] or ROWS:
        print_table([{"task": label, "result": value} for label, value in ROWS[task_name](Path(sys.argv[1]))])
