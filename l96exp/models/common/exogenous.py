"""Exogenous inputs for a model that predicts the next row from earlier rows.

Each input gets a *lead channel*, which holds its value one row later, so that the newest row of a window includes the
input at the time that is predicted. A forecast then proceeds row by row, and known values replace the predictions of
the inputs and of their lead channels. Lead h therefore depends on no input after lead h.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.cross_validation import Folds
from l96exp.models.common.rollout import roll_out
from l96exp.models.task import Task


def add_lead_channels(task: Task) -> Task:
    """Return `task` with the lead channels appended, and counted as exogenous. Without inputs, return `task`."""
    if not task.exogenous:
        return task
    training, validation = (
        segment.transform(lambda rows: _append_leads(rows, task.exogenous))
        for segment in (task.training_segment, task.validation_segment)
    )
    exogenous = (*task.exogenous, *range(task.train.shape[1], training.values.shape[1]))
    sites = np.append(task.sites, task.sites[list(task.exogenous)])
    return replace(task, training_segment=training, validation_segment=validation, sites=sites, exogenous=exogenous)


def add_fold_lead_channels(folds: Folds, exogenous: Sequence[int]) -> Folds:
    """Return the folds of a task as those of its `add_lead_channels`."""
    if (future := get_fold_future(folds, exogenous)) is None:
        return folds
    histories, leads = _extend_history(folds.histories, future, exogenous)
    return replace(folds, histories=histories, truth=np.concatenate([folds.truth, leads], axis=-1))


def get_fold_future(folds: Folds, exogenous: Sequence[int]) -> Array | None:
    """Return the inputs over each fold's horizon, (folds, origins, horizon, inputs), or None without inputs.

    A missing value repeats the one before it.
    """
    if not exogenous:
        return None
    rows = np.concatenate([folds.histories[:, :, -1:, exogenous], folds.truth[..., exogenous]], axis=2)
    last_known = np.maximum.accumulate(np.arange(rows.shape[2])[:, None] * ~np.isnan(rows), axis=2)
    return np.take_along_axis(rows, last_known, axis=2)[:, :, 1:]


def roll_out_with_inputs(
    predict_row: Callable[[Array], Array], history: Array, future: Array, exogenous: Sequence[int]
) -> Array:
    """Forecast with a model that was fitted to the result of `add_lead_channels`.

    Args:
        predict_row: Maps windows (..., window, channels + inputs) to the next row, (..., 1, channels + inputs).
        history: (..., window, channels), without lead channels.
        future: The inputs at the forecast's rows, (..., steps, inputs).
        exogenous: The indices of the inputs among the channels.

    Returns:
        (..., steps, channels).
    """
    channel_count = history.shape[-1]
    history, leads = _extend_history(history, future, exogenous)
    channels = (*exogenous, *range(channel_count, history.shape[-1]))
    known = np.concatenate([future, leads], axis=-1)
    return roll_out_clamped(predict_row, history, known, channels)[..., :channel_count]


def roll_out_clamped(
    predict_row: Callable[[Array], Array], history: Array, known: Array, channels: Sequence[int]
) -> Array:
    """Run `roll_out` row by row, with the predictions of `channels` replaced by `known`, (..., steps, channels)."""
    indices = np.array(channels)

    def predict_clamped(window: Array, step: int) -> Array:
        row = np.array(predict_row(window))
        row[..., 0, indices] = known[..., step, :]
        return row

    return roll_out(predict_clamped, history, known.shape[-2])


def _extend_history(history: Array, future: Array, exogenous: Sequence[int]) -> tuple[Array, Array]:
    """Return `history` with the lead channels, and those channels over the rows of `future`."""
    leads = np.concatenate([history[..., 1:, exogenous], future, future[..., -1:, :]], axis=-2)
    window = history.shape[-2]
    return np.concatenate([history, leads[..., :window, :]], axis=-1), leads[..., window:, :]


def _append_leads(rows: Array, exogenous: Sequence[int]) -> Array:
    """The last row before a gap repeats its own inputs. No example has it as a history row."""
    inputs = rows[:, exogenous]
    following = np.vstack([inputs[1:], inputs[-1:]])
    return np.hstack([rows, np.where(np.isnan(following), inputs, following)])
