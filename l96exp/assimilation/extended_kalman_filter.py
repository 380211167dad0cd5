"""The extended Kalman filter, with optional joint parameter estimation and adaptive inflation."""

from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.state_space_model import CompiledFunction, StateSpaceModel, compile_numeric

# The filter expects standardized variables: the climatological variance is 1.
_DIVERGED_STATE = 25.0  # a larger absolute value ends the run
# Adaptive inflation follows an exponential moving average of the normalized innovation squared (NIS), whose expected
# value is 1. The three values are heuristics: an average over about five updates, a margin, and a bound on one outlier.
_NIS_SMOOTHING = 0.2
_NIS_THRESHOLD = 1.5
_MAX_NIS = 100.0


class FilterConfig(NamedTuple):
    """The error model. With the defaults of the adaptive terms, the filter is the textbook one.

    Linearizing far from the truth makes a filter overconfident. The adaptive terms counter that in proportion to the
    local forecast variance σ², and so vanish as the filter converges.

    Attributes:
        observation_variance: r, the variance of each observation's error: a scalar, or one value for each channel.
        process_variance: q, added to the variances at every transition: a scalar, or one value for each variable.
        linearization_variance: Adds this times min(σ², 1)² to q.
        observation_error_inflation: Adds this times σ² to r.
        covariance_inflation: γ. Where the mean NIS exceeds its threshold by a factor e, the standard deviation is
            multiplied by 1 + γ log e.
        parameter_drift: Adds this times the mean σ² to each estimated parameter's variance at every transition.
        update_interval: The number of samples from one update to the next.
    """

    observation_variance: float | Array
    process_variance: float | Array = 0.0
    linearization_variance: float = 0.0
    observation_error_inflation: float = 0.0
    covariance_inflation: float = 0.0
    parameter_drift: float = 0.0
    update_interval: int = 1


class Localization(NamedTuple):
    """What is local to each state variable, for the adaptive terms of `FilterConfig`."""

    state_indices: Array  # (n, neighbors): σ² is the mean variance of these variables
    emission_indices: Array  # (n, neighbors): the largest NIS of these channels sets the inflation


class FilterOutput(NamedTuple):
    """The filter's estimates. Those for each sample are NaN from a divergence on."""

    filtered_means: Array  # (samples, n)
    forecast_stds: Array  # (samples,): the root mean local variance before each update
    mean_squared_innovations: Array  # (samples,): of the latest update
    final_covariance: Array  # (n + k, n + k): of the state and the k estimated parameter directions
    parameters: Array  # (p,): after the last sample


def extended_kalman_filter(
    model: StateSpaceModel,
    emissions: Array,
    initial_mean: Array,
    initial_covariance: Array,
    config: FilterConfig,
    *,
    parameter_basis: Array | None = None,
    localization: Localization | None = None,
    starts_at_first_emission: bool = False,
) -> FilterOutput:
    """Filter a series of emissions. The channels of a sample are assimilated one at a time.

        predict:  x ← f(x, θ),                  P ← F P Fᵀ + q I
        update:   K = P hᵀ / (h P hᵀ + r),      x ← x + K (y − h x),      P ← P − K h P

    Args:
        model: The dynamics and the observed variables.
        emissions: Shape (samples, m). A NaN is skipped.
        initial_mean: The state one sample before the first emission, shape (n,).
        initial_covariance: Its covariance, shape (n, n).
        config: The error variances.
        parameter_basis: Shape (p, k). The state is augmented with c ~ N(0, I), where θ = model.parameters + basis @ c.
        localization: By default each variable's own variance, and every channel's innovations, are local to it.
        starts_at_first_emission: Whether the initial mean and covariance are those at the first emission instead.

    Returns:
        The filtered means, the final covariance and parameters, and diagnostics.
    """
    state_size, channel_count = len(initial_mean), len(model.observed_indices)
    basis = np.zeros((len(model.parameters), 0)) if parameter_basis is None else np.ascontiguousarray(parameter_basis)
    covariance, parameters = np.eye(state_size + basis.shape[1]), model.parameters.copy()
    covariance[:state_size, :state_size] = initial_covariance
    localization = localization or Localization(
        np.arange(state_size).reshape(-1, 1), np.tile(np.arange(channel_count), (state_size, 1))
    )
    means, stds, innovations = _run_filter(
        *model._replace(parameters=parameters),
        np.ascontiguousarray(emissions),
        np.array(initial_mean, dtype=float),
        covariance,
        basis,
        starts_at_first_emission,
        config._replace(observation_variance=0.0, process_variance=0.0),
        np.full(channel_count, config.observation_variance, dtype=float),
        np.full(state_size, config.process_variance, dtype=float),
        *localization,
    )
    return FilterOutput(means, stds, innovations, covariance, parameters)


