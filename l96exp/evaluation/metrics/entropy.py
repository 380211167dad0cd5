"""The relative error of the approximate entropy (Pincus 1991), a measure of the irregularity of a series."""

import math
from collections.abc import Iterable, MutableMapping

import numpy as np

from l96exp.arrays import Array, compute_array_digest, subsample_evenly
from l96exp.evaluation.metrics.base import LongRunMetric, MetricContext
from l96exp.parallel import map_in_threads

_MAX_CHUNK_LENGTH = 50_000  # the cost is quadratic and ranks have 16 bits, so longer series are averaged over chunks


class EntropyError(LongRunMetric):
    """The summary is (chunks, channels), computed for `entropy_series_count` evenly spaced series and NaN elsewhere."""

    name = "approx_entropy_error"
    term = "entropy"

    def summarize(self, values: Array, context: MetricContext) -> Array:
        entropies = np.full((len(values), values.shape[2]), np.nan)
        selected = np.divmod(subsample_evenly(np.arange(entropies.size), context.entropy_series_count), values.shape[2])
        columns = (values[chunk, :, channel] for chunk, channel in zip(*selected))
        entropies[selected] = compute_entropies((column[~np.isnan(column)] for column in columns), context.cache)
        return entropies

    def compute_distance(self, truth: Array, prediction: Array) -> Array:
        errors = np.ma.masked_invalid(np.abs(prediction - truth) / np.maximum(np.abs(truth), 1e-9))
        return errors.mean(axis=0).filled(np.nan)


def compute_entropies(series: Iterable[Array], cache: MutableMapping[str, float] | None = None) -> Array:
    """Return antropy's approximate entropy of each series, with order 2 and the Chebyshev metric."""
    from l96exp.evaluation.metrics.antropy_loader import load_antropy  # imports numba

    entropies = {} if cache is None else cache

    def compute_entropy(values: Array) -> float:
        key = compute_array_digest(values := np.ascontiguousarray(values, dtype=float))
        if (entropy := entropies.get(key)) is None:
            chunks = np.array_split(values, math.ceil(len(values) / _MAX_CHUNK_LENGTH))
            by_chunk = [load_antropy().app_entropy(chunk, order=2, metric="chebyshev") for chunk in chunks]
            entropy = entropies[key] = float(np.mean(by_chunk))
        return entropy

    return np.array(map_in_threads(compute_entropy, series))


METRIC = EntropyError()
