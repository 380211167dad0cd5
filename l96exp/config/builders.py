"""Builders that turn flat command parameters into a data source, a model and an evaluation configuration."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from l96exp import user_code
from l96exp.config.command_parameters import (
    PRESETS,
    DataParams,
    EvaluationParams,
    FitParams,
    find_models_with_parameter,
)
from l96exp.config.parsing import DATA_ONLY
from l96exp.data import sources
from l96exp.errors import UserError
from l96exp.evaluation.metrics.base import Metric
from l96exp.evaluation.metrics.custom import build_custom_metric
from l96exp.experiments.config import EvaluationConfig, ExperimentConfig
from l96exp.fitting import require_exogenous_support
from l96exp.io import expand_paths
from l96exp.models import get_default_model, get_model_class
from l96exp.models.adapters.base import adapt_model
from l96exp.models.base import Model
from l96exp.parameters import groups
from l96exp.parameters.base import ParameterGroup
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.paths import get_caller_directory
from l96exp.sampling_interval import SamplingInterval

if TYPE_CHECKING:
    from l96exp.tracking.store import Store


def open_store(request: groups.Tracking) -> Store | None:
    """Open the tracking store, or return None if `track` is false. MLflow is imported only when needed."""
    if not request.track:
        return None
    from l96exp.tracking.store import Store

    return Store()


def build_experiment_config(
    request: FitParams, store: Store | None, inherited: Mapping[str, Any] | None = None
) -> ExperimentConfig:
    """Build the configuration for `train` or `search`. `inherited` is the identity of a study being resumed."""
    model = build_model(request, inherited or {}, _get_system_name(request, store))
    if request.exogenous:
        require_exogenous_support(model)
    return ExperimentConfig(build_source(request, store), model, request.seed, build_evaluation_config(request))


def build_source(
    request: DataParams,
    store: Store | None,
    expected_channels: tuple[str, ...] = (),
    sampling_interval: SamplingInterval | None = None,
) -> sources.Source:
    """Build the data source. `expected_channels` and `sampling_interval` are those of a trained model."""
    if request.data is not None:
        return build_measured_source(request, expected_channels, sampling_interval)
    reject_reader_options(request)
    if request.data_run and store:
        from l96exp.tracking.datasets import load_data_run_parameters, load_dataset

        stored = (
            request.get_values(groups.Simulation)
            | load_data_run_parameters(store, request.data_run)
            | {"draw": request.draw}
        )
        simulated = sources.SimulationSource(
            groups.Simulation.model_validate(stored), request.target, request.exogenous
        )
        return sources.build_stored_simulation_source(
            load_dataset(store, request.data_run), simulated, request.data_run
        )
    return sources.SimulationSource(build_simulation(request), request.target, request.exogenous)


def build_measured_source(
    request: ParameterGroup, expected_channels: tuple[str, ...] = (), sampling_interval: SamplingInterval | None = None
) -> sources.InMemorySource:
    """Read the `data` of any command. The parameters of `DataParams` that the command lacks have their defaults."""
    shared = DataParams.model_fields.keys() & type(request).model_fields.keys()
    values = DataParams.model_validate({name: getattr(request, name) for name in shared})
    selection = sources.ChannelSelection(
        values.extract_group(groups.Observation),
        values.ring,
        values.data_seed,
        values.draw,
        values.target,
        values.exogenous,
    )
    options = values.extract_group(ReaderOptions)
    return sources.build_measured_source(
        resolve_data_paths(values.data), options, selection, expected_channels, sampling_interval
    )


def reject_reader_options(request: ParameterGroup) -> None:
    """Raise `UserError` if a request without `data` has a parameter that describes a file."""
    if unused := sorted(name for name in DATA_ONLY if getattr(request, name, None) is not None):
        raise UserError(f"{unused[0]}={getattr(request, unused[0])} describes a file. Give the file as data.")


def build_simulation(request: ParameterGroup) -> groups.Simulation:
    """Build the simulation parameters, with an absolute import path and the system's defaults applied."""
    from l96exp.data.simulated import apply_system_defaults

    values = {
        name: getattr(request, name)
        for name in groups.Simulation.model_fields.keys() & type(request).model_fields.keys()
    }
    if user_code.is_import_path(values["system"]):
        values["system"] = user_code.resolve_import_path(values["system"], get_caller_directory(), "rhs")
    return apply_system_defaults(groups.Simulation.model_validate(values))


def resolve_data_paths(data: Any) -> Any:
    """Expand `data` into a list of absolute paths. In-memory data are returned unchanged."""
    names = [data] if isinstance(data, str) else data
    if isinstance(names, list | tuple) and names and all(isinstance(name, str | Path) for name in names):
        return [file for name in names for file in expand_paths(os.fspath(name), get_caller_directory())]
    return data


def build_model(request: FitParams, inherited: Mapping[str, Any], system: str | None) -> Model:
    """Build the model. Explicit parameters take precedence over the preset, and the preset over `inherited`."""
    given = request.model if request.model is not None else inherited.get("model") or get_default_model(system)
    if isinstance(given, str) and not user_code.is_import_path(given):
        model_class = get_model_class(given)
        defaults = (model_class.extract_parameters(inherited) if inherited.get("model") == given else {}) | PRESETS[
            request.preset
        ]
        model = model_class.validate_parameters(
            {name: value for name, value in defaults.items() if name in model_class.model_fields}
        )
    else:
        model = adapt_model(
            user_code.resolve_import_path(given, get_caller_directory()) if isinstance(given, str) else given
        )
    return override_model_parameters(model, request.model_parameters)


def override_model_parameters(model: Model, changes: Mapping[str, Any]) -> Model:
    """Return `model` with `changes` applied, or raise `UserError` for a parameter that it does not accept."""
    accepted = list(model.get_parameters())
    for name in changes.keys() - set(accepted):
        models = find_models_with_parameter(name)
        hint = f" It belongs to {' and '.join(models)}." if models else ""
        raise UserError(
            f"{name}={changes[name]} has no effect on the model {model.label}.{hint} "
            f"Leave it out; {model.label} takes {', '.join(accepted) or 'no parameters'}."
        )
    return model.replace_parameters(changes) if changes else model


def build_evaluation_config(request: EvaluationParams) -> EvaluationConfig:
    """Build the evaluation configuration, importing any user-defined metrics."""
    given = request.metric.split(",") if isinstance(request.metric, str) else request.metric
    functions = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    try:
        weights = [float(weight) for weight in (request.weight_metric or str(Metric.weight)).split(",")]
    except ValueError:
        weights = []
    if len(weights) not in (1, len(functions) or 1) or not all(0 <= weight <= 1000 for weight in weights):
        raise UserError(
            f"weight_metric must be one number from 0 to 1000, or one for each metric; got {request.weight_metric!r}."
        )
    functions = [
        user_code.resolve_import_path(function.strip(), get_caller_directory())
        if isinstance(function, str)
        else function
        for function in functions
    ]
    metrics = tuple(map(build_custom_metric, functions, weights * len(functions)))
    if len({metric.name for metric in metrics}) < len(metrics):
        raise UserError(f"Metric names must be unique; got {', '.join(metric.name for metric in metrics)}.")
    return EvaluationConfig(request.extract_group(groups.ScoringParams), request.extract_group(groups.Weights), metrics)


def _get_system_name(request: DataParams, store: Store | None) -> str | None:
    """Return the name of the simulated system, or None for measured data."""
    if request.data_run and store:
        from l96exp.tracking.datasets import load_data_run_parameters

        return load_data_run_parameters(store, request.data_run)["system"]
    return request.system if request.data is None else None
