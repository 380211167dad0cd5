"""Metrics against their definitions and published values, and the objective against surrogate data."""

import subprocess
import sys

import antropy
import numpy as np
import pytest
from conftest import simulate_ar_process
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

import l96exp
from l96exp.data.simulated import simulate_dataset
from l96exp.evaluation import published
from l96exp.evaluation.baselines import TITLES
from l96exp.evaluation.comparison import describe_best_baseline
from l96exp.evaluation.evaluator import Evaluator
from l96exp.evaluation.metrics import histogram, kl_divergence, pointwise
from l96exp.evaluation.metrics.entropy import compute_entropies
from l96exp.evaluation.metrics.neighbors import count_neighbors
from l96exp.evaluation.objective import Objective, compute_ranking_error
from l96exp.evaluation.scores import Scores, add_long_run_scores
from l96exp.models.base import compute_forecast_errors
from l96exp.parameters.groups import ScoringParams, Simulation, Weights
from l96exp.reporting.model_summary import describe_weaknesses
from l96exp.valid_time import count_valid_steps

OBJECTIVE = Objective.from_weights(Weights())


@pytest.fixture(scope="module")
def dataset():
    return simulate_dataset(Simulation(s=4, steps=50_000))


@pytest.fixture(scope="module")
def evaluator(dataset):
    return Evaluator(dataset, "test", ScoringParams())


def compute_long_run_metrics(rollout, evaluator):
    add_long_run_scores(scores := Scores(), rollout, 0, evaluator)
    return scores.metrics


@given(st.lists(st.integers(-9, 9), min_size=5, max_size=200), st.sampled_from([1.0, 0.1, 1e6]))
def test_entropy_equals_unmodified_antropy_with_ties(values, scale):
    series = scale * np.array(values)
    assert compute_entropies([series])[0] == antropy.app_entropy(series)


def test_entropy_equals_unmodified_antropy_on_lorenz96(dataset):
    assert compute_entropies([dataset.test.values[:8000, 0]])[0] == antropy.app_entropy(
        dataset.test.values[:8000, 0].copy()
    )


@pytest.mark.parametrize("coordinates", [2, 3])
def test_neighbor_counts_equal_scipy_at_maximum_length(coordinates):
    points = np.random.default_rng(0).normal(size=(50_000, coordinates)).round(2)
    expected = KDTree(points).query_ball_point(points, 0.055, p=np.inf, return_length=True)
    np.testing.assert_array_equal(count_neighbors(points, 0.055), expected)


def test_private_antropy_instance_leaves_numba_and_antropy_unmodified():
    script = "import numba, sys; jit = numba.jit; from l96exp.evaluation.metrics.entropy import compute_entropies; "
    script += "compute_entropies([range(9)]); assert numba.jit is jit; assert 'antropy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_histogram_metrics_match_closed_form():
    runs = [np.array(values, float)[None, :, None] for values in ([0, 0, 1, 1], [0, 0, 0, 1])]
    metrics = (module.METRIC for module in (pointwise, histogram, kl_divergence))
    distances = [metric.compute_distance(*(metric.summarize(run, None) for run in runs)).item() for metric in metrics]
    assert distances == pytest.approx([0.25, 0.25, 0.5 * np.log(0.5 / 0.75) + 0.5 * np.log(2)], rel=1e-3)


def test_noise_floors_and_constant_rollout_match_reference_values(evaluator):
    expected = {"pointwise_error": 4.15, "kl_divergence": 0.009, "hist_diff_mean": 0.04, "acf_error": 0.022}
    assert {name: evaluator.long_run.floors[f"floor_{name}"] for name in expected} == pytest.approx(expected, rel=0.15)
    lorenz96_mean = 2.34
    flat = compute_long_run_metrics(np.full_like(evaluator.long_run.values, lorenz96_mean), evaluator)
    expected = {"pointwise_error": 2.99, "kl_divergence": 7.5, "hist_diff_mean": 0.96, "collapsed": 1}
    assert {name: flat[name] for name in expected} == pytest.approx(expected, rel=0.04)


def test_objective_separates_true_data_from_surrogates(dataset, evaluator):
    truth, rng = evaluator.long_run.values, np.random.default_rng(0)
    surrogates = [
        np.full_like(truth, truth.mean()),
        rng.normal(truth.mean(), truth.std(), truth.shape),
        rng.permutation(truth, axis=1),
        truth * np.geomspace(1, 1e200, truth.shape[1])[:, None],
        truth * np.nan,
    ]
    assert OBJECTIVE(compute_long_run_metrics(dataset.training.values[None], evaluator)) < 0.05
    objectives = [OBJECTIVE(compute_long_run_metrics(rollout, evaluator)) for rollout in surrogates]
    assert np.min(objectives) > 0.7
    assert np.max(objectives) < 10


