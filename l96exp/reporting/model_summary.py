"""The text summary and the score table of one evaluated model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from l96exp.evaluation import published
from l96exp.evaluation.comparison import (
    LOSES,
    classify_ratio,
    compute_error_ratio,
    describe_best_baseline,
    describe_other_baselines,
    format_leads,
)
from l96exp.evaluation.result import EvaluationResult
from l96exp.experiments.limit_result import NOISE_LEVELS
from l96exp.reporting.labels import IN_MEMORY_LABEL, ReportLabels, format_count
from l96exp.reporting.summary import Summary, format_command
from l96exp.sampling_interval import SamplingInterval

UNTRACKED_NEXT_STEP = "Nothing was stored. In Python, the result's model.forecast(history, horizon) continues a series."
_MIN_COVERAGE = 0.85  # the lower end of the tolerated coverage of the 90% interval, 85 to 95%
_MAX_CENSORED_FRACTION = 0.05  # with more forecasts still valid at their end, the mean valid time is a lower bound
_HEADLINE_METRICS = ("valid_steps", "valid_time", "coverage_90")
_MAX_LISTED_CHANNELS = 5
_METRIC_DESCRIPTIONS = {
    "valid_time": "in Lyapunov times",
    "valid_steps": "the valid time in {unit}s",
    "forecast_error": "in standard deviations",
    "coverage_90": "of the 90% band",
    "hist_diff_mean": "total variation distance",
    "kl_divergence": "of histograms, in nats",
    "approx_entropy_error": "relative error",
    "acf_error": "MAE of autocorrelation",
    "pointwise_error": "MAE of the long rollout",
}


def summarize_model(
    evaluation: EvaluationResult,
    labels: ReportLabels,
    window: int | None,
    parameters: Mapping[str, Any],
    custom_metrics: Sequence[str],
    next_step: str,
) -> Summary:
    """Summarize `train` or `evaluate`. `window` is None for externally produced forecasts."""
    metrics, data = evaluation.metrics, format_data_label(labels, parameters["s"])
    introduction = f"These are scores of forecasts of {data} that were made elsewhere."
    if window is not None:
        introduction = f"The model {labels.model} forecasts {data} from a window of {labels.format_steps(window)}."
    other_baselines = describe_other_baselines(metrics) if "forecast_error" in metrics else []
    findings = [*_describe_optimal_share(metrics, labels, parameters), *_describe_dynamics(evaluation, labels)]
    findings += _describe_importance(evaluation, labels)
    return Summary(
        " ".join([introduction, *describe_skill(metrics, labels)]),
        [*describe_weaknesses(metrics), *findings, *other_baselines, *evaluation.scores.notes, *evaluation.statements],
        next_step,
        build_score_rows(metrics, labels, parameters, custom_metrics),
        evaluation.data_notes,
    )


def format_data_label(labels: ReportLabels, s: int) -> str:
    """Return the name of the data, with the sparsity if some variables are unobserved."""
    return labels.data + (f" at s = {s}" if s > 1 else "")


def describe_skill(metrics: Mapping[str, float], labels: ReportLabels) -> list[str]:
    """Return sentences on the valid time and on the comparison with the best baseline."""
    sentences = []
    if "valid_steps" in metrics:
        sentences.append(f"On test data, forecasts hold for {format_valid_time(metrics, labels)} on average.")
    return sentences + ([describe_best_baseline(metrics)] if "forecast_error" in metrics else [])


def format_valid_time(metrics: Mapping[str, float], labels: ReportLabels) -> str:
    """Format the valid time in steps, in the time unit of the data and in Lyapunov times."""
    if metrics["valid_steps"] < 1:
        return f"less than {labels.format_steps(1)}"
    in_lyapunov_times = f" ({format_count(metrics['valid_time'], 'Lyapunov time')})" if "valid_time" in metrics else ""
    is_lower_bound = metrics.get("outlasting_share", 0) >= _MAX_CENSORED_FRACTION
    return "at least " * is_lower_bound + labels.format_steps(metrics["valid_steps"]) + in_lyapunov_times


def describe_weaknesses(metrics: Mapping[str, float]) -> list[str]:
    """Return a warning for each test score that is worse than a baseline's or than its nominal level."""
    sentences = []
    if "forecast_error" in metrics and classify_ratio(compute_error_ratio(metrics)) == LOSES:
        sentences.append(
            f"A simple baseline forecasts better than this model over {format_leads(metrics)}. Try another model."
        )
    if (coverage := metrics.get("coverage_90", 1)) < _MIN_COVERAGE:
        sentences.append(f"The 90% band held only {coverage:.0%} of the test values, so it is too narrow.")
    return sentences


