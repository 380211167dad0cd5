"""Choosing the logged model for `evaluate` and `forecast`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from l96exp import user_code
from l96exp.arrays import Array
from l96exp.data.sources import compute_file_digest, is_list_of_files
from l96exp.data.timescale import detect_drift
from l96exp.errors import UserError
from l96exp.forecast_table import read_history
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.paths import get_caller_directory
from l96exp.reporting import terminal
from l96exp.tracking.models import ModelRun, get_model_run, list_model_runs
from l96exp.tracking.store import Store

_MATCHED_PARAMETERS = ("system", "data_run", "n", "forcing", "dt")  # in order of priority
_OTHER_SIMULATION_PARAMETERS = {"noise", "steps", "test_steps", "protocol", "data_seed", "start", "system_params"}
_MAX_CANDIDATE_COUNT = 20  # bounds how many times the data are read

# Limits in the model's standard deviations, beyond which a channel is taken to come from another dataset. They are
# wide, because they only choose among models. The spread is the range between the 10% and the 90% quantile.
_MAX_MEDIAN, _MAX_SPREAD, _DRIFT_FACTOR = 6.0, 15.0, 10
_MIN_SPREAD, _MAX_MEDIAN_WITHOUT_SPREAD = 0.02, 2.0
_MIN_ROWS_FOR_SPREAD, _MIN_ROWS_FOR_DRIFT = 20, 100


def find_model_run(store: Store, run_id: str | None, explicit_parameters: Mapping[str, Any]) -> ModelRun:
    """Return the run `run_id`, or else the latest run whose model matches the parameters, and print which.

    Args:
        store: The tracking store.
        run_id: The requested run, if any.
        explicit_parameters: The parameters that the user set. `data` must be a list of paths or in-memory data.

    Raises:
        UserError: No model matches, models of several datasets match, or the model would run modified user code.
    """
    if run_id:
        run = get_model_run(store, run_id)
    elif not (runs := list(list_model_runs(store))):
        raise UserError("The store holds no trained model. Train one first: mlflow run . -e train -P s=4")
    else:
        run = (
            _find_run_for_data(runs, explicit_parameters)
            if "data" in explicit_parameters
            else _find_run_for_simulation(runs, explicit_parameters)
        )
        if run.has_modified_code():
            raise UserError(
                f"The model of run {run.id} holds a copy of code that differs from the file on this machine. "
                f"To run that copy, set run_id={run.id}."
            )
    terminal.print_lines(f"Using the model of run {run.id} ({run.name}).")
    return run


def select_reader_options(explicit_parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the reader options among the parameters `explicit_parameters`."""
    return {name: value for name, value in explicit_parameters.items() if name in ReaderOptions.model_fields}


def _find_run_for_simulation(runs: list[ModelRun], explicit_parameters: Mapping[str, Any]) -> ModelRun:
    """Return the latest of the runs whose parameters agree best with the given ones."""
    expected = {name: explicit_parameters[name] for name in _MATCHED_PARAMETERS if name in explicit_parameters}
    if not expected and not explicit_parameters.keys() & _OTHER_SIMULATION_PARAMETERS:
        return runs[0]
    if user_code.is_import_path(expected.get("system", "")):
        expected["system"] = user_code.resolve_import_path(expected["system"], get_caller_directory(), "rhs")

    def compare_parameters(run: ModelRun) -> list[bool]:
        return [not run.settings.get("data"), *(run.settings.get(name) == value for name, value in expected.items())]

    best = max(runs, key=compare_parameters)
    if "system" in expected and not all(compare_parameters(best)[:2]):
        raise UserError(
            f"No model in the store was trained on system={explicit_parameters['system']}. Train one, or set run_id."
        )
    return best


def _find_run_for_data(runs: list[ModelRun], explicit_parameters: Mapping[str, Any]) -> ModelRun:
    """Return a run trained on the same files, or else the only one with matching channels, interval and scale."""
    data, same_file_ids = explicit_parameters["data"], set()
    if is_list_of_files(data):
        digest, paths = compute_file_digest(data), ",".join(map(str, data))
        same_file_ids = {run.id for run in runs if run.data_digest == digest or run.settings.get("data") == paths}
    latest_runs: dict[str, ModelRun] = {}
    for run in sorted(runs, key=lambda run: run.id not in same_file_ids):
        latest_runs.setdefault(run.data_key, run)
    matches, errors = [], []
    for run in list(latest_runs.values())[:_MAX_CANDIDATE_COUNT]:
        header = run.load_header()
        try:
            values = read_history(data, header, select_reader_options(explicit_parameters)).series[0].values
            if run.id in same_file_ids:
                return run
            _validate_scale((values - header.mean) / header.scale)
            matches.append(run)
        except UserError as error:
            errors.append(str(error))
    if not matches:
        raise UserError("No model in the store matches the data. For the latest: " * (len(latest_runs) > 1) + errors[0])
    if len(matches) > 1:
        names = "; ".join(f"{run.id} ({run.name})" for run in matches[:5])
        raise UserError(f"Models of {len(matches)} datasets match the data: {names}. Set run_id to one of them.")
    return matches[0]


def _validate_scale(standardized: Array) -> None:
    """Raise `UserError` if most channels of `standardized` (rows, channels) are far from the training distribution."""
    low, median, high = np.nanquantile(standardized, [0.1, 0.5, 0.9], axis=0)
    factor = np.where(len(standardized) >= _MIN_ROWS_FOR_DRIFT and detect_drift(standardized), _DRIFT_FACTOR, 1)
    is_mismatched = (np.abs(median) > factor * _MAX_MEDIAN) | (high - low > factor * _MAX_SPREAD)
    if len(standardized) >= _MIN_ROWS_FOR_SPREAD:
        is_mismatched |= (np.abs(median) > _MAX_MEDIAN_WITHOUT_SPREAD) & (high - low < _MIN_SPREAD)
    if is_mismatched.mean() > 0.5:
        raise UserError(
            "The scale of the data differs from that of the model's training data, so the model seems to belong to "
            "another dataset. Train on these data, or set run_id to use the model anyway."
        )
