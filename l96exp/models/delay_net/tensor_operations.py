"""The array operations of the networks in TensorFlow, for training and long rollouts."""

from typing import Any

from l96exp.models.common.backend import tf
from l96exp.models.delay_net.operations import Operations


class TensorOperations(Operations):
    """The TensorFlow backend. Shapes may be unknown at tracing time."""

    concatenate = staticmethod(tf.concat)
    maximum = staticmethod(tf.maximum)
    exp = staticmethod(tf.exp)
    clip = staticmethod(tf.clip_by_value)
    cast = staticmethod(tf.cast)
    rsqrt = staticmethod(tf.math.rsqrt)

    def reduce_row_max(self, values: Any) -> Any:
        return tf.reduce_max(values, axis=1, keepdims=True)

    def apply_layer(self, values: Any, weights: Any, bias: Any, is_output: bool = False) -> Any:
        outputs = tf.nn.bias_add(values @ weights, bias)
        return outputs if is_output else tf.nn.silu(outputs)

    def gather_rows(self, values: Any, indices: Any) -> Any:
        return tf.reshape(tf.gather(values, indices), [tf.shape(indices)[0], -1])

    def index_rows(self, values: Any) -> Any:
        return tf.range(tf.shape(values)[0])[:, None]

    def permute_blocks(self, values: Any, permutation: Any, inverse: Any) -> Any:
        """The custom gradient applies `inverse`, which is much faster than the gradient of a gather."""

        def permute(tensor: Any, indices: Any) -> Any:
            blocks = tf.reshape(tensor, [tf.size(indices), -1])
            return tf.reshape(tf.gather(blocks, tf.reshape(indices, [-1])), tf.shape(tensor))

        return tf.custom_gradient(lambda x: (permute(x, permutation), lambda gradient: permute(gradient, inverse)))(
            values
        )

    def split(self, vector: Any, lengths: list[Any], shapes: list[Any]) -> list[Any]:
        parts = tf.split(vector, tf.stack(lengths), num=len(lengths))
        return [part if len(shape) == 1 else tf.reshape(part, shape) for part, shape in zip(parts, shapes)]


TENSORFLOW_OPERATIONS = TensorOperations()
