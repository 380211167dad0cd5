"""Excel and OpenDocument spreadsheets. A sheet is converted to tab-separated text and parsed as such."""

import io
import re
from collections.abc import Sequence
from datetime import date, time, timedelta
from pathlib import Path
from zipfile import ZipFile, is_zipfile

from python_calamine import CalamineWorkbook

from l96exp.errors import UserError
from l96exp.io.formats.text import SAMPLE_LINES, parse_text
from l96exp.io.names import OptionMismatchError
from l96exp.io.table import MAX_UNPACKED_BYTES, ReadRequest, Table, check_byte_count, check_value_count


def read_table(path: Path, request: ReadRequest) -> Table:
    """Read the sheet that `variable` names, or else the only one with numbers."""
    if is_zipfile(path):
        _check_sheet_sizes(path)
    with CalamineWorkbook.from_path(path) as book:
        variable, hint = request.options.variable, f"Set variable to one of: {', '.join(book.sheet_names)}."
        names = [name for name in book.sheet_names if variable is None or name.casefold() == variable.casefold()]
        if not names:
            raise OptionMismatchError(f"{path.name} has no sheet {variable!r}. {hint}", "variable")
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
        sheets = [sheet for sheet in sheets if _has_numbers(sheet.to_python(nrows=SAMPLE_LINES))] or sheets
        if len(sheets) > 1:
            raise UserError(f"{path.name} holds {len(sheets)} sheets. {hint}")
        rows, leading_lines = sheets[0].to_python(), "\n" * (sheets[0].start or [0])[0]  # keeps the row numbers
    time_columns = {index for row in rows[:SAMPLE_LINES] for index, cell in enumerate(row) if isinstance(cell, time)}
    lines = ("\t".join(_format_cell(cell, k in time_columns) for k, cell in enumerate(row)) for row in rows)
    return parse_text(io.StringIO(leading_lines + "\n".join(lines)), path.name, request, separator="\t")


def _check_sheet_sizes(path: Path) -> None:
    """Check the bounding rectangle that each sheet's XML declares, all of which calamine allocates."""
    with ZipFile(path) as archive:
        byte_count = sum(item.file_size for item in archive.infolist())
        check_byte_count(byte_count, MAX_UNPACKED_BYTES, f"{path.name}, once unpacked,")
        for name in archive.namelist():
            with archive.open(name) as member:
                if corner := re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', member.read(4000)):
                    width = sum((letter - ord("@")) * 26**power for power, letter in enumerate(corner[1][::-1]))
                    check_value_count([width, int(corner[2])], f"a sheet of {path.name}")


def _has_numbers(rows: Sequence[Sequence[object]]) -> bool:
    return sum(any(isinstance(cell, int | float) for cell in row) for row in rows) > 1


def _format_cell(cell: object, is_time_column: bool) -> str:
    """Return the cell as text. calamine gives 24:00 as a timedelta, or in the format hh:mm as 1 January 1900."""
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds(), 3), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    if isinstance(cell, str):
        return " ".join(cell.replace('"', "").split())
    return "24:00:00" if is_time_column and cell == date(1900, 1, 1) else str(cell).removesuffix(".0")
