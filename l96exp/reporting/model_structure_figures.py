"""The figures of what a model has learned: its state estimate, and the importance of each channel."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from l96exp.reporting.style import MODEL_COLOR, MUTED_COLOR, add_legend, apply_style, create_panels

_MAX_VARIABLES, _MAX_BARS, _MAX_NAME_LENGTH = 6, 16, 24  # these fit one screen
_INTERVAL_STDS = 1.645  # a normal 90% interval


@apply_style
def plot_state_estimate(states: pd.DataFrame, observations: pd.DataFrame, unit: str) -> Figure:
    """Plot the variables of a state table with their intervals, over the `observations` of the same name and rows."""
    count = states.shape[1] // 2
    indices = range(min(count, _MAX_VARIABLES))
    figure, all_axes = create_panels(len(indices), 1, (8, 1.3), sharex=True)
    for axes, index in zip(all_axes, indices):
        mean, margin = states.iloc[:, index], _INTERVAL_STDS * states.iloc[:, count + index]
        if mean.name in observations:
            axes.plot(observations[mean.name], ".", color=MUTED_COLOR, markersize=3, label="observations")
        axes.fill_between(
            states.index, mean - margin, mean + margin, color=MODEL_COLOR, alpha=0.25, lw=0, label="90% band"
        )
        axes.plot(mean, color=MODEL_COLOR, linewidth=1, label="estimate")
        axes.set_ylabel(str(mean.name)[:_MAX_NAME_LENGTH] + "\n(hidden)" * (mean.name not in observations))
    all_axes[0].set_title("Smoothed state" + f": {len(indices)} of {count} variables" * (len(indices) < count))
    all_axes[-1].set_xlabel(f"time ({unit})")
    add_legend(figure)
    return figure


@apply_style
def plot_importance(importance: pd.DataFrame) -> Figure:
    """Plot the leading rows of `Result.importance` as bars, each labelled with its longest lag."""
    rows = importance.head(_MAX_BARS)
    figure, (axes,) = create_panels(size=(6, 0.8 + 0.24 * len(rows)))
    bars = axes.barh(range(len(rows)), rows["importance"], color=MODEL_COLOR)
    lag_labels = [f"lags up to {lag}" if lag else "future values" for lag in rows["longest_lag"]]
    axes.bar_label(bars, np.where(rows["importance"] > 0, lag_labels, "no effect"), padding=4, fontsize=9)
    axes.set_yticks(range(len(rows)), [name[:_MAX_NAME_LENGTH] for name in rows["channel"]])
    axes.set(xlim=(0, 1.35 * (rows["importance"].max() or 1)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("rise of the validation error (standard deviations)")
    axes.set_title(
        "Permutation importance" + f": {len(rows)} of {len(importance)} channels" * (len(rows) < len(importance))
    )
    return figure
