"""`read_data`: from files or in-memory objects to evenly spaced series with the same channels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.columns import ParsedTable, SeriesRows, parse_table
from l96exp.io.formats import read_file
from l96exp.io.memory import build_memory_table
from l96exp.io.names import format_names, make_names_unique
from l96exp.io.table import ReadRequest, check_value_count
from l96exp.io.time_axis import Spacing, TimeAxis, find_spacing
from l96exp.io.time_zones import undo_dst_transitions
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.sampling_interval import SECONDS, SamplingInterval

_MAX_NOTES = 12  # bounds the output for a large panel
_INTERVAL_TOLERANCE = 0.05  # relative difference between the mean steps of two series that counts as jitter
_MAX_NAN_RATIO, _EXTRA_NAN_ROWS = 3, 10_000  # rows inserted per row read, and beyond that in all; they bound the memory


@dataclass(frozen=True)
class RawSeries:
    """One series, oldest row first, evenly spaced on its calendar."""

    label: str | None  # its identifier among several series
    values: Array  # (rows, channels); NaN is a missing value, and each missing time is a row of NaN
    breaks: tuple[int, ...]  # the rows that follow a time discontinuity, which no window may cross
    time_axis: TimeAxis | None  # None if the data have no time

    @property
    def sampling_interval(self) -> SamplingInterval | None:
        """The time between two rows, if it is known."""
        return self.time_axis.sampling_interval if self.time_axis else None

    def split_closing_rows(self, targets: Sequence[int] | Array) -> tuple[RawSeries, Array]:
        """Return the series up to its last value of a target channel, and the evenly spaced rows that follow."""
        row_count = len(self.values) - int((~np.isnan(self.values[::-1, targets]).all(axis=1)).argmax())
        time_axis = self.time_axis and replace(self.time_axis, origin=row_count - len(self.values))
        history = RawSeries(
            self.label, self.values[:row_count], tuple(row for row in self.breaks if row < row_count), time_axis
        )
        return history, self.values[row_count : min((row for row in self.breaks if row >= row_count), default=None)]


@dataclass(frozen=True)
class RawData:
    """One or more series with the same channels."""

    channels: tuple[str, ...]
    series: tuple[RawSeries, ...]  # in order of first appearance
    series_column: str | None  # the column or axis that identifies the series, if any
    notes: tuple[str, ...]  # messages for the user; the first is a summary


def read_data(
    data: object, options: ReaderOptions, channels: tuple[str, ...] = (), interval: SamplingInterval | None = None
) -> RawData:
    """Read and validate the user's data.

    Args:
        data: A `Path`, array, Series, DataFrame, DataArray or Dataset; or a list of them, as several series.
        options: The user's reader parameters.
        channels: A trained model's channels, which are read unless `options.columns` is set.
        interval: A trained model's sampling interval, which selects the calendar of a short history.

    Returns:
        The series, with a row of NaN for each missing time.

    Raises:
        UserError: The data are invalid, ambiguous or too large.
    """
    sources = list(data) if isinstance(data, list | tuple) and _is_series_list(data) else [data]
    labels, request = _label_sources(sources), ReadRequest(options, channels)
    tables = [_read_source(source, request, label) for source, label in zip(sources, labels)]
    check_value_count([sum(rows.values.size for table in tables for rows in table.series)], "the data")
    all_rows = [rows for label, table in zip(labels, tables) for rows in _align_channels(table, label, tables[0])]
    notes = [note for table in tables for note in table.notes]
    if missing_count := sum(np.count_nonzero(np.isnan(rows.values)) for rows in all_rows):
        notes.append(f"{missing_count:,} missing cells.")
    all_rows = [_sort_rows(rows, notes) for rows in all_rows]
    spacings = _find_spacings(all_rows, interval)
    series = []
    for index, rows in enumerate(all_rows):
        spacing, max_count = spacings.get(index), _MAX_NAN_RATIO * len(rows.values) + _EXTRA_NAN_ROWS // len(all_rows)
        filled = spacing.insert_missing_rows(rows.values, max_count) if spacing else (rows.values, (), None)
        series.append(RawSeries(rows.label, *filled))
    notes = list(dict.fromkeys(notes + _describe_gaps([(all_rows[k], spacings[k]) for k in sorted(spacings)])))
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES - 1 :] = [f"{len(notes) - _MAX_NOTES + 1:,} more notes like these."]
    summary = _summarize_data(sources, tables[0], series, sum(len(rows.values) for rows in all_rows))
    return RawData(tables[0].channels, tuple(series), tables[0].series_column, (summary, *notes))


def _is_series_list(items: Sequence[Any]) -> bool:
    """Return whether a list holds several series. Numbers, or equally long lists of them, are one array."""
    if not items or not (isinstance(items[0], Path | str | list | tuple) or np.ndim(items[0])):
        return False
    return not all(isinstance(item, list | tuple) and len(item) == len(items[0]) for item in items)


def _read_source(source: object, request: ReadRequest, label: str | None) -> ParsedTable:
    try:
        if isinstance(source, Path | str):
            return parse_table(read_file(Path(source), request), request)
        return parse_table(build_memory_table(source, request), request)
    except UserError as error:
        if label is not None:
            error.args = (f"{source.name if isinstance(source, Path) else f'Series {label}'}: {error}",)
        raise


def _label_sources(sources: list[object]) -> Sequence[str | None]:
    """Label files by stem, or by directory and name if stems collide, and objects by index."""
    labels = [item.stem if isinstance(item, Path) else str(k) for k, item in enumerate(sources)]
    if len(set(labels)) < len(labels):
        labels = ["/".join(item.parts[-2:]) if isinstance(item, Path) else str(k) for k, item in enumerate(sources)]
    return make_names_unique(labels) if len(sources) > 1 else [None]


def _align_channels(table: ParsedTable, source_label: str | None, first: ParsedTable) -> Iterator[SeriesRows]:
    """Yield the table's series with the channel order of the first table, and with `source_label` in their labels."""
    names, expected = ([name.casefold() for name in parsed.channels] for parsed in (table, first))
    if sorted(names) != sorted(expected):
        problem = f"the first has {format_names(first.channels)}, and {source_label} has {format_names(table.channels)}"
        raise UserError(f"Every series needs the same channels; {problem}. Name the shared ones in columns.")
    order = slice(None) if names == expected else [names.index(name) for name in expected]
    for rows in table.series:
        label = " ".join(part for part in (source_label, rows.label) if part is not None) or None
        yield replace(rows, label=label, values=rows.values[:, order])


