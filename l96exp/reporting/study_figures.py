"""The figures of whole studies, drawn from the tables of `study_tables`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from l96exp.reporting.forecast_figures import draw_histograms
from l96exp.reporting.laws import LAWS
from l96exp.reporting.style import (
    ACCENT_COLOR,
    COLORS,
    LINEAR_COLOR,
    MARKERS,
    MODEL_COLOR,
    MUTED_COLOR,
    PANEL_SIZE,
    SPARSITY_LABEL,
    TRUTH_COLOR,
    WINDOW_LABEL,
    add_legend,
    apply_style,
    create_panels,
    set_log_scale,
)
from l96exp.studies.sweep import Sweep

_AXIS_LABELS = {"s": SPARSITY_LABEL, "dimension": "observed variables d"}
_METRIC_LABELS = {
    "kl_divergence": "KL divergence (nats)",
    "hist_diff_mean": "mean histogram difference",
    "approx_entropy_error": "approximate entropy error",
    "acf_error": "autocorrelation error",
}
_DASHES = ("-", "--", "-.", ":")
_REGRET_RANGE = (0.01, 3)  # of the color scale: a fifth of the default tolerance, to a 20-fold error


def set_integer_x_axis(axes: Any, column: str = "s", is_short: bool = False) -> None:
    """Label the x axis as `s` or `dimension`, with integer ticks. `is_short` omits the definition from the label."""
    axes.set_xlabel(_AXIS_LABELS[column].partition(" (")[0] if is_short else _AXIS_LABELS[column])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_windows_with_intervals(
    axes: Any, curve: pd.DataFrame, x: pd.Series, label: str, column: str = "recommended_t_l", **style: Any
) -> None:
    """Draw a column with the intervals in its `_low` and `_high` columns, if any. Provisional points are hollow."""
    values = curve[column]
    low, high = (curve.get(column + suffix, values).fillna(values) for suffix in ("_low", "_high"))
    error_bars = np.maximum([values - low, high - values], 0) if (low < high).any() else None
    axes.errorbar(x, values, error_bars, capsize=2, elinewidth=0.8, label=label, **style)
    if (is_provisional := curve["provisional"].eq(True)).any():
        hollow_style = style | {"linestyle": "", "markerfacecolor": "white", "zorder": 3}
        axes.plot(x[is_provisional], values[is_provisional], **hollow_style)
        axes.plot([], "o", color=TRUTH_COLOR, markerfacecolor="white", label="hollow: provisional")


def draw_limit_lines(axes: Any, limits: pd.DataFrame, column: str = "s", **style: Any) -> None:
    """Draw the information limit at each noise level."""
    for (noise, line), dashes in zip(limits.groupby("noise"), itertools.cycle(_DASHES[1:])):
        line_style = {
            "linestyle": dashes,
            "marker": "_" if len(line) == 1 else "",
            "markersize": 20,
            "color": MUTED_COLOR,
        }
        axes.plot(line[column], line["limit"], **line_style | {"label": f"information limit, noise {noise:g}"} | style)


def draw_thesis_points(axes: Any, thesis: pd.DataFrame, column: str) -> None:
    """Draw the windows of the thesis, if `thesis` has rows."""
    if len(thesis):
        axes.plot(thesis[column], thesis["t_l"], "*", color=TRUTH_COLOR, ms=8, zorder=4, label="thesis (LSTM)")


@apply_style
def curve_figure(curve: pd.DataFrame, column: str, thesis: pd.DataFrame, limits: pd.DataFrame) -> Figure:
    """Plot the recommended window and its plateau against `column` (`s` or `dimension`), with any intervals."""
    figure, (axes,) = create_panels()
    draw_limit_lines(axes, limits, column)
    draw_thesis_points(axes, thesis, column)
    plateau_bounds = curve["plateau_low"], curve["plateau_high"]
    axes.vlines(curve[column], *plateau_bounds, color=MODEL_COLOR, alpha=0.2, linewidth=8, label="plateau")
    if "provisional" in curve:
        draw_windows_with_intervals(axes, curve, curve[column], "recommended", color=MODEL_COLOR, marker="o")
    else:
        axes.plot(curve[column], curve["recommended_t_l"], "o-", color=MODEL_COLOR, label="recommended")
    axes.set_ylabel(WINDOW_LABEL)
    set_integer_x_axis(axes, column)
    set_log_scale(axes, "y")
    add_legend(figure, 2)
    return figure


@apply_style
def laws_figure(curve: pd.DataFrame, column: str, laws: pd.DataFrame) -> Figure:
    """Plot the fitted laws over the recommended windows."""
    figure, (axes,) = create_panels()
    x = np.linspace(curve[column].min(), curve[column].max(), 200)
    for row, dashes in zip(laws.itertuples(), itertools.cycle(_DASHES)):
        windows = np.exp(LAWS[row.law].predict(np.array([row.a, row.b]), x))
        axes.plot(x, windows, dashes, label=f"{row.law} (AICc +{row.AICc - laws['AICc'].min():.1f})")
    axes.plot(curve[column], curve["recommended_t_l"], "o", color=TRUTH_COLOR, label="recommended")
    axes.set(ylabel=WINDOW_LABEL, ylim=(0, 1.4 * curve["recommended_t_l"].max()))
    set_integer_x_axis(axes, column)
    add_legend(figure, 3)
    return figure


@apply_style
def sensitivity_figure(table: pd.DataFrame) -> Figure:
    """Plot the curve under other objectives and under other tolerances."""
    figure, all_axes = create_panels(2, 2, (4.4, 3.5), sharey=True)
    for index, (label, curve) in enumerate(table.groupby("ranked by", sort=False)):
        axes = all_axes[label.startswith("tolerance")]
        style = {"color": COLORS[index], "marker": MARKERS[index], "linestyle": _DASHES[index % 3]}
        axes.plot(curve["s"], curve["recommended_t_l"], label=label, fillstyle="none", **style)
    for axes, title in zip(all_axes, ("By objective", "By tolerance")):
        axes.set(title=title, ylabel=WINDOW_LABEL)
        set_integer_x_axis(axes)
        set_log_scale(axes, "y")
    add_legend(figure, 3)
    return figure


@apply_style
def plot_long_run_metrics(results: pd.DataFrame, thesis: pd.DataFrame) -> Figure:
    """Plot the recommended models' long-run metrics on test data."""
    figure, all_axes = create_panels(len(_METRIC_LABELS), 2, (4.2, 2.8))
    for axes, (name, label) in zip(all_axes, _METRIC_LABELS.items()):
        axes.plot(results["s"], results[name], "o-", color=MODEL_COLOR, label="model")
        axes.plot(results["s"], results[f"floor_{name}"], "_--", color=TRUTH_COLOR, label="noise floor")
        axes.plot(results["s"], results[f"ar_{name}"], "^:", color=LINEAR_COLOR, label="linear autoregression")
        if name in thesis and len(thesis):
            axes.plot(thesis["s"], thesis[name], "*", color=TRUTH_COLOR, ms=8, label="thesis (LSTM)")
        axes.set_ylabel(label)
        set_integer_x_axis(axes)
        axes.set_ylim(bottom=0)
    add_legend(figure)
    return figure


