"""The `evaluate` command."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from l96exp.commands.result import Result
from l96exp.commands.result_logging import build_result
from l96exp.commands.run_names import format_run_name_suffix
from l96exp.config.builders import build_evaluation_config, build_source, open_store, resolve_data_paths
from l96exp.config.command_parameters import Evaluate
from l96exp.data.sources import Source
from l96exp.errors import UserError
from l96exp.evaluation.backtest import Backtest
from l96exp.evaluation.external import score_predictions
from l96exp.evaluation.result import EvaluationResult
from l96exp.experiments.config import EvaluationConfig
from l96exp.experiments.training import add_dynamics, attach_intervals, evaluate_forecaster
from l96exp.outputs import validate_output_path, write_file
from l96exp.paths import resolve_path
from l96exp.reporting import terminal
from l96exp.reporting.artifacts import build_artifacts
from l96exp.reporting.labels import ReportLabels
from l96exp.reporting.model_summary import summarize_model
from l96exp.reporting.summary import Link

if TYPE_CHECKING:
    from l96exp.tracking.store import Store


def run(request: Evaluate) -> Result:
    """Score a logged model, or external predictions. Given parameters override those of the model's run."""
    store = open_store(request)
    if request.predictions is not None and request.run_id is None:
        return _evaluate_predictions(request, build_source(request, store), build_evaluation_config(request), store)
    if store is None:
        raise UserError(
            "evaluate reads a logged model, but track=False opens no store. Omit track, or give predictions."
        )
    # These import MLflow.
    from l96exp.config.evaluation_data import load_evaluation_data
    from l96exp.tracking.cache import open_entropy_cache
    from l96exp.tracking.model_lookup import find_model_run

    explicit_parameters = {name: getattr(request, name) for name in request.model_fields_set}
    if "data" in explicit_parameters:
        explicit_parameters["data"] = resolve_data_paths(request.data)
    model_run = find_model_run(store, request.run_id, explicit_parameters)
    forecaster, seed = model_run.load_evaluated_forecaster(), model_run.settings["seed"]
    merged_request, source, dataset = load_evaluation_data(model_run, forecaster, explicit_parameters)
    config = build_evaluation_config(merged_request)
    if request.predictions is not None:
        return _evaluate_predictions(request, source, config, store)
    data_files = [source.parameters.get("data"), model_run.settings.get("data")]
    export_path = request.export and validate_output_path(request.export, "export", ".npz", input_paths=data_files)
    terminal.print_lines(*dataset.notes)
    evaluator = config.build_evaluator(dataset, "test", open_entropy_cache(store))
    if forecaster.bands is None:
        backtest = Backtest(dataset.validation, [(0, forecaster)])
        forecaster = attach_intervals(forecaster, backtest, dataset, evaluator.leads)
    evaluation = evaluate_forecaster(forecaster, evaluator, seed, config.objective, {})
    add_dynamics(evaluation, forecaster, dataset)
    fit_parameters = {"model": forecaster.model.label, "seed": seed, "t_l": forecaster.window}
    name = f"evaluate {model_run.name}" + (
        f" on {source.name}" if explicit_parameters.keys() & {"data", "system"} else ""
    )
    name += format_run_name_suffix(request)
    result = _report_evaluation(evaluation, source, config, store, name, fit_parameters, model_run.id)
    if export_path:
        write_file(export_path, evaluation.to_npz())
        terminal.print_lines(f"Wrote {export_path}.")
    return replace(result, load_model=lambda: forecaster)


def _evaluate_predictions(request: Evaluate, source: Source, config: EvaluationConfig, store: Store | None) -> Result:
    if request.export:
        raise UserError(f"export={request.export} has no effect with predictions. Omit it.")
    dataset = source.load_evaluation_splits()
    terminal.print_lines(*dataset.notes)
    evaluator = config.build_evaluator(dataset, "test")
    scores = score_predictions(_load_predictions(request.predictions), evaluator)
    scores.metrics |= config.objective.compute_metrics(scores.metrics)
    name = f"evaluate predictions {source.name}{format_run_name_suffix(request)}"
    return _report_evaluation(EvaluationResult.from_scores(scores, evaluator), source, config, store, name, {})


def _report_evaluation(
    evaluation: EvaluationResult,
    source: Source,
    config: EvaluationConfig,
    store: Store | None,
    run_name: str,
    fit_parameters: Mapping[str, Any],
    model_run_id: str | None = None,
) -> Result:
    """Print the summary, and log a run if there is a store."""
    labels, run_id = ReportLabels.from_dataset(source, fit_parameters.get("model", "")), None
    next_step = "To see whether another window does better, run search on the same data."
    window, custom_metrics = fit_parameters.get("t_l"), list(config.custom_weights)
    summary = summarize_model(evaluation, labels, window, source.parameters, custom_metrics, next_step)
    if store:
        from l96exp.tracking.datasets import log_input
        from l96exp.tracking.run_logging import log_evaluation, log_evaluation_parameters
        from l96exp.tracking.runs import open_run

        with open_run(
            store, "evaluate", run_name, {"scored_run": model_run_id} if model_run_id else {}
        ) as tracking_run:
            dataset, run_id = source.load_evaluation_splits(), tracking_run.id
            log_evaluation_parameters(tracking_run, source, config, fit_parameters)
            log_input(tracking_run, dataset, dataset.compute_digest(), "testing")
            links = [Link("The run that trained this model", model_run_id)]
            log_evaluation(tracking_run, evaluation, build_artifacts(evaluation), replace(summary, links=links))
    terminal.print_summary(summary, store, run_id)
    return build_result(run_id, evaluation, summary, lambda: None)


def _load_predictions(predictions: Any) -> Mapping[str, Any]:
    if isinstance(predictions, Mapping):
        return predictions
    try:
        with np.lib.npyio.NpzFile(resolve_path(predictions).open("rb"), own_fid=True, allow_pickle=False) as file:
            return dict(file)
    except (OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"predictions must be an NPZ file or a dict of arrays; got {str(predictions)[:80]!r}: {error}"
        ) from None
