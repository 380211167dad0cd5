"""HDF5 files."""

from pathlib import Path

import h5py
import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.table import ReadRequest, Table
from l96exp.io.variables import build_variables_table


def read_table(path: Path, request: ReadRequest) -> Table:
    """Read the selected datasets, which are named by paths such as `run/state`."""
    with h5py.File(path, "r") as file:
        if any("pandas_type" in group.attrs for group in file.values() if group is not None):
            raise UserError(f"pandas wrote {path.name}, and its HDF5 files may hold pickles. Save it with to_parquet.")
        datasets = list_datasets(file)
        shapes = {name: dataset.shape for name, dataset in datasets.items()}
        return build_variables_table(shapes, lambda name: _load_dataset(datasets[name]), request)


def list_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Return the numeric and compound datasets by path, except those stored in other files."""
    names: list[str] = []
    file.visit(names.append)
    return {
        name: item
        for name in names
        if isinstance(item := file[name], h5py.Dataset) and item.shape and item.dtype.kind in "iufbV"
        if not item.external and not item.is_virtual
    }


def _load_dataset(dataset: h5py.Dataset) -> Array:
    """Return the values, after applying the CF attributes for missing and packed values."""
    values, attributes = dataset[...], dataset.attrs
    for name in {"_FillValue", "missing_value"} & set(attributes):
        values = np.where(np.isin(values, attributes[name]), np.nan, values)
    if "scale_factor" in attributes or "add_offset" in attributes:
        values = values.astype(float) * attributes.get("scale_factor", 1) + attributes.get("add_offset", 0)
    return values
