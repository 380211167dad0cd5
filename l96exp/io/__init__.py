"""Reading files and in-memory objects into evenly spaced series.

source -> `Table` (formats/, memory.py) -> `ParsedTable` (columns.py) -> `RawData` (reader.py, time_axis.py)
The detection thresholds in this package are heuristics, not fitted values. Their comments state what they bound.
"""

from l96exp.io.names import OptionMismatchError, parse_column_names
from l96exp.io.paths import expand_paths
from l96exp.io.reader import RawData, RawSeries, read_data

__all__ = ["OptionMismatchError", "RawData", "RawSeries", "SamplingInterval"]
__all__ += ["expand_paths", "parse_column_names", "read_data"]
