"""The report sections on the forecasts at one sparsity."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from l96exp.evaluation.comparison import format_leads, get_baseline_errors
from l96exp.reporting.forecast_figures import plot_error_by_lead, plot_example_forecasts
from l96exp.reporting.model_summary import build_score_rows
from l96exp.reporting.model_tables import ERROR_FILE, EXAMPLES_FILE
from l96exp.reporting.section import ReportData, Section
from l96exp.reporting.study_tables import windows_table
from l96exp.reporting.sweep_figures import plot_error_by_window


def build_error_section(report_data: ReportData) -> Section:
    """Build the validation forecast error against the window, for a study of one sparsity."""
    windows = windows_table(report_data.study)
    data = windows[["t_l", "seeds", *(name for name in windows if name.endswith("forecast_error"))]]
    caption = (
        "The forecast error on validation data, for each window tried. Look for where the blue line stops falling, and "
        "for whether it gets below the horizontal lines of the baselines. Hollow points lack seeds."
    )
    draw = partial(plot_error_by_window, report_data.study.sweeps[0], report_data.labels.axis_unit)
    return Section("error_by_window", "Does a longer window help?", caption, draw, data)


def build_forecast_sections(report_data: ReportData) -> Iterator[Section]:
    """Yield the test forecasts of the first sparsity's model, against the truth and against the baselines."""
    sweep, unit, tables = report_data.study.sweeps[0], report_data.labels.axis_unit, report_data.model_tables
    if not sweep.test:
        return
    suffix = f" at s = {sweep.settings.s}" if len(report_data.study.sweeps) > 1 else ""
    if (examples := tables.get(EXAMPLES_FILE)) is not None:
        caption = (
            "Forecasts from the start, the middle and the end of the test data, which the model had not seen. Each "
            "begins at 0. See for how long the dashed line follows the truth."
        )
        draw = partial(plot_example_forecasts, examples, unit)
        yield Section("forecasts", f"Forecasts against the truth{suffix}", caption, draw, examples)
    if (by_lead := tables.get(ERROR_FILE)) is not None:
        errors = {name: column.to_numpy() for name, column in by_lead.drop(columns="lead").items()}
        mean_errors = {"the model": sweep.test["forecast_error"]} | get_baseline_errors(sweep.test)
        ranking = sorted(mean_errors.items(), key=lambda item: item[1])
        caption = (
            "The mean error on test data, by how far ahead the forecast looks. The model is of use wherever its line "
            "lies below those of all baselines. The triangle marks its mean valid time."
        )
        plot_errors = partial(plot_error_by_lead, errors, sweep.test.get("valid_steps"), 1, unit)
        table = pd.DataFrame(ranking, columns=["forecast", f"mean error over {format_leads(sweep.test)}"])
        yield Section("baselines", f"Against the baselines{suffix}", caption, plot_errors, by_lead)
        caption = "The mean over all test origins. The curves above use only the origins that allow the full horizon."
        yield Section("baseline_errors", f"Ranking by forecast error{suffix}", caption, None, table, {"": table})


def build_scores_section(report_data: ReportData) -> Section:
    """Build the table of all test scores, for a study of one sparsity."""
    sweep = report_data.study.sweeps[0]
    parameters = {**report_data.study.identity, "s": sweep.settings.s}
    rows = pd.DataFrame(build_score_rows(sweep.test, report_data.labels, parameters, list(sweep.settings.own_weights)))
    caption = 'The tested model on test data. "Linear AR" is the baseline of linear autoregression.'
    data = pd.DataFrame(
        [{"s": sweep.settings.s, "dimension": sweep.dimension, **sweep.compute_metrics(), **sweep.test}]
    )
    return Section("results", "All scores", caption, None, data, {"": rows.dropna(axis=1, how="all")})
