"""Metadata, citations and units around the header never replace it."""

import numpy as np
import pandas as pd
import pytest
from reader_helpers import are_equal, build_daily_table, generate_noise, get_time_axis, get_values, read_text

from l96exp.errors import UserError

TIME_COLUMNS = {
    "date": pd.date_range("2001-01-01", periods=40),
    "Time (ka)": np.arange(40) / 2,
    "age": np.arange(40) * 5,
}
PREAMBLES = {
    "citation": 'Source,note:,"a core, for a test"\nSecond,line,"of the note"\n,,\n',
    "adjacent citation": "Smith,Jones,Journal of Cores\n",
    "names and values": "Source,Latitude,Longitude\nSatellite,39.7,-105.2\n",
    "wider names and values": "Source,City,Latitude,Longitude,Elevation\nSatellite,-,39.7,-105.2,1600\n",
    "values only": "Weir,34.3,-116.1\n",
    "keys and values": "Station,Weir,\nLatitude,39.7,\nElevation,1600,12\nDate,2020-03-04,\n\n",
    "dated metadata": "Date,Author,Version\n2020-01-01,Me,v2\n",
    "longer than the data": "".join(f"Remark {k},on the method,and its limits\n" for k in range(90)),
}


@pytest.mark.parametrize("time_name", TIME_COLUMNS)
@pytest.mark.parametrize("preamble", PREAMBLES)
def test_preamble_is_skipped(preamble, time_name):
    table = pd.DataFrame({time_name: TIME_COLUMNS[time_name], "flow": generate_noise(40), "level": generate_noise(40)})
    data = read_text(PREAMBLES[preamble] + table.to_csv(index=False))
    assert data.channels == ("flow", "level")
    assert get_time_axis(data).name == time_name
    assert are_equal(get_values(data), table[["flow", "level"]])


def test_metadata_names_are_not_columns_of_padded_table():
    hours = pd.date_range("2020", periods=50, freq="h")
    parts = {"Year": hours.year, "Month": hours.month, "Day": hours.day, "Hour": hours.hour}
    rows = pd.DataFrame(parts).assign(GHI=generate_noise(50)).to_csv(index=False).replace("\n", ",,\n")
    text = "Source,ID,City,State,Latitude,Longitude,Version\nSatellite,12,-,-,39.7,-105.2,v3\n" + rows
    assert read_text(text).channels == ("GHI",)
    with pytest.raises(UserError, match="no column 'Latitude'"):
        read_text(text, columns="Latitude")


def test_ambiguous_second_header_raises():
    rows = pd.DataFrame(generate_noise(30, 2), columns=["u", "v"]).to_csv(index=False)
    with pytest.raises(UserError, match="'u, v' may be the header"):
        read_text("lat,lon\n39.7,-105.2\n" + rows)
    assert read_text("# lat,lon\n# 39.7,-105.2\n" + rows).channels == ("u", "v")


def test_remark_between_dated_rows_is_not_header():
    lines = build_daily_table().to_csv(index=False).splitlines()
    with pytest.raises(UserError, match="line 3 starts with 'gauge'"):
        read_text("\n".join([*lines[:2], "gauge,moved,today", *lines[2:]]))


def test_citation_above_headerless_table_is_not_header():
    rows = build_daily_table().to_csv(index=False, header=False)
    assert read_text("Source:,Smith et al.,Journal of Cores\n" + rows).channels == ("x1", "x2")


CITATIONS = [
    "Smith,Jones,Journal of Cores",
    "Smith,K.,Sediment cores",
    "Smith,2004,Sediment cores",
    "Smith (2004),Sediment cores,Nature",
    "Courtesy,Lake survey,Oslo",
]


@pytest.mark.parametrize("citation", CITATIONS)
def test_possible_citation_above_headerless_table_raises(citation):
    rows = build_daily_table().to_csv(index=False, header=False)
    with pytest.raises(UserError, match="may be a citation or the header"):
        read_text(f"{citation}\n{rows}")
    assert read_text(f"# {citation}\n{rows}").channels == ("x1", "x2")


def test_prose_above_headerless_aligned_table_raises():
    rows = pd.DataFrame(generate_noise(30, 3)).to_csv(sep=" ", index=False, header=False)
    with pytest.raises(UserError, match="may be a citation or the header"):
        read_text("Smith and Jones\n" + rows)


