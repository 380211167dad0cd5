"""Conversion of arrays, lists, and pandas and xarray objects to tables."""

import sys

import numpy as np
import pandas as pd

from l96exp.errors import UserError
from l96exp.io.named_axes import build_xarray_table
from l96exp.io.names import ROW_NUMBER_NAMES, normalize_name
from l96exp.io.table import ReadRequest, Table, build_array_table, normalize_frame


def build_memory_table(data: object, request: ReadRequest) -> Table:
    """Return the table for an in-memory object, which is not modified."""
    if isinstance(data, pd.Series):
        data = data.to_frame("" if data.name is None or isinstance(data.name, int) else data.name)
    if isinstance(data, pd.DataFrame):
        return _build_frame_table(data, request.options.series_column)
    # xarray is slow to import, and is already imported if `data` is one of its objects.
    if (xarray := sys.modules.get("xarray")) and isinstance(data, xarray.DataArray | xarray.Dataset):
        return build_xarray_table(data, request)
    if isinstance(data, list | tuple | range) or hasattr(data, "__array__"):
        return build_array_table(np.asanyarray(data) if np.ma.isMaskedArray(data) else np.asarray(data), request)
    types = "a file, an array, a Series, a DataFrame, a DataArray or a list of them"
    raise UserError(f"data must be {types}; got {type(data).__name__}. Convert it to one of these.")


def _build_frame_table(frame: pd.DataFrame, series_column: str | None) -> Table:
    index, cells = frame.index, normalize_frame(frame)
    if index.dtype.kind in "iu" and normalize_name(str(index.name or "index")) in ROW_NUMBER_NAMES - {"id"}:
        return Table(cells, row_numbers=index if index.is_monotonic_increasing and index.is_unique else None)
    identifies_series = index.name is not None and index.name == series_column
    if (isinstance(index, pd.PeriodIndex) or index.dtype.kind in "Mmiuf") and not identifies_series:
        return Table(cells, times=index)
    # A text index or a MultiIndex is read as columns.
    cells = normalize_frame(cells.set_axis(index).reset_index(allow_duplicates=True))
    is_dated = [isinstance(level, pd.DatetimeIndex | pd.PeriodIndex) for level in getattr(index, "levels", [])]
    if sorted(is_dated) == [False, True] and series_column is None:
        labels = cells.iloc[:, is_dated.index(False)]
        return Table(cells.drop(columns=labels.name), series_labels=labels)
    return Table(cells)
