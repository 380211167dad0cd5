"""The thesis's recipe against plain Keras, and the epoch loop that both recipes share."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from benchmarks.harness import build_benchmark_config
from benchmarks.plain_keras import build_multi_step_model, build_one_step_model, build_rollout_function
from l96exp.models.base import Task, TrainingCallback
from l96exp.models.lstm import Lstm
from l96exp.models.lstm.epochs import EpochTrainer
from l96exp.models.lstm.thesis_layers import get_layer_shapes, unflatten_weights
from l96exp.models.lstm.thesis_network import ThesisFit
from l96exp.models.lstm.thesis_training import ThesisTrainer, should_stop
from l96exp.tracking.cache import CheckpointFile
from l96exp.tracking.store import Store

SERIES = np.sin(np.arange(600)[:, None] * [0.3, 0.17])
TASK = Task.from_arrays(SERIES[:300], SERIES[300:], 3)
MODEL = Lstm(recipe="thesis", width=8, examples=70, epochs=4)
PUBLISHED = {"examples": 5000, "width": 200, "epochs": 2000, "batch_size": 32, "loss_steps": 5}
SIZES = {name: MODEL.resolve_parameters(TASK)[name] for name in (*PUBLISHED, "minutes")}


def test_parameter_count_matches_the_thesis():
    assert (
        sum(np.prod(shape) for shape in get_layer_shapes(7, 200, 7))
        == build_one_step_model(47, 7).count_params()
        == 248_207
    )


@pytest.mark.slow
def test_an_epoch_and_a_rollout_equal_keras():
    trainer, step = ThesisTrainer(TASK, 0, **SIZES), build_one_step_model(3, 2, width=8)
    step.set_weights(unflatten_weights(trainer.state["best"], get_layer_shapes(2, 8, 2)))
    shuffled, windows = np.random.default_rng([0, 0]).permutation(trainer.train), trainer.validation
    validation = windows[:, :3], windows[:, 3:]
    log = build_multi_step_model(step).fit(
        shuffled[:, :3], shuffled[:, 3:], 32, shuffle=False, validation_data=validation, verbose=0
    )
    trainer.run_epoch()
    assert trainer.state["losses"][0] == pytest.approx(log.history["loss"] + log.history["val_loss"], rel=1e-4)
    for actual, expected in zip(
        unflatten_weights(trainer.state["best"], get_layer_shapes(2, 8, 2)), step.get_weights()
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    model = ThesisFit(trainer.state["best"], 8, 1, 1, "")
    for history in (windows[:2, :3], windows[:, :3].repeat(3, axis=0)):  # few and many starts take different loops
        np.testing.assert_allclose(model.rollout(history, 20), build_rollout_function(step)(history, 20), atol=1e-4)


@pytest.mark.parametrize(("lowest", "factor"), [(20, 1.1), (7, 1.5), (3, 2)])
def test_stopping_rule_factor_depends_on_the_lowest_loss(lowest, factor):
    def build_losses(epochs, rise):
        return np.array([lowest, *[lowest * rise] * epochs])

    assert should_stop(build_losses(100, factor + 0.01))
    assert not should_stop(build_losses(99, 10))
    assert not should_stop(build_losses(500, factor - 0.01))


@pytest.mark.parametrize("recipe", ["thesis", pytest.param("modern", marks=pytest.mark.slow)])
def test_an_interrupted_training_continues_to_the_same_weights(monkeypatch, recipe):
    model = MODEL.replace_parameters({"recipe": recipe})

    def interrupt(stage, epoch, total, losses):
        if epoch == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("l96exp.models.lstm.epochs._CHECKPOINT_INTERVAL_SECONDS", 0)
    checkpoint = CheckpointFile(Store(), "key")
    with pytest.raises(KeyboardInterrupt):
        model.fit(TASK, 0, TrainingCallback(interrupt, checkpoint))
    assert len(checkpoint.load()["losses"]) == 2
    uninterrupted = model.fit(TASK, 0, monitor := TrainingCallback())
    shorter = model.replace_parameters({"epochs": 1}).fit(TASK, 0, TrainingCallback(checkpoint=checkpoint))
    assert shorter.epochs == 1
    assert len(checkpoint.load()["losses"]) == 2
    with mock.patch.object(EpochTrainer, "run_epoch", autospec=True, side_effect=EpochTrainer.run_epoch) as run_epoch:
        assert np.array_equal(
            model.fit(TASK, 0, TrainingCallback(checkpoint=checkpoint)).weights, uninterrupted.weights
        )
    assert run_epoch.call_count == 2
    assert uninterrupted.kept_epoch == min(monitor.curves["val_loss"], key=lambda point: point[1])[0]
    checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:100])
    assert checkpoint.load() is None


def test_one_loss_step_is_plain_one_step_error():
    trainer = ThesisTrainer(replace(TASK, window=1), 0, **SIZES | {"loss_steps": 1})
    trainer.run_epoch()
    predicted = ThesisFit(trainer.state["best"], 8, 1, 1, "").rollout(trainer.validation[:, :1], 1)
    expected = np.square(predicted - trainer.validation[:, 1:]).sum(axis=(1, 2)).mean()
    assert trainer.state["losses"][0, 1] == pytest.approx(expected, rel=1e-4)


def test_the_preset_keeps_the_published_recipe_and_the_identity_of_stored_studies():
    model = build_benchmark_config(preset="thesis", n=8).model
    assert (
        model.resolve_parameters(TASK)
        == {"recipe": "thesis"} | dict.fromkeys(["minutes", "budget", "train_steps"]) | PUBLISHED
    )
    stored = {"model": "lstm", "examples": None, "width": None, "minutes": None}
    stored |= {name: PUBLISHED[name] for name in ("epochs", "batch_size", "loss_steps")}
    assert model.get_identity() == stored
    assert Lstm.validate_parameters(Lstm.extract_parameters(stored)).get_identity() == stored
    assert Lstm.validate_parameters(Lstm.extract_parameters(Lstm().get_identity())) == Lstm()
