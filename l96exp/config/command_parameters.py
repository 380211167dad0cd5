"""The flat parameters of each entry point, composed from the parameter groups and the models' fields."""

from typing import Any

from pydantic import Field
from pydantic.fields import FieldInfo

from l96exp.models import BUILT_IN, get_model_class
from l96exp.parameters import groups
from l96exp.parameters.base import ParameterGroup
from l96exp.parameters.dynamics import Dynamics
from l96exp.parameters.reader_options import ReaderOptions

MODEL_PARAMETERS = "model_parameters"


class DataParams(
    groups.Target,
    groups.Observation,
    groups.DataRunParams,
    groups.RingParams,
    ReaderOptions,
    groups.DataSourceParams,
    groups.Trajectories,
    Dynamics,
):
    """The parameters that determine the observed series."""


class EvaluationParams(groups.Weights, groups.CustomMetricParams, groups.ScoringParams):
    """The parameters that determine the scores of given forecasts."""


class FitParams(
    groups.Tracking, groups.Storage, groups.StudyName, EvaluationParams, groups.ModelParams, DataParams, groups.Preset
):
    """The parameters shared by `train` and `search`."""

    # Given parameters that are not fields of this class. The selected model validates them.
    model_parameters: dict[str, Any] = Field({}, exclude=True)


class GenerateData(groups.Tracking, groups.Trajectories, Dynamics, groups.Preset):
    """Simulate a system and log the data set."""


class Train(groups.Window, FitParams):
    """Fit a forecaster, log it, and score it on test data."""


class Evaluate(groups.Tracking, groups.Export, groups.Predictions, EvaluationParams, DataParams, groups.RunParams):
    """Score a logged model on its own or other test data, or score forecasts that were made elsewhere."""


class Search(groups.ValidTimeTarget, groups.SearchLead, groups.SearchParams, FitParams):
    """Find the window for each sparsity. The same command resumes."""


class Report(groups.ReportParams, groups.StudyName):
    """Build curves, tables and one HTML page from the tracking store."""


class Limit(
    groups.Tracking,
    groups.ValidTimeTarget,
    groups.Observation,
    groups.RingParams,
    ReaderOptions,
    groups.DataSourceParams,
    Dynamics,
    groups.Preset,
):
    """Compute the optimal filter's valid time for each window, from a system's equations or from your data."""


class Bursts(groups.Tracking, groups.BurstDesign, groups.Preset):
    """Test the law of why short windows learn better."""


class Forecast(groups.ForecastParams, ReaderOptions, groups.DataSourceParams, groups.RunParams):
    """Continue a series with a logged model."""


class Split(groups.ScoringParams, DataParams, groups.Preset):
    """Return the data splits as arrays, for a model that is trained externally."""


COMMANDS: dict[str, type[ParameterGroup]] = {
    "generate_data": GenerateData,
    "train": Train,
    "evaluate": Evaluate,
    "search": Search,
    "report": Report,
    "limit": Limit,
    "bursts": Bursts,
    "forecast": Forecast,
}
FUNCTIONS = COMMANDS | {"split": Split}  # `split` returns arrays, so it has no entry point

# Parameters that take a list, which runs the command for every combination.
LISTS: dict[type[ParameterGroup], tuple[str, ...]] = {
    Search: ("model", "pattern", "dt", "noise", "steps", "examples", "s"),
    Limit: ("pattern", "dt", "noise", "s"),
}

# A preset's value applies wherever the command, the data or a built-in model has such a parameter.
PRESETS: dict[str, dict[str, object]] = {
    "default": {},
    "thesis": {"model": "lstm", "recipe": "thesis", "protocol": "thesis"},
    "smoke": {
        "steps": 20_000,
        "test_steps": 3000,
        "examples": 4000,
        "train_steps": 300,
        "width": 32,
        "epochs": 2,
        "restarts": 64,
        "starts": 30,
        "trials": 8,
        "seeds": 2,
    },
}


def get_parameter_fields(command: type[ParameterGroup]) -> dict[str, FieldInfo]:
    """Return a command's fields, followed by those of the built-in models if the command fits a model."""
    fields = {name: field for name, field in command.model_fields.items() if name != MODEL_PARAMETERS}
    if issubclass(command, FitParams):
        for model in BUILT_IN:
            fields |= {name: field for name, field in get_model_class(model).model_fields.items() if name not in fields}
    return fields


def find_models_with_parameter(parameter: str) -> list[str]:
    """Return the names of the built-in models that accept `parameter`."""
    return [model for model in BUILT_IN if parameter in get_model_class(model).model_fields]
