"""The modern recipe: its encoder, cell, sampler, optimizer and Keras model."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import l96exp
from l96exp.data.windows import Segment
from l96exp.errors import UserError
from l96exp.models.base import Task, TrainingCallback
from l96exp.models.common.keras_backend import compile_function, keras, ops
from l96exp.models.common.soap import SoapOptimizer
from l96exp.models.lstm import Lstm
from l96exp.models.lstm.budget import build_training_config
from l96exp.models.lstm.cell import Cell
from l96exp.models.lstm.encoder import DelayEncoder
from l96exp.models.lstm.fitted import LstmFit, build_architecture
from l96exp.models.lstm.loss import Batch, compute_loss
from l96exp.models.lstm.sampler import SequenceSampler

ROW_COUNT, BLOCK_LENGTH, DELAY_COUNT = 4000, 5, 10


def simulate_waves(channel_count, seed=0):
    """Return smooth, standardized channels: sums of 30 slow sinusoids."""
    frequencies, phases = np.random.default_rng(seed).random((2, 30, 1, channel_count))
    return np.sin(0.15 * frequencies * np.arange(ROW_COUNT)[:, None] + 6.28 * phases).sum(axis=0) / np.sqrt(15)


def fit_encoder(channel_count=1):
    windows = np.lib.stride_tricks.sliding_window_view(simulate_waves(channel_count), DELAY_COUNT + BLOCK_LENGTH, 0)
    return DelayEncoder.fit(*np.split(windows.swapaxes(1, 2), [DELAY_COUNT], axis=1))


def build_random_fit(site_types, channel_count=1):
    encoder, site_types = fit_encoder(channel_count), np.array(site_types)
    architecture, rng = build_architecture(encoder, site_types, 9), np.random.default_rng(0)
    weights = architecture.flatten_weights(architecture.initialize_weights(rng))
    weights += 0.05 * rng.standard_normal(len(weights), np.float32)
    bounds = np.array([[-1e3], [1e3]]).repeat(len(site_types) * channel_count, axis=1)
    return LstmFit(weights, 9, 1, 1, "epoch limit", encoder, site_types, bounds)


def build_ring_task(site_count=6):
    series = simulate_waves(site_count)
    return replace(Task.from_arrays(series[:3000], series[3000:], 20, 40), ring=site_count)


@pytest.mark.parametrize("noise_std", [1e-5, 1e-3, 3e-2])
def test_noise_level_is_estimated_from_the_history(noise_std):
    encoder, history = fit_encoder(), simulate_waves(8, seed=1)[None, :60]
    noisy = history + noise_std * np.random.default_rng(0).standard_normal(history.shape)
    assert encoder.estimate_noise(history) == 0
    assert encoder.estimate_noise(noisy) == pytest.approx(noise_std, rel=0.3)
    whitened = encoder.encode_history(noisy)[..., DELAY_COUNT:-2]
    assert np.abs(whitened).mean() < 1


@pytest.mark.parametrize("known_count", [1, 3, 7, 12])
def test_encoder_reads_only_the_known_samples(known_count):
    encoder, samples = fit_encoder(), simulate_waves(3)[None, :25]
    altered = samples.copy()
    altered[:, :-known_count] = 9.0
    known_counts = known_count - BLOCK_LENGTH * np.array([[2], [1], [0]])
    observations = encoder.encode(samples, known_counts, np.zeros(1))
    np.testing.assert_array_equal(encoder.encode(altered, known_counts, np.zeros(1)), observations)
    np.testing.assert_allclose(observations[-1, :, 0, DELAY_COUNT - 1], samples[0, -1], atol=1e-5)


def test_sites_exchange_state_and_sequences_do_not():
    fit, history = build_random_fit([0] * 12), simulate_waves(12)[:20].reshape(2, 10, 12)[:, -BLOCK_LENGTH:]
    altered = history.copy()
    altered[0, :, 0] += 0.5
    change = np.abs(fit.rollout(altered, BLOCK_LENGTH) - fit.rollout(history, BLOCK_LENGTH)).max(axis=1)
    assert np.flatnonzero(change[0]).tolist() == [0, 1, 11]
    assert not change[1].any()


def test_forecast_rotates_with_a_uniform_ring():
    fit, history = build_random_fit([0] * 5), simulate_waves(5)[None, :23]
    rotated = fit.rollout(np.roll(history, 2, axis=2), 12)
    np.testing.assert_allclose(rotated, np.roll(fit.rollout(history, 12), 2, axis=2), atol=1e-4)


def test_forecast_of_a_long_history_stays_within_the_feedback_bounds():
    fit = replace(build_random_fit([0, 1]), bounds=np.array([[-0.04, -0.04], [0.04, 0.04]]))
    forecast = fit.rollout(0.01 * simulate_waves(2)[None, :600], 300)
    assert np.abs(forecast).max() == pytest.approx(0.04)


@pytest.mark.parametrize(("site_types", "channel_count"), [([0, 0, 1, 2], 1), ([0], 2)])
def test_keras_artifact_forecasts_like_numpy(tmp_path, site_types, channel_count):
    fit = build_random_fit(site_types, channel_count)
    history = simulate_waves(len(site_types) * channel_count)[:69].reshape(3, 23, -1)
    Lstm().export_artifacts(fit, tmp_path, 12)
    model = keras.saving.load_model(tmp_path / "lstm.keras")
    np.testing.assert_allclose(model(fit.encode(history)), fit.rollout(history, 12), atol=1e-4)
    assert f"Trainable params: {len(fit.weights):,}" in (tmp_path / "lstm_summary.txt").read_text(encoding="utf-8")


def test_loading_and_forecasting_import_no_training_library(tmp_path):
    np.savez(tmp_path / "fit.npz", **Lstm().save(build_random_fit([0, 0, 0])))
    program = (
        "import sys, numpy as np; from l96exp.models.lstm import Lstm;"
        "fit = Lstm().load(np.load(sys.argv[1]), Lstm.version); history = np.ones((1, 9, 3));"
        "fit.rollout(history, 7); fit.rollout(history, 7, np.random.default_rng(0));"
        "print(sorted({'tensorflow', 'keras'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "fit.npz"], text=True) == "[]\n"


def test_sequences_continue_across_batches_and_never_cross_a_gap():
    ramp = np.arange(ROW_COUNT)[:, None] / ROW_COUNT
    ramp[::300] = np.nan
    config = replace(build_training_config(build_ring_task()), sequence_count=40)
    batches = SequenceSampler(Segment.from_values(ramp), fit_encoder(), config).generate_batches(
        np.random.default_rng(0)
    )
    last_rows, continued_count = np.zeros(40), 0
    for _ in range(12):
        observations, targets, _ = next(batches)
        rows = np.round(ROW_COUNT * targets[:, 0].swapaxes(0, 1).reshape(40, -1))
        continues = observations[0, 0, :, -1] == 1
        assert np.isfinite(observations).all()
        np.testing.assert_array_equal(rows[continues, 0], last_rows[continues] + 1)
        np.testing.assert_array_equal(np.nanmin(rows, axis=1) // 300, np.nanmax(rows, axis=1) // 300)
        last_rows = rows[:, config.observed_steps * BLOCK_LENGTH - 1]
        continued_count += continues.sum()
    assert continued_count > 150


def test_missing_targets_do_not_count_in_the_loss():
    fit, rng = build_random_fit([0, 0]), np.random.default_rng(0)
    observations = fit.encoder.encode_history(simulate_waves(2)[None, :10]).reshape(2, 2, -1)
    targets = rng.standard_normal((4, 2, BLOCK_LENGTH), np.float32)
    padded = np.concatenate([targets, np.full_like(targets, np.nan)])
    state = Cell(np, fit.architecture, fit.matrices, 1).get_initial_state()

    def evaluate_loss(targets):
        arguments = fit.matrices, {}, state, Batch(observations, targets, targets[:2])
        return float(compute_loss(*keras.tree.map_structure(ops.convert_to_tensor, arguments), fit.architecture)[0])

    assert evaluate_loss(padded) == pytest.approx(evaluate_loss(targets))


@pytest.mark.parametrize("options", [{"covariance_stride": 2}, {"xp": ops, "compiler": compile_function}])
def test_soap_solves_an_ill_conditioned_regression(options):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(6, 6)))[0]
    inputs = (rng.normal(size=(64, 6)) * np.geomspace(1, 0.1, 6) @ rotation).astype(np.float32)
    expected = rng.normal(size=(6, 3)).astype(np.float32)
    optimizer = SoapOptimizer({"kernel": 0 * expected}, 250, 0.1, **options)
    for _ in range(250):
        errors = inputs @ (np.asarray(optimizer.weights["kernel"]) - expected)
        optimizer.apply_gradients([{"kernel": 2 * inputs.T @ errors / errors.size}])
    np.testing.assert_allclose(optimizer.weights["kernel"], expected, atol=0.05)


@pytest.mark.parametrize(
    ("sites", "expected"), [(range(12), 5), (range(0, 12, 2), 8), (range(0, 12, 4), 12), (range(3), 5)]
)
def test_block_length_grows_with_the_distance_between_neighbouring_sites(sites, expected):
    task = replace(build_ring_task(len(sites)), ring=12, sites=np.array(sites))
    assert build_training_config(task).block_length == expected


@pytest.mark.parametrize("budget", [0.1, 10, 100])
def test_budget_multiplies_the_cost_and_scales_the_width(budget):
    default, scaled = (build_training_config(build_ring_task(), budget=value) for value in (None, budget))
    costs = [config.train_steps * config.batch_size * config.width**2 for config in (default, scaled)]
    assert costs[1] / costs[0] == pytest.approx(budget, rel=0.15)
    assert (scaled.width > default.width) == (budget > 1)


def test_the_smaller_of_examples_and_train_steps_binds():
    task, sizes = build_ring_task(), {"epochs": 2, "batch_size": 10}
    assert build_training_config(task, **sizes, examples=100).train_steps == 20
    assert build_training_config(task, **sizes, examples=100, train_steps=300).train_steps == 20
    assert build_training_config(task, **sizes, examples=100, train_steps=7).train_steps == 7
    assert build_training_config(task, **sizes, train_steps=10**6).train_steps == 10**6


def test_fit_does_not_depend_on_the_window():
    model, task = Lstm(width=6, train_steps=4, epochs=2, batch_size=12), build_ring_task()
    fits = [model.fit(replace(task, window=window), 0, TrainingCallback()) for window in (1, 90)]
    np.testing.assert_array_equal(fits[0].weights, fits[1].weights)


def test_parameters_of_the_other_recipe_are_rejected():
    with pytest.raises(UserError, match="Add recipe=thesis"):
        Lstm(loss_steps=3).require_suitable(build_ring_task())
    with pytest.raises(UserError, match="part of the modern recipe"):
        Lstm(recipe="thesis", budget=2).require_suitable(build_ring_task())


@pytest.mark.slow
def test_short_training_beats_the_autoregression_and_tolerates_rounding():
    result = l96exp.train(model="lstm", s=4, budget=0.1, steps=200_000, test_steps=30_000, starts=60, track=False)
    assert result.metrics["valid_time"] > 1.2 * result.metrics["ar_valid_time"]
    assert result.metrics["hist_diff_mean"] < 1.9 * result.metrics["floor_hist_diff_mean"]
    history = result.arrays["truth"][:2000].reshape(20, 100, -1)
    for decimals in (5, 3, 1):  # whitening must not amplify the rounding
        errors = result.model.rollout(history[:, :90].round(decimals), 10) - history[:, 90:]
        assert errors.std() < 0.15 * history.std()
