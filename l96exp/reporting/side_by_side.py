"""The comparison of several studies: the window against sparsity and dimension, at each noise level."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from l96exp.reporting.laws import laws_of, select_law, verdict
from l96exp.reporting.study_figures import (
    draw_thesis_points,
    draw_windows_with_intervals,
    get_series_style,
    set_integer_x_axis,
)
from l96exp.reporting.study_tables import (
    build_results_table,
    build_study_labels,
    limit_table,
    thesis_table,
)
from l96exp.reporting.style import MUTED_COLOR, WINDOW_LABEL, add_legend, apply_style, create_panels, set_log_scale
from l96exp.studies.sweep import StudyResult

NO_LAW = "none established"
_SYSTEM_PARAMETERS = ("system", "n", "forcing", "dt", "pattern")  # with the noise, they determine the information limit
_MAX_DIMENSION_TICKS = 8  # more labels overlap


def side_by_side_table(studies: Sequence[StudyResult]) -> pd.DataFrame:
    """Return one row per study and sparsity: the window, its interval, the limit, the study's laws and test scores.

    The limit is that at the noise level of the data, or for noise-free data at the lowest level computed.
    """
    tables = []
    for study, label in zip(studies, build_study_labels(studies, ignored=["noise"])):
        results, limits = build_results_table(study), limit_table(study)
        limits = limits[limits["noise"] == limits["noise"].min()].set_index("s")
        extra_columns = {
            "limit_t_l": results["s"].map(limits["limit"]),
            "limit_noise": results["s"].map(limits["noise"]),
            "thesis_t_l": results["s"].map(thesis_table(study).set_index("s")["t_l"]),
        }
        for column in ("s", "dimension"):
            laws = laws_of(results, column)
            extra_columns |= {f"law_in_{column}": select_law(laws) or NO_LAW, f"law_in_{column}_reason": verdict(laws)}
        keys = {"study": study.name, "label": label, "noise": study.identity.get("noise", 0)}
        split_index = results.columns.get_loc("provisional") + 1
        windows, scores = results.iloc[:, :split_index], results.iloc[:, split_index:]
        blocks = [pd.DataFrame(keys, results.index), windows, pd.DataFrame(extra_columns), scores]
        tables.append(pd.concat(blocks, axis=1))
    return pd.concat(tables, ignore_index=True)


@apply_style
def side_by_side_figure(studies: Sequence[StudyResult], table: pd.DataFrame) -> Figure:
    """Plot `side_by_side_table` with one row of panels per noise level, against `s` (left) and `d` (right)."""
    by_name, labels = {study.name: study for study in studies}, list(table["label"].unique())
    levels = table.groupby("noise")
    figure, all_axes = create_panels(2 * len(levels), 2, (4.1, 2.9), sharey=True, sharex="col")
    for row, (noise, level) in enumerate(levels):
        level_studies = [by_name[name] for name in level["study"].unique()]
        for axes, column in zip(all_axes[2 * row :], ("s", "dimension")):
            for _, points in level.groupby("study", sort=False):
                index = labels.index(label := points["label"].iloc[0])
                offset = (index - (len(labels) - 1) / 2) / len(labels)  # so that the intervals do not overlap
                x = points["s"] + 0.3 * offset if column == "s" else points["dimension"] * np.exp(0.07 * offset)
                draw_windows_with_intervals(axes, points, x, label, **get_series_style(index))
            _draw_limits(axes, level, column, level_studies, labels)
            draw_thesis_points(axes, max(map(thesis_table, level_studies), key=len), column)
        title = f"With noise of {noise:g} standard deviations" if noise else "Without noise"
        all_axes[2 * row].set_title(title, loc="left", fontweight="bold")
        all_axes[2 * row].set_ylabel(WINDOW_LABEL)
        if (limit_noise := level["limit_noise"].max()) > noise:
            note = f"the limit is that at noise {limit_noise:g}"
            all_axes[2 * row + 1].set_title(note, loc="right", color="#555555", fontsize=9.5)
    set_integer_x_axis(all_axes[-2], "s")
    set_integer_x_axis(all_axes[-1], "dimension")
    set_log_scale(all_axes[-1], "xy")
    dimensions = np.unique(table["dimension"])
    all_axes[-1].set_xticks(dimensions if len(dimensions) <= _MAX_DIMENSION_TICKS else dimensions[::-2])
    all_axes[-1].set_xticks([], minor=True)
    add_legend(figure, 6)
    return figure


def _draw_limits(
    axes: Any, level: pd.DataFrame, column: str, studies: Sequence[StudyResult], labels: list[str]
) -> None:
    """Draw the information limit of each system: the first in gray, others in the color of their first study."""
    systems: dict[tuple[object, ...], list[str]] = {}
    for study in studies:
        systems.setdefault(tuple(map(study.identity.get, _SYSTEM_PARAMETERS)), []).append(study.name)
    for system_index, names in enumerate(systems.values()):
        line = level[level["study"].isin(names)].dropna(subset="limit_t_l").drop_duplicates("s")
        if line.empty:
            continue
        style = {"color": MUTED_COLOR, "label": "information limit"}
        if system_index:
            style = {"color": get_series_style(labels.index(line["label"].iloc[0]))["color"]}
        line = line.sort_values("s")
        axes.plot(line[column], line["limit_t_l"], "--" if len(line) > 1 else "_", zorder=1, **style)
