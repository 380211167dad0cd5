"""The naive forecast: the target of shrinkage, and the forecast that remains beyond a model's predictability."""

from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.data.dataset import compute_mean_and_scale
from l96exp.data.series_scaling import detect_level_differences, detect_size_differences
from l96exp.data.timescale import detect_drift
from l96exp.data.windows import Segment
from l96exp.packing import stored_as

# Heuristics.
_TREND_BLOCK_COUNT, _MIN_TREND_BLOCKS, _MAX_TREND_BLOCKS = 20, 4, 500
_MIN_TREND_SIGNIFICANCE = 4  # standard errors; a spurious trend is costly at long leads
_RECURRENT_FRACTION = 0.97  # a channel whose halves each span this fraction of its range oscillates, and does not drift
_SHIFT_WINDOW = 100  # rows in which a level shift is located
_SHIFT_REFERENCE_FRACTION = 0.75  # of the known rows set the threshold; a later shift is too recent for `detect_drift`
_SHIFT_THRESHOLD_FACTOR = 1.5  # times the largest statistic on those rows
# Changes between the block means of a random walk have 2/3 of the variance of changes between single rows.
_BLOCK_VARIANCE_RATIO = 1.5


@dataclass(frozen=True)
class NaiveForecast:
    """Climatology for a stationary channel, and the latest level plus the trend for a drifting one."""

    mean: Array  # (n_channels,)
    is_drifting: Array  # (n_channels,)
    slope: Array  # (n_channels,) per row
    shift_threshold: Array  # (n_channels,) for the statistic of `_locate_level_shift`
    level_window: int = stored_as("level_rows")  # rows over which the latest level is averaged: one cycle, or one row

    @classmethod
    def fit(cls, known: Segment, histories: Array, level_window: int, is_ring: bool) -> NaiveForecast:
        """Fit the naive forecast.

        Args:
            known: All known rows.
            histories: Histories drawn evenly from `known`, in order, shape (n_histories, n_rows, n_channels).
            level_window: The rows over which the latest level is averaged.
            is_ring: Whether the channels are sites of a ring, which share one stationary mean.

        Returns:
            The forecast. In a panel whose series differ in level or size, each series keeps its own level.
        """
        mean, _ = compute_mean_and_scale(known.values, shared=is_ring)
        is_drifting, slope = np.zeros(len(mean), bool), np.zeros(len(mean))
        if not is_ring:
            is_drifting, differs_in_size = detect_drift(known.values), detect_size_differences(known)
            if is_drifting.any():
                is_drifting &= ~_detect_recurrence(known.values)
                slope = _estimate_trend(known, level_window) * (is_drifting & ~differs_in_size)
            is_drifting |= differs_in_size | detect_level_differences(known)
        naive = cls(mean, is_drifting, slope, np.zeros(len(mean)), level_window)
        statistics, _ = naive._locate_level_shift(histories[: 1 + int(_SHIFT_REFERENCE_FRACTION * len(histories))])
        return replace(naive, shift_threshold=_SHIFT_THRESHOLD_FACTOR * statistics.max(axis=(0, 1)))

    def predict(self, histories: Array, leads: Array) -> Array:
        """Forecast `histories`, shape (n_histories, n_rows, n_channels), at `leads`.

        A stationary channel whose history has left the mean keeps its level since the change point.
        """
        statistic, shifted_level = self._locate_level_shift(histories)
        recent = histories[:, -self.level_window :]
        trend = recent.mean(axis=1, keepdims=True) + self.slope * (leads[:, None] + (recent.shape[1] - 1) / 2)
        return np.where(self.is_drifting, trend, np.where(statistic > self.shift_threshold, shifted_level, self.mean))

    def _locate_level_shift(self, histories: Array) -> tuple[Array, Array]:
        """Return the likelihood-ratio statistic of a shift in the mean, and the level after the likeliest change point.

        The statistic is the maximum over k of |sum of the last k anomalies| / √k.
        """
        sums = (histories[:, : -_SHIFT_WINDOW - 1 : -1] - self.mean).cumsum(axis=1)
        statistics = np.abs(sums) / np.sqrt(np.arange(1, sums.shape[1] + 1))[:, None]
        best = statistics.argmax(axis=1, keepdims=True)
        return statistics.max(axis=1, keepdims=True), self.mean + np.take_along_axis(sums, best, axis=1) / (best + 1)


def _detect_recurrence(values: Array) -> Array:
    ranges = [np.fmax.reduce(rows) - np.fmin.reduce(rows) for rows in (values, *np.array_split(values, 2))]
    return np.minimum(ranges[1], ranges[2]) > _RECURRENT_FRACTION * ranges[0]


def _estimate_trend(known: Segment, period: int) -> Array:
    """Return the change per row between consecutive blocks of whole cycles, or 0 where it is not significant."""
    longest_series = int(known.count_remaining_rows(known.find_origins(0, 0)).max())
    length = period * max(1, longest_series // _TREND_BLOCK_COUNT // period)
    origins = known.find_origins(length, length)[::length][:_MAX_TREND_BLOCKS]
    if len(origins) < _MIN_TREND_BLOCKS:
        return np.zeros(known.values.shape[1])
    before, after = (known.get_inputs(ends, length).mean(axis=1) for ends in (origins, origins + length))
    slopes = (after - before) / length
    standard_error = slopes.std(axis=0, ddof=1) * np.sqrt(_BLOCK_VARIANCE_RATIO / len(origins))
    return np.where(np.abs(slopes.mean(axis=0)) > _MIN_TREND_SIGNIFICANCE * standard_error, slopes.mean(axis=0), 0)
