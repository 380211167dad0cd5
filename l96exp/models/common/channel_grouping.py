"""Weight sharing: the partition of channels into groups to which a model applies the same weights."""

import math
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.models.base import Task
from l96exp.packing import stored_as

MAX_INPUTS = 4096  # per group; bounds the whitening, whose cost is cubic in the inputs
_MIN_NEIGHBOUR_CORRELATION = 0.25  # heuristic: a neighbour beyond the minimum stencil must correlate this strongly
_MAX_DEFAULT_RADIUS = 8  # bounds the number of inputs
_CORRELATION_SAMPLE_SIZE = 200_000  # values


@dataclass(frozen=True)
class ChannelGrouping:
    """On a ring, each site is a group, and reads a stencil of neighbours. Otherwise all channels form one group."""

    neighbours: Array  # (groups, 2 * radius + 1) group indices
    stencil_types: Array = stored_as(
        "kinds"
    )  # (groups,) the stencil type: equal for sites with equal neighbour distances
    group_size: int = stored_as("channels")  # per group

    @classmethod
    def from_task(cls, task: Task, reach: int | None) -> ChannelGrouping:
        """Build the grouping with stencil radius `reach`, or with a radius estimated from the data if it is None."""
        site_count = len(task.sites)
        if task.ring is None:
            return cls(np.zeros((1, 1), int), np.zeros(1, int), site_count)
        radius = min(_estimate_stencil_radius(task, task.ring) if reach is None else reach, site_count // 2)
        neighbours = (np.arange(site_count)[:, None] + np.arange(-radius, radius + 1)) % site_count
        distances = (task.sites[neighbours] - task.sites[:, None]) % task.ring
        return cls(neighbours, np.unique(distances, axis=0, return_inverse=True)[1], 1)

    @property
    def group_count(self) -> int:
        """The number of groups."""
        return len(self.neighbours)

    @property
    def stencil_radius(self) -> int | None:
        """The stencil radius; None without a ring."""
        return self.neighbours.shape[1] // 2 if self.group_count > 1 else None

    def count_inputs(self, window: int) -> int:
        """Return the number of values in one group's stencil over `window` rows."""
        return self.neighbours.shape[1] * self.group_size * window

    def validate_input_count(self, window: int) -> None:
        """Raise UserError if `window` gives a group more than `MAX_INPUTS` inputs."""
        if self.count_inputs(window) > MAX_INPUTS:
            raise UserError(
                f"The model takes at most {MAX_INPUTS} inputs; t_l={window} gives {self.count_inputs(window):,}. "
                f"Use t_l of at most {MAX_INPUTS // self.count_inputs(1)}, fewer columns, or declare a ring."
            )

    def count_origins(self, example_count: int) -> int:
        """Return the number of forecast origins that yield `example_count` examples, at one example per group."""
        return math.ceil(example_count / self.group_count)

    def group_rows(self, rows: Array) -> Array:
        """Reshape (origins, time, channels) to (origins * groups, time * channels per group)."""
        origin_count, length, _ = rows.shape
        grouped = rows.reshape(origin_count, length, self.group_count, self.group_size).transpose(0, 2, 1, 3)
        return grouped.reshape(origin_count * self.group_count, length * self.group_size)

    def embed_delays(self, history: Array) -> Array:
        """Return each group's delay vector, newest row first: (origins * groups, window * channels per group)."""
        return self.group_rows(history[:, ::-1])

    def ungroup_rows(self, values: Array) -> Array:
        """Reshape (origins * groups, time * channels per group) to (origins, time, channels)."""
        grouped = values.reshape(len(values) // self.group_count, self.group_count, -1, self.group_size)
        return grouped.transpose(0, 2, 1, 3).reshape(len(grouped), -1, self.group_count * self.group_size)

    def index_neighbors(self, origin_count: int) -> Array:
        """Return the row indices of each grouped row's stencil: (origins * groups, 2 * radius + 1)."""
        rows = np.arange(origin_count)[:, None, None] * self.group_count + self.neighbours
        return rows.reshape(origin_count * self.group_count, -1).astype(np.int32)

    def encode_stencil_types(self, origin_count: int) -> Array:
        """Return each grouped row's one-hot stencil type: (origins * groups, stencil types)."""
        return np.tile(np.eye(self.stencil_types.max() + 1, dtype=np.float32)[self.stencil_types], (origin_count, 1))


def _estimate_stencil_radius(task: Task, ring_size: int) -> int:
    """Return the farthest correlated offset, and at least enough to cover Lorenz 96's stencil of two sites."""
    min_radius = 2 if np.median(np.diff(task.sites, append=task.sites[0] + ring_size)) <= 2 else 1
    rows = task.validation_segment.values[task.validation_segment.context :]
    sample = rows[:: max(1, rows.size // _CORRELATION_SAMPLE_SIZE)] - np.nanmean(rows)
    offsets = range(1, min(_MAX_DEFAULT_RADIUS, len(task.sites) // 2) + 1)
    covariances = {offset: np.nanmean(sample * np.roll(sample, offset, axis=1)) for offset in offsets}
    threshold = _MIN_NEIGHBOUR_CORRELATION * np.nanvar(sample)
    return max([min_radius, *(offset for offset in offsets if abs(covariances[offset]) > threshold)])
