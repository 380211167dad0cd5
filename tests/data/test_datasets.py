"""Observation patterns, windows and splits."""

import math

import numpy as np
import pandas as pd
import pytest
from conftest import build_dataset, simulate_ar_process
from hypothesis import given
from hypothesis import strategies as st

import l96exp
from l96exp.data.patterns import select_observed_sites
from l96exp.data.precision import estimate_noise_variance, estimate_rounding_noise, round_to_float32
from l96exp.data.simulated import simulate_dataset
from l96exp.data.windows import Segment
from l96exp.errors import UserError
from l96exp.parameters.groups import Simulation

SMALL_SIMULATION = {"steps": 5000, "test_steps": 1000}


def build_ramp(row_count, start=0):
    """Return noisy values whose integer part is the row index plus `start`."""
    return start + np.arange(row_count) + np.random.default_rng(0).uniform(0, 0.9, row_count)


def get_all_targets(segment):
    return segment.get_targets(segment.find_origins(1, 1), 1).ravel()


@given(st.integers(1, 60), st.integers(1, 60), st.sampled_from(["strided", "block", "random"]))
def test_pattern_selects_ceil_n_over_s_distinct_sites(n, s, pattern):
    s = min(s, n)
    sites = select_observed_sites(n, s, pattern, 0)
    assert len(set(sites)) == len(sites)
    assert len(sites) == math.ceil(n / s)
    assert set(sites) <= set(range(n))


@pytest.mark.parametrize(
    ("s", "pattern", "expected"),
    [(7, "strided", [0, 7, 14, 21, 28, 35]), (10, "block", [0, 1, 2, 3]), (1, "7,0,3", [0, 3, 7])],
)
def test_pattern_selects_expected_sites(s, pattern, expected):
    assert select_observed_sites(40, s, pattern, 0).tolist() == expected


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(0, 6), st.integers(1, 6))
def test_origins_are_exactly_the_windows_without_a_gap(is_gap, input_length, target_length):
    series = np.where(np.array(is_gap)[:, None] & [True, False], np.nan, 1.0)
    candidates = range(input_length, len(is_gap) - target_length + 1)
    expected = [row for row in candidates if not any(is_gap[row - input_length : row + target_length])]
    assert Segment.from_values(series).find_origins(input_length, target_length).tolist() == expected


def test_simulated_splits_are_independent_and_draw_changes_only_the_training_split():
    first, second = (simulate_dataset(Simulation(draw=draw, **SMALL_SIMULATION)) for draw in (0, 1))
    splits = (first.training, first.validation, first.test, first.reference, second.training)
    assert np.abs(np.corrcoef([split.values[:1000].ravel() for split in splits]) - np.eye(5)).max() < 0.2
    assert np.array_equal(first.validation.values, second.validation.values)
    assert np.array_equal(first.test.values, second.test.values)


def test_sparsity_subsamples_one_trajectory_and_noise_is_relative_to_climatology():
    cases = ({}, {"s": 4}, {"s": 4, "noise": 0.1})
    full, sparse, noisy = (simulate_dataset(Simulation(**SMALL_SIMULATION, **case)).training.values for case in cases)
    assert np.array_equal(full[:, ::4], sparse)
    assert (noisy - sparse).std() == pytest.approx(0.364, rel=0.03)


def test_long_series_is_split_by_time_with_a_buffer():
    dataset = build_dataset(build_ramp(1000))
    train, validation, test = map(get_all_targets, (dataset.training, dataset.validation, dataset.test))
    assert validation[0] - train[-1] > dataset.decorrelation_steps
    assert test[0] - validation[-1] > dataset.decorrelation_steps


def test_resampled_training_split_is_a_contiguous_nine_tenths():
    rows = build_dataset(build_ramp(1000)).resample_training_rows(1).training.values[:, 0].astype(int)
    assert np.array_equal(rows, rows[0] + np.arange(630))


@pytest.mark.parametrize("row_count", [24, 80])
def test_rolling_validation_trains_each_fold_on_earlier_rows_only(row_count):
    dataset = build_dataset(build_ramp(row_count))
    assert [refit.part for refit in dataset.refits] == ["validation", "validation", "test"]
    for refit in dataset.refits:
        split = getattr(dataset, refit.part)
        assert int(refit.training.values[-1, 0]) + 1 == int(split.values[max(refit.first, split.context), 0])


