"""Successive halving for the kernel model: many candidates on small problems, then the best on larger ones.

All budgets are counts, never times, so a seed determines the result. They are heuristics that bound the cost of a fit.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.lag_selection import select_lags
from l96exp.data.timescale import detect_drift
from l96exp.errors import UserError
from l96exp.models.base import Task, TrainingCallback
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.common.cross_validation import MIN_SCORED_FORECASTS, Folds, limit_window
from l96exp.models.common.exogenous import add_fold_lead_channels, add_lead_channels
from l96exp.models.kernel.ensemble import KernelEnsemble
from l96exp.models.kernel.examples import UPSAMPLING_FACTOR
from l96exp.models.kernel.hyperparameters import JOINT, MAX_INPUTS, KernelHyperparameters, SearchSpace
from l96exp.models.kernel.lags import estimate_time_scale
from l96exp.models.kernel.sampling import select_sampler
from l96exp.models.kernel.search import Population, ProblemBuilder, ProblemSize

# The training rows at which the schedule changes.
SHORT_SERIES_ROWS, MEDIUM_SERIES_ROWS, _LONG_SERIES_ROWS = 250, 2500, 20_000
_CHANNEL_COUNT_THRESHOLD = 12  # above this, channels mostly share a regression, and three folds suffice
_SHORTLIST_SIZE = 24  # candidates that are stored for the warm start of a refit
_MAX_UPSAMPLED_TIME_SCALE = 6  # rows; on a finer sampling, interpolated examples are nearly duplicates
_RIDGE_FACTORS, _SMALL_CENTRE_COUNT = (30, 1, 1 / 30), 320  # a larger problem is solved for each factor
_NOISY_ERROR = 0.15  # in standard deviations; with this error at lead 1, more centres do not help
_DETERMINISTIC_ERROR = 0.05  # at lead 1; below it, errors still differ by factors between good hyperparameters
_UNSOLVED_ERROR = 0.02  # above this, the Markov candidate re-enters at each larger size
_MAX_ERROR_RATIO = 0.85  # a further stage runs only if the last one reduced the error to this fraction
_HORIZON_TIME_SCALES, _HORIZON_ROW_DIVISOR = 9, 8  # 1.5 periods, within an eighth of the training rows
_EXTENDED_HORIZON = 54  # leads for a coarsely sampled series that stays predictable; 9 time scales of 6 rows
_JITTER_EXPONENT = 1.1  # errors are assumed to fall as centre_count ** -this, and the jitter must follow them
_SMOOTHED_PARENT_COUNT = 2  # bounds the cost of the smoothed candidates
_MAX_FOLD_ENSEMBLE_SIZE = 5  # regressors that `forecast_folds` refits
_MAX_SELECTION_TARGETS, _MAX_EXTRA_LAGS = 3, 8  # bound the cost of the lag selection
_PILOT_ORIGINS, _MAX_PILOT_ERROR_RATIO = 1000, 0.99  # without this skill, a long series skips the search


class Stage(NamedTuple):
    """The budget of one stage of the search."""

    size: ProblemSize
    fold_count: int  # in the training segment; with 0, only the validation segment is forecast
    origin_count: int
    promoted_count: int  # candidates from the previous stage
    sampled_count: int = 0  # candidates from the prior
    mutation_count: int = 0
    target_error: float = 0.0  # the search stops below this error
    extra_count: int = 0  # further mutations, with half as many samples, if the series looks deterministic


def fit_ensemble(
    task: Task, example_count: int | None, reach: int | None, seed: int, callback: TrainingCallback
) -> KernelEnsemble:
    """Search for hyperparameters and fit the ensemble.

    Args:
        task: The data.
        example_count: The number of training examples; None for the schedule's.
        reach: The stencil radius on a ring; None to select it.
        seed: The seed of the search.
        callback: Receives the validation loss after each stage.

    Raises:
        UserError: No candidate has enough complete examples.
    """
    exogenous, task = task.exogenous, add_lead_channels(task)
    space, rng = _build_search_space(task, reach), np.random.default_rng(seed)
    candidates = space.get_initial_candidates(task.ring is None and len(task.targets) <= _MAX_SELECTION_TARGETS)
    fitted = _run_search(task, space, candidates, example_count, rng, callback, is_refit=False)
    return replace(fitted, exogenous=exogenous)


def refit_ensemble(
    fitted: KernelEnsemble, task: Task, example_count: int | None, reach: int | None, seed: int
) -> KernelEnsemble:
    """Refit on more rows. A short series continues the search, since the new rows can change the ranking."""
    row_count, task = _count_rows(task), add_lead_channels(task)
    rng = np.random.default_rng([seed, row_count])
    if row_count <= MEDIUM_SERIES_ROWS:
        space = _build_search_space(task, reach)
        candidates = list(fitted.shortlist)
        refitted = _run_search(task, space, candidates, example_count, rng, TrainingCallback(), is_refit=True)
        return replace(refitted, exogenous=fitted.exogenous)
    size = ProblemSize(example_count or max(fitted.example_count, MEDIUM_SERIES_ROWS), fitted.centre_count)
    builder = ProblemBuilder.from_task(task, fitted.space, size, rng)
    problems = [builder.build_problem(parameters) for parameters in fitted.shortlist[: len(fitted.regressors)]]
    regressors = tuple(problem.fit_regressor() for problem in problems)
    sampling_index, sampler = select_sampler(builder, problems, regressors, rng)
    return replace(fitted, regressors=regressors, sampling_index=sampling_index, sampler=sampler, bounds=builder.bounds)


def forecast_folds(fitted: KernelEnsemble, task: Task, folds: Folds) -> Array:
    """Return the ensemble's out-of-fold forecasts, (folds, origins, horizon, channels), refitting it for each fold."""
    size = ProblemSize(fitted.example_count, fitted.centre_count)
    builder = ProblemBuilder.from_task(add_lead_channels(task), fitted.space, size, np.random.default_rng(0))
    all_channels = replace(folds, targets=np.arange(task.train.shape[1]))
    population = Population(builder, add_fold_lead_channels(all_channels, task.exogenous))
    for parameters in fitted.shortlist[: min(len(fitted.regressors), _MAX_FOLD_ENSEMBLE_SIZE)]:
        population.add_trial(parameters)
    return np.median([trial.forecasts for trial in population.trials] or [np.zeros_like(folds.truth)], axis=0)


