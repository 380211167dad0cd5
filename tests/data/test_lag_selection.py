import numpy as np
import pytest

from l96exp.data.lag_selection import find_long_lags, select_lags
from l96exp.data.windows import Segment


def simulate_delay_map(update, noise_std, row_count=1500):
    values = noise_std * np.random.default_rng(0).normal(size=row_count + 300)
    for row in range(200, len(values)):
        values[row] += update(values[:row])
    return values[-row_count:, None]


@pytest.mark.parametrize(
    ("update", "noise_std", "expected"),
    [
        (lambda past: np.cos(2.5 * past[-3]) + np.sin(3 * past[-141]), 0.05, [3, 141]),
        (lambda past: np.tanh(3 * past[-17]) * np.tanh(3 * past[-148]), 0.2, [17, 148]),
    ],
    ids=["additive", "interaction"],
)
def test_selects_exactly_the_planted_lags(update, noise_std, expected):
    segment = Segment.from_values(simulate_delay_map(update, noise_std))
    assert sorted(select_lags(segment, 0, 400, nonlinear=True)[:, 0]) == expected


@pytest.mark.parametrize("nonlinear", [False, True])
def test_selects_leading_channel_despite_gaps_and_constant_channels(nonlinear):
    series = np.random.default_rng(0).normal(size=(1000, 50))
    series[:, 0] = np.roll(series[:, 31], 75) + 0.3 * series[:, 0]
    series[:, 1], series[500] = 0, np.nan
    assert select_lags(Segment.from_values(series), 0, 200, nonlinear=nonlinear).tolist() == [[75, 31]]


@pytest.mark.parametrize("degrees_of_freedom", [3, 1000])
def test_white_noise_rarely_yields_a_lag(degrees_of_freedom):
    samples = np.random.default_rng(0).standard_t(degrees_of_freedom, size=(40, 300, 1))
    assert np.mean([bool(find_long_lags(series, 100)) for series in samples]) <= 0.1


def test_search_range_covers_delay_of_smooth_system():
    series = simulate_delay_map(lambda past: 0.9 * past[-1] + 0.2 * past[-60] / (1 + past[-60] ** 10), 0.002, 3000)
    assert max(find_long_lags(series, 1000)) == pytest.approx(60, abs=5)
