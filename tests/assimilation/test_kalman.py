"""The filter and the smoother, against statsmodels on a linear Gaussian model, and against dense least squares."""

import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from l96exp.assimilation.extended_kalman_filter import FilterConfig, extended_kalman_filter
from l96exp.assimilation.extended_kalman_smoother import SmoothingProblem, extended_kalman_smoother, group_by_interval
from l96exp.assimilation.normal_equations import ErrorVariances, Linearization, NormalEquations
from l96exp.assimilation.state_space_model import StateSpaceModel, compile_tangent, compile_transition

TRANSITION = np.array([[0.9, 0.3, 0.0], [-0.3, 0.9, 0.1], [0.2, 0.0, 0.7]])
INTERCEPT, OBSERVED = np.array([0.1, 0.0, -0.2]), np.array([0, 2])
INITIAL_MEAN, INITIAL_VARIANCES = np.array([0.5, -1.0, 0.0]), np.array([1.0, 2.0, 0.5])
OBSERVATION_VARIANCE, PROCESS_VARIANCE = 0.04, 0.01


@compile_transition
def advance_affine(state, intercept, constants, jacobian, parameter_jacobian):
    previous, n = state.copy(), len(state)
    for i in range(n):
        state[i] = intercept[i]
        for j in range(n):
            jacobian[i, j] = constants[i * n + j]
            state[i] += jacobian[i, j] * previous[j]
        for j in range(parameter_jacobian.shape[1]):
            parameter_jacobian[i, j] = i == j


@compile_tangent
def multiply_jacobian(jacobian, constants, perturbations, out):
    np.dot(jacobian, perturbations, out)


MODEL = StateSpaceModel(advance_affine, multiply_jacobian, INTERCEPT, TRANSITION.ravel(), 3, OBSERVED)


@pytest.fixture
def emissions():
    """The first sample, which carries the initial distribution, and one later sample are missing."""
    values = np.random.default_rng(0).normal(size=(31, 2))
    values[[0, 12]] = np.nan
    return values


def run_statsmodels(emissions, transition, intercept, process_variances, initial_mean, initial_variances):
    size = len(transition)
    smoother = KalmanSmoother(2, size, tolerance=0)
    smoother.bind(emissions.copy())
    smoother["design"], smoother["obs_cov"] = np.eye(size)[OBSERVED], OBSERVATION_VARIANCE * np.eye(2)
    smoother["transition"], smoother["state_intercept"], smoother["selection"] = transition, intercept, np.eye(size)
    smoother["state_cov"] = process_variances
    smoother.initialize_known(initial_mean, np.diag(initial_variances))
    return smoother.smooth()


def run_filter(emissions, **options):
    config = FilterConfig(OBSERVATION_VARIANCE, PROCESS_VARIANCE)
    return extended_kalman_filter(MODEL, emissions[1:], INITIAL_MEAN, np.diag(INITIAL_VARIANCES), config, **options)


def test_filter_matches_statsmodels(emissions):
    noise = PROCESS_VARIANCE * np.eye(3)
    expected = run_statsmodels(emissions, TRANSITION, INTERCEPT, noise, INITIAL_MEAN, INITIAL_VARIANCES)
    actual = run_filter(emissions)
    np.testing.assert_allclose(actual.filtered_means, expected.filtered_state.T[1:], atol=1e-12)
    np.testing.assert_allclose(actual.final_covariance, expected.filtered_state_cov[..., -1], atol=1e-12)


def test_parameter_estimate_matches_statsmodels_on_the_augmented_state(emissions):
    basis = np.array([[0.3], [0.1], [-0.2]])
    transition, noise = np.block([[TRANSITION, basis], [np.zeros(3), 1]]), np.diag([PROCESS_VARIANCE] * 3 + [0])
    initial_state = np.r_[INITIAL_MEAN, 0], np.r_[INITIAL_VARIANCES, 1]
    expected = run_statsmodels(emissions, transition, np.r_[INTERCEPT, 0], noise, *initial_state)
    actual = run_filter(emissions, parameter_basis=basis)
    np.testing.assert_allclose(actual.parameters, INTERCEPT + basis @ expected.filtered_state[3:, -1], atol=1e-12)
    np.testing.assert_allclose(actual.final_covariance, expected.filtered_state_cov[..., -1], atol=1e-12)


