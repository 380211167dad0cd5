"""Measured data, from `train` to `forecast` and `evaluate`."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from conftest import PROJECT, list_runs, load_logged_model, simulate_ar_process, write_daily
from page_checks import get_checked_description

import l96exp
from l96exp.tracking import model_lookup

LAUNCHER = [sys.executable, "-P", "-c", "from l96exp.tracking.launcher import main; main()"]


def test_default_model_trains_on_a_file_and_forecasts_a_reordered_copy():
    table = write_daily("river.csv")
    trained = l96exp.train(data="river.csv")
    output = " ".join(trained.notes)
    assert "900 rows, 2 channels (flow, level); time from date, step 1 day" in output
    assert "No long-run statistics" in output
    assert "beats persistence" in output
    assert "linear autoregression" in output
    assert trained.metrics["forecast_error"] < 1.03 * trained.metrics["ar_forecast_error"]

    table[["level", "date", "flow"]][::-1].rename(columns=str.upper).to_csv("later.csv", index=False, sep=";")
    l96exp.forecast(data="later.csv", horizon=5, out="next.csv")
    forecast = pd.read_csv("next.csv").rename(columns=str.lower)
    assert forecast["date"].tolist() == [f"2003-06-{day}" for day in range(20, 25)]
    expected = 5000 + 0.9 * (table["flow"].iloc[-1] - 5000) - 0.3 * (table["flow"].iloc[-2] - 5000)
    assert forecast["flow"][0] == pytest.approx(expected, abs=400)
    assert forecast["flow_q95"][0] - forecast["flow_q05"][0] == pytest.approx(2 * 1645, rel=0.25)
    assert "has continued later.csv by 5 rows (5 days)" in get_checked_description(list_runs("forecast")[0])
    assert "step 1 day" in trained.notes[-1]
    assert "The model auto forecasts river.csv" in get_checked_description(list_runs("train")[0])
    assert Path("next.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_relative_path_resolves_against_the_callers_directory_under_mlflow_run():
    write_daily("my river.csv")
    command = [*LAUNCHER, "run", PROJECT, "-e", "train", "-P", "data=my river.csv", "-P", "model=polynomial"]
    subprocess.run(command, check=True, capture_output=True)
    subprocess.run([*LAUNCHER, "run", PROJECT, "-e", "forecast"], check=True, capture_output=True)
    assert len(pd.read_csv("forecast.csv")) == 8


def test_forecast_protects_its_input_and_evaluate_detects_a_changed_file():
    table = write_daily("river.csv").rename(columns={"flow": "=SUM(A1) $x^$"})
    table.to_csv("river.csv", index=False)
    l96exp.train(data="river.csv", model="polynomial", t_l=3, time_column="date")
    table.drop(range(880, 899)).to_csv("gap.csv", index=False)
    with pytest.raises(l96exp.UserError, match="would overwrite the data"):
        l96exp.forecast(out="river.csv")
    l96exp.forecast()
    assert Path("forecast.csv").read_text().startswith("date,'=SUM(A1) $x^$,level")
    table.drop(columns="date").to_csv("undated.csv", index=False)
    for other in ("gap.csv", "undated.csv"):
        assert l96exp.evaluate(data=other).metrics["forecast_error"] < 1
    table[:600].to_csv("river.csv", index=False)
    with pytest.raises(l96exp.UserError, match="has changed since the model was trained"):
        l96exp.evaluate()


def test_ring_parameter_shares_weights_between_channels(reference_data):
    l96exp.train(data=reference_data / "true_state.nc", ring=40, model="polynomial", t_l=2)
    metrics = list_runs("train")[0].data.metrics
    assert metrics["parameters"] == 66
    assert metrics["forecast_error"] < 0.5 * metrics["ar_forecast_error"]


@pytest.mark.slow
def test_wind_data_with_gaps_get_calibrated_intervals(reference_data):
    metrics = l96exp.train(data=reference_data / "wind.data").metrics
    assert 0.8 < metrics["coverage_90"] < 0.96
    assert metrics["forecast_error"] < 1.03 * metrics["ar_forecast_error"]


def test_in_memory_data_match_the_file_and_can_be_evaluated_later():
    table = write_daily("river.csv")
    from_file = l96exp.train(data="river.csv", model="linear", track=False)
    result = l96exp.train(data=(frame := table.set_index("date")), model="linear")
    assert result.metrics == pytest.approx(from_file.metrics)
    assert l96exp.evaluate().metrics == result.metrics
    assert list_runs("train")[0].data.metrics["val_forecast_error"] == result.validation["forecast_error"]
    forecast = result.model.forecast(frame, horizon=3)
    assert forecast.index.equals(pd.date_range("2003-06-20", periods=3, name="date"))
    np.testing.assert_allclose(forecast, l96exp.forecast(data=frame, horizon=3).table.set_index("date"))
    assert result.figures["error_by_lead"].axes
    assert "<table" in result._repr_html_()
    assert result.arrays["forecasts"].shape[::2] == (len(result.arrays["forecast_starts"]), 2)


def test_untracked_run_writes_no_file_and_imports_no_slow_library():
    script = """
