"""Writing one MLflow run: its parameters, metrics, tags, artifacts and final status."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunInfo, RunTag

from l96exp.errors import UserError
from l96exp.interrupts import defer_signals
from l96exp.parameters.passwords import redact_password
from l96exp.paths import ARTIFACT_DIRECTORY, LAUNCH_VARIABLE
from l96exp.tracking import compat, text
from l96exp.tracking.stale_runs import format_owner
from l96exp.tracking.store import Store, format_ui_path
from l96exp.tracking.tags import (
    DESCRIPTION_DIGEST_TAG,
    DESCRIPTION_TAG,
    FORMAT,
    FORMAT_TAG,
    NAME_TAG,
    OWNER_TAG,
    PARENT_TAG,
    SETTINGS_TAG,
)

HEADLINE_PREFIX = "answer/"  # the UI charts metrics with a common prefix in a section of their own
_RESUMABLE_KINDS = ("search", "sparsity")
_FLUSH_INTERVAL_SECONDS = 2.0  # bounds the delay of live metrics; a request per point is 15 times slower
_MAX_BATCHED_VALUE_LENGTH = 500  # a full batch of such values stays within a server's limit of 1 MB
_MAX_CAUSE_LENGTH = 1000  # of an error message in a run's description
_adopted_run_ids: set[str] = set()  # the runs that `mlflow run` opened and `open_run` has taken over


class Run:
    """An open run. Metrics are sent in batches.

    Attributes:
        store: The store that holds it.
        id: Its id.
        final_status: The status with which it ends unless an exception is raised.
        has_custom_name: Whether the user has named it.
        has_final_description: Whether its description states its result.
        model_id: The MLflow model that it has logged.
    """

    def __init__(self, store: Store, run_id: str) -> None:
        self.store, self.id = store, run_id
        self.final_status = "FINISHED"
        self.has_custom_name = self.has_final_description = False
        self.model_id: str | None = None
        self._pending_metrics: list[Metric] = []
        self._flush_time = time.monotonic()

    def log_params(self, values: Mapping[str, Any]) -> None:
        """Log the parameters that are not None.

        Parameters are immutable, and `mlflow run` has already logged the user's raw text. A value that resolves to
        another, such as `t_l=best`, is therefore logged as `<name>_used`.
        """
        logged, params = self.store.client.get_run(self.id).data.params, {}
        for name, value in values.items():
            key = text.sanitize_name(name)
            truncated, files = text.truncate_value(value, compat.MAX_PARAMETER_LENGTH)
            if key in logged and not _is_same_value(logged[key], truncated):
                key = text.sanitize_name(f"{name}_used")
            if value is not None and key not in logged:
                self.log_files(files)
                params[key] = truncated
        for batch in _split_into_batches(params):
            self._send_batch(params=[Param(*item) for item in batch])

    def set_tags(self, tags: Mapping[str, Any]) -> None:
        """Set or replace tags. A value that is too long ends in the path of an artifact with its full text."""
        truncated, files = _truncate_tags(tags)
        self.log_files(files)
        for batch in _split_into_batches(truncated):
            self._send_batch(tags=[RunTag(*item) for item in batch])

    def rename(self, name: str) -> None:
        """Set the run's name, unless the user has."""
        if not self.has_custom_name:
            self.set_tags({NAME_TAG: text.truncate_run_name(name)})

    def set_description(self, markdown: str, is_final: bool = True) -> None:
        """Set the description, unless the user has edited it. If the run fails, the cause replaces a non-final one."""
        self.has_final_description = is_final
        tags = self.store.client.get_run(self.id).data.tags
        if tags.get(DESCRIPTION_DIGEST_TAG) in (None, text.compute_text_digest(tags.get(DESCRIPTION_TAG, ""))):
            digest = text.compute_text_digest(text.truncate_value(markdown, compat.MAX_TAG_LENGTH)[0])
            with defer_signals():
                self.set_tags({DESCRIPTION_TAG: markdown, DESCRIPTION_DIGEST_TAG: digest})

    def log_json(self, name: str, value: Any) -> None:
        """Store a value for `Store.read_json`: in the tag `name`, or in an artifact that the tag names by digest."""
        content = json.dumps(value)
        if len(content) > compat.MAX_TAG_LENGTH:
            path = f"long_text/{text.compute_text_digest(content)}.json"
            self.log_files({path: content.encode()})
            content = text.ARTIFACT_MARK + path
        self.set_tags({name: content})

    def log_settings(self, values: Mapping[str, Any]) -> None:
        """Store the typed parameters, for `evaluate` and `report`."""
        self.log_json(SETTINGS_TAG, values)

    def log_metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        """Queue metrics, and send the queue if the flush interval has passed."""
        self.log_curves({name: [(step, value)] for name, value in values.items()})
        if time.monotonic() - self._flush_time > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def log_headlines(self, values: Mapping[str, float], step: int = 0) -> None:
        """Queue the main metrics, rounded and linked to the logged model. The UI lists metrics in logging order."""
        timestamp = int(time.time() * 1000)
        self._pending_metrics += [
            Metric(HEADLINE_PREFIX + name, float(f"{value:.5g}"), timestamp, step, model_id=self.model_id)
            for name, value in values.items()
        ]

    def update_curve(self, name: str, values: Mapping[int, float]) -> None:
        """Queue the points of a curve, by step, that differ from those already logged."""
        history = sorted(self.store.client.get_metric_history(self.id, name), key=lambda point: point.timestamp)
        logged = {point.step: point.value for point in history}
        self.log_curves({name: [(step, value) for step, value in values.items() if logged.get(step) != value]})

    def log_curves(self, curves: Mapping[str, Sequence[tuple[int, float]]]) -> None:
        """Queue curves, each a sequence of (step, value)."""
        timestamp = int(time.time() * 1000)
        for name, curve in curves.items():
            key = text.sanitize_name(name)
            self._pending_metrics += [Metric(key, float(value), timestamp, step) for step, value in curve]

    def log_files(self, files: Mapping[str, bytes]) -> None:
        """Store artifacts by relative path."""
        if files:
            with self.open_artifact_directory() as directory:
                for path, content in files.items():
                    (directory / path).parent.mkdir(parents=True, exist_ok=True)
                    (directory / path).write_bytes(content)

    @contextlib.contextmanager
    def open_artifact_directory(self) -> Iterator[Path]:
        """Open a temporary directory whose contents are uploaded as artifacts on exit."""
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory)
            self.store.client.log_artifacts(self.id, directory)

    def flush(self) -> None:
        """Send the queued metrics."""
        metrics, self._pending_metrics, self._flush_time = self._pending_metrics, [], time.monotonic()
        if metrics:
            self._send_batch(metrics=metrics)

    def get_url(self, run_id: str) -> str:
        """Return a link to another run, relative to the UI's root."""
        return format_ui_path(self.store.client.get_run(run_id).info.experiment_id, run_id)

    def _send_batch(self, **batch: Any) -> None:
        with defer_signals():
            self.store.client.log_batch(self.id, **batch)


