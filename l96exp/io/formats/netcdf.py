"""NetCDF files. xarray provides the dimensions and coordinates, and netCDF4 the values."""

import warnings
from dataclasses import replace
from pathlib import Path

import netCDF4
import numpy as np
import xarray

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.named_axes import build_xarray_table
from l96exp.io.table import ReadRequest, Table

_MASK_ATTRIBUTES = {"_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"}


def read_table(path: Path, request: ReadRequest) -> Table:
    """Read the selected variables, unpacked, with NaN for the values that the CF conventions define as missing."""
    with netCDF4.Dataset(path) as file, warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        group, _, variable = (request.options.variable or "").rpartition("/")
        store = xarray.backends.NetCDF4DataStore(file, group=group or None)
        dataset = xarray.open_dataset(store, decode_times=False, decode_timedelta=False)
        if not dataset.data_vars:
            hint = f" Set variable to group/name, for one of: {', '.join(file.groups)}." if file.groups else ""
            raise UserError(f"{path.name} holds no data variables.{hint}")

        def load_array(array: xarray.DataArray) -> Array:
            """Unlike xarray, netCDF4 masks `valid_range` and the default fill value, which bytes do not have."""
            if array.dtype.kind not in "iuf":
                return array.to_numpy()
            stored = file[f"{group}/{array.name}"]
            stored.set_auto_scale(True)
            stored.set_auto_mask(stored.dtype.itemsize > 1 or bool(_MASK_ATTRIBUTES & set(stored.ncattrs())))
            values = stored[...]
            return values.astype(float).filled(np.nan) if np.ma.is_masked(values) else np.asarray(values)

        options = request.options.model_copy(update={"variable": variable or None})
        return build_xarray_table(dataset, replace(request, options=options), load_array)
