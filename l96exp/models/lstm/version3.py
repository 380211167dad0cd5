"""Inference for stored fits of the modern recipe at model version 3. They can no longer be trained.

That network is the thesis's, shared by the sites. Each step reads the whitened newest delays of a site and its
neighbours, at one of five noise levels, and predicts the residual of a linear forecast from them.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from l96exp.arrays import Array
from l96exp.models.base import widen_feedback_bounds
from l96exp.models.common.backend import compile_graph, make_tensor_spec, tf
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.lstm.epochs import TrainedWeights
from l96exp.models.lstm.thesis_layers import apply_dense_layers, apply_gates, get_layer_shapes, unflatten_weights
from l96exp.packing import stored_as

# All constants are those with which these fits were trained.
_FEEDBACK_LEVEL = 3  # the noise level at which the network reads its own output
_SOFT_LIMIT, _MAX_MEDIAN_COMPONENT, _DETECTION_STEPS = 4.0, 4.0, 8
_MAX_ROWS = 2000  # sites * starts that are forecast at once


@dataclass(frozen=True)
class Version3Encoder:
    """The whitening and the linear forecast. Every array has a leading axis for the noise level."""

    grouping: ChannelGrouping = stored_as("layout")
    block_length: int = stored_as("block")
    noise_stds: Array = stored_as("noises")
    centres: Array = stored_as("centres")
    whitenings: Array = stored_as("whitenings")
    offsets: Array = stored_as("offsets")
    slopes: Array = stored_as("slopes")
    error_stds: Array = stored_as("scales")  # (levels, known delays, future values)
    error_factors: Array = stored_as("roots")  # (levels, known delays, block values, block values)

    def encode(self, history: Array, levels: Array, step_count: int | None = None) -> tuple[Array, Array, int]:
        """Return the inputs (steps, rows, values), and the last step's linear forecast and index of known delays."""
        grouping, (whitened, known) = self.grouping, self._whiten(history, levels, step_count)
        starts, shape = len(history), (len(history) * grouping.group_count, len(known), -1)
        linear = (whitened @ self.slopes[levels] + self.offsets[levels, None]).reshape(shape)
        limited = (whitened / np.sqrt(1 + np.square(whitened / _SOFT_LIMIT))).astype(np.float32)
        stencils = limited.reshape(shape).swapaxes(0, 1)[:, grouping.index_neighbors(starts)]
        flags = np.empty((len(known), shape[0], grouping.stencil_types.max() + 3), np.float32)
        flags[..., 2:], flags[..., 0] = (
            grouping.encode_stencil_types(starts),
            known[:, None] / self.error_stds.shape[1] - 1,
        )
        flags[..., 1] = np.log10(self.noise_stds[levels]).repeat(grouping.group_count) / 2 + 2
        return np.dstack([stencils.reshape(*flags.shape[:2], -1), flags]), linear[:, -1], known[-1] - 1

    def detect_levels(self, history: Array) -> Array:
        """Return each history's lowest noise level at which its whitened delays have a normal size."""
        levels = np.zeros(len(history), int)
        for level in range(len(self.noise_stds) - 1):
            whitened, known = self._whiten(history, levels, _DETECTION_STEPS)
            complete = whitened.reshape(len(history), self.grouping.group_count, len(known), -1)[
                :, :, known == known[-1]
            ]
            levels += (levels == level) & (np.median(np.abs(complete), axis=(1, 2)).max(axis=1) > _MAX_MEDIAN_COMPONENT)
        return levels

    def _whiten(self, history: Array, levels: Array, step_count: int | None) -> tuple[Array, Array]:
        """Return (starts, sites * steps, delay values), zero before the history, and each step's known delays."""
        grouping, (starts, length, _), delay_count = self.grouping, history.shape, self.error_stds.shape[1]
        ends = np.arange(length, 0, -self.block_length)[:step_count][::-1]
        if ends[0] < delay_count:
            history = np.pad(history, [(0, 0), (delay_count, 0), (0, 0)])
        windows = sliding_window_view(history, delay_count, axis=1)[:, ends - length - 1, :, ::-1]
        by_site = windows.reshape(starts, len(ends), grouping.group_count, grouping.group_size, -1).transpose(
            0, 2, 1, 4, 3
        )
        delays, known = by_site.reshape(starts, grouping.group_count * len(ends), -1), np.minimum(ends, delay_count)
        is_known = np.tile(np.arange(delays.shape[2]) < known[:, None] * grouping.group_size, (grouping.group_count, 1))
        return (delays - self.centres[levels, None]) @ self.whitenings[levels] * is_known, known


