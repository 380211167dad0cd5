"""The jobs of a search as pure functions, which any worker on any machine can run."""

import copy
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from threadpoolctl import threadpool_limits

from l96exp import serialization
from l96exp.arrays import Array, subsample_evenly
from l96exp.data.dataset import Dataset
from l96exp.errors import NoResultError, NotStorableError, UserError
from l96exp.evaluation.baselines import NO_HISTORY_BASELINES
from l96exp.evaluation.evaluator import MEASURED_ORIGIN_COUNT, SIMULATED_ORIGIN_COUNT, Evaluator
from l96exp.evaluation.lead_scores import add_lead_scores
from l96exp.evaluation.result import EvaluationResult
from l96exp.evaluation.scores import compute_failure_scores
from l96exp.experiments.config import ExperimentConfig, compute_json_digest
from l96exp.experiments.training import Training, get_fit_tags
from l96exp.fitting import build_reference_task, fit_forecaster
from l96exp.forecaster import Forecaster
from l96exp.models.base import Curves, TrainingCallback

_MAX_RANKING_CHANNEL_FORECASTS = 10_000  # bounds the cost of ranking a fit: forecast origins times channels
# Heuristics that bound the cost of scoring a window of a shared fit. Each seed has other origins.
_SHARED_FIT_CHANNEL_FORECASTS, _SHARED_FIT_ORIGIN_LIMITS = 1200, (30, 100)
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples spread the seeds' origins evenly
_MAX_CACHED_EVALUATORS = 4  # bounds a worker's memory; about as many sparsities are in progress at a time
_evaluator_cache: dict[str, Evaluator] = {}


@dataclass(frozen=True)
class TrialSpec:
    """The inputs of one fit.

    Attributes:
        experiment: The data, model and metrics. Its seed also selects the training realization.
        window: The window `t_l`.
        code_version: The search's `compute_code_version()`, which the worker's must equal.
        archive: A serialized fit to use instead of fitting; empty if that fit failed.
        shared_metrics: That fit's validation metrics, at any window. Its long-run metrics do not depend on the
            window, so they are reused.
        lead: If set, the ranking uses only the error at this lead.
    """

    experiment: ExperimentConfig
    window: int
    code_version: str
    archive: bytes | None = None
    shared_metrics: Mapping[str, float] = field(default_factory=dict)
    lead: int | None = None


@dataclass(frozen=True)
class FitOutput:
    """A fit and its scores on validation data. `archive` is None if it failed or cannot be serialized."""

    metrics: dict[str, float]
    blocks: dict[str, list[float]]
    by_lead: dict[str, list[float]]
    tags: dict[str, str]
    curves: Curves
    archive: bytes | None


@dataclass(frozen=True)
class FinalOutput:
    """The models of `TrainedModels` and their test scores. Each model is an archive if it can be serialized."""

    evaluated: bytes | Forecaster
    refitted: bytes | Forecaster
    evaluation: EvaluationResult


def run_trial(spec: TrialSpec) -> FitOutput:
    """Fit a model and score it on validation data. A fit that yields no model is scored as diverged."""
    start_time, monitor, evaluator = time.perf_counter(), TrainingCallback(), _prepare_evaluator(spec)
    evaluator.origins = _select_ranking_origins(spec, evaluator)
    # A simulation's training trajectory is costly, and a finished fit does not need it.
    is_scoring_only = spec.archive is not None and evaluator.dataset.is_simulated
    dataset = evaluator.dataset if is_scoring_only else spec.experiment.source.load_dataset(spec.experiment.seed)
    try:
        training = _build_training(spec, dataset, evaluator.leads, monitor)
    except NoResultError as error:
        scores, tags, archive = compute_failure_scores(evaluator), {"failure": str(error)}, None
    else:
        backtest = training.build_backtest("validation")
        scores = training.validate(evaluator, backtest, monitor.curves, with_valid_time=False)
        add_lead_scores(scores, backtest, evaluator, spec.lead)
        if spec.experiment.model.fit_ignores_window and evaluator.long_run:
            # All windows share this long run, so it does not set `diverged`. Its metrics still enter the objective.
            scores.metrics["long_run_diverged"] = scores.metrics["diverged"]
            scores.metrics["diverged"] = float(scores.metrics["answered_share"] == 0)
        scores.metrics = _get_shared_scores(spec) | scores.metrics
        serialized = _serialize_if_possible(training.first_fit)
        tags, archive = get_fit_tags(training.first_fit), serialized if isinstance(serialized, bytes) else None
    scores.metrics |= spec.experiment.evaluation.objective.compute_metrics(scores.metrics)
    metrics = {name: value for name, value in scores.metrics.items() if math.isfinite(value)}
    metrics["seconds"] = time.perf_counter() - start_time
    return FitOutput(metrics, scores.blocks, scores.by_lead, tags, monitor.curves, archive)


