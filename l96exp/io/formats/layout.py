"""Inference of the separator, the header and the first data row of a text table from its first lines."""

import csv
import re
from collections import Counter
from statistics import fmean

from l96exp.errors import UserError
from l96exp.io.names import AMBIGUOUS_TIME_NAMES, DATE_PARTS, ROW_NUMBER_NAMES, TIME_NAMES, normalize_name
from l96exp.io.numeric import MISSING_WORDS, is_number

WHITESPACE = " "  # as a separator: any run of spaces and tabs
_INDEX_NAMES = TIME_NAMES | AMBIGUOUS_TIME_NAMES | ROW_NUMBER_NAMES | DATE_PARTS["year"][0]
_INDEX_NAMES |= {"n", "no", "nr", "i", "k"}
_DATE = re.compile(r"\d+[-/.: ]\w+[-/.: ]\d|\d+[-/:]\d")
_UNIT = re.compile(
    r"[(\[].*[)\]]|-+|.{0,4}[%°²³^$€].{0,2}|[^\s/]{1,4}/[^\s/]{1,4}|\w+[-/ ]?mm[-/ ].*|hh:mm.*|\d+[sdn]"
    r"|[mkMGµnch]?([msglLVAWJNKC]|Wh|Pa|Hz|bar|mol)\d?"
    r"|(?i:deg.{0,6}|units?|utc|gmt|ts|rn|smp|avg|h|sec|min|ft|cfs|pp[mb]|psu|mph|kts?|ka)"
)
# Applies to the tab-joined cells: a key with a colon, a reference, or a date.
_CITATION = re.compile(r"^[^\t:]*: |:\t[^:]*$|\bdoi[:.]|https?:|\bet al\b|\t\d+[-/]\w+[-/]\d+", re.IGNORECASE)
# Weaker evidence, which a name may contain too: a bibliographic word, a lone conjunction, an initial, or a single year.
_POSSIBLE_CITATION = re.compile(
    r"(?i:\b(journal|proceedings|annals|bulletin|university|institute|copyright|courtesy|(un)?published|thesis)\b)|©"
    r"|\t(and|of|the|by|&)\t|[\t ][A-Z]\.(\t|$)|^\D*[\t(](19|20)\d\d([\t)]\D*)?$"
)
_MIN_DIGIT_FRACTION, _MIN_NUMERIC_LINES = 0.25, 5  # of a data line's characters; fewer such lines may be metadata
_MIN_SPLIT_FRACTION = 0.7  # of the lines that a separator must split into equally many cells; bounds ragged rows
_MIN_COLUMN_FRACTION, _MIN_ROW_FRACTION = 0.3, 0.6  # of the cells that are valid in a numeric column, and in a data row
_MAX_HEADER_ROWS, _MAX_METADATA_ROWS = 4, 2  # rows of names, units and tags; data-like rows above the header

type Row = list[str]


