"""Usage: python -m benchmarks.ctf DATA_DIRECTORY

The twelve scores of the Common Task Framework's Lorenz set, for `state_space` with its defaults, through `forecast`,
`simulate` and `estimate_state`. DATA_DIRECTORY holds `ctf_lorenz/`, the framework's public development files.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.io import loadmat

from benchmarks.harness import print_table
from benchmarks.state_space import train_model
from l96exp.arrays import Array
from l96exp.forecaster import Forecaster

SHORT_ROWS, LONG_ROWS, BIN_COUNT = 20, 500, 41
# By training file: each score's number, its kind, and the number of its test file. The framework also offers series at
# three other parameter values for the last two, which are not used.
PROBLEMS = {
    1: ((1, "short", 1), (2, "long", 1)),
    2: ((3, "denoising", 2), (4, "long", 3)),
    3: ((5, "denoising", 4), (6, "long", 5)),
    4: ((7, "short", 6), (8, "long", 6)),
    5: ((9, "short", 7), (10, "long", 7)),
    9: ((11, "short", 8),),
    10: ((12, "short", 9),),
}


def load_matrix(path: Path) -> Array:
    """Return a file's only array as (rows, 3), rounded to float32."""
    (values,) = (value for name, value in loadmat(path).items() if not name.startswith("__"))
    return (values if values.shape[1] == 3 else values.T).astype(np.float32).astype(float)


def compute_norm_score(truth: Array, prediction: Array) -> float:
    """Return 100 times one minus the relative error in the matrix 2-norm."""
    return float(100 * (1 - np.linalg.norm(truth - prediction, 2) / np.linalg.norm(truth, 2)))


def compute_histogram_score(truth: Array, prediction: Array) -> float:
    """Return 100 times one minus the mean L1 distance between the channels' histograms."""
    distances = []
    for pair in zip(truth.T, prediction.T):
        expected, actual = (np.histogram(values, BIN_COUNT, (np.min(pair), np.max(pair)))[0] for values in pair)
        distances.append(np.abs(expected - actual).sum() / len(truth))
    return float(100 * (1 - np.mean(distances)))


def compute_score(model: Forecaster, kind: str, history: Array, truth: Array) -> float:
    """Return one score before clipping."""
    if kind == "denoising":
        return compute_norm_score(truth, model.estimate_state(history)[list(model.channels)].to_numpy())
    if kind == "short":
        return compute_norm_score(truth[:SHORT_ROWS], model.forecast(history, SHORT_ROWS, bands=False).to_numpy())
    return compute_histogram_score(truth[-LONG_ROWS:], model.simulate(history, len(truth)).to_numpy()[-LONG_ROWS:])


def measure_scores(directory: Path) -> Iterator[dict[str, object]]:
    """Yield a row for each score, with the processor seconds of its training."""
    for number, scores in PROBLEMS.items():
        history, start_time = load_matrix(directory / f"X{number}train.mat"), time.process_time()
        model, seconds = train_model(history), time.process_time() - start_time
        for index, kind, test_number in scores:
            score = compute_score(model, kind, history, load_matrix(directory / f"X{test_number}test.mat"))
            yield {"score": f"E{index}", "kind": kind, "value": np.clip(score, -100, 100), "seconds": seconds}


if __name__ == "__main__":
    rows = list(measure_scores(Path(sys.argv[1]) / "ctf_lorenz"))
    print_table([*rows, {"score": "mean", "value": np.mean([row["value"] for row in rows])}])
