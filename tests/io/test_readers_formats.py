"""Binary and compressed files give the values that their own libraries wrote."""

import gzip
import struct
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray
from reader_helpers import (
    are_equal,
    build_daily_table,
    format_interval,
    generate_noise,
    get_next_times,
    get_values,
    read_source,
)
from scipy.io import savemat

from l96exp.errors import UserError
from l96exp.io.formats import lines

TABLE = build_daily_table()
VALUES, TIMES = TABLE[["flow", "level"]].to_numpy(), np.arange(60) / 2


def write_hdf5(name, **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)


def write_matlab_73(name, **arrays):
    """The layout that MATLAB writes: its own header, and then HDF5 with the axes reversed."""
    with h5py.File(name, "w", userblock_size=512) as file:
        for key, array in arrays.items():
            file[key] = np.atleast_2d(array).T
            file[key].attrs["MATLAB_class"] = np.bytes_("double")
    with Path(name).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


WRITERS = {
    "a.npy": (lambda name: np.save(name, VALUES), None),
    "a.npz": (lambda name: np.savez(name, values=VALUES, time=TIMES), "0.5"),
    "solver.npz": (lambda name: np.savez_compressed(name, y=VALUES.T, t=TIMES), "0.5"),
    "a.parquet": (lambda name: TABLE.set_index("date").to_parquet(name), "1 day"),
    "a.nc": (lambda name: TABLE.set_index("date").to_xarray().to_netcdf(name), "1 day"),
    "a.mat": (lambda name: savemat(name, {"x": VALUES, "t": TIMES, "dt": 0.5, "about": "a river"}), "0.5"),
    "struct.mat": (lambda name: savemat(name, {"result": {"x": VALUES, "t": TIMES}}), "0.5"),
    "v73.mat": (lambda name: write_matlab_73(name, x=VALUES, t=TIMES), "0.5"),
    "a.h5": (lambda name: write_hdf5(name, **{"run/state": VALUES, "run/time": TIMES}), "0.5"),
    **{f"a.csv.{kind}": (lambda name: TABLE.to_csv(name, index=False), "1 day") for kind in ("gz", "bz2", "xz", "zip")},
}


@pytest.mark.parametrize("name", WRITERS)
def test_format_round_trips_and_truncated_file_raises(name):
    write, step = WRITERS[name]
    write(name)
    data = read_source(name)
    assert are_equal(get_values(data), VALUES)
    assert (format_interval(data)) == step
    Path(name).write_bytes(Path(name).read_bytes()[:200])
    with pytest.raises(UserError):
        read_source(name)


def test_spreadsheet_title_and_text_sheet_are_skipped():
    table = TABLE.round({"flow": 2, "level": 4})
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"About": ["Measured at the weir"]}).to_excel(book, sheet_name="About", index=False)
        table.to_excel(book, sheet_name="River", index=False, startrow=2, startcol=1)
        book.sheets["River"]["B1"] = "Gauge 12"
    data = read_source("a.xlsx")
    assert data.channels == ("flow", "level")
    assert get_next_times(data)[0] == pd.Timestamp("2001-03-02")
    assert are_equal(get_values(data), table[["flow", "level"]])
    with pd.ExcelWriter("a.xlsx", mode="a") as book:
        table.head(9).to_excel(book, sheet_name="Lake", index=False)
    with pytest.raises(UserError, match="Set variable to one of: About, River, Lake"):
        read_source("a.xlsx")
    assert len(get_values(read_source("a.xlsx", variable="lake"))) == 9


def test_several_arrays_require_variable():
    np.savez("two.npz", a=generate_noise(9), b=generate_noise(9) + 1)
    with pytest.raises(UserError, match=r"Set variable to one of: a \(9,\), b"):
        read_source("two.npz")
    data = read_source("two.npz", variable="b,a")
    assert data.channels == ("b", "a")
    assert are_equal(get_values(data), np.c_[generate_noise(9) + 1, generate_noise(9)])


def write_netcdf(times, time_attributes, stored=None, kind="f8", **attributes):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("n", len(times))
        file.createVariable("n", "f8", "n").setncatts(time_attributes)
        file["n"][:] = times
        file.createVariable("v", kind, "n").setncatts(attributes)
        file["v"].set_auto_maskandscale(False)
        file["v"][:] = generate_noise(len(times)) if stored is None else stored
    return read_source("a.nc")


