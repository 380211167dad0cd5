"""The pointwise error: the mean absolute difference from the true trajectory."""

import numpy as np

from l96exp.arrays import Array
from l96exp.evaluation.metrics.base import LongRunMetric


class PointwiseError(LongRunMetric):
    """Reported by Wang (2023). It has no term in the objective: on chaotic data a constant beats a perfect model."""

    name = "pointwise_error"

    def compute_distance(self, truth: Array, prediction: Array) -> Array:
        return np.nanmean(np.abs(truth - prediction), axis=(0, 1))


METRIC = PointwiseError()
