"""Usage: python -m benchmarks.optimal_filter [speed | ensemble | sites | learned]

`speed`: the processor time of `limit` for s = 1 to 8 on Lorenz 96.
`ensemble`: the linearized filter beside an ensemble Kalman filter with the true equations.
`sites`: `pattern=optimal` beside `pattern=strided`, on trajectories that did not select it.
`learned`: `limit` on 8,000 rows of one variable with 3% noise, beside its result from the true equations.
"""

import os
import sys
import tempfile
import time
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import l96exp
from benchmarks.harness import print_table
from l96exp.arrays import Array
from l96exp.data.simulated import simulate_dataset
from l96exp.experiments.limits import LimitExperiment, build_observation_models
from l96exp.parameters.groups import Simulation

NOISE = 0.01
ENSEMBLE_CASES = [(20, 0.05, 4), (20, 0.1, 4), (20, 0.2, 4), (20, 0.5, 4)]  # n, dt, s


def compute_food_chain_tendency(x: Array) -> Array:
    """Return dx/dt of Hastings and Powell's (1991) food chain, in a time unit of 50 of theirs."""
    grazing, predation = 5 * x[0] / (1 + 3 * x[0]) * x[1], 0.1 * x[1] / (1 + 2 * x[1]) * x[2]
    return 50 * np.array([x[0] * (1 - x[0]) - grazing, grazing - predation - 0.4 * x[1], predation - 0.01 * x[2]])


FOOD_CHAIN = {"system": f"{__file__}:compute_food_chain_tendency", "start": "0.8,0.2,9", "dt": 0.04, "s": 3}
SITE_CASES: list[dict[str, Any]] = [FOOD_CHAIN, {"n": 20, "s": 4}, {"n": 40, "s": 4}]
LEARNED_CASES: list[dict[str, Any]] = [
    {"system": "lorenz63", "dt": 0.04, "s": 3},
    {"system": "rossler", "dt": 0.25, "s": 3},
    FOOD_CHAIN,
]


def print_learned_comparison() -> None:
    """Print the results from the true equations, and then those from the data."""
    for case in LEARNED_CASES:
        l96exp.limit(**case, noise=0.03, track=False)
        simulation = Simulation(**case, noise=0.03, steps=8000, test_steps=2000, data_seed=3)
        l96exp.limit(data=simulate_dataset(simulation).training.values, track=False)


def print_speed() -> None:
    """Print the table of `limit`, and its processor time."""
    start_time = time.process_time()
    l96exp.limit(s="1-8", noise=NOISE, min_valid_steps=240, track=False)
    print(f"{time.process_time() - start_time:.0f} processor seconds")


def print_site_comparison() -> None:
    """Print both patterns' results, and the processor time with an empty cache of sites."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = directory
        for case in SITE_CASES:
            start_time = time.process_time()
            l96exp.limit(**case, pattern="strided,optimal", noise=NOISE, track=False)
            print(f"{time.process_time() - start_time:.0f} processor seconds")


def print_ensemble_comparison() -> None:
    """Print both filters' limits and valid times, whichever of them `limit` would choose."""
    rows = []
    for n, dt, s in ENSEMBLE_CASES:
        simulation = Simulation(n=n, dt=dt, s=s, noise=NOISE)
        experiment, (observation,) = LimitExperiment.from_simulation(simulation), build_observation_models(simulation)
        linearized = experiment.add_linearized_curves([experiment.run_linearized_filter(observation)])[0]
        case = {"n": n, "dt": dt, "s": s, "linearization error": experiment.measure_linearization_error(observation)}
        for result in (linearized, experiment.run_ensemble_filter(observation)):
            metrics = result.curve.summarize() if result.curve else {}
            row = {
                "method": result.method,
                "limit": result.limits[1],
                "recovered": np.isfinite(result.recovery_windows).sum(),
            }
            rows.append(
                case | row | {name: value for name, value in metrics.items() if "time" in name or name.endswith("50")}
            )
    print_table(rows)


if __name__ == "__main__":
    threadpool_limits(1)
    parts = {
        "speed": print_speed,
        "ensemble": print_ensemble_comparison,
        "sites": print_site_comparison,
        "learned": print_learned_comparison,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
