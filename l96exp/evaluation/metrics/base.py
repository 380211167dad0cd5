"""The base classes of long-run and forecast metrics. Lower values are better."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from l96exp.arrays import Array


@dataclass(frozen=True)
class MetricContext:
    """Parameters that a metric may need in addition to the values."""

    lags: int  # maximum lag of the autocorrelation
    entropy_series_count: int  # number of series whose entropy is computed
    cache: MutableMapping[str, float] | None = None  # for expensive statistics of the truth


class Metric:
    """A named score. If `term` is set it enters the objective, and `weight_<term>` overrides `weight`."""

    name: str
    term: str | None = None
    weight: float = 0.25  # the four built-in long-run terms together weigh as much as the forecast term
    version: int | str = 1  # incremented when the values change, so that a study does not mix them


class LongRunMetric(Metric):
    """A comparison of a long, free rollout with the truth. Both are (chunks, steps, channels); truth may hold NaN."""

    def summarize(self, values: Array, context: MetricContext) -> Any:
        """Return the summary statistic of one run. That of the truth is computed only once."""
        return values

    def compute_distance(self, truth: Any, prediction: Any) -> Array:
        """Return the metric between two summaries, (channels,), with NaN for a skipped channel."""
        raise NotImplementedError

    def aggregate_channels(self, by_channel: Array) -> dict[str, float]:
        """Reduce per-channel distances to the logged metrics, which include one called `name`."""
        return {self.name: float(np.nanmean(by_channel)) if not np.isnan(by_channel).all() else np.nan}


class ForecastMetric(Metric):
    """A comparison of short forecasts with the truth."""

    def compute_error(self, truth: Array, forecast: Array) -> float:
        """Return the metric for two arrays (origins, leads, channels), in the units of the data and without NaN."""
        raise NotImplementedError
