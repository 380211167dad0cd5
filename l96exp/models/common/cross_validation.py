"""Blocked cross-validation, by which models select their hyperparameters.

A short validation segment holds too few forecast origins, so contiguous blocks of the training segment serve as folds
too. Each is forecast by a copy of the candidate that was fitted without it.
"""

import functools
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.windows import Segment
from l96exp.errors import UserError
from l96exp.models.base import Task, compute_forecast_errors

NO_FOLDS = np.empty((0, 2), int)  # the excluded ranges of a fit to all the data
_MAX_VALUES = 4_000_000  # bounds the histories and futures to 32 MB, if that leaves MIN_SCORED_FORECASTS
MIN_SCORED_FORECASTS = 64  # origins * targets; the mean error then has a standard error of about 10%
_ERROR_FLOOR = 1e-9  # keeps logarithms finite; far below float32's rounding error
# The geometric mean error averages over these fractions of the horizon, so that short and long leads count alike.
_HORIZON_DIVISORS = np.array([9, 3, 1])
_GEOMETRIC_WEIGHT = 0.75  # heuristic: the remainder keeps rare large errors at the scored leads from being ignored


@dataclass(frozen=True)
class Folds:
    """The same number of forecast origins in each of several folds. Folds of the validation segment come last."""

    histories: Array  # (folds, origins, window, channels)
    truth: Array  # (folds, origins, horizon, channels); NaN where the truth is missing
    excluded_ranges: Array  # (folds, 2): the half-open range of training origins that each fold's fit must exclude
    targets: Array  # the indices of the scored channels
    leads: int  # the number of scored leads
    training_rows: int

    @classmethod
    def from_task(cls, task: Task, window: int, horizon: int, folds: int, starts: int, use_held_out: bool) -> Folds:
        """Split a task into folds.

        Args:
            task: The data.
            window: The number of history rows per origin.
            horizon: The number of future rows per origin.
            folds: The number of folds in the training segment; may be 0 with `use_held_out`.
            starts: The approximate total number of origins.
            use_held_out: Add folds from the validation segment. False in a refit, which trains on that segment.

        Raises:
            UserError: No origin has `window` rows of history.
        """
        training_origins = _find_origins(task.training_segment, window, horizon)
        blocks = np.array_split(training_origins, min(folds, len(training_origins))) if folds else []
        sources = [(task.training_segment, block, (block[0], block[-1] + horizon)) for block in blocks]
        if use_held_out:
            origins = _find_origins(task.validation_segment, window, horizon)
            proportional_count = round(folds * len(origins) / len(training_origins))
            block_count = np.clip(proportional_count, 1, max(1, min(folds // 2, len(origins))))
            sources += [(task.validation_segment, block, (0, 0)) for block in np.array_split(origins, block_count)]

        affordable_count = _MAX_VALUES // ((window + horizon) * task.train.shape[1])
        starts = min(starts, max(affordable_count, MIN_SCORED_FORECASTS // len(task.targets)))
        fold_size = max(1, min(starts // len(sources), max(len(block) for _, block, _ in sources)))
        sampled = [(segment, np.resize(subsample_evenly(block, fold_size), fold_size)) for segment, block, _ in sources]
        histories = np.array([segment.get_inputs(origins, window) for segment, origins in sampled])
        futures = np.array([segment.get_padded_targets(origins, horizon) for segment, origins in sampled])
        excluded_ranges = np.array([excluded_range for _, _, excluded_range in sources])
        return cls(histories, futures, excluded_ranges, task.targets, min(task.leads, horizon), len(task.train))

    @property
    def horizon(self) -> int:
        """The number of rows in each forecast."""
        return self.truth.shape[2]

    def compute_errors(self, forecasts: Array) -> Array:
        """Return the RMSE (folds * origins, horizon) of forecasts shaped like `futures`; NaN without a truth."""
        truth, is_unscored = self._scored_truth
        errors = compute_forecast_errors(forecasts[..., self.targets].reshape(truth.shape), truth)
        return np.where(is_unscored, np.nan, errors)

    def compute_mean_error(self, forecasts: Array) -> float:
        """Return the mean error over all origins and leads, in standard deviations."""
        return float(np.nanmean(self.compute_errors(forecasts)))

    def compute_geometric_mean_error(self, forecasts: Array) -> float:
        """Return a geometric mean error, in standard deviations, that ranks models on noisy and on chaotic series.

        Under chaos, a few origins and the last leads dominate the arithmetic mean. This is the geometric mean of each
        origin's error over a ninth, a third and all of the horizon, combined with the mean over the scored leads.
        """
        errors = self.compute_errors(forecasts) + _ERROR_FLOOR
        last_leads = -(-self.horizon // _HORIZON_DIVISORS) - 1
        sums, counts = np.nancumsum(errors, axis=1)[:, last_leads], np.isfinite(errors).cumsum(axis=1)[:, last_leads]
        mean_log_error = np.log(sums[counts > 0] / counts[counts > 0]).mean()
        log_mean_error = np.log(np.nanmean(errors[:, : self.leads]))
        return float(np.exp(_GEOMETRIC_WEIGHT * mean_log_error + (1 - _GEOMETRIC_WEIGHT) * log_mean_error))

    @functools.cached_property
    def _scored_truth(self) -> tuple[Array, Array]:
        truth = self.truth[..., self.targets].reshape(-1, self.horizon, len(self.targets))
        return truth, np.isnan(truth).all(axis=-1)


def limit_window(task: Task) -> int:
    """Return the task's window, reduced until half of the training rows can serve as forecast origins."""
    remaining_rows = task.training_segment.count_remaining_rows(task.training_segment.find_origins(0, 1))
    return max(1, min(task.window, int(np.median(remaining_rows))))


def compute_fold_products(features: Array, outputs: Array, origins: Array, excluded_ranges: Array) -> Array:
    """Compute the sufficient statistics X'[X, Y] of a ridge regression for each fold.

    Args:
        features: X, (examples, features).
        outputs: Y, (examples, outputs).
        origins: Each example's forecast origin, in ascending order.
        excluded_ranges: The origins that each fold excludes, (folds, 2).

    Returns:
        (problems, features, features + outputs): one problem for each non-empty range, then one for all examples.
    """
    size, ranges = features.shape[1], excluded_ranges[excluded_ranges[:, 1] > excluded_ranges[:, 0]]
    products = np.empty((len(ranges) + 1, size, size + outputs.shape[1]))
    products[:, :, :size], products[:, :, size:] = features.T @ features, features.T @ outputs
    for product, (start, stop) in zip(products, np.searchsorted(origins, ranges)):
        excluded = features[start:stop]
        product[:, :size] -= excluded.T @ excluded
        product[:, size:] -= excluded.T @ outputs[start:stop]
    return products


def expand_to_folds(solutions: Array, excluded_ranges: Array) -> Array:
    """Map the solutions of `compute_fold_products`' problems to one per fold, followed by that for all examples."""
    return solutions[np.minimum(np.arange(len(excluded_ranges) + 1), len(solutions) - 1)]


def _find_origins(segment: Segment, window: int, horizon: int) -> Array:
    """Return the origins with a full history and a full horizon, or else the third with the longest futures."""
    origins = segment.find_origins(window, 1)
    if not len(origins):
        raise UserError(f"The data contain no {window + 1} consecutive valid rows. Lower t_l, or provide more data.")
    remaining_rows = segment.count_remaining_rows(origins)
    return origins[remaining_rows >= min(horizon, np.quantile(remaining_rows, 2 / 3))]
