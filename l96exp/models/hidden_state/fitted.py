"""A fitted `hidden_state`: its forecasts and its diagnostics."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.dataset import Dataset
from l96exp.models.base import Diagnostics, Traces
from l96exp.models.hidden_state.dynamics import RingDynamics
from l96exp.models.hidden_state.estimator import ENSEMBLE_SIZE, Analysis, StateEstimator
from l96exp.models.hidden_state.parameter_refinement import COEFFICIENT_PRIOR_STD
from l96exp.models.hidden_state.ring_model import DECORRELATION_TIME
from l96exp.models.hidden_state.vector_field import convert_units, format_equation, format_term
from l96exp.parallel import map_in_threads

_CACHE_SIZE = 4000  # ensembles; evaluation forecasts repeatedly from the same histories
_DIAGNOSED_WINDOWS, _PLOTTED_SITES = 24, 4
_MAX_POSTERIOR_RATIO = 0.3  # a coefficient counts as determined if its standard error is below this part of the prior's
_DIVERGED_STATE = 100  # standard deviations
# In decorrelation times. An error of Lorenz 96 grows by a factor of e in 1.5; both values include a margin.
_E_FOLDING_TIME, _SATURATION_TIME = 1.8, 6


@dataclass(frozen=True)
class HiddenStateFit:
    """A forecaster that estimates the ring's state from the window, and integrates an ensemble from it.

    Attributes:
        estimator: The learned dynamics with their smoother.
        covariance: Of the coefficients, shape (terms, terms). None in a fit of version 1 or 2.
        prior: The prior under which the coefficients were found: "energy" or "none".
    """

    estimator: StateEstimator
    covariance: Array | None
    prior: str

    @property
    def dynamics(self) -> RingDynamics:
        """See `models.dynamics`."""
        return RingDynamics(self.estimator, self.covariance)

    @property
    def spread_tracks_error(self) -> bool:
        """See `FittedModel`. The intervals of versions 1 and 2 were calibrated without a spread."""
        return self.covariance is not None

    @property
    def posterior_steps(self) -> int:
        """See `FittedModel`: about the time in which the smallest analysis error grows to saturation."""
        model = self.estimator.model
        e_foldings = max(-np.log(model.noise_std + self.estimator.model_error_std), 0)
        return round((_SATURATION_TIME + _E_FOLDING_TIME * e_foldings) * DECORRELATION_TIME / model.time_step)

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """See `FittedModel.rollout`. The point forecast is the ensemble mean, and a sample is one member."""
        model, ensembles = self.estimator.model, self._get_ensembles(history)
        if rng is not None:
            # Consecutive starts cycle through the members, which stratifies the samples of a repeated history.
            member_indices = (rng.integers(ENSEMBLE_SIZE) + np.arange(len(ensembles))) % ENSEMBLE_SIZE
            ensembles = ensembles[np.arange(len(ensembles)), member_indices, None]

        def forecast_mean(members: Array) -> Array:
            trajectories = model.simulate_observations(members, steps)
            is_bounded = (np.abs(trajectories) < _DIVERGED_STATE).all(axis=(1, 2))  # RK4 is unstable for extreme states
            return trajectories[is_bounded if is_bounded.any() else slice(None)].mean(axis=0)

        return np.array(map_in_threads(forecast_mean, ensembles))

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the number of coefficients, their prior, and the model error's standard deviation."""
        return {
            "parameters": len(self.estimator.model.coefficients),
            "prior_of_best_restart": self.prior,
            "rule_slack": self.estimator.model_error_std,
        }

    def diagnose(self, dataset: Dataset, window: int, mean: float, scale: float) -> Diagnostics:
        """Return the equation in the data's units, its identifiability, and hidden variables in one test window."""
        model, test = self.estimator.model, dataset.test
        origins = subsample_evenly(test.find_origins(window, 1), _DIAGNOSED_WINDOWS)
        estimates = map_in_threads(self.estimator.estimate_state, (test.get_inputs(origins, window) - mean) / scale)
        statements = {
            "equation": format_equation(convert_units(model.coefficients, mean, scale, dataset.dt / model.time_step)),
            **({} if self.covariance is None else {"undetermined": self._describe_identifiability(self.covariance)}),
            "locking": _describe_convergence(estimates),
        }
        if dataset.sampling_interval and (unit := dataset.sampling_interval.unit):
            statements["equation"] += f", with t in {unit}s"
        if not len(sites := np.setdiff1d(np.arange(model.size), model.sites)[:_PLOTTED_SITES]):
            return Diagnostics(statements)
        nodes, end = estimates[0].nodes, origins[0]
        intervals = model.simulate(nodes[:-1], model.shooting_interval, sites).reshape(-1, len(sites))
        estimate = mean + scale * np.vstack([nodes[:1, sites], intervals])[-window:]
        truth = None if dataset.test_state is None else dataset.test_state[end - len(estimate) : end, sites]
        traces = Traces("Hidden variables, estimated from one window", [f"x{site}" for site in sites], estimate, truth)
        return Diagnostics(statements, {"hidden_variables": traces})

    def _describe_identifiability(self, covariance: Array) -> str:
        standard_errors = np.sqrt(np.abs(np.diag(covariance)))
        if len(terms := np.flatnonzero(standard_errors > _MAX_POSTERIOR_RATIO * COEFFICIENT_PRIOR_STD)):
            names = ", ".join(format_term(term) or "the constant" for term in terms.tolist())
            return f"The observations do not determine the coefficients of {names}."
        relative_error = standard_errors.max() / np.abs(self.estimator.model.coefficients).max()
        return f"The observations determine every coefficient, to about {relative_error:.0e} of the largest."

    def _get_ensembles(self, histories: Array) -> Array:
        """The analysis ensembles, shape (starts, ENSEMBLE_SIZE, ring size), from the cache where possible."""
        keys = [hashlib.blake2b(history.tobytes(), digest_size=16).digest() for history in histories]
        cached = self._cache.copy()  # other threads may modify the cache
        missing = {key: history for key, history in zip(keys, histories) if key not in cached}
        estimates = map_in_threads(self.estimator.estimate_state, missing.values())
        computed = {key: estimate.members for key, estimate in zip(missing, estimates)}
        if len(cached) > _CACHE_SIZE:
            self._cache.clear()
        self._cache.update(computed)
        return np.array([computed[key] if key in computed else cached[key] for key in keys])

    @functools.cached_property
    def _cache(self) -> dict[bytes, Array]:
        return {}


def _describe_convergence(estimates: list[Analysis]) -> str:
    count = sum(estimate.has_converged for estimate in estimates)
    remainder = " In the others, the ensemble has the prior's spread." if count < len(estimates) else ""
    return f"The state estimate converged in {count} of {len(estimates)} test windows.{remainder}"
