"""darts's TiDE and N-HiTS, on all channels jointly or as one global model of single channels."""

import logging
from datetime import timedelta

import numpy as np
import optuna
from darts import TimeSeries
from darts.models import NHiTSModel, TiDEModel

from benchmarks.peers.tuning import Rollout
from l96exp import Task
from l96exp.arrays import Array

FIRST_TRIALS = [
    {"network": network, "joint": joint, "window": 24, "chunk": 30, "width": 128, "rate": 2e-3}
    for joint in (False, True)
    for network in ("N-HiTS", "TiDE")
]
_SAMPLES, _FITS = 100_000, 6
_QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}

logging.disable(logging.WARNING)


def fit(trial: optuna.Trial, task: Task, budget_seconds: float) -> Rollout:
    """Each fit gets a sixth of the budget."""
    network, joint = trial.suggest_categorical("network", ["N-HiTS", "TiDE"]), task.train.shape[1] == 1
    joint = joint or trial.suggest_categorical("joint", [False, True])
    window, width = trial.suggest_int("window", 4, 64, log=True), trial.suggest_int("width", 64, 256, log=True)
    shared = {
        "input_chunk_length": window,
        "output_chunk_length": trial.suggest_int("chunk", 5, 60, log=True),
        "optimizer_kwargs": {"lr": trial.suggest_float("rate", 3e-4, 5e-3, log=True)},
        "dropout": 0.0,
        "batch_size": 128,
        "n_epochs": 10_000,
        "random_state": trial.number,
        "pl_trainer_kwargs": _QUIET | {"max_time": timedelta(seconds=budget_seconds / _FITS)},
    }
    model = TiDEModel(hidden_size=width, **shared) if network == "TiDE" else NHiTSModel(layer_widths=width, **shared)

    def to_time_series(runs: Array) -> list[TimeSeries]:
        runs = runs if joint else runs.transpose(0, 2, 1).reshape(-1, runs.shape[1], 1)
        return [TimeSeries.from_values(run.astype(np.float32)) for run in runs]

    def rollout(history: Array, steps: int) -> Array:
        forecasts = model.predict(steps, to_time_series(history[:, -window:]), batch_size=1024)
        values = np.array([forecast.values() for forecast in forecasts], float)
        return values if joint else values.reshape(len(history), -1, steps).transpose(0, 2, 1)

    model.fit(to_time_series(task.train[None, :_SAMPLES]))
    return rollout
