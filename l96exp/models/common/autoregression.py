"""Linear autoregression by least squares: a baseline, a candidate of `auto` and a component of `delay_net`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from l96exp.arrays import Array, subsample_evenly
from l96exp.models.base import Task, compute_forecast_errors
from l96exp.models.common.ridge import compute_scaled_r_factor, solve_r_factor
from l96exp.models.common.rollout import roll_out

ORDERS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64)
_MAX_EXAMPLES = 30_000  # bounds the cost of one QR factorization
_MAX_BATCH_VALUES = 200_000  # of the channels that are fitted at once, so that they stay in the processor's cache
_MAX_JOINT_INPUTS = 400  # bounds order * channels of a vector autoregression, whose cost is quadratic in it
_MAX_VALIDATION_VALUES = 200_000  # bounds origins * leads * channels, which is forecast once for each order
_MIN_VALIDATION_ORIGINS = 20
_MIN_CHOLESKY_PIVOT = 3e-3  # relative; rounding errors of 1e-16 grow by about its inverse square, to 1e-11
_MAX_SELECTION_CHANNELS = 64  # bounds the cost of selecting the order of wide data


def limit_baseline_window(task: Task) -> Task:
    """Return `task` with its window limited to the largest of `ORDERS` and to a quarter of the training rows."""
    return replace(task, window=max(1, min(task.window, ORDERS[-1], len(task.train) // 4)))


@dataclass(frozen=True)
class Autoregression:
    """x[t] = intercept + sum over lags of weights[lag - 1] x[t - lag], plus Gaussian noise when sampled.

    Attributes:
        weights: (order, channels, channels) for a vector autoregression, or (order, channels, 1) for univariate ones.
        intercept: (channels,).
        noise: A factor (channels, channels) of the residual covariance, or standard deviations (channels,).
    """

    weights: Array
    intercept: Array
    noise: Array

    @property
    def order(self) -> int:
        """The number of lags."""
        return len(self.weights)

    @property
    def window(self) -> int:
        """The number of history rows that `rollout` reads."""
        return self.order

    @classmethod
    def fit_best_order(cls, task: Task, ridge: float = 0.0) -> Autoregression:
        """Fit each order up to `task.window`, univariate and joint, and return the best on the validation segment.

        Args:
            task: Training and validation rows, which must not overlap.
            ridge: As in `compute_scaled_r_factor`.
        """
        if task.train.shape[1] > _MAX_JOINT_INPUTS and not task.ring:  # select the order on a subset of the targets
            channels = subsample_evenly(task.targets, _MAX_SELECTION_CHANNELS)
            training, validation = (
                segment.transform(lambda values: values[:, channels])
                for segment in (task.training_segment, task.validation_segment)
            )
            subset = replace(
                task, training_segment=training, validation_segment=validation, targets=np.arange(len(channels))
            )
            order = cls.fit_best_order(subset, ridge).order
            return _fit_univariate(task, _sample_origins(task, order), [order], ridge)[0]
        history, truth = task.sample_validation_windows(task.leads)
        count = max(_MIN_VALIDATION_ORIGINS, _MAX_VALIDATION_VALUES // truth[0].size)
        history, truth = history[:count], truth[:count]

        def compute_error(model: Autoregression) -> float:
            forecast = model.rollout(history, task.leads)
            return compute_forecast_errors(forecast[..., task.targets], truth[..., task.targets]).mean()

        max_order, channel_count = min(task.window, ORDERS[-1]), task.train.shape[1]
        orders = sorted({order for order in (*ORDERS, max_order) if order <= max_order})
        origins = _sample_origins(task, max_order)
        models = _fit_univariate(task, origins, orders, ridge)
        complete_count = int((~np.isnan(task.train[origins]).any(axis=1)).sum())
        joint_orders = [
            order for order in orders if order * channel_count <= min(_MAX_JOINT_INPUTS, complete_count // 2)
        ]
        if joint_orders and channel_count > 1 and not task.ring:
            models += _fit_joint(task, origins, joint_orders, ridge)
        return min(models, key=compute_error)

    @classmethod
    def fit_univariate(cls, task: Task, order: int) -> Autoregression:
        """Fit one autoregression of the given `order` to each channel of the training segment."""
        return _fit_univariate(task, _sample_origins(task, order), [order], 0.0)[0]

    def refit(self, task: Task, ridge: float = 0.0, excluded: Sequence[int] = (0, 0)) -> Autoregression:
        """Estimate the coefficients again, with the same order and structure.

        Args:
            task: The new training rows.
            ridge: As in `compute_scaled_r_factor`.
            excluded: The start and stop of a range of training rows that are not used as targets.
        """
        origins = _sample_origins(task, self.order)
        origins = origins[(origins < excluded[0]) | (origins >= excluded[1])]
        fit_orders = _fit_joint if self.weights.shape[2] > 1 else _fit_univariate
        return fit_orders(task, origins, [self.order], ridge)[0]

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """Forecast as `FittedModel.rollout` specifies."""
        origin_count, _, channel_count = history.shape
        forcing = np.broadcast_to(self.intercept, (origin_count, steps, channel_count))
        if rng is not None:
            draws = rng.normal(size=forcing.shape)
            forcing = forcing + (draws @ self.noise if self.noise.ndim == 2 else draws * self.noise)
        oldest_first = np.ascontiguousarray(self.weights[::-1].transpose(0, 2, 1)).reshape(-1, channel_count)

        def predict_row(window: Array, step: int) -> Array:
            if self.weights.shape[2] == channel_count:
                row = window.reshape(origin_count, len(oldest_first)) @ oldest_first
            else:
                row = np.einsum("olc,lc->oc", window, oldest_first)
            return (row + forcing[:, step])[:, None]

        with np.errstate(over="ignore", invalid="ignore"):
            return roll_out(predict_row, history[:, -self.order :], steps)


def _sample_origins(task: Task, order: int) -> Array:
    count = _MAX_EXAMPLES // task.train.shape[1] + 1 if task.ring else _MAX_EXAMPLES
    return task.training_segment.sample_origins(order, 1, count, np.random.default_rng(0))


def _fit_univariate(task: Task, origins: Array, orders: Sequence[int], ridge: float) -> list[Autoregression]:
    """Fit each of the ascending `orders`. The sites of a ring share their coefficients."""
    inputs, targets, max_order = task.training_segment.inputs, task.train[origins].T[..., None], orders[-1]
    channel_count = inputs.shape[1]
    if task.ring:
        lagged = inputs[origins[:, None] - np.arange(1, max_order + 1)].transpose(2, 0, 1)
        factors = _factorize(lagged.reshape(1, -1, max_order), targets.reshape(1, -1, 1), ridge)
    else:
        # A window of a reversed, contiguous channel is one block of memory, with the newest row first.
        windows = sliding_window_view(np.ascontiguousarray(inputs[::-1].T), max_order, axis=1)
        size = _MAX_BATCH_VALUES // max(1, len(origins) * max_order) + 1
        batches = (slice(start, start + size) for start in range(0, channel_count, size))
        factors = np.concatenate(
            [_factorize(windows[batch, len(inputs) - origins], targets[batch], ridge) for batch in batches]
        )
    models = []
    for order in orders:
        solutions = np.linalg.solve(factors[:, : 1 + order, : 1 + order], factors[:, : 1 + order, -1:])
        coefficients = np.resize(solutions, (channel_count, 1 + order)).T.copy()
        noise = np.resize(np.linalg.norm(factors[:, 1 + order :, -1], axis=1), channel_count)
        models.append(Autoregression(coefficients[1:, :, None], coefficients[0], noise))
    return models


def _fit_joint(task: Task, origins: Array, orders: Sequence[int], ridge: float) -> list[Autoregression]:
    """Fit a vector autoregression for each of the ascending `orders`."""
    lagged = task.training_segment.inputs[origins[:, None] - np.arange(1, orders[-1] + 1)]
    channel_count = lagged.shape[2]
    factor = _factorize(lagged.reshape(1, len(origins), orders[-1] * channel_count), task.train[None, origins], ridge)[
        0
    ]
    models = []
    for order in orders:
        coefficients, noise = solve_r_factor(factor, 1 + order * channel_count, channel_count)
        weights = coefficients[1:].reshape(order, channel_count, channel_count).transpose(0, 2, 1)
        models.append(Autoregression(weights, coefficients[0], noise))
    return models


def _factorize(inputs: Array, targets: Array, ridge: float) -> Array:
    """Return each problem's R factor of [1, inputs, targets], over the examples whose targets are all observed.

    The arrays have shape (problems, examples, values). A well-conditioned problem takes the faster Cholesky factor.
    """
    is_observed = ~np.isnan(targets).any(axis=2)
    columns = np.concatenate([np.ones_like(targets[..., :1]), inputs, targets], axis=2)
    columns[~is_observed] = 0
    grams = columns.mT @ columns / np.maximum(is_observed.sum(axis=1), 1)[:, None, None]
    grams += ridge**2 * np.eye(columns.shape[2])
    try:
        factors = np.linalg.cholesky(grams, upper=True)
    except np.linalg.LinAlgError:
        factors = np.zeros_like(grams)
    min_pivots, max_norms = factors.diagonal(0, 1, 2).min(axis=1), np.sqrt(grams.max(axis=(1, 2)))
    for index in np.flatnonzero(min_pivots <= _MIN_CHOLESKY_PIVOT * max_norms):
        factors[index] = compute_scaled_r_factor(columns[index, is_observed[index]], ridge=ridge)
    return factors
