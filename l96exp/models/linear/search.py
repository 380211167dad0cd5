"""Cross-validation of the linear candidates, their ridges and their ensemble weights."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.lag_selection import select_lags
from l96exp.data.windows import Segment, concatenate_segments
from l96exp.models.base import Task
from l96exp.models.common.cross_validation import Folds
from l96exp.models.linear.hyperparameters import (
    ALL_LAGS,
    JOINT,
    MAX_LAGS,
    MAX_UNSHARED_FEATURES,
    POOLED,
    SEPARATE,
    LinearHyperparameters,
    build_sparse_candidate,
    list_dense_candidates,
    list_long_candidates,
)
from l96exp.models.linear.regression import RidgeProblem, TrainingExamples, WindowFeatures

_RIDGES = (1e-13, 1e-10, 1e-7, 1e-5, 1e-4, 1e-3, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0)  # per example
_INITIAL_RIDGE_INDICES = (3, 8)  # the line search starts within these, where the error is not flat
# Cost limits.
_MULTIPLICATION_BUDGET = 1e9  # per candidate
_MAX_POOLED_CHANNELS, _MAX_POOLED_ROWS = 10, 5000  # for the selection of shared lags
_MAX_SELECTION_TARGETS, _MAX_CHANNEL_PAIRS = 64, 20_000  # for the selection of each target's lags
_MIN_LAGS_PER_TARGET, _SELECTED_LAG_BUDGET = 8, 24
_MAX_FEATURES_FOR_BOTH_CENTRINGS = 64
_SELECTION_ROUNDS, _SHORTLIST_SIZE = 8, 12
# Heuristics on early stopping: beyond these windows, two without gain, or one far behind the best, end the search.
_STAGNATION_WINDOW, _MIN_GAIN_RATIO = 32, 0.999
_ABANDON_WINDOW, _ABANDON_ERROR_RATIO = 128, 1.1
_FLAT_ERROR_RATIO = 0.9999
_WINDOW_PENALTY_EXPONENT = 0.001  # breaks ties: doubling the window must reduce the error by 0.07%
_TREND_PENALTY = 4  # heuristic: a trend must reduce the error by this over the number of disjoint forecasts


@dataclass(frozen=True)
class Trial:
    """One candidate, with its cross-validation forecasts and its mean error over the scored leads."""

    parameters: LinearHyperparameters
    forecasts: Array  # (folds, origins, leads, channels)
    error: float


def run_trials(task: Task, folds: Folds, lead_indices: Array) -> list[Trial]:
    """Cross-validate the candidates on folds that hold only `lead_indices`, and return the trials sorted by error."""
    max_window = folds.histories.shape[2]
    max_lag = min(max_window, MAX_LAGS)
    candidates = list_long_candidates(max_window, task.cycles, _select_shared_lags(task, max_lag))
    if selected_lags := _select_target_lags(task, max_lag):
        candidates.append(build_sparse_candidate(selected_lags, task.train.shape[1], lead_indices[-1] + 1))
    trials: list[Trial] = []
    for candidate in candidates:
        trials += _run_variants(candidate, task, folds, lead_indices, trials)
    errors: list[float] = []
    for candidate in list_dense_candidates(max_window):
        if candidate.window > _STAGNATION_WINDOW and min(errors[-2:]) > _MIN_GAIN_RATIO * min(errors[:-2]):
            break
        if candidate.window > _ABANDON_WINDOW and errors[-1] > _ABANDON_ERROR_RATIO * _get_best(trials).error:
            break
        trials += (variants := _run_variants(candidate, task, folds, lead_indices, trials))
        errors.append(min((trial.error for trial in variants), default=np.inf))
    return sorted(trials, key=lambda trial: trial.error)


def select_ensemble_weights(trials: list[Trial], folds: Folds, leads: slice) -> Array:
    """Return each trial's weight at `leads`, by greedy ensemble selection (Caruana and others, 2004)."""
    folds = replace(folds, truth=folds.truth[:, :, leads])
    forecasts = [trial.forecasts[:, :, leads] for trial in trials]
    counts, total, window = np.zeros(len(trials)), np.zeros_like(forecasts[0]), 1

    def compute_error_with(index: int) -> float:
        error = folds.compute_mean_error((total + forecasts[index]) / (counts.sum() + 1))
        return error * max(window, trials[index].parameters.window) ** _WINDOW_PENALTY_EXPONENT

    ranking = sorted(range(len(trials)), key=compute_error_with)
    shortlist = ranking[:_SHORTLIST_SIZE] + ranking[_SHORTLIST_SIZE::3]  # a third of the rest, for diversity
    for _ in range(_SELECTION_ROUNDS):
        best = min(shortlist, key=compute_error_with)
        counts[best] += 1
        total, window = total + forecasts[best], max(window, trials[best].parameters.window)
    return counts / _SELECTION_ROUNDS


