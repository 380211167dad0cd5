"""The backtest forecasts on which prediction intervals are calibrated, in batches of ever longer leads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset
from l96exp.data.windows import Segment
from l96exp.evaluation.backtest import Backtest
from l96exp.evaluation.evaluator import get_max_horizon
from l96exp.intervals.conformal import MIN_SAMPLE_SIZE, average_known, compute_ratio
from l96exp.intervals.leads import LEAD_GRID, get_covering_leads
from l96exp.intervals.prediction_intervals import PredictionIntervals
from l96exp.intervals.shrinkage import apply_shrinkage, estimate_shrinkage_weights

# Heuristics that bound the cost.
_RING_ORIGIN_DIVISOR = 4  # a ring pools its sites, and needs fewer origins
_MIN_ORIGIN_COUNT, _MAX_BATCH_VALUES = 24, 3_000_000
_MAX_OVERLAP, _OVERLAPPING_ORIGIN_COUNT = 4, 60  # forecasts that cover one row, unless that leaves fewer origins
_HORIZON_GROWTH = 4  # from one batch to the next
_LONG_SEGMENT_HORIZONS = 10  # a simulation this many horizons long reuses its origins, and a model its state estimates
_SATURATED_ERROR, _SATURATED_LEAD_COUNT = 0.95, 5  # a model this close to the naive error is not followed further
# Weights decay geometrically to this at the oldest origin. Against 0.5, it adds most of a point of coverage on the CO2
# series, and changes the interval scores on wind.data and the laser by 0.2% or less.
_OLDEST_WEIGHT = 0.1
# Other heuristics.
_DIVERGENCE_LIMIT = 3  # observed ranges from the naive forecast; a diverged output counts as this far away
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class ForecastBatch:
    """Backtest results at consecutive grid leads, each of shape (n_origins, n_leads, n_channels) unless stated."""

    leads: Array  # (n_leads,)
    histories: Array  # (n_origins, history_length, n_channels)
    origin_weights: Array  # (n_origins, 1, 1)
    center: Array
    naive: Array
    targets: Array
    spread: Array | None  # (n_origins, n_spread_steps, n_channels), from step 1
    shrinkage_weights: Array  # (n_leads, n_channels)
    relative_errors: Array  # (n_leads, n_channels) mean absolute error of `center` over that of `naive`


@dataclass(frozen=True)
class CalibrationSampler:
    """Runs backtests for a calibration.

    Attributes:
        dataset: The data.
        intervals: Incomplete intervals, whose naive forecast, value range and history length are set.
        lead_count: The leads of the first batch.
        spread_steps: The leads at which the model's ensemble spread is needed.
    """

    dataset: Dataset
    intervals: PredictionIntervals
    lead_count: int
    spread_steps: int

    def run_backtests(self, backtests: Sequence[Backtest], origin_counts: tuple[int, int]) -> list[ForecastBatch]:
        """Forecast ever further, until the rows run out or the model is no better than the naive forecast.

        Args:
            backtests: Backtests on consecutive held-out segments, oldest first.
            origin_counts: The most origins per backtest, in the first batch and in later ones.

        Returns:
            The batches, in the order of their leads.
        """
        segments = [backtest.segment for backtest in backtests]
        remaining = np.concatenate([segment.count_remaining_rows(segment.find_origins(0, 1)) for segment in segments])
        longest = np.sort(remaining)[-MIN_SAMPLE_SIZE:][0]
        max_lead = max(1, min(len(remaining) // MIN_SAMPLE_SIZE, longest, get_max_horizon(self.dataset)))
        pending, horizon = LEAD_GRID[max_lead >= LEAD_GRID], get_covering_leads(self.lead_count)[-1]
        batches: list[ForecastBatch] = []
        while len(leads := pending[pending <= horizon]) and not self._is_saturated(batches):
            max_weights = batches[-1].shrinkage_weights[-1] if batches else 1.0
            batches.append(self._run_batch(backtests, leads, origin_counts[bool(batches)], max_weights))
            pending, horizon = pending[len(leads) :], _HORIZON_GROWTH * horizon
        return batches

    def predict_naive(self, histories: Array, leads: Array, targets: Array) -> tuple[Array, Array]:
        """Return the clipped naive forecast, and `targets` with NaN at structural zeros, which need no interval."""
        naive = self.intervals.naive_forecast.predict(histories, leads)
        lower, upper = self.intervals.value_range.get_bounds(histories, leads, naive)
        return np.clip(naive, lower, upper), np.where(lower == upper, np.nan, targets)

    def pool_sites(self, values: Array) -> Array:
        """Treat the sites of a ring as further origins of one channel."""
        return values.transpose(2, 0, 1).reshape(-1, values.shape[1], 1) if self.dataset.ring else values

    def _is_saturated(self, batches: Sequence[ForecastBatch]) -> bool:
        errors = [errors[self.dataset.targets] for batch in batches for errors in batch.relative_errors]
        return len(errors) > _SATURATED_LEAD_COUNT and np.min(errors[-_SATURATED_LEAD_COUNT:]) > _SATURATED_ERROR

    def _run_batch(
        self, backtests: Sequence[Backtest], leads: Array, origin_count: int, max_weights: Array | float
    ) -> ForecastBatch:
        results: list[Any] = []
        spreads: list[Any] = []
        later_rows, value_range = 0, self.intervals.value_range
        step_count, spread_steps = int(leads[-1]), int(leads[leads <= self.spread_steps].max(initial=0))
        for backtest in reversed(backtests):
            if not len(origins := self._select_batch_origins(backtest.segment, leads, origin_count)):
                continue
            ages = later_rows + backtest.segment.count_remaining_rows(origins)
            output, targets = backtest.predict(origins, step_count), get_lead_targets(backtest.segment, origins, leads)
            if (has_output := np.isfinite(output[:, 0]).all(axis=1)).any():
                targets[~has_output] = np.nan  # a history without a forecast gets no interval
            histories = backtest.get_inputs(origins, self.intervals.history_length)
            results.insert(0, (ages, histories, output[:, leads - 1], targets))
            spreads.insert(0, backtest.compute_spread(origins, spread_steps) if spread_steps else None)
            later_rows = ages.max()
        ages, histories, output, targets = map(np.concatenate, zip(*results))
        spread = None if any(spread is None for spread in spreads) else np.concatenate(spreads)

        naive, targets = self.predict_naive(histories, leads, targets)
        limit = _DIVERGENCE_LIMIT * np.ptp(value_range.extremes, axis=0)
        output = np.clip(np.nan_to_num(output, nan=np.inf), naive - limit, naive + limit)
        weights = np.ones(output.shape[1:])
        if backtests[0].forecaster.is_shrunk:
            weights *= estimate_shrinkage_weights(self.pool_sites(output - naive), self.pool_sites(targets - naive))
            weights = np.minimum(np.minimum.accumulate(weights), max_weights)
        center = value_range.clip(histories, leads, apply_shrinkage(output, naive, weights))
        error, naive_error = (average_known(self.pool_sites(np.abs(targets - point))) for point in (center, naive))
        relative_errors = np.broadcast_to(compute_ratio(error, naive_error, 1), weights.shape)
        origin_weights = (1 if self.dataset.is_simulated else _OLDEST_WEIGHT) ** (ages / ages.max())[:, None, None]
        return ForecastBatch(leads, histories, origin_weights, center, naive, targets, spread, weights, relative_errors)

    def _select_batch_origins(self, segment: Segment, leads: Array, max_count: int) -> Array:
        max_horizon = get_max_horizon(self.dataset)
        is_long = self.dataset.is_simulated and len(segment) > _LONG_SEGMENT_HORIZONS * max_horizon
        candidates = segment.find_origins(0, max_horizon if is_long else leads[0])
        count = min(max_count, max(_OVERLAPPING_ORIGIN_COUNT, _MAX_OVERLAP * len(candidates) // leads[0]))
        return select_origins(candidates, count, self.intervals.history_length + leads[-1], self.dataset)


def select_origins(candidates: Array, max_count: int, rows_per_origin: int, dataset: Dataset) -> Array:
    """Return as many origins as memory allows, by a golden-ratio sequence: it is nested and aliases with no cycle."""
    max_count //= _RING_ORIGIN_DIVISOR if dataset.ring else 1
    count = max(_MIN_ORIGIN_COUNT, min(max_count, _MAX_BATCH_VALUES // (rows_per_origin * dataset.dimension)))
    if count >= len(candidates):
        return candidates
    return candidates[np.unique((np.arange(count) * _GOLDEN_RATIO % 1 * len(candidates)).astype(int))]


def get_lead_targets(segment: Segment, origins: Array, leads: Array) -> Array:
    """Return the values at `leads` from each origin, shape (n_origins, n_leads, n_channels); NaN beyond a gap."""
    targets = segment.values[np.minimum(origins[:, None] + leads - 1, len(segment) - 1)]
    targets[leads > segment.count_remaining_rows(origins)[:, None]] = np.nan
    return targets
