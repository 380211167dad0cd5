"""Data artifacts of a run: a simulated dataset, in-memory measurements, and the rows that a model has seen."""

import io
import json
import zipfile
from typing import Any

import numpy as np
from mlflow.entities import Dataset as DatasetRecord
from mlflow.entities import DatasetInput, InputTag

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset
from l96exp.data.splits import SplitSeries
from l96exp.data.windows import Segment
from l96exp.errors import UserError
from l96exp.packing import pack, unpack
from l96exp.sampling_interval import SamplingInterval
from l96exp.tracking.runs import Run
from l96exp.tracking.store import Store
from l96exp.tracking.tags import SETTINGS_TAG

_FORMAT = 2  # format 1 stores the sampling interval of measurements as text
_DATASET_FILE, _RECORD_FILE, _SEEN_FILE = "dataset.npz", "data.npz", "seen.npz"
_SPLITS_BY_KEY = {"train": "training", "validation": "validation", "test": "test", "spare": "reference"}
_JSON_FIELDS = ("name", "channels", "dt", "ring", "lyapunov")


def log_input(run: Run, dataset: Dataset, digest: str, context: str) -> None:
    """Log the dataset's name, size and digest as an input of the run."""
    profile = json.dumps({"num_rows": len(dataset.training), "num_elements": dataset.training.values.size})
    record = DatasetRecord(dataset.name, digest, "code", json.dumps({"tags": {}}), profile=profile)
    run.store.client.log_inputs(run.id, [DatasetInput(record, [InputTag("mlflow.data.context", context)])])
    run.set_tags({"data_digest": digest})


def log_dataset(run: Run, dataset: Dataset) -> None:
    """Store a simulated dataset: the arrays in full precision, and the other fields as JSON."""
    arrays = {key: getattr(dataset, split).values for key, split in _SPLITS_BY_KEY.items()}
    metadata = {name: getattr(dataset, name) for name in _JSON_FIELDS}
    metadata |= {"context": dataset.longest_window, "memory": dataset.decorrelation_steps}
    arrays |= {"sites": dataset.sites, "test_state": dataset.test_state, "description": json.dumps(metadata)}
    _log_arrays(run, _DATASET_FILE, arrays)


def log_record(run: Run, record: SplitSeries) -> None:
    """Store measurements that came from memory."""
    _log_arrays(run, _RECORD_FILE, pack(record))


def log_seen_values(run: Run, values: Array) -> None:
    """Store the result of `extract_seen_values`, with which `evaluate` detects train-test overlap."""
    _log_arrays(run, _SEEN_FILE, {"values": values})


def load_data_run_parameters(store: Store, run_id: str) -> dict[str, Any]:
    """Return the parameters of a `generate_data` run.

    Raises:
        UserError: The run is of another kind, or unfinished.
    """
    record = store.get_run(run_id, "data_run")
    if record.data.tags.get("kind") != "data" or record.info.status != "FINISHED":
        raise UserError(
            f"data_run must name a finished generate_data run; {run_id} is a {record.info.status} run of "
            f"kind {record.data.tags.get('kind')}. Run generate_data and use its ID."
        )
    return store.read_json(record, SETTINGS_TAG)


def load_dataset(store: Store, run_id: str) -> Dataset:
    """Return the dataset of a `generate_data` run."""
    arrays = _load_arrays(store, run_id, _DATASET_FILE)
    metadata = json.loads(str(arrays["description"]))
    fields: dict[str, Any] = {
        split: Segment.from_values(arrays[key], metadata["context"] if split in ("validation", "test") else 0)
        for key, split in _SPLITS_BY_KEY.items()
    }
    fields |= {name: metadata[name] for name in _JSON_FIELDS} | {"channels": tuple(metadata["channels"])}
    return Dataset(
        **fields,
        decorrelation_steps=metadata["memory"],
        sites=arrays["sites"],
        test_state=arrays["test_state"],
        sampling_interval=SamplingInterval(metadata["dt"]),
    )


def load_record(store: Store, run_id: str) -> SplitSeries:
    """Return the measurements that `log_record` stored."""
    return unpack(SplitSeries, _load_arrays(store, run_id, _RECORD_FILE))


def load_seen_values(store: Store, run_id: str) -> Array | None:
    """Return the values that `log_seen_values` stored, or None if the run has none."""
    is_stored = any(file.path == _SEEN_FILE for file in store.client.list_artifacts(run_id))
    return _load_arrays(store, run_id, _SEEN_FILE)["values"] if is_stored else None


def _log_arrays(run: Run, file_name: str, arrays: dict[str, Any]) -> None:
    with run.open_artifact_directory() as directory:
        np.savez(directory / file_name, allow_pickle=False, format=_FORMAT, **arrays)


def _load_arrays(store: Store, run_id: str, file_name: str) -> dict[str, Array]:
    """Return the arrays of an artifact, migrated to the current format."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(store.read_artifact(run_id, file_name)), allow_pickle=False) as archive:
            arrays = dict(archive)
    except zipfile.BadZipFile as error:
        raise UserError(f"{file_name} of run {run_id} is damaged ({error}). Repeat the run.") from None
    if (version := arrays.pop("format")) > _FORMAT:
        raise UserError(f"{file_name} of run {run_id} has format {version}, from a later l96exp. Upgrade l96exp.")
    if version == 1:
        arrays |= pack(SamplingInterval.parse(str(arrays.pop("time_step", ""))), "sampling_interval")
    return arrays
