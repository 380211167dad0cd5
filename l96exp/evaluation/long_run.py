"""Long-run metrics: whether a free rollout reproduces the statistics of the system."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.dataset import Dataset, SplitName
from l96exp.data.windows import Segment
from l96exp.evaluation.metrics.base import LongRunMetric, MetricContext

type Summaries = dict[str, Any]  # by metric name
type Distances = dict[str, Array]  # by metric name, each (channels,)

_MIN_DECORRELATION_TIMES = 70  # of a split; shorter ones give long-run statistics that are mostly sampling noise
_CHUNK_STEPS = 10_000  # length of a validation chunk; the noise floor of the entropy error is then 0.04
_SERIES_COUNT = {True: 48, False: 12}  # by `is_simulated`; the mean of 48 series has a relative error near 10%
_MAX_DRIFT = 0.5  # largest shift of the mean from the training split, in standard deviations
_MAX_MISSING_FRACTION = 0.2  # above it, the autocorrelation and the entropy describe the gaps
_MIN_FLOOR_SEGMENTS = 3  # the first, the middle and the last part of the reference trajectory
# A rollout has diverged if over 5% of its values lie 5% of the range outside it, or any lies 100 ranges outside.
_RANGE_MARGIN, _MAX_OUTSIDE_FRACTION, _BLOWUP_RANGES = 0.05, 0.05, 100
_COLLAPSED_STD = 0.1  # relative to the standard deviation of the truth


class LongRunTruth:
    """The true trajectory of one split, and the noise floors: the scores of independent true data against it.

    The test split is a single chunk. The validation split is divided into chunks that are rolled out as one batch; with
    few series, each chunk is compared with several rollouts.

    Attributes:
        values: The target channels, (chunks, steps, channels).
        rollouts_per_chunk: The number of rollouts per chunk.
        origins: The origin of each rollout, (rollouts_per_chunk * chunks,).
    """

    def __init__(
        self, dataset: Dataset, split_name: SplitName, metrics: Sequence[LongRunMetric], context: MetricContext
    ) -> None:
        segment: Segment = getattr(dataset, split_name)
        self.metrics, self._context, self._targets = metrics, context, dataset.targets
        self._reference = dataset.reference.values
        known_values = np.vstack([self._reference, segment.values])[:, self._targets]
        self.low, self.high = np.fmin.reduce(known_values), np.fmax.reduce(known_values)
        rows, is_validation = segment.find_scored_rows(), split_name == "validation"
        is_chunked = is_validation and not np.isnan(segment.values).any()
        chunk_count = max(1, len(rows) // _CHUNK_STEPS) if is_chunked else 1
        self.steps = len(rows) // chunk_count
        self.values = segment.values[rows[: chunk_count * self.steps].reshape(chunk_count, -1)][..., self._targets]
        series_count = _SERIES_COUNT[dataset.is_simulated]
        self.rollouts_per_chunk = math.ceil(series_count / (chunk_count * len(self._targets))) if is_validation else 1
        offsets = np.arange(self.rollouts_per_chunk)[:, None] * (self.steps // self.rollouts_per_chunk)
        self.origins = rows[(offsets + self.steps * np.arange(chunk_count)).ravel()]

    @functools.cached_property
    def summaries(self) -> Summaries:
        """The summary statistics of the truth."""
        return self.summarize(self.values, cached=True)

    @functools.cached_property
    def floor_distances(self) -> list[Distances]:
        """The distances of several reference segments from the truth. On measured data the segments may overlap."""
        length = self.values.shape[0] * self.steps
        ends = subsample_evenly(
            np.arange(length, len(self._reference) + 1), max(_MIN_FLOOR_SEGMENTS, self.rollouts_per_chunk)
        )
        segments = (self._reference[end - length : end, self._targets].reshape(self.values.shape) for end in ends)
        usable = (segment for segment in segments if _has_all_channels(segment, self._context.lags))
        return [self.compute_distances(self.summarize(segment, cached=True)) for segment in usable]

    @property
    def floors(self) -> dict[str, float]:
        """The noise floor of each metric, as `floor_<name>`."""
        return {f"floor_{name}": value for name, value in self.aggregate_metrics(self.floor_distances).items()}

    def summarize(self, values: Array, cached: bool = False) -> Summaries:
        """Return each metric's summary statistic of `values`, (chunks, steps, channels)."""
        context = self._context if cached else replace(self._context, cache=None)
        return {metric.name: metric.summarize(values, context) for metric in self.metrics}

    def compute_distances(self, run: Summaries) -> Distances:
        """Return each metric's distance between `run` and the truth, per channel."""
        return {
            metric.name: metric.compute_distance(self.summaries[metric.name], run[metric.name])
            for metric in self.metrics
        }

    def aggregate_metrics(self, runs: Iterable[Distances]) -> dict[str, float]:
        """Return the scalar metrics averaged over `runs`, or NaN if there is no run."""
        distances = list(runs) or [{metric.name: np.array([np.nan]) for metric in self.metrics}]
        run_metrics = [
            {k: v for metric in self.metrics for k, v in metric.aggregate_channels(run[metric.name]).items()}
            for run in distances
        ]
        return {name: float(np.mean([run[name] for run in run_metrics])) for name in run_metrics[0]}

    def has_diverged(self, rollout: Array) -> bool:
        """Return whether the rollout is not finite or leaves the range of the true data."""
        span = self.high - self.low
        if not np.isfinite(rollout).all() or (np.abs(rollout - self.low) > _BLOWUP_RANGES * span).any():
            return True
        is_outside = (rollout < self.low - _RANGE_MARGIN * span) | (rollout > self.high + _RANGE_MARGIN * span)
        return bool(is_outside.mean() > _MAX_OUTSIDE_FRACTION)


def _has_all_channels(values: Array, lags: int) -> bool:
    """Return whether each channel of `values` (..., steps, channels) has more values than the maximum lag."""
    return bool((np.isfinite(values).sum(axis=-2) > lags).all())


def has_collapsed(rollout: Array, scale: Array) -> bool:
    """Return whether the second half of any chunk of `rollout` (chunks, steps, channels) is nearly constant."""
    return bool(((rollout[:, rollout.shape[1] // 2 :].std(axis=1) / scale).mean(axis=1) < _COLLAPSED_STD).any())


def get_long_run_skip_reason(dataset: Dataset, split_name: SplitName, mean: Array, scale: Array) -> str | None:
    """Return why long-run metrics are not meaningful on a split, or None if they are."""
    if dataset.is_simulated:
        return None
    segment: Segment = getattr(dataset, split_name)
    scored, origins = segment.values[segment.find_scored_rows()], segment.find_origins(0, 1)
    if len(scored) < (min_rows := _MIN_DECORRELATION_TIMES * dataset.decorrelation_steps):
        return f"the {split_name} split has {len(scored)} rows, and they need {min_rows}"
    if np.median(segment.count_remaining_rows(origins)) < 2 * dataset.lags or len(dataset.reference) < len(scored):
        return "the contiguous segments are too short"
    compared = np.stack([scored, dataset.reference.values[-len(scored) :]])
    if np.isnan(compared).mean(axis=(1, 2)).max() > _MAX_MISSING_FRACTION:
        return "over a fifth of the cells are missing"
    if not _has_all_channels(compared[..., dataset.targets], dataset.lags):
        return "a channel has too few values"
    drift = float((np.abs(np.nanmean(scored, axis=0) - mean) / scale)[dataset.targets].max())
    if drift > _MAX_DRIFT:
        return f"a channel's mean drifts by {drift:.1f} standard deviations between training and {split_name}"
    return None
