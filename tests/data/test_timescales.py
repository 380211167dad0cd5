"""Autocorrelation, seasonal periods, drift and lag selection."""

import numpy as np
import pandas as pd
import pytest
from conftest import build_dataset, simulate_ar_process
from statsmodels.tsa.stattools import acf

from l96exp.data.lag_selection import find_long_lags
from l96exp.data.timescale import compute_autocorrelation, detect_drift, detect_seasonal_periods
from l96exp.sampling_interval import SamplingInterval

ROWS = np.arange(3000)[:, None]
NOISE = np.random.default_rng(0).normal(size=(3000, 1))
HOURLY_LOAD = 3 * np.sin(2 * np.pi * ROWS / 24) + 3 * (ROWS % 168 >= 120) + 0.3 * NOISE


def test_autocorrelation_matches_statsmodels_and_is_unbiased_by_missing_values():
    series = simulate_ar_process({1: 0.9}, 40_000)
    np.testing.assert_allclose(compute_autocorrelation(series, 20)[:, 0], acf(series, nlags=20), atol=1e-12)
    incomplete = np.where(np.random.default_rng(1).random(series.shape) < 0.4, np.nan, series)
    np.testing.assert_allclose(compute_autocorrelation(incomplete, 20)[:, 0], acf(series, nlags=20), atol=0.03)


def test_daily_and_weekly_periods_are_detected():
    assert detect_seasonal_periods(HOURLY_LOAD, 700) == (24, 168)
    assert detect_seasonal_periods(HOURLY_LOAD, 700, SamplingInterval(1, "hour")) == (24, 168)


@pytest.mark.parametrize("coefficient", [0.0, 0.8, 1.0])
def test_periods_are_rarely_detected_in_autoregressive_noise(coefficient):
    detections = [
        detect_seasonal_periods(simulate_ar_process({1: coefficient}, 300, seed=seed), 75) for seed in range(50)
    ]
    assert np.mean([bool(periods) for periods in detections]) <= 0.04


def test_period_is_detected_under_a_steep_trend():
    series = 10 * ROWS[:60] + 5 * np.sin(np.pi * ROWS[:60] / 6) + NOISE[:60]
    assert detect_seasonal_periods(series, 15) == (12,)


@pytest.mark.parametrize(("frequency", "row_count", "period"), [("MS", 36, 12), ("QS", 24, 4), ("D", 28, 7)])
def test_calendar_period_of_a_short_dated_series_is_usable(frequency, row_count, period):
    values = 3 * np.sin(2 * np.pi * ROWS[:row_count, 0] / period + 1) + NOISE[:row_count, 0]
    dataset = build_dataset(pd.Series(values, pd.date_range("2010-01-01", periods=row_count, freq=frequency)))
    assert dataset.cycles == (period,)


@pytest.mark.parametrize("fault", ["level shift", "dropout"])
@pytest.mark.parametrize("period", [9, 50])
def test_level_shift_or_dropout_changes_no_time_scale(fault, period):
    clean = 100 + 5 * np.sin(2 * np.pi * ROWS / period) + 0.5 * NOISE
    corrupted = clean + 80 * (ROWS > 1000) if fault == "level shift" else clean * (np.abs(ROWS - 1000) > 300)
    expected, actual = build_dataset(clean), build_dataset(corrupted)
    assert actual.cycles == (period,)
    assert expected.cycles == (period,)
    assert actual.decorrelation_steps == expected.decorrelation_steps


def test_drift_is_detected_in_trends_and_random_walks_only():
    series = np.c_[HOURLY_LOAD, NOISE, np.ones(3000), NOISE.cumsum(), HOURLY_LOAD + ROWS / 100]
    assert detect_drift(series).tolist() == [False, False, False, True, True]


def test_distant_nonlinear_lag_is_selected():
    series = NOISE.copy()
    for row in range(90, 3000):
        series[row] = 0.3 * series[row] + 2 * np.cos(2 * series[row - 90])
    assert find_long_lags(series, 700)[0] == 90
    assert find_long_lags(NOISE, 700) == []
