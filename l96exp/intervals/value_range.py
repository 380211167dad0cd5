"""The range of values that a channel can take, such as non-negative counts or bearings up to 360."""

from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.intervals.leads import group_by_phase

_SIGNS = np.array([-1.0, 1.0])  # of the lower and the upper bound
_NATURAL_LIMITS = np.array([0, 1, 100, np.pi, 2 * np.pi, 180, 360])  # fractions, percentages and angles
# Heuristics that decide whether a limit is a barrier.
_NEAR_FRACTION = 0.02  # of the observed range; a value this close to a limit has reached it
_BLOCK_COUNT, _MIN_BLOCKS_AT_LIMIT = 10, 3  # a barrier is reached in this many blocks of rows, and never crossed
_MAX_STEP_RATIO = 0.6  # changes near a barrier at zero over changes far from it; 0.45 for Poisson counts from 100 to 0
_MAX_SAMPLE_VALUES = 400_000
_MAX_ZERO_PROBABILITY = 0.01  # that a phase is zero in every cycle of a history by chance
_POINT_MASS_DISTANCE = 0.25  # of the distance from the forecast to the bound, or the point mass if larger; heuristic
_MIN_ENVELOPE_MARGIN = 0.1  # of the observed range; heuristic
# The range of a random walk of n steps is about 1.6 √n, so twice √(lead / n) times that range exceeds its 90% interval.
_ENVELOPE_GROWTH, _MAX_ENVELOPE_ROWS = 2, 1000


