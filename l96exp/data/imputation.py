"""Causal imputation of short runs of missing values. Imputed values are model inputs, never targets."""

from dataclasses import dataclass, field

import numpy as np

from l96exp.arrays import Array

_MAX_RECENT_LAGS = 8  # bounds the order of the autoregression
_MIN_ROWS_PER_COEFFICIENT = 10  # below this, a least-squares or covariance estimate is not attempted
_MAX_FITTED_VALUES = 200_000  # bounds the cost of the fit
_MAX_JOINT_CHANNELS = 64  # bounds the cost of the linear solve for each incomplete row
_COVARIANCE_RIDGE = 0.02  # relative to the diagonal; keeps that solve stable for collinear channels


@dataclass(frozen=True)
class Imputer:
    """An autoregression for each channel, conditioned on the residuals of the channels observed in the same row.

    Attributes:
        lags: The lags of the autoregression, ascending.
        weights: Its coefficients, (lags, channels).
        mean: The training mean, (channels,).
        bounds: The training minimum and maximum, (2, channels).
        covariance: The residual covariance up to a factor, (channels, channels). Empty if it was not estimated.
        max_run_length: The number of consecutive missing values that are imputed. Later ones stay NaN.
    """

    lags: Array
    weights: Array
    mean: Array
    bounds: Array
    covariance: Array
    max_run_length: int = field(metadata={"key": "longest_hole"})

    @classmethod
    def fit(cls, train: Array, periods: tuple[int, ...], max_run_length: int) -> Imputer:
        """Fit by least squares to `train` (rows, channels), at the recent lags and around each seasonal period."""
        rows_per_lag = 2 * _MIN_ROWS_PER_COEFFICIENT
        recent_lags = range(1, min(_MAX_RECENT_LAGS, max(1, len(train) // rows_per_lag)) + 1)
        seasonal_lags = (period + shift for period in periods if 3 * period <= len(train) for shift in (-1, 0, 1))
        lags = np.array(sorted({*recent_lags, *seasonal_lags}))
        sample = train[-max(_MAX_FITTED_VALUES // train.shape[1], rows_per_lag * len(lags) + lags[-1]) :]
        mean, rows = np.nanmean(train, axis=0), np.arange(lags[-1], len(sample))
        weights, residuals = np.zeros((len(lags), len(mean))), np.zeros((len(rows), len(mean)))
        for index, channel in enumerate((sample - mean).T):
            inputs, targets = channel[rows[:, None] - lags], channel[rows]
            if (~np.isnan(inputs.sum(axis=1) + targets)).sum() < _MIN_ROWS_PER_COEFFICIENT * len(lags):
                inputs = _fill_forward(channel)[rows[:, None] - lags]
            complete = ~np.isnan(inputs.sum(axis=1) + targets)
            weights[:, index] = np.linalg.lstsq(inputs[complete], targets[complete], rcond=1e-6)[0]
            residuals[complete, index] = targets[complete] - inputs[complete] @ weights[:, index]
        is_joint = len(mean) <= min(_MAX_JOINT_CHANNELS, len(rows) // _MIN_ROWS_PER_COEFFICIENT)
        covariance = residuals.T @ residuals if is_joint else np.empty((0, 0))
        bounds = np.array([np.fmin.reduce(train), np.fmax.reduce(train)])
        return cls(lags, weights, mean, bounds, covariance, max_run_length)

    def impute_missing(self, values: Array) -> Array:
        """Return one evenly spaced series (rows, channels) with imputed values, or `values` itself if complete."""
        missing = np.isnan(values)
        if not missing.any():
            return values
        rows = np.arange(len(values))[:, None]
        in_gap = rows - np.maximum.accumulate(np.where(missing, -1, rows), axis=0) > self.max_run_length
        # Gaps are filled forward only to supply lagged inputs to the rows after them.
        centered = np.column_stack([_fill_forward(channel) for channel in (values - self.mean).T])
        low, high = self.bounds - self.mean
        for row in np.flatnonzero((missing & ~in_gap).any(axis=1)):
            lagged, is_missing = centered[np.maximum(row - self.lags, 0)], missing[row]
            estimate = (self.weights * lagged).sum(axis=0)
            if len(self.covariance) and not is_missing.all():
                estimate[is_missing] += self._predict_residuals(is_missing, (centered[row] - estimate)[~is_missing])
            estimate = np.clip(estimate, np.minimum(low, lagged.min(axis=0)), np.maximum(high, lagged.max(axis=0)))
            centered[row, is_missing] = estimate[is_missing]
        return np.where(in_gap, np.nan, np.where(missing, centered + self.mean, values))

    def _predict_residuals(self, is_missing: Array, observed_residuals: Array) -> Array:
        """Return the Gaussian conditional mean of the missing channels' residuals."""
        observed = self.covariance[~is_missing][:, ~is_missing]
        ridge = np.diag(_COVARIANCE_RIDGE * np.diag(observed) + (np.diag(observed) == 0))
        return self.covariance[is_missing][:, ~is_missing] @ np.linalg.solve(observed + ridge, observed_residuals)


def _fill_forward(centered: Array) -> Array:
    """Replace each NaN by the last observed value, or by zero before the first."""
    last_observed = np.maximum.accumulate(np.where(np.isnan(centered), 0, np.arange(len(centered))))
    return np.nan_to_num(centered[last_observed])
