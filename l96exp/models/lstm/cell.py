"""The recurrent cell, written once for any array namespace: `numpy` forecasts, and `keras.ops` trains.

Every site has an LSTM state (Hochreiter and Schmidhuber, 1997), and all sites share the weights. One step is

    gates = [exchange(hidden), inputs] W          the LSTM
    hidden = hidden + GLU(exchange(hidden))       a residual SwiGLU layer (Shazeer, 2020)
    delays = delays A + [hidden, inputs] W'       a correction to the linear forecast of the next block

where `exchange` is a linear map whose outputs go in part to the sites on the left and on the right. Arrays have one
row for each site of each sequence, site-major: row = site * sequence_count + sequence.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from l96exp.arrays import Array

type Tensor = Any  # an array of the namespace in use

# The innovation enters linearly and through tanh(innovation / scale), so that errors of every size are resolved.
# The scales are heuristic, in standard deviations: a converged filter's error, a typical one, and that at a cold start.
_SATURATING_INNOVATION_SCALES, _LINEAR_INNOVATION_SCALE = (0.03, 0.15), 1 / 3
_LOG_STD_RANGE = (-6.0, 3.0)  # keeps exp() of the predicted log standard deviation finite
# The residual branch starts small, so that the cell starts close to a plain LSTM.
_INITIAL_GAINS = {"gates": 1.0, "gates_exchange": 1.0, "glu_exchange": 1.0, "glu_input": 1.0, "glu_output": 0.3}


class CellState(NamedTuple):
    """The state after a step."""

    hidden: Tensor  # (rows, width)
    memory: Tensor  # (rows, width): the LSTM's cell state
    delays: Tensor  # (rows, delay values): the delay vector that ends with the predicted block


@dataclass(frozen=True)
class Architecture:
    """The sizes of a network."""

    width: int
    site_types: tuple[int, ...]  # sites with the same distances to both neighbours have the same type
    delay_size: int  # values in a delay vector
    block_size: int  # values in a block
    feedback_size: int  # leading principal components of the delay vector that every step reads

    @property
    def observation_size(self) -> int:
        """The values in one row of `DelayEncoder.encode`."""
        return 2 * self.delay_size + 2

    def get_weight_shapes(self) -> dict[str, tuple[int, int]]:
        """Return each matrix's shape. A bias is the rows that multiply the one-hot site type."""
        width, type_count = self.width, max(self.site_types) + 1
        innovation_size = (1 + len(_SATURATING_INNOVATION_SCALES)) * self.block_size
        input_size = width + type_count + self.feedback_size + innovation_size + self.delay_size + 2
        shapes = {
            "gates_exchange": (width, width),
            "gates": (input_size, 4 * width),
            "glu_exchange": (width, width),
            "glu_input": (width + type_count, 2 * width),
            "glu_output": (width, width),
            "output": (input_size, 2 * self.block_size),  # the mean, and the log standard deviation
            "error_mixing": (self.block_size, self.block_size),
        }
        return shapes | ({"exchange_gains": (type_count, 2 * width)} if type_count > 1 else {})

    def initialize_weights(self, rng: np.random.Generator) -> dict[str, Array]:
        """Draw LeCun-normal weights. The output starts at zero, so training starts from the linear forecast."""
        weights = {
            name: _INITIAL_GAINS.get(name, 0.0) * rng.normal(size=shape) / np.sqrt(shape[0])
            for name, shape in self.get_weight_shapes().items()
        }
        biases = slice(self.width, self.width + max(self.site_types) + 1)
        weights["gates"][biases] = weights["glu_input"][biases] = 0
        weights["gates"][biases, : self.width] = 1  # the forget gate starts open (Jozefowicz and others, 2015)
        return {name: matrix.astype(np.float32) for name, matrix in weights.items()}

    def flatten_weights(self, weights: Mapping[str, Tensor]) -> Array:
        """Return the matrices as one vector."""
        return np.concatenate([np.ravel(weights[name]) for name in self.get_weight_shapes()])

    def unflatten_weights(self, vector: Array) -> dict[str, Array]:
        """Invert `flatten_weights`."""
        shapes = self.get_weight_shapes()
        parts = np.split(vector, np.cumsum([rows * columns for rows, columns in shapes.values()])[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts)}


