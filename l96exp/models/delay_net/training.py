"""Network training: the batches, the two losses and the optimiser loop."""

import functools
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import NoResultError
from l96exp.models.common.backend import apply_adam_update, compile_graph, make_tensor_spec, tf
from l96exp.models.delay_net.examples import JITTER_SIGNS, LossCallback, NetworkExamples
from l96exp.models.delay_net.network import initialize_weights, run_network, split_gaussian, unflatten_weights
from l96exp.models.delay_net.network_config import NetworkConfig
from l96exp.models.delay_net.tensor_operations import TENSORFLOW_OPERATIONS

# The optimiser's settings are heuristics; `benchmarks.quality` measures their combined effect.
_MAX_BATCH_SIZE, _MIN_BATCH_SIZE, _MIN_BATCHES_PER_EPOCH = 512, 16, 16
_MAX_ARC_LENGTH = 128  # a batch takes at most this many consecutive sites of a window, and treats them as a ring
_PEAK_LEARNING_RATE, _BASE_WIDTH = 1e-2, 64  # beyond the base width, the rate is inversely proportional to the width
_WARMUP_STEPS, _DECAY_FRACTION = 100, 0.7
_MAX_GRADIENT_NORM, _ADAM_BETA_2 = 1.0, 0.99
_CHARBONNIER_EPSILON = 0.03  # smooths the root mean square loss at zero
_VALIDATION_COUNT, _MAX_VALIDATION_INTERVAL = 20, 1000
_MIN_Z_SCORE = 2.0  # of the validation gain over the linear forecast; below it, the network is discarded

_SCALAR, _VECTOR, _MATRIX = (make_tensor_spec(rank) for rank in range(3))
_EXAMPLES_SPEC = NetworkExamples(
    _MATRIX, make_tensor_spec(2, "int32"), _MATRIX, _MATRIX, make_tensor_spec(2, "bool"), _MATRIX, _MATRIX
)


def convert_examples(examples: NetworkExamples) -> NetworkExamples:
    """Convert the arrays to tensors."""
    return NetworkExamples(*map(tf.convert_to_tensor, examples))


