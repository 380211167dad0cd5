"""Conversion of xarray objects, in memory or from NetCDF, to tables. Axes and times follow the CF conventions."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.io.names import SERIES_NAMES, TIME_NAMES, are_default_names, normalize_name, parse_column_names
from l96exp.io.table import ReadRequest, Table, check_value_count, normalize_frame
from l96exp.io.time_axis import find_spacing
from l96exp.io.variables import select_variables
from l96exp.sampling_interval import SamplingInterval

_MODEL_CALENDARS = ("noleap", "365_day", "all_leap", "366_day", "360_day", "julian")
_CALENDARS = ("standard", "gregorian", "proleptic_gregorian", *_MODEL_CALENDARS)
_DEFAULT_3D_AXES = ["dim_0", "dim_1", "dim_2"]  # xarray's names for a plain array of (series, time, channels)
_MONTH_TOLERANCE = 0.05  # months; bounds the rounding error of times that count whole months


def build_xarray_table(data: Any, request: ReadRequest, load: Callable[[Any], Array] = np.asarray) -> Table:
    """Return a DataArray or Dataset as a table, with grids flattened to channels. `load` reads a variable's values."""
    is_dataset = hasattr(data, "data_vars")
    dataset = data if is_dataset else data.to_dataset(name="" if data.name in (None, *data.coords) else data.name)
    time_axis, time_name = _find_time_axis(dataset, request, is_dataset)
    arrays = _select_arrays(dataset, time_axis, time_name, request) if is_dataset else list(dataset.values())
    series_axis = _find_series_axis(arrays[0], time_axis, request.options.series_column)
    row_axes = [series_axis, time_axis] if series_axis else [time_axis]
    check_value_count([sum(array.size for array in arrays)], ", ".join(str(a.name) for a in arrays) or "the array")
    blocks = []
    for array in arrays:
        if series_axis and series_axis not in array.dims:
            raise UserError(f"{array.name} lacks the axis {series_axis!r} of the others. Omit it from variable.")
        ordered = array.copy(data=load(array)).transpose(*row_axes, ...)
        names = _name_channels(ordered, ordered.dims[len(row_axes) :], request, is_only_array=len(arrays) == 1)
        blocks.append(pd.DataFrame(ordered.to_numpy().reshape(-1, len(names)), columns=names, copy=False))
    times, interval = (None, None) if time_name is None else _decode_cf_times(dataset[time_name], load)
    labels, length = None, dataset.sizes[time_axis]
    if series_axis:
        labels = pd.Series(_format_labels(dataset[series_axis]), name=series_axis, dtype="category").repeat(length)
        times = None if times is None else times[np.arange(len(labels)) % length]
    return Table(normalize_frame(pd.concat(blocks, axis=1)), times, series_labels=labels, sampling_interval=interval)


def _find_time_axis(dataset: Any, request: ReadRequest, is_dataset: bool) -> tuple[str, str | None]:
    """Return the time dimension, and the variable that holds the times, if any."""
    axes = [axis for axis in dataset.dims if dataset.sizes[axis] > 1 or request.channels]
    vectors = {name: array for name, array in dataset.variables.items() if array.ndim == 1 and array.dims[0] in axes}
    time_column = request.options.time_column
    if time_column and time_column != "none" and "," not in time_column:
        name = parse_column_names(time_column, list(map(str, dict.fromkeys([*vectors, *axes]))), "time_column")[0]
        return (vectors[name].dims[0], name) if name in vectors else (name, None)
    names = [name for name in vectors if _is_time(dataset[name]) and (name in dataset.coords or not dataset.indexes)]
    names = names or [name for name in vectors if str(name).casefold() in TIME_NAMES | {"t"}]
    names = [name for name in names if vectors[name].size > 1] or names
    if len({vectors[name].dims for name in names}) > 1:
        raise UserError(f"The data have several time axes: {', '.join(names)}. Set time_column to one of them.")
    if names:
        return vectors[names[0]].dims[0], next((name for name in names if name in axes), names[0])
    names = [axis for axis in axes if str(axis).casefold() in TIME_NAMES | {"t", "step"}]
    names = names or [axis for axis in axes if axis in dataset.encoding.get("unlimited_dims", ())]
    others = [axis for axis in axes if not _is_series_axis(dataset, axis, request.options.series_column)]
    if not is_dataset and others and not names:  # the axis order of a plain array
        names = [others[1] if list(dataset.dims) == _DEFAULT_3D_AXES else others[0]]
    if not names and (not others or (len(others) > 1 and any(axis in dataset.coords for axis in others))):
        raise UserError(f"No axis is marked as the time. Set time_column to one of: {', '.join(dataset.dims)}.")
    axis = names[0] if names else max(others, key=lambda name: dataset.sizes[name])
    return axis, axis if axis in dataset.coords else None


def _is_time(array: Any) -> bool:
    is_marked = array.attrs.get("axis") == "T" or array.attrs.get("standard_name") == "time"
    is_decoded = array.dtype.kind == "M" or (array.dtype.kind == "O" and hasattr(array.to_numpy()[0], "timetuple"))
    return is_marked or is_decoded or " since " in str(array.attrs.get("units", ""))


