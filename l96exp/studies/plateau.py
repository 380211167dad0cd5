"""Window selection from the objective values of many fits.

The *plateau* is the set of windows whose objective is within `tolerance` of the best; its shortest window is
recommended. A window's *effect* is its objective adjusted for seed effects, and its *regret* is its effect minus the
lowest effect.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

WINDOW_PARAMETER = "t_l"  # the name of the window in an Optuna trial

type Objectives = Mapping[int, Mapping[int, float]]  # objective values by window, then by seed

# Heuristics, as multiples of `tolerance`. They bound the number of windows that receive all seeds.
_INCUMBENT_MARGIN = 1 / 5  # a challenger must lead a fully seeded window by more than this
_NEAR_MISS_MARGIN = 1 / 3  # a shorter window that misses the plateau by at most this remains a candidate


@dataclass(frozen=True)
class WindowRecommendation:
    """The result of window selection.

    Attributes:
        best: The window with the lowest effect among those with all seeds.
        recommended: The shortest window on the plateau that has all seeds.
        plateau: The windows on the plateau from `recommended` on, in ascending order.
    """

    best: int
    recommended: int
    plateau: tuple[int, ...]

    def to_metrics(self) -> dict[str, float]:
        """Return the windows under their logged metric names."""
        bounds = {"plateau_low": self.plateau[0], "plateau_high": self.plateau[-1]}
        return {"recommended_t_l": self.recommended, "best_t_l": self.best, **bounds}


def estimate_window_effects(objectives: Objectives) -> dict[int, float]:
    """Fit `objective = window effect + seed effect` by least squares (an incomplete block design).

    Returns:
        The effect of each window, up to a common constant, in ascending order of window.
    """
    windows, seeds = sorted(objectives), sorted({seed for values in objectives.values() for seed in values})
    table = np.array([[objectives[window].get(seed, np.nan) for seed in seeds] for window in windows])
    incidence = np.isfinite(table).astype(float)  # (windows, seeds)
    # The reduced normal equations, with the seed effects eliminated.
    information = np.diag(incidence.sum(axis=1)) - (incidence / incidence.sum(axis=0)) @ incidence.T
    adjusted_totals = np.nansum(table - np.nanmean(table, axis=0), axis=1)
    effects = np.linalg.lstsq(information, adjusted_totals, rcond=1e-10)[0]
    return dict(zip(windows, effects.round(9).tolist()))  # rounding keeps exact ties


def estimate_window_means(values: Objectives) -> dict[int, float]:
    """Return each window's least-squares mean: its effect plus the mean seed effect."""
    effects, residuals = estimate_window_effects(values), dict[int, list[float]]()
    for window, by_seed in values.items():
        for seed, value in by_seed.items():
            residuals.setdefault(seed, []).append(value - effects[window])
    offset = float(np.mean([np.mean(by_window) for by_window in residuals.values()]))
    return {window: round(effect + offset, 6) for window, effect in effects.items()}


def compute_regrets(objectives: Objectives) -> dict[int, float]:
    """Return each window's effect minus the lowest effect, in ascending order of window."""
    effects = estimate_window_effects(objectives)
    return {window: effect - min(effects.values()) for window, effect in effects.items()}


def estimate_standard_error(objectives: Objectives, tolerance: float) -> float:
    """Return the pooled standard error of the mean objective near the best window, capped at `tolerance`."""
    regrets = compute_regrets(objectives)
    variances = [
        np.var(list(values.values()), ddof=1) / len(values)
        for window, values in objectives.items()
        if len(values) > 1 and regrets[window] < tolerance
    ]
    return min(float(np.sqrt(np.mean(variances))), tolerance) if variances else 0.0


def compute_plateau_threshold(
    effects: Mapping[int, float], best: int, tolerance: float, standard_error: float
) -> float:
    """Return the highest effect on the plateau: `tolerance` above the bias-corrected effect of the window `best`.

    The minimum of noisy estimates is biased low. It is replaced by the median over `best` and all longer windows,
    whose inputs contain those of `best`, but raised by at most `standard_error`.
    """
    median = float(np.median([effect for window, effect in effects.items() if window >= best]))
    return min(max(median, effects[best]), effects[best] + standard_error) + tolerance


def select_window(objectives: Objectives, seed_count: int, tolerance: float) -> WindowRecommendation:
    """Select the best and the recommended window.

    Args:
        objectives: At least one objective value.
        seed_count: The seeds that a window needs to be eligible. If none has that many, the highest count applies.
        tolerance: The width of the plateau, in units of the objective.
    """
    required_count, effects = min(seed_count, max(map(len, objectives.values()))), estimate_window_effects(objectives)
    eligible = [window for window in effects if len(objectives[window]) >= required_count]
    best = min(eligible, key=effects.__getitem__)
    threshold = compute_plateau_threshold(effects, best, tolerance, estimate_standard_error(objectives, tolerance))
    plateau = [window for window, effect in effects.items() if effect <= threshold]
    recommended = min(window for window in plateau if window in eligible)
    return WindowRecommendation(best, recommended, tuple(window for window in plateau if window >= recommended))


def find_candidate_windows(objectives: Objectives, seed_count: int, tolerance: float) -> list[int]:
    """Return the windows that could change the selection and have fewer than `seed_count` seeds.

    In order of priority: the best window, the shortest on the plateau, and the next shorter one if it nearly is.
    """
    regrets = compute_regrets(objectives)
    windows = list(regrets)
    incumbents = [
        window
        for window in windows
        if len(objectives[window]) >= seed_count and regrets[window] <= _INCUMBENT_MARGIN * tolerance
    ]
    best = min(incumbents or windows, key=regrets.__getitem__)
    threshold = compute_plateau_threshold(regrets, best, tolerance, estimate_standard_error(objectives, tolerance))
    start = next(index for index, window in enumerate(windows) if regrets[window] <= threshold)
    near_misses = [item for item in windows[:start][-1:] if regrets[item] <= threshold + _NEAR_MISS_MARGIN * tolerance]
    candidates = dict.fromkeys([best, windows[start], *near_misses])
    return [window for window in candidates if len(objectives[window]) < seed_count]
