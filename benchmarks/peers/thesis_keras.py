"""The thesis's recipe in plain Keras. It has nothing to tune, so the whole budget goes to one fit."""

import time

import numpy as np
import optuna

from benchmarks.peers.tuning import Rollout
from benchmarks.plain_keras import build_multi_step_model, build_one_step_model, build_rollout_function, sample_windows
from l96exp import Task
from l96exp.evaluation.published import BY_SPARSITY

FIRST_TRIALS: list[dict[str, object]] = []
MAX_TRIALS = 1


def fit(trial: optuna.Trial, task: Task, budget_seconds: float) -> Rollout:
    """The weights of the best validation epoch."""
    start_time, channels = time.perf_counter(), task.train.shape[1]
    assert task.ring, "the thesis gives windows only for Lorenz 96"
    window = int(BY_SPARSITY[task.ring // channels]["t_l"])
    train, validation = (
        sample_windows(task.training_segment, window, 0),
        sample_windows(task.validation_segment, window, 1),
    )
    model, best_loss, best = build_multi_step_model(step := build_one_step_model(window, channels)), np.inf, None
    while time.perf_counter() - start_time < budget_seconds:
        (loss,) = model.fit(*train, batch_size=32, validation_data=validation, verbose=0).history["val_loss"]
        if loss < best_loss:
            best_loss, best = loss, step.get_weights()
    step.set_weights(best)
    rollout = build_rollout_function(step)
    return lambda history, steps: rollout(history[:, -window:], steps)
