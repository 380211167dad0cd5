"""A search's workers return a result or stop with one message. The Dask cluster is real, on loopback."""

import contextlib
import operator
import os
import signal
import time

import pytest
from distributed import Client

from benchmarks.processes import find_free_port, start_process, wait_until
from l96exp.errors import NoResultError
from l96exp.studies.workers import open_workers

LOOPBACK_OPTIONS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def wait_for_results(workers, futures):
    pending = set(futures)
    while pending:
        done = workers.wait(pending)
        assert done
        assert all(future.done() for future in done)
        pending -= done
    return [future.result() for future in futures]


def test_single_worker_runs_in_process():
    with open_workers(1, None, in_process=True) as workers:
        first, second = workers.submit(os.getpid), workers.submit(operator.truediv, 1, 0)
        assert workers.wait([second, first]) == {first}
        assert first.result() == os.getpid()
        with pytest.raises(ZeroDivisionError):
            wait_for_results(workers, [second])


def test_dead_local_worker_raises():
    with open_workers(1, None) as workers:
        assert wait_for_results(workers, [workers.submit(os.getpid)]) != [os.getpid()]
        with pytest.raises(NoResultError, match=r"worker died.*same command resumes"):
            workers.wait([workers.submit(os._exit, 1)])


def test_local_workers_use_different_gpus(monkeypatch, tmp_path):
    def get_gpu_once_both_run():
        (tmp_path / f"{os.getpid()}.pid").touch()
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with open_workers(2, None) as workers:
        assert set(wait_for_results(workers, [workers.submit(get_gpu_once_both_run) for _ in range(2)])) == {"3", "5"}


class DaskCluster(contextlib.ExitStack):
    """A scheduler that moves no task by itself, and workers with one thread each."""

    def __init__(self):
        super().__init__()
        port = find_free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        environment = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False"}
        self.scheduler = self.enter_context(
            start_process("dask", "scheduler", *LOOPBACK_OPTIONS, "--port", port, port=port, env=environment)
        )

    def start_worker(self):
        options = ("--nthreads", 1, "--no-nanny", "--memory-limit", "4GB")
        process = self.enter_context(start_process("dask", "worker", self.address, *LOOPBACK_OPTIONS, *options))
        with Client(self.address, set_as_default=False) as client:
            wait_until(lambda: process.pid in client.run(os.getpid).values())
        return process

    def is_executing(self):
        with Client(self.address, set_as_default=False) as client:
            workers = client.scheduler_info()["workers"].values()
            return any(worker["metrics"].get("task_counts", {}).get("executing") for worker in workers)


@pytest.fixture
def dask(monkeypatch):
    monkeypatch.setattr("l96exp.studies.cluster.WORKER_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("l96exp.studies.cluster.SCHEDULER_TIMEOUT_SECONDS", 5)
    with DaskCluster() as cluster:
        yield cluster


def test_tasks_leave_paused_worker_and_wait_times_out_without_workers(dask, tmp_path):
    flag_file = tmp_path / "flag_file"

    def exceed_memory_limit():
        from distributed import get_worker

        while not flag_file.exists():
            time.sleep(0.05)
        get_worker().memory_manager.memory_limit = 1_000_000
        time.sleep(4)  # longer than the timeout: a paused worker that is still fitting is waited for
        return os.getpid()

    first = dask.start_worker()
    with open_workers(None, dask.address) as workers:
        running, blocked = workers.submit(exceed_memory_limit), workers.submit(os.getpid)
        # The scheduler hears of a pause at once, but of a running call only with the next heartbeat.
        wait_until(dask.is_executing)
        flag_file.touch()
        assert workers.wait([running, blocked]) == {running}
        assert running.result() == first.pid
        with pytest.raises(NoResultError, match=r"memory limit.*same command resumes"):
            workers.wait([blocked])
        second = dask.start_worker()
        assert wait_for_results(workers, [blocked]) == [second.pid]
        assert workers.count_slots() == 1
        with pytest.raises(ZeroDivisionError):
            wait_for_results(workers, [workers.submit(operator.truediv, 1, 0)])
        first.kill()
        second.kill()
        with pytest.raises(NoResultError, match=r"no worker.*same command resumes"):
            workers.wait([workers.submit(os.getpid)])


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_lost_or_frozen_scheduler_raises(dask, monkeypatch, signal_number):
    monkeypatch.setattr("l96exp.studies.cluster.WORKER_TIMEOUT_SECONDS", 600)
    with open_workers(None, dask.address) as workers:
        future = workers.submit(os.getpid)
        dask.scheduler.send_signal(signal_number)
        for call in (lambda: workers.wait([future]), workers.count_slots):
            with pytest.raises(NoResultError, match=r"scheduler.*lost.*same command resumes"):
                call()
