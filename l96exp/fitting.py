"""Fitting a model to a data set, which gives a `Forecaster`, and the windows that the data allow."""

from dataclasses import replace

import numpy as np

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset, compute_mean_and_scale
from l96exp.data.series_scaling import SeriesScaler
from l96exp.data.windows import Segment
from l96exp.errors import UserError
from l96exp.forecaster import Forecaster
from l96exp.models import BUILT_IN, get_model_class
from l96exp.models.base import Model, Task, TrainingCallback, WindowRange
from l96exp.models.common.default_windows import estimate_window_range
from l96exp.models.task import build_task


def fit_forecaster(
    dataset: Dataset, model: Model, window: int | None, leads: int, seed: int, monitor: TrainingCallback
) -> Forecaster:
    """Fit a model to the training split, which alone sets the scaling.

    Args:
        dataset: The data.
        model: The model's parameters.
        window: `t_l`, or None to let the model select one up to its default.
        leads: The number of scored leads.
        seed: The seed of the fit.
        monitor: The callback that receives the losses.

    Returns:
        The forecaster, without prediction intervals.

    Raises:
        UserError: `window` exceeds `dataset.longest_window`, or the model does not accept exogenous channels.
    """
    if dataset.exogenous:
        require_exogenous_support(model)
    mean, scale = compute_mean_and_scale(dataset.training.values, shared=dataset.ring is not None)
    if dataset.name in model.unscaled_on:
        mean, scale = np.zeros_like(mean), np.ones_like(scale)
    max_window = window or get_window_range(dataset, model, leads).default
    require_window(dataset, max_window)
    scaler = None if dataset.is_simulated else SeriesScaler.fit(dataset.training, dataset.longest_window)
    task = _build_scaled_task(dataset, dataset.training, max_window, leads, mean, scale, scaler)
    fitted = model.fit(task, seed, monitor)
    return Forecaster(
        model,
        fitted,
        window or getattr(fitted, "window", max_window),
        dataset.channels,
        dataset.targets,
        mean,
        scale,
        dataset.decorrelation_steps,
        dataset.sampling_interval,
        dataset.series_column,
        dataset.preprocessor,
        series_scaler=scaler,
        reader_options=dataset.reader_options,
        exogenous=dataset.exogenous,
    )


def refit_forecaster(
    forecaster: Forecaster, dataset: Dataset, rows: Segment, window: int | None, leads: int, seed: int
) -> Forecaster:
    """Return `forecaster` refitted to `rows`, with the same scaling. Other arguments as for `fit_forecaster`."""
    max_window = window or forecaster.window
    if not window and hasattr(forecaster.fitted, "window"):
        max_window = get_window_range(dataset, forecaster.model, leads).default
    mean, scale, scaler = forecaster.mean, forecaster.scale, forecaster.series_scaler
    task = _build_scaled_task(dataset, rows, max_window, leads, mean, scale, scaler)
    fitted = forecaster.model.refit(forecaster.fitted, task, seed, TrainingCallback())
    return replace(forecaster, fitted=fitted, window=window or getattr(fitted, "window", max_window))


def build_reference_task(dataset: Dataset, leads: int, window: int | None = None) -> Task:
    """Return the task from which defaults are derived. It is the same for every realization of the training data."""
    mean, scale = compute_mean_and_scale(dataset.reference.values, shared=dataset.ring is not None)
    return build_task(dataset, dataset.reference, window or dataset.longest_window, leads, mean, scale)


def get_window_range(dataset: Dataset, model: Model, leads: int) -> WindowRange:
    """Return the model's default window and search range, limited to `dataset.longest_window`."""
    task = build_reference_task(dataset, leads)
    windows = model.get_window_range(task) or estimate_window_range(task)
    return WindowRange(*(min(window, dataset.longest_window) for window in windows))


def require_window(dataset: Dataset, window: int) -> None:
    """Raise `UserError` if `window` exceeds `dataset.longest_window`."""
    if window > dataset.longest_window:
        raise UserError(
            f"t_l must be at most {dataset.longest_window} for these data; got {window}. Lower it, or give more data."
        )


def require_exogenous_support(model: Model) -> None:
    """Raise `UserError` unless `model` can use the future values of input channels."""
    if not model.accepts_exogenous:
        names = ", ".join(name for name in BUILT_IN if get_model_class(name).accepts_exogenous)
        raise UserError(f"exogenous needs one of the models {names}; got model={model.label}. Change one of the two.")


def _build_scaled_task(
    dataset: Dataset, rows: Segment, window: int, leads: int, mean: Array, scale: Array, scaler: SeriesScaler | None
) -> Task:
    if scaler:
        rows = scaler.transform(rows, mean, scale)
        dataset = replace(dataset, validation=scaler.transform(dataset.validation, mean, scale))
    return build_task(dataset, rows, window, leads, mean, scale)