def run_final_evaluation(spec: TrialSpec, curves: Curves) -> FinalOutput:
    """Calibrate, refit and test the selected fit, as `train` does.

    Args:
        spec: The fit, with its archive and with its own validation metrics as `shared_metrics`.
        curves: Its loss curves.
    """
    start_time, experiment, validation = time.perf_counter(), spec.experiment, _prepare_evaluator(spec)
    dataset = experiment.source.load_dataset(experiment.seed)
    training = _build_training(spec, dataset, validation.leads, TrainingCallback())
    validation.origins = subsample_evenly(validation.origins, len(_select_ranking_origins(spec, validation)))
    test = experiment.evaluation.build_evaluator(dataset, "test")
    models, evaluation = training.run(validation, test, curves, lambda _: None)
    evaluation.validation |= _get_shared_scores(spec)
    if spec.lead:
        errors = {name: float(values[spec.lead - 1]) for name, values in evaluation.scores.error_by_lead.items()}
        evaluation.metrics["lead_error"] = errors["model"]
        evaluation.metrics["lead_baseline_error"] = min(errors[name] for name in NO_HISTORY_BASELINES)
    evaluation.metrics["seconds"] = time.perf_counter() - start_time
    return FinalOutput(_serialize_if_possible(models.evaluated), _serialize_if_possible(models.refitted), evaluation)


def _get_shared_scores(spec: TrialSpec) -> dict[str, float]:
    return {name: value for name, value in spec.shared_metrics.items() if not name.endswith(("_loss", "seconds"))}


def _serialize_if_possible(forecaster: Forecaster) -> bytes | Forecaster:
    """Prefer an archive, because its receiver need not import the model's libraries."""
    try:
        return serialization.serialize_forecaster(forecaster)
    except NotStorableError:
        return forecaster


def _build_training(spec: TrialSpec, dataset: Dataset, leads: int, monitor: TrainingCallback) -> Training:
    experiment, window = spec.experiment, spec.window
    if spec.archive == b"":
        raise NoResultError("The fit that this window shares with others yielded no model.")
    if spec.archive:
        forecaster = replace(serialization.deserialize_forecaster(spec.archive), model=experiment.model, window=window)
    else:
        try:
            experiment.model.require_suitable(build_reference_task(dataset, leads, window))
        except UserError as error:  # tuned values can make a model too large for a window in the search range
            raise NoResultError(str(error)) from None
        forecaster = fit_forecaster(dataset, experiment.model, window, leads, experiment.seed, monitor)
    return Training(experiment, dataset, forecaster, window, leads)


def _select_ranking_origins(spec: TrialSpec, evaluator: Evaluator) -> Array:
    """Return the forecast origins of a trial. They depend on the seed only if the windows share the fit."""
    dataset, requested_count = evaluator.dataset, spec.experiment.evaluation.scoring.starts
    candidates = evaluator.segment.find_origins(0, evaluator.horizon if dataset.is_simulated else evaluator.leads)
    if dataset.is_simulated and spec.experiment.model.fit_ignores_window:
        count = requested_count or int(
            np.clip(_SHARED_FIT_CHANNEL_FORECASTS // dataset.dimension, *_SHARED_FIT_ORIGIN_LIMITS)
        )
        positions = (np.arange(count) + spec.experiment.seed * _GOLDEN_RATIO % 1) / count
        return candidates[np.unique((positions * len(candidates)).astype(int))]
    if requested_count or spec.experiment.model.fit_ignores_window or not (dataset.is_simulated or spec.lead):
        return evaluator.origins
    # With the default origin count, the sampling error exceeds the differences between adjacent windows.
    count = min(
        _MAX_RANKING_CHANNEL_FORECASTS // dataset.dimension,
        _MAX_RANKING_CHANNEL_FORECASTS if spec.lead else MEASURED_ORIGIN_COUNT,
    )
    return subsample_evenly(candidates, max(count, len(evaluator.origins), SIMULATED_ORIGIN_COUNT))


def _prepare_evaluator(spec: TrialSpec) -> Evaluator:
    """Check the code version, limit the threads, and return a copy of the cached validation evaluator."""
    experiment, evaluation = spec.experiment, spec.experiment.evaluation
    if experiment.compute_code_version() != spec.code_version:
        raise UserError(
            f"A worker has another model version ({experiment.compute_code_version()}) than this search "
            f"({spec.code_version}). Install the same l96exp everywhere."
        )
    threadpool_limits(1)
    dataset = experiment.source.load_evaluation_splits()
    settings_digest = compute_json_digest(experiment.source.identity | evaluation.scoring.model_dump())
    if (key := settings_digest + spec.code_version + dataset.compute_digest()) not in _evaluator_cache:
        while len(_evaluator_cache) >= _MAX_CACHED_EVALUATORS:
            del _evaluator_cache[next(iter(_evaluator_cache))]
        _evaluator_cache[key] = evaluation.build_evaluator(dataset, "validation")
    _ = _evaluator_cache[key].baselines  # created before the copy, so that they stay cached
    evaluator = copy.copy(_evaluator_cache[key])
    if spec.shared_metrics or spec.lead:
        evaluator.long_run = None
    return evaluator
