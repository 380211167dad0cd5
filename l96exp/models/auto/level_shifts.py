"""Detection and removal of level shifts that the training data have no precedent for.

A model that reverts to the training mean is wrong after a lasting shift. Shifts are therefore subtracted from a history
before the candidates see it, and the new level is added to their forecast. A shift is found by the likelihood-ratio
test of Tsay (1988) on the residuals of an autoregression, and told from an additive outlier as by Chen and Liu (1993).
Its critical values come from the training rows, since real residuals are not Gaussian. With exogenous inputs nothing is
removed, since a step in an input explains a step in a target.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.timescale import detect_drift, detect_variation
from l96exp.data.windows import Segment
from l96exp.models.base import Task
from l96exp.models.common.autoregression import Autoregression
from l96exp.models.common.cross_validation import limit_window

_SPAN = 24  # residuals on each side of a shift; a shift of two noise standard deviations then has t = 7
_AGES = np.array([1, 2, 4, 8, 16, _SPAN])  # the numbers of rows after a shift that have their own critical value
_MIN_ORDER, _MAX_ORDER = 8, 32  # the order covers a seasonal period up to this length
_MIN_CRITICAL_VALUE = 20  # of t²; Gaussian noise exceeds it once in 100,000 tests
_MARGIN = 1.5  # times the largest t² of the training rows
_SMALL_SAMPLE_ROWS = 100  # with this few training rows the critical values double, as their maximum is uncertain
_MAX_SHIFTS = 4  # removed from one series: two dropouts. It bounds the cost
_ISOLATED_SHIFT_RATIO = 2  # of a shift in the training rows to the largest change between rows that is no shift
_LEVEL_DEVIATIONS = 3.5  # standard deviations of the training windows' means; twice as many for a drifting channel
_LEVEL_MARGIN = 1.1  # times the largest deviation of a training window's mean
_MAX_CHANNELS = 200  # bounds the cost: with more channels, only a window's mean is tested
_MAX_VALUES = 500_000  # bounds the memory of one batch, and the cost of calibration
_MIN_VARIANCE = 1e-12  # above float32 rounding in standardized data


class _StepTest(NamedTuple):
    statistic: Array  # t² of a step that begins at each residual; zero where an additive outlier fits better
    size: Array


@dataclass(frozen=True)
class LevelShiftFilter:
    """Critical values for level shifts, and the autoregression whose residuals are tested.

    Attributes:
        lag_polynomial: (order + 1, channels): 1, then the negated autoregressive coefficients.
        residual_variance: (channels,) in the training rows.
        critical_values: (len(_AGES), channels) of t², by the number of rows after the shift.
        min_size: (channels,) the usual change from one row or cycle to the next; a smaller shift is ignored.
        mean: (channels,) of the training rows.
        max_deviation: (channels,) of a window's mean from `mean`, beyond which the window is at a new level.
        window: The number of history rows that are tested.
    """

    lag_polynomial: Array
    residual_variance: Array
    critical_values: Array
    min_size: Array
    mean: Array
    max_deviation: Array
    window: int

    @classmethod
    def fit(cls, task: Task) -> LevelShiftFilter:
        """Calibrate the tests on the training segment."""
        max_window, inputs = limit_window(task), task.training_segment.inputs
        order = max([_MIN_ORDER, *(period + 1 for period in task.cycles if period < _MAX_ORDER)])
        model = Autoregression.fit_univariate(task, max(1, min(order, max_window // 3)))
        lags = [1, *(period for period in task.cycles if period <= max_window)]
        infinite = np.full(inputs.shape[1], np.inf)
        shift_filter = cls(
            lag_polynomial=np.vstack([np.ones_like(model.intercept), -model.weights[..., 0]]),
            residual_variance=model.noise**2 + _MIN_VARIANCE,
            critical_values=np.tile(infinite, (len(_AGES), 1)),
            min_size=np.min([np.nanstd(inputs[lag:] - inputs[:-lag], axis=0) for lag in lags], axis=0),
            mean=infinite,
            max_deviation=infinite,
            window=1,
        ).fit_level(task, model_window=1)
        if inputs.shape[1] > _MAX_CHANNELS or task.exogenous:
            return shift_filter
        critical_values = np.where(detect_variation(inputs), shift_filter._calibrate(task.training_segment), np.inf)
        return replace(shift_filter, critical_values=critical_values)

    def fit_level(self, task: Task, model_window: int) -> LevelShiftFilter:
        """Return this filter with the training level of `task`, for a model that reads `model_window` rows."""
        window = max(model_window, min(limit_window(task), self._order + max(_SPAN, model_window)))
        inputs = task.training_segment.inputs
        origins = subsample_evenly(task.training_segment.find_origins(window, 0), _MAX_VALUES // inputs.shape[1] + 1)
        sums, mean = np.nancumsum(inputs, axis=0), np.nanmean(inputs, axis=0)
        deviations = np.abs((sums[origins - 1] - sums[origins - window] + inputs[origins - window]) / window - mean)
        gaussian_limit = _LEVEL_DEVIATIONS * np.sqrt(np.mean(deviations**2, axis=0)) * (1 + detect_drift(task.train))
        max_deviation = np.maximum(gaussian_limit, _LEVEL_MARGIN * deviations.max(axis=0))
        # A growth process depends on its level, and a constant channel has no scale to test against.
        max_deviation[(self.lag_polynomial.sum(axis=0) <= 0) | ~detect_variation(inputs) | bool(task.exogenous)] = (
            np.inf
        )
        return replace(self, mean=mean, max_deviation=max_deviation, window=window)

    def adjust_history(self, history: Array) -> tuple[Array, Array]:
        """Move `history` (origins, rows, channels) to the training level.

        Returns:
            The last `window` rows without level shifts, and the offset (origins, 1, channels) to add to a forecast.
        """
        history = history[:, -self.window :]
        batches = np.array_split(history, min(len(history), history.size // _MAX_VALUES) + 1)
        steps = np.concatenate([self._estimate_steps(batch) for batch in batches])
        aligned, total_shift = history + steps, steps[:, :1]
        deviation = aligned.mean(axis=1, keepdims=True) - self.mean
        # A shift may also lead back to the training level, or to the level on which the model was refitted.
        offset = np.where(np.abs(deviation - total_shift) < np.abs(deviation), total_shift, 0)
        offset = np.where(np.abs(deviation - offset) > self.max_deviation, deviation, offset)
        return aligned - offset, offset

    def adjust_segment(self, segment: Segment, to_training_level: bool = False) -> Segment:
        """Return `segment` with each gap-free run at its last level, or at its level nearest to the training mean."""
        offsets = np.zeros_like(segment.inputs)
        for run in _find_runs(segment):
            steps = self._estimate_steps(segment.inputs[None, run])[0]
            offsets[run] = steps
            if to_training_level:
                deviation = (segment.inputs[run] + steps).mean(axis=0) - self.mean
                offsets[run] -= np.take_along_axis(steps, np.abs(deviation - steps).argmin(axis=0)[None], axis=0)
        return segment.transform(lambda values: values + offsets) if offsets.any() else segment

    @property
    def _order(self) -> int:
        return len(self.lag_polynomial) - 1

    def _calibrate(self, segment: Segment) -> Array:
        runs = [segment.inputs[None, run] for run in _find_runs(segment) if run.stop - run.start > self._order]
        residuals = np.hstack([self._compute_residuals(run) for run in runs])[:, -_MAX_VALUES // len(self.mean) :]
        maxima = np.array([self._test_steps(residuals, age).statistic.max(axis=(0, 1)) for age in _AGES])
        maxima[1:] = np.maximum(maxima[1:], maxima[:-1])  # an age between two of `_AGES` is bounded by both
        return np.maximum(_MARGIN * maxima, _MIN_CRITICAL_VALUE) * (1 + _SMALL_SAMPLE_ROWS / residuals.shape[1])

    def _estimate_steps(self, series: Array) -> Array:
        """Return what must be added to `series` (origins, rows, channels) to bring each row to the last row's level."""
        steps, pending = np.zeros_like(series), np.arange(len(series))
        residual_count = series.shape[1] - self._order
        if residual_count <= 2 or np.isinf(self.critical_values).all():
            return steps
        ages = np.minimum(np.arange(residual_count, 0, -1), _SPAN)
        critical_values, rows = self.critical_values[np.searchsorted(_AGES, ages)], np.arange(series.shape[1])[:, None]
        for _ in range(_MAX_SHIFTS):
            statistic, size = self._test_steps(self._compute_residuals(series[pending] + steps[pending]), _SPAN)
            is_significant = (statistic > critical_values).any(axis=1, keepdims=True)
            start = statistic.argmax(axis=1, keepdims=True)
            size = np.take_along_axis(size, start, axis=1)
            is_significant &= np.abs(size) > self.min_size
            steps[pending] += is_significant * size * (rows < self._order + start)
            if not len(pending := pending[is_significant.any(axis=(1, 2))]):
                break
        return steps

    def _compute_residuals(self, series: Array) -> Array:
        residuals = _correlate(series, self.lag_polynomial[::-1])
        return residuals - residuals.mean(axis=1, keepdims=True)

    def _test_steps(self, residuals: Array, age: int) -> _StepTest:
        """At each row, regress the `_SPAN` residuals before it and `age` from it on a constant and a step response."""

        def sum_around(values: Array) -> Array:
            totals = np.pad(values, ((0, 0), (_SPAN + 1, age - 1), (0, 0))).cumsum(axis=1)
            return totals[:, _SPAN + age :] - totals[:, : -_SPAN - age]

        def sum_ahead(values: Array, pattern: Array) -> Array:
            return _correlate(np.pad(values, ((0, 0), (0, age - 1), (0, 0))), pattern)

        is_row = np.ones((1, residuals.shape[1], 1))
        counts, sums, squares = map(sum_around, (is_row, residuals, residuals**2))

        def regress(pattern: Array) -> tuple[Array, Array]:
            pattern_sums = sum_ahead(is_row, pattern)
            covariance = sum_ahead(residuals, pattern) - sums * pattern_sums / counts
            size = covariance / (sum_ahead(is_row, pattern**2) - pattern_sums**2 / counts + _MIN_VARIANCE)
            return size, size * covariance

        impulse_response = np.pad(self.lag_polynomial, ((0, age), (0, 0)))[:age]
        size, explained = regress(impulse_response.cumsum(axis=0))
        outlier_explained = np.pad(regress(impulse_response)[1], ((0, 0), (0, age - 1), (0, 0)))
        is_step = explained >= sliding_window_view(outlier_explained, age, axis=1).max(axis=-1)
        variance = (squares - sums**2 / counts - explained) / np.maximum(counts - 2, 1)
        return _StepTest(is_step * explained / np.maximum(variance, self.residual_variance), size)


