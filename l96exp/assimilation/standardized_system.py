"""A dynamical system in units of its climatological standard deviations, with finite-difference Jacobians."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array, factorize_covariance
from l96exp.assimilation.state_space_model import StateSpaceModel, simulate_states
from l96exp.systems.simulator import NO_VARIABLES, Simulator

_CLIMATOLOGY_SAMPLES = 20_000
_MIN_SCALE = 1e-12  # of a constant variable
_DIFFERENCE_STEP = 1e-6  # standard deviations; it balances truncation against rounding error in a forward difference
_FORECAST_CHUNKS = 64  # after each chunk of leads, the invalid forecasts are dropped
_CHUNK_SAMPLES, _CHUNK_VALUES = 512, 2**17  # bounds on the Jacobians that are computed at once
_ATTRACTOR_RUNS, _MAX_EXCURSION = 20, 2  # free runs of learned dynamics; their bound, in ranges of the known states


@dataclass(frozen=True)
class StandardizedSystem:
    """A system with its climatology. States are in the system's units, and errors in units of `scale`.

    Attributes:
        integrate: Advances states (runs, n) in place by a number of samples, and returns the trajectories of the
            variables with the given indices, (runs, samples, indices). A diverged one is huge or not finite.
        states: States on the attractor, shape (samples, n).
        scale: Each variable's standard deviation, shape (n,).
        covariance_factor: L, shape (n, n), for which L Lᵀ is the climatological covariance in those units.
        observable_indices: The variables that a sensor can measure.
        is_time_dependent: Whether the last variable is the time t.
    """

    integrate: Callable[[Array, int, Array], Array]
    states: Array
    scale: Array
    covariance_factor: Array
    observable_indices: Array
    is_time_dependent: bool = False

    @classmethod
    def from_simulator(cls, simulator: Simulator, seed: int) -> StandardizedSystem:
        """Estimate the climatology from a trajectory that `seed` selects."""
        state = simulator.spin_up(np.random.default_rng(seed))
        states = simulator.advance(state, _CLIMATOLOGY_SAMPLES, np.arange(state.shape[1]))[0]
        scale, covariance = _estimate_moments(states)
        if simulator.system.is_time_dependent:
            # The time t is unbounded, so its variance is meaningless. The unknown is the phase of the forcing.
            time_scale = _estimate_forcing_time(simulator, states)
            covariance[-1] = covariance[:, -1] = 0
            covariance[-1, -1], scale[-1] = (1, time_scale) if time_scale else (0, 1)
        integrate, observable = (
            functools.partial(simulator.advance, allow_divergence=True),
            np.arange(simulator.config.n),
        )
        return cls(
            integrate, states, scale, factorize_covariance(covariance), observable, simulator.system.is_time_dependent
        )

    @classmethod
    def from_learned_model(cls, model: StateSpaceModel, known_states: Array, seed: int) -> StandardizedSystem | None:
        """Estimate the climatology from free runs that start at `known_states` (samples, n); None if one diverges."""

        def integrate(states: Array, sample_count: int, indices: Array) -> Array:
            trajectories = simulate_states(model, states, sample_count)
            states[:] = trajectories[:, -1] if sample_count else states
            return trajectories.take(indices, axis=2)

        starts = np.random.default_rng(seed).choice(known_states, _ATTRACTOR_RUNS)
        states = np.concatenate(simulate_states(model, starts, _CLIMATOLOGY_SAMPLES // _ATTRACTOR_RUNS))
        if not (np.abs(states - known_states.mean(axis=0)) <= _MAX_EXCURSION * np.ptp(known_states, axis=0)).all():
            return None
        scale, covariance = _estimate_moments(states)
        return cls(integrate, states, scale, factorize_covariance(covariance), model.observed_indices)

    def advance_states(self, states: Array, sample_count: int = 1) -> Array:
        """Return copies of states (runs, n) after `sample_count` samples. A diverged one is huge or not finite."""
        advanced = np.array(states, order="C")
        self.integrate(advanced, sample_count, NO_VARIABLES)
        return advanced

    def count_valid_steps(
        self, state: Array, errors: Array, indices: Array, max_lead: int, valid_error: float
    ) -> Array:
        """Integrate perturbed copies of a state, and count the leads for which each stays close to its trajectory.

        Args:
            state: The true state, shape (n,).
            errors: The perturbations, shape (forecasts, n).
            indices: The variables that are compared.
            max_lead: The most leads that are counted.
            valid_error: A forecast is valid until its root mean square error first exceeds this.

        Returns:
            Shape (forecasts,).
        """
        states, active = np.vstack([state, state + errors * self.scale]), np.arange(len(errors))
        valid_steps, chunk_size = np.zeros(len(errors)), -(-max_lead // _FORECAST_CHUNKS)
        weights = self.scale[indices] ** -2 / len(indices)
        for first in range(0, max_lead, chunk_size):
            runs = self.integrate(states, min(chunk_size, max_lead - first), indices)
            with np.errstate(all="ignore"):
                is_valid = np.logical_and.accumulate(np.square(runs[1:] - runs[0]) @ weights <= valid_error**2, axis=1)
            valid_steps[active] += is_valid.sum(axis=1)
            states, active = states[np.r_[True, is_valid[:, -1]]], active[is_valid[:, -1]]
            if not len(active):
                break
        return valid_steps

    def generate_jacobians(self, state: Array, sample_count: int) -> Iterator[Array]:
        """Yield the Jacobians of the next `sample_count` sampling intervals from `state`, in chunks (samples, n, n)."""
        n = len(state)
        offsets = _DIFFERENCE_STEP * np.vstack([np.zeros(n), np.diag(self.scale)])
        chunk_size = int(np.clip(_CHUNK_VALUES // n**2, 1, _CHUNK_SAMPLES))
        for first in range(0, sample_count, chunk_size):
            following = self.integrate(state[None].copy(), min(chunk_size, sample_count - first), np.arange(n))[0]
            perturbed = np.vstack([state, following[:-1]])[:, None] + offsets  # contiguous, so reshape is a view
            self.integrate(perturbed.reshape(-1, n), 1, NO_VARIABLES)
            differences = (perturbed[:, 1:] - perturbed[:, :1]) / (_DIFFERENCE_STEP * self.scale)
            yield np.ascontiguousarray(differences.swapaxes(1, 2))
            state = following[-1]


def _estimate_moments(states: Array) -> tuple[Array, Array]:
    """Each variable's standard deviation, and the covariance in those units."""
    scale = np.maximum(states.std(axis=0), _MIN_SCALE)
    return scale, np.atleast_2d(np.cov(states / scale, rowvar=False))


def _estimate_forcing_time(simulator: Simulator, states: Array) -> float | None:
    """The time in which the forcing changes by its standard deviation: 1 / ω for cos(ωt).

    It is None if the derivative by t vanishes, as for a map or a square wave. The time then counts as known.
    """
    times = np.random.default_rng(0).uniform(states[0, -1], states[-1, -1], size=1000)
    step = _DIFFERENCE_STEP * simulator.config.step
    values, shifted = (
        np.array([simulator.evaluate_kernel(np.append(states[0, :-1], t + offset))[:-1] for t in times])
        for offset in (0, step)
    )
    rate = np.linalg.norm(shifted - values) / (step * np.sqrt(len(times)))
    return float(np.linalg.norm(values.std(axis=0)) / rate) if rate else None
