"""The trial scheduler and window selection, on synthetic objectives."""

import itertools

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_objectives import add_noise, compute_unimodal_objective

from l96exp.evaluation.objective import Objective
from l96exp.parameters.groups import Weights
from l96exp.studies.config import compute_seed_count
from l96exp.studies.plateau import select_window
from l96exp.studies.proposals import SearchRange
from l96exp.studies.sampler import recommendation
from l96exp.studies.scheduler import TrialScheduler
from l96exp.studies.uncertainty import compute_recommendation_interval, resample_objective

optuna.logging.set_verbosity(optuna.logging.ERROR)
DEFAULT_RANGE = SearchRange(1, 100, 100)


def run_scheduler(objective, search_range=DEFAULT_RANGE, study=None, results=None, max_fits=None, **options):
    """Return the study and the results. With `max_fits`, the search is abandoned after that many, as by a kill."""
    study, results = study or optuna.create_study(), {} if results is None else results
    batches = TrialScheduler(study, results, search_range, **options).generate_batches()
    for key in itertools.islice(itertools.chain.from_iterable(batches), max_fits):
        assert key not in results
        results[key] = objective(*key)
    return study, results


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 30), st.integers(0, 90), st.integers(1, 100))
def test_budget_is_spent_within_range(budget, seeds, low, width, optimal_window):
    seeds = compute_seed_count(budget, seeds, width + 1)
    search_range = SearchRange(low, low + width, low + width, max_grid_size=max(min(3, budget), budget // 3))
    objective = add_noise(lambda window: compute_unimodal_objective(window, optimal_window), 0.05)
    study, results = run_scheduler(objective, search_range, seed_count=seeds, budget=budget)
    assert budget <= len(results) < budget + 2 * seeds
    assert all(low <= window <= low + width for window, _ in results)
    assert all(trial.state.is_finished() for trial in study.trials)


@pytest.mark.parametrize("optimal_window", [2, 7, 20, 33, 60])
@pytest.mark.parametrize("seed", range(4))
def test_start_of_plateau_is_found(optimal_window, seed):
    study, results = run_scheduler(
        add_noise(lambda window: compute_unimodal_objective(window, optimal_window), seed=seed)
    )
    answer = recommendation(study)
    assert 0.9 * optimal_window <= answer.recommended <= 1.2 * optimal_window
    assert len(results) <= 26
    assert study.best_params == {"t_l": answer.best}
    assert answer.best in answer.plateau
    assert (answer.recommended, 2) in results
    assert (1, 1) not in results


@pytest.mark.parametrize(("memory", "hints"), [(40, ()), (40, (40,)), (77, (12,)), (3, ())])
def test_discontinuity_is_located_exactly(memory, hints):
    study, _ = run_scheduler(add_noise(lambda window: -float(window >= memory), 0.002), SearchRange(1, 100, 100, hints))
    assert recommendation(study).recommended == memory


def test_range_expands_while_longest_window_is_best():
    study, _ = run_scheduler(
        add_noise(lambda window: compute_unimodal_objective(window, 300)), SearchRange(1, 32, 2000)
    )
    assert 270 <= recommendation(study).recommended <= 360


def test_leading_window_gets_all_seeds_beyond_budget():
    objective = add_noise(lambda window: -float(window >= 40))
    study, results = run_scheduler(objective, SearchRange(1, 32, 32), budget=24)
    results[100, 0] = objective(100, 0)
    run_scheduler(objective, SearchRange(1, 100, 100, max_grid_size=8), study, results, budget=26)
    assert recommendation(study).recommended >= 40


@pytest.mark.parametrize("max_fits", [1, 3, 5])
def test_interruptions_do_not_change_result(max_fits):
    objective, study, results = add_noise(compute_unimodal_objective, 0.03), optuna.create_study(), {}
    expected_study, expected = run_scheduler(objective)
    for _ in range(len(expected) // max_fits + 2):
        run_scheduler(objective, study=study, results=results, max_fits=max_fits)
    assert list(results) == list(expected)
    actual_trials, expected_trials = (
        [(t.params, t.state, t.value) for t in item.trials] for item in (study, expected_study)
    )
    assert actual_trials == expected_trials


def test_enqueued_window_gets_all_seeds():
    study, results = run_scheduler(add_noise(compute_unimodal_objective))
    study.enqueue_trial({"t_l": 3})
    run_scheduler(add_noise(compute_unimodal_objective), study=study, results=results, budget=len(results))
    assert study.trials[-1].params == {"t_l": 3}
    assert len(study.trials[-1].intermediate_values) == 3


def test_selection_cancels_seed_effects_and_skips_window_with_one_seed():
    objectives = {5: {0: 1.03, 1: 3.03, 2: -1.97}, 10: {0: 1.0, 1: 3.0, 2: -2.0}, 20: {0: 1.2, 1: 3.2, 2: -1.8}}
    answer = select_window(objectives | {3: {0: 1.0}}, 3, 0.05)
    assert (answer.best, answer.plateau, answer.recommended) == (10, (5, 10), 5)


def test_bootstrap_interval_includes_between_block_variance():
    objectives = {5: dict.fromkeys(range(3), 0.06), 10: dict.fromkeys(range(3), 0.0)}
    metrics, objective = {"climatology_forecast_error": 1.0}, Objective.from_weights(Weights())
    constant, variable = (resample_objective(objective, metrics, {"model": item * 6}) for item in ([1, 1], [0.7, 1.42]))
    assert compute_recommendation_interval(objectives, {5: constant, 10: constant}, 0.05) == (6, 10)
    assert compute_recommendation_interval(objectives, {5: variable, 10: constant}, 0.05) == (5, 10)


@pytest.mark.parametrize(("noise", "expected"), [(0.001, 10), (0.1, 7)])
def test_bias_correction_is_limited_by_standard_error(noise, expected):
    effects = {5: 0.3, 7: 0.08, 10: 0.03, 22: 0.0, 46: 0.04, 100: 0.04}
    objectives = {window: {seed: mean + noise * (seed - 1) for seed in range(3)} for window, mean in effects.items()}
    assert select_window(objectives, 3, 0.05).recommended == expected
