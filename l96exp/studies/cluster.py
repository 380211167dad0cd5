"""A Dask cluster as a search's workers, monitored so that the search never waits for a result that cannot arrive.

A Dask worker *pauses* near its memory limit: it finishes its current task and starts no other, often permanently.
"""

import concurrent.futures
import contextlib
import time
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future
from dataclasses import dataclass
from typing import Any

from dask.utils import funcname
from distributed import Client, KilledWorker

from l96exp.errors import NoResultError, UserError

# Heuristics that bound the wait for a failed cluster.
SCHEDULER_TIMEOUT_SECONDS = 15  # for a reply from the scheduler
WORKER_TIMEOUT_SECONDS = 60  # for the cluster to have a running worker
_CLOSE_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 1


@dataclass
class _Task:
    """A submitted call, with the key and the future of its latest Dask task."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    key: str
    attempt: Future[Any]


class DaskWorkers:
    """The `Workers` of the Dask scheduler at `address`. The futures from `submit` finish only during `wait`."""

    def __init__(self, address: str) -> None:
        try:
            self._client = Client(address, timeout=SCHEDULER_TIMEOUT_SECONDS, set_as_default=False)
        except OSError, ValueError:
            raise UserError(f"No Dask scheduler responds at {address}. Start one with `dask scheduler`.") from None
        self._executor = self._client.get_executor()
        self._scheduler_failure = f"The Dask scheduler at {address} was lost or restarted. Start it again."
        self._tasks: dict[Future[Any], _Task] = {}

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        """Queue a call."""
        self._tasks[future := Future[Any]()] = self._submit_task(function, arguments)
        return future

    def count_slots(self) -> int:
        """Return the number of threads of the running workers, and at least 1."""
        return max(1, sum(item["nthreads"] for item in self._get_workers().values() if item["status"] == "running"))

    def wait(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        """Block until some of the futures have finished, and meanwhile move tasks away from paused workers."""
        last_active_time = time.monotonic()
        while futures and not any(future.done() for future in futures):
            attempts = {self._tasks[future].attempt: future for future in futures}
            done = concurrent.futures.wait(attempts, _POLL_SECONDS, FIRST_COMPLETED).done
            returned = [item for item in done if not (item.cancelled() or isinstance(item.exception(), KilledWorker))]
            for attempt in returned:
                self._resolve_future(attempts[attempt])
            if returned:
                break
            if any(attempt.cancelled() for attempt in done):
                raise _build_error(self._scheduler_failure)
            if done:
                raise _build_error("A fit killed several Dask workers, most likely for lack of memory.")
            workers = self._get_workers()
            self._resubmit_blocked_tasks(workers)
            if any(worker["status"] == "running" or _is_executing(worker) for worker in workers.values()):
                last_active_time = time.monotonic()
            elif time.monotonic() - last_active_time > WORKER_TIMEOUT_SECONDS:
                raise _build_error(
                    "Every Dask worker has paused at its memory limit. Restart them with a higher --memory-limit."
                    if workers
                    else f"The Dask cluster has had no worker for {WORKER_TIMEOUT_SECONDS} s. Run `dask worker`."
                )
        return {future for future in futures if future.done()}

    def close(self) -> None:
        """Disconnect, which cancels the remaining tasks."""
        with contextlib.suppress(OSError):  # a lost scheduler cannot reply
            self._client.close(timeout=_CLOSE_TIMEOUT_SECONDS)

    def _submit_task(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Task:
        if self._client.status != "running":
            raise _build_error(self._scheduler_failure)
        key = f"{funcname(function)}-{uuid.uuid4()}"
        return _Task(function, arguments, key, self._executor.submit(function, *arguments, key=key))

    def _resolve_future(self, future: Future[Any]) -> None:
        attempt = self._tasks.pop(future).attempt
        if error := attempt.exception():
            future.set_exception(error)
        else:
            future.set_result(attempt.result())

    def _resubmit_blocked_tasks(self, workers: dict[str, Any]) -> None:
        """Resubmit the tasks queued on idle, paused workers, to which the scheduler assigns no new task."""
        paused = [name for name, item in workers.items() if item["status"] == "paused" and not _is_executing(item)]
        if paused and any(worker["status"] == "running" for worker in workers.values()):
            blocked_keys = {key for keys in self._call_scheduler("processing", workers=paused).values() for key in keys}
            for future, task in self._tasks.items():
                if task.key in blocked_keys:
                    self._tasks[future] = self._submit_task(task.function, task.arguments)
                    task.attempt.cancel()

    def _get_workers(self) -> dict[str, Any]:
        return self._call_scheduler("identity", n_workers=-1)["workers"]

    def _call_scheduler(self, method: str, **arguments: Any) -> Any:
        """Call the scheduler with a timeout. The client's own methods block indefinitely on a frozen scheduler."""
        if self._client.status == "running" and (scheduler := self._client.scheduler) is not None:
            with contextlib.suppress(OSError, RuntimeError, concurrent.futures.CancelledError):
                function = getattr(scheduler, method)
                return self._client.sync(function, callback_timeout=SCHEDULER_TIMEOUT_SECONDS, **arguments)
        raise _build_error(self._scheduler_failure)


def _is_executing(worker: dict[str, Any]) -> bool:
    return bool(worker["metrics"].get("task_counts", {}).get("executing"))


def _build_error(cause: str) -> NoResultError:
    return NoResultError(f"{cause} Finished fits are kept, and the same command resumes.")
