"""Per-series standardization, which lets one model serve a panel whose series differ greatly in size."""

from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.data.dataset import compute_mean_and_scale
from l96exp.data.windows import Segment

# Heuristics. A pooled fit's coefficient errors scale with the largest series, and swamp a series a tenth of its size.
_MIN_SIZE_RATIO = 10
_MIN_LEVEL_SPREAD = 0.3  # of the pooled standard deviation: a tenth of the variance
_MIN_SERIES_ROWS = 10  # shorter series do not take part in the comparison
# Variance between the series over that between the halves of one: 1 for stationary series, and 4 for random walks.
_MIN_SIZE_PERSISTENCE, _MIN_LEVEL_PERSISTENCE = 25, 2.5
_MIN_RELATIVE_SCALE = 1e-12  # keeps the scale of a constant series positive


@dataclass(frozen=True)
class SeriesScaler:
    """Standardizes a series by its own mean and its mean absolute first difference (the denominator of MASE)."""

    is_scaled: Array  # (n_channels,); the other channels keep the pooled mean and scale
    scale_ratio: Array  # (n_channels,) typical standard deviation of a series over its mean absolute difference
    history_length: int  # rows from which a history's mean and scale are estimated

    @classmethod
    def fit(cls, training: Segment, history_length: int) -> SeriesScaler | None:
        """Return the scaler for `training`, or None if its series are of similar size in every channel."""
        if not (is_scaled := detect_size_differences(training)).any():
            return None
        series = [training.inputs[rows] for rows in find_series(training, _MIN_SERIES_ROWS)]
        ratios = [values.std(axis=0) / (_compute_mean_change(values) + np.finfo(float).tiny) for values in series]
        return cls(is_scaled, np.maximum(np.median(ratios, axis=0), 1), history_length)

    def estimate(self, histories: Array, mean: Array, scale: Array) -> tuple[Array, Array]:
        """Estimate each history's mean and scale.

        Args:
            histories: Shape (n_histories, n_rows, n_channels).
            mean: Pooled mean, shape (n_channels,).
            scale: Pooled standard deviation, shape (n_channels,).

        Returns:
            The means and the scales, each of shape (n_histories, 1, n_channels).
        """
        local_scale = np.maximum(self.scale_ratio * _compute_mean_change(histories), _MIN_RELATIVE_SCALE * scale)
        return (
            np.where(self.is_scaled, histories.mean(axis=1), mean)[:, None],
            np.where(self.is_scaled, local_scale, scale)[:, None],
        )

    def transform(self, segment: Segment, mean: Array, scale: Array) -> Segment:
        """Return `segment` with each series mapped to the pooled `mean` and `scale`."""
        means, scales = np.zeros_like(segment.inputs), np.ones_like(segment.inputs)
        for rows in find_series(segment):
            means[rows], scales[rows] = self.estimate(segment.inputs[None, rows], mean, scale)
        return segment.transform(lambda values: mean + scale * (values - means) / scales)


def find_series(segment: Segment, min_row_count: int = 1) -> list[slice]:
    """Return the rows of each gap-free series in `segment` that has at least `min_row_count` rows."""
    edges = np.flatnonzero(np.diff(~np.isnan(segment.inputs).any(axis=1), prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2) if stop - start >= min_row_count]


def detect_size_differences(segment: Segment) -> Array:
    """Return, for each channel, whether the mean absolute values of its series differ tenfold and persistently."""
    sizes = _average_halves(segment.transform(np.abs))
    with np.errstate(divide="ignore"):
        log_sizes = np.ma.masked_invalid(np.log(sizes))
    is_large = log_sizes.mean(axis=1).ptp(axis=0) > np.log(_MIN_SIZE_RATIO)
    return np.ma.filled(is_large & _is_persistent(log_sizes, _MIN_SIZE_PERSISTENCE), False)


def detect_level_differences(segment: Segment) -> Array:
    """Return, for each channel, whether the means of its series differ materially and persistently."""
    levels = _average_halves(segment)
    is_large = levels.mean(axis=1).std(axis=0) > _MIN_LEVEL_SPREAD * compute_mean_and_scale(segment.values, False)[1]
    return is_large & _is_persistent(levels, _MIN_LEVEL_PERSISTENCE)


def _average_halves(segment: Segment) -> Array:
    """Return the mean of each half of each series, shape (n_series, 2, n_channels); zeros if there is one series."""
    if len(series := find_series(segment, _MIN_SERIES_ROWS)) < 2:
        return np.zeros((1, 2, segment.inputs.shape[1]))
    return np.array([[half.mean(axis=0) for half in np.array_split(segment.inputs[rows], 2)] for rows in series])


def _is_persistent(halves: Array, min_ratio: float) -> Array:
    return halves.mean(axis=1).var(axis=0) > min_ratio * halves.var(axis=1).mean(axis=0)


def _compute_mean_change(values: Array) -> Array:
    return np.abs(np.diff(values, axis=-2)).sum(axis=-2) / max(1, values.shape[-2] - 1)