def compute_backtest_horizon(task: Task, time_scale: float) -> int:
    """Return the number of leads for cross-validation: about 1.5 periods, and at least the scored leads."""
    return max(task.leads, min(round(_HORIZON_TIME_SCALES * time_scale), _count_rows(task) // _HORIZON_ROW_DIVISOR))


def _build_schedule(row_count: int, is_refit: bool) -> list[Stage]:
    if row_count <= SHORT_SERIES_ROWS:
        stage = Stage(ProblemSize(1000, 150), 8, 64, _SHORTLIST_SIZE, 40, 40)
        return [stage._replace(sampled_count=8, mutation_count=22, extra_count=60) if is_refit else stage]
    first = Stage(ProblemSize(700, 160), 5, 40, _SHORTLIST_SIZE, *((0, 22) if is_refit else (30, 32)))
    if row_count <= MEDIUM_SERIES_ROWS:
        return [first, Stage(ProblemSize(MEDIUM_SERIES_ROWS, _SMALL_CENTRE_COUNT), 5, 60, 7)]
    if row_count <= _LONG_SERIES_ROWS:
        second = Stage(ProblemSize(12_000, min(row_count // 10, 1000)), 2, 90, 3)
        return [first._replace(fold_count=2, mutation_count=28), second]
    return [
        first._replace(fold_count=0, sampled_count=50),
        Stage(ProblemSize(3000, 500), 0, 60, 10, mutation_count=30),
        Stage(ProblemSize(10_000, 1000), 0, 100, 3, mutation_count=4, target_error=3e-7),
        Stage(ProblemSize(24_000, 2000), 0, 100, 1, target_error=1e-3),
        Stage(ProblemSize(14_000, 4000), 0, 100, 1),
    ]


def _run_search(
    task: Task,
    space: SearchSpace,
    candidates: list[KernelHyperparameters],
    example_count: int | None,
    rng: np.random.Generator,
    callback: TrainingCallback,
    is_refit: bool,
) -> KernelEnsemble:
    best: Population | None = None
    task = replace(task, targets=subsample_evenly(task.targets, MIN_SCORED_FORECASTS))
    stages = _build_schedule(_count_rows(task), is_refit)
    horizon = _select_horizon(task, space, candidates, stages[0].size, rng)
    if _count_rows(task) > MEDIUM_SERIES_ROWS and not _is_search_promising(task, space, candidates, stages[0].size):
        stages, horizon = [stages[0]._replace(sampled_count=0, mutation_count=0)], min(horizon, _EXTENDED_HORIZON)
    for number, stage in enumerate(stages, start=1):
        size, promoted, is_last = stage.size, candidates[: stage.promoted_count], number == len(stages)
        if example_count:
            size = size._replace(example_count=example_count if is_last else min(example_count, size.example_count))
        if best:
            if best.compute_lead_error(0) > _NOISY_ERROR:
                size = size._replace(centre_count=best.builder.size.centre_count)
            elif space.channel_count > 1 and best.trials[0].error > _UNSOLVED_ERROR and not is_last:
                # A high-dimensional state needs many centres, so small problems underrate the Markov candidate.
                promoted.append(_rescale_jitter(space.build_markov_candidate(2), stages[0].size, best.builder.size))
            if stage.mutation_count and space.channel_count <= _CHANNEL_COUNT_THRESHOLD:
                # Small problems favour few inputs, which amplify noise once more centres have lowered the other errors.
                promoted += [space.build_smoothed_candidate(parent) for parent in promoted[:_SMOOTHED_PARENT_COUNT]]
            promoted = [_rescale_jitter(parameters, best.builder.size, size) for parameters in promoted]
        folds = _build_folds(task, space, stage, horizon, is_refit)
        population = Population(ProblemBuilder.from_task(task, space, size, rng), folds)
        ridge_factors = _RIDGE_FACTORS if best and size.centre_count > _SMALL_CENTRE_COUNT else (1,)
        for parameters in promoted + [space.sample(rng) for _ in range(stage.sampled_count)]:
            population.add_trial(parameters, ridge_factors)
        population.evolve(stage.mutation_count, rng)
        if not population.trials:
            break
        if stage.extra_count and population.compute_lead_error(0) < _DETERMINISTIC_ERROR:
            for _ in range(stage.extra_count // 2):
                population.add_trial(space.sample(rng))
            population.evolve(stage.extra_count, rng)
        error = population.trials[0].error
        callback.report("kernel", number, len(stages), val_loss=error)
        error_ratio = error / population.compute_error(best.trials[0].regressor) if best and number > 2 else 0
        if error_ratio < 1:
            best = population
        if error_ratio > _MAX_ERROR_RATIO or error < stage.target_error:
            break
        candidates = [trial.parameters for trial in population.rank_trials()]
    if best is None:
        raise UserError(
            f"kernel found too few complete examples in {_count_rows(task)} training rows. Provide more data."
        )
    return _build_ensemble(best, rng)


def _build_folds(task: Task, space: SearchSpace, stage: Stage, horizon: int, is_refit: bool) -> Folds:
    fold_count = min(stage.fold_count, 3) if space.channel_count > _CHANNEL_COUNT_THRESHOLD else stage.fold_count
    # Errors are averaged over the targets, so beyond ten targets proportionally fewer origins suffice.
    origin_count = min(stage.origin_count, max(6, 10 * stage.origin_count // len(task.targets)))
    return Folds.from_task(task, space.window, horizon, fold_count, origin_count, not is_refit)


def _build_ensemble(population: Population, rng: np.random.Generator) -> KernelEnsemble:
    ranking, builder = population.rank_trials(), population.builder
    shortlist = tuple(trial.parameters for trial in ranking[:_SHORTLIST_SIZE])
    regressors = tuple(trial.regressor for trial in ranking[: population.select_ensemble_size()])
    sampling_index, sampler = select_sampler(builder, [trial.problem for trial in ranking], regressors, rng)
    return KernelEnsemble(builder.bounds, builder.space, shortlist, *builder.size, regressors, sampling_index, sampler)


def _select_horizon(
    task: Task, space: SearchSpace, candidates: list[KernelHyperparameters], size: ProblemSize, rng: np.random.Generator
) -> int:
    """Return the default horizon, or an extended one if a pilot run shows that the series is predictable beyond it."""
    default = compute_backtest_horizon(task, space.time_scale)
    extended = min(_EXTENDED_HORIZON, _count_rows(task) // _HORIZON_ROW_DIVISOR)
    if extended < 1.5 * default:
        return default
    builder = ProblemBuilder.from_task(task, space, size, rng)
    pilot = Population(builder, Folds.from_task(task, space.window, default, 2, 30, False))
    for parameters in candidates[:8]:
        pilot.add_trial(parameters)
    return extended if pilot.trials and pilot.compute_lead_error(-1) < _NOISY_ERROR else default


def _is_search_promising(
    task: Task, space: SearchSpace, candidates: list[KernelHyperparameters], size: ProblemSize
) -> bool:
    """Return whether a target is stationary, and a candidate beats both persistence and climatology at lead 1."""
    if detect_drift(task.train)[task.targets].all() and not task.exogenous:
        return False
    folds = Folds.from_task(task, space.window, 1, 0, _PILOT_ORIGINS, True)
    pilot = Population(ProblemBuilder.from_task(task, space, size, np.random.default_rng(0)), folds)
    for parameters in candidates:
        pilot.add_trial(parameters)
    persistence = folds.histories[:, :, -1:]
    baseline_error = min(folds.compute_mean_error(persistence), folds.compute_mean_error(np.zeros_like(persistence)))
    errors = (pilot.target_folds.compute_mean_error(trial.forecasts) for trial in pilot.trials)
    return min(errors, default=0) < _MAX_PILOT_ERROR_RATIO * baseline_error


def _select_extra_lags(task: Task, window: int) -> Array:
    """Return (values, 2): the lags and channels that are selected for a few targets, interleaved by rank."""
    targets = subsample_evenly(task.targets, _MAX_SELECTION_TARGETS)
    max_count = _MAX_EXTRA_LAGS // min(len(targets), 2)
    selections = [
        select_lags(task.training_segment, target, window, nonlinear=True, max_count=max_count).tolist()
        for target in targets
    ]
    interleaved = (tuple(value) for rank in itertools.zip_longest(*selections) for value in rank if value)
    return np.array(list(dict.fromkeys(interleaved))[:_MAX_EXTRA_LAGS], int).reshape(-1, 2)


def _rescale_jitter(parameters: KernelHyperparameters, old: ProblemSize, new: ProblemSize) -> KernelHyperparameters:
    return replace(parameters, jitter=parameters.jitter * (old.centre_count / new.centre_count) ** _JITTER_EXPONENT)


def _count_rows(task: Task) -> int:
    return int(np.isfinite(task.training_segment.inputs[:, 0]).sum())


def _build_search_space(task: Task, reach: int | None) -> SearchSpace:
    window = limit_window(task)
    time_scale = estimate_time_scale(task.train[:, task.targets] if task.exogenous else task.train)
    selected_lags = _select_extra_lags(task, window)
    is_upsampled = _count_rows(task) <= MEDIUM_SERIES_ROWS and 1 < time_scale <= _MAX_UPSAMPLED_TIME_SCALE
    radii, upsampling_factor = np.array(_list_stencil_radii(task, reach)), UPSAMPLING_FACTOR if is_upsampled else 1
    return SearchSpace(window, time_scale, task.train.shape[1], radii, upsampling_factor, selected_lags)


def _list_stencil_radii(task: Task, reach: int | None) -> list[int]:
    """Return the weight-sharing options to sample from. A repeated one is more likely."""
    channel_count = task.train.shape[1]
    if task.exogenous or (channel_count == 1 and task.ring is None):
        return [JOINT]
    if task.ring is None and channel_count > MAX_INPUTS:
        return [0]
    if task.ring is None:
        return [JOINT, JOINT, JOINT, 0] if channel_count <= _CHANNEL_COUNT_THRESHOLD else [0, 0, JOINT]
    radius = ChannelGrouping.from_task(task, reach).neighbours.shape[1] // 2
    if reach is not None:
        return [radius]
    return [JOINT, JOINT, radius] if channel_count <= _CHANNEL_COUNT_THRESHOLD else [radius, radius + 1]
