"""Text as users save it gives the clean file's values, or a message that names the cause."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reader_helpers import (
    are_equal,
    build_daily_table,
    format_interval,
    generate_noise,
    get_time_axis,
    get_values,
    read_source,
    read_text,
)

from l96exp.errors import UserError
from l96exp.io import parse_column_names
from l96exp.io.formats import lines


@pytest.fixture
def table():
    build_daily_table().to_csv("clean.csv", index=False)
    return build_daily_table()


VARIANTS = {
    "tabs": lambda t: t.to_csv(index=False, sep="\t"),
    "semicolons and decimal commas": lambda t: t.to_csv(index=False, sep=";", decimal=","),
    "aligned": lambda t: t.to_string(index=False, float_format="%.17g"),
    "windows": lambda t: "\ufeff" + t.to_csv(index=False, lineterminator="\r\n"),
    "title": lambda t: "River gauge 12\n\n" + t.to_csv(index=False),
    "group names above the header": lambda t: "When,Values,\n" + t.to_csv(index=False),
    "units below the header": lambda t: t.to_csv(index=False).replace("\n", "\n,m3/s,m\n", 1),
    "comments": lambda t: "# exported, 2001\n" + t.to_csv(index=False) + "# end\n",
    "empty rows": lambda t: t.to_csv(index=False).replace("\n", "\n,,\n\n", 5),
    "index column": lambda t: t.to_csv(),
    "newest first": lambda t: t[::-1].to_csv(index=False),
    "day first": lambda t: t.to_csv(index=False, date_format="%d/%m/%Y"),
    "month first": lambda t: t.to_csv(index=False, date_format="%m/%d/%Y"),
    "ISO with T": lambda t: t.to_csv(index=False, date_format="%Y-%m-%dT%H:%M:%S"),
    "identifiers like id7": lambda t: t.set_axis([f"id{k}" for k in t.index]).to_csv(index_label="key"),
    "month names": lambda t: t.to_csv(index=False, date_format="%d %b %Y"),
    "date last": lambda t: t[["flow", "level", "date"]].to_csv(index=False),
    "text column": lambda t: t.assign(station="A").to_csv(index=False),
    "quoted line ends": lambda t: t.assign(remark="two\nlines").to_csv(index=False),
    "separator at each line's end": lambda t: t.to_csv(index=False).replace("\n", ",\n").replace(",\n", "\n", 1),
    "totals": lambda t: t.to_csv(index=False) + "Total,1,2\n",
    "quoted": lambda t: t.to_csv(index=False, quoting=1),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_text_variant_matches_clean_file(table, variant):
    data = read_text(VARIANTS[variant](table))
    assert data.channels == ("flow", "level")
    assert np.array_equal(get_values(data), table[["flow", "level"]])
    assert format_interval(data) == "1 day"
    assert get_time_axis(data).get_timestamps([0])[0] == pd.Timestamp("2001-03-01")


def test_first_measurement_column_is_not_read_as_time(table):
    assert get_values(read_text(table[["flow", "level"]].to_csv(index=False, header=False))).shape == (60, 2)
    assert np.array_equal(get_values(read_text(table["level"].to_csv(index=False)))[:, 0], table["level"])
    rising = table.assign(flow=table["flow"].cumsum())[["flow", "level"]]
    assert read_text(rising.to_csv(index=False)).channels == ("flow", "level")


@pytest.mark.parametrize("first", [{}, {"t": np.arange(60) / 4}, {"year": np.arange(1900, 1960)}], ids=list)
@pytest.mark.parametrize("decimal", [None, "comma"])
def test_decimal_commas_do_not_make_a_measurement_the_time(table, first, decimal):
    saved = pd.DataFrame(first).join(table[["flow", "level"]], how="right")
    data = read_text(saved.to_csv(index=False, sep=";", decimal=","), decimal=decimal)
    assert np.array_equal(get_values(data), table[["flow", "level"]])
    assert [get_time_axis(data).name] == list(first) if first else get_time_axis(data) is None


def test_point_among_decimal_commas_requires_decimal():
    text = "flow;level\n987;1,5\n1.234;2,25\n950;0,5\n1.020;1\n"
    assert get_values(read_text(text, decimal="comma")).T.tolist() == [[987, 1234, 950, 1020], [1.5, 2.25, 0.5, 1]]
    with pytest.raises(UserError, match="Set decimal=comma"):
        read_text(text)


def test_possible_thousands_point_requires_decimal():
    text = "flow\n987\n1.234\n950\n1.020\n"
    assert get_values(read_text(text, decimal="comma"))[:, 0].tolist() == [987, 1234, 950, 1020]
    with pytest.raises(UserError, match="also has 987"):
        read_text(text)


def test_mixed_number_notations_are_parsed():
    for cells in (["987.5", "1,234.5", "950", "20"], ["987,5", "1234,5", "950", "20"]):
        data = read_text("flow;level\n" + "".join(f"{cell};{k * k}\n" for k, cell in enumerate(cells)))
        assert get_values(data)[:, 0].tolist() == [987.5, 1234.5, 950, 20]


def test_measurements_named_like_date_parts_are_channels(table):
    values = table[["flow", "level"]].to_numpy()
    assert np.array_equal(get_values(read_text(pd.DataFrame(values, columns=["xx", "yy"]).to_csv(index=False))), values)
    rain = read_text(pd.DataFrame({"year": range(1900, 1960), "mm": table["flow"].round()}).to_csv(index=False))
    assert rain.channels == ("mm",)
    assert get_time_axis(rain).name == "year"


def test_columns_match_in_any_case_and_order(table):
    assert np.array_equal(get_values(read_source("clean.csv", columns="LEVEL, Flow")), table[["level", "flow"]])


def test_invalid_input_error_names_cause(table):
    with pytest.raises(UserError, match=r"2001-01-04.*appears again"):
        read_text(pd.concat([table, table[3:4]]).to_csv(index=False))
    with pytest.raises(UserError, match=r"line 4 has 'oops'"):
        read_text(table.astype({"flow": str}).replace({str(table["flow"][2]): "oops"}).to_csv(index=False))
    with pytest.raises(UserError, match="missing=-999"):
        read_text(table.replace({table["level"][2]: -999}).to_csv(index=False))
    with pytest.raises(UserError, match="no column 'flw'"):
        read_source("clean.csv", columns="flw")


@pytest.mark.parametrize("columns", [["date", "flow", "level"], ["date", "flow"], ["flow", "level"], ["flow"]])
def test_corrupt_first_row_raises(table, columns):
    with pytest.raises(UserError, match="line 2 has '#DIV/0!'"):
        read_text(table[columns].to_csv(index=False).replace(str(table["flow"][0]), "#DIV/0!"))


def test_blank_lines_in_one_column_are_missing_cells_unless_all_lines_are_spaced():
    assert are_equal(get_values(read_text("v\n\n1.5\n\n\n7\n2\n\n"))[:, 0], [np.nan, 1.5, np.nan, np.nan, 7, 2])
    assert are_equal(get_values(read_text("v\n\n1.5\n\n7\n\n2\n\n4\n"))[:, 0], [1.5, 7, 2, 4])
    assert are_equal(get_values(read_text("v\nNaN\n1.5\n7\n2\n"))[:, 0], [np.nan, 1.5, 7, 2])


def test_empty_row_is_kept_without_time_column():
    assert are_equal(
        get_values(read_text("a,b\n1,2.5\n,\n7,4\n3,1\n,\n")), [[1, 2.5], [np.nan, np.nan], [7, 4], [3, 1]]
    )


def test_header_with_missing_name_does_not_shift_names(table):
    for names in ("date,flow", "when,flow", "flow,level"):
        with pytest.raises(UserError, match="a name for each of the 3 columns; it has 2"):
            read_text(names + "\n" + table.to_csv(index=False, header=False))
    from_r = read_text(table[["flow", "level"]].set_axis(range(1, 61)).to_csv(sep=" ", index_label=False))
    assert from_r.channels == ("flow", "level")
    assert are_equal(get_values(from_r), table[["flow", "level"]])


def test_unselected_column_is_not_validated(table):
    for cell in ("***", "-999", "1,234"):
        text = table.assign(level=[cell, *(100 + 9 * generate_noise(59)).astype(int)]).to_csv(index=False)
        assert are_equal(get_values(read_text(text, columns="flow")), table[["flow"]])
        with pytest.raises(UserError, match="'level'"):
            read_text(text)


def test_names_may_hold_commas(table):
    text = table.rename(columns={"flow": "load (kW, mean)"}).to_csv(index=False)
    assert read_text(text, columns="LEVEL,load (kW, mean)").channels == ("level", "load (kW, mean)")
    assert parse_column_names("a,b,b", ["A", "b", "a,b"]) == ["a,b", "b"]


@pytest.mark.parametrize("marker", [-200, -999, -99.9, 9999, -1e30, 9.96921e36, -555])
def test_probable_marker_requires_missing_parameter(table, marker):
    table.loc[[3, 30], "level"] = marker
    text = table.to_csv(index=False)
    with pytest.raises(UserError, match=re.escape(f"set missing={marker:.7g}")):
        read_text(text)
    assert np.flatnonzero(np.isnan(get_values(read_text(text, missing=marker))[:, 1])).tolist() == [3, 30]
    assert get_values(read_text(text, missing="none"))[3, 1] == marker


def test_marker_detection_edge_cases(table):
    with pytest.raises(UserError, match="missing=-200"):  # near the other values, but the only negative one
        read_source(np.r_[-200, np.linspace(100, 3000, 50)[::-1], 400])
    with pytest.raises(UserError, match="missing=-999,9999"):
        read_source(np.r_[-999, generate_noise(50), 9999], missing=-999)
    assert "set missing=0" in read_source(np.r_[0, 1000 + generate_noise(50), 0]).notes[1]
    assert len(read_source(np.r_[generate_noise(50), 350_000]).notes) == 1  # one spike is an outlier, not a marker
    text = table.assign(level=["***", *table["level"][1:]]).to_csv(index=False)
    assert np.isnan(get_values(read_text(text, missing="***"))[0, 1])


def test_measurements_may_start_after_layout_sample():
    table = build_daily_table(500)[["date", "flow"]]
    table.loc[:400, "flow"] = np.nan
    assert are_equal(get_values(read_text(table.to_csv(index=False))), table[["flow"]])


def test_numbers_may_name_the_columns(table):
    assert read_text(table.set_axis(["date", 101, 205], axis=1).to_csv(index=False)).channels == ("101", "205")


def test_file_is_read_across_blocks(table, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", 700)
    rows = table.to_csv(index=False).splitlines()
    text = "\n".join([*rows[:40], "# joined here", rows[0], *rows[40:], "Source: the river board"])
    assert are_equal(get_values(read_text(text)), table[["flow", "level"]])
    with pytest.raises(UserError, match="line 58 has 'oops'"):
        read_text(text.replace(str(table["level"][54]), "oops"))


def test_commented_numpy_header_is_read():
    np.savetxt(text := io.StringIO(), np.c_[np.arange(30) / 10, generate_noise(30, 2)], header="t u v")
    data = read_text(text.getvalue())
    assert data.channels == ("u", "v")
    assert format_interval(data) == "0.1"


def test_short_history_is_read_for_a_model(table):
    for rows in (1, 2):
        data = read_text(table.head(rows).to_csv(index=False), channels=("level",))
        assert are_equal(get_values(data), table[["level"]].head(rows))
    unnamed = read_text(table.head(3).to_csv(index=False, header=False), channels=("a", "b"))
    assert are_equal(get_values(unnamed), table[["flow", "level"]].head(3))
    counters = read_text("t,y\n1,5\n2,6\n3,7\n4,8\n5,9\n", channels=("t", "y"))
    assert counters.channels == ("t", "y")
    assert get_time_axis(counters) is None


CELLS = st.sampled_from(["1", "2.5", "-3e2", "", "NA", "x", "date", "2001-01-05", "1,5", '"', "#", "inf", "01/02/03"])


@given(st.lists(st.lists(CELLS, max_size=4), max_size=8), st.sampled_from(",; \t"))
def test_arbitrary_text_gives_series_or_user_error(tmp_path_factory, rows, separator):
    (path := tmp_path_factory.getbasetemp() / "fuzz.csv").write_text("\n".join(map(separator.join, rows)))
    try:
        data = read_source(path)
    except UserError as error:
        assert len(str(error)) > 20
    else:
        assert get_values(data).shape[1] == len(data.channels)
        assert not np.isinf(get_values(data)).any()
