"""The window search: tune the model, select the window, and test the recommended fit."""

import contextlib
import functools
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from l96exp import serialization
from l96exp.errors import UserError
from l96exp.experiments.limit_result import build_limit_metrics
from l96exp.experiments.limits import compute_limits_if_affordable
from l96exp.interrupts import defer_signals
from l96exp.studies.callbacks import SearchCallback
from l96exp.studies.config import SearchConfig
from l96exp.studies.fits import FinalOutput, FitOutput, TrialSpec, run_final_evaluation, run_trial
from l96exp.studies.jobs import Job, JobGenerator, run_jobs
from l96exp.studies.proposals import propose_required_windows
from l96exp.studies.scheduler import FitKey, TrialScheduler, requeue_running_trials
from l96exp.studies.significance import is_first_order, run_lag_one_test
from l96exp.studies.state import CompletedFit, FinalModel, SearchResult, SearchState
from l96exp.studies.storage import StudyStorage
from l96exp.studies.sweep import FitRecord
from l96exp.studies.tuning import Candidate, generate_tuning_batches, parse_search_space
from l96exp.studies.workers import open_workers


class WindowSearch:
    """A search for the shortest sufficient window at the sparsity of `config`."""

    _state: SearchState

    def __init__(self, config: SearchConfig) -> None:
        self.config = config
        self._source = config.experiment.source.to_portable()

    def run(self, callbacks: Sequence[SearchCallback] = (), storage: StudyStorage | None = None) -> SearchResult:
        """Run the search. Arguments are as for `run_searches`."""
        return run_searches([self], callbacks, storage)[0]

    def _open_state(self, callbacks: Sequence[SearchCallback], storage: StudyStorage) -> SearchState:
        config = self.config
        study, token = storage.open_study(config.study_name, config.identity, config.version)
        self._callbacks, self._storage = callbacks, storage
        dataset = config.experiment.source.load_evaluation_splits()
        lag_one_test = run_lag_one_test(dataset, config.lead or 1)
        self._state = SearchState(config, study, token, lag_one_test, is_first_order(dataset))
        return self._state

    def _generate_jobs(self) -> JobGenerator:
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                stack.enter_context(callback.observe_search(self._state))
            yield from self._generate_stages()
            sweep = self._state.build_sweep()
            self._state.study.set_user_attr(
                "recommended_t_l", (selected := sweep.recommend_window()) and selected.recommended
            )
            self._storage.set_note(self._state.study, sweep.describe_selection())

    def _generate_stages(self) -> JobGenerator:
        if self.config.options.tune:
            self._state.tuned = yield from self._tune_parameters(self.config.options.tune)
        yield from self._select_window()
        best_fit = self._state.build_sweep().find_recommended_fit()
        test_jobs = [job for fit in self._state.fits if fit.record is best_fit for job in self._build_test_jobs(fit)]
        yield test_jobs + self._build_limit_jobs()

    def _build_limit_jobs(self) -> list[Job]:
        """Return the job that runs the optimal filter, unless the data are measured or its result is known."""
        simulation, metrics = self.config.experiment.source.simulation, self._state.limit_metrics
        if metrics or not simulation:
            return []
        compute_limits = functools.partial(compute_limits_if_affordable, simulation)
        return [Job(compute_limits, lambda limits: metrics.update(build_limit_metrics(limits)))]

    def _tune_parameters(self, tune: str) -> Generator[list[Job], None, dict[str, Any]]:
        """Yield the tuning jobs, and return the best values of the parameters that `tune` names."""
        config, space, seed = self.config, parse_search_space(tune), self.config.get_seed(0)
        objective = self._state.build_sweep().settings.objective
        study, _ = self._storage.open_study(f"{config.study_name}/tuning", config.identity, config.version)
        study = self._storage.rebuild_if_stale(study, objective.get_settings(), config.allowed_windows)

        def get_objective(candidate: Candidate) -> float | None:
            window, tuned = candidate
            fit = next((item for item in self._find_fits(seed, tuned) if item.record.t_l == window), None)
            return objective(fit.record.metrics) if fit else None

        try:
            for batch in generate_tuning_batches(
                study, space, config.search_range, config.options.tune_trials, get_objective
            ):
                yield [self._build_fit_job(window, seed, tuned) for window, tuned in batch]
        finally:
            requeue_running_trials(study)
        return {name: study.best_params[name] for name in space}

    def _select_window(self) -> JobGenerator:
        config, options, objective = self.config, self.config.options, self._state.build_sweep().settings.objective
        ranking = objective.get_settings() | {"seeds": config.seed_count, "tuned": self._state.tuned}
        self._state.study = self._storage.rebuild_if_stale(self._state.study, ranking, config.allowed_windows)
        objectives: dict[FitKey, float] = {}

        def derive_objectives() -> None:
            for record in (fit.record for fit in self._state.fits if fit.record.tuned == self._state.tuned):
                objectives[record.t_l, config.get_seed_index(record.seed)] = objective(record.metrics)
            for callback in self._callbacks:
                callback.on_batch_end(self._state)

        def propose_extra_windows() -> list[int]:
            if not (target := config.min_valid_steps):
                return []
            return propose_required_windows(
                self._state.build_sweep().compute_valid_steps(), target, config.search_range
            )

        derive_objectives()
        scheduler = TrialScheduler(
            self._state.study,
            objectives,
            config.search_range,
            config.seed_count,
            options.tolerance,
            options.trials,
            self._state.tuned,
            config.is_paired,
            propose_extra_windows,
        )
        try:
            for batch in scheduler.generate_batches():
                pending = [(window, config.get_seed(seed_index)) for window, seed_index in batch]
                if config.experiment.model.fit_ignores_window:  # fit each seed once, before the windows that share it
                    first = {
                        seed: window for window, seed in pending[::-1] if not self._find_fits(seed, self._state.tuned)
                    }
                    yield [self._build_fit_job(window, seed, self._state.tuned) for seed, window in first.items()]
                    pending = [(window, seed) for window, seed in pending if first.get(seed) != window]
                yield [self._build_fit_job(window, seed, self._state.tuned) for window, seed in pending]
                derive_objectives()
        finally:
            requeue_running_trials(self._state.study)
        derive_objectives()

    def _find_fits(self, seed: int, tuned: Mapping[str, Any]) -> list[CompletedFit]:
        return [fit for fit in self._state.fits if (fit.record.seed, fit.record.tuned) == (seed, tuned)]

    def _build_spec(self, window: int, seed: int, tuned: Mapping[str, Any], archive: bytes | None) -> TrialSpec:
        base = self.config.experiment
        model = base.model.replace_parameters(tuned) if tuned else base.model
        experiment = replace(base, source=self._source, model=model, seed=seed)
        return TrialSpec(experiment, window, base.compute_code_version(), archive, lead=self.config.lead)

    def _build_fit_job(self, window: int, seed: int, tuned: Mapping[str, Any]) -> Job:
        shared = self._find_fits(seed, tuned) if self.config.experiment.model.fit_ignores_window else []
        spec = self._build_spec(window, seed, tuned, (shared[0].load_archive() or b"") if shared else None)
        if shared and not shared[0].record.metrics["diverged"]:
            spec = replace(spec, shared_metrics=shared[0].record.metrics)

        def add_fit(output: FitOutput) -> None:
            self._state.study.set_user_attr("has_fits", True)
            record = FitRecord(window, seed, output.metrics, None, output.blocks, dict(tuned), output.by_lead)
            fit = CompletedFit(record, lambda: output.archive, lambda: output.curves)
            for callback in self._callbacks:
                fit = callback.on_fit_end(self._state, spec, fit, output)
            self._state.fits.append(fit)

        return Job(functools.partial(run_trial, spec), add_fit)

    def _build_test_jobs(self, fit: CompletedFit) -> list[Job]:
        record = fit.record
        for callback in self._callbacks:
            if stored_model := callback.load_final_model(self._state, record):
                self._state.final_model = stored_model
                return []
        spec = self._build_spec(record.t_l, record.seed, record.tuned, fit.load_archive())
        spec = replace(spec, shared_metrics=record.metrics)
        # Of the trials that share a fit, only the first has its loss curves.
        shared = self._find_fits(record.seed, record.tuned) if spec.experiment.model.fit_ignores_window else [fit]

        def set_final_model(output: FinalOutput) -> None:
            refitted, evaluation = output.refitted, output.evaluation
            model = FinalModel(
                evaluation.metrics,
                evaluation.validation,
                lambda: serialization.deserialize_forecaster(refitted) if isinstance(refitted, bytes) else refitted,
                evaluation,
                is_serializable=isinstance(refitted, bytes),
            )
            for callback in self._callbacks:
                model = callback.on_test_end(self._state, spec, record, output, model)
            self._state.final_model = model

        return [Job(functools.partial(run_final_evaluation, spec, shared[0].load_curves()), set_final_model)]

    def _require_budget(self) -> None:
        """Reject a budget that earlier fits have spent, if none of them is in the search range."""
        budget, low, high = self.config.options.trials, self.config.search_range.low, self.config.search_range.high
        if (
            budget
            and budget <= len(self._state.fits)
            and not any(low <= fit.record.t_l <= high for fit in self._state.fits)
        ):
            raise UserError(
                f"The {budget} trials of {self.config.study_name} are spent, all outside this range. Raise trials."
            )


