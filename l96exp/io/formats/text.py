"""Delimited and whitespace-aligned text. Non-data lines are removed, and pandas parses the rest."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from l96exp.errors import UserError
from l96exp.io.formats import layout
from l96exp.io.formats.layout import WHITESPACE, Row, split_line
from l96exp.io.formats.lines import open_text, read_line_blocks
from l96exp.io.names import is_listed, make_names_unique
from l96exp.io.numeric import MISSING_WORDS, is_number
from l96exp.io.table import ReadRequest, Table, check_value_count
from l96exp.parameters.reader_options import ReaderOptions

SAMPLE_LINES, _MAX_PREAMBLE_LINES = 300, 6000  # non-comment and all lines; they bound the cost of inferring the layout
_MIN_GROUPING_RATIO = 10  # a column's integers exceed 1.234 by this factor if its point may group thousands
# No \s or \d in these: pandas would switch from Arrow's regular expressions to Python's, which are slower.
_COMMENT_MARK = "[ \t]*(?:#|%|//)+"
_SPREADSHEET_ERROR = "[ \t]*#(?:N/A|[A-Z/0]+[!?]|#+[,;\t])"
_HORIZONTAL_RULE = "[ \t|+:=-]*[-=]{3}[ \t|+:=-]*$|sep=.$|\x1a"
_SEPARATORS = ' \t\u00a0,;|"'


@dataclass(frozen=True)
class _Dialect:
    separator: str
    decimal_mark: str
    names: list[str]
    first_line: int  # of the data
    preamble: list[str]  # the title and header lines, which recur in concatenated files
    keeps_blank_lines: bool  # in a single column, a blank line is a missing value


def read_table(path: Path, request: ReadRequest) -> Table:
    """Read a text file."""
    with open_text(path) as file:
        return parse_text(file, path.name, request)


def parse_text(file: IO[str], file_name: str, request: ReadRequest, separator: str | None = None) -> Table:
    """Return the table in the text, indexed by line number."""
    dialect, frames, short_lines = None, list[pd.DataFrame](), list[int]()
    for lines, is_last in read_line_blocks(file):
        dialect = dialect or _infer_dialect(lines.head(_MAX_PREAMBLE_LINES), file_name, request, separator)
        if len(lines := _select_data_lines(lines, dialect, is_last)):
            check_value_count([sum(map(len, frames)) + len(lines), len(dialect.names)], file_name)
            short_lines += _find_short_lines(lines, dialect)
            frames.append(_parse_lines(lines, dialect, request.options))
    cells, notes = pd.concat(frames).rename_axis("line"), []
    if skipped_count := cells.index[-1] - cells.index[0] + 1 - len(cells):
        notes.append(f"Skipped {skipped_count:,} empty, comment or header lines between the rows.")
    if short_lines:
        notes.append(f"{len(short_lines):,} lines end early, first line {short_lines[0]}; NaN fills their last cells.")
    return Table(cells, notes=tuple(notes))


def _is_comment(lines: pd.Series) -> pd.Series:
    matches = lines.str.match(f"(?:{_COMMENT_MARK}|{_HORIZONTAL_RULE})")
    return matches & ~lines.str.match(_SPREADSHEET_ERROR) if matches.any() else matches


def _infer_dialect(lines: pd.Series, file_name: str, request: ReadRequest, separator: str | None) -> _Dialect:
    decimal = request.options.decimal
    sample = lines[~_is_comment(lines) & (lines.str.lstrip(_SEPARATORS) != "")].head(SAMPLE_LINES)
    typical = layout.select_typical_lines(sample.tolist())
    separator = separator or layout.find_separator(typical, decimal)
    rows = [split_line(line, separator) for line in sample]
    if not (bounds := layout.find_data_start(rows, [row for row, line in zip(rows, sample) if line in typical])):
        raise UserError(f"{file_name} holds no rows of numbers. Expected a row per time and a column per channel.")
    start, first, width = bounds
    is_after_blank = np.diff(sample.index) > 1  # for rows 1, 2, ...
    is_double_spaced = len(rows) > first + 2 and is_after_blank[first:].all()
    if not is_double_spaced:  # the header is in the last paragraph above the data
        start = max([start, *(1 + np.flatnonzero(is_after_blank[: max(first - 1, 0)]))])
    above, data, first_line = rows[start:first], rows[first:], int(sample.index[first])
    if separator == WHITESPACE:  # aligned names may contain single spaces
        aligned = [re.split(r"\s{2,}|\t", line.strip()) for line in sample.iloc[start:first]]
        above = [row if len(row) <= width or len(cells) != width else cells for row, cells in zip(above, aligned)]
    comments = lines.loc[first_line - 2 : first_line - 1].str.extract(f"^{_COMMENT_MARK}(.*)")[0].dropna()
    commented = [row for line in comments if len(row := split_line(line, separator)) == width]  # as NumPy writes it
    header = (uncommented := layout.find_header(above, data, width)) or layout.find_header(commented, data, width)
    if header and layout.is_possible_citation(header) and not any(map(request.selects_column, header)):
        if uncommented:
            hint = "Remove a citation; for a header, name the channels in columns."
            raise UserError(f"{', '.join(header)[:80]!r} may be a citation or the header. {hint}")
        header = None
    could_be_decimals = all(len(row) <= 2 and all(cell.lstrip("-").isdigit() for cell in row) for row in data)
    if header is None and above and separator == "," and decimal is None and could_be_decimals:
        raise UserError(f"{sample.iloc[first]!r} is one number (set decimal=comma) or two (set decimal=point).")
    names = make_names_unique(header or [""] * width)
    is_comma = decimal == "comma" if decimal else _has_decimal_commas(data, names, request)
    if above and not is_double_spaced:  # the data may start with empty rows
        between = lines.loc[sample.index[first - 1] + 1 : first_line - 1]
        first_line -= len(between) * bool((between.str.lstrip(_SEPARATORS) == "").all())
    preamble = [line for line in sample.iloc[:first] if not is_number(line)]
    return _Dialect(separator, ".,"[is_comma], names, first_line, preamble, width == 1 and not is_double_spaced)


def _has_decimal_commas(rows: list[Row], names: list[str], request: ReadRequest) -> bool:
    """Return whether some comma can only be decimal. Raise `UserError` for a column in which 1.234 may be 1234."""
    rows = [row for row in rows if len(row) == len(names)]
    has_commas = any("," in cell and re.fullmatch(r"[-+]?[\d.]*,(\d\d?|\d{4,})", cell) for row in rows for cell in row)
    for name, cells in zip(names, zip(*rows)):
        marked = [cell for cell in cells if "." in cell or "," in cell]
        if not marked or not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}(\.\d{3})+", cell) for cell in marked):
            continue
        integers = [int(cell) for cell in cells if cell.isdecimal()]
        is_outlying = integers and min(integers) > _MIN_GROUPING_RATIO * max(int(cell.split(".")[0]) for cell in marked)
        if (has_commas or is_outlying) and request.selects_column(name, default=True):
            reason = "another column has decimal commas" if has_commas else f"the column also has {integers[0]}"
            hint = "Set decimal=comma if its point groups thousands, and otherwise decimal=point."
            raise UserError(f"{marked[0]!r} in column {name!r} is ambiguous, since {reason}. {hint}")
    return has_commas


def _select_data_lines(lines: pd.Series, dialect: _Dialect, is_last: bool) -> pd.Series:
    """Return the lines without headers, comments, blank lines and, in the last block, the footer."""
    lines, separator, width = lines.loc[dialect.first_line :], dialect.separator, len(dialect.names)
    if (is_skipped := _is_comment(lines) | lines.isin(dialect.preamble)).any():
        lines = lines[~is_skipped]
    is_empty = (lines.str.lstrip(_SEPARATORS) == "").to_numpy()
    for index in np.flatnonzero(~is_empty)[::-1] if is_last else ():
        if index == 0 or not layout.is_footer(split_line(lines.iloc[index], separator), width):
            lines, is_empty = lines.iloc[: index + 1], is_empty[: index + 1]
            break
    if not is_empty.any():
        return lines
    is_row = dialect.keeps_blank_lines or (separator != WHITESPACE and lines.str.contains(separator, regex=False))
    return lines.mask(is_empty, separator.join(["NaN"] * width))[~is_empty | is_row]


def _find_short_lines(lines: pd.Series, dialect: _Dialect) -> list[int]:
    """Return the numbers of the lines with too few cells. Raise `UserError` if cells could be misassigned."""
    separator, width, line_numbers = dialect.separator, len(dialect.names), []
    if separator == WHITESPACE:
        split_lines = pc.ascii_split_whitespace(pa.array(lines.str.strip()))
    else:
        split_lines = pc.split_pattern(pa.array(lines), separator)
    for number, line in lines[np.asarray(pc.list_value_length(split_lines)) != width].items():
        cells = split_line(line, separator)  # slower, but handles quotes
        if any(cells[width:]) or (len(cells) < width and separator == WHITESPACE):
            hint = "Correct it, and write NaN for a missing value."
            raise UserError(f"Every row needs {width} cells; line {number} has {len(cells)}: {line[:60]!r}. {hint}")
        if len(cells) < width:
            line_numbers.append(number)
    return line_numbers


def _parse_lines(lines: pd.Series, dialect: _Dialect, options: ReaderOptions) -> pd.DataFrame:
    # Leading zeros are significant in a label, and in a date such as 01022024.
    text_columns = ",".join(filter(None, [options.series_column, options.date_format and options.time_column]))
    cells = pd.read_csv(
        io.BytesIO("\n".join(lines.to_numpy()).encode()),
        sep=r"\s+" if dialect.separator == WHITESPACE else dialect.separator,
        header=None,
        names=dialect.names,
        usecols=range(len(dialect.names)),  # ignores trailing empty cells
        index_col=False,
        dtype={name: "str" for name in dialect.names if is_listed(name, text_columns)} if text_columns else None,
        skipinitialspace=True,
        skip_blank_lines=False,
        na_values=MISSING_WORDS,
        decimal=dialect.decimal_mark,
        low_memory=False,
    )
    if len(cells) != len(lines):
        raise UserError(f"A quotation mark after line {lines.index[0]} is never closed. Close or remove it.")
    return cells.set_axis(lines.index)
