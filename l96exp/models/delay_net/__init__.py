"""`delay_net`: linear forecasts from whitened delay vectors, each corrected by a small residual network.

The multi-step network predicts many leads directly, and usually provides the point forecast. The one-step network
predicts a Gaussian for the next row. Its samples represent the effect of the unobserved variables, so it generates the
long rollouts. A ring's sites share both networks. Every history is first denoised by a Wiener filter.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from l96exp.arrays import Array
from l96exp.models.base import FittedModel, LossAxes, Model, Task, TrainingCallback, WindowRange, unpack
from l96exp.models.common.channel_grouping import MAX_INPUTS, ChannelGrouping
from l96exp.models.common.default_windows import estimate_window, get_default_max_window, get_window_for_sparsity
from l96exp.models.common.parameters import Examples, Reach, TrainSteps, Width
from l96exp.models.delay_net.network_config import build_multi_step_config

# From docs/results/default.csv: the geometric centre of the plateau at s = 1, and the best window for s = 2 to 8.
_WINDOWS = (3, 22)
_MAX_DEFAULT_INPUTS = MAX_INPUTS // 4  # bounds the cost of the default window and search range


class DelayNet(Model):
    """Two small networks that correct linear forecasts. Unset parameters are derived from the data."""

    name = "delay_net"
    version = 2
    requirements = ("tensorflow",)
    loss_axes = {
        "": LossAxes("optimiser step", "one-step network: negative log likelihood"),
        "leap_": LossAxes("optimiser step", "multi-step network: error of the scaled residual"),
    }

    examples: Examples = None
    reach: Reach = None
    width: Width = None
    train_steps: TrainSteps = None
    jitter: float = Field(
        3e-3, ge=1e-14, le=1, description="Noise added to the one-step network's training data, in standard deviations"
    )
    leap_jitter: float = Field(
        1e-8, ge=1e-14, le=1, description="Noise added to every training history of the multi-step network"
    )

    def resolve_parameters(self, task: Task) -> dict[str, Any]:
        grouping = ChannelGrouping.from_task(task, self.reach)
        config = build_multi_step_config(task, grouping, self.examples, self.width, self.train_steps)
        resolved = {"examples": config.example_count, "width": config.width, "train_steps": config.step_count}
        return self.get_parameters() | resolved | {"reach": grouping.stencil_radius}

    def get_window_range(self, task: Task) -> WindowRange:
        inputs_per_row = ChannelGrouping.from_task(task, self.reach).count_inputs(1)
        max_window = min(get_default_max_window(task), max(1, _MAX_DEFAULT_INPUTS // inputs_per_row))
        default = max(_WINDOWS[0], get_window_for_sparsity(_WINDOWS, task)) if task.ring else estimate_window(task)
        return WindowRange(min(default, max_window), 1, max_window)

    def require_suitable(self, task: Task) -> None:
        super().require_suitable(task)
        ChannelGrouping.from_task(task, self.reach).validate_input_count(task.window)

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> FittedModel:
        from l96exp.models.delay_net.fitting import fit_delay_net

        self.require_suitable(task)
        grouping = ChannelGrouping.from_task(task, self.reach)
        config = build_multi_step_config(task, grouping, self.examples, self.width, self.train_steps)
        return fit_delay_net(task, grouping, config, self.jitter, self.leap_jitter, seed, monitor)

    def refit(self, fitted: Any, task: Task, seed: int, monitor: TrainingCallback) -> FittedModel:
        return self.fit(task.hold_out_earliest_rows(), seed, monitor)

    def load(self, state: Mapping[str, Array], version: int) -> FittedModel:
        from l96exp.models.delay_net.fitted import DelayNetFit
        from l96exp.models.delay_net.migration import migrate_version_1

        return unpack(DelayNetFit, migrate_version_1(state) if version == 1 else state)


MODEL = DelayNet
