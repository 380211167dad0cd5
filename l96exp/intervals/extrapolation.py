"""Error quantiles at leads that the known rows are too few to calibrate. These have no conformal guarantee."""

from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.intervals.conformal import (
    compute_error_quantiles,
    compute_half_width,
    compute_ratio,
    compute_small_sample_factor,
    estimate_sample_size,
)
from l96exp.intervals.leads import LEAD_GRID
from l96exp.intervals.shrinkage import MIN_WEIGHT

NAIVE_SAMPLE_SIZE = 15  # non-overlapping forecasts at the longest lead at which naive errors are measured; heuristic
_RANDOM_WALK_EXPONENT = 0.5
_EXPONENT_TOLERANCE = 0.25  # about two standard errors of an exponent from `NAIVE_SAMPLE_SIZE` forecasts
_NAIVE_EXPONENT_RANGE = (0.1, 1.5)  # from nearly trend-stationary to an integrated random walk
_NAIVE_FIT_SPAN, _MODEL_FIT_SPAN = 10, 5  # ratio of the two leads between which an exponent is measured
# Heuristics. They make every model converge to the naive forecast, and bound how fast.
_MODEL_EXPONENT_RANGE = (0.1, 4)
_RELATIVE_ERROR_RANGE = (1e-12, 0.9)


@dataclass(frozen=True)
class NaiveErrors:
    """The distribution of the naive forecast's normalized errors at every lead of `LEAD_GRID`."""

    half_width: Array  # (n_leads, n_channels)
    shape: Array  # (n_quantiles, 1, n_channels) quantiles in units of the half-width
    sample_size: Array  # (n_leads, n_channels)

    @classmethod
    def fit(cls, errors: Array, is_drifting: Array, has_trend: Array, row_count: int) -> NaiveErrors:
        """Measure the distribution at the first leads, and extend it by a power law in the lead.

        Args:
            errors: Normalized errors at the first leads of `LEAD_GRID`, shape (n_origins, n_leads, n_channels).
            is_drifting: Whether the errors grow with the lead, shape (n_channels,).
            has_trend: Whether the forecast extrapolates an estimated slope, shape (n_channels,).
            row_count: The number of rows from which that slope was estimated.

        Returns:
            The distribution.
        """
        stationary = compute_half_width(errors.reshape(-1, 1, errors.shape[2]))
        measured = np.nan_to_num(np.where(is_drifting, compute_half_width(errors), stationary))
        sample_size = np.maximum(estimate_sample_size(errors), NAIVE_SAMPLE_SIZE)
        pooled = compute_ratio(errors, measured, np.nan).reshape(-1, 1, errors.shape[2])
        shape = np.nan_to_num(compute_error_quantiles(pooled, 1.0, sample_size[-1]))

        earlier, span = _find_earlier_lead(len(measured), _NAIVE_FIT_SPAN)
        exponent = np.log(compute_ratio(measured[-1], measured[earlier] * (measured[-1] > 0), 1)) / np.log(span)
        is_random_walk = np.abs(exponent - _RANDOM_WALK_EXPONENT) < _EXPONENT_TOLERANCE
        exponent = is_drifting * np.where(is_random_walk, _RANDOM_WALK_EXPONENT, exponent.clip(*_NAIVE_EXPONENT_RANGE))
        leads = LEAD_GRID[len(measured) - 1 :, None]
        # The law passes through the geometric mean of both leads. An estimated slope adds lead / n to the variance.
        intercept = np.sqrt(measured[-1] * measured[earlier] * span**exponent)
        extended = intercept * (leads / leads[0]) ** exponent * np.sqrt(1 + has_trend * leads / row_count)
        sample_sizes = np.pad(sample_size, ((0, len(leads) - 1), (0, 0)), mode="edge")
        return cls(np.vstack([measured[:-1], extended]), shape, sample_sizes)

    @property
    def offsets(self) -> Array:
        """The error quantiles, shape (n_quantiles, n_leads, n_channels)."""
        return self.shape * self.half_width * compute_small_sample_factor(self.sample_size)


def extrapolate_intervals(
    weights: Array, offsets: Array, relative_errors: Array, naive_errors: NaiveErrors, has_inputs: bool = False
) -> tuple[Array, Array]:
    """Extend a calibration to all leads of `LEAD_GRID`, converging to the naive forecast and its quantiles.

    The model's error relative to the naive forecast's continues as a power law in the lead until it reaches 1. Growth
    that is faster than linear continues exponentially, as in a chaotic system.

    Args:
        weights: Shrinkage weights at the first leads, shape (n_calibrated, n_channels).
        offsets: Error quantiles at those leads, shape (n_quantiles, n_calibrated, n_channels).
        relative_errors: The model's mean absolute error over the naive forecast's, shape (n_calibrated, n_channels).
        naive_errors: The naive forecast's errors.
        has_inputs: Whether the model has exogenous inputs. An error that has leveled off then stays at its level.

    Returns:
        `weights` and `offsets` at all leads.
    """
    count = len(weights)
    earlier, span = _find_earlier_lead(count, _MODEL_FIT_SPAN)
    first_error, last_error = relative_errors[[earlier, -1]].clip(*_RELATIVE_ERROR_RANGE)
    exponent = np.clip(np.log(last_error / first_error) / np.log(span), *_MODEL_EXPONENT_RANGE)
    exponent[has_inputs & (exponent < _EXPONENT_TOLERANCE)] = 0
    lead_ratio = LEAD_GRID[count:, None] / LEAD_GRID[count - 1]
    log_growth = exponent * np.where(exponent > 1, lead_ratio - 1, np.log(lead_ratio))
    relative_variance = np.exp(2 * np.minimum(np.log(last_error) + log_growth, 0))
    skill = (1 - relative_variance) / (1 - last_error**2)  # the fraction of the last calibrated skill that remains

    far_weights = weights[-1] * np.sqrt(skill)
    far_weights[far_weights < MIN_WEIGHT] = 0
    skill = np.where(far_weights > 0, skill, 0)
    half_width = naive_errors.half_width
    model, naive = offsets[:, -1:] * compute_ratio(half_width[count:], half_width[count - 1], 1), naive_errors.offsets
    signed_squares = skill * model * np.abs(model) + (1 - skill) * (naive * np.abs(naive))[:, count:]
    far_offsets = np.sign(signed_squares) * np.sqrt(np.abs(signed_squares))
    return np.vstack([weights, far_weights]), np.concatenate([offsets, far_offsets], axis=1)


def _find_earlier_lead(lead_count: int, span: float) -> tuple[int, float]:
    """Return the index of the grid lead about `span` times before the last of `lead_count`, and their ratio (>= 2)."""
    last_lead = LEAD_GRID[lead_count - 1]
    index = int(np.searchsorted(LEAD_GRID, last_lead / span))
    return index, max(last_lead / LEAD_GRID[index], 2)
