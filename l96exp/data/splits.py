"""The boundaries between the training, validation and test rows of measured series."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from l96exp.arrays import Array, compute_array_digest
from l96exp.io import RawData, RawSeries
from l96exp.sampling_interval import SamplingInterval

MIN_FORECAST_COUNT = 5  # forecast origins required in the validation split and in the test split
MIN_ROW_COUNT = 24  # two years of monthly data; the test split then has MIN_FORECAST_COUNT rows
SHORT_ROW_COUNT = 200  # a single series with fewer rows gets rolling-origin validation
# The fractions of the rows at which the training and the validation split end.
SPLIT_FRACTIONS, SHORT_SPLIT_FRACTIONS = (0.7, 0.85), (0.5, 0.8)
REFIT_FRACTIONS = (0.6, 0.7)  # where rolling-origin validation refits the model
_MIN_TRAJECTORY_COUNT = 7  # the fewest series of which 15% is a whole one
_MIN_DATED_ROW_COUNT = 40  # dated series of this length are split by date, however many there are


@dataclass(frozen=True)
class Split:
    """The split of one or more series.

    Attributes:
        ends: For each series, the rows at which its training and its validation split end.
        max_window: The longest history that the split allows, if the series have no gaps.
        max_lead: The longest lead that the split can score.
        is_rolling: Whether validation refits the model at rolling origins.
        is_by_trajectory: Whether each series belongs to one split as a whole.
    """

    ends: tuple[tuple[int, int], ...]
    max_window: int = field(metadata={"key": "longest_window"})
    max_lead: int = field(metadata={"key": "longest_lead"})
    is_rolling: bool = False
    is_by_trajectory: bool = False


@dataclass(frozen=True)
class SplitSeries:
    """Measured series and their split. A `Dataset` is built from it, and a run stores it for in-memory data.

    Attributes:
        series: The values of each series, (rows, channels).
        breaks: For each series, the rows that follow a discontinuity in time.
        labels: The name of each series; empty for a single one.
    """

    channels: tuple[str, ...]
    series: tuple[Array, ...]
    breaks: tuple[Array, ...]
    labels: tuple[str, ...]
    split: Split
    sampling_interval: SamplingInterval | None
    series_column: str | None
    notes: tuple[str, ...]

    @classmethod
    def from_raw_data(cls, data: RawData) -> SplitSeries:
        """Split the output of `read_data`."""
        return cls(
            data.channels,
            tuple(series.values for series in data.series),
            tuple(np.array(series.breaks, int) for series in data.series),
            tuple(series.label or "" for series in data.series),
            choose_split(data.series),
            max(data.series, key=lambda series: len(series.values)).sampling_interval,
            data.series_column,
            data.notes,
        )

    def compute_digest(self) -> str:
        """Return a hash of the channel names, the values and the split."""
        return compute_array_digest(np.array(self.channels), np.array(self.split.ends), *self.series, *self.breaks)


def choose_split(all_series: Sequence[RawSeries]) -> Split:
    """Split long series by time, dated ones at common dates, and many short ones by trajectory."""
    lengths = [len(series.values) for series in all_series]
    median_length = int(np.median(lengths))
    if len(lengths) == 1 and median_length < SHORT_ROW_COUNT:
        ends = [_compute_ends(median_length, SHORT_SPLIT_FRACTIONS)]
        return Split(tuple(ends), median_length // 4, max(1, median_length // 15), is_rolling=True)
    are_dated = all(series.time_axis and series.time_axis.is_dated for series in all_series)
    if len(lengths) >= _MIN_TRAJECTORY_COUNT and median_length < (
        _MIN_DATED_ROW_COUNT if are_dated else SHORT_ROW_COUNT
    ):
        training_end, validation_end = _compute_ends(len(lengths), SPLIT_FRACTIONS)
        ends = [(length * (i < training_end), length * (i < validation_end)) for i, length in enumerate(lengths)]
        return Split(tuple(ends), median_length // 2, max(1, median_length // 4), is_by_trajectory=True)
    if are_dated and len(lengths) > 1:
        ends = _compute_ends_by_date(all_series)
    else:
        ends = [_compute_ends(length, SPLIT_FRACTIONS) for length in lengths]
    return Split(tuple(ends), max(1, median_length // 4), max(1, median_length // 20))


def _compute_ends(count: int, fractions: tuple[float, float]) -> tuple[int, int]:
    return int(fractions[0] * count), int(fractions[1] * count)


def _compute_ends_by_date(all_series: Sequence[RawSeries]) -> list[tuple[int, int]]:
    """Cut all series at the same two dates, since a common shock would otherwise leak between the splits."""
    timestamps: list[Array] = [
        np.array(series.time_axis.get_timestamps(np.arange(1 - len(series.values), 1)).values)
        for series in all_series
        if series.time_axis
    ]
    pooled = np.sort(np.concatenate(timestamps))
    training_end, validation_end = pooled[list(_compute_ends(len(pooled), SPLIT_FRACTIONS))]
    return [
        (int(np.searchsorted(times, training_end)), int(np.searchsorted(times, validation_end))) for times in timestamps
    ]
