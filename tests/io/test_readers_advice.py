"""Components of the time are read as time, and every option that an error advises gives the correct reading."""

import numpy as np
import pandas as pd
import pytest
from reader_helpers import (
    are_equal,
    build_daily_table,
    format_interval,
    generate_noise,
    get_advised_options,
    get_next_times,
    get_values,
    read_source,
    read_text,
)

from l96exp.errors import UserError
from l96exp.io import OptionMismatchError


def build_text(columns):
    """Return CSV with the channel `y`, without the last row."""
    table = pd.DataFrame(columns)[:-1]
    return table.assign(y=generate_noise(len(table))).to_csv(index=False)


def assert_single_series(data, times):
    assert data.channels == ("y",)
    assert are_equal(get_values(data)[:, 0], generate_noise(len(times) - 1))
    assert get_next_times(data)[0] == times[-1]


SLOTS = pd.date_range("2020-03-13", periods=200, freq="30min")
DAYS = SLOTS.strftime("%d/%m/%Y")
MONTHS = pd.date_range("1990-03", periods=80, freq="MS")
QUARTERS = pd.date_range("1990", periods=40, freq="QS")
HOURS = pd.date_range("2020-03-13", periods=200, freq="h")
DATES = pd.date_range("2001-01-01", periods=1100)
OPENING_HOURS = pd.date_range("2021-01-04 09:00", periods=200, freq="bh")
SERIAL_DAYS = (SLOTS - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
GERMAN_MONTHS = np.array(["Jan", "Feb", "März", "Apr", "Mai", "Juni", "Juli", "Aug", "Sep", "Okt", "Nov", "Dez"])

RECOGNIZED = {
    "dotted": (SLOTS, {"Date": DAYS, "Time": SLOTS.strftime("%H.%M.%S")}),
    "dotted, before a dotted date": (SLOTS, {"Ora": SLOTS.strftime("%H.%M.%S"), "Data": SLOTS.strftime("%d.%m.%y")}),
    "dotted, in one cell": (SLOTS, {"Date": SLOTS.strftime("%d/%m/%Y %H.%M.%S")}),
    "HH.MM": (SLOTS, {"Date": DAYS, "Time": SLOTS.strftime("%H.%M")}),
    "decimal hours": (SLOTS, {"Date": DAYS, "Hour": SLOTS.hour + SLOTS.minute / 60}),
    "18h30": (SLOTS, {"Date": DAYS, "Début": SLOTS.strftime("%Hh%M")}),
    "range": (SLOTS, {"Date": DAYS, "Slot": SLOTS.strftime("%H:%M-") + SLOTS.shift(1).strftime("%H:%M")}),
    "HHMM": (SLOTS, {"Date": DAYS, "HHMM": SLOTS.strftime("%H%M")}),
    "HHMMSS": (SLOTS, {"Date": DAYS, "Time": SLOTS.strftime("%H%M%S")}),
    "day of year, HHMM": (SLOTS, {"Year": SLOTS.year, "DOY": SLOTS.day_of_year, "HHMM": SLOTS.strftime("%H%M")}),
    "parts, HHMM": (SLOTS, {"Yr": SLOTS.year, "Mo": SLOTS.month, "Dy": SLOTS.day, "Hour": SLOTS.strftime("%H%M")}),
    "MON/MMM": (MONTHS, {"YEAR": MONTHS.year, "MON/MMM": MONTHS.month}),
    "month names": (MONTHS, {"Label": MONTHS.strftime("%B"), "Year": MONTHS.year}),
    "German months": (MONTHS, {"Year": MONTHS.year, "Monat": GERMAN_MONTHS[MONTHS.month - 1]}),
    "M01": (MONTHS, {"Year": MONTHS.year, "Period": MONTHS.strftime("M%m")}),
    "serial days": (DATES, {"Date": np.arange(1100) + 36892}),
    "serial months": (MONTHS, {"when": (MONTHS - pd.Timestamp("1899-12-30")).days}),
    "serial times": (SLOTS, {"Timestamp": np.round(SERIAL_DAYS, 5)}),
    "serial times, rounded": (SLOTS, {"Date": np.round(SERIAL_DAYS, 3)}),
    "serial date and time": (SLOTS, {"Date": SERIAL_DAYS // 1, "Time": np.round(SERIAL_DAYS % 1, 6)}),
}
AMBIGUOUS = {
    "HHMM": (SLOTS, {"Date": DAYS, "LST": SLOTS.strftime("%H%M")}),
    "hourly HHMM": (HOURS, {"Date": HOURS.date, "UTC": HOURS.strftime("%H%M")}),
    "half-hour periods": (SLOTS, {"Date": DAYS, "Settlement Period": 2 * SLOTS.hour + SLOTS.minute // 30 + 1}),
    "opening hours": (OPENING_HOURS, {"Date": OPENING_HOURS.date, "Stunde": OPENING_HOURS.hour}),
    "months": (MONTHS, {"Year": MONTHS.year, "Mes": MONTHS.month}),
    "quarters": (QUARTERS, {"Year": QUARTERS.year, "Trimestre": QUARTERS.quarter}),
    "days of the year": (DATES, {"Year": DATES.year, "Julian": DATES.day_of_year}),
    "days of the month": (DATES, {"Month": DATES.strftime("%Y-%m"), "Tag": DATES.day}),
}


@pytest.mark.parametrize("case", RECOGNIZED)
def test_time_components_are_combined(case):
    times, columns = RECOGNIZED[case]
    assert_single_series(read_text(build_text(columns)), times)


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_unrecognized_time_component_is_advised_as_time_column(case):
    times, columns = AMBIGUOUS[case]
    (advice,) = get_advised_options(build_text(columns))
    assert list(advice) == ["time_column"]
    assert_single_series(read_text(build_text(columns), **advice), times)


@pytest.mark.parametrize("case", ["dotted", "HHMM", "month names"])
def test_time_component_is_not_series_without_time_column(case):
    assert len(read_text(build_text(RECOGNIZED[case][1]), time_column="none").series) == 1


@pytest.mark.parametrize(("name", "labels"), [("store", range(1, 25)), ("unit", range(1, 11)), ("land", ["A", "B"])])
def test_advised_series_column_splits_interleaved_panel(name, labels):
    table = pd.MultiIndex.from_product([DATES[:30], labels], names=["date", name]).to_frame(index=False)
    text = table.assign(y=generate_noise(len(table))).to_csv(index=False)
    (advice,) = get_advised_options(text)
    assert [len(series.values) for series in read_text(text, **advice).series] == [30] * len(labels)


def test_weekday_names_are_not_advised_as_series():
    columns = DATES[:90].isocalendar()[["year", "week"]].assign(wd=DATES[:90].strftime("%a"))
    assert get_advised_options(build_text(columns)) == [{"time_column": "none"}]


def test_duration_column_is_not_time_of_day():
    durations = [f"{4 + k % 6}:{10 + k}" for k in range(40)]
    assert_single_series(read_text(build_text({"Date": DATES[:40], "Sleep": durations})), DATES[:40])


def test_advised_date_formats_give_both_readings():
    text = "date,y\n" + "".join(f"{day:02}/01/21 06:00,{y}\n" for day, y in zip(range(1, 11), generate_noise(10)))
    intervals = {format_interval(read_text(text, **advice)) for advice in get_advised_options(text)}
    assert intervals == {"1 day", "1 month"}


def test_advised_missing_value_markers_accumulate():
    text = "t,y\n0,1.5\n1,***\n2,2.5\n3,no data\n4,3.5\n5,1\n"
    (first,) = get_advised_options(text)
    (second,) = get_advised_options(text, **first)
    assert are_equal(get_values(read_text(text, **second))[:, 0], [1.5, np.nan, 2.5, np.nan, 3.5, 1])


@pytest.mark.parametrize("cell", ["(2.5)", "2.5-", "($2.5)", "$(2.50)"])
def test_accounting_negative_is_parsed(cell):
    assert get_values(read_text(f"y\n{cell}\n1.5\n4\n0.5\n{cell}\n"))[:, 0].tolist() == [-2.5, 1.5, 4, 0.5, -2.5]


@pytest.mark.parametrize(
    "cells", [["-1.5", "(2.5)"], [*map(str, range(100, 110)), "(105)"], ["1.5", "<0.5"], ["1.5", "2.5*"]]
)
def test_annotated_measurement_raises_without_advising_missing(cells):
    assert get_advised_options("\n".join(["y", "101", *cells, "102"])) == []


def test_numbers_in_serial_range_stay_numbers_unless_declared():
    text = build_text({"time": 43831 + np.arange(31)})
    assert get_next_times(read_text(text))[0] == 43861
    assert get_next_times(read_text(text, date_format="excel"))[0] == pd.Timestamp("2020-01-31")


@pytest.mark.parametrize(
    ("option", "value"),
    [("time_column", "when"), ("series_column", "site"), ("date_format", "%d.%m.%Y"), ("decimal", "comma")],
)
def test_mismatch_error_names_option(option, value):
    table = (
        build_daily_table(4).assign(level=["1.234", "2.5", "3.75", "1.5"]).astype(str).rename(columns={"date": "day"})
    )
    with pytest.raises(OptionMismatchError, match=r"^Series 0: ") as error:
        read_source([table, table], **{option: value})
    assert error.value.option == option


def test_decimal_comma_option_allows_comma_separated_file():
    table = build_daily_table()
    assert are_equal(get_values(read_text(table.to_csv(index=False), decimal="comma")), table[["flow", "level"]])
    with pytest.raises(UserError, match="contradicts decimal=point"):
        read_text(table.to_csv(index=False, sep=";", decimal=","), decimal="point")
