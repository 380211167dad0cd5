"""Proposals of windows to fit. They depend only on the objective values, never on timing or the number of workers."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from l96exp.studies.plateau import Objectives, compute_plateau_threshold, compute_regrets, estimate_standard_error

# Heuristics that trade the number of fits against accuracy; benchmarks/memory.py measures the result.
RESOLUTION_RATIO = 1.12  # refinement stops when neighbouring windows differ by at most this ratio
_GRID_RATIO = 2.2  # the largest ratio between neighbouring points of the initial grid
_GRID_MATCH_RATIO = 1.3  # a fitted window within this ratio of an inner grid point replaces it
_EXPANSION_RATIO = 1.4  # the range doubles if the longest window beats all that are shorter by this ratio
# A smaller difference in the objective, in tolerances, is no improvement. Windows that share a fit have less noise.
TIE_TOLERANCES, SHARED_FIT_MIN_IMPROVEMENT = 1 / 2, 1 / 5
DISCONTINUITY_TOLERANCES = 4  # a drop in the objective by this many tolerances is located exactly
_OVERSHOOT_TOLERANCES, _OVERSHOOT_RATIO = 2, 1.5  # the interval above the best window is bisected beyond both
_DISTANCE_OFFSET = 0.3  # added to a log distance, which bounds the priority of the nearest optional window


@dataclass(frozen=True)
class SearchRange:
    """The windows that a search may try.

    Attributes:
        low: The shortest window.
        high: The longest window of the initial grid.
        upper_bound: The longest window to which the range may expand.
        hints: Windows that the data suggest, such as seasonal periods. They replace the nearest grid points.
        max_feasible: The longest window that can be fitted, which limits enqueued trials.
        max_grid_size: The maximum number of points in the initial grid.
        step: Only `low` plus multiples of `step` are proposed.
        tie_tolerances: The improvement, in tolerances, below which the range stops expanding.
    """

    low: int
    high: int
    upper_bound: int
    hints: tuple[int, ...] = ()
    max_feasible: int = 0
    max_grid_size: int | None = None
    step: int = 1
    min_improvement_in_tolerances: float = TIE_TOLERANCES

    def build_grid(self) -> list[int]:
        """Return the initial logarithmic grid, in descending order so that the slowest fits start first."""
        count = max(3, math.ceil(math.log(self.high / self.low) / math.log(_GRID_RATIO)) + 1)
        count = min(count, self.max_grid_size or count)
        if count == 1:
            return list(self._round([math.sqrt(self.low * self.high)]))
        points = self._round(np.geomspace(self.low, self.high, count))
        hints = [hint for hint in self.hints if self.low < hint < self.high][-(count - 2) :] if count > 2 else []
        for hint in hints:
            replaceable = points - {self.low, self.high, *hints}
            points = (points - {min(replaceable, key=lambda point: abs(math.log(point / hint)), default=0)}) | {hint}
        return sorted(points, reverse=True)

    def subdivide(self, low: int, high: int, count: int) -> list[int]:
        """Return up to `count` geometrically spaced windows strictly between `low` and `high`, in descending order."""
        if high - low <= self.step:
            return []
        points = np.geomspace(max(low, 0.5), high, count + 2)[1:-1].clip(low + self.step, high - self.step)
        return sorted(self._round(points), reverse=True)

    def _round(self, points: Iterable[float]) -> set[int]:
        offset = self.low % self.step
        return {offset + self.step * round((point - offset) / self.step) for point in points}


def propose_windows(objectives: Objectives, search_range: SearchRange, tolerance: float) -> list[int]:
    """Return the windows that the selection still needs; none once it has converged.

    These are the initial grid, then a doubled window while the objective improves, then subdivisions of the interval
    in which the plateau starts.
    """
    if missing := _find_missing_grid_points(objectives.keys(), search_range):
        return missing
    regrets = compute_regrets(objectives)
    windows = list(regrets)
    if (
        is_still_improving(regrets, search_range.min_improvement_in_tolerances * tolerance)
        and windows[-1] < search_range.upper_bound
    ):
        return [min(search_range.upper_bound, 2 * windows[-1])]

    best = min(windows, key=regrets.__getitem__)
    threshold = compute_plateau_threshold(regrets, best, tolerance, estimate_standard_error(objectives, tolerance))
    proposals = []
    if start := next(index for index, window in enumerate(windows) if regrets[window] <= threshold):
        outside, inside = windows[start - 1 : start + 1]
        is_discontinuous = regrets[outside] - regrets[inside] > DISCONTINUITY_TOLERANCES * tolerance
        if is_discontinuous and inside in search_range.hints and inside - 1 > outside:
            return [inside - 1, *search_range.subdivide(outside, inside - 1, 1)]
        if is_discontinuous or inside > RESOLUTION_RATIO * outside:
            count = 2 if is_discontinuous or inside > RESOLUTION_RATIO**2 * outside else 1
            proposals += search_range.subdivide(outside, inside, count)
    following = next((window for window in windows if window > best), best)
    if regrets[following] > _OVERSHOOT_TOLERANCES * tolerance and following > _OVERSHOOT_RATIO * best:
        proposals += search_range.subdivide(best, following, 1)
    return proposals


def is_still_improving(regrets: Mapping[int, float], tie: float) -> bool:
    """Return whether the longest window is within `tie` of the best, and beats all clearly shorter ones by more."""
    longest = max(regrets)
    shorter = (regret for window, regret in regrets.items() if window <= longest / _EXPANSION_RATIO)
    return regrets[longest] <= tie < min(shorter, default=np.inf) - regrets[longest]


def propose_required_windows(valid_steps: Mapping[int, float], target: int, search_range: SearchRange) -> list[int]:
    """Return windows in the interval in which `valid_steps` first reaches `target`, or its end once it is narrow."""
    if (inside := min((window for window, steps in valid_steps.items() if steps >= target), default=None)) is None:
        return []
    outside = max((window for window in valid_steps if window < inside), default=inside)
    return (search_range.subdivide(outside, inside, 1) if inside > RESOLUTION_RATIO * outside else []) or [inside]


def propose_optional_windows(tried: Collection[int], search_range: SearchRange, center: int) -> list[int]:
    """Return the midpoints of the untried intervals, preferring wide intervals near the window `center`."""
    bounds = {search_range.low - search_range.step, *tried, max(search_range.high, *tried) + search_range.step}
    log_widths = {
        window: math.log(high / (max(low, 0) + 0.5))
        for low, high in itertools.pairwise(sorted(bounds))
        for window in search_range.subdivide(low, high, 1)
    }
    return sorted(log_widths, key=lambda each: -log_widths[each] / (_DISTANCE_OFFSET + abs(math.log(each / center))))


def _find_missing_grid_points(tried: Collection[int], search_range: SearchRange) -> list[int]:
    """Return the grid points without a tried window nearby. The grid's ends and the hints must match exactly."""
    exact = {search_range.low, search_range.high, *search_range.hints}

    def is_covered(point: int) -> bool:
        is_near = (1 / _GRID_MATCH_RATIO < window / point < _GRID_MATCH_RATIO for window in tried)
        return point in tried or (point not in exact and any(is_near))

    return [point for point in search_range.build_grid() if not is_covered(point)]
