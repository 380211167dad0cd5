"""reservoirpy's next-generation reservoir: all products of two delayed values."""

import optuna
from reservoirpy.nodes import NVAR

from benchmarks.peers.readout import build_readout_rollout
from benchmarks.peers.tuning import Rollout
from l96exp import Task

FIRST_TRIALS = [{"delay": 2, "strides": 1, "ridge": 1e-4, "noise": 1e-7}]
_SAMPLES, _MAX_INPUTS, _MAX_DELAY = 20_000, 120, 24  # 120 inputs give 7,400 features


def fit(trial: optuna.Trial, task: Task, budget_seconds: float) -> Rollout:
    """The number of features bounds the delay."""
    delay = trial.suggest_int("delay", 2, min(_MAX_DELAY, _MAX_INPUTS // task.train.shape[1]), log=True)
    strides = trial.suggest_int("strides", 1, 4, log=True)
    ridge, noise = trial.suggest_float("ridge", 1e-8, 100, log=True), trial.suggest_float("noise", 1e-7, 0.1, log=True)
    return build_readout_rollout(NVAR(delay, 2, strides), task.train[:_SAMPLES], delay * strides, ridge, noise)
