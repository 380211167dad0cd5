"""The learned equation of a ring as `LearnedDynamics`: its states, its terms and its attractor."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import maximum_filter

from l96exp.arrays import Array, factorize_covariance
from l96exp.assimilation.extended_kalman_smoother import linearize_trajectory
from l96exp.models.dynamics import Attractor, StateEstimate, StateVariable
from l96exp.models.equations import Equations, Term
from l96exp.models.hidden_state.estimator import MAX_NODES, StateEstimator
from l96exp.models.hidden_state.vector_field import CONSTANT_FACTOR, STENCIL_RADIUS, STENCIL_SIZE, TERMS
from l96exp.parallel import map_in_threads

_MARGIN_NODES = 16  # 2 decorrelation times; the estimates this close to a chunk's end come from the next chunk
_SPIN_UP_NODES, _ATTRACTOR_NODES = 400, 1000  # 50 and 125 decorrelation times


@dataclass(frozen=True)
class RingDynamics:
    """See `LearnedDynamics`.

    Attributes:
        estimator: The learned equation with its smoother.
        covariance: Of the coefficients, shape (terms, terms). If it is None, the standard errors are NaN.
    """

    estimator: StateEstimator
    covariance: Array | None

    def get_variables(self) -> list[StateVariable]:
        """Return `x0`, `x1`, … for all sites. The channels of a ring share one mean and scale."""
        return [StateVariable(f"x{site}", 0) for site in range(self.estimator.model.size)]

    def smooth_states(self, history: Array) -> StateEstimate:
        """Estimate every site at every row of `history`, (rows, observed sites), in overlapping chunks."""
        interval = self.estimator.model.shooting_interval
        chunk_length, margin = (MAX_NODES - 1) * interval + 1, _MARGIN_NODES * interval
        stride = chunk_length - 2 * margin

        def smooth_rows(first: int) -> Array:
            start = max(0, min(first - margin, len(history) - chunk_length))
            return self._smooth_chunk(history[start : start + chunk_length])[:, first - start :][:, :stride]

        return StateEstimate(*np.concatenate(map_in_threads(smooth_rows, range(0, len(history), stride)), axis=1))

    def get_equations(self) -> Equations:
        """Return the equation once for each site, with tied coefficients."""
        model = self.estimator.model
        offsets = [term[term != CONSTANT_FACTOR] - STENCIL_RADIUS for term in TERMS]
        terms = [
            Term(site, tuple(sorted(((site + term_offsets) % model.size).tolist())))
            for site in range(model.size)
            for term_offsets in offsets
        ]
        factor = np.full((len(TERMS), 1), np.nan) if self.covariance is None else factorize_covariance(self.covariance)
        coefficients = np.tile(model.coefficients, model.size)
        return Equations(terms, model.time_step * coefficients, model.time_step * np.tile(factor, (model.size, 1)))

    def get_attractor(self) -> Attractor | None:
        """Return None if the model error is significant beside the observation noise, or its covariance is unknown."""
        model = self.estimator.model
        if self.covariance is None or self.estimator.model_error_std >= self.estimator.convergence_std:
            return None
        state, interval = 0.3 * np.random.default_rng(0).normal(size=(1, model.size)), model.shooting_interval
        states = model.simulate(state, (_SPIN_UP_NODES + _ATTRACTOR_NODES) * interval)[0, ::interval][_SPIN_UP_NODES:]
        if not np.isfinite(states).all():
            return None
        noise_stds = np.full(len(model.sites), model.noise_std)
        return Attractor(model.to_state_space_model(), states.copy(), noise_stds, factorize_covariance(self.covariance))

    def _smooth_chunk(self, history: Array) -> Array:
        """The means and the standard deviations, shape (2, rows, ring size)."""
        model = self.estimator.model
        problem, trajectory, is_wrong = self.estimator.smooth_history(history)
        nodes, interval = trajectory.smoothed_means, model.shooting_interval
        # If every site is observed to be zero, the residuals are the states, and their Jacobians propagate the errors.
        fully_observed = model.to_state_space_model()._replace(observed_indices=np.arange(model.size))
        zeros = np.zeros((len(nodes), interval, model.size))
        linearization = linearize_trajectory(fully_observed, problem._replace(emissions=zeros), nodes)
        propagators = linearization.jacobians[:, : -model.size]
        variances = np.vecdot(propagators @ trajectory.equations.compute_marginal_covariances(), propagators)
        # Around a wrong cell the posterior covariance is too small, so the climatological variance is added.
        is_uncertain = maximum_filter(is_wrong, (_MARGIN_NODES + 1, STENCIL_SIZE), mode=("nearest", "wrap"))
        is_uncertain[:, model.sites] = False
        stds = np.sqrt(variances + np.tile(is_uncertain, interval))
        rows = np.reshape([linearization.observation_residuals, stds], (2, -1, model.size))
        return rows[:, : rows.shape[1] - interval + 1][:, -len(history) :]
