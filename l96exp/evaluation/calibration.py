"""Calibration of prediction intervals on backtests, and their measured coverage. See docs/intervals.md."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.dataset import Dataset
from l96exp.data.precision import FLOAT32_NOISE, estimate_rounding_noise
from l96exp.data.windows import Segment
from l96exp.evaluation.backtest import Backtest
from l96exp.evaluation.calibration_sample import CalibrationSampler, ForecastBatch, get_lead_targets, select_origins
from l96exp.evaluation.evaluator import get_max_horizon
from l96exp.intervals.conformal import average_known, calibrate_offsets, compute_ratio
from l96exp.intervals.extrapolation import NAIVE_SAMPLE_SIZE, NaiveErrors, extrapolate_intervals
from l96exp.intervals.leads import LEAD_GRID, interpolate_leads
from l96exp.intervals.local_scale import MIN_HISTORY_LENGTH, LocalScale
from l96exp.intervals.naive_forecast import NaiveForecast
from l96exp.intervals.prediction_intervals import PredictionIntervals, estimate_history_noise
from l96exp.intervals.value_range import ValueRange

_NOISE_LEVELS = (3e-2, 1e-3, 3e-5, 1e-6)  # standard deviations; a factor of about 30 apart, down to float32
# Heuristics that bound the cost.
_ORIGIN_COUNTS, _NOISY_ORIGIN_COUNTS = (300, 240), (160, 60)  # per backtest, in the first and in later batches
_NAIVE_ORIGIN_COUNT = 1000
_MAX_HISTORY_VALUES, _MIN_HISTORY_ROWS, _MAX_HISTORY_ROWS = 20_000, 40, 1000
_NEGLIGIBLE_WIDENING = 1.3  # noise that widens the intervals by less needs no calibration of its own
_NEGLIGIBLE_NOISE = 0.3  # of the one-step error; independent noise of this size adds 4% to it
_MAX_SPREAD_WEIGHT = 0.7  # at lead 1; heuristic: a spread that only correlates with the error is not the whole scale


def calibrate_intervals(
    backtests: Sequence[Backtest], dataset: Dataset, known: Segment, lead_count: int
) -> PredictionIntervals:
    """Calibrate prediction intervals for every lead and input noise level.

    Args:
        backtests: Backtests of the model on consecutive held-out segments, oldest first.
        dataset: The data set of those segments.
        known: All rows from which the naive forecast, its errors and the value range may be estimated.
        lead_count: The number of scored leads.

    Returns:
        The intervals.
    """
    fitted, scale = backtests[0].forecaster.fitted, backtests[0].forecaster.scale
    # A posterior's spread reflects each history's noise and scale, and needs neither noise levels nor a local scale.
    posterior_steps = getattr(fitted, "posterior_steps", 0)
    tracked_steps = getattr(fitted, "spread_tracks_error", False) * min(lead_count, dataset.decorrelation_steps)

    length = _choose_history_length(dataset, known)
    origins = select_origins(known.find_origins(length, 1), _NAIVE_ORIGIN_COUNT, length, dataset)
    histories = known.get_inputs(origins, length)
    level_window = max((period for period in dataset.cycles if period <= length), default=1)
    naive = NaiveForecast.fit(known, histories, level_window, dataset.ring is not None)
    value_range, unset = ValueRange.fit(known.values, dataset.cycles, naive.is_drifting, naive.slope), np.empty(0)
    intervals = PredictionIntervals(LEAD_GRID, unset, unset, length, value_range, None, naive, unset, 0, unset, unset)

    sampler = CalibrationSampler(dataset, intervals, lead_count, posterior_steps or tracked_steps)
    batches = sampler.run_backtests(backtests, _ORIGIN_COUNTS)
    first, errors = batches[0], batches[0].targets - batches[0].center
    if not (dataset.is_simulated or posterior_steps or length < MIN_HISTORY_LENGTH):
        covering = subsample_evenly(histories, 2 * len(known) // length)
        local_scale = LocalScale.fit(covering, dataset.cycles, first.histories, first.leads, first.center, errors)
        intervals = replace(intervals, local_scale=local_scale)
    if first.spread is not None:
        weights = 1.0 if posterior_steps else _MAX_SPREAD_WEIGHT * (1 - (LEAD_GRID - 1) / tracked_steps)
        intervals = _fit_spread(intervals, batches, np.broadcast_to(weights, LEAD_GRID.shape))
    sampler = replace(sampler, intervals=intervals)
    naive_errors = _measure_naive_errors(sampler, known, origins, histories)
    base_table = _calibrate_leads(sampler, batches, naive_errors)

    sample = subsample_evenly(first.histories, _NOISY_ORIGIN_COUNTS[1])
    base_noise, tables = max(FLOAT32_NOISE, estimate_rounding_noise(sample[:, -1], scale)), {}
    for noise in (noise for noise in _NOISE_LEVELS if noise > 3 * base_noise and not posterior_steps):
        if noise > _NEGLIGIBLE_NOISE * np.mean(average_known(np.abs(errors))[0] / scale):
            noisy_batches = sampler.run_backtests([backtests[0].add_noise(noise)], _NOISY_ORIGIN_COUNTS)
            table = _calibrate_leads(sampler, noisy_batches, naive_errors)
            widening = compute_ratio(np.ptp(table[1], axis=0), np.ptp(base_table[1], axis=0), 1)[: len(first.leads)]
            if np.log(widening + np.finfo(float).tiny).mean() > np.log(_NEGLIGIBLE_WIDENING):
                tables[noise] = table
                continue
        base_noise = noise  # the base calibration holds up to this level
        break
    noise_levels, ascending = zip(*sorted((tables | {base_noise: base_table}).items()))
    return replace(
        intervals,
        noise_levels=np.array(noise_levels),
        shrinkage_weights=np.array([weights for weights, _ in ascending]),
        offsets=np.array([offsets for _, offsets in ascending]),
        seeds_by_history=True,
        max_training_noise=max(estimate_history_noise(history, scale) for history in sample) or np.inf,
    )


def compute_coverage(backtest: Backtest, dataset: Dataset, lead_count: int) -> float:
    """Return the fraction of the targets over `lead_count` leads that lie in the forecaster's 90% interval."""
    forecaster, segment = backtest.forecaster, backtest.segment
    assert forecaster.bands
    row_count = max(backtest.input_length, min(forecaster.bands.history_length, segment.context))
    origins = select_origins(segment.find_origins(row_count, 1), _ORIGIN_COUNTS[0], row_count + lead_count, dataset)
    histories, future = backtest.get_inputs(origins, row_count), backtest.get_future(origins, lead_count)
    point, quantiles = forecaster.predict_batch(histories, lead_count, bands=True, future=future)
    assert quantiles is not None
    targets = segment.get_padded_targets(origins, lead_count)
    is_scored = np.isfinite(targets + point)[..., dataset.targets]
    is_covered = ((quantiles[0] <= targets) & (targets <= quantiles[-1]))[..., dataset.targets]
    return float(is_covered[is_scored].mean()) if is_scored.any() else np.nan


