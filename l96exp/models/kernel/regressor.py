"""A fitted kernel regression from a delay vector to the next block of rows, and its rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import widen_feedback_bounds
from l96exp.models.common.exogenous import roll_out_clamped
from l96exp.models.common.rollout import roll_out
from l96exp.packing import stored_as

KERNELS = ("gaussian", "cauchy", "matern")
_CHUNK_VALUES = 1_000_000  # bounds the kernel matrix of a prediction to about 16 MB
_MIN_EXPONENT = -100  # avoids slow subnormal numbers


def compute_squared_distances(points: Array, centres: Array) -> Array:
    """Return (..., centres) for points (..., dimensions) and centres (centres, dimensions)."""
    distances = points @ (-2 * centres.T)
    distances += np.einsum("...i,...i", points, points)[..., None]
    distances += np.einsum("ij,ij->i", centres, centres)
    return distances


def evaluate_kernel(kernel: str, squared_distances: Array) -> Array:
    """Return the kernel's values, overwriting `squared_distances`. The Matérn kernel has order 5/2."""
    buffer = squared_distances
    if kernel == "gaussian":
        return np.exp(np.maximum(np.negative(buffer, out=buffer), _MIN_EXPONENT, out=buffer), out=buffer)
    if kernel == "cauchy":
        return np.reciprocal(np.add(buffer, 1, out=buffer), out=buffer)
    distances = np.sqrt(np.abs(buffer, out=buffer), out=buffer)
    return (1 + distances * (1 + distances / 3)) * np.exp(-distances)


@dataclass(frozen=True)
class DelayEmbedding:
    """The lagged values that form a delay vector, and the number of rows that it predicts.

    With one group, a single vector predicts all channels. Otherwise each channel is a group with its own vector, and
    the groups share one regression.
    """

    lags: Array  # (inputs,); 1 is the newest row
    channels: Array  # (groups, inputs)
    block_size: int = stored_as("block")

    @property
    def window(self) -> int:
        """The number of history rows that are read."""
        return int(self.lags.max())

    def embed(self, history: Array) -> Array:
        """Map (..., time, channels) to (..., groups, inputs)."""
        return history[..., -self.lags, self.channels]

    def ungroup(self, outputs: Array) -> Array:
        """Reshape (..., groups, outputs) to (..., block_size, channels)."""
        if len(self.channels) > 1:
            return outputs.swapaxes(-1, -2)
        return outputs.reshape(*outputs.shape[:-2], self.block_size, -1)


@dataclass(frozen=True)
class ResidualSampler:
    """The data for a local residual bootstrap of a regressor."""

    residuals: Array  # (examples, outputs) leave-one-out residuals
    neighbour_indices: Array = stored_as("nearby")  # (centres, neighbours): the residuals nearest to each centre
    max_squared_distance: float = stored_as("farthest")  # a state farther from every centre is out of distribution
    restart_histories: Array = stored_as("restarts")  # (histories, window, channels) from the training data


