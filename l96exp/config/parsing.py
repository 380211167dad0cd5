"""Parsing and validation of command parameters."""

import itertools
import os
import re
from collections.abc import Hashable, Mapping
from typing import Any

from l96exp.config.command_parameters import (
    LISTS,
    MODEL_PARAMETERS,
    PRESETS,
    FitParams,
    find_models_with_parameter,
    get_parameter_fields,
)
from l96exp.data.patterns import parse_site_indices
from l96exp.errors import UserError
from l96exp.models import BUILT_IN, get_model_class
from l96exp.parameters.base import ParameterGroup, require_known
from l96exp.parameters.dynamics import Dynamics
from l96exp.parameters.groups import Trajectories
from l96exp.parameters.passwords import reject_password
from l96exp.parameters.reader_options import ReaderOptions

MAX_COMBINATIONS = 1000  # guards against a mistyped range; the published studies have 8 to 48
SIMULATION_ONLY = {*Dynamics.model_fields, *Trajectories.model_fields} - {"data_seed", "draw"}
DATA_ONLY = {*ReaderOptions.model_fields, "data", "ring"}
_OBJECT_PARAMETERS = (
    "data",
    "future",
    "model",
    "metric",
    "predictions",
    "start",
    "system_params",
)  # lists are not joined


def parse_parameters[Command: ParameterGroup](
    command: type[Command], explicit_parameters: Mapping[str, Any]
) -> Command:
    """Validate the parameters of one command. Explicit values override the preset.

    Raises:
        UserError: A name is unknown, a value is invalid, or a parameter would have no effect.
    """
    explicit_parameters = {
        name: _normalize_value(name, value) for name, value in explicit_parameters.items() if value is not None
    }
    for name, value in explicit_parameters.items():
        reject_password(name, value if isinstance(value, str) else "")
    model_values = _extract_model_parameters(explicit_parameters, command) if issubclass(command, FitParams) else {}
    command_values = {name: value for name, value in explicit_parameters.items() if name not in model_values}
    require_known(command_values, get_parameter_fields(command))
    _reject_ineffective_parameters(explicit_parameters)
    preset = PRESETS.get(str(explicit_parameters.get("preset")), {})
    values = {name: value for name, value in preset.items() if name in command.model_fields} | command_values
    return command.validate_parameters(values | ({MODEL_PARAMETERS: model_values} if model_values else {}))


def parse_parameter_grid[Command: ParameterGroup](
    command: type[Command], explicit_parameters: Mapping[str, Any]
) -> list[Command]:
    """Validate one parameter set for each combination of the list-valued parameters, without duplicates."""
    lists = {
        name: _split_list(name, explicit_parameters[name])
        for name in LISTS[command]
        if explicit_parameters.get(name) is not None
    }
    combinations = list(itertools.islice(itertools.product(*lists.values()), MAX_COMBINATIONS + 1))
    if len(combinations) > MAX_COMBINATIONS:
        raise UserError(f"One command takes at most {MAX_COMBINATIONS} combinations. Shorten the lists.")
    requests: dict[tuple[Any, ...], Command] = {}
    for values in combinations:
        combination = _drop_other_models_parameters(
            {**explicit_parameters, **dict(zip(lists, values))}, lists.get("model", [])
        )
        request = parse_parameters(command, combination)
        requests[tuple(get_parameter_value(request, name) for name in lists)] = request
    return list(requests.values())


def get_parameter_value(request: ParameterGroup, name: str) -> Hashable:
    """Return the value of a parameter of the command or of its model. A model object is represented by its `id`."""
    if name not in type(request).model_fields:
        return getattr(request, MODEL_PARAMETERS).get(name)
    value = getattr(request, name)
    return id(value) if name == "model" and not isinstance(value, str | None) else value


