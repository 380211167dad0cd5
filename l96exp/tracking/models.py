"""Logging a forecaster as an MLflow model, and loading it. Logged models name this module as their loader."""

import functools
import importlib.metadata
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.entities import LoggedModelOutput
from mlflow.entities import Run as RunRecord
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from l96exp import serialization, user_code
from l96exp.errors import NoResultError, UserError
from l96exp.forecast_table import (
    build_forecast_request,
    build_forecast_table,
    forecast_each_series,
    move_index_to_columns,
    read_history,
)
from l96exp.forecaster import Forecaster
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.sampling_interval import SamplingInterval
from l96exp.tracking.log_filters import suppress_below_error
from l96exp.tracking.runs import Run
from l96exp.tracking.store import Store
from l96exp.tracking.tags import MODEL_FILE_TAG, SETTINGS_TAG

WEIGHTS = "forecaster.npz"  # the final model
EVALUATED_WEIGHTS = "scored.npz"  # the model that has not seen the test split, if it differs
CONTENT_TAG = "l96exp.content"  # a digest of the measured data
DATA_RUN_TAG = "l96exp.data_in"  # the run that stores this run's data, if it is another run
_MODEL_PARAMETERS = ("model", "t_l", "s", "system", "data", "seed")
_DATA_PARAMETERS = ("data", "system", "n", "dt", "columns", "s", "pattern")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_REQUIREMENTS = "mlflow numpy pandas scipy numba pydantic psutil loky filelock threadpoolctl".split()  # noqa: SIM905
_JSON_BYTES_PER_VALUE = 256  # an estimate for a Python float in a dict, its JSON text with the key, and their copies


class PyfuncWrapper:
    """The MLflow pyfunc interface of a forecaster."""

    def __init__(self, forecaster: Forecaster) -> None:
        self.forecaster = forecaster

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Forecast a history, which is read and validated as by `Forecaster.forecast`.

        Args:
            model_input: A DataFrame, an array, or a dict of columns, in physical units. Closing rows with empty
                targets hold the future values of exogenous channels.
            params: `horizon`, `bands`, `seed` and reader options.

        Returns:
            One row for each step, led by the series and time columns if the history has them.

        Raises:
            MlflowException: The history or a parameter is invalid. Only this type's message reaches an HTTP client.
        """
        params = _get_default_params(self.forecaster) | (params or {})
        options = {name: value for name in ReaderOptions.model_fields if (value := params.pop(name))}
        try:
            # The conversion also keeps a client's strings from being opened as file paths.
            is_table = isinstance(model_input, dict | pd.DataFrame | pd.Series)
            history = pd.DataFrame(model_input) if is_table else np.asarray(model_input)
            data = read_history(history, self.forecaster, options)
            horizon = params.pop("horizon")
            request = build_forecast_request(
                self.forecaster, data, horizon or (None if self.forecaster.exogenous else horizon)
            )
            forecasts = forecast_each_series(self.forecaster, request, **params, bytes_per_value=_JSON_BYTES_PER_VALUE)
        except (ValueError, NoResultError) as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error
        table = build_forecast_table(forecasts, data.series_column)
        if data.series[0].sampling_interval is None and table.index.nlevels == 1:
            return table.reset_index(drop=True)
        table = move_index_to_columns(table)
        return table.astype({name: str for name, dtype in table.dtypes.items() if dtype.kind not in "Miuf"})


def _load_pyfunc(path: str) -> PyfuncWrapper:
    """The entry point that MLflow calls on a loader module."""
    return PyfuncWrapper(serialization.deserialize_forecaster(Path(path).read_bytes()))


def _get_default_params(model: Forecaster | serialization.Header) -> dict[str, Any]:
    """With exogenous channels, `horizon=0` stands for all future rows, since a signature allows no null default."""
    horizon = 0 if model.exogenous else model.decorrelation_steps
    return {"horizon": horizon, "bands": False, "seed": 0} | dict.fromkeys(ReaderOptions.model_fields, "")


def log_weights(run: Run, archive: bytes) -> None:
    """Store a serialized forecaster, which `evaluate` and `forecast` can load, without a pyfunc."""
    run.log_files({WEIGHTS: archive})
    run.set_tags({MODEL_FILE_TAG: WEIGHTS})


def log_model(run: Run, archive: bytes, evaluated_archive: bytes) -> None:
    """Store the final and the evaluated forecaster, and a pyfunc at `runs:/<id>/model` with this package's code."""
    # In this order, a killed process cannot leave the refitted model tagged as the evaluated one.
    if evaluated_archive != archive:
        run.log_files({EVALUATED_WEIGHTS: evaluated_archive})
    run.set_tags({MODEL_FILE_TAG: WEIGHTS if evaluated_archive == archive else EVALUATED_WEIGHTS})
    run.log_files({WEIGHTS: archive})
    header, client, record = serialization.read_header(archive), run.store.client, run.store.get_run(run.id)
    run_params = record.data.params | {"model": header.model, "t_l": str(header.window)}
    # `Model.log` would use the current experiment, which `runs:/` may not search. That URI also fixes the model's
    # name, so only the parameters distinguish logged models.
    params = {name: run_params[name] for name in _MODEL_PARAMETERS if name in run_params}
    logged = client.create_logged_model(record.info.experiment_id, "model", run.id, params=params)
    with (
        tempfile.TemporaryDirectory() as directory,
        warnings.catch_warnings(action="ignore"),
        suppress_below_error("mlflow.utils.environment"),
    ):
        (weights_path := Path(directory) / WEIGHTS).write_bytes(archive)
        mlflow.pyfunc.save_model(
            model_path := str(Path(directory) / "model"),
            loader_module=__name__,
            data_path=str(weights_path),
            code_paths=[str(_PACKAGE_DIRECTORY)],
            mlflow_model=Model(artifact_path=logged.artifact_location, run_id=run.id, model_id=logged.model_id),
            signature=_build_signature(header),
            pip_requirements=[_pin_requirement(name) for name in dict.fromkeys((*_REQUIREMENTS, *header.requirements))],
            metadata={"t_l": header.window, "model": header.model, "channels": list(header.channels)},
            uv_project_path=directory,  # else MLflow copies uv.lock and pyproject.toml from the working directory
        )
        client.log_model_artifacts(logged.model_id, model_path)
    client.log_outputs(run.id, [LoggedModelOutput(logged.model_id, 0)])
    client.finalize_logged_model(logged.model_id, "READY")
    run.model_id = logged.model_id


