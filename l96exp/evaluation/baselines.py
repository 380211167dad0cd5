"""The baselines that every model is compared with: the naive forecasts, an autoregression and the nearest analogue."""

import functools
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import Task, roll_out_standardized
from l96exp.models.common.analogue import NearestAnalogue
from l96exp.models.common.arx import ExogenousAutoregression
from l96exp.models.common.autoregression import Autoregression, limit_baseline_window
from l96exp.models.common.naive import PERSISTENCE, Climatology, SeasonalNaive

TITLES = {
    "persistence": "persistence",
    "climatology": "climatology",
    "ar": "linear autoregression",
    "seasonal": "repeating the last cycle",
    "analogue": "the nearest analogue",
}
NO_HISTORY_BASELINES = ("persistence", "climatology")  # these read one row at most
_SAMPLING_RIDGE = 1e-3  # damps a nearly exact high-order fit, which noise would otherwise drive to infinity


class Baselines:
    """The baselines of one data set. They take and return values in the data's units.

    Args:
        task: Standardized training and validation rows, on which the order, period and window are selected.
        mean: (channels,) the mean that was subtracted from the rows.
        scale: (channels,) the standard deviation by which they were divided.
        refit_task: More training rows, which may include the validation rows, for the final coefficients.
    """

    def __init__(self, task: Task, mean: Array, scale: Array, refit_task: Task | None = None) -> None:
        self._task, self._refit_task, self._mean, self._scale = limit_baseline_window(task), refit_task, mean, scale
        self._seasonal_naive = SeasonalNaive.fit(task)
        self.seasonal_period = self._seasonal_naive.window if self._seasonal_naive else None
        analogue = NearestAnalogue.fit(task)
        self._analogue = analogue.refit(refit_task) if analogue and refit_task else analogue
        self.window = max(self._task.window, self.seasonal_period or 0, analogue.window if analogue else 0)

    @functools.cached_property
    def autoregression(self) -> Autoregression | ExogenousAutoregression:
        """The least-squares autoregression, with any exogenous inputs, in standardized units."""
        return self._fit_autoregression(ridge=0.0)

    def forecast(self, history: Array, steps: int, future: Array | None = None) -> dict[str, Array]:
        """Return each baseline's forecast (origins, steps, channels) from `history` (origins, window, channels)."""
        forecasts = {
            "persistence": PERSISTENCE.rollout(history, steps),
            "climatology": Climatology(self._mean).rollout(history, steps),
            "ar": self._roll_out_standardized(self.autoregression, history, steps, None, future),
        }
        if self._seasonal_naive:
            forecasts["seasonal"] = self._seasonal_naive.rollout(history, steps)
        if self._analogue:
            forecasts["analogue"] = self._roll_out_standardized(self._analogue, history, steps, None, None)
        return forecasts

    def sample_trajectories(
        self, history: Array, steps: int, rng: np.random.Generator, future: Array | None = None
    ) -> Array:
        """Return a noise-driven autoregression's (origins, steps, channels): the baseline of the long-run metrics."""
        return self._roll_out_standardized(self._fit_autoregression(_SAMPLING_RIDGE), history, steps, rng, future)

    def _fit_autoregression(self, ridge: float) -> Autoregression | ExogenousAutoregression:
        model = (ExogenousAutoregression if self._task.exogenous else Autoregression).fit_best_order(self._task, ridge)
        return model.refit(self._refit_task, ridge) if self._refit_task else model

    def _roll_out_standardized(
        self, model: Any, history: Array, steps: int, rng: np.random.Generator | None, future: Array | None
    ) -> Array:
        return roll_out_standardized(model, history, steps, rng, future, self._task.exogenous, self._mean, self._scale)
