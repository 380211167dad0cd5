"""Migration of the fits of versions 1 and 2, which had a Kalman filter and no smoother."""

from collections.abc import Mapping

import numpy as np

from l96exp.arrays import Array
from l96exp.models.hidden_state.estimator import get_min_model_error

_STEPS_PER_INTERVAL = 5  # the filter's process variance is per tangent step, and the smoother's per shooting interval


def migrate_filter_fit(state: Mapping[str, Array]) -> dict[str, Array]:
    """Return the stored keys of a smoother with the same coefficients and noise levels, and without an initializer."""
    noise_std = np.sqrt(state["observation_variance"])
    model_error_std = np.sqrt(_STEPS_PER_INTERVAL * state["process_variance"])
    return {f"estimator.smoother.{name}": state[f"kalman.{name}"] for name in ("sites", "ring", "step")} | {
        "estimator.smoother.rule": state["rule"],
        "estimator.smoother.noise": noise_std,
        "estimator.slack": np.maximum(model_error_std, get_min_model_error(float(noise_std))),
        "prior": state["prior"],
    }
