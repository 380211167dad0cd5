"""The configuration of a window search at one sparsity."""

import bisect
import math
from dataclasses import dataclass, replace
from typing import Any

from l96exp.data.dataset import Dataset
from l96exp.data.lag_selection import find_long_lags
from l96exp.errors import UserError
from l96exp.evaluation.evaluator import resolve_leads
from l96exp.experiments.config import ExperimentConfig, compute_json_digest
from l96exp.fitting import build_reference_task, get_window_range, require_window
from l96exp.models.base import Model
from l96exp.parameters.base import MAX_SEED
from l96exp.parameters.groups import MAX_WINDOW, SearchParams
from l96exp.studies.names import build_study_identity, format_default_search_name, format_study_name
from l96exp.studies.proposals import SHARED_FIT_MIN_IMPROVEMENT, SearchRange

_SEED_STRIDE = 100_003  # exceeds the maximum of `trials`, so searches with different seeds share no fit
# Heuristics for the initial grid and the use of a budget.
_HINT_HEADROOM = 1.3  # the grid extends to this multiple of the longest hint, so that the hint is an inner point
_HINT_MERGE_DISTANCE = 2  # a selected lag this close to a seasonal period is no separate hint
_FITS_PER_GRID_POINT = 3  # the grid uses at most a third of a budget
_MIN_COMPARED_WINDOWS = 3  # a small budget reduces the seeds until this many windows can have them all
_MAX_FULLY_SEEDED_WINDOWS = 10  # a large budget adds seeds so that it cannot cover more windows than this


