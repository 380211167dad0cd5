"""`search` on systems whose memory is known, and how a study is extended and protected."""

import html
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
from conftest import list_runs, simulate_ar_process
from page_checks import get_checked_description

import l96exp
from l96exp.config.builders import build_experiment_config
from l96exp.config.command_parameters import Search
from l96exp.config.parsing import parse_parameters
from l96exp.models.polynomial import Polynomial
from l96exp.studies.names import build_study_identity, format_default_search_name
from l96exp.tracking.tags import PARENT_TAG

HENON = {"preset": "smoke", "system": "henon", "s": 2, "model": "polynomial", "workers": 1}


def list_fits():
    return sorted((int(run.data.params["t_l"]), int(run.data.params["seed"])) for run in list_runs("trial", "FINISHED"))


def test_henon_map_observed_through_x_needs_window_2_and_every_fit_is_tracked():
    result = l96exp.search(**HENON | {"trials": 14, "seeds": 3, "study": "henon"})
    assert result.metrics["recommended_t_l"] == 2

    (search,), (sparsity,), (model,), trials = (list_runs(kind) for kind in ("search", "sparsity", "train", "trial"))
    assert {run.info.status for run in list_runs()} == {"FINISHED"}
    assert sparsity.data.tags[PARENT_TAG] == search.info.run_id
    assert result.run_id == search.info.run_id
    assert {run.data.tags[PARENT_TAG] for run in (*trials, model)} == {sparsity.info.run_id}
    assert sparsity.data.metrics.items() >= result.metrics.items()
    assert sparsity.data.metrics["limit_t_l"] == 2
    assert model.data.params["t_l"] == "2"
    assert model.data.metrics["valid_time"] > 5
    study = optuna.load_study(study_name="henon/s=2", storage="sqlite:///optuna.db")
    assert sum(len(trial.intermediate_values) for trial in study.trials) == 14
    assert len(set(list_fits())) == 14
    assert study.best_params == {"t_l": result.metrics["best_t_l"]}
    assert result.model.window == 2
    for run in trials:
        trial = study.trials[int(run.data.tags["optuna_trial"])]
        assert trial.intermediate_values[int(run.data.params["seed"])] == run.data.metrics["objective"]
        assert "val_loss" in run.data.metrics

    candidate = next(run for run in trials if run.data.params["t_l"] == "2")
    assert l96exp.evaluate(run_id=candidate.info.run_id).metrics["valid_time"] > 5
    l96exp.train(preset="smoke", system="henon", s=2, model="polynomial", t_l="best", study="henon")
    assert list_runs("train")[0].data.params["t_l"] == "2"


def test_ar7_needs_window_7():
    np.save("ar7.npy", simulate_ar_process({1: 0.2, 7: 0.7}, 20_000))
    assert l96exp.search(data="ar7.npy", model="linear", workers=1, track=False).metrics["recommended_t_l"] == 7


@pytest.mark.slow
def test_repeated_command_adds_no_run_and_larger_range_extends_study():
    request = HENON | {"t_l_max": 4}
    first = l96exp.search(**request)
    count, before = len(list_runs()), list_fits()
    assert l96exp.search(**request).run_id == first.run_id
    assert len(list_runs()) == count
    l96exp.search(**request | {"t_l_max": 12, "trials": 11})
    assert len(list_fits()) == 11
    assert len(set(list_fits())) == 11
    assert set(before) < set(list_fits())
    assert (12, 0) in list_fits()
    table = l96exp.search(**request | {"s": "1-2", "weight_forecast": 2}).table
    assert table["recommended_t_l"].tolist() == [1, 2]
    assert table["fits"].tolist() == [8, 11]
    assert (len(list_runs("search")), len(list_runs("sparsity"))) == (1, 2)
    l96exp.search(**request | {"s": 1, "weight_forecast": 2})
    assert all(
        f"[s = {s}]" in get_checked_description(list_runs("search")[0]) for s in (1, 2)
    )  # including s = 2, which this command omits


def load_study(name):
    return optuna.load_study(study_name=name, storage="sqlite:///optuna.db")


