"""The scores of a search's trial by lead: its valid time, its error on a grid of leads, and its rank at one lead.

A search needs these for every window, so only the forecasts that are still valid are extended to longer leads.
"""

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.evaluation.backtest import Backtest
from l96exp.evaluation.evaluator import SIMULATED_ORIGIN_COUNT, Evaluator
from l96exp.evaluation.scores import (
    HORIZON_GROWTH,
    MAX_OVERLAP,
    Scores,
    add_ranking_scores,
    add_ranking_valid_steps,
    compute_block_means,
)
from l96exp.valid_time import count_valid_steps

REPORTED_LEADS = np.unique(np.outer([1, 10, 100, 1000], [1, 2, 3, 5, 7]))

# Heuristics that bound the cost of the long forecasts.
_MIN_ORIGIN_COUNT, _MAX_CHANNEL_FORECASTS = 32, 2000  # the second counts origins times channels
_MIN_VALID_FRACTION = 0.25  # while this many are valid, all forecasts are extended, which gives the error by lead


def add_lead_scores(scores: Scores, backtest: Backtest, evaluator: Evaluator, lead: int | None = None) -> None:
    """Add the valid time and `by_lead` to scores that cover the first `evaluator.leads` steps.

    Args:
        scores: The output of `compute_scores` without the valid time. Updated in place.
        backtest: The model on the split of `evaluator`.
        evaluator: The origins and targets.
        lead: If given, the metrics that rank the fit are replaced by those at this lead alone.
    """
    assert scores.forecasts is not None
    origins, metrics, dataset = evaluator.origins, scores.metrics, evaluator.dataset
    errors = _compute_errors_with_baselines(scores.forecasts[:, : evaluator.leads], origins, evaluator)
    long_origins = _select_long_origins(evaluator)
    valid_steps = _count_observed_valid_steps(errors["model"], origins, evaluator)
    long_valid_steps, long_errors = _extend_valid_forecasts(
        backtest, evaluator, long_origins, valid_steps[np.searchsorted(origins, long_origins)]
    )
    # Each origin takes the steps beyond `leads` from the nearest following origin that was extended.
    nearest = np.searchsorted(long_origins, origins).clip(max=len(long_origins) - 1)
    long_valid_steps = np.maximum(long_valid_steps[nearest], evaluator.leads)
    valid_steps = valid_steps + long_valid_steps - evaluator.leads
    metrics["valid_steps"], scores.blocks["valid_steps"] = float(valid_steps.mean()), compute_block_means(valid_steps)
    metrics["outlasting_share"] = float((valid_steps >= evaluator.horizon).mean())
    if dataset.lyapunov:
        metrics["valid_time"] = metrics["valid_steps"] * dataset.lyapunov * dataset.dt
    if lead:
        add_ranking_scores(scores, {name: values[:, lead - 1 : lead] for name, values in errors.items()}, evaluator)
    else:
        add_ranking_valid_steps(scores, long_valid_steps, evaluator)

    means = {name: values.mean(axis=0) for name, values in errors.items()}
    for name, values in long_errors.items():
        means[name] = np.concatenate([means[name], values.mean(axis=0)[evaluator.leads :]])
    leads = np.union1d(REPORTED_LEADS[len(means["model"]) >= REPORTED_LEADS], [lead or 1])
    scores.by_lead = {
        "leads": leads.tolist(),
        "model": means["model"][leads - 1].tolist(),
        "without_history": np.minimum(means["persistence"], means["climatology"])[leads - 1].tolist(),
    }


def _select_long_origins(evaluator: Evaluator) -> Array:
    """Return the origins whose forecasts may be extended to `evaluator.horizon`. They do not depend on the model."""
    origins, segment = evaluator.origins, evaluator.segment
    has_targets = segment.count_remaining_rows(origins) >= evaluator.horizon
    count = min(SIMULATED_ORIGIN_COUNT, _MAX_CHANNEL_FORECASTS // evaluator.dataset.dimension)
    if not evaluator.dataset.is_simulated:
        count = min(count, MAX_OVERLAP * (len(segment) - segment.context) // evaluator.horizon)
    return subsample_evenly(origins[has_targets] if has_targets.any() else origins, max(count, _MIN_ORIGIN_COUNT))


def _extend_valid_forecasts(
    backtest: Backtest, evaluator: Evaluator, origins: Array, valid_steps: Array
) -> tuple[Array, dict[str, Array]]:
    """Return the valid steps of each origin, and the errors of the longest forecasts that were made from all."""
    step_count, valid_steps, complete_errors = evaluator.leads, valid_steps.copy(), dict[str, Array]()
    while step_count < evaluator.horizon and (is_valid := valid_steps == step_count).any():
        step_count = min(evaluator.horizon, HORIZON_GROWTH * step_count)
        is_extended = is_valid | (is_valid.mean() >= _MIN_VALID_FRACTION)
        forecasts = backtest.predict(origins[is_extended], step_count)[..., evaluator.targets]
        errors = _compute_errors_with_baselines(forecasts, origins[is_extended], evaluator)
        valid_steps[is_extended] = _count_observed_valid_steps(errors["model"], origins[is_extended], evaluator)
        complete_errors = errors if is_extended.all() else complete_errors
    return valid_steps, complete_errors


def _compute_errors_with_baselines(forecasts: Array, origins: Array, evaluator: Evaluator) -> dict[str, Array]:
    """Return the errors (n_origins, n_steps) of the model and of the two baselines that use no history."""
    constants = {"persistence": evaluator.segment.get_inputs(origins, 1), "climatology": evaluator.mean}
    baselines = {
        name: np.broadcast_to(values[..., evaluator.targets], forecasts.shape) for name, values in constants.items()
    }
    return {name: evaluator.compute_errors(item, origins) for name, item in ({"model": forecasts} | baselines).items()}


def _count_observed_valid_steps(errors: Array, origins: Array, evaluator: Evaluator) -> Array:
    is_unobserved = np.isnan(evaluator.get_targets(origins, errors.shape[1])).all(axis=2)
    return count_valid_steps(np.where(is_unobserved, 0, errors))
