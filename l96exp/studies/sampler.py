"""An Optuna sampler and pruner that find the shortest window whose objective is as good as the best.

A trial is a window, and its reported steps are repeated measurements with different seeds:

    def objective(trial):
        window, values = trial.suggest_int("t_l", 1, 200, log=True), []
        for seed in range(3):
            values.append(compute_validation_error(window, seed))
            trial.report(values[-1], step=seed)
            if trial.should_prune():
                raise optuna.TrialPruned
        return sum(values) / 3

    study = optuna.create_study(sampler=WindowSampler(), pruner=SeedPruner())
    study.optimize(objective, n_trials=50)      # stops once the selection has converged
    recommendation(study).recommended
"""

import contextlib
import copy
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from l96exp.errors import NoResultError, UserError
from l96exp.studies.plateau import (
    WINDOW_PARAMETER,
    Objectives,
    WindowRecommendation,
    find_candidate_windows,
    select_window,
)
from l96exp.studies.proposals import SearchRange, propose_optional_windows, propose_windows

INTERNAL_TRIAL_ATTRIBUTE = "queued_by_l96exp"  # distinguishes our enqueued trials from the user's
_MAX_TRIALS_PER_WINDOW = 3  # bounds the repetitions of a window whose trials hang or are always pruned
_PENALTY_TOLERANCES = 10  # exceeds every multiple of `tolerance` at which proposals treat two values as close


def recommendation(
    study: optuna.Study, seeds: int = 3, tolerance: float = 0.05, name: str = WINDOW_PARAMETER
) -> WindowRecommendation:
    """Select the best window, the plateau around it, and the shortest window on that plateau.

    Args:
        study: A single-objective study, with either direction.
        seeds: The reported values that a window needs to be eligible.
        tolerance: The width of the plateau, in units of the objective.
        name: The integer parameter that holds the window.

    Raises:
        UserError: If the study has several objectives, or the parameter is not an integer.
        NoResultError: If no trial has a usable value.
    """
    _validate_options(seeds, tolerance)
    objectives, failed = _read_objectives(study, name, tolerance)
    if not (usable := {window: values for window, values in objectives.items() if window not in failed}):
        raise NoResultError(f"No trial with the parameter {name!r} has a usable value. Check name and the objective.")
    return select_window(usable, seeds, tolerance)


