"""Fitting `auto`: remove level shifts, fit the candidates, backtest them and combine them."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.timescale import detect_drift, detect_variation
from l96exp.data.windows import Segment
from l96exp.models.auto.candidates import (
    SLOW_MODELS,
    build_folds,
    compute_initial_horizon,
    fit_candidates,
    forecast_folds,
    refit_candidates,
)
from l96exp.models.auto.ensemble import Candidate, CandidateWeights, WeightedEnsemble
from l96exp.models.auto.level_shifts import LevelShiftFilter, remove_level_shifts
from l96exp.models.auto.weighting import RangeWeighter
from l96exp.models.base import Task, TrainingCallback
from l96exp.models.dynamics import get_dynamics
from l96exp.models.kernel import Kernel
from l96exp.models.kernel import fitting as kernel_fitting
from l96exp.models.state_space import StateSpace

_FOLD_COUNT = 5
_HORIZON_GROWTH, _MIN_HORIZON_GROWTH = 3, 1.5  # from one backtest to the next
_MAX_DECORRELATION_TIMES = 256  # bounds the cost of a backtest on a series that never loses skill
_MAX_FOLD_HORIZON_FRACTION = 1 / 8  # of the training rows: a fold's fit excludes its block and one horizon
_MAX_RUN_FRACTION = 0.6  # of the longest run of backtest rows, so that the rest are origins with a full horizon
_MIN_STATE_SPACE_WEIGHT = 1 / 3  # heuristic; its mean weight over the ranges of the first backtest
_MAX_REFIT_ERROR_RATIO = 3  # to the best candidate; a refit on at most twice the rows is not expected to close it
_MAX_SHIFT_ORIGINS = 200  # bounds the cost of confirming a shift
_MAX_SHIFT_LOSS_RATIO = 1.1  # a model without a fixed level scores alike either way, and the test's result then stands


def fit_ensemble(parameters: Mapping[str, Any], task: Task, seed: int, callback: TrainingCallback) -> WeightedEnsemble:
    """Fit the candidates to the training segment, and weigh them by backtests.

    Args:
        parameters: The parameters of `auto`.
        task: The training and validation rows.
        seed: Passed to each candidate.
        callback: Receives the progress, and the best candidate's backtest error as `val_loss`.
    """
    task, shift_filter = remove_level_shifts(task)
    ensemble, error = _combine_candidates(fit_candidates(parameters, task, seed, callback), task, use_validation=True)
    callback.report("choice", 1, 1, val_loss=error)
    return replace(ensemble, shift_filter=shift_filter.fit_level(task, ensemble.window))


def refit_ensemble(
    ensemble: WeightedEnsemble, parameters: Mapping[str, Any], task: Task, seed: int, callback: TrainingCallback
) -> WeightedEnsemble:
    """Refit the candidates to more rows, at the level of the last one. A short series is also weighed again."""
    shift_filter = ensemble.shift_filter
    assert shift_filter, "A stored model of version 1 is never refitted."
    if (adjusted := shift_filter.adjust_segment(task.training_segment)) is not task.training_segment:
        if _confirm_level_shifts(task, shift_filter, ensemble.candidates[0]):
            task = replace(task, training_segment=adjusted)
        else:
            shift_filter = LevelShiftFilter.fit(task)  # its critical values then cover the events that it mistook
    candidates = refit_candidates(ensemble.candidates, parameters, task, seed, callback)
    if _can_cross_validate(candidates) and _is_short(task):
        refitted, _ = _combine_candidates(candidates, task, use_validation=False)
    else:
        refitted = WeightedEnsemble(tuple(candidates[: len(ensemble.candidates)]), ensemble.combination, None)
    return replace(refitted, shift_filter=shift_filter.fit_level(task, refitted.window))


def _confirm_level_shifts(task: Task, shift_filter: LevelShiftFilter, candidate: Candidate) -> bool:
    """Return whether `candidate`, fitted to earlier rows, forecasts those of `task` better without the detected shifts.

    The filter's test is linear, so it can mistake a rare, fast transition of a nonlinear system for a shift.
    """
    raw, window = task.training_segment, candidate.window
    aligned = shift_filter.adjust_segment(raw, to_training_level=True)
    origins = raw.find_origins(window, 1)
    moved_counts = np.append(0, (np.abs(aligned.inputs - raw.inputs) > 0).any(axis=1).cumsum())
    origins = subsample_evenly(origins[moved_counts[origins + 1] > moved_counts[origins - window]], _MAX_SHIFT_ORIGINS)

    def compute_loss(segment: Segment) -> float:
        errors = candidate.rollout(segment.get_inputs(origins, window), 1) - segment.get_targets(origins, 1)
        return float(np.nansum(np.sqrt(np.abs(errors))))

    return not len(origins) or compute_loss(aligned) < _MAX_SHIFT_LOSS_RATIO * compute_loss(raw)


def _is_short(task: Task) -> bool:
    return len(task.train) <= kernel_fitting.MEDIUM_SERIES_ROWS


def _can_cross_validate(candidates: list[Candidate]) -> bool:
    return not any(candidate.name in SLOW_MODELS for candidate in candidates)


def _has_attractor(candidate: Candidate) -> bool:
    dynamics = get_dynamics(candidate.fitted)
    return dynamics is not None and dynamics.get_attractor() is not None


def _combine_candidates(
    candidates: list[Candidate], task: Task, use_validation: bool
) -> tuple[WeightedEnsemble, float]:
    """Return the ensemble without a shift filter, and the best candidate's mean absolute error at the scored leads."""
    is_drifting = detect_drift(task.train)
    weighter = _run_backtests(candidates, task, use_validation, is_drifting)
    leads, weights = weighter.extrapolate_weights()
    scored = [lead_range for lead_range in weighter.ranges if lead_range.lead <= task.leads] or weighter.ranges[:1]
    widths = np.diff([0, *(item.lead for item in scored)])
    errors = np.average([item.mean_errors[:, weighter.targets].mean(axis=1) for item in scored], 0, widths)
    summary = np.average([item.weights[:, weighter.targets].mean(axis=1) for item in scored], 0, widths)

    is_model = np.array([candidate.model is not None for candidate in candidates])
    sampler = int(np.lexsort((errors, -summary, ~is_model))[0])
    is_kept = weights.any(axis=(1, 2)) | [_has_attractor(candidate) for candidate in candidates]
    if _can_cross_validate(candidates) and _is_short(task):
        is_kept |= [candidate.name != Kernel.name for candidate in candidates]
        # Only a short series refits `kernel` cheaply. On a trend, it must already match the baselines.
        if len(task.train) <= kernel_fitting.SHORT_SERIES_ROWS:
            limit = (
                errors[~is_model].min() if is_drifting[task.targets].all() else _MAX_REFIT_ERROR_RATIO * errors.min()
            )
            is_kept |= errors < limit
    kept = [sampler, *(index for index in np.flatnonzero(is_kept).tolist() if index != sampler)]

    runner_up = next(index for index in np.argsort(errors) if index != summary.argmax())
    error_ratio = float(errors[runner_up] / errors[summary.argmax()])
    combination = CandidateWeights(leads, weights[kept], summary[kept], candidates[runner_up].name, error_ratio)
    return WeightedEnsemble(tuple(candidates[index] for index in kept), combination, None), float(errors.min())


