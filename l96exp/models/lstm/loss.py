"""The training loss: a filter pass over observed blocks, followed by a free run from its last state."""

from collections.abc import Mapping
from typing import NamedTuple

from l96exp.models.common.keras_backend import ops, scan
from l96exp.models.lstm.cell import Architecture, Cell, CellState, Tensor

_ERROR_FLOOR = 1e-3  # a mean squared error below this earns little more
_FILTER_WEIGHT, _LIKELIHOOD_WEIGHT = 0.3, 0.1  # relative to the free run
_MIN_ERROR_VARIANCE = 0.05  # of a whitened error: bounds the precision that the likelihood rewards
_HUBER_THRESHOLD = 8.0  # the likelihood is Gaussian up to about this squared standardized error, and linear beyond


class Batch(NamedTuple):
    """One shard of a batch. Targets are NaN where there is none."""

    observations: Tensor  # (observed steps, rows, observation size)
    targets: Tensor  # (observed steps + free steps, rows, block values): the block after each step
    noisy_targets: Tensor  # (observed steps, rows, block values): the same with the observations' added noise


def compute_loss(
    weights: Mapping[str, Tensor],
    constants: Mapping[str, Tensor],
    state: CellState,
    batch: Batch,
    architecture: Architecture,
) -> tuple[Tensor, tuple[CellState, Tensor]]:
    """Return the loss, the state after the observed steps, and the free run's mean log squared error.

    The logarithm makes every lead and every sequence count by its relative error. The Gaussian likelihood of the next
    block trains the spread from which long runs are sampled.
    """
    observed_count, row_count, _ = batch.observations.shape
    site_count, block_size = len(architecture.site_types), architecture.block_size
    cell = Cell(ops, architecture, {**weights, **constants}, row_count // site_count)
    state, outputs = scan(cell.assimilate, state, batch.observations)
    filtered, log_std = outputs[..., :block_size], outputs[..., block_size:]
    _, forecasts = scan(lambda state, _: cell.forecast(state), state, batch.targets[observed_count:])
    free_run = ops.concatenate([filtered[-1:], forecasts], 0)
    forecast_loss = _compute_log_error(free_run, batch.targets[observed_count - 1 :], site_count)
    filter_loss = _compute_log_error(filtered, batch.targets[:observed_count], site_count)

    errors, is_known = _compute_errors(filtered, batch.noisy_targets)
    whitened = ops.reshape(ops.reshape(errors, (-1, block_size)) @ cell.get_error_whitening(), errors.shape)
    squares = (ops.square(whitened) + _MIN_ERROR_VARIANCE) * ops.exp(-2 * log_std)
    deviance = 2 * _HUBER_THRESHOLD * (ops.sqrt(1 + squares / _HUBER_THRESHOLD) - 1) + 2 * log_std
    is_complete = ops.min(is_known, axis=-1)
    likelihood_loss = ops.sum(ops.mean(deviance, axis=-1) * is_complete) / ops.maximum(ops.sum(is_complete), 1.0)
    return forecast_loss + _FILTER_WEIGHT * filter_loss + _LIKELIHOOD_WEIGHT * likelihood_loss, (state, forecast_loss)


def _compute_errors(predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the errors, zero where the target is missing, and the float32 mask of the known targets."""
    is_missing = ops.isnan(targets)
    is_known = 1 - ops.cast(is_missing, "float32")
    return (predictions - ops.where(is_missing, 0.0, targets)) * is_known, is_known


def _compute_log_error(predictions: Tensor, targets: Tensor, site_count: int) -> Tensor:
    """Return the mean, over the steps and sequences that have a target, of the log of the mean squared error."""
    errors, is_known = _compute_errors(predictions, targets)
    squares, counts = (
        ops.sum(ops.reshape(ops.sum(values, axis=-1), (errors.shape[0], site_count, -1)), axis=1)
        for values in (ops.square(errors), is_known)
    )
    is_scored = ops.minimum(counts, 1.0)
    log_errors = ops.log(squares / ops.maximum(counts, 1.0) + _ERROR_FLOOR)
    return ops.sum(log_errors * is_scored) / ops.maximum(ops.sum(is_scored), 1.0)
