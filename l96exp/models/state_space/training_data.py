"""The rows to which a latent model is fitted, with their time scale and noise level."""

from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.data.windows import Segment
from l96exp.errors import UserError
from l96exp.models.base import Task
from l96exp.models.kernel.lags import estimate_time_scale
from l96exp.models.state_space.sequences import AnalogueIndex, Sequences, cut_sequences, find_runs

ANALOGUE_TIME = 4.0  # the model time over which analogues are matched, and the spin-up of a training sequence
_MAX_TRAINING_ROWS, _MAX_VALIDATION_ROWS = 6000, 3000  # they bound the cost of a step
_MAX_STRIDED_STEP = 0.25  # model time; a finely sampled series is thinned up to this step, 25 rows per period
_MIN_SPIN_UP, _MAX_SPIN_UP = 4, 100
_MIN_SCORED_ROWS = 20
_LAG_FRACTION = 0.25  # of the variogram's half-rise time, up to which it is quadratic
_MIN_STEP_RATIO = 0.8  # bounds h times that time, which is 1.05 for a sinusoid, where noise hides the curvature
_DIFFERENCE_ORDER = 4  # it attenuates a sinusoid of 25 rows per period 2,000 times more than white noise
_MEDIAN_NORMAL_SQUARE = 0.455  # the median of χ² with one degree of freedom


@dataclass(frozen=True)
class TrainingData:
    """Every `stride`-th of the latest training rows, and the validation rows likewise.

    Attributes:
        values: (rows, channels), with NaN where missing.
        filled: The same, interpolated.
        is_gap: The rows that separate two series, (rows,).
        is_input: (channels,).
        stride: The number of the task's rows from one row to the next.
        time_step: The model time between two rows. In one unit, the signal changes by its standard deviation.
        training: The training rows as sequences.
        validation: The validation rows as sequences.
    """

    values: Array
    filled: Array
    is_gap: Array
    is_input: Array
    stride: int
    time_step: float
    training: Sequences
    validation: Sequences

    @classmethod
    def from_task(cls, task: Task, stride: int | None = None) -> TrainingData:
        """Select the rows, by default with a stride that suits them. Raises `UserError` if too few are consecutive."""
        step = estimate_time_step(task)
        stride = stride or max(1, int(min(_MAX_STRIDED_STEP / step, np.ceil(len(task.train) / _MAX_TRAINING_ROWS))))
        spin_up = count_analogue_rows(step * stride)
        values, is_gap = (array[-_MAX_TRAINING_ROWS:] for array in _thin_rows(task.training_segment, stride))
        if sum(end - start - 1 for start, end in find_runs(is_gap)) < _MIN_SCORED_ROWS:
            raise UserError(
                f"state_space needs at least {_MIN_SCORED_ROWS} pairs of consecutive training rows. Give more data."
            )
        emissions, rows = cut_sequences(values, is_gap, spin_up)
        filled = _interpolate_missing(values)
        analogues = AnalogueIndex(filled, np.unique(rows[rows >= 0]), spin_up)

        def build_sequences(emissions: Array, rows: Array) -> Sequences:
            return Sequences(emissions, rows, analogues.find_nearest(emissions.transpose(2, 0, 1))[:, 0])

        segment = task.validation_segment  # its context rows are kept only as spin-up
        is_scored = np.isin(np.arange(len(segment)), segment.find_scored_rows())[::stride]
        first = max(0, int(is_scored.argmax()) - 2 * spin_up)
        kept = slice(first, first + _MAX_VALIDATION_ROWS)
        held_out, has_gap = _thin_rows(segment, stride)
        held_out, held_out_rows = cut_sequences(held_out[kept], has_gap[kept], 2 * spin_up)
        validation = build_sequences(held_out, np.where(is_scored[kept][held_out_rows], held_out_rows, -1))
        is_input = np.isin(np.arange(values.shape[1]), task.exogenous)
        return cls(
            values, filled, is_gap, is_input, stride, step * stride, build_sequences(emissions, rows), validation
        )

    def estimate_noise_variances(self) -> Array:
        """Return an upper estimate of each channel's observation variance, from high-order differences."""
        squares = np.diff(self.filled, _DIFFERENCE_ORDER, axis=0) ** 2
        gain = np.square(np.diff(np.eye(_DIFFERENCE_ORDER + 1), _DIFFERENCE_ORDER)).sum()
        return np.median(squares, axis=0) / (gain * _MEDIAN_NORMAL_SQUARE)


def estimate_time_step(task: Task) -> float:
    """Return the standard deviation of the signal's change per row, at most 1.

    The variogram of a smooth signal with white noise is 2 r + (h k)² at small lags k, so it rises by 3 (h k)²
    from lag k to lag 2 k.
    """
    values = np.delete(task.train, task.exogenous, axis=1)
    time_scale = estimate_time_scale(values)
    lag = max(1, int(_LAG_FRACTION * time_scale))
    near, far = (np.ma.masked_invalid(values[k:] - values[:-k]).var() for k in (lag, 2 * lag))
    step = np.sqrt(max(float(np.ma.filled(far - near, 0.0)) / 3, 0.0)) / lag
    return float(np.clip(step, _MIN_STEP_RATIO / time_scale, 1.0))


def count_analogue_rows(time_step: float) -> int:
    """Return the number of rows in `ANALOGUE_TIME`."""
    return int(np.clip(ANALOGUE_TIME / time_step, _MIN_SPIN_UP, _MAX_SPIN_UP))


def _thin_rows(segment: Segment, stride: int) -> tuple[Array, Array]:
    """Return every `stride`-th row, and whether a gap lies at it or since the previous one."""
    gap_counts = np.cumsum(np.isnan(segment.inputs).any(axis=1))[::stride]
    return segment.values[::stride], np.diff(gap_counts, prepend=0) > 0


def _interpolate_missing(values: Array) -> Array:
    rows, filled = np.arange(len(values)), np.zeros(values.shape)
    for channel, is_observed in enumerate(np.isfinite(values).T):
        if is_observed.any():
            filled[:, channel] = np.interp(rows, rows[is_observed], values[is_observed, channel])
    return filled
