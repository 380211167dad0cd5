"""The summary of a model that `train` or `search` has fitted and tested."""

from l96exp.evaluation.result import EvaluationResult
from l96exp.experiments.config import ExperimentConfig
from l96exp.reporting.labels import ReportLabels
from l96exp.reporting.model_summary import suggest_forecast_command, summarize_model
from l96exp.reporting.summary import Summary

_NOT_SERIALIZABLE_NEXT_STEP = (
    "The model is not stored, so forecast and evaluate cannot load it. In Python, the result's "
    "model.forecast(history, horizon) continues a series."
)


def suggest_model_command(labels: ReportLabels, run_id: str | None, is_serializable: bool) -> str:
    """Return the next step with the model of the run `run_id`, which is None if tracking is off."""
    return suggest_forecast_command(labels, run_id) if is_serializable or not run_id else _NOT_SERIALIZABLE_NEXT_STEP


def summarize_training(
    config: ExperimentConfig, evaluation: EvaluationResult, window: int, run_id: str | None, is_serializable: bool
) -> Summary:
    """Return the summary for the terminal and for the run's description."""
    labels = ReportLabels.from_dataset(config.source, config.model.label)
    next_step = suggest_model_command(labels, run_id, is_serializable)
    custom_metrics = list(config.evaluation.custom_weights)
    return summarize_model(evaluation, labels, window, config.source.parameters, custom_metrics, next_step)
