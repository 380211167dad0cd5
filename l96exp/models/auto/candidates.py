"""Which candidates `auto` fits to a task, and how each is refitted and cross-validated."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.data.timescale import detect_drift
from l96exp.errors import UserError
from l96exp.models.auto.ensemble import Candidate
from l96exp.models.auto.smoothing import ExponentialSmoothing
from l96exp.models.auto.state_space_candidate import build_state_space, fit_state_space_candidate
from l96exp.models.base import Model, Task, TrainingCallback
from l96exp.models.common.analogue import NearestAnalogue
from l96exp.models.common.arx import ExogenousAutoregression
from l96exp.models.common.autoregression import Autoregression, limit_baseline_window
from l96exp.models.common.cross_validation import Folds, limit_window
from l96exp.models.common.exogenous import get_fold_future
from l96exp.models.common.naive import PERSISTENCE, Climatology, SeasonalNaive
from l96exp.models.delay_net import DelayNet
from l96exp.models.kernel import Kernel
from l96exp.models.kernel import fitting as kernel_fitting
from l96exp.models.kernel.lags import estimate_time_scale
from l96exp.models.linear import Linear
from l96exp.models.linear import fitting as linear_fitting
from l96exp.models.polynomial import Polynomial
from l96exp.models.state_space import StateSpace

_RefittedBaseline = Autoregression | ExogenousAutoregression | NearestAnalogue
SLOW_MODELS = (Polynomial.name, DelayNet.name, StateSpace.name)  # too slow to fit once for each fold
_MAX_KERNEL_CHANNELS = 400  # bounds the cost of a rollout: origins * leads * channels * centers
_MAX_SPARSE_TARGET_COUNT = 3  # `kernel` forecasts this many with one sparse regression, whatever the number of channels
_MIN_NETWORK_EXAMPLES = 100_000  # bounds the share of the run time that importing and compiling TensorFlow takes
# Validation errors, in standard deviations, below which a slower model is not worth its run time.
_MIN_ERROR_FOR_NETWORK, _MIN_ERROR_FOR_POLYNOMIAL = 2e-2, 2e-4
_NONLINEAR_ERROR_RATIO = 0.95  # of `kernel` to `linear`, below which the series counts as nonlinear
_SPREAD_DECORRELATION_TIMES = 2  # heuristic; about one period, so that the mean spread does not depend on the phase
_NEIGHBOR_COUNTS = (1, 2, 4)  # heuristic; averaging more analogues is what `kernel` does better
_MIN_ORIGINS, _MAX_ORIGINS, _MAX_BACKTEST_VALUES = 30, 300, 40_000  # bound the cost of one backtest


def fit_candidates(parameters: Mapping[str, Any], task: Task, seed: int, callback: TrainingCallback) -> list[Candidate]:
    """Fit `linear`, the other models that suit `task`, and the baselines.

    Args:
        parameters: The parameters of `auto`, of which each model takes those that it has.
        task: The training and validation rows.
        seed: Passed to each model.
        callback: Receives the models' progress, but not their losses.
    """
    candidates: list[Candidate] = []
    progress = TrainingCallback(lambda stage, step, total, _: callback.report(stage, step, total))

    def add_candidate(model: Model, window: int) -> None:
        model_task = replace(task, window=min(window, task.window))
        model.require_suitable(model_task)
        candidates.append(Candidate(model.name, model.fit(model_task, seed, progress), model_task.window))

    add_candidate(Linear(), task.window)
    if state_space := fit_state_space_candidate(task, seed, progress):
        candidates.append(state_space)
    # A kernel regression interpolates between past states, and a drifting series does not return to them.
    # Slow chaos can look like drift, above all in a short series.
    is_long = len(task.train) > kernel_fitting.MEDIUM_SERIES_ROWS
    is_drifting = is_long and not state_space and detect_drift(task.train)[task.targets].all()
    is_affordable = task.train.shape[1] <= _MAX_KERNEL_CHANNELS or len(task.targets) <= _MAX_SPARSE_TARGET_COUNT
    if is_affordable and (task.exogenous or not is_drifting):
        with contextlib.suppress(UserError):  # too few complete examples
            add_candidate(_build_model(Kernel, parameters), task.window)
            if is_long and not task.exogenous:
                candidates[-1] = replace(
                    candidates[-1], spread_steps=_SPREAD_DECORRELATION_TIMES * task.decorrelation_steps
                )

    network, polynomial = _build_model(DelayNet, parameters), _build_model(Polynomial, parameters)
    network_names = DelayNet.model_fields.keys() - Kernel.model_fields.keys()
    needs_network = any(parameters[name] != getattr(DelayNet(), name) for name in network_names)
    example_count = len(task.training_segment) * (len(task.sites) if task.ring else 1)
    has_network_data = min(example_count, parameters["examples"] or example_count) >= _MIN_NETWORK_EXAMPLES
    if task.ring or (has_network_data and not task.exogenous):
        folds = build_folds(candidates, task, compute_initial_horizon(task), 0, use_validation=True)
        errors = [
            folds.compute_geometric_mean_error(forecast_folds(candidate, task, folds)) for candidate in candidates
        ]
        needs_network |= has_network_data and _MIN_ERROR_FOR_NETWORK < min(errors) < _NONLINEAR_ERROR_RATIO * errors[0]
        if task.ring and min(errors) > _MIN_ERROR_FOR_POLYNOMIAL:
            with contextlib.suppress(UserError):  # too many features
                add_candidate(polynomial, polynomial.get_window_range(task).default)
    if needs_network and not task.exogenous:
        add_candidate(network, network.get_window_range(task).default)

    name, autoregression = ("arx", ExogenousAutoregression) if task.exogenous else ("autoregression", Autoregression)
    baselines = {name: autoregression.fit_best_order(limit_baseline_window(task))} | _fit_closed_form(task)
    if not is_drifting and (analogue := NearestAnalogue.fit(task, _NEIGHBOR_COUNTS)):
        baselines["analogue"] = analogue
    return candidates + [Candidate(name, fitted, task.window) for name, fitted in baselines.items()]


def refit_candidates(
    candidates: tuple[Candidate, ...], parameters: Mapping[str, Any], task: Task, seed: int, callback: TrainingCallback
) -> list[Candidate]:
    """Return `candidates` fitted again to the more numerous rows of `task`, followed by any new closed-form ones."""
    fits = {candidate.name: candidate for candidate in candidates}
    for name, candidate in fits.items():
        if candidate.model is not None:
            model = (
                build_state_space(task) if name == StateSpace.name else _build_model(type(candidate.model), parameters)
            )
            model_task = replace(task, window=candidate.max_window)
            fits[name] = replace(candidate, fitted=model.refit(candidate.fitted, model_task, seed, callback))
        elif isinstance(candidate.fitted, _RefittedBaseline):
            fits[name] = replace(candidate, fitted=candidate.fitted.refit(task))
    fits |= {name: Candidate(name, fitted, task.window) for name, fitted in _fit_closed_form(task).items()}
    return list(fits.values())


def compute_initial_horizon(task: Task) -> int:
    """Return the number of leads of the first backtest."""
    return kernel_fitting.compute_backtest_horizon(task, estimate_time_scale(task.train))


def build_folds(candidates: list[Candidate], task: Task, horizon: int, fold_count: int, use_validation: bool) -> Folds:
    """Return `fold_count` blocks of training rows and, with `use_validation`, the validation rows."""
    window = max(candidate.window for candidate in candidates)
    origin_count = np.clip(_MAX_BACKTEST_VALUES // (horizon * task.train.shape[1]), _MIN_ORIGINS, _MAX_ORIGINS)
    return Folds.from_task(task, window, horizon, fold_count, int(origin_count), use_validation)


def forecast_folds(candidate: Candidate, task: Task, folds: Folds) -> Array:
    """Return a candidate's forecasts (folds, origins, horizon, channels), each from a fit without that fold's rows.

    On a short series exponential smoothing is not fitted again. The priors were tuned that way.
    """
    fitted = candidate.fitted
    if folds.excluded_ranges.any() and candidate.name in (Linear.name, Kernel.name):
        return (linear_fitting if candidate.name == Linear.name else kernel_fitting).forecast_folds(fitted, task, folds)
    is_long = len(task.train) > kernel_fitting.SHORT_SERIES_ROWS
    future = get_fold_future(folds, task.exogenous)
    if isinstance(fitted, _RefittedBaseline) or (is_long and isinstance(fitted, ExponentialSmoothing)):
        forecasts = []
        for index, (rows, history) in enumerate(zip(folds.excluded_ranges, folds.histories)):
            copy = replace(candidate, fitted=fitted.refit(task, excluded=rows)) if rows.any() else candidate
            forecasts.append(copy.rollout(history, folds.horizon, future=None if future is None else future[index]))
        return np.array(forecasts)
    future = None if future is None else np.concatenate(future)
    return candidate.rollout(np.concatenate(folds.histories), folds.horizon, future=future).reshape(folds.truth.shape)


def _build_model[ModelType: Model](model_class: type[ModelType], parameters: Mapping[str, Any]) -> ModelType:
    return model_class(**model_class.extract_parameters(parameters))


def _fit_closed_form(task: Task) -> dict[str, Any]:
    mean = np.nanmean(task.train, axis=None if task.ring else 0) * np.ones(task.train.shape[1])
    fits: dict[str, Any] = {"climatology": Climatology(mean), "persistence": PERSISTENCE}
    cycles = tuple(cycle for cycle in task.cycles if cycle <= limit_window(task))
    if seasonal_naive := SeasonalNaive.fit(replace(task, cycles=cycles)):
        fits["seasonal_naive"] = seasonal_naive
    # With many rows and neither drift nor cycle, the autoregression can represent all that smoothing can.
    is_useful = (
        cycles or len(task.train) <= kernel_fitting.MEDIUM_SERIES_ROWS or detect_drift(task.train)[task.targets].any()
    )
    if is_useful and (smoothing := ExponentialSmoothing.fit(task)):
        fits |= {"smoothing": smoothing, "drift": smoothing.select_drift()}
    return fits