@pytest.mark.parametrize(("series_count", "row_count"), [(3, 400), (40, 30)])
def test_windows_stay_within_one_series_and_splits_are_disjoint(series_count, row_count):
    dataset = build_dataset([build_ramp(row_count, 1000 * index) for index in range(series_count)])
    splits = dataset.training, dataset.validation, dataset.test
    for split in splits:
        origins = split.find_origins(dataset.longest_window, 2)
        windows = np.hstack([split.get_inputs(origins, dataset.longest_window), split.get_targets(origins, 2)])
        assert np.abs(np.diff(windows, axis=1) - 1).max() < 1
    targets = np.concatenate([get_all_targets(split) for split in splits])
    assert len(np.unique(targets)) == len(targets)


def test_dated_series_of_different_spans_are_split_at_the_same_dates():
    days = pd.date_range("2001-01-01", periods=1000)
    dataset = build_dataset([pd.Series(build_ramp(1000 - start, start), days[start:], name="y") for start in (0, 500)])
    assert get_all_targets(dataset.training).max() < get_all_targets(dataset.validation).min()
    assert get_all_targets(dataset.validation).max() < get_all_targets(dataset.test).min()


def test_split_returns_no_training_row_among_the_validation_rows():
    arrays = l96exp.split(data=list(simulate_ar_process({1: 0.8}, 2400).reshape(2, 1200, 1)))
    assert not np.isin(arrays["validation"], arrays["train"]).any()


def test_dt_of_measured_data_is_the_sampling_interval():
    frame = pd.DataFrame({"time": 0.02 * np.arange(300), "y": simulate_ar_process({1: 0.5}, 300)[:, 0]})
    assert build_dataset(frame).dt == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("values", "parameters", "message"),
    [
        (simulate_ar_process({1: 0.5}, 23), {}, "at least 24 values"),
        (np.c_[simulate_ar_process({1: 0.5}, 500), np.ones(500)], {"target": "x1"}, "constant: x1"),
        (np.c_[build_ramp(500) % 1, np.r_[np.full(400, np.nan), build_ramp(100) % 1]], {}, "x1 has no value"),
        (simulate_ar_process({1: 0.5}, 500, 3), {"ring": 40}, "Set s or pattern"),
        (simulate_ar_process({1: 0.5}, 500, 3), {"target": "x7"}, "x7"),
    ],
)
def test_invalid_data_are_rejected_with_the_cause(values, parameters, message):
    with pytest.raises(UserError, match=message):
        build_dataset(values, **parameters)


@pytest.mark.parametrize(("row_count", "is_dated"), [(24, True), (36, True), (48, True), (48, False)])
def test_short_monthly_series_is_forecast_with_its_seasonality(row_count, is_dated):
    months = np.arange(row_count + 6)
    values = 200 + 0.8 * months + 30 * np.cos(months * np.pi / 6) + np.random.default_rng(1).normal(size=len(months))
    history = pd.Series(values[:-6], pd.date_range("2011-01-01", periods=row_count, freq="MS") if is_dated else None)
    forecast = l96exp.train(data=history, model="linear", track=False).model.forecast(history, 6, bands=False)
    assert np.abs(forecast.iloc[:, 0] - values[-6:]).mean() < 9.6  # the error of the seasonal naive forecast


@pytest.mark.parametrize(("before", "after"), [(0, 1), (0.1, 1000), (7e8, 7e8)])
def test_input_that_is_constant_in_the_training_split_does_no_harm(before, after):
    target = simulate_ar_process({1: 0.8}, 400)[:, 0]
    frame = pd.DataFrame({"y": target, "flag": np.where(np.arange(400) < 360, before, after)})
    alone, with_flag = (
        l96exp.train(data=data, target="y", model="linear", track=False).metrics for data in (frame[["y"]], frame)
    )
    assert with_flag["forecast_error"] < 1.1 * alone["forecast_error"]
    assert with_flag["ar_forecast_error"] < 1.1 * alone["ar_forecast_error"]


def test_noise_estimates_recover_known_levels():
    series = np.sin(0.01 * np.arange(60_000))[:, None] + np.random.default_rng(0).normal(0, 0.1, (60_000, 2))
    assert estimate_rounding_noise(series[:50].round(3), np.ones(2)) == pytest.approx(1e-3 / np.sqrt(12))
    assert estimate_rounding_noise(series[:50].astype(np.float32).astype(float), np.ones(2)) < 1e-6
    series[:30_000] = np.nan
    assert estimate_noise_variance(series) == pytest.approx(0.01, rel=0.05)


def test_float32_rounding_preserves_the_variation_around_a_large_offset():
    series = simulate_ar_process({1: 0.5}, 100, 2)
    assert np.array_equal(round_to_float32(series, np.zeros(2), np.ones(2)), series.astype(np.float32))
    assert np.abs(round_to_float32(1e9 + series, np.full(2, 1e9), np.ones(2)) - 1e9 - series).max() < 1e-6
