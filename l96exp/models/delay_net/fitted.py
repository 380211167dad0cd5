"""A fitted `delay_net`, and the combination of its components into a forecast."""

import functools
import itertools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import widen_feedback_bounds
from l96exp.models.common.autoregression import Autoregression
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.delay_net.bias_correction import BiasCorrection
from l96exp.models.delay_net.noise import NoiseFilter
from l96exp.models.delay_net.predictor import Predictor
from l96exp.models.delay_net.rollouts import forecast_direct, forecast_recursive
from l96exp.packing import stored_as

MEMBERS = ("one_step_net", "multi_step_net", "autoregression")


@dataclass(frozen=True)
class DelayNetFit:
    """The point forecast is the mean of the selected members. The one-step network generates the sample paths."""

    spread_tracks_error: ClassVar[bool] = True

    noise_filter: NoiseFilter
    one_step_net: Predictor
    multi_step_net: Predictor
    autoregression: Autoregression
    bounds: Array  # (2, channels) for feedback
    grouping: ChannelGrouping = stored_as("layout")
    member_mask: Array = stored_as("members")  # (3,): which of MEMBERS are selected
    bias_correction: BiasCorrection = stored_as("climate")

    @property
    def direct_leads(self) -> int:
        """The number of leads that the multi-step network predicts."""
        return len(self.multi_step_net.linear.offset) // self.grouping.group_size

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """As `FittedModel.rollout`."""
        history, noise_levels = self.noise_filter.denoise(history, self.grouping)
        if rng is not None:
            return self.bias_correction.sample(functools.partial(self.forecast_recursive, rng=rng), history, steps)
        direct = self.forecast_members(history, noise_levels, min(self.direct_leads, steps)).mean(axis=0)
        if steps <= self.direct_leads:
            return direct
        # A forecast is smoother than the data, so it is out of distribution as an input to the multi-step network.
        history = np.concatenate([history, direct], axis=1)[:, -history.shape[1] :]
        uses_one_step, uses_multi_step, uses_autoregression = self.member_mask
        continuations, remaining_steps = [], steps - self.direct_leads
        if uses_autoregression and not uses_multi_step:
            denoised, _ = self.noise_filter.denoise(history, self.grouping)
            continuations.append(self.autoregression.rollout(denoised, remaining_steps))
        if uses_one_step or not continuations:
            continuations.append(self.forecast_recursive(history, remaining_steps))
        return np.concatenate([direct, np.mean(continuations, axis=0)], axis=1)

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the number of network weights and the selected members."""
        return {
            "parameters": len(self.one_step_net.weights) + len(self.multi_step_net.weights),
            "central_forecast": " + ".join(itertools.compress(MEMBERS, self.member_mask)),
        }

    def forecast_recursive(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """Roll out the one-step network alone, without denoising or bias correction."""
        return forecast_recursive(self.one_step_net, self.grouping, self.bounds, history, steps, rng)

    def forecast_members(self, history: Array, noise_levels: Array, steps: int) -> Array:
        """Return each selected member's forecast from denoised histories: (members, origins, steps, channels).

        For an out-of-distribution history, every member is replaced by the one-step network, the most robust one.
        """
        direct, is_in_distribution = forecast_direct(self.multi_step_net, self.grouping, history, noise_levels)
        uses_one_step, _, uses_autoregression = self.member_mask
        recursive = np.zeros_like(direct[:, :steps])
        if (is_needed := ~is_in_distribution | uses_one_step).any():
            recursive[is_needed] = self.forecast_recursive(history[is_needed], steps)
        linear = self.autoregression.rollout(history, steps) if uses_autoregression else recursive
        low, high = (bound[:, None] for bound in widen_feedback_bounds(history, self.bounds))
        forecasts = np.array([recursive, np.clip(direct[:, :steps], low, high), linear])[self.member_mask]
        return np.where(is_in_distribution[:, None, None], forecasts, recursive)
