from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import wasserstein_distance
from series_tasks import SplitTask, generate_noise, mask_random_cells, simulate_logistic_map, simulate_lorenz63

import l96exp
from l96exp.data.windows import concatenate_segments
from l96exp.models.contract import check_model
from l96exp.models.kernel import Kernel
from l96exp.models.kernel.lags import estimate_time_scale


@pytest.fixture(scope="module")
def lorenz_x():
    case = SplitTask(simulate_lorenz63(3000, 0.05)[:, 0], window=60, leads=20)
    return case, case.fit(Kernel())


def test_model_contract():
    assert check_model("kernel") == []


def test_forecasts_lorenz63_from_x_for_one_lyapunov_time(lorenz_x):
    case, fitted = lorenz_x
    assert case.compute_test_error(fitted, steps=22) < 0.01


def test_sample_path_reproduces_histogram_and_autocorrelation(lorenz_x):
    case, fitted = lorenz_x
    sample, truth = case.sample_path(fitted, 10_000)[:, 0], case.segment.values[:, 0]
    # The fraction of time in each lobe has a large sampling error, so compare distances from the axis of symmetry.
    axis = -case.mean / case.scale
    assert wasserstein_distance(np.abs(sample[5000:] - axis), np.abs(truth - axis)) < 0.1
    assert 0.3 < np.mean(sample[5000:] > axis) < 0.7
    for lag in (2, 6):
        actual, expected = (np.corrcoef(series[lag:], series[:-lag])[0, 1] for series in (sample, truth))
        assert actual == pytest.approx(expected, abs=0.1)


def test_sample_path_recovers_from_out_of_distribution_history(lorenz_x):
    _, fitted = lorenz_x
    runs = fitted.rollout(2 * generate_noise(10, 60, 1), 1000, np.random.default_rng(0))[:, 500:]
    assert runs.std(axis=1) == pytest.approx(1, abs=0.25)


def test_selects_long_lag_of_nonlinear_map():
    values = np.random.default_rng(0).uniform(0.2, 0.8, 1500)
    for t in range(30, len(values)):
        values[t] = 1 - 1.6 * values[t - 30] ** 2 + 0.15 * np.sin(3 * values[t - 1]) * values[t - 30]
    too_short, exact, long = (SplitTask(values[100:], window) for window in (20, 30, 150))
    assert too_short.compute_test_error(too_short.fit(Kernel())) > 0.1
    assert exact.compute_test_error(exact.fit(Kernel())) < 1e-3
    assert long.compute_test_error(long.fit(Kernel())) < 1e-3


def test_error_is_below_observation_noise():
    clean = simulate_lorenz63(2500, 0.03)[:, :1]
    case = SplitTask(clean + 0.05 * clean.std() * generate_noise(*clean.shape), window=80)
    history, _ = case.get_test_windows(1)
    clean_truth = (clean[case.test_start :] - case.mean) / case.scale
    assert np.std(case.fit(Kernel()).rollout(history, 1)[:, 0] - clean_truth) < 0.05


def test_odd_symmetry_generalizes_to_reflected_histories():
    case = SplitTask(simulate_lorenz63(350, 0.1)[:, 0] + 100, window=30)
    fitted = case.fit(Kernel())
    history, truth = case.get_test_windows(5)
    centre = (100 - case.mean) / case.scale
    assert fitted.shortlist[0].symmetry_centre == pytest.approx(centre.item(), abs=0.01)
    assert np.median(np.abs(fitted.rollout(2 * centre - history, 5) - (2 * centre - truth))) < 0.02


def test_ring_sites_share_one_regressor():
    rows = [np.random.default_rng(0).uniform(0.1, 0.9, 30)]
    while len(rows) < 120:
        mapped = 4 * rows[-1] * (1 - rows[-1])
        rows.append(0.9 * mapped + 0.1 * np.roll(mapped, 1))
    case = SplitTask(rows, window=3, leads=2, ring=30)
    assert (
        case.compute_test_error(case.fit(Kernel())) < 0.1
    )  # 84 rows are far too few for one regression on all 30 sites


def test_examples_exclude_missing_outputs_and_segment_boundaries():
    case = SplitTask(simulate_logistic_map(600), window=4)
    segments = [mask_random_cells(case.segment.slice_rows(start, start + 100), 0.01) for start in (300, 0, 200, 100)]
    case.task = replace(case.task, training_segment=concatenate_segments(segments))
    assert case.compute_test_error(case.fit(Kernel())) < 0.06
    case.task = replace(
        case.task,
        training_segment=concatenate_segments(
            [case.segment.slice_rows(start, start + 20) for start in range(380, 0, -20)]
        ),
    )
    assert case.compute_test_error(case.fit(Kernel())) < 1e-3


@pytest.mark.parametrize("rows", [60, 4000])
def test_refit_forecasts_logistic_map(rows):
    case = SplitTask(simulate_logistic_map(rows), window=5, leads=2)
    assert case.compute_test_error(case.refit(Kernel(), case.fit(Kernel()))) < 1e-3


@pytest.mark.parametrize("period", [24, 120])
def test_time_scale_of_noisy_sine_is_sixth_of_period(period):
    wave = np.sin(2 * np.pi * np.arange(3000) / period)[:, None]
    assert estimate_time_scale(wave + 0.3 * generate_noise(3000, 1)) == pytest.approx(period / 6, rel=0.3)


@pytest.mark.slow
def test_valid_time_on_long_lorenz63_simulation():
    metrics = l96exp.train(system="lorenz63", model="kernel", steps=100_000, track=False).metrics
    assert metrics["valid_time"] > 12
    assert metrics["hist_diff_mean"] < 2 * metrics["floor_hist_diff_mean"]


def test_default_window_finds_lags_that_act_through_a_product():
    values = 0.05 * generate_noise(2000)
    for row in range(23, len(values)):
        values[row] += 2 * np.sin(2 * values[row - 7]) * np.cos(1.5 * values[row - 23])
    case = SplitTask(values[300:], window=400, leads=4)
    assert case.compute_test_error(case.fit(Kernel()), 4) * case.scale < 0.06  # the noise alone gives 0.04


@pytest.mark.parametrize("channel_count", [12, pytest.param(450, marks=pytest.mark.slow)])
def test_finds_nonlinear_leading_indicator_among_irrelevant_channels(channel_count):
    series = generate_noise(800, channel_count)
    series[:, 0] = np.sin(2 * np.roll(series[:, 5], 30)) + 0.1 * series[:, 0]
    case = SplitTask(series, window=40, leads=4, targets=np.array([0]))
    assert case.compute_test_error(case.fit(Kernel()), 4) * case.scale[0] < 0.11  # the noise alone gives 0.08


@pytest.mark.parametrize(
    "series", [generate_noise(4000), generate_noise(4000).cumsum()], ids=["white_noise", "random_walk"]
)
def test_long_series_without_skill_skips_the_search(series):
    assert SplitTask(series, window=50).fit(Kernel()).example_count == 700  # the size of the first stage