def _run_backtests(candidates: list[Candidate], task: Task, use_validation: bool, is_drifting: Array) -> RangeWeighter:
    """Lengthen the horizon until it covers the longest cycle and no learned model has skill, or the rows run out."""
    # Constant validation rows, as during a sensor dropout, cannot rank the candidates.
    validation_rows = task.validation_segment.values[task.validation_segment.context :, task.targets]
    use_folds = _can_cross_validate(candidates) and (_is_short(task) or not detect_variation(validation_rows).any())
    segments = [task.training_segment] * use_folds + [task.validation_segment] * use_validation
    window, longest_cycle = max(candidate.window for candidate in candidates), max(task.cycles, default=0)
    run_lengths = np.concatenate(
        [segment.count_remaining_rows(segment.find_origins(window, 1)) for segment in segments]
    )
    max_horizon = min(_MAX_RUN_FRACTION * run_lengths.max(), _MAX_DECORRELATION_TIMES * task.decorrelation_steps)
    if use_folds:
        max_horizon = min(max_horizon, max(_MAX_FOLD_HORIZON_FRACTION * len(task.train), longest_cycle))

    names = [candidate.name for candidate in candidates]
    build_weighter = functools.partial(RangeWeighter, names, task, len(run_lengths), is_drifting)
    weighter = build_weighter()
    horizon, is_competing = compute_initial_horizon(task), np.ones(len(candidates), bool)
    is_state_space = np.isin(names, StateSpace.name)
    while True:
        folds = build_folds(candidates, task, horizon, _FOLD_COUNT * use_folds, use_validation)
        truth = np.concatenate(folds.truth)
        forecasts = np.full((len(candidates), *truth.shape), np.nan)
        for index in np.flatnonzero(is_competing):
            forecasts[index] = np.concatenate(forecast_folds(candidates[index], task, folds))
        is_first_backtest = not weighter.ranges
        weighter.add_backtest(forecasts, truth)
        # `state_space` filters the whole window in each forecast. A gain at the first leads does not justify that.
        weights = np.mean([item.weights[is_state_space][:, weighter.targets] for item in weighter.ranges], axis=0)
        if is_first_backtest and is_state_space.any() and weights.max() < _MIN_STATE_SPACE_WEIGHT:
            weighter, forecasts[is_state_space] = build_weighter(), np.nan
            weighter.add_backtest(forecasts, truth)
        last = weighter.ranges[-1]
        is_finished = horizon >= longest_cycle and not last.has_skill[weighter.targets].any()
        if is_finished or max_horizon < _MIN_HORIZON_GROWTH * horizon:
            return weighter
        horizon = int(min(_HORIZON_GROWTH * horizon, max_horizon))
        is_costly = np.isin(names, (Kernel.name, *SLOW_MODELS))
        is_competing = ~is_costly | last.weights[:, weighter.targets].any(axis=1)
