"""Amazon's Chronos-Bolt (small), a pretrained forecaster. It sees each channel's history, and is not fitted."""

import numpy as np
import optuna
import torch
from chronos import BaseChronosPipeline

from benchmarks.peers.tuning import Rollout
from l96exp import Task
from l96exp.arrays import Array

MAX_TRIALS = 0
_BATCH = 32
_pipeline = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-small", device_map="cpu")
torch.set_num_threads(1)


def fit(trial: optuna.Trial, task: Task, budget_seconds: float) -> Rollout:
    """The median forecast. The model gives 64 leads at a time, and is fed them back for more."""
    median = _pipeline.quantiles.index(0.5)

    def rollout(history: Array, steps: int) -> Array:
        starts, window, channels = history.shape
        path = torch.tensor(history.transpose(0, 2, 1).reshape(-1, window), dtype=torch.float32)
        while path.shape[1] < window + steps:
            ahead = [_pipeline.predict(batch)[:, median] for batch in path.split(_BATCH)]
            path = torch.hstack([path, torch.vstack(ahead)])
        return np.array(path[:, window : window + steps].tolist()).reshape(starts, channels, steps).transpose(0, 2, 1)

    return rollout
