"""Logging of a run's configuration, data, model and scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from l96exp import serialization
from l96exp.data.overlap import extract_seen_values
from l96exp.data.sources import Source
from l96exp.data.windows import Segment
from l96exp.errors import NotStorableError
from l96exp.evaluation.evaluator import resolve_leads
from l96exp.evaluation.result import EvaluationResult
from l96exp.experiments.config import EvaluationConfig, ExperimentConfig
from l96exp.fitting import build_reference_task
from l96exp.forecaster import Forecaster
from l96exp.reporting.model_summary import select_headline_metrics
from l96exp.reporting.summary import Summary
from l96exp.reporting.tables import csv_bytes
from l96exp.tracking.datasets import log_record, log_seen_values
from l96exp.tracking.descriptions import log_run_description
from l96exp.tracking.models import CONTENT_TAG, log_model, log_weights
from l96exp.tracking.queries import TEST_OBJECTIVE
from l96exp.tracking.runs import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CSV_DIGITS = 6


def format_run_name(config: ExperimentConfig, window: int | None) -> str:
    """Return a name such as `delay_net lorenz96 s=4 t_l=20 seed=0`."""
    source = config.source
    return f"{config.model.label} {source.name} s={source.parameters['s']} t_l={window or '…'} seed={config.seed}"


def log_evaluation_parameters(
    run: Run, source: Source, config: EvaluationConfig, extra_parameters: Mapping[str, Any]
) -> None:
    """Log the resolved data and scoring parameters, and the typed settings from which `evaluate` starts."""
    dataset, weights = source.load_evaluation_splits(), config.custom_weights
    settings = source.parameters | config.scoring.model_dump() | config.weights.model_dump() | dict(extra_parameters)
    resolved = {"dimension": dataset.dimension, "leads": resolve_leads(dataset, config.scoring)}
    metrics = {"metric": ",".join(weights), "weight_metric": ",".join(map(str, weights.values()))} if weights else {}
    run.log_params(settings | resolved | metrics)
    run.log_settings(settings)
    run.set_tags({CONTENT_TAG: source.identity["data"]} if "data" in source.identity else {})


def log_experiment_config(run: Run, config: ExperimentConfig, window: int | None, draw_offset: int = 0) -> None:
    """Log those parameters and the model's. A search adds `draw_offset` to the source's training realization."""
    source, dataset = config.source, config.source.load_evaluation_splits()
    draw = source.parameters["draw"] + draw_offset
    fit_parameters = {"model": config.model.label, "seed": config.seed, "t_l": window, "draw": draw}
    log_evaluation_parameters(run, source, config.evaluation, fit_parameters)
    # A model's defaults may depend on the number of training rows, and a simulation's reference task has only a sample.
    task = build_reference_task(dataset, resolve_leads(dataset, config.evaluation.scoring), window)
    shape = (source.parameters.get("steps") or len(task.train), dataset.dimension)
    task = replace(task, training_segment=Segment.from_values(np.broadcast_to(task.train[:1], shape)))
    resolved = config.model.resolve_parameters(task)
    run.log_params({name: value for name, value in resolved.items() if name not in fit_parameters})


def log_data(run: Run, source: Source) -> None:
    """Store what `evaluate` needs later: in-memory measurements, and the rows that the model has seen."""
    if source.record:
        log_record(run, source.record)
    if not (dataset := source.load_evaluation_splits()).is_simulated:
        log_seen_values(run, extract_seen_values(dataset))


def log_model_artifacts(
    run: Run, evaluated: Forecaster | bytes, refitted: Forecaster | bytes | None = None
) -> list[str]:
    """Store the evaluated model's archive and, if `refitted` is given, log that as an MLflow model.

    Returns:
        A warning if the model cannot be serialized, and otherwise an empty list.
    """

    def serialize(model: Forecaster | bytes) -> bytes:
        return model if isinstance(model, bytes) else serialization.serialize_forecaster(model)

    try:
        evaluated_archive, refitted_archive = serialize(evaluated), serialize(refitted) if refitted else None
    except NotStorableError as error:
        return [f"The model is not logged, because only pickle could store it: {error}. Everything else is kept."]
    if refitted_archive:
        log_model(run, refitted_archive, evaluated_archive)
    else:
        log_weights(run, evaluated_archive)
    return []


def log_evaluation(run: Run, evaluation: EvaluationResult, files: Mapping[str, bytes], summary: Summary) -> None:
    """Log an evaluation's metrics, its artifacts `files`, and the description.

    The metric `objective` is reserved for validation scores, so that a chart of it has no false minimum.
    """
    run.log_headlines(select_headline_metrics(evaluation.metrics))
    test = {TEST_OBJECTIVE if name == "objective" else name: value for name, value in evaluation.metrics.items()}
    run.log_metrics(test | {f"val_{name}": value for name, value in evaluation.validation.items()})
    run.set_tags(evaluation.fit_tags)
    run.log_files(files)
    log_run_description(run, summary)


def log_tables_and_figures(run: Run, tables: Mapping[str, pd.DataFrame], figures: Mapping[str, Figure]) -> None:
    """Store tables as `tables/<name>.csv`, and figures as `figures/<name>.png`."""
    from l96exp.reporting.style import render_figure  # imports Matplotlib

    files = {f"tables/{name}.csv": csv_bytes(table, _CSV_DIGITS) for name, table in tables.items()}
    run.log_files(files | {f"figures/{name}.png": render_figure(figure) for name, figure in figures.items()})
