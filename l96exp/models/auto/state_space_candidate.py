"""When `auto` fits `state_space`, and with which budget."""

import hashlib

import numpy as np

from l96exp.errors import NoResultError
from l96exp.models.auto.ensemble import Candidate
from l96exp.models.base import FittedModel, Task, TrainingCallback
from l96exp.models.state_space import StateSpace
from l96exp.models.state_space.screening import detect_determinism

# Heuristics. The default window is about ten periods. With fewer rows, the validation rows cannot rank the fit.
_MIN_ROWS, _MIN_WINDOWS = 500, 3
_BUDGET_ROWS, _WORK_BUDGETS = (1000, 4000), (5, 15)  # interpolated; the second keeps `train` within 40 seconds
_MAX_CACHED_FITS = 8  # a window search has fewer seeds

_fit_cache: dict[tuple[bytes, int], FittedModel] = {}


def build_state_space(task: Task) -> StateSpace:
    """Return the model with a work budget that grows with the number of training rows."""
    return StateSpace(work_budget=float(np.interp(len(task.train), _BUDGET_ROWS, _WORK_BUDGETS)))


def fit_state_space_candidate(task: Task, seed: int, callback: TrainingCallback) -> Candidate | None:
    """Fit `state_space`. The fit does not depend on `task.window`, so the trials of a window search share it.

    Returns:
        None if the series is too short, if it does not look deterministic, or if every start diverges.
    """
    if len(task.train) < _MIN_ROWS or not detect_determinism(task):
        return None
    model = build_state_space(task)
    window = model.get_window_range(task).default
    if len(task.train) < _MIN_WINDOWS * window:
        return None
    digest = hashlib.sha256(repr((task.train.shape, task.targets.tolist(), task.exogenous, task.leads)).encode())
    for segment in (task.training_segment, task.validation_segment):
        digest.update(segment.values.tobytes() + segment.inputs.tobytes())
    if (key := (digest.digest(), seed)) not in _fit_cache:
        if len(_fit_cache) >= _MAX_CACHED_FITS:
            _fit_cache.clear()
        try:
            _fit_cache[key] = model.fit(task, seed, callback)
        except NoResultError:
            return None
    return Candidate(model.name, _fit_cache[key], min(window, task.window))
