"""Numerical precision: rounding to float32, and estimates of observation and quantization noise."""

import math

import numpy as np

from l96exp.arrays import Array
from l96exp.data.windows import count_incomplete_rows

FLOAT32_NOISE = 3e-8  # the root-mean-square rounding error of a standardized float32, about 2**-25
_MAX_OFFSET = 1000  # standard deviations; a larger mean would take over 10 of float32's 24 bits
_MAX_SCALE = 1e25  # with its reciprocal, keeps values well within float32's exponent range
_MAX_DIFFERENCE_ORDER, _MAX_ROWS, _MAX_DECIMALS = 12, 20_000, 12  # bound the cost of the estimates
_MIN_RELATIVE_QUANTUM = 1e-6  # every float32 is the rounding of some decimal with seven significant digits


def round_to_float32(values: Array, mean: Array, scale: Array) -> Array:
    """Return `values` (..., channels) rounded to float32, as a new float64 array.

    Measured histories are no more precise, so models are neither trained nor scored on further digits. If float32
    cannot resolve a channel's variation, given its `mean` and `scale`, the standardized values are rounded instead.
    """
    if ((np.abs(mean) < _MAX_OFFSET * scale) & (scale > 1 / _MAX_SCALE) & (scale < _MAX_SCALE)).all():
        return np.positive(values, dtype=np.float32, out=np.empty(values.shape))  # casts in buffers, with no copy
    return mean + scale * ((values - mean) / scale).astype(np.float32)


def estimate_noise_variance(series: Array) -> float:
    """Return an upper bound on the variance of additive white noise in `series` (rows, channels).

    The k-th difference suppresses a smooth signal and multiplies the noise variance by binomial(2k, k).
    """
    row_count = min(len(series), _MAX_ROWS)
    sample = series[count_incomplete_rows(series, row_count).argmin() :][:row_count]
    bounds = [math.inf]
    for order in range(1, _MAX_DIFFERENCE_ORDER + 1):
        sample = np.diff(sample, axis=0)
        if len(observed := sample[~np.isnan(sample)]):
            bounds.append(float(np.mean(observed**2)) / math.comb(2 * order, order))
    return min(bounds)


def estimate_rounding_noise(history: Array, scale: Array) -> float:
    """Return the quantization error of `history` (rows, channels) from decimal rounding, in units of `scale`."""
    quanta = np.zeros(history.shape[1])
    for decimals in range(_MAX_DECIMALS, -1, -1):
        on_grid = np.isclose(history, history.round(decimals), rtol=1e-15, atol=0)
        on_grid |= history == history.round(decimals).astype(np.float32)
        is_resolved = 10.0**-decimals > _MIN_RELATIVE_QUANTUM * np.abs(history).max(axis=0)
        quanta[on_grid.all(axis=0) & is_resolved] = 10.0**-decimals
    return float(np.sqrt(np.mean(np.square(quanta / scale)) / 12))  # a uniform error has variance quantum² / 12
