"""Forecasting from a library of delay vectors, shared by the nearest analogue and by pyEDM's methods."""

import math
from collections.abc import Callable

import numpy as np
import optuna

from benchmarks.peers.tuning import Rollout
from l96exp import Task
from l96exp.arrays import Array

type TargetLookup = Callable[
    [Array], Array
]  # for indices into the library, the values that followed, along a last axis
type Projection = Callable[[Array], Array]  # from delay vectors to the values that are expected to follow

_MAX_DELAYS, _MAX_COORDINATES = 24, 64


def build_library_rollout(
    trial: optuna.Trial, task: Task, size: int, block_count: int, method: Callable[[Array, TargetLookup], Projection]
) -> Rollout:
    """Build a rollout that applies `method` to a library of the latest `size` examples.

    The leads are covered in `block_count` blocks, each fed back. Channels are embedded jointly, or separately with one
    shared library.
    """
    rows, channels = task.train.shape
    joint = channels == 1 or trial.suggest_categorical("joint", [True, False])
    width = channels if joint else 1
    delays = min(trial.suggest_int("delays", 1, _MAX_DELAYS, log=True), task.window, _MAX_COORDINATES // width)
    longest_spacing = max(2, task.leads // 4)
    spacing = min(trial.suggest_int("spacing", 1, longest_spacing, log=True), task.window // delays)
    lags, block_length = -1 - spacing * np.arange(delays), math.ceil(task.leads / block_count)

    series, origins = (
        task.training_segment.inputs,
        task.training_segment.find_origins(-lags[-1], block_length)[-size * width // channels :],
    )
    if not joint:
        series, origins = series.T.reshape(-1, 1), (origins + rows * np.arange(channels)[:, None]).ravel()
    project = method(
        series[origins[:, None] + lags].reshape(len(origins), -1),
        lambda indices: series[origins[indices][..., None] + np.arange(block_length)].reshape(*indices.shape, -1),
    )

    def rollout(history: Array, steps: int) -> Array:
        trajectory = history if joint else history.transpose(0, 2, 1).reshape(-1, history.shape[1], 1)
        for _ in range(math.ceil(steps / block_length)):
            predicted = project(trajectory[:, lags].reshape(len(trajectory), -1)).reshape(
                len(trajectory), block_length, width
            )
            trajectory = np.hstack([trajectory, predicted])
        trajectory = trajectory[:, history.shape[1] :][:, :steps]
        return trajectory if joint else trajectory.reshape(len(history), channels, steps).transpose(0, 2, 1)

    return rollout
