"""Additive seasonal adjustment for histories that carry no time stamp.

The seasonal indices come from a classical decomposition. A history's phase is inferred from its values.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.data.timescale import compute_lagged_products

_MIN_CYCLES = 2.5  # the centered moving average removes one cycle, and the F-test needs residuals from the rest
# The next three were set on holdouts cut from the M3 monthly histories (`benchmarks.m3 --development`).
_SIGNIFICANCE = 0.01
_MULTIPLE_SIGNIFICANCE = 0.001  # for what a multiple of a significant period adds to that period
_CYCLE_DISCOUNT = 0.85  # the weight of a cycle relative to the next, so that the indices follow a changing pattern
_MIN_VARIANCE = 1e-14  # of float32 rounding in standardized data; keeps an exact fit from dividing by zero


@dataclass(frozen=True)
class Seasonality:
    """Seasonal indices, and a Gaussian AR(1) model of the adjusted series for inferring the phase.

    Attributes:
        indices: (period, channels), zero for a channel without seasonality.
        phase_channels: The channels from which the phase is inferred.
        autocorrelation: (phase channels,) at lag 1, of the adjusted and detrended series.
        innovation_variance: (phase channels,).
    """

    indices: Array
    phase_channels: Array
    autocorrelation: Array
    innovation_variance: Array

    @classmethod
    def fit(cls, series: Array, periods: Sequence[int], phase_channels: Array) -> Seasonality:
        """Estimate the indices for the most significant of `periods`, or a period of 1 if none is significant.

        Args:
            series: (rows, channels), without NaN. Its first row has phase 0.
            periods: The periods to test, in rows.
            phase_channels: The channels on which the period is selected.
        """
        period = _select_period(series[:, phase_channels], periods)
        indices = _estimate_indices(series, period).indices if period > 1 else np.zeros((1, series.shape[1]))
        rows = np.arange(len(series))
        adjusted = series[:, phase_channels] - indices[rows % period][:, phase_channels]
        slope, intercept = np.polyfit(rows, adjusted, 1)
        residuals = adjusted - intercept - slope * rows[:, None]
        variance, covariance = compute_lagged_products(residuals, residuals, 1) / len(series)
        autocorrelation = covariance / (variance + _MIN_VARIANCE)
        innovations = residuals[1:] - autocorrelation * residuals[:-1]
        return cls(indices, phase_channels, autocorrelation, innovations.var(axis=0) + _MIN_VARIANCE)

    @property
    def period(self) -> int:
        """The length of the cycle in rows; 1 without seasonality."""
        return len(self.indices)

    def refit_indices(self, series: Array, is_excluded: Array) -> Seasonality:
        """Return this model with indices from the rows of `series` at which `is_excluded` (rows,) is False."""
        indices, is_seasonal = self.indices.copy(), self.indices.any(axis=0)
        if is_seasonal.any():
            indices[:, is_seasonal] = _estimate_indices(series[:, is_seasonal], self.period, is_excluded).indices
        return replace(self, indices=indices)

    def infer_cycle(self, history: Array) -> Array:
        """Return the posterior mean of the indices (origins, period, channels), from the first row of `history` on."""
        from scipy.special import softmax  # slow

        origin_count, row_count, _ = history.shape
        if self.period == 1 or row_count == 1:
            return np.zeros((origin_count, *self.indices.shape))
        phases = np.arange(self.period)[:, None]
        templates = self._whiten(self.indices[:, self.phase_channels][(phases + np.arange(row_count)) % self.period])
        observed = self._whiten(history[..., self.phase_channels])
        posterior = softmax(observed @ templates.T - np.square(templates).sum(axis=1) / 2, axis=1)
        # A circular cross-correlation of the posterior with the indices.
        spectrum = np.fft.rfft(posterior).conj()[..., None] * np.fft.rfft(self.indices, axis=0)
        return np.fft.irfft(spectrum, self.period, axis=1)

    def _whiten(self, windows: Array) -> Array:
        """Return the standardized AR(1) innovations less their mean, flattened for each window."""
        innovations = windows[:, 1:] - self.autocorrelation * windows[:, :-1]
        centered = (innovations - innovations.mean(axis=1, keepdims=True)) / np.sqrt(self.innovation_variance)
        return centered.reshape(len(windows), centered.shape[1] * centered.shape[2])


class _Estimate(NamedTuple):
    indices: Array  # (period, channels)
    p_value: float  # the smallest over the channels


def _select_period(series: Array, periods: Sequence[int]) -> int:
    best_period, best = 1, _Estimate(np.zeros((1, series.shape[1])), _SIGNIFICANCE)
    for period in sorted({period for period in periods if _MIN_CYCLES * period <= len(series)}):
        estimate = _estimate_indices(series, period)
        if best_period > 1 and period % best_period == 0:
            adjusted = series - best.indices[np.arange(len(series)) % best_period]
            is_better = _estimate_indices(adjusted, period).p_value < _MULTIPLE_SIGNIFICANCE
        else:
            is_better = estimate.p_value < best.p_value
        if is_better:
            best_period, best = period, estimate
    return best_period


def _estimate_indices(series: Array, period: int, is_excluded: Array | None = None) -> _Estimate:
    """Average the detrended series by phase, and shrink each harmonic by its signal-to-noise ratio.

    Shrinking seasonal indices follows Miller and Williams (2003). The noise at each harmonic is the residuals' spectrum
    there, so that a smooth series without seasonality does not pass the F-test.
    """
    from scipy.special import fdtrc  # slow

    sums = np.cumsum(np.vstack([np.zeros_like(series[:1]), series]), axis=0)
    trend = (sums[period:] - sums[:-period]) / period
    trend = trend if period % 2 else (trend[1:] + trend[:-1]) / 2
    rows = np.arange(len(trend)) + period // 2
    detrended, phases = series[rows] - trend, rows % period

    weights = _CYCLE_DISCOUNT ** ((rows[-1] - rows) / period) * (phases == np.arange(period)[:, None])
    if is_excluded is not None:  # they count only at a phase that has no other row
        weights *= np.where(is_excluded[rows], _MIN_VARIANCE, 1)
    means = weights @ detrended / weights.sum(axis=1, keepdims=True)
    residuals, degrees_of_freedom = detrended - means[phases], max(1, len(rows) - period)
    bartlett_window = 1 - np.arange(period)[:, None] / period
    covariances = compute_lagged_products(residuals, residuals, period - 1) * bartlett_window / degrees_of_freedom
    noise_spectrum = np.maximum(2 * np.fft.rfft(covariances, axis=0).real - covariances[0], _MIN_VARIANCE)

    harmonics = np.fft.rfft(means - means.mean(axis=0), axis=0)
    ratios = np.abs(harmonics) ** 2 * len(rows) / period**2 / noise_spectrum
    pooled_ratio = ratios[1:].mean(axis=0)
    p_values = fdtrc(period - 1, degrees_of_freedom, pooled_ratio)
    shrinkage = (1 - 1 / np.maximum((ratios + pooled_ratio) / 2, 1)) * (p_values < _SIGNIFICANCE)
    return _Estimate(np.fft.irfft(harmonics * shrinkage, period, axis=0), float(p_values.min()))
