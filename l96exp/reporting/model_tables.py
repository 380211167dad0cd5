"""The CSV artifacts of one evaluated model."""

from typing import Any

import numpy as np
import pandas as pd

from l96exp.arrays import subsample_evenly
from l96exp.evaluation.metrics.histogram import compute_histograms
from l96exp.evaluation.result import HISTOGRAM_FILE, EvaluationResult
from l96exp.reporting.tables import CSV_DIGITS, csv_bytes

ERROR_FILE, EXAMPLES_FILE = "tables/error_by_lead.csv", "tables/example_forecasts.csv"  # also read by reports
_EXAMPLE_COUNT = 3  # the first, the middle and the last origin


def build_evaluation_tables(evaluation: EvaluationResult) -> dict[str, bytes]:
    """Return CSV files by path: errors, examples, per-channel metrics, and what the model has learned."""
    scores, tables = evaluation.scores, dict[str, Any]()
    if scores.error_by_lead:
        leads = np.arange(1, len(scores.error_by_lead["model"]) + 1)
        tables[ERROR_FILE] = {"lead": leads} | scores.error_by_lead
    if by_window := evaluation.valid_steps_by_window:
        tables["tables/valid_time_by_window.csv"] = {"t_l": list(by_window), "valid_steps": list(by_window.values())}
    if examples := _select_example_forecasts(evaluation):
        tables[EXAMPLES_FILE] = pd.concat(examples)
    if scores.per_variable and scores.rollout is not None:
        tables["tables/per_variable.csv"] = {"variable": np.array(evaluation.channels)} | scores.per_variable
        edges, truth, model = compute_histograms(evaluation.truth[-len(scores.rollout) :, 0], scores.rollout[:, 0])
        tables[HISTOGRAM_FILE] = {"from": edges[:-1], "to": edges[1:], "truth": truth, "model": model}
    if evaluation.importance is not None:
        tables["tables/importance.csv"] = evaluation.importance
    if evaluation.sample is not None:
        sample = pd.DataFrame(
            evaluation.sample, pd.RangeIndex(1, len(evaluation.sample) + 1), list(evaluation.channels)
        )
        tables["tables/sampled_trajectory.csv"] = _prepend_index(sample, "lead")
    if dynamics := evaluation.dynamics:
        tables |= {
            "tables/equations.csv": dynamics.equations,
            "tables/state.csv": _prepend_index(dynamics.states, "row"),
        }
    return {name: csv_bytes(pd.DataFrame(columns), CSV_DIGITS) for name, columns in tables.items()}


def _prepend_index(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table.reset_index(names=name, allow_duplicates=True)


def _select_example_forecasts(evaluation: EvaluationResult) -> list[pd.DataFrame]:
    """Select evenly spaced test forecasts, regardless of their error, cycling through the channels.

    Each spans twice the valid time, bounded by 2 and 10 decorrelation times, and a third as much truth before lead 1.
    """
    forecasts, origins = evaluation.scores.forecasts, evaluation.scores.origins
    if forecasts is None or origins is None:
        return []
    finite_origins = np.flatnonzero(np.isfinite(forecasts[:, 0]).all(axis=1))
    preferred_steps = max(2 * evaluation.decorrelation_steps, round(2 * evaluation.metrics.get("valid_steps", 0)))
    steps = min(forecasts.shape[1], preferred_steps, 10 * evaluation.decorrelation_steps)
    complete_origins = finite_origins[origins[finite_origins] + steps <= len(evaluation.truth)]
    channels, examples = subsample_evenly(np.arange(len(evaluation.channels)), _EXAMPLE_COUNT), []
    candidates = complete_origins if len(complete_origins) else finite_origins[:1]
    for number, index in enumerate(subsample_evenly(candidates, _EXAMPLE_COUNT)):
        origin, channel = origins[index], channels[number % len(channels)]
        rows = np.arange(max(0, origin - steps // 3), min(origin + steps, len(evaluation.truth)))
        forecast = np.where(rows >= origin, forecasts[index, np.maximum(rows - origin, 0), channel], np.nan)
        columns = {"lead": rows - origin + 1, "truth": evaluation.truth[rows, channel], "forecast": forecast}
        examples.append(pd.DataFrame({"example": number + 1, "channel": evaluation.channels[channel]} | columns))
    return examples