@apply_style
def plot_histograms(sweeps: Sequence[Sweep]) -> Figure:
    """Plot the histogram of each recommended model's first observed variable over that of the truth."""
    histograms = {sweep.settings.s: sweep.histogram for sweep in sweeps if sweep.histogram is not None}
    figure, all_axes = create_panels(len(histograms), 4, (2.3, 2) if len(histograms) > 1 else PANEL_SIZE, sharey=True)
    for axes, (s, bins) in zip(all_axes, histograms.items()):
        draw_histograms(axes, np.append(bins["from"], bins["to"].iloc[-1]), bins["truth"], bins["model"])
        axes.set_title(f"s = {s}" if len(histograms) > 1 else "")
    all_axes[-1].set_xlabel("first observed variable")
    figure.supylabel("fraction of samples")
    add_legend(figure)
    return figure


@apply_style
def heat_map(windows: pd.DataFrame, curve: pd.DataFrame) -> Figure:
    """Plot the adjusted objective above the plateau, over window and sparsity. A diverged window has the highest."""
    excess = (windows["regret"] - windows["plateau_regret"]).fillna(_REGRET_RANGE[1]).clip(lower=_REGRET_RANGE[0])
    figure, axes, mesh = _plot_window_map(windows, excess, curve, "viridis_r", LogNorm(*_REGRET_RANGE))
    figure.colorbar(mesh, label="objective above the plateau", extend="both", format="%g")
    set_log_scale(axes, "y")
    add_legend(figure)
    return figure


