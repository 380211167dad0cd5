"""Panels: tables with several series, which a column identifies."""

import re
import shlex
from contextlib import suppress
from unicodedata import normalize

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.dates import parse_dates
from l96exp.io.names import DATE_PARTS, ROW_NUMBER_NAMES, SERIES_NAMES, TIME_NAMES, TIME_OF_DAY_NAMES, normalize_name
from l96exp.io.numeric import SAMPLE_CELLS, is_numeric
from l96exp.io.time_columns import is_month_label, is_time_of_day, parse_time
from l96exp.parameters.reader_options import ReaderOptions

_CALENDAR_NAMES = {"season", "week", "weekday", "dayofweek", "dow", "period", *TIME_NAMES, *TIME_OF_DAY_NAMES}
_CALENDAR_NAMES.update(*(names for names, *_ in DATE_PARTS.values()))
_IDENTIFIER_NAMES = SERIES_NAMES | {"id", "site", "station", "store", "sensor"}
_MIN_SERIES_ROWS, _MAX_DISTINCT_FRACTION = 3, 0.9  # a panel's mean rows per label; its distinct times per row
_INTEGER_SAMPLE = 1000  # leading cells that are tested for being integers
_MIN_FULL_COVERAGE, _MIN_PARTIAL_COVERAGE = 0.9, 0.15  # of a time step by its subdivisions; 0.15 admits 4 hours a day


def group_rows(labels: pd.DataFrame, notes: list[str]) -> dict[str, Array]:
    """Return the row indices of each series by label, in order of first appearance. May append to `notes`."""
    if labels.isna().any(axis=None):
        names, row = ", ".join(map(str, labels)), f"{labels.index.name} {labels.isna().any(axis=1).idxmax()}"
        raise UserError(f"Every row must name its series in {names}; {row} does not. Fill it in, or remove the row.")
    series: dict[str, Array] = {}
    spellings: dict[str, str] = {}
    groups = labels.groupby(list(labels), sort=False, observed=True).indices
    for key, rows in sorted(groups.items(), key=lambda group: group[1][0]):
        label = " ".join(map(_format_label, key if isinstance(key, tuple) else [key]))
        series[label] = np.union1d(series[label], rows) if label in series else rows
        if (other := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            notes.append(f"{other!r} and {label!r} are read as two series. If they are one, spell them identically.")
    return series


def _format_label(key: object) -> str:
    return str(int(key)) if isinstance(key, float) and key.is_integer() else normalize("NFKC", str(key)).strip()


def require_single_series(
    non_time_columns: pd.DataFrame, time_cells: pd.DataFrame, times: pd.Index | None, options: ReaderOptions
) -> None:
    """Raise `UserError` if one of `non_time_columns` identifies several series, or completes `time_cells`."""
    # Testing the order first saves pandas a hash table of all the times.
    if times is not None and ((times.is_monotonic_increasing and times.is_unique) or not times.has_duplicates):
        return
    for name in sorted(non_time_columns, key=lambda name: is_numeric(non_time_columns[name])):
        column = non_time_columns[name]
        if is_numeric(column) and (
            column.dtype.kind not in "iuf" or np.modf(np.array(column[:_INTEGER_SAMPLE], float))[0].any()
        ):
            continue
        codes, labels = pd.factorize(column)
        if not 1 < len(labels) <= len(column) / 2 or codes.min() < 0:
            continue
        words = {normalize_name(name), *map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", name))}
        is_identifier = bool(words & _IDENTIFIER_NAMES)
        if times is None:
            is_contiguous = np.count_nonzero(np.diff(codes)) == len(labels) - 1
            is_interleaved = np.array_equal(codes, np.arange(len(codes)) % len(labels))
            is_label = not is_numeric(column) or normalize_name(name) in _IDENTIFIER_NAMES | ROW_NUMBER_NAMES
            if not (is_label and (is_contiguous or is_interleaved)):
                continue
        elif (
            times.nunique() > _MAX_DISTINCT_FRACTION * len(times)
            or not pd.MultiIndex.from_arrays([codes, times]).is_unique
        ):
            continue
        elif not is_identifier and _completes_time(time_cells.join(column), times, options):
            problem = f"The times in {times.name!r} repeat, and column {name!r} appears to complete them."
            hint = f"Set time_column={shlex.quote(','.join([*time_cells, name]))}."
            raise UserError(f"{problem} {hint} If it identifies series, name it in series_column.")
        is_calendar = words & _CALENDAR_NAMES or (not is_numeric(column) and _contains_times(column))
        if len(labels) <= len(column) / _MIN_SERIES_ROWS and (is_identifier or not is_calendar):
            hint = "" if times is not None else ", or series_column=none if the rows are one series"
            count = f"{len(labels):,} series ({labels[0]}, {labels[1]}{', …' * (len(labels) > 2)})"
            raise UserError(
                f"Column {name!r} appears to identify {count}. Set series_column={shlex.quote(name)}{hint}."
            )


def _contains_times(column: pd.Series) -> bool:
    is_weekday = column[:SAMPLE_CELLS].astype("str").str.fullmatch(r"(?i)(mon|tue|wed|thu|fri|sat|sun)(\w*day)?").all()
    return is_weekday or is_month_label(column) or is_time_of_day(column) or parse_dates(column[:1], None) is not None


def _completes_time(columns: pd.DataFrame, times: pd.Index, options: ReaderOptions) -> bool:
    """Return whether the last column, read as a finer component of the time, subdivides the step of `times`."""
    if columns.shape[1] < 2 or not (times.is_monotonic_increasing or times.is_monotonic_decreasing):
        return False
    with suppress(UserError):
        combined_times = parse_time(columns, options)
        if (
            combined_times is not None
            and combined_times.dtype.kind == "M"
            and combined_times.notna().all()
            and combined_times.is_unique
        ):
            coarse_step = combined_times.groupby(times).min().diff().median()
            coverage = combined_times.diff().abs().median() * times.value_counts().max() / coarse_step
            # Opening hours cover only part of the day. So do identifiers 1 to n, but those start at 0 or 1.
            return coverage > (_MIN_FULL_COVERAGE if columns.iloc[:, -1].isin([0, 1]).any() else _MIN_PARTIAL_COVERAGE)
    return False
