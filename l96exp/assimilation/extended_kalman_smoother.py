"""The iterated extended Kalman smoother: weak-constraint 4D-Var, solved by Gauss–Newton with multiple shooting.

The unknowns are the states z[j] at the *nodes*, the first samples of equal shooting intervals. Inside an interval the
trajectory follows the dynamics exactly. With M the map over one interval, the cost is

    Σ (H x[t] − y[t])² / r[t]  +  Σ (M(z[j]) − z[j + 1])² / q[j]  +  Σ (z[j] − prior_means[j])² / prior_variances[j]

The terms are the observation residuals, the continuity defects and the prior. For linear dynamics and intervals of one
sample, one iteration gives the means of the Rauch–Tung–Striebel smoother.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.normal_equations import ErrorVariances, Linearization, NormalEquations
from l96exp.assimilation.state_space_model import CompiledFunction, StateSpaceModel, compile_numeric

# Maps the current continuity defects, (nodes - 1, n), to the variances of one iteration.
type ErrorModel = Callable[[Array], ErrorVariances]


class SmoothingProblem(NamedTuple):
    """The data of the cost function."""

    emissions: Array  # (nodes, samples in an interval, m), from `group_by_interval`; NaN where nothing is observed
    prior_means: Array  # (nodes, n)
    prior_variances: Array  # (nodes, n); may be infinite


class SmootherOutput(NamedTuple):
    """The smoother's estimate, and the linearization from which its last iteration started."""

    smoothed_means: Array  # (nodes, n)
    defects: Array  # (nodes - 1, n)
    equations: NormalEquations  # they give the covariance of the last node


def extended_kalman_smoother(
    model: StateSpaceModel,
    problem: SmoothingProblem,
    initial_nodes: Array,
    error_models: Iterable[ErrorModel],
    *,
    apply_step: Callable[[Array, Array], Array] = np.add,
) -> SmootherOutput:
    """Run one Gauss–Newton iteration for each error model.

    Args:
        model: The dynamics and the observed variables.
        problem: The emissions and the prior.
        initial_nodes: The first point of linearization, shape (nodes, n).
        error_models: At least one. A sequence with decreasing q anneals toward strong-constraint 4D-Var.
        apply_step: Maps the nodes and the Gauss–Newton step to the new nodes; a trust region goes here.

    Returns:
        The nodes after the last iteration.
    """
    nodes = initial_nodes
    for error_model in error_models:
        linearization = linearize_trajectory(model, problem, nodes)
        equations = NormalEquations(linearization, error_model(linearization.defects), problem.prior_variances)
        nodes = apply_step(nodes, equations.solve_node_step())
    return SmootherOutput(nodes, linearization.defects, equations)


def group_by_interval(emissions: Array, interval: int) -> Array:
    """Reshape emissions (samples, m) to (nodes, interval, m), padded with NaN so that the last sample is a node."""
    padding = ((-(len(emissions) - 1) % interval, interval - 1), (0, 0))
    return np.pad(emissions, padding, constant_values=np.nan).reshape(-1, interval, emissions.shape[1])


def linearize_trajectory(
    model: StateSpaceModel, problem: SmoothingProblem, nodes: Array, *, with_parameters: bool = False
) -> Linearization:
    """Integrate every interval from its node, together with the tangent linear model.

    Args:
        model: The dynamics and the observed variables.
        problem: The emissions and the prior.
        nodes: Shape (nodes, n).
        with_parameters: Whether the Jacobians get further columns for the model's parameters.

    Returns:
        The residuals of the cost function, and their Jacobians.
    """
    parameter_count = len(model.parameters) if with_parameters else 0
    residuals, defects, jacobians = _integrate_intervals(*model, problem.emissions, nodes, parameter_count)
    return Linearization(residuals, defects, nodes - problem.prior_means, jacobians)


@compile_numeric
def _integrate_intervals(
    transition: CompiledFunction,
    tangent: CompiledFunction,
    parameters: Array,
    constants: Array,
    jacobian_width: int,
    observed_indices: Array,
    steps_per_sample: int,
    emissions: Array,
    nodes: Array,
    parameter_count: int,
) -> tuple[Array, Array, Array]:
    (node_count, interval, channel_count), n = emissions.shape, nodes.shape[1]
    row_count, column_count = interval * channel_count, n + parameter_count
    residuals, defects = np.zeros((node_count, row_count)), np.empty((node_count - 1, n))
    jacobians = np.zeros((node_count, row_count + n, column_count))
    state, step_jacobian, parameter_jacobian = (
        np.empty(n),
        np.empty((n, jacobian_width)),
        np.empty((n, parameter_count)),
    )
    sensitivity, next_sensitivity = np.empty((n, column_count)), np.empty((n, column_count))
    for node in range(node_count):
        sensitivity.fill(0.0)
        for i in range(n):
            state[i], sensitivity[i, i] = nodes[node, i], 1.0
        for sample in range(interval):
            for channel, index in enumerate(observed_indices):
                if not np.isnan(emissions[node, sample, channel]):
                    row = sample * channel_count + channel
                    residuals[node, row] = state[index] - emissions[node, sample, channel]
                    for j in range(column_count):
                        jacobians[node, row, j] = sensitivity[index, j]
            for _ in range(steps_per_sample):
                transition(state, parameters, constants, step_jacobian, parameter_jacobian)
                tangent(step_jacobian, constants, sensitivity, next_sensitivity)
                sensitivity, next_sensitivity = next_sensitivity, sensitivity
                for i in range(n):
                    for j in range(parameter_count):
                        sensitivity[i, n + j] += parameter_jacobian[i, j]
        if node < node_count - 1:
            for i in range(n):
                defects[node, i] = state[i] - nodes[node + 1, i]
                for j in range(column_count):
                    jacobians[node, row_count + i, j] = sensitivity[i, j]
    return residuals, defects, jacobians
