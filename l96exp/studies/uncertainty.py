"""A bootstrap interval for the window that an independent repeat of a search would recommend.

All seeds are scored on the same validation rows, so their spread understates the uncertainty. The forecast origins
are therefore resampled too, in blocks, because forecasts from neighbouring origins overlap.
"""

import math
from collections.abc import Mapping

import numpy as np

from l96exp.arrays import Array
from l96exp.evaluation.objective import FORECAST, Objective
from l96exp.studies.plateau import Objectives, compute_plateau_threshold, compute_regrets, estimate_standard_error

_RESAMPLE_COUNT = 400  # leaves 20 resamples in each 5% tail
_NEAR_BEST_TOLERANCES = 5  # bounds the regret of the windows from which the residual variance is estimated
# The difference of two independent estimates has √2 times the standard deviation of one, and a bootstrap of a few
# dependent blocks underestimates that. In benchmarks/search_reliability.py, 1.6 covers 82% of the repeats, and 2 89%.
_REPEAT_FACTOR = 2.0


def resample_objective(objective: Objective, metrics: Mapping[str, float], blocks: Mapping[str, list[float]]) -> Array:
    """Return the change in one fit's objective in each resample of its blocks. All fits get the same resamples."""
    count = len(blocks["model"])
    indices = np.vstack([np.arange(count), np.random.default_rng(0).integers(count, size=(_RESAMPLE_COUNT, count))])
    means = {name: np.take(values, indices).mean(axis=1) for name, values in blocks.items()}
    resampled = {"ranking_error": means["model"], "forecast_error": means["model"]}
    if "error" in means:
        resampled["gain"] = 1 - means["error"] / means["baseline_error"]
    if "ranking_valid_steps" in means:
        resampled["ranking_valid_steps"] = means["ranking_valid_steps"]
    terms = objective.weights[FORECAST] * objective.compute_forecast_term({**metrics, **resampled})
    return terms[1:] - terms[0]


def compute_recommendation_interval(
    objectives: Objectives, deviations: Mapping[int, Array], tolerance: float
) -> tuple[int, int]:
    """Return a 90% prediction interval for the recommended window of an independent search.

    Args:
        objectives: The objective values of the fits.
        deviations: By window, the mean of `resample_objective` over its fits. Windows may be absent.
        tolerance: The width of the plateau.

    Returns:
        The ends of the interval. A repeat tries other windows, so the lower end is interpolated between those tried.
    """
    rng, regrets = np.random.default_rng(1), compute_regrets(objectives)
    windows, seed_counts = np.array(list(regrets)), [len(objectives[window]) for window in regrets]
    residual_std = _estimate_residual_std(objectives, regrets, tolerance) / np.sqrt(seed_counts)
    noise = residual_std * rng.normal(size=(_RESAMPLE_COUNT, len(windows)))
    if deviations:
        median_deviation = np.median(list(deviations.values()), axis=0)
        noise += np.column_stack([deviations.get(window, median_deviation) for window in regrets])
    resamples = np.array(list(regrets.values())) + _REPEAT_FACTOR * noise
    standard_error = estimate_standard_error(objectives, tolerance)
    thresholds = [
        compute_plateau_threshold(dict(zip(regrets, row)), int(windows[row.argmin()]), tolerance, standard_error)
        for row in resamples
    ]
    excess, rows = resamples - np.array(thresholds)[:, None], np.arange(_RESAMPLE_COUNT)
    inside = (excess <= 0).argmax(axis=1)
    outside = np.maximum(inside - 1, 0)
    drop = np.where(inside > 0, excess[rows, outside] - excess[rows, inside], np.inf)
    crossings = windows[outside] * (windows[inside] / windows[outside]) ** (excess[rows, outside] / drop)
    low = math.ceil(round(np.quantile(crossings, 0.05, method="nearest"), 6))
    return low, int(np.quantile(windows[inside], 0.95, method="nearest"))


def _estimate_residual_std(objectives: Objectives, regrets: Mapping[int, float], tolerance: float) -> float:
    """Return the residual standard deviation of a two-way ANOVA over the repeated windows near the best."""
    near_best = (objectives[window] for window in regrets if regrets[window] < _NEAR_BEST_TOLERANCES * tolerance)
    if len(repeated := [values for values in near_best if len(values) > 1]) < 2:
        return 0.0
    if len(seeds := sorted(set.intersection(*map(set, repeated)))) < 2:
        return 0.0
    table = np.array([[values[seed] for seed in seeds] for values in repeated])
    residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    return float(np.sqrt(np.square(residuals).sum() / (len(repeated) - 1) / (len(seeds) - 1)))
