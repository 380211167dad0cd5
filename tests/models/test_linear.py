import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter
from series_tasks import SplitTask, generate_noise, mask_random_cells

import l96exp
from l96exp.models.contract import check_model
from l96exp.models.linear import Linear

NORMAL_MEAN_ABSOLUTE_VALUE = np.sqrt(2 / np.pi)


def test_model_contract():
    assert check_model("linear") == []


@pytest.mark.parametrize("window", [40, 400])
def test_error_equals_innovation_of_process_with_long_lag(window):
    case = SplitTask(lfilter([1], [1, *[0] * 39, -0.9], generate_noise(3000)), window)
    assert case.compute_test_error(case.fit(Linear())) * case.scale == pytest.approx(
        NORMAL_MEAN_ABSOLUTE_VALUE, rel=0.08
    )


def test_long_forecast_extrapolates_trend_and_season():
    time = np.arange(900)
    clean = 0.02 * time + np.sin(2 * np.pi * time / 12)
    case = SplitTask(clean[:600] + 0.2 * generate_noise(600), window=150, cycles=(12,))
    forecast = case.fit(Linear()).rollout(case.segment.values[None], 300)[0, :, 0] * case.scale + case.mean
    assert np.abs(forecast - clean[600:]).max() < 0.5


def test_beats_seasonal_naive_on_nested_periods():
    time = np.arange(2400)
    load = np.sin(2 * np.pi * time / 24) * np.where(time % 168 < 120, 1, 0.3) + 0.1 * generate_noise(2400)
    case = SplitTask(load, window=600, leads=24, cycles=(24, 168))
    history, truth = case.get_test_windows(24)
    assert case.compute_test_error(case.fit(Linear()), 24) < 0.85 * np.abs(history[:, -168:-144] - truth).mean()


def test_error_on_random_walk_matches_persistence():
    ratios = []
    for seed in range(8):
        case = SplitTask(generate_noise(1000, seed=seed).cumsum(), window=200, leads=10)
        history, truth = case.get_test_windows(10)
        ratios.append(case.compute_test_error(case.fit(Linear()), 10) / np.abs(history[:, -1:] - truth).mean())
    assert np.mean(ratios) < 1.04


def test_forecasts_target_from_lagged_input():
    driver = generate_noise(1003)
    case = SplitTask(
        np.column_stack([driver[3:], driver[:-3], generate_noise(1000, seed=1)]), 20, leads=3, targets=np.array([1])
    )
    assert case.compute_test_error(case.fit(Linear()), 3) < 0.02


def test_short_channels_share_one_regressor():
    case = SplitTask(lfilter([1], [1, -1.2, 0.7], generate_noise(200, 150), axis=0)[100:], window=20, leads=2)
    assert case.compute_test_error(case.fit(Linear())) * case.scale.mean() == pytest.approx(
        NORMAL_MEAN_ABSOLUTE_VALUE, rel=0.08
    )


def test_fit_ignores_imputed_outputs():
    driver = generate_noise(1505)
    case = SplitTask(np.column_stack([driver[5:], driver[:-5]]), window=10, leads=5, targets=np.array([1]))
    complete, masked = case.task.training_segment, mask_random_cells(case.task.training_segment, 0.3)
    masked_target = replace(
        complete,
        values=np.column_stack([complete.values[:, 0], masked.values[:, 1]]),
        inputs=np.column_stack([complete.values[:, 0], masked.inputs[:, 1]]),
    )
    case.task = replace(case.task, training_segment=masked_target)
    assert (
        case.compute_test_error(case.fit(Linear()), 5) < 0.02
    )  # fitting the imputed values would shrink the forecast by 30%


def test_forecast_of_exponential_growth_is_bounded():
    case = SplitTask(1.02 ** np.arange(300) * (1 + 0.01 * generate_noise(300)), window=40)
    forecast = case.fit(Linear()).rollout(case.segment.values[None], 5000)
    assert np.abs(forecast).max() < 100 * case.segment.values.max()


def test_sample_path_reproduces_std_and_autocorrelation():
    case = SplitTask(lfilter([1], [1, -0.9], generate_noise(4000)), window=100)
    sample = case.sample_path(case.refit(Linear(), case.fit(Linear())), 20_000)[:, 0]
    assert sample.std() == pytest.approx(1, abs=0.15)
    assert np.corrcoef(sample[5:], sample[:-5])[0, 1] == pytest.approx(0.9**5, abs=0.1)


def test_fit_imports_no_slow_library():
    program = (
        "import sys; from l96exp.models.contract import check_model; check_model('linear');"
        "print([name for name in ('numba', 'tensorflow', 'scipy.stats') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("name", "leads", "baseline", "max_ratio"),
    [("elnino.dat", None, "ar", 1.0), ("taylor.csv", 48, "seasonal", 0.8)],
)
def test_beats_best_baseline_on_published_data(reference_data, name, leads, baseline, max_ratio):
    metrics = l96exp.train(data=str(reference_data / name), model="linear", leads=leads, track=False).metrics
    assert metrics["forecast_error"] < max_ratio * metrics[f"{baseline}_forecast_error"]


@pytest.mark.parametrize(("channel_count", "is_integrated"), [(12, False), (12, True), (300, False)])
def test_error_with_leading_indicator_among_irrelevant_channels_equals_noise(channel_count, is_integrated):
    series = (
        generate_noise(1040, channel_count).cumsum(axis=0) if is_integrated else generate_noise(1040, channel_count)
    )
    series[40:, 0] = series[:-40, 7] + 0.1 * generate_noise(1000, seed=1)
    case = SplitTask(series[40:], window=60, targets=np.array([0]))
    assert case.compute_test_error(case.fit(Linear()), 8) * case.scale[0] < 1.15 * 0.1 * NORMAL_MEAN_ABSOLUTE_VALUE


def test_sparse_regressor_survives_refit_and_serialization():
    series = generate_noise(1000, 4)
    series[:, 0] = np.roll(series[:, 2], 70) + 0.1 * series[:, 0]
    case = SplitTask(series, window=100, targets=np.array([0]))
    fitted = Linear().load(Linear().save(case.refit(Linear(), case.fit(Linear()))), Linear.version)
    assert fitted.regressors[0].parameters.inputs is not None
    assert case.compute_test_error(fitted, 30) < 0.1


def test_seasonal_lags_stay_aligned_when_leads_are_subsampled():
    pattern = np.tile(generate_noise(130), 16)
    case = SplitTask(pattern + 0.1 * generate_noise(len(pattern), seed=1), window=400, leads=200, cycles=(130,))
    assert case.compute_test_error(case.fit(Linear()), 200) < 0.11
