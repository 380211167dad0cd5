"""Conversion of cells to floats: number notations, and missing-value markers such as NA and -999."""

import re
import shlex
from contextlib import suppress

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.names import OptionMismatchError
from l96exp.parameters.reader_options import ReaderOptions

MISSING_WORDS = ["", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "None", "-", "--", "?", "."]
MISSING_WORDS += ["<NA>", "–", "—", "..", "missing", "n.a.", "N.A.", "-nan"]
_COMMON_MARKER = re.compile(r"-99+(\.9+)?|999+\.9+|9999+|-?(888+|777+|32767|32768)|65535|-200|-?[\d.]+e\+[2-9]\d")
_UNSIGNED = r"[$€£¥]?\s?(\d[\d.,'’\s]*|[.,]\d+)([eEdD][-+]?\d+)?\s?[%$€£¥]?"
_NUMBER = re.compile(rf"[-+−]?{_UNSIGNED}|{_UNSIGNED}-|[$€£¥]?\s?\({_UNSIGNED}\)|[-+]?[Ii]nf(inity)?")
_ACCOUNTING_NEGATIVE = r"^\(([0-9.,]+)%?\)$|^([0-9.,]*[0-9])-$"
_GROUPED = r"[-+]?[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+(?:{mark}[0-9]*)?"
_FLOAT = r"(?i)[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)"
SAMPLE_CELLS = 200  # non-empty cells that determine the type of a column; bounds the cost
_MIN_REFERENCE_COUNT = 10  # fewer values give no range against which another value is outlying
_MAX_UNCOMMON_MARKER = -9  # a repeated, isolated extreme above it, such as 0 or -1, only gets a note
_MIN_NOTE_DISTANCE = 0.1  # of a common marker from the other values, in their range; bounds false notes


def is_number(cell: str) -> bool:
    """Return whether the text has the form of a number in any supported notation."""
    return bool(_NUMBER.fullmatch(cell))


def is_numeric(column: pd.Series) -> bool:
    """Return whether most of the column's first `SAMPLE_CELLS` non-empty cells are numbers."""
    if column.dtype.kind in "iufbMm":
        return column.dtype.kind in "iufb"
    return not np.isnan(parse_numbers(column[:10_000].dropna()[:SAMPLE_CELLS], ReaderOptions(), strict=False)).all()


def count_decimals(values: Array) -> int | None:
    """Return the number of decimals to which the values were rounded, or None if it exceeds 9."""
    return next((count for count in range(10) if np.array_equal(values.round(count), values, equal_nan=True)), None)


def parse_numbers(column: pd.Series, options: ReaderOptions, strict: bool = True) -> Array:
    """Return the column as floats of shape (rows,): NaN for a missing cell, and all NaN if most cells are no numbers.

    An invalid or ambiguous cell raises `UserError` if `strict`. Otherwise an invalid cell is NaN.
    """
    if column.dtype.kind in "iufb":
        return _mask_markers(column.to_numpy(dtype=float, na_value=np.nan), options.missing)
    values, is_text = np.full(len(column), np.nan), column.notna().to_numpy(copy=True)
    if column.dtype.kind in "Mmc" or isinstance(column.dtype, pd.PeriodDtype):
        return values
    if not isinstance(column.dtype, pd.StringDtype):  # numbers mixed with text
        is_real = np.array([isinstance(cell, (int, float, np.integer, np.floating, np.bool)) for cell in column], bool)
        values[is_real] = column[is_real].to_numpy(dtype=float)
        is_text &= ~is_real
    cells = column[is_text].astype("str").str.strip()
    cells = cells.where(~cells.isin([*MISSING_WORDS, *(options.missing or "").split(",")]))
    text = cells.str.replace("−", "-").str.replace("['’ \u00a0\u202f$€£¥]|%$", "", regex=True)
    is_accounting = text.str.match(_ACCOUNTING_NEGATIVE, na=False)
    text = text.mask(is_accounting, "-" + text[is_accounting].str.strip("()%-"))
    text = _normalize_separators(text, options.decimal, strict)
    is_valid = text.str.fullmatch(_FLOAT, na=False)
    values[is_text] = parsed = text.where(is_valid).astype("float64[pyarrow]").to_numpy(dtype=float, na_value=np.nan)
    if len(invalid := cells[~is_valid].dropna()) > np.count_nonzero(~np.isnan(values)):
        return np.full(len(column), np.nan)
    if strict and len(invalid):
        # A cell with a digit, such as <0.5 or 12*, is a measurement that `missing` would discard.
        markers = shlex.quote(",".join(filter(None, [options.missing, invalid.iloc[0]])))
        hint = "" if re.search(r"^(?!#).*\d|,", invalid.iloc[0]) else f" If it is a marker, set missing={markers}."
        raise UserError(f"{_format_cell(invalid)}, which is not a number. Correct it, or set columns to omit it.{hint}")
    if strict and is_accounting.any():
        # Parentheses also flag provisional values. A minus sign elsewhere, or an isolated result, indicates that.
        others = _mask_markers(parsed[is_valid & ~is_accounting], options.missing)
        others, highest = others[~np.isnan(others)], parsed[is_accounting].max()
        if (others < 0).any() or (len(others) >= _MIN_REFERENCE_COUNT and others.min() - highest > 2 * np.ptp(others)):
            raise UserError(f"{_format_cell(cells[is_accounting])}, whose sign is ambiguous. Write a plain number.")
    return _mask_markers(values, options.missing)


