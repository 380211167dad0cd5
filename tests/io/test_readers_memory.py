"""Data in memory give what the same table gives in a file, and their index is continued."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
from reader_helpers import (
    are_equal,
    build_daily_table,
    format_interval,
    generate_noise,
    get_next_times,
    get_time_axis,
    get_values,
    read_source,
    read_text,
)

from l96exp.errors import UserError


def test_frame_matches_csv_and_is_not_modified():
    table = build_daily_table().drop([20, 21]).assign(station="A")[::-1]
    table.loc[5, "flow"] = -999
    before, from_file = table.copy(), read_text(table.to_csv(index=False), missing=-999)
    frames = [table, table.astype(str), table.convert_dtypes(dtype_backend="pyarrow")]
    for frame in frames + [frame.set_index("date") for frame in frames]:
        data = read_source(frame, missing=-999)
        assert data.channels == from_file.channels
        assert are_equal(get_values(data), get_values(from_file))
        assert data.notes[1:] == from_file.notes[1:]
        assert get_next_times(data)[0] == get_next_times(from_file)[0]
    pd.testing.assert_frame_equal(table, before)
    with pytest.raises(UserError, match="missing=-999"):
        read_source(table)


INDEXES = {
    "dates": pd.date_range("2021", periods=40, freq="h", name="when"),
    "dates without freq": pd.DatetimeIndex(list(pd.date_range("2021", periods=40, freq="ME"))),
    "zone": pd.DatetimeIndex(list(pd.date_range("2021-02-22", periods=40, tz="Europe/Paris"))),
    "own holidays": pd.date_range("2021", periods=40, freq=pd.offsets.CustomBusinessDay(holidays=["2021-02-16"])),
    "quarters": pd.period_range("2001Q1", periods=40, freq="Q-MAR", name="quarter"),
    "weeks": pd.period_range("2001", periods=40, freq="W"),
    "durations": pd.timedelta_range(0, periods=40, freq="250ms"),
    "years": pd.Index(np.arange(1950, 1990), name="year"),
    "floats": pd.Index(np.arange(40) * 2.0, name="t"),
    "row numbers": pd.RangeIndex(100, 140),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_index_is_continued(kind):
    index = INDEXES[kind]
    stamps = get_next_times(read_source(pd.Series(generate_noise(30), index[:30])), 10)
    assert list(stamps) == list(index[30:])
    assert stamps.name == index.name
    assert stamps.dtype.kind == index.dtype.kind


@pytest.mark.parametrize("kind", ["dates", "quarters", "row numbers"])
def test_single_row_is_extrapolated_from_declared_frequency(kind):
    assert (
        get_next_times(read_source(pd.DataFrame({"y": [1.5]}, INDEXES[kind][:1]), channels=("y",)))[0]
        == INDEXES[kind][1]
    )


def test_row_numbers_have_no_sampling_interval():
    assert format_interval(read_source(pd.DataFrame(generate_noise(9, 2)))) is None
    assert get_time_axis(read_source(generate_noise(9, 2))) is None


def test_numeric_dtypes_are_converted():
    frame = pd.DataFrame(
        {"a": [3, 1, 4], "b": [True, False, True], "c": pd.array([2, None, 7], "Int64"), "d": [1.5, None, "2"]}
    )
    assert are_equal(get_values(read_source(frame)), [[3, 1, 2, 1.5], [1, 0, np.nan, np.nan], [4, 1, 7, 2]])
    assert are_equal(get_values(read_source(np.ma.masked_equal([3, 0, 4], 0))), [[3], [np.nan], [4]])
    assert are_equal(get_values(read_source([3, None, np.inf, 4])), [[3], [np.nan], [np.nan], [4]])
    assert are_equal(get_values(read_source([[3, 1], [4, 1], [5, 9]])), [[3, 1], [4, 1], [5, 9]])


def test_result_shares_no_memory_with_the_input():
    for values in (generate_noise(30), generate_noise(30, 2)):
        assert not np.shares_memory(get_values(read_source(values)), values)


def test_unnamed_channels_match_by_position():
    assert (
        read_source(pd.DataFrame(generate_noise(9, 2))).channels
        == read_source(generate_noise(9, 2)).channels
        == ("x0", "x1")
    )
    assert read_source(pd.Series(generate_noise(9))).channels == ("x0",)
    assert are_equal(get_values(read_source(generate_noise(1, 3), channels=("a", "b", "c"))), generate_noise(1, 3))
    assert are_equal(
        get_values(read_source(generate_noise(9, 3), channels=("x2", "x0"))), generate_noise(9, 3)[:, [2, 0]]
    )
    with pytest.raises(UserError, match="no column 'a'"):
        read_source(generate_noise(9, 3), channels=("a", "b"))


def test_lists_and_3d_arrays_are_several_series():
    cube = generate_noise(3, 20, 2)
    dates = pd.date_range("2021", periods=20)
    stacked = pd.DataFrame(cube.reshape(-1, 2), pd.MultiIndex.from_product([range(3), dates]))
    ensemble = xarray.DataArray(cube, {"time": dates}, ["member", "time", "site"]).transpose("site", "time", ...)
    for data in (cube, list(cube), [pd.DataFrame(item) for item in cube], stacked, xarray.DataArray(cube), ensemble):
        result = read_source(data)
        assert are_equal([series.values for series in result.series], cube)
        assert result.channels == ("x0", "x1")
        assert [series.label for series in result.series] == ["0", "1", "2"]


def test_data_array_matches_frame():
    frame = build_daily_table().set_index("date")
    data = read_source(xarray.DataArray(frame).T)
    assert data.channels == ("flow", "level")
    assert are_equal(get_values(data), frame)
    assert get_next_times(data)[0] == pd.Timestamp("2001-03-02")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1, 2]}, "got dict"),
        ([], "real numbers"),
        (pd.DataFrame(), "at least one row"),
        (generate_noise(9) * 1j, "complex128"),
        (generate_noise(3, 500), "transpose"),
        (generate_noise(2, 3, 4, 5), r"shape \(2, 3, 4, 5\)"),
        ([generate_noise(9), pd.Series(["a", "b"])], "Series 1: "),
    ],
)
def test_invalid_input_error_names_cause(data, message):
    with pytest.raises(UserError, match=message):
        read_source(data)


def test_reading_memory_imports_no_slow_library():
    program = (
        "import sys, pandas\nfrom l96exp.io import read_data\n"
        "from l96exp.parameters.reader_options import ReaderOptions\n"
        "read_data(pandas.Series([3, 1, 4], pandas.date_range('2021', periods=3)), ReaderOptions())\n"
        "print(*{'xarray', 'netCDF4', 'h5py', 'scipy', 'mlflow'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, check=True
    )
    assert not process.stdout.strip()
