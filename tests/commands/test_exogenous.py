"""Exogenous inputs: their effect on forecasts and scores, and the forms in which their future is given."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from conftest import build_dataset, load_logged_model
from mlflow.exceptions import MlflowException
from scipy.signal import lfilter

import l96exp
from l96exp.data.windows import Segment

ROWS, HORIZON, NOISE = 400, 12, 0.02
PARAMETERS = {"exogenous": "valve", "model": "linear", "t_l": 4, "leads": 5}


def simulate_plant(transfer=lambda valve: valve, seed=0):
    """Simulate y_t = 0.7 y_{t-1} + f(u_t) - 0.5 f(u_{t-4}) plus noise, where the input u is unpredictable."""
    rng = np.random.default_rng(seed)
    valve = rng.uniform(-2, 2, ROWS + HORIZON)
    forcing = lfilter([1, 0, 0, 0, -0.5], 1, transfer(valve)) + rng.normal(0, NOISE, len(valve))
    dates = pd.date_range("2020-01-01", periods=len(valve), name="date")
    return pd.DataFrame({"response": lfilter([1], [1, -0.7], forcing), "valve": valve}, dates)


def hide_future_targets(table):
    return table.assign(response=table["response"].mask(np.arange(len(table)) >= ROWS))


TABLE = simulate_plant()
HISTORY, FUTURE, COMBINED = TABLE[:ROWS], TABLE[ROWS:][["valve"]], hide_future_targets(TABLE)


@pytest.fixture(scope="module")
def result():
    return l96exp.train(data=COMBINED, **PARAMETERS, track=False)


def test_forecast_reaches_the_noise_level_at_every_lead(result):
    forecast = result.model.forecast(COMBINED)
    assert forecast.index.equals(FUTURE.index)
    np.testing.assert_allclose(forecast["response"], TABLE["response"][ROWS:], atol=5 * NOISE)
    assert (forecast["response_q95"] - forecast["response_q05"]).max() < 10 * NOISE


def test_scores_and_linear_baseline_use_the_inputs(result):
    assert result.metrics["forecast_error"] < 0.03
    assert result.metrics["ar_forecast_error"] < 0.03
    assert result.metrics["coverage_90"] > 0.75
    assert list(result.arrays["channels"]) == ["response"]


def test_future_is_matched_by_time_or_position(result):
    expected = result.model.forecast(COMBINED)
    for future in (FUTURE, FUTURE["valve"].to_numpy(), TABLE[["valve"]], FUTURE[::-1].reset_index()):
        pd.testing.assert_frame_equal(result.model.forecast(HISTORY, future=future), expected, check_freq=False)


def test_forecast_does_not_depend_on_later_inputs(result):
    changed = FUTURE.assign(valve=np.where(np.arange(HORIZON) < 3, FUTURE["valve"], 0))
    expected, actual = (result.model.forecast(HISTORY, future=future, bands=False) for future in (FUTURE, changed))
    np.testing.assert_allclose(actual[:3], expected[:3])
    assert not np.allclose(actual[3:4], expected[3:4])


def test_samples_follow_the_inputs(result):
    samples = result.model.simulate(HISTORY, HORIZON, 2, future=FUTURE).loc[1]
    np.testing.assert_array_equal(samples["valve"], FUTURE["valve"])
    np.testing.assert_allclose(samples["response"], TABLE["response"][ROWS:], atol=10 * NOISE)


@pytest.mark.parametrize(
    ("history", "future", "message"),
    [
        (HISTORY, None, r"'valve' has none in row 401 of the history \(lead 1"),
        (COMBINED[:-2], None, r"'valve' has none in row 411 of the history \(lead 11"),
        (HISTORY, FUTURE.drop(FUTURE.index[2]), r"'valve' has none in row 3 of future \(lead 3, time 2021-02-06"),
        (HISTORY, FUTURE[1:], r"'valve' has none in future \(lead 1, time 2021-02-04.*Fill it in"),
        (HISTORY, FUTURE.rename(columns={"valve": "pump"}), "future: The data have no column 'valve'"),
        (COMBINED, FUTURE, "got both"),
    ],
)
def test_missing_or_ambiguous_future_is_rejected(result, history, future, message):
    with pytest.raises(l96exp.UserError, match=message):
        result.model.forecast(history, HORIZON, future=future)


def test_future_is_rejected_without_exogenous_channels(result):
    with pytest.raises(l96exp.UserError, match="future has no effect"):
        dataclasses.replace(result.model, exogenous=()).forecast(HISTORY, future=FUTURE)


def test_each_series_of_a_panel_gets_its_own_future(result):
    tables = {"north": TABLE, "south": simulate_plant(seed=1)}
    history, future = (
        pd.concat({label: table[rows] for label, table in tables.items()}, names=["site"])
        for rows in (slice(ROWS), slice(ROWS, None))
    )
    forecast = result.model.forecast(history, future=future[["valve"]][::-1])
    np.testing.assert_allclose(forecast["response"], future["response"], atol=5 * NOISE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "polynomial"}, "auto, kernel, linear.*state_space; got model=polynomial"),
        ({"target": "valve"}, "both target and exogenous"),
        ({"exogenous": "valve,response"}, "names all of them"),
        ({"exogenous": "pump"}, "no column 'pump'"),
    ],
)
def test_invalid_exogenous_parameter_is_rejected(changes, message):
    with pytest.raises(l96exp.UserError, match=message):
        l96exp.train(data=HISTORY, **PARAMETERS | changes, track=False)


def test_rare_input_pulses_and_their_effect_are_not_outliers():
    rng, is_holiday = np.random.default_rng(0), np.isin(np.arange(ROWS), [31, 100, 222])
    table = pd.DataFrame({"sales": rng.normal(size=ROWS) + 50 * is_holiday, "holiday": is_holiday * 1.0})
    assert np.isnan(build_dataset(table, target="sales").training.values).any()
    assert not np.isnan(build_dataset(table, exogenous="holiday").training.values).any()


def test_future_inputs_skip_gaps_and_wrap_around():
    segment = Segment.from_values(np.array([[0.0], [1], [np.nan], [3]]))
    assert segment.get_future_inputs(np.array([1]), 4, (0,)).ravel().tolist() == [1, 3, 0, 1]


@pytest.mark.slow
def test_kernel_learns_a_nonlinear_response_to_the_input():
    table = simulate_plant(lambda valve: np.sin(2 * valve))
    trained = l96exp.train(data=table[:ROWS], **PARAMETERS | {"model": "kernel"}, track=False)
    assert trained.metrics["forecast_error"] < 0.3 * trained.metrics["ar_forecast_error"]


@pytest.mark.slow
def test_forecaster_command_line_and_logged_model_agree():
    COMBINED.to_csv("plant.csv")
    HISTORY.to_csv("history.csv")
    FUTURE.to_csv("future.csv")
    trained = l96exp.train(data="plant.csv", **PARAMETERS)
    expected, served = trained.model.forecast("plant.csv")["response"], load_logged_model(trained.run_id)
    np.testing.assert_allclose(l96exp.forecast(samples=2).table["response"], expected)
    samples = pd.read_csv("forecast_samples.csv")
    np.testing.assert_allclose(samples["response"], trained.model.simulate("plant.csv", HORIZON, 2)["response"])
    np.testing.assert_allclose(l96exp.forecast(data="history.csv", future="future.csv").table["response"], expected)
    np.testing.assert_allclose(served.predict(pd.read_csv("plant.csv"))["response"], expected)
    assert l96exp.evaluate().metrics["forecast_error"] == pytest.approx(trained.metrics["forecast_error"])
    with pytest.raises(MlflowException, match="'valve' has none in row 413"):
        served.predict(pd.read_csv("plant.csv"), params={"horizon": HORIZON + 1})
    with pytest.raises(l96exp.UserError, match="state_out needs a model that has learned the dynamics"):
        l96exp.forecast(state_out="state.csv")
