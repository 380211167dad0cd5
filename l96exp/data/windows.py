"""Sliding windows over a series: the inputs before a forecast origin and the targets from it on."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError


@dataclass(frozen=True)
class Segment:
    """Consecutive rows from which windows are cut, such as the training split.

    A window is identified by its *origin*, the row of its first target. No window spans a *gap*, a row in which
    `inputs` has a NaN. Gaps mark long runs of missing values and the boundary between two series.

    Attributes:
        values: The measurements, (rows, channels), with NaN where missing. Targets come from here.
        inputs: The same after imputation. Histories come from here.
        context: The number of rows after the start and after each gap that serve only as history, so that all window
            lengths are scored on the same targets.
    """

    values: Array
    inputs: Array
    context: int = 0

    @classmethod
    def from_values(cls, values: Array, context: int = 0) -> Segment:
        """Return a segment without imputation."""
        return cls(values, values, context)

    def __len__(self) -> int:
        return len(self.values)

    def transform(self, function: Callable[[Array], Array]) -> Segment:
        """Return the segment with `function` applied to both `values` and `inputs`."""
        values = function(self.values)
        return Segment(values, values if self.inputs is self.values else function(self.inputs), self.context)

    def slice_rows(self, start: int, end: int | None = None, context: int = 0) -> Segment:
        """Return the rows from `start` up to `end`, preceded by `context` earlier rows."""
        sliced = self.transform(lambda array: array[start - context : end])
        return Segment(sliced.values, sliced.inputs, context)

    def find_origins(self, input_length: int, target_length: int, complete: bool = False) -> Array:
        """Return the origins of all windows without a gap. With `complete`, no target may be missing either."""
        input_length = max(input_length, self.context)
        if input_length + target_length > len(self):
            return np.arange(0)
        origins = np.flatnonzero(_compute_rolling_sum(self._is_gap, input_length + target_length) == 0) + input_length
        if complete and self.inputs is not self.values:
            return origins[count_incomplete_rows(self.values, target_length)[origins] == 0]
        return origins

    def find_scored_rows(self) -> Array:
        """Return the indices of all rows that are not context, including the gaps between them."""
        is_scored = self._is_gap.copy()
        is_scored[self.find_origins(0, 1)] = True
        return np.flatnonzero(is_scored[self.context :]) + self.context

    def sample_origins(
        self, input_length: int, target_length: int, count: int, rng: np.random.Generator, complete: bool = False
    ) -> Array:
        """Return up to `count` distinct results of `find_origins`, in random order.

        Raises:
            UserError: Fewer than two windows exist.
        """
        origins = self.find_origins(input_length, target_length, complete)
        if len(origins) < 2:
            raise UserError(
                f"The data have fewer than 2 windows of {input_length + target_length} consecutive rows "
                f"({input_length} inputs and {target_length} targets). Lower t_l, or give more data."
            )
        return rng.choice(origins, min(count, len(origins)), replace=False)

    def get_inputs(self, origins: Array, length: int) -> Array:
        """Return the `length` rows before each origin, oldest first: (origins, length, channels)."""
        return self.inputs[origins[:, None] + np.arange(-length, 0)]

    def get_targets(self, origins: Array, length: int) -> Array:
        """Return the `length` rows from each origin on, with NaN where missing: (origins, length, channels)."""
        return self.values[origins[:, None] + np.arange(length)]

    def get_future_inputs(self, origins: Array, length: int, channels: Sequence[int]) -> Array | None:
        """Return the imputed `channels` from each origin on, (origins, length, channels), or None for no channels.

        The rows skip gaps and wrap around at the end, so that a long rollout has realistic inputs throughout.
        """
        if not channels:
            return None
        rows = np.flatnonzero(~self._is_gap)
        positions = np.searchsorted(rows, origins)[:, None] + np.arange(length)
        return self.inputs[:, channels][rows[positions % len(rows)]]

    def count_remaining_rows(self, origins: Array) -> Array:
        """Return the number of rows from each origin up to the next gap or the end."""
        ends = np.append(np.flatnonzero(self._is_gap), len(self))
        return ends[np.searchsorted(ends, origins)] - origins

    def get_padded_targets(self, origins: Array, length: int) -> Array:
        """Return `get_targets`, padded with NaN from the next gap or the end on."""
        targets = self.values[np.minimum(origins[:, None] + np.arange(length), len(self) - 1)]
        targets[np.arange(length) >= self.count_remaining_rows(origins)[:, None]] = np.nan
        return targets

    @functools.cached_property
    def _is_gap(self) -> Array:
        return _detect_incomplete_rows(self.inputs)


def concatenate_segments(segments: list[Segment]) -> Segment:
    """Return several segments as one, separated by gaps of one row."""
    if len(segments) == 1:
        return segments[0]
    gap = np.full((1, segments[0].values.shape[1]), np.nan)

    def stack_arrays(arrays: list[Array]) -> Array:
        return np.vstack([piece for array in arrays for piece in (array, gap)][:-1])

    values = stack_arrays([segment.values for segment in segments])
    is_imputed = any(segment.inputs is not segment.values for segment in segments)
    inputs = stack_arrays([segment.inputs for segment in segments]) if is_imputed else values
    return Segment(values, inputs, segments[0].context)


def count_incomplete_rows(series: Array, length: int) -> Array:
    """Return the number of rows with a NaN in each window of `length` rows: (rows - length + 1,)."""
    return _compute_rolling_sum(_detect_incomplete_rows(series), length)


def count_trailing_valid_rows(series: Array) -> int:
    """Return the number of rows after the last row with a non-finite value."""
    return int(np.isfinite(series[::-1]).all(axis=1).cumprod().sum())


def _detect_incomplete_rows(series: Array) -> Array:
    return np.isnan(series @ np.ones(series.shape[1]))


def _compute_rolling_sum(flags: Array, length: int) -> Array:
    totals = np.concatenate([[0], np.cumsum(flags)])
    return totals[length:] - totals[: len(totals) - length]
