"""Formatting of tables as text, and as CSV that is escaped to open in a spreadsheet."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

CSV_DIGITS = 6  # significant digits in a report's files; about the precision of float32


def format_cell(value: object) -> str:
    """Format a value with three significant digits, or as an empty string if it is missing."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
    return "" if value is None else str(value)


def find_nonempty_columns(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Return the names of the columns that hold at least one value."""
    return [name for name in (rows[0] if rows else ()) if any(format_cell(row.get(name)) for row in rows)]


def format_text_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Format rows as plain text in aligned columns."""
    names = find_nonempty_columns(rows)
    lines = [names, *([format_cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def csv_bytes(table: pd.DataFrame, digits: int | None = None) -> bytes:
    """Return the table as CSV without its index. A cell that could run as a formula gets a leading quote."""
    text_columns = table.select_dtypes(["object", "str"]).columns
    escaped = table.assign(**{name: table[name].map(_escape_formula) for name in text_columns}).rename(
        columns=_escape_formula
    )
    return escaped.to_csv(index=False, float_format=digits and f"%.{digits}g", lineterminator="\n").encode()


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
