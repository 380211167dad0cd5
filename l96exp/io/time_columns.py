"""Detection and parsing of the columns that hold the time or number the rows."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io import dates
from l96exp.io import names as known
from l96exp.io.names import DATE_PARTS, TIME_NAMES, WEEK_NAMES, OptionMismatchError, normalize_name, parse_column_names
from l96exp.io.numeric import SAMPLE_CELLS, is_numeric, parse_numbers
from l96exp.parameters.reader_options import ReaderOptions

_NO_TIME_FIX = "or set time_column=none if the rows are evenly spaced and oldest first."
_MIN_MATCH_FRACTION = 0.9  # of the cells or steps that must fit a pattern; bounds invalid cells and gaps
_MIN_STRICT_FRACTION = 0.98  # the same, for a column whose name may also denote a measurement
_STEP_TOLERANCE = 0.02  # relative variation of the step of a counter
_MAX_RAMP_ERROR, _MIN_RAMP_ROWS = 0.2, 25  # a rounded counter's deviation from a line, in steps; rows that confirm it
_MAX_JUMP_FRACTION, _MAX_YEAR_JUMP_FRACTION = 0.1, 0.01  # of the rows at which a date component changes by over 1
_PERIODS_PER_DAY = (48, 96, 144, 288)  # of 30, 15, 10 and 5 minutes


def find_time(cells: pd.DataFrame, sample: pd.DataFrame, options: ReaderOptions) -> tuple[pd.Series | None, list[str]]:
    """Return each row's time and its columns. `sample` has the first rows of one series, without chosen channels."""
    requested = [parse_column_names(options.time_column, list(cells), "time_column")] if options.time_column else None
    for names in requested or _list_candidates(sample, options):
        if (times := parse_time(cells[names], options)) is not None:
            return times, names
    if options.date_format and (names := find_time(cells, sample, options.model_copy(update={"date_format": None}))[1]):
        message = f"date_format={options.date_format} does not match column {names[0]!r}. Correct or omit it."
        raise OptionMismatchError(message, "date_format")
    if requested:
        raise UserError(f"time_column={options.time_column} holds no dates or numbers. Set date_format.")
    return None, []


def is_row_label(name: str, values: Array) -> bool:
    """Return whether a numeric column numbers or dates the rows, and so is no channel by default."""
    if normalize_name(name) in DATE_PARTS["year"][0]:
        return _fits_part("year", values)
    if normalize_name(name) in TIME_NAMES | known.ROW_NUMBER_NAMES | {"month", "day", "hour", "hhmm"}:
        return not (values % 1 > 0).any() or _is_monotonic(values)
    return _is_counter(values)


def is_time_of_day(column: pd.Series) -> bool:
    """Return whether a text column holds times of day. Its name or a zero minute tells 18.00.00 from a date."""
    text = column.dropna().head(SAMPLE_CELLS).astype("str")
    is_named = normalize_name(str(column.name)) in known.TIME_OF_DAY_NAMES
    is_marked = is_named or text.str.contains(r"[:hHM]|\.00\.").any()
    return is_marked and (dates.parse_times_of_day(text) <= 86_400).mean() > _MIN_MATCH_FRACTION


def _list_candidates(sample: pd.DataFrame, options: ReaderOptions) -> Iterator[list[str]]:
    """Yield the groups of columns that may hold the time, in order of precedence."""
    values = {name: parse_numbers(sample[name], options, strict=False) for name in sample if is_numeric(sample[name])}
    clock_names = [name for name in sample if name not in values and is_time_of_day(sample[name])]
    text_names = [name for name in sample if name not in values and name not in clock_names]

    def select(names: set[str]) -> list[str]:
        return [name for name in values if normalize_name(name) in names]

    digit_clock_names = [name for name in select(known.TIME_OF_DAY_NAMES) if not (values[name] > 240_000).any()]

    def append_time_of_day(names: list[str]) -> list[str]:
        hours = _find_parts_by_name(sample.drop(columns=names), values, ["hour", "minute", "second"])
        digits = [name for name in digit_clock_names if name not in names]
        if len(sample) < 3 or sample[names].dropna().duplicated().any():
            return names + (clock_names[:1] or hours or digits[:1])
        named = [name for name in clock_names if normalize_name(name) in known.TIME_OF_DAY_NAMES]  # not a duration
        return names + (named[:1] or (hours if len(names) > 1 else []))

    encoded = [name for name in select(TIME_NAMES) if _decode_dates(name, values[name], options) is not None]
    yield from (append_time_of_day([name]) for name in text_names + encoded)
    parts = _find_parts_by_name(sample, values, ["year", "month", "day"]) or _find_parts_by_values(sample)
    if 0 < len(parts) < 3 and (days := select(known.DAY_OF_YEAR_NAMES)):
        yield append_time_of_day([parts[0], days[0]])
    elif len(parts) == 1:
        yield from ([*parts, name] for name in select(WEEK_NAMES))
    elif parts:
        yield append_time_of_day(parts) if len(parts) == 3 else parts
    for name in text_names:
        if normalize_name(name) in TIME_NAMES and sample[name].count():
            problem = f"Cannot parse {sample[name].dropna().iloc[0]!r} in column {name!r} as a date."
            raise OptionMismatchError(f"{problem} Set date_format, {_NO_TIME_FIX}", "date_format")
    yield from ([name] for name in clock_names + select(TIME_NAMES))
    yield from ([name] for name in select(known.AMBIGUOUS_TIME_NAMES) if _is_monotonic(values[name], strict=True))
    yield from ([name] for name in parts[:1])
    yield from ([name] for name in select({"t", "step"}) if _is_restarting_counter(values[name]))
    for name, column in values.items():
        if _is_monotonic(column) and (_is_counter(column) or _decode_dates(name, column, options) is not None):
            yield [name]


