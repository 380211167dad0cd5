"""The objective that ranks fits. Lower is better; 0 means perfect long-run statistics and no forecast skill."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.evaluation.metrics import get_built_in_metrics
from l96exp.evaluation.metrics.base import Metric
from l96exp.parameters.groups import Weights

VERSION = 3  # incremented when scores change, so that a study does not mix incomparable fits
DIVERGED_TERM = math.log(1e4)  # upper bound of a term, so that a diverged fit ranks last but stays finite
FORECAST = "forecast"
_MIN_RATIO = math.exp(-DIVERGED_TERM)
_SATURATION_ERROR = 0.1  # standard deviations; below it, errors of a chaotic system grow exponentially
_MIN_ERROR = 1e-8  # below the resolution of float32
# On measured data, the round-off error of an exact fit varies from 1e-7 to 1e-5 and must not rank windows.
MEASURED_ERROR_FLOOR = 1e-5
# Gains below the larger of these two are ranked by their differences and not by their ratios. Both are heuristics.
# Between nested models, the noise of the validation error is of order 1 / rows, which must stay within the tolerance.
_MIN_RESOLVED_GAIN, _RESOLVED_GAIN_ROWS = 0.01, 100


def compute_ranking_error(errors: Array, minimum: float) -> Array:
    """Reduce errors (origins, leads) to one value per origin. Values below `minimum` are tied.

    Lead k has weight 1/k: a window one row too short affects only the first lead, which an unweighted mean hides.
    """
    weighted = np.average(errors, axis=1, weights=1 / np.arange(1, errors.shape[1] + 1))
    return _rescale_to_valid_time(np.maximum(weighted, minimum))


def compute_resolved_gain(row_count: float) -> float:
    """Return the smallest gain whose relative changes can be measured on `row_count` validation rows."""
    return max(_MIN_RESOLVED_GAIN, _RESOLVED_GAIN_ROWS / row_count)


def compute_error_term(error: float, baseline_error: float, row_count: float) -> float:
    """Return the forecast term at a single lead, up to a constant, from the mean errors at that lead."""
    error, baseline_error = max(error, MEASURED_ERROR_FLOOR), max(baseline_error, MEASURED_ERROR_FLOOR)
    return math.log(_rescale_to_valid_time(error)) + float(_compute_gain_term(1 - error / baseline_error, row_count))


def _compute_gain_term(gain: Array | float, row_count: float) -> Array:
    """Return -log(gain) plus a constant for a resolved gain, continued smoothly through 0 to negative gains."""
    return -np.arcsinh(gain / compute_resolved_gain(row_count))


def _rescale_to_valid_time(errors: Array | float) -> Array:
    """Keep errors above `_SATURATION_ERROR`, and map smaller ones to a value inversely proportional to valid time.

    Small errors grow exponentially, so valid time is linear in their logarithm. Among accurate models, an objective
    that is lower by 0.05 then corresponds to a valid time about 5% longer.
    """
    e_foldings = np.log(_SATURATION_ERROR / np.clip(errors, _MIN_ERROR, _SATURATION_ERROR))
    return np.where(e_foldings > 0, _SATURATION_ERROR / (1 + e_foldings), errors)


@dataclass(frozen=True)
class Objective:
    """A weighted sum of terms. It reads only logged metrics, so stored fits can be ranked again with other weights."""

    weights: Mapping[str, float]  # by term
    metric_names: Mapping[str, str]  # by term, apart from the forecast term
    allowance: float  # a long-run metric within this multiple of its noise floor has a term of 0
    has_ranking_errors: bool = True  # false if the study has fits of format 1, which logged only `forecast_error`
    has_gains: bool = True  # false if the study has fits that were stored without `gain`

    @classmethod
    def from_weights(cls, parameters: Weights, custom_weights: Mapping[str, float] | None = None) -> Objective:
        """Build the objective of the built-in metrics and of the user-defined ones in `custom_weights`."""
        terms: dict[str, Metric] = {metric.term: metric for metric in get_built_in_metrics() if metric.term}
        weights = {term: getattr(parameters, f"weight_{term}", metric.weight) for term, metric in terms.items()}
        custom = dict(custom_weights or {})
        names = {term: metric.name for term, metric in terms.items()} | dict(zip(custom, custom))
        return cls(weights | custom | {FORECAST: parameters.weight_forecast}, names, parameters.allowance)

    def get_settings(self) -> dict[str, Any]:
        """Return the fields as a study stores them. A study whose fits have no `gain` has no key for that."""
        return {name: value for name, value in vars(self).items() if name != "has_gains" or value}

    def select_terms(self, terms: Sequence[str]) -> Objective:
        """Return a copy in which all other terms have weight zero."""
        return replace(self, weights={term: weight * (term in terms) for term, weight in self.weights.items()})

    def compute_terms(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return the unweighted term of each metric that was measured."""
        values = {}
        for term, name in self.metric_names.items():
            value = metrics.get(name, math.nan)
            if f"climatology_{name}" in metrics:  # a forecast metric, relative to climatology
                values[term] = _compute_log_ratio(value, metrics[f"climatology_{name}"], _MIN_RATIO)
            elif f"floor_{name}" in metrics:  # a long-run metric, relative to its noise floor
                value = math.nan if metrics.get("diverged") else value
                values[term] = _compute_log_ratio(value, self.allowance * metrics[f"floor_{name}"], 1.0)
        if "forecast_error" in metrics:
            values[FORECAST] = float(self.compute_forecast_term(metrics))
        return values

    def compute_forecast_term(self, metrics: Mapping[str, Any]) -> Array:
        """Return the sum of the log ranking error, the negative log gain and the negative log valid time.

        A window within a tolerance of the best therefore loses at most that fraction of each. The metrics may be
        arrays of bootstrap resamples.
        """
        mean_error = metrics["forecast_error"]
        error = metrics["ranking_error"] if self.has_ranking_errors else _rescale_to_valid_time(mean_error)
        term = np.log(error / _rescale_to_valid_time(metrics["climatology_forecast_error"]))
        if self.has_gains and "gain" in metrics:
            term = term + _compute_gain_term(metrics["gain"], metrics["scored_rows"])
        if self.has_gains and "ranking_valid_steps" in metrics:
            term = term - np.log(metrics["ranking_valid_steps"] / metrics["forecast_leads"])
        return term

    def __call__(self, metrics: Mapping[str, float]) -> float:
        return sum(self.weights[term] * value for term, value in self.compute_terms(metrics).items())

    def compute_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return `objective` and each `term_<name>`, as they are logged."""
        terms = {f"term_{term}": value for term, value in self.compute_terms(metrics).items()}
        return terms | {"objective": self(metrics)}


def _compute_log_ratio(value: float, reference: float, minimum: float) -> float:
    if math.isnan(value):
        return DIVERGED_TERM
    return min(math.log(max(minimum, value / max(reference, 1e-12))), DIVERGED_TERM)
