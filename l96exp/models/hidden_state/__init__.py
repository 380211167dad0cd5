"""`hidden_state`: system identification and state estimation on a ring.

It assumes a class of equations that contains Lorenz 96, which the other models do not. It is given the ring's size and
the observed sites, and never a hidden value, a true coefficient or the forcing.
"""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset
from l96exp.errors import UserError
from l96exp.models.base import Diagnostics, FittedModel, LossAxes, Model, Task, TrainingCallback, WindowRange, unpack
from l96exp.models.common.default_windows import get_window_for_sparsity
from l96exp.models.common.parameters import TrainSteps

MIN_RING_SIZE, MAX_RING_SIZE = 5, 200  # the stencil's width; a bound on the smoother's cost, which is cubic
# Empirical, for s = 1 to 8 on Lorenz 96: with these, the state estimate converges from nearly every start.
_DEFAULT_WINDOWS = (60, 160, 200, 240, 300, 360, 420, 480)
_DEFAULT_TRAIN_STEPS = (1, 300, 600, 900, 1600, 2200, 2600, 3000)  # by the largest spacing of the observed sites


class HiddenState(Model):
    """A learned equation for a ring, and a smoother that estimates the ring's state from the history."""

    name = "hidden_state"
    version = 5
    assumption = (
        "hidden_state assumes a class of equations (one local quadratic polynomial on a ring) that contains the true "
        "Lorenz 96 equation. The other models assume no equations."
    )
    loss_axes = {
        "": LossAxes("restarts (training), proposals (validation)", "error (standard deviations)", True),
        "guess_": LossAxes("optimizer step", "initializer: negative log likelihood"),
    }

    prior: Literal["auto", "none", "energy"] = Field(
        "auto", description="Whether the search for the equation assumes energy conservation; `auto` tries both"
    )
    restarts: int = Field(1000, ge=1, le=10**6, description="Maximum number of restarts of that search")
    train_steps: TrainSteps = None

    @property
    def fit_ignores_window(self) -> bool:
        return True

    def get_identity(self) -> dict[str, Any]:
        return {name: value for name, value in super().get_identity().items() if value is not None}

    def resolve_parameters(self, task: Task) -> dict[str, Any]:
        spacing = np.diff(task.sites, append=task.sites[0] + (task.ring or 0)).max()
        default = _DEFAULT_TRAIN_STEPS[int(np.clip(spacing, 1, len(_DEFAULT_TRAIN_STEPS))) - 1]
        return self.get_parameters() | {"train_steps": self.train_steps or default}

    def get_window_range(self, task: Task) -> WindowRange:
        default = get_window_for_sparsity(_DEFAULT_WINDOWS, task)
        return WindowRange(default, 1, default)

    def require_suitable(self, task: Task) -> None:
        if task.ring is None or not MIN_RING_SIZE <= task.ring <= MAX_RING_SIZE:
            raise UserError(
                f"hidden_state needs a ring of {MIN_RING_SIZE} to {MAX_RING_SIZE} sites; "
                f"got {task.ring or 'no ring'}. Declare a file's ring with ring=N, or choose another model."
            )

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> FittedModel:
        from l96exp.models.hidden_state.fitting import fit_hidden_state  # imports numba

        self.require_suitable(task)
        train_steps = self.resolve_parameters(task)["train_steps"]
        return fit_hidden_state(task, seed, monitor, prior=self.prior, restarts=self.restarts, train_steps=train_steps)

    def diagnose(self, fitted: Any, dataset: Dataset, window: int, mean: Array, scale: Array) -> Diagnostics:
        return fitted.diagnose(dataset, window, mean[0], scale[0])

    def load(self, state: Mapping[str, Array], version: int) -> FittedModel:
        from l96exp.models.hidden_state.fitted import HiddenStateFit  # imports numba
        from l96exp.models.hidden_state.migration import migrate_filter_fit

        return unpack(HiddenStateFit, state if version >= 3 else migrate_filter_fit(state))


MODEL = HiddenState