class Cell:
    """The cell for one batch of sequences.

    Args:
        xp: The array namespace, `numpy` or `keras.ops`.
        architecture: The sizes.
        matrices: The weights, and `DelayEncoder.constants`.
        sequence_count: The number of sequences in the batch.
    """

    def __init__(
        self, xp: Any, architecture: Architecture, matrices: Mapping[str, Tensor], sequence_count: int
    ) -> None:
        self._xp, self._architecture, self._matrices = xp, architecture, matrices
        self._sequence_count, self._row_count = sequence_count, sequence_count * len(architecture.site_types)
        type_count = max(architecture.site_types) + 1
        one_hot = np.eye(type_count, dtype=np.float32)[list(architecture.site_types)]
        self._site_types = xp.repeat(one_hot, sequence_count, axis=0)
        self._gains = None if type_count == 1 else xp.split(1 + self._site_types @ matrices["exchange_gains"], 2, 1)
        # A forecast step has no observation, so it needs only the leading rows of these matrices.
        forecast_size = architecture.width + type_count + architecture.feedback_size
        self._forecast_gates = matrices["gates"][:forecast_size]
        self._forecast_output = matrices["output"][:forecast_size, : architecture.block_size]

    def get_initial_state(self) -> CellState:
        """Return the zero state."""
        sizes = (self._architecture.width, self._architecture.width, self._architecture.delay_size)
        return CellState(*(self._xp.zeros((self._row_count, size), "float32") for size in sizes))

    def assimilate(self, state: CellState, observation: Tensor) -> tuple[CellState, Tensor]:
        """Read one block of observations (rows, observation size), and predict the next.

        Returns:
            The state, and (rows, 2 * block values): the predicted block, then the log standard deviations of its
            whitened errors.
        """
        xp, delay_size, block_size = self._xp, self._architecture.delay_size, self._architecture.block_size
        delays, features, continuation_mask = (
            observation[:, :delay_size],
            observation[:, delay_size:],
            observation[:, -1:],
        )
        innovation = continuation_mask * ((delays - state.delays) @ self._matrices["innovation_projection"])
        saturated = [xp.tanh(innovation / scale) for scale in _SATURATING_INNOVATION_SCALES]
        inputs = [*self._get_feedback(delays), innovation / _LINEAR_INNOVATION_SCALE, *saturated, features]
        hidden, memory = self._update_state(
            continuation_mask * state.hidden, continuation_mask * state.memory, inputs, self._matrices["gates"]
        )
        outputs = xp.concatenate([hidden, *inputs], 1) @ self._matrices["output"]
        delays = self._advance_delays(delays, outputs[:, :block_size])
        log_std = xp.clip(outputs[:, block_size:], *_LOG_STD_RANGE)
        return CellState(hidden, memory, delays), xp.concatenate([delays[:, -block_size:], log_std], 1)

    def forecast(self, state: CellState) -> tuple[CellState, Tensor]:
        """Feed the predicted block back. Return the state, and the block after it: (rows, block values)."""
        inputs = self._get_feedback(state.delays)
        hidden, memory = self._update_state(state.hidden, state.memory, inputs, self._forecast_gates)
        correction = self._xp.concatenate([hidden, *inputs], 1) @ self._forecast_output
        delays = self._advance_delays(state.delays, correction)
        return CellState(hidden, memory, delays), delays[:, -self._architecture.block_size :]

    def get_error_whitening(self) -> Tensor:
        """Return the matrix that maps a block's errors to components that the loss treats as independent."""
        identity = np.eye(self._architecture.block_size, dtype=np.float32)
        upper = np.triu(np.ones_like(identity), 1)
        return self._matrices["residual_whitening"] @ (self._matrices["error_mixing"] * upper + identity)

    def _get_feedback(self, delays: Tensor) -> list[Tensor]:
        return [self._site_types, delays @ self._matrices["feedback_projection"]]

    def _advance_delays(self, delays: Tensor, correction: Tensor) -> Tensor:
        return delays @ self._matrices["transition"] + correction @ self._matrices["output_projection"]

    def _update_state(
        self, hidden: Tensor, memory: Tensor, inputs: list[Tensor], kernel: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Apply the LSTM, whose gates have the weights `kernel`, and the gated layer."""
        xp, matrices = self._xp, self._matrices
        gates = xp.concatenate([*self._exchange_messages(hidden @ matrices["gates_exchange"], 0), *inputs], 1) @ kernel
        forget_gate, input_gate, output_gate, candidate = xp.split(gates, 4, 1)
        memory = self._sigmoid(forget_gate) * memory + self._sigmoid(input_gate) * xp.tanh(candidate)
        hidden = self._sigmoid(output_gate) * xp.tanh(memory)
        messages = xp.concatenate([*self._exchange_messages(hidden @ matrices["glu_exchange"], 1), self._site_types], 1)
        gate, value = xp.split(messages @ matrices["glu_input"], 2, 1)
        return hidden + (gate * self._sigmoid(gate) * value) @ matrices["glu_output"], memory

    def _exchange_messages(self, messages: Tensor, layer: int) -> list[Tensor]:
        """Shift a third of the columns one site to the right, and a third one site to the left."""
        if len(self._architecture.site_types) == 1:
            return [messages]
        xp, shift, size = self._xp, self._sequence_count, self._architecture.width // 3
        rightward, leftward = messages[:, :size], messages[:, size : 2 * size]
        received = [
            xp.concatenate([rightward[-shift:], rightward[:-shift]], 0),
            xp.concatenate([leftward[shift:], leftward[:shift]], 0),
            messages[:, 2 * size :],
        ]
        return received if self._gains is None else [xp.concatenate(received, 1) * self._gains[layer]]

    def _sigmoid(self, values: Tensor) -> Tensor:
        """NumPy has no logistic function, and its form through tanh cannot overflow."""
        return 0.5 + 0.5 * np.tanh(0.5 * values) if self._xp is np else self._xp.sigmoid(values)
