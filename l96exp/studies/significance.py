"""Hypothesis tests of whether history improves on the baselines that use none: persistence and climatology.

Two tests complement each other. `compare_with_baseline` uses the fitted models, so it detects any dependence, but
only on the validation rows. `run_lag_one_test` detects only linear dependence on the last row, but on all rows
except the test rows.
"""

import enum
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc, ndtri, stdtrit

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset
from l96exp.data.windows import concatenate_segments

# One-sided significance levels. Their sum bounds the probability of a false discovery by 0.05.
_MODEL_TEST_LEVEL, _LAG_ONE_TEST_LEVEL = 0.04, 0.01
_PORTMANTEAU_LAGS, _PORTMANTEAU_LEVEL = 10, 0.01  # heuristics; the level bounds the AR(1) series that fail the test
_CONFIDENCE = 0.95  # of the one-sided bounds on the gain
# Heuristic thresholds of practical significance, as relative reductions of the forecast error.
_MIN_GAIN = 0.01  # a smaller gain does not count, however significant it is
_NEGLIGIBLE_MODEL_GAIN, _NEGLIGIBLE_LAG_ONE_GAIN = 0.05, 0.02  # equivalence margins
_WARM_UP_ROWS = 10  # recursive estimates from fewer rows are not used
_MAX_VALUES = 1_000_000  # bounds the cost of the lag-1 test


class Verdict(enum.StrEnum):
    """The outcome of a test."""

    HELPS = "helps"  # the gain is significant
    NEGLIGIBLE = "negligible"  # the gain is significantly below the equivalence margin
    INCONCLUSIVE = "inconclusive"  # neither: there are too few rows
    HARMS = "harms"  # the forecasts are significantly worse than the baseline's


def run_lag_one_test(dataset: Dataset, lead: int = 1) -> Verdict:
    """Test recursive regressions of each target channel at `lead` on its last value against both baselines.

    Both baselines are nested in that regression, so this is the test of Clark and West (2007), "Approximately normal
    tests for equal predictive accuracy in nested models". It uses the training and validation rows.
    """
    values = _standardize_targets(dataset)
    with np.errstate(divide="ignore", invalid="ignore"):
        is_observed = np.isfinite(values[:-lead] + values[lead:])
        current, following = np.where(is_observed, values[:-lead], 0), np.where(is_observed, values[lead:], 0)
        # Sums over the pairs that are known at each row.
        count, sum_x, sum_y, sum_xx, sum_xy = (
            np.cumsum(np.pad(terms, ((lead, 0), (0, 0)))[:-lead], axis=0)
            for terms in (1.0 * is_observed, current, following, current**2, current * following)
        )
        mean = sum_y / count
        slope = (count * sum_xy - sum_x * sum_y) / (count * sum_xx - sum_x**2)
        forecast = mean + slope * (current - sum_x / count)
    is_scored = is_observed & (count >= _WARM_UP_ROWS * lead) & np.isfinite(forecast)
    errors = np.where(is_scored, following - forecast, 0)
    verdicts = {
        _run_clark_west_test(np.where(is_scored, following - baseline, 0), errors, is_scored, lead)
        for baseline in (current, mean)
    }
    return next(item for item in (Verdict.NEGLIGIBLE, Verdict.INCONCLUSIVE, Verdict.HELPS) if item in verdicts)


