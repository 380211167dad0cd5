"""The local scale by which forecast errors are normalized (locally weighted conformal prediction, Lei et al. 2018).

    scale = volatility(history) * level(forecast) ** exponent * (1 - w + w * seasonal_profile(history))

It is estimated from the differences of the history that is being forecast. A model's residuals on that history would
be too small wherever the model was fitted to it.
"""

from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.intervals.conformal import average_known, compute_ratio
from l96exp.intervals.leads import get_covering_leads, group_by_phase, interpolate_leads

MIN_HISTORY_LENGTH = 3  # rows for one second difference
_LEVEL_EXPONENTS = (0.0, 0.5, 1.0)  # additive, Poisson and multiplicative noise
_SEASONAL_WEIGHTS = (0.0, 0.5, 0.8, 0.95)  # a grid; below 1, so that a phase without changes keeps a positive scale
_MIN_SEASONAL_GAIN = 0.01  # in log-likelihood per error, or 1% of the width; heuristic against a spurious profile
_MIN_HALF_LIFE = 20  # rows; 8 gave the same mean interval score on generated series, and a worse one on measured ones
# Two standard errors, squared, of the logarithm of a mean absolute value of n Gaussian samples, times n.
_SIGNIFICANCE_THRESHOLD = 2**2 * (np.pi / 2 - 1)
# Heuristics, which keep the scale positive at night and during a sensor dropout.
_MIN_RELATIVE_LEVEL = 0.1  # of the history's mean
_MIN_RELATIVE_VOLATILITY = 0.1  # of the whole history's volatility
_MIN_CYCLE_COUNT = 3  # cycles in a history, for seasonal differences


