"""The time scale of a series, which sets the spacing of its delay vectors."""

import numpy as np

from l96exp.arrays import Array, subsample_evenly

# Cost limits of the variogram.
_MAX_ROWS, _MAX_CHANNELS, _MAX_LAG, _LAG_COUNT = 20_000, 8, 400, 40
_MIN_ROWS_PER_LAG = 8
_PEAK_RATIO = 0.9  # heuristic: the variogram has passed its first peak when it falls to this fraction of its maximum


def estimate_time_scale(series: Array) -> float:
    """Return the lag, in rows, at which the variogram has half of its rise: a sixth of the period of a sine wave."""
    sample = series[-_MAX_ROWS:, subsample_evenly(np.arange(series.shape[1]), _MAX_CHANNELS)]
    max_lag = max(2, min(_MAX_LAG, len(sample) // _MIN_ROWS_PER_LAG))
    lags = np.unique(np.geomspace(1, max_lag, _LAG_COUNT).astype(int))
    variogram = np.ma.array([np.ma.masked_invalid(sample[lag:] - sample[:-lag]).var() for lag in lags]).filled(np.inf)
    # The rise starts at lag 1, since noise adds a constant. It ends at the first peak, or at twice the variance.
    past_peak = np.flatnonzero(variogram[1:] < _PEAK_RATIO * np.maximum.accumulate(variogram)[:-1])
    rising = variogram[: past_peak[0] + 1] if len(past_peak) else variogram
    sill = min(rising.max(), 2 * np.nanvar(sample))
    return float(lags[np.argmax(rising >= (rising[0] + sill) / 2)])