def remove_level_shifts(task: Task) -> tuple[Task, LevelShiftFilter]:
    """Return `task` without level shifts, and the filter that is calibrated on its training rows.

    Only shifts that dwarf all other changes are removed from the training rows. They would inflate the critical
    values, and so hide a later shift.
    """
    shift_filter = LevelShiftFilter.fit(task)
    changes = np.nan_to_num(np.abs(np.diff(task.training_segment.inputs, axis=0)))
    usual_limit = np.sort(changes, axis=0)[-min(_MAX_SHIFTS + 1, len(changes))]
    min_size = np.where(usual_limit > 0, _ISOLATED_SHIFT_RATIO * usual_limit, np.inf)
    critical_values = np.where(np.isfinite(shift_filter.critical_values), _MIN_CRITICAL_VALUE, np.inf)
    provisional = replace(shift_filter, critical_values=critical_values, min_size=min_size)
    if (segment := provisional.adjust_segment(task.training_segment)) is not task.training_segment:
        shift_filter = LevelShiftFilter.fit(task := replace(task, training_segment=segment))
    validation_segment = shift_filter.adjust_segment(task.validation_segment, to_training_level=True)
    return replace(task, validation_segment=validation_segment), shift_filter


def _correlate(values: Array, pattern: Array) -> Array:
    """Slide `pattern` (length, channels) along the rows of `values` (origins, rows, channels), without padding."""
    return np.einsum("...l,...l->...", sliding_window_view(values, len(pattern), axis=1), pattern.T)


def _find_runs(segment: Segment) -> list[slice]:
    """Return the runs of rows between gaps."""
    edges = np.flatnonzero(np.diff(np.isfinite(segment.inputs).all(axis=1), prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
