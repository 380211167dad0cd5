"""Read-only checks of a database's Alembic revision. MLflow and Optuna would migrate an older database in place."""

import shlex
from pathlib import Path
from typing import Literal, NoReturn

import sqlalchemy
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from l96exp.errors import UserError

type SchemaState = Literal["unversioned", "current", "older", "unknown"]

_CONNECT_TIMEOUT_SECONDS = 15  # psycopg's default is 130


def get_connect_arguments(url: str) -> dict[str, int]:
    """Return the driver arguments that bound the wait for a PostgreSQL server."""
    return {"connect_timeout": _CONNECT_TIMEOUT_SECONDS} if url.startswith("postgresql") else {}


def create_unpooled_engine(url: str) -> sqlalchemy.Engine:
    """Create an engine that closes each connection after use."""
    return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, connect_args=get_connect_arguments(url))


def read_schema_state(url: str, migrations_directory: Path) -> SchemaState:
    """Compare the revision of the database at `url` with a library's Alembic scripts."""
    with create_unpooled_engine(url).connect() as connection:
        revision = MigrationContext.configure(connection).get_current_revision()
    if revision is None:
        return "unversioned"
    scripts = ScriptDirectory(migrations_directory)
    if revision == scripts.get_current_head():
        return "current"
    return "older" if revision in {script.revision for script in scripts.walk_revisions()} else "unknown"


def reject_schema(url: str, state: SchemaState, library: str, upgrade_command: str) -> NoReturn:
    """Raise the `UserError` for a database with an older or unknown revision. `upgrade_command` precedes the URL."""
    parsed = sqlalchemy.make_url(url)
    url = parsed.render_as_string(hide_password=True) if parsed.password else url
    if state == "older":
        raise UserError(
            f"{url} was created by an older {library}, which could not open it after an upgrade. It is unchanged. "
            f"Use another database, or back this one up and run: {upgrade_command} {shlex.quote(url)}"
        )
    raise UserError(
        f"{url} was created by a newer {library} or by another program. It is unchanged. "
        f"Upgrade {library}, or use another database."
    )