def _drop_other_models_parameters(explicit_parameters: dict[str, Any], models: list[Any]) -> dict[str, Any]:
    """Drop the parameters that apply to another of the listed built-in `models`, and not to the current one."""
    listed = {model for model in models if isinstance(model, str)}
    if len(models) < 2:
        return explicit_parameters
    is_custom = not (isinstance(explicit_parameters["model"], str) and explicit_parameters["model"] in BUILT_IN)
    owners = {name: listed.intersection(find_models_with_parameter(name)) for name in explicit_parameters}
    return {
        name: value
        for name, value in explicit_parameters.items()
        if not owners[name] or (not is_custom and explicit_parameters["model"] in owners[name])
    }


def _extract_model_parameters(explicit_parameters: Mapping[str, Any], command: type[ParameterGroup]) -> dict[str, Any]:
    """Return the model's parameters. Those of a built-in model are validated here, before any slow import."""
    model = explicit_parameters.get("model")
    is_custom = model is not None and not (isinstance(model, str) and model in BUILT_IN)
    model_values = {
        name: value
        for name, value in explicit_parameters.items()
        if name not in command.model_fields and (is_custom or find_models_with_parameter(name))
    }
    for name, value in {} if is_custom else model_values.items():
        candidates = find_models_with_parameter(name)
        get_model_class(model if model in candidates else candidates[0]).validate_parameters({name: value})
    return model_values


def _normalize_value(name: str, value: Any) -> Any:
    """Convert paths and sequences from Python callers to the strings that the command line passes."""
    if isinstance(value, list | tuple | range) and name not in _OBJECT_PARAMETERS:
        return ",".join(map(str, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _split_list(name: str, value: Any) -> list[Any]:
    """Return the items of a list-valued parameter. Only `model` can have items that are not strings."""
    if name == "model" and not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) and value else [value]
    text = str(_normalize_value(name, value))
    if name == "pattern" and parse_site_indices(text) is not None:
        return [text]
    items: list[str] = []
    for part in (part.strip() for part in text.split(",")):
        if name == "s" and (match := re.fullmatch(r"(\d{1,6})-(\d{1,6})", part)):
            low, high = map(int, match.groups())
            if low > high:
                raise UserError(f"A range of s must be ascending; got {part!r}. Write {high}-{low}.")
            items += map(str, range(low, high + 1))
        else:
            items.append(part)
    return items


def _reject_ineffective_parameters(explicit_parameters: Mapping[str, Any]) -> None:
    """Raise `UserError` for a parameter that the other parameters make ineffective."""
    conflicts: dict[str, str] = {}
    if "data" in explicit_parameters:
        conflicts |= dict.fromkeys(SIMULATION_ONLY, "data, because it describes a simulation")
        if explicit_parameters.get("pattern") != "random":
            conflicts["data_seed"] = "data, unless pattern=random, since nothing else is drawn"
    if "data_run" in explicit_parameters:
        conflicts |= dict.fromkeys(SIMULATION_ONLY | DATA_ONLY | {"data_seed"}, "data_run, which fixes the data")
    if "scheduler" in explicit_parameters:
        conflicts["workers"] = "scheduler, whose cluster has its own workers"
    if str(explicit_parameters.get("track")).lower() in ("false", "0", "no", "off"):
        stored = ("study", "storage", "data_run", "run_id", "on_source_change")
        conflicts |= dict.fromkeys(stored, "track=False, which opens no store")
    if conflicting := sorted(conflicts.keys() & explicit_parameters.keys()):
        value = (
            explicit_parameters[conflicting[0]]
            if isinstance(explicit_parameters[conflicting[0]], str | int | float)
            else "…"
        )
        raise UserError(f"{conflicting[0]}={value} cannot go with {conflicts[conflicting[0]]}. Leave one of them out.")
    for name, required in (("weight_metric", "metric"), ("tune_trials", "tune")):
        if name in explicit_parameters and required not in explicit_parameters:
            raise UserError(
                f"{name}={explicit_parameters[name]} has no effect without {required}. Give that too, or leave it out."
            )