def test_requested_channels_confirm_header_that_resembles_citation():
    text = build_daily_table().to_csv(index=False, header=["when", "University", "Harbor"])
    assert read_text(text, columns="University,Harbor").channels == ("University", "Harbor")
    assert read_text(text, channels=("Harbor",)).channels == ("Harbor",)


@pytest.mark.parametrize(
    "header", ["date,Journal,Bulletin", "when,Sales (2019),Sales (2020)", "when,U.S.,E. coli", "when,Press,Vol."]
)
def test_ordinary_header_is_not_citation(header):
    rows = build_daily_table().to_csv(index=False, header=False)
    assert read_text(f"{header}\n{rows}").channels == tuple(header.split(",")[1:])


@pytest.mark.parametrize("header", ["age,C,N", "age,%C,%N", "age,EUR/USD,GBP/USD", "K,C,N"])
def test_names_that_resemble_units_are_not_replaced_by_adjacent_line(header):
    rows = pd.DataFrame(generate_noise(30, 2)).to_csv(header=False)
    assert read_text(f"Smith,2004,Nature\n{header}\n{rows}").channels == tuple(header.split(",")[1:])
    with pytest.raises(UserError, match="may be a citation or the header"):
        read_text(f"Smith,T.,Nature\n{header}\n{rows}")
    with pytest.raises(UserError, match="may be the header, or the units of 'Smith, Jones, Nature'"):
        read_text(f"Smith,Jones,Nature\n{header}\n{rows}")


@pytest.mark.parametrize("names_and_units", ["depth,temp,salt\nm,C,psu", "time,temp,salt\nelapsed,C,psu"])
def test_unambiguous_units_are_skipped(names_and_units):
    rows = pd.DataFrame(generate_noise(30, 2)).to_csv(header=False)
    assert read_text(f"{names_and_units}\n{rows}").channels == ("temp", "salt")


@pytest.mark.parametrize(
    "annotation",
    [
        "yyyy-mm-dd,m3/s,m",
        "UTC,gallons,feet",
        "TS,Volts,Deg C\n,Smp,Avg",
        "20d,14n,14n",
        "(1),(2),(3)",
        "Ticker,ABC,ABC\nDate,,",
        "values are provisional,,",
    ],
)
def test_annotation_below_header_is_skipped(annotation):
    rows = build_daily_table().to_csv(index=False, header=False)
    data = read_text(f"Logger,Weir,Program\ndate,flow,level\n{annotation}\n{rows}")
    assert data.channels == ("flow", "level")
    assert len(get_values(data)) == 60


@pytest.mark.parametrize("header", ["\nage,C,N", "t,m,s", "Date,EUR/USD,GBP/USD", "age,Rate (%),Yield (%)"])
def test_names_that_resemble_units_are_header(header):
    rows = pd.DataFrame(generate_noise(30, 2)).to_csv(header=False)
    assert read_text(f"Smith,Jones,Journal\n{header}\n{rows}").channels == tuple(header.split(",")[1:])


def test_aligned_names_may_contain_spaces():
    rows = "".join(f"{k}  {value}  {-value}\n" for k, value in enumerate(generate_noise(30)))
    data = read_text("Smith and Jones\n\nTime (ka)  d18O (per mil)  Standard error\n" + rows)
    assert data.channels == ("d18O (per mil)", "Standard error")


def test_commented_names_precede_commented_units():
    rows = "".join(f"{k} {value} {-value}\n" for k, value in enumerate(generate_noise(30)))
    assert read_text("#time WSPD ATMP\n#sec m/s degC\n" + rows).channels == ("WSPD", "ATMP")


@pytest.mark.parametrize("has_time", [True, False])
@pytest.mark.parametrize("tail", [";;;;,,", ",,,", '"";""', ";;;;;;;;"])
def test_trailing_rows_of_separators_are_skipped(tail, has_time):
    table = build_daily_table().iloc[:, 0 if has_time else 1 :]
    text = table.to_csv(index=False, sep=";", decimal=",").replace("\n", ";;\n") + f"{tail}\n" * 114
    assert are_equal(get_values(read_text(text)), table[["flow", "level"]])
