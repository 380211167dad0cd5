"""A user-defined Keras network: a function that builds it for a window and a number of channels."""

import keras
import numpy as np

import l96exp


def build_gru(window: int, channels: int, units: int = 16, epochs: int = 5) -> keras.Model:
    """Return a network that maps a history to the next row. `tune` can search the keyword arguments."""
    return keras.Sequential([keras.Input((window, channels)), keras.layers.GRU(units), keras.layers.Dense(channels)])


if __name__ == "__main__":
    series = np.sin(0.3 * np.arange(1000)) + np.random.default_rng(0).normal(0, 0.05, 1000)
    result = l96exp.train(data=series, model=build_gru, t_l=10)
    print(result)
    print(l96exp.forecast(run_id=result.run_id, data=series, horizon=3).table)  # from the logged copy
