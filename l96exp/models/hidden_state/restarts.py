"""Coefficient search by random restarts of an extended Kalman filter whose state includes the coefficients.

It can reach every vector field of the class, but only where at least about one site in five is observed.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.extended_kalman_filter import FilterConfig, FilterOutput
from l96exp.data.precision import estimate_noise_variance
from l96exp.models.base import TrainingCallback
from l96exp.models.hidden_state.ring_model import TANGENT_STEP, RingModel, build_tracking_config
from l96exp.models.hidden_state.vector_field import DAMPING_TERM, TERMS, build_energy_conserving_basis
from l96exp.parallel import map_in_threads

# Durations are in model time, and values in standard deviations. All constants are empirical.
_ROUND_SIZE, _FINALIST_COUNT = 32, 4  # successive halving with two stages
_FIRST_DURATION, _SECOND_DURATION, _REFINEMENT_DURATION = 25.0, 50.0, 120.0
_INITIAL_COEFFICIENT_STD = 0.7
_FIRST_PRIOR_STD, _SECOND_PRIOR_STD = 0.75, 0.25  # of the coefficients, at the start of each stage
_DRIFT_STD = 0.75 * 0.008**0.5  # of the coefficients' random walk, per tangent step at climatological variance
_UPDATE_TIME = 6 * TANGENT_STEP
_MAX_EXCESS_INNOVATION = 0.2  # of a candidate that is passed on; wrong vector fields have 0.3 to 0.6
_MAX_REPORTED_INNOVATION = 10.0  # stands for a divergence in the loss curve
_REFINEMENT_PASSES, _REFINEMENT_PROCESS_RATIO = 3, 1e-2  # the process variance over the squared excess innovation
_MAX_SPIN_UP_STD = 0.3  # a filter with a larger forecast spread has not converged

_get_excess_innovation = operator.attrgetter("excess_innovation")


@dataclass(frozen=True)
class Candidate:
    """The state of one restart."""

    index: int
    prior: str  # "energy" or "none"
    coefficients: Array
    excess_innovation: float  # the root mean squared innovation, after subtracting the noise variance


class RestartSearch:
    """The search. The result of restart k does not depend on the number of cores.

    Args:
        emissions: The standardized training rows, shape (samples, observed sites).
        model: The ring; its coefficients are ignored.
        prior: "energy", "none", or "auto" for both.
        restart_count: The maximum number of restarts.
        seed: Seed of the initial coefficients and of the choice of rows.
    """

    def __init__(self, emissions: Array, model: RingModel, prior: str, restart_count: int, seed: int) -> None:
        self._emissions, self._model, self._restart_count, self._seed = emissions, model, restart_count, seed
        self._bases = {"energy": build_energy_conserving_basis(), "none": np.eye(len(TERMS))}
        # Three restarts in four assume energy conservation, which leaves fewer local minima.
        self._priors = ["energy", "energy", "energy", "none"] if prior == "auto" else [prior]
        self._noise_variance = estimate_noise_variance(emissions)
        # With infrequent, down-weighted updates, smoothness alone cannot keep the innovations small.
        self._search_config = FilterConfig(
            observation_variance=0.015 + self._noise_variance,
            process_variance=0.0045,
            linearization_variance=0.001,
            observation_error_inflation=0.4,
            covariance_inflation=0.01,
            update_interval=max(1, round(_UPDATE_TIME / model.time_step)),
        )

    def generate_candidates(self, monitor: TrainingCallback) -> Iterator[Candidate]:
        """Yield the best restart of each round, if its filter tracks the observations."""
        for first in range(0, self._restart_count, _ROUND_SIZE):
            indices = range(first, min(first + _ROUND_SIZE, self._restart_count))
            finalists = sorted(map_in_threads(self._run_first_stage, indices), key=_get_excess_innovation)
            best = min(map_in_threads(self._run_second_stage, finalists[:_FINALIST_COUNT]), key=_get_excess_innovation)
            loss = min(best.excess_innovation, _MAX_REPORTED_INNOVATION)
            monitor.report("restarts", indices.stop, self._restart_count, train_loss=loss)
            if best.excess_innovation < _MAX_EXCESS_INNOVATION + 2 * np.sqrt(self._noise_variance):
                yield best

    def refine_candidate(self, candidate: Candidate) -> Array:
        """Return the coefficients after passes with decreasing process noise, in which all of them are free."""
        emissions = self._sample_emissions(candidate.index, _REFINEMENT_DURATION)
        spin_up_rows, fitted_rows = np.split(emissions, [len(emissions) // 5])
        model, innovation = replace(self._model, coefficients=candidate.coefficients), candidate.excess_innovation
        for _ in range(_REFINEMENT_PASSES):
            config = build_tracking_config(self._noise_variance, _REFINEMENT_PROCESS_RATIO * innovation**2)
            spin_up = model.run_filter(spin_up_rows, config)
            if not spin_up.forecast_stds[-1] < _MAX_SPIN_UP_STD:  # a wrong state would corrupt the coefficients
                spin_up = model.run_filter(spin_up_rows, self._search_config)
            initial_state = spin_up.filtered_means[-1], spin_up.forecast_stds[-1] ** 2 * np.eye(model.size)
            output = model.run_filter(fitted_rows, config, initial_state, innovation * np.eye(len(TERMS)))
            if not np.isfinite(output.filtered_means[-1]).all():
                break
            if (new_innovation := self._compute_excess_innovation(output)) < innovation:
                model, innovation = replace(model, coefficients=output.parameters), new_innovation
        return model.coefficients

    def _run_first_stage(self, index: int) -> Candidate:
        prior = self._priors[index % len(self._priors)]
        draw = np.random.default_rng([self._seed, index]).normal(size=self._bases[prior].shape[1])
        coefficients = _INITIAL_COEFFICIENT_STD * self._bases[prior] @ draw
        coefficients[DAMPING_TERM] -= 1
        return self._run_stage(Candidate(index, prior, coefficients, np.inf), _FIRST_DURATION, _FIRST_PRIOR_STD)

    def _run_second_stage(self, candidate: Candidate) -> Candidate:
        return self._run_stage(candidate, _SECOND_DURATION, _SECOND_PRIOR_STD)

    def _run_stage(self, candidate: Candidate, duration: float, prior_std: float) -> Candidate:
        output = replace(self._model, coefficients=candidate.coefficients).run_filter(
            self._sample_emissions(candidate.index, duration),
            self._search_config._replace(parameter_drift=(_DRIFT_STD / prior_std) ** 2),
            parameter_basis=prior_std * self._bases[candidate.prior],
        )
        return Candidate(candidate.index, candidate.prior, output.parameters, self._compute_excess_innovation(output))

    def _sample_emissions(self, index: int, duration: float) -> Array:
        row_count = min(len(self._emissions), round(duration / self._model.time_step))
        first = np.random.default_rng([self._seed, index, row_count]).integers(len(self._emissions) - row_count + 1)
        return self._emissions[first : first + row_count]

    def _compute_excess_innovation(self, output: FilterOutput) -> float:
        """Over the last fifth of the run; infinite after a divergence."""
        squares = output.mean_squared_innovations
        excess = squares[-len(squares) // 5 :].mean() - self._noise_variance
        return float(np.sqrt(abs(excess))) if np.isfinite(excess) else np.inf