def test_diverged_rollout_has_nan_metrics(evaluator):
    metrics = compute_long_run_metrics(evaluator.long_run.values * 1e9, evaluator)
    assert metrics["diverged"] == 1
    assert np.isnan(metrics["hist_diff_mean"])


def test_objective_reproduces_the_ranking_of_the_thesis():
    floors = {"floor_kl_divergence": 0.009, "floor_hist_diff_mean": 0.04, "floor_approx_entropy_error": 0.022}
    assert sorted(published.BY_WINDOW, key=lambda t_l: OBJECTIVE(published.BY_WINDOW[t_l] | floors))[:2] == [5, 10]


def test_thesis_metrics_require_the_same_test_length():
    parameters = {"system": "lorenz96", "n": 40, "forcing": 8.0, "dt": 0.01, "noise": 0.0, "pattern": "strided"}
    assert published.matches_thesis_test(parameters | {"test_steps": 50_000})
    assert not published.matches_thesis_test(parameters | {"test_steps": 3000})


def test_small_errors_are_ranked_by_valid_time():
    """An error that grows as e^t reaches 0.5 after log(0.5 / error)."""
    errors = np.array([[1e-3], [1e-7]])
    times = np.log(0.5 / errors[:, 0])
    assert compute_ranking_error(errors, 0)[0] / compute_ranking_error(errors, 0)[1] == pytest.approx(
        times[1] / times[0], rel=0.1
    )
    assert compute_ranking_error(np.array([[0.1, 0.1], [0.9, 0.3]]), 0) == pytest.approx([0.1, 0.7])


def test_valid_time_ends_at_first_exceedance_and_missing_truth_is_skipped():
    assert count_valid_steps(np.array([[0.1, 0.6, 0.1], [0.1, 0.2, 0.5]])).tolist() == [1, 3]
    errors = compute_forecast_errors(np.array([[[3.0, 4.0], [np.nan, 0]]]), np.zeros((1, 2, 2)), 5)
    assert errors[0, 0] == pytest.approx(np.sqrt(0.5))
    assert errors[0, 1] > 1.5
    truth = np.array([[[1.0, np.nan]], [[np.nan, np.nan]], [[3.0, 3.0]]])
    assert compute_forecast_errors(np.zeros((3, 1, 2)), truth).ravel().tolist() == [1, 2, 3]


def test_comparison_names_the_best_baseline_and_its_leads():
    errors = {"persistence": 1.0, "climatology": 0.9, "ar": 0.6, "seasonal": 0.25}
    text = describe_best_baseline(
        {f"{name}_forecast_error": error for name, error in errors.items()}
        | {"forecast_error": 0.5, "forecast_leads": 15}
    )
    assert text.startswith(f"Over leads 1 to 15 the model loses to the best baseline, {TITLES['seasonal']} (2×")


@pytest.mark.parametrize(("ratio", "is_warned"), [(1.01, False), (1.04, False), (1.06, True)])
def test_baseline_warning_requires_a_ratio_beyond_the_tie_tolerance(ratio, is_warned):
    assert bool(describe_weaknesses({"forecast_error": ratio, "ar_forecast_error": 1.0})) == is_warned


def test_seasonal_naive_error_matches_theory():
    series = np.tile(np.random.default_rng(0).normal(0, 5, 12), 100)[:, None] + simulate_ar_process({1: 0.0}, 1200)
    metrics = l96exp.train(data=series, model="linear", track=False).metrics
    assert metrics["seasonal_cycle"] == 12
    assert metrics["seasonal_forecast_error"] == pytest.approx(2 / np.sqrt(np.pi) / series.std(), rel=0.15)


@pytest.mark.parametrize("model", ["auto", "polynomial"])
def test_nearly_constant_series_reports_exact_baseline_and_forecasts_inside_interval(model):
    series = np.where(np.arange(400) == 100, 4.0, 3.0)
    result = l96exp.train(data=series, model=model, track=False)
    forecast = result.model.forecast(series)
    assert "persistence is exact" in result.notes[0]
    assert "e+" not in result.notes[0]
    assert forecast["x0"].between(forecast["x0_q05"], forecast["x0_q95"]).all()
    assert (forecast["x0"] - 3).abs().max() < 0.1