@compile_numeric
def _run_filter(
    transition: CompiledFunction,
    tangent: CompiledFunction,
    parameters: Array,
    constants: Array,
    jacobian_width: int,
    observed_indices: Array,
    steps_per_sample: int,
    emissions: Array,
    mean: Array,
    covariance: Array,
    basis: Array,
    starts_at_first_emission: bool,
    config: FilterConfig,
    observation_variances: Array,
    process_variances: Array,
    state_neighbors: Array,
    emission_neighbors: Array,
) -> tuple[Array, Array, Array]:
    """The filter's loop. It updates `parameters`, `mean` and `covariance` in place."""
    sample_count, n, size = len(emissions), len(mean), len(covariance)
    means = np.full((sample_count, n), np.nan)
    stds, innovations = np.full(sample_count, np.nan), np.full(sample_count, np.nan)
    jacobian, parameter_jacobian = np.empty((n, jacobian_width)), np.empty((n, len(parameters) if size > n else 0))
    product, gain = np.empty((size, size)), np.empty(size)
    local_variances, mean_nis, mean_squared_innovation = np.ones(n), np.ones(len(observed_indices)), 1.0
    for t in range(sample_count):
        for _ in range(steps_per_sample if t or not starts_at_first_emission else 0):
            transition(mean, parameters, constants, jacobian, parameter_jacobian)
            for is_second_pass in (False, True):  # F P Fᵀ = F (F P)ᵀ
                tangent(jacobian, constants, covariance[:n], product[:n])
                if size > n:
                    product[:n] += parameter_jacobian @ basis @ covariance[n:]
                    product[n:] = covariance[n:]
                _transpose(product, is_second_pass, covariance)
            _add_process_noise(covariance, process_variances, local_variances, state_neighbors, config)
        if t % config.update_interval == 0 and not np.isnan(emissions[t]).all():
            mean_squared_innovation = 0.0
            for channel, index in enumerate(observed_indices):
                innovation = emissions[t, channel] - mean[index]
                if np.isnan(innovation):
                    continue
                variance = covariance[index, index] + observation_variances[channel]
                variance += config.observation_error_inflation * local_variances[index]
                mean_squared_innovation += innovation**2 / len(observed_indices)
                mean_nis[channel] += _NIS_SMOOTHING * (min(innovation**2 / variance, _MAX_NIS) - mean_nis[channel])
                _condition_covariance(covariance, index, variance, gain)
                for i in range(n):
                    mean[i] += gain[i] * innovation
                for i in range(n, size):
                    for k in range(len(parameters)):
                        parameters[k] += basis[k, i - n] * gain[i] * innovation
            _inflate_covariance(covariance, mean_nis, local_variances, emission_neighbors, config.covariance_inflation)
        if not np.abs(mean).max() < _DIVERGED_STATE:
            break
        means[t], stds[t], innovations[t] = mean, np.sqrt(local_variances.mean()), mean_squared_innovation
    return means, stds, innovations


@compile_numeric
def _add_process_noise(
    covariance: Array, variances: Array, local_variances: Array, neighbors: Array, config: FilterConfig
) -> None:
    """Recompute `local_variances`, and add the process noise to the diagonal of `covariance`."""
    n, neighbor_count = neighbors.shape
    for i in range(n):
        local_variances[i] = 0.0
        for k in range(neighbor_count):
            local_variances[i] += covariance[neighbors[i, k], neighbors[i, k]] / neighbor_count
    for i in range(n):
        covariance[i, i] += variances[i] + config.linearization_variance * min(local_variances[i], 1.0) ** 2
    drift = config.parameter_drift * local_variances.mean()
    for i in range(n, len(covariance)):
        covariance[i, i] += drift


@compile_numeric
def _transpose(matrix: Array, symmetrize: bool, out: Array) -> None:
    for i in range(len(out)):
        for j in range(len(out)):
            out[i, j] = (matrix[i, j] + matrix[j, i]) / 2 if symmetrize else matrix[j, i]


@compile_numeric
def _condition_covariance(covariance: Array, index: int, innovation_variance: float, gain: Array) -> None:
    """Condition on an observation of variable `index`, and write the Kalman gain to `gain`."""
    size, scale = len(gain), 1 / np.sqrt(innovation_variance)
    for i in range(size):
        gain[i] = covariance[index, i] * scale  # subtracting this vector's outer product keeps P exactly symmetric
    for i in range(size):
        factor = gain[i]
        for j in range(size):
            covariance[i, j] -= factor * gain[j]
    for i in range(size):
        gain[i] *= scale


@compile_numeric
def _inflate_covariance(
    covariance: Array, mean_nis: Array, local_variances: Array, channels: Array, gain: float
) -> None:
    """Scale up the variables whose `channels` have large innovations, unless their variance is climatological."""
    factors = np.ones(len(covariance))
    for i in range(len(channels)):
        excess = 1.0
        for k in range(channels.shape[1]):
            excess = max(excess, mean_nis[channels[i, k]] / _NIS_THRESHOLD)
        if excess > 1 and local_variances[i] < 1:
            factors[i] += gain * np.log(excess)
    for i in range(len(factors)):
        factor = factors[i]
        for j in range(len(factors)):
            covariance[i, j] *= factor * factors[j]
