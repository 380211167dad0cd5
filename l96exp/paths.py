"""Paths relative to the directory in which a command was invoked. Importing this module does not import MLflow."""

import contextlib
import os
from pathlib import Path
from urllib.parse import unquote

import psutil

LAUNCH_VARIABLE = "MLFLOW_RUN_ID"  # the run that `mlflow run` has opened for an entry point
DEFAULT_URI = "sqlite:///mlflow.db"
ARTIFACT_DIRECTORY, PRIVATE_DIRECTORY = "mlruns", ".l96exp"  # both are siblings of the database
_SQLITE_PREFIX = "sqlite:///"


def get_caller_directory() -> Path:
    """Return the directory in which the command was invoked. `mlflow run` starts entry points in the project's."""
    run_id = os.environ.get(LAUNCH_VARIABLE)
    if run_id and os.environ.get("MLFLOW_EXPERIMENT_ID") and Path("MLproject").exists():
        with contextlib.suppress(psutil.Error):
            for ancestor in psutil.Process().parents():
                if ancestor.environ().get(LAUNCH_VARIABLE) != run_id:
                    return Path(ancestor.cwd())
    return Path.cwd()


def resolve_path(path: str) -> Path:
    """Return the absolute form of a path parameter."""
    return (get_caller_directory() / Path(path).expanduser()).resolve()


def get_sqlite_path(uri: str) -> Path | None:
    """Return the file of a SQLite URL, or None for any other URI."""
    if not uri.startswith(_SQLITE_PREFIX):
        return None
    return resolve_path(unquote(uri.removeprefix(_SQLITE_PREFIX).partition("?")[0]))


def format_sqlite_url(path: Path) -> str:
    """Invert `get_sqlite_path`."""
    return _SQLITE_PREFIX + str(path).replace("%", "%25").replace("?", "%3F")
