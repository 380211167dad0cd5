"""The residual network that all groups share, written once for NumPy and TensorFlow."""

from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.models.delay_net.network_config import SHIFT_OFFSETS
from l96exp.models.delay_net.operations import Operations

type Layers = list[tuple[Any, Any]]  # each layer's weight matrix and bias

_SATURATION_LIMIT = 4.0  # standard deviations; bounds the network's response to an out-of-distribution history
_RESIDUAL_GAIN = 0.7  # heuristic: scales the initial residual branches, so that their sum stays of order 1
_LOG_STD_LIMITS = (-9.0, 2.0)  # relative to the linear forecast's error; keep the likelihood finite


def saturate(operations: Operations, whitened: Any) -> Any:
    """Clip whitened delays softly, and cast them to float32."""
    whitened = operations.cast(whitened, "float32")
    relative = whitened / _SATURATION_LIMIT
    return whitened * operations.rsqrt(1 + relative * relative)


def initialize_weights(layer_sizes: Array, rng: np.random.Generator) -> Array:
    """Return a flat weight vector. The last layer is zero, so training starts from the linear forecast."""
    gains = [1.0, *[_RESIDUAL_GAIN] * (len(layer_sizes) - 3), 0.0]
    layers = [
        np.concatenate([rng.normal(size=fan_in * fan_out) * gain / np.sqrt(fan_in), np.zeros(fan_out)])
        for fan_in, fan_out, gain in zip(layer_sizes, layer_sizes[1:], gains)
    ]
    return np.concatenate(layers).astype(np.float32)


def unflatten_weights(operations: Operations, weights: Any, layer_sizes: Any) -> Layers:
    """Split a flat weight vector into layers. `layer_sizes` runs from the input to the output."""
    shapes = [(layer_sizes[k], layer_sizes[k + 1]) for k in range(layer_sizes.shape[0] - 1)]
    lengths = [length for fan_in, fan_out in shapes for length in (fan_in * fan_out, fan_out)]
    arrays = operations.split(weights, lengths, [item for shape in shapes for item in (shape, shape[1:])])
    return list(zip(arrays[::2], arrays[1::2]))


def run_network(
    operations: Operations, layers: Layers, inputs: Any, neighbour_rows: Any, covariates: Any, ring_size: Any = None
) -> Any:
    """Run the forward pass.

    Args:
        operations: The array backend.
        layers: From `unflatten_weights`.
        inputs: (input rows, features).
        neighbour_rows: (rows, stencil): the input rows that each output row reads.
        covariates: (rows, covariates).
        ring_size: If given, each run of this many rows is a ring, around which the channel shift moves activations.

    Returns:
        (rows, outputs).
    """
    hidden = operations.concatenate([operations.gather_rows(inputs, neighbour_rows), covariates], axis=1)
    permutations = None
    if ring_size is not None:
        permutations = [_index_shift(operations.index_rows(neighbour_rows), ring_size, sign) for sign in (1, -1)]
    for index, layer in enumerate(layers[:-1]):
        activation = operations.apply_layer(hidden, *layer)
        if index and permutations:
            activation = operations.permute_blocks(activation, *permutations)
        hidden = hidden + activation if index else activation
    return operations.apply_layer(hidden, *layers[-1], is_output=True)


def split_gaussian(operations: Operations, outputs: Any, channel_count: Any) -> tuple[Any, Any]:
    """Split (rows, 2 * channel_count) into the mean and the clipped log standard deviation."""
    return outputs[:, :channel_count], operations.clip(outputs[:, channel_count:], *_LOG_STD_LIMITS)


def advance_delays(
    operations: Operations,
    delays: Any,
    noise: Any,
    channel_count: Any,
    bounds: Any,
    stencil: Any,
    layers: Layers,
    linear_maps: Any,
) -> Any:
    """Advance delay vectors (rows, inputs) by one sample of the one-step network, given standard normal `noise`."""
    (low, high), (centre, offset, to_features, to_forecast, decoder) = bounds, linear_maps
    centred = delays - centre
    outputs = run_network(operations, layers, saturate(operations, centred @ to_features), *stencil)
    mean, log_std = split_gaussian(operations, outputs, channel_count)
    residual = operations.cast(mean + operations.exp(log_std) * noise, "float64") @ decoder
    value = offset + centred @ to_forecast + residual
    # Clipping would make the history non-smooth, which whitening amplifies into a lasting oscillation.
    # Rescaling the whole delay vector keeps it smooth.
    excess = operations.reduce_row_max(operations.maximum(value / high, value / low))
    return operations.concatenate([value, delays[:, :-channel_count]], axis=1) / operations.maximum(excess, 1)


def _index_shift(rows: Any, ring_size: Any, sign: int) -> Any:
    """Return the source block of each quarter of each row, (rows, 4)."""
    offsets = sign * np.array(SHIFT_OFFSETS, np.int32)
    source_rows = rows // ring_size * ring_size + (rows + offsets) % ring_size
    return source_rows * len(offsets) + np.arange(len(offsets), dtype=np.int32)
