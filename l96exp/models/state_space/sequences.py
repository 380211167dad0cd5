"""The rows of a data set, cut into overlapping sequences that are filtered side by side."""

import itertools
from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array

_BATCH_SIZE = 32  # the shortest inner loop that is efficient with SIMD instructions
_MIN_SCORED_RATIO = 3  # scored rows per spin-up row of a sequence


class Sequences(NamedTuple):
    """A batch of sequences. Each starts with spin-up rows, which are filtered and not scored."""

    emissions: Array  # (length, channels, batch); NaN where missing and after a sequence's end
    rows: Array  # (length, batch): the index of each scored row in the data set, and −1 elsewhere
    initial_rows: Array  # (batch,): the training row whose state starts each sequence


def cut_sequences(values: Array, is_gap: Array, spin_up: int) -> tuple[Array, Array]:
    """Return `Sequences.emissions` and `Sequences.rows` for `values` (rows, channels). No sequence spans a gap."""
    runs = [(start, end) for start, end in find_runs(is_gap) if end - start > 1]
    scored_length = max(
        _MIN_SCORED_RATIO * spin_up, -(-sum(end - start - spin_up for start, end in runs) // _BATCH_SIZE)
    )
    ranges = []
    for start, end in runs:
        first = start + min(spin_up, (end - start + _MIN_SCORED_RATIO) // (1 + _MIN_SCORED_RATIO))
        edges = np.linspace(first, end, -(-(end - first) // scored_length) + 1).astype(int)
        ranges += [(max(start, low - spin_up), low, high) for low, high in itertools.pairwise(edges)]
    starts, firsts, ends = np.array(ranges).T
    rows = starts + np.arange((ends - starts).max())[:, None]
    emissions = np.where((rows < ends)[..., None], values[np.minimum(rows, len(values) - 1)], np.nan)
    return np.ascontiguousarray(emissions.swapaxes(1, 2)), np.where((firsts <= rows) & (rows < ends), rows, -1)


def find_runs(is_gap: Array) -> Array:
    """Return the start and the end of each run of rows between gaps, shape (runs, 2)."""
    return np.flatnonzero(np.diff(np.r_[True, is_gap, True])).reshape(-1, 2)


class AnalogueIndex:
    """A nearest-neighbor search among the windows of a series.

    Args:
        library: The series, (rows, channels).
        start_rows: The rows at which a window may start. Beyond the last row, values count as the mean, 0.
        length: The number of rows of a window.
    """

    def __init__(self, library: Array, start_rows: Array, length: int) -> None:
        self._start_rows, self._length = start_rows, length
        windows = np.pad(library, ((0, length), (0, 0)))[start_rows[:, None] + np.arange(length)]
        self._windows = np.ascontiguousarray(windows.reshape(len(start_rows), -1).T)
        self._squares = np.square(self._windows)

    def find_nearest(self, queries: Array, count: int = 1) -> Array:
        """Return the start rows (queries, count) of the windows nearest to the first rows of each query.

        `queries` has the shape (queries, rows, channels). Missing values are left out of the distance.
        """
        nearest = np.empty((len(queries), count), dtype=int)
        for query, indices in zip(queries, nearest):
            flat = query[: self._length].ravel()
            distances = (
                np.isfinite(flat) @ self._squares[: len(flat)] - 2 * np.nan_to_num(flat) @ self._windows[: len(flat)]
            )
            for rank in range(count):
                indices[rank] = distances.argmin()
                distances[indices[rank]] = np.inf
        return self._start_rows[nearest]
