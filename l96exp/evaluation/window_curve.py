"""Valid time against the window, for a fit that serves every window."""

from dataclasses import replace

import numpy as np

from l96exp.arrays import subsample_evenly
from l96exp.data.dataset import Dataset
from l96exp.data.precision import round_to_float32
from l96exp.forecaster import Forecaster
from l96exp.models.base import compute_forecast_errors
from l96exp.valid_time import count_valid_steps

# These bound the cost to about a second on the default ring. All windows share the origins, so they are paired.
_WINDOW_COUNT, _ORIGIN_VALUES, _MIN_ORIGINS, _MAX_ORIGINS = 9, 800, 20, 200
_WINDOW_FACTOR = 2  # the curve extends to this multiple of the forecaster's window
_HORIZON_FACTOR = 3  # forecasts extend to this multiple of the mean valid time


def compute_window_curve(forecaster: Forecaster, dataset: Dataset, valid_steps: float) -> dict[int, float]:
    """Measure the mean valid steps on the validation split, at logarithmically spaced windows.

    Args:
        forecaster: A forecaster whose model has `fit_ignores_window`.
        dataset: The data set that it was fitted to.
        valid_steps: Its mean valid steps at its own window, which sets the horizon.

    Returns:
        The mean valid steps by window. It is empty if the validation split is too short.
    """
    segment, targets = dataset.validation, dataset.targets
    max_window = min(_WINDOW_FACTOR * max(forecaster.window, dataset.decorrelation_steps), dataset.longest_window)
    horizon = max(dataset.decorrelation_steps, round(_HORIZON_FACTOR * valid_steps))
    origin_count = int(np.clip(_ORIGIN_VALUES // dataset.dimension, _MIN_ORIGINS, _MAX_ORIGINS))
    if not len(origins := segment.find_origins(max_window, horizon)):
        return {}
    origins = subsample_evenly(origins, origin_count)
    history = round_to_float32(segment.get_inputs(origins, max_window), forecaster.mean, forecaster.scale)
    truth, curve = segment.get_targets(origins, horizon)[..., targets], {}
    for window in np.unique(np.geomspace(1, max_window, _WINDOW_COUNT).round().astype(int)).tolist():
        forecast = replace(forecaster, window=window).rollout(history, horizon)[..., targets]
        errors = compute_forecast_errors(forecast, truth, forecaster.scale[targets])
        curve[window] = float(count_valid_steps(errors).mean())
    return curve
