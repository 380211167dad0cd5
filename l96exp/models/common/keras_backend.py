"""Keras, and the few transformations that `keras.ops` lacks, for its TensorFlow and JAX backends.

TensorFlow is the default. With `KERAS_BACKEND=jax`, nothing here imports it.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

from l96exp.errors import UserError

_BACKEND = os.environ.setdefault("KERAS_BACKEND", "tensorflow")
if _BACKEND == "tensorflow":
    from l96exp.models.common.backend import tf
elif _BACKEND == "jax":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several workers can share a GPU
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")  # float32, not TF32
else:
    raise UserError(f"Training needs KERAS_BACKEND=tensorflow or jax; got {_BACKEND!r}. Unset KERAS_BACKEND.")

import keras  # noqa: E402  (after the backend's configuration)
from keras import ops  # noqa: E402

if keras.backend.backend() != _BACKEND:
    raise UserError(
        f"Keras was imported with the {keras.backend.backend()} backend, and training expects {_BACKEND}. "
        "Set KERAS_BACKEND to tensorflow or jax before importing Keras."
    )


def has_gpu() -> bool:
    """Return whether operations run on a GPU."""
    return jax.default_backend() == "gpu" if _BACKEND == "jax" else bool(tf.config.list_logical_devices("GPU"))


def select_cpu_device(index: int) -> contextlib.AbstractContextManager[Any]:
    """Return a context whose compiled functions run concurrently with those of other values of `index`."""
    if _BACKEND == "jax" or has_gpu():
        return contextlib.nullcontext()
    devices = tf.config.list_logical_devices("CPU")
    return tf.device(devices[index % len(devices)].name)


def compile_function(function: Callable[..., Any], *, use_xla: bool = True) -> Callable[..., Any]:
    """Trace a function of nested tensors. Without `use_xla`, TensorFlow starts sooner and runs slower."""
    if _BACKEND == "jax":
        return jax.jit(function)
    traces, lock = dict[tuple[Any, ...], Any](), threading.Lock()

    def call(*arguments: Any) -> Any:
        """Share one trace among the devices, for each of which `tf.function` would trace again."""
        paths, values = zip(*keras.tree.flatten_with_path(arguments))
        tensors = [value if isinstance(value, tf.Tensor) else tf.convert_to_tensor(value) for value in values]
        key = (paths, *((tensor.dtype, *tensor.shape.as_list()) for tensor in tensors))
        with lock:
            if key not in traces:
                with tf.device(None):
                    traces[key] = tf.function(
                        lambda *flat: function(*keras.tree.pack_sequence_as(arguments, flat)),
                        jit_compile=use_xla,
                        autograph=False,
                    ).get_concrete_function(*tensors)
                return traces[key](*tensors)  # compiles under the lock, so that the other devices find it cached
        # `key` has matched every shape and dtype. The public call would check them again, for a tenth of a step's time.
        return traces[key]._call_flat(tensors, traces[key].captured_inputs)

    return call


def compute_gradients(loss: Callable[..., tuple[Any, Any]], weights: Any, *arguments: Any) -> tuple[Any, Any]:
    """Differentiate `loss(weights, *arguments)`, which returns a scalar and auxiliary outputs.

    Returns:
        The gradients, nested like `weights`, and the auxiliary outputs.
    """
    if _BACKEND == "jax":
        return jax.grad(loss, has_aux=True)(weights, *arguments)
    with tf.GradientTape() as tape:
        tape.watch(weights)
        value, outputs = loss(weights, *arguments)
    return tape.gradient(value, weights), outputs


def scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, inputs: Any) -> tuple[Any, Any]:
    """Apply `step(state, inputs[index]) -> (state, output)` along the first axis, and stack the float32 outputs.

    `keras.ops.scan` on TensorFlow needs outputs shaped like the state, and sets no `maximum_iterations`, without which
    XLA cannot differentiate a loop.
    """
    if _BACKEND == "jax":
        return ops.scan(step, state, inputs)

    def run_step(index: Any, state: Any, outputs: Any) -> tuple[Any, Any, Any]:
        state, output = step(state, tf.gather(inputs, index))
        return index + 1, state, outputs.write(index, output)

    length = inputs.shape[0]
    initial = (0, state, tf.TensorArray(tf.float32, length))
    _, state, outputs = tf.while_loop(lambda index, *_: index < length, run_step, initial, maximum_iterations=length)
    return state, outputs.stack()


__all__ = ["compile_function", "compute_gradients", "has_gpu", "keras", "ops", "scan", "select_cpu_device"]
