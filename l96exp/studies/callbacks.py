"""The interface through which tracking and progress displays observe a search."""

import contextlib
from collections.abc import Sequence

from l96exp.studies.fits import FinalOutput, FitOutput, TrialSpec
from l96exp.studies.state import CompletedFit, FinalModel, SearchState
from l96exp.studies.sweep import FitRecord


class SearchCallback:
    """Hooks into a search. They run in the search's own process, and do nothing by default."""

    def observe_searches(self, searches: Sequence[SearchState]) -> contextlib.AbstractContextManager[None]:
        """Return a context around all searches. On entry their studies are open, and it may restore their state."""
        return contextlib.nullcontext()

    def observe_search(self, search: SearchState) -> contextlib.AbstractContextManager[None]:
        """Return a context around one search."""
        return contextlib.nullcontext()

    def on_lock_wait(self, study_name: str) -> None:
        """Handle the wait for another process that is running the same study."""

    def on_progress(self, finished_count: int, generated_count: int) -> None:
        """Handle new counts of finished and generated jobs, over all searches."""

    def on_batch_end(self, search: SearchState) -> None:
        """Handle a possible change in the range or the ranking of the search's sweep."""

    def on_fit_end(self, search: SearchState, spec: TrialSpec, fit: CompletedFit, output: FitOutput) -> CompletedFit:
        """Handle a finished fit, and return it. A callback that stores it may return one that loads from its store."""
        return fit

    def load_final_model(self, search: SearchState, fit: FitRecord) -> FinalModel | None:
        """Return the stored result of testing `fit`, if there is one."""
        return None

    def on_test_end(
        self, search: SearchState, spec: TrialSpec, fit: FitRecord, output: FinalOutput, model: FinalModel
    ) -> FinalModel:
        """Handle the tested model, and return it. A callback that stores it adds its `run_id`."""
        return model