def is_first_order(dataset: Dataset) -> bool:
    """Return whether the residuals of an AR(1) model of the target channels pass the test of Ljung and Box (1978)."""
    values = np.nan_to_num(_standardize_targets(dataset))
    residuals = values[1:] - _compute_autocorrelation(values, 1) * values[:-1]
    row_count, lags = len(residuals), range(1, min(_PORTMANTEAU_LAGS, len(residuals) // 2) + 1)
    terms = [np.square(_compute_autocorrelation(residuals, lag)).sum() / (row_count - lag) for lag in lags]
    degrees_of_freedom = max(len(lags) - 1, 1) * values.shape[1]
    return bool(chdtrc(degrees_of_freedom, row_count * (row_count + 2) * sum(terms)) > _PORTMANTEAU_LEVEL)


def compare_with_baseline(errors: Array, baseline_errors: Array | Sequence[float]) -> Verdict:
    """Test whether any window's forecasts are more accurate than a baseline's.

    The statistic is that of Diebold and Mariano (1995) on the log error ratios of blocks of consecutive forecast
    origins. Its maximum over the windows is compared with the sign-flip distribution of that maximum (the max-T
    procedure of Westfall and Young, 1993), which accounts for the selection of the best window.

    Args:
        errors: The mean error of each window in each block, of shape (windows, blocks).
        baseline_errors: The baseline's mean error in each block.
    """
    gains = np.log(np.asarray(baseline_errors) / errors)
    if (block_count := gains.shape[1]) < 2:
        return Verdict.INCONCLUSIVE
    # The self-normalized sum is a monotonic function of the t statistic. Row 0 of the signs is the identity.
    normalized = gains / np.maximum(np.linalg.norm(gains, axis=1, keepdims=True), np.finfo(float).tiny)
    statistics = _enumerate_signs(block_count) @ normalized.T  # (sign patterns, windows)
    p_values = (statistics.max(axis=1, keepdims=True) >= statistics[0] - 1e-12).mean(axis=0)
    relative_gains = 1 - errors.mean(axis=1) / np.mean(baseline_errors)
    if ((p_values <= _MODEL_TEST_LEVEL) & (relative_gains >= _MIN_GAIN)).any():
        return Verdict.HELPS
    best = gains[relative_gains.argmax()]
    upper_bound = best.mean() + stdtrit(block_count - 1, _CONFIDENCE) * best.std(ddof=1) / np.sqrt(block_count)
    if upper_bound < -_MIN_GAIN:
        return Verdict.HARMS
    return Verdict.NEGLIGIBLE if upper_bound < _NEGLIGIBLE_MODEL_GAIN else Verdict.INCONCLUSIVE


def combine_verdicts(model_verdict: Verdict, lag_one_verdict: Verdict | None) -> Verdict:
    """Return HELPS, NEGLIGIBLE or INCONCLUSIVE from the two tests."""
    if model_verdict == Verdict.HARMS:
        return Verdict.NEGLIGIBLE
    verdicts = {model_verdict, lag_one_verdict}
    return next(item for item in (Verdict.HELPS, Verdict.INCONCLUSIVE, Verdict.NEGLIGIBLE) if item in verdicts)


def _standardize_targets(dataset: Dataset) -> Array:
    """Return the last training rows and the validation rows, (rows, targets), with zero mean and unit variance."""
    validation = dataset.validation.slice_rows(dataset.validation.context)
    tail = dataset.training.slice_rows(max(0, len(dataset.training) - _MAX_VALUES // dataset.dimension))
    values = concatenate_segments([tail, validation]).values[:, dataset.targets].astype(float)
    with np.errstate(divide="ignore", invalid="ignore"):
        return (values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0)


def _compute_autocorrelation(values: Array, lag: int) -> Array:
    return (values[lag:] * values[:-lag]).sum(axis=0) / np.maximum(np.square(values).sum(axis=0), np.finfo(float).tiny)


def _run_clark_west_test(baseline_errors: Array, errors: Array, is_scored: Array, lead: int) -> Verdict:
    """Compare errors of shape (rows, channels), which are 0 where `is_scored` is False."""
    if (baseline_loss := np.square(baseline_errors).sum()) == 0:
        return Verdict.NEGLIGIBLE if is_scored.any() else Verdict.INCONCLUSIVE
    # Half of the adjusted loss differential, e1² - e2² + (e1 - e2)². Under the null it is a martingale difference.
    differential = (baseline_errors * (baseline_errors - errors)).sum(axis=1)
    # At a longer lead it is serially correlated, and its sums over batches are nearly independent.
    differential = np.add.reduceat(differential, np.arange(0, len(differential), 2 * lead - 1))
    statistic = differential.sum() / max(float(np.linalg.norm(differential)), np.finfo(float).tiny)
    gain = 1 - np.sqrt(np.square(errors).sum() / baseline_loss)
    if statistic > ndtri(1 - _LAG_ONE_TEST_LEVEL) and gain >= _MIN_GAIN:
        return Verdict.HELPS
    # A correlation r between the baseline's error and its correction reduces that error by the factor sqrt(1 - r²).
    max_correlation = (max(statistic, 0) + ndtri(_CONFIDENCE)) / np.sqrt(is_scored.sum() / lead)
    is_negligible = max_correlation**2 < 1 - (1 - _NEGLIGIBLE_LAG_ONE_GAIN) ** 2
    return Verdict.NEGLIGIBLE if is_negligible else Verdict.INCONCLUSIVE


@functools.cache
def _enumerate_signs(count: int) -> Array:
    return np.array(list(itertools.product((1.0, -1.0), repeat=count)))
