"""`Table`, the common form of all files and in-memory objects, and the limits on its size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from l96exp.arrays import Array, require_memory
from l96exp.errors import UserError
from l96exp.io.names import is_listed, make_names_unique
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.sampling_interval import SamplingInterval

MAX_FILE_BYTES = 4_000_000_000  # `MAX_VALUES` in float64
MAX_UNPACKED_BYTES = 1_000_000_000  # of compressed text or a spreadsheet
MAX_VALUES = 500_000_000  # 16 GB with the copies that reading makes
_MAX_WIDE_CHANNELS = 200  # an array with more columns than this, and than rows, is taken to be transposed


@dataclass(frozen=True)
class ReadRequest:
    """The user's options, and the channels of a trained model, if any."""

    options: ReaderOptions
    channels: tuple[str, ...] = ()

    def selects_column(self, name: str, default: bool = False) -> bool:
        """Return whether the column is a requested channel, or `default` if no channels are requested."""
        requested = self.options.columns or ",".join(self.channels)
        return is_listed(name, requested) if requested else default


@dataclass(frozen=True)
class Table:
    """Rows and named columns, as the source has them."""

    cells: pd.DataFrame  # the index is named "line" or "row", and numbers the rows for messages
    times: pd.Index | None = None  # (rows,), if the source stores the time apart from the columns
    row_numbers: pd.Index | None = None  # a DataFrame's integer index, used if no column holds the time
    series_labels: pd.Series | None = None  # (rows,), if the source has an axis of series
    sampling_interval: SamplingInterval | None = None  # overrides the inferred interval
    notes: tuple[str, ...] = ()


def normalize_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with distinct column names (x0, x1, ... for pandas' 0, 1, ...) and rows numbered from 1.

    Binary cells become text, and nested cells such as lists become the name of their type.
    """
    names = [" ".join(map(str, name)) if isinstance(name, tuple) else name for name in frame.columns]
    integers = [name for name in names if isinstance(name, int | np.integer)]
    if integers == list(range(len(integers))):
        names = [f"x{name}" if isinstance(name, int | np.integer) else name for name in names]
    cells = frame.set_axis(make_names_unique(names), axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))
    for name, dtype in cells.dtypes.items():
        if dtype.kind in "OSV" and pd.api.types.infer_dtype(cells[name]) not in ("string", "period", "categorical"):
            cells[name] = cells[name].astype(object).map(_flatten_cell)
    return cells


def _flatten_cell(cell: object) -> object:
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return type(cell).__name__ if pd.api.types.is_list_like(cell) else cell


def build_array_table(array: Array, request: ReadRequest) -> Table:
    """Return the table for a record array, or for shape (time,), (time, channels) or (series, time, channels)."""
    check_value_count(array.shape, "the array")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.names:
        return Table(normalize_frame(pd.DataFrame(array.ravel())))
    # An axis of length 1, as in a MATLAB row vector, is the time only in a one-row history for a trained model.
    is_history = array.ndim == 2 and array.shape[1] == len(request.channels)
    if array.ndim > 3 or (array.ndim > 1 and array.shape[-2] == 1 and not is_history):
        array = np.atleast_1d(array.squeeze())
    if array.ndim not in (1, 2, 3) or array.dtype.kind not in "iufbO" or not array.size:
        requirement = "An array must hold real numbers, as (time, channels) or (series, time, channels)"
        raise UserError(f"{requirement}; got {array.dtype} with shape {array.shape}. Convert or reshape it.")
    rows = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    if isinstance(rows, np.ma.MaskedArray):
        rows = np.ma.filled(rows.astype(float), np.nan)
    if array.ndim == 2 and len(request.channels) != rows.shape[1] > max(len(rows), _MAX_WIDE_CHANNELS):
        raise UserError(f"Time must be the first axis; got shape {array.shape}. Pass the transpose.")
    labels = pd.Series(np.arange(len(array)).repeat(array.shape[1])) if array.ndim == 3 else None
    return Table(normalize_frame(pd.DataFrame(rows, copy=False).infer_objects()), series_labels=labels)


def check_byte_count(byte_count: int, limit: int, source: str) -> None:
    """Raise `UserError` if `byte_count` exceeds `limit`."""
    if byte_count > limit:
        raise UserError(f"Up to {limit / 1e9:g} GB are read; {source} has more. Reduce its size.")


def check_value_count(shape: Iterable[int], source: str) -> None:
    """Raise `UserError` if an array of this shape exceeds `MAX_VALUES` or the machine's memory."""
    if (count := math.prod(map(int, shape))) > MAX_VALUES:
        raise UserError(f"Up to {MAX_VALUES:,} values are read; {source} has {count:,}. Reduce its size.")
    require_memory(32 * count, f"Reading {source}", "Reduce its size.")  # four float64 copies