def _sort_rows(rows: SeriesRows, notes: list[str]) -> SeriesRows:
    """Sort the rows oldest first, and raise `UserError` for a duplicate time. May append to `notes`."""
    times = rows.times
    if times is None or (times.is_monotonic_increasing and times.is_unique):
        return rows
    order = np.arange(len(times))[:: -1 if times[0] > times[-1] else 1]
    times = times[:: -1 if order[0] else 1]
    if not times.is_unique and isinstance(times, pd.DatetimeIndex) and (result := undo_dst_transitions(times)):
        times = result[0]
        notes.append(f"The hour from {result[1]} is repeated, as at the end of daylight saving time. Both are kept.")
    if not times.is_unique:
        row = times.duplicated().argmax()
        raise UserError(
            f"Each time may appear once in a series; {times[row]} in {times.name or 'the index'!r} appears again at "
            f"{rows.line_numbers.name} {rows.line_numbers[order[row]]}. Remove the duplicates, list all columns of "
            "the time in time_column, or name the columns that identify the series in series_column. If the rows are "
            "one evenly spaced series, oldest first, set time_column=none."
        )
    if order[0] or not times.is_monotonic_increasing:
        notes.append("Sorted the rows oldest first.")
    return replace(rows, values=rows.values[order[times.argsort()]], times=times.sort_values())


def _find_spacings(all_rows: list[SeriesRows], expected: SamplingInterval | None) -> dict[int, Spacing]:
    """Return the spacing of each series that has one, by index. All must have the interval of the longest."""
    spacings: dict[int, Spacing] = {}
    previous_times, spacing, reference = None, None, None
    for index, rows in sorted(enumerate(all_rows), key=lambda item: -len(item[1].values)):
        if rows.times is None:
            continue
        if previous_times is None or not rows.times.identical(previous_times):  # a panel's series often share times
            previous_times = rows.times
            spacing = find_spacing(rows.times, reference or expected if rows.has_time else SamplingInterval(1))
        if spacing:
            interval = rows.sampling_interval or spacing.time_axis.sampling_interval if rows.has_time else None
            spacings[index] = replace(spacing, time_axis=replace(spacing.time_axis, sampling_interval=interval))
            reference = reference or interval
            if interval and reference and not _are_intervals_close(interval, reference):
                problem = f"the longest has {reference}, and series {rows.label} has {interval}"
                raise UserError(f"Every series needs the same time step; {problem}. Resample or omit it.")
    return spacings


def _are_intervals_close(first: SamplingInterval, second: SamplingInterval) -> bool:
    ratio = first.value * SECONDS.get(first.unit, 1) / (second.value * SECONDS.get(second.unit, 1))
    is_comparable = first.unit == second.unit or {first.unit, second.unit} <= SECONDS.keys()
    return is_comparable and abs(ratio - 1) < _INTERVAL_TOLERANCE


def _describe_gaps(spacings: list[tuple[SeriesRows, Spacing]]) -> list[str]:
    """Return notes on the holidays, missing times and uneven steps of all series together."""
    notes = [note for _, spacing in spacings[:1] for note in spacing.notes]
    counts = np.concatenate([np.empty(0, int), *(spacing.missing_counts for _, spacing in spacings)])
    gaps = f"{counts.sum():,} missing times in {np.count_nonzero(counts):,} gaps"
    for is_gap, summary in [(True, gaps), (False, f"{np.sum(counts == 0):,} uneven steps, which no window spans")]:
        for rows, spacing in spacings:
            if rows.times is not None and len(indices := spacing.rows[(spacing.missing_counts > 0) == is_gap]):
                series = f" in series {rows.label}" if rows.label else ""
                notes.append(f"{summary}, the first after {rows.times[indices[0]]}{series}.")
                break
    return notes


def _summarize_data(sources: list[object], table: ParsedTable, series: list[RawSeries], row_count: int) -> str:
    interval = max(series, key=lambda item: len(item.values)).sampling_interval
    file_names = [source.name for source in sources if isinstance(source, Path)]
    summary = f"Read {format_names(file_names, 4) or 'the data in memory'}: {row_count:,} rows"
    summary += f" in {len(series):,} series" if len(series) > 1 else ""
    summary += f", {len(table.channels)} channel{'s' * (len(table.channels) > 1)} ({format_names(table.channels)}); "
    summary += f"time from {', '.join(table.time_columns)}" if table.time_columns else "no time column"
    summary += f", step {interval}" if interval else ""
    return summary + (f"; ignored {format_names(table.ignored_columns)}." if table.ignored_columns else ".")
