"""Valid time as a function of the window, with bootstrap intervals over forecast origins."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

from l96exp.arrays import Array

PERCENTAGES = (50, 80, 95)  # of the valid time with unlimited history
_QUANTILES = (0.05, 0.95)  # a 90% interval, as for a search's recommended window
_RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class ValidTimeCurve:
    """Valid steps on a grid of windows, between which they are interpolated linearly.

    Attributes:
        windows: Increasing from 1, shape (windows,). The last stands for unlimited history.
        valid_steps: Shape (origins, windows).
        step_duration: The Lyapunov times in one sample.
    """

    windows: Array
    valid_steps: Array
    step_duration: float

    @functools.cached_property
    def mean_curves(self) -> Array:
        """The monotone fit to the mean, and then to each bootstrap resample's: shape (1 + resamples, windows)."""
        count = len(self.valid_steps)
        resamples = np.random.default_rng(0).integers(count, size=(_RESAMPLE_COUNT, count))
        means = self.valid_steps[np.vstack([np.arange(count), resamples])].mean(axis=1)
        return np.array([isotonic_regression(mean).x for mean in means])

    def find_windows(self, target_steps: Array | float) -> Array:
        """Return the shortest window at which each of `mean_curves` reaches its target; inf where none does."""
        curves, rows = self.mean_curves, np.arange(len(self.mean_curves))
        is_reached = curves >= np.reshape(target_steps, (-1, 1))
        upper = is_reached.argmax(axis=1)
        lower = np.maximum(upper - 1, 0)
        rise = np.where(upper > 0, curves[rows, upper] - curves[rows, lower], np.inf)
        windows = self.windows[lower] + (target_steps - curves[rows, lower]) / rise * (
            self.windows[upper] - self.windows[lower]
        )
        return np.where(is_reached.any(axis=1), np.ceil(windows.round(6)), np.inf)

    def summarize(self, min_valid_steps: int | None = None) -> dict[str, float]:
        """Return the `optimal_*` metrics, each with `_low` and `_high`.

        `required_t_l` is the shortest window that reaches `min_valid_steps`. It is omitted if none does.
        """
        unlimited = self.mean_curves[:, -1]
        samples = {"optimal_valid_time": unlimited * self.step_duration, "optimal_valid_steps": unlimited}
        samples |= {f"optimal_t_l_{percent}": self.find_windows(unlimited * percent / 100) for percent in PERCENTAGES}
        if min_valid_steps is not None and unlimited[0] >= min_valid_steps:
            samples["required_t_l"] = self.find_windows(min_valid_steps)
        return {
            name + suffix: float(value)
            for name, values in samples.items()
            for suffix, value in zip(("", "_low", "_high"), (values[0], *_compute_interval(values)))
        }

    def to_frame(self) -> pd.DataFrame:
        """Return a row for every window up to the last: `t_l`, `valid_steps`, and `valid_time` with its interval."""
        t_l = np.arange(1, self.windows[-1] + 1)
        mean, low, high = (
            np.interp(t_l, self.windows, steps) for steps in (self.mean_curves[0], *_compute_interval(self.mean_curves))
        )
        times = {"valid_time": mean, "valid_time_low": low, "valid_time_high": high}
        return pd.DataFrame({"t_l": t_l, "valid_steps": mean} | {k: v * self.step_duration for k, v in times.items()})


def build_window_grid(max_window: int) -> Array:
    """Return windows from 1 in ratios of √2 up to a quarter of `max_window`, and then its half and itself."""
    exponents = np.r_[0, 1, np.arange(2, np.log2(max_window) + 1, 0.5)]
    return np.unique(np.maximum(np.round(max_window / 2**exponents), 1).astype(int))


def _compute_interval(samples: Array) -> Array:
    """The percentile interval of all but the first row, without interpolation, since a window can be infinite."""
    return np.quantile(samples[1:], _QUANTILES, axis=0, method="nearest")
