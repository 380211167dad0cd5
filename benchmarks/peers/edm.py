"""What pyEDM's two methods share.

One call of pyEDM predicts one channel at one lead, though its neighbors and their weights serve for all of them. So
it is called for the first, the same weights are applied to the others, and the first is checked against its answer.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import optuna
import pandas as pd

from benchmarks.peers.library import Projection, TargetLookup, build_library_rollout
from benchmarks.peers.tuning import Rollout
from l96exp import Task
from l96exp.arrays import Array
from l96exp.models.base import compute_feedback_bounds

# From pyEDM's result, the query vectors, and their neighbors' vectors and futures, to the forecasts.
type Combination = Callable[[Any, Array, Array, Array], Array]

_LIBRARY_SIZE = 20_000


def build_edm_rollout(trial: optuna.Trial, task: Task, method: Callable[..., Any], combine: Combination) -> Rollout:
    """The number of neighbors is tuned as a multiple of the least that pyEDM takes: the dimension plus one."""
    multiple = trial.suggest_float("neighbors", 1, 30, log=True)
    low, high = compute_feedback_bounds(task.training_segment.inputs, shared=True)[:, 0]

    def build_projection(library: Array, get_targets: TargetLookup) -> Projection:
        size, names = len(library), [f"x{index}" for index in range(library.shape[1])]
        neighbors = min(round(multiple * (len(names) + 1)), size - 1)
        target = np.concatenate([get_targets(origins)[:, 0] for origins in np.array_split(np.arange(size), 10)])

        def project(vectors: Array) -> Array:
            queries = np.vstack([vectors, vectors[:1]])  # pyEDM needs two rows
            table = pd.DataFrame(np.vstack([library, queries]), columns=names)
            table["target"] = np.append(target, np.zeros(len(queries)))
            rows = {"lib": [1, size], "pred": [size + 1, len(table)], "knn": neighbors}
            result = method(
                table, names, "target", Tp=0, embedded=True, noTime=True, kdWorkers=1, returnObject=True, **rows
            )
            indices = result.knn_neighbors
            forecast = combine(result, queries, library[indices], get_targets(indices))
            if not np.allclose(forecast[:, 0], result.projection, 1e-3, 1e-3):  # as when the neighbors coincide
                raise np.linalg.LinAlgError("The forecast differs from pyEDM's.")
            return np.clip(forecast[:-1], low, high)

        return project

    return build_library_rollout(
        trial, task, _LIBRARY_SIZE, trial.suggest_int("rounds", 1, 16, log=True), build_projection
    )