def _is_series_axis(data: Any, axis: str, series_column: str | None) -> bool:
    if series_column:
        return axis.casefold() == series_column.casefold()
    return normalize_name(axis) in SERIES_NAMES or data[axis].attrs.get("standard_name") == "realization"


def _find_series_axis(array: Any, time_axis: str, series_column: str | None) -> str | None:
    axes = [axis for axis in array.dims if axis != time_axis]
    if list(array.dims) == _DEFAULT_3D_AXES and series_column is None:
        return axes[0]
    return next((axis for axis in axes if array.sizes[axis] > 1 and _is_series_axis(array, axis, series_column)), None)


def _select_arrays(dataset: Any, time_axis: str, time_name: str | None, request: ReadRequest) -> list[Any]:
    """Return the variables that `variable` names; by default all with one value per time, or else the only one."""
    bounds = {array.attrs.get(key) for array in dataset.variables.values() for key in ("bounds", "climatology")}
    arrays = {
        str(name): array
        for name, array in dataset.data_vars.items()
        if time_axis in array.dims and name != time_name and name not in bounds
        if not str(name).endswith(("_bnds", "_bounds")) and array.dtype.kind in "iufbO"
    }
    axes = {axis for array in arrays.values() for axis, size in array.sizes.items() if size > 1} - {time_axis}
    variable, series_column = request.options.variable, request.options.series_column
    if variable is None and arrays and all(_is_series_axis(dataset, axis, series_column) for axis in axes):
        return [array for array in arrays.values() if axes <= set(array.dims)] or list(arrays.values())
    return [arrays[name] for name in select_variables({name: array.shape for name, array in arrays.items()}, variable)]


def _name_channels(array: Any, axes: tuple[str, ...], request: ReadRequest, is_only_array: bool) -> list[str]:
    """Return `temp` for a scalar, the text labels or blanks along one axis, and `temp_lat5_lon10` on a grid."""
    axes = tuple(axis for axis in axes if array.sizes[axis] > 1)
    if len(axes) == 1 and is_only_array:
        is_positional = request.channels and are_default_names(request.channels)
        has_names = array[axes[0]].dtype.kind in "OSUT" and not is_positional
        return _format_labels(array[axes[0]]) if has_names else [""] * array.sizes[axes[0]]
    labels = [[f"{axis}{label}" for label in _format_labels(array[axis])] for axis in axes]
    return ["_".join(filter(None, [str(array.name), *point])) for point in itertools.product(*labels)]


def _format_labels(coordinate: Any) -> list[str]:
    values = coordinate.to_numpy()
    return [f"{value:g}" for value in values] if values.dtype.kind == "f" else values.astype(str).tolist()


def _decode_cf_times(coordinate: Any, load: Callable[[Any], Array]) -> tuple[pd.Index, SamplingInterval | None]:
    """Return an xarray coordinate as an index, and for a non-Gregorian calendar the interval in the stored unit."""
    name, units = coordinate.name, str(coordinate.attrs.get("units", ""))
    calendar = str(coordinate.attrs.get("calendar", "standard")).lower()
    if coordinate.dtype.kind not in "iuf" or " since " not in units or calendar not in _CALENDARS:
        return coordinate.to_index().rename(name), None
    if np.isnan(numbers := load(coordinate)).any():
        raise UserError(f"Every row needs a time; {name!r} has missing values. Remove them, or set time_column=none.")
    times = _decode_numbers(numbers, units, calendar).rename(name)
    spacing = find_spacing(pd.Index(np.unique(numbers))) if times.dtype == "O" or calendar in _MODEL_CALENDARS else None
    return times, spacing.time_axis.sampling_interval if spacing else None


def _decode_numbers(numbers: Array, units: str, calendar: str) -> pd.Index:
    import xarray  # slow to import

    if origin := re.match(r"\s*(month|year)s? since (\d+)(?:-(\d+))?(?:-(\d+))?", units, re.IGNORECASE):
        # Writers mean calendar months here, whereas CF defines a month as a twelfth of 365.24 days.
        months = numbers.astype(float) * (12 if origin[1].lower() == "year" else 1)
        if (np.abs(np.diff(months) - np.diff(months).round()) > _MONTH_TOLERANCE).any():
            return pd.Index(numbers)
        whole_months = (np.floor(months[0] + _MONTH_TOLERANCE) + (months - months[0]).round()).astype(int)
        starts = np.datetime64(f"{int(origin[2]):04}-{int(origin[3] or 1):02}") + whole_months
        days = int(origin[4] or 1) - 1 + 15 * (months[0] - whole_months[0] > 0.25)
        return pd.DatetimeIndex(starts.astype("datetime64[D]") + min(days, 27))
    coder = xarray.coders.CFDatetimeCoder(use_cftime=calendar in _MODEL_CALENDARS or None, time_unit="us")
    dates = coder.decode(xarray.Variable("time", numbers, {"units": units, "calendar": calendar})).to_numpy()
    if dates.dtype.kind != "M":
        return xarray.CFTimeIndex(dates)
    # Fractions of a day are inexact in binary: 01:00 must not become 00:59:59.999997.
    is_inexact = numbers.dtype.kind == "f" and units.lower().startswith(("day", "hour"))
    return pd.DatetimeIndex(dates).round("ms" if is_inexact else "ns")
