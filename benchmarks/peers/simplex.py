"""pyEDM's simplex projection: a weighted mean of what followed the nearest delay vectors."""

from typing import Any

import numpy as np
import optuna
import pyEDM

from benchmarks.peers.edm import build_edm_rollout
from benchmarks.peers.tuning import Rollout
from l96exp import Task
from l96exp.arrays import Array

FIRST_TRIALS = [
    {"joint": True, "delays": 3, "spacing": 2, "neighbors": 1, "rounds": 2},
    {"joint": False, "delays": 10, "spacing": 2, "neighbors": 1, "rounds": 1},
    {"joint": False, "delays": 20, "spacing": 1, "neighbors": 5, "rounds": 1},
]
VALIDATION_ORIGINS = 40


def fit(trial: optuna.Trial, task: Task, budget_seconds: float) -> Rollout:
    """The weights are those of Sugihara and May (1990)."""

    def compute_weighted_mean(result: Any, _vectors: Array, _neighbors: Array, get_targets: Array) -> Array:
        distances = result.knn_distances
        weights = np.exp(-distances / np.maximum(distances.min(axis=1, keepdims=True), 1e-6))[..., None]
        return (weights * get_targets).sum(axis=1) / weights.sum(axis=1)

    return build_edm_rollout(trial, task, pyEDM.Simplex, compute_weighted_mean)