@dataclass(frozen=True)
class KernelRegressor:
    """next block = inputs @ slopes + kernel(inputs @ projection, centres) @ weights + intercept.

    `weights`, `slopes` and `intercept` may have a leading axis for the folds of a cross-validation.
    """

    kernel: str
    projection: Array  # (inputs, dimensions)
    centres: Array  # (centres, dimensions)
    weights: Array  # (centres, outputs)
    slopes: Array  # (inputs, outputs)
    intercept: Array  # (1, outputs)
    embedding: DelayEmbedding = stored_as("delays")

    def predict(self, inputs: Array, squared_distances: Array | None = None) -> Array:
        """Map (..., examples, inputs) to (..., examples, outputs), reusing any given distances to the centres."""
        if squared_distances is None:
            chunk_count = min(inputs.shape[-2], inputs[..., 0].size * len(self.centres) // _CHUNK_VALUES)
            if chunk_count > 1:
                return np.concatenate([self.predict(chunk) for chunk in np.array_split(inputs, chunk_count, -2)], -2)
            squared_distances = compute_squared_distances(inputs @ self.projection, self.centres)
        return evaluate_kernel(self.kernel, squared_distances) @ self.weights + inputs @ self.slopes + self.intercept

    def predict_block(self, window: Array) -> Array:
        """Map (..., origins, time, channels) to the next block, (..., origins, block_size, channels)."""
        inputs = self.embedding.embed(window)
        outputs = self.predict(inputs.reshape(*inputs.shape[:-3], -1, inputs.shape[-1]))
        return self.embedding.ungroup(outputs.reshape(*inputs.shape[:-1], -1))

    def rollout(self, history: Array, steps: int, bounds: Array) -> Array:
        """Map (..., origins, time, channels) to (..., origins, steps, channels), clipped to `bounds` (2, channels)."""
        history, low, high = self._prepare_rollout(history, bounds)
        return roll_out(lambda window, _: np.minimum(np.maximum(self.predict_block(window), low), high), history, steps)

    def forecast_with_inputs(self, history: Array, future: Array, exogenous: Sequence[int], bounds: Array) -> Array:
        """As `rollout`, with the `exogenous` channels given by `future`, (..., origins, steps, inputs)."""
        history, low, high = self._prepare_rollout(history, bounds)
        return roll_out_clamped(
            lambda window: np.minimum(np.maximum(self.predict_block(window), low), high), history, future, exogenous
        )

    def forecast_channels(self, history: Array, steps: int, bounds: Array, channels: Array) -> Array:
        """Return `rollout`'s forecast of `channels`, without computing the others if no channel reads another."""
        sources = self.embedding.channels
        if len(sources) == 1 or (sources != np.arange(len(sources))[:, None]).any():
            return self.rollout(history, steps, bounds)[..., channels]
        subset = replace(self, embedding=replace(self.embedding, channels=sources[: len(channels)]))
        return subset.rollout(history[..., -self.embedding.window :, channels], steps, bounds[:, channels])

    def sample(
        self, history: Array, steps: int, bounds: Array, sampler: ResidualSampler, rng: np.random.Generator
    ) -> Array:
        """As `rollout`, adding to each block the residual of a random example near the current state.

        An out-of-distribution state is replaced by the nearest of the sampler's restart histories.
        """
        history, low, high = self._prepare_rollout(history, bounds)
        state, restarts = history.copy(), sampler.restart_histories.reshape(len(sampler.restart_histories), -1)

        def sample_block(*_: object) -> Array:
            nonlocal state
            inputs, distances = self._embed_with_distances(state)
            is_outside = (distances.min(axis=1) > sampler.max_squared_distance).reshape(len(state), -1).any(axis=1)
            if is_outside.any():
                outside = state[is_outside].reshape(is_outside.sum(), -1)
                state[is_outside] = sampler.restart_histories[compute_squared_distances(outside, restarts).argmin(1)]
                inputs, distances = self._embed_with_distances(state)
            neighbours = (rng.random(len(inputs)) * sampler.neighbour_indices.shape[1]).astype(int)
            residuals = sampler.residuals[sampler.neighbour_indices[distances.argmin(axis=1), neighbours]]
            outputs = self.predict(inputs, distances) + residuals
            block = self.embedding.ungroup(outputs.reshape(len(state), len(self.embedding.channels), -1))
            block = np.minimum(np.maximum(block, low), high)
            state = np.concatenate([state, block], axis=1)[:, block.shape[1] :]
            return block

        return roll_out(sample_block, history[:, :0], steps)

    def _embed_with_distances(self, history: Array) -> tuple[Array, Array]:
        inputs = self.embedding.embed(history).reshape(-1, len(self.projection))
        return inputs, compute_squared_distances(inputs @ self.projection, self.centres)

    def _prepare_rollout(self, history: Array, bounds: Array) -> tuple[Array, Array, Array]:
        """Return the rows that are read, and each origin's lower and upper feedback bounds."""
        history = history[..., -self.embedding.window :, :]
        low, high = widen_feedback_bounds(history.reshape(-1, *history.shape[-2:]), bounds)
        return history, low.reshape(history[..., :1, :].shape), high.reshape(history[..., :1, :].shape)