def train_network(
    training: NetworkExamples,
    validation: NetworkExamples,
    group_count: int,
    config: NetworkConfig,
    is_gaussian: bool,
    rng: np.random.Generator,
    callback: LossCallback,
) -> tuple[Array, Array]:
    """Train by AdamW with gradient clipping and a trapezoidal learning rate schedule.

    Args:
        training: The training examples, as tensors.
        validation: The validation examples, as tensors.
        group_count: The number of rows per window.
        config: The network's size and training budget.
        is_gaussian: Minimize the Gaussian negative log likelihood, rather than the root mean square error.
        rng: The source of the initial weights and the batches.
        callback: Receives the losses after each validation.

    Returns:
        The layer sizes, and the flat weights with the lowest validation loss.

    Raises:
        NoResultError: A loss is not finite.
    """
    input_size = training.inputs.shape[1] * training.neighbour_rows.shape[1] + training.covariates.shape[1]
    output_size = training.targets.shape[1] * (2 if is_gaussian else 1)
    sizes = np.array([input_size, *[config.width] * config.depth, output_size], dtype=np.int32)
    compute_losses, run_steps = _build_graphs(config.depth, is_gaussian, config.has_shift)
    copy_count = len(JITTER_SIGNS) if is_gaussian else 1
    arc_length = min(group_count, _MAX_ARC_LENGTH) if config.has_shift else 1

    def validate(weights: Any) -> Array:
        return np.asarray(compute_losses(weights, sizes, validation, tf.range(len(validation.targets)), group_count))

    initial_weights = best_weights = initialize_weights(sizes, rng)
    initial_losses = best_losses = validate(best_weights)
    state = (best_weights, np.zeros_like(best_weights), np.zeros_like(best_weights))
    chunk_count = max(min(_VALIDATION_COUNT, config.step_count), config.step_count // _MAX_VALIDATION_INTERVAL)
    for chunk in range(chunk_count):
        steps = np.arange(config.step_count * chunk // chunk_count, config.step_count * (chunk + 1) // chunk_count)
        batches = _sample_batches(len(training.targets), group_count, copy_count, arc_length, len(steps), rng)
        schedule = np.float32(steps[0]), _compute_learning_rates(steps, config), np.float32(config.weight_decay)
        state, loss_sum = run_steps(state, sizes, training, batches, arc_length, schedule)
        losses = validate(state[0])
        if not (np.isfinite(loss_sum) and np.isfinite(losses).all()):
            raise NoResultError(
                f"Training diverged: the loss of delay_net was not finite by step {steps[-1] + 1}. "
                "Check the data for extreme values, or use the default jitter, leap_jitter and width."
            )
        if losses.mean() < best_losses.mean():
            best_losses, best_weights = losses, np.asarray(state[0])
        callback(int(steps[-1]) + 1, float(loss_sum) / len(steps), float(losses.mean()))
    gains = initial_losses - best_losses
    is_significant = gains.mean() > _MIN_Z_SCORE * gains.std() / np.sqrt(len(gains))
    return sizes, best_weights if is_significant else initial_weights


def _compute_learning_rates(steps: Array, config: NetworkConfig) -> Array:
    peak = _PEAK_LEARNING_RATE * min(1, _BASE_WIDTH / config.width)
    warmup = (steps + 1) / min(_WARMUP_STEPS, config.step_count)
    decay = (1 - steps / config.step_count) / _DECAY_FRACTION
    return (peak * np.minimum(np.minimum(warmup, decay), 1)).astype(np.float32)


def _sample_batches(
    row_count: int, group_count: int, copy_count: int, arc_length: int, batch_count: int, rng: np.random.Generator
) -> Array:
    """Return row indices (batches, batch size): `arc_length` consecutive groups from every copy of random windows."""
    batch_size = min(_MAX_BATCH_SIZE, max(_MIN_BATCH_SIZE, row_count // _MIN_BATCHES_PER_EPOCH))
    shape = (batch_count, max(1, round(batch_size / (copy_count * arc_length))), 1, 1)
    windows = rng.integers(row_count // (copy_count * group_count), size=shape)
    groups = (rng.integers(group_count, size=shape) + np.arange(arc_length)) % group_count
    rows = (copy_count * windows + np.arange(copy_count)[:, None]) * group_count + groups
    return rows.reshape(batch_count, -1).astype(np.int32)


def _compute_masked_losses(outputs: Any, examples: NetworkExamples, rows: Any, is_gaussian: bool) -> Any:
    """Return each example's loss, to which missing outputs contribute nothing."""
    mean, log_std = outputs, None
    if is_gaussian:
        mean, log_std = split_gaussian(TENSORFLOW_OPERATIONS, outputs, tf.shape(outputs)[1] // 2)
    is_missing = tf.cast(tf.gather(examples.is_missing, rows), tf.float32)
    errors = tf.gather(examples.targets, rows) - mean + ((mean @ examples.decoder) * is_missing) @ examples.encoder
    if log_std is None:  # a squared loss would be dominated by rare large residuals
        return tf.sqrt(_CHARBONNIER_EPSILON + tf.reduce_mean(tf.square(errors), axis=1))
    is_observed = 1 - tf.pad(is_missing, [[0, 0], [0, tf.shape(mean)[1] - tf.shape(is_missing)[1]]])
    return tf.reduce_mean(is_observed * (0.5 * tf.square(errors * tf.exp(-log_std)) + log_std), axis=1)


@functools.cache
def _build_graphs(depth: int, is_gaussian: bool, has_shift: bool) -> tuple[Any, Any]:
    """Return the graphs for the losses and for a run of optimiser steps. Each is traced once for all fits."""

    def compute_losses(weights: Any, sizes: Any, examples: NetworkExamples, rows: Any, ring_size: Any) -> Any:
        inputs = examples.inputs, tf.gather(examples.neighbour_rows, rows), tf.gather(examples.covariates, rows)
        layers = unflatten_weights(TENSORFLOW_OPERATIONS, weights, sizes)
        outputs = run_network(TENSORFLOW_OPERATIONS, layers, *inputs, ring_size if has_shift else None)
        return _compute_masked_losses(outputs, examples, rows, is_gaussian)

    def run_steps(
        state: Any, sizes: Any, examples: NetworkExamples, batches: Any, ring_size: Any, schedule: Any
    ) -> Any:
        first_step, learning_rates, weight_decay = schedule

        def run_step(index: Any, state: Any, loss_sum: Any) -> tuple[Any, Any, Any]:
            weights, first_moment, second_moment = state
            with tf.GradientTape() as tape:
                tape.watch(weights)
                loss = tf.reduce_mean(compute_losses(weights, sizes, examples, batches[index], ring_size))
            gradient = tf.clip_by_norm(tape.gradient(loss, weights), _MAX_GRADIENT_NORM)
            rate, step = learning_rates[index], first_step + tf.cast(index + 1, tf.float32)
            decayed = weights * (1 - weight_decay * rate)
            state = apply_adam_update(decayed, first_moment, second_moment, gradient, step, rate, _ADAM_BETA_2)
            return index + 1, state, loss_sum + loss

        step_count = tf.shape(batches)[0]
        return tf.while_loop(lambda index, *_: index < step_count, run_step, (0, state, 0.0), parallel_iterations=1)[1:]

    sizes, size = tf.TensorSpec([depth + 2], "int32"), make_tensor_spec(0, "int32")
    batches, schedule = make_tensor_spec(2, "int32"), (_SCALAR, _VECTOR, _SCALAR)
    return (
        compile_graph(_VECTOR, sizes, _EXAMPLES_SPEC, make_tensor_spec(1, "int32"), size)(compute_losses),
        compile_graph((_VECTOR,) * 3, sizes, _EXAMPLES_SPEC, batches, size, schedule)(run_steps),
    )
