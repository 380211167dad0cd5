"""State estimation from one history: initialize, smooth with annealed model error, and restart what has not converged.

A cell (node, site) has converged if the continuity defects around it are within twice the model error's standard
deviation. Elsewhere the model error grows with the defects, so an unconverged region does not corrupt the others.
"""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular
from scipy.ndimage import maximum_filter, uniform_filter

from l96exp.arrays import Array
from l96exp.assimilation.extended_kalman_smoother import (
    SmootherOutput,
    SmoothingProblem,
    extended_kalman_smoother,
    group_by_interval,
)
from l96exp.assimilation.normal_equations import ErrorVariances
from l96exp.data.precision import estimate_noise_variance
from l96exp.models.hidden_state.initializer import StateInitializer, UnobservedSpans
from l96exp.models.hidden_state.ring_model import RingModel, build_tracking_config
from l96exp.packing import stored_as

# Values are in climatological standard deviations, and filter sizes in (nodes, sites). The constants are empirical;
# `python -m benchmarks.hidden_state windows` measures their combined effect.
ENSEMBLE_SIZE = 16
MAX_NODES = 100  # 12 decorrelation times; it bounds the cost of one estimate
_RECENT_NODES = 16  # 2 decorrelation times; restarts continue until at least these have converged
_FINAL_NODES, _MAX_DEFECT = 8, 0.008  # a larger local defect in these last nodes indicates a wrong final state
_MIN_NOISE_SAMPLES = 16  # the shortest history whose own noise level is estimated
_BOUNDARY_MODES = ("nearest", "wrap")  # of the filters, in time and around the ring

# The model error's schedule: from the initial value down to the convergence threshold, and then to the fitted value.
_INITIAL_ERROR_STD, _RESTART_ERROR_STD = 0.3, 0.05
_ANNEALING_FACTOR, _FINAL_ANNEALING_FACTOR = 0.45, 0.03
_MIN_CONVERGENCE_STD = 1e-3
_CONVERGENCE_NOISE_RATIO, _MIN_ERROR_NOISE_RATIO = 0.1, 0.01  # lower bounds, as fractions of the observation noise

# The weights of the cost function, and the trust region.
_DEFECT_FILTER_SIZE, _DEFECT_VARIANCE_FACTOR = (3, 5), 1.5  # adds this times the local mean squared defect to q
_INTERVAL_ERROR_RATIO = 0.3  # model error inside an interval counts as observation noise of this relative size
_PRIOR_INFLATION = 3  # the initializer's errors are correlated between nodes, so each counts for less
_OBSERVED_PRIOR_VARIANCE = 3.0  # weak, since the observations have their own term
_MAX_STEP, _MAX_STATE, _MAX_PERTURBATION = 0.7, 8, 3

# Restarts. Every fourth runs the filter from the best node, and the others run it from several random states.
_MAX_RESTARTS, _BEST_NODE_PERIOD = 12, 4
_MIN_RESTARTS, _MAX_WRONG_FRACTION = 3, 0.5  # later restarts are skipped while more of the final sites are wrong
_RESTART_FILTER_SIZE = (9, 7)  # over which the defects around the best node are averaged
_FILTER_MIN_STD, _FILTER_DEFECT_FACTOR, _FILTER_MAX_VARIANCE = 0.02, 100, 0.3  # of the filter's initial variance
_RANDOM_START_COUNT, _RANDOM_START_STD, _MAX_RANDOM_START_NODES = 6, 0.7, 40  # the last bounds a filter's length


class Analysis(NamedTuple):
    """The posterior of the ring's state after one history."""

    members: Array  # (ENSEMBLE_SIZE, ring size), at the history's last sample
    has_converged: bool
    nodes: Array  # (nodes, ring size); the last one is at the history's last sample


