"""Exponential smoothing of the seasonally adjusted series: the mean of Theta, a damped trend and a constant drift.

Each component is an ETS(A,Ad,N) model (Hyndman and others 2008), with error e[t] = y[t] - level - damping * trend:

    level <- level + damping * trend + level_gain * e[t]
    trend <- damping * trend + trend_gain * e[t]

Theta is simple exponential smoothing with half the slope of the regression line as its drift (Hyndman and Billah 2003).
statsmodels estimates the parameters. The recursion runs in NumPy, for many histories at once.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.timescale import get_candidate_periods
from l96exp.models.auto.seasonality import Seasonality
from l96exp.models.base import Task
from l96exp.models.common.cross_validation import limit_window

MIN_ROWS = 10  # statsmodels needs this many to initialize the state
_MAX_FIT_ROWS, _MAX_FIT_CYCLES = 1000, 8  # the longer of the two bounds the cost of a fit
_MAX_FITTED_CHANNELS = 3  # bounds the calls to statsmodels; the other channels take the median parameters
_MIN_WINDOW, _WINDOW_CYCLES = 32, 2  # at a level gain of 0.1, the last 32 rows carry 97% of the weight
_CLEAR_DRIFT = 16  # the likelihood-ratio statistic of a drift that is four standard errors from zero
_THETA, _DAMPED, _DRIFT = range(3)


@dataclass(frozen=True)
class ExponentialSmoothing:
    """The mean of several ETS forecasts, plus the seasonal indices. Each array is (components, 1, channels)."""

    seasonality: Seasonality
    level_gain: Array
    trend_gain: Array
    damping: Array
    initial_trend: Array
    window: int

    @classmethod
    def fit(cls, task: Task) -> ExponentialSmoothing | None:
        """Fit to the end of the longest gap-free run of training rows. Return None if it has under `MIN_ROWS`."""
        series = task.training_segment.inputs[_select_rows(task)]
        if len(series) < MIN_ROWS:
            return None
        channels, rows = subsample_evenly(task.targets, _MAX_FITTED_CHANNELS), np.arange(len(series))
        seasonality = Seasonality.fit(series, (*get_candidate_periods(None), *task.cycles), channels)
        adjusted = series - seasonality.indices[rows % seasonality.period]
        estimates = np.array([_estimate_parameters(adjusted[:, channel]) for channel in channels])
        parameters = np.tile(np.median(estimates, axis=0), (series.shape[1], 1))
        parameters[channels] = estimates
        simple_gain, damped_level_gain, damped_trend_gain, damping = parameters.T
        slope = np.polyfit(rows, adjusted, 1)[0]
        zeros, ones = np.zeros_like(slope), np.ones_like(slope)

        def stack_components(*components: Array) -> Array:
            return np.array(components)[:, None]

        model = cls(
            seasonality,
            level_gain=stack_components(simple_gain, damped_level_gain, simple_gain),
            trend_gain=stack_components(zeros, damped_trend_gain, zeros),
            damping=stack_components(ones, damping, ones),
            initial_trend=stack_components(slope / 2, slope, slope),
            window=min(limit_window(task), max(_MIN_WINDOW, _WINDOW_CYCLES * seasonality.period)),
        )
        return model._damp_unclear_drift(adjusted)

    def refit(self, task: Task, excluded: Sequence[int]) -> ExponentialSmoothing:
        """Estimate the seasonal indices again, from the training rows before `excluded[0]`.

        Later rows are left out too: they would reveal how the pattern changes, which a real forecast cannot know.
        """
        rows = _select_rows(task)
        is_excluded = rows >= excluded[0]
        return replace(
            self, seasonality=self.seasonality.refit_indices(task.training_segment.inputs[rows], is_excluded)
        )

    def select_drift(self) -> ExponentialSmoothing:
        """Return the component with the full, constant drift as a model of its own."""
        names = ("level_gain", "trend_gain", "damping", "initial_trend")
        return replace(self, **{name: getattr(self, name)[_DRIFT, None] for name in names})

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """Forecast as `FittedModel.rollout` specifies. `rng` is ignored."""
        history = history[:, -self.window :]
        cycle = self.seasonality.infer_cycle(history)
        phases = np.arange(self.window + steps) % self.seasonality.period
        levels, trends, _ = self._filter(history - cycle[:, phases[: self.window]])
        forecast = cycle[:, phases[self.window :]] + levels.mean(axis=0)[:, None]
        for trend, damping in zip(trends, self.damping):
            forecast += trend[:, None] * np.cumsum(damping ** np.arange(1, steps + 1)[:, None], axis=0) / len(trends)
        return forecast

    def _filter(self, series: Array) -> tuple[Array, Array, Array]:
        """Return the final level, the final trend and the sum of squared errors, each (components, origins, channels).

        The initial level is the least-squares one. The recursion is linear, so one extra origin with a unit initial
        level and no data gives the effect of that level on the errors and on the final state.
        """
        series = np.concatenate([series, np.zeros_like(series[:1])])
        is_unit_response = (np.arange(len(series)) == len(series) - 1)[:, None]
        level, trend = series[:, 0] + is_unit_response, self.initial_trend * ~is_unit_response
        squares, products = np.zeros_like(trend), np.zeros_like(trend)
        for row in series.swapaxes(0, 1):
            trend = self.damping * trend
            error = row - level - trend
            level, trend = level + trend + self.level_gain * error, trend + self.trend_gain * error
            squares, products = squares + error**2, products + error * error[:, -1:]
        correction = -products / squares[:, -1:]
        state = level + correction * level[:, -1:], trend + correction * trend[:, -1:], squares + correction * products
        return state[0][:, :-1], state[1][:, :-1], state[2][:, :-1]

    def _damp_unclear_drift(self, adjusted: Array) -> ExponentialSmoothing:
        """Damp an insignificant slope over as many rows as it was estimated from, so that the forecast is bounded."""
        with_drift = self.select_drift()
        without_drift = replace(with_drift, initial_trend=0 * with_drift.initial_trend)
        errors_with, errors_without = (model._filter(adjusted[None])[2][0] for model in (with_drift, without_drift))
        is_clear = errors_without > errors_with * np.exp(_CLEAR_DRIFT / len(adjusted))
        damping = self.damping.copy()
        damping[[_THETA, _DRIFT]] = np.where(is_clear, 1, 1 - 1 / len(adjusted))
        return replace(self, damping=damping)


def _select_rows(task: Task) -> Array:
    """Return the last rows of the longest gap-free run of the training segment; of the latest one among equals."""
    segment = task.training_segment
    starts = segment.find_origins(0, 1)[::-1]
    lengths = segment.count_remaining_rows(starts)
    max_count = max(_MAX_FIT_ROWS, _MAX_FIT_CYCLES * max(task.cycles, default=0))
    return starts[lengths.argmax()] + np.arange(lengths.max())[-max_count:]


def _estimate_parameters(series: Array) -> tuple[float, float, float, float]:
    """Return the maximum-likelihood gain of ETS(A,N,N), and the two gains and the damping of ETS(A,Ad,N)."""
    from statsmodels.tsa.exponential_smoothing.ets import ETSModel

    standardized = (series - series.mean()) / (series.std() or 1)
    # An exact or constant series has no likelihood maximum, and any parameters forecast it equally well.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        simple = ETSModel(standardized).fit(disp=False, return_params=True)
        damped = ETSModel(standardized, trend="add", damped_trend=True).fit(disp=False, return_params=True)
    return simple[0], damped[0], damped[1], damped[2]
