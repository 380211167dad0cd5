"""Every use of MLflow's undocumented modules and of its SQL tables.

`pyproject.toml` bounds MLflow to the minor release against which this was written, and `tests/tracking/test_compat.py`
fails when anything used here changes. The SQL stores and the CLI are slow to import, so functions import them.
"""

import contextlib
import logging
import os
import sqlite3
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import mlflow
import sqlalchemy
from mlflow.entities import Run as RunRecord
from mlflow.entities import RunStatus
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.tracking._model_registry import utils as registry_utils
from mlflow.tracking._tracking_service import utils as tracking_utils
from mlflow.tracking.context.registry import resolve_tags
from mlflow.utils import name_utils, validation

from l96exp.paths import format_sqlite_url
from l96exp.tracking.tags import ENTRY_POINT_TAG, FORMAT_TAG

MAX_TAG_LENGTH = validation.MAX_TAG_VAL_LENGTH
MAX_PARAMETER_LENGTH = validation.MAX_PARAM_VAL_LENGTH
MAX_NAME_LENGTH = validation.MAX_ENTITY_KEY_LENGTH  # of a tag, a parameter, a metric or a run
MIGRATIONS_DIRECTORY = Path(mlflow.__file__).parent / "store" / "db_migrations"
DATABASE_LOGGER = logging.getLogger("mlflow.store.db.utils")
# Without this experiment tag, the UI opens on its pages for language models.
EXPERIMENT_KIND_TAG = ("mlflow.experimentKind", "custom_model_development")
PROXIED_ARTIFACT_PREFIX = "mlflow-artifacts:"

PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
# The tables behind the client methods that l96exp calls.
USED_TABLES = (
    *("experiments", "experiment_tags", "runs", "tags", "params", "metrics", "latest_metrics"),
    *("datasets", "inputs", "input_tags"),
    *("logged_models", "logged_model_metrics", "logged_model_params", "logged_model_tags"),
)
_CREATOR_TAG = "l96exp.store"  # on experiment 0 of a database that `create_database` made
_SQLITE_TIMEOUT_SECONDS = 60  # for another process's lock
_MAX_INSPECTED_RUNS = 1000  # bounds the cost of opening a store whose artifacts are elsewhere

_path_translations: weakref.WeakKeyDictionary[sqlalchemy.Engine, dict[str, str]] = weakref.WeakKeyDictionary()


def is_database_uri(uri: str) -> bool:
    """Return whether a tracking URI names a SQL database, as opposed to a server or a directory."""
    return uri.partition(":")[0].partition("+")[0] in DATABASE_ENGINES


def is_valid_name(name: str) -> bool:
    """Return whether MLflow accepts the name for a tag, a parameter or a metric."""
    is_accepted = validation.validate_param_and_metric_name(name) and not validation.path_not_unique(name)
    return bool(is_accepted) and len(name) <= MAX_NAME_LENGTH


def is_generated_run_name(name: str) -> bool:
    """Return whether the name is empty, or one such as `bold-cat-12` that MLflow generates by default."""
    match name.split("-"):
        case [adjective, noun, number] if number.isdecimal():
            return adjective in name_utils._GENERATOR_PREDICATES and noun in name_utils._GENERATOR_NOUNS
    return not name


def get_context_tags() -> dict[str, str]:
    """Return the tags that `mlflow.start_run` sets, such as the user, the source and the Git commit."""
    return resolve_tags()


def copy_as_killed(run: RunRecord) -> RunRecord:
    """Return a copy of the run with the status KILLED."""
    info = run.info._copy_with_overrides(status=RunStatus.KILLED, end_time=run.info.start_time)
    return RunRecord(info, run.data, run.inputs, run.outputs)


@contextlib.contextmanager
def monitor_system_metrics(uri: str, run_id: str) -> Iterator[None]:
    """Log system metrics to the run, if the user has enabled them in MLflow."""
    with contextlib.ExitStack() as stack:
        if mlflow.environment_variables.MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
            from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

            monitor = SystemMetricsMonitor(run_id, resume_logging=True, tracking_uri=uri)
            monitor.start()
            stack.callback(monitor.finish)
        yield


