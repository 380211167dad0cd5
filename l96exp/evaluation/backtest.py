"""Backtests: forecasts from origins in a held-out segment, each by a fit that has not seen its targets."""

from collections.abc import Sequence

import numpy as np

from l96exp.arrays import Array
from l96exp.data.precision import round_to_float32
from l96exp.data.windows import Segment
from l96exp.forecaster import Forecaster


class Backtest:
    """Runs forecasters on one segment. Origins are row indices, and forecasts are (n_origins, n_steps, n_channels).

    Args:
        segment: The held-out rows.
        stages: Each fit with the first origin that it forecasts, in ascending order. Only rolling validation has more
            than one, and its origins must then be ascending.
        noise: The standard deviation of uniform noise that is added to the histories, in units of each channel's scale.
    """

    def __init__(self, segment: Segment, stages: Sequence[tuple[int, Forecaster]], noise: float = 0.0) -> None:
        self.segment, self.forecaster, self._stages, self._noise = segment, stages[-1][1], stages, noise
        self.input_length = max(max(fit.window, min(fit.input_length, segment.context)) for _, fit in stages)

    def add_noise(self, noise: float) -> Backtest:
        """Return this backtest with `noise` added to its histories, as rounding them would add."""
        return Backtest(self.segment, self._stages, noise)

    def get_inputs(self, origins: Array, row_count: int) -> Array:
        """Return the `row_count` rows before each origin, rounded to float32."""
        histories, scale = self.segment.get_inputs(origins, row_count), self.forecaster.scale
        if self._noise:
            limit = np.sqrt(3) * self._noise
            histories = histories + scale * np.random.default_rng(0).uniform(-limit, limit, histories.shape)
        return round_to_float32(histories, self.forecaster.mean, scale)

    def get_future(self, origins: Array, step_count: int) -> Array | None:
        """Return the exogenous channels over `step_count` rows from each origin, or None if there are none."""
        return self.segment.get_future_inputs(origins, step_count, self.forecaster.exogenous)

    def predict(self, origins: Array, step_count: int) -> Array:
        """Return the model's deterministic rollout from each origin."""
        return self._run_stages(origins, step_count, None)

    def sample_trajectories(self, origins: Array, step_count: int, rng: np.random.Generator) -> Array:
        """Return one sampled rollout from each origin."""
        return self._run_stages(origins, step_count, rng)

    def compute_spread(self, origins: Array, step_count: int) -> Array | None:
        """Return `Forecaster.compute_spread` of the last fit, from each origin."""
        histories, future = self.get_inputs(origins, self.input_length), self.get_future(origins, step_count)
        return self.forecaster.compute_spread(histories, step_count, future=future)

    def _run_stages(self, origins: Array, step_count: int, rng: np.random.Generator | None) -> Array:
        boundaries = np.searchsorted(origins, [first_origin for first_origin, _ in self._stages[1:]])
        groups = np.split(self.get_inputs(origins, self.input_length), boundaries)
        return np.concatenate(
            [
                forecaster.rollout(histories, step_count, rng, self.get_future(stage_origins, step_count))
                for (_, forecaster), histories, stage_origins in zip(
                    self._stages, groups, np.split(origins, boundaries)
                )
                if len(histories)
            ]
        )
