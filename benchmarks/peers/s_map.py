"""pyEDM's S-map: a linear regression around each delay vector, in which near examples weigh most."""

import functools
from typing import Any

import numpy as np
import optuna
import pyEDM

from benchmarks.peers.edm import build_edm_rollout
from benchmarks.peers.tuning import Rollout
from l96exp import Task
from l96exp.arrays import Array

FIRST_TRIALS = [
    {"joint": True, "delays": 1, "spacing": 1, "neighbors": 4, "rounds": 6, "theta": 3},
    {"joint": True, "delays": 5, "spacing": 2, "neighbors": 4, "rounds": 6, "theta": 3},
    {"joint": False, "delays": 12, "spacing": 2, "neighbors": 25, "rounds": 1, "theta": 1},
]


def fit(trial: optuna.Trial, task: Task, budget_seconds: float) -> Rollout:
    """`theta` says how local the regression is (Sugihara 1994)."""
    theta = trial.suggest_float("theta", 0.1, 12, log=True)

    def fit_local_regression(result: Any, vectors: Array, neighbors: Array, get_targets: Array) -> Array:
        distances = result.knn_distances
        weights = np.exp(-(theta / distances.mean(axis=1, keepdims=True)) * distances)[..., None]
        systems = zip(weights * np.insert(neighbors, 0, 1, axis=2), weights * get_targets)
        coefficients = np.array([np.linalg.lstsq(*system)[0] for system in systems])
        return np.vecmat(np.insert(vectors, 0, 1, axis=1), coefficients)

    return build_edm_rollout(trial, task, functools.partial(pyEDM.SMap, theta=theta), fit_local_regression)
