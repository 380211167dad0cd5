"""The contents of a search's runs: one for the search, one for each sparsity, and one for each fit."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from l96exp.evaluation.comparison import describe_best_baseline
from l96exp.reporting.artifacts import build_artifacts
from l96exp.reporting.labels import ReportLabels
from l96exp.reporting.model_summary import select_headline_metrics
from l96exp.reporting.search_summary import summarize_search_result
from l96exp.reporting.summary import Link
from l96exp.reporting.training_summary import summarize_training
from l96exp.reporting.window_by_lead import build_lead_table
from l96exp.reporting.window_choice import build_window_ranking
from l96exp.studies.config import SearchConfig
from l96exp.studies.fits import FinalOutput, FitOutput, TrialSpec
from l96exp.studies.plateau import WINDOW_PARAMETER
from l96exp.studies.state import SearchResult, SearchState
from l96exp.studies.sweep import FitRecord, Sweep
from l96exp.tracking import tags
from l96exp.tracking.descriptions import log_run_description
from l96exp.tracking.models import DATA_RUN_TAG
from l96exp.tracking.queries import CHARTED_METRICS, find_sparsity_runs, read_sweep
from l96exp.tracking.run_logging import (
    format_run_name,
    log_data,
    log_evaluation,
    log_experiment_config,
    log_model_artifacts,
    log_tables_and_figures,
)
from l96exp.tracking.runs import Run, open_run
from l96exp.tracking.text import escape_markdown

RUNNING_DESCRIPTION = (
    "There is no answer yet. If this search has stopped, the same command continues from its finished fits."
)


def log_sparsity_start(run: Run, search: SearchState) -> None:
    """Log the configuration and the data of the search at one sparsity."""
    config, experiment = search.config, search.config.experiment
    run.set_description(RUNNING_DESCRIPTION, is_final=False)
    run.set_tags({tags.LAG_ONE_TEST_TAG: search.lag_one_test})
    run.log_json(tags.LABELS_TAG, asdict(_build_labels(config)))
    run.log_json(tags.IDENTITY_TAG, config.identity)
    run.log_settings(search.build_sweep().settings.model_dump())
    # Readers ignore the run until it has the parameter `dimension`.
    run.log_params(
        {"s": config.s, "model": experiment.model.label, "seed": experiment.seed, "dimension": config.dimension}
    )
    log_data(run, experiment.source)


def log_fit(parent: Run, search: SearchState, spec: TrialSpec, fit: FitRecord, output: FitOutput) -> str:
    """Log a fit as a child of its sparsity's run, and return the run's id. Even a diverged fit ends as FINISHED."""
    config = search.config
    trials = (trial for trial in search.study.get_trials(deepcopy=False) if not trial.state.is_finished())
    run_tags = {
        tags.PARENT_TAG: parent.id,
        DATA_RUN_TAG: parent.id,
        "optuna_study": config.study_name,
        "optuna_trial": next((trial.number for trial in trials if trial.params.get(WINDOW_PARAMETER) == fit.t_l), ""),
        tags.DESCRIPTION_TAG: _describe_fit(fit, _build_labels(config), output.tags.get("failure")),
    }
    parameters = {"s": config.s, "t_l": fit.t_l, **fit.tuned, "seed": fit.seed}
    name = "diverged: " * bool(fit.metrics["diverged"]) + " ".join(
        f"{key}={value}" for key, value in parameters.items()
    )
    start_time = time.time() - fit.metrics["seconds"]
    with open_run(parent.store, "trial", name, run_tags | output.tags, start_time=start_time) as run:
        log_experiment_config(run, spec.experiment, fit.t_l, draw_offset=fit.seed)
        run.log_json(tags.BLOCKS_TAG, fit.blocks)
        run.log_json(tags.BY_LEAD_TAG, fit.by_lead)
        run.log_json(tags.TUNED_TAG, fit.tuned)
        run.log_curves(output.curves)
        run.log_metrics({**fit.metrics, **{f"val_{key}": fit.metrics[key] for key in CHARTED_METRICS}})
        if output.archive:
            log_model_artifacts(run, output.archive)
    return run.id


def build_final_run_tags(parent: Run, fit: FitRecord) -> dict[str, str]:
    """Return the tags that identify the run in which `fit` is tested."""
    return {"kind": "train", tags.PARENT_TAG: parent.id, "trial_run": str(fit.run_id)}


def log_final_model(parent: Run, search: SearchState, spec: TrialSpec, fit: FitRecord, output: FinalOutput) -> str:
    """Log the tested model as a `train` run under its sparsity's run, and return the run's id."""
    experiment, evaluation = spec.experiment, output.evaluation
    name = f"tested: {format_run_name(experiment, fit.t_l)}"
    with open_run(parent.store, "train", name, build_final_run_tags(parent, fit) | {DATA_RUN_TAG: parent.id}) as run:
        log_experiment_config(run, experiment, fit.t_l, draw_offset=fit.seed)
        run.log_curves(evaluation.curves)
        evaluation.statements += (warnings := log_model_artifacts(run, output.evaluated, output.refitted))
        summary = summarize_training(search.config.experiment, evaluation, fit.t_l, run.id, not warnings)
        role = (
            "recommended window" if search.build_sweep().recommend_window() else "shortest of the equally good windows"
        )
        links = [Link(f"Why this is the {role}", parent.id), Link("The fit that is tested here", fit.run_id)]
        log_evaluation(run, evaluation, build_artifacts(evaluation), replace(summary, links=links))
    return run.id


def log_sparsity_end(run: Run, result: SearchResult) -> None:
    """Log the recommendation at one sparsity, with its figures, its table and its description."""
    from l96exp.reporting.sweep_figures import plot_sweep  # imports Matplotlib

    sweep = result.sweep
    tables = {"windows": build_window_ranking(sweep), "window_by_lead": build_lead_table([sweep])}
    figures = plot_sweep(sweep, _build_labels(result.config))
    log_tables_and_figures(run, {name: table for name, table in tables.items() if len(table)}, figures)
    # With `s` as the step, a chart of these runs is the curve. The UI shows the value at the highest step, so a resumed
    # run that has a higher one keeps it.
    histories = (run.store.client.get_metric_history(run.id, name) for name in ("recommended_t_l", "history_helps"))
    step = max([result.config.s, *(point.step for history in histories for point in history)])
    run.log_headlines(_select_headlines(sweep), step)
    metrics = sweep.compute_metrics()
    if "required_t_l" in run.store.get_run(run.id).data.metrics:  # of an earlier command; a metric cannot be deleted
        metrics.setdefault("required_t_l", math.nan)
    run.log_metrics(metrics, step)
    ranking = tables["windows"].query("diverged < 1")
    run.update_curve("val_objective_by_t_l", dict(zip(ranking["t_l"].tolist(), ranking["adjusted_objective"].tolist())))
    log_run_description(run, summarize_search_result(result, [sweep], is_tracked=True))
    run.final_status = "FINISHED" if sweep.select_plateau() else "FAILED"


def log_search_end(run: Run, results: Sequence[SearchResult]) -> None:
    """Log the curve and the description of a search, including the sparsities that earlier commands searched."""
    current = {result.config.s: result.sweep for result in results}
    records = find_sparsity_runs(run.store, results[0].config.name)
    sweeps = {s: current.get(s) or read_sweep(run.store, record) for s, record in records.items()}
    headlines = {s: _select_headlines(sweep) for s, sweep in sweeps.items()}
    for name in ("recommended_t_l", "valid_steps"):
        run.update_curve(f"{name}_by_s", {s: metrics[name] for s, metrics in headlines.items() if name in metrics})
    run_ids = {s: record.info.run_id for s, record in records.items()}
    is_finished = all(record.info.status in ("FINISHED", "FAILED") for record in records.values())
    log_run_description(run, summarize_search_result(results[0], list(sweeps.values()), True, run_ids, is_finished))
    run.final_status = "FINISHED" if all(sweep.select_plateau() for sweep in current.values()) else "FAILED"


def _build_labels(config: SearchConfig) -> ReportLabels:
    return ReportLabels.from_dataset(config.experiment.source, config.experiment.model.label)


def _select_headlines(sweep: Sweep) -> dict[str, float]:
    selected = sweep.recommend_window()
    return ({"recommended_t_l": selected.recommended} if selected else {}) | select_headline_metrics(sweep.test)


def _describe_fit(fit: FitRecord, labels: ReportLabels, failure: str | None) -> str:
    introduction = f"One fit of a search: the model {labels.model} with a window of {labels.format_steps(fit.t_l)}."
    if failure or fit.metrics["diverged"]:
        cause = failure or "Its rollout left the range of the data."
        return f"**This fit diverged, and counts against its window.** {escape_markdown(f'{cause} {introduction}')}"
    return escape_markdown(
        f"{introduction} All its metrics are on validation data. Its objective, the score that ranks the fits (lower "
        f"is better), is {fit.metrics['objective']:.3f}. {describe_best_baseline(fit.metrics)}"
    )
