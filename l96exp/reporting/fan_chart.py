"""The fan chart: a forecast with its prediction intervals, after the end of its history."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from l96exp.data.windows import count_trailing_valid_rows
from l96exp.forecast_table import SeriesForecast
from l96exp.reporting.style import MODEL_COLOR, TRUTH_COLOR, add_legend, apply_style, create_panels

MAX_PANELS = 12  # six rows of two fit one screen


@apply_style
def plot_fan_chart(forecasts: Sequence[SeriesForecast], history_rows: int) -> Figure:
    """Plot one panel per series and channel, with up to `history_rows` rows of history."""
    all_panels = [(forecast, index) for forecast in forecasts for index in range(len(forecast.names))]
    plotted = all_panels[:MAX_PANELS]
    column_count, panel_width = (1, 7.0) if len(plotted) < 4 else (2, 5.5)
    figure, all_axes = create_panels(len(plotted), column_count, (panel_width, 1.9))
    for axes, (forecast, index) in zip(all_axes, plotted):
        history = forecast.history[-min(count_trailing_valid_rows(forecast.history), history_rows) :, index]
        times = _to_plottable_index(forecast.get_time_index(first=1 - len(history)))
        past, future = times[: len(history)], times[len(history) :]
        if forecast.quantiles is not None:
            for quantile_indices, opacity, label in (([0, -1], 0.2, "90% band"), ([1, -2], 0.35, "50% band")):
                edges = forecast.quantiles[quantile_indices, :, index]
                axes.fill_between(future, *edges, color=MODEL_COLOR, alpha=opacity, linewidth=0, label=label)
        axes.plot(past, history, color=TRUTH_COLOR, label="history")
        axes.plot(future, forecast.point_forecast[:, index], color=MODEL_COLOR, label="forecast")
        axes.set(ylabel=forecast.names[index], title=forecast.series.label or "")
        if isinstance(times, pd.DatetimeIndex):
            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    all_axes[-1].set_xlabel(str(times.name or ""))
    if len(plotted) < len(all_panels):
        figure.suptitle(f"The first {len(plotted)} of {len(all_panels)} forecasts")
    add_legend(figure)
    return figure


def _to_plottable_index(times: pd.Index) -> pd.Index:
    """Convert to naive datetimes or numbers. Other types, such as cftime dates, become row numbers."""
    if isinstance(times, pd.PeriodIndex):
        return times.to_timestamp()
    if isinstance(times, pd.DatetimeIndex):
        return times.tz_localize(None)
    return times if times.dtype.kind in "iuf" else pd.RangeIndex(len(times), name="row")
