"""Selection among the named arrays of an NPZ, MATLAB, HDF5 or NetCDF file."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.names import TIME_NAMES, OptionMismatchError, format_names, parse_column_names
from l96exp.io.table import ReadRequest, Table, build_array_table, check_value_count, normalize_frame

type Shapes = Mapping[str, tuple[int, ...]]


def select_variables(shapes: Shapes, variable: str | None) -> list[str]:
    """Return the arrays that `variable` names, or else the only non-scalar one. Raise `UserError` otherwise."""
    candidates = [name for name, shape in shapes.items() if math.prod(shape) > 1] or list(shapes)
    if variable is None and len(candidates) == 1:
        return candidates
    if variable is not None:
        with suppress(UserError):
            return parse_column_names(variable, list(shapes))
    problem = f"holds {len(candidates)} candidate arrays" if variable is None else f"has no array {variable!r}"
    choices = format_names([f"{name} {shapes[name]}" for name in candidates], 30) or "none"
    raise OptionMismatchError(f"The file {problem}. Set variable to one of: {choices}; or several, as a,b.", "variable")


def build_variables_table(shapes: Shapes, load: Callable[[str], Array], request: ReadRequest) -> Table:
    """Load the selected arrays as columns, with the vector named `time` or `t` if its length fits."""
    variable, time_column = request.options.variable, (request.options.time_column or "").casefold()
    vectors = [name for name, shape in shapes.items() if 1 < math.prod(shape) == max(shape) and name != variable]
    time_names = [name for name in vectors if name.casefold() == time_column]
    time_names = time_names or [name for name in vectors if name.split("/")[-1].lower() in TIME_NAMES | {"t", "tout"}]
    others = {name: shape for name, shape in shapes.items() if name not in time_names}
    names = select_variables(shapes if variable or not others else others, variable)
    time_names = [name for name in time_names if name not in names and math.prod(shapes[name]) in shapes[names[0]]]
    check_value_count([sum(math.prod(shapes[name]) for name in names)], ", ".join(names))
    times = load(time_names[0]).ravel() if time_names else np.empty(0)
    tables = {}
    for name in names:
        array = load(name)
        is_transposed = array.ndim == 2 and len(array) != len(times) == array.shape[1]  # as SciPy's solvers return it
        tables[name] = build_array_table(array.T if is_transposed else array, request)
    table = tables[names[0]] if len(names) == 1 else _join_tables(tables)
    series_count = 1 if table.series_labels is None else table.series_labels.nunique()
    if series_count * len(times) == len(table.cells):
        times = np.tile(times.astype(str if times.dtype.kind == "S" else times.dtype.newbyteorder("=")), series_count)
        if time_column != "none" and times.dtype.kind in "iufMm":
            return replace(table, times=pd.Index(times, name=time_names[0]))
        table.cells.insert(0, time_names[0], times)
    return table


def _join_tables(tables: dict[str, Table]) -> Table:
    if len({len(table.cells) for table in tables.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(table.cells):,}" for name, table in tables.items())
        raise UserError(f"The arrays in variable need equally many rows; {lengths}. Omit those that differ.")
    blocks = [
        table.cells.set_axis([name], axis=1) if table.cells.shape[1] == 1 else table.cells.add_prefix(f"{name}_")
        for name, table in tables.items()
    ]
    return replace(next(iter(tables.values())), cells=normalize_frame(pd.concat(blocks, axis=1)))