class WindowSampler(optuna.samplers.RandomSampler):
    """A sampler that covers a logarithmic grid and then refines the start of the plateau.

    It stops `study.optimize` once the selection has converged. Other parameters are sampled at random. A window whose
    trials fail, or return NaN or the worst infinity, ranks last. Arguments are as for `recommendation`.
    """

    def __init__(self, seeds: int = 3, tolerance: float = 0.05, name: str = WINDOW_PARAMETER) -> None:
        _validate_options(seeds, tolerance)
        super().__init__(seed=0)
        self.seeds, self.tolerance, self.name = seeds, tolerance, name

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Return the next window, or a random value for any other parameter."""
        if param_name == self.name:
            search_range = _build_search_range(param_name, param_distribution)
            trials = study.get_trials(deepcopy=False)
            objectives, _ = _read_objectives(study, self.name, self.tolerance, trials)
            running = {trial.params.get(self.name) for trial in trials if trial.state == TrialState.RUNNING}
            required = self._find_required_windows(trials, objectives, search_range)
            # A window that is running elsewhere comes last. It is repeated because its process may have been killed.
            proposals = sorted(required, key=running.__contains__)
            if not proposals and objectives:
                center = select_window(objectives, self.seeds, self.tolerance).recommended
                proposals = propose_optional_windows(objectives.keys(), search_range, center)
            if proposals:
                return proposals[0]
        return super().sample_independent(study, trial, param_name, param_distribution)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        """Stop `study.optimize` if no window is required."""
        if self.name not in trial.params:
            return
        finished = copy.copy(trial)  # the storage still has it as running, without its value
        finished.state, finished.values = state, values
        trials = [finished if item.number == trial.number else item for item in study.get_trials(deepcopy=False)]
        objectives, _ = _read_objectives(study, self.name, self.tolerance, trials)
        search_range = _build_search_range(self.name, trial.distributions[self.name])
        is_waiting = any(trial.state == TrialState.WAITING for trial in trials)
        if not is_waiting and not self._find_required_windows(trials, objectives, search_range):
            with contextlib.suppress(RuntimeError):  # raised outside `optimize`, as with ask and tell
                study.stop()

    def _find_required_windows(
        self, trials: Sequence[FrozenTrial], objectives: Objectives, search_range: SearchRange
    ) -> list[int]:
        """Return the proposed windows, followed by the candidates that no trial has completed."""
        candidates = find_candidate_windows(objectives, self.seeds, self.tolerance) if objectives else []
        counts = Counter(trial.params.get(self.name) for trial in trials if trial.state.is_finished())
        finished_windows = {
            trial.params.get(self.name) for trial in trials if trial.state in (TrialState.COMPLETE, TrialState.FAIL)
        }
        return [
            window
            for window in (*propose_windows(objectives, search_range, self.tolerance), *candidates)
            if window not in finished_windows
            and counts[window] < _MAX_TRIALS_PER_WINDOW
            and window in range(search_range.low, search_range.high + 1, search_range.step)
        ]


class SeedPruner(optuna.pruners.BasePruner):
    """A pruner that grants further seeds only to the windows that could change the selection.

    Enqueued trials are never pruned. Arguments are as for `recommendation`.
    """

    def __init__(self, seeds: int = 3, tolerance: float = 0.05, name: str = WINDOW_PARAMETER) -> None:
        _validate_options(seeds, tolerance)
        self.seeds, self.tolerance, self.name = seeds, tolerance, name

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        """Return whether the trial needs no further seed."""
        if self.name not in trial.params or is_user_enqueued(trial):
            return False
        if not 0 < len(trial.intermediate_values) < self.seeds:
            return False
        objectives, failed = _read_objectives(study, self.name, self.tolerance)
        window = trial.params[self.name]
        if window in failed or window not in objectives:
            return True
        return window not in find_candidate_windows(objectives, self.seeds, self.tolerance)


def is_user_enqueued(trial: FrozenTrial) -> bool:
    """Return whether the user requested the trial with `study.enqueue_trial`."""
    return "fixed_params" in trial.system_attrs and not trial.user_attrs.get(INTERNAL_TRIAL_ATTRIBUTE)


def _read_objectives(
    study: optuna.Study, name: str, tolerance: float, trials: Sequence[FrozenTrial] | None = None
) -> tuple[Objectives, set[int]]:
    """Return finite values to minimize, by window and seed, and the failed windows, which hold a penalty value."""
    if len(study.directions) > 1:
        raise UserError(f"Window selection needs one objective; directions has {len(study.directions)}. Combine them.")
    sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
    objectives: dict[int, dict[int, float]] = {}
    unsuccessful = set()
    for trial in study.get_trials(deepcopy=False) if trials is None else trials:
        if name not in trial.params or "refused" in trial.user_attrs:
            continue
        _build_search_range(name, trial.distributions[name])
        if (window := int(trial.params[name])) < 1:
            continue
        values = trial.intermediate_values or ({} if trial.value is None else {0: trial.value})
        if values and trial.state != TrialState.FAIL:
            objectives.setdefault(window, {}).update({seed: sign * value for seed, value in values.items()})
        elif trial.state.is_finished():
            unsuccessful.add(window)

    failed = unsuccessful - objectives.keys()
    failed |= {window for window, values in objectives.items() if not all(item < math.inf for item in values.values())}
    finite = [value for values in objectives.values() for value in values.values() if math.isfinite(value)] or [0.0]
    margin = 1 + 2 * (max(finite) - min(finite)) + _PENALTY_TOLERANCES * tolerance
    for window, values in objectives.items():
        if -math.inf in values.values():
            objectives[window] = dict.fromkeys(values, min(finite) - margin)
    # A window with a single value has no influence on the seed effects.
    first_seed = min((seed for values in objectives.values() for seed in values), default=0)
    return objectives | {window: {first_seed: max(finite) + margin} for window in failed}, failed


def _build_search_range(name: str, distribution: BaseDistribution) -> SearchRange:
    """Return the range of the distribution's positive values."""
    if not isinstance(distribution, IntDistribution) or distribution.high < 1:
        raise UserError(f"The parameter {name!r} must come from suggest_int, with high >= 1; got {distribution}.")
    low = distribution.low if distribution.low >= 1 else (distribution.low - 1) % distribution.step + 1
    return SearchRange(low, distribution.high, distribution.high, step=distribution.step)


def _validate_options(seeds: int, tolerance: float) -> None:
    if seeds < 1 or not 0 <= tolerance < math.inf:
        raise UserError(f"seeds must be at least 1, and tolerance finite and at least 0; got {seeds} and {tolerance}.")
