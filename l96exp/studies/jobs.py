"""Concurrent execution of several job generators on shared workers."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from l96exp.interrupts import defer_signals
from l96exp.studies.workers import Workers


@dataclass(frozen=True)
class Job:
    """A function that runs on a worker, and the handler that receives its result in this process."""

    function: Callable[[], Any]
    on_result: Callable[[Any], None]


type JobGenerator = Generator[list[Job]]  # yields a batch of jobs, and resumes when all of them are handled


def run_jobs(generators: Sequence[JobGenerator], workers: Workers, on_progress: Callable[[int, int], None]) -> None:
    """Run the generators to completion. An exception is thrown into each unfinished one, and then propagates.

    Signals are deferred while a generator or a handler runs, because both write to the stores.

    Args:
        generators: In order of priority. Later ones use the workers that would be idle.
        workers: Where the jobs run.
        on_progress: Receives the number of finished jobs and the number of jobs generated so far.
    """
    queues: dict[JobGenerator, list[Job]] = {generator: [] for generator in generators}
    running: dict[Future[Any], tuple[JobGenerator, Job]] = {}
    finished_count = 0

    def submit_jobs(generator: JobGenerator) -> None:
        # One job more than there are workers keeps them busy while a result is logged.
        while len(running) <= workers.count_slots() and generator in queues:
            if queues[generator]:
                job = queues[generator].pop(0)
                running[workers.submit(job.function)] = generator, job
            elif any(owner is generator for owner, _ in running.values()):
                return
            elif (batch := next(generator, None)) is None:
                del queues[generator]
            else:
                queues[generator] = batch

    try:
        while queues:
            with defer_signals():
                for generator in list(queues):
                    submit_jobs(generator)
            on_progress(finished_count, finished_count + len(running) + sum(map(len, queues.values())))
            finished = workers.wait(running) if running else set()
            with defer_signals():
                for future in sorted(finished, key=lambda future: future.exception() is not None):  # successes first
                    running.pop(future)[1].on_result(future.result())
                    finished_count += 1
    except BaseException as error:
        with defer_signals():
            for generator in queues:
                with contextlib.suppress(BaseException):
                    generator.throw(error)
        raise