def _select_shared_lags(task: Task, max_lag: int) -> Array:
    """Return the lags at which the targets, pooled, depend on their own past."""
    values, inputs = task.training_segment.values, task.training_segment.inputs
    rows = slice(-_MAX_POOLED_ROWS - max_lag, None)
    targets = subsample_evenly(task.targets, _MAX_POOLED_CHANNELS)
    pooled = concatenate_segments([Segment(values[rows, [target]], inputs[rows, [target]]) for target in targets])
    return select_lags(pooled, 0, max_lag, nonlinear=False)[:, 0]


def _select_target_lags(task: Task, max_lag: int) -> dict[int, Array]:
    """Return the lagged values of all channels on which each target depends. A ring's sites share their lags."""
    channel_count, targets = task.train.shape[1], task.targets.tolist()
    if (
        task.ring
        or channel_count == 1
        or len(targets) > min(_MAX_SELECTION_TARGETS, _MAX_CHANNEL_PAIRS / channel_count)
    ):
        return {}
    segment, max_count = task.training_segment, max(_MIN_LAGS_PER_TARGET, _SELECTED_LAG_BUDGET // len(targets))
    selections = (select_lags(segment, target, max_lag, nonlinear=False, max_count=max_count) for target in targets)
    return {target: values for target, values in zip(targets, selections) if len(values)}


def _get_best(trials: list[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.error)


def _run_variants(
    candidate: LinearHyperparameters, task: Task, folds: Folds, lead_indices: Array, earlier: list[Trial]
) -> list[Trial]:
    """Cross-validate one feature set with and without centring, and with each affordable weight sharing."""
    trials: list[Trial] = []
    with contextlib.suppress(np.linalg.LinAlgError):
        examples = TrainingExamples.sample(candidate, task.training_segment, lead_indices, _MULTIPLICATION_BUDGET)
        features = WindowFeatures.extract(folds.histories, candidate, examples.pooling)
        channel_count, _, feature_count = features.values.shape[-3:]
        incumbent = _get_best(earlier).parameters if earlier else candidate
        tries_both = feature_count <= _MAX_FEATURES_FOR_BOTH_CENTRINGS or not earlier or candidate.inputs is not None
        for is_centred in (False, True) if tries_both else (incumbent.is_centred,):
            variant = replace(candidate, is_centred=is_centred, ridge=incumbent.ridge)
            trials.append(_tune_ridge(variant, examples, features, folds))
        if 1 < channel_count <= MAX_UNSHARED_FEATURES // feature_count and candidate.feature_type in (ALL_LAGS, POOLED):
            best = _get_best(trials).parameters
            for sharing in (SEPARATE, JOINT):
                trials.append(
                    _tune_ridge(replace(best, sharing=sharing, has_intercept=True), examples, features, folds)
                )
    return trials


def _tune_ridge(
    parameters: LinearHyperparameters, examples: TrainingExamples, features: WindowFeatures, folds: Folds
) -> Trial:
    """Select the ridge by a line search from `parameters.ridge`, and drop an insignificant trend."""
    problem = RidgeProblem.build(parameters, examples, folds.excluded_ranges)
    design_matrix, level = features.build_design_matrix(parameters)
    scored_folds = replace(folds, truth=folds.truth[:, :, : folds.leads])

    def run_trial(variant: LinearHyperparameters) -> Trial:
        forecasts = problem.solve(variant)[0].predict(design_matrix, level)
        return Trial(variant, forecasts, scored_folds.compute_mean_error(forecasts[:, :, : folds.leads]))

    start = int(np.clip(_RIDGES.index(parameters.ridge), *_INITIAL_RIDGE_INDICES))
    best = initial = run_trial(replace(parameters, ridge=_RIDGES[start]))
    for ridges in (_RIDGES[start + 1 :], _RIDGES[:start][::-1]):
        with contextlib.suppress(np.linalg.LinAlgError):
            for ridge in ridges:
                if (trial := run_trial(replace(parameters, ridge=ridge))).error >= best.error:
                    break
                best, is_flat = trial, trial.error > _FLAT_ERROR_RATIO * best.error
                if is_flat and ridge < _RIDGES[start]:
                    break
        if best is not initial:
            break
    if parameters.is_centred:  # a random walk often shows a spurious trend
        without_trend = run_trial(replace(best.parameters, has_intercept=False))
        disjoint_forecasts = folds.training_rows / (examples.lead_indices[folds.leads - 1] + 1)
        if without_trend.error < (1 + _TREND_PENALTY / disjoint_forecasts) * best.error:
            return without_trend
    return best
