"""The `l96exp` command line interface. Its options are generated from the parameter groups."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from l96exp import api
from l96exp.config.command_parameters import COMMANDS, get_parameter_fields
from l96exp.errors import NoResultError, UserError
from l96exp.parameters.passwords import redact_password

_STORE_LIBRARIES = ("mlflow", "optuna", "sqlalchemy", "sqlite3", "psycopg", "requests", "distributed")


def _build_command(name: str) -> click.Command:
    options: list[click.Parameter] = [
        click.Option(
            [*dict.fromkeys([f"--{key}", f"--{key.replace('_', '-')}"]), key],
            metavar="",
            help=f"{field.description}{'' if field.default is None else f' (default: {field.default})'}",
        )
        for key, field in get_parameter_fields(COMMANDS[name]).items()
    ]

    @click.pass_context
    def invoke(context: click.Context, /, **values: Any) -> None:
        api.run(name, values | _parse_extra_arguments(context.args))

    context_settings = {
        "ignore_unknown_options": True,
        "allow_extra_args": True,
    }  # `parse_parameters` reports unknown names
    return click.Command(name, context_settings, invoke, options, help=COMMANDS[name].__doc__)


def _parse_extra_arguments(arguments: Sequence[str]) -> dict[str, str]:
    """Parse undeclared options: parameters of a user-defined model, or misspelled names."""
    parameters, remaining = {}, iter(arguments)
    for argument in remaining:
        if not argument.startswith("--"):
            raise UserError(f"Parameters are written as --name value; got {argument!r}.")
        name, has_value, value = argument[2:].partition("=")
        parameters[name.replace("-", "_")] = value if has_value else next(remaining, "")
    return parameters


def _handle_signal(signal_number: int, _frame: object) -> NoReturn:
    """Raise `KeyboardInterrupt` once. `mlflow run` follows SIGINT with SIGTERM, which must not abort the cleanup."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt(signal_number)


def run_cli(arguments: Sequence[str] | None) -> int:
    """Run the command in `arguments` (default: `sys.argv`) and return its exit status."""
    group = click.Group("l96exp", [_build_command(name) for name in COMMANDS], help=sys.modules["l96exp"].__doc__)
    try:
        with group.make_context("l96exp", list(sys.argv[1:] if arguments is None else arguments)) as context:
            group.invoke(context)
    except click.exceptions.Exit as exception:
        return exception.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except KeyboardInterrupt as exception:
        click.echo(
            "Interrupted. Finished work is kept, and a search or a checkpointed training continues if run again.",
            err=True,
        )
        return 128 + (exception.args[0] if exception.args else signal.SIGINT)
    except (UserError, NoResultError) as error:
        click.echo(f"Error: {error}", err=True)
        return 2 if isinstance(error, UserError) else 1
    except MemoryError as error:
        click.echo(f"Error: out of memory. {error} Close other programs, or lower steps, n or examples.", err=True)
        return 1
    except Exception as error:
        if not isinstance(error, OSError) and not type(error).__module__.startswith(_STORE_LIBRARIES):
            raise
        cause = redact_password(str(error.__cause__ or error).strip().partition("\n")[0][:400])
        click.echo(
            f"Error: cannot read or write: {cause}\nCheck the disk space, the permissions and any server, "
            "then run the command again. Finished work is kept.",
            err=True,
        )
        return 1
    return 0


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command and exit."""
    signal.signal(signal.SIGINT, _handle_signal)
    signal.signal(signal.SIGTERM, _handle_signal)
    status = run_cli(arguments)
    sys.stdout.flush()
    sys.stderr.flush()
    if status and sum(not thread.daemon for thread in threading.enumerate()) > 1:
        os._exit(status)  # a normal exit would join the training threads
    gc.freeze()  # garbage collection of the imported modules at exit takes seconds
    sys.exit(status)
