"""Thread parallelism for code that releases the global interpreter lock."""

import functools
import operator
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

THREADS_VARIABLE = "L96EXP_THREADS"


@functools.cache
def _count_cores() -> int:
    from loky import cpu_count  # respects CPU affinity and container quotas

    return int(cpu_count())


def get_thread_count() -> int:
    """Return the number of threads that this process may use."""
    return int(os.environ.get(THREADS_VARIABLE, 0)) or _count_cores()


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function` to each item in a thread pool. An interrupt cancels the items that have not started."""
    if get_thread_count() == 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(get_thread_count())
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def run_concurrently[First, Second](first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """Call two functions, concurrently if two threads are available, and return both results."""
    first_result, second_result = map_in_threads(operator.call, (first, second))
    return cast(First, first_result), cast(Second, second_result)


def submit_to_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Start `function` on a new thread and return its future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return future