def _pin_requirement(name: str) -> str:
    """Pin the installed version, without a local label such as `+cpu`, which a public index does not serve."""
    return f"{name}=={importlib.metadata.version(name).partition('+')[0]}"


def _build_signature(header: serialization.Header) -> ModelSignature:
    """Declare no input schema: MLflow would drop every column outside it, including the time column."""
    type_names = {int: "long", bool: "boolean", str: "string"}
    defaults = _get_default_params(header)
    return ModelSignature(
        outputs=Schema([ColSpec("double", header.channels[index]) for index in header.targets]),
        params=ParamSchema([ParamSpec(name, type_names[type(value)], value) for name, value in defaults.items()]),
    )


@dataclass(frozen=True)
class ModelRun:
    """A run that holds a model."""

    store: Store
    record: RunRecord

    @property
    def id(self) -> str:
        """The run ID."""
        return self.record.info.run_id

    @property
    def name(self) -> str:
        """The run name."""
        return self.record.info.run_name

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The run's parameters, with their types. A stored `pattern=contiguous` is read as `block`."""
        settings = self.store.read_json(self.record, SETTINGS_TAG)
        return settings | {"pattern": "block"} if settings.get("pattern") == "contiguous" else settings

    @property
    def data_digest(self) -> str | None:
        """A digest of the measured training data."""
        return self.record.data.tags.get(CONTENT_TAG)

    @property
    def data_key(self) -> str:
        """A key that is equal for runs on the same channels of the same file, in-memory data or system."""
        is_in_memory = not Path(self.settings.get("data") or "/").is_absolute()
        return str([*map(self.settings.get, _DATA_PARAMETERS), is_in_memory and self.data_digest])

    @property
    def data_run_id(self) -> str:
        """The ID of the run that stores this run's data artifacts."""
        return self.record.data.tags.get(DATA_RUN_TAG, self.id)

    def load_archive(self) -> bytes:
        """Return the serialized final model."""
        return self.store.read_artifact(self.id, WEIGHTS)

    def load_header(self) -> serialization.Header:
        """Return the metadata of the final model, without running any stored code."""
        header = serialization.read_header(self.load_archive())
        return header._replace(**self._recover_input_spec(header))

    def load_forecaster(self, file_name: str = WEIGHTS) -> Forecaster:
        """Return the final model, or the one in the artifact `file_name`."""
        forecaster = serialization.deserialize_forecaster(self.store.read_artifact(self.id, file_name))
        return replace(forecaster, **self._recover_input_spec(forecaster))

    def load_evaluated_forecaster(self) -> Forecaster:
        """Return the model that has not seen the test split."""
        return self.load_forecaster(self.record.data.tags[MODEL_FILE_TAG])

    def has_modified_code(self) -> bool:
        """Return whether the model holds user code that differs from the file on this machine."""
        code = serialization.read_user_code(self.load_archive())
        return code is not None and user_code.read_source(code[0]) != code[1]

    def _recover_input_spec(self, model: Forecaster | serialization.Header) -> dict[str, Any]:
        """Take from the run's parameters the fields that older archives lack."""
        if not self.settings.get("data"):
            return {"sampling_interval": model.sampling_interval or SamplingInterval(self.settings["dt"])}
        options = (
            (name, str(value)) for name in ReaderOptions.model_fields if (value := self.settings.get(name)) is not None
        )
        return {"reader_options": model.reader_options or tuple(options)}


def has_model(record: RunRecord) -> bool:
    """Return whether a run holds a model."""
    return MODEL_FILE_TAG in record.data.tags


def get_model_run(store: Store, run_id: str) -> ModelRun:
    """Return the run with this ID.

    Raises:
        UserError: The run does not exist or holds no model.
    """
    if not has_model(record := store.get_run(run_id)):
        raise UserError(
            f"run_id must name a train or trial run with a model; {run_id} is a {record.info.status} run of "
            f"kind {record.data.tags.get('kind')} without one. Omit run_id to use the latest model."
        )
    return ModelRun(store, record)


def list_model_runs(store: Store) -> Iterator[ModelRun]:
    """Yield the `train` runs that hold a model and are no longer running, newest first."""
    records = store.search_runs({"kind": "train"}, status=None)
    return (ModelRun(store, record) for record in records if has_model(record) and record.info.status != "RUNNING")