def _choose_history_length(dataset: Dataset, known: Segment) -> int:
    """Return a length that holds the longest cycle, and leaves at least as many origins in `known` as it has rows."""
    affordable = 0 if dataset.is_simulated else min(_MAX_HISTORY_VALUES // dataset.dimension, _MAX_HISTORY_ROWS)
    length = min(max(affordable, _MIN_HISTORY_ROWS, *dataset.cycles), dataset.longest_window)
    while length > 1 and len(known.find_origins(length, 1)) < length:
        length //= 2
    return length


def _fit_spread(
    intervals: PredictionIntervals, batches: Sequence[ForecastBatch], weights: Array
) -> PredictionIntervals:
    """Set the mean spread, and its `weights` at the grid leads, which fall to 0 after the last lead with a spread."""
    spreads = [(batch.spread, batch.leads) for batch in batches if batch.spread is not None]
    means = np.vstack([average_known(spread[:, leads[leads <= spread.shape[1]] - 1]) for spread, leads in spreads])
    count = len(means)
    steps = np.arange(1, LEAD_GRID[count] + 1)
    spread_weights = np.interp(steps, LEAD_GRID[: count + 1], [*weights[:count], 0])
    mean_spread = interpolate_leads(means, LEAD_GRID[:count], steps)
    return replace(intervals, mean_spread=mean_spread, spread_weights=spread_weights)


def _measure_naive_errors(sampler: CalibrationSampler, known: Segment, origins: Array, histories: Array) -> NaiveErrors:
    longest = known.count_remaining_rows(origins).max()
    max_lead = min(len(known) // NAIVE_SAMPLE_SIZE, longest // 2, get_max_horizon(sampler.dataset))
    leads, naive = LEAD_GRID[max(2, max_lead) >= LEAD_GRID], sampler.intervals.naive_forecast
    forecasts, targets = sampler.predict_naive(histories, leads, get_lead_targets(known, origins, leads))
    errors = sampler.pool_sites((targets - forecasts) / sampler.intervals.estimate_scale(histories, leads, forecasts))
    channels = slice(errors.shape[2])
    return NaiveErrors.fit(errors, naive.is_drifting[channels], naive.slope[channels] != 0, len(known))


def _calibrate_leads(
    sampler: CalibrationSampler, batches: Sequence[ForecastBatch], naive_errors: NaiveErrors
) -> tuple[Array, Array]:
    """Return the shrinkage weights and the offsets at all leads of `LEAD_GRID`."""
    intervals, measured = sampler.intervals, []
    for batch in batches:
        errors, naive = (
            (batch.targets - forecasts) / intervals.estimate_scale(batch.histories, batch.leads, forecasts)
            for forecasts in (batch.center, batch.naive)
        )
        if batch.spread is not None:
            has_spread = batch.leads <= min(batch.spread.shape[1], len(intervals.mean_spread))
            errors[:, has_spread] /= intervals.compute_spread_factor(batch.spread, batch.leads[has_spread])
        errors, naive = sampler.pool_sites(errors), sampler.pool_sites(naive)
        weights, indices = np.resize(batch.origin_weights, (len(errors), 1, 1)), np.searchsorted(LEAD_GRID, batch.leads)
        half_width, sample_size = naive_errors.half_width[indices], naive_errors.sample_size[indices]
        offsets = calibrate_offsets(errors, naive, weights, half_width, sample_size)
        is_naive = np.isnan(offsets) | (batch.shrinkage_weights == 0)
        measured.append(np.where(is_naive, naive_errors.offsets[:, indices], offsets))
    weights, offsets = extrapolate_intervals(
        np.vstack([batch.shrinkage_weights for batch in batches]),
        np.concatenate(measured, axis=1),
        np.vstack([batch.relative_errors for batch in batches]),
        naive_errors,
        bool(sampler.dataset.exogenous),
    )
    offsets[0], offsets[-1] = np.minimum(offsets[0], 0), np.maximum(offsets[-1], 0)  # the center lies inside
    return weights, offsets
