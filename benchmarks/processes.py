"""Starting, polling and killing processes, for benchmarks and tests."""

import contextlib
import socket
import sqlite3
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil


def find_free_port() -> int:
    """Return an unused loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition: Callable[[], Any], timeout_seconds: float = 180) -> Any:
    """Poll `condition` and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def start_process(*command: object, port: int | None = None, **options: Any) -> Iterator[subprocess.Popen]:
    """Start a process, and kill it with its children on exit. If `port` is given, wait until it listens there."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        if port:
            wait_until(lambda: process.poll() is not None or _is_listening(port))
            assert process.poll() is None, f"{command} did not start"
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.communicate()


def query_sqlite(database: str, sql: str) -> list[tuple]:
    """Query a SQLite database that may be in use. Return no rows if it does not exist yet."""
    try:
        with contextlib.closing(sqlite3.connect(f"file:{database}?mode=rw", uri=True, timeout=30)) as connection:
            return connection.execute(sql).fetchall()
    except sqlite3.OperationalError as error:
        if not str(error).startswith(("unable to open", "no such table")):
            raise
        return []


def count_running_records() -> int:
    """Count the runs and trials with status RUNNING in the working directory."""
    runs = query_sqlite("mlflow.db", "SELECT 1 FROM runs WHERE status = 'RUNNING'")
    return len(runs + query_sqlite("optuna.db", "SELECT 1 FROM trials WHERE state = 'RUNNING'"))


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
