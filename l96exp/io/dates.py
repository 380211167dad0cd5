"""Parsing of dates and times of day. One format must fit the whole column."""

import re
import shlex
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.numeric import count_decimals
from l96exp.io.time_zones import UTC_OFFSET_PATTERN, restore_time_zone

# 9:30, 18.00.00, 18h30, 9 PM, or a range such as 09:00-10:00. Groups: hour, minute, second, A or P.
TIME_OF_DAY_PATTERN = r"(?i)^(\d+)(?:[:.h](\d\d)(?:[:.](\d\d(?:[.,]\d+)?))?|h)? ?(?:([AP])M)?(?: ?[-–] ?\d+:\d\d)?$"
CENTURY_PIVOT = 2040  # two-digit years lie before this year
_MONTH_NAMES = (
    "january february march april may june july august september october november december "
    "januar februar märz april mai juni juli august september oktober november dezember "
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre "
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre "
    "djf jfm fma mam amj mjj jja jas aso son ond ndj m01 m02 m03 m04 m05 m06 m07 m08 m09 m10 m11 m12"
)
# Names and their abbreviations, three-month seasons (their central month) and quarters (their first month).
MONTH_NUMBERS = {name[:length]: k % 12 + 1 for k, name in enumerate(_MONTH_NAMES.split()) for length in (3, 4, 10)}
MONTH_NUMBERS |= {f"{prefix}{quarter}": 3 * quarter - 2 for prefix in ("q", "q0") for quarter in range(1, 5)}
_DAY_FORMATS = ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y", "%d %b %y", "%d%b%Y")
_MONTH_FORMATS = ("%b-%y", "%b %Y", "%B %Y", "%b-%Y", "%Y %b", "%Y-%b", "%YM%m", "%m/%Y")
_TIME_FORMATS = (" %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", " %H.%M", " %H.%M.%S")
_DIGIT_FORMATS = {8: "%Y%m%d", 6: "%Y%m", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_BLOCK_ROWS = 200_000  # bounds the memory of one call to the parser
_EXAMPLE_CELLS, _MIN_VALID_FRACTION = 20, 0.5  # cells that suggest formats; fraction of the column that one must parse
_STEP_TOLERANCE = 0.11  # relative; months of 28 to 31 days count as even steps


def parse_dates(column: pd.Series, date_format: str | None, has_hour_column: bool = False) -> pd.Series | None:
    """Return the column as dates, with NaT for invalid cells, or None if most cells are invalid.

    Times without a date become seconds. Between day-first and month-first formats the more even spacing decides, or
    with `has_hour_column` the shorter span. A tie raises `UserError`.
    """
    if column.dtype.kind in "Mm" or isinstance(column.dtype, pd.PeriodDtype):
        return column
    text = column.astype("str")
    if not date_format and len(text) > _BLOCK_ROWS:
        with suppress(pa.ArrowInvalid):  # Arrow parses valid ISO dates faster than pandas, and without a copy
            return pd.Series(np.asarray(pa.array(text).cast(pa.timestamp("us"))), text.index, copy=False)
    text = text.str.strip()
    if not (example := next((cell for cell in text.dropna().head(_EXAMPLE_CELLS) if re.search(r"\d", cell)), None)):
        return None
    if date_format:
        return _parse_best_format(text, [date_format])
    if ":" in example and re.match(TIME_OF_DAY_PATTERN, example):
        seconds = parse_times_of_day(text).dropna()
        if seconds.max() <= 86_400:  # a time of day, not an elapsed time
            seconds[:] = np.unwrap(seconds, period=86_400)
        return seconds.reindex(text.index)
    if re.fullmatch(r"\d{4}[- ]?Q[1-4]|Q[1-4][- /]?\d{4}", example):
        quarters = text.str.replace(r"Q(\d)\W?(\d{4})", r"\2Q\1", regex=True).str.extract(r"^(\d{4})\W?Q([1-4])$")
        return build_dates(quarters[0].astype(float), 3 * quarters[1].astype(float) - 2)
    if re.fullmatch(r"\d{4}-?W\d\d", example):
        return _parse_best_format(text.str.replace("-", "") + "1", ["%GW%V%u"])
    if re.match(r"\d{4}-\d\d(-\d\d|$)", example) and (dates := _parse_best_format(text, ["ISO8601"])) is not None:
        return dates
    return _parse_best_format(text, _list_formats(example), has_hour_column)


def build_dates(year: pd.Series, month: pd.Series | int, day: pd.Series | int = 1) -> pd.Series:
    """Return dates from their components, with NaT for invalid ones."""
    return pd.to_datetime(pd.DataFrame({"year": year, "month": month, "day": day}), errors="coerce")


def parse_months(column: pd.Series) -> pd.Series:
    """Return the month number of each label in `MONTH_NUMBERS`, and NaN for other cells."""
    return column.astype("str").str.strip(" .").str.lower().map(MONTH_NUMBERS).astype(float)


def parse_times_of_day(column: pd.Series) -> pd.Series:
    """Return the seconds since midnight of each cell that matches `TIME_OF_DAY_PATTERN`, and NaN for others."""
    codes, distinct = pd.factorize(column.astype("str").str.strip(), use_na_sentinel=False)
    parts = distinct.str.upper().str.replace(",", ".").str.extract(TIME_OF_DAY_PATTERN)
    hour, minute, second = (parts[k].astype(float) for k in range(3))
    hour = hour.where(parts[3].isna(), hour % 12 + 12 * (parts[3] == "P"))
    return pd.Series((3600 * hour + 60 * minute.fillna(0) + second.fillna(0)).to_numpy()[codes], column.index)


def parse_digit_dates(numbers: Array) -> pd.DatetimeIndex | None:
    """Return numbers such as 20240131 or 202401 as dates, if all are valid and in the years 1600 to 2199."""
    minimum, maximum = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
    for length, date_format in _DIGIT_FORMATS.items():
        if 1.6 * 10 ** (length - 1) <= minimum <= maximum < 2.2 * 10 ** (length - 1) and not (numbers % 1 > 0).any():
            dates = pd.to_datetime(pd.array(numbers, "Int64").astype("str"), format=date_format, errors="coerce")
            return dates if np.array_equal(dates.isna(), np.isnan(numbers)) else None
    return None


def parse_serial_dates(days: Array, check_range: bool = True) -> pd.DatetimeIndex | None:
    """Return Excel's serial dates as dates. With `check_range`, they must start after 1900 and end in 1970 to 2039.

    That range excludes row numbers, days since 1960 or 1970, and modified Julian dates since 1999.
    """
    if check_range and not (np.fmin.reduce(days) > 366 and 25_569 <= np.fmax.reduce(days) < 51_136):
        return None
    dates = pd.to_datetime(days, unit="D", origin="1899-12-30").round("ms").as_unit("us")
    # A saved file has few decimals: 43831.042 is 01:00.
    tolerance = pd.Timedelta(days=0.51 * 10.0 ** -max(count_decimals(days) or 9, 2))
    candidates = (dates.round(unit) for unit in ("h", "15min", "5min", "min", "s"))
    return next((rounded for rounded in candidates if abs(rounded - dates).max() <= tolerance), dates)


def _list_formats(example: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(example, dayfirst=is_day_first) for is_day_first in (False, True)]
    formats = [guess for guess in guesses if guess and not re.match(r"%Y.*%d.*%m", guess)]  # never year-day-month
    days = [*_DAY_FORMATS, "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%Y-%m-%d"]
    others = [day + time for day in days for time in _TIME_FORMATS] if re.search(r" \d+[:.]\d", example) else days
    return list(dict.fromkeys(["ISO8601", *formats, *others, *_MONTH_FORMATS]))


def _parse_best_format(text: pd.Series, formats: list[str], has_hour_column: bool = False) -> pd.Series | None:
    examples = text.dropna().head(_EXAMPLE_CELLS)
    results = {name: _parse_format(text, name) for name in formats if _parse_format(examples, name).notna().any()}
    results = {name: dates for name, dates in results.items() if dates.count() >= _MIN_VALID_FRACTION * text.count()}
    if len(results) < 2:
        return next(iter(results.values()), None)
    scores = {name: _score_dates(dates, has_hour_column) for name, dates in results.items()}
    best, *tied = (name for name in scores if scores[name] == max(scores.values()))
    if alternative := next((name for name in tied if not results[name].equals(results[best])), None):
        hint = f"Set date_format={shlex.quote(best)} or date_format={shlex.quote(alternative)}."
        raise UserError(f"{examples.iloc[0]!r} in column {text.name!r} can be read day first or month first. {hint}")
    return results[best]


def _parse_format(text: pd.Series, date_format: str) -> pd.Series:
    def parse_blocks(cells: pd.Series, date_format: str, utc: bool) -> pd.Series:
        blocks = (cells.iloc[start : start + _BLOCK_ROWS] for start in range(0, len(cells), _BLOCK_ROWS))
        return pd.concat(pd.to_datetime(block, format=date_format, errors="coerce", utc=utc) for block in blocks)

    has_offset = any(":" in cell and re.search(UTC_OFFSET_PATTERN, cell) for cell in text.dropna()[:_EXAMPLE_CELLS])
    try:
        dates = parse_blocks(text, date_format, utc=has_offset)
        if has_offset and (date_format == "ISO8601" or date_format.endswith("%z")):
            local_text = text.str.replace(UTC_OFFSET_PATTERN, "", regex=True)
            dates = restore_time_zone(dates, parse_blocks(local_text, date_format.removesuffix("%z").strip(), False))
    except (ValueError, re.error) as error:
        raise UserError(f"Cannot parse the dates as {date_format!r}: {error}. Check date_format.") from None
    if dates.isna().any() and (is_midnight := text.str.contains(r"[ T]24:00", na=False)).any():
        day_starts = _parse_format(text[is_midnight].str.replace("24:00", "00:00", n=1), date_format)
        dates = dates.fillna(day_starts + pd.Timedelta(days=1))
    if "%y" in date_format:
        dates = dates.mask(dates.dt.year >= CENTURY_PIVOT, dates - pd.DateOffset(years=100))
    return dates


def _score_dates(dates: pd.Series, has_hour_column: bool) -> tuple[int, float]:
    """Return the number of valid dates, then the negative span or the fraction of even steps."""
    days = dates.dropna().drop_duplicates().sort_values().diff().dt.total_seconds().dropna() / 86_400
    even_fraction = ((days - days.median()).abs() <= _STEP_TOLERANCE * days.median()).mean() if len(days) else 0.0
    return int(dates.count()), float(-days.sum() if has_hour_column else even_fraction)
