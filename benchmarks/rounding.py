"""Valid time from rounded histories: one fit of each network, and a linear autoregression for each rounding.

Usage: python -m benchmarks.rounding [SEED ...]. The table has the median over the seeds, for Lorenz 96 at s = 4.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.harness import print_table
from l96exp.arrays import Array, subsample_evenly
from l96exp.data.precision import round_to_float32
from l96exp.data.simulated import simulate_dataset
from l96exp.data.windows import Segment
from l96exp.fitting import build_reference_task, fit_forecaster
from l96exp.models.base import TrainingCallback, compute_forecast_errors
from l96exp.models.common.autoregression import ORDERS, Autoregression
from l96exp.models.delay_net import DelayNet
from l96exp.models.lstm import Lstm
from l96exp.parameters.groups import Simulation
from l96exp.valid_time import count_valid_steps

SEEDS = (101, 102, 103)
DECIMALS = (15, 10, 8, 7, 6, 5, 4, 3, 2, 1)
STARTS, HORIZON = 500, 200


def measure_valid_times(seed: int) -> Iterator[dict[str, object]]:
    """Yield one row for float32, and one for each number of decimals."""
    data = simulate_dataset(Simulation(s=4, data_seed=seed))
    assert data.lyapunov
    lyapunov_step, leads = data.lyapunov * data.dt, data.decorrelation_steps
    networks = {
        model.name: fit_forecaster(data, model, None, leads, seed, TrainingCallback()) for model in (DelayNet(), Lstm())
    }
    mean, scale = networks["lstm"].mean, networks["lstm"].scale
    window = max(ORDERS[-1], networks["lstm"].window)
    starts = subsample_evenly(data.test.find_origins(window, HORIZON), STARTS)
    history, truth = data.test.get_inputs(starts, window), data.test.get_targets(starts, HORIZON)

    def compute_valid_time(forecast: Array) -> float:
        return float(count_valid_steps(compute_forecast_errors(forecast, truth, scale)).mean()) * lyapunov_step

    def round_values(values: Array, decimals: int | None) -> Array:
        return round_to_float32(values, mean, scale) if decimals is None else values.round(decimals)

    def prepare_segment(segment: Segment, decimals: int | None) -> Segment:
        """Round and standardize a segment. Like every model, the autoregression gets at most float32 precision."""
        return segment.transform(lambda values: (round_values(round_values(values, decimals), None) - mean) / scale)

    task = build_reference_task(data, leads, ORDERS[-1])
    for decimals in (None, *DECIMALS):
        training, validation = (prepare_segment(segment, decimals) for segment in (data.training, data.validation))
        linear = Autoregression.fit_best_order(replace(task, training_segment=training, validation_segment=validation))
        rounded_history = round_values(history, decimals)
        yield {
            "history": "float32" if decimals is None else f"{decimals} decimals",
            **{
                name: compute_valid_time(network.rollout(rounded_history, HORIZON))
                for name, network in networks.items()
            },
            "autoregression": compute_valid_time(
                mean + scale * linear.rollout((rounded_history - mean) / scale, HORIZON)
            ),
        }


if __name__ == "__main__":
    with threadpool_limits(1):
        rows = pd.DataFrame(row for seed in map(int, sys.argv[1:] or SEEDS) for row in measure_valid_times(seed))
    print_table(rows.groupby("history", sort=False).median().reset_index())