@pytest.mark.parametrize(
    ("stored", "kind", "attributes", "expected"),
    [
        ([1, netCDF4.default_fillvals["f4"], 3], "f4", {}, [1, np.nan, 3]),
        ([1, 500, 3], "f8", {"valid_range": [0, 100]}, [1, np.nan, 3]),
        ([2, -32767, 6], "i2", {"scale_factor": 0.5, "add_offset": 10.0}, [11, np.nan, 13]),
        ([2, -1, 6], "i2", {"missing_value": np.int16(-1)}, [2, np.nan, 6]),
        ([2, 255, 6], "u1", {}, [2, 255, 6]),
    ],
)
def test_netcdf_values_follow_the_cf_conventions(stored, kind, attributes, expected):
    data = write_netcdf([0, 1, 2], {"units": "days since 2000-01-01"}, stored, kind, **attributes)
    assert are_equal(get_values(data)[:, 0], expected)


MONTH_STARTS = np.cumsum([0, *[31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31] * 2])


@pytest.mark.parametrize(
    ("times", "units", "calendar", "step", "next_time"),
    [
        (np.arange(24), "months since 1960-01-01", "standard", "1 month", "1962-01-01 00:00:00"),
        (np.arange(24) + 0.5, "months since 1960-01-01", "360_day", "1", "1962-01-16 00:00:00"),
        (np.arange(24) / 24, "days since 2000-01-01", "standard", "1 hour", "2000-01-02 00:00:00"),
        (np.arange(59) * 24, "hours since 2000-01-01", "noleap", "24", "2000-03-01 00:00:00"),
        (np.arange(59), "days since 2001-01-01", "360_day", "1", "2001-02-30 00:00:00"),
        (MONTH_STARTS, "days since 0001-01-01", "noleap", "30.4", "0003-02-01 00:00:00"),
    ],
)
def test_netcdf_calendar_is_extrapolated(times, units, calendar, step, next_time):
    data = write_netcdf(times, {"units": units, "calendar": calendar})
    assert len(get_values(data)) == len(times)
    assert format_interval(data) == step
    assert str(get_next_times(data)[0]) == next_time


def test_grid_is_flattened_for_any_time_axis_position():
    grid = generate_noise(2, 5, 8)
    coordinates = {"lat": [0, 2.5], "valid": pd.date_range("2021", periods=5), "lon": np.arange(8) * 10}
    xarray.DataArray(grid, coordinates, name="u").to_netcdf("a.nc")
    data = read_source("a.nc")
    assert get_values(data).shape == (5, 16)
    assert are_equal(get_values(data)[:, data.channels.index("u_lat2.5_lon30")], grid[1, :, 3])
    assert [series.label for series in read_source("a.nc", series_column="lat").series] == ["0", "2.5"]
    xarray.DataArray(grid[0], {"a": range(5), "b": range(8)}, name="u").to_netcdf("b.nc")
    with pytest.raises(UserError, match="Set time_column to one of: a, b"):
        read_source("b.nc")
    assert are_equal(get_values(read_source("b.nc", time_column="b")), grid[0].T)


def test_ensemble_axis_gives_several_series():
    u, v = generate_noise(2, 9, 3)
    xarray.Dataset({"u": (("time", "member"), u), "v": (("member", "time"), v.T)}).to_netcdf("a.nc")
    data = read_source("a.nc")
    assert data.channels == ("u", "v")
    assert data.series_column == "member"
    assert len(data.series) == 3
    assert are_equal(data.series[2].values, np.c_[u[:, 2], v[:, 2]])


def test_size_limits_are_checked_before_loading(monkeypatch):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (10**9, 10), "f8", chunks=True)
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createVariable("x", "f8", [file.createDimension(name, 10**5) for name in ("time", "site")], zlib=True)
    for name in ("a.h5", "a.nc"):
        with pytest.raises(UserError, match="Up to 500,000,000 values are read; x has 10,000,000,000"):
            read_source(name)
    monkeypatch.setattr(lines, "MAX_UNPACKED_BYTES", 1000)
    Path("a.csv.gz").write_bytes(gzip.compress(b"1\n" * 1000))
    with pytest.raises(UserError, match="once unpacked"):
        read_source("a.csv.gz")


def test_pickle_is_never_loaded():
    class Payload:
        def __reduce__(self):
            return Path("executed").touch, ()

    np.save("payload.npy", np.array([Payload()]), allow_pickle=True)
    np.savez("payload.npz", x=np.array([Payload()]))
    pd.to_pickle(Payload(), "payload.pkl")
    for name in ("payload.npy", "payload.npz", "payload.pkl"):
        with pytest.raises(UserError, match="Cannot read"):
            read_source(name)
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("name", "shape", "first", "step"),
    [
        ("wind.data", (6574, 12), ("RPT", 15.04), "1 day"),
        ("elnino.dat", (732, 8), ("NINO1+2", 23.11), "1 month"),
        ("santafe_laser.npy", (10093, 1), ("x0", 86), None),
        ("taylor.csv", (4032, 1), ("Y", 22262), None),
        ("ETTh1.csv", (17420, 7), ("HUFL", 5.827000141143799), "1 hour"),
    ],
)
def test_published_file_is_read(reference_data, name, shape, first, step):
    data = read_source(reference_data / name)
    assert get_values(data).shape == shape
    assert (data.channels[0], get_values(data)[0, 0]) == first
    assert (format_interval(data)) == step