def split_line(line: str, separator: str) -> Row:
    """Return the stripped cells of one line."""
    line = " ".join(line.split()) if separator == WHITESPACE else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def select_typical_lines(lines: list[str]) -> list[str]:
    """Return lines that are data despite a long preamble: the second half of those with many digits."""
    words = ("".join(re.findall(r"\w", line[:200])) for line in lines)
    numeric = [line for line, w in zip(lines, words) if sum(map(str.isdecimal, w)) >= _MIN_DIGIT_FRACTION * len(w)]
    lines = numeric if len(numeric) >= _MIN_NUMERIC_LINES else lines
    return lines[len(lines) // 2 :]


def find_separator(lines: list[str], decimal: str | None) -> str:
    """Return the first candidate that splits most of the typical `lines` into equally many cells."""
    are_decimal_commas = all(re.fullmatch(r"[^,]*|[-+]?[\d.]+,\d\S{0,20}", word) for word in " ".join(lines).split())
    for separator in "\t;|" if decimal == "comma" and are_decimal_commas else "\t;|,":
        rows = [split_line(line, separator) for line in lines if separator in line]
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        # "1,5 2,5" has decimal commas and is separated by whitespace.
        is_spaced = separator == "," and rows and any(re.fullmatch(r"\d+ +[-+]?\d+", c) for c in rows[-1] + rows[0])
        if width > 1 and count >= _MIN_SPLIT_FRACTION * len(lines) and not is_spaced:
            return separator
    return WHITESPACE


def find_data_start(rows: list[Row], typical: list[Row]) -> tuple[int, int, int] | None:
    """Return the index of the first row after any metadata, that of the first data row, and the column count."""
    width = Counter(map(len, typical)).most_common(1)[0][0] if typical else 0
    typical = [row for row in typical if len(row) == width]
    numeric = [k for k, cells in enumerate(zip(*typical)) if fmean(map(is_number, cells)) > _MIN_COLUMN_FRACTION]
    numeric = numeric or [k for k in range(width) if any(is_number(row[k]) for row in rows if len(row) == width)]
    if not numeric and width > 1 and all(row[0][:1].isdigit() and set(row[1:]) <= {*MISSING_WORDS} for row in typical):
        # The sample has no measurements, so only the dates identify the data rows.
        return next((0, k, width) for k, row in enumerate(rows) if len(row) == width and row[0][:1].isdigit())

    def find_numeric_row(start: int) -> int | None:
        for index in range(start, len(rows)):
            cells = [rows[index][k] for k in numeric if len(rows[index]) == width]
            is_valid = sum(is_number(cell) or cell in MISSING_WORDS for cell in cells) > _MIN_ROW_FRACTION * len(cells)
            if is_valid and any(map(is_number, cells)) and not _is_numeric_header(rows, index):
                while index > start and _is_corrupt_data(rows[index - 1], rows[index], is_first=index == start + 1):
                    index -= 1
                return index
        return None

    start, first = 0, find_numeric_row(0)
    for index in range(len(rows)) if width > 1 else ():
        # Numeric rows above a row of names are metadata, such as a latitude, unless they resemble the data.
        names = [] if _has_values(rows[index]) else [cell for cell in rows[index] if cell not in MISSING_WORDS]
        if first is None or index <= first or len(set(names)) < max(2, len(numeric)):
            continue
        if (next_first := find_numeric_row(index)) is None or rows[index] in rows[:first]:
            break
        similar = [row for row in rows[first:index] if _classify_cells(row) == _classify_cells(typical[0])]
        if len(similar) > _MAX_METADATA_ROWS or any(_DATE.match(cell) for row in similar for cell in row):
            break
        if similar and (not _has_index_name(rows[index]) or any(map(_has_index_name, rows[start:first]))):
            raise UserError(f"{', '.join(names)[:80]!r} may be the header or a remark. Start non-table lines with #.")
        start, first = index, next_first
    return None if first is None else (start, first, width)


def find_header(above: list[Row], data: list[Row], width: int) -> Row | None:
    """Return the row of names nearest to the data, skipping rows of units, or None if there is none."""
    data = [row for row in data if len(row) == width]
    used_width = next((k for k in range(width, 1, -1) if any(row[k - 1] for row in data)), 1)
    header = None
    for distance, row in enumerate(reversed(above[-_MAX_HEADER_ROWS:])):
        is_title = width > 1 and not any(row[1:]) and used_width > 1
        is_metadata = _CITATION.search("\t".join(row)) or (header and _has_values(row))
        if len(row) < used_width - 1 or any(row[width:]) or is_title or (is_metadata and not _has_index_name(row)):
            if header:
                break
        elif header and not _is_annotation(header, row):
            break
        elif header or not distance or len(above[-1]) <= width or _has_index_name(row):
            header = row
    if header is None or len(header) >= used_width:
        return header and (header + [""] * width)[:width]
    has_row_numbers = any([row[0] for row in data] == [str(k + base) for k in range(len(data))] for base in (0, 1))
    # R and pandas leave row numbers unnamed; whitespace splits a date from its time of day.
    if (has_row_numbers and not _has_index_name(header[:1])) or all(re.match(r"\d+:\d\d", row[1]) for row in data):
        return ["", *header, *[""] * width][:width]
    problem = f"The header needs a name for each of the {width} columns; it has {len(header)}: {', '.join(header)[:80]}"
    raise UserError(f"{problem}. Add the missing name, or remove the header and select among x0, x1, ... in columns.")


def is_possible_citation(row: Row) -> bool:
    """Return whether a row of names has a feature of a citation, and does not start with the name of an index."""
    return bool(row[0] and not _has_index_name(row[:1]) and _POSSIBLE_CITATION.search("\t".join(row)))


def is_footer(cells: Row, width: int) -> bool:
    """Return whether a trailing line is prose, such as the name of the source."""
    is_prose = bool(re.match(r"[^\W\d]|[*©(`]", cells[0])) and cells[0] not in MISSING_WORDS
    return is_prose and (len(cells) != width or not any(map(is_number, cells)))


def _has_index_name(row: Row) -> bool:
    names = [cell for cell in row[:3] if not _UNIT.fullmatch(cell) and not re.match(r"[^(\[:]*\d", cell)]
    return any(normalize_name(name) in _INDEX_NAMES for name in names)


def _has_values(row: Row) -> bool:
    return not _has_index_name(row[:1]) and any(is_number(cell) or _DATE.match(cell) for cell in row)


def _classify_cells(row: Row) -> list[bool]:
    return [cell in MISSING_WORDS or cell[0].isdigit() or is_number(cell) for cell in row]


def _is_annotation(row: Row, above: Row) -> bool:
    """Return whether a row gives units or a repeated tag for the names above it. Raise `UserError` if ambiguous."""
    cells, unit_count = list(filter(None, row)), sum(bool(_UNIT.fullmatch(cell)) for cell in row)
    if _has_index_name(row):
        return _has_index_name(above) and unit_count > 1
    lacks_index_name = any(_has_index_name([name]) and _UNIT.fullmatch(cell or "-") for name, cell in zip(above, row))
    is_tag = len(cells) > 2 and len(set(cells[1:])) == 1
    if lacks_index_name or is_tag or len(cells) < sum(map(bool, above)) - 1:
        return True
    could_be_names = (row[0] and unit_count < len(cells)) or all(len(cell) == 1 and cell.isupper() for cell in cells)
    if could_be_names and unit_count >= len(cells) / 2 and not _has_index_name(above):
        problem = f"{', '.join(row)[:60]!r} may be the header, or the units of {', '.join(above)[:60]!r}."
        raise UserError(f"{problem} Remove the line that is not the header.")
    return unit_count >= len(cells) / 2


def _is_numeric_header(rows: list[Row], index: int) -> bool:
    """Return whether a row of numbers belongs to the header: 0, 1, 2; (1), (2); or station numbers after `date`."""
    row, cells = rows[index], [cell for cell in rows[index] if cell]
    is_range = cells == [str(k) if index == 0 else f"({k + 1})" for k in range(len(cells))]
    is_named = _has_index_name(row[:1]) and sum(other[:1] == row[:1] for other in rows[:9]) <= 1 < len(row)
    return len(rows) > 1 and (is_range or is_named)


def _is_corrupt_data(row: Row, below: Row, is_first: bool) -> bool:
    """Return whether a row with missing or invalid cells is data. A header may hold numbers, but no date."""
    dates = [(cell, other) for cell, other in zip(row, below) if cell[:1].isdigit() and not is_number(cell)]
    is_dated = any(re.sub(r"\d+", "0", cell) == re.sub(r"\d+", "0", other) for cell, other in dates)
    is_numeric = sum(map(is_number, row)) >= len(row) / 2 and not _has_index_name(row[:1]) and row[0] != "(1)"
    is_missing = set(row[1:] or row) <= {*MISSING_WORDS} and (row[0] in MISSING_WORDS or row[0] == below[0])
    is_malformed = len(row) == 1 and bool(re.search(r"^#|(^|[^\w.])\d+[.,．]\d", row[0]))
    return len(row) == len(below) and (is_dated or is_missing or (not is_first and (is_numeric or is_malformed)))