import sys, numpy, l96exp
series = numpy.random.default_rng(0).normal(size=500).cumsum()
l96exp.train(data=series, model="linear", track=False).model.forecast(series)
assert not {"tensorflow", "mlflow", "matplotlib", "statsmodels", "numba"} & set(sys.modules)
l96exp.search(data=series, model="linear", track=False, trials=3)
assert not {"tensorflow", "mlflow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not list(Path().iterdir())


def test_final_model_is_refitted_on_all_rows():
    class Mean:
        def fit(self, task):
            self.mean, self.rows = task.train.mean(axis=0), len(task.train)

        def rollout(self, history, steps):
            return np.broadcast_to(self.mean, (len(history), steps, 1))

    series = simulate_ar_process({1: 0.5}, 1000)
    result = l96exp.train(data=series, model=Mean, t_l=1, track=False)
    assert result.model.fitted.inner.rows == 1000
    assert any("refitted on all rows" in note for note in result.notes)
    assert result.arrays["forecasts"][0, 0, 0] == pytest.approx(series[:700].mean(), abs=1e-6)


def test_only_the_target_is_scored_and_forecast():
    cause = simulate_ar_process({1: 0.0}, 1003)[:, 0]
    frame = pd.DataFrame({"cause": cause[3:], "effect": cause[:-3]})
    result = l96exp.train(data=frame, target="Effect", leads=3, model="linear", track=False)
    forecast = result.model.forecast(frame, horizon=3, bands=False)
    assert result.metrics["forecast_error"] < 0.05
    assert list(forecast) == ["effect"]
    np.testing.assert_allclose(forecast["effect"], cause[-3:], atol=0.1)


def test_each_series_of_a_panel_is_forecast():
    days = pd.date_range("2001-01-01", periods=300)
    panel = pd.concat(
        pd.DataFrame({"site": site, "day": days, "y": level + simulate_ar_process({1: 0.7}, 300, seed=level)[:, 0]})
        for site, level in (("north", 10), ("south", 50))
    )
    panel.to_csv("panel.csv", index=False)
    result = l96exp.train(data="panel.csv", series_column="site", model="linear")
    table = l96exp.forecast(horizon=2).table
    assert table["site"].tolist() == ["north"] * 2 + ["south"] * 2
    assert table["day"][2] == days[-1] + pd.Timedelta(days=1)
    np.testing.assert_allclose(table["y"], [10, 10, 50, 50], atol=4)
    np.testing.assert_allclose(result.model.forecast(panel, 2)["y"], table["y"])


def test_many_short_trajectories_match_the_error_of_one_long_one():
    series = simulate_ar_process({1: 1.6, 2: -0.8}, 6000)
    whole, pieces = (
        l96exp.train(data=item, leads=3, model="linear", track=False) for item in (series, np.split(series, 300))
    )
    assert pieces.metrics["forecast_error"] < 1.1 * whole.metrics["forecast_error"]


def test_series_of_80_rows_gets_prediction_intervals():
    series = 50 + 5 * simulate_ar_process({1: 0.6}, 80)
    forecast = l96exp.train(data=series, track=False).model.forecast(series, horizon=5)
    assert (forecast["x0_q95"] - forecast["x0_q05"]).between(11, 35).all()


def test_outlier_and_missing_last_value_barely_change_the_forecast(capsys):
    series = 1000 + 200 * np.sin(np.arange(1000) * np.pi / 12) + 10 * simulate_ar_process({1: 0.5}, 1000)[:, 0]
    corrupted = series.copy()
    corrupted[[300, -1]] = 350_000, np.nan
    clean, dirty = (l96exp.train(data=item, model="linear", track=False) for item in (series, corrupted))
    assert "1 outlier is treated as missing: 350,000 in row 301" in capsys.readouterr().out
    assert dirty.metrics["forecast_error"] == pytest.approx(clean.metrics["forecast_error"], rel=0.05)
    with pytest.warns(UserWarning, match="Imputed 2 missing values|outlier"):
        np.testing.assert_allclose(dirty.model.forecast(corrupted)["x0"], clean.model.forecast(series)["x0"], atol=15)


def test_duplicate_output_names_are_suffixed_and_integer_columns_are_served():
    values = (20 * simulate_ar_process({1: 0.5}, 400, 3) + [0, 1000, 2000]).astype(int)
    pd.DataFrame(values, columns=["x", "x_q05", "lead"]).to_csv("clash.csv", index=False)
    run_id = l96exp.train(data="clash.csv", model="linear").run_id
    table = l96exp.forecast(horizon=2).table
    assert table.columns.is_unique
    assert table.shape == (2, 19)
    np.testing.assert_allclose(
        table[["x", "x_q05", "lead", "x_q05_", "lead_"]].iloc[1], [0, 1000, 2000, -35, 2], atol=40
    )
    served = load_logged_model(run_id).predict(pd.read_csv("clash.csv"), params={"horizon": 2, "bands": True})
    np.testing.assert_allclose(served, table.drop(columns="lead_"))


def test_evaluate_excludes_training_rows():
    table = write_daily("river.csv", 1400)
    table[400:1300].to_csv("river.csv", index=False)
    trained = l96exp.train(data="river.csv", model="linear")
    table[400:1300].round({"flow": 2}).to_csv("copy.csv", index=False)
    assert l96exp.evaluate(data="copy.csv").metrics["forecast_error"] == pytest.approx(
        trained.metrics["forecast_error"], rel=0.01
    )
    table[:1300].to_csv("longer.csv", index=False)
    arrays = l96exp.evaluate(data="longer.csv").arrays
    assert arrays["truth"][arrays["forecast_starts"][0], 0] == pytest.approx(table["flow"][400 + 773])
    table[300:1000].to_csv("part.csv", index=False)
    with pytest.raises(l96exp.UserError, match="rows that the model was trained on"):
        l96exp.evaluate(data="part.csv")


def test_model_lookup_matches_the_data(capsys):
    table, run_ids = write_daily("river.csv")[["date", "flow"]], {}
    for name, factor in (("small", 1), ("large", 1000), ("twin", 1.01)):
        table.assign(flow=factor * table["flow"]).to_csv(f"{name}.csv", index=False)
        run_ids[name] = l96exp.train(data=f"{name}.csv", model="linear", t_l=2).run_id
    table[-50:].to_csv("recent_small.csv", index=False)
    table.assign(flow=1000 * table["flow"])[-50:].to_csv("recent_large.csv", index=False)
    for data, owner in (("small.csv", "small"), ("recent_large.csv", "large")):
        l96exp.forecast(data=data)
        assert f"Using the model of run {run_ids[owner]}" in capsys.readouterr().out
    with pytest.raises(l96exp.UserError, match="Models of 2 datasets match"):
        l96exp.forecast(data="recent_small.csv")
    with pytest.raises(l96exp.UserError, match="No model in the store was trained on system=henon"):
        l96exp.evaluate(system="henon")


@pytest.mark.parametrize("kind", ["smooth", "periodic first channel"])
def test_overlap_is_detected_in_smooth_and_periodic_series(kind):
    steps = np.arange(6000)[:, None]
    values = np.sin(steps / 70) + np.sin(steps / 113.7 + np.sin(steps / 301))
    if kind != "smooth":
        values = np.hstack([np.sin(2 * np.pi * steps / 24), simulate_ar_process({1: 0.8}, 6000)])
    l96exp.train(data=values, model="linear", t_l=4)
    with pytest.raises(l96exp.UserError, match="rows that the model was trained on"):
        l96exp.evaluate(data=values[:4800])


def test_too_short_series_is_skipped_in_a_panel_forecast():
    values = simulate_ar_process({1: 0.8}, 900)
    model = l96exp.train(data=values, model="linear", t_l=10, track=False).model
    with pytest.warns(UserWarning, match="No forecast for series"):
        assert len(model.forecast([values[:100], values[100:105], values[200:300]], horizon=3)) == 6
    with pytest.raises(l96exp.UserError, match="last 10 rows"):
        model.forecast([values[:5], values[100:105]], horizon=3)


@pytest.mark.parametrize(
    ("name", "requested", "other"), [("forcing", 8.0, 18.0), ("n", 4, 24), ("system", "henon", "/models/my_henon")]
)
def test_model_lookup_compares_whole_parameter_values(monkeypatch, name, requested, other):
    runs = [mock.Mock(settings={name: value}, has_modified_code=lambda: False) for value in (other, requested)]
    monkeypatch.setattr(model_lookup, "list_model_runs", lambda store: runs)
    assert model_lookup.find_model_run(None, None, {name: requested}) is runs[1]
