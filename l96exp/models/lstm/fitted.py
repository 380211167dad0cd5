"""A network of the modern recipe, which forecasts in NumPy."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import widen_feedback_bounds
from l96exp.models.lstm.cell import Architecture, Cell, CellState
from l96exp.models.lstm.encoder import DelayEncoder
from l96exp.models.lstm.epochs import TrainedWeights
from l96exp.parallel import map_in_threads

_MAX_ROWS = 500  # sites * starts that are forecast at once; keeps the activations in the cache


def build_architecture(encoder: DelayEncoder, site_types: Array, width: int) -> Architecture:
    """Return the sizes of the network that reads this encoder's output."""
    delay_size, feedback_size = encoder.constants["feedback_projection"].shape
    return Architecture(width, tuple(site_types.tolist()), delay_size, len(encoder.residual_stds), feedback_size)


@dataclass(frozen=True)
class LstmFit(TrainedWeights):
    """The central forecast is a free run. A sampled rollout draws each block, and assimilates it as an observation."""

    encoder: DelayEncoder
    site_types: Array  # (sites,)
    bounds: Array  # (2, channels): the range of the values that are fed back

    @functools.cached_property
    def architecture(self) -> Architecture:
        """The sizes of the network."""
        return build_architecture(self.encoder, self.site_types, self.width)

    @functools.cached_property
    def matrices(self) -> dict[str, Array]:
        """The weights and the encoder's constants, by name."""
        return self.architecture.unflatten_weights(self.weights) | self.encoder.constants

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """See `FittedModel.rollout`."""
        block_count = -(-steps // self.encoder.block_length)
        chunks = np.array_split(history, min(len(history), -(-len(history) * len(self.site_types) // _MAX_ROWS)))
        if rng is None:
            return np.concatenate(map_in_threads(lambda chunk: self._forecast(chunk, block_count), chunks))[:, :steps]
        return np.concatenate([self._sample(chunk, block_count, rng) for chunk in chunks])[:, :steps]

    def build_keras_model(self, steps: int) -> Any:
        """Return the network as a `keras_model.LstmForecaster` that forecasts `steps` samples."""
        from l96exp.models.lstm.keras_model import LstmForecaster  # imports TensorFlow

        return LstmForecaster.from_matrices(self.architecture, self.matrices, self.encoder.channel_count, steps)

    def encode(self, history: Array) -> Array:
        """Convert standardized histories (starts, window, channels) to the input of the Keras model."""
        return self.encoder.encode_history(history).transpose(2, 0, 1, 3)

    def _assimilate_history(self, history: Array, min_noise_std: float = 0.0) -> tuple[Cell, CellState, Array]:
        """Return the cell, and its state and output after the history."""
        cell = Cell(np, self.architecture, self.matrices, len(history))
        state = cell.get_initial_state()
        for observation in self.encoder.encode_history(history, min_noise_std):
            state, output = cell.assimilate(state, observation.reshape(-1, observation.shape[-1]))
        return cell, state, output

    def _get_delay_bounds(self, history: Array) -> tuple[Array, Array]:
        """Return the lower and upper feedback bounds, each shaped like `CellState.delays`."""
        by_site = np.reshape(widen_feedback_bounds(history, self.bounds), (2, len(history), len(self.site_types), -1))
        rows = by_site.swapaxes(1, 2).reshape(2, -1, self.encoder.channel_count)
        low, high = np.tile(rows, self.encoder.delay_count).astype(np.float32)
        return low, high

    def _forecast(self, history: Array, block_count: int) -> Array:
        cell, state, _ = self._assimilate_history(history)
        (low, high), block_size = self._get_delay_bounds(history), self.architecture.block_size
        blocks = np.empty((block_count, len(low), block_size))
        for step in range(block_count):
            state = cell.forecast(state)[0] if step else state
            state = state._replace(delays=np.clip(state.delays, low, high))
            blocks[step] = state.delays[:, -block_size:]
        return self.encoder.join_blocks(blocks, len(history))

    def _sample(self, history: Array, block_count: int, rng: np.random.Generator) -> Array:
        encoder, block_size, delay_size = self.encoder, self.architecture.block_size, self.architecture.delay_size
        noise_std = encoder.sampling_noise_std
        cell, state, output = self._assimilate_history(history, noise_std)
        (low, high), coloring = self._get_delay_bounds(history), np.linalg.inv(cell.get_error_whitening())
        delays, blocks = state.delays.astype(float), np.empty((block_count, len(low), block_size))
        for step in range(block_count):
            errors = np.exp(output[:, block_size:]) * rng.standard_normal((len(low), block_size)) @ coloring
            delays[:, -block_size:] = output[:, :block_size] + errors
            delays = np.clip(delays, low, high)
            observation = encoder.encode_delays(delays, noise_std)
            blocks[step] = observation[:, delay_size - block_size : delay_size]  # filtered
            state, output = cell.assimilate(state, observation)
            delays[:, :-block_size] = delays[:, block_size:]
        return encoder.join_blocks(blocks, len(history))
