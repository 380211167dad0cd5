"""Default windows and search ranges that several models share."""

import numpy as np

from l96exp.models.base import Task, WindowRange, compute_forecast_errors
from l96exp.models.common.autoregression import Autoregression, limit_baseline_window

_TABLE_DECORRELATION_STEPS = 40  # of the default Lorenz 96 system, on which the tables by sparsity were measured
# Heuristics that bound the initial search range. A search widens it if the best window lies at its edge.
_MIN_MAX_WINDOW, _MAX_WINDOW_DECORRELATION_TIMES = 32, 2.5
_MIN_EMBEDDING_WINDOW = 4
_ANALOGUE_COUNT, _QUERY_COUNT = 5000, 200  # bound the distance matrix to a million entries
_DETERMINISTIC_ERROR_RATIO = 0.25  # heuristic: analogue error / autoregression error below this shows determinism


def get_default_max_window(task: Task) -> int:
    """Return the upper end of a search's initial range."""
    return max(_MIN_MAX_WINDOW, round(_MAX_WINDOW_DECORRELATION_TIMES * task.decorrelation_steps))


def get_window_for_sparsity(table: tuple[int, ...], task: Task) -> int:
    """Look up a ring's sparsity in a table of windows for s = 1, 2, …, and scale it by the decorrelation time."""
    sparsity = int(np.clip(np.ceil((task.ring or 1) / len(task.sites)), 1, len(table)))
    return max(1, round(table[sparsity - 1] * task.decorrelation_steps / _TABLE_DECORRELATION_STEPS))


def estimate_window_range(task: Task) -> WindowRange:
    """Return the windows of a model that declares none."""
    return WindowRange(min(estimate_window(task), get_default_max_window(task)), 1, get_default_max_window(task))


def estimate_window(task: Task) -> int:
    """Return the order of the best linear autoregression, or a shorter window for a deterministic series.

    That order overstates the embedding that a deterministic series needs. A series counts as deterministic if its
    nearest-neighbour (analogue) forecast has a much lower error than the autoregression.
    """
    from scipy.spatial.distance import cdist

    task = limit_baseline_window(task)
    autoregression, segment = Autoregression.fit_best_order(task), task.training_segment
    window = min(autoregression.order, max(_MIN_EMBEDDING_WINDOW, task.decorrelation_steps // 2))
    origins = segment.sample_origins(window, task.leads, _ANALOGUE_COUNT, np.random.default_rng(0))
    history, truth = (values[:_QUERY_COUNT] for values in task.sample_validation_windows(task.leads))
    analogues = segment.get_inputs(origins, window).reshape(len(origins), -1)
    nearest = cdist(history[:, -window:].reshape(len(history), -1), analogues).argmin(axis=1)
    analogue_error = compute_forecast_errors(segment.get_inputs(origins[nearest] + task.leads, task.leads), truth)
    linear_error = compute_forecast_errors(autoregression.rollout(history, task.leads), truth)
    return window if analogue_error.mean() < _DETERMINISTIC_ERROR_RATIO * linear_error.mean() else autoregression.order