@dataclass(frozen=True)
class LocalScale:
    """An estimator of the error scale. Histories and forecasts have the shape (n_histories, n_steps, n_channels)."""

    difference_lags: tuple[int, ...]  # applied in turn, to remove trend and seasonality
    half_life: int  # of the volatility's moving average at lead 0; it grows with the lead
    period: int  # of the seasonal profile; 0 for none
    level_exponent: Array  # (n_channels,)
    seasonal_weight: Array  # (n_channels,)
    mean_volatility: Array  # (n_channels,) on the known rows

    @classmethod
    def fit(
        cls, known: Array, periods: tuple[int, ...], histories: Array, leads: Array, forecasts: Array, errors: Array
    ) -> LocalScale:
        """Select the differences by their size, and the exponent and the seasonal weight by Laplace likelihood.

        Args:
            known: Histories that together cover the known rows.
            periods: The seasonal periods, in ascending order.
            histories: The backtest's histories.
            leads: The leads of `forecasts` and `errors`, shape (n_leads,).
            forecasts: The backtest's point forecasts.
            errors: Their errors.

        Returns:
            The fitted estimator.
        """
        usable_periods = [period for period in periods if _MIN_CYCLE_COUNT * period <= histories.shape[1]]
        candidates = [(1,), (1, 1), *(lags for period in usable_periods for lags in ((period,), (1, period)))]
        sizes = np.array([_compute_absolute_differences(known, lags).mean(axis=(0, 1)) for lags in candidates])
        lags = candidates[compute_ratio(sizes, sizes[0], 1).mean(axis=1).argmin()]
        zeros, is_nonnegative = np.zeros(known.shape[2]), known.min(axis=(0, 1)) >= 0
        initial = cls(lags, max((_MIN_HALF_LIFE, *periods)), min(usable_periods, default=0), zeros, zeros, zeros)
        changes = np.concatenate(_compute_absolute_differences(known, lags))

        def fit_exponent(exponent: Array) -> tuple[LocalScale, Array]:
            scale = replace(initial, level_exponent=exponent * is_nonnegative)
            level_factors = np.concatenate(scale._compute_pair_factors(known, sum(lags)))
            volatility = average_known(changes / level_factors)
            scale = replace(scale, mean_volatility=np.where(volatility > 0, volatility, 1))
            return scale, _compute_laplace_loss(changes, level_factors)

        def compute_backtest_loss(scale: LocalScale) -> Array:
            return _compute_laplace_loss(errors, scale.estimate(histories, leads, forecasts)).mean(axis=0)

        losses = [loss + compute_backtest_loss(scale) for scale, loss in map(fit_exponent, np.array(_LEVEL_EXPONENTS))]
        scale = fit_exponent(np.take(_LEVEL_EXPONENTS, np.argmin(losses, axis=0)))[0]
        if not scale.period:
            return scale
        losses = [compute_backtest_loss(replace(scale, seasonal_weight=zeros + weight)) for weight in _SEASONAL_WEIGHTS]
        losses[0] -= _MIN_SEASONAL_GAIN
        return replace(scale, seasonal_weight=np.take(_SEASONAL_WEIGHTS, np.argmin(losses, axis=0)))

    def estimate(self, histories: Array, leads: Array, forecasts: Array) -> Array:
        """Return the scale of the errors of `forecasts` at `leads`, shape (n_histories, n_leads, n_channels)."""
        grid = get_covering_leads(leads[-1])
        volatility = interpolate_leads(self._estimate_volatility(histories, grid), grid, leads)
        return volatility * self._compute_level_factors(forecasts, histories) * self._estimate_profile(histories, leads)

    def _estimate_volatility(self, histories: Array, leads: Array) -> Array:
        """Shrink the history's mean change toward `mean_volatility`, and its moving average toward that result."""
        span = sum(self.difference_lags)
        if histories.shape[1] <= span:
            return np.tile(self.mean_volatility, (len(histories), len(leads), 1))
        changes = _compute_absolute_differences(histories, self.difference_lags) / self._compute_pair_factors(
            histories, span
        )
        row_count = changes.shape[1]
        overall = _shrink_scale(changes.mean(axis=1, keepdims=True), self.mean_volatility, row_count)
        weights = 0.5 ** (np.arange(row_count)[::-1] / (self.half_life + leads[:, None]))
        weights /= weights.sum(axis=1, keepdims=True)
        recent = np.maximum(weights @ changes, _MIN_RELATIVE_VOLATILITY * overall)
        return _shrink_scale(recent, overall, 1 / np.square(weights).sum(axis=1, keepdims=True))

    def _estimate_profile(self, histories: Array, leads: Array) -> Array | float:
        """Return the seasonal factor, from the mean seasonal difference at each lead's phase."""
        if not self.seasonal_weight.any() or histories.shape[1] < _MIN_CYCLE_COUNT * self.period:
            return 1.0
        changes = _compute_absolute_differences(histories, (self.period,)) / self._compute_pair_factors(
            histories, self.period
        )
        by_phase = group_by_phase(changes, self.period).mean(axis=1)
        profile = compute_ratio(by_phase, by_phase.mean(axis=1, keepdims=True), 1)
        return 1 + self.seasonal_weight * (profile[:, (leads - 1) % self.period] - 1)

    def _compute_level_factors(self, levels: Array, histories: Array) -> Array:
        if not self.level_exponent.any():
            return np.broadcast_to(1.0, levels.shape)
        floor = _MIN_RELATIVE_LEVEL * np.abs(histories).mean(axis=1, keepdims=True)
        return np.maximum(np.abs(levels), np.where(floor > 0, floor, 1)) ** self.level_exponent

    def _compute_pair_factors(self, histories: Array, lag: int) -> Array:
        """Return the mean level factor of each pair of rows that are `lag` apart."""
        factors = self._compute_level_factors(histories, histories)
        return (factors[:, lag:] + factors[:, :-lag]) / 2


def _compute_absolute_differences(values: Array, lags: tuple[int, ...]) -> Array:
    """Return the absolute differences along the row axis."""
    for lag in lags:
        values = values[..., lag:, :] - values[..., :-lag, :]
    return np.abs(values)


def _shrink_scale(estimate: Array, prior: Array, sample_size: Array | int) -> Array:
    """Apply positive-part James-Stein shrinkage to log(estimate / prior). An estimate of 0 gives `prior`."""
    log_ratio = np.log(np.where(estimate > 0, estimate / prior, 1))
    shrinkage = np.minimum(compute_ratio(np.asarray(_SIGNIFICANCE_THRESHOLD / sample_size), log_ratio**2, 1), 1)
    return prior * np.exp((1 - shrinkage) * log_ratio)


def _compute_laplace_loss(errors: Array, scale: Array) -> Array:
    """Return the mean negative log-likelihood along the first axis, profiled over a common factor of `scale`."""
    mean_error = average_known(np.abs(errors) / scale)
    return np.log(np.where(mean_error > 0, mean_error, 1)) + average_known(np.log(scale) + 0 * errors)
