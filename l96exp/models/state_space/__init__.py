"""`state_space`: a latent ODE or map, learned by maximizing the likelihood of an extended Kalman filter."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.models.base import FittedModel, LossAxes, Model, Task, TrainingCallback, WindowRange, unpack
from l96exp.models.state_space.training_data import estimate_time_step

MAX_CHANNELS, MAX_DIMENSION = 6, 8  # a quadratic in 8 variables has 360 coefficients
_WINDOW_TIME = 40  # model time, about six periods, after which the filter's error hardly decreases
_REFIT_SHARE = 0.2  # of the work budget, for continuing the optimization on more rows
_MAX_DEFAULT_WINDOW = 1000  # bounds the cost of a forecast


class StateSpace(Model):
    """Equations for the observed and a few latent variables, with a Kalman filter that estimates the state."""

    name = "state_space"
    version = 2
    accepts_exogenous = True
    loss_axes = {"": LossAxes("work budget spent (%)", "negative log likelihood per value")}

    work_budget: float = Field(
        20.0,
        gt=0,
        le=3600,
        description="Limit of the search for equations, in processor seconds as estimated from operation counts",
    )
    max_dimension: int = Field(
        MAX_DIMENSION, ge=1, le=MAX_DIMENSION, description="Maximum number of state variables, including the channels"
    )

    @property
    def fit_ignores_window(self) -> bool:
        return True

    def get_window_range(self, task: Task) -> WindowRange:
        window = min(_MAX_DEFAULT_WINDOW, round(_WINDOW_TIME / estimate_time_step(task)))
        return WindowRange(window, 1, window)

    def require_suitable(self, task: Task) -> None:
        if (channel_count := task.train.shape[1]) > MAX_CHANNELS:
            raise UserError(
                f"state_space takes at most {MAX_CHANNELS} channels; got {channel_count}. "
                "Select fewer with columns=, or choose another model, such as hidden_state for a ring."
            )
        if channel_count > self.max_dimension:
            raise UserError(
                f"max_dimension must be at least the number of channels, {channel_count}; got {self.max_dimension}."
            )

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> FittedModel:
        from l96exp.models.state_space.fitting import fit_state_space  # imports numba and SciPy

        self.require_suitable(task)
        return fit_state_space(task, self.work_budget, self.max_dimension, seed, monitor)

    def refit(self, fitted: Any, task: Task, seed: int, monitor: TrainingCallback) -> FittedModel:
        from l96exp.models.state_space.fitting import refit_state_space  # imports numba and SciPy

        return refit_state_space(fitted, task, _REFIT_SHARE * self.work_budget, seed)

    def load(self, state: Mapping[str, Array], version: int) -> FittedModel:
        from l96exp.models.state_space.fitted import StateSpaceFit  # imports numba

        defaults = {"estimator.forecast_noise_factor": np.ones(())} if version == 1 else {}
        return unpack(StateSpaceFit, {**defaults, **state})


MODEL = StateSpace
