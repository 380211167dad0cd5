"""`state_space`: its derivatives, what it recovers from noisy data, and when it reports no attractor."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import solve_discrete_are
from scipy.signal import lfilter

from l96exp.assimilation.extended_kalman_filter import FilterConfig, extended_kalman_filter
from l96exp.assimilation.lyapunov_spectrum import compute_kaplan_yorke_dimension
from l96exp.errors import UserError
from l96exp.models.base import Task, TrainingCallback
from l96exp.models.dynamics import DataUnits, build_equation_table, build_state_table, compute_invariants
from l96exp.models.equations import Equations, Term, convert_equations, format_term, prune_terms
from l96exp.models.state_space import StateSpace, growth
from l96exp.models.state_space.latent_model import LatentModel
from l96exp.models.state_space.likelihood import FilterPass, get_parameter_vector, replace_parameter_vector
from l96exp.models.state_space.screening import detect_determinism
from l96exp.models.state_space.sequences import Sequences, cut_sequences
from l96exp.models.state_space.vector_field import VectorField

LORENZ_STEP = 0.04


@functools.cache
def simulate_lorenz():
    def compute_tendency(_, state):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    times = 5 + LORENZ_STEP * np.arange(2000)
    return solve_ivp(compute_tendency, (0, times[-1]), [1, 1, 20], "DOP853", times, rtol=1e-8).y.T


def add_noise(values, level):
    return values + level * values.std(axis=0) * np.random.default_rng(0).normal(size=values.shape)


def build_task(values, **fields):
    """Return the task and its units. The last 20% of the rows validate."""
    mean, scale, end = np.nanmean(values, axis=0), np.nanstd(values, axis=0), int(0.8 * len(values))
    task = Task.from_arrays((values[:end] - mean) / scale, (values[end:] - mean) / scale, 10)
    return replace(task, **fields), DataUnits("xyz"[: values.shape[1]], mean, scale)


def fit_values(values, work_budget, max_dimension=8, **fields):
    task, units = build_task(values, **fields)
    return StateSpace(work_budget=work_budget, max_dimension=max_dimension).fit(task, 0, TrainingCallback()), units


def get_coefficients(fitted, units):
    return build_equation_table(fitted, units).set_index(["variable", "term"]).coefficient.to_dict()


def build_random_problem(is_map=False):
    rng = np.random.default_rng(0)
    weights = 0.02 * rng.normal(size=(3, 14)) - 0.5 * np.eye(3, 14, 1)
    field = VectorField(weights, rng.normal(size=(4, 4)), 2, 1.0 if is_map else 0.4, 1 if is_map else 2, is_map)
    model = LatentModel(field, np.full(3, 0.01), np.array([0.05, 0.1]), np.zeros(3, bool), rng.normal(size=(60, 3)))
    values = np.where(rng.random((60, 2)) < 0.2, np.nan, rng.normal(0, 0.3, (60, 2)))
    emissions, rows = cut_sequences(values, np.zeros(60, bool), 4)
    return model, Sequences(emissions, rows, np.arange(rows.shape[1]))


@pytest.mark.parametrize("is_map", [False, True])
def test_adjoint_matches_finite_differences(is_map):
    model, sequences = build_random_problem(is_map)
    vector = get_parameter_vector(model)

    def compute_loss(offset):
        return FilterPass(replace_parameter_vector(model, vector + offset), sequences).losses.sum()

    expected = [(compute_loss(offset) - compute_loss(-offset)) / 2e-6 for offset in 1e-6 * np.eye(len(vector))]
    np.testing.assert_allclose(FilterPass(model, sequences).compute_gradient(), expected, rtol=1e-5, atol=1e-6)


def test_fixed_gain_gradient_is_exact_for_a_zero_gain():
    model, sequences = build_random_problem()
    model = replace(model, process_variances=np.full(3, 1e-15), states=np.full((60, 3), 0.3))
    result = FilterPass(model, sequences)
    gradient = result.linearize_at_fixed_gain()[1]
    np.testing.assert_allclose(gradient, result.compute_gradient()[: len(gradient)], atol=1e-6)


def test_training_filter_matches_the_shared_filter():
    model, sequences = build_random_problem()
    output = extended_kalman_filter(
        model.field.to_state_space_model(np.arange(2)),
        sequences.emissions[..., 0],
        model.states[0],
        np.diag(model.initial_variances),
        FilterConfig(model.observation_variances, model.process_variances),
        starts_at_first_emission=True,
    )
    rows = sequences.rows[sequences.rows[:, 0] >= 0, 0]
    np.testing.assert_allclose(FilterPass(model, sequences).update_states().states[rows], output.filtered_means[rows])


def test_enlargements_keep_the_likelihood():
    (model, sequences), rng = build_random_problem(), np.random.default_rng(0)
    enlarged = growth.add_variable(growth.raise_degree(growth.add_units(model, 3, rng)), rng)
    np.testing.assert_allclose(FilterPass(enlarged, sequences).losses, FilterPass(model, sequences).losses, atol=1e-9)


def test_sequences_score_each_row_once_and_span_no_gap():
    values = np.arange(300.0)[:, None]
    emissions, rows = cut_sequences(values, values[:, 0] == 100, 5)
    assert sorted(rows[rows >= 0]) == [*range(5, 100), *range(106, 300)]
    assert 100 not in emissions


@pytest.fixture(scope="module")
def lorenz_fit():
    """All variables at 2% noise, as two series with 5% of the cells missing."""
    values = add_noise(simulate_lorenz(), 0.02)
    task, units = build_task(np.vstack([values[1000:], np.full((1, 3), np.nan), values[:1000]]))
    masked = np.where(np.random.default_rng(1).random(task.train.shape) < 0.05, np.nan, task.train)
    task = replace(task, training_segment=replace(task.training_segment, values=masked))
    return StateSpace(work_budget=2).fit(task, 0, TrainingCallback()), units._replace(time_step=LORENZ_STEP)


def test_lorenz_equations_are_recovered(lorenz_fit):
    expected = {
        ("x", "x"): -10,
        ("x", "y"): 10,
        ("y", "x"): 28,
        ("y", "y"): -1,
        ("y", "x*z"): -1,
        ("z", "z"): -8 / 3,
        ("z", "x*y"): 1,
    }
    assert get_coefficients(*lorenz_fit) == pytest.approx(expected, rel=0.02)


def test_lorenz_invariants_are_recovered(lorenz_fit):
    exponent, dimension = compute_invariants(lorenz_fit[0], LORENZ_STEP)
    assert exponent.value == pytest.approx(0.906, rel=0.05)
    assert exponent.lower < 0.906
    assert exponent.upper > 0.906
    assert dimension.value == pytest.approx(2.062, rel=0.01)


def test_smoother_denoises_and_fills_gaps_with_calibrated_errors(lorenz_fit):
    (fitted, units), truth = lorenz_fit, simulate_lorenz()[:600]
    history = add_noise(simulate_lorenz(), 0.02)[:600]
    history[200:210], history[300:400, 2] = np.nan, np.nan
    table = build_state_table(fitted, history, units)
    errors = table[["x", "y", "z"]].to_numpy() - truth
    assert np.sqrt(np.mean((errors / units.scale) ** 2)) < 0.008
    assert np.std(errors / table[["x_std", "y_std", "z_std"]].to_numpy()) == pytest.approx(1, abs=0.4)


def test_long_samples_keep_the_variance_of_the_data(lorenz_fit):
    fitted, units = lorenz_fit
    history = (simulate_lorenz()[None, :50] - units.mean) / units.scale
    assert fitted.rollout(history, 4000, np.random.default_rng(0))[0].std(axis=0) == pytest.approx(1, abs=0.15)


def test_one_noisy_variable_gives_the_noise_level_and_long_forecasts():
    truth = simulate_lorenz()[:, :1]
    fitted, units = fit_values(noisy := add_noise(truth, 0.03), work_budget=3)
    origins = np.arange(1600, 1960, 10)[:, None]
    forecast = fitted.rollout((noisy[origins + np.arange(-100, 0)] - units.mean) / units.scale, 40)
    errors = np.abs(forecast[:, -1] - (truth[origins[:, 0] + 39] - units.mean) / units.scale)
    assert fitted.get_fit_info()["observation_noise"] == pytest.approx(0.03, rel=0.1)
    assert np.median(errors) < 0.05
    assert fitted.estimator.forecast_noise_factor < 1
    dimension = compute_invariants(fitted, LORENZ_STEP).kaplan_yorke_dimension
    assert dimension.lower <= 2
    assert dimension.value == pytest.approx(2.062, rel=0.1)


def test_stochastic_forecasts_stay_near_the_optimal_linear_filter():
    """An AR(1) signal in noise needs its process noise, so the selected factor must not remove it."""
    rng = np.random.default_rng(0)
    values = (lfilter([1], [1, -0.95], rng.normal(size=2500)) + rng.normal(size=2500))[:, None]
    fitted, units = fit_values(values[:1500], work_budget=1)
    rows, origins = (values - units.mean) / units.scale, np.arange(1600, 2500, 3)[:, None]
    errors = fitted.rollout(rows[origins + np.arange(-40, 0)], 1) - rows[origins]
    innovation_variance = 1 + solve_discrete_are(0.95, 1, 1, 1).item()
    assert np.mean(errors**2) * units.scale[0] ** 2 < 1.2 * innovation_variance


def test_clean_logistic_map_is_recovered():
    values = [0.3]
    while len(values) < 500:
        values.append(3.9 * values[-1] * (1 - values[-1]))
    fitted, units = fit_values(np.array(values)[:, None], work_budget=1)
    assert get_coefficients(fitted, units) == pytest.approx({("x", "x"): 3.9, ("x", "x^2"): -3.9}, rel=1e-5)
    assert compute_invariants(fitted).lyapunov_exponent.value == pytest.approx(0.496, rel=0.03)


def test_known_input_drives_the_forecast():
    inputs, response = np.random.default_rng(0).normal(size=100).repeat(8), np.zeros(800)
    for row in range(1, 800):
        response[row] = 0.7 * response[row - 1] + inputs[row]
    values = np.column_stack([inputs, add_noise(response, 0.03)])
    fitted, units = fit_values(values, work_budget=1, exogenous=(0,), targets=np.array([1]))
    rows = (values - units.mean) / units.scale
    forecast = fitted.rollout(rows[None, 700:740], 60, future=rows[None, 740:, :1])[0, :, 1]
    assert np.abs(units.mean[1] + units.scale[1] * forecast - response[740:]).max() < 0.03 * units.scale[1]
    assert compute_invariants(fitted) is None


@pytest.mark.parametrize("transform", [np.asarray, np.cumsum], ids=["noise", "random_walk"])
def test_stochastic_series_has_no_attractor(transform):
    values = transform(np.random.default_rng(0).normal(size=600))[:, None]
    assert not detect_determinism(build_task(values)[0])
    assert compute_invariants(fit_values(values, work_budget=0.5)[0]) is None


def test_noisy_chaos_is_detected():
    assert detect_determinism(build_task(add_noise(simulate_lorenz()[:, :1], 0.1))[0])


def test_too_many_channels_are_refused():
    with pytest.raises(UserError, match="at most 6 channels; got 7"):
        StateSpace().require_suitable(Task.from_arrays(np.zeros((50, 7)), np.zeros((50, 7)), 3))


@pytest.mark.parametrize("is_map", [False, True])
def test_converted_equations_evaluate_to_the_same_values(is_map):
    terms = [Term(0, ()), Term(0, (0, 0, 1)), Term(0, (), (0.3, 1.0, -2.0))]
    mean, scale, values = np.array([5.0, -2.0]), np.array([2.0, 3.0]), np.array([4.0, 1.5])

    def evaluate_equation(equations, x, y):
        texts = (format_term(term, "xy").replace("^", "**") for term in equations.terms)
        return equations.coefficients @ [eval(text, {"x": x, "y": y, "sqrt": np.sqrt}) for text in texts]

    equations = Equations(terms, np.array([0.5, -1.0, 2.0]), np.eye(3), is_map)
    change = scale[0] * evaluate_equation(equations, *(values - mean) / scale)
    expected = mean[0] + change if is_map else change / 0.1
    assert evaluate_equation(convert_equations(equations, mean, scale, 0.1), *values) == pytest.approx(expected)


def test_pruning_equals_least_squares_on_the_true_terms():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 4)) + rng.normal(size=(200, 1))
    targets = features @ [2, 0, -1, 0] + rng.normal(size=200)
    factor = np.linalg.cholesky(np.linalg.inv(features.T @ features))
    equations = Equations([Term(0, (index,)) for index in range(4)], np.linalg.lstsq(features, targets)[0], factor)
    np.testing.assert_allclose(prune_terms(equations).coefficients, np.linalg.lstsq(features[:, ::2], targets)[0])


@pytest.mark.parametrize(("spectrum", "expected"), [([1, 0, -4], 2.25), ([-1, -2], 0), ([0.5], 1)])
def test_kaplan_yorke_dimension(spectrum, expected):
    assert compute_kaplan_yorke_dimension(np.array(spectrum)) == expected
