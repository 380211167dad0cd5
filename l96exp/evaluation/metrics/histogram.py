"""The histogram difference: the total variation distance between two histograms."""

import numpy as np

from l96exp.arrays import Array
from l96exp.evaluation.metrics.base import LongRunMetric, MetricContext

BIN_COUNT = 50  # as in Wang (2023)


def compute_histograms(actual: Array, predicted: Array) -> tuple[Array, Array, Array]:
    """Return the bin edges over the joint range, (BIN_COUNT + 1,), and each series' bin probabilities, (BIN_COUNT,)."""
    actual, predicted = actual[~np.isnan(actual)], predicted[~np.isnan(predicted)]
    low, high = min(actual.min(), predicted.min()), max(actual.max(), predicted.max())
    span = (low, max(high, low + 1e-9 * max(abs(low), 1e-290)))  # constant series need a nonzero bin width
    counts, edges = np.histogram(actual, BIN_COUNT, span)
    return edges, counts / actual.size, np.histogram(predicted, BIN_COUNT, span)[0] / predicted.size


class HistogramMetric(LongRunMetric):
    """A metric that compares each channel's histograms."""

    def summarize(self, values: Array, context: MetricContext) -> Array:
        return values.reshape(-1, values.shape[2]).T

    def compute_distance(self, truth: Array, prediction: Array) -> Array:
        return np.array([self.compare_histograms(*compute_histograms(*pair)[1:]) for pair in zip(truth, prediction)])

    def compare_histograms(self, true_probabilities: Array, probabilities: Array) -> float:
        """Return the metric for one channel."""
        raise NotImplementedError


class HistogramDifference(HistogramMetric):
    """Half the L1 distance of the bin probabilities, logged as the mean, minimum and maximum over the channels."""

    name = "hist_diff_mean"
    term = "hist"

    def compare_histograms(self, true_probabilities: Array, probabilities: Array) -> float:
        return float(np.abs(true_probabilities - probabilities).sum() / 2)

    def aggregate_channels(self, by_channel: Array) -> dict[str, float]:
        return {f"hist_diff_{name}": float(getattr(by_channel, name)()) for name in ("mean", "min", "max")}


METRIC = HistogramDifference()
