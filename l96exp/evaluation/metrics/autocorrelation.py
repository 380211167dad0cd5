"""The autocorrelation error: the mean absolute difference of the autocorrelations over the lags."""

import numpy as np

from l96exp.arrays import Array
from l96exp.data.timescale import compute_autocorrelation
from l96exp.evaluation.metrics.base import LongRunMetric, MetricContext


class AutocorrelationError(LongRunMetric):
    """The summary is the autocorrelation, (lags + 1, channels), averaged over the chunks."""

    name = "acf_error"
    term = "acf"

    def summarize(self, values: Array, context: MetricContext) -> Array:
        by_chunk = [[_compute_acf(channel, context.lags) for channel in chunk.T] for chunk in values]
        return np.mean(by_chunk, axis=0).T

    def compute_distance(self, truth: Array, prediction: Array) -> Array:
        return np.abs(truth - prediction).mean(axis=0)


def _compute_acf(channel: Array, lags: int) -> Array:
    """Use statsmodels' estimator where it is defined: on a complete, non-constant series."""
    from statsmodels.tsa.stattools import acf

    if np.ptp(channel) > 0:
        return acf(channel, nlags=lags, fft=True)
    return compute_autocorrelation(channel[:, None], lags)[:, 0]


METRIC = AutocorrelationError()
