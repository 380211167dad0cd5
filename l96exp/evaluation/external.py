"""Scoring externally produced forecasts and rollouts against the same noise floors and baselines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.evaluation.evaluator import Evaluator
from l96exp.evaluation.scores import Scores, add_forecast_scores, add_long_run_scores, add_valid_time


def score_predictions(predictions: Mapping[str, Any], evaluator: Evaluator) -> Scores:
    """Score `forecasts` (origins, leads, channels), a `rollout` (steps, channels), or both.

    Raises:
        UserError: An array has the wrong shape, or an origin lies outside the test split.
    """
    if "forecasts" not in predictions and "rollout" not in predictions:
        raise UserError(
            f"predictions must hold forecasts, a rollout or both; got {', '.join(predictions) or 'nothing'}."
        )
    scores, channel_count = Scores(), len(evaluator.targets)
    if "forecasts" in predictions:
        origins = _resolve_origins(predictions, evaluator)
        forecasts = _get_validated_array(predictions, "forecasts", (len(origins), evaluator.leads, channel_count))
        if len(forecasts) != len(origins):
            raise UserError(
                f"forecasts must have one entry for each of the {len(origins)} starts; got {len(forecasts)}."
            )
        add_forecast_scores(scores, forecasts, origins, evaluator)
        add_valid_time(scores, forecasts[:, : max(evaluator.horizon, evaluator.leads)], origins, evaluator)
    if "rollout" in predictions:
        if evaluator.long_run is None:
            raise UserError(
                f"A rollout cannot be scored on these data: {evaluator.long_run_skip_reason}. Leave it out."
            )
        steps = evaluator.long_run.steps
        rollout = _get_validated_array(predictions, "rollout", (steps, channel_count))
        add_long_run_scores(scores, rollout[None, :steps], evaluator.segment.context, evaluator)
    return scores


def _resolve_origins(predictions: Mapping[str, Any], evaluator: Evaluator) -> Array:
    """Return row indices of the test split, from `forecast_starts`, `forecast_rows` or the evaluator's defaults."""
    dataset, offset, name = evaluator.dataset, 0, "forecast_starts"
    if "forecast_rows" in predictions:
        if dataset.all_rows is None or np.isnan(dataset.test.inputs).all(axis=1).any():
            raise UserError(
                "forecast_rows needs a single measured series without a long gap. Give forecast_starts instead."
            )
        offset, name = len(dataset.all_rows) - len(dataset.test), "forecast_rows"
    if name not in predictions:
        return evaluator.origins
    rows, valid_rows = np.ravel(predictions[name]), evaluator.segment.find_origins(0, evaluator.leads) + offset
    if not len(rows) or not np.isin(rows, valid_rows).all():
        raise UserError(
            f"{name} must lie in the test split, from {valid_rows[0]} to {valid_rows[-1]} (counted from 0); "
            f"got {rows[~np.isin(rows, valid_rows)][:3].tolist()}. Train on the earlier rows only."
        )
    return rows.astype(int) - offset


def _get_validated_array(predictions: Mapping[str, Any], name: str, min_shape: tuple[int, ...]) -> Array:
    """Return the array as floats. It may be longer in time than `min_shape`, and may omit a single channel axis."""
    array = np.asarray(predictions[name])
    array = array[..., None] if array.ndim == len(min_shape) - 1 and min_shape[-1] == 1 else array
    has_shape = array.ndim == len(min_shape) and array.shape[-1] == min_shape[-1] and array.shape[-2] >= min_shape[-2]
    if array.dtype.kind not in "fiu" or not has_shape:
        raise UserError(
            f"{name} must be numbers of shape {min_shape}, or longer in time; got {array.dtype} {array.shape}."
        )
    return array.astype(float)
