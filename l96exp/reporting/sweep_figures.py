"""The figures and the table of the windows tried at one sparsity."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from l96exp.evaluation.baselines import TITLES
from l96exp.reporting.forecast_figures import ERROR_LABEL, get_line_style
from l96exp.reporting.labels import ReportLabels
from l96exp.reporting.style import (
    ACCENT_COLOR,
    MARKERS,
    MODEL_COLOR,
    MUTED_COLOR,
    PANEL_SIZE,
    TRUTH_COLOR,
    add_legend,
    apply_style,
    create_panels,
    set_log_scale,
)
from l96exp.reporting.window_by_lead import build_lead_table
from l96exp.reporting.window_choice import build_window_ranking
from l96exp.studies.plateau import Objectives
from l96exp.studies.sweep import Sweep

METRIC_HEADINGS = {
    "adjusted_objective": "adjusted objective",
    "forecast_error": "forecast error",
    "pointwise_error": "pointwise error",
    "kl_divergence": "KL",
    "hist_diff_mean": "HD mean",
    "hist_diff_min": "HD min",
    "hist_diff_max": "HD max",
    "approx_entropy_error": "ApEn error",
    "acf_error": "ACF error",
}
HEADINGS_LEGEND = (
    'In the tables, "KL" (Kullback-Leibler divergence) and "HD" (histogram difference) compare histograms, "ApEn" is '
    'approximate entropy, a measure of irregularity, and "ACF" is the autocorrelation.'
)
_LINEAR_REGRET = 0.1  # twice the default tolerance; the axis of the regret is logarithmic beyond it
_REGRET_TICKS = (-0.1, 0, 0.05, 0.1, 0.3, 1, 3, 10)
_RANK_SUFFIXES = (" (1st)", " (2nd)")


def plot_sweep(sweep: Sweep, labels: ReportLabels) -> dict[str, Figure]:
    """Return the figures of the objective against the window, of the table of windows, and of the window by lead."""
    figures = {"objective": plot_objective([sweep], labels.axis_unit), "windows": _plot_table(marked_table(sweep))}
    if (by_lead := build_lead_table([sweep]))["recommended_t_l"].count():
        figures["window_by_lead"] = plot_window_by_lead(by_lead, labels.axis_unit)
    return figures


def marked_table(sweep: Sweep) -> pd.DataFrame:
    """Return one row of text per window tried, followed by the noise floors.

    Each metric's best and second best values among the eligible windows are marked.
    """
    means = build_window_ranking(sweep)
    table = pd.DataFrame({"t_l": means["t_l"].astype(str), "seeds": means["seeds"].astype(str)})
    table["status"] = [
        "diverged" if row.diverged else "few seeds" if not row.is_eligible else "plateau" if row.on_plateau else ""
        for row in means.itertuples()
    ]
    if recommendation := sweep.recommend_window():
        table.loc[means["t_l"] == recommendation.recommended, "status"] = "recommended"
    floors = dict.fromkeys(table, "") | {"t_l": "floor"}
    for name in (name for name in METRIC_HEADINGS if name in means):
        ranks = means[name].where(means["is_eligible"]).rank(method="min")
        marks = ranks.map(dict(enumerate(_RANK_SUFFIXES, 1))).fillna("")
        table[METRIC_HEADINGS[name]] = [f"{v:.4f}{mark}" if pd.notna(v) else "" for v, mark in zip(means[name], marks)]
        floors[METRIC_HEADINGS[name]] = f"{means[f'floor_{name}'].mean():.4f}" if f"floor_{name}" in means else ""
    return pd.concat([table, pd.DataFrame([floors])]) if "floor_acf_error" in means else table


@apply_style
def _plot_table(table: pd.DataFrame) -> Figure:
    """Render a `marked_table` as a figure."""
    figure, (axes,) = create_panels(size=(1.0 * len(table.columns), 0.22 * len(table)))
    artist = axes.table(
        table.to_numpy(), colLabels=list(table), bbox=(0, 0, 1, 1), edges="horizontal", cellLoc="left", colLoc="left"
    )
    artist.auto_set_font_size(False)
    artist.auto_set_column_width(range(len(table.columns)))
    for cell in artist.get_celld().values():
        text = cell.get_text()
        is_best, is_ranked = text.get_text().endswith(_RANK_SUFFIXES[0]), text.get_text().endswith(_RANK_SUFFIXES)
        text.set(fontsize=8, fontweight="bold" if is_best else "normal", color=MODEL_COLOR if is_ranked else "black")
        cell.set(linewidth=0.3, edgecolor=MUTED_COLOR)
    axes.set_axis_off()
    return figure


@apply_style
def plot_objective(sweeps: Sequence[Sweep], unit: str = "samples") -> Figure:
    """Plot the objective above the best window's against the window, one panel per sweep."""
    figure, all_axes = create_panels(
        len(sweeps), 3 if len(sweeps) > 4 else 2, PANEL_SIZE if len(sweeps) == 1 else (3, 2.2)
    )
    for axes, sweep in zip(all_axes, sweeps):
        table, recommendation = build_window_ranking(sweep), sweep.recommend_window()
        objectives, fits = sweep.compute_objectives(), sweep.in_range()
        non_diverged = table.dropna(subset="regret")
        _draw_fits(axes, objectives, non_diverged.set_index("t_l")["regret"])
        _draw_window_curve(axes, non_diverged, "regret")
        if diverged := [fit.t_l for fit in fits if fit.metrics["diverged"]]:  # at the top edge, to keep the y scale
            style = {"transform": axes.get_xaxis_transform(), "clip_on": False, "color": ACCENT_COLOR}
            axes.plot(diverged, [1] * len(diverged), "^", label="diverged", **style)
        if recommendation:
            axes.axhspan(0, table["plateau_regret"][0], color=MODEL_COLOR, alpha=0.15, linewidth=0, label="plateau")
            axes.axvline(recommendation.recommended, color=ACCENT_COLOR, linestyle=":", label="recommended")
        axes.set_title(f"s = {sweep.settings.s}" if len(sweeps) > 1 else "")
        set_log_scale(axes, "x", sparse=len(sweeps) > 1)
        axes.set_yscale("symlog", linthresh=_LINEAR_REGRET)
        axes.margins(y=0.1)
        axes.yaxis.set(major_locator=FixedLocator(_REGRET_TICKS), minor_locator=NullLocator(), major_formatter="{x:g}")
    all_axes[-1].set_xlabel(f"window t_l ({unit})")
    figure.supylabel("objective above the best window's")
    add_legend(figure, 5)
    return figure


