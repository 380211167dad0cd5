"""TensorFlow, imported quietly and configured so that results do not depend on the number of cores."""

import atexit
import contextlib
import importlib.metadata
import os
import platform
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from l96exp.parallel import get_thread_count

MAX_CPU_DEVICES = 8  # bounds the idle thread pools on a large machine, and the shards of a batch
# Eigen's matrix product and 512-bit vectors make an LSTM step faster than YNNPACK's. To compare, run
# `benchmarks.throughput` with and without an empty XLA_FLAGS.
# XLA aborts on a flag that it does not know, so they apply only to the version that they were checked with.
_XLA_FLAGS, _XLA_FLAGS_VERSION = "--xla_cpu_experimental_ynn_fusion_type= --xla_cpu_prefer_vector_width=512", "2.22."
_CPU_ONLY_FLAG = "--tf_xla_persistent_cache_device_types=CPU"


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, to which TensorFlow's C++ start-up writes before it reads any log setting."""
    sys.stderr.flush()
    original, sink = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
        os.close(sink)


def _configure_devices() -> None:
    """Run whole operations concurrently and split none, so that every sum keeps its order."""
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(get_thread_count())
    # XLA executes on its device's intra-op pool, so concurrent XLA programs need one logical device each.
    devices = [tf.config.LogicalDeviceConfiguration()] * min(get_thread_count(), MAX_CPU_DEVICES)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    if tf.config.list_physical_devices("GPU"):
        # TF32 has 10 mantissa bits, too few for forecast errors of 1e-3 standard deviations.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.config.experimental.enable_op_determinism()


def _start_xla() -> None:
    """Initialize XLA, which reads its flags once."""
    tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.zeros(1))


@contextlib.contextmanager
def _set_xla_flags() -> Iterator[None]:
    """Set the flag variables that the user has not. Other libraries and child processes do not see them afterwards."""
    flags = {}
    if platform.machine() == "x86_64" and importlib.metadata.version("tensorflow").startswith(_XLA_FLAGS_VERSION):
        flags["XLA_FLAGS"] = _XLA_FLAGS
        if get_thread_count() > 1:
            # Each logical device compiles for itself. Through this cache, only the first one does.
            atexit.register(shutil.rmtree, directory := tempfile.mkdtemp(prefix="l96exp-xla-"), ignore_errors=True)
            flags["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={shlex.quote(directory)} {_CPU_ONLY_FLAG}"
    added = {name: value for name, value in flags.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # several workers can share a GPU
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")  # one intra-op pool for each logical device
with _suppress_stderr(), _set_xla_flags():
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    with contextlib.suppress(RuntimeError):  # the calling program has already initialized TensorFlow
        _configure_devices()
    _start_xla()  # its start-up logs too


def compile_graph(*signature: Any, compiled: bool = False) -> Any:
    """Return a `tf.function` decorator.

    Args:
        signature: Tensor specifications. With unknown dimensions, one trace serves every later fit.
        compiled: Whether to compile the graph with XLA.
    """
    return tf.function(input_signature=signature or None, jit_compile=compiled, autograph=False)


def make_tensor_spec(rank: int, dtype: str = "float32") -> Any:
    """Return the specification of a tensor with `rank` dimensions of any size."""
    return tf.TensorSpec([None] * rank, dtype)


def apply_adam_update(
    weights: Any, first_moment: Any, second_moment: Any, gradient: Any, step: Any, learning_rate: Any, beta_2: float
) -> tuple[Any, Any, Any]:
    """Return the weights and both moments after update number `step` (from 1) of Adam.

    This is `keras.optimizers.Adam` with its defaults beta_1 = 0.9 and epsilon = 1e-7, as a pure function, so that one
    traced loop can train any weights.
    """
    first_moment += 0.1 * (gradient - first_moment)
    second_moment += (1 - beta_2) * (tf.square(gradient) - second_moment)
    learning_rate *= tf.sqrt(1 - beta_2**step) / (1 - 0.9**step)
    return weights - learning_rate * first_moment / (tf.sqrt(second_moment) + 1e-7), first_moment, second_moment


__all__ = ["apply_adam_update", "compile_graph", "make_tensor_spec", "tf"]