@dataclass(frozen=True)
class SearchConfig:
    """The inputs of a `WindowSearch`. Build it with `from_experiment`.

    Attributes:
        name: The name of the search, which all its sparsities share.
        family: The name that the user gave, which all searches from one parameter grid share.
        experiment: The data, the model, the base seed and the metrics.
        options: The search parameters.
        search_range: The windows to consider.
        seed_count: The seeds that a window needs to be recommended.
        dimension: The number of observed channels.
        version: A digest of the code versions and the data.
        lead: If set, the ranking uses only the error at this lead.
        min_valid_steps: The valid steps that `required_t_l` must reach, if it is requested.
        preset: The preset that the parameters came from, which reports state.
    """

    name: str
    family: str
    experiment: ExperimentConfig
    options: SearchParams
    search_range: SearchRange
    seed_count: int
    dimension: int
    version: str
    lead: int | None = None
    min_valid_steps: int | None = None
    preset: str = "default"

    @classmethod
    def from_experiment(
        cls,
        experiment: ExperimentConfig,
        options: SearchParams,
        name: str | None = None,
        family: str | None = None,
        lead: int | None = None,
        min_valid_steps: int | None = None,
    ) -> SearchConfig:
        """Derive the search range from the model and the data. By default, `name` is a digest of the settings.

        Raises:
            UserError: If the data or the model do not allow the requested windows, lead or valid time.
        """
        dataset = experiment.source.load_evaluation_splits()
        experiment = _extend_scored_leads(experiment, dataset, lead) if lead else experiment
        evaluator = experiment.evaluation.build_evaluator(dataset, "validation")
        if min_valid_steps and min_valid_steps > evaluator.horizon:
            raise UserError(
                f"min_valid_steps must be at most {evaluator.horizon}, the longest forecast that these validation "
                f"data can score; got {min_valid_steps}. Lower it, or give more data."
            )
        leads = evaluator.leads
        search_range = _compute_search_range(dataset, experiment.model, leads, options.t_l_min, options.t_l_max)
        seed_count = compute_seed_count(options.trials, options.seeds, search_range.high - search_range.low + 1)
        if options.trials:
            grid_size = max(min(_MIN_COMPARED_WINDOWS, options.trials), options.trials // _FITS_PER_GRID_POINT)
            search_range = replace(search_range, max_grid_size=grid_size)
        name = name or format_default_search_name(experiment, build_study_identity(experiment, options.tune, lead))
        version = compute_json_digest({"code": experiment.compute_code_version(), "data": dataset.compute_digest()})
        return cls(
            name,
            family or name,
            experiment,
            options,
            search_range,
            seed_count,
            dataset.dimension,
            version,
            lead,
            min_valid_steps,
        )

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that all fits of the search share."""
        return build_study_identity(self.experiment, self.options.tune, self.lead)

    @property
    def s(self) -> int:
        """The sparsity."""
        return self.experiment.source.parameters["s"]

    @property
    def study_name(self) -> str:
        """The name of the Optuna study."""
        return format_study_name(self.name, self.s)

    @property
    def allowed_windows(self) -> range:
        """The windows from `t_l_min` to `t_l_max`."""
        return range(self.options.t_l_min or 1, (self.options.t_l_max or MAX_WINDOW) + 1)

    @property
    def is_paired(self) -> bool:
        """Whether every window is scored with every seed, which is cheap if the windows share one fit per seed."""
        return self.experiment.model.fit_ignores_window and self.options.trials is None

    def get_seed(self, seed_index: int) -> int:
        """Return the random seed of each window's fit number `seed_index`."""
        return (self.experiment.seed * _SEED_STRIDE + seed_index) % MAX_SEED

    def get_seed_index(self, seed: int) -> int:
        """Invert `get_seed`."""
        return (seed - self.get_seed(0)) % MAX_SEED


def compute_seed_count(budget: int | None, requested_seeds: int, window_count: int) -> int:
    """Return the seeds per window that a budget of fits affords in a range of `window_count` windows."""
    if budget is None:
        return requested_seeds
    affordable = min(requested_seeds, budget // min(_MIN_COMPARED_WINDOWS, window_count))
    return max(affordable, math.ceil(budget / window_count), budget // _MAX_FULLY_SEEDED_WINDOWS)


def _extend_scored_leads(experiment: ExperimentConfig, dataset: Dataset, lead: int) -> ExperimentConfig:
    """Return the experiment with `leads` raised to `lead`, if its default does not cover that lead."""
    scoring = experiment.evaluation.scoring
    if lead <= resolve_leads(dataset, scoring):
        return experiment
    if scoring.leads:
        raise UserError(f"lead must be at most leads; got {lead} and {scoring.leads}. Leave leads out.")
    scoring = scoring.model_copy(update={"leads": lead})
    try:
        resolve_leads(dataset, scoring)
    except UserError as error:
        raise UserError(f"lead={lead} is too long for these data, because it sets leads: {error}") from None
    return replace(experiment, evaluation=replace(experiment.evaluation, scoring=scoring))


def _compute_search_range(
    dataset: Dataset, model: Model, leads: int, t_l_min: int | None, t_l_max: int | None
) -> SearchRange:
    """Return the model's default range, extended to seasonal periods and selected lags, within the user's bounds."""
    if t_l_min and t_l_max and t_l_min > t_l_max:
        raise UserError(f"t_l_min must be at most t_l_max; got {t_l_min} and {t_l_max}. Swap them.")
    task, default_range = build_reference_task(dataset, leads), get_window_range(dataset, model, leads)
    require_window(dataset, requested_window := t_l_max or t_l_min or 1)
    model.require_suitable(replace(task, window=requested_window))

    def is_rejected(window: int) -> bool:
        try:
            model.require_suitable(replace(task, window=window))
        except UserError:
            return True
        return False

    max_feasible = bisect.bisect(range(1, dataset.longest_window + 1), False, key=is_rejected)
    # On a ring, a site's distant past acts through its neighbours, which the default ranges account for.
    lags = [] if dataset.ring else find_long_lags(task.train, max_feasible)
    lags = [lag for lag in lags if all(abs(lag - period) > _HINT_MERGE_DISTANCE for period in dataset.cycles)]
    hints = sorted({*dataset.cycles, *lags})
    low = t_l_min or min(default_range.shortest, t_l_max or default_range.shortest)
    extended = max([default_range.longest, *(round(_HINT_HEADROOM * hint) for hint in hints)])
    high = t_l_max or max(low, min(max_feasible, extended))
    search_range = SearchRange(low, high, t_l_max or max_feasible, tuple(hints), max_feasible)
    return (
        replace(search_range, min_improvement_in_tolerances=SHARED_FIT_MIN_IMPROVEMENT)
        if model.fit_ignores_window
        else search_range
    )
