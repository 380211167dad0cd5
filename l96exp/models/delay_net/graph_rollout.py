"""The one-step network's rollout as a TensorFlow graph, which is faster than NumPy for long or large rollouts."""

import functools
from typing import Any

from l96exp.models.common.backend import compile_graph, make_tensor_spec, tf
from l96exp.models.delay_net.network import advance_delays
from l96exp.models.delay_net.tensor_operations import TENSORFLOW_OPERATIONS


@functools.cache
def build_rollout_graph(layer_count: int, use_xla: bool) -> Any:
    """Return a graph from the delays, the noise and the constants of `advance_delays` to (steps, rows, channels)."""

    def run_rollout(delays: Any, noise: Any, *constants: Any) -> Any:
        step_count, channel_count = tf.shape(noise)[0], tf.shape(noise)[2]

        def run_step(step: Any, delays: Any, outputs: Any) -> tuple[Any, Any, Any]:
            advanced = advance_delays(TENSORFLOW_OPERATIONS, delays, noise[step], channel_count, *constants)
            return step + 1, tf.ensure_shape(advanced, delays.shape), outputs.write(step, advanced[:, :channel_count])

        initial = (0, delays, tf.TensorArray(tf.float64, step_count))
        return tf.while_loop(lambda step, *_: step < step_count, run_step, initial, parallel_iterations=1)[2].stack()

    if use_xla:
        return compile_graph(compiled=True)(run_rollout)
    matrix, vector = make_tensor_spec(2, "float64"), make_tensor_spec(1, "float64")
    stencil = (make_tensor_spec(2, "int32"), make_tensor_spec(2))
    layers = [(make_tensor_spec(2), make_tensor_spec(1))] * layer_count
    linear_maps = (vector, vector, matrix, matrix, matrix)
    return compile_graph(matrix, make_tensor_spec(3), (matrix, matrix), stencil, layers, linear_maps)(run_rollout)
