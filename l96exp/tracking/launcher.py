"""The `mlflow` command that set-up installs in `.venv/bin`. It differs from MLflow's own in three ways.

Projects and models run in this environment instead of conda. A database is checked before MLflow can migrate it.
`mlflow run` exits with status 2 if the entry point did.
"""

import gc
import os
import sys
from pathlib import Path

from l96exp.errors import UserError
from l96exp.parameters.passwords import reject_password
from l96exp.paths import DEFAULT_URI
from l96exp.tracking import IS_LOGGING_LEVEL_USER_SET

_SERVER_COMMANDS = ("ui", "server")
_UNCHECKED_COMMANDS = ("db", "doctor")  # `mlflow db upgrade` migrates a store deliberately
_GC_THRESHOLD = 100_000  # allocations; the imports create millions of long-lived objects


def main() -> None:
    """Put this environment first on PATH, check the store, and run MLflow's CLI."""
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    gc.set_threshold(_GC_THRESHOLD)
    arguments, exit_statuses = sys.argv[1:], list[int]()
    command = None if "--help" in arguments else _find_command(arguments)
    if command != "run" and not IS_LOGGING_LEVEL_USER_SET:
        os.environ.pop("MLFLOW_LOGGING_LEVEL", None)
    # MLflow reads the logging level on import.
    from l96exp.tracking import compat
    from l96exp.tracking.database import require_usable_database
    from l96exp.tracking.store import Store

    cli = compat.load_cli()
    try:
        if command:
            # Parsing the global options loads an `--env-file`, which may name the store.
            cli.make_context("mlflow", list(arguments), resilient_parsing=True)
        if command == "run":
            for argument in arguments:  # MLflow would log a password as a parameter
                if "=" in argument:
                    reject_password(*argument.removeprefix("-P").split("=", 1))
            os.environ["MLFLOW_TRACKING_URI"] = Store().uri  # this creates a missing database under a lock
            compat.record_exit_statuses(exit_statuses)
        elif command and command not in _UNCHECKED_COMMANDS:
            for uri in _list_store_uris(command, arguments):
                require_usable_database(uri)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    local = {"env_manager": "local"}
    try:
        cli(prog_name="mlflow", default_map={"run": local, "models": {"serve": local, "predict": local}})
    except SystemExit as exception:
        gc.freeze()  # a collection at exit takes seconds
        sys.exit(2 if 2 in exit_statuses else exception.code)


def _find_command(arguments: list[str]) -> str | None:
    """Return the first argument that is neither an option nor an option's value."""
    candidates = (item for previous, item in zip(["", *arguments], arguments) if previous != "--env-file")
    return next((candidate for candidate in candidates if not candidate.startswith("-")), None)


def _find_option(arguments: list[str], name: str) -> str | None:
    """Return the value of an option that is given as `--name value` or `--name=value`."""
    for argument, following in zip(arguments, [*arguments[1:], None]):
        key, separator, value = argument.partition("=")
        if key == name:
            return value if separator else following
    return None


def _list_store_uris(command: str, arguments: list[str]) -> list[str]:
    """Return the URIs of the stores that the command may open."""
    variable = "MLFLOW_BACKEND_STORE_URI" if command in _SERVER_COMMANDS else "MLFLOW_TRACKING_URI"
    uris = [
        _find_option(arguments, "--backend-store-uri") or os.environ.get(variable) or DEFAULT_URI,
        *(_find_option(arguments, name) for name in ("--tracking-uri", "--registry-store-uri")),
        *(os.environ.get(name) for name in ("MLFLOW_REGISTRY_URI", "MLFLOW_REGISTRY_STORE_URI")),
    ]
    return list(dict.fromkeys(filter(None, uris)))
