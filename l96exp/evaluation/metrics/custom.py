"""User-defined metrics: `f(truth, forecast)` or `f(truth, rollout)`, distinguished by the second parameter name."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from l96exp import user_code
from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.evaluation.metrics.base import ForecastMetric, LongRunMetric, Metric
from l96exp.function_digest import compute_function_digest

_RESERVED_NAMES = re.compile(
    r"(floor|ar|persistence|climatology|seasonal|analogue|optimal|val|term)_.*|.*_loss|valid_.*|hist_diff_.*"
    r"|(forecast|ranking)(_error)?|forecast_leads|(true_)?lyapunov_exponent.*|kaplan_yorke_dimension.*"
    r"|(pointwise|approx_entropy|acf)_error|kl_divergence|kl|hist|entropy|acf|objective|diverged|collapsed|parameters"
)


def build_custom_metric(function_or_path: Any, weight: float) -> Metric:
    """Build a metric from a function or from an import path such as `file.py:name`."""
    function = user_code.import_object(function_or_path) if isinstance(function_or_path, str) else function_or_path
    arguments = list(inspect.signature(function).parameters) if callable(function) else []
    if len(arguments) < 2:
        raise UserError(f"metric must be a function f(truth, forecast) or f(truth, rollout); got {function_or_path!r}.")
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    if _RESERVED_NAMES.fullmatch(name):
        raise UserError(f"The metric {name} has a name that l96exp logs itself. Rename the function.")
    metric = (_RolloutFunctionMetric if arguments[1] == "rollout" else _ForecastFunctionMetric)(function)
    metric.name = metric.term = name
    metric.weight, metric.version = weight, compute_function_digest(function)
    return metric


class _FunctionMetric(Metric):
    def __init__(self, function: Callable[[Array, Array], Any]) -> None:
        self._function = function

    def _call(self, truth: Array, prediction: Array) -> float:
        value = np.asarray(self._function(truth.copy(), prediction.copy()))
        if value.dtype.kind not in "fiub" or (value < 0).any():
            raise UserError(f"The metric {self.name} must return a non-negative number (lower is better); got {value}.")
        return float(value.mean())


class _ForecastFunctionMetric(_FunctionMetric, ForecastMetric):
    def compute_error(self, truth: Array, forecast: Array) -> float:
        return self._call(truth, forecast)


class _RolloutFunctionMetric(_FunctionMetric, LongRunMetric):
    """Passes each chunk to the function as (steps, channels), without incomplete rows."""

    def compute_distance(self, truth: Array, prediction: Array) -> Array:
        is_complete = ~np.isnan(truth + prediction).any(axis=2)
        values = [self._call(true[rows], run[rows]) for true, run, rows in zip(truth, prediction, is_complete)]
        return np.full(truth.shape[2], np.mean(values))