def suggest_forecast_command(labels: ReportLabels, run_id: str | None) -> str:
    """Return the command that uses the model of `run_id`, which is None for an untracked run."""
    if run_id is None:
        return UNTRACKED_NEXT_STEP
    if labels.is_simulated:
        return f"To score it on noisy data: {format_command('evaluate', run_id=run_id, noise=0.01)}"
    data_parameter = {"data": "FILE"} if labels.data == IN_MEMORY_LABEL else {}
    return f"To continue the series: {format_command('forecast', run_id=run_id, **data_parameter)}"


def select_headline_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the test scores that the summary quotes."""
    selected = {name: metrics[name] for name in _HEADLINE_METRICS if name in metrics}
    if "forecast_error" in metrics:
        selected["error_over_best_baseline"] = compute_error_ratio(metrics)
    return selected


def build_score_rows(
    metrics: Mapping[str, float], labels: ReportLabels, parameters: Mapping[str, Any], custom_metrics: Sequence[str]
) -> list[dict[str, object]]:
    """Return one row per metric, with its noise floor, the baselines' values and any comparable thesis value."""
    thesis = published.BY_SPARSITY.get(parameters["s"], {}) if published.matches_thesis_test(parameters) else {}
    return [
        {
            "metric": name,
            "model": "diverged" if metrics["diverged"] and math.isnan(metrics[name]) else metrics[name],
            "floor": metrics.get(f"floor_{name}"),
            "linear AR": metrics.get(f"ar_{name}"),
            "last cycle": metrics.get(f"seasonal_{name}"),
            "thesis": thesis.get(name),
            "meaning": description.format(unit=labels.unit),
        }
        for name, description in (_METRIC_DESCRIPTIONS | dict.fromkeys(custom_metrics, "your own metric")).items()
        if name in metrics
    ]


def _describe_optimal_share(
    metrics: Mapping[str, float], labels: ReportLabels, parameters: Mapping[str, Any]
) -> list[str]:
    if "optimal_share" not in metrics:
        return []
    noise = "" if parameters.get("noise") else f" and noise={NOISE_LEVELS[0]:g}"
    return [
        f"The model reaches {metrics['optimal_share']:.0%} of the valid time of the optimal filter, which has the true "
        f"equations, unlimited history{noise}: about {labels.format_steps(metrics['optimal_valid_steps'])}."
    ]


def _describe_dynamics(evaluation: EvaluationResult, labels: ReportLabels) -> list[str]:
    if not (dynamics := evaluation.dynamics):
        return []
    latent_names = ", ".join(dynamics.latent_names)
    caveats = [f"The latent state ({latent_names}) is defined only up to a change of coordinates."] * bool(latent_names)
    if not dynamics.metrics:
        return ["No Lyapunov exponent is given: the learned equations have inputs, or do not fit the data.", *caveats]
    exponent, dimension = (
        "{:.4g} ({:.4g} to {:.4g})".format(*(dynamics.metrics[name + suffix] for suffix in ("", "_low", "_high")))
        for name in ("lyapunov_exponent", "kaplan_yorke_dimension")
    )
    interval = SamplingInterval.parse(labels.time_step)
    unit = (interval.unit or "time unit") if interval else "time unit" if labels.is_simulated else "row"
    return [
        f"The learned dynamics have a leading Lyapunov exponent of {exponent} per {unit} and a Kaplan–Yorke dimension "
        f"of {dimension}, with 95% intervals.",
        *caveats,
    ]


def _describe_importance(evaluation: EvaluationResult, labels: ReportLabels) -> list[str]:
    if (table := evaluation.importance) is None or not (rows := table[table["importance"] > 0]).size:
        return []
    items = [
        f"{channel} ({f'up to {format_count(lag, labels.unit)} back' if lag else 'its future values'})"
        for channel, lag in zip(rows["channel"][:_MAX_LISTED_CHANNELS], rows["longest_lag"])
    ]
    others = f" and {len(rows) - len(items)} more" if len(rows) > len(items) else ""
    return [f"On validation data, the forecasts depend on {', '.join(items)}{others}."]
