"""The SQL database of a tracking store: atomic creation, and checks that MLflow will not migrate it."""

import shlex
import sys
import tempfile
import time
from pathlib import Path

import mlflow
import sqlalchemy

from l96exp.errors import UserError
from l96exp.parameters.passwords import redact_password
from l96exp.paths import ARTIFACT_DIRECTORY, format_sqlite_url, get_sqlite_path
from l96exp.schemas import create_unpooled_engine, read_schema_state, reject_schema
from l96exp.tracking import compat
from l96exp.tracking.log_filters import suppress_below_error

_SETTLING_SECONDS = 3  # a database that changed this recently may be one that `mlflow ui` is still creating
_POLL_SECONDS = 0.5


def create_database(file: Path, temporary_root: Path) -> None:
    """Create a SQLite store under `temporary_root` and then rename it, because a partial one would never open."""
    with (
        tempfile.TemporaryDirectory(dir=temporary_root) as directory,
        suppress_below_error(compat.DATABASE_LOGGER.name),
    ):
        compat.create_database(temporary_file := Path(directory) / file.name, file.parent / ARTIFACT_DIRECTORY)
        if not file.exists():  # `mlflow ui` may have created it meanwhile
            temporary_file.replace(file)


def require_usable_database(uri: str, allow_other_revision: bool = False) -> None:
    """Check that MLflow can open the database without migrating it. Other tracking URIs pass.

    Args:
        uri: A tracking URI.
        allow_other_revision: Whether to accept another MLflow version's schema if the tables that l96exp uses are
            compatible. This process then uses it as it is, so that the other version can still open it.

    Raises:
        UserError: If the database is damaged, or its schema is incompatible.
    """
    file = get_sqlite_path(uri)
    while compat.is_database_uri(uri) and (file is None or file.exists()):
        try:
            return _check_schema(format_sqlite_url(file) if file else uri, file, allow_other_revision)
        except (sqlalchemy.exc.SQLAlchemyError, ImportError) as error:
            cause = str(error).partition("\n")[0]
            message = f"Cannot open the tracking store {uri}: {cause}. Check it and MLFLOW_TRACKING_URI."
        except UserError as error:
            message = str(error)
        if not (file and 0 <= time.time() - file.stat().st_mtime < _SETTLING_SECONDS):
            raise UserError(redact_password(message))
        time.sleep(_POLL_SECONDS)
    return None


def _check_schema(url: str, file: Path | None, allow_other_revision: bool) -> None:
    state, engine = read_schema_state(url, compat.MIGRATIONS_DIRECTORY), create_unpooled_engine(url)
    if state in ("older", "unknown"):
        if not (allow_other_revision and compat.has_compatible_tables(engine)):
            # The `mlflow` on the user's PATH may be the older version, whose upgrade would change nothing.
            command = f"{shlex.quote(sys.executable)} -m mlflow db upgrade"
            reject_schema(url, state, f"MLflow (l96exp uses {mlflow.__version__})", command)
        compat.skip_schema_checks(url)
    elif state == "unversioned":
        if file and not sqlalchemy.inspect(engine).get_table_names():
            raise UserError(f"The tracking store {file} is an empty file. Restore it, or delete it to start afresh.")
        # A database on a server may hold other programs' tables, and MLflow adds its own.
        if file or compat.has_tracking_tables(engine):
            raise UserError(f"{url} is not an MLflow database. It is unchanged. Set MLFLOW_TRACKING_URI to another.")
