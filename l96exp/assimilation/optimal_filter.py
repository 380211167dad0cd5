"""What a filter that knows the equations achieves from a window of observations.

The filter starts from the climatological covariance. It is linearized along the true trajectory, so its covariance does
not depend on the observed values. All errors are in climatological standard deviations.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.square_root_filter import (
    accumulate_propagators,
    assimilate_block,
    propagate_covariance_factor,
    update_covariance_factor,
)
from l96exp.assimilation.standardized_system import StandardizedSystem

RECOVERY_ERROR = 0.1  # the state is recovered once its root mean square error is below this
_DRAW_COUNT = 3  # errors for each window and origin; their forecasts are the largest part of the cost
_DIVERGED_ERROR = 1e12
_SMALL_ERROR, _LINEAR_REGIME = 1e-3, 1e-6  # their product is still far above rounding error


class ObservationModel(NamedTuple):
    """The observed variables, and the standard deviation of their noise: one value, or one for each."""

    indices: Array
    noise_std: float | Array

    @property
    def noise_level(self) -> float:
        """`noise_std`, or the mean of several values to two digits."""
        return float(f"{np.mean(self.noise_std):.2g}" if np.ndim(self.noise_std) else self.noise_std)


def find_recovery_window(
    jacobian_chunks: Iterable[Array], prior_factor: Array, observation: ObservationModel, scored_count: int
) -> float:
    """Return the number of samples until the state is recovered, or inf if the Jacobians end first.

    Args:
        jacobian_chunks: Consecutive arrays of shape (samples, n, n), from each sample to the next.
        prior_factor: L, shape (n, n), for which L Lᵀ is the covariance before the first sample.
        observation: What each sample observes.
        scored_count: The error is that of this many leading variables.
    """
    factor, sample_count = prior_factor.copy(), 0
    for jacobians in jacobian_chunks:
        errors = np.sqrt(propagate_covariance_factor(factor, jacobians, *observation)[:, :scored_count].mean(axis=1))
        if (errors < RECOVERY_ERROR).any():
            return sample_count + 1 + int(np.argmax(errors < RECOVERY_ERROR))
        if not errors[-1] < _DIVERGED_ERROR:
            break
        sample_count += len(jacobians)
    return np.inf


def compute_valid_steps(
    system: StandardizedSystem,
    state: Array,
    observations: Sequence[ObservationModel],
    windows: Array,
    max_lead: int,
    valid_error: float,
    rng: np.random.Generator,
) -> Array:
    """Return the mean valid steps of forecasts from one origin, shape (observations, windows).

    Errors are drawn from each analysis covariance and forecast with the nonlinear equations. All windows end at the
    same origin and share their random numbers, so the differences between windows have little sampling noise.

    Args:
        system: The dynamics.
        state: The true state at the first sample of the longest window.
        observations: The cases, which share the cost of the Jacobians.
        windows: In increasing order.
        max_lead: A forecast that is still valid here counts with this many steps.
        valid_error: A forecast is valid until its root mean square error on the observed variables exceeds this.
        rng: The source of the errors.
    """
    factors = np.tile(system.covariance_factor, (len(observations), len(windows), 1, 1))
    for index in reversed(range(len(windows))):  # from the first sample of this window to that of the next shorter one
        sample_count = windows[index] - (windows[index - 1] if index else 1)
        for jacobians in system.generate_jacobians(state, sample_count):
            for propagators in accumulate_propagators(jacobians):
                for observation, case_factors in zip(observations, factors):
                    assimilate_block(case_factors[index:], propagators, *observation)
        state = system.advance_states(state[None], sample_count)[0]
    draws, valid_steps = rng.normal(size=(_DRAW_COUNT, len(state))), []
    for observation, case_factors in zip(observations, factors):
        for factor in case_factors:
            update_covariance_factor(factor, *observation)
        errors = np.vstack([draws @ _compute_symmetric_root(factor) for factor in case_factors])
        valid_steps.append(system.count_valid_steps(state, errors, observation.indices, max_lead, valid_error))
    return np.reshape(valid_steps, (len(observations), len(windows), _DRAW_COUNT)).mean(axis=2)


def measure_linearization_error(
    system: StandardizedSystem, states: Array, observation: ObservationModel, rng: np.random.Generator
) -> float:
    """Return the median relative error of the tangent linear model over one sampling interval.

    The perturbations are the analysis errors after one sample, the largest that the filter has to propagate.

    Args:
        system: The dynamics.
        states: The points of linearization, shape (points, n).
        observation: What each sample observes.
        rng: The source of the perturbations.
    """
    update_covariance_factor(factor := system.covariance_factor.copy(), *observation)
    ratios = []
    for state in states:
        perturbations = rng.normal(size=(_DRAW_COUNT, len(state))) @ factor.T
        linear = perturbations @ next(system.generate_jacobians(state, 1))[0].T
        advanced = system.advance_states(np.vstack([state, state + perturbations * system.scale]))
        with np.errstate(all="ignore"):
            nonlinear = (advanced[1:] - advanced[0]) / system.scale
            ratios.append(np.linalg.norm(nonlinear - linear, axis=1) / np.linalg.norm(linear, axis=1))
    return float(np.median(np.nan_to_num(ratios, nan=np.inf)))


def measure_saturation_ratio(
    system: StandardizedSystem, states: Array, max_lead: int, valid_error: float, rng: np.random.Generator
) -> float:
    """Return the valid steps of small random errors, over those that the tangent linear model predicts.

    The ratio is near 1, unless fast small-scale errors saturate before the observable variables are affected.

    Args:
        system: The dynamics.
        states: The forecast origins, shape (origins, n).
        max_lead: The most leads that are counted.
        valid_error: As for `compute_valid_steps`.
        rng: The source of the errors.
    """
    indices, errors = system.observable_indices, _SMALL_ERROR * rng.normal(size=(1, states.shape[1]))
    nonlinear, linear = (  # scaling the error and the threshold down together keeps the growth linear
        np.mean(
            [1 + system.count_valid_steps(x, factor * errors, indices, max_lead, factor * valid_error) for x in states]
        )
        for factor in (1.0, _LINEAR_REGIME)
    )
    return float(nonlinear / linear)


def _compute_symmetric_root(factor: Array) -> Array:
    """The unique symmetric root of `factor @ factor.T`, with which equal covariances give equal draws."""
    if not np.abs(factor).max() < _DIVERGED_ERROR:
        return _DIVERGED_ERROR * np.eye(len(factor))
    variances, axes = np.linalg.eigh(factor @ factor.T)
    return axes * np.sqrt(np.maximum(variances, 0)) @ axes.T
