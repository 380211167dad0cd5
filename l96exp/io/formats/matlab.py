"""MATLAB files: the classic formats, and version 7.3, which is HDF5."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from scipy.io.matlab import MatlabOpaque, loadmat, matfile_version, varmats_from_mat, whosmat

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.table import ReadRequest, Table
from l96exp.io.variables import Shapes, build_variables_table

_NUMERIC = {"double", "single", "logical", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def read_table(path: Path, request: ReadRequest) -> Table:
    """Read the selected numeric arrays. The fields of a struct are named like `result/x`."""
    if matfile_version(path)[0] == 2:
        return _read_hdf5(path, request)
    with path.open("rb") as file:
        variables = _list_variables(file)
    names = [name for name, _, kind in variables if kind in ("struct", "cell", "opaque")]
    fields = dict(_flatten_struct(loadmat(path, variable_names=names, simplify_cells=True)))
    arrays = {name: item for name, item in fields.items() if isinstance(item, np.ndarray) and item.dtype.kind in "iufb"}
    shapes = {name: shape for name, shape, kind in variables if kind in _NUMERIC and not name.startswith("__")}
    shapes |= {name: array.shape for name, array in arrays.items()}

    def load_array(name: str) -> Array:
        return arrays[name] if name in arrays else loadmat(path, variable_names=[name])[name]

    containers = {name: _count_values(value) for name, value in fields.items() if name not in arrays}
    return _build_table(shapes, containers, load_array, request)


def _list_variables(file: IO[bytes]) -> list[tuple[str, tuple[int, ...], str]]:
    try:
        return whosmat(file)
    except TypeError:  # raised for an object without dimensions, such as a string or a table
        parts = varmats_from_mat(file)
    return [item for _, part in parts for item in _list_variables(part)] if parts[1:] else [(parts[0][0], (), "opaque")]


def _flatten_struct(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in struct.items():
        yield from _flatten_struct(value, f"{prefix}{name}/") if isinstance(value, dict) else [(prefix + name, value)]


def _count_values(value: Any) -> float:
    """Return the number of values in the numeric arrays of a container; infinity for a table, which is opaque."""
    if isinstance(value, MatlabOpaque):
        return math.inf if str(value["_Class"].item()).endswith("table") else 0
    if isinstance(value, dict | list) or (isinstance(value, np.ndarray) and value.dtype.kind == "O"):
        return sum(map(_count_values, value.values() if isinstance(value, dict) else getattr(value, "flat", value)))
    return np.size(value) * (np.asarray(value).dtype.kind in "iufb")


def _read_hdf5(path: Path, request: ReadRequest) -> Table:
    """Read version 7.3. MATLAB is column-major, so HDF5 shows the axes reversed. `#refs#` holds what cells contain."""
    from l96exp.io.formats.hdf5 import h5py, list_datasets  # an optional dependency

    with h5py.File(path, "r") as file:
        datasets = {name: item for name, item in list_datasets(file).items() if not item.attrs.get("MATLAB_empty")}
        kinds = {name: np.bytes_(file[name].attrs.get("MATLAB_class", "")).decode() for name in [*file, *datasets]}
        shapes = {name: dataset.shape[::-1] for name, dataset in datasets.items() if kinds[name] in _NUMERIC}
        nested_count = sum(math.prod(shapes.pop(name)) for name in list(shapes) if name.startswith("#"))
        containers = {name: nested_count for name in kinds if kinds[name].endswith(("cell", "table"))}
        return _build_table(shapes, containers, lambda name: datasets[name][...].T, request)


def _build_table(shapes: Shapes, sizes: dict[str, Any], load: Callable[[str], Array], request: ReadRequest) -> Table:
    """Refuse a container that `variable` names, or whose value count in `sizes` shows that it holds the data."""
    variable, largest_count = request.options.variable, max([2, *map(math.prod, shapes.values())])
    for name, count in sizes.items():
        if name == variable or (variable is None and count >= largest_count):
            problem = f"{name!r} is a MATLAB cell array, struct array or table, which cannot be read."
            hint = "Save it as a numeric array of (series, time, channels) or with writetable."
            raise UserError(f"{problem} {hint} To read another array, name it in variable.")
    return build_variables_table(shapes, load, request)
