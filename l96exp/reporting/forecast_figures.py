"""Figures of forecast quality, shared by runs and reports."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from l96exp.arrays import Array
from l96exp.evaluation.baselines import TITLES
from l96exp.reporting.style import (
    ACCENT_COLOR,
    COLORS,
    LINEAR_COLOR,
    MODEL_COLOR,
    MUTED_COLOR,
    PANEL_SIZE,
    TRUTH_COLOR,
    add_legend,
    apply_style,
    create_panels,
)
from l96exp.valid_time import VALID_ERROR

ERROR_LABEL = "forecast error (standard deviations)"
_MAX_PLOTTED_ERROR = 3.1  # standard deviations; a diverging forecast must not flatten the other curves
_MAX_LABEL_LENGTH = 18  # characters that fit the height of an example's panel
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "model": {"color": MODEL_COLOR, "linestyle": "-", "linewidth": 1.8, "zorder": 3},
    "ar": {"color": LINEAR_COLOR, "linestyle": "--"},
    "persistence": {"color": ACCENT_COLOR, "linestyle": "-."},
    "climatology": {"color": MUTED_COLOR, "linestyle": "-"},
    "seasonal": {"color": COLORS[3], "linestyle": "--"},
    "analogue": {"color": COLORS[4], "linestyle": (0, (1, 1))},
}


def get_line_style(name: str) -> dict[str, Any]:
    """Return the Matplotlib line properties of the model or of a baseline."""
    return _LINE_STYLES.get(name, {"color": MUTED_COLOR, "linestyle": ":"})


def draw_histograms(axes: Any, edges: Array, true_probabilities: Array, model_probabilities: Array) -> None:
    """Draw the model's histogram as a line over that of the truth."""
    axes.stairs(true_probabilities, edges, fill=True, color="#CCCCCC", label="truth")
    axes.stairs(model_probabilities, edges, color=MODEL_COLOR, linewidth=1.3, label="model")


@apply_style
def plot_error_by_lead(errors: Mapping[str, Array], valid_steps: float | None, step: float, unit: str) -> Figure:
    """Plot the mean error of the model and of each baseline against lead time. `step` is one lead, in `unit`."""
    figure, (axes,) = create_panels()
    for name, by_lead in errors.items():
        axes.plot(step * np.arange(1, len(by_lead) + 1), by_lead, label=TITLES.get(name, name), **get_line_style(name))
    axes.axhline(VALID_ERROR, color=TRUTH_COLOR, linestyle=":", linewidth=0.8, label="valid-time threshold")
    if valid_steps:
        valid_time = step * valid_steps
        axes.plot(valid_time, VALID_ERROR, "v", color=TRUTH_COLOR, zorder=4, label=f"valid time: {valid_time:.3g}")
    axes.set(xlabel=f"time ahead ({unit})", ylabel=ERROR_LABEL, ylim=(0, min(axes.get_ylim()[1], _MAX_PLOTTED_ERROR)))
    add_legend(figure, 3)
    return figure


@apply_style
def plot_example_forecasts(examples: pd.DataFrame, unit: str) -> Figure:
    """Plot each example forecast over the truth, one panel each."""
    groups = examples.groupby("example")
    figure, all_axes = create_panels(len(groups), 1, (PANEL_SIZE[0], 1.5), sharex=True)
    for axes, (_, rows) in zip(all_axes, groups):
        axes.axvline(0, color=MUTED_COLOR, linewidth=0.6)
        axes.plot(rows["lead"], rows["truth"], color=TRUTH_COLOR, linewidth=1, label="truth")
        axes.plot(rows["lead"], rows["forecast"], "--", color=MODEL_COLOR, label="forecast")
        axes.set_ylabel(str(rows["channel"].iloc[0])[:_MAX_LABEL_LENGTH])
    all_axes[-1].set_xlabel(f"time ahead ({unit})")
    add_legend(figure)
    return figure
