"""The results of `hidden_state` are pinned to its version, so that a study never mixes fits of different code."""

import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from l96exp.data.simulated import simulate_dataset
from l96exp.fitting import fit_forecaster
from l96exp.models.base import TrainingCallback
from l96exp.models.hidden_state import HiddenState
from l96exp.models.hidden_state.parameter_refinement import INITIAL_MODEL_ERROR_STD, refine_coefficients
from l96exp.parameters.groups import Simulation
from l96exp.serialization import deserialize_forecaster, read_header

ARCHIVE = Path(__file__).parents[1] / "stored" / "format-2-released.tar.xz"
# If an error changes, raise `HiddenState.version`, and then update these values.
PINNED_VERSION = 5
PINNED_INFERENCE_ERRORS = {6: 0.171919, 60: 0.008473}  # by window
PINNED_REFINED_ERROR = 0.0086218
PINNED_FIT_ERROR = 0.008578


def simulate_noisy_ring(n):
    return simulate_dataset(Simulation(n=n, s=2, noise=0.01, steps=8000, test_steps=3000))


def compute_mean_error(forecaster, dataset, window):
    origins = np.arange(200, 3000, 350)
    histories = (dataset.test.get_inputs(origins, window) - forecaster.mean) / forecaster.scale
    targets = (dataset.test.get_targets(origins, 40) - forecaster.mean) / forecaster.scale
    return np.abs(forecaster.fitted.rollout(histories, 40) - targets).mean()


def load_released_forecaster():
    with tarfile.open(ARCHIVE) as archive:
        models = [archive.extractfile(member).read() for member in archive if member.name.endswith("forecaster.npz")]
    return deserialize_forecaster(next(model for model in models if read_header(model).model == "hidden_state"))


def test_inference_is_pinned_to_the_version():
    forecaster, dataset = load_released_forecaster(), simulate_noisy_ring(8)
    errors = {window: compute_mean_error(forecaster, dataset, window) for window in PINNED_INFERENCE_ERRORS}
    assert HiddenState.version == PINNED_VERSION
    assert errors == pytest.approx(PINNED_INFERENCE_ERRORS, rel=5e-3)


def test_refinement_is_pinned_to_the_version():
    forecaster, dataset = load_released_forecaster(), simulate_noisy_ring(8)
    estimator = forecaster.fitted.estimator
    model = replace(estimator.model, coefficients=1.02 * estimator.model.coefficients, noise_std=0.01)
    histories = (dataset.training.get_inputs(np.arange(1000, 8000, 1000), 200) - forecaster.mean) / forecaster.scale
    refinement = refine_coefficients(
        replace(estimator, model=model, model_error_std=INITIAL_MODEL_ERROR_STD), histories
    )
    refined = replace(forecaster, fitted=replace(forecaster.fitted, estimator=refinement.estimator))
    assert HiddenState.version == PINNED_VERSION
    assert compute_mean_error(refined, dataset, 60) == pytest.approx(PINNED_REFINED_ERROR, rel=5e-3)


@pytest.mark.slow
def test_fit_is_pinned_to_the_version():
    """Moment matching runs chaotic simulations, which amplify a processor's rounding, so the tolerance is wider."""
    dataset = simulate_noisy_ring(10)
    forecaster = fit_forecaster(dataset, HiddenState(train_steps=20), 60, 40, 0, TrainingCallback())
    assert HiddenState.version == PINNED_VERSION
    assert compute_mean_error(forecaster, dataset, 60) == pytest.approx(PINNED_FIT_ERROR, rel=0.1)