def run_searches(
    searches: Sequence[WindowSearch], callbacks: Sequence[SearchCallback] = (), storage: StudyStorage | None = None
) -> list[SearchResult]:
    """Run searches concurrently, on the workers that the first one's options specify.

    Args:
        searches: In order of priority.
        callbacks: Hooks, such as an `MlflowCallback`.
        storage: Where the Optuna studies are kept; by default in memory.

    Returns:
        The result of each search.

    Raises:
        UserError: If a stored study of the same name has fits with other settings.
        NoResultError: If the workers fail.
    """
    storage, configs = storage or StudyStorage(), [search.config for search in searches]

    def notify_lock_wait(study_name: str) -> None:
        for callback in callbacks:
            callback.on_lock_wait(study_name)

    def notify_progress(finished_count: int, generated_count: int) -> None:
        for callback in callbacks:
            callback.on_progress(finished_count, generated_count)

    with contextlib.ExitStack() as stack:
        stack.enter_context(storage.acquire_locks([config.study_name for config in configs], notify_lock_wait))
        with storage.acquire_locks(["opening"]), defer_signals():
            versions = {
                config.study_name: config.version for config in configs if config.options.on_source_change == "stop"
            }
            for config in {config.name: config for config in configs}.values():
                storage.require_compatible(config.name, config.identity, versions)
            states = [search._open_state(callbacks, storage) for search in searches]
            for callback in callbacks:
                stack.enter_context(callback.observe_searches(states))
        for search in searches:
            search._require_budget()
        with open_workers(configs[0].options.workers, configs[0].options.scheduler, in_process=True) as workers:
            run_jobs([search._generate_jobs() for search in searches], workers, notify_progress)
    return [state.build_result() for state in states]
