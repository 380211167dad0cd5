"""Joint tuning of model parameters and the window with Optuna's TPE sampler."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from l96exp.errors import UserError
from l96exp.parameters.base import parse_literal
from l96exp.studies.plateau import WINDOW_PARAMETER
from l96exp.studies.proposals import SearchRange
from l96exp.studies.scheduler import resume_unfinished_trials

type SearchSpace = dict[str, BaseDistribution]
type Candidate = tuple[int, dict[str, Any]]  # a window, and the values of the tuned parameters

# Heuristics that bound the cost of tuning. The batch size is fixed so that results do not depend on the workers.
_BATCH_SIZE = 4
_RANDOM_TRIALS = 2 * _BATCH_SIZE  # before TPE starts
_DEFAULT_TRIALS_PER_PARAMETER = 2 * _BATCH_SIZE
_LOG_SCALE_RATIO = 8  # a positive range whose ends differ by at least this factor is sampled log-uniformly


def parse_search_space(tune: str) -> SearchSpace:
    """Parse the parameter `tune`, such as `width:32..256,prior:none|energy`.

    Raises:
        UserError: If an item is neither `name:low..high` nor `name:a|b`.
    """
    space: SearchSpace = {}
    for item in tune.split(","):
        match = re.fullmatch(r"\s*(\w+)\s*[:=](?:(.+?)\.\.(.+)|(.+\|.+))", item)
        if match and match[4]:
            space[match[1]] = CategoricalDistribution([parse_literal(choice) for choice in match[4].split("|")])
            continue
        low, high = (parse_literal(match[2]), parse_literal(match[3])) if match else (None, None)
        if not (match and isinstance(low, int | float) and isinstance(high, int | float) and low < high):
            raise UserError(f"tune must list name:low..high or name:a|b, such as width:32..256; got {item!r}.")
        distribution_class: Any = IntDistribution if isinstance(low + high, int) else FloatDistribution
        space[match[1]] = distribution_class(low, high, log=0 < _LOG_SCALE_RATIO * low <= high)
    return space


def list_extreme_values(distribution: Any) -> tuple[Any, ...]:
    """Return the choices of a categorical distribution, or the ends of a numeric one."""
    is_categorical = isinstance(distribution, CategoricalDistribution)
    return tuple(distribution.choices) if is_categorical else (distribution.low, distribution.high)


def generate_tuning_batches(
    study: optuna.Study,
    space: SearchSpace,
    search_range: SearchRange,
    trial_count: int | None,
    get_objective: Callable[[Candidate], float | None],
) -> Iterator[list[Candidate]]:
    """Yield batches of candidates to fit. Each batch must be fitted before the next one is requested.

    Args:
        study: The tuning study. The caller holds its lock.
        space: The distributions of the tuned parameters.
        search_range: The windows to sample.
        trial_count: The total number of trials; by default it grows with the number of parameters.
        get_objective: Returns a candidate's objective, or None if it has not been fitted.
    """
    trial_count = trial_count or _BATCH_SIZE + _DEFAULT_TRIALS_PER_PARAMETER * len(space)
    joint_space = space | {WINDOW_PARAMETER: IntDistribution(search_range.low, search_range.high, log=True)}
    resumed = resume_unfinished_trials(study)
    while (complete_count := len(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]))) < trial_count:
        trials = []
        for number in range(complete_count, min(trial_count, (complete_count // _BATCH_SIZE + 1) * _BATCH_SIZE)):
            # One seed per trial makes a resumed study continue like an uninterrupted one.
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=number)
            trials.append(resumed.pop(0) if resumed else study.ask(joint_space))
        candidates = [
            (trial.params[WINDOW_PARAMETER], {name: trial.params[name] for name in space}) for trial in trials
        ]
        yield list(
            {repr(candidate): candidate for candidate in candidates if get_objective(candidate) is None}.values()
        )
        for trial, candidate in zip(trials, candidates):
            study.tell(trial, get_objective(candidate))
