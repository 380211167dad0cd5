"""The Lyapunov spectrum of a state-space model by repeated orthonormalization (Benettin et al. 1980)."""

from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.assimilation.state_space_model import StateSpaceModel, compile_numeric, linearize_transitions

_RUN_COUNT = 20  # posterior draws, each with its own trajectory
_MAX_RUN_SAMPLES, _MIN_RUN_SAMPLES = 10_000, 500
_MAX_RUN_OPERATIONS = 1e8  # samples * n³, which bounds the cost for a large state
_CHUNK_SAMPLES = 100  # bounds the memory of the Jacobians
_TRANSIENT_FRACTION = 0.1  # of a run, in which the basis aligns with the Lyapunov vectors
_MAX_EXCURSION = 2.0  # a run has left the attractor once a variable exceeds this multiple of its largest known value
_INTERVAL_STDS = 1.96  # a normal 95% interval


class IntervalEstimate(NamedTuple):
    """A point estimate with its 95% interval."""

    value: float
    lower: float
    upper: float


class Invariants(NamedTuple):
    """Properties of an attractor that do not depend on its coordinates."""

    lyapunov_exponent: IntervalEstimate
    kaplan_yorke_dimension: IntervalEstimate


def estimate_invariants(
    model: StateSpaceModel, states: Array, parameter_factor: Array, time_step: float
) -> Invariants | None:
    """Estimate the invariants from free runs, each with its own draw of the parameters.

    The interval is the spread between the runs: it includes the parameters' uncertainty and a run's finite length.
    With hidden variables, the dimension's interval extends down to its integer part: the fraction is inversely
    proportional to a contraction rate off the attractor, which the data bound only from below.

    Args:
        model: The dynamics.
        states: States on the attractor, shape (samples, n), from which the runs start.
        parameter_factor: L, shape (p, k), for which L Lᵀ is the covariance of `model.parameters`.
        time_step: The time between two samples.

    Returns:
        None if more than half of the runs leave the attractor.
    """
    rng, bounds = np.random.default_rng(0), _MAX_EXCURSION * np.abs(states).max(axis=0)
    sample_count = int(np.clip(_MAX_RUN_OPERATIONS / states.shape[1] ** 3, _MIN_RUN_SAMPLES, _MAX_RUN_SAMPLES))
    spectra = []
    for state in subsample_evenly(states, _RUN_COUNT):
        parameters = model.parameters + parameter_factor @ rng.normal(size=parameter_factor.shape[1])
        spectra.append(compute_lyapunov_spectrum(model._replace(parameters=parameters), state, sample_count, bounds))
    bounded = [spectrum / time_step for spectrum in spectra if spectrum is not None]
    if 2 * len(bounded) < len(spectra):
        return None
    values = np.array([(spectrum[0], compute_kaplan_yorke_dimension(spectrum)) for spectrum in bounded])
    centers, margins = np.median(values, axis=0).tolist(), (_INTERVAL_STDS * values.std(axis=0)).tolist()
    exponent, dimension = (IntervalEstimate(mid, mid - margin, mid + margin) for mid, margin in zip(centers, margins))
    if len(model.observed_indices) < states.shape[1]:
        dimension = dimension._replace(lower=min(dimension.lower, float(np.floor(dimension.value))))
    return Invariants(exponent, dimension)


def compute_lyapunov_spectrum(model: StateSpaceModel, state: Array, sample_count: int, bounds: Array) -> Array | None:
    """Return the exponents per sample in decreasing order, or None if an absolute value exceeds `bounds`, (n,)."""
    basis, log_growths = np.linalg.qr(np.random.default_rng(0).normal(size=(len(state), len(state))))[0].copy(), []
    for _ in range(sample_count // _CHUNK_SAMPLES):
        samples, jacobians = linearize_transitions(model, state, _CHUNK_SAMPLES)
        if not (np.abs(samples) <= bounds).all():
            return None
        state = samples[-1]
        log_growths.append(_propagate_basis(basis, jacobians))
    exponents = np.mean(log_growths[int(np.ceil(_TRANSIENT_FRACTION * len(log_growths))) :], axis=0) / _CHUNK_SAMPLES
    return np.sort(exponents)[::-1]


def compute_kaplan_yorke_dimension(spectrum: Array) -> float:
    """Return j + (λ₁ + … + λⱼ) / |λⱼ₊₁|, where j is the most exponents with a sum that is not negative."""
    sums = np.cumsum(np.append(0.0, spectrum))
    count = int(np.flatnonzero(sums >= 0)[-1])
    return float(count if count == len(spectrum) else count + sums[count] / -spectrum[count])


@compile_numeric
def _propagate_basis(basis: Array, jacobians: Array) -> Array:
    """Advance the orthonormal rows of `basis` in place by modified Gram–Schmidt, and return each row's log growth."""
    n = len(basis)
    log_growths, advanced = np.zeros(n), np.empty((n, n))
    for t in range(len(jacobians)):
        np.dot(basis, jacobians[t].T, advanced)
        for i in range(n):
            for earlier in range(i):
                projection = 0.0
                for j in range(n):
                    projection += advanced[i, j] * basis[earlier, j]
                for j in range(n):
                    advanced[i, j] -= projection * basis[earlier, j]
            norm = 1e-300  # keeps a singular Jacobian's logarithm finite
            for j in range(n):
                norm += advanced[i, j] ** 2
            norm = np.sqrt(norm)
            log_growths[i] += np.log(norm)
            for j in range(n):
                basis[i, j] = advanced[i, j] / norm
    return log_growths
