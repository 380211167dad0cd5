"""The thesis's architecture: an LSTM, two dense layers of the same width, and a linear output."""

from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.backend import tf


def get_layer_shapes(inputs: int, width: int, outputs: int) -> list[tuple[int, ...]]:
    """Return the weights' shapes, in Keras's order."""
    recurrent = [(inputs, 4 * width), (width, 4 * width), (4 * width,)]
    return [*recurrent, (width, width), (width,), (width, width), (width,), (width, outputs), (outputs,)]


def unflatten_weights(weights: Any, shapes: list[tuple[int, ...]]) -> list[Any]:
    """Split one flat vector into tensors of the given shapes."""
    parts = tf.split(weights, [int(np.prod(shape)) for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes)]


def advance_windows(layers: list[Any], sample: Any, hidden: Any, cell: Any, opens_window: bool) -> tuple[Any, Any]:
    """Apply one cell step to all open windows, whose states are stacked oldest first as (windows * batch, width)."""
    batch, width = sample.shape[0], layers[1].shape[0]
    input_term = tf.nn.bias_add(sample @ layers[0], layers[2])
    if hidden is None:
        gates, cell = input_term, tf.zeros([batch, width])
    else:
        gates = tf.reshape(tf.reshape(hidden @ layers[1], [-1, batch, 4 * width]) + input_term, [-1, 4 * width])
        if opens_window:  # a new window's state is zero, so it needs no product
            gates, cell = tf.concat([gates, input_term], axis=0), tf.pad(cell, [[0, batch], [0, 0]])
    return apply_gates(gates, cell)


def apply_gates(gates: Any, cell: Any) -> tuple[Any, Any]:
    """Return the hidden state and the cell state after the pre-activations `gates`, (batch, 4 * width)."""
    input_gate, forget_gate, candidate, output_gate = tf.split(gates, 4, axis=1)
    cell = tf.sigmoid(forget_gate) * cell + tf.sigmoid(input_gate) * tf.tanh(candidate)
    return tf.sigmoid(output_gate) * tf.tanh(cell), cell


def apply_dense_layers(layers: list[Any], hidden: Any) -> Any:
    """Map hidden states (batch, width) to predicted samples (batch, outputs)."""
    hidden = tf.tanh(tf.nn.bias_add(hidden @ layers[3], layers[4]))
    hidden = tf.tanh(tf.nn.bias_add(hidden @ layers[5], layers[6]))
    return tf.nn.bias_add(hidden @ layers[7], layers[8])


def initialize_weights(shapes: list[tuple[int, ...]], rng: np.random.Generator) -> Array:
    """Draw Keras's defaults: Glorot-uniform kernels, an orthogonal recurrent kernel, and a forget bias of one."""
    width = shapes[1][0]
    parts = [
        rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape)) if len(shape) == 2 else np.zeros(shape) for shape in shapes
    ]
    orthogonal, upper = np.linalg.qr(rng.normal(size=(4 * width, width)))
    parts[1] = (orthogonal * np.sign(np.diag(upper))).T
    parts[2][width : 2 * width] = 1.0
    return np.concatenate([part.ravel() for part in parts]).astype(np.float32)
