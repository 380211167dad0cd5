"""Detection of additive outliers: isolated spikes, such as sensor faults and typing errors.

The statistic is the absolute deviation from a centered rolling median. The rule is deliberately conservative: extremes
that are frequent, periodic, gradual, or not yet followed by a return to the previous level are not outliers.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from l96exp.arrays import Array

_MAX_RUN_LENGTH = 3  # consecutive outliers
_MEDIAN_WINDOW = 2 * _MAX_RUN_LENGTH + 1  # the shortest window whose median ignores such a run
# The required ratio of an outlier's deviation to all others. The tests check that heavy-tailed noise stays below it.
_SEPARATION_RATIO = 4.0
_MAX_COUNT, _MAX_FRACTION = 5, 0.005  # extremes that exceed both limits are part of the distribution
_PERIODIC_TOLERANCE = 0.05  # extremes whose spacings differ by less than this fraction are periodic
_PULSE_FRACTION = 4 * _MAX_FRACTION  # heuristic: the most extreme rows of an input that count as pulses
_LOCAL_WINDOW = 51  # rows over which the local size of the deviations is measured
_BLOCK_CHANNELS = 32  # transposed at a time; reading single columns of a wide array misses the cache


def fit_outlier_thresholds(values: Array, exogenous: Sequence[int] = ()) -> Array:
    """Return the deviation above which a value is an outlier, (channels,), for `values` (rows, channels).

    An `exogenous` channel has no outliers, since a rare pulse, such as a holiday, is what a known input is for.
    Nor has a channel whose outliers mostly follow such pulses.
    """
    thresholds = np.array([_fit_threshold(channel) for channel, _ in _iterate_channels(values)])
    if exogenous:
        deviations = np.abs(values[:, exogenous] - np.nanmedian(values[:, exogenous], axis=0))
        is_pulse = (deviations > np.nanquantile(deviations, 1 - _PULSE_FRACTION, axis=0)).any(axis=1)
        follows_pulse = np.convolve(is_pulse, np.ones(_MEDIAN_WINDOW))[: len(values)] > 0
        is_outlier = detect_outliers(values, thresholds)
        thresholds[2 * is_outlier[follows_pulse].sum(axis=0) > is_outlier.sum(axis=0)] = np.inf
        thresholds[list(exogenous)] = np.inf
    return thresholds


def detect_outliers(values: Array, thresholds: Array) -> Array:
    """Return a boolean mask of the outliers in one series.

    Args:
        values: (rows, channels). NaN is skipped.
        thresholds: The result of `fit_outlier_thresholds`, possibly for other rows.
    """
    is_outlier = np.zeros(values.shape, bool)
    for index, (channel, observed) in enumerate(_iterate_channels(values)):
        # No deviation exceeds the range, or the sum of the increments over half the median's window.
        if len(channel) < _MEDIAN_WINDOW or np.ptp(channel) <= thresholds[index]:
            continue
        if _MAX_RUN_LENGTH * np.abs(np.diff(channel)).max() > thresholds[index]:
            is_outlier[observed, index] = _detect_in_channel(channel, thresholds[index])
    return is_outlier


def _iterate_channels(values: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the observed values of each channel, and the mask of their rows."""
    for start in range(0, values.shape[1], _BLOCK_CHANNELS):
        for channel in np.ascontiguousarray(values[:, start : start + _BLOCK_CHANNELS].copy().T):
            observed = ~np.isnan(channel)
            yield (channel if observed.all() else channel[observed]), observed


def _detect_in_channel(channel: Array, threshold: float) -> Array:
    from scipy.ndimage import rank_filter

    # The last rows have no centered window. They deviate only if a later value is back at the preceding level.
    deviations, tail = _compute_deviations(channel), -_MAX_RUN_LENGTH
    distances = np.abs(channel[tail:] - np.median(channel[tail - _MEDIAN_WINDOW : tail]))
    has_returned = _SEPARATION_RATIO * np.minimum.accumulate(distances[::-1])[::-1] < distances
    deviations[tail:] = np.where(has_returned, distances, 0)
    is_outlier = deviations > threshold
    if not is_outlier.any() or len(channel) < _LOCAL_WINDOW:
        return is_outlier
    # The variance may have grown since the threshold was fitted. The rank skips one run and its mirror image.
    local_deviations = rank_filter(deviations, -_MEDIAN_WINDOW, _LOCAL_WINDOW, mode="mirror")
    return is_outlier & (deviations > _SEPARATION_RATIO * local_deviations)


def _compute_deviations(channel: Array) -> Array:
    from scipy.ndimage import median_filter

    return np.abs(channel - median_filter(channel, _MEDIAN_WINDOW, mode="mirror"))


def _fit_threshold(channel: Array) -> float:
    """Place the threshold in the last jump by `_SEPARATION_RATIO` among the sorted largest deviations."""
    max_count = max(_MAX_COUNT, int(_MAX_FRACTION * len(channel)))
    if len(channel) < 4 * max_count:
        return np.inf
    # A smooth series equals its rolling median, so its increments bound the deviations from below.
    # Each outlier accounts for two large increments.
    min_deviation = np.partition(np.abs(np.diff(channel)), -2 * max_count - 1)[-2 * max_count - 1]
    if min_deviation == 0:
        return np.inf
    deviations = _compute_deviations(channel)
    rows = np.argpartition(deviations, -max_count - 1)[-max_count - 1 :]
    rows = rows[np.argsort(-deviations[rows])]
    largest = np.maximum(deviations[rows], min_deviation)
    count = np.flatnonzero(largest[:-1] > _SEPARATION_RATIO * largest[1:]).max(initial=-1) + 1
    spacings = np.diff(np.sort(rows[:count]))
    is_periodic = len(spacings) > 1 and spacings[0] > 1 and np.ptp(spacings) <= _PERIODIC_TOLERANCE * spacings.min()
    return float(_SEPARATION_RATIO * largest[0 if is_periodic else count])
