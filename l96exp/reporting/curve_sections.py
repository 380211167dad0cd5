"""The report sections that compare several sparsities."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from l96exp.evaluation import published
from l96exp.reporting import study_figures, study_tables
from l96exp.reporting.forecast_figures import ERROR_LABEL
from l96exp.reporting.laws import laws_of, verdict
from l96exp.reporting.section import Section
from l96exp.reporting.sweep_figures import HEADINGS_LEGEND, METRIC_HEADINGS
from l96exp.studies.sweep import StudyResult

_SKILL_LABELS = {
    "valid_steps": "valid time (samples)",
    "valid_time": "valid time (Lyapunov times)",
    "ar_valid_time": "the same for linear autoregression",
    "optimal_share": "share of the optimal filter's",
    "forecast_error": "forecast error",
    "ar_forecast_error": "error of linear autoregression",
    "coverage_90": "share in the 90% band",
}
_LAWS_CAPTION = (
    " Each line is a simple law, fitted to the recommended windows. AICc weighs a law's misfit against its number of "
    "parameters, and leave-one-out error is its miss in log t_l on a point that it was not fitted to. Lower is better."
)


def build_curve_sections(study: StudyResult) -> Iterator[Section]:
    """Yield the window against the sparsity and against the number of observed variables."""
    curve, data = study_tables.answers_table(study), study_tables.build_curve_table(study)
    thesis, limits = study_tables.thesis_table(study), study_tables.limit_table(study)
    limits = limits[limits["s"].isin(curve["s"])]
    caption = (
        "See whether the window grows as less is observed. The thin bars are 90% intervals, and the pale ones span the "
        "plateau."
        + " Hollow points are provisional." * bool(curve["provisional"].any())
        + " The information limit bounds recovery of the hidden state, not forecasting." * bool(len(limits))
        + " The stars are the windows of the thesis." * bool(len(thesis))
    )
    figure = partial(study_figures.curve_figure, curve, "s", thesis, limits)
    yield Section("curve", "Window against sparsity", caption, figure, data)
    caption = "The same points against d, the number of variables that the model sees. Sparser data lie to the left."
    figure = partial(study_figures.curve_figure, curve, "dimension", thesis, limits)
    yield Section("dimension", "Window against observed variables", caption, figure, data)


def build_skill_map_section(study: StudyResult) -> Section:
    """Build the map of valid time over window and sparsity, or of forecast error if valid time was not logged."""
    windows, limits = study_tables.windows_table(study), study_tables.limit_table(study)
    complete_columns = windows[windows["diverged"] < 1].dropna(axis=1).columns
    column = next((name for name in ("valid_time", "valid_steps") if name in complete_columns), "forecast_error")
    title, caption = "Valid time", "How long forecasts of validation data hold, for every window tried."
    if column == "forecast_error":
        title = "Forecast error"
        caption = "These fits have not logged their valid time, so this is their forecast error on validation data."
    caption += " Brighter is better: see how far up each column the colour goes on changing."
    caption += " Above the information limit, a window holds enough to fix the hidden state." * bool(len(limits))
    label = ERROR_LABEL if column == "forecast_error" else _SKILL_LABELS[column]
    figure = partial(study_figures.plot_skill_map, windows, column, label, study.curve(), limits)
    data = windows[["s", "t_l", "seeds", column]]
    return Section("skill_map", f"{title} over window and sparsity", caption, figure, data)


def build_law_sections(study: StudyResult) -> Iterator[Section]:
    """Yield the scaling-law fits, and the sensitivity of the curve to the objective and the tolerance."""
    curve = study_tables.answers_table(study)
    caveat = " Some of the windows are provisional, and so is this." * bool(curve["provisional"].any())
    for column, title in (("s", "Is there a law in s?"), ("dimension", "Is there a law in d?")):
        if (laws := laws_of(curve, column)) is not None:
            figure = partial(study_figures.laws_figure, curve, column, laws)
            finding = f"How does the window grow with s? {verdict(laws)}{caveat}" * (column == "s")
            caption = verdict(laws) + caveat + _LAWS_CAPTION * (column == "s")
            yield Section(f"laws_{column}", title, caption, figure, laws, {}, {"The fitted laws": laws}, finding)
        elif column == "s":
            yield Section("laws_s", title, verdict(None))
    table = study_tables.sensitivity_table(study)
    caption = (
        "The same fits, ranked by parts of the objective and with other tolerances. Where the lines differ, the answer "
        "depends on that choice."
    )
    figure = partial(study_figures.sensitivity_figure, table)
    yield Section("sensitivity", "What the answer depends on", caption, figure, table)


def build_test_sections(study: StudyResult) -> Iterator[Section]:
    """Yield the test scores of the recommended models."""
    results, thesis = study_tables.build_results_table(study), study_tables.thesis_table(study)
    thesis = thesis if published.matches_thesis_test(study.identity) else thesis[:0]
    if "forecast_error" not in results:
        return
    names = {"recommended_t_l": "t_l"} | METRIC_HEADINGS | _SKILL_LABELS
    visible = {"Forecasts": results[[name for name in ("s", "recommended_t_l", *_SKILL_LABELS) if name in results]]}
    collapsed, figure, caption = {}, None, "How well each recommended model forecasts data that it has not seen."
    if long_run := [name for name in METRIC_HEADINGS if f"floor_{name}" in results]:
        floors = results[["s", *(f"floor_{name}" for name in long_run)]]
        collapsed["Long-run statistics"] = results[["s", "recommended_t_l", *long_run]]
        collapsed["Their noise floors"] = floors.rename(columns=lambda name: name.removeprefix("floor_"))
        figure = partial(study_figures.plot_long_run_metrics, results, thesis)
        caption = (
            "How far the long-run statistics of each recommended model are from the truth's. A model near the floor "
            f"cannot be told from a perfect one. {HEADINGS_LEGEND}"
        )
    if len(thesis):
        collapsed["The thesis's Table 4.2"] = thesis.drop(columns="dimension")

    def rename_columns(by_heading: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
        return {heading: table.rename(columns=names) for heading, table in by_heading.items()}

    title = "The recommended models on test data"
    thesis_scores = thesis.set_index("s").drop(columns="dimension").add_prefix("thesis_")
    data = results.join(thesis_scores, on="s") if len(thesis) else results
    yield Section("results", title, caption, figure, data, rename_columns(visible), rename_columns(collapsed))
