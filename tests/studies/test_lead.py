"""The window for a lead or a valid time, and the skill that the recommended window retains."""

from dataclasses import replace

import numpy as np
import optuna
import pytest
from conftest import build_dataset, list_runs, simulate_ar_process
from synthetic_studies import BASELINES, build_sweep

import l96exp
from benchmarks.search_reliability import measure_repeat, simulate_weak_signal
from l96exp.evaluation.backtest import Backtest
from l96exp.evaluation.evaluator import Evaluator
from l96exp.evaluation.lead_scores import add_lead_scores
from l96exp.evaluation.scores import compute_scores
from l96exp.fitting import fit_forecaster
from l96exp.models.base import TrainingCallback
from l96exp.models.polynomial import Polynomial
from l96exp.parameters.groups import ScoringParams
from l96exp.studies.proposals import SearchRange, propose_required_windows
from l96exp.studies.scheduler import TrialScheduler
from l96exp.studies.significance import Verdict, run_lag_one_test
from l96exp.studies.sweep import FitRecord, Sweep, SweepSettings

LINEAR = {"model": "polynomial", "degree": 1, "workers": 1, "track": False}


def recommend_window(metrics_by_window, has_gains=True):
    """Return the recommendation for one fit per window, with these metrics overriding the defaults."""
    default_metrics = BASELINES | {
        "forecast_error": 0.5,
        "gain": 0.5,
        "scored_rows": 50_000,
        "forecast_leads": 40,
        "diverged": 0,
    }
    fits = [FitRecord(window, 0, default_metrics | metrics) for window, metrics in metrics_by_window.items()]
    settings = SweepSettings(s=1, t_l_min=1, t_l_max=100, seeds=1, tolerance=0.05, has_gains=has_gains)
    return Sweep(settings, 1, fits).recommend_window().recommended


def test_recommended_window_retains_valid_time_beyond_the_scored_leads():
    valid_steps = {
        window: {"ranking_valid_steps": steps} for window, steps in {10: 200, 20: 275, 40: 290, 80: 300}.items()
    }
    assert recommend_window(valid_steps) == 40
    assert recommend_window(valid_steps, has_gains=False) == 10


def test_recommended_window_retains_a_weak_gain():
    gains = {10: 0.06, 20: 0.09, 40: 0.098, 80: 0.1}
    metrics = {window: {"gain": gain, "forecast_error": 1 - gain} for window, gain in gains.items()}
    assert recommend_window(metrics) == 40
    assert recommend_window(metrics, has_gains=False) == 10


def test_required_window_is_not_estimated_from_part_of_the_fits():
    sweep = build_sweep({1: [0.9, 0.9], 5: [0.5, 0.5], 9: [0.5, 0.5]})
    sweep.settings = sweep.settings.model_copy(update={"min_valid_steps": 10})
    sweep.trials[-1] = replace(sweep.trials[-1], metrics={**sweep.trials[-1].metrics, "valid_steps": 20.0})
    assert "required_t_l" not in sweep.compute_metrics()
    assert any("needs valid times" in warning for warning in sweep.list_warnings())


@pytest.mark.slow
def test_search_retains_the_gain_of_a_weak_signal_at_lead_50():
    assert measure_repeat(0, 50)["retained_gain"] >= 0.93


def test_lag_one_test_applies_to_the_requested_lead():
    assert run_lag_one_test(build_dataset(simulate_weak_signal(0)), 50) == Verdict.HELPS
    assert run_lag_one_test(build_dataset(simulate_ar_process({1: 0.8}, 5000)), 50) != Verdict.HELPS


