"""The method of analogues (Lorenz 1969): a baseline, and a candidate of `auto`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.windows import Segment
from l96exp.models.base import Task
from l96exp.models.common.cross_validation import Folds, limit_window
from l96exp.models.common.rollout import roll_out

_WINDOWS = (1, 2, 3, 5, 8, 12, 20, 32, 50, 80, 128, 200)  # a geometric grid, up to `kernel`'s default window
_MAX_CHANNELS = 8  # heuristic: the rows needed for a close analogue grow exponentially (van den Dool 1994)
# Cost limits.
_MAX_LIBRARY_ROWS, _MAX_DIMENSION, _MAX_DISTANCES, _VALIDATION_ORIGINS = 20_000, 48, 1_000_000, 100
# Heuristics.
_WINDOW_ROW_DIVISOR, _BLOCK_ROW_DIVISOR = 4, 10  # bound the fraction of the rows that cannot be an analogue
_MAX_BLOCK_SIZE = 256
_HORIZON_FACTOR = 4  # times the scored leads; the first leads alone favor a window that is too short


@dataclass(frozen=True)
class NearestAnalogue:
    """The forecast that copies what followed the most similar delay vector in the training rows.

    Attributes:
        library: (rows, channels) the training rows, with NaN at gaps.
        lags: (n_lags,) of the delay vector, ascending from 1.
        block_size: The number of rows that are copied before the next search.
        neighbor_count: With more than 1, the forecast is the mean over that many analogues.
    """

    library: Array
    lags: Array
    block_size: int
    neighbor_count: int

    @classmethod
    def fit(cls, task: Task, neighbor_counts: Sequence[int] = (1,)) -> NearestAnalogue | None:
        """Select the window and one of `neighbor_counts` on the validation segment.

        Returns:
            The best model, or None on a ring, with exogenous inputs, or with more than `_MAX_CHANNELS` channels.
        """
        channel_count, library = task.train.shape[1], task.training_segment.inputs[-_MAX_LIBRARY_ROWS:]
        if task.ring or task.exogenous or channel_count > _MAX_CHANNELS:
            return None
        segment = Segment.from_values(library)
        run_length = int(segment.count_remaining_rows(segment.find_origins(0, 1)).max())
        max_window = max(1, min(limit_window(task), run_length // _WINDOW_ROW_DIVISOR, _WINDOWS[-1]))
        block_size = int(np.clip(run_length // _BLOCK_ROW_DIVISOR, 1, _MAX_BLOCK_SIZE))
        folds = Folds.from_task(task, max_window, _HORIZON_FACTOR * task.leads, 0, _VALIDATION_ORIGINS, True)

        def compute_error(model: NearestAnalogue) -> float:
            return folds.compute_mean_error(model.rollout(folds.histories[0], folds.horizon))

        windows = sorted({min(window, max_window) for window in _WINDOWS})
        lag_sets = (subsample_evenly(np.arange(1, window + 1), _MAX_DIMENSION // channel_count) for window in windows)
        nearest = min((cls(library, lags, block_size, 1) for lags in lag_sets), key=compute_error)
        return min((replace(nearest, neighbor_count=count) for count in neighbor_counts), key=compute_error)

    @property
    def window(self) -> int:
        """The number of history rows that `rollout` reads."""
        return int(self.lags[-1])

    def refit(self, task: Task, excluded: Sequence[int] = (0, 0)) -> NearestAnalogue:
        """Return this model with the training rows of `task` as its library, without the row range `excluded`."""
        library = task.training_segment.inputs.copy()
        library[excluded[0] : excluded[1]] = np.nan
        return replace(self, library=library[-_MAX_LIBRARY_ROWS:])

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """Forecast as `FittedModel.rollout` specifies. `rng` is ignored."""
        origins = Segment.from_values(self.library).find_origins(self.window, self.block_size)
        if len(origins) < self.neighbor_count:
            return np.full((len(history), steps, history.shape[2]), np.nan)
        vectors = self.library[origins[:, None] - self.lags].reshape(len(origins), -1)
        find_neighbors = functools.partial(self._find_neighbors, vectors, np.square(vectors).sum(axis=1) / 2)

        def predict_block(window: Array, step: int) -> Array:
            queries = window[:, -self.lags].reshape(len(window), vectors.shape[1])
            batches = np.array_split(queries, len(queries) * len(vectors) // _MAX_DISTANCES + 1)
            neighbors = origins[np.concatenate([find_neighbors(batch) for batch in batches])]
            return self.library[neighbors[..., None] + np.arange(min(self.block_size, steps - step))].mean(axis=1)

        return roll_out(predict_block, history[:, -self.window :], steps)

    def _find_neighbors(self, vectors: Array, half_norms: Array, queries: Array) -> Array:
        """Return the indices (queries, neighbor_count) of the nearest `vectors`."""
        distances = queries @ vectors.T
        np.subtract(half_norms, distances, out=distances)  # half the squared distance, less a constant for each query
        if self.neighbor_count == 1:
            return distances.argmin(axis=1, keepdims=True)
        return distances.argpartition(self.neighbor_count - 1, axis=1)[:, : self.neighbor_count]
