"""The Kullback–Leibler divergence of the model's histogram from the truth's."""

import numpy as np

from l96exp.arrays import Array
from l96exp.evaluation.metrics.histogram import HistogramMetric

_EMPTY_BIN_PROBABILITY = 1e-5  # as in Wang (2023)


class KlDivergence(HistogramMetric):
    """In nats, as `scipy.stats.entropy(truth, model)` gives it."""

    name = "kl_divergence"
    term = "kl"

    def compare_histograms(self, true_probabilities: Array, probabilities: Array) -> float:
        from scipy.stats import entropy

        pair = np.array([true_probabilities, probabilities])
        return float(entropy(*np.where(pair == 0, _EMPTY_BIN_PROBABILITY, pair)))


METRIC = KlDivergence()
