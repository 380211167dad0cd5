"""The figures of the `limit` and `bursts` commands."""

import itertools

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from l96exp.reporting.style import (
    COLORS,
    MARKERS,
    MUTED_COLOR,
    SPARSITY_LABEL,
    WINDOW_LABEL,
    add_legend,
    apply_style,
    create_panels,
    set_log_scale,
)

_SINGLE_PANEL_SIZE, _GRID_PANEL_SIZE = (6, 3.8), (3.6, 3)  # inches


@apply_style
def plot_limit(table: pd.DataFrame) -> Figure:
    """Plot the information limit and its range against s: a panel for each pattern and dt, a line for each noise."""
    cases = table.replace(np.inf, np.nan).groupby(["pattern", "dt"], sort=False)
    figure, all_axes = create_panels(len(cases), 3, _SINGLE_PANEL_SIZE if len(cases) == 1 else _GRID_PANEL_SIZE)
    for axes, ((pattern, dt), case) in zip(all_axes, cases):
        for (noise, line), marker in zip(case.sort_values("s").groupby("noise"), itertools.cycle(MARKERS)):
            errors = [line["limit"] - line["lowest"], line["highest"] - line["limit"]]
            axes.errorbar(line["s"], line["limit"], errors, marker=marker, capsize=2, label=f"noise {noise:g}")
        axes.set(
            xlabel=SPARSITY_LABEL,
            ylabel="samples to recover the state",
            title=f"{pattern}, dt = {dt:g}",
            ylim=(0, None),
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(figure)
    return figure


@apply_style
def plot_optimal_valid_time(curves: pd.DataFrame) -> Figure:
    """Plot valid time against the window for each s, in a panel for each pattern, dt and noise."""
    cases, sparsities = curves.groupby(["pattern", "dt", "noise"], sort=False), np.unique(curves["s"])
    colors = dict(zip(sparsities, colormaps["viridis"](np.linspace(0, 0.85, len(sparsities)))))
    figure, all_axes = create_panels(len(cases), 3, _SINGLE_PANEL_SIZE if len(cases) == 1 else _GRID_PANEL_SIZE)
    for axes, ((pattern, dt, noise), case) in zip(all_axes, cases):
        for s, line in case.groupby("s"):
            axes.plot(line["t_l"], line["valid_time"], color=colors[s], label=f"s = {s}")
            interval = line["valid_time_low"], line["valid_time_high"]
            axes.fill_between(line["t_l"], *interval, color=colors[s], alpha=0.15, linewidth=0)
        title = f"{pattern}, dt = {dt:g}, noise {noise:g}"
        axes.set(xlabel=WINDOW_LABEL, ylabel="valid time (Lyapunov times)", title=title, ylim=(0, None))
        set_log_scale(axes, "x", sparse=True)
    add_legend(figure)
    return figure


@apply_style
def plot_burst_law(errors: pd.DataFrame, exponents: pd.DataFrame) -> Figure:
    """Plot the estimation errors, with the slopes that the law and the parameter count predict."""
    systems, models = errors["system"].unique(), list(errors["model"].unique())
    figure, all_axes = create_panels(2 * len(systems), len(systems), (3.5, 2.9))
    for axes, (varied, system) in zip(all_axes, itertools.product(("window", "samples"), systems)):
        for row in exponents[(exponents["system"] == system) & (exponents["varied"] == varied)].itertuples():
            is_selected = (errors["system"] == system) & (errors["varied"] == varied) & (errors["model"] == row.model)
            groups, index = errors[is_selected].groupby(varied), models.index(row.model)
            mean, style = groups["error"].mean(), {"color": COLORS[index], "linewidth": 1}
            x, root_count = mean.index.to_numpy(), np.sqrt(groups["parameters"].mean())
            axes.errorbar(x, mean, groups["error"].sem(), fmt=MARKERS[index], label=row.model, **style)
            axes.plot(x, mean.iloc[0] * (x / x[0]) ** row.law, ":", **style)
            if varied == "window":
                axes.plot(x, mean.iloc[0] * root_count / root_count.iloc[0], "-", **style)
        xlabel = "window (samples)" if varied == "window" else "training examples"
        axes.set(title=system, xlabel=xlabel, ylabel="estimation error (std. deviations)")
        set_log_scale(axes, "xy")
    all_axes[-1].plot([], ":", color=MUTED_COLOR, label="the law: p/2 and −1/2")
    all_axes[-1].plot([], "-", color=MUTED_COLOR, label="root of the parameter count")
    add_legend(figure, 6)
    return figure
