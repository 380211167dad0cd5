"""Ridge regression on the monomials of a delay vector, with weights shared across a ring's sites."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from l96exp.arrays import Array
from l96exp.compilation import compile_cached
from l96exp.models.base import (
    Task,
    TrainingCallback,
    compute_feedback_bounds,
    compute_forecast_errors,
    widen_feedback_bounds,
)
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.common.monomials import build_monomial_index, evaluate_monomials
from l96exp.models.common.ridge import compute_r_factor, solve_ridge_path
from l96exp.packing import stored_as
from l96exp.parallel import map_in_threads

_RIDGES = 10.0 ** np.arange(-18, 1)  # per example: from below float32's rounding variance to the signal's variance
_CHUNK_EXAMPLES = 5000  # bounds one chunk of features to 120 MB


@dataclass(frozen=True)
class PolynomialFit:
    """next row = newest row + coefficients @ monomials(delays), plus Gaussian noise in sample paths."""

    spread_tracks_error: ClassVar[bool] = True

    coefficients: Array  # (channels per group, monomials)
    bounds: Array  # (2, channels) for feedback
    ridge: float
    grouping: ChannelGrouping = stored_as("layout")
    monomial_index: Array = stored_as("steps")  # from `build_monomial_index`
    noise_factor: Array = stored_as("noise")  # R, where R'R is the residual covariance

    @classmethod
    def fit(
        cls,
        task: Task,
        grouping: ChannelGrouping,
        degree: int,
        example_count: int,
        seed: int,
        callback: TrainingCallback,
    ) -> PolynomialFit:
        """Fit with the ridge whose validation rollouts are best. The best one-step fit is often unstable."""
        monomial_index = build_monomial_index(grouping.count_inputs(task.window), degree)
        candidates = _fit_ridge_path(task, grouping, monomial_index, example_count, seed, _RIDGES)
        history, truth = task.sample_validation_windows(task.leads, values=0)

        def compute_error(candidate: PolynomialFit) -> float:
            forecast = candidate.rollout(history, task.leads)
            return compute_forecast_errors(forecast[..., task.targets], truth[..., task.targets]).mean()

        errors = map_in_threads(compute_error, candidates)
        for number, (candidate, error) in enumerate(zip(candidates, errors), start=1):
            training_loss = float(np.linalg.norm(candidate.noise_factor))
            callback.report("ridge", number, len(_RIDGES), train_loss=training_loss, val_loss=error)
        return candidates[int(np.argmin(errors))]

    def refit(self, task: Task, example_count: int, seed: int) -> PolynomialFit:
        """Fit to other training rows with the same ridge."""
        return _fit_ridge_path(task, self.grouping, self.monomial_index, example_count, seed, np.array([self.ridge]))[0]

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """As `FittedModel.rollout`."""
        origin_count, window, channel_count = history.shape
        trajectories = np.zeros((origin_count, window + steps, channel_count))
        trajectories[:, :window] = history
        if rng is not None:
            shape = (steps, self.grouping.group_count, self.grouping.group_size)
            for trajectory in trajectories:
                trajectory[window:] = (rng.normal(size=shape) @ self.noise_factor).reshape(steps, channel_count)
        input_indices, (low, high) = _index_inputs(self.grouping, window), widen_feedback_bounds(history, self.bounds)
        _roll_out_compiled(trajectories, window, input_indices, self.monomial_index, self.coefficients, low, high)
        return trajectories[:, window:]

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the number of coefficients and the selected ridge."""
        return {"parameters": self.coefficients.size, "ridge": self.ridge}


def _fit_ridge_path(
    task: Task, grouping: ChannelGrouping, monomial_index: Array, example_count: int, seed: int, ridges: Array
) -> list[PolynomialFit]:
    r_factor = _factorize_examples(task, grouping, monomial_index, example_count, seed)
    bounds = compute_feedback_bounds(task.train, shared=task.ring is not None)
    return [
        PolynomialFit(np.ascontiguousarray(coefficients.T), bounds, ridge, grouping, monomial_index, noise_factor)
        for ridge, (coefficients, noise_factor) in zip(
            ridges, solve_ridge_path(r_factor, len(monomial_index) + 1, ridges)
        )
    ]


def _index_inputs(grouping: ChannelGrouping, window: int) -> Array:
    """Return the index of each group's inputs in a flattened history: (inputs, groups)."""
    indices = np.arange(window * grouping.group_count * grouping.group_size).reshape(1, window, -1)
    return np.ascontiguousarray(grouping.embed_delays(indices)[grouping.neighbours].reshape(grouping.group_count, -1).T)


def _factorize_examples(
    task: Task, grouping: ChannelGrouping, monomial_index: Array, example_count: int, seed: int
) -> Array:
    """Return the R factor of [monomials, increments] / sqrt(examples), updated chunk by chunk."""
    segment, size = task.training_segment, len(monomial_index) + 1 + grouping.group_size
    origins = segment.sample_origins(task.window, 1, grouping.count_origins(example_count), np.random.default_rng(seed))
    input_indices, r_factor = _index_inputs(grouping, task.window), np.zeros((size, size))
    for chunk in np.array_split(origins, min(len(origins), len(origins) * grouping.group_count // _CHUNK_EXAMPLES + 1)):
        history = segment.get_inputs(chunk, task.window)
        inputs = history.reshape(len(chunk), -1)[:, input_indices].transpose(1, 0, 2).reshape(len(input_indices), -1)
        increments = grouping.group_rows(segment.get_targets(chunk, 1) - history[:, -1:])
        rows = np.hstack([evaluate_monomials(np.ascontiguousarray(inputs), monomial_index).T, increments])
        r_factor = compute_r_factor(np.vstack([r_factor, rows[~np.isnan(increments).any(axis=1)]]))
    return r_factor / np.sqrt(len(origins) * grouping.group_count)


@compile_cached(nogil=True)
def _roll_out_compiled(
    trajectories: Array,
    window: int,
    input_indices: Array,
    monomial_index: Array,
    coefficients: Array,
    low: Array,
    high: Array,
) -> None:
    """As `roll_out`, in place on rows that hold the noise. A step is cheaper than the overhead of a NumPy call."""
    inputs, group_size = np.empty(input_indices.shape), len(coefficients)
    for origin in range(len(trajectories)):
        trajectory = trajectories[origin]
        for row in range(window, len(trajectory)):
            history = trajectory[row - window : row].ravel()
            for k in range(input_indices.shape[0]):
                for group in range(input_indices.shape[1]):
                    inputs[k, group] = history[input_indices[k, group]]
            increments = coefficients @ evaluate_monomials(inputs, monomial_index)
            for channel in range(trajectory.shape[1]):
                increment = increments[channel % group_size, channel // group_size]
                value = trajectory[row, channel] + trajectory[row - 1, channel] + increment
                trajectory[row, channel] = min(max(value, low[origin, channel]), high[origin, channel])