@dataclass(frozen=True)
class ValueRange:
    """Bounds on forecasts and quantiles. A bound that the history has crossed does not apply."""

    bounds: Array  # (2, n_channels) lower and upper; infinite for none
    is_barrier: (
        Array  # (2, n_channels); any other bound is dropped from the lead at which the point forecast crosses it
    )
    extremes: Array  # (2, n_channels) minimum and maximum of the known rows
    envelope_growth: Array  # (n_channels,) margin around the observed range, as a fraction of it, per √lead
    is_integer: Array  # (n_channels,) whether all known values are whole numbers
    periods: tuple[int, ...]  # seasonal periods in which a phase can be structurally zero

    @classmethod
    def fit(cls, known: Array, periods: tuple[int, ...], is_drifting: Array, slope: Array) -> ValueRange:
        """Find the bounds of each channel.

        Args:
            known: All known rows, shape (n_rows, n_channels); may hold NaN.
            periods: The seasonal periods.
            is_drifting: Whether each channel's level drifts, shape (n_channels,).
            slope: Each channel's trend per row, shape (n_channels,).

        Returns:
            Zero for a channel of one sign, unless its trend is heading through zero, and any other natural limit that
            a channel reaches repeatedly.
        """
        extremes = np.array([np.fmin.reduce(known), np.fmax.reduce(known)])
        tolerance = _NEAR_FRACTION * np.ptp(extremes, axis=0)
        blocks = np.array_split(known, min(_BLOCK_COUNT, len(known)))
        limits = np.concatenate([np.sort(np.append(_NATURAL_LIMITS, -_NATURAL_LIMITS)), [np.inf]])
        bounds, barriers, has_level_dependent_steps = [], [], _detect_level_dependent_steps(known)
        for sign, extreme, reduce in zip(_SIGNS, extremes, (np.fmin.reduce, np.fmax.reduce)):
            limit = limits[np.searchsorted(limits, sign * extreme)]
            is_reached = sum(sign * reduce(block) >= limit - tolerance for block in blocks) >= _MIN_BLOCKS_AT_LIMIT
            has_one_sign = sign * extreme <= 0
            is_barrier = is_reached | (has_one_sign & has_level_dependent_steps)
            is_zero = has_one_sign & (is_barrier | (sign * slope <= 0))
            bounds.append(np.where(is_zero, 0.0, sign * np.where(is_reached, limit, np.inf)))
            barriers.append(is_barrier)
        growth = is_drifting * _ENVELOPE_GROWTH / np.sqrt(min(len(known), _MAX_ENVELOPE_ROWS))
        is_integer = ~(known[:: 1 + known.size // _MAX_SAMPLE_VALUES] % 1 > 0).any(axis=0)
        return cls(np.array(bounds) + 0.0, np.array(barriers), extremes, growth, is_integer, periods)

    def get_bounds(self, histories: Array, leads: Array, forecasts: Array) -> tuple[Array, Array]:
        """Return the lower and the upper bound for `forecasts`, each of shape (n_histories, n_leads, n_channels)."""
        is_zero, bounds = self._find_structural_zeros(histories, leads), []
        for sign, bound, is_barrier in zip(_SIGNS, self.bounds, self.is_barrier):
            # Histories are rounded to float32, which can put a value such as π beyond its bound.
            has_crossed = (sign * (histories - bound) > 1e-6 * np.abs(bound)).any(axis=1, keepdims=True)
            will_cross = np.logical_or.accumulate(sign * forecasts > sign * bound, axis=1) & ~is_barrier
            bounds.append(np.where(is_zero, 0.0, np.where(has_crossed | will_cross, sign * np.inf, bound)))
        return bounds[0], bounds[1]

    def clip(self, histories: Array, leads: Array, forecasts: Array) -> Array:
        """Return `forecasts`, shape (n_histories, n_leads, n_channels), within their bounds."""
        return np.clip(forecasts, *self.get_bounds(histories, leads, forecasts))

    def clip_quantiles(self, histories: Array, leads: Array, forecasts: Array, quantiles: Array) -> Array:
        """Return `quantiles` within the bounds and within an envelope of the known rows, the history and the forecast.

        The envelope limits an interval whose scale was inflated by an earlier jump, such as a sensor dropout. A
        quantile near a bound that the data attain moves onto it, to include a point mass such as zero rainfall.
        The quantiles of whole numbers are rounded, for the same reason.
        """
        low = np.minimum(self.extremes[0], histories.min(axis=1, keepdims=True))
        high = np.maximum(self.extremes[1], histories.max(axis=1, keepdims=True))
        margin = (high - low) * np.maximum(_MIN_ENVELOPE_MARGIN, self.envelope_growth * np.sqrt(leads[:, None]))
        margin = np.maximum(margin, np.ptp(histories[:, -2:], axis=1, keepdims=True))  # the last change may recur
        quantiles = np.clip(quantiles, np.minimum(low, forecasts) - margin, np.maximum(high, forecasts) + margin)
        if (is_integer := self.is_integer & (histories % 1 == 0).all(axis=1, keepdims=True)).any():
            rounded = quantiles.round()
            rounded[0], rounded[-1] = np.minimum(rounded[0], forecasts), np.maximum(rounded[-1], forecasts)
            quantiles = np.where(is_integer, rounded, quantiles)
        bounds = self.get_bounds(histories, leads, forecasts)
        period = min(self.periods[0] if self.periods else 1, histories.shape[1])
        for bound, extreme in zip(bounds, self.extremes):
            mass = group_by_phase(histories == extreme, period).mean(axis=1)[:, (leads - 1) % period]
            is_near = np.abs(quantiles - bound) < np.maximum(mass, _POINT_MASS_DISTANCE) * np.abs(forecasts - bound)
            quantiles = np.where(is_near & (bound == extreme), bound, quantiles)
        return np.clip(quantiles, *bounds)

    def _find_structural_zeros(self, histories: Array, leads: Array) -> Array:
        """Return which leads, up to the history's length, fall on a phase that was zero in every cycle."""
        is_structural = np.zeros((len(histories), len(leads), histories.shape[2]), bool)
        for period in (period for period in self.periods if period <= histories.shape[1]):
            is_zero = group_by_phase(histories == 0, period)
            is_significant = is_zero.mean(axis=(1, 2))[:, None] ** is_zero.shape[1] < _MAX_ZERO_PROBABILITY
            is_structural |= (is_zero.all(axis=1) & is_significant)[:, (leads - 1) % period]
        return is_structural & (leads[:, None] <= histories.shape[1])


def _detect_level_dependent_steps(known: Array) -> Array:
    """Return, for each channel, whether its changes shrink toward zero, as those of counts and prices do."""
    rows = subsample_evenly(np.arange(1, len(known)), max(100, _MAX_SAMPLE_VALUES // known.shape[1]))
    rows = rows[np.isfinite(known[rows] + known[rows - 1]).all(axis=1)]
    order = np.abs(known[rows] + known[rows - 1]).argsort(axis=0)
    changes = np.take_along_axis(np.abs(known[rows] - known[rows - 1]), order, axis=0)
    third = len(rows) // 3
    return changes[:third].sum(axis=0) < _MAX_STEP_RATIO * changes[len(rows) - third :].sum(axis=0)
