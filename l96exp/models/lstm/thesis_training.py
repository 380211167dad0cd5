"""Training the LSTM as the thesis does: a fixed set of windows, a constant rate, and several fed-back steps."""

import functools
from typing import Any

import numpy as np

from l96exp.arrays import Array, require_memory
from l96exp.data.windows import Segment
from l96exp.models.base import Task
from l96exp.models.common.backend import apply_adam_update, compile_graph, tf
from l96exp.models.lstm.epochs import EpochTrainer, TrainedWeights
from l96exp.models.lstm.thesis_layers import get_layer_shapes, initialize_weights, unflatten_weights
from l96exp.models.lstm.thesis_network import ThesisFit, compute_window_loss

_LEARNING_RATE, _BETA_2 = 1e-3, 0.999  # Keras's defaults for Adam, which the thesis uses
_PATIENCE = 100  # epochs, from the thesis's stopping rule
_VALIDATION_BATCH_SIZE = 64  # affects only speed


def should_stop(validation_losses: Array) -> bool:
    """Apply the thesis's rule: 100 epochs past the minimum, the loss has risen by a factor that depends on it."""
    best_epoch = int(np.argmin(validation_losses))
    lowest = validation_losses[best_epoch]
    factor = 2.0 if lowest < 5 else 1.5 if lowest < 10 else 1.1
    return len(validation_losses) - 1 - best_epoch >= _PATIENCE and bool(validation_losses[-1] > factor * lowest)


@functools.lru_cache(maxsize=2)
def _compile_functions(window: int, channels: int, width: int) -> tuple[Any, Any]:
    """Return the functions that train on, and sum the loss over, a stack of batches."""
    shapes = get_layer_shapes(channels, width, channels)

    @compile_graph()
    def run_updates(state: Any, iterations: Any, batches: Any) -> tuple[Any, Any]:
        def run_step(index: Any, state: Any, total: Any) -> tuple[Any, Any, Any]:
            with tf.GradientTape() as tape:
                tape.watch(state[0])
                loss = compute_window_loss(unflatten_weights(state[0], shapes), batches[index], window)
            count = iterations + tf.cast(index + 1, tf.float32)
            gradient = tape.gradient(loss, state[0])
            return (
                index + 1,
                apply_adam_update(state[0], state[1], state[2], gradient, count, _LEARNING_RATE, _BETA_2),
                total + loss,
            )

        return tf.while_loop(lambda index, *_: index < batches.shape[0], run_step, (0, state, 0.0))[1:]

    @compile_graph()
    def sum_losses(weights: Any, batches: Any) -> Any:
        layers = unflatten_weights(weights, shapes)
        losses = tf.map_fn(lambda batch: compute_window_loss(layers, batch, window), batches, parallel_iterations=8)
        return tf.reduce_sum(losses)

    return run_updates, sum_losses


def _stack_batches(windows: Array, size: int) -> list[Array]:
    """Return a stack of equal batches, then the remainder as a stack of one."""
    whole = len(windows) // size * size
    stacks = [windows[:whole].reshape(-1, size, *windows.shape[1:]), windows[None, whole:]]
    return [stack for stack in stacks if stack.size]


class ThesisTrainer(EpochTrainer[ThesisFit]):
    """One training run, equal to Keras's `fit`."""

    def __init__(
        self,
        task: Task,
        seed: int,
        examples: int,
        width: int,
        epochs: int,
        minutes: float | None,
        batch_size: int,
        loss_steps: int,
    ) -> None:
        self.seed, self.batch_size = seed, batch_size
        channels, length, count = task.train.shape[1], task.window + loss_steps, min(examples, len(task.train))
        activations = 64 * min(batch_size, count) * loss_steps * length * width
        needed = 24 * count * length * channels + activations + 200 * width * (width + channels)
        require_memory(needed, f"Training on {count:,} windows", "Lower examples, batch_size or width.")
        rng = np.random.default_rng(seed)

        def sample_windows(segment: Segment) -> Array:
            origins = segment.sample_origins(task.window, loss_steps, count, rng)
            return np.hstack(
                [segment.get_inputs(origins, task.window), segment.get_targets(origins, loss_steps)]
            ).astype(np.float32)

        self.train, self.validation = sample_windows(task.training_segment), sample_windows(task.validation_segment)
        self._run_updates, self._sum_losses = _compile_functions(task.window, channels, width)
        weights = initialize_weights(get_layer_shapes(channels, width, channels), rng)
        super().__init__(weights, width, epochs, minutes)
        self.state["optimiser"] = np.array([weights, 0 * weights, 0 * weights])

    def _should_stop_early(self, validation_losses: Array) -> bool:
        return should_stop(validation_losses)

    def _train_epoch(self, epoch: int) -> tuple[float, float, Array]:
        size = self.batch_size
        shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.train)
        optimizer, iterations, train_loss = tuple(self.state["optimiser"]), epoch * -(-len(shuffled) // size), 0.0
        for batches in _stack_batches(shuffled, size):
            optimizer, total = self._run_updates(optimizer, tf.constant(iterations, tf.float32), batches)
            iterations += len(batches)
            train_loss += float(total) * batches.shape[1] / len(shuffled)
        validation_loss = sum(
            float(self._sum_losses(optimizer[0], batches)) * batches.shape[1] / len(self.validation)
            for batches in _stack_batches(self.validation, _VALIDATION_BATCH_SIZE)
        )
        self.state["optimiser"] = np.array(optimizer)
        return train_loss, validation_loss, np.asarray(optimizer[0])

    def _build_fit(self, trained: TrainedWeights) -> ThesisFit:
        return ThesisFit(**vars(trained))
