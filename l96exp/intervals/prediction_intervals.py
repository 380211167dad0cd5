"""Calibrated prediction intervals, as they are stored with a forecaster and applied to its output.

    center   = naive + shrinkage_weight * (output - naive)
    quantile = center + offset * local_scale * spread_factor

Histories have the shape (n_histories, n_rows, n_channels), and forecasts (n_histories, n_steps, n_channels).
"""

from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.data.precision import estimate_noise_variance, estimate_rounding_noise
from l96exp.intervals.leads import interpolate_leads
from l96exp.intervals.local_scale import LocalScale
from l96exp.intervals.naive_forecast import NaiveForecast
from l96exp.intervals.shrinkage import apply_shrinkage
from l96exp.intervals.value_range import ValueRange
from l96exp.packing import stored_as

_NOISE_ROW_COUNT = 24  # twice the highest difference of `estimate_noise_variance`
_ROUNDING_ROW_COUNT = 200  # heuristic; this many values do not all lie on a decimal grid by chance
_NOISE_DETECTION_FACTOR = 2  # times the largest estimate on validation data; heuristic
_POSITIVE_FLOOR = 1e-300


@dataclass(frozen=True)
class PredictionIntervals:
    """Shrinkage weights and error quantiles on a grid of leads and input noise levels, which is interpolated."""

    leads: Array  # (n_leads,)
    noise_levels: Array  # (n_noise_levels,) in standard deviations, ascending; the first is that of the training data
    offsets: Array  # (n_noise_levels, n_quantiles, n_leads, n_channels) quantiles of the normalized errors
    history_length: int  # rows of history that the naive forecast and the local scale read
    value_range: ValueRange
    local_scale: LocalScale | None  # None for simulated data, which are stationary
    naive_forecast: NaiveForecast = stored_as("anchor")
    shrinkage_weights: Array = stored_as("trust")  # (n_noise_levels, n_leads, n_channels)
    max_training_noise: float = stored_as("usual_noise")  # the largest `estimate_history_noise` on validation data
    mean_spread: Array = stored_as("usual_spread")  # (n_spread_steps, n_channels) of the model's ensemble
    spread_weights: Array = stored_as("spread_share")  # (n_spread_steps,) fraction of the scale that follows the spread
    seeds_by_history: bool | None = None  # whether the ensemble's draws depend on the history; None in formats 1 and 2

    def estimate_noise(self, history: Array, scale: Array) -> float:
        """Return the rounding error or excess noise of one history (n_rows, n_channels), in units of `scale`."""
        noise = estimate_history_noise(history, scale)
        excess_noise = noise if noise > _NOISE_DETECTION_FACTOR * self.max_training_noise else 0.0
        return max(estimate_rounding_noise(history[-_ROUNDING_ROW_COUNT:], scale), excess_noise)

    def count_model_steps(self, horizon: int, noise: float) -> int:
        """Return the number of steps within `horizon` at which the model's output has a positive weight; at least 1."""
        return max(1, int((self._interpolate_weights(horizon, noise) > 0).any(axis=1).sum()))

    def compute_center(self, histories: Array, output: Array, horizon: int, noise: float) -> Array:
        """Shrink the model's output toward the naive forecast, and clip it to the value range.

        Args:
            histories: The histories.
            output: The model's output for at least `count_model_steps` steps.
            horizon: The number of steps to return.
            noise: The result of `estimate_noise`.

        Returns:
            The center of the intervals; NaN for a history for which the model has no output.
        """
        leads, step_count = np.arange(1, horizon + 1), output.shape[1]
        center = self.naive_forecast.predict(histories[:, -self.history_length :], leads)
        weights = self._interpolate_weights(step_count, noise)
        center[:, :step_count] = apply_shrinkage(output, center[:, :step_count], weights)
        center[np.isnan(output[:, 0]).any(axis=1)] = np.nan
        return self.value_range.clip(histories, leads, center)

    def compute_quantiles(self, histories: Array, center: Array, spread: Array | None, noise: float) -> Array:
        """Compute the quantiles around `center`.

        Args:
            histories: The histories.
            center: The result of `compute_center`.
            spread: The standard deviation of the model's ensemble over the steps of `mean_spread`, if it has one.
            noise: The result of `estimate_noise`.

        Returns:
            The quantiles, shape (n_quantiles, n_histories, n_steps, n_channels).
        """
        leads = np.arange(1, center.shape[1] + 1)
        offsets = interpolate_leads(self._interpolate_offsets(noise), self.leads, leads)[:, None]
        scale = self.estimate_scale(histories, leads, center) * self.compute_spread_factor(spread, leads)
        return self.value_range.clip_quantiles(histories, leads, center, center + offsets * scale)

    def estimate_scale(self, histories: Array, leads: Array, forecasts: Array) -> Array | float:
        """Return the local scale of the errors of `forecasts` at `leads`."""
        recent = histories[:, -self.history_length :]
        return self.local_scale.estimate(recent, leads, forecasts) if self.local_scale else 1.0

    def compute_spread_factor(self, spread: Array | None, leads: Array) -> Array | float:
        """Return the factor by which the ensemble's `spread` widens the intervals; later leads repeat the last step."""
        if spread is None:
            return 1.0
        steps = np.minimum(leads, spread.shape[1]) - 1
        weights = self.spread_weights[steps, None]
        return 1 - weights + weights * spread[:, steps] / self.mean_spread[steps]

    def _interpolate_weights(self, step_count: int, noise: float) -> Array:
        lower, upper, fraction = self._locate_noise(noise)
        weights = self.shrinkage_weights
        blended = weights[lower] + fraction * (weights[upper] - weights[lower])
        return interpolate_leads(blended, self.leads, np.arange(1, step_count + 1))

    def _interpolate_offsets(self, noise: float) -> Array:
        """Interpolate the width geometrically, since errors are proportional to the noise, and the shape linearly."""
        lower, upper, fraction = self._locate_noise(noise)
        if not fraction:
            return self.offsets[lower]
        low, high = (np.maximum(np.ptp(self.offsets[index], axis=0), _POSITIVE_FLOOR) for index in (lower, upper))
        shape = (1 - fraction) * self.offsets[lower] / low + fraction * self.offsets[upper] / high
        return shape * low ** (1 - fraction) * high**fraction

    def _locate_noise(self, noise: float) -> tuple[int, int, float]:
        """Return the indices of the noise levels around `noise`, and its logarithmic position between them."""
        position = np.interp(
            np.log(max(noise, _POSITIVE_FLOOR)), np.log(self.noise_levels), range(len(self.noise_levels))
        )
        return int(np.floor(position)), int(np.ceil(position)), float(position % 1)


def estimate_history_noise(history: Array, scale: Array) -> float:
    """Return an upper bound on the white noise in a history's last rows, in units of `scale`; 0 if it is too short."""
    if len(history) < _NOISE_ROW_COUNT:
        return 0.0
    return float(np.sqrt(estimate_noise_variance(history[-_NOISE_ROW_COUNT:] / scale)))
