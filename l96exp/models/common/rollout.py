"""The closed-loop (recursive) forecast that all autoregressive models share."""

from collections.abc import Callable

import numpy as np

from l96exp.arrays import Array


def roll_out(predict: Callable[[Array, int], Array], history: Array, steps: int) -> Array:
    """Forecast `steps` rows by repeatedly appending a prediction to the window that produced it.

    Args:
        predict: Called with the current window (..., window, channels) and the number of rows forecast so far.
            Returns the next block (..., block, channels) of at least one row, with any noise and clipping applied.
            It must not modify the window. A model with an internal state keeps that state in a closure.
        history: The initial window, (..., window, channels), oldest row first.
        steps: The number of rows to forecast. The last block is truncated to fit.

    Returns:
        The forecast, (..., steps, channels), in float64.
    """
    *batch_shape, window, channel_count = history.shape
    trajectory = np.empty((*batch_shape, window + steps, channel_count))
    trajectory[..., :window, :] = history
    step = 0
    while step < steps:
        block = predict(trajectory[..., step : step + window, :], step)[..., : steps - step, :]
        trajectory[..., window + step : window + step + block.shape[-2], :] = block
        step += block.shape[-2]
    return trajectory[..., window:, :]
