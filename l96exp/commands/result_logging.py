"""The last step of a command: logging its result, printing it, and building the `Result`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from l96exp.commands.result import Figures, Result
from l96exp.evaluation.result import EvaluationResult
from l96exp.forecaster import Forecaster
from l96exp.reporting import terminal
from l96exp.reporting.artifacts import build_figures, build_importance_figure
from l96exp.reporting.summary import Summary

if TYPE_CHECKING:
    from l96exp.tracking.runs import Run
    from l96exp.tracking.store import Store


def log_result(
    result: Result,
    summarize: Callable[[str | None], Summary],
    store: Store | None,
    kind: str,
    name: str,
    parameters: Mapping[str, Any],
    tables: Mapping[str, pd.DataFrame],
    log_metrics: Callable[[Run], None] | None = None,
) -> Result:
    """Log and print the result of a command that fits no model.

    Args:
        result: Its metrics and figures.
        summarize: Builds the summary from the run's id, which is None without a store.
        store: The tracking store, or None if tracking is off.
        kind: The run's tag `kind`.
        name: The run's name.
        parameters: The run's parameters.
        tables: The tables to store as CSV files, by name.
        log_metrics: A replacement for logging `result.metrics`, which may log more.

    Returns:
        The result with the run's id and the summary.
    """
    run_id = None
    if store:  # these import MLflow
        from l96exp.tracking.descriptions import log_run_description
        from l96exp.tracking.run_logging import log_tables_and_figures
        from l96exp.tracking.runs import open_run

        with open_run(store, kind, name) as run:
            run.log_params(parameters)
            if log_metrics:
                log_metrics(run)
            else:
                run.log_metrics(result.metrics)
            log_tables_and_figures(run, tables, result.figures)
            log_run_description(run, summarize(run_id := run.id))
    terminal.print_summary(summary := summarize(run_id), store, run_id)
    return replace(result, run_id=run_id, notes=summary.notes, shown=summary.rows)


def build_result(
    run_id: str | None,
    evaluation: EvaluationResult,
    summary: Summary,
    load_model: Callable[[], Forecaster | None],
    compute_importance: Callable[[], pd.DataFrame] | None = None,
) -> Result:
    """Build the result of `train` or `evaluate`. `compute_importance` is called if `evaluation` lacks that table."""
    costly_figures, load_importance = {}, lambda: evaluation.importance
    if compute_importance and evaluation.importance is None:
        load_importance = load_table = functools.cache(compute_importance)
        costly_figures["importance"] = lambda: build_importance_figure(load_table())
    return Result(
        run_id,
        evaluation.metrics,
        validation=evaluation.validation,
        arrays=evaluation.get_arrays(),
        figures=Figures(functools.partial(build_figures, evaluation), costly_figures),
        notes=summary.notes,
        shown=summary.rows,
        load_model=load_model,
        load_importance=load_importance,
    )
