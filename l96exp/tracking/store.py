"""The tracking store: the database or server in which MLflow keeps runs. Opening and reading it never modify it."""

import contextlib
import functools
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities import Run as RunRecord
from mlflow.exceptions import MlflowException

from l96exp.errors import UserError
from l96exp.parameters.passwords import redact_password
from l96exp.paths import (
    ARTIFACT_DIRECTORY,
    DEFAULT_URI,
    PRIVATE_DIRECTORY,
    format_sqlite_url,
    get_caller_directory,
    get_sqlite_path,
)
from l96exp.tracking import compat, text
from l96exp.tracking.database import create_database, require_usable_database
from l96exp.tracking.relocation import follow_relocation
from l96exp.tracking.run_migrations import has_later_format, migrate_run
from l96exp.tracking.stale_runs import is_stale
from l96exp.tracking.tags import FORMAT_TAG as FORMAT_TAG

_PAGE_SIZE = 1000  # MLflow's default
_LOCAL_UI_URL = "http://127.0.0.1:5000"  # the default address of `mlflow ui`
_MAX_CAUSE_LENGTH = 280  # bounds the length of an error message
# MLflow's defaults, 7 retries and 120 s, let a running search outlast a server's restart, but wait 246 s or more.
_FAIL_FAST_ENVIRONMENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}

os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
compat.DATABASE_LOGGER.addFilter(lambda record: not record.exc_info)  # it logs a traceback for each error it raises


