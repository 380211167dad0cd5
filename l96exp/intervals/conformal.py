"""Weighted conformal quantiles of forecast errors (Barber, Candès, Ramdas and Tibshirani 2023).

Errors have the shape (n_origins, n_leads, n_channels), in the order of their origins. NaN marks an unknown target.
"""

import numpy as np

from l96exp.arrays import Array

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
COVERAGE = 0.9
MIN_SAMPLE_SIZE = 3  # non-overlapping forecasts that a lead needs in order to be calibrated; heuristic
_SKEW_SAMPLE_SIZE = 100  # sample size at which the errors' asymmetry gets half its weight: five errors in each tail
_ORIGINS_PER_LAG, _MAX_LAG = 5, 60  # heuristics; they bound the noise and the cost of the autocorrelations
_MAX_RATIO_CORRECTION = 3  # heuristic; bounds the correction where the naive forecast's errors are nearly all zero


def compute_weighted_quantiles(values: Array, weights: Array, levels: tuple[float, ...]) -> Array:
    """Return weighted quantiles along the first axis, shape (n_levels, ...); NaN where all values are NaN."""
    order = values.argsort(axis=0)
    totals = np.take_along_axis(np.where(np.isnan(values), 0, weights), order, axis=0).cumsum(axis=0)
    ranks = np.array([(totals < level * totals[-1]).sum(axis=0) for level in levels])
    return np.take_along_axis(values, np.take_along_axis(order, ranks, axis=0), axis=0)


def compute_half_width(errors: Array, weights: Array | float = 1.0) -> Array:
    """Return the `COVERAGE` quantile of the absolute errors, shape (n_leads, n_channels)."""
    return compute_weighted_quantiles(np.abs(errors), np.asarray(weights), (COVERAGE,))[0]


def compute_error_quantiles(errors: Array, weights: Array | float, sample_size: Array) -> Array:
    """Return the `QUANTILES` of the errors, shape (n_quantiles, n_leads, n_channels).

    Each error also enters with the opposite sign. A small `sample_size` gives both signs the same weight, which yields
    the symmetric conformal interval of the absolute errors; a large one yields the quantiles of the signed errors.
    """
    asymmetry = np.broadcast_to(sample_size / (sample_size + _SKEW_SAMPLE_SIZE), errors.shape)
    mirrored_weights = np.concatenate([weights * (1 + asymmetry), weights * (1 - asymmetry)])
    return compute_weighted_quantiles(np.concatenate([errors, -errors]), mirrored_weights, QUANTILES)


def estimate_sample_size(errors: Array) -> Array:
    """Return the effective sample size of a variance, n / (1 + 2 Σ r²), for errors with autocorrelations r.

    The sum is the larger of that over the first lags and that of an AR(1) process with the same lag-1 autocorrelation.
    """
    known = np.nan_to_num(errors)
    lags = range(1, 2 + min(len(errors) // _ORIGINS_PER_LAG, _MAX_LAG))
    products = np.array([np.einsum("i...,i...->...", known[lag:], known[:-lag]) for lag in lags])
    sample_sum = (compute_ratio(products, np.square(known).sum(axis=0), 0) ** 2).sum(axis=0)
    first = compute_squared_correlation(errors[1:], errors[:-1])
    fraction = np.minimum((1 - first) / (1 + first), 1 / (1 + 2 * sample_sum))
    return np.maximum(np.isfinite(errors).sum(axis=0) * fraction, MIN_SAMPLE_SIZE)


def compute_squared_correlation(first: Array, second: Array) -> Array:
    """Return the squared uncentered correlation along the first axis, so that a common bias counts as dependence."""
    norms = np.nansum(first**2, axis=0) * np.nansum(second**2, axis=0)
    return compute_ratio(np.nansum(first * second, axis=0) ** 2, norms, 0)


def compute_small_sample_factor(sample_size: Array) -> Array:
    """Return the ratio of Student's t quantile to the normal one, by which an estimated interval must be widened."""
    from scipy.special import ndtri, stdtrit

    return stdtrit(sample_size, QUANTILES[-1]) / ndtri(QUANTILES[-1])


def calibrate_offsets(
    errors: Array, naive_errors: Array, weights: Array, naive_half_width: Array, naive_sample_size: Array
) -> Array:
    """Estimate the error quantiles from a backtest, with the naive forecast as a control variate.

    The naive forecast's errors are known on all rows. To the extent that the model's errors are correlated with them,
    the ratio of their half-width on all rows to that in the backtest corrects the backtest's sampling error.

    Args:
        errors: The model's normalized errors.
        naive_errors: The naive forecast's normalized errors for the same targets.
        weights: The weight of each origin, shape (n_origins, 1, 1).
        naive_half_width: The naive forecast's half-width on all rows, shape (n_leads, n_channels).
        naive_sample_size: The effective sample size of `naive_half_width`, of the same shape.

    Returns:
        Offsets of shape (n_quantiles, n_leads, n_channels); NaN where no error is known.
    """
    sample_size, explained = estimate_sample_size(errors), compute_squared_correlation(errors, naive_errors)
    ratio = compute_ratio(naive_half_width, compute_half_width(naive_errors, weights), 1)
    correction = np.clip(ratio, 1 / _MAX_RATIO_CORRECTION, _MAX_RATIO_CORRECTION) ** explained
    corrected_size = 1 / (explained / np.maximum(naive_sample_size, sample_size) + (1 - explained) / sample_size)
    quantiles = compute_error_quantiles(errors, weights, sample_size)
    return quantiles * correction * compute_small_sample_factor(corrected_size)


def compute_ratio(numerator: Array, denominator: Array, default: float) -> Array:
    """Return the quotient where `denominator` is positive, and `default` elsewhere."""
    return np.where(denominator > 0, numerator / np.where(denominator > 0, denominator, 1), default)


def average_known(values: Array) -> Array:
    """Return the mean along the first axis without NaNs, and 0 where all values are NaN."""
    return compute_ratio(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0), 0)
