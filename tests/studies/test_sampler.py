"""`WindowSampler` and `SeedPruner` in a user's study, under the options that Optuna allows."""

import math
import time

import numpy as np
import optuna
import pytest
from synthetic_objectives import add_noise, compute_unimodal_objective

from l96exp.errors import NoResultError, UserError
from l96exp.studies.sampler import SeedPruner, WindowSampler, recommendation

optuna.logging.set_verbosity(optuna.logging.ERROR)
MEASURE = add_noise(compute_unimodal_objective)


def create_study(**options):
    return optuna.create_study(sampler=WindowSampler(), pruner=SeedPruner(), **options)


def build_objective(measure=MEASURE, low=1, high=200, **distribution):
    def objective(trial):
        window, values = trial.suggest_int("t_l", low, high, **distribution), []
        for seed in range(3):
            values.append(measure(window, seed))
            trial.report(values[-1], seed)
            if trial.should_prune():
                raise optuna.TrialPruned
        return sum(values) / 3

    return objective


def assert_converged(study, max_trials=20):
    assert 18 <= recommendation(study).recommended <= 24
    assert len(study.trials) < max_trials


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_optimize_stops_at_start_of_plateau(direction, sign):
    study = create_study(direction=direction)
    study.optimize(build_objective(lambda *key: sign * MEASURE(*key), log=True), n_trials=100)
    assert_converged(study)
    assert study.best_params["t_l"] in recommendation(study).plateau
    assert [len(trial.intermediate_values) for trial in study.trials if trial.params["t_l"] == 1] == [1]


@pytest.mark.parametrize("n_jobs", [2, 8])
def test_concurrent_trials_find_same_plateau(n_jobs):
    def measure_slowly(window, seed):
        time.sleep(0.001 * (1 + window % 7))
        return MEASURE(window, seed)

    study = create_study()
    study.optimize(build_objective(measure_slowly), n_trials=200, n_jobs=n_jobs)
    assert_converged(study, max_trials=100)


@pytest.mark.parametrize(("low", "step"), [(5, 5), (0, 4), (3, 2), (1, 20)])
def test_windows_respect_step(low, step):
    study = create_study()
    study.optimize(build_objective(low=low, high=low + 200, step=step), n_trials=100)
    assert_converged(study)
    assert all(trial.params["t_l"] in range(low, low + 201, step) for trial in study.trials)


@pytest.mark.parametrize("failure", [math.nan, math.inf, ZeroDivisionError])
@pytest.mark.parametrize("failing", [range(1, 4), range(60, 201), range(20, 23)], ids=["short", "long", "best"])
def test_failed_windows_rank_last(failure, failing):
    def measure(window, seed):
        if window in failing and failure is ZeroDivisionError:
            raise failure
        return failure if window in failing else MEASURE(window, seed)

    study = create_study()
    study.optimize(build_objective(measure), n_trials=100, catch=[ZeroDivisionError])
    assert_converged(study, max_trials=25)
    assert not set(recommendation(study).plateau) & set(failing)


def test_negative_infinity_is_best_value():
    study = create_study()
    study.optimize(build_objective(lambda window, _: -math.inf if window >= 20 else 1.0), n_trials=100)
    assert recommendation(study).recommended == 20


def test_objective_without_reports_stops_early():
    study = create_study()
    study.optimize(lambda trial: compute_unimodal_objective(trial.suggest_int("t_l", 1, 200)), n_trials=100)
    assert_converged(study)


def test_abandoned_trial_and_enqueued_trial_do_not_block_search():
    study = create_study()
    study.ask().suggest_int("t_l", 1, 200)
    study.enqueue_trial({"t_l": 3})
    study.optimize(build_objective(), n_trials=100)
    assert_converged(study)
    assert len(study.trials[1].intermediate_values) == 3


def test_unsupported_options_are_rejected_by_name():
    with pytest.raises(UserError, match="directions has 2"):
        create_study(directions=["minimize"] * 2).optimize(lambda trial: [trial.suggest_int("t_l", 1, 9)] * 2, 1)
    with pytest.raises(UserError, match="must come from suggest_int"):
        create_study().optimize(lambda trial: trial.suggest_categorical("t_l", [1, 2]), 1)
    study = create_study()
    study.optimize(build_objective(lambda *_: np.nan), n_trials=30)
    with pytest.raises(NoResultError, match="usable value"):
        recommendation(study)
