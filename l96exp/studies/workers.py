"""The executors of a search's fits: this process, local processes, or a Dask cluster."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future
from typing import Any, Protocol

from l96exp.errors import NoResultError, UserError
from l96exp.parallel import THREADS_VARIABLE, get_thread_count

_GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
_PARENT_POLL_SECONDS = 0.5
_WORKER_DIED = (
    "A worker died, most likely for lack of memory. Lower workers. "
    "Finished fits are kept, and the same command resumes."
)


class Workers(Protocol):
    """An executor. Callers block only in `wait`, which detects when no result can arrive."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        """Queue a call."""

    def count_slots(self) -> int:
        """Return how many calls can run concurrently. On a cluster this varies over time."""

    def wait(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        """Block until some of the futures have finished, and return those.

        Raises:
            NoResultError: If the workers have failed.
        """


@contextlib.contextmanager
def open_workers(count: int | None, scheduler: str | None, in_process: bool = False) -> Iterator[Workers]:
    """Open an executor. Local processes are killed on exit.

    Args:
        count: The number of local processes; by default one per core.
        scheduler: The address of a Dask scheduler, which replaces the local processes.
        in_process: Whether a single local worker is this process itself.
    """
    count = count or get_thread_count()
    if scheduler:
        try:
            from l96exp.studies.cluster import DaskWorkers  # Dask is optional
        except ImportError:
            raise UserError('scheduler needs an extra. In the project directory: pip install ".[cluster]".') from None
        with contextlib.closing(DaskWorkers(scheduler)) as cluster:
            yield cluster
    elif in_process and count == 1:
        yield _InProcessWorker()
    else:
        with contextlib.closing(_ProcessWorkers(count)) as processes:
            yield processes


class _InProcessWorker:
    """Runs the oldest call during each `wait`, so that every result is stored before the next fit begins."""

    def __init__(self) -> None:
        self._queue: dict[Future[Any], Callable[[], Any]] = {}

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        self._queue[future := Future[Any]()] = functools.partial(function, *arguments)
        return future

    def count_slots(self) -> int:
        return 1

    def wait(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        if futures and not any(future.done() for future in futures):
            oldest = next(future for future in self._queue if future in futures)
            try:
                oldest.set_result(self._queue.pop(oldest)())
            except Exception as error:
                oldest.set_exception(error)
        return {future for future in futures if future.done()}


class _ProcessWorkers:
    """A pool of long-lived local processes, which start with the first call."""

    def __init__(self, count: int) -> None:
        from loky import ProcessPoolExecutor

        # loky would classify a worker's cached data as a memory leak, and restart the worker.
        environment = {THREADS_VARIABLE: "1", "MALLOC_ARENA_MAX": "2", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
        initializer = functools.partial(_initialize_worker, os.getpid(), _list_gpus())
        self._count, self._pool = count, ProcessPoolExecutor(count, initializer=initializer, env=environment)

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:
        try:
            return self._pool.submit(function, *arguments)
        except BrokenExecutor:
            raise NoResultError(_WORKER_DIED) from None

    def count_slots(self) -> int:
        return self._count

    def wait(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        done = concurrent.futures.wait(futures, return_when=FIRST_COMPLETED).done
        returned = {future for future in done if not isinstance(future.exception(), BrokenExecutor)}
        if done and not returned:
            raise NoResultError(_WORKER_DIED)
        return returned

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _list_gpus() -> list[str]:
    """Return the identifiers of the visible NVIDIA GPUs, without importing TensorFlow."""
    if _GPU_VARIABLE in os.environ or not shutil.which("nvidia-smi"):
        return os.environ.get(_GPU_VARIABLE, "").replace(",", " ").split()
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


def _initialize_worker(parent_pid: int, gpus: Sequence[str]) -> None:
    """Assign a GPU round-robin, ignore SIGINT, which the parent handles, and exit when the parent does."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    if len(gpus) > 1:
        worker_number = int(multiprocessing.current_process().name.replace(":", "-").rpartition("-")[2])
        os.environ[_GPU_VARIABLE] = gpus[worker_number % len(gpus)]
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch_parent, daemon=True).start()
