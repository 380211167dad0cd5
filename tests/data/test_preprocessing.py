"""Imputation, outlier masking, and the isolation of the test split."""

import io
from unittest import mock

import numpy as np
import pytest
from conftest import build_dataset, simulate_ar_process
from hypothesis import given, settings
from hypothesis import strategies as st

import l96exp
from l96exp.data.outliers import detect_outliers, fit_outlier_thresholds
from l96exp.evaluation.evaluator import Evaluator
from l96exp.experiments import training
from l96exp.packing import pack
from l96exp.parameters.groups import ScoringParams
from l96exp.serialization import serialize_forecaster


def remove_values(series, fraction=0.05):
    return np.where(np.random.default_rng(1).random(series.shape) < fraction, np.nan, series)


def test_imputation_is_causal_and_creates_no_targets():
    series = simulate_ar_process({1: 0.9}, 3000, 2)
    dataset = build_dataset(incomplete := remove_values(series))
    rows, missing = dataset.all_rows, np.isnan(incomplete)
    assert dataset.longest_window == build_dataset(series).longest_window
    assert f"Imputed {missing.sum()} " in dataset.notes[-1]
    assert np.array_equal(np.isnan(rows.values), missing)
    assert np.array_equal(rows.inputs[~missing], series[~missing])
    assert (rows.inputs - series)[missing].std() == pytest.approx(1, abs=0.15)  # the innovation standard deviation
    assert np.array_equal(dataset.preprocessor.imputer.impute_missing(incomplete[:1500]), rows.inputs[:1500])
    assert not np.isnan(dataset.training.get_targets(dataset.training.find_origins(5, 3, complete=True), 3)).any()


def test_long_run_of_missing_values_is_not_imputed():
    series = simulate_ar_process({1: 0.5}, 2000)
    series[500:600] = np.nan
    assert not np.isin(np.arange(520, 610), build_dataset(series).training.find_origins(10, 1)).any()


def test_missing_values_raise_the_error_by_under_15_percent():
    series = 3 * np.sin(2 * np.pi * np.arange(2000)[:, None] / 24) + simulate_ar_process({1: 0.7}, 2000)
    complete, incomplete = (
        l96exp.train(data=data, model="linear", track=False) for data in (series, remove_values(series))
    )
    assert incomplete.model.window >= 24
    assert incomplete.metrics["forecast_error"] < 1.15 * complete.metrics["forecast_error"]


def test_spikes_are_detected_and_true_extremes_are_not():
    rng, rows = np.random.default_rng(0), np.arange(3000)
    periodic_peaks = rng.normal(size=3000) + 50 * (rows % 365 == 100)
    clean = np.c_[rng.standard_t(3, 3000), rng.lognormal(0, 1, 3000), rng.normal(size=3000).cumsum(), periodic_peaks]
    clean = np.c_[clean, np.sin(rows / 40), rng.poisson(0.3, 3000), np.where(rows > 1500, 100, 0) + clean[:, 2]]
    assert not detect_outliers(clean, fit_outlier_thresholds(clean)).any()
    corrupted = clean.copy()
    corrupted[[5, 900, 901, 2998], [2, 4, 4, 5]] = [1e3, -40, 60, 999]
    assert np.array_equal(detect_outliers(corrupted, fit_outlier_thresholds(corrupted)), corrupted != clean)


def test_laser_peaks_are_not_outliers(reference_data):
    laser = np.load(reference_data / "santafe_laser.npy").astype(float)
    assert not detect_outliers(laser, fit_outlier_thresholds(laser)).any()


@pytest.mark.parametrize(
    ("last_values", "outlier_count"),
    [([80], 0), ([40, 90], 0), ([-70, -71], 0), ([20, 50, 120], 0), ([40, 90, 40], 0), ([90, 0], 1), ([90, 90, 0], 2)],
)
def test_change_in_the_last_rows_is_an_outlier_only_after_a_return(last_values, outlier_count):
    series = np.r_[simulate_ar_process({1: 0.3}, 300), np.array(last_values)[:, None]]
    dataset = build_dataset(series)
    inputs, _ = dataset.all_rows_preprocessor.transform_history(series, dataset.channels)
    assert (inputs != series).sum() == outlier_count
    assert np.isnan(dataset.all_rows.values).sum() == outlier_count


def test_variance_that_outgrows_the_training_threshold_gives_no_outliers():
    series = simulate_ar_process({1: 0.0}, 1000) * np.exp(np.arange(1000) / 100)[:, None]
    assert not detect_outliers(series, fit_outlier_thresholds(series[:700])).any()


def test_spike_in_the_test_split_stays_in_the_targets():
    series = simulate_ar_process({1: 0.5}, 1000)
    series[[100, 930]] = 500
    dataset = build_dataset(series)
    assert np.isnan(dataset.training.values[100, 0])
    assert dataset.test.values[-70, 0] == 500
    assert np.abs(dataset.test.inputs).max() < 10


def collect_state_before_test(series):
    """Return, as named arrays, the data and the baselines that must not depend on the test rows."""
    dataset = build_dataset(series)
    state = pack((dataset.training, dataset.validation, dataset.preprocessor, dataset.refits), "data")
    state |= pack((dataset.cycles, dataset.decorrelation_steps), "time_scales")
    for split in ("validation", "test"):
        evaluator = Evaluator(dataset, split, ScoringParams())
        evaluator.segment = dataset.validation  # the same histories for the baselines of both splits
        state |= pack(tuple(evaluator.forecast_baselines(np.array([dataset.longest_window]), 3).values()), split)
    return state


TEST_ROW_CHANGES = {
    "level shift": lambda rows: rows + 300,
    "scaling": lambda rows: 200 * rows,
    "constant": lambda rows: np.full_like(rows, 300.5),
    "spikes": lambda rows: rows + 300 * (np.arange(len(rows)) % 3 == 0)[:, None],
    "missing values": lambda rows: np.where((np.arange(len(rows)) % 4 == 1)[:, None], np.nan, rows),
}


def build_series_pair(row_count, seed, spike_offset, change):
    """Return a series with a spike `spike_offset` rows before its test split, and a copy with changed test rows."""
    test_start = int((0.8 if row_count < 200 else 0.85) * row_count)
    series = simulate_ar_process({1: 0.6}, row_count, 2, seed) + 2 * np.sin(np.arange(row_count) * np.pi / 6)[:, None]
    series[test_start - spike_offset] += 300
    return series, np.r_[series[:test_start], TEST_ROW_CHANGES[change](series[test_start:])]


@settings(max_examples=25)
@given(
    st.sampled_from([60, 150, 400]),
    st.integers(0, 9),
    st.sampled_from([1, 2, 3, 40]),
    st.sampled_from(list(TEST_ROW_CHANGES)),
)
def test_changing_test_rows_changes_no_preprocessing_or_baseline(row_count, seed, spike_offset, change):
    np.testing.assert_equal(*map(collect_state_before_test, build_series_pair(row_count, seed, spike_offset, change)))


@pytest.mark.parametrize(("model", "row_count", "change"), [("auto", 60, "level shift"), ("linear", 400, "spikes")])
def test_changing_test_rows_changes_no_evaluated_model(model, row_count, change):
    with mock.patch.object(training, "evaluate_forecaster", wraps=training.evaluate_forecaster) as spy:
        for series in build_series_pair(row_count, 0, 40, change):
            l96exp.train(data=series, model=model, track=False)
    first, second = (dict(np.load(io.BytesIO(serialize_forecaster(call.args[0])))) for call in spy.call_args_list)
    np.testing.assert_equal(first, second)
