"""User-defined metrics. The second argument's name selects short forecasts (`forecast`) or a long `rollout`.

Each function's name becomes the name of its logged metric.
"""

import numpy as np
from numpy.typing import NDArray

import l96exp


def sign_error(truth: NDArray, forecast: NDArray) -> float:
    """Return the fraction of forecasts with the wrong sign. Both arrays are (starts, leads, channels)."""
    return float(np.mean(np.sign(truth) != np.sign(forecast)))


def extreme_error(truth: NDArray, rollout: NDArray) -> float:
    """Return the absolute error of the 99th percentile. Both arrays are (steps, channels)."""
    return float(np.abs(np.quantile(truth, 0.99, axis=0) - np.quantile(rollout, 0.99, axis=0)).mean())


if __name__ == "__main__":
    metrics = [sign_error, extreme_error]
    result = l96exp.train(
        system="henon", model="polynomial", preset="smoke", metric=metrics, weight_metric=[1, 0.5], track=False
    )
    print(result)
