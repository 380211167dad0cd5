"""Whitening of delay vectors, and least-squares forecasts from the whitened values."""

from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.ridge import compute_scaled_r_factor, impute_outputs

MAX_LINEAR_EXAMPLES = 30_000  # with 100 inputs, estimation then adds 100 / 30,000 = 0.3% to the squared error
_IMPUTATION_ITERATIONS = 30  # leaves an error of 1e-9 if half of the outputs are missing
# Below this many examples per input, a ridge of _SMALL_SAMPLE_RIDGE * inputs / examples prevents interpolation.
_AMPLE_EXAMPLES_PER_INPUT, _SMALL_SAMPLE_RIDGE = 50, 0.3


@dataclass(frozen=True)
class WhitenedRegression:
    """outputs = offset + whitened @ weights, where whitened = (delays - centre) @ whitening.

    Whitened delays are uncorrelated and have unit variance. This amplifies the high-order differences between
    consecutive samples, which carry the information about unobserved variables.
    """

    centre: Array  # (inputs,)
    whitening: Array  # (inputs, inputs)
    offset: Array  # (outputs,)
    weights: Array  # (inputs, outputs)

    @classmethod
    def fit(cls, delays: Array, outputs: Array, recent_count: int) -> tuple[WhitenedRegression, Array]:
        """Fit the whitening and the regression.

        Args:
            delays: (examples, inputs), newest first.
            outputs: (examples, outputs), with NaN for missing cells.
            recent_count: This many leading columns get Cholesky whitening, so each depends only on newer delays. The
                rest are the principal components of what the older delays add, largest first, and can be truncated.

        Returns:
            The regression, and the triangular R (outputs, outputs) for which R'R is the residual covariance.
        """
        import scipy.linalg  # slow

        centre, input_count, is_missing = delays.mean(axis=0), delays.shape[1], np.isnan(outputs)
        centred = delays - centre
        if is_missing.any():
            whitened = scipy.linalg.solve_triangular(compute_covariance_factor(centred), centred.T, trans="T").T
            outputs = impute_outputs(np.column_stack([np.ones(len(delays)), whitened]), outputs, _IMPUTATION_ITERATIONS)
        offset = outputs.mean(axis=0)
        r_factor = compute_covariance_factor(centred, outputs - offset)
        older, rotation = slice(recent_count, input_count), np.eye(input_count)
        if recent_count < input_count:
            rotation[older, older] = np.linalg.svd(r_factor[older, older])[0]
        whitening = scipy.linalg.solve_triangular(r_factor[:input_count, :input_count], rotation)
        observed_fraction = np.maximum(1 - is_missing.mean(axis=0), 1 / len(outputs))  # imputed cells have no residual
        residual_factor = r_factor[input_count:, input_count:] / np.sqrt(observed_fraction)
        return cls(centre, whitening, offset, rotation.T @ r_factor[:input_count, input_count:]), residual_factor

    def whiten(self, delays: Array) -> Array:
        """Whiten delays, (examples, inputs)."""
        return (delays - self.centre) @ self.whitening

    def predict(self, whitened: Array) -> Array:
        """Map whitened delays (examples, inputs) to outputs (examples, outputs)."""
        return self.offset + whitened @ self.weights

    def compute_projections(self, feature_count: int) -> tuple[Array, Array]:
        """Return the matrices from centred delays to the first `feature_count` whitened ones, and to outputs - offset.

        For a long window, they are much cheaper to apply than the full whitening.
        """
        return np.ascontiguousarray(self.whitening[:, :feature_count]), self.whitening @ self.weights


def compute_covariance_factor(delays: Array, *other_columns: Array, min_ridge: float = 1e-12) -> Array:
    """Return the triangular R for which R'R is the regularized covariance of the centred columns."""
    example_count, input_count = delays.shape
    is_small_sample = example_count < _AMPLE_EXAMPLES_PER_INPUT * input_count
    ridge = _SMALL_SAMPLE_RIDGE * input_count / example_count if is_small_sample else 0
    return compute_scaled_r_factor(delays, *other_columns, ridge=max(min_ridge, ridge))