def _find_parts_by_name(sample: pd.DataFrame, values: dict[str, Array], parts: list[str]) -> list[str]:
    """Return a column for each of `parts`, up to the first that has none. Month labels need no known column name."""
    columns: list[str] = []
    for part in parts:
        names = [name for name in sample if normalize_name(name.partition("/")[0]) in DATE_PARTS[part][0]]
        names = [name for name in names if name in values and name not in columns and _fits_part(part, values[name])]
        if part == "month" and not names:
            names = [name for name in sample if name not in values and is_month_label(sample[name])]
        if not names:
            break
        columns.append(names[0])
    return columns


def is_month_label(column: pd.Series) -> bool:
    """Return whether a text column holds labels of months or quarters."""
    return dates.parse_months(column.dropna().head(SAMPLE_CELLS)).notna().mean() > _MIN_MATCH_FRACTION


def _find_parts_by_values(sample: pd.DataFrame) -> list[str]:
    """Return the leading columns if their values are a year, a month and optionally a day and an hour."""
    parts: list[str] = []
    for name, (low, high) in zip(sample, [(0, 9999), (1, 12), (1, 31), (0, 23)]):
        column = sample[name].dropna()
        if column.dtype.kind not in "iuf" or (column.astype(float) % 1).any() or not column.between(low, high).all():
            break
        max_fraction = _MAX_JUMP_FRACTION if parts else _MAX_YEAR_JUMP_FRACTION
        if (column.diff().abs() > 1).mean() > max_fraction or (parts and column.max() < high - 1):
            break
        parts.append(name)
    return parts if len(parts) > 1 else []


def _fits_part(part: str, values: Array) -> bool:
    """Return whether the values are valid for a date component: `yy` may be a coordinate, and `mm` rainfall."""
    values, (_, low, high) = values[~np.isnan(values)], DATE_PARTS[part]
    is_valid = (values % 1 == 0) & (values >= low) & (values <= high)
    is_decimal_year = part == "year" and _is_monotonic(values, strict=True)
    return len(values) > 0 and (bool(is_valid.mean() >= _MIN_STRICT_FRACTION) or is_decimal_year)


def _is_counter(values: Array) -> bool:
    """Return whether the values advance by a constant step, apart from a few gaps or from rounding."""
    values = values[~np.isnan(values)]
    if len(values) < 4 or not _is_monotonic(values):
        return False
    step = np.median(steps := np.diff(np.sort(values)))
    is_ramp = abs(values - np.linspace(values[0], values[-1], len(values))).max() <= _MAX_RAMP_ERROR * step
    is_even = (np.abs(steps - step) <= _STEP_TOLERANCE * step).mean() > _MIN_MATCH_FRACTION
    return bool(step > 0 and (is_even or (is_ramp and len(values) >= _MIN_RAMP_ROWS)))


def _is_restarting_counter(values: Array) -> bool:
    """Return whether the values repeatedly count up from one start, like the times of stacked trajectories."""
    steps = np.diff(values)[values[1:] != values[0]]
    return bool(len(steps) > max(5, len(values) / 2) and steps[0] > 0 and np.allclose(steps, steps[0], _STEP_TOLERANCE))


def _is_monotonic(values: Array, strict: bool = False) -> bool:
    steps, min_fraction = np.diff(values[~np.isnan(values)]), _MIN_STRICT_FRACTION if strict else _MIN_MATCH_FRACTION
    return len(steps) > 0 and bool(max((steps > 0).mean(), (steps < 0).mean()) >= min_fraction)


def parse_time(columns: pd.DataFrame, options: ReaderOptions) -> pd.Series | None:
    """Return the time in one column, in a date and a time of day, or in the components of a date; None if invalid."""
    first, others, date_format = columns.iloc[:, 0], columns.iloc[:, 1:], options.date_format
    if is_numeric(first) and date_format in (None, "excel"):
        values = parse_numbers(first, options, strict=False)
        if (decoded := _decode_dates(str(first.name), values, options)) is None:
            numbers = first if first.dtype in (np.int64, np.float32) else pd.Series(values, first.index)
            return numbers if others.empty else _parse_date_parts(columns)
        times: pd.Series | None = pd.Series(decoded, first.index)
    elif not others.empty and re.search("%[HIXT]", date_format or ""):
        text = _format_cells(first).str.cat([_format_cells(others[name]) for name in others], " ")
        return dates.parse_dates(text, date_format)
    else:
        text = _format_cells(first) if first.dtype.kind in "iuf" else first
        times = dates.parse_dates(text, date_format, has_hour_column=not others.empty and first.duplicated().any())
    if times is None or others.empty or times.dtype.kind != "M":
        return times
    local = times.dropna().dt.tz_localize(None)
    return times if (local != local.dt.normalize()).any() else times + _parse_durations(others)


