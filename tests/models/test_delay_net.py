"""`delay_net` on rounded, noisy, numpy_path, incomplete and parameters data; its sample paths; and version 1 models."""

import functools
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import simulate_ar_process
from statsmodels.tsa.arima_process import arma_acf
from statsmodels.tsa.stattools import acf

from l96exp import serialization
from l96exp.data.simulated import simulate_dataset
from l96exp.data.windows import Segment
from l96exp.errors import NoResultError
from l96exp.models.base import Task, TrainingCallback
from l96exp.models.common.autoregression import Autoregression
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.common.whitening import WhitenedRegression
from l96exp.models.delay_net import DelayNet
from l96exp.models.delay_net.bias_correction import BiasCorrection
from l96exp.models.delay_net.network import run_network, unflatten_weights
from l96exp.models.delay_net.noise import NoiseFilter
from l96exp.models.delay_net.operations import NUMPY_OPERATIONS
from l96exp.models.delay_net.predictor import build_covariates
from l96exp.models.delay_net.tensor_operations import TENSORFLOW_OPERATIONS
from l96exp.parameters.groups import Simulation

MEAN, SCALE, LYAPUNOV_STEPS = 2.34, 3.64, 60  # of Lorenz 96
TINY_PARAMETERS = {"train_steps": 40, "width": 8, "examples": 2000}


@functools.cache
def build_lorenz96_task(s=4, window=20, steps=40_000):
    data = simulate_dataset(Simulation(s=s, steps=steps, test_steps=30_000, data_seed=1))
    segments = (
        Segment.from_values((segment.values.astype(np.float32).astype(float) - MEAN) / SCALE)
        for segment in (data.training, data.validation)
    )
    return Task(*segments, window, 40, 40, data.sites, data.ring, data.targets)


@functools.cache
def fit_small_model(window=20):
    return DelayNet(train_steps=500, examples=100_000).fit(build_lorenz96_task(window=window), 0, TrainingCallback())


def make_rounder(decimals):
    return lambda values: ((MEAN + SCALE * values).round(decimals) - MEAN) / SCALE


def make_noise_adder(noise_std):
    return lambda values: values + np.random.default_rng(len(values)).normal(0, noise_std, values.shape)


def compute_valid_steps(fitted, task, corrupt=lambda values: values):
    history, truth = task.sample_validation_windows(120, values=3000)
    errors = np.sqrt(np.square(fitted.rollout(corrupt(history), 120) - truth).mean(axis=2))
    return (errors <= 0.5).cumprod(axis=1).sum(axis=1).mean()


def compute_linear_valid_steps(task, corrupt=lambda values: values):
    """Return the valid steps of an autoregression that is trained on equally corrupted histories."""
    training, validation = (
        Segment(segment.values, corrupt(segment.values)) for segment in (task.training_segment, task.validation_segment)
    )
    return compute_valid_steps(
        Autoregression.fit_best_order(replace(task, training_segment=training, validation_segment=validation)),
        task,
        corrupt,
    )


def test_valid_time_degrades_gradually_with_rounding_and_exceeds_autoregression():
    roundings = [make_rounder(decimals) for decimals in (15, 10, 7, 6, 5, 4, 3, 2, 1)]
    actual = np.array([compute_valid_steps(fit_small_model(), build_lorenz96_task(), corrupt) for corrupt in roundings])
    assert (actual > [compute_linear_valid_steps(build_lorenz96_task(), corrupt) for corrupt in roundings]).all()
    assert (actual[1:] > 0.8 * actual[:-1]).all()


@pytest.mark.parametrize("window", [2, 20])
@pytest.mark.parametrize("noise_std", [0.003, 0.03])
def test_valid_time_on_noisy_history_matches_autoregression(window, noise_std):
    task = build_lorenz96_task(window=window)
    assert compute_valid_steps(
        fit_small_model(window), task, make_noise_adder(noise_std)
    ) > 0.95 * compute_linear_valid_steps(task, make_noise_adder(noise_std))


@pytest.mark.parametrize("noise_std", [0, 1e-6, 1e-4, 1e-2])
def test_noise_filter_estimates_added_noise(noise_std):
    task = build_lorenz96_task()
    grouping, history = ChannelGrouping.from_task(task, None), task.sample_validation_windows(1)[0]
    noise_filter = NoiseFilter.fit(task, grouping, np.random.default_rng(0))
    denoised, levels = noise_filter.denoise(make_noise_adder(noise_std)(history), grouping)
    assert noise_std / 1.5 <= np.median(noise_filter.noise_stds[levels]) <= noise_std * 1.5
    assert np.abs(denoised - history).mean() <= max(0.7 * noise_std, 1e-8)


