"""reservoirpy's ridge readout on any of its feature nodes, with our bounds on what is fed back."""

from typing import Any

import numpy as np
from reservoirpy.nodes import Ridge

from benchmarks.peers.tuning import Rollout
from l96exp.arrays import Array
from l96exp.models.base import compute_feedback_bounds


def build_readout_rollout(features: Any, train: Array, warm_up: int, ridge: float, noise: float) -> Rollout:
    """Predict the change to the next sample, as reservoirpy's NVAR example does. `noise` is added to the inputs."""
    inputs = train + noise * np.random.default_rng(0).normal(size=train.shape)
    readout = Ridge(ridge).fit(features.run(inputs[:-1])[warm_up:], (train[1:] - inputs[:-1])[warm_up:])
    low, high = compute_feedback_bounds(train, shared=False)

    def forecast_single(history: Array, steps: int) -> list[Array]:
        features.reset()
        features.run(history[-warm_up - 1 : -1])
        trajectory = [history[-1]]
        for _ in range(steps):
            trajectory.append(np.clip(trajectory[-1] + readout.step(features.step(trajectory[-1])), low, high))
        return trajectory[1:]

    return lambda history, steps: np.array([forecast_single(single, steps) for single in history])