class Store:
    """The store that MLflow is configured to use, or else `mlflow.db` in the caller's directory, created if missing.

    Attributes:
        uri: The tracking URI.
        database_file: The SQLite file, if the store has one.
        directory: That file's directory, or else the caller's. It holds `optuna.db`.
        client: MLflow's client.
        experiment_id: The active experiment. None if `MLFLOW_EXPERIMENT_NAME` names one that does not exist yet.

    Raises:
        UserError: If the store cannot be opened.
    """

    def __init__(self) -> None:
        uri = _select_tracking_uri()
        self.database_file = file = get_sqlite_path(uri)
        self.uri = format_sqlite_url(file) if file else uri
        self.directory = file.parent if file else get_caller_directory()
        self._is_writable = False
        require_usable_database(self.uri, allow_other_revision=True)
        with contextlib.ExitStack() as stack:
            if compat.is_database_uri(uri) and not (file and file.exists()):
                stack.enter_context(self._get_lock())  # concurrent creation of the tables crashes
                if file and not file.exists():
                    create_database(file, self.private_directory)
            try:
                # MLflow puts the artifacts of new experiments under the current directory.
                with contextlib.chdir(self.directory), _fail_fast():
                    self.client = mlflow.MlflowClient(self.uri)
                    self.experiment_id = self._find_experiment()
            except MlflowException as error:
                raise UserError(
                    f"Cannot open the tracking store {redact_password(self.uri)}: {_format_cause(error)} "
                    "Check MLFLOW_TRACKING_URI, the credentials, and that the server is up."
                ) from None
        self._is_own = file is not None and compat.is_own_database(file)
        self._path_replacements = follow_relocation(file, compat.get_engine(self.client)) if file else {}

    @functools.cached_property
    def private_directory(self) -> Path:
        """The hidden directory for locks, caches and checkpoints, which is created on first use."""
        (path := self.directory / PRIVATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        return path

    def prepare_for_writing(self) -> str:
        """Create the active experiment, persist a relocation, and end the stale runs. Return the experiment's id."""
        if not self._is_writable:
            with self._get_lock():
                if self.database_file and self._is_own and self._path_replacements:
                    compat.rewrite_paths(self.database_file, self._path_replacements.items())
                self.experiment_id = self._find_experiment() or self.client.create_experiment(
                    os.environ["MLFLOW_EXPERIMENT_NAME"]
                )
                for run in list(self._search_raw_runs({}, "RUNNING", everywhere=False)):
                    if not has_later_format(run) and is_stale(run.info.run_id, run.data.tags, self._is_own):
                        self.client.set_terminated(run.info.run_id, "KILLED")
                if compat.EXPERIMENT_KIND_TAG[0] not in self.client.get_experiment(self.experiment_id).tags and (
                    self._is_own or not any(self._search_raw_runs({}, "FINISHED", everywhere=False))
                ):
                    self.client.set_experiment_tag(self.experiment_id, *compat.EXPERIMENT_KIND_TAG)
            self._is_writable = True
        return str(self.experiment_id)

    def format_ui_command(self) -> str | None:
        """Return the command that starts the UI for this store, or None if the store is a server."""
        if self.uri.startswith("http"):
            return None
        is_default = self.database_file == get_caller_directory() / "mlflow.db" and not _has_file_store(self.directory)
        return "mlflow ui" + ("" if is_default else f" --backend-store-uri '{redact_password(self.uri)}'")

    def format_ui_links(self, run_id: str) -> tuple[str, str]:
        """Return the URLs of a run's page and of its experiment's run list."""
        server = _LOCAL_UI_URL if self.format_ui_command() else re.sub(r"://[^/]*@", "://", self.uri).rstrip("/")
        experiment_id = self.get_run(run_id).info.experiment_id
        return f"{server}/{format_ui_path(experiment_id, run_id)}", f"{server}/{format_ui_path(experiment_id)}"

    def search_runs(
        self, tags: Mapping[str, str], status: str | None = "FINISHED", everywhere: bool = False
    ) -> Iterator[RunRecord]:
        """Yield the runs with these tags, newest first.

        Args:
            tags: The required values, by tag name.
            status: The required status, or None for any.
            everywhere: Whether to search all experiments instead of the active one.
        """
        runs = map(self._normalize_run, self._search_raw_runs(tags, status, everywhere))
        return (run for run in runs if status in (None, run.info.status))

    def get_run(self, run_id: str, parameter: str = "run_id") -> RunRecord:
        """Return a run, or raise a `UserError` that names `parameter` if it does not exist."""
        try:
            return self._normalize_run(self.client.get_run(run_id))
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise UserError(
                f"{parameter} must name a run in {redact_password(self.uri)}; got {run_id!r}. "
                f"Copy the id from the UI ({self.format_ui_command() or redact_password(self.uri)})."
            ) from None

    def read_json(self, run: RunRecord, name: str) -> Any:
        """Return the value that `Run.log_json` stored under `name`."""
        run_id, content = run.info.run_id, run.data.tags.get(text.sanitize_name(name), "")
        if content.startswith(text.ARTIFACT_MARK):
            content = self.read_artifact(run_id, content.removeprefix(text.ARTIFACT_MARK)).decode()
        try:
            return json.loads(content)
        except ValueError:
            raise UserError(f"The tag {name} of run {run_id} is missing or truncated. Repeat the run.") from None

    def read_artifact(self, run_id: str, path: str) -> bytes:
        """Return the content of a run's artifact.

        Raises:
            UserError: If the store confirms that the artifact does not exist.
            OSError: If the store fails or denies access.
        """
        try:
            with tempfile.TemporaryDirectory() as directory:
                return Path(self.client.download_artifacts(run_id, path, directory)).read_bytes()
        except (MlflowException, OSError) as error:
            cause = _format_cause(error)
        # MLflow raises the same exception for a missing file and for a failed request.
        try:
            with _fail_fast():
                listing = self.client.list_artifacts(run_id, posixpath.dirname(path) or None)
            if all(file.path != path for file in listing):
                raise UserError(f"Run {run_id} has lost its file {path}. Restore it, or repeat the run.")
        except (MlflowException, OSError) as error:
            cause = _format_cause(error)
        raise OSError(f"The download of {path} of run {run_id} failed: {cause}")

    def _get_lock(self) -> FileLock:
        return FileLock(self.private_directory / "store.lock")

    def _find_experiment(self) -> str | None:
        experiment_id, name = os.environ.get("MLFLOW_EXPERIMENT_ID"), os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if experiment_id or not name:
            return self.client.get_experiment(experiment_id or "0").experiment_id
        experiment = self.client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else None

    def _normalize_run(self, run: RunRecord) -> RunRecord:
        """Convert the run to the current format, and report a stale one as KILLED."""
        run = migrate_run(run, self.client)
        is_killed = run.info.status == "RUNNING" and is_stale(run.info.run_id, run.data.tags, self._is_own)
        return compat.copy_as_killed(run) if is_killed else run

    def _search_raw_runs(self, tags: Mapping[str, str], status: str | None, everywhere: bool) -> Iterator[RunRecord]:
        expected = {
            text.sanitize_name(name): text.truncate_value(value, compat.MAX_TAG_LENGTH)[0]
            for name, value in tags.items()
        }
        # MLflow's filter syntax cannot express quotes or backslashes, so such values are compared only below.
        conditions = [f"tags.`{name}` = '{value}'" for name, value in expected.items() if not set(value) & set("'\"\\")]
        conditions += [f"attributes.status = '{status}'"] if status else []
        if everywhere:
            experiment_ids = [item.experiment_id for item in _iterate_pages(self.client.search_experiments)]
        else:
            experiment_ids = [self.experiment_id] if self.experiment_id else []
        if experiment_ids:
            runs = _iterate_pages(functools.partial(self.client.search_runs, experiment_ids, " and ".join(conditions)))
            yield from (run for run in runs if expected.items() <= run.data.tags.items())


def format_ui_path(experiment_id: str, run_id: str | None = None) -> str:
    """Return the UI's fragment for a run or a run list. Without the query, it opens its pages for language models."""
    return f"#/experiments/{experiment_id}/runs{f'/{run_id}' if run_id else ''}?workflowType=machine_learning"


def _select_tracking_uri() -> str:
    if mlflow.is_tracking_uri_set():
        return mlflow.get_tracking_uri()
    directory = get_caller_directory()
    if not _has_file_store(directory) or (directory / "mlflow.db").exists():
        return DEFAULT_URI
    if mlflow.environment_variables.MLFLOW_ALLOW_FILE_STORE.get():
        return (directory / ARTIFACT_DIRECTORY).as_uri()
    raise UserError(
        f"{directory / ARTIFACT_DIRECTORY} is a file store of an older MLflow, which this version does not open by "
        "default. It is unchanged. Work in another directory, set MLFLOW_TRACKING_URI=sqlite:///l96exp-runs/mlflow.db, "
        "or convert it with `mlflow migrate-filestore`."
    )


def _has_file_store(directory: Path) -> bool:
    """Return whether MLflow's default store in `directory` is its deprecated file store."""
    return any(path.parent.name.isdigit() for path in (directory / ARTIFACT_DIRECTORY).glob("*/meta.yaml"))


def _iterate_pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search(max_results=_PAGE_SIZE))
    while page.token:
        yield from (page := search(max_results=_PAGE_SIZE, page_token=page.token))


@contextlib.contextmanager
def _fail_fast() -> Iterator[None]:
    """Limit MLflow's HTTP retries and timeout within the context, unless the user has set them."""
    unset = _FAIL_FAST_ENVIRONMENT.keys() - os.environ.keys()
    os.environ.update({name: _FAIL_FAST_ENVIRONMENT[name] for name in unset})
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def _format_cause(error: Exception) -> str:
    """Return the end of the error's text, where MLflow puts the HTTP status or the system's error."""
    cause = redact_password(" ".join(str(error).split()))
    return cause if len(cause) <= _MAX_CAUSE_LENGTH else f"…{cause[-_MAX_CAUSE_LENGTH:]}"
