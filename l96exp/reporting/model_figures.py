"""The figures of one evaluated model."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.dataset import Dataset
from l96exp.evaluation.metrics.histogram import compute_histograms
from l96exp.evaluation.result import EvaluationResult
from l96exp.models.base import Curves, LossAxes, Traces
from l96exp.reporting.forecast_figures import draw_histograms, plot_error_by_lead
from l96exp.reporting.model_structure_figures import plot_importance, plot_state_estimate
from l96exp.reporting.style import (
    ACCENT_COLOR,
    MODEL_COLOR,
    MUTED_COLOR,
    TRUTH_COLOR,
    WINDOW_LABEL,
    add_legend,
    apply_style,
    create_panels,
    set_log_scale,
)

_MAX_PLOTTED_CHANNELS = 3  # panels in one row of a figure
_MAX_AXIS_LABEL_LENGTH = 34  # characters that fit the height of a loss panel
_MAX_PLOTTED_DEVIATION = 100  # standard deviations; larger values of a diverged rollout are not drawn
_PLOTTED_DECORRELATION_TIMES, _MIN_PORTRAIT_STEPS = 100, 3000  # of an attractor; they bound the density of its lines
_STATE_DECORRELATION_TIMES = 20  # of a state estimate; few enough to show single observations
_MAX_SMOOTH_STEP = 0.3  # standard deviations per step; a rougher series is drawn as points instead of a line


def plot_evaluation(evaluation: EvaluationResult) -> Iterator[tuple[str, Figure]]:
    """Yield the name and the figure of every plot for which `evaluation` has data."""
    scores = evaluation.scores
    if scores.forecasts is not None and scores.origins is not None:
        valid_steps = evaluation.metrics.get("valid_steps")
        yield "error_by_lead", plot_error_by_lead(scores.error_by_lead, valid_steps, *_get_time_axis(evaluation))
        if len(finite_origins := np.flatnonzero(np.isfinite(scores.forecasts).all(axis=(1, 2)))):
            truth = evaluation.truth[scores.origins[finite_origins[0]] :][: scores.forecasts.shape[1]]
            forecast = scores.forecasts[finite_origins[0], : len(truth)]
            yield "forecast", _plot_overlaid_series(evaluation, truth, forecast, "The first test forecast")
            yield "space_time", _plot_hovmoller(evaluation, truth, forecast)
    names = [name for name, curve in evaluation.curves.items() if name.endswith("val_loss") and len(curve) > 1]
    if prefixes := sorted((name.removesuffix("val_loss") for name in names), key=len):
        yield "loss", _plot_loss(evaluation.curves, prefixes, evaluation.loss_axes)
    if evaluation.valid_steps_by_window:
        yield "valid_time_by_window", _plot_window_curve(evaluation)
    yield from ((name, _plot_traces(evaluation, traces)) for name, traces in evaluation.traces.items())
    if dynamics := evaluation.dynamics:
        states = dynamics.states.head(_STATE_DECORRELATION_TIMES * evaluation.decorrelation_steps)
        yield "state", plot_state_estimate(states, dynamics.observations.head(len(states)), evaluation.step_unit)
    if evaluation.importance is not None:
        yield "importance", plot_importance(evaluation.importance)
    if scores.rollout is None:
        return
    truth = evaluation.truth[scores.rollout_origin :][: len(scores.rollout)]
    is_plotted = np.abs(scores.rollout - evaluation.mean) < _MAX_PLOTTED_DEVIATION * evaluation.scale
    model = np.where(is_plotted, scores.rollout, np.nan)
    title = "Free rollout" + (" (diverged)" if scores.autocorrelations is None else "")
    yield "series_full", _plot_stacked_series(evaluation, truth, model, title)
    early = slice(evaluation.lags, 2 * evaluation.lags + 1)
    yield "series_early", _plot_overlaid_series(evaluation, truth[early], model[early], title, offset=evaluation.lags)
    if scores.autocorrelations is not None:
        yield "phase", _plot_phase_portraits(evaluation, truth, model)
        yield "histograms", _plot_histograms(evaluation, truth, model)
        yield "autocorrelation", _plot_autocorrelation(evaluation, *scores.autocorrelations)


@apply_style
def _plot_loss(curves: Curves, prefixes: Sequence[str], loss_axes: Mapping[str, LossAxes]) -> Figure:
    """Plot the training and validation loss of each of `prefixes`, and mark the lowest validation loss."""
    figure, all_axes = create_panels(len(prefixes), 2, (4.6, 3.2))
    for axes, prefix in zip(all_axes, prefixes):
        train, validation = (np.reshape(curves.get(f"{prefix}{split}_loss", []), (-1, 2)) for split in ("train", "val"))
        if len(train):
            axes.plot(*train.T, ".-", color=MODEL_COLOR, label="training")
        axes.plot(*validation.T, ".--", color=ACCENT_COLOR, label="validation")
        best = validation[np.nan_to_num(validation[:, 1], nan=np.inf).argmin()]
        axes.plot(*best, "*", color=TRUTH_COLOR, markersize=11, label="lowest")
        axis_labels = loss_axes.get(prefix, LossAxes())
        axes.set(
            xlabel=textwrap.fill(axis_labels.step, _MAX_AXIS_LABEL_LENGTH),
            ylabel=textwrap.fill(axis_labels.loss, _MAX_AXIS_LABEL_LENGTH),
        )
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if axis_labels.is_logarithmic and np.isfinite(best[1]):
            set_log_scale(axes, "y")
    add_legend(figure)
    return figure


@apply_style
def _plot_window_curve(evaluation: EvaluationResult) -> Figure:
    figure, (axes,) = create_panels()
    step, unit = _get_time_axis(evaluation)
    windows, valid_steps = np.transpose(sorted(evaluation.valid_steps_by_window.items()))
    axes.plot(windows, step * valid_steps, "o-", color=MODEL_COLOR)
    axes.set(xlabel=WINDOW_LABEL, ylabel=f"valid time ({unit})", ylim=(0, None), title="One fit, on validation data")
    set_log_scale(axes, "x")
    return figure


@apply_style
def _plot_traces(evaluation: EvaluationResult, traces: Traces) -> Figure:
    figure, all_axes = create_panels(len(traces.names), 1, (8, 1.4), sharex=True)
    step, unit = _get_time_axis(evaluation)
    times = step * np.arange(len(traces.estimate))
    for index, (axes, name) in enumerate(zip(all_axes, traces.names)):
        if traces.truth is not None:
            axes.plot(times, traces.truth[:, index], color=TRUTH_COLOR, label="truth (unobserved)")
        axes.plot(times, traces.estimate[:, index], "--", color=ACCENT_COLOR, label="reconstructed")
        axes.set_ylabel(name)
    all_axes[0].set_title(traces.title)
    all_axes[-1].set_xlabel(f"time ({unit})")
    add_legend(figure)
    return figure


@apply_style
def plot_attractor(dataset: Dataset) -> Figure:
    """Plot three variables, or a three-dimensional delay embedding of one."""
    series = dataset.training.values[: _PLOTTED_DECORRELATION_TIMES * dataset.decorrelation_steps]
    if dataset.dimension >= 3:
        points, names = series[:, :3].T, list(dataset.channels[:3])
    else:
        lag = 1 if dataset.dimension == 2 else max(1, dataset.decorrelation_steps // 2)
        points = np.array([series[k * lag :][: len(series) - 2 * lag, 0] for k in range(3)])
        names = [f"{dataset.channels[0]}(t + {k * lag * dataset.dt:g})" for k in range(3)]
    figure, (axes,) = create_panels(size=(6, 5), subplot_kw={"projection": "3d"})
    axes.plot(*points, "." if dataset.dimension == 2 else "-", linewidth=0.5, markersize=1)
    axes.set(xlabel=names[0], ylabel=names[1], zlabel=names[2], title=dataset.name)
    axes.set_box_aspect(None, zoom=0.88)
    return figure


def _select_channels(evaluation: EvaluationResult, count: int = _MAX_PLOTTED_CHANNELS) -> Array:
    return subsample_evenly(np.arange(len(evaluation.channels)), count)


def _get_time_axis(evaluation: EvaluationResult) -> tuple[float, str]:
    """Return the length of one step and its unit: Lyapunov times if the exponent is known, and otherwise steps."""
    if evaluation.metrics.get("valid_time"):
        return evaluation.metrics["valid_time"] / evaluation.metrics["valid_steps"], "Lyapunov times"
    return 1, evaluation.step_unit


@apply_style
def _plot_overlaid_series(
    evaluation: EvaluationResult, truth: Array, model: Array, title: str, offset: int = 0
) -> Figure:
    figure, all_axes = create_panels(len(_select_channels(evaluation)), 1, (8, 1.7), sharex=True)
    step, unit = _get_time_axis(evaluation)
    for axes, channel in zip(all_axes, _select_channels(evaluation)):
        for values, style, name in (
            (truth, {"color": TRUTH_COLOR}, "truth"),
            (model, {"color": MODEL_COLOR, "ls": "--"}, "model"),
        ):
            axes.plot(step * (offset + 1 + np.arange(len(values))), values[:, channel], label=name, **style)
        axes.set_ylabel(evaluation.channels[channel])
    all_axes[0].set_title(title)
    all_axes[-1].set_xlabel(f"time ({unit})")
    add_legend(figure)
    return figure


@apply_style
def _plot_stacked_series(evaluation: EvaluationResult, truth: Array, model: Array, title: str) -> Figure:
    figure, all_axes = create_panels(2, 1, (9, 1.8), sharex=True, sharey=True)
    step, unit = _get_time_axis(evaluation)
    for axes, values, color, name in zip(all_axes, (truth, model), (TRUTH_COLOR, MODEL_COLOR), ("Truth", title)):
        axes.plot(step * np.arange(len(values)), values[:, 0], color=color, linewidth=0.4)
        axes.set(ylabel=evaluation.channels[0], title=name)
    all_axes[-1].set_xlabel(f"time ({unit})")
    return figure


@apply_style
def _plot_phase_portraits(evaluation: EvaluationResult, truth: Array, model: Array) -> Figure:
    pair_count = max(1, min(_MAX_PLOTTED_CHANNELS, len(evaluation.channels) - 1))
    figure, all_axes = create_panels(
        2 * pair_count, pair_count if pair_count > 1 else 2, (3, 2.6), sharex="col", sharey="row"
    )
    delay = 1 if evaluation.decorrelation_steps <= 8 else evaluation.decorrelation_steps // 4  # 1 shows a map's graph
    lag = delay if len(evaluation.channels) == 1 else 0
    step_count = max(_MIN_PORTRAIT_STEPS, _PLOTTED_DECORRELATION_TIMES * evaluation.decorrelation_steps)
    is_smooth = np.nanstd(np.diff(truth[:, 0])) < _MAX_SMOOTH_STEP * np.nanstd(truth[:, 0])
    for index, axes in enumerate(all_axes):
        values, color, name = ((truth, TRUTH_COLOR, "truth"), (model, MODEL_COLOR, "model"))[index // pair_count]
        first, values = index % pair_count, values[:step_count]
        second = (first + 1) % len(evaluation.channels)
        points = values[: len(values) - lag, first], values[lag:, second]
        axes.plot(*points, "-" if is_smooth else ".", color=color, linewidth=0.4, markersize=1)
        lag_label = f", {lag} sample{'s' * (lag > 1)} later" if lag else ""
        axes.set(xlabel=evaluation.channels[first], ylabel=evaluation.channels[second] + lag_label, title=name)
    return figure


@apply_style
def _plot_histograms(evaluation: EvaluationResult, truth: Array, model: Array) -> Figure:
    figure, all_axes = create_panels(len(_select_channels(evaluation)), 3, (3.1, 2.6))
    for axes, channel in zip(all_axes, _select_channels(evaluation)):
        draw_histograms(axes, *compute_histograms(truth[:, channel], model[:, channel]))
        axes.set_xlabel(evaluation.channels[channel])
    all_axes[0].set_ylabel("fraction of samples")
    add_legend(figure)
    return figure


@apply_style
def _plot_autocorrelation(evaluation: EvaluationResult, truth: Array, model: Array) -> Figure:
    figure, all_axes = create_panels(len(_select_channels(evaluation)), 3, (3.1, 2.6), sharey=True)
    for axes, channel in zip(all_axes, _select_channels(evaluation)):
        axes.axhline(0, color=MUTED_COLOR, linewidth=0.6)
        axes.plot(truth[:, channel], color=TRUTH_COLOR, label="truth")
        axes.plot(model[:, channel], "--", color=MODEL_COLOR, label="model")
        axes.set(xlabel="lag (samples)", title=evaluation.channels[channel])
    all_axes[0].set_ylabel("autocorrelation")
    add_legend(figure)
    return figure


@apply_style
def _plot_hovmoller(evaluation: EvaluationResult, truth: Array, forecast: Array) -> Figure:
    figure, all_axes = create_panels(3, 1, (8, 1.7 if len(evaluation.channels) > 3 else 1), sharex=True)
    fields = {"Truth": truth - evaluation.mean, "Forecast": forecast - evaluation.mean, "Error": forecast - truth}
    step, unit = _get_time_axis(evaluation)
    extent = (0, step * len(truth), -0.5, len(evaluation.channels) - 0.5)
    style = {"cmap": "RdBu_r", "vmin": -3, "vmax": 3, "aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    ticks = _select_channels(evaluation, 4)
    for axes, (name, field) in zip(all_axes, fields.items()):
        image = axes.imshow((field / evaluation.scale).T, extent=extent, **style)
        axes.set_yticks(ticks, [evaluation.channels[index] for index in ticks])
        axes.set_title(name)
    all_axes[-1].set_xlabel(f"time ahead ({unit})")
    figure.colorbar(image, ax=all_axes, label="standard deviations")
    return figure
