"""The rate of `lstm`'s training loop at s = 4, on the backend and the device in use.

Usage: python -m benchmarks.throughput [BUDGET ...]. The seed is fixed, so the losses compare backends and devices.
"""

import sys
import time
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import measure_warm_seconds, print_table
from l96exp.data.dataset import compute_mean_and_scale
from l96exp.data.simulated import simulate_dataset
from l96exp.models.lstm.budget import build_training_config
from l96exp.models.lstm.training import ModernTrainer
from l96exp.models.task import Task, build_task
from l96exp.parameters.groups import Simulation

EPOCH_STEPS = 100


def measure_matrix_product() -> float:
    """Return the GFLOP/s of a large float32 matrix product on one core."""
    matrix = np.random.default_rng(0).random((2000, 2000), np.float32)
    return 2e-9 * len(matrix) ** 3 / measure_warm_seconds(lambda: matrix @ matrix)


def measure_throughput(task: Task, budget: float) -> dict[str, float]:
    """Time the second of two short epochs, with batch preparation, the optimizer and validation.

    Only the matrix products of the forward and backward passes count as work.
    """
    config = replace(build_training_config(task, budget=budget), epochs=2, train_steps=2 * EPOCH_STEPS)
    trainer = ModernTrainer(task, 0, config)
    trainer.run_epoch()
    start_times = time.process_time(), time.perf_counter()
    trainer.run_epoch()
    processor_seconds, seconds = time.process_time() - start_times[0], time.perf_counter() - start_times[1]
    shapes = trainer.architecture.get_weight_shapes()
    observed_size = sum(rows * columns for rows, columns in shapes.values())
    observation_rows = shapes["gates"][0] - config.width - 1 - trainer.architecture.feedback_size
    free_size = observed_size - observation_rows * (shapes["gates"][1] + shapes["output"][1])
    example_count = EPOCH_STEPS * trainer.config.sequence_count * len(task.sites)
    gigaflop = 6e-9 * example_count * (config.observed_steps * observed_size + config.free_steps * free_size)
    return {
        "budget": budget,
        "ms per step": 1e3 * seconds / EPOCH_STEPS,
        "GFLOP/s": gigaflop / seconds,
        "GFLOP per processor second": gigaflop / processor_seconds,
        "val_loss * 1000": 1e3 * trainer.state["losses"][-1, 1],
    }


if __name__ == "__main__":
    threadpool_limits(1)
    data = simulate_dataset(Simulation(s=4, noise=0.01, steps=200_000))
    task = build_task(data, data.training, 1, 1, *compute_mean_and_scale(data.training.values, shared=True))
    ceiling = {"matrix product": measure_matrix_product()}
    print_table([measure_throughput(task, float(budget)) | ceiling for budget in sys.argv[1:] or ["1"]])