def test_bias_correction_restores_mean_std_and_autocorrelation():
    def simulate_ar1(weight, rows, channels, seed):
        return simulate_ar_process({1: weight}, rows, channels, seed) * np.sqrt(1 - weight**2)

    def sample_biased(history, steps):
        return np.array([0.1 + 1.1 * simulate_ar1(0.85, steps, 4, seed) for seed in range(len(history))])

    truth = simulate_ar1(0.9, 60_000, 4, 1000)
    task = replace(Task.from_arrays(truth, truth, 1, decorrelation_steps=20), ring=4)
    run = BiasCorrection.fit(sample_biased, task, ChannelGrouping.from_task(task, 1)).sample(
        sample_biased, np.zeros((1, 1, 4)), 100_000
    )[0]
    assert run.mean() == pytest.approx(0, abs=0.04)
    assert run.std() == pytest.approx(1, abs=0.03)
    np.testing.assert_allclose(acf(run[:, 0], nlags=30), arma_acf([1, -0.9], [1], 31), atol=0.04)


def test_whitened_regression_ignores_missing_outputs():
    rng = np.random.default_rng(0)
    delays = rng.normal(size=(3000, 3))
    outputs = 2 + delays @ rng.normal(size=(3, 2)) + rng.normal(0, 0.5, (3000, 2))
    outputs[rng.random(outputs.shape) < 0.4] = np.nan
    linear, residual_factor = WhitenedRegression.fit(delays, outputs, recent_count=1)
    design, is_observed = np.column_stack([np.ones(3000), delays]), ~np.isnan(outputs[:, 0])
    expected = design @ np.linalg.lstsq(design[is_observed], outputs[is_observed, 0])[0]
    np.testing.assert_allclose(linear.predict(linear.whiten(delays))[:, 0], expected, atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(residual_factor, axis=0), 0.5, rtol=0.06)


def test_network_losses_mask_missing_outputs():
    """The next value is the square of the last, which is nonlinear. Half of the targets are missing."""
    rng = np.random.default_rng(0)
    driver = rng.uniform(-1.5, 1.5, 12_000)
    inputs = np.column_stack([driver, np.roll(driver, 1) ** 2 + rng.normal(0, 0.1, 12_000)])
    values = np.where(rng.random(inputs.shape) < 0.5, np.nan, inputs)
    complete = Segment(values, inputs)
    task = replace(
        Task.from_arrays(inputs, inputs, 1, leads=2),
        training_segment=complete.slice_rows(0, 10_000),
        validation_segment=complete.slice_rows(10_000),
    )
    fitted = DelayNet(train_steps=600, width=16).fit(task, 0, TrainingCallback())
    history = np.tile([[[1.2, 0.5]]], (2000, 1, 1))
    samples = fitted.forecast_recursive(history, 1, rng)[:, 0, 1]
    assert samples.mean() == pytest.approx(1.44, abs=0.1)
    assert samples.std() == pytest.approx(0.1, rel=0.3)
    multi_step = replace(fitted, member_mask=np.array([False, True, False]))
    assert multi_step.rollout(history[:1], 1)[0, 0, 1] == pytest.approx(1.44, abs=0.1)


def test_error_on_35_rows_matches_autoregression():
    errors = []
    for seed in range(4):
        series = simulate_ar_process({1: 0.8}, 2000, seed=seed) * 0.6
        task = Task.from_arrays(series[:35], series[32:47], 3, leads=4)
        history, truth = replace(task, validation_segment=Segment.from_values(series[50:])).sample_validation_windows(4)
        fits = DelayNet().fit(task, seed, TrainingCallback()), Autoregression.fit_best_order(task)
        errors.append([np.abs(fitted.rollout(history, 4) - truth).mean() for fitted in fits])
    actual, linear = np.mean(errors, axis=0)
    assert actual < 1.05 * linear


def test_input_size_is_bounded_for_long_windows():
    fits = [
        DelayNet(**TINY_PARAMETERS).fit(build_lorenz96_task(window=window), 0, TrainingCallback())
        for window in (30, 60)
    ]
    assert fits[0].multi_step_net.layer_sizes[0] == fits[1].multi_step_net.layer_sizes[0]
    assert fits[0].multi_step_net.layer_sizes[0] < 3 * 30


def test_rollout_is_accurate_beyond_limited_direct_leads(monkeypatch):
    monkeypatch.setattr("l96exp.models.delay_net.fitting._MAX_DIRECT_OUTPUTS", 40)
    series = np.sin(np.arange(3000)[:, None] * np.linspace(0.02, 0.05, 8))
    fitted = DelayNet(**TINY_PARAMETERS).fit(
        Task.from_arrays(series[:2000], series[2000:], 3, 20, 20), 0, TrainingCallback()
    )
    assert fitted.direct_leads == 5
    np.testing.assert_allclose(fitted.rollout(series[None, 2500:2503], 20)[0], series[2503:2523], atol=0.1)


@pytest.mark.parametrize(
    "parameters", [{"jitter": 1e-14, "leap_jitter": 1e-14}, {"jitter": 1, "leap_jitter": 1}, {"width": 2}, {"reach": 0}]
)
def test_extreme_parameters_beat_climatology(parameters):
    task = build_lorenz96_task()
    history, truth = task.sample_validation_windows(10)
    fitted = DelayNet(**TINY_PARAMETERS | parameters).fit(task, 0, TrainingCallback())
    assert np.abs(fitted.rollout(history, 10) - truth).mean() < 0.3 * np.abs(truth).mean()
    assert np.isfinite(fitted.rollout(history, 100, np.random.default_rng(0))).all()


