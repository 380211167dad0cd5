"""The sections of a report, in reading order. A study of one sparsity has no curve."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from l96exp.models import BUILT_IN, get_model_class
from l96exp.reporting import study_figures, study_tables
from l96exp.reporting.forecast_sections import build_error_section, build_forecast_sections, build_scores_section
from l96exp.reporting.model_summary import suggest_forecast_command
from l96exp.reporting.search_summary import summarize_search
from l96exp.reporting.section import ReportData, Section
from l96exp.reporting.summary import Summary
from l96exp.reporting.sweep_figures import (
    HEADINGS_LEGEND,
    METRIC_HEADINGS,
    marked_table,
    plot_objective,
    plot_window_by_lead,
)
from l96exp.reporting.tables import find_nonempty_columns
from l96exp.reporting.window_by_lead import build_lead_table
from l96exp.reporting.window_choice import build_window_rows, is_provisional
from l96exp.studies.sweep import StudyResult

_MAX_COMPARED_STUDIES = 14  # studies in one figure: seven colors, with two markers each


def summarize_report(report_data: ReportData, sections: Sequence[Section]) -> Summary:
    """Return the search's summary, extended by the sections' findings and the model's assumptions."""
    study, labels = report_data.study, report_data.labels
    summary = summarize_search(study.sweeps, labels, is_finished=study.finished)
    if any(map(is_provisional, study.sweeps)) and study.finished:
        next_step = "For a more reliable answer, run the same search again with more trials."
    else:
        has_one_model = report_data.model_run and len(study.sweeps) == 1
        next_step = suggest_forecast_command(labels, report_data.model_run) if has_one_model else ""
    findings = [section.finding for section in sections if section.finding]
    return replace(summary, remarks=[*summary.remarks, *findings, *_get_assumptions([study])], next_step=next_step)


def build_sections(report_data: ReportData) -> Iterator[Section]:
    """Yield every section for which the finished runs have data."""
    study = report_data.study
    if not any(sweep.in_range() for sweep in study.sweeps):
        return
    build_main_sections = _build_single_sparsity_sections if len(study.sweeps) == 1 else _build_multi_sparsity_sections
    yield from build_main_sections(report_data)
    yield from _build_lead_sections(report_data)
    yield from _build_histogram_sections(study)
    yield _build_windows_section(report_data)
    if len(limits := study_tables.limit_table(study)):
        medians = limits.pivot(index="s", columns="noise", values="limit").add_prefix("noise ").reset_index()
        caption = "The information limit in samples, as the median over starts. Noise is in standard deviations."
        yield Section("limit", "The information limit", caption, None, limits, {"": medians})
    if len(thesis := study_tables.build_thesis_windows_table(study)):
        caption = "The thesis's LSTM at s = 1, one fit for each window, on test data."
        collapsed = {"Its Table 4.1": thesis.rename(columns=METRIC_HEADINGS)}
        yield Section("thesis_windows", "The thesis's windows", caption, None, thesis, collapsed_tables=collapsed)
    yield from _build_comparison_sections(report_data)


def _build_single_sparsity_sections(report_data: ReportData) -> Iterator[Section]:
    yield build_error_section(report_data)
    yield from build_forecast_sections(report_data)
    if report_data.study.sweeps[0].test:
        yield build_scores_section(report_data)


def _build_multi_sparsity_sections(report_data: ReportData) -> Iterator[Section]:
    from l96exp.reporting import curve_sections  # the laws need statsmodels, which is slow to import

    study, has_curve = report_data.study, not report_data.study.curve().empty
    if has_curve:
        yield from curve_sections.build_curve_sections(study)
    yield curve_sections.build_skill_map_section(study)
    if not report_data.labels.is_simulated:
        yield from build_forecast_sections(report_data)
    if has_curve:
        yield from curve_sections.build_law_sections(study)
        yield from curve_sections.build_test_sections(study)
    cells = study_tables.windows_table(study)[["s", "t_l", "adjusted_objective", "regret", "plateau_regret"]]
    caption = (
        "Each column is one sparsity. The brightest cells are the plateau, and darker ones have a higher objective. "
        "The large dot is the shortest window on the plateau that has all its seeds."
    )
    figure = partial(study_figures.heat_map, cells, study.curve())
    yield Section("heat_map", "The objective over window and sparsity", caption, figure, cells)


