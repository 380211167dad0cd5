"""Usage: python -m benchmarks.train_speed. The speed of `train` through each interface, and of the thesis's recipe."""

import sys
import time

import numpy as np

from benchmarks.harness import (
    PROJECT,
    enter_temporary_directory,
    measure_plain_keras,
    measure_process,
    measure_warm_seconds,
    print_table,
)
from l96exp.data.simulated import simulate_dataset
from l96exp.models.lstm import Lstm
from l96exp.models.lstm.thesis_network import ThesisFit
from l96exp.models.lstm.thesis_training import ThesisTrainer
from l96exp.models.task import build_task
from l96exp.parameters.groups import Simulation

COMMANDS: dict[str, list[object]] = {
    "CLI, smoke": ["l96exp", "train", "--s", 4, "--preset", "smoke"],
    "mlflow run": ["mlflow", "run", PROJECT, "-e", "train", "-P", "s=4"],
    "CLI": ["l96exp", "train", "--s", 4],
    "Python": [sys.executable, "-c", "import l96exp; l96exp.train(s=4)"],
}


def measure_thesis_recipe(plain: dict[str, float]) -> list[dict[str, object]]:
    """Time the thesis recipe against plain Keras, with the same sizes and mathematics."""
    data = simulate_dataset(Simulation(s=4, steps=100_000))
    task = build_task(data, data.training, 19, data.decorrelation_steps, np.zeros(1), np.ones(1))
    settings = {
        name: value
        for name, value in Lstm(recipe="thesis").resolve_parameters(task).items()
        if name not in ("recipe", "budget", "train_steps")
    }
    trainer = ThesisTrainer(task, seed=0, **settings)
    timings = {"epoch": measure_warm_seconds(trainer.run_epoch)}
    model, start_time = ThesisFit(trainer.state["best"], trainer.width, 1, 1, ""), time.perf_counter()
    model.rollout(data.test.values[None, :19], 50_000)  # compilation counts
    timings["rollout_step"] = (time.perf_counter() - start_time) / 50_000
    return [
        {"lstm": key, "seconds": timings[key], "plain": plain[key], "speed-up": plain[key] / timings[key]}
        for key in timings
    ]


if __name__ == "__main__":
    plain, rows = measure_plain_keras(), []
    for name, command in COMMANDS.items():
        with enter_temporary_directory():
            rows.append(
                {"train s=4": name} | (cost := measure_process(*command)) | {"epochs": cost["seconds"] / plain["epoch"]}
            )
    for table in (rows, measure_thesis_recipe(plain)):
        print_table(table)
