"""The linear autoregression with exogenous inputs (ARX): the linear baseline of a driven series."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.autoregression import Autoregression
from l96exp.models.common.exogenous import add_lead_channels, roll_out_with_inputs
from l96exp.models.task import Task

_MIN_RIDGE = 1e-6  # above float32's rounding error; a lagged lead channel duplicates its input exactly


@dataclass(frozen=True)
class ExogenousAutoregression:
    """An `Autoregression` of the channels and the inputs' lead channels, with the same methods."""

    autoregression: Autoregression
    exogenous: tuple[int, ...]

    @property
    def order(self) -> int:
        """The number of lags."""
        return self.autoregression.order

    window = order

    @classmethod
    def fit_best_order(cls, task: Task, ridge: float = 0.0) -> ExogenousAutoregression:
        """Select the order by the one-step validation error, the only one that needs no forecast of the inputs."""
        one_step_task = replace(add_lead_channels(task), leads=1)
        return cls(Autoregression.fit_best_order(one_step_task, max(ridge, _MIN_RIDGE)), task.exogenous)

    def refit(self, task: Task, ridge: float = 0.0, excluded: Sequence[int] = (0, 0)) -> ExogenousAutoregression:
        """As `Autoregression.refit`."""
        refitted = self.autoregression.refit(add_lead_channels(task), max(ridge, _MIN_RIDGE), excluded)
        return replace(self, autoregression=refitted)

    def rollout(
        self, history: Array, steps: int, rng: np.random.Generator | None = None, future: Array | None = None
    ) -> Array:
        """Forecast as `FittedModel.rollout` specifies."""
        assert future is not None
        return roll_out_with_inputs(
            lambda window: self.autoregression.rollout(window, 1, rng),
            history[:, -self.order :],
            future[:, :steps],
            self.exogenous,
        )
