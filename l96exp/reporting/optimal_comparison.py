"""Searched models beside the optimal filter and the thesis, with each quantity defined alike for all of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from l96exp.evaluation import published
from l96exp.experiments.valid_time_curve import ValidTimeCurve
from l96exp.reporting.study_figures import draw_windows_with_intervals, get_series_style, set_integer_x_axis
from l96exp.reporting.study_tables import build_study_labels, thesis_table
from l96exp.reporting.style import TRUTH_COLOR, WINDOW_LABEL, add_legend, apply_style, create_panels, set_log_scale
from l96exp.reporting.window_choice import is_provisional
from l96exp.studies.sweep import StudyResult, Sweep

OPTIMAL, THESIS = "optimal filter", "thesis (LSTM, no noise)"
_DATA_PARAMETERS = ("data", "system", "n", "forcing", "dt", "noise", "pattern", "steps", "test_steps", "lead")
_WINDOW_COLUMNS = ("t_l_50", "t_l_80", "t_l_95", "recommended_t_l")
_RECOMMENDED_TITLE = "Recommended (optimal filter: 95%)"
_PANELS = (  # the title, and the columns on the x and y axes
    ("For 50% of its own valid time", "s", "t_l_50"),
    ("For 80% of its own valid time", "s", "t_l_80"),
    (_RECOMMENDED_TITLE, "s", "recommended_t_l"),
    ("For 50% of its own valid time", "dimension", "t_l_50"),
    (_RECOMMENDED_TITLE, "dimension", "recommended_t_l"),
    ("Valid time on test data", "s", "optimal_share"),
)


def select_comparable_studies(studies: Sequence[StudyResult], prefixes: Sequence[str] = ()) -> list[StudyResult]:
    """Return the studies that recommend a window on the same data as the first such study, ordered by model.

    Args:
        studies: As `load_studies` returns them, the most recent first.
        prefixes: If there are any, only the studies whose names start with one of them are considered.
    """
    with_window = [item for item in studies if item.name.startswith(tuple(prefixes) or "") and not item.curve().empty]
    comparable = [
        study
        for study in with_window
        if all(study.identity.get(name) == with_window[0].identity.get(name) for name in _DATA_PARAMETERS)
    ]
    return sorted(comparable, key=lambda study: (study.identity["model"], study.identity.get("budget") or 0))


def build_optimal_comparison(studies: Sequence[StudyResult]) -> pd.DataFrame:
    """Return a row for each series and sparsity. The series are the optimal filter, each study, and the thesis.

    `t_l_50`, `t_l_80` and `t_l_95` are the windows with which a series reaches those percentages of its own longest
    valid time, on validation data. Each window has a 90% interval, in `_low` and `_high`. A model's `valid_steps`,
    `valid_time` and `optimal_share` are those of its recommended window on test data.
    """
    optimal_rows, rows = {}, []
    for study, label in zip(studies, build_study_labels(studies)):
        for sweep in study.sweeps:
            keys = {"s": sweep.settings.s, "dimension": sweep.dimension}
            if sweep.optimal:
                metrics = {name.removeprefix("optimal_"): value for name, value in sweep.optimal.items()}
                optimal_rows[sweep.settings.s] = {"series": OPTIMAL, **keys, **metrics, "optimal_share": 1.0}
            if sweep.recommend_window():
                metrics = sweep.test | sweep.compute_metrics() | _compute_fraction_windows(sweep)
                status = {"seeds": sweep.settings.seeds, "provisional": is_provisional(sweep), "study": study.name}
                rows.append({"series": label, **keys, **metrics, **status})
    if published.matches_thesis_system({**studies[0].identity, "noise": 0}):
        thesis = thesis_table().rename(columns={"t_l": "recommended_t_l"}).assign(series=THESIS)
        rows += thesis.to_dict("records")
    windows = [name + suffix for name in _WINDOW_COLUMNS for suffix in ("", "_low", "_high")]
    scores = ["valid_steps", "valid_time", "optimal_share", "seeds", "provisional", "study"]
    return pd.DataFrame(
        [*map(optimal_rows.get, sorted(optimal_rows)), *rows], columns=["series", "s", "dimension", *windows, *scores]
    )


@apply_style
def plot_optimal_comparison(table: pd.DataFrame) -> Figure:
    """Plot the output of `build_optimal_comparison` against the sparsity and against the observed dimension."""
    figure, all_axes = create_panels(len(_PANELS), 3, (3.5, 2.9))
    models = [name for name in table["series"].unique() if name not in (OPTIMAL, THESIS)]
    styles: dict[str, dict[str, Any]] = {name: get_series_style(index) for index, name in enumerate(models)}
    styles[OPTIMAL] = {"color": TRUTH_COLOR, "marker": ".", "linestyle": "--"}
    styles[THESIS] = {"color": TRUTH_COLOR, "marker": "*", "markersize": 8, "linestyle": ""}
    for axes, (title, x, y) in zip(all_axes, _PANELS):
        for name, rows in table.groupby("series", sort=False):
            column = "t_l_95" if (name, y) == (OPTIMAL, "recommended_t_l") else y
            if len(points := rows.dropna(subset=column)):
                draw_windows_with_intervals(axes, points, points[x], name, column, **styles[name])
        axes.set(title=title, ylabel="share of the optimal filter's" if y == "optimal_share" else WINDOW_LABEL)
        set_integer_x_axis(axes, x, is_short=True)
        if log_axes := "x" * (x == "dimension") + "y" * (x == "dimension" or y == "recommended_t_l"):
            set_log_scale(axes, log_axes if axes.has_data() else "")
        else:
            axes.set_ylim(bottom=0)
    add_legend(figure, 6)
    return figure


def _compute_fraction_windows(sweep: Sweep) -> dict[str, float]:
    """Return the model's `t_l_50`, `t_l_80` and `t_l_95` by the optimal filter's method, with blocks as its origins."""
    if not (blocks := sweep.compute_valid_step_blocks()):
        return {}
    curve = ValidTimeCurve(np.array(list(blocks)), np.column_stack(list(blocks.values())), 1.0)
    return {name.removeprefix("optimal_"): value for name, value in curve.summarize().items() if "_t_l_" in name}
