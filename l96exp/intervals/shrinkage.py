"""Shrinkage of a model's output toward the naive forecast, at leads at which the output has lost its skill."""

import numpy as np

from l96exp.arrays import Array
from l96exp.intervals.conformal import average_known, compute_ratio, estimate_sample_size

MIN_WEIGHT = 0.05  # smaller weights become 0, which ends the rollout; that adds under 0.3% to the squared error
_SIGNIFICANCE = 2  # standard errors by which the slope must be below 1; 1 gave worse interval scores


def estimate_shrinkage_weights(output_anomalies: Array, target_anomalies: Array) -> Array:
    """Estimate the weight of the model's output at each lead, by a regression of the targets on the output.

    The slope minimizes the squared error. Positive-part James-Stein shrinkage moves it toward 1, so that a small sample
    leaves the output unchanged.

    Args:
        output_anomalies: The output minus the naive forecast, shape (n_origins, n_leads, n_channels).
        target_anomalies: The targets minus the naive forecast, of the same shape; NaN where unknown.

    Returns:
        Weights from 0 to 1, shape (n_leads, n_channels).
    """
    power = average_known(output_anomalies**2 + 0 * target_anomalies)
    slope = compute_ratio(average_known(output_anomalies * target_anomalies), power, 1)
    residuals = target_anomalies - slope * output_anomalies
    variance = compute_ratio(average_known(residuals**2), power, 0) / estimate_sample_size(residuals)
    weights = np.clip(slope + compute_ratio(_SIGNIFICANCE**2 * variance, 1 - slope, 0), 0, 1)
    return np.where(weights < MIN_WEIGHT, 0, weights)


def apply_shrinkage(output: Array, naive: Array, weights: Array) -> Array:
    """Return naive + weights * (output - naive). A weight of 0 or 1 gives its operand exactly, whatever the other."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(weights == 1, output, np.where(weights > 0, naive + weights * (output - naive), naive))
