"""Naive forecasts, which serve both as baselines and as candidates of `auto`."""

from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import Task, compute_forecast_errors

_MAX_ORIGINS = 500  # bounds the cost of comparing seasonal periods


@dataclass(frozen=True)
class SeasonalNaive:
    """The forecast that repeats the last `window` rows. With `window=1` it is persistence."""

    window: int

    @classmethod
    def fit(cls, task: Task) -> SeasonalNaive | None:
        """Return the forecast for the period in `task.cycles` with the lowest validation error, or None if empty."""
        segment = task.validation_segment

        def compute_error(model: SeasonalNaive) -> float:
            origins = segment.sample_origins(model.window, task.leads, _MAX_ORIGINS, np.random.default_rng(0))
            forecast = model.rollout(segment.get_inputs(origins, model.window)[..., task.targets], task.leads)
            return compute_forecast_errors(forecast, segment.get_targets(origins, task.leads)[..., task.targets]).mean()

        return min(map(cls, task.cycles), key=compute_error, default=None)

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """Forecast as `FittedModel.rollout` specifies. `rng` is ignored."""
        return history[:, -self.window :][:, np.arange(steps) % self.window]


@dataclass(frozen=True)
class Climatology:
    """The forecast that equals `mean`, of shape (channels,), at every lead."""

    mean: Array
    window = 1

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """Forecast as `FittedModel.rollout` specifies, as a read-only view. `rng` is ignored."""
        return np.broadcast_to(self.mean, (len(history), steps, len(self.mean)))


PERSISTENCE = SeasonalNaive(1)