@apply_style
def plot_skill_map(windows: pd.DataFrame, column: str, label: str, curve: pd.DataFrame, limits: pd.DataFrame) -> Figure:
    """Plot valid time or forecast error over window and sparsity, with the information limit. Brighter is better."""
    values, is_error = windows[column], column == "forecast_error"
    high = max(values.max(), 1e-9)
    low = max(values.min(), high / 1000)
    norm = LogNorm(low, high) if high > 5 * low else Normalize(values.min(), high)
    figure, axes, mesh = _plot_window_map(windows, values.clip(lower=low), curve, "viridis" + "_r" * is_error, norm)
    draw_limit_lines(axes, limits, color="white", linestyle="-", linewidth=3, label=None)  # an outline, for contrast
    draw_limit_lines(axes, limits, color=TRUTH_COLOR)
    colorbar = figure.colorbar(mesh, label=label)
    if isinstance(norm, LogNorm):
        set_log_scale(colorbar.ax, "y")
    set_log_scale(axes, "y")
    add_legend(figure, 2)
    return figure


def _plot_window_map(
    windows: pd.DataFrame, values: pd.Series, curve: pd.DataFrame, colormap: str, norm: Normalize
) -> tuple[Figure, Any, Any]:
    """Draw one cell per window, extending halfway to its neighbors. Return the figure, the axes and a mesh."""
    figure, (axes,) = create_panels()
    for s, rows in windows.groupby("s"):
        logs = np.log(rows["t_l"].to_numpy())
        edges = np.exp([logs[0] - 0.1, *(logs[1:] + logs[:-1]) / 2, logs[-1] + 0.1])
        cells = values[rows.index].to_numpy()[:, None]
        mesh = axes.pcolormesh([s - 0.46, s + 0.46], edges, cells, cmap=colormap, norm=norm)
    axes.plot(windows["s"], windows["t_l"], ".", color=MUTED_COLOR, markersize=3, label="tried")
    style = {"color": ACCENT_COLOR, "markeredgecolor": "white", "markersize": 7, "zorder": 3}
    axes.plot(curve["s"], curve["recommended_t_l"], "o", label="recommended", **style)
    axes.set_ylabel(WINDOW_LABEL)
    set_integer_x_axis(axes)
    return figure, axes, mesh


@apply_style
def plot_comparison(table: pd.DataFrame) -> Figure:
    """Plot the recommended window and the valid time of each study."""
    figure, (window_axes, skill_axes) = create_panels(2, 2, (4.4, 3.3))
    has_valid_time = "valid_time" in table and table["valid_time"].count() == table["valid_steps"].count()
    column, unit = ("valid_time", "Lyapunov times") if has_valid_time else ("valid_steps", "samples")
    studies = table.groupby("label", sort=False)
    for index, (label, rows) in enumerate(studies):
        shift = 0.4 * (index - (len(studies) - 1) / 2) / len(studies)
        draw_windows_with_intervals(window_axes, rows, rows["s"] + shift, label, **get_series_style(index))
        if column in rows:
            skill_axes.plot(rows["s"], rows[column], **get_series_style(index))
            if index == 0:
                skill_axes.plot(rows["s"], rows[f"ar_{column}"], "_:", color=MUTED_COLOR, label="linear autoregression")
    for axes, label in ((window_axes, WINDOW_LABEL), (skill_axes, f"valid time ({unit})")):
        axes.set_ylabel(label)
        set_integer_x_axis(axes)
        if any(np.nanmax(np.asarray(line.get_ydata(), float), initial=0) > 0 for line in axes.lines):
            set_log_scale(axes, "y")
    add_legend(figure, 3)
    return figure


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and the marker of the study at `index`."""
    cycle, color_index = divmod(index, len(COLORS))
    return {"color": COLORS[color_index], "marker": MARKERS[(index + cycle) % len(MARKERS)]}
