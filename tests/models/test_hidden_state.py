"""`hidden_state` recovers the equation and the state of a ring whose dynamics the tests know."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import build_dataset
from scipy.integrate import solve_ivp

import l96exp
from benchmarks.hidden_state import LORENZ_96, VECTOR_FIELDS, measure_coefficient_error
from l96exp.assimilation.extended_kalman_smoother import SmoothingProblem, linearize_trajectory
from l96exp.data.simulated import estimate_lyapunov_exponent, simulate_dataset
from l96exp.data.windows import Segment
from l96exp.errors import NoResultError
from l96exp.fitting import fit_forecaster
from l96exp.models.base import TrainingCallback
from l96exp.models.dynamics import DataUnits, build_equation_table, compute_invariants
from l96exp.models.hidden_state import HiddenState
from l96exp.models.hidden_state.dynamics import RingDynamics
from l96exp.models.hidden_state.estimator import StateEstimator
from l96exp.models.hidden_state.initializer import UnobservedSpans
from l96exp.models.hidden_state.network import compute_gradients, initialize_weights
from l96exp.models.hidden_state.parameter_refinement import INITIAL_MODEL_ERROR_STD, refine_coefficients
from l96exp.models.hidden_state.ring_model import RingModel
from l96exp.models.hidden_state.vector_field import (
    TERMS,
    build_energy_conserving_pairs,
    convert_units,
    evaluate_terms,
    integrate_ring,
)
from l96exp.parameters.groups import Simulation

EQUATION = "dx[i]/dt = 8.000000 - 1.000000 x[i] - 1.000000 x[i-2] x[i-1] + 1.000000 x[i-1] x[i+1]"
MEAN, SCALE, NOISE_STD = 2.3, 3.6, 0.01
SMALL_RUN = {"model": "hidden_state", "steps": 60_000, "test_steps": 12_000, "starts": 30, "entropy_variables": 1}


def test_integrator_matches_scipy():
    rng = np.random.default_rng(0)
    coefficients, state = rng.normal(size=len(TERMS)), rng.normal(size=9)
    solution = solve_ivp(lambda _, x: evaluate_terms(x) @ coefficients, (0, 0.05), state, rtol=1e-11, atol=1e-11)
    actual = integrate_ring(state[None], coefficients, 0.05, 50, 1, np.arange(9))[0, 0]
    np.testing.assert_allclose(actual, solution.y[:, -1], atol=1e-8)


def test_tangent_linear_model_matches_finite_differences():
    rng, n, step = np.random.default_rng(0), 9, 1e-7
    point = np.r_[rng.normal(size=n), 0.3 * rng.normal(size=len(TERMS))]  # the state, then the coefficients
    model = RingModel(point[n:], np.arange(1), n, 0.02, 0.01)

    def advance_state(values):
        return replace(model, coefficients=values[n:]).simulate(values[None, :n], 1)[0, 0]

    expected = np.array([advance_state(point + offset) - advance_state(point) for offset in step * np.eye(len(point))])
    nodes = np.tile(point[:n], (2, 1))
    problem = SmoothingProblem(np.zeros((2, 1, 1)), nodes, np.ones_like(nodes))
    jacobians = linearize_trajectory(model.to_state_space_model(), problem, nodes, with_parameters=True).jacobians
    np.testing.assert_allclose(jacobians[0, -n:], expected.T / step, atol=3e-5)


def test_pairs_span_all_energy_conserving_quadratics():
    states, pairs = np.random.default_rng(0).normal(size=(100, 20)), build_energy_conserving_pairs()
    energy_rates = np.einsum("si,sit->st", states, evaluate_terms(states))
    np.testing.assert_allclose(energy_rates @ pairs.T, 0, atol=1e-10)
    assert np.linalg.matrix_rank(pairs) == 15 - np.linalg.matrix_rank(energy_rates[:, 6:])


@pytest.mark.parametrize("name", VECTOR_FIELDS)
def test_moment_matching_recovers_coefficients_from_few_sites(name):
    terms, ring_size, sparsities = VECTOR_FIELDS[name]
    assert measure_coefficient_error(terms, ring_size, sparsities[-1], seed=0) < 0.05


def test_wide_span_is_predicted_at_both_ends():
    offsets = UnobservedSpans(np.array([0, 1, 4]), 20).predicted_offsets
    assert [row[row > 0].tolist() for row in offsets] == [[], [1, 2], [1, 2, 3, 4, 11, 12, 13, 14, 15]]


def test_network_gradient_matches_finite_differences():
    rng, step = np.random.default_rng(0), 1e-7
    weights = [weight + 0.02 * rng.normal(size=weight.shape) for weight in initialize_weights(5, 3, rng)]
    batch = rng.normal(size=(6, 5)), rng.normal(size=(6, 3)), rng.integers(2, size=(6, 3))
    loss, gradients = compute_gradients(weights, *batch)
    for index, gradient in enumerate(gradients):
        direction = rng.normal(size=gradient.shape)
        shifted = [*weights[:index], weights[index] + step * direction, *weights[index + 1 :]]
        expected = (compute_gradients(shifted, *batch)[0] - loss) / step
        assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-3, abs=1e-5)


def build_lorenz96_model(n, s, noise_std):
    coefficients = np.array([LORENZ_96.get(tuple(term), 0.0) for term in TERMS])
    return RingModel(convert_units(coefficients, -MEAN / SCALE, 1 / SCALE, 1.0), np.arange(0, n, s), n, 0.01, noise_std)


def test_ensemble_with_fewer_integrator_steps_stays_within_its_spread():
    rng, model = np.random.default_rng(0), build_lorenz96_model(10, 2, 3e-8)
    members = model.simulate(rng.normal(size=(1, 10)), 400)[:, -1] + 1e-7 * rng.normal(size=(20, 10))
    expected, actual = model.simulate(members, 950, model.sites), model.simulate_observations(members, 950)
    errors, spreads = (
        np.abs(difference).mean(axis=(0, 2)) for difference in (actual - expected, expected - expected[0])
    )
    np.testing.assert_array_equal(actual[:, :100], expected[:, :100])
    np.testing.assert_array_less(errors, 0.1 * spreads)


@pytest.fixture(scope="module")
def fully_observed_dynamics():
    rng, model = np.random.default_rng(0), build_lorenz96_model(10, 1, NOISE_STD)
    states = model.simulate(rng.normal(size=(1, 10)), 1800)[0, 400:].reshape(7, 200, 10)
    histories = states + NOISE_STD * rng.normal(size=states.shape)
    return RingDynamics(*refine_coefficients(StateEstimator(model, None, INITIAL_MODEL_ERROR_STD), histories))


def simulate_noisy_states(row_count):
    rng = np.random.default_rng(1)
    states = build_lorenz96_model(10, 1, NOISE_STD).simulate(rng.normal(size=(1, 10)), 400 + row_count)[0, 400:]
    return states, states + NOISE_STD * rng.normal(size=states.shape)


def test_fully_observed_ring_averages_the_noise(fully_observed_dynamics):
    states, history = simulate_noisy_states(200)
    estimate = fully_observed_dynamics.estimator.estimate_state(history)
    assert estimate.has_converged
    assert np.std(estimate.nodes[-1] - states[-1]) < NOISE_STD / 4


def test_states_of_a_long_record_with_missing_values_have_calibrated_errors(fully_observed_dynamics):
    states, history = simulate_noisy_states(903)
    history[:, 3] = history[500:510] = np.nan
    means, stds = fully_observed_dynamics.smooth_states(history)
    assert np.abs(means - states).max() < NOISE_STD
    assert np.std((means - states) / stds) == pytest.approx(1, abs=0.35)


def test_equation_table_has_the_true_terms_within_their_standard_errors(fully_observed_dynamics):
    units = DataUnits([f"x{site}" for site in range(10)], np.full(10, MEAN), np.full(10, SCALE), 0.01)
    table = build_equation_table(fully_observed_dynamics, units).query("variable == 'x0'").set_index("term")
    expected = pd.Series({"1": 8, "x0": -1, "x1*x9": 1, "x8*x9": -1})
    assert sorted(table.index) == sorted(expected.index)
    np.testing.assert_array_less((table["coefficient"] - expected).abs() / table["standard_error"], 4)
    np.testing.assert_array_less(table["standard_error"], 0.01)


def test_lyapunov_exponent_needs_an_equation_without_model_error(fully_observed_dynamics):
    expected = estimate_lyapunov_exponent(Simulation(n=10))
    assert compute_invariants(fully_observed_dynamics, 0.01).lyapunov_exponent.value == pytest.approx(expected, rel=0.1)
    inexact = replace(fully_observed_dynamics.estimator, model_error_std=INITIAL_MODEL_ERROR_STD)
    assert compute_invariants(replace(fully_observed_dynamics, estimator=inexact)) is None


def test_equation_of_a_table_is_per_time_unit():
    states = simulate_dataset(Simulation(n=6, forcing=10, dt=0.02, steps=1500, test_steps=300)).training.values
    numbered, dated = (
        build_dataset(pd.DataFrame(states).add_prefix("x").assign(time=times), ring=6)
        for times in (0.02 * np.arange(1500), pd.date_range("2020-01-01", periods=1500, freq="2min"))
    )
    forecaster = fit_forecaster(numbered, HiddenState(prior="none", restarts=4), 20, 10, 0, TrainingCallback())

    def get_equation(dataset):
        diagnostics = forecaster.model.diagnose(forecaster.fitted, dataset, 20, forecaster.mean, forecaster.scale)
        return diagnostics.statements["equation"]

    assert float(get_equation(numbered).split()[2]) == pytest.approx(10, rel=1e-3)
    assert float(get_equation(dated).split()[2]) == pytest.approx(10 * 0.02 / 2, rel=1e-3)
    assert get_equation(dated).endswith("with t in minutes")


@pytest.fixture(scope="module")
def noise_free_result():
    return l96exp.train(**SMALL_RUN, n=16, s=4, train_steps=200, t_l=160, track=False)


@pytest.mark.slow
def test_equation_and_hidden_variables_are_recovered(noise_free_result):
    assert EQUATION in noise_free_result.notes
    assert any("determine every coefficient" in note for note in noise_free_result.notes)
    assert noise_free_result.metrics["valid_time"] > 14
    model = noise_free_result.model
    states = simulate_dataset(Simulation(n=16, steps=400, test_steps=200, data_seed=5)).training.values
    estimate = model.fitted.estimator.estimate_state((states[:160, ::4] - model.mean) / model.scale)
    np.testing.assert_allclose(model.mean[0] + model.scale[0] * estimate.members.mean(axis=0), states[159], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("corrupt", [lambda history: history[::-1], lambda history: history.round(1)])
def test_corrupted_history_gets_wider_intervals(noise_free_result, corrupt):
    def measure_width(history):
        return np.ptp(noise_free_result.model.predict(history, 30, True)[1][:, -1], axis=0).mean()

    history = noise_free_result.arrays["truth"][:160]
    assert measure_width(history) < 1e-4
    corrupted_width = measure_width(corrupt(history))
    assert corrupted_width > 0.01
    assert corrupted_width < 20


@pytest.mark.slow
def test_short_noisy_window_gives_calibrated_forecasts():
    metrics = l96exp.train(**SMALL_RUN, s=2, t_l=20, noise=0.01, track=False).metrics
    assert metrics["valid_time"] > 3
    assert metrics["coverage_90"] == pytest.approx(0.885, abs=0.085)


@pytest.mark.slow
def test_restarts_recover_the_equation_without_the_prior():
    dataset = simulate_dataset(Simulation(n=12, s=2, steps=30_000, test_steps=3000))
    forecaster = fit_forecaster(dataset, HiddenState(prior="none", train_steps=60), 100, 40, 0, TrainingCallback())
    diagnostics = forecaster.model.diagnose(forecaster.fitted, dataset, 100, forecaster.mean, forecaster.scale)
    assert diagnostics.statements["equation"] == EQUATION


@pytest.mark.slow
def test_white_noise_gives_no_model():
    dataset = simulate_dataset(Simulation(n=12, s=2, steps=6000, test_steps=3000))
    noise = np.random.default_rng(0).normal(size=dataset.training.values.shape)
    dataset = replace(dataset, training=Segment.from_values(noise), validation=Segment.from_values(noise[::-1], 200))
    with pytest.raises(NoResultError, match="did not converge"):
        fit_forecaster(dataset, HiddenState(restarts=2, train_steps=10), 200, 40, 0, TrainingCallback())
