"""Refinement of approximate coefficients by weak-constraint 4D-Var, jointly with the states of many histories."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.extended_kalman_smoother import SmoothingProblem, linearize_trajectory
from l96exp.assimilation.normal_equations import NormalEquations, ParameterEquations
from l96exp.models.hidden_state.estimator import StateEstimator, apply_clipped_step, get_min_model_error
from l96exp.parallel import map_in_threads

INITIAL_MODEL_ERROR_STD = 0.02  # allows for coefficients that are wrong by a few percent
COEFFICIENT_PRIOR_STD = 0.1  # in model units, in which the largest coefficients are of order one
# Empirical: the model error's factor from stage to stage, and the iterations within which a stage must converge.
_ANNEALING_FACTOR, _MAX_STAGE_ITERATIONS = 0.3, 4
_MAX_DEFECT_RATIO = 0.1  # a stage has converged if the median squared defect is below this fraction of its variance
# Where the model error is of the order of the observation noise, densely observed noise alone makes the defects that
# large. A stage with a ratio of the two between these bounds does not end the annealing by failing to converge.
_NOISE_DOMINATED_RATIOS = (0.1, 5)


class Refinement(NamedTuple):
    """The estimator with the refined coefficients and their model error, and the coefficients' covariance."""

    estimator: StateEstimator
    covariance: Array  # (terms, terms)


def refine_coefficients(initial: StateEstimator, histories: Array) -> Refinement:
    """Estimate the coefficients while the model error is annealed, and return the last stage that converged.

    Args:
        initial: Its coefficients are the prior mean.
        histories: Shape (histories, samples, observed sites). The half with the fewest unconverged cells is used.
    """
    problems = [initial.build_problem(history) for history in histories]
    trajectories = map_in_threads(lambda pair: initial.smooth_with_restarts(*pair), zip(problems, histories))
    unconverged_fractions = [initial.find_unconverged_cells(trajectory).mean() for trajectory in trajectories]
    selected = np.argsort(unconverged_fractions, kind="stable")[: len(histories) // 2 + 1]
    problems, nodes = [problems[i] for i in selected], [trajectories[i].smoothed_means for i in selected]
    prior_mean, min_error_std = initial.model.coefficients, get_min_model_error(initial.model.noise_std)
    estimator, best = initial, Refinement(initial, COEFFICIENT_PRIOR_STD**2 * np.eye(len(prior_mean)))
    while True:
        for _ in range(_MAX_STAGE_ITERATIONS):
            (estimator, covariance), nodes, has_converged = _take_joint_step(estimator, problems, nodes, prior_mean)
            if has_converged:
                best = Refinement(estimator, covariance)
                break
        else:
            low, high = _NOISE_DOMINATED_RATIOS
            if not low < estimator.model_error_std / estimator.model.noise_std < high:
                return best
        if estimator.model_error_std <= min_error_std:
            return best
        estimator = replace(
            estimator, model_error_std=max(min_error_std, _ANNEALING_FACTOR * estimator.model_error_std)
        )


def _take_joint_step(
    estimator: StateEstimator, problems: list[SmoothingProblem], all_nodes: list[Array], prior_mean: Array
) -> tuple[Refinement, list[Array], bool]:
    """One Gauss–Newton step of the coefficients and all nodes, and whether the stage had converged before it."""
    model, error_std = estimator.model, estimator.model_error_std

    def eliminate_nodes(problem: SmoothingProblem, nodes: Array) -> tuple[ParameterEquations, float]:
        linearization = linearize_trajectory(model.to_state_space_model(), problem, nodes, with_parameters=True)
        variances = estimator.compute_error_variances(error_std, linearization.defects)
        residual_ratio = max(
            np.median(linearization.observation_residuals**2) / estimator.compute_observation_variance(error_std**2),
            np.median(linearization.defects**2) / (_MAX_DEFECT_RATIO * error_std**2),
        )
        return NormalEquations(linearization, variances, problem.prior_variances).eliminate_nodes(), residual_ratio

    systems, residual_ratios = zip(*map_in_threads(lambda pair: eliminate_nodes(*pair), zip(problems, all_nodes)))
    precision = sum(system.precision for system in systems) + np.eye(len(prior_mean)) / COEFFICIENT_PRIOR_STD**2
    descent = sum(system.descent for system in systems) + (prior_mean - model.coefficients) / COEFFICIENT_PRIOR_STD**2
    covariance = np.linalg.inv(precision)
    change = covariance @ descent
    all_nodes = [
        apply_clipped_step(nodes, (system.node_step - system.node_sensitivity @ change).reshape(nodes.shape))
        for nodes, system in zip(all_nodes, systems)
    ]
    estimator = replace(estimator, model=replace(model, coefficients=model.coefficients + change))
    return Refinement(estimator, covariance), all_nodes, bool(np.median(residual_ratios) < 1)
