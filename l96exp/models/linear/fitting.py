"""Fitting the linear ensemble."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.timescale import detect_drift
from l96exp.errors import UserError
from l96exp.models.base import Task, TrainingCallback, compute_feedback_bounds
from l96exp.models.common.cross_validation import NO_FOLDS, Folds, limit_window
from l96exp.models.common.exogenous import add_lead_channels, get_fold_future, roll_out_clamped
from l96exp.models.linear.ensemble import LinearEnsemble
from l96exp.models.linear.hyperparameters import LinearHyperparameters
from l96exp.models.linear.regression import LinearRegressor, RidgeProblem, TrainingExamples
from l96exp.models.linear.search import Trial, run_trials, select_ensemble_weights

# Cost limits.
_MAX_BLOCK_SIZE, _MAX_PERIOD_VALUES = 720, 400  # a block covers a period if period * channels is within the second
_MAX_SEARCHED_LEADS = 48  # evenly spaced, among the scored leads and again among the later ones
_MULTIPLICATION_BUDGET = 8e9  # per selected regressor
_FOLD_VALUES, _FOLD_ORIGIN_LIMITS = 60_000, (250, 600)
_RESIDUAL_VALUES, _RESIDUAL_ORIGIN_LIMITS = 100_000, (30, 1000)
# Heuristics.
_FOLD_COUNT, _SHORT_SERIES_ROWS = 3, 400  # a short series gets twice the folds, and a new search in each refit
_AMPLE_VALIDATION_FORECASTS = 200  # with this many disjoint forecasts, the validation segment is the only fold
_COINTEGRATION_ERROR_RATIO = 0.7  # a gain over all centred trials that spurious mean reversion does not reach
_CHEAP_WINDOW, _RECURSIVE_WINDOW_EXPONENT = 32, 0.02  # beyond this window, doubling it must gain 1.4%
_MAX_TREND = 3  # in ranges of the training data per length of the training data


def fit_ensemble(task: Task, callback: TrainingCallback, use_validation: bool = True) -> LinearEnsemble:
    """Cross-validate the candidates, and fit a weighted ensemble of the best.

    Args:
        task: The data.
        callback: Receives the validation loss.
        use_validation: False in a refit, where the training segment includes the validation segment.

    Raises:
        UserError: No candidate has enough complete examples.
    """
    exogenous, task = task.exogenous, add_lead_channels(task)
    folds = _build_folds(replace(task, leads=1, cycles=()) if exogenous else task, use_validation)
    block_size, lead_ranges = folds.horizon, (slice(0, folds.leads), slice(folds.leads, None))
    scored, later = (subsample_evenly(np.arange(block_size)[leads], _MAX_SEARCHED_LEADS) for leads in lead_ranges)
    lead_indices = np.concatenate([scored, later])
    folds = replace(folds, truth=folds.truth[:, :, lead_indices], leads=len(scored))
    if not (trials := run_trials(task, folds, lead_indices)):
        raise UserError(
            f"linear found too few complete examples in {len(task.train)} training rows. Provide more data."
        )
    if exogenous:
        folds = _build_folds(replace(task, cycles=()), use_validation)
        trials = _rank_recursive_trials(trials, task, folds)
    stationary_candidates = [trial.parameters for trial in trials if not trial.parameters.is_centred]
    # Blocked cross-validation overrates mean reversion on a drifting series, since a fold also trains on later rows.
    is_drifting = detect_drift(task.train)
    if is_drifting[task.targets].mean() > 0.5 and not is_drifting[list(exogenous)].any():
        trials = _drop_mean_reverting(trials)
    callback.report("linear", 1, 1, val_loss=trials[0].error)

    weights = np.zeros((len(trials), block_size))
    for leads, searched_leads in zip(lead_ranges, (slice(0, folds.leads), slice(folds.leads, None))):
        if np.isfinite(folds.truth[:, :, searched_leads]).any():
            weights[:, leads] = select_ensemble_weights(trials, folds, searched_leads)[:, None]
    weights[0] += 1 - weights.sum(axis=0)  # leads without any truth go to the best trial
    indices = [index for index in np.argsort(-weights[:, 0], kind="stable") if weights[index].any()]
    members = [trials[index].parameters for index in indices]
    window = max(parameters.window for parameters in members)
    stationary = next(parameters for parameters in stationary_candidates if parameters.window <= window)
    return replace(_build_ensemble(task, members, weights[indices], stationary), exogenous=exogenous)


def refit_ensemble(fitted: LinearEnsemble, task: Task) -> LinearEnsemble:
    """Refit on more rows. A short series repeats the search, since the new rows can change its outcome."""
    if len(task.train) <= _SHORT_SERIES_ROWS:
        return fit_ensemble(task, TrainingCallback(), use_validation=False)
    members = [regressor.parameters for regressor in fitted.regressors]
    refitted = _build_ensemble(add_lead_channels(task), members, fitted.weights, fitted.stationary_regressor.parameters)
    return replace(refitted, exogenous=task.exogenous)


def forecast_folds(fitted: LinearEnsemble, task: Task, folds: Folds) -> Array:
    """Return the ensemble's out-of-fold forecasts, (folds, origins, horizon, channels), refitting it for each fold."""
    future, task = get_fold_future(folds, task.exogenous), add_lead_channels(task)
    regressors = tuple(
        _fit_regressors(regressor.parameters, task, fitted.block_size, folds.excluded_ranges)[0]
        for regressor in fitted.regressors
    )
    return replace(fitted, regressors=regressors).rollout(folds.histories, folds.horizon, future=future)