@pytest.mark.parametrize("interval", [1, 3])
def test_smoother_matches_statsmodels(emissions, interval):
    emissions[20, 0] = np.nan
    has_model_error = (np.arange(len(emissions)) + 1) % interval == 0  # only on the step into a node
    noise = PROCESS_VARIANCE * np.eye(3)[..., None] * has_model_error
    expected = run_statsmodels(emissions, TRANSITION, INTERCEPT, noise, INITIAL_MEAN, INITIAL_VARIANCES)

    grouped = group_by_interval(emissions, interval)
    prior_means, prior_variances = np.zeros((len(grouped), 3)), np.full((len(grouped), 3), np.inf)
    prior_means[0], prior_variances[0] = INITIAL_MEAN, INITIAL_VARIANCES
    variances = ErrorVariances(
        np.full((len(grouped), 2 * interval), OBSERVATION_VARIANCE), np.full((len(grouped) - 1, 3), PROCESS_VARIANCE)
    )
    problem = SmoothingProblem(grouped, prior_means, prior_variances)
    actual = extended_kalman_smoother(MODEL, problem, np.ones_like(prior_means), [lambda _: variances])

    np.testing.assert_allclose(actual.smoothed_means, expected.smoothed_state.T[::interval], atol=1e-9)
    factor = actual.equations.get_final_precision_factor()
    np.testing.assert_allclose(np.linalg.inv(factor.T @ factor), expected.smoothed_state_cov[..., -1], atol=1e-9)
    covariances = actual.equations.compute_marginal_covariances()
    np.testing.assert_allclose(covariances, expected.smoothed_state_cov.T[::interval], atol=1e-9)


def test_normal_equations_with_parameters_match_dense_least_squares():
    rng, (node_count, n, row_count, parameter_count) = np.random.default_rng(0), (4, 5, 3, 2)
    linearization = Linearization(
        observation_residuals=rng.normal(size=(node_count, row_count)),
        defects=rng.normal(size=(node_count - 1, n)),
        prior_residuals=rng.normal(size=(node_count, n)),
        jacobians=rng.normal(size=(node_count, row_count + n, n + parameter_count)),
    )
    prior_stds, state_columns = rng.uniform(1, 2, (node_count, n)), node_count * n
    dense = np.zeros((node_count, row_count + n, state_columns + parameter_count))
    for node in range(node_count):
        dense[node][:, np.r_[node * n : (node + 1) * n, -parameter_count:0]] = linearization.jacobians[node]
        dense[node, row_count:, :state_columns] -= np.eye(n, state_columns, (node + 1) * n)
    prior_rows = np.eye(state_columns, state_columns + parameter_count) / prior_stds.reshape(-1, 1)
    design = np.vstack([*dense[:, :row_count] / 2, *dense[:-1, row_count:] / 0.5, prior_rows])
    targets = -np.concatenate([(residual / std).ravel() for residual, std in zip(linearization, (2, 0.5, prior_stds))])
    variances = ErrorVariances(np.full((node_count, row_count), 2.0**2), np.full((node_count - 1, n), 0.5**2))
    equations = NormalEquations(linearization, variances, prior_stds**2)

    expected_node_step = np.linalg.lstsq(design[:, :state_columns], targets)[0]
    np.testing.assert_allclose(equations.solve_node_step().ravel(), expected_node_step)
    reduced = equations.eliminate_nodes()
    change = np.linalg.solve(reduced.precision, reduced.descent)
    joint_step = np.r_[reduced.node_step - reduced.node_sensitivity @ change, change]
    np.testing.assert_allclose(joint_step, np.linalg.lstsq(design, targets)[0])