def test_constant_channel_stays_constant():
    series = np.column_stack([simulate_ar_process({1: 0.8}, 1500), np.zeros(1500)])
    fitted = DelayNet(**TINY_PARAMETERS).fit(Task.from_arrays(series[:1000], series[1000:], 3), 0, TrainingCallback())
    assert np.abs(fitted.rollout(series[None, -3:], 50)[..., 1]).max() < 0.02
    assert fitted.rollout(series[None, -3:], 500, np.random.default_rng(0))[..., 0].std() == pytest.approx(
        series[:, 0].std(), rel=0.25
    )


@pytest.mark.parametrize("outlier", [1e30, 1e200])
def test_non_finite_loss_raises_no_result_error(outlier):
    series = simulate_ar_process({1: 0.8}, 1500)
    series[1200] = outlier
    with pytest.raises(NoResultError, match="diverged"):
        DelayNet(**TINY_PARAMETERS).fit(Task.from_arrays(series[:1000], series[1000:], 3), 0, TrainingCallback())


def test_version_1_model_reproduces_its_outputs():
    """The expected values come from release 0.2.0."""
    with tarfile.open(Path(__file__).parents[1] / "stored" / "format-1-models.tar.xz") as packed:
        archive = packed.extractfile("mlruns/0/9ffe615635194ee08044769d475d1c4d/artifacts/forecaster.npz").read()
        table = np.load(packed.extractfile("history.npz"))["values"]
    forecaster, history = serialization.deserialize_forecaster(archive), np.array([table.tolist()])
    for inputs, rng, expected in [
        (history, None, [-0.47621, 2.75927, 0.8349]),
        (history.round(2), None, [-0.47998, 0.37853, 1.65247]),
        (history, np.random.default_rng(0), [-0.44565, 0.77735, 2.78862]),
    ]:
        np.testing.assert_allclose(forecaster.rollout(inputs, 100, rng)[0, [0, 19, 99], 0], expected, atol=1e-3)


@pytest.mark.slow
def test_default_valid_time_on_float32_histories():
    task = build_lorenz96_task(window=22, steps=1_000_000)
    actual = compute_valid_steps(DelayNet().fit(task, 0, TrainingCallback()), task)
    assert actual > max(0.85 * LYAPUNOV_STEPS, 1.3 * compute_linear_valid_steps(task))


@pytest.mark.slow
@pytest.mark.parametrize(("s", "window"), [(2, 22), (5, 22)])
def test_sample_paths_reproduce_autocorrelation(s, window):
    def compute_autocorrelations(run):
        return np.array([acf(channel, nlags=100) for channel in run.T])

    task = build_lorenz96_task(s, window, steps=300_000)
    fitted = DelayNet().fit(task, 0, TrainingCallback())
    run = fitted.rollout(task.sample_validation_windows(1)[0][:1], 50_000, np.random.default_rng(0))[0]
    assert np.abs(compute_autocorrelations(run) - compute_autocorrelations(task.train[-50_000:])).mean() < 0.04


def test_numpy_and_tensorflow_backends_agree(monkeypatch):
    fitted, history = fit_small_model(), build_lorenz96_task().sample_validation_windows(1)[0][:3]
    predictor, grouping, rng = fitted.multi_step_net, fitted.grouping, np.random.default_rng(0)
    rows, covariates = (
        grouping.index_neighbors(3),
        build_covariates(grouping, np.zeros(30, int), len(predictor.residual_scale)),
    )
    inputs = rng.normal(size=(30, predictor.feature_count)).astype(np.float32)
    outputs = [
        run_network(
            operations,
            unflatten_weights(operations, predictor.weights, predictor.layer_sizes),
            inputs,
            rows,
            covariates,
            10,
        )
        for operations in (NUMPY_OPERATIONS, TENSORFLOW_OPERATIONS)
    ]
    np.testing.assert_allclose(*outputs, atol=1e-4)
    numpy_path = fitted.forecast_recursive(history, 30, np.random.default_rng(1))
    monkeypatch.setattr("l96exp.models.delay_net.rollouts._MAX_NUMPY_STEPS", 0)
    np.testing.assert_allclose(fitted.forecast_recursive(history, 30, np.random.default_rng(1)), numpy_path, atol=1e-4)


def test_loaded_model_forecasts_without_importing_tensorflow():
    np.savez(
        "fit.npz",
        history=build_lorenz96_task().sample_validation_windows(1)[0][:1],
        **DelayNet().save(fit_small_model()),
    )
    script = "import sys, numpy; from l96exp.models.delay_net import DelayNet; state = dict(numpy.load('fit.npz')); "
    script += "DelayNet().load(state, 2).rollout(state['history'], 400); sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
