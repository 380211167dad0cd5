"""Usage: python -m benchmarks.hidden_state [windows | coefficients]

`windows`: the valid time of `hidden_state` from 100 starts, and that of the same smoother initialized at the truth.
`coefficients`: how often moment matching gives the true coefficients, to within 5% of the largest.
"""

import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.harness import build_benchmark_config, print_table
from l96exp.arrays import Array
from l96exp.assimilation.extended_kalman_smoother import SmootherOutput, SmoothingProblem
from l96exp.data.windows import Segment
from l96exp.evaluation.backtest import Backtest
from l96exp.evaluation.scores import compute_scores
from l96exp.fitting import fit_forecaster
from l96exp.models.base import TrainingCallback
from l96exp.models.hidden_state.estimator import StateEstimator
from l96exp.models.hidden_state.moment_matching import match_moments
from l96exp.models.hidden_state.ring_model import RingModel
from l96exp.models.hidden_state.vector_field import CONSTANT_FACTOR, TERMS, convert_units, integrate_ring

type Terms = dict[tuple[int, int], float]  # coefficients by row of `TERMS`

FIRST_SEED = 101
# The parameters, the windows, and the number of seeds.
CASES: list[tuple[dict[str, Any], tuple[int, ...], int]] = [
    ({"s": 2, "noise": 0.01}, (20,), 3),
    ({"s": 4, "noise": 0.01}, (60, 120), 3),
    ({"s": 6, "noise": 0.01}, (120,), 3),
    ({"s": 8, "noise": 0.01}, (240,), 3),
    ({"s": 2, "system": "two_scale"}, (160,), 1),
]
FORCING, DAMPING = (CONSTANT_FACTOR, CONSTANT_FACTOR), (2, CONSTANT_FACTOR)
LORENZ_96: Terms = {FORCING: 8.0, DAMPING: -1, (1, 3): 1, (0, 1): -1}
# The terms, the ring size, and the sparsities.
VECTOR_FIELDS: dict[str, tuple[Terms, int, tuple[int, ...]]] = {
    "Lorenz 96": (LORENZ_96, 40, (4, 8)),
    "reversed advection": ({FORCING: 8.0, DAMPING: -1, (1, 3): 1, (3, 4): -1}, 40, (8,)),
    "N = 35, F = 12": (LORENZ_96 | {FORCING: 12.0}, 35, (7,)),
    "one more pair": (LORENZ_96 | {(2, 3): 0.3, (1, 1): -0.3}, 40, (8,)),
}


@dataclass(frozen=True, kw_only=True)
class OracleEstimator(StateEstimator):
    """An estimator that is initialized at the true states. It locates a history by its last sample."""

    observations: Array
    true_states: Array

    def smooth_with_restarts(self, problem: SmoothingProblem, history: Array) -> SmootherOutput:
        last = int(np.abs(self.observations - history[-1]).sum(axis=1).argmin())
        nodes = self.true_states[last - self.model.shooting_interval * np.arange(len(problem.prior_means))[::-1]]
        return self.anneal(problem, nodes, self.convergence_std)


def measure_valid_times(case: dict[str, Any], windows: tuple[int, ...], seed: int) -> list[dict[str, Any]]:
    """Return a row for each window, from one fit to independent data. `seconds` is the fit's processor time."""
    parameters = {"model": "hidden_state", "seed": seed, "data_seed": seed, "starts": 100} | case
    config = build_benchmark_config(**parameters)
    evaluator = config.evaluation.build_evaluator(dataset := config.source.load_dataset(), "test")
    evaluator.long_run, start_time = None, time.process_time()
    forecaster: Any = fit_forecaster(dataset, config.model, windows[0], evaluator.leads, seed, TrainingCallback())
    seconds = time.process_time() - start_time
    truth = build_benchmark_config(**parameters | {"s": 1, "noise": 0}).source.load_evaluation_splits()
    observations, states = (
        (split.values - forecaster.mean[0]) / forecaster.scale[0] for split in (dataset.test, truth.test)
    )
    oracle = OracleEstimator(*vars(forecaster.fitted.estimator).values(), observations=observations, true_states=states)
    fits = {"valid_time": forecaster.fitted, "oracle": replace(forecaster.fitted, estimator=oracle)}
    rows = []
    for window in windows:
        row = {"case": str(case), "t_l": window, "seed": seed, "seconds": seconds}
        for name, fitted in fits.items():
            backtest = Backtest(dataset.test, [(0, replace(forecaster, fitted=fitted, window=window))])
            metrics = compute_scores(backtest, evaluator, seed).metrics
            row |= {name: metrics["valid_time"], "linear": metrics["ar_valid_time"]}
        rows.append(row)
    return rows


def measure_coefficient_error(terms: Terms, ring_size: int, s: int, seed: int) -> float:
    """Return the largest error of a coefficient over the largest coefficient, from 400,000 samples with 1% noise."""
    coefficients, rng = np.array([terms.get(tuple(term), 0.0) for term in TERMS]), np.random.default_rng(seed)
    sites = np.arange(0, ring_size, s)
    series = integrate_ring(rng.normal(size=(1, ring_size)), coefficients, 0.01, 1, 402_000, sites)[0, 2000:]
    expected = convert_units(coefficients, -series.mean() / series.std(), 1 / series.std(), 1.0)
    observations = (series - series.mean()) / series.std() + 0.01 * rng.normal(size=series.shape)
    ring = RingModel(np.zeros(len(TERMS)), sites, ring_size, 0.01, 0.01)
    match = match_moments(Segment.from_values(observations), ring, seed)
    return float(np.abs(match[0] - expected).max() / np.abs(expected).max()) if match else np.inf


def print_valid_times() -> None:
    """Print every seed's row and the means, for each case."""
    for case, windows, seed_count in CASES:
        seeds = range(FIRST_SEED, FIRST_SEED + seed_count)
        table = pd.DataFrame([row for seed in seeds for row in measure_valid_times(case, windows, seed)])
        print_table(table)
        print_table(table.groupby(["case", "t_l"]).mean().drop(columns="seed").reset_index())


def print_coefficient_errors(seed_count: int = 3) -> None:
    """Print the number of seeds with an error below 5%, and the largest error."""
    for name, (terms, ring_size, sparsities) in VECTOR_FIELDS.items():
        rows = []
        for s in sparsities:
            errors = np.array(
                [measure_coefficient_error(terms, ring_size, s, FIRST_SEED + k) for k in range(seed_count)]
            )
            rows.append({"equation": name, "s": s, f"of {seed_count}": (errors < 0.05).sum(), "worst": errors.max()})
        print_table(rows)


if __name__ == "__main__":
    threadpool_limits(1)
    parts = {"windows": print_valid_times, "coefficients": print_coefficient_errors}
    for part in sys.argv[1:] or parts:
        parts[part]()
