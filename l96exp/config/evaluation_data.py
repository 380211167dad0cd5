"""Building the data on which `evaluate` scores a logged model: the run's own, overridden by the given parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from l96exp.config.builders import build_source
from l96exp.config.command_parameters import Evaluate
from l96exp.config.parsing import DATA_ONLY, SIMULATION_ONLY
from l96exp.data.dataset import Dataset
from l96exp.data.overlap import drop_seen_rows, extract_seen_values
from l96exp.data.sources import IN_MEMORY, Source
from l96exp.errors import UserError
from l96exp.fitting import require_window
from l96exp.forecast_table import read_with_stored_options, validate_channels, validate_sampling_interval
from l96exp.forecaster import Forecaster
from l96exp.parameters.dynamics import CUSTOM_SYSTEM_PARAMETERS
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.tracking.datasets import load_record, load_seen_values
from l96exp.tracking.model_lookup import select_reader_options
from l96exp.tracking.models import ModelRun

_FIXED_BY_MODEL = {"s", "pattern", "target", "exogenous"}


def load_evaluation_data(
    run: ModelRun, forecaster: Forecaster, explicit_parameters: Mapping[str, Any]
) -> tuple[Evaluate, Source, Dataset]:
    """Return the complete parameters, their source, and its dataset without any test row that the model has seen.

    Args:
        run: The run that trained `forecaster`.
        forecaster: The model to evaluate.
        explicit_parameters: The parameters that the user set.

    Raises:
        UserError: The parameters or the data do not match the model.
    """
    stored = {
        name: value for name, value in run.settings.items() if name in Evaluate.model_fields and value is not None
    }
    if fixed := explicit_parameters.keys() & _FIXED_BY_MODEL:
        raise UserError(f"{min(fixed)} is fixed by the evaluated model. Omit it, or train another model.")
    if "data" in explicit_parameters:
        request = _merge_parameters(
            stored, DATA_ONLY | SIMULATION_ONLY | _FIXED_BY_MODEL | {"data_run"}, explicit_parameters
        )

        def read_source(options: ReaderOptions) -> Source:
            merged = request.model_copy(update=options.model_dump())
            if forecaster.exogenous and not options.columns:  # the roles decide which values are outliers
                merged = merged.model_copy(update={name: stored.get(name) for name in ("target", "exogenous")})
            return build_source(merged, run.store, forecaster.channels, forecaster.sampling_interval)

        source = read_with_stored_options(read_source, forecaster, select_reader_options(explicit_parameters))
    elif explicit_parameters.keys() & (SIMULATION_ONLY | {"data_seed", "data_run"}):
        request = _merge_simulation_parameters(stored, explicit_parameters, forecaster.channels)
        source = build_source(request, run.store)
    else:
        source = _build_training_source(run, request := _merge_parameters(stored, set(), explicit_parameters))
    dataset = source.load_evaluation_splits()
    validate_channels(forecaster, dataset.channels)
    validate_sampling_interval(forecaster, None if dataset.is_simulated else dataset.sampling_interval)
    targets, inputs = (
        tuple(dataset.channels[index] for index in indices) for indices in (forecaster.targets, forecaster.exogenous)
    )
    dataset = replace(dataset, target_names=targets, exogenous_names=inputs)
    if "data" in explicit_parameters and "data" in stored:
        dataset = _drop_training_rows(dataset, run, stored)
    require_window(dataset, forecaster.window)
    return request, source, dataset


def _merge_parameters(stored: Mapping[str, Any], dropped: set[str], explicit_parameters: Mapping[str, Any]) -> Evaluate:
    return Evaluate.validate_parameters(
        {name: stored[name] for name in stored.keys() - dropped} | dict(explicit_parameters)
    )


def _build_training_source(run: ModelRun, request: Evaluate) -> Source:
    """Rebuild the source that the run was trained on."""
    data = load_record(run.store, run.data_run_id) if request.data == IN_MEMORY else request.data
    source = build_source(request.model_copy(update={"data": data}), run.store)
    if run.data_digest not in (None, source.identity.get("data")):
        raise UserError(
            f"{request.data} has changed since the model was trained, so its last rows may be training rows. "
            "Restore it, or give it as data to score the rows that the model has not seen."
        )
    return source


def _drop_training_rows(dataset: Dataset, run: ModelRun, stored: Mapping[str, Any]) -> Dataset:
    """Drop the rows that the model has seen. If the run stored none of them, read its file again."""
    if (seen := load_seen_values(run.store, run.data_run_id)) is None:
        try:
            source = _build_training_source(run, Evaluate.validate_parameters(stored))
        except UserError:
            note = f"{stored['data']} has changed or moved, so the test rows were not checked against its rows."
            return replace(dataset, notes=(*dataset.notes, note))
        seen = extract_seen_values(source.load_evaluation_splits())
    return drop_seen_rows(dataset, seen)


def _merge_simulation_parameters(
    stored: Mapping[str, Any], explicit_parameters: Mapping[str, Any], channels: tuple[str, ...]
) -> Evaluate:
    """Return the parameters of a simulation with the model's time step and observed sites."""
    is_measured = "data" in stored
    if is_measured and not explicit_parameters.keys() & {"system", "data_run"}:
        name = min(explicit_parameters.keys() & (SIMULATION_ONLY | {"data_seed"}))
        raise UserError(f"{name} describes a simulation, but this model was trained on measured data. Give data.")
    dropped = DATA_ONLY | {"data_run"}
    if explicit_parameters.get("system", stored.get("system")) != stored.get("system"):
        dropped |= {"n", "forcing", "dt", "steps", *CUSTOM_SYSTEM_PARAMETERS}
    request = _merge_parameters(stored, dropped, explicit_parameters)
    if not is_measured and explicit_parameters.get("dt", stored["dt"]) != stored["dt"]:
        raise UserError(f"The model was trained with dt={stored['dt']:g}; got {explicit_parameters['dt']:g}. Omit dt.")
    if is_measured or stored["pattern"] not in ("random", "optimal") or request.n != stored["n"]:
        return request
    # A new `data_seed`, `noise` or `forcing` must not select other sites.
    return request.model_copy(update={"s": 1, "pattern": ",".join(name.removeprefix("x") for name in channels)})