@dataclass(frozen=True)
class Version3Fit(TrainedWeights):
    """The point forecast starts with all leads at once if `is_direct`, and continues block by block."""

    encoder: Version3Encoder = stored_as("coding")
    input_size: int = stored_as("inputs")
    bounds: Array = stored_as("bounds")
    is_direct: bool = stored_as("is_direct")

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """See `FittedModel.rollout`."""
        chunk_count = min(len(history), -(-len(history) * self.encoder.grouping.group_count // _MAX_ROWS))
        return np.concatenate([self._roll_out(chunk, steps, rng) for chunk in np.array_split(history, chunk_count)])

    def _roll_out(self, history: Array, steps: int, rng: np.random.Generator | None) -> Array:
        encoder, grouping, (starts, end, channel_count) = self.encoder, self.encoder.grouping, history.shape
        (_, delay_count, future_size), block_size = encoder.error_stds.shape, encoder.error_factors.shape[2]
        leads, block_length = future_size // grouping.group_size, encoder.block_length
        path = np.concatenate([history, np.empty((starts, steps + leads, channel_count))], axis=1)
        low, high = (bound[:, None] for bound in widen_feedback_bounds(history, self.bounds))
        initial_state, levels = (
            [tf.zeros([starts * grouping.group_count, self.width])] * 2,
            encoder.detect_levels(history),
        )
        if self.is_direct and rng is None:
            inputs, linear, known = encoder.encode(history, levels)
            residuals = self._network(tf.constant(inputs), *initial_state)[0].numpy()[:, 2 * block_size :]
            future = linear + residuals * encoder.error_stds[levels.repeat(grouping.group_count), known]
            path[:, end : end + leads] = np.clip(grouping.ungroup_rows(future), low, high)
            end += leads
        levels, state, output = np.maximum(levels, _FEEDBACK_LEVEL), initial_state, path.copy()
        while end < history.shape[1] + steps:
            inputs, linear, known = encoder.encode(path[:, :end], levels, None if state is initial_state else 1)
            outputs, *state = self._network(tf.constant(inputs), *state)
            mean, log_std = np.split(outputs.numpy()[:, : 2 * block_size], 2, axis=1)
            if rng is not None:
                mean = mean + np.exp(np.clip(log_std, -9, 2)) * rng.standard_normal(mean.shape)
            errors = mean.reshape(starts, grouping.group_count, -1) @ encoder.error_factors[levels, known]
            block = grouping.ungroup_rows(linear[:, :block_size] + errors.reshape(mean.shape))
            # Clipping would put a kink in the path, which whitening turns into oscillation, so the path is scaled.
            excess = np.maximum(np.maximum(block / high, block / low).max(axis=1, keepdims=True), 1)
            path[:, max(0, end - delay_count) : end] /= excess
            path[:, end : end + block_length] = output[:, end : end + block_length] = block / excess
            end += block_length
        return output[:, history.shape[1] :][:, :steps]

    @functools.cached_property
    def _network(self) -> Any:
        """The function from inputs (steps, rows, values) and a state to the last step's outputs and the new state."""
        output_size = 2 * self.encoder.error_factors.shape[2] + self.encoder.error_stds.shape[2]
        layers = unflatten_weights(self.weights, get_layer_shapes(self.input_size, self.width, output_size))

        def run_network(inputs: Any, hidden: Any, cell: Any) -> tuple[Any, Any, Any]:
            def run_step(index: Any, hidden: Any, cell: Any) -> tuple[Any, Any, Any]:
                gates = tf.nn.bias_add(inputs[index] @ layers[0] + hidden @ layers[1], layers[2])
                return index + 1, *apply_gates(gates, cell)

            _, hidden, cell = tf.while_loop(lambda index, *_: index < tf.shape(inputs)[0], run_step, (0, hidden, cell))
            return apply_dense_layers(layers, hidden), hidden, cell

        state = tf.TensorSpec([None, self.width])
        return compile_graph(make_tensor_spec(3), state, state)(run_network).get_concrete_function()