def load_cli() -> Any:
    """Return the Click group of the `mlflow` command."""
    from mlflow.cli import cli

    return cli


def record_exit_statuses(statuses: list[int]) -> None:
    """Append the exit status of each entry point to `statuses`. `mlflow run` reports every failure as 1."""
    from mlflow.projects.submitted_run import LocalSubmittedRun

    def wait(self: LocalSubmittedRun) -> bool:
        statuses.append(self.command_proc.wait())
        return statuses[-1] == 0

    LocalSubmittedRun.wait = wait  # type: ignore[method-assign]


def build_tracking_store(store_uri: str, artifact_uri: str | None) -> Any:
    """Call the builder that the plugin displaces. The server has its own, and always passes `artifact_uri`."""
    if artifact_uri is not None and (server := sys.modules.get("mlflow.server.handlers")):
        return server.TrackingStoreRegistryWrapper._get_sqlalchemy_store(store_uri, artifact_uri)
    return tracking_utils._get_sqlalchemy_store(store_uri, artifact_uri)


def build_registry_store(store_uri: str) -> Any:
    """Call the model registry's builder that the plugin displaces."""
    if server := sys.modules.get("mlflow.server.handlers"):
        return server.ModelRegistryStoreRegistryWrapper._get_sqlalchemy_store(store_uri)
    return registry_utils._get_sqlalchemy_store(store_uri)


def get_engine(store_or_client: Any) -> sqlalchemy.Engine:
    """Return the engine of a SQL store, or of a client's tracking store."""
    is_client = isinstance(store_or_client, mlflow.MlflowClient)
    return (store_or_client._tracking_client.store if is_client else store_or_client).engine


def create_database(file: Path, artifact_root: Path) -> None:
    """Create a SQLite store that is marked as ours, and close the file, because Windows cannot rename an open one."""
    store = tracking_utils._get_sqlalchemy_store(url := format_sqlite_url(file), str(artifact_root))
    store.set_experiment_tag("0", mlflow.entities.ExperimentTag(_CREATOR_TAG, "true"))
    store._engine_map.pop(url).dispose()


def has_tracking_tables(engine: sqlalchemy.Engine) -> bool:
    """Return whether the database has a table with the name of MLflow's first."""
    return sqlalchemy.inspect(engine).has_table("experiments")


def has_compatible_tables(engine: sqlalchemy.Engine) -> bool:
    """Return whether `USED_TABLES` have all the columns of this MLflow, and no other that requires a value."""
    from mlflow.store.tracking.dbmodels.models import Base

    inspector = sqlalchemy.inspect(engine)
    for table in USED_TABLES:
        expected = set(Base.metadata.tables[table].columns.keys())
        columns = inspector.get_columns(table) if inspector.has_table(table) else []
        required = {column["name"] for column in columns if not column["nullable"] and column["default"] is None}
        if not required <= expected <= {column["name"] for column in columns}:
            return False
    return True


def skip_schema_checks(uri: str) -> None:
    """Make this process use the database as it is. MLflow would migrate or reject one of another revision."""
    from mlflow.store.db import utils
    from mlflow.store.model_registry import sqlalchemy_store

    def bypass(check: Callable[[sqlalchemy.Engine], Any]) -> Callable[[sqlalchemy.Engine], Any]:
        return lambda engine: engine.url == sqlalchemy.make_url(uri) or check(engine)

    for module, name in (
        (utils, "_all_tables_exist"),
        (utils, "_verify_schema"),
        (sqlalchemy_store, "_all_tables_exist"),
    ):
        setattr(module, name, bypass(getattr(module, name)))


def is_own_database(file: Path) -> bool:
    """Return whether l96exp created the store, or wrote its first run, as in a store that `mlflow run` created."""
    has_tag = "EXISTS (SELECT 1 FROM tags WHERE tags.run_uuid = runs.run_uuid AND tags.key = '{}')"
    # `mlflow run` leaves an untagged run if the entry point rejects its parameters.
    first_run = f"""
        SELECT {has_tag.format(FORMAT_TAG)} AS is_own FROM runs
        WHERE is_own OR status = 'FINISHED' OR NOT {has_tag.format(ENTRY_POINT_TAG)} ORDER BY rowid LIMIT 1
    """
    return read_created_location(file) is not None or _query_read_only(file, first_run) == [1]


