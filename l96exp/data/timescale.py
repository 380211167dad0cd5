"""Time scales of a series: decorrelation time, seasonal periods and drift. All functions skip NaN."""

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.sampling_interval import SamplingInterval

_MAX_ROWS, _MAX_CHANNELS, _MAX_DRIFT_VALUES = 100_000, 10, 2_000_000  # bound the cost of the estimates

_DECORRELATION_THRESHOLD = 0.1  # the autocorrelation that defines the decorrelation time
# Rounding to this grid keeps sampling noise from changing the lags and leads between seeds.
_DECORRELATION_GRID = np.array([8, 10, 15, 20, 28, 40, 60, 80, 120, 160, 240, 400])

# A level shift is one of at most this many increments that exceed all others by this factor.
# A square wave of three periods, the fewest that the variogram detects, has more edges.
_MAX_LEVEL_SHIFTS, _LEVEL_SHIFT_RATIO = 4, 3.0

_MAX_PERIOD_COUNT = 3  # enough for a day, a week and a year
MIN_REPETITIONS = 3  # periods that the rows must span for a period to be detected
# Ratios of variogram values below which a local minimum counts as a period. Each bounds false detections.
_FIRST_MINIMUM_RATIO = 0.75  # to the mean over the shorter lags
_SECOND_MINIMUM_RATIO = 0.9  # at twice the lag, to the mean over the lags in between
_LONGER_PERIOD_RATIO = 0.8  # to the value at the previous period
_EXACT_PERIOD_VARIOGRAM = 1e-6  # no longer period is sought below this value

# The calendar's seasonal periods in rows, by sampling interval.
_CALENDAR_PERIODS = {
    SamplingInterval(3, "month"): (4,),
    SamplingInterval(1, "month"): (12,),
    SamplingInterval(7, "day"): (52,),
    SamplingInterval(1, "day"): (7,),
    SamplingInterval(1, "weekday"): (5,),
    SamplingInterval(1, "hour"): (24,),
    SamplingInterval(30, "minute"): (48,),
    SamplingInterval(15, "minute"): (96,),
}
_UNDATED_PERIODS = (4, 7, 12, 24)  # candidates for rows without dates: quarterly, daily, monthly and hourly data
_CALENDAR_SIGNIFICANCE, _UNDATED_SIGNIFICANCE = 0.05, 0.001

# A channel drifts if the means of this many blocks have an autocorrelation above these values at lags 1 to 4.
_DRIFT_BLOCK_COUNT = 50
_DRIFT_AUTOCORRELATIONS = np.array([0.6, 0.1, 0.1, 0.1])


def crop_series(series: Array) -> Array:
    """Return the first `_MAX_ROWS` rows of at most `_MAX_CHANNELS` evenly spaced channels."""
    return series[:_MAX_ROWS, subsample_evenly(np.arange(series.shape[1]), _MAX_CHANNELS)]


def compute_lagged_products(later: Array, earlier: Array, lags: int) -> Array:
    """Return the sum over t of later[t] * earlier[t - lag] for lag = 0, ..., `lags`: (lags + 1, channels)."""
    size = 1 << (len(later) + lags).bit_length()
    spectrum = np.fft.rfft(later, size, axis=0) * np.fft.rfft(earlier, size, axis=0).conj()
    return np.fft.irfft(spectrum, size, axis=0)[: lags + 1]


def compute_autocorrelation(series: Array, lags: int) -> Array:
    """Return the autocorrelation of `series` (rows, channels) from pairwise complete rows: (lags + 1, channels).

    On complete data it equals statsmodels' `acf`. With missing values, `acf` divides by the number of observed values
    instead of pairs, which biases every lag toward zero. A constant channel has autocorrelation 1.
    """
    observed, centered = _center_observed(series)
    pair_counts = np.maximum(compute_lagged_products(observed, observed, lags).round(), 1)
    taper = 1 - np.arange(lags + 1)[:, None] / len(series)
    covariance = compute_lagged_products(centered, centered, lags) / pair_counts * taper
    varies = detect_variation(series)
    return np.where(varies, covariance / np.where(varies, covariance[0], 1), 1.0)