def _rank_recursive_trials(trials: list[Trial], task: Task, folds: Folds) -> list[Trial]:
    """Return the trials by their recursive error, without long windows that gain little: each step reads the window."""
    trials = sorted((_run_recursive_trial(trial, task, folds) for trial in trials), key=lambda trial: trial.error)
    best = min(trials, key=lambda trial: trial.error * trial.parameters.window**_RECURSIVE_WINDOW_EXPONENT)
    return [trial for trial in trials if trial.parameters.window <= max(best.parameters.window, _CHEAP_WINDOW)]


def _run_recursive_trial(trial: Trial, task: Task, folds: Folds) -> Trial:
    """Score a one-step regression by its recursive forecasts with the known inputs."""
    regressor = _fit_regressors(trial.parameters, task, 1, folds.excluded_ranges)[0]
    histories, future = folds.histories[:, :, -trial.parameters.window :], get_fold_future(folds, task.exogenous)
    assert future is not None
    with np.errstate(over="ignore", invalid="ignore"):
        forecasts = roll_out_clamped(regressor.forecast, histories, future, task.exogenous)
    return Trial(trial.parameters, forecasts, folds.compute_mean_error(forecasts))


def _build_folds(task: Task, use_validation: bool) -> Folds:
    """Build folds whose horizon covers the scored leads and, where affordable, the longest period."""
    origins, channel_count = task.training_segment.find_origins(1, 1), task.train.shape[1]
    window, validation = limit_window(task), task.validation_segment
    periods = [period for period in task.cycles if period <= window and period * channel_count <= _MAX_PERIOD_VALUES]
    feasible_size = int(np.quantile(task.training_segment.count_remaining_rows(origins), 0.25))
    block_size = max(1, min(max([task.leads, *periods]), feasible_size, _MAX_BLOCK_SIZE))
    is_ample = use_validation and len(validation) - validation.context >= _AMPLE_VALIDATION_FORECASTS * task.leads
    fold_count = 0 if is_ample else _FOLD_COUNT if len(origins) > _SHORT_SERIES_ROWS else 2 * _FOLD_COUNT
    origin_count = int(np.clip(_FOLD_VALUES // (block_size * channel_count), *_FOLD_ORIGIN_LIMITS))
    return Folds.from_task(task, window, block_size, fold_count, origin_count, use_validation)


def _drop_mean_reverting(trials: list[Trial]) -> list[Trial]:
    """Keep the centred trials, and a much better sparse one, whose target follows the level of another channel."""
    max_error = _COINTEGRATION_ERROR_RATIO * min(trial.error for trial in trials if trial.parameters.is_centred)
    return [
        trial
        for trial in trials
        if trial.parameters.is_centred or (trial.parameters.inputs is not None and trial.error < max_error)
    ]


def _fit_regressors(
    parameters: LinearHyperparameters, task: Task, block_size: int, excluded_ranges: Array = NO_FOLDS
) -> tuple[LinearRegressor, LinearRegressor]:
    examples = TrainingExamples.sample(parameters, task.training_segment, np.arange(block_size), _MULTIPLICATION_BUDGET)
    return RidgeProblem.build(parameters, examples, excluded_ranges).solve(parameters)


def _build_ensemble(
    task: Task, members: Sequence[LinearHyperparameters], weights: Array, stationary: LinearHyperparameters
) -> LinearEnsemble:
    segment, block_size = task.training_segment, weights.shape[1]
    regressors = tuple(_fit_regressors(parameters, task, block_size)[1] for parameters in members)
    reusable = (regressor for regressor in regressors if regressor.parameters is stationary)
    stationary_regressor = next(reusable, None) or _fit_regressors(stationary, task, block_size)[1]
    origin_count = np.clip(_RESIDUAL_VALUES // (block_size * task.train.shape[1]), *_RESIDUAL_ORIGIN_LIMITS)
    origins = subsample_evenly(segment.find_origins(stationary.window, block_size), origin_count)
    forecasts = stationary_regressor.forecast(segment.get_inputs(origins, stationary.window))
    residuals = np.nan_to_num(segment.get_targets(origins, block_size) - forecasts)
    residuals -= residuals.mean(axis=0)
    bounds = compute_feedback_bounds(task.train, shared=False)
    max_slope = _MAX_TREND * (bounds[1] - bounds[0]) / len(task.train)
    return LinearEnsemble(residuals, bounds, regressors, weights, stationary_regressor, max_slope)
