"""Progress with the remaining time: bars in a terminal, and periodic lines in a log or a notebook."""

import contextlib
import threading
from collections.abc import Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, Task, TextColumn, TimeRemainingColumn

from l96exp.reporting import terminal
from l96exp.reporting.labels import format_duration

_LINE_INTERVAL_SECONDS = 30
_SPEED_ESTIMATE_SECONDS = 3600  # Rich's default of 30 is shorter than one fit can be


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    """Open the display, to which the caller adds a task for each stage of its work."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=terminal.console,
        refresh_per_second=4,
        speed_estimate_period=_SPEED_ESTIMATE_SECONDS,
    )
    if terminal.console.is_terminal:
        with progress:
            yield progress
        return
    stopped = threading.Event()

    def print_periodically() -> None:
        while not stopped.wait(_LINE_INTERVAL_SECONDS):
            terminal.print_lines(*(format_progress_line(task) for task in progress.tasks if not task.finished))

    threading.Thread(target=print_periodically, daemon=True).start()
    try:
        yield progress
    finally:
        stopped.set()


def format_progress_line(task: Task) -> str:
    """Return text such as "fits: 12 of 30, about 2 minutes left". A stage of one step has no count."""
    if task.total == 1:
        return f"{task.description}: {format_duration(task.elapsed or 0, '1 second')} so far"
    total = f" of {task.total:.0f}" if task.total else ""
    remaining = f", about {format_duration(seconds, '1 second')} left" if (seconds := task.time_remaining) else ""
    return f"{task.description}: {task.completed:.0f}{total}{remaining}"
