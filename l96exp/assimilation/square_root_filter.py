"""The Kalman filter's covariance recursion in Potter's square-root form, which needs no observed values.

The square-root form stays accurate while the variances span twenty orders of magnitude, as they do in a chaotic system
without process noise.
"""

from collections.abc import Iterator

import numpy as np

from l96exp.arrays import Array
from l96exp.compilation import compile_cached

_compile = compile_cached(nogil=True, fastmath={"contract", "reassoc"}, error_model="numpy")
_MAX_BLOCK_GROWTH = 1e3  # of a propagator's entries; compressing a block loses this factor of precision


@_compile
def update_covariance_factor(factor: Array, observed_indices: Array, noise_std: float | Array) -> None:
    """Condition P = L Lᵀ on one sample, in place.

    For each observed variable i, with f = L[i] and s = f fᵀ + r:  L ← L − L fᵀ f / (s + √(r s)).

    Args:
        factor: L, shape (variables, n).
        observed_indices: The observed variables.
        noise_std: √r, the standard deviation of the observation error: one value, or one for each observed variable.
    """
    n, row = factor.shape[1], np.empty(factor.shape[1])
    for index, std in zip(observed_indices, noise_std * np.ones(len(observed_indices))):
        variance = std**2
        for j in range(n):
            row[j] = factor[index, j]
            variance += row[j] ** 2
        weight = 1 / (variance + std * np.sqrt(variance))
        for i in range(len(factor)):
            projection = 0.0
            for j in range(n):
                projection += factor[i, j] * row[j]
            projection *= weight
            for j in range(n):
                factor[i, j] -= projection * row[j]


@_compile
def propagate_covariance_factor(
    factor: Array, jacobians: Array, observed_indices: Array, noise_std: float | Array
) -> Array:
    """For each Jacobian F, update `factor` in place with a sample, and then predict L ← F L.

    Args:
        factor: L, shape (n, n), before the first sample.
        jacobians: Shape (samples, n, n), from each sample to the next.
        observed_indices: The observed variables.
        noise_std: As for `update_covariance_factor`.

    Returns:
        The filtered variances, shape (samples, n).
    """
    n = len(factor)
    variances, predicted = np.empty((len(jacobians), n)), np.empty((n, n))
    for t in range(len(jacobians)):
        update_covariance_factor(factor, observed_indices, noise_std)
        np.dot(jacobians[t], factor, predicted)
        for i in range(n):
            variance = 0.0
            for j in range(n):
                variance += factor[i, j] ** 2
                factor[i, j] = predicted[i, j]
            variances[t, i] = variance
    return variances


def accumulate_propagators(jacobians: Array) -> Iterator[Array]:
    """Split Jacobians (samples, n, n) into blocks, and yield each block's cumulative products, beginning with I."""
    while len(jacobians):
        yield (propagators := _accumulate_block(jacobians))
        jacobians = jacobians[len(propagators) - 1 :]


def assimilate_block(factors: Array, propagators: Array, observed_indices: Array, noise_std: float | Array) -> None:
    """Do what `propagate_covariance_factor` does for a block of samples, to several factors at a lower cost.

    Without process noise, the samples are linear observations H Φ[t] of the block's first state. The R factor of these
    stacked rows carries the same information in at most n rows.

    Args:
        factors: Shape (filters, n, n), before the block's first sample. They are updated in place.
        propagators: Φ, shape (samples + 1, n, n), from `accumulate_propagators`.
        observed_indices: The observed variables.
        noise_std: As for `update_covariance_factor`.
    """
    n = factors.shape[1]
    whitened = propagators[:-1, observed_indices] / np.reshape(noise_std, (-1, 1))
    operator = np.linalg.qr(whitened.reshape(-1, n), mode="r")
    joint_factors = np.vstack([propagators[-1], operator]) @ factors  # of the final state and the observations
    for joint_factor in joint_factors:
        update_covariance_factor(joint_factor, np.arange(n, len(joint_factor)), 1.0)
    factors[:] = joint_factors[:, :n]


@_compile
def _accumulate_block(jacobians: Array) -> Array:
    """The cumulative products, beginning with I, up to the first with an entry above `_MAX_BLOCK_GROWTH`."""
    count, n, _ = jacobians.shape
    propagators = np.empty((count + 1, n, n))
    for i in range(n):
        for j in range(n):
            propagators[0, i, j] = i == j
    for t in range(count):
        np.dot(jacobians[t], propagators[t], propagators[t + 1])
        for value in propagators[t + 1].ravel():
            if abs(value) > _MAX_BLOCK_GROWTH:
                return propagators[: t + 2]
    return propagators