@dataclass(frozen=True)
class StateEstimator:
    """The smoother for a ring.

    Attributes:
        model: The learned dynamics and the observation model.
        initializer: Gives the prior of the hidden sites. Without it, the prior is the climatology.
        model_error_std: The size of the continuity defects that the learned coefficients leave.
    """

    model: RingModel = stored_as("smoother")
    initializer: StateInitializer | None = stored_as("guess")
    model_error_std: float = stored_as("slack")

    @property
    def convergence_std(self) -> float:
        """The model error at which convergence is judged."""
        return max(_MIN_CONVERGENCE_STD, self.model_error_std, _CONVERGENCE_NOISE_RATIO * self.model.noise_std)

    def estimate_state(self, history: Array) -> Analysis:
        """Estimate the state at the end of a standardized history, shape (samples, observed sites)."""
        problem, trajectory, is_wrong = self.smooth_history(history)
        is_unconverged = is_wrong[-_FINAL_NODES:].any(axis=0)

        # The seed depends on the history: one set of draws would make some sites' intervals too narrow every time.
        rng = np.random.default_rng((history[-1] > 0).astype(int))
        draws = rng.normal(size=(2, self.model.size, ENSEMBLE_SIZE // 2))
        factor = trajectory.equations.get_final_precision_factor()
        perturbations = solve_triangular(factor, draws[0], check_finite=False).T
        # Near an unconverged cell the posterior covariance is too small, so the prior's spread is added.
        needs_prior_spread = maximum_filter(is_unconverged, _DEFECT_FILTER_SIZE[1], mode="wrap")
        needs_prior_spread[self.model.sites] = False
        perturbations += needs_prior_spread * np.sqrt(problem.prior_variances[-1] / _PRIOR_INFLATION) * draws[1].T
        antithetic = np.clip(np.vstack([perturbations, -perturbations]), -_MAX_PERTURBATION, _MAX_PERTURBATION)
        nodes = trajectory.smoothed_means
        return Analysis(nodes[-1] + antithetic, not is_unconverged.any(), nodes)

    def smooth_history(self, history: Array) -> tuple[SmoothingProblem, SmootherOutput, Array]:
        """Return the problem, its solution, and the cells (nodes, ring size) whose defects indicate a wrong state."""
        estimator = self._adapt_to_noise(history)
        problem = estimator.build_problem(history)
        trajectory = estimator.smooth_with_restarts(problem, history)
        is_wrong = estimator._find_wrong_cells(trajectory)
        schedule = _build_schedule(estimator.convergence_std, estimator.model_error_std)
        return problem, estimator._smooth(problem, trajectory.smoothed_means, schedule), is_wrong

    def build_problem(self, history: Array) -> SmoothingProblem:
        """Return the smoothing problem for the last `MAX_NODES` nodes of a history, with the initializer's prior."""
        model = self.model
        recent = history[-(MAX_NODES - 1) * model.shooting_interval - 1 :]
        emissions = group_by_interval(recent, model.shooting_interval)
        means, variances = np.zeros((len(emissions), model.size)), np.ones((len(emissions), model.size))
        if np.isnan(recent).any():  # only the prior uses the interpolated values
            recent = pd.DataFrame(recent).interpolate(limit_direction="both").fillna(0).to_numpy()
        if self.initializer:
            spans = UnobservedSpans(model.sites, model.size)
            means, variances = self.initializer.predict_nodes(recent, spans, model.shooting_interval, model.noise_std)
        means[:, model.sites] = np.vstack([recent[:1], group_by_interval(recent, model.shooting_interval)[1:, 0]])
        variances[:, model.sites] = _OBSERVED_PRIOR_VARIANCE
        return SmoothingProblem(emissions, means, _PRIOR_INFLATION * variances)

    def smooth_with_restarts(self, problem: SmoothingProblem, history: Array) -> SmootherOutput:
        """Anneal from the prior means and then from restarts, and return the result with the lowest defect cost."""
        rng, node_count = np.random.default_rng(0), len(problem.prior_means)
        best = self.anneal(problem, problem.prior_means, _INITIAL_ERROR_STD)
        has_older_samples = len(history) > (node_count - 1) * self.model.shooting_interval + 1
        for restart in range(-has_older_samples, min(_MAX_RESTARTS, max(_MIN_RESTARTS, node_count // 2))):
            if not self.find_unconverged_cells(best)[-max(_RECENT_NODES, node_count // 2) :].any():
                break
            is_wrong = self._find_wrong_cells(best)
            # A short history has many solutions without defects, and the one nearest to the prior is the best.
            if len(self.model.sites) == self.model.size or node_count <= _FINAL_NODES or not is_wrong.any():
                best = self._smooth(problem, best.smoothed_means, [self.convergence_std])
                continue
            if restart >= _MIN_RESTARTS and is_wrong[-_FINAL_NODES:].any(axis=0).mean() > _MAX_WRONG_FRACTION:
                break
            relaxed = problem
            if restart < 0:  # only the filter can use the samples before the first node
                nodes = self._filter_nodes(history, problem.prior_means, None)[0]
            elif restart % _BEST_NODE_PERIOD == 0:
                nodes = self._filter_from_best_node(problem, best, history)
            else:
                relaxed, nodes = self._filter_from_random_states(problem, best, history, rng)
            best = min(best, self.anneal(relaxed, nodes, _RESTART_ERROR_STD), key=self._compute_defect_cost)
        return best

    def anneal(self, problem: SmoothingProblem, nodes: Array, initial_std: float) -> SmootherOutput:
        """Smooth from `nodes` while the model error decreases from `initial_std` to `convergence_std`."""
        stage_count = max(0, round(np.log(self.convergence_std / initial_std) / np.log(_ANNEALING_FACTOR)))
        schedule = initial_std * _ANNEALING_FACTOR ** np.arange(stage_count + 3)  # about two more at the final value
        return self._smooth(problem, nodes, np.maximum(schedule, self.convergence_std))

    def find_unconverged_cells(self, trajectory: SmootherOutput) -> Array:
        """Return a boolean array of shape (nodes, ring size)."""
        return self._normalize_defects(trajectory) > 1

    def compute_error_variances(self, model_error_std: float, defects: Array) -> ErrorVariances:
        """Return the cost function's variances, which grow where the defects are large."""
        model_variances = model_error_std**2 + _DEFECT_VARIANCE_FACTOR * _average_squared_defects(defects)
        observation_variances = self.compute_observation_variance(model_variances[:, self.model.sites])
        return ErrorVariances(np.tile(observation_variances, self.model.shooting_interval), model_variances[:-1])

    def compute_observation_variance(self, model_variance: Array | float) -> Array | float:
        """Return the expected squared observation residual for that variance of the model error."""
        return self.model.noise_std**2 + _INTERVAL_ERROR_RATIO**2 * model_variance

    def _smooth(self, problem: SmoothingProblem, nodes: Array, schedule: Iterable[float]) -> SmootherOutput:
        error_models = (functools.partial(self.compute_error_variances, std) for std in schedule)
        model = self.model.to_state_space_model()
        return extended_kalman_smoother(model, problem, nodes, error_models, apply_step=apply_clipped_step)

    def _find_wrong_cells(self, trajectory: SmootherOutput) -> Array:
        return _average_squared_defects(trajectory.defects) > max(_MAX_DEFECT, 2 * self.convergence_std) ** 2

    def _normalize_defects(self, trajectory: SmootherOutput) -> Array:
        return _average_squared_defects(trajectory.defects) / (2 * self.convergence_std) ** 2

    def _compute_node_costs(self, trajectory: SmootherOutput) -> Array:
        return np.log1p(self._normalize_defects(trajectory)).mean(axis=1)

    def _compute_defect_cost(self, trajectory: SmootherOutput) -> float:
        """The mean cost of the nodes, with exponentially more weight on recent ones."""
        costs = self._compute_node_costs(trajectory)
        return float(np.average(costs, weights=np.exp(np.arange(-len(costs), 0) / _RECENT_NODES)))

    def _filter_from_best_node(self, problem: SmoothingProblem, trajectory: SmootherOutput, history: Array) -> Array:
        """Replace the nodes after the one with the lowest cost by the states of a filter that starts there."""
        nodes, width = trajectory.smoothed_means, _RESTART_FILTER_SIZE[0]
        costs = uniform_filter(self._compute_node_costs(trajectory), width, mode="constant", cval=1)
        node = int(np.argmin(costs[: -(width // 2)]))
        squares = uniform_filter(
            _average_squared_defects(trajectory.defects), _RESTART_FILTER_SIZE, mode=_BOUNDARY_MODES
        )
        variances = np.minimum(_FILTER_MIN_STD**2 + _FILTER_DEFECT_FACTOR * np.abs(squares[node]), _FILTER_MAX_VARIANCE)
        return self._continue_from_node(history, nodes, node, nodes[node], variances)[0]

    def _filter_from_random_states(
        self, problem: SmoothingProblem, trajectory: SmootherOutput, history: Array, rng: np.random.Generator
    ) -> tuple[SmoothingProblem, Array]:
        """Draw the wrong sites of an early node several times, and keep the filter with the smallest innovations.

        A filter costs a tenth of an annealing. The initializer may be what misled the smoother, so the problem that is
        returned with the nodes has at most a climatological prior at those sites.
        """
        nodes, first = trajectory.smoothed_means, max(0, len(trajectory.smoothed_means) - _MAX_RANDOM_START_NODES)
        is_drawn = maximum_filter(self._find_wrong_cells(trajectory)[first:].any(axis=0), 3, mode="wrap")
        is_drawn[self.model.sites] = False
        variances, candidates = np.where(is_drawn, _FILTER_MAX_VARIANCE, _FILTER_MIN_STD**2), []
        for node in first + rng.integers(max(1, (len(nodes) - first) // 3), size=_RANDOM_START_COUNT):
            draw = problem.prior_means[node] + _RANDOM_START_STD * rng.normal(size=len(is_drawn))
            state = np.where(is_drawn, draw, nodes[node])
            candidates.append(self._continue_from_node(history, nodes, node, state, variances))
        relaxed = problem._replace(prior_variances=np.maximum(problem.prior_variances, is_drawn))
        return relaxed, min(candidates, key=operator.itemgetter(1))[0]

    def _continue_from_node(
        self, history: Array, nodes: Array, node: int, mean: Array, variances: Array
    ) -> tuple[Array, float]:
        """`_filter_nodes` for the nodes after `node`, from that mean and those variances, with the earlier nodes."""
        emissions = history[-(len(nodes) - 1 - node) * self.model.shooting_interval :]
        filtered, innovation = self._filter_nodes(emissions, nodes[node + 1 :], (mean, np.diag(variances)))
        return np.vstack([nodes[: node + 1], filtered]), innovation

    def _filter_nodes(
        self, emissions: Array, fallback: Array, initial_state: tuple[Array, Array] | None
    ) -> tuple[Array, float]:
        """The filtered means at the last `len(fallback)` nodes, and the final nodes' mean squared innovation.

        After a divergence, `fallback` replaces the means and the innovation is infinite.
        """
        interval = self.model.shooting_interval
        config = build_tracking_config(self.model.noise_std**2, self.convergence_std**2 / interval)
        output = self.model.run_filter(emissions, config, initial_state)
        nodes = output.filtered_means[::-interval][: len(fallback)][::-1]
        innovation = output.mean_squared_innovations[-min(_FINAL_NODES * interval, len(emissions) // 2 + 1) :].mean()
        return np.where(np.isfinite(nodes), nodes, fallback), float(np.nan_to_num(innovation, nan=np.inf))

    def _adapt_to_noise(self, history: Array) -> StateEstimator:
        """Use the history's own noise level if that is at least twice the training data's."""
        noise_std = float(np.sqrt(estimate_noise_variance(history))) if len(history) >= _MIN_NOISE_SAMPLES else 0.0
        if not 2 * self.model.noise_std <= noise_std < np.inf:
            return self
        model_error_std = max(self.model_error_std, get_min_model_error(noise_std))
        return StateEstimator(replace(self.model, noise_std=noise_std), self.initializer, model_error_std)


def get_min_model_error(noise_std: float) -> float:
    """Return the model error's standard deviation below which observations with this noise gain nothing."""
    return _MIN_ERROR_NOISE_RATIO * noise_std


def apply_clipped_step(nodes: Array, step: Array) -> Array:
    """Return `nodes + step`, with each entry of the step and of the result clipped to the trust region."""
    return np.clip(nodes + np.clip(step, -_MAX_STEP, _MAX_STEP), -_MAX_STATE, _MAX_STATE)


def _build_schedule(convergence_std: float, final_std: float) -> Array:
    """The model errors of the iterations after convergence. At least the last one is `final_std`."""
    stage_count = 2 + int(np.log(final_std / convergence_std) / np.log(_FINAL_ANNEALING_FACTOR))
    return np.maximum(final_std, convergence_std * _FINAL_ANNEALING_FACTOR ** np.arange(1, stage_count + 1))


def _average_squared_defects(defects: Array) -> Array:
    """The local mean squared defect at each node and site. The last node takes that of its predecessor."""
    padded = np.vstack([defects, defects[-1:] if len(defects) else np.zeros((1, defects.shape[1]))])
    return np.abs(uniform_filter(padded**2, _DEFECT_FILTER_SIZE, mode=_BOUNDARY_MODES))  # rounding can be negative
