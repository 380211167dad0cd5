"""Assignment of a table's columns to the time, the series labels and the channels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.names import are_default_names, format_names, parse_column_names
from l96exp.io.numeric import check_for_markers, is_numeric, parse_numbers
from l96exp.io.panels import group_rows, require_single_series
from l96exp.io.table import ReadRequest, Table
from l96exp.io.time_columns import find_time, is_row_label
from l96exp.io.year_tables import find_month_columns, stack_months
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.sampling_interval import SamplingInterval

_SAMPLE_ROWS = 20_000  # bounds the cost of classifying a column
_MAX_FOOTER_ROWS = 5  # bounds the trailing rows without a time that are skipped


@dataclass(frozen=True)
class SeriesRows:
    """The rows of one series, before gaps are filled."""

    label: str | None
    values: Array  # (rows, channels)
    times: pd.Index | None
    line_numbers: pd.Index  # for messages
    sampling_interval: SamplingInterval | None  # as in `Table`
    has_time: bool  # False if `times` is None or holds row numbers


@dataclass(frozen=True)
class ParsedTable:
    """The series of one table, and the role of each column."""

    channels: tuple[str, ...]
    series: list[SeriesRows]
    time_columns: list[str]
    series_column: str | None
    ignored_columns: list[str]
    notes: list[str]


def parse_table(table: Table, request: ReadRequest) -> ParsedTable:
    """Find and parse the time, the series and the channels of a table."""
    options, notes = request.options, list(table.notes)
    if table.cells.empty:
        raise UserError(f"The data need at least one row and one column; got shape {table.cells.shape}.")
    months = find_month_columns(table.cells) if table.times is None and not options.time_column else []
    if months and not any(map(request.selects_column, months)):
        table = Table(stack_months(table.cells, months, options))
        notes.append("Read the table of years by months as one monthly series, named value.")
    cells, labels = table.cells, None
    if table.series_labels is not None:
        labels = table.series_labels.to_frame(table.series_labels.name or "series").set_axis(cells.index)
    elif options.series_column and options.series_column != "none":
        labels = cells[parse_column_names(options.series_column, list(cells), "series_column")]
        cells = cells.drop(columns=list(labels))
    cells, requested = _find_requested_channels(cells, request)
    if labels is not None and table.times is None:  # drop the empty rows between series
        is_filled = labels.notna().any(axis=1) | cells.notna().any(axis=1)
        cells, labels = cells[is_filled], labels[is_filled]

    sample = cells.iloc[_get_sample_rows(labels)].drop(columns=requested)
    times, time_columns = (None, []) if options.time_column == "none" else _get_times(table, cells, sample, options)
    if times is not None and times.hasnans:
        notes += _check_missing_times(cells, times)
        has_time = times.notna()
        cells, times, labels = cells[has_time], times[has_time], None if labels is None else labels[has_time]
    time_cells = cells[[name for name in time_columns if name in cells]]
    cells = cells.drop(columns=list(time_cells))
    if conflicts := [name for name in requested if name in time_cells]:
        raise UserError(f"Column {conflicts[0]!r} holds the time. To use it as a channel, set time_column=none.")
    if labels is None and options.series_column != "none":
        require_single_series(cells.drop(columns=requested), time_cells, times, options)

    channels, values = _parse_channels(cells, requested, _get_sample_rows(labels), options)
    for name, column in zip(channels, values.T):
        notes += check_for_markers(name, column, options.missing)
    if times is None and labels is None and options.time_column != "none":
        times = table.row_numbers
    elif times is not None and table.times is None and times.dtype.kind == "f" and not (times.to_numpy() % 1).any():
        times = times.astype(np.int64)  # years continue as 2020, not 2020.0
    series = []
    for label, rows in [(None, slice(None))] if labels is None else group_rows(labels, notes).items():
        index, has_time = None if times is None else times[rows], bool(time_columns)
        series.append(SeriesRows(label, values[rows], index, cells.index[rows], table.sampling_interval, has_time))
    series_column = None if labels is None else ",".join(map(str, labels))
    return ParsedTable(channels, series, time_columns, series_column, list(cells.columns.drop(list(channels))), notes)


def _find_requested_channels(cells: pd.DataFrame, request: ReadRequest) -> tuple[pd.DataFrame, list[str]]:
    """Return the cells and the requested columns. Unnamed columns take a model's channel names by position."""
    if request.options.columns:
        return cells, parse_column_names(request.options.columns, list(cells))
    if not request.channels:  # a single column is a channel, even if it looks like a counter
        return cells, list(cells) if cells.shape[1] == 1 and not request.options.time_column else []
    numeric = [name for name in cells if is_numeric(cells[name])]
    is_positional = are_default_names(numeric) and len(numeric) == len(request.channels)
    if is_positional and set(request.channels) & set(cells) < set(numeric):
        cells = cells.rename(columns=dict(zip(numeric, request.channels)))
    return cells, parse_column_names(request.channels, list(cells))


