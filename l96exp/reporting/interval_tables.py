"""Tables for a paper: values with their intervals, as text and as LaTeX."""

from pathlib import Path

import pandas as pd

from l96exp.outputs import write_file
from l96exp.reporting.tables import format_cell

_PROVISIONAL_MARK = "*"
_LEGEND = f"Brackets are 90% intervals. {_PROVISIONAL_MARK} marks a provisional point, which rests on too few fits."


def format_intervals(table: pd.DataFrame, column: str = "recommended_t_l") -> pd.Series:
    """Return `column` as text, such as `12 [9, 15]`, from its `_low` and `_high` columns and `provisional`."""

    def format_row(row: dict[str, object]) -> str:
        value, low, high = (format_cell(row.get(column + suffix)) for suffix in ("", "_low", "_high"))
        interval = f" [{low}, {high}]" if low and high else ""
        return f"{value}{interval}{_PROVISIONAL_MARK * (row.get('provisional') is True)}" if value else ""

    return pd.Series(map(format_row, table.to_dict("records")), table.index, str)


def pivot_intervals(table: pd.DataFrame, key: str, column: str = "recommended_t_l") -> pd.DataFrame:
    """Return `format_intervals` with a row for each `s`, and a column for each value of the column `key`."""
    cells = table.assign(text=format_intervals(table, column)).pivot(index="s", columns=key, values="text")
    return cells[table[key].unique()].fillna("").rename_axis(columns=None).reset_index()


def print_and_save_table(table: pd.DataFrame, stem: str, legend: str = _LEGEND) -> None:
    """Print a table and its legend, and write both to `<stem>.tex`. The table needs LaTeX's package booktabs."""
    cells = table.astype(object).map(format_cell)
    print(cells.to_string(index=False), legend, sep="\n")
    styler = cells.style.hide().format(escape="latex").format_index(escape="latex", axis="columns")
    latex = styler.to_latex(hrules=True, column_format="l" * len(table.columns))
    write_file(Path(f"{stem}.tex"), f"% {legend}\n{latex}".encode())
