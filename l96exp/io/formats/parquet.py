"""Parquet files."""

from pathlib import Path

import pandas as pd
from pyarrow.parquet import read_metadata

from l96exp.io.table import ReadRequest, Table, check_value_count, normalize_frame


def read_table(path: Path, request: ReadRequest) -> Table:
    """Read the table. A stored index becomes a column, as does a named RangeIndex, which is stored as metadata."""
    metadata = read_metadata(path)
    check_value_count([metadata.num_rows, metadata.num_columns], path.name)
    frame = pd.read_parquet(path)
    has_default_index = isinstance(frame.index, pd.RangeIndex) and frame.index.name is None
    return Table(normalize_frame(frame if has_default_index else frame.reset_index(allow_duplicates=True)))
