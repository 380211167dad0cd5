"""The progress display of `train` and `search`."""

import contextlib
from collections.abc import Iterator, Sequence

from rich.progress import TaskID

from l96exp.experiments.trainer import Trainer, TrainerCallback, TrainingResult
from l96exp.forecaster import Forecaster
from l96exp.reporting import terminal
from l96exp.reporting.progress import show_progress
from l96exp.studies.callbacks import SearchCallback
from l96exp.studies.state import SearchState

# Heuristics that affect only the displayed total of a search.
_EXPECTED_REFINEMENTS = 3  # windows beyond the initial grid
_EXPECTED_CANDIDATES = 3  # windows that receive all seeds


class ProgressCallback(TrainerCallback, SearchCallback):
    """Shows a bar for each stage of a training, or one bar for all fits of the searches."""

    def __init__(self) -> None:
        self._tasks: dict[str, TaskID] = {}
        self._unfinished: list[SearchState] = []

    @contextlib.contextmanager
    def observe_training(self, trainer: Trainer) -> Iterator[None]:
        with show_progress() as self._progress:
            yield

    def on_step(self, stage: str, step: int, total: int, losses: dict[str, float]) -> None:
        self._update_bar(stage, step, total)

    def on_first_fit(self, trainer: Trainer, forecaster: Forecaster) -> None:
        self._update_bar("scoring", 0, 1)

    def on_training_end(self, trainer: Trainer, result: TrainingResult) -> None:
        self._update_bar("scoring", 1, 1)

    @contextlib.contextmanager
    def observe_searches(self, searches: Sequence[SearchState]) -> Iterator[None]:
        self._unfinished = list(searches)
        with show_progress() as self._progress:
            yield

    @contextlib.contextmanager
    def observe_search(self, search: SearchState) -> Iterator[None]:
        yield
        self._unfinished = [other for other in self._unfinished if other is not search]

    def on_lock_wait(self, study_name: str) -> None:
        terminal.print_lines(f"Waiting for another search of {study_name}.")

    def on_progress(self, finished_count: int, generated_count: int) -> None:
        expected_count = finished_count + sum(map(_estimate_remaining_jobs, self._unfinished))
        self._update_bar("fits (the total is an estimate)", finished_count, max(generated_count, expected_count))

    def _update_bar(self, description: str, completed: int, total: int) -> None:
        if description not in self._tasks:
            self._tasks[description] = self._progress.add_task(description, total=total)
        self._progress.update(self._tasks[description], completed=completed, total=total)


def _estimate_remaining_jobs(search: SearchState) -> int:
    """Return the expected number of further fits, plus one for the test."""
    config = search.config
    window_count = len(config.search_range.build_grid()) + _EXPECTED_REFINEMENTS
    repeated_count = window_count if config.is_paired else _EXPECTED_CANDIDATES
    fit_count = config.options.trials or window_count + repeated_count * (config.seed_count - 1)
    return max(fit_count - len(search.fits), 0) + 1
