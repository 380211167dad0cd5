"""The thesis's recipe written plainly in Keras: the baseline for speed. It prints its measure_timings as JSON."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from l96exp.arrays import Array
from l96exp.data.simulated import simulate_dataset
from l96exp.data.windows import Segment
from l96exp.parameters.groups import Simulation

LOSS_STEPS = 5


def build_one_step_model(window: int, channels: int, width: int = 200) -> Any:
    """Build the network that maps the last `window` samples to the next."""
    dense = [keras.layers.Dense(width, activation="tanh") for _ in range(2)]
    return keras.Sequential(
        [keras.Input((window, channels)), keras.layers.LSTM(width), *dense, keras.layers.Dense(channels)]
    )


def build_multi_step_model(step: Any) -> Any:
    """Chain five fed-back steps over a sliding window, and compile them with the thesis's loss."""
    window = history = keras.Input(step.input_shape[1:])
    outputs = []
    for _ in range(LOSS_STEPS):
        outputs.append(step(window)[:, None])
        window = keras.ops.concatenate([window[:, 1:], outputs[-1]], axis=1)
    model = keras.Model(history, keras.ops.concatenate(outputs, axis=1))
    model.compile(
        keras.optimizers.Adam(1e-3), lambda truth, forecast: keras.ops.sum((truth - forecast) ** 2, axis=(1, 2))
    )
    return model


def build_rollout_function(step: Any) -> Callable[[Array, int], Array]:
    """Return a Python loop around one `tf.function` step."""
    compiled = tf.function(step)

    def rollout(history: Array, steps: int) -> Array:
        window, path = tf.constant(history, tf.float32), []
        for _ in range(steps):
            path.append(compiled(window)[:, None])
            window = tf.concat([window[:, 1:], path[-1]], axis=1)
        return np.concatenate(path, axis=1)

    return rollout


def sample_windows(segment: Segment, window: int, seed: int) -> tuple[Array, Array]:
    """Sample 5,000 random histories, and the five samples after each."""
    origins = segment.sample_origins(window, LOSS_STEPS, 5000, np.random.default_rng(seed))
    return segment.get_inputs(origins, window).astype(np.float32), segment.get_targets(origins, LOSS_STEPS).astype(
        np.float32
    )


def measure_timings(s: int = 4, window: int = 19) -> dict[str, float]:
    """Return the seconds for a warm epoch, validation included, and for a rollout step."""
    data = simulate_dataset(Simulation(s=s, steps=100_000))
    train, validation = sample_windows(data.training, window, 0), sample_windows(data.validation, window, 1)
    model, epochs = build_multi_step_model(step := build_one_step_model(window, data.dimension)), []
    for _ in range(4):
        start_time = time.perf_counter()
        model.fit(*train, batch_size=32, validation_data=validation, verbose=0)
        epochs.append(time.perf_counter() - start_time)
    (rollout := build_rollout_function(step))(train[0][:1], 5)
    start_time = time.perf_counter()
    rollout(train[0][:1], 1000)
    return {"epoch": float(np.median(epochs[1:])), "rollout_step": (time.perf_counter() - start_time) / 1000}


if __name__ == "__main__":
    print(json.dumps(measure_timings(*map(int, sys.argv[1:]))))
