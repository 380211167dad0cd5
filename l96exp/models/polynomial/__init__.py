"""`polynomial`: ridge regression of the next increment on all monomials of the history."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.models.base import FittedModel, LossAxes, Model, Task, TrainingCallback, WindowRange, unpack
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.common.default_windows import get_default_max_window
from l96exp.models.common.parameters import Examples, Reach

# Cost limits: the QR decomposition takes examples * features² operations.
_DEFAULT_EXAMPLES, _MAX_FEATURES = 20_000, 3000
_MAX_DEFAULT_FEATURES = 1000  # for the default window and search range
_DEFAULT_RING_WINDOW, _DEFAULT_WINDOW = 4, 8  # heuristics that keep the default fit small


class Polynomial(Model):
    """A polynomial of the history, shared by a ring's sites. It takes 20,000 examples by default."""

    name = "polynomial"
    version = 2
    loss_axes = {"": LossAxes("ridge candidate, weakest first", "error (standard deviations)", True)}

    examples: Examples = None
    reach: Reach = None
    degree: int = Field(2, ge=1, le=12, description="Degree of the polynomial")

    def resolve_parameters(self, task: Task) -> dict[str, Any]:
        return {
            "examples": self.examples or _DEFAULT_EXAMPLES,
            "reach": ChannelGrouping.from_task(task, self.reach).stencil_radius,
            "degree": self.degree,
        }

    def get_window_range(self, task: Task) -> WindowRange:
        grouping, windows = ChannelGrouping.from_task(task, self.reach), range(1, get_default_max_window(task) + 1)
        max_window = max(
            (window for window in windows if self._count_features(grouping, window) <= _MAX_DEFAULT_FEATURES), default=1
        )
        return WindowRange(min(_DEFAULT_RING_WINDOW if task.ring else _DEFAULT_WINDOW, max_window), 1, max_window)

    def require_suitable(self, task: Task) -> None:
        super().require_suitable(task)
        grouping = ChannelGrouping.from_task(task, self.reach)
        if (count := self._count_features(grouping, task.window)) > _MAX_FEATURES:
            raise UserError(
                f"polynomial takes at most {_MAX_FEATURES:,} features; degree={self.degree} in "
                f"{grouping.count_inputs(task.window):,} inputs (t_l={task.window}) gives {count:,}. "
                "Lower t_l, degree or reach, or use fewer columns."
            )

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> FittedModel:
        from l96exp.models.polynomial.regression import PolynomialFit

        self.require_suitable(task)
        return PolynomialFit.fit(
            task,
            ChannelGrouping.from_task(task, self.reach),
            self.degree,
            self.examples or _DEFAULT_EXAMPLES,
            seed,
            monitor,
        )

    def refit(self, fitted: Any, task: Task, seed: int, monitor: TrainingCallback) -> FittedModel:
        return fitted.refit(task, self.examples or _DEFAULT_EXAMPLES, seed)

    def load(self, state: Mapping[str, Array], version: int) -> FittedModel:
        from l96exp.models.polynomial.regression import PolynomialFit

        return unpack(PolynomialFit, state)

    def _count_features(self, grouping: ChannelGrouping, window: int) -> int:
        return math.comb(grouping.count_inputs(window) + self.degree, self.degree)


MODEL = Polynomial
