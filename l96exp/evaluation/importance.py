"""Permutation importance (Breiman 2001) of each channel and of its lags, on validation data.

A channel's history is replaced by its history at another origin, which keeps its distribution and removes its
information. The model is not fitted again, so of two redundant channels it shows the one that the model reads.
"""

import bisect
import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.windows import Segment
from l96exp.evaluation.backtest import Backtest
from l96exp.models.base import compute_forecast_errors

_MAX_ORIGINS, _MAX_LEADS = 200, 3  # bound the cost; a lag that matters shows at the first leads
_LAG_GROWTH = 3
_BLOCK_COUNT = 20  # of consecutive origins, whose means are treated as independent
_SIGNIFICANCE = 0.01  # family-wise over the channels, by Bonferroni's correction
_MIN_RELATIVE_RISE = 0.02  # heuristic: a smaller rise of the error is negligible, however significant
_MIN_LAG_SHARE = 0.01  # heuristic: older lags matter if they have this fraction of their channel's importance


@dataclass(frozen=True)
class _PermutedSegment(Segment):
    """A segment in which the lags of `channel` from `min_lag` on are those of a donor origin. Lag 0 is the future."""

    channel: int = 0
    min_lag: int = 0
    donors: dict[int, int] = field(default_factory=dict)  # by origin

    def get_inputs(self, origins: Array, length: int) -> Array:
        inputs, lags = super().get_inputs(origins, length), np.arange(length, max(self.min_lag, 1) - 1, -1)
        inputs[:, : len(lags), self.channel] = self.inputs[self._get_donors(origins)[:, None] - lags, self.channel]
        return inputs

    def get_future_inputs(self, origins: Array, length: int, channels: Sequence[int]) -> Array | None:
        future = super().get_future_inputs(origins, length, channels)
        if future is None or self.min_lag:
            return future
        donated = super().get_future_inputs(self._get_donors(origins), length, channels)
        assert donated is not None
        return np.where(np.equal(channels, self.channel), donated, future)

    def _get_donors(self, origins: Array) -> Array:
        return np.array([self.donors[origin] for origin in origins.tolist()])


def compute_importance(backtest: Backtest, origins: Array, lead_count: int) -> pd.DataFrame:
    """Measure how much each channel matters to a model, and how far back.

    The error is that of the target channels in standard deviations, over the first leads, with weight 1/k at lead k.

    Args:
        backtest: The model on the validation split.
        origins: Forecast origins of that split, in ascending order.
        lead_count: The number of scored leads.

    Returns:
        A row for each channel, the most important first. `importance` is the rise of the error without the channel,
        and `longest_lag` the oldest row that matters, where 1 is the newest. Both are 0 if the rise is not significant.
    """
    forecaster, segment = backtest.forecaster, backtest.segment
    origins, lead_count = subsample_evenly(origins, _MAX_ORIGINS), min(lead_count, _MAX_LEADS)
    targets = segment.get_padded_targets(origins, lead_count)[..., forecaster.targets]
    donors = dict(zip(origins.tolist(), np.random.default_rng(0).permutation(origins).tolist()))
    block_count = min(_BLOCK_COUNT, len(origins))
    critical_value = stdtrit(max(1, block_count - 1), 1 - _SIGNIFICANCE / len(forecaster.channels))

    def compute_block_errors(inputs: Segment) -> Array:
        permuted = copy.copy(backtest)
        permuted.segment = inputs
        forecasts = permuted.predict(origins, lead_count)[..., forecaster.targets]
        errors = compute_forecast_errors(forecasts, targets, forecaster.scale[forecaster.targets])
        weighted = np.average(errors, axis=1, weights=1 / np.arange(1, lead_count + 1))
        return np.array([block.mean() for block in np.array_split(weighted, block_count)])

    def measure_rise(channel: int, min_lag: int) -> float:
        permuted = _PermutedSegment(segment.values, segment.inputs, segment.context, channel, min_lag, donors)
        rises = compute_block_errors(permuted) - base_errors
        standard_error = rises.std() / np.sqrt(max(1, block_count - 1))
        threshold = max(critical_value * standard_error, _MIN_RELATIVE_RISE * base_errors.mean())
        return float(rises.mean()) if rises.mean() > threshold else 0.0

    def measure_channel(channel: int) -> tuple[str, float, int]:
        importance, bound = measure_rise(channel, 0), 1

        def is_irrelevant(min_lag: int) -> bool:
            return min_lag > forecaster.window or measure_rise(channel, min_lag) <= _MIN_LAG_SHARE * importance

        while importance and not is_irrelevant(bound):  # an exponential search, since most lags are short
            bound *= _LAG_GROWTH
        lowest = bound // _LAG_GROWTH + 1
        longest_lag = lowest - 1 + bisect.bisect(range(lowest, bound), False, key=is_irrelevant)
        return forecaster.channels[channel], importance, longest_lag

    base_errors = compute_block_errors(segment)
    rows = map(measure_channel, range(len(forecaster.channels)))
    table = pd.DataFrame(rows, columns=["channel", "importance", "longest_lag"])
    return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)