def test_dart_netcdf_file_matches_xarray(reference_data):
    expected = xarray.load_dataset(reference_data / "true_state.nc", decode_times=False)["state"].values[:, 0]
    assert are_equal(get_values(read_source(reference_data / "true_state.nc")), expected)


def build_cell_array(*items):
    cells = np.empty(len(items), object)
    cells[:] = items
    return cells


def append_matlab_object(name, class_name):
    """Append a variable as MATLAB stores a string or a table: class 17, with names in place of dimensions."""

    def encode_element(type_code, payload):
        return struct.pack("<II", type_code, len(payload)) + payload + bytes(-len(payload) % 8)

    metadata = [(6, struct.pack("<II", 13, 0)), (5, struct.pack("<ii", 1, 1)), (1, b""), (6, bytes(4))]
    elements = [(6, struct.pack("<II", 17, 0)), (1, b"extra"), (1, b"MCOS"), (1, class_name.encode())]
    elements.append((14, b"".join(encode_element(*element) for element in metadata)))
    with Path(name).open("ab") as file:
        file.write(encode_element(14, b"".join(encode_element(*element) for element in elements)))


def test_matlab_string_is_ignored_and_table_is_named():
    savemat("a.mat", {"x": VALUES, "labels": build_cell_array("flow", "level"), "bounds": build_cell_array(0, 1)})
    append_matlab_object("a.mat", "string")
    assert are_equal(get_values(read_source("a.mat")), VALUES)
    savemat("a.mat", {"parameters": [1.0, 5.0, 2.0]})
    append_matlab_object("a.mat", "timetable")
    with pytest.raises(UserError, match="'extra' is a MATLAB cell array, struct array or table"):
        read_source("a.mat")


@pytest.mark.parametrize(
    "other", [{"dt": 0.5}, {"t": TIMES}, {"parameters": [1.0, 5.0, 2.0]}], ids=["scalar", "time", "vector"]
)
def test_matlab_cell_array_of_data_is_named(other):
    savemat("a.mat", {"Y": build_cell_array(VALUES, VALUES[:50]), **other})
    write_matlab_73("b.mat", **other, **{"#refs#/a": VALUES})
    with h5py.File("b.mat", "r+") as file:
        file.create_dataset("Y", data=[[file["#refs#/a"].ref]], dtype=h5py.ref_dtype)
        file["Y"].attrs["MATLAB_class"] = np.bytes_("cell")
    for name in ("a.mat", "b.mat"):
        with pytest.raises(UserError, match="'Y' is a MATLAB cell array"):
            read_source(name)


def test_parquet_named_range_index_is_time():
    pd.DataFrame({"y": VALUES[:, 0]}, pd.RangeIndex(1950, 2010, name="year")).to_parquet("a.parquet")
    assert get_next_times(read_source("a.parquet"))[0] == 2010


@pytest.mark.parametrize("cell", [b"\xff\x00", [1.0, 2.0], {"a": 1}], ids=["binary", "list", "struct"])
def test_binary_and_nested_columns_are_ignored(cell):
    frame = TABLE.assign(extra=[cell] * 59 + [None]).iloc[:, ::-1]
    frame.to_parquet("a.parquet")
    for source in ("a.parquet", frame, pd.read_parquet("a.parquet", dtype_backend="pyarrow")):
        assert are_equal(get_values(read_source(source)), VALUES[:, ::-1])
        assert are_equal(get_values(read_source(source, time_column="none", columns="flow")), VALUES[:, :1])
        with pytest.raises(UserError, match="must hold numbers; 'extra'"):
            read_source(source, columns="extra")


def write_sheet(rows, time_format):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
        book.active.cell(book.active.max_row, len(row) - 1).number_format = time_format
    book.save("a.xlsx")


@pytest.mark.parametrize("time_format", ["[h]:mm", "hh:mm"])
def test_spreadsheet_hour_24_ends_the_day(time_format):
    rows = [[TABLE["date"][k // 24].date(), (k % 24 + 1) / 24, y] for k, y in enumerate(VALUES[:, 0])]
    write_sheet([["Date", "Time", "y"], *rows], time_format)
    data = read_source("a.xlsx")
    assert len(get_values(data)) == 60
    assert get_next_times(data)[0] == pd.Timestamp("2001-01-03 13:00")


def test_spreadsheet_elapsed_time_continues_in_seconds():
    write_sheet([["Time", "y"], *([k * 0.75, y] for k, y in enumerate(VALUES[:, 0]))], "[h]:mm:ss")
    assert get_next_times(read_source("a.xlsx"))[0] == 60 * 18 * 3600