def get_launch_run_id() -> str | None:
    """Return the run that `mlflow run` opened for this process, until `open_run` has taken it over."""
    run_id = os.environ.get(LAUNCH_VARIABLE)
    return None if run_id in _adopted_run_ids else run_id


@contextlib.contextmanager
def open_run(
    store: Store,
    kind: str,
    name: str,
    tags: Mapping[str, Any] | None = None,
    resume: str | None = None,
    start_time: float | None = None,
) -> Iterator[Run]:
    """Open a run that ends as FINISHED, as FAILED after an exception, or as KILLED after an interruption.

    A run without `PARENT_TAG` takes over the run that `mlflow run` opened, or else nests under MLflow's active run.

    Args:
        store: The tracking store.
        kind: The value of the tag `kind`.
        name: The run's name, unless the user has given one.
        tags: Further tags.
        resume: The id of a run to continue.
        start_time: In seconds since the epoch; by default now.
    """
    tags = {**(tags or {}), "kind": kind, OWNER_TAG: format_owner(), FORMAT_TAG: FORMAT}
    name, is_top_level = text.truncate_run_name(name), PARENT_TAG not in tags
    if resume is None and is_top_level and (resume := get_launch_run_id()):
        _adopted_run_ids.add(resume)
    run, status, cause = None, "KILLED", "This run was interrupted."
    try:
        with defer_signals():
            store.prepare_for_writing()
            truncated, files = _truncate_tags(tags)
            info = store.get_run(resume).info if resume else _create_run(store, name, truncated, start_time)
            run = Run(store, info.run_id)
            _require_writable_artifacts(store, info)
            run.log_files(files)
            if resume:
                run.has_custom_name = not compat.is_generated_run_name(info.run_name or "")
                run.set_tags(truncated | ({} if run.has_custom_name else {NAME_TAG: name}))
                store.client.update_run(run.id, status="RUNNING")
        with compat.monitor_system_metrics(store.uri, run.id) if is_top_level else contextlib.nullcontext():
            yield run
        run.flush()
        status = run.final_status
    except Exception as error:
        message = redact_password(str(error) or type(error).__name__)[:_MAX_CAUSE_LENGTH]
        status, cause = "FAILED", f"This run failed. {message}"
        raise
    finally:
        # If the store has failed, the original exception takes precedence, and the next command ends the run.
        with defer_signals(), contextlib.suppress(*(() if status == "FINISHED" else (Exception,))):
            if run:
                run.flush()
                store.client.set_terminated(run.id, status)
                if status != "FINISHED" and not run.has_final_description:
                    if kind in _RESUMABLE_KINDS:
                        cause += " Finished fits are kept, and the same search command continues from them."
                    run.set_description(text.escape_markdown(cause))


