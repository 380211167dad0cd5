"""Scores of forecasts and of a long rollout, whether a model of ours or an external one produced them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.errors import UserError
from l96exp.evaluation.backtest import Backtest
from l96exp.evaluation.baselines import NO_HISTORY_BASELINES
from l96exp.evaluation.evaluator import INITIAL_DECORRELATION_TIMES, SIMULATED_ORIGIN_COUNT, Evaluator
from l96exp.evaluation.long_run import has_collapsed
from l96exp.evaluation.objective import MEASURED_ERROR_FLOOR, compute_ranking_error
from l96exp.valid_time import count_valid_steps

_BLOCK_COUNT = 12  # blocks of consecutive origins, for the search's block bootstrap; a heuristic
_MIN_COMPLETE_FORECASTS = 5  # for a custom forecast metric; a heuristic
# Heuristics that bound the cost and the bias of the valid time.
_PILOT_ORIGIN_COUNT, HORIZON_GROWTH = 16, 3
MAX_OVERLAP = 20  # forecasts that cover one row of measured data
_MAX_CENSORED_FRACTION = 0.01  # of the forecasts may outlast the horizon before it is extended
# The valid time ranks a fit only up to the length of the split divided by this. Beyond that, measured data hold too few
# independent forecasts to resolve differences of a few percent.
_MIN_INDEPENDENT_FORECASTS = 20
_REPORTED_CENSORED_FRACTION = 0.05  # from this fraction on, the valid time is reported as a lower bound


@dataclass
class Scores:
    """Metrics, and the arrays from which they were computed. The arrays hold only the target channels."""

    metrics: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    origins: Array | None = None  # the forecast origins, as rows of the scored split
    forecasts: Array | None = None  # (n_origins, n_steps, n_targets)
    error_by_lead: dict[str, Array] = field(default_factory=dict)  # of the model and of each baseline
    blocks: dict[str, list[float]] = field(default_factory=dict)  # the inputs of the objective, by block of origins
    by_lead: dict[str, list[float]] = field(default_factory=dict)  # a trial's errors on a grid of leads
    rollout: Array | None = None  # (n_steps, n_targets)
    rollout_origin: int = 0
    autocorrelations: tuple[Array, Array] | None = None  # of the truth and of the rollout, unless that diverged
    per_variable: dict[str, Array] = field(default_factory=dict)


def compute_scores(backtest: Backtest, evaluator: Evaluator, seed: int, with_valid_time: bool = True) -> Scores:
    """Score a model's raw output, without shrinkage, by the same definitions on either split.

    Args:
        backtest: The model on the split of `evaluator`.
        evaluator: The origins, targets and baselines.
        seed: The seed of the sampled long rollout.
        with_valid_time: Whether to measure the valid time, which needs long forecasts.

    Returns:
        The scores of the model and of the baselines.
    """

    def predict(origins: Array, step_count: int) -> Array:
        return backtest.predict(origins, step_count)[..., evaluator.targets]

    first_horizon = INITIAL_DECORRELATION_TIMES * evaluator.dataset.decorrelation_steps if with_valid_time else 0
    forecasts = predict(evaluator.origins, min(evaluator.horizon, max(evaluator.leads, first_horizon)))
    scores = Scores()
    add_forecast_scores(scores, forecasts, evaluator.origins, evaluator)
    if with_valid_time:
        add_valid_time(scores, *_extend_forecasts(predict, forecasts, evaluator), evaluator)
    if evaluator.long_run:
        add_long_run_scores(scores, *_sample_long_rollouts(backtest, scores, evaluator, seed), evaluator)
    else:
        scores.notes.append(
            f"No long-run statistics: {evaluator.long_run_skip_reason}. Forecast error alone ranks the fits."
        )
    return scores


def compute_failure_scores(evaluator: Evaluator) -> Scores:
    """Return the scores of a failed fit: those of a model whose forecasts are all NaN."""
    scores, shape = Scores(), (len(evaluator.origins), evaluator.leads, len(evaluator.targets))
    add_forecast_scores(scores, np.full(shape, np.nan), evaluator.origins, evaluator)
    scores.metrics |= evaluator.long_run.floors if evaluator.long_run else {}
    return scores


def add_forecast_scores(scores: Scores, forecasts: Array, origins: Array, evaluator: Evaluator) -> None:
    """Add the forecast error and the custom forecast metrics of the model and of each baseline.

    Args:
        scores: Updated in place.
        forecasts: Shape (n_origins, n_steps, n_targets). The first `evaluator.leads` steps are scored.
        origins: The row of each forecast's first step.
        evaluator: The targets and baselines.

    Raises:
        UserError: Too few forecasts have complete targets for a custom metric.
    """
    scores.origins, scores.forecasts = origins, forecasts
    leads, metrics, custom_metrics = evaluator.leads, scores.metrics, evaluator.forecast_metrics
    targets = evaluator.get_targets(origins, leads)
    complete_targets = targets[np.isfinite(targets).all(axis=(1, 2))]
    if custom_metrics and len(complete_targets) < min(_MIN_COMPLETE_FORECASTS, len(targets)):
        raise UserError(
            f"{custom_metrics[0].name} is given only forecasts whose truth has no empty cell, and of {len(targets)} "
            f"there are {len(complete_targets)}. Name fewer channels as target, or leave that metric out."
        )
    errors = {}
    for name, forecast in ({"model": forecasts[:, :leads]} | evaluator.forecast_baselines(origins, leads)).items():
        errors[name] = evaluator.compute_errors(forecast, origins)
        metrics[_format_metric_name(name, "forecast_error")] = float(errors[name].mean())
        for metric in custom_metrics:
            is_finite = np.isfinite(targets + forecast).all(axis=(1, 2))
            value = metric.compute_error(targets[is_finite], forecast[is_finite]) if is_finite.any() else np.nan
            metrics[_format_metric_name(name, metric.name)] = value
    metrics |= {
        f"floor_{metric.name}": metric.compute_error(complete_targets, complete_targets) for metric in custom_metrics
    }
    add_ranking_scores(scores, errors, evaluator)
    finite_fraction = float(np.isfinite(forecasts[:, 0]).all(axis=1).mean())
    metrics["answered_share"] = finite_fraction
    metrics |= {"forecast_leads": leads, "ar_order": evaluator.baselines.autoregression.order}
    metrics |= {"seasonal_cycle": evaluator.baselines.seasonal_period} if evaluator.baselines.seasonal_period else {}
    metrics["diverged"] = float(not np.isfinite(forecasts).all(axis=(1, 2)).any())
    if finite_fraction < 1:
        scores.notes.append(
            f"The model gave no forecast at {1 - finite_fraction:.1%} of the origins; they count as failures."
        )


def add_ranking_scores(scores: Scores, errors: Mapping[str, Array], evaluator: Evaluator) -> None:
    """Add `ranking_error` and `gain`, from the errors (n_origins, n_leads) of "model" and of the baselines.

    The gain is the relative reduction of the mean error of the better baseline without history.
    """
    floor = 0.0 if evaluator.dataset.is_simulated else MEASURED_ERROR_FLOOR
    names = ("model", *NO_HISTORY_BASELINES)
    ranking, *ranking_baselines = (compute_ranking_error(errors[name], floor) for name in names)
    mean, *mean_baselines = (np.maximum(errors[name].mean(axis=1), MEASURED_ERROR_FLOOR) for name in names)
    baseline = min(mean_baselines, key=np.mean)
    by_origin = {"model": ranking, "without_history": min(ranking_baselines, key=np.mean)}
    by_origin |= {"error": mean, "baseline_error": baseline}
    scores.blocks |= {name: compute_block_means(values) for name, values in by_origin.items()}
    scores.metrics |= {"ranking_error": float(ranking.mean()), "gain": float(1 - mean.mean() / baseline.mean())}
    scores.metrics["scored_rows"] = len(evaluator.segment) - evaluator.segment.context


def add_ranking_valid_steps(scores: Scores, valid_steps: Array, evaluator: Evaluator) -> None:
    """Add `ranking_valid_steps`: the mean of `valid_steps` (n_origins,), each counted as at least the scored leads."""
    row_count = len(evaluator.segment) - evaluator.segment.context
    limit = evaluator.horizon if evaluator.dataset.is_simulated else row_count // _MIN_INDEPENDENT_FORECASTS
    clipped = np.maximum(np.minimum(valid_steps, limit), evaluator.leads)
    scores.metrics["ranking_valid_steps"] = float(clipped.mean())
    scores.blocks["ranking_valid_steps"] = compute_block_means(clipped)


def compute_block_means(values: Array) -> list[float]:
    """Return the means of `values` (n_origins,) over blocks of consecutive origins."""
    return [float(block.mean()) for block in np.array_split(values, min(_BLOCK_COUNT, len(values)))]


def add_valid_time(scores: Scores, forecasts: Array, origins: Array, evaluator: Evaluator) -> None:
    """Add the valid time and the error by lead, of the model and each baseline; arguments as above."""
    step_count, dataset = forecasts.shape[1], evaluator.dataset
    if len(origins) == len(evaluator.origins):
        scores.origins, scores.forecasts = origins, forecasts
    if (has_all_targets := evaluator.segment.count_remaining_rows(origins) >= step_count).any():
        origins, forecasts = origins[has_all_targets], forecasts[has_all_targets]
    is_unobserved = np.isnan(evaluator.get_targets(origins, step_count)).all(axis=2)
    for name, forecast in ({"model": forecasts} | evaluator.forecast_baselines(origins, step_count)).items():
        errors = evaluator.compute_errors(forecast, origins)
        scores.error_by_lead[name] = errors.mean(axis=0)
        valid_steps = count_valid_steps(np.where(is_unobserved, 0, errors))
        mean_steps = scores.metrics[_format_metric_name(name, "valid_steps")] = float(valid_steps.mean())
        if dataset.lyapunov:
            scores.metrics[_format_metric_name(name, "valid_time")] = mean_steps * dataset.lyapunov * dataset.dt
        if name == "model":
            scores.metrics["outlasting_share"] = float((valid_steps == step_count).mean())
            add_ranking_valid_steps(scores, valid_steps, evaluator)
    if (censored := scores.metrics["outlasting_share"]) >= _REPORTED_CENSORED_FRACTION:
        note = f"{censored:.0%} of the forecasts outlast the {step_count} steps tried, so valid time is a lower bound."
        scores.notes.append(note)


def add_long_run_scores(scores: Scores, rollouts: Array, origin: int, evaluator: Evaluator) -> None:
    """Add the long-run metrics and their noise floors. Diverged rollouts get NaN for each metric.

    Args:
        scores: Updated in place.
        rollouts: Shape (n_rollouts, n_steps, n_targets), one for each of `evaluator.long_run.origins`.
        origin: The row of the first rollout's first step.
        evaluator: An evaluator with `long_run`.
    """
    truth = evaluator.long_run
    assert truth
    scores.rollout, scores.rollout_origin = rollouts[0], origin
    is_diverged = truth.has_diverged(rollouts)
    summaries = (
        [] if is_diverged else [truth.summarize(group) for group in np.split(rollouts, truth.rollouts_per_chunk)]
    )
    distances = [truth.compute_distances(summary) for summary in summaries]
    is_collapsed = not is_diverged and has_collapsed(rollouts, evaluator.scale[evaluator.targets])
    scores.metrics |= truth.floors | truth.aggregate_metrics(distances)
    scores.metrics |= {"diverged": float(is_diverged), "collapsed": float(is_collapsed)}
    if is_diverged:
        scores.notes.append("The rollout diverged, so it has no long-run statistics.")
    elif is_collapsed:
        scores.notes.append("The rollout collapsed to a near-constant value, so its pointwise error is not meaningful.")
    if evaluator.split_name != "test":
        return
    scores.metrics |= evaluator.baseline_long_run
    if summaries:
        scores.autocorrelations = truth.summaries["acf_error"], summaries[0]["acf_error"]
        floors = {
            f"floor_{name}": np.mean([sample[name] for sample in truth.floor_distances], axis=0)
            for name in distances[0]
        }
        scores.per_variable = {name.removesuffix("_mean"): values for name, values in (distances[0] | floors).items()}


def _format_metric_name(forecaster_name: str, metric_name: str) -> str:
    return metric_name if forecaster_name == "model" else f"{forecaster_name}_{metric_name}"


def _extend_forecasts(
    predict: Callable[[Array, int], Array], forecasts: Array, evaluator: Evaluator
) -> tuple[Array, Array]:
    """Return forecasts that nearly all exceed their valid time, and their origins. A pilot sample finds the horizon."""
    origins, step_count = evaluator.origins, forecasts.shape[1]

    def compute_censored_fraction(forecasts: Array, origins: Array) -> float:
        return float((count_valid_steps(evaluator.compute_errors(forecasts, origins)) == forecasts.shape[1]).mean())

    def select_origins(step_count: int, count: int) -> Array:
        candidates = evaluator.origins[evaluator.segment.count_remaining_rows(evaluator.origins) >= step_count]
        return subsample_evenly(candidates if len(candidates) else evaluator.origins[:1], count)

    while step_count < evaluator.horizon and compute_censored_fraction(forecasts, origins) >= _MAX_CENSORED_FRACTION:
        while (step_count := min(evaluator.horizon, HORIZON_GROWTH * step_count)) < evaluator.horizon:
            pilot_origins = select_origins(step_count, _PILOT_ORIGIN_COUNT)
            if compute_censored_fraction(predict(pilot_origins, step_count), pilot_origins) == 0:
                break
        count = max(
            _PILOT_ORIGIN_COUNT, min(SIMULATED_ORIGIN_COUNT, MAX_OVERLAP * len(evaluator.segment) // step_count)
        )
        origins = evaluator.origins if evaluator.dataset.is_simulated else select_origins(step_count, count)
        forecasts = predict(origins, step_count)
    return forecasts, origins


def _sample_long_rollouts(backtest: Backtest, scores: Scores, evaluator: Evaluator, seed: int) -> tuple[Array, int]:
    """Return sampled rollouts and the first origin. An origin without a forecast moves to the next that has one."""
    assert evaluator.long_run
    assert scores.forecasts is not None
    assert scores.origins is not None
    origins, step_count = evaluator.snap_to_valid_origins(evaluator.long_run.origins), evaluator.long_run.steps
    rollouts = backtest.sample_trajectories(origins, step_count, np.random.default_rng([seed, 1]))
    finite_origins = scores.origins[np.isfinite(scores.forecasts[:, 0]).all(axis=1)]
    if (is_missing := np.isnan(rollouts[:, 0]).any(axis=1)).any() and len(finite_origins):
        origins[is_missing] = evaluator.snap_to_valid_origins(origins[is_missing], among=finite_origins)
        rng = np.random.default_rng([seed, 1])
        rollouts[is_missing] = backtest.sample_trajectories(origins[is_missing], step_count, rng)
    return rollouts[..., evaluator.targets], int(origins[0])