class SeasonalOracle:
    """The optimal forecast of x[t] = 0.9 x[t - 6] + noise. Lead k needs the row 7 - k from the end."""

    def fit(self, task):
        pass

    def rollout(self, history, steps):
        padded, leads = np.pad(history, ((0, 0), (6, 0), (0, 0)))[:, -6:], np.arange(steps)
        return padded[:, leads % 6] * 0.9 ** (1 + leads // 6)[:, None]


def test_window_depends_on_the_lead():
    request = {"data": simulate_ar_process({6: 0.9}, 1500), "t_l_max": 6, "seeds": 1, "trials": 6}
    request |= {"model": SeasonalOracle, "workers": 1, "track": False}
    table = l96exp.search(**request).tables["window_by_lead"].set_index("lead")
    assert table["recommended_t_l"][[1, 2, 3]].tolist() == [6, 5, 4]
    result = l96exp.search(**request, lead=4)
    assert result.metrics["recommended_t_l"] == 3
    assert "at lead 4" in result.notes[0]


def test_required_window_is_the_shortest_that_reaches_the_valid_time():
    request = {"data": simulate_ar_process({6: 0.99}, 3000), "t_l_max": 8, "seeds": 1, **LINEAR}
    assert l96exp.search(**request, min_valid_steps=10).metrics["required_t_l"] == 6
    result = l96exp.search(**request, min_valid_steps=140)
    assert "required_t_l" not in result.metrics
    assert "No window stays valid for 140 rows" in result.notes[0]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"lead": 9, "leads": 8}, "lead must be at most leads"),
        ({"lead": 900}, "lead=900 is too long"),
        ({"min_valid_steps": 900}, "min_valid_steps must be at most"),
    ],
)
def test_unreachable_lead_or_valid_time_is_rejected(parameters, message):
    with pytest.raises(l96exp.UserError, match=message):
        l96exp.search(data=simulate_ar_process({1: 0.8}, 500), **LINEAR, **parameters)


def test_paired_search_refines_the_required_window_and_expands_until_no_improvement():
    study, results, search_range = (
        optuna.create_study(),
        {},
        SearchRange(1, 32, 4000, min_improvement_in_tolerances=0.2),
    )

    def compute_valid_steps(window):
        return 100 * window / (window + 20)

    def propose_extra_windows():
        return propose_required_windows({item: compute_valid_steps(item) for item, _ in results}, 50, search_range)

    scheduler = TrialScheduler(
        study, results, search_range, 2, is_paired=True, propose_extra_windows=propose_extra_windows
    )
    for batch in scheduler.generate_batches():
        results |= {key: -np.log(compute_valid_steps(key[0])) for key in batch}
    windows = {window for window, _ in results}
    assert len(results) == 2 * len(windows)
    assert min(window for window in windows if window >= 20) <= 22
    assert max(windows) == 2048  # the first doubling that gains less than 1%


def test_trial_valid_time_equals_that_of_complete_forecasts():
    dataset = build_dataset(None, system="henon", s=2, steps=3000, test_steps=2000, noise=1e-4)
    evaluator = Evaluator(dataset, "validation", ScoringParams(starts=40))
    evaluator.long_run = None
    forecaster = fit_forecaster(dataset, Polynomial(), 2, evaluator.leads, 0, TrainingCallback())
    backtest = Backtest(dataset.validation, [(0, forecaster)])
    scores, expected = (compute_scores(backtest, evaluator, 0, with_valid_time) for with_valid_time in (False, True))
    add_lead_scores(scores, backtest, evaluator)
    assert scores.metrics["valid_steps"] > 2 * evaluator.leads
    assert scores.metrics["valid_steps"] == pytest.approx(expected.metrics["valid_steps"])
    leads = np.array(scores.by_lead["leads"])
    assert scores.by_lead["model"] == pytest.approx(expected.error_by_lead["model"][leads - 1])


@pytest.mark.slow
def test_listed_models_are_searched_and_lstm_fits_each_seed_once():
    sizes = {"n": 8, "s": 2, "steps": 4000, "test_steps": 400, "t_l_max": 4, "workers": 1}
    table = l96exp.search(model="lstm,polynomial", width=4, examples=64, epochs=1, study="both", **sizes).table
    assert table["study"].tolist() == ["both.model=lstm", "both.model=polynomial"]
    assert table["optimal_share"].tolist() == pytest.approx(table["valid_steps"] / table["optimal_valid_steps"])
    trials = [run for run in list_runs("trial") if run.data.params["model"] == "lstm"]
    assert len(trials) == 2 * len({run.data.params["t_l"] for run in trials})
    assert sum("train_loss" in run.data.metrics for run in trials) == 2
    assert len({run.data.metrics.get("acf_error") for run in trials}) <= 2
