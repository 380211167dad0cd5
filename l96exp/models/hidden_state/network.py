"""The initializer's network and its gradient, in float32 NumPy.

The network is so small that TensorFlow's dispatch takes longer than its matrix products. It has a linear input layer,
residual SwiGLU layers with RMS normalization, and a linear output layer. `weights` alternates matrices and biases.
"""

from collections.abc import Sequence

import numpy as np

from l96exp.arrays import Array

# The architecture is empirical; `python -m benchmarks.hidden_state windows` measures it.
_WIDTH, _DEPTH = 128, 6
_GATE_GAIN, _VALUE_GAIN = 0.7, 0.3  # of the initial weights, relative to LeCun's normal initialization
_NORMALIZATION_EPSILON = 0.1
_LOG_STD_BOUNDS = (-5.0, 1.0)  # of the predicted log standard deviations


def initialize_weights(input_count: int, target_count: int, rng: np.random.Generator) -> list[Array]:
    """Return the weights of a network that predicts a mean and a log standard deviation for each target."""
    shapes = [(input_count, _WIDTH), *[(_WIDTH, _WIDTH)] * (2 * _DEPTH), (_WIDTH, 2 * target_count)]
    gains = [1.0, *[_GATE_GAIN, _VALUE_GAIN] * _DEPTH, 0.0]
    matrices = (gain * rng.normal(size=shape) / np.sqrt(shape[0]) for shape, gain in zip(shapes, gains))
    return [weight.astype(np.float32) for matrix in matrices for weight in (matrix, np.zeros((1, matrix.shape[1])))]


def apply_network(weights: Sequence[Array], inputs: Array) -> tuple[Array, Array]:
    """Return the means and the log standard deviations, each (examples, targets), for inputs (examples, features)."""
    return _apply_output_layer(weights, _apply_hidden_layers(weights, inputs)[0])


def compute_gradients(
    weights: Sequence[Array], inputs: Array, targets: Array, mask: Array
) -> tuple[float, list[Array]]:
    """Return the mean negative log likelihood of Laplace distributions, and its gradient by each of `weights`.

    Args:
        weights: The network.
        inputs: Shape (examples, features).
        targets: Shape (examples, targets).
        mask: 1 for the targets that count, and 0 for the others.
    """
    hidden, activations = _apply_hidden_layers(weights, inputs)
    means, log_stds = _apply_output_layer(weights, hidden)
    loss_weights, inverse_scales = mask / mask.sum(), 2**0.5 * np.exp(-log_stds)
    errors = (means - targets) * inverse_scales
    is_unclipped = (log_stds > _LOG_STD_BOUNDS[0]) & (log_stds < _LOG_STD_BOUNDS[1])
    output_gradient = np.hstack(
        [loss_weights * inverse_scales * np.sign(errors), loss_weights * is_unclipped * (1 - np.abs(errors))]
    )
    gradients, gradient = _differentiate_dense_layer(hidden, output_gradient), output_gradient @ weights[-2].T
    for index, activation in zip(range(len(weights) - 6, 0, -4), reversed(activations)):
        inverse_rms, normalized, sigmoid, swish, value = activation
        gate_gradient, value_gradient = gradient * value * (sigmoid + swish * (1 - sigmoid)), gradient * swish
        gradients[:0] = _differentiate_dense_layer(normalized, value_gradient)
        gradients[:0] = _differentiate_dense_layer(normalized, gate_gradient)
        normalized_gradient = gate_gradient @ weights[index].T + value_gradient @ weights[index + 2].T
        projection = np.vecdot(normalized_gradient, normalized)[:, None] / normalized.shape[1]
        gradient += inverse_rms * (normalized_gradient - normalized * projection)
    loss = float(np.vdot(loss_weights, np.abs(errors) + log_stds))
    return loss, _differentiate_dense_layer(inputs, gradient) + gradients


def _apply_hidden_layers(weights: Sequence[Array], inputs: Array) -> tuple[Array, list[tuple[Array, ...]]]:
    """The last hidden values, and each layer's activations for the backward pass."""
    hidden, activations = inputs @ weights[0] + weights[1], list[tuple[Array, ...]]()
    for index in range(2, len(weights) - 2, 4):
        inverse_rms = (np.vecdot(hidden, hidden)[:, None] / hidden.shape[1] + _NORMALIZATION_EPSILON) ** -0.5
        normalized = hidden * inverse_rms
        gate, value = (normalized @ weights[k] + weights[k + 1] for k in (index, index + 2))
        sigmoid = 0.5 + 0.5 * np.tanh(0.5 * gate)  # NumPy's tanh is vectorized, and SciPy's expit is not
        swish = gate * sigmoid
        hidden += swish * value
        activations.append((inverse_rms, normalized, sigmoid, swish, value))
    return hidden, activations


def _apply_output_layer(weights: Sequence[Array], hidden: Array) -> tuple[Array, Array]:
    means, log_stds = np.split(hidden @ weights[-2] + weights[-1], 2, axis=1)
    return means, np.clip(log_stds, *_LOG_STD_BOUNDS)


def _differentiate_dense_layer(inputs: Array, output_gradient: Array) -> list[Array]:
    return [inputs.T @ output_gradient, output_gradient.sum(axis=0, keepdims=True)]
