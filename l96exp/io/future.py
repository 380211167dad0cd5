"""The future values of exogenous channels: closing rows of a history, or a table of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.reader import RawData, RawSeries

_TIME_TOLERANCE = 0.1  # steps; numeric times that differ by less are equal, as in `time_axis`


@dataclass(frozen=True)
class FutureInputs:
    """The exogenous channels after the last row of one history.

    Attributes:
        history: The series that they continue.
        names: The names of the channels.
        values: (rows, inputs), from lead 1, with NaN where a value is missing.
        source: The table that holds them, for messages.
        first_row: The row of that table for lead 1, counted from 1.
        absent_steps: The indices in `values` of the times for which that table has no row.
    """

    history: RawSeries
    names: Sequence[str]
    values: Array
    source: str
    first_row: int = 1
    absent_steps: tuple[int, ...] = ()

    @classmethod
    def from_table(cls, history: RawSeries, future: RawData) -> FutureInputs:
        """Match by series label, unless `future` has no labels, and by time if both have times; else by position."""
        matches = (series for series in future.series if series.label == history.label or not series.label)
        series = next(matches, future.series[0] if len(future.series) == 1 and not history.label else None)
        if series is None:
            raise UserError(f"future must have rows for each series of the history; it has none for {history.label!r}.")
        if not (history.time_axis and history.sampling_interval and series.time_axis and series.sampling_interval):
            return cls(history, future.channels, series.values, "future")
        times = series.time_axis.get_timestamps(np.arange(1 - len(series.values), 1))
        expected = history.time_axis.get_timestamps(np.arange(1, len(times) + 1))
        if times.dtype.kind in "iuf" and expected.dtype.kind in "iuf":
            tolerance = _TIME_TOLERANCE * history.sampling_interval.value
            rows = times.astype(float).get_indexer(expected.astype(float), "nearest", tolerance=tolerance)
        else:
            rows = times.get_indexer(expected)
        rows = rows[: np.flatnonzero(rows >= 0).max(initial=0) + 1]
        values = np.where(rows[:, None] >= 0, series.values[rows], np.nan)
        return cls(history, future.channels, values, "future", max(rows[0], 0) + 1, tuple(np.flatnonzero(rows < 0)))

    def get_values(self, horizon: int) -> Array:
        """Return the first `horizon` rows, (horizon, inputs).

        Raises:
            UserError: One of those values is missing.
        """
        padded = np.vstack([self.values, np.full((1, len(self.names)), np.nan)])[:horizon]
        if not len(missing := np.argwhere(~np.isfinite(padded))):
            return padded
        step, channel = missing[0]
        details = [f"lead {step + 1}"] + [f"series {self.history.label}"] * bool(self.history.label)
        if self.history.time_axis and self.history.sampling_interval:
            details.append(f"time {self.history.time_axis.get_timestamps(np.array([step + 1]))[0]}")
        hint = f"Fill it in, or lower horizon to {step}." if step else "Fill it in."
        if self.source != "future" and not step:
            hint = "Give the values as future, or as closing rows of the history with empty targets."
        location = f"in {self.source}"
        if step not in self.absent_steps:
            location = f"in row {self.first_row + step} of {self.source}"
        raise UserError(
            f"Each exogenous channel needs a value at every step up to horizon={horizon}; {self.names[channel]!r} has "
            f"none {location} ({', '.join(details)}). {hint}"
        )
