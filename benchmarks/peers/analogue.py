"""Lorenz's method of analogues: find the most similar history in the past, and copy what followed it."""

import optuna
from scipy.spatial import KDTree

from benchmarks.peers.library import Projection, TargetLookup, build_library_rollout
from benchmarks.peers.tuning import Rollout
from l96exp import Task
from l96exp.arrays import Array

FIRST_TRIALS = [{"joint": True, "delays": 4, "spacing": 2}, {"joint": False, "delays": 16, "spacing": 2}]
MAX_TRIALS, VALIDATION_ORIGINS = 25, 50
_LIBRARY_SIZE = 200_000


def fit(trial: optuna.Trial, task: Task, budget_seconds: float) -> Rollout:
    """Only the delay vector is tuned."""

    def build_projection(library: Array, get_targets: TargetLookup) -> Projection:
        tree = KDTree(library, balanced_tree=False)
        return lambda vectors: get_targets(tree.query(vectors)[1])

    return build_library_rollout(trial, task, _LIBRARY_SIZE, 1, build_projection)