def _format_cell(cells: pd.Series) -> str:
    return f"In column {cells.name!r}, {cells.index.name} {cells.index[0]} has {cells.iloc[0]!r}"


def _normalize_separators(text: pd.Series, decimal: str | None, strict: bool) -> pd.Series:
    """Convert to Python's float syntax. Without `decimal`, 1,234 raises if `strict` and is 1234 otherwise."""
    text = text.str.replace(r"([0-9])[dD]([-+]?[0-9])", r"\1e\2", regex=True)
    with_comma = text[text.str.contains(",", regex=False, na=False)]
    is_grouped = with_comma.str.fullmatch(_GROUPED.format(group=",", mark=r"\."))
    has_points = text.str.fullmatch(_GROUPED.format(group=r"\.", mark=","), na=False)
    if decimal == "point":
        conflicts = with_comma[~is_grouped & with_comma.str.fullmatch("[-+]?[0-9.]*,[0-9]+")]
    else:
        conflicts = text[~has_points & text.str.fullmatch(r"[-+]?[0-9,]*\.[0-9]+", na=False) & has_points.any()]
    if strict and decimal and len(conflicts):
        raise OptionMismatchError(f"{_format_cell(conflicts)}, which contradicts decimal={decimal}.", "decimal")
    if decimal == "comma" or (not decimal and not is_grouped.all()):
        return text.mask(has_points, text.str.replace(".", "")).str.replace(",", ".")
    if strict and not decimal and len(with_comma) and not text.str.contains(r"\.|,.*,", na=False).any():
        raise UserError(f"{_format_cell(with_comma)}, which is ambiguous. Set decimal=comma or decimal=point.")
    return text.mask(is_grouped.reindex(text.index, fill_value=False), text.str.replace(",", ""))


def _mask_markers(values: Array, missing: str | None) -> Array:
    """Return the values with NaN for the numbers that `missing` lists, and for those whose square would overflow."""
    is_marker = np.abs(values) >= 1e150
    for item in (missing or "").replace("−", "-").split(","):
        with suppress(ValueError), np.errstate(over="ignore"):  # the item may be a word
            marker = float(item)
            is_marker |= (values == marker) | (values == float(np.float32(marker)))
            if abs(marker) >= 1e15:  # messages and file headers print such a marker rounded
                is_marker |= np.isclose(values, marker, rtol=1e-3)
    return np.where(is_marker, np.nan, values) if is_marker.any() else values


def check_for_markers(name: str, values: Array, missing: str | None) -> list[str]:
    """Raise `UserError` if a channel's minimum or maximum is a probable marker; return notes on possible ones."""
    if "none" in (missing or "").split(","):
        return []
    notes, minimum, maximum = [], np.nanmin(values), np.nanmax(values)
    for extreme in (minimum, maximum):
        text, count = f"{extreme:.7g}", int(np.count_nonzero(values == extreme))
        is_common = bool(_COMMON_MARKER.fullmatch(text))
        is_candidate = is_common or (count > 1 and float(f"{extreme:.4g}") == float(text))
        if not is_candidate or len(others := values[(minimum < values) & (values < maximum)]) < 3:
            continue
        distance, span = np.abs(others - extreme).min(), np.ptp(others)
        is_varied = len(np.unique(others[:: 1 + len(others) // 10_000])) >= _MIN_REFERENCE_COUNT  # not categorical
        is_isolated = (distance > span and (is_varied or is_common)) or (extreme < 0 <= others.min() and is_varied)
        option = f"missing={missing}," if missing else "missing="
        message = f"Column {name!r} holds {text} in {count:,} cell{'s' * (count > 1)}, apart from its other values. "
        message += f"If that marks a missing value, set {option}{text}"
        if is_isolated and (is_common or extreme <= _MAX_UNCOMMON_MARKER):
            raise UserError(f"{message}; if it is a measurement, set {option}none.")
        if is_isolated or (is_common and distance > _MIN_NOTE_DISTANCE * span):
            notes.append(f"{message}.")
    return notes