@pytest.mark.slow
def test_enqueued_window_is_fitted_and_new_weights_rebuild_study():
    request = HENON | {"t_l_max": 12, "study": "mine"}
    l96exp.search(**request)
    window_to_add = min(set(range(3, 12)) - {window for window, _ in list_fits()})
    load_study("mine/s=2").enqueue_trial({"t_l": window_to_add})
    l96exp.search(**request)
    assert {(window_to_add, 0), (window_to_add, 1)} < set(before := list_fits())
    result = l96exp.search(**request, weight_forecast=3)
    objectives = l96exp.load_studies()[0].sweeps[0].compute_objectives()
    assert all(trial.intermediate_values == objectives[trial.params["t_l"]] for trial in load_study("mine/s=2").trials)
    assert set(before) <= set(list_fits())
    assert load_study("mine/s=2").best_params["t_l"] == result.metrics["best_t_l"]
    assert load_study("mine/s=2 (superseded 1)").best_value != load_study("mine/s=2").best_value


@pytest.mark.slow
def test_tune_finds_degree_of_cubic_map():
    series = [0.3]
    while len(series) < 600:
        series.append(2.59 * series[-1] * (1 - series[-1] ** 2))  # a cubic map
    request = {"data": np.array(series), "model": "polynomial", "t_l_max": 3, "study": "cubic"}
    for _ in range(2):
        result = l96exp.search(**request, tune="degree:1..3", tune_trials=8, workers=1)
        assert result.study.best_params["degree"] == 3
        assert result.metrics["recommended_t_l"] == 1
        assert result.model.model.degree == 3
        assert len(list_fits()) == result.table["fits"][0]
    del request["t_l_max"]
    assert l96exp.train(**request, t_l="best").model.model.degree == 3
    l96exp.report()
    assert "with degree=3" in Path("report/index.html").read_text()
    assert "with degree=3" in html.unescape(get_checked_description(list_runs("search")[0]))
    ranked = [run for run in list_runs("trial") if run.data.params["degree"] == "3"]
    assert pd.read_csv("report/windows.csv")["seeds"].sum() == len(ranked)


@pytest.mark.parametrize("lags", [{1: 0.0}, {1: 1.0}], ids=["white noise", "random walk"])
def test_no_window_is_recommended_without_predictability(lags):
    for seed in range(3):
        result = l96exp.search(data=simulate_ar_process(lags, 2000, seed=seed), model="linear", workers=1, track=False)
        assert result.metrics == {"history_helps": 0}
        assert "does not help" in result.notes[0]


@pytest.mark.slow
def test_range_covers_distant_lag_and_weekly_cycle():
    hours = np.arange(2000)[:, None]
    weekly = np.random.default_rng(0).normal(0, 1, (168, 1))[hours[:, 0] % 168] + 0.1 * simulate_ar_process(
        {1: 0.0}, 2000
    )
    metrics = [
        l96exp.search(data=item, model="linear", workers=1, track=False).metrics
        for item in (simulate_ar_process({90: 0.8}, 3000), weekly)
    ]
    assert metrics[0]["recommended_t_l"] == 90
    assert metrics[0]["recommended_t_l_high"] >= 90
    assert 160 <= metrics[1]["recommended_t_l"] <= 510


@pytest.mark.slow
def test_wider_range_adds_fits_unless_budget_is_spent():
    default = {"system": "henon", "s": 2, "model": "polynomial", "steps": 3000, "test_steps": 300, "workers": 1}
    l96exp.search(**default, t_l_max=2, trials=4, seeds=2)
    with pytest.raises(l96exp.UserError, match="spent, all outside this range"):
        l96exp.search(**default, t_l_min=3, t_l_max=3, trials=4)
    l96exp.search(**default, t_l_max=3, seeds=2)
    assert (3, 0) in list_fits()


@pytest.mark.slow
def test_study_rejects_other_settings_and_model_versions(monkeypatch):
    request = HENON | {"trials": 1, "t_l_min": 2, "t_l_max": 2}
    table = l96exp.search(**request, noise=[0, 0.0001], study="mine").table
    assert table["study"].tolist() == ["mine.noise=0.0", "mine.noise=0.0001"]
    l96exp.train(preset="smoke", system="henon", s=2, model="polynomial", noise=0.0001, t_l="best", study="mine")
    with pytest.raises(l96exp.UserError, match=r"noise was 0\.0, now 0\.1; degree was 2, now 3"):
        l96exp.search(**request, study="mine.noise=0.0", noise=0.1, degree=3)
    monkeypatch.setattr(Polynomial, "version", 99)
    with pytest.raises(l96exp.UserError, match=r"on_source_change=continue.*start anew"):
        l96exp.search(**request, study="mine.noise=0.0")
    assert l96exp.search(**request, study="mine.noise=0.0", on_source_change="continue").metrics["best_t_l"] == 2
    assert len(list_fits()) == 2