def _create_run(store: Store, name: str, tags: dict[str, str], start_time: float | None) -> RunInfo:
    experiment_id = store.prepare_for_writing()
    if PARENT_TAG in tags:
        experiment_id = store.get_run(tags[PARENT_TAG]).info.experiment_id
    elif active_run := mlflow.active_run():
        with contextlib.suppress(UserError):  # it belongs to another store
            tags = tags | {PARENT_TAG: store.get_run(active_run.info.run_id).info.run_id}
    start_milliseconds = int(1000 * (start_time or time.time()))
    return store.client.create_run(experiment_id, start_milliseconds, compat.get_context_tags() | tags, name).info


def _require_writable_artifacts(store: Store, info: RunInfo) -> None:
    """Give a local directory to an experiment that `mlflow ui` created, whose location only its clients can reach."""
    if info.artifact_uri.startswith(compat.PROXIED_ARTIFACT_PREFIX) and compat.is_database_uri(store.uri):
        engine, directory = compat.get_engine(store.client), store.directory / ARTIFACT_DIRECTORY
        if not compat.redirect_proxied_artifacts(engine, directory, info.experiment_id, info.run_id):
            raise UserError(
                f"Experiment {info.experiment_id} has runs whose artifacts go through an MLflow server. Set "
                "MLFLOW_TRACKING_URI to that server, such as http://127.0.0.1:5000, or choose another experiment."
            )


def _truncate_tags(tags: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, bytes]]:
    """Return the tags within MLflow's limits, and the artifacts with the full text of the truncated ones."""
    truncated, all_files = {}, dict[str, bytes]()
    for name, value in tags.items():
        truncated[text.sanitize_name(name)], files = text.truncate_value(value, compat.MAX_TAG_LENGTH)
        all_files |= files
    return truncated, all_files


def _split_into_batches(values: Mapping[str, str]) -> list[list[tuple[str, str]]]:
    """Return one batch of all short values and one for each long value. MLflow splits batches only by count."""
    short = [item for item in values.items() if len(item[1]) <= _MAX_BATCHED_VALUE_LENGTH]
    return [short, *([item] for item in values.items() if len(item[1]) > _MAX_BATCHED_VALUE_LENGTH)]


def _is_same_value(raw_text: str, value: str) -> bool:
    """Return whether the shell-quoted text that `mlflow run` logged denotes `value`."""
    with contextlib.suppress(ValueError):
        if float(raw_text) == float(value):
            return True
    return value in (raw_text, raw_text.strip("'"))