def _decode_dates(name: str, values: Array, options: ReaderOptions) -> pd.DatetimeIndex | None:
    """Decode numbers such as 20240131, and serial dates if the name or a step of a 24th of a day indicates them."""
    if options.date_format == "excel":
        return dates.parse_serial_dates(values, check_range=False)
    step = np.abs(np.diff(values[:2])).sum()
    is_subdaily = step > 0 and np.isclose(1 / step, [24, *_PERIODS_PER_DAY, 1440], rtol=0.01).any()
    is_serial = is_subdaily or re.search("date|datum|fecha|^(ds|day|week|month)$", normalize_name(name))
    serial_dates = dates.parse_serial_dates(values) if is_serial else None
    return dates.parse_digit_dates(values) if serial_dates is None else serial_dates


def _format_cells(column: pd.Series) -> pd.Series:
    return column.astype("str").str.removesuffix(".0")


def _parse_durations(columns: pd.DataFrame) -> pd.Series:
    """Return the time since the start of the date, from one column or from hours, minutes and seconds."""
    column = columns.iloc[:, 0]
    if column.dtype.kind == "m":
        return column
    if not is_numeric(column):
        seconds = dates.parse_times_of_day(column)
    elif columns.shape[1] > 1:
        seconds = columns.iloc[:, :3].apply(pd.to_numeric, errors="coerce") @ [3600, 60, 1][: columns.shape[1]]
    else:
        numbers = pd.Series(parse_numbers(column, ReaderOptions(), strict=False), column.index)
        seconds = _decode_time_of_day(numbers, column.name)
    return pd.to_timedelta(seconds, unit="s").dt.round("us").dt.as_unit("us")


def _decode_time_of_day(numbers: pd.Series, name: str) -> pd.Series:
    """Return seconds from hours, HH.MM, HHMM, HHMMSS, fractions of a day, periods of a day or days of a month."""
    minimum, maximum, fractions = numbers.min(), numbers.max(), set((numbers.dropna() % 1).round(2).unique()) - {0}
    if fractions and maximum <= 1 and normalize_name(name) not in DATE_PARTS["hour"][0]:
        return (numbers * 86_400).round()
    if maximum <= 24 and "hhmm" not in normalize_name(name):
        is_hh_mm = fractions and max(fractions) < 0.6 and fractions != {0.5}
        return (3600 * (numbers // 1) + numbers % 1 * (6000 if is_hh_mm else 3600)).round()
    if minimum == 1 and 28 <= maximum <= 31:
        return (numbers - 1) * 86_400
    if minimum in (0, 1) and (period_count := maximum + 1 - minimum) in _PERIODS_PER_DAY:
        return (numbers - minimum) * 86_400 / period_count
    digits = numbers if maximum > 2400 else 100 * numbers
    hours, minutes, seconds = digits // 10_000, digits // 100 % 100, digits % 100
    if max(minutes.max(), seconds.max()) >= 60 or not (0 < hours.max() <= 24 or "hhmm" in normalize_name(name)):
        raise UserError(f"Column {name!r} must hold hours, from 0 to 24 or as HHMM. Convert it, {_NO_TIME_FIX}")
    return 3600 * hours + 60 * minutes + seconds


def _parse_date_parts(columns: pd.DataFrame) -> pd.Series:
    """Return dates from a year and its month, quarter, ISO week or day of the year, and any finer components."""
    year, period, *finer = (pd.to_numeric(columns[name], errors="coerce").astype(float) for name in columns)
    if year.max() < 100:
        year = year + np.where(year + 2000 < dates.CENTURY_PIVOT, 2000, 1900)
    name, maximum = normalize_name(columns.columns[1]), period.max()
    is_unnamed = name not in DATE_PARTS["month"][0] | WEEK_NAMES
    if name in known.DAY_OF_YEAR_NAMES or (is_unnamed and maximum > 53):
        times, used_count = dates.build_dates(year, 1) + (period - 1) * pd.Timedelta(days=1), 2
    elif name in WEEK_NAMES or (is_unnamed and maximum > 13):  # Monday; ISO week 1 contains 4 January
        fourth = dates.build_dates(year, 1, 4)
        times, used_count = fourth + (7 * (period - 1) - fourth.dt.day_of_week) * pd.Timedelta(days=1), 2
    else:
        is_quarter = name in ("quarter", "qtr") or (is_unnamed and maximum == 4 < len(year) and not finer)
        month = (3 * period - 2 if is_quarter else period).fillna(dates.parse_months(columns.iloc[:, 1]))
        times, used_count = dates.build_dates(year, month, *finer[:1]), 3
    return times + _parse_durations(columns.iloc[:, used_count:]) if columns.shape[1] > used_count else times
