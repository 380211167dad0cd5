"""Usage: python -m benchmarks.intervals DATA_DIRECTORY [NAME ...]

Coverage and mean interval score of the default model's 90% prediction interval. The model is trained on the first 85%
of the rows, and forecasts from origins in the rest. A NAME is a key of `GENERATORS` or `FILE_HORIZONS` (default: all).
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import l96exp
from benchmarks.harness import print_table
from l96exp.arrays import Array
from l96exp.io import expand_paths, read_data
from l96exp.parameters.reader_options import ReaderOptions

MISCOVERAGE = 0.1
TRAINING_FRACTION = 0.85
ORIGIN_COUNT = 100
ROW_COUNT, HORIZON, SEEDS = 600, 12, range(100, 104)  # of the generated series
FILE_HORIZONS = {"wind.data": 8, "elnino.dat": 12, "santafe_laser.npy": 20, "taylor.csv": 48, "ETTh1.csv": 96}


def filter_noise(noise: Array) -> Array:
    """Return the AR(1) process with coefficient 0.7 that `noise` drives."""
    return lfilter([1], [1, -0.7], noise)


# Each maps the row indices and standard normal noise, shape (3, n_rows), to one or more series.
GENERATORS: dict[str, Callable[[Array, Array], list[Array]]] = {
    "growth": lambda t, noise: [100 * np.exp(4 * t / len(t)) * (1 + 0.02 * noise[0])],
    "geometric_walk": lambda t, noise: [100 * np.exp(np.cumsum(0.002 + 0.03 * noise[0]))],
    "rising_noise": lambda t, noise: [filter_noise(noise[0] * np.exp(3 * t / len(t)))],
    "noise_step_up": lambda t, noise: [filter_noise(noise[0] * np.where(t > 0.75 * len(t), 4, 1))],
    "noise_step_down": lambda t, noise: [filter_noise(noise[0] * np.where(t > 0.75 * len(t), 0.25, 1))],
    "daytime_noise": lambda t, noise: [10 * np.sin(2 * np.pi * t / 24) + noise[0] * np.where(t % 24 < 12, 2, 0.3)],
    "panel": lambda t, noise: [
        size * (1 + 0.2 * np.sin(2 * np.pi * t / 7) + 0.03 * row) for size, row in zip((10, 300, 10_000), noise)
    ],
}


def generate_series(name: str, seed: int, row_count: int = ROW_COUNT) -> list[Array]:
    """Return the series of one of `GENERATORS`, each of shape (row_count, 1)."""
    noise = np.random.default_rng(seed).normal(size=(3, row_count))
    return [values[:, None] for values in GENERATORS[name](np.arange(row_count), noise)]


def score_intervals(series: Sequence[Array], horizon: int, **parameters: Any) -> Array:
    """Train one model on the first rows of all series, and score its intervals on the other rows.

    Args:
        series: Arrays of equal shape (n_rows, n_channels).
        horizon: The number of scored leads.
        **parameters: Passed to `l96exp.train`.

    Returns:
        For each series, the coverage and the mean interval score (Gneiting and Raftery 2007) in standard deviations of
        its training rows: shape (n_series, 2).
    """
    split = int(TRAINING_FRACTION * len(series[0]))
    model = l96exp.train(data=[values[:split] for values in series], track=False, **parameters).model
    assert model
    origins = np.unique(np.linspace(split, len(series[0]) - horizon, ORIGIN_COUNT).astype(int))
    results = []
    for values in series:
        histories = values.astype(np.float32).astype(float)
        quantiles = np.array([model.predict(histories[:origin], horizon, True)[1] for origin in origins])
        lower, upper, targets = quantiles[:, 0], quantiles[:, -1], values[origins[:, None] + np.arange(horizon)]
        excess = np.maximum(lower - targets, 0) + np.maximum(targets - upper, 0)
        scores = (upper - lower + 2 / MISCOVERAGE * excess) / values[:split].std(axis=0)
        results.append([np.mean(excess == 0), scores.mean()])
    return np.array(results)


def read_file(path: Path) -> Array:
    """Return a file's values, with each missing cell replaced by the nearest earlier value, or else the next."""
    values = read_data(expand_paths(str(path), Path.cwd()), ReaderOptions()).series[0].values
    return pd.DataFrame(values).ffill().bfill().to_numpy()


def run_benchmark(data_directory: Path, name: str) -> list[dict[str, object]]:
    """Return one table row for each series of a file or a generator; the latter is averaged over `SEEDS`."""
    if name in FILE_HORIZONS:
        results = score_intervals([read_file(data_directory / name)], FILE_HORIZONS[name])
    else:
        results = np.mean([score_intervals(generate_series(name, seed), HORIZON) for seed in SEEDS], axis=0)
    return [{"data": name, "coverage": coverage, "interval_score": score} for coverage, score in results]


if __name__ == "__main__":
    names = sys.argv[2:] or [*GENERATORS, *FILE_HORIZONS]
    print_table([row for name in names for row in run_benchmark(Path(sys.argv[1]), name)])