def detect_variation(series: Array) -> Array:
    """Return whether each channel has at least two distinct values, (channels,)."""
    return np.fmax.reduce(series) > np.fmin.reduce(series)


def remove_level_shifts(series: Array) -> Array:
    """Return a sample of the varying channels for estimating time scales, centered between its level shifts.

    A single shift, or a sensor dropout with its two, would otherwise dominate the autocorrelation at every lag.
    """
    sample = series[:_MAX_ROWS, subsample_evenly(np.flatnonzero(detect_variation(series)), _MAX_CHANNELS)]
    for channel in sample.T:
        rows = np.flatnonzero(~np.isnan(channel))
        increments = np.abs(np.diff(channel[rows]))
        order = np.argsort(-increments)[: _MAX_LEVEL_SHIFTS + 1]
        largest = increments[order]
        is_separated = (largest[:-1] > _LEVEL_SHIFT_RATIO * largest[1:]) & (largest[1:] > 0)
        if is_separated.any():
            for piece in np.split(rows, np.sort(order[: np.flatnonzero(is_separated)[-1] + 1]) + 1):
                channel[piece] -= channel[piece].mean()
    return sample


def estimate_decorrelation_time(series: Array, max_steps: int) -> int:
    """Return the first lag at which the mean autocorrelation is below 0.1, on a grid from 8 up to `max_steps`."""
    sample = crop_series(series)
    max_lag = min(int(_DECORRELATION_GRID[-1]), len(sample) // 2)
    below = np.flatnonzero(compute_autocorrelation(sample, max_lag).mean(axis=1) < _DECORRELATION_THRESHOLD)
    lag = below[0] if len(below) else max_lag
    grid = _DECORRELATION_GRID[max(max_steps, _DECORRELATION_GRID[0]) >= _DECORRELATION_GRID]
    return int(grid[np.abs(np.log(grid / lag)).argmin()])


def get_candidate_periods(interval: SamplingInterval | None) -> tuple[int, ...]:
    """Return the seasonal periods, in rows, that are conventional for data with this sampling interval."""
    return _CALENDAR_PERIODS.get(interval, ()) if interval and interval.unit else _UNDATED_PERIODS


def detect_seasonal_periods(
    series: Array, max_period: int, interval: SamplingInterval | None = None
) -> tuple[int, ...]:
    """Return the seasonal periods of a series in rows, ascending: (24, 168) for hourly data with a weekly pattern.

    Periods of any length are found as minima of the variogram. The candidate periods of `interval` also get an
    F-test, which needs fewer rows and tolerates a trend. A calendar period that the rows span fewer than three times
    is assumed.

    Args:
        series: (rows, channels).
        max_period: The longest period to return.
        interval: The sampling interval, if the series has a time axis.
    """
    sample = remove_level_shifts(series)
    periods = _find_variogram_minima(sample, min(max_period, len(sample) // MIN_REPETITIONS))
    candidates = [period for period in get_candidate_periods(interval) if period <= max_period]
    if not (interval and interval.unit):
        if periods or not candidates:
            return tuple(periods)
        p_value, period = min((_compute_seasonality_p_value(sample, period), period) for period in candidates)
        return (period,) if p_value * len(candidates) < _UNDATED_SIGNIFICANCE else ()
    for period in candidates:
        if period not in periods and (
            len(sample) < MIN_REPETITIONS * period
            or _compute_seasonality_p_value(sample, period) < _CALENDAR_SIGNIFICANCE
        ):
            periods = [period, *(other for other in periods if abs(other - period) > 1)]
    return tuple(sorted(periods))


def detect_drift(series: Array) -> Array:
    """Return whether each channel is nonstationary in its mean, as a trend or a random walk is: (channels,).

    The means of consecutive blocks are nearly uncorrelated in a stationary series, and autocorrelated otherwise.
    """
    observed, centered = _center_observed(series[:: max(1, series.size // _MAX_DRIFT_VALUES)])
    edges = np.unique(np.linspace(0, len(observed), _DRIFT_BLOCK_COUNT, endpoint=False).astype(int))
    block_means = np.add.reduceat(centered, edges) / np.maximum(np.add.reduceat(observed, edges), 1)
    autocorrelation = compute_autocorrelation(block_means, len(_DRIFT_AUTOCORRELATIONS))[1:]
    return (autocorrelation > _DRIFT_AUTOCORRELATIONS[:, None]).all(axis=0) & detect_variation(series)


def _center_observed(series: Array) -> tuple[Array, Array]:
    """Return the indicator of observed values, and the centered series with zeros for NaN."""
    observed = ~np.isnan(series)
    mean = np.where(observed, series, 0).sum(axis=0) / np.maximum(observed.sum(axis=0), 1)
    return observed.astype(float), np.where(observed, series - mean, 0)


def _compute_variogram(series: Array, max_lag: int) -> Array:
    """Return the mean of (x[t] - x[t - lag])² over the standardized channels, (max_lag + 1,)."""
    observed, centered = _center_observed(series)
    centered = centered / np.maximum(centered.std(axis=0), 1e-300)
    squares = compute_lagged_products(centered**2, observed, max_lag)
    squares += compute_lagged_products(observed, centered**2, max_lag)
    pair_counts = np.maximum(compute_lagged_products(observed, observed, max_lag).round(), 1)
    return ((squares - 2 * compute_lagged_products(centered, centered, max_lag)) / pair_counts).mean(axis=1)


def _find_variogram_minima(sample: Array, max_period: int) -> list[int]:
    """Return the lags at which the variogram has a pronounced minimum that recurs at twice the lag."""
    variogram = _compute_variogram(sample, 2 * max_period + 1)
    first_ratio = min(_FIRST_MINIMUM_RATIO, 1 - 4 / np.sqrt(len(sample)))  # four standard errors of white noise
    periods: list[int] = []
    for lag in np.flatnonzero((variogram[2:-1] < variogram[1:-2]) & (variogram[2:-1] <= variogram[3:])) + 2:
        previous = variogram[periods[-1]] if periods else np.inf
        if lag > max_period or len(periods) == _MAX_PERIOD_COUNT or previous < _EXACT_PERIOD_VARIOGRAM:
            break
        is_lowest_nearby = variogram[lag] <= variogram[lag - lag // 4 : lag + lag // 4 + 1].min()
        is_pronounced = variogram[lag] < min(first_ratio * variogram[1:lag].mean(), _LONGER_PERIOD_RATIO * previous)
        recurs = (
            variogram[2 * lag - 1 : 2 * lag + 2].min() < _SECOND_MINIMUM_RATIO * variogram[lag + 1 : 2 * lag].mean()
        )
        if is_lowest_nearby and is_pronounced and recurs:
            periods.append(int(lag))
    return periods


def _compute_seasonality_p_value(sample: Array, period: int) -> float:
    """F-test seasonal dummies in an AR(1) model with a linear trend, Bonferroni-corrected over the channels."""
    from scipy.special import fdtrc

    p_values = [1.0]
    for channel in sample.T:
        rows = np.flatnonzero(~np.isnan(channel[1:] + channel[:-1])) + 1
        if (degrees_of_freedom := len(rows) - period - 2) < period // 2:
            continue
        columns = np.array([rows, channel[rows - 1], channel[rows]])
        restricted, full = (_compute_residual_sum(columns, groups) for groups in (0 * rows, rows % period))
        if restricted > _EXACT_PERIOD_VARIOGRAM * len(rows) * np.var(np.diff(channel[rows])):
            statistic = max(restricted / max(full, 1e-12 * restricted) - 1, 0) * degrees_of_freedom / (period - 1)
            p_values.append(fdtrc(period - 1, degrees_of_freedom, statistic) * sample.shape[1])
    return min(p_values)


def _compute_residual_sum(columns: Array, groups: Array) -> float:
    """Return the residual sum of squares of the last of `columns` on the others and one intercept for each group."""
    counts = np.maximum(np.bincount(groups), 1)
    *regressors, target = (column - (np.bincount(groups, column) / counts)[groups] for column in columns)
    design = np.column_stack([column / (np.abs(column).max() or 1) for column in regressors])
    return float(np.square(target - design @ np.linalg.lstsq(design, target)[0]).sum())