@apply_style
def plot_error_by_window(sweep: Sweep, unit: str) -> Figure:
    """Plot the validation forecast error against the window, with a horizontal line per baseline."""
    figure, (axes,) = create_panels()
    table = build_window_ranking(sweep)
    _draw_window_curve(axes, table, "forecast_error")
    for name, title in TITLES.items():
        if f"{name}_forecast_error" in table:
            axes.axhline(table[f"{name}_forecast_error"].mean(), label=title, **get_line_style(name))
    if recommendation := sweep.recommend_window():
        axes.axvline(recommendation.recommended, color=TRUTH_COLOR, linestyle=":", label="recommended")
    axes.set(xlabel=f"window t_l ({unit})", ylabel=ERROR_LABEL, ylim=(0, None))
    set_log_scale(axes, "x")
    add_legend(figure, 3)
    return figure


@apply_style
def plot_window_by_lead(table: pd.DataFrame, unit: str) -> Figure:
    """Plot the windows of `build_lead_table` against the lead, with a line for each sparsity."""
    titles = {"recommended_t_l": "For the error at that lead", "required_t_l": "To stay valid up to that lead"}
    columns = [name for name in titles if table[name].count()]
    figure, all_axes = create_panels(len(columns), 2, (4.4, 3.3), sharex=True, sharey=True)
    groups = table.groupby("s")
    colors = colormaps["viridis"](np.linspace(0, 0.85, len(groups))) if len(groups) > 1 else [MODEL_COLOR]
    for axes, column in zip(all_axes, columns):
        for (s, rows), color, marker in zip(groups, colors, itertools.cycle(MARKERS)):
            axes.plot(rows["lead"], rows[column], color=color, marker=marker, fillstyle="none", label=f"s = {s}")
        axes.set(title=titles[column], xlabel=f"lead ({unit})", ylabel=f"window t_l ({unit})")
        axes.update_datalim([(1, 1), (2, 2)])  # so that a constant window has two ticks
    for axes in all_axes:
        set_log_scale(axes, "xy")
    if len(groups) > 1:
        add_legend(figure, 8)
    return figure


def _draw_fits(axes: Any, objectives: Objectives, regrets: pd.Series) -> None:
    """Draw the fits of the windows in `regrets`, without the effects of their seeds."""
    rows = [(window, seed, value) for window in regrets.index for seed, value in objectives[window].items()]
    fits = pd.DataFrame(rows, columns=["t_l", "seed", "objective"], dtype=float)
    offsets = (fits["objective"] - fits["t_l"].map(regrets)).groupby(fits["seed"]).transform("median")
    axes.plot(fits["t_l"], fits["objective"] - offsets, ".", color=MUTED_COLOR, markersize=3, label="one fit")


def _draw_window_curve(axes: Any, table: pd.DataFrame, column: str) -> None:
    """Draw one column of `build_window_ranking` against the window. Windows with too few seeds are hollow."""
    axes.plot(table["t_l"], table[column], color=MODEL_COLOR, linewidth=1)
    for is_eligible, rows in table.groupby("is_eligible"):
        face_color, label = (MODEL_COLOR, "model, all seeds") if is_eligible else ("white", "model, too few seeds")
        axes.plot(rows["t_l"], rows[column], "o", color=MODEL_COLOR, markerfacecolor=face_color, zorder=3, label=label)
