"""The `forecast` command."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from l96exp.commands.result import Figures, Result
from l96exp.config.builders import resolve_data_paths
from l96exp.config.command_parameters import Forecast
from l96exp.data.sources import IN_MEMORY, is_list_of_files
from l96exp.errors import UserError
from l96exp.forecast_table import (
    SeriesForecast,
    build_forecast_request,
    build_forecast_table,
    build_sample_table,
    forecast_each_series,
    move_index_to_columns,
    read_history,
)
from l96exp.forecaster import Forecaster
from l96exp.outputs import validate_output_path, write_file
from l96exp.reporting import terminal
from l96exp.reporting.fan_chart import plot_fan_chart
from l96exp.reporting.labels import ReportLabels, format_data_name
from l96exp.reporting.model_summary import describe_skill, describe_weaknesses
from l96exp.reporting.style import render_figure
from l96exp.reporting.summary import Link, Summary
from l96exp.reporting.tables import csv_bytes
from l96exp.tracking.descriptions import log_run_description
from l96exp.tracking.model_lookup import find_model_run, select_reader_options
from l96exp.tracking.models import ModelRun
from l96exp.tracking.runs import open_run
from l96exp.tracking.store import Store

_CSV_BYTES_PER_VALUE = 96  # the table's copies, and three copies of about 20 characters
_PLOTTED_DECORRELATION_TIMES = 3  # of history


def run(request: Forecast) -> Result:
    """Forecast `data`, by default the model's training file, and write the tables and a fan chart."""
    store, explicit_parameters = Store(), {name: getattr(request, name) for name in request.model_fields_set}
    if "data" in explicit_parameters:
        explicit_parameters["data"] = resolve_data_paths(request.data)
    model_run = find_model_run(store, request.run_id, explicit_parameters)
    training_data = model_run.settings.get("data")
    if request.data is None and training_data in (None, IN_MEMORY):
        origin = "data in memory" if training_data else "a simulation"
        raise UserError(f"This model was trained on {origin}, so there is no file to continue. Give data.")
    history = resolve_data_paths(training_data) if request.data is None else explicit_parameters["data"]
    files = [str(path) for path in history] if is_list_of_files(history) else []
    future = resolve_data_paths(request.future)
    protected = [*files, training_data, *(map(str, future) if is_list_of_files(future) else [])]
    paths = _validate_output_paths(request, protected)

    forecaster, options = model_run.load_forecaster(), select_reader_options(explicit_parameters)
    if request.state_out:
        forecaster.require_dynamics("state_out")
    data = read_history(history, forecaster, options)
    terminal.print_lines(*data.notes)
    prepared = build_forecast_request(forecaster, data, request.horizon, future, options)
    horizon, forecasts = (
        prepared.horizon,
        forecast_each_series(forecaster, prepared, bands=True, seed=0, bytes_per_value=_CSV_BYTES_PER_VALUE),
    )
    tables = {"forecast": build_forecast_table(forecasts, data.series_column)}
    if request.samples:
        tables["samples"] = build_sample_table(
            forecaster, prepared, request.samples, seed=0, bytes_per_value=_CSV_BYTES_PER_VALUE
        )
    if request.state_out:
        tables["state"] = forecaster.smooth_series(data)
    tables = {name: move_index_to_columns(table) for name, table in tables.items()}
    figure = plot_fan_chart(forecasts, max(_PLOTTED_DECORRELATION_TIMES * forecaster.decorrelation_steps, horizon))

    source, label, output_path = ",".join(files) or IN_MEMORY, forecaster.model.label, paths["forecast"]
    labels = ReportLabels(format_data_name(source), label, False, forecaster.time_step)
    summary = _summarize_forecast(model_run, forecaster, forecasts, labels, paths, data.notes)
    name = f"forecast {labels.data} horizon={horizon} to {output_path.name}"
    with open_run(store, "forecast", name, {"model_run": model_run.id}) as tracking_run:
        tracking_run.log_params({"data": source, "horizon": horizon, "model": label, "t_l": forecaster.window})
        contents, chart = {name: csv_bytes(table) for name, table in tables.items()}, render_figure(figure)
        tracking_run.log_files({f"{name}.csv": content for name, content in contents.items()} | {"forecast.png": chart})
        for name, content in contents.items():
            write_file(paths[name], content)
        write_file(output_path.with_suffix(".png"), chart)
        log_run_description(tracking_run, summary)
    terminal.print_summary(summary, store, tracking_run.id)
    notes = [*summary.notes, summary.next_step]
    return Result(tracking_run.id, table=tables["forecast"], figures=Figures(lambda: {"forecast": figure}), notes=notes)


def _validate_output_paths(request: Forecast, protected: list[str | None]) -> dict[str, Path]:
    """Return the path of each table to write: `forecast`, and `samples` and `state` if they are requested."""
    paths = {
        "forecast": validate_output_path(request.out, "out", ".csv", sibling_suffixes=(".png",), input_paths=protected)
    }
    if request.samples:
        samples_path = paths["forecast"].with_stem(f"{paths['forecast'].stem}_samples")
        paths["samples"] = validate_output_path(str(samples_path), "out", ".csv", input_paths=protected)
    if request.state_out:
        if (
            path := validate_output_path(request.state_out, "state_out", ".csv", input_paths=protected)
        ) in paths.values():
            raise UserError(f"state_out must differ from the other outputs; got {request.state_out!r}. Rename it.")
        paths["state"] = path
    return paths


def _summarize_forecast(
    model_run: ModelRun,
    forecaster: Forecaster,
    forecasts: list[SeriesForecast],
    labels: ReportLabels,
    paths: Mapping[str, Path],
    data_notes: Sequence[str],
) -> Summary:
    horizon, record = len(forecasts[0].point_forecast), model_run.record
    test_metrics = record.data.metrics if record.data.tags.get("kind") == "train" else {}
    headline = (
        f"The model {labels.model} has continued {labels.data} by {labels.format_steps(horizon)}, from a window of "
        f"{labels.format_steps(forecaster.window)}."
    )
    notes = [*describe_weaknesses(test_metrics), *(note for forecast in forecasts for note in forecast.notes)]
    if forecaster.model.assumption:
        notes.append(forecaster.model.assumption)
    if forecaster.bands is None:
        notes.append(f"This run's model has no prediction intervals. To get them, train with t_l={forecaster.window}.")
    return Summary(
        " ".join([headline, *describe_skill(test_metrics, labels)]),
        notes,
        f"Wrote {horizon} steps to {paths['forecast']}, and the chart beside it."
        + "".join(f" Wrote the {name} to {path}." for name, path in paths.items() if name != "forecast"),
        data_notes=data_notes,
        links=[Link("The run that trained this model", model_run.id)],
    )
