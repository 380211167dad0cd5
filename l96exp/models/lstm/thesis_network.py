"""The LSTM as the thesis uses it: its loss and its rollouts.

Each prediction restarts the LSTM on its own window. Overlapping windows read the same sample at the same
position, so their states advance_windows together in one wide matrix product. The mathematics is unchanged.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.backend import compile_graph, tf
from l96exp.models.lstm.epochs import TrainedWeights
from l96exp.models.lstm.thesis_layers import advance_windows, apply_dense_layers, get_layer_shapes, unflatten_weights
from l96exp.parallel import map_in_threads

_MIN_SEQUENTIAL_STARTS = 24  # from this many starts on, one window at a time fills the matrix products
_STARTS_PER_THREAD = 100  # bounds the activations of one call


def compute_window_loss(layers: list[Any], windows: Any, window: int) -> Any:
    """Return the squared error of the fed-back steps after `window` samples, summed per window and averaged."""
    batch, steps = windows.shape[0], windows.shape[1] - window
    samples, predictions = tf.unstack(windows[:, :window], axis=1), []
    hidden: Any = None
    cell: Any = None
    for position in range(window + steps - 1):
        hidden, cell = advance_windows(layers, samples[position], hidden, cell, opens_window=position < steps)
        if position >= window - 1:
            predictions.append(apply_dense_layers(layers, hidden[:batch]))
            samples.append(predictions[-1])
            hidden, cell = (hidden[batch:], cell[batch:]) if hidden.shape[0] > batch else (None, None)
    predicted, truth = tf.stack(predictions, axis=1), windows[:, window:]
    truth = tf.where(tf.math.is_nan(truth), tf.stop_gradient(predicted), truth)  # a missing cell adds no error
    return tf.reduce_sum(tf.square(predicted - truth)) / batch


@compile_graph(compiled=True)
def _roll_out_overlapping(layers: list[Any], history: Any, steps: int) -> Any:
    """Forecast (steps, batch, channels), advancing all overlapping windows together."""
    batch, window, _ = history.shape
    initial_state = tf.zeros([(window - 1) * batch, layers[1].shape[0]])

    def run_step(index: Any, sample: Any, hidden: Any, cell: Any, path: Any) -> tuple[Any, ...]:
        sample = tf.where(index < window, history[:, tf.minimum(index, window - 1)], sample)
        hidden, cell = advance_windows(layers, sample, hidden if window > 1 else None, cell, opens_window=True)
        prediction = apply_dense_layers(layers, hidden[:batch])
        return index + 1, prediction, hidden[batch:], cell[batch:], path.write(index, prediction)

    count = window - 1 + steps
    start = (0, history[:, 0], initial_state, initial_state, tf.TensorArray(tf.float32, count))
    return tf.while_loop(lambda index, *_: index < count, run_step, start)[-1].stack()[window - 1 :]


@compile_graph()
def _roll_out_sequentially(layers: list[Any], history: Any, steps: Any) -> Any:
    """Forecast (steps, batch, channels) one window at a time, which computes no state that goes unused."""
    batch, window, _ = history.shape
    zero = tf.zeros([batch, layers[1].shape[0]])

    def run_step(index: Any, recent: Any, path: Any) -> tuple[Any, ...]:
        def read_sample(position: Any, hidden: Any, cell: Any) -> tuple[Any, ...]:
            return position + 1, *advance_windows(layers, recent[position], hidden, cell, opens_window=False)

        prediction = apply_dense_layers(
            layers, tf.while_loop(lambda position, *_: position < window, read_sample, (0, zero, zero))[1]
        )
        return index + 1, tf.concat([recent[1:], prediction[None]], axis=0), path.write(index, prediction)

    start = (0, tf.transpose(history, [1, 0, 2]), tf.TensorArray(tf.float32, steps))
    return tf.while_loop(lambda index, *_: index < steps, run_step, start)[-1].stack()


@dataclass(frozen=True)
class ThesisFit(TrainedWeights):
    """An LSTM that was trained by the thesis's recipe."""

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """See `Fitted.rollout`."""
        layers = unflatten_weights(self.weights, get_layer_shapes(history.shape[2], self.width, history.shape[2]))
        history = history.astype(np.float32)
        if len(history) < _MIN_SEQUENTIAL_STARTS:
            return _roll_out_overlapping(layers, history, steps).numpy().transpose(1, 0, 2).astype(float)
        chunks = np.array_split(history, max(1, len(history) // _STARTS_PER_THREAD))
        paths = map_in_threads(lambda chunk: _roll_out_sequentially(layers, chunk, tf.constant(steps)), chunks)
        return np.concatenate(paths, axis=1).transpose(1, 0, 2).astype(float)