@pytest.mark.slow
def test_study_without_fits_accepts_new_settings():
    request = HENON | {"trials": 1, "t_l_min": 30, "t_l_max": 30, "study": "mine"}
    with pytest.raises(l96exp.UserError, match="Lower t_l, degree"):
        l96exp.search(**request, degree=3)
    l96exp.search(**request | {"t_l_min": 2, "t_l_max": 2}, degree=2)
    (study,) = l96exp.load_studies()
    assert (study.identity["degree"], study.curve()["fits"].tolist()) == (2, [1])


def test_default_study_name_depends_on_identity():
    def get_name(**parameters):
        settings = parse_parameters(Search, parameters)
        config = build_experiment_config(settings, None)
        return format_default_search_name(config, build_study_identity(config))

    # Users resume by this name, so no later version may change it.
    assert get_name(model="delay_net", leap_jitter=1e-14, jitter=3e-3) == "delay_net-lorenz96-90b4742d"
    same = {get_name(**changes) for changes in ({}, {"s": 4}, {"trials": 99}, {"weight_kl": 0})}
    other = {get_name(**changes) for changes in ({"noise": 0.1}, {"width": 9}, {"seed": 1}, {"leads": 5})}
    assert (len(same), len(same | other)) == (1, 5)
    np.save("a.npy", simulate_ar_process({1: 0.5}, 60))
    before = get_name(data="a.npy")
    np.save("a.npy", simulate_ar_process({1: 0.6}, 60))
    assert get_name(data="a.npy") != before


@pytest.mark.slow
def test_search_fails_if_every_fit_fails():
    np.save("noise.npy", np.random.default_rng(0).normal(size=(1000, 6)))
    with pytest.raises(l96exp.NoResultError, match="no recommendation"):
        l96exp.search(data="noise.npy", ring=12, s=2, model="hidden_state", restarts=1, trials=4, workers=1)
    assert [0 < run.data.metrics["objective"] < 20 for run in list_runs("trial")] == [True] * 4
    assert "recommended_t_l" not in list_runs("sparsity")[0].data.metrics
    assert not list_runs("train")
    for run in (*list_runs("search"), *list_runs("sparsity")):
        assert run.info.status == "FAILED"
        assert get_checked_description(run).startswith("There is no window")
    assert all("This fit diverged" in get_checked_description(run) for run in list_runs("trial"))
    l96exp.report()
    assert "Every fit diverged" in Path("report/index.html").read_text()
    assert "unfinished" not in Path("report/index.html").read_text()


@pytest.mark.slow
def test_hidden_state_fits_once_for_all_windows():
    l96exp.search(preset="smoke", model="hidden_state", n=12, s=2, starts=10, trials=3, workers=2)
    trials = list_runs("trial")
    assert len({run.data.params["t_l"] for run in trials}) == 3
    assert sum("guess_train_loss" in run.data.metrics for run in trials) == 1
    assert len({run.data.metrics["acf_error"] for run in trials}) == 1  # the long run is shared too


def test_unserializable_model_gets_no_forecast_command():
    class Unserializable:
        def fit(self, task):
            self.shrink = lambda values: 0.8 * values

        def rollout(self, history, steps):
            return np.repeat(self.shrink(history[:, -1:]), steps, axis=1)

    request = {"data": simulate_ar_process({1: 0.8}, 300), "model": Unserializable, "workers": 1, "study": "custom"}
    assert l96exp.search(**request, t_l_max=1, trials=1).model is not None
    for run in (*list_runs("search"), *list_runs("sparsity"), *list_runs("train")):
        assert "-e forecast" not in get_checked_description(run)
        assert "The model is not stored" in get_checked_description(run)
    note = load_study("custom/s=1")._storage.get_study_system_attrs(1)["dashboard:note_str:0"]
    assert note == l96exp.load_studies()[0].sweeps[0].describe_selection()
    assert next(iter(load_study("custom/s=1").user_attrs.items())) == ("answer", note)
