"""The model contract, serialization, reproducibility and pinned results of every built-in model."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from conftest import simulate_ar_process
from statsmodels.tsa.ar_model import AutoReg

import l96exp
from l96exp import serialization
from l96exp.data.simulated import simulate_dataset
from l96exp.errors import UserError
from l96exp.evaluation.backtest import Backtest
from l96exp.evaluation.evaluator import Evaluator
from l96exp.evaluation.scores import compute_scores
from l96exp.fitting import build_reference_task, fit_forecaster
from l96exp.models import BUILT_IN, get_model_class
from l96exp.models.base import Task, TrainingCallback
from l96exp.models.common.autoregression import Autoregression
from l96exp.parameters.groups import ScoringParams, Simulation
from l96exp.studies.workers import open_workers

# For each model: the data, the window, and its parameters.
CASES = {
    "auto": ({"system": "henon", "steps": 1500}, 3, {}),
    "kernel": ({"system": "henon", "steps": 1500}, 3, {}),
    "linear": ({"n": 8, "s": 4}, 20, {}),
    "delay_net": ({"s": 3}, 12, {"train_steps": 600, "examples": 40_000, "width": 64}),
    "lstm": ({"s": 4}, 3, {"epochs": 2, "examples": 200, "width": 16}),
    "polynomial": ({"s": 1}, 4, {"examples": 8000}),
    "hidden_state": ({"s": 2, "n": 12}, 60, {"train_steps": 40}),
    "state_space": ({"system": "henon", "steps": 1500}, 3, {"work_budget": 0.3}),
}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "hidden_state")) for name in CASES]


def fit_model(name, seed=0):
    system, window, parameters = CASES[name]
    data = simulate_dataset(Simulation(**{"steps": 30_000, "test_steps": 12_000} | system))
    return fit_forecaster(
        data, get_model_class(name)(**parameters), window, data.decorrelation_steps, seed, TrainingCallback()
    ), data


fit_shared_model = functools.cache(fit_model)


def get_history(forecaster, data):
    return data.test.get_inputs(np.array([5000, 6000, 7000]), forecaster.window)


def test_every_model_has_a_case():
    assert set(CASES) == set(BUILT_IN)


@pytest.mark.parametrize("name", NAMES)
def test_model_satisfies_contract(name):
    forecaster, data = fit_shared_model(name)
    reduced_parameters = {"train_steps": 30, "examples": 2000} if name == "delay_net" else {}
    task = build_reference_task(replace(data, reference=data.training), data.decorrelation_steps, forecaster.window)
    assert l96exp.check_model(forecaster.model.replace_parameters(reduced_parameters), task) == []


@pytest.mark.parametrize("name", NAMES)
def test_serialization_round_trips(name):
    forecaster, data = fit_shared_model(name)
    loaded, history = (
        serialization.deserialize_forecaster(serialization.serialize_forecaster(forecaster)),
        get_history(forecaster, data),
    )
    for rng in (lambda: None, lambda: np.random.default_rng(3)):
        assert np.array_equal(loaded.rollout(history, 100, rng()), forecaster.rollout(history, 100, rng()))


def build_archive(name):
    return serialization.serialize_forecaster(fit_model(name)[0])


@pytest.fixture(scope="module")
def single_thread_worker():
    """TensorFlow fixes its threads when it starts, so another number needs another process."""
    with open_workers(1, None) as workers:
        yield workers


@pytest.mark.parametrize("name", NAMES)
def test_fit_is_independent_of_thread_count(name, single_thread_worker):
    assert single_thread_worker.submit(build_archive, name).result() == (
        archive := serialization.serialize_forecaster(fit_shared_model(name)[0])
    )
    if name in ("lstm", "polynomial"):
        assert serialization.serialize_forecaster(fit_model(name, seed=1)[0]) != archive


# For each model: its version, and its forecast error on a fixed series. If the error changes, stored studies must not
# be continued silently: raise the model's `version`, and then update both numbers.
PINNED = {
    "auto": (4, 0.29870),
    "delay_net": (2, 0.32895),
    "kernel": (3, 0.29920),
    "linear": (2, 0.32917),
    "lstm": (5, 0.32992),
    "polynomial": (2, 0.33275),
    "state_space": (2, 0.32109),
}


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"hidden_state"}))
def test_results_are_pinned_to_model_version(name):
    steps = np.arange(900)[:, None]
    series = np.sin(0.4 * steps + np.sin(0.11 * steps)) + 0.2 * simulate_ar_process({1: 0.5}, 900)
    small_sizes = {"width": 8, "train_steps": 40, "epochs": 2, "work_budget": 0.3}
    model = get_model_class(name)(
        **{
            key: value
            for key, value in small_sizes.items()
            if key in get_model_class(name).model_fields and name != "auto"
        }
    )
    task = Task.from_arrays(series[:600], series[600:], 6)
    history, truth = task.sample_validation_windows(8)
    error = np.abs(model.fit(task, 0, TrainingCallback()).rollout(history, 8) - truth).mean()
    assert (model.version, error) == pytest.approx(PINNED[name], rel=5e-3)


def test_corrupt_archive_error_names_cause():
    with pytest.raises(UserError, match="damaged"):
        serialization.deserialize_forecaster(
            serialization.serialize_forecaster(fit_shared_model("polynomial")[0])[:-200]
        )


@pytest.mark.parametrize(("name", "min_valid_time"), [("delay_net", 0.62), ("polynomial", 8)])
def test_valid_time_on_float32_histories(name, min_valid_time):
    forecaster, data = fit_shared_model(name)
    evaluator = Evaluator(data, "test", ScoringParams(starts=30))
    evaluator.long_run = None
    metrics = compute_scores(Backtest(data.test, [(0, forecaster)]), evaluator, 0).metrics
    assert metrics["valid_time"] > max(min_valid_time, metrics["ar_valid_time"])


def test_polynomial_refuses_too_many_features_with_the_count():
    with pytest.raises(UserError, match="gives 176,851"):
        l96exp.train(preset="smoke", model="polynomial", t_l=20, degree=3, track=False)


def test_the_linear_baseline_is_least_squares():
    series = simulate_ar_process({1: 0.6, 3: 0.3}, 8000)
    model = Autoregression.fit_best_order(Task.from_arrays(series[:6000], series[6000:], 3))
    np.testing.assert_allclose(np.r_[model.intercept, model.weights.ravel()], AutoReg(series[:6000], 3).fit().params)
