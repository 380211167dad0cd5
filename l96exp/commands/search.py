"""`search`: find the window at each sparsity."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from l96exp.commands.result import Figures, Result
from l96exp.config.builders import build_experiment_config, open_store, override_model_parameters
from l96exp.config.command_parameters import LISTS, Search
from l96exp.config.parsing import get_parameter_value
from l96exp.errors import NoResultError, UserError
from l96exp.parameters.groups import SearchParams
from l96exp.reporting import terminal
from l96exp.reporting.artifacts import build_figures
from l96exp.reporting.labels import ReportLabels
from l96exp.reporting.progress_callback import ProgressCallback
from l96exp.reporting.search_summary import summarize_search_result
from l96exp.reporting.window_by_lead import build_lead_table
from l96exp.studies.config import SearchConfig
from l96exp.studies.names import format_search_name
from l96exp.studies.state import SearchResult
from l96exp.studies.storage import StudyStorage
from l96exp.studies.tuning import list_extreme_values, parse_search_space
from l96exp.studies.window_search import WindowSearch, run_searches

if TYPE_CHECKING:
    from l96exp.tracking.store import Store

# The default of `seeds` if all windows share one fit, so that their differences contain no training noise.
_SHARED_FIT_SEEDS = 2


def run(requests: list[Search]) -> Result:
    """Run one search for each combination of the listed parameters other than `s`."""
    store, storage, tracker = open_store(requests[0]), StudyStorage(), None
    with contextlib.ExitStack() as stack:
        if store:  # these import SQLAlchemy and MLflow
            from l96exp.studies.database import DatabaseStorage
            from l96exp.tracking.callback import MlflowCallback

            storage = stack.enter_context(contextlib.closing(DatabaseStorage(requests[0].storage, store.directory)))
            tracker = MlflowCallback(store)
        # A named study keeps its model and that model's parameters, even if their defaults have changed.
        headers = list(storage.read_headers(requests[0].study).values()) if requests[0].study else []
        configs = _build_configs(requests, store, headers[0]["identity"] if headers else {})
        terminal.print_lines(*configs[0].experiment.source.load_evaluation_splits().notes)
        results = run_searches(
            list(map(WindowSearch, configs)), [*filter(None, [tracker]), ProgressCallback()], storage
        )

    run_ids, summaries = tracker.search_run_ids if tracker else {}, {}
    for name in dict.fromkeys(config.name for config in configs):
        group = sorted((result for result in results if result.config.name == name), key=lambda each: each.config.s)
        summaries[name] = summarize_search_result(group[0], [result.sweep for result in group], store is not None)
        terminal.print_summary(summaries[name], store, run_ids.get(name), title=f"Study {name}")
    if failed := ", ".join(result.config.study_name for result in results if result.sweep.select_plateau() is None):
        raise NoResultError(f"Every fit diverged or failed to converge, so there is no recommendation for {failed}.")
    return Result(
        run_ids.get(configs[0].name),
        table=pd.DataFrame(map(_build_table_row, results)),
        tables={"window_by_lead": pd.concat(map(_build_study_lead_table, results), ignore_index=True)},
        notes=list(dict.fromkeys(note for summary in summaries.values() for note in summary.notes)),
        shown=[
            {"study": name if len(summaries) > 1 else None, **row}
            for name, summary in summaries.items()
            for row in summary.rows
        ],
        **(_build_model_fields(results[0]) if len(results) == 1 else {}),
    )


def _build_configs(requests: list[Search], store: Store | None, inherited: Mapping[str, Any]) -> list[SearchConfig]:
    """Build and validate the configuration of every request, before the first fit."""
    varied = [
        name
        for name in LISTS[Search]
        if name != "s" and len({get_parameter_value(request, name) for request in requests}) > 1
    ]
    configs = []
    for request in requests:
        experiment = build_experiment_config(request, store, inherited)
        for name, distribution in parse_search_space(request.tune).items() if request.tune else ():
            if name in request.model_parameters:
                raise UserError(f"{name} is given, and tune is to search it. Leave one of them out.")
            for value in list_extreme_values(distribution):
                override_model_parameters(experiment.model, {name: value})
        search_name = request.study and format_search_name(request.study, experiment, varied)
        options = request.extract_group(SearchParams)
        if experiment.model.fit_ignores_window and "seeds" not in request.model_fields_set:
            options = options.model_copy(update={"seeds": _SHARED_FIT_SEEDS})
        config = SearchConfig.from_experiment(
            experiment, options, search_name, request.study, request.lead, request.min_valid_steps
        )
        configs.append(replace(config, preset=request.preset))
    [((name, s), count)] = Counter((config.name, config.s) for config in configs).most_common(1)
    if count > 1:
        raise UserError(f"{count} of the listed combinations are the same study, {name} at s={s}. List each once.")
    return configs


def _build_table_row(result: SearchResult) -> dict[str, object]:
    sweep = result.sweep
    keys = {"study": result.config.name, "model": result.config.experiment.model.label, "s": sweep.settings.s}
    sizes = {"dimension": sweep.dimension, "fits": len(sweep.trials)}
    return {**keys, **sizes, **sweep.compute_metrics(), **sweep.settings.tuned, **sweep.test, **sweep.optimal}


def _build_study_lead_table(result: SearchResult) -> pd.DataFrame:
    return build_lead_table([result.sweep]).assign(study=result.config.name)


def _build_model_fields(result: SearchResult) -> dict[str, Any]:
    """Return the fields of `Result` that only a search at a single sparsity fills."""
    experiment, model = result.config.experiment, result.final_model
    assert model

    def plot_figures() -> dict[str, Any]:
        from l96exp.reporting.sweep_figures import plot_sweep  # imports Matplotlib

        figures = plot_sweep(result.sweep, ReportLabels.from_dataset(experiment.source, experiment.model.label))
        return figures | (build_figures(model.evaluation) if model.evaluation else {})

    return {
        "metrics": result.sweep.compute_metrics() | result.sweep.optimal,
        "validation": model.validation,
        "arrays": model.evaluation.get_arrays() if model.evaluation else {},
        "figures": Figures(plot_figures),
        "study": result.study,
        "load_model": model.load_model,
        "load_importance": lambda: model.evaluation.importance if model.evaluation else None,
    }
