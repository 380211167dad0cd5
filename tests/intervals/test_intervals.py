"""Prediction intervals have their nominal coverage at every lead, on series that the model has not seen."""

import inspect

import numpy as np
import pandas as pd
import pytest
from conftest import simulate_ar_process

import l96exp
from benchmarks.intervals import GENERATORS, generate_series, score_intervals
from l96exp.data.simulated import simulate_dataset
from l96exp.forecaster import Forecaster
from l96exp.parameters.groups import Simulation
from l96exp.serialization import deserialize_forecaster, serialize_forecaster

HORIZON, ORIGIN_COUNT, HISTORY_LENGTH = 2000, 150, 1000
LEAD_RANGES = [slice(0, 2), slice(8, 12), slice(40, 60), slice(150, 250), slice(450, 550), slice(1500, 2000)]
SMALL_SIMULATION = {"steps": 30_000, "test_steps": 20_000, "starts": 20, "entropy_variables": 1}


def train_linear(data, **parameters):
    return l96exp.train(data=data, model="linear", track=False, **parameters).model


def forecast_from_origins(series, model, decimals=None):
    """Return the targets, the point forecasts and the quantiles, from evenly spaced origins."""
    results = []
    for origin in np.linspace(HISTORY_LENGTH, len(series) - HORIZON, ORIGIN_COUNT).astype(int):
        history = series[origin - HISTORY_LENGTH : origin].astype(np.float32).astype(float)
        history = history if decimals is None else history.round(decimals)
        results.append((series[origin : origin + HORIZON], *model.predict(history, HORIZON, True)))
    return tuple(map(np.array, zip(*results)))


def assert_calibrated(targets, point, quantiles, pool_channels=False):
    assert (np.diff(quantiles, axis=1) >= 0).all()
    assert (quantiles[:, 0] <= point).all()
    assert (point <= quantiles[:, -1]).all()
    is_covered = (quantiles[:, 0] <= targets) & (targets <= quantiles[:, -1])
    coverage = np.array([is_covered[:, leads].mean(axis=None if pool_channels else (0, 1)) for leads in LEAD_RANGES])
    assert coverage.min() >= 0.8, coverage.round(2)
    assert coverage.max() <= 0.97, coverage.round(2)


def simulate_test_series(**parameters):
    return simulate_dataset(Simulation(**parameters, steps=150_000, test_steps=3000, data_seed=7)).training.values


