"""The trial scheduler: it decides which fits a search needs, and mirrors their results into an Optuna study.

It fits nothing and needs no store, so a synthetic objective can drive it:

    for batch in TrialScheduler(study, results, search_range).generate_batches():
        results.update({(window, seed): objective(window, seed) for window, seed in batch})

Each batch depends only on the preceding batches, so neither parallelism nor interruptions change the outcome.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from l96exp.parameters.groups import MAX_WINDOW
from l96exp.studies.plateau import WINDOW_PARAMETER, Objectives, compute_regrets, find_candidate_windows, select_window
from l96exp.studies.proposals import SearchRange, propose_optional_windows, propose_windows
from l96exp.studies.sampler import INTERNAL_TRIAL_ATTRIBUTE, is_user_enqueued

type FitKey = tuple[int, int]  # a window and a seed index

# Heuristics that bound the cost of a search.
_MAX_FITS = 80  # per command, without a budget; only an objective that is pure noise reaches it
_NEAR_BEST_TOLERANCES = 3  # a remaining budget goes first to the windows whose regret is below this many tolerances


class TrialScheduler:
    """The ask-and-tell loop of a window search.

    Args:
        study: The study to write. The caller holds its lock.
        results: The objective of every finished fit. The caller adds to it between batches.
        search_range: The windows to consider.
        seed_count: The seeds that complete a trial.
        tolerance: The width of the plateau.
        budget: The total number of fits. By default the search ends when the selection has converged.
        fixed_parameters: Further parameters to record in every trial.
        is_paired: Whether every window gets all seeds at once. It excludes a `budget`.
        propose_extra: Returns further windows once the selection has converged. A new one gets its first fits, and a
            tried one all its seeds.
    """

    def __init__(
        self,
        study: optuna.Study,
        results: Mapping[FitKey, float],
        search_range: SearchRange,
        seed_count: int = 3,
        tolerance: float = 0.05,
        budget: int | None = None,
        fixed_parameters: Mapping[str, Any] | None = None,
        is_paired: bool = False,
        propose_extra_windows: Callable[[], list[int]] = list,
    ) -> None:
        self._study, self._results, self._range = study, results, search_range
        self._seed_count, self._tolerance = seed_count, tolerance
        self._initial_seed_count, self._propose_extra = seed_count if is_paired else 1, propose_extra_windows
        self._budget = budget or len(results) + _MAX_FITS * self._initial_seed_count
        self._has_budget = budget is not None
        self._space: dict[str, Any] = {WINDOW_PARAMETER: IntDistribution(1, MAX_WINDOW, log=True)}
        self._space |= {name: CategoricalDistribution([value]) for name, value in (fixed_parameters or {}).items()}
        self._running: list[optuna.Trial] = []

    def generate_batches(self) -> Iterator[list[FitKey]]:
        """Yield batches of fits. Each batch must be in `results` before the next one is requested."""
        self._running = resume_unfinished_trials(self._study)
        batch = [(window, seed) for window, seed in self._study.user_attrs.get("batch", [])]
        while True:
            if missing := [key for key in batch if key not in self._results]:
                yield missing
            self._report_results()
            batch = self._plan_batch()
            self._study.set_user_attr("batch", batch)
            if not batch:
                break
        for trial in self._running:
            self._study.tell(trial, state=TrialState.PRUNED)

    def _plan_batch(self) -> list[FitKey]:
        """Return the first seeds of new windows, or else further seeds of candidates, or else optional fits."""
        self._start_enqueued_trials()
        fitted = {window for window, _ in self._results if self._range.low <= window <= self._range.upper_bound}
        for window in sorted(fitted - self._get_trial_windows()):
            self._open_trial(window)
        self._report_results()
        trials = self._study.get_trials(deepcopy=False)
        pending = [
            (window, seed)
            for trial in self._running
            for window, seed in self._get_missing_fits(trial)
            if seed < self._initial_seed_count or is_user_enqueued(trials[trial.number])
        ]
        remaining = self._budget - len(self._results) - len(pending)
        reserved = 2 * (self._seed_count - 1)  # the further seeds of the best and the recommended window
        affordable = max(remaining - reserved, 0 if self._results or pending else 1)
        for window in self._propose_new_windows()[:affordable]:
            self._open_trial(window)
            pending += [(window, seed) for seed in range(self._initial_seed_count)]
        return (
            list(dict.fromkeys(pending))
            or self._plan_further_seeds(remaining)
            or self._plan_extra(remaining)
            or self._plan_optional(remaining)
        )

    def _plan_further_seeds(self, remaining: int) -> list[FitKey]:
        """Return the candidates' missing fits. One that leads all complete windows may exceed the budget."""
        if not (objectives := self._get_objectives()):
            return []
        candidates = find_candidate_windows(objectives, self._seed_count, self._tolerance)
        for window in candidates:
            self._open_trial(window)
        self._report_results()
        running = {trial.params[WINDOW_PARAMETER]: trial for trial in self._running}
        missing = [self._get_missing_fits(running[window]) for window in candidates if window in running]
        regrets = compute_regrets(objectives)
        complete = [window for window, values in objectives.items() if len(values) >= self._seed_count]
        if missing and all(regrets[window] > self._tolerance for window in complete):
            remaining = max(remaining, len(missing[0]))
        return [key for keys in missing for key in keys][: max(remaining, 0)]

    def _plan_extra(self, remaining: int) -> list[FitKey]:
        """Return the missing fits of the windows that `propose_extra_windows` names."""
        tried = self._get_trial_windows()
        keys = [
            (window, seed)
            for window in self._propose_extra()
            for seed in range(self._seed_count if window in tried else self._initial_seed_count)
            if (window, seed) not in self._results
        ][: max(remaining, 0)]
        for window, _ in keys:
            self._open_trial(window)
        return keys

    def _plan_optional(self, remaining: int) -> list[FitKey]:
        """Spend the rest of a budget: on windows near the best, then on new windows, then on any."""
        if not self._has_budget or remaining <= 0 or not (objectives := self._get_objectives()):
            return []
        regrets = compute_regrets(objectives)
        incomplete = sorted(
            (window for window in regrets if len(objectives[window]) < self._seed_count), key=regrets.__getitem__
        )
        is_near_best = bool(incomplete) and regrets[incomplete[0]] < _NEAR_BEST_TOLERANCES * self._tolerance
        center = select_window(objectives, self._seed_count, self._tolerance).recommended
        new_windows = self._propose_new_windows() or propose_optional_windows(objectives.keys(), self._range, center)
        if new_windows and not is_near_best and (remaining >= self._seed_count or not incomplete):
            return self._get_missing_fits(self._open_trial(new_windows[0]))[:1]
        keys = [key for window in incomplete[:2] for key in self._get_missing_fits(self._open_trial(window))]
        return keys[:remaining]

    def _get_objectives(self) -> Objectives:
        """Return the results of the windows that have a trial."""
        by_window = {
            window: {
                seed: self._results[window, seed] for seed in range(self._seed_count) if (window, seed) in self._results
            }
            for window in self._get_trial_windows()
        }
        return {window: values for window, values in by_window.items() if values}

    def _get_trial_windows(self) -> set[int]:
        trials = (trial for trial in self._study.get_trials(deepcopy=False) if trial.state != TrialState.FAIL)
        return {trial.params[WINDOW_PARAMETER] for trial in trials if WINDOW_PARAMETER in trial.params}

    def _get_missing_fits(self, trial: optuna.Trial) -> list[FitKey]:
        keys = ((trial.params[WINDOW_PARAMETER], seed) for seed in range(self._seed_count))
        return [key for key in keys if key not in self._results]

    def _propose_new_windows(self) -> list[int]:
        opened = self._get_trial_windows()
        return [
            item for item in propose_windows(self._get_objectives(), self._range, self._tolerance) if item not in opened
        ]

    def _report_results(self) -> None:
        """Write new results to the running trials, and complete the trials that have all seeds."""
        objectives, trials = self._get_objectives(), self._study.get_trials(deepcopy=False)
        for trial in list(self._running):
            values = objectives.get(trial.params[WINDOW_PARAMETER], {})
            for seed in sorted(values.keys() - trials[trial.number].intermediate_values.keys()):
                trial.report(values[seed], seed)
            if len(values) == self._seed_count:
                self._study.tell(trial, sum(values.values()) / self._seed_count)
                self._running.remove(trial)

    def _open_trial(self, window: int) -> optuna.Trial:
        """Return the window's running trial. A finished trial is immutable, so a pruned window gets a new one."""
        if not any(trial.params[WINDOW_PARAMETER] == window for trial in self._running):
            self._study.enqueue_trial({WINDOW_PARAMETER: window}, user_attrs={INTERNAL_TRIAL_ATTRIBUTE: True})
            self._start_enqueued_trials()
        return next(trial for trial in self._running if trial.params[WINDOW_PARAMETER] == window)

    def _start_enqueued_trials(self) -> None:
        """Start the waiting trials. The user's may exceed `t_l_max`, but not the longest feasible window."""
        max_window = max(self._range.upper_bound, self._range.max_feasible)
        for _ in self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            trial = self._study.ask(self._space)
            if isinstance(window := trial.params[WINDOW_PARAMETER], int) and 1 <= window <= max_window:
                self._running.append(trial)
            else:
                trial.set_user_attr("refused", f"t_l must be from 1 to {max_window} for this model and these data.")
                self._study.tell(trial, state=TrialState.FAIL)


def resume_unfinished_trials(study: optuna.Study) -> list[optuna.Trial]:
    """Return the trials that an interruption left unfinished, in the running state. The caller holds the lock."""
    resumed = []
    for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING, TrialState.WAITING]):
        if WINDOW_PARAMETER in trial.params:
            study._storage.set_trial_state_values(trial._trial_id, TrialState.RUNNING)
            resumed.append(optuna.Trial(study, trial._trial_id))
        elif trial.state == TrialState.RUNNING:  # killed inside `ask`
            study.tell(trial.number, state=TrialState.FAIL)
    return resumed


def requeue_running_trials(study: optuna.Study) -> None:
    """Set the running trials to the waiting state, keeping their values. Optuna has no public call for this."""
    for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
        study._storage.set_trial_state_values(trial._trial_id, TrialState.WAITING)
