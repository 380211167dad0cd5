"""A cheap test for low-dimensional nonlinear dynamics: local linear forecasts against global ones (Casdagli 1992)."""

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.models.base import Task
from l96exp.models.common.ridge import solve_ridge
from l96exp.models.state_space import MAX_CHANNELS
from l96exp.models.state_space.training_data import estimate_time_step

_WINDOW_TIMES, _LEAD_TIMES = (2.5, 6.0), np.array([1.0, 3.0, 8.0])  # model time; a period is about 6
# Bounds on the cost, and on the neighborhood's size relative to the examples.
_MIN_EXAMPLES, _MAX_EXAMPLES, _QUERY_COUNT = 100, 4000, 120
_COMPONENT_COUNT, _MAX_LAG_COUNT, _MAX_NEIGHBORS, _EXAMPLES_PER_NEIGHBOR = 6, 24, 40, 8
_MIN_CYCLE_COUNT = 4
_GLOBAL_RIDGE, _LOCAL_RIDGE = 1e-10, 1e-3  # relative to the features' mean square
# Bounds on the local forecast's mean absolute error: over the global forecast's, and in standard deviations.
# The ratio was at most 0.7 on 17 noisy chaotic series, and at least 0.99 on noise, random walks and electricity data.
_MAX_ERROR_RATIO, _MAX_ERROR = 0.75, 0.45


def detect_determinism(task: Task) -> bool:
    """Return whether `state_space` is likely to forecast `task` better than a linear model. It takes about 0.1 s.

    It is False for a ring, for more than `MAX_CHANNELS` channels, and for fewer than about 130 consecutive rows.
    """
    if task.ring or task.train.shape[1] > MAX_CHANNELS:
        return False
    time_step = estimate_time_step(task)
    leads = np.ceil(_LEAD_TIMES / time_step).astype(int)
    for window_time in _WINDOW_TIMES:
        local_errors, global_errors = _compare_forecasts(task, max(2, int(window_time / time_step)), leads)
        if ((local_errors < _MAX_ERROR_RATIO * global_errors) & (local_errors < _MAX_ERROR)).any():
            return True
    return False


def _compare_forecasts(task: Task, window: int, leads: Array) -> tuple[Array, Array]:
    """Return the mean absolute errors of the local and of the global linear forecast at each lead, (leads,)."""
    segment, inputs = task.training_segment, list(task.exogenous)
    cycles = [cycle for cycle in task.cycles if leads[-1] <= cycle < len(segment) // _MIN_CYCLE_COUNT]
    origins = subsample_evenly(segment.find_origins(max([window, *cycles]) + 1, leads[-1]), _MAX_EXAMPLES)
    if len(origins) < _MIN_EXAMPLES:
        return np.full(len(leads), np.inf), np.zeros(len(leads))

    def gather_rows(offsets: Array) -> Array:
        return segment.inputs[origins[:, None] + np.array(offsets, dtype=int)]

    past = gather_rows(subsample_evenly(np.arange(-window, 0), _MAX_LAG_COUNT)).reshape(len(origins), -1)
    future = gather_rows(subsample_evenly(np.arange(leads[-1]), _MAX_LAG_COUNT))[..., inputs].reshape(len(origins), -1)
    # A seasonal series is predictable from its phase. The global model gets the phase too, through its last cycle.
    seasonal = gather_rows(np.subtract.outer(np.append(leads - 1, -1), cycles).ravel()).reshape(len(origins), -1)
    targets = np.delete(gather_rows(leads - 1), inputs, axis=2).reshape(len(origins), -1)
    features = np.hstack([np.ones((len(origins), 1)), past, future, seasonal])
    weights = solve_ridge(features.T @ np.hstack([features, targets]), _GLOBAL_RIDGE * np.square(features).sum())
    residuals = targets - features @ weights
    points = past @ np.linalg.eigh(past.T @ past)[1][:, -_COMPONENT_COUNT:]
    queries, errors = subsample_evenly(np.arange(len(origins)), _QUERY_COUNT), []
    for query in queries:
        distances = np.square(offsets := points - points[query]).sum(axis=1)
        distances[np.abs(origins - origins[query]) < window + leads[-1]] = np.inf  # these windows overlap the query's
        neighbors = np.argpartition(distances, count := min(_MAX_NEIGHBORS, len(origins) // _EXAMPLES_PER_NEIGHBOR))[
            :count
        ]
        local = np.column_stack([np.ones(count), offsets[neighbors]])
        penalty = np.append(0, np.full(points.shape[1], _LOCAL_RIDGE * np.square(local[:, 1:]).sum() + _GLOBAL_RIDGE))
        errors.append(residuals[query] - solve_ridge(local.T @ np.hstack([local, residuals[neighbors]]), penalty)[0])
    local_errors, global_errors = (
        np.abs(values).reshape(len(queries), len(leads), -1).mean(axis=(0, 2))
        for values in (errors, residuals[queries])
    )
    return local_errors, global_errors