@pytest.mark.parametrize(
    ("system", "model"),
    [
        ({"system": "lorenz63"}, {"model": "polynomial", "t_l": 2}),
        ({"system": "rossler"}, {"model": "polynomial", "t_l": 2}),
        ({"system": "lorenz63", "s": 3, "noise": 0.05}, {"model": "linear"}),
        pytest.param({"system": "rossler"}, {"model": "kernel"}, marks=pytest.mark.slow),
        pytest.param({"n": 8, "s": 2}, {"model": "hidden_state"}, marks=pytest.mark.slow),
        pytest.param({"n": 12, "s": 4}, {"train_steps": 300, "width": 32}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_chaotic_series_are_covered_and_long_forecasts_match_climatology(system, model):
    series = simulate_test_series(**system)
    forecaster = l96exp.train(**system, **model, **SMALL_SIMULATION, track=False).model
    targets, point, quantiles = forecast_from_origins(series, forecaster)
    assert_calibrated(targets, point, quantiles)
    model_errors, climatology_errors = ((targets - item) / series.std(axis=0) for item in (point, series.mean(axis=0)))
    for leads in LEAD_RANGES:
        assert np.linalg.norm(model_errors[:, leads]) < 1.06 * np.linalg.norm(climatology_errors[:, leads]), leads


@pytest.mark.parametrize("process", ["seasonal", "random walk"])
def test_measured_series_are_covered(process):
    hours = np.arange(300_000)[:, None]
    series = simulate_ar_process({1: 0.8 if process == "seasonal" else 1.0}, len(hours))
    if process == "seasonal":
        series += 10 * np.sin(2 * np.pi * hours / 24) + 4 * np.sin(2 * np.pi * hours / 168)
    assert_calibrated(*forecast_from_origins(series[5000:], train_linear(series[:5000])))


def test_rounded_histories_are_covered():
    model = l96exp.train(system="lorenz63", model="polynomial", t_l=2, **SMALL_SIMULATION, track=False).model
    series = simulate_test_series(system="lorenz63")
    for decimals in (2, 4):
        assert_calibrated(*forecast_from_origins(series, model, decimals), pool_channels=True)


@pytest.mark.parametrize("name", GENERATORS)
def test_each_heteroscedastic_series_is_covered(name):
    results = [score_intervals(generate_series(name, seed), horizon=4, model="linear") for seed in range(3)]
    coverage = np.mean(results, axis=0)[:, 0]
    assert coverage.min() >= 0.85
    assert coverage.max() <= 0.95


def test_width_follows_a_noise_level_that_training_did_not_have():
    series = simulate_ar_process({1: 0.7}, 1000)
    model = train_linear(series[:600])
    noisy = np.vstack([series[:800], 5 * series[800:]])
    base_width, noisy_width = (np.ptp(model.predict(history, 1, True)[1]) for history in (series, noisy))
    assert noisy_width / base_width == pytest.approx(5, rel=0.3)


def test_width_follows_the_time_of_day():
    (series,) = generate_series("daytime_noise", seed=0, row_count=40 * 24)
    half_widths = np.ptp(train_linear(series).predict(series, 24, True)[1], axis=0) / 2
    assert half_widths[:12].mean() == pytest.approx(1.645 * 2, rel=0.25)
    assert half_widths[12:].mean() == pytest.approx(1.645 * 0.3, rel=0.5)


def test_each_series_of_a_panel_gets_its_own_width_after_storage():
    panel = generate_series("panel", seed=0, row_count=300)
    model = deserialize_forecaster(serialize_forecaster(train_linear(panel)))
    for series in panel:
        half_width = np.ptp(model.predict(series, 7, True)[1], axis=0).mean() / 2
        assert half_width == pytest.approx(1.645 * 0.03 * series.mean(), rel=0.3)


def test_sensor_dropout_keeps_quantiles_near_the_observed_range():
    series = (500 + 60 * np.sin(np.arange(1000) / 14) + np.random.default_rng(0).normal(size=1000)).round()[:, None]
    series[680:980] = 0
    quantiles = train_linear(series).predict(series, 20, True)[1]
    assert quantiles.min() >= 0
    assert quantiles.max() < 1.5 * series.max()


def test_slow_oscillation_keeps_long_intervals_near_its_range():
    series = np.sin(2 * np.pi * np.arange(1200) / 530)[:, None] ** 3
    assert np.abs(train_linear(series).predict(series, 320, True)[1]).max() < 1.25


def test_counts_stay_nonnegative_and_fractions_at_most_one():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"sold": rng.poisson(0.8, 700), "share": np.clip(rng.normal(0.9, 0.2, 700), 0, 1)})
    forecast = train_linear(frame).forecast(frame, horizon=100_000)
    assert forecast.min().min() == 0
    assert forecast["sold_q05"].max() == 0
    assert forecast["sold_q95"].min() >= 2
    assert forecast["share_q95"].max() == 1


def test_night_zeros_get_a_zero_interval():
    rng, hours = np.random.default_rng(0), np.arange(30 * 24)
    daylight = np.maximum(np.sin(2 * np.pi * (hours - 6) / 24).round(9), 0)
    series = (daylight * np.repeat(rng.uniform(300, 700, 30), 24))[:, None]
    quantiles = train_linear(series).predict(series, 24, True)[1]
    assert not quantiles[:, daylight[:24] == 0].any()
    assert np.ptp(quantiles[:, 12]) > 200


def test_decline_continues_through_zero():
    series = (205 - 0.5 * np.arange(400) + np.random.default_rng(0).normal(0, 0.3, 400))[:, None]
    point, quantiles = train_linear(series).predict(series, 30, True)
    assert point[-1, 0] == pytest.approx(-9.5, abs=1)
    assert quantiles[-1, -1, 0] < 0


def test_shrinkage_keeps_a_level_that_training_did_not_have():
    series = 20 + simulate_ar_process({1: 0.5}, 600)
    model = train_linear(series[:500])
    shifted = np.vstack([series[:570], series[570:] + 40])
    assert model.predict(series, 500, False)[0][-1, 0] == pytest.approx(20, abs=0.5)
    assert model.predict(shifted, 500, False)[0][-1, 0] == pytest.approx(60, abs=1)


def test_test_scores_are_of_the_raw_output_like_validation_scores():
    system = {"system": "lorenz63", "steps": 3000, "test_steps": 3000, "starts": 20, "entropy_variables": 1}
    result = l96exp.train(**system, model="polynomial", degree=1, t_l=1, leads=300, track=False)
    model, arrays = result.model, result.arrays
    history = arrays["truth"][: arrays["forecast_starts"][0]].astype(np.float32).astype(float)
    output = model.rollout(history[None], 300)[0]
    assert not np.allclose(model.predict(history, 300, False)[0], output)
    np.testing.assert_allclose(arrays["forecasts"][0, :300], output)


def test_forecast_signature_can_be_inspected():
    assert inspect.signature(Forecaster.forecast).return_annotation is pd.DataFrame
