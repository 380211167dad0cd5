"""Detection of stale runs: those with the status RUNNING whose process was killed."""

import os
import socket
from collections.abc import Mapping

import psutil

from l96exp.paths import LAUNCH_VARIABLE
from l96exp.tracking.tags import ENTRY_POINT_TAG, OWNER_TAG


def format_owner() -> str:
    """Return the value of `OWNER_TAG` for this process: host, PID and start time, because PIDs are reused."""
    return f"{socket.gethostname()} {os.getpid()} {_get_start_seconds(psutil.Process())}"


def is_stale(run_id: str, tags: Mapping[str, str], is_own_store: bool) -> bool:
    """Return whether the process of a RUNNING run was on this host and has exited.

    A run without an owner is stale only if `mlflow run` opened it in a store of l96exp, and no process has its id.
    If its entry point is merely slow to start, that sets the status to RUNNING again.
    """
    if OWNER_TAG in tags:
        host, pid, start = tags[OWNER_TAG].split()
        try:
            process = psutil.Process(int(pid))
            is_alive = process.status() != psutil.STATUS_ZOMBIE and abs(_get_start_seconds(process) - int(start)) <= 1
        except psutil.NoSuchProcess:
            is_alive = False
        return host == socket.gethostname() and not is_alive
    if not is_own_store or ENTRY_POINT_TAG not in tags:
        return False
    environments = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
    return all(environment.get(LAUNCH_VARIABLE) != run_id for environment in environments)


def _get_start_seconds(process: psutil.Process) -> int:
    """Return the seconds from boot to the process's start, which do not depend on changes of the system clock."""
    return round(process.create_time() - psutil.boot_time())