def _get_sample_rows(labels: pd.DataFrame | None) -> Array | slice:
    """Return the first rows of the longest series, within which a counter does not restart."""
    if labels is None:
        return slice(_SAMPLE_ROWS)
    groups = labels.groupby(list(labels), sort=False, observed=True).indices.values()
    return max(groups, key=len, default=np.arange(len(labels)))[:_SAMPLE_ROWS]


def _get_times(
    table: Table, cells: pd.DataFrame, sample: pd.DataFrame, options: ReaderOptions
) -> tuple[pd.Index | None, list[str]]:
    """Return each row's time, from the source's index or from its columns, and the names of those."""
    name = "the index" if table.times is None or table.times.name is None else str(table.times.name)
    if table.times is not None and (options.time_column or name).casefold() == name.casefold():
        if not isinstance(table.times[0], str):
            return _convert_to_numpy_dtype(table.times), [name]
        cells, options = cells.assign(**{name: table.times}), options.model_copy(update={"time_column": name})
    times, names = find_time(cells, sample, options)
    return (None if times is None else _convert_to_numpy_dtype(pd.Index(times, name=" ".join(names)))), names


def _convert_to_numpy_dtype(times: pd.Index) -> pd.Index:
    index_type = {"M": pd.DatetimeIndex, "m": pd.TimedeltaIndex}.get(times.dtype.kind, pd.Index)
    return index_type(times.to_numpy(), name=times.name) if hasattr(times.dtype, "numpy_dtype") else times


def _check_missing_times(cells: pd.DataFrame, times: pd.Index) -> list[str]:
    """Raise `UserError` for a non-empty row without a time, unless it is in a footer; return a note on the footer."""
    invalid, valid = np.flatnonzero(times.isna() & cells.notna().any(axis=1).to_numpy()), np.flatnonzero(times.notna())
    if not len(valid) or len(invalid) > _MAX_FOOTER_ROWS or (invalid < valid[-1]).any():
        row = invalid[0] if len(invalid) else 0
        problem = f"{cells.index.name} {cells.index[row]} starts with {str(cells.iloc[row, 0])!r}"
        hint = "Correct or remove it, or set date_format."
        raise UserError(f"Every row needs a valid time in {times.name!r}; {problem}. {hint}")
    return [f"Skipped {len(invalid)} trailing rows without a time."] if len(invalid) else []


def _parse_channels(
    cells: pd.DataFrame, requested: list[str], sample_rows: Array | slice, options: ReaderOptions
) -> tuple[tuple[str, ...], Array]:
    """Return the names and the values (rows, channels) of the requested columns, or else of all measurements."""
    channels = {}
    for name in requested or cells.columns:
        values = parse_numbers(cells[name], options)
        if np.isfinite(values).any() and (requested or not is_row_label(name, values[sample_rows])):
            channels[name] = values
        elif requested:
            raise UserError(f"A channel must hold numbers; {name!r} does not. Omit it from columns.")
    if not channels:
        names = format_names(list(cells)) or "the data"
        raise UserError(f"No column of measurements among {names}. Name them in columns.")
    return tuple(channels), np.stack(list(channels.values()), axis=1)
