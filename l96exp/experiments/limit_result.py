"""The result of the optimal filter at one noise level, and its logged metrics."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from l96exp.arrays import Array
from l96exp.experiments.valid_time_curve import ValidTimeCurve
from l96exp.parameters.groups import MIN_LIMIT_NOISE

if TYPE_CHECKING:  # it imports numba
    from l96exp.assimilation.optimal_filter import ObservationModel

NOISE_LEVELS = (MIN_LIMIT_NOISE, 0.01, 0.05)  # replace a noise of zero, for which the limit is not defined
_SUFFIXES = ("_low", "", "_high")


@dataclass(frozen=True)
class LimitResult:
    """The result for one set of observed variables at one noise level.

    Attributes:
        observation: The variables and the noise.
        method: The filter: linearized along the truth, or an ensemble Kalman filter where that is inaccurate.
        recovery_windows: For each start, the samples until the state is recovered; inf if it is not.
        curve: The valid time by window.
        no_curve_reason: Why `curve` is None.
    """

    observation: ObservationModel
    method: Literal["linearized", "ensemble"]
    recovery_windows: Array
    curve: ValidTimeCurve | None = None
    no_curve_reason: str = ""

    @property
    def limits(self) -> tuple[float, float, float]:
        """The minimum, the median and the maximum of `recovery_windows`."""
        windows = self.recovery_windows
        return float(windows.min()), float(np.median(windows)), float(windows.max())


def build_limit_metrics(results: Sequence[LimitResult], min_valid_steps: int | None = None) -> dict[str, float]:
    """Return the metrics of one simulation, whose results are in increasing order of noise.

    `limit_t_l`, `optimal_*` and `required_t_l` are those at the lowest noise. An infinite window is given as NaN.
    """
    metrics = {
        f"limit_t_l{suffix}_noise_{result.observation.noise_level:g}": window
        for result in results
        for suffix, window in zip(_SUFFIXES, result.limits)
    }
    if results:
        metrics["limit_t_l"] = results[0].limits[1]
        metrics |= results[0].curve.summarize(min_valid_steps) if results[0].curve else {}
    return {name: value if np.isfinite(value) else np.nan for name, value in metrics.items()}


def parse_limit_metrics(metrics: Mapping[str, float]) -> dict[float, tuple[float, float, float]]:
    """Return `LimitResult.limits` by noise level, from the output of `build_limit_metrics`."""
    levels = sorted((match[1] for name in metrics if (match := re.fullmatch("limit_t_l_noise_(.+)", name))), key=float)
    rows = {float(level): [metrics[f"limit_t_l{suffix}_noise_{level}"] for suffix in _SUFFIXES] for level in levels}
    return {noise: (low, median, high) for noise, (low, median, high) in rows.items()}
