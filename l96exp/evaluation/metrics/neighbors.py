"""Exact fixed-radius neighbor counts in the Chebyshev metric, for points with two or three coordinates.

Along one coordinate, the values within the radius of a point form an interval of consecutive ranks. Comparing 16-bit
ranks in place of 64-bit values processes four times as many points per SIMD instruction.
"""

import numpy as np

from l96exp.arrays import Array
from l96exp.compilation import compile_cached


def count_neighbors(points: Array, radius: float) -> Array:
    """Count the points within `radius` of each point, itself included. `points` is (under 65,536, 2 or 3)."""
    assert len(points) < 2**16
    order, counts = np.argsort(points[:, 0]), np.empty(len(points), np.int64)
    coordinates = np.ascontiguousarray(points[order].T)
    intervals = [_find_rank_intervals(values, np.argsort(values), radius) for values in coordinates]
    counts[order] = _count_pairs(intervals[0], intervals[1], intervals[-1])
    return counts


@compile_cached(nogil=True)
def _find_rank_intervals(values: Array, order: Array, radius: float) -> Array:
    """Return (3, points): each value's rank, and the first rank and the length of its interval."""
    intervals, sorted_values, start, stop = np.empty((3, len(values)), np.uint16), values[order], 0, 0
    for rank, index in enumerate(order):
        while sorted_values[rank] - sorted_values[start] > radius:
            start += 1
        while stop < len(values) and sorted_values[stop] - sorted_values[rank] <= radius:
            stop += 1
        intervals[0, index], intervals[1, index], intervals[2, index] = rank, start, stop - start
    return intervals


@compile_cached(nogil=True)
def _count_pairs(x_intervals: Array, y_intervals: Array, z_intervals: Array) -> Array:
    """Count neighbors of points that are sorted along x. Each pair is tested once."""
    counts = np.ones(x_intervals.shape[1], np.uint16)
    for i in range(len(counts)):
        candidates = slice(i + 1, x_intervals[1, i] + x_intervals[2, i])
        y_ranks, z_ranks, candidate_counts = y_intervals[0, candidates], z_intervals[0, candidates], counts[candidates]
        (_, y_start, y_length), (_, z_start, z_length), count = y_intervals[:, i], z_intervals[:, i], np.uint16(0)
        for j in range(len(candidate_counts)):  # a rank before the interval wraps around to a large number
            is_near = (np.uint16(y_ranks[j] - y_start) < y_length) & (np.uint16(z_ranks[j] - z_start) < z_length)
            candidate_counts[j] += is_near
            count = np.uint16(count + is_near)
        counts[i] += count
    return counts
