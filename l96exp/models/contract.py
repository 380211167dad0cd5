"""A conformance check for the model interface, for built-in and user-defined models."""

from collections.abc import Callable
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import NotStorableError
from l96exp.models import BUILT_IN, get_model_class
from l96exp.models.adapters.base import adapt_model
from l96exp.models.base import Task, TrainingCallback

_STEPS = 12
_TOLERANCE = 1e-4  # standard deviations; allows for float32 arithmetic in a different batch size


def check_model(model: Any, task: Task | None = None) -> list[str]:
    """Fit a model to a small task and verify its shapes, determinism and serialization.

    Args:
        model: Any value of `train`'s `model` parameter.
        task: The task to fit. The default has two noisy sinusoids.

    Returns:
        Notes on permitted limitations, such as a model that cannot be stored.

    Raises:
        AssertionError: The model violates a requirement. The message names the first.
    """
    model = get_model_class(model)() if model in BUILT_IN else adapt_model(model)
    task = task or _build_sinusoid_task()
    fitted = model.fit(task, 0, TrainingCallback())
    history = task.sample_validation_windows(1)[0][:5, -getattr(fitted, "window", task.window) :]
    original_history, forecast = history.copy(), fitted.rollout(history, _STEPS)

    def sample_trajectory(fit: Any) -> Array:
        return fit.rollout(history, _STEPS, np.random.default_rng(1))

    def reproduces_forecast(fit: Any) -> bool:
        return _are_close(fit.rollout(history, _STEPS), forecast)

    checks: dict[str, Callable[[], bool]] = {
        "return (starts, steps, channels)": lambda: forecast.shape == (len(history), _STEPS, history.shape[2]),
        "return finite forecasts": lambda: bool(np.isfinite(forecast).all()),
        "leave the history unchanged": lambda: np.array_equal(history, original_history),
        "be deterministic without rng": lambda: reproduces_forecast(fitted),
        "forecast each history independently": lambda: _are_close(fitted.rollout(history[1:2], _STEPS), forecast[1:2]),
        "return the same first steps for any horizon": lambda: _are_close(fitted.rollout(history, 3), forecast[:, :3]),
        "draw all random numbers from rng": lambda: _are_close(sample_trajectory(fitted), sample_trajectory(fitted)),
        "give the same fit for the same seed": lambda: reproduces_forecast(model.fit(task, 0, TrainingCallback())),
    }
    for requirement, is_satisfied in checks.items():
        if not is_satisfied():
            raise AssertionError(f"A model must {requirement}, and {model.label} fails this check.")
    try:
        loaded = model.load(model.save(fitted), model.version)
    except NotStorableError as error:
        return [f"The model cannot be logged or served: {error}."]
    if not (reproduces_forecast(loaded) and _are_close(sample_trajectory(loaded), sample_trajectory(fitted))):
        raise AssertionError(f"A model must forecast the same after saving and loading, and {model.label} does not.")
    return []


def _build_sinusoid_task() -> Task:
    series = np.sin(np.arange(900)[:, None] * [0.3, 0.17]) + np.random.default_rng(0).normal(0, 0.05, (900, 2))
    return Task.from_arrays(series[:600] / series.std(), series[600:] / series.std(), window=6)


def _are_close(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.allclose(first, second, atol=_TOLERANCE)
