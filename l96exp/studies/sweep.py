"""The scores of a search's fits and the conclusions from them, for a running search and for a stored one."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.evaluation.objective import FORECAST, Objective
from l96exp.experiments.limit_result import parse_limit_metrics
from l96exp.parameters.groups import Weights
from l96exp.studies.plateau import (
    Objectives,
    WindowRecommendation,
    compute_regrets,
    estimate_window_means,
    find_candidate_windows,
    select_window,
)
from l96exp.studies.proposals import DISCONTINUITY_TOLERANCES, RESOLUTION_RATIO, TIE_TOLERANCES, is_still_improving
from l96exp.studies.significance import Verdict, combine_verdicts, compare_with_baseline
from l96exp.studies.uncertainty import compute_recommendation_interval, resample_objective

OPTIMAL_PREFIXES = ("optimal_valid_", "optimal_t_l_")  # of the optimal filter's metrics
_NO_RECOMMENDATION = {
    Verdict.NEGLIGIBLE: "This history does not help: no window reduces the error of persistence or climatology by "
    "a relevant amount, so none is recommended.",
    Verdict.INCONCLUSIVE: "There are too few rows to tell whether history helps: no window is significantly better "
    "than persistence and climatology, but a relevant gain cannot be excluded. Give a longer series.",
}
_MAX_REGRET_IN_TOLERANCES = 6  # a heuristic: bounds the regret that a non-significant test can excuse
_MAX_UNTRIED_RATIO = RESOLUTION_RATIO**3  # a wider untried interval below the recommended window is reported


@dataclass(frozen=True)
class FitRecord:
    """The validation scores of one window with one seed.

    Attributes:
        t_l: The window.
        seed: The random seed.
        metrics: The scores.
        run_id: The MLflow run, if the search is tracked.
        blocks: As `Scores.blocks`. It is empty if the stored run has none.
        tuned: The values of the parameters that `tune` names.
        by_lead: As `Scores.by_lead`. It is empty if the stored run has none.
    """

    t_l: int
    seed: int
    metrics: Mapping[str, float]
    run_id: str | None = None
    blocks: Mapping[str, list[float]] = field(default_factory=dict)
    tuned: Mapping[str, Any] = field(default_factory=dict)
    by_lead: Mapping[str, list[float]] = field(default_factory=dict)


class SweepSettings(Weights):
    """How the fits at one sparsity are ranked. The field names are the keys of a stored tag."""

    s: int
    t_l_min: int
    t_l_max: int
    seeds: int
    tolerance: float
    own_weights: dict[str, float] = {}  # of the custom metrics
    has_ranking_errors: bool = False  # as in `Objective`
    has_gains: bool = False  # as in `Objective`
    lead: int | None = None
    min_valid_steps: int | None = None
    preset: str = "default"
    is_first_order: bool = True  # the result of `significance.is_first_order`
    tuned: dict[str, Any] = {}  # only fits with these parameter values are ranked

    @property
    def objective(self) -> Objective:
        """The objective that the search minimized."""
        objective = Objective.from_weights(self, self.own_weights)
        return replace(objective, has_ranking_errors=self.has_ranking_errors, has_gains=self.has_gains)


@dataclass
class Sweep:
    """The fits at one sparsity. The arguments `objective` and `tolerance` default to those of the search.

    Attributes:
        settings: How the fits are ranked.
        dimension: The number of observed channels.
        trials: All fits, including those outside the current range.
        limit: The minimum, median and maximum of the information limit, by noise level.
        test: The test metrics of the recommended fit.
        histogram: That fit's long-run histogram of the first channel.
        lag_one_test: The result of `run_lag_one_test`, if it is known.
        optimal: The optimal filter's metrics, at the lowest noise level of `limit`.
    """

    settings: SweepSettings
    dimension: int
    trials: list[FitRecord]
    limit: dict[float, tuple[float, float, float]] = field(default_factory=dict)
    test: dict[str, float] = field(default_factory=dict)
    histogram: pd.DataFrame | None = None
    lag_one_test: Verdict | None = None
    optimal: dict[str, float] = field(default_factory=dict)

    def set_limits(self, metrics: Mapping[str, float]) -> None:
        """Set `limit` and `optimal` from metrics that include the output of `build_limit_metrics`."""
        self.limit = parse_limit_metrics(metrics)
        self.optimal = {name: value for name, value in metrics.items() if name.startswith(OPTIMAL_PREFIXES)}

    def in_range(self) -> list[FitRecord]:
        """Return the fits that are ranked: those in the window range, with the tuned parameter values."""
        windows = range(self.settings.t_l_min, self.settings.t_l_max + 1)
        return [fit for fit in self.trials if fit.t_l in windows and fit.tuned == self.settings.tuned]

    def get_valid_fits(self) -> list[FitRecord]:
        """Return the ranked fits that did not diverge."""
        return [fit for fit in self.in_range() if not fit.metrics["diverged"]]

    def compute_objectives(self, objective: Objective | None = None) -> Objectives:
        """Return the objective value of each ranked fit."""
        values: dict[int, dict[int, float]] = {}
        objective = objective or self.settings.objective
        for fit in sorted(self.in_range(), key=lambda fit: (fit.t_l, fit.seed)):
            values.setdefault(fit.t_l, {})[fit.seed] = objective(fit.metrics)
        return values

    def compute_valid_objectives(self, objective: Objective | None = None) -> Objectives:
        """Return the objective values of the windows that have a fit that did not diverge."""
        valid_windows = {fit.t_l for fit in self.get_valid_fits()}
        return {
            window: values for window, values in self.compute_objectives(objective).items() if window in valid_windows
        }

    def select_plateau(
        self, objective: Objective | None = None, tolerance: float | None = None
    ) -> WindowRecommendation | None:
        """Select a window, whether or not history helps. Return None if there is no fit that did not diverge."""
        tolerance = self.settings.tolerance if tolerance is None else tolerance
        if not (objectives := self.compute_valid_objectives(objective)):
            return None
        selection, shortest = select_window(objectives, self.settings.seeds, tolerance), min(objectives)
        if selection.recommended > shortest and self._is_shortest_sufficient(objective, selection.best, tolerance):
            return WindowRecommendation(selection.best, shortest, (shortest, *selection.plateau))
        return self._skip_unresolved_windows(selection, objective or self.settings.objective, tolerance)

    def recommend_window(
        self, objective: Objective | None = None, tolerance: float | None = None
    ) -> WindowRecommendation | None:
        """Return the selected window if history helps, and otherwise None."""
        return self.select_plateau(objective, tolerance) if self.test_history() == Verdict.HELPS else None

    def test_history(self) -> Verdict:
        """Test whether history helps. Fits that were stored without block errors cannot be tested, and pass."""
        if not (errors := self._compute_block_errors()):
            return Verdict.HELPS
        verdict = compare_with_baseline(np.array(list(errors.values())), self._get_baseline_blocks())
        return combine_verdicts(verdict, self.lag_one_test)

    def compute_valid_steps(self) -> dict[int, float]:
        """Return each window's mean valid steps, adjusted for seed effects; none if a fit was stored without them."""
        if any("valid_steps" not in fit.metrics for fit in self.get_valid_fits()):
            return {}
        values: dict[int, dict[int, float]] = {}
        for fit in self.in_range():
            if "valid_steps" in fit.metrics:
                values.setdefault(fit.t_l, {})[fit.seed] = fit.metrics["valid_steps"]
        return estimate_window_means(values) if values else {}

    def compute_valid_step_blocks(self) -> dict[int, Array]:
        """Return each window's valid steps by block of origins, shifted so that their mean is `compute_valid_steps`."""
        blocks = self._average_by_window("valid_steps", lambda fit: np.array(fit.blocks["valid_steps"]))
        means = self.compute_valid_steps()
        return {window: blocks[window] - blocks[window].mean() + means[window] for window in sorted(blocks)}

    def find_required_window(self, min_valid_steps: float) -> int | None:
        """Return the shortest tried window whose mean valid steps reach `min_valid_steps`, or None."""
        return next((window for window, steps in self.compute_valid_steps().items() if steps >= min_valid_steps), None)

    def find_recommended_fit(self) -> FitRecord | None:
        """Return the best fit of the selected window that did not diverge."""
        plateau, objective = self.select_plateau(), self.settings.objective
        fits = (fit for fit in self.get_valid_fits() if plateau and fit.t_l == plateau.recommended)
        return min(fits, key=lambda fit: (objective(fit.metrics), fit.seed), default=None)

    def compute_valid_time_metrics(self) -> dict[str, float]:
        """Return `required_t_l` if a window reaches `min_valid_steps`, and the tested model's `optimal_share`."""
        metrics: dict[str, float] = {}
        if self.settings.min_valid_steps and (required := self.find_required_window(self.settings.min_valid_steps)):
            metrics["required_t_l"] = required
        if "valid_steps" in self.test and self.optimal.get("optimal_valid_steps"):
            metrics["optimal_share"] = self.test["valid_steps"] / self.optimal["optimal_valid_steps"]
        return metrics

    def compute_metrics(self) -> dict[str, float]:
        """Return the recommendation with its 90% interval, and the valid time metrics, by logged name."""
        metrics = self.compute_valid_time_metrics()
        if (choice := self.recommend_window()) is None:
            return {"history_helps": 0.0} | metrics if self.select_plateau() else {}
        return choice.to_metrics() | self.compute_interval() | {"history_helps": 1.0} | metrics

    def compute_interval(self, objective: Objective | None = None, tolerance: float | None = None) -> dict[str, float]:
        """Return `recommended_t_l_low` and `_high`: the 90% interval for a repeat's window. It needs a plateau."""
        ranking, choice = objective or self.settings.objective, self.select_plateau(objective, tolerance)
        assert choice
        deviations = self._average_by_window("model", lambda fit: resample_objective(ranking, fit.metrics, fit.blocks))
        low, high = compute_recommendation_interval(
            self.compute_valid_objectives(objective),
            deviations,
            self.settings.tolerance if tolerance is None else tolerance,
        )
        low, high = min(low, choice.recommended), max(high, choice.recommended)
        return {"recommended_t_l_low": low, "recommended_t_l_high": high}

    def table(self) -> pd.DataFrame:
        """Return a row for each window, with its number of seeds and the means of its objective and metrics."""
        objectives, choice = self.compute_objectives(), self.recommend_window()
        rows = [{"t_l": fit.t_l, **fit.metrics, "objective": objectives[fit.t_l][fit.seed]} for fit in self.in_range()]
        groups = pd.DataFrame(rows).groupby("t_l")
        table = groups.mean().assign(seeds=groups.size(), objective_se=groups["objective"].sem()).reset_index()
        return table.assign(on_plateau=table["t_l"].isin(choice.plateau if choice else ()))

    def describe_selection(self) -> str:
        """Return the reason for the recommended window, or for the lack of one."""
        if self.select_plateau() is None:
            return "Every fit diverged or failed to converge." if self.in_range() else "No fit has finished."
        if (choice := self.recommend_window()) is None:
            return _NO_RECOMMENDATION[self.test_history()]
        plain = select_window(self.compute_valid_objectives(), self.settings.seeds, self.settings.tolerance)
        if choice.recommended > plain.recommended:
            return (
                f"The validation objective is lowest at t_l = {choice.best}. At t_l = {plain.recommended} it is within "
                f"the tolerance, but the standard error of that difference is not, so {choice.recommended} is "
                "recommended. More validation data may allow a shorter window."
            )
        if choice.recommended < plain.recommended:
            return (
                f"The validation objective is lowest at t_l = {choice.best}, but no window forecasts significantly "
                f"better than the shortest, {choice.recommended}, which is therefore recommended."
            )
        return (
            f"The recommended window, {choice.recommended}, is the shortest with all its seeds whose validation "
            f"objective is within the tolerance ({self.settings.tolerance:g}, plus at most one standard error) of the "
            f"lowest, which is at t_l = {choice.best}."
        )

    def describe_missing_fits(self) -> list[str]:
        """Return a sentence for each lack of fits that makes the recommendation provisional."""
        if (choice := self.recommend_window()) is None:
            return []
        objectives, settings, tried = self.compute_valid_objectives(), self.settings, self.compute_objectives().keys()
        start = min(choice.recommended, select_window(objectives, settings.seeds, settings.tolerance).recommended)
        shorter = max((window for window in tried if window < start), default=settings.t_l_min - 1)
        sentences = []
        if (count := len(objectives[choice.best])) < max(settings.seeds, 2):
            sentences.append(
                f"Too few fits: the best window has {count} seed{'s' * (count > 1)}. Raise trials or seeds."
            )
        elif candidates := find_candidate_windows(objectives, settings.seeds, settings.tolerance):
            sentences.append(f"Too few fits: t_l = {', '.join(map(str, candidates))} may be as good. Raise trials.")
        elif start > max(shorter + 1, _MAX_UNTRIED_RATIO * shorter):
            sentences.append(f"Too few fits: no window between {shorter} and {start} was tried. Raise trials.")
        if max(tried) < settings.t_l_max:
            sentences.append("Part of the range is untried, because the trials are spent. Raise trials.")
        return sentences

    def list_warnings(self) -> list[str]:
        """Return the limitations of the recommendation, or the reason why there is none."""
        if (choice := self.recommend_window()) is None:
            return [self.describe_selection()]
        low, high, sentences = self.settings.t_l_min, self.settings.t_l_max, self.describe_missing_fits()
        regrets = compute_regrets(self.compute_valid_objectives())
        if max(regrets) == high > low and is_still_improving(regrets, TIE_TOLERANCES * self.settings.tolerance):
            sentences.append(
                f"The objective still improves at the edge of the range, {high}. Raise t_l_max, or give more data."
            )
        if self.settings.min_valid_steps and not self.compute_valid_steps():
            sentences.append("min_valid_steps needs valid times, which these stored fits lack. Give a new study name.")
        if choice.recommended == low > 1:
            sentences.append(f"The recommendation is at the edge of the range, {low}. Lower t_l_min.")
        if "floor_acf_error" not in self.in_range()[0].metrics and not self.settings.lead:
            sentences.append(
                "Ranked by forecast error alone: the series is too short or drifts too much for long-run statistics."
            )
        return sentences

    def _skip_unresolved_windows(
        self, selection: WindowRecommendation, objective: Objective, tolerance: float
    ) -> WindowRecommendation:
        """Start the plateau at the first eligible window whose regret has a standard error within `tolerance`.

        A shorter one may be on the plateau by chance. A plateau that starts at a discontinuity is kept as it is.
        """
        objectives, best = self.compute_valid_objectives(objective), selection.best
        regrets = compute_regrets(objectives)
        previous = max((window for window in regrets if window < selection.recommended), default=None)
        if not previous or regrets[previous] - regrets[selection.recommended] > DISCONTINUITY_TOLERANCES * tolerance:
            return selection

        @functools.cache
        def resample(window: int) -> Array:
            fits = (fit for fit in self.get_valid_fits() if fit.t_l == window and "error" in fit.blocks)
            deviations = [resample_objective(objective, fit.metrics, fit.blocks) for fit in fits]
            return np.mean(deviations, axis=0) if deviations else np.zeros(1)

        seed_count = min(self.settings.seeds, len(objectives[best]))
        eligible = (window for window in selection.plateau if len(objectives[window]) >= seed_count)
        start = next((window for window in eligible if np.std(resample(window) - resample(best)) <= tolerance), best)
        return WindowRecommendation(best, start, tuple(window for window in selection.plateau if window >= start))

    def _is_shortest_sufficient(self, objective: Objective | None, best: int, tolerance: float) -> bool:
        """Return whether the series is consistent with AR(1), and the shortest window's regret is not significant."""
        errors, objective = self._compute_block_errors(), objective or self.settings.objective
        regrets = compute_regrets(self.compute_valid_objectives(objective))
        shortest = min(regrets)
        is_ar1 = self.lag_one_test == Verdict.HELPS and self.settings.is_first_order
        if not is_ar1 or not errors.keys() >= {shortest, best}:
            return False
        forecast_regrets = compute_regrets(self.compute_valid_objectives(objective.select_terms([FORECAST])))
        regret, forecast_regret = (values[shortest] - values[best] for values in (regrets, forecast_regrets))
        return (
            regret <= _MAX_REGRET_IN_TOLERANCES * tolerance
            and regret - forecast_regret <= tolerance
            and compare_with_baseline(np.array(list(errors.values())), errors[shortest]) != Verdict.HELPS
        )

    def _get_baseline_blocks(self) -> Array:
        return np.array(next(fit.blocks["without_history"] for fit in self.get_valid_fits() if fit.blocks))

    def _compute_block_errors(self) -> dict[int, Array]:
        """Return each window's ranking error by block, rescaled to one fit's baseline: seeds can differ in origins."""
        return self._average_by_window(
            "model",
            lambda fit: np.divide(fit.blocks["model"], fit.blocks["without_history"]) * self._get_baseline_blocks(),
        )

    def _average_by_window(self, block_name: str, compute: Callable[[FitRecord], Array]) -> dict[int, Array]:
        """Return the mean of `compute` over each window's fits that have these blocks and did not diverge."""
        values: dict[int, list[Array]] = {}
        for fit in self.get_valid_fits():
            if block_name in fit.blocks:
                values.setdefault(fit.t_l, []).append(compute(fit))
        return {window: np.mean(by_seed, axis=0) for window, by_seed in values.items()}


@dataclass(frozen=True)
class StudyResult:
    """A stored search.

    Attributes:
        name: The name of the search.
        identity: The settings that its fits share.
        sweeps: The fits at each sparsity, in ascending order of sparsity.
        finished: Whether the search ran to its end.
    """

    name: str
    identity: Mapping[str, Any]
    sweeps: list[Sweep]
    finished: bool

    def curve(self, objective: Objective | None = None, tolerance: float | None = None) -> pd.DataFrame:
        """Return a row for each sparsity that has a recommended window, optionally under another ranking."""
        rows = [
            {"s": sweep.settings.s, "dimension": sweep.dimension, **choice.to_metrics(), "fits": len(sweep.trials)}
            for sweep in self.sweeps
            if (choice := sweep.recommend_window(objective, tolerance))
        ]
        columns = ["s", "dimension", "recommended_t_l", "best_t_l", "plateau_low", "plateau_high", "fits"]
        return pd.DataFrame(rows, columns=columns)
