"""The estimators behind the prediction intervals, on arrays."""

import numpy as np
import pytest
from conftest import simulate_ar_process

from l96exp.data.series_scaling import detect_size_differences
from l96exp.data.windows import Segment, concatenate_segments
from l96exp.intervals.conformal import QUANTILES, compute_weighted_quantiles, estimate_sample_size
from l96exp.intervals.shrinkage import estimate_shrinkage_weights
from l96exp.intervals.value_range import ValueRange

ROWS = np.arange(400)


def clip_forecast(known, forecast, slope=0.0, history=None):
    value_range = ValueRange.fit(known[:, None], (), np.array([slope != 0]), np.array([slope]))
    histories = (known if history is None else history)[None, :, None]
    return value_range.clip(histories, np.array([1]), np.array([[[forecast]]])).item()


def test_weighted_quantiles_match_numpy_and_skip_nan():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(200, 3)), rng.uniform(size=200)
    expected = np.quantile(values[20:], QUANTILES, axis=0, weights=weights[20:], method="inverted_cdf")
    values[:20] = np.nan
    np.testing.assert_array_equal(compute_weighted_quantiles(values, weights[:, None], QUANTILES), expected)


def test_sample_size_counts_overlapping_forecasts_once():
    walk = simulate_ar_process({1: 1.0}, 20_000)
    assert estimate_sample_size(walk[50:] - walk[:-50]).item() == pytest.approx(20_000 / 50, rel=0.2)


@pytest.mark.parametrize("slope", [0, 0.5, 1])
def test_shrinkage_weight_is_the_regression_slope(slope):
    output, noise = np.random.default_rng(0).normal(size=(2, 5000, 1, 1))
    assert estimate_shrinkage_weights(output, slope * output + noise).item() == pytest.approx(slope, abs=0.03)


def test_declining_counts_stay_nonnegative():
    counts = np.random.default_rng(0).poisson(np.linspace(100, 4, len(ROWS))).astype(float)
    assert clip_forecast(counts, -3, slope=-0.24) == 0


def test_exponential_decay_stays_nonnegative():
    assert clip_forecast(100 * np.exp(-ROWS / 200), -3, slope=-0.2) == 0


def test_bound_is_dropped_for_a_negative_history():
    counts = np.random.default_rng(0).poisson(1, len(ROWS)).astype(float)
    assert clip_forecast(counts, -3) == 0
    assert clip_forecast(counts, -3, history=counts - 2) == -3


@pytest.mark.parametrize(("lowest", "highest"), [(0, 360), (-180, 180), (-np.pi, np.pi)])
def test_angles_keep_their_range(lowest, highest):
    turns = (0.98 + 0.03 * simulate_ar_process({1: 0.9}, len(ROWS))[:, 0]) % 1
    angles = lowest + (highest - lowest) * turns
    assert clip_forecast(angles, lowest - 50) == lowest
    assert clip_forecast(angles, highest + 50) == highest


def test_trend_crosses_a_natural_limit():
    assert clip_forecast(np.linspace(1, 99.9, len(ROWS)), 120, slope=0.25) == 120


@pytest.mark.parametrize(("size_ratio", "expected"), [(1, False), (3, False), (1000, True)])
def test_only_series_of_very_different_size_are_rescaled(size_ratio, expected):
    first, second = np.split(10 + simulate_ar_process({1: 0.5}, 200), 2)
    panel = concatenate_segments([Segment.from_values(first), Segment.from_values(size_ratio * second)])
    assert detect_size_differences(panel).item() == expected