def read_created_location(file: Path) -> str | None:
    """Return the artifact location of experiment 0 if `create_database` made the store, and otherwise None."""
    query = "SELECT artifact_location FROM experiments JOIN experiment_tags USING (experiment_id) WHERE key = ?"
    return next(iter(_query_read_only(file, query, _CREATOR_TAG)), None)


def list_run_locations(file: Path, excluded_prefix: str) -> list[str]:
    """Return the artifact URIs of the newest l96exp runs whose URI does not start with `excluded_prefix`."""
    query = """
        SELECT artifact_uri FROM runs JOIN tags USING (run_uuid)
        WHERE key = ? AND instr(artifact_uri, ?) != 1 ORDER BY start_time DESC LIMIT ?
    """
    return _query_read_only(file, query, FORMAT_TAG, excluded_prefix, _MAX_INSPECTED_RUNS)


def translate_paths(engine: sqlalchemy.Engine, replacements: dict[str, str]) -> None:
    """Replace these prefixes in all text that a SQLite engine reads. The database is not modified."""

    def decode(data: bytes) -> str:
        text = data.decode()
        for old, new in _path_translations[engine].items():
            if text.startswith(old):
                return new + text.removeprefix(old)
        return text

    if replacements and engine not in _path_translations:
        sqlalchemy.event.listen(engine, "checkout", lambda connection, *_: setattr(connection, "text_factory", decode))
    if replacements or engine in _path_translations:
        _path_translations[engine] = replacements
    tracking_utils._artifact_repos_cache.clear()  # it is keyed by run id, which a copy of a store shares


def rewrite_paths(file: Path, replacements: Iterable[tuple[str, str]]) -> None:
    """Replace these prefixes in `PATH_COLUMNS`, in one transaction."""
    with contextlib.closing(sqlite3.connect(file, timeout=_SQLITE_TIMEOUT_SECONDS)) as connection, connection:
        for old, new in replacements:
            for table, column in PATH_COLUMNS:
                statement = f"UPDATE {table} SET {column} = ? || substr({column}, ?) WHERE instr({column}, ?) = 1"
                connection.execute(statement, (new, len(old) + 1, old))


def redirect_proxied_artifacts(engine: sqlalchemy.Engine, directory: Path, experiment_id: str, run_id: str) -> bool:
    """Replace the proxied artifact location of an experiment and of one run by a location in `directory`.

    Returns:
        False, with nothing changed, if other programs have logged runs there. They may be on other machines.
    """
    values = {
        "experiment": int(experiment_id),
        "proxied": f"{PROXIED_ARTIFACT_PREFIX}%",
        "run": run_id,
        "tag": FORMAT_TAG,
    }
    values |= {"location": str(directory / experiment_id), "uri": str(directory / experiment_id / run_id / "artifacts")}
    with engine.connect() as connection:

        def execute(statement: str) -> sqlalchemy.CursorResult:
            return connection.execute(sqlalchemy.text(statement), values)

        updated = execute("""
            UPDATE experiments SET artifact_location = :location
            WHERE experiment_id = :experiment AND artifact_location LIKE :proxied
        """)
        foreign_runs = execute("""
            SELECT count(*) FROM runs WHERE experiment_id = :experiment AND artifact_uri LIKE :proxied
            AND status = 'FINISHED' AND run_uuid NOT IN (SELECT run_uuid FROM tags WHERE tags.key = :tag)
        """)
        if foreign_runs.scalar() and updated.rowcount:
            return False
        execute("UPDATE runs SET artifact_uri = :uri WHERE run_uuid = :run")
        connection.commit()
    return True


def _query_read_only(file: Path, query: str, *values: object) -> list[Any]:
    """Return the first column of a query's rows; none if the file is not an MLflow database."""
    if not os.access(file, os.R_OK):
        return []
    uri = f"{file.as_uri()}?mode=ro"
    with (
        contextlib.suppress(sqlite3.DatabaseError),
        contextlib.closing(sqlite3.connect(uri, timeout=_SQLITE_TIMEOUT_SECONDS, uri=True)) as connection,
    ):
        return [row[0] for row in connection.execute(query, values)]
    return []
