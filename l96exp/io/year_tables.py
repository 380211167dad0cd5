"""Wide tables with a row per year and a column per month, as climate records are published."""

import re

import numpy as np
import pandas as pd

from l96exp.io.dates import MONTH_NUMBERS
from l96exp.io.numeric import parse_numbers
from l96exp.parameters.reader_options import ReaderOptions


def find_month_columns(cells: pd.DataFrame) -> list[str]:
    """Return the twelve columns from January to December if they follow a column of years, and otherwise none."""
    names = list(cells.columns[:30])
    numbers = [str(MONTH_NUMBERS.get(name.lower().rstrip("."), re.sub("^[mM]?0?", "", name))) for name in names]
    for first in range(1, len(names) - 11):
        if numbers[first : first + 12] == [str(month) for month in range(1, 13)]:
            years = pd.to_numeric(cells[names[first - 1]], errors="coerce").dropna()
            if len(years) and (years % 1 == 0).all() and years.between(1000, 3000).all():
                return names[first : first + 12]
    return []


def stack_months(cells: pd.DataFrame, months: list[str], options: ReaderOptions) -> pd.DataFrame:
    """Return a row per month up to the last value, with `date`, `value` and the columns that precede the year."""
    year_index = cells.columns.get_loc(months[0]) - 1
    years = pd.to_numeric(cells.iloc[:, year_index], errors="coerce")
    cells, years = cells[years.notna()], years.dropna().to_numpy(dtype=int)
    values = np.column_stack([parse_numbers(cells[month], options) for month in months]).ravel()
    dates = (12 * (years[:, None] - 1970) + np.arange(12)).ravel().astype("datetime64[M]").astype("datetime64[s]")
    stacked = cells.iloc[np.arange(len(cells)).repeat(12), :year_index].assign(date=dates, value=values)
    return stacked[dates <= dates[~np.isnan(values)].max(initial=dates.min())]