def _build_lead_sections(report_data: ReportData) -> Iterator[Section]:
    if not (table := build_lead_table(report_data.study.sweeps))["recommended_t_l"].count():
        return
    caption = (
        "How much history a forecast needs, by how far ahead it looks, among the windows tried and on validation data. "
        "The recommended t_l is the shortest window that is as good as the best at that lead alone; there is none "
        "where no window beats persistence and climatology. The required t_l is the shortest whose mean valid time "
        "reaches the lead; there is none where no window does."
    )
    figure = partial(plot_window_by_lead, table, report_data.labels.axis_unit)
    cells = table.rename(columns=lambda name: name.replace("_t_l", " t_l").replace("_error", " error"))
    visible, collapsed = ({"": cells.drop(columns="s")}, {}) if table["s"].nunique() == 1 else ({}, {"By lead": cells})
    yield Section("window_by_lead", "Window against lead", caption, figure, table, visible, collapsed)


def _build_histogram_sections(study: StudyResult) -> Iterator[Section]:
    if bins := {sweep.settings.s: sweep.histogram for sweep in study.sweeps if sweep.histogram is not None}:
        caption = "How often each value occurs in the truth and in a rollout. The line should trace the grey shape."
        data = pd.concat(bins, names=["s"]).reset_index(level=0)
        yield Section("histograms", "Histograms", caption, partial(study_figures.plot_histograms, study.sweeps), data)


def _build_windows_section(report_data: ReportData) -> Section:
    nonempty_sweeps = [sweep for sweep in report_data.study.sweeps if sweep.in_range()]
    caption = (
        "The objective on validation data, adjusted for seed effects; the axis is logarithmic above 0.1. The "
        "recommended window is the shortest filled point on the shaded plateau. Hollow points have too few seeds to "
        "be chosen. Triangles mark diverged fits."
    )
    collapsed = {f"Every metric at s = {sweep.settings.s}": marked_table(sweep) for sweep in nonempty_sweeps}
    rows = build_window_rows(nonempty_sweeps[0])
    visible = {"": pd.DataFrame(rows)[find_nonempty_columns(rows)]} if len(report_data.study.sweeps) == 1 else {}
    if any("KL" in table for table in collapsed.values()):
        caption += f" {HEADINGS_LEGEND}"
    figure = partial(plot_objective, nonempty_sweeps, report_data.labels.axis_unit)
    data = study_tables.windows_table(report_data.study)
    return Section("windows", "Every window tried", caption, figure, data, visible, collapsed)


def _build_comparison_sections(report_data: ReportData) -> Iterator[Section]:
    """Yield the comparison with other studies of the same file or system."""
    study = report_data.study
    compared = [
        other
        for other in (study, *report_data.others)
        if all(other.identity.get(key) == study.identity.get(key) for key in ("data", "system"))
        if not other.curve().empty
    ][:_MAX_COMPARED_STUDIES]
    if study.curve().empty or (len(compared) == 1 and len(study.sweeps) == 1):
        return
    table, title = study_tables.build_comparison_table(compared), "Other studies of the same data"
    sentences = ["Fits with different settings are never pooled.", *_get_assumptions(compared)]
    notes = " " + " ".join(sentences) if len(compared) > 1 else ""
    if len(study.sweeps) == 1:
        names = {"label": "model", "s": "s", "recommended_t_l": "t_l", "forecast_error": "forecast error"}
        names["valid_steps"] = f"valid time ({report_data.labels.unit}s)"
        visible = table[[name for name in names if name in table]].rename(columns=names)
        yield Section("comparison", title, f"This study comes first.{notes}", None, table, {"": visible})
        return
    caption = (
        "The recommended window, and how long its forecasts of test data hold. See how fast that time falls with s."
    )
    title = title if len(compared) > 1 else "How long forecasts hold"
    yield Section("comparison", title, caption + notes, partial(study_figures.plot_comparison, table), table)


def _get_assumptions(studies: Sequence[StudyResult]) -> list[str]:
    model_names = {study_result.identity["model"] for study_result in studies}
    return [text for model in BUILT_IN if model in model_names and (text := get_model_class(model).assumption)]
