"""The size and training budget of each network. The defaults are heuristics that bound a fit to about half a minute."""

import math
from dataclasses import dataclass, replace

import numpy as np

from l96exp.models.base import Task
from l96exp.models.common.channel_grouping import ChannelGrouping

# The channel shift: after each hidden layer but the first, a ring's site takes each quarter of its activations from the
# site at this offset. The receptive field then grows with the depth, at no cost in parameters.
SHIFT_OFFSETS = (1, -1, 0, 0)
# Per channel, a network reads this many of the newest delays, and this many principal components of the older ones.
_RING_FEATURE_COUNTS, _FEATURE_COUNTS = (12, 8), (32, 32)
_MAX_INPUT_VALUES = 50_000_000  # bounds the default examples to 200 MB
_SMALL_EXAMPLE_COUNT, _SMALL_WIDTH, _SMALL_DEPTH = 5000, 64, 3
_MIN_STEPS, _EXAMPLES_PER_STEP = 300, 3


@dataclass(frozen=True)
class NetworkConfig:
    """The hyperparameters of one network."""

    example_count: int
    width: int
    depth: int  # hidden layers
    step_count: int
    weight_decay: float = 0.0
    has_shift: bool = False  # see SHIFT_OFFSETS


# The multi-step network with ample data.
_RING_CONFIG = NetworkConfig(500_000, width=64, depth=8, step_count=2000, weight_decay=0.05, has_shift=True)
_DEFAULT_CONFIG = NetworkConfig(500_000, width=96, depth=5, step_count=4000)
# The one-step network's width and steps, relative to those.
_RING_ONE_STEP_FACTORS, _ONE_STEP_FACTORS = (1, 1.5), (5 / 6, 0.75)


def build_multi_step_config(
    task: Task, grouping: ChannelGrouping, example_count: int | None, width: int | None, step_count: int | None
) -> NetworkConfig:
    """Fill in the arguments that are None. Small data sets get a smaller network and fewer steps."""
    default = _RING_CONFIG if grouping.stencil_radius else _DEFAULT_CONFIG
    max_default_examples = min(default.example_count, _MAX_INPUT_VALUES // count_features(grouping, task.window)[1])
    example_count = min(example_count or max_default_examples, len(task.train) * grouping.group_count)
    is_small = example_count < _SMALL_EXAMPLE_COUNT
    width = width or (_SMALL_WIDTH if is_small else default.width)
    if default.has_shift:
        width += -width % len(SHIFT_OFFSETS)
    step_count = step_count or int(np.clip(example_count / _EXAMPLES_PER_STEP, _MIN_STEPS, default.step_count))
    depth = _SMALL_DEPTH if is_small else default.depth
    return replace(default, example_count=example_count, width=width, depth=depth, step_count=step_count)


def build_one_step_config(multi_step: NetworkConfig) -> NetworkConfig:
    """Derive the one-step network, which is shallow because a long rollout evaluates it at every step."""
    width_factor, step_factor = _RING_ONE_STEP_FACTORS if multi_step.has_shift else _ONE_STEP_FACTORS
    width, step_count = round(width_factor * multi_step.width), math.ceil(step_factor * multi_step.step_count)
    return replace(multi_step, width=width, depth=_SMALL_DEPTH, step_count=step_count, has_shift=False)


def count_features(grouping: ChannelGrouping, window: int) -> tuple[int, int]:
    """Return how many of a group's newest delays a network reads, and how many of its features in total."""
    recent_count, component_count = _RING_FEATURE_COUNTS if grouping.group_count > 1 else _FEATURE_COUNTS
    return grouping.group_size * min(window, recent_count), grouping.group_size * min(
        window, recent_count + component_count
    )
