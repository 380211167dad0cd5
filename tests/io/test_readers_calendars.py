"""Regular series have no gaps on their calendar, and their time stamps continue it. pandas gives the expected times."""

import pickle

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from pandas.tseries.holiday import USFederalHolidayCalendar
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
from l96exp.sampling_interval import SamplingInterval


def read_times(times, step=None, **options):
    return read_text(
        pd.DataFrame({"when": times, "y": generate_noise(len(times))}).to_csv(index=False), interval=step, **options
    )


def build_times(frequency, count=300, start="2021-01-04", zone=None):
    return pd.date_range(start, periods=count, freq=frequency, tz=zone)


def select_times(times, keep):
    return times[keep(times)]


CALENDARS = {
    "hours": (build_times("h"), "1 hour"),
    "tenths of a second": (build_times("100ms"), "0.1 seconds"),
    "weeks": (build_times("W-FRI"), "7 days"),
    "month starts": (build_times("MS"), "1 month"),
    "month ends": (build_times("ME"), "1 month"),
    "mid-months": (build_times("MS") + pd.Timedelta(days=14), "1 month"),
    "quarter ends": (build_times("QE"), "3 months"),
    "years": (build_times("YS", 100), "12 months"),
    "business month ends": (build_times("BME"), "1 month"),
    "business month starts": (build_times("BMS"), "1 month"),
    "business quarter ends": (build_times("BQE"), "3 months"),
    "third Fridays": (build_times("WOM-3FRI"), "1 month"),
    "the 1st and the 15th": (build_times("SMS"), "0.5 months"),
    "the 15th and the last": (build_times("SME"), "0.5 months"),
    "the 1st, 11th and 21st": (select_times(build_times("D", 2000), lambda t: t.day.isin([1, 11, 21])), "0.333 months"),
    "weekdays": (build_times("B"), "1 weekday"),
    "Monday to Saturday": (select_times(build_times("D"), lambda t: t.day_of_week < 6), "1 day"),
    "Sunday to Thursday": (select_times(build_times("D"), lambda t: ~t.day_of_week.isin([4, 5])), "1 day"),
    "Monday, Wednesday, Friday": (select_times(build_times("D"), lambda t: t.day_of_week.isin([0, 2, 4])), "2 days"),
    "opening hours": (select_times(build_times("h", 900), lambda t: (t.hour >= 10) & (t.hour <= 20)), "1 hour"),
    "business hours": (build_times("bh"), "1 hour"),
    "a lunch break": (
        select_times(build_times("30min", 2000), lambda t: t.hour.isin([9, 10, 11, 13, 14])),
        "30 minutes",
    ),
    "short Saturdays": (
        select_times(
            build_times("h", 1800), lambda t: (t.hour >= 9) & (t.hour < np.array([18] * 5 + [13, 0])[t.day_of_week])
        ),
        "1 hour",
    ),
    "local days": (build_times("D", 470, zone="Europe/Berlin"), "1 day"),
    "local hours": (build_times("h", 5720, "2021-03-10", "America/New_York"), "1 hour"),
    "local months": (build_times("MS", 100, "2010", "Europe/Berlin"), "1 month"),
    "a fixed offset": (build_times("h", zone="Asia/Kolkata"), "1 hour"),
}


@pytest.mark.parametrize("calendar", CALENDARS)
def test_regular_calendar_has_no_gaps_and_is_extrapolated(calendar):
    times, step = CALENDARS[calendar]
    data = read_times(times[:-30])
    time_axis = pickle.loads(cloudpickle.dumps(get_time_axis(data)))
    assert len(get_values(data)) == len(times) - 30
    assert data.series[0].breaks == ()
    assert str(time_axis.sampling_interval) == step
    assert list(map(str, time_axis.get_timestamps(np.arange(-19, 31)))) == list(map(str, times[-50:]))


def test_holidays_are_not_gaps_but_long_closures_are():
    days = pd.date_range(
        "2015-01-02", "2019-12-23", freq=pd.offsets.CustomBusinessDay(calendar=USFederalHolidayCalendar())
    )
    data = read_times(days)
    assert len(get_values(data)) == len(days)
    assert "holidays" in data.notes[1]
    assert list(get_time_axis(data).get_timestamps(np.arange(-299, 1))) == list(days[-300:])
    assert list(get_next_times(data, 3).day) == [24, 26, 27]  # it has been closed on every 25 December
    assert np.isnan(get_values(read_times(build_times("B").delete(range(100, 120))))).sum() == 20


def test_single_saturday_row_does_not_add_saturdays_to_calendar():
    data = read_times(build_times("B").union(pd.DatetimeIndex(["2021-03-06"])))
    assert len(get_values(data)) == 301
    assert get_next_times(data, 10).day_of_week.max() == 4


def test_weekly_calendar_tolerates_shifted_rows():
    fridays = build_times("W-FRI", 50)
    data = read_times(fridays - pd.to_timedelta(np.isin(np.arange(50), [7, 49]).astype(int), unit="D"))
    assert not data.series[0].breaks
    assert get_next_times(data)[0] == fridays[-1] + pd.Timedelta(days=7)


def test_gaps_keep_their_length_and_uneven_steps_are_breaks():
    table = build_daily_table()
    table.loc[5, "flow"] = np.nan
    table.loc[40:, "date"] += pd.Timedelta(hours=7)
    data = read_text(table.drop([20, 21]).to_csv(index=False))
    assert np.flatnonzero(np.isnan(get_values(data)).any(axis=1)).tolist() == [5, 20, 21]
    assert data.series[0].breaks == (40,)
    for note in ("1 missing cells", "2 missing times in 1 gaps", "1 uneven steps"):
        assert note in " ".join(data.notes)


@pytest.mark.parametrize("frequency", ["D", "h", "10min"])
def test_randomly_missing_rows_are_gaps(frequency):
    kept = np.r_[True, np.random.default_rng(1).random(1498) > 0.2, True]
    assert np.array_equal(~np.isnan(get_values(read_times(build_times(frequency, 1500)[kept]))[:, 0]), kept)


def test_inserted_row_count_is_bounded():
    (series,) = read_source(pd.Series(generate_noise(600), (np.arange(600) + 1e9 * (np.arange(600) // 6)))).series
    assert len(series.values) < 15_000
    assert len(series.breaks) == 99
    assert not np.isnan(series.values[list(series.breaks)]).any()


def test_past_timestamps_are_exact_across_breaks():
    times = build_times("h", 30).append([build_times("h", 30, "2022-01-01"), build_times("h", 30, "2022-01-02 06:30")])
    (series,) = read_times(times).series
    stamps = series.time_axis.get_timestamps(np.arange(1 - len(series.values), 1))
    assert len(series.breaks) == 2
    assert list(stamps[~np.isnan(series.values[:, 0])]) == list(times)


def test_naive_local_time_is_continuous_across_dst_transitions():
    local = build_times("30min", 8000, "2022-10-20", "Europe/Berlin").tz_localize(None)
    data = read_times(local[:-1])
    assert are_equal(get_values(data)[:, 0], generate_noise(7999))
    assert get_next_times(data)[0] == local[-1]
    assert "2022-10-30 02:00:00 is repeated" in data.notes[1]
    with pytest.raises(UserError, match="appears again"):
        read_times(build_times("h").insert(12, build_times("h")[12]))


HOURS = build_times("h", 100)
PARTS = {
    "hour": {"Date": HOURS.date, "Hour": HOURS.hour},
    "hour ending": {"Date": (HOURS - pd.Timedelta("1h")).date, "HE": (HOURS.hour - 1) % 24 + 1},
    "time of day": {"Date": HOURS.strftime("%d.%m.%Y"), "Time": HOURS.strftime("%I:%M %p")},
    "digits": {"date": HOURS.strftime("%Y%m%d"), "time": HOURS.strftime("%H%M")},
    "parts": {"YY": HOURS.year, "MM": HOURS.month, "DD": HOURS.day, "hh": HOURS.hour, "mm": 0},
    "day of the year": {"year": HOURS.year, "doy": HOURS.day_of_year, "hour": HOURS.hour},
}


@pytest.mark.parametrize("parts", PARTS)
def test_time_is_combined_from_several_columns(parts):
    data = read_text(pd.DataFrame({"y": generate_noise(100)} | PARTS[parts]).to_csv(index=False))
    assert data.channels == ("y",)
    assert len(get_values(data)) == 100
    assert get_next_times(data)[0] == HOURS[-1] + pd.Timedelta("1h")


def test_year_is_combined_with_week_or_quarter():
    mondays = build_times("W-MON", 120, "2019-06-03")
    weeks = mondays[:-1].isocalendar()[["year", "week"]].assign(y=generate_noise(119))
    assert get_next_times(read_text(weeks.to_csv(index=False)))[0] == mondays[-1]
    quarters = pd.DataFrame({"year": np.arange(2000, 2010).repeat(4), "quarter": ["Q1", "Q2", "Q3", "Q4"] * 10})
    assert get_next_times(read_text(quarters.assign(y=generate_noise(40)).to_csv(index=False)))[0] == pd.Timestamp(
        "2010"
    )


def test_unix_time_on_weekdays_continues_as_unix_time():
    milliseconds = build_times("B", 101).as_unit("ms").asi8
    data = read_times(milliseconds[:100], time_column="when")
    assert len(get_values(data)) == 100
    assert get_next_times(data)[0] == milliseconds[100]


@pytest.mark.parametrize(("per_year", "decimals"), [(12, 2), (12, 4), (365.25, 3)])
def test_decimal_years_are_even_despite_their_rounding(per_year, decimals):
    years = (1990 + (np.arange(201) + 0.5) / per_year).round(decimals)
    data = read_text(pd.DataFrame({"year": years[:200], "y": generate_noise(200)}).to_csv(index=False))
    assert len(get_values(data)) == 200
    assert data.series[0].breaks == ()
    assert get_next_times(data)[0] == pytest.approx(years[200], abs=1.1 * 10**-decimals)


@pytest.mark.parametrize(
    "names", [build_times("MS", 12, "2000").strftime("%b"), range(1, 13)], ids=["names", "numbers"]
)
def test_year_by_month_table_is_stacked(names):
    table = pd.DataFrame(generate_noise(10, 12), pd.Index(range(1980, 1990), name="Year"), names).assign(
        Annual=generate_noise(10)
    )
    table.iloc[-1, 9:] = -99.99
    data = read_text(table.to_csv(), missing=-99.99)
    assert are_equal(get_values(data)[:, 0], generate_noise(120)[:-3])
    assert get_next_times(data)[0] == pd.Timestamp("1989-10-01")
    assert len(get_values(read_text(table.to_csv(), columns=str(names[0])))) == 10


def test_ambiguous_day_and_month_raise():
    text = "date,y\n" + "".join(f"{day:02}/01/2021,{y}\n" for day, y in zip(range(1, 11), generate_noise(10)))
    with pytest.raises(UserError, match="Set date_format"):
        read_text(text)
    assert format_interval(read_text(text, date_format="%m/%d/%Y")) == "1 month"


@pytest.mark.parametrize(
    ("history", "step", "next_time"),
    [
        (["2021-01-08"], "1 weekday", "2021-01-11"),
        (["2021-01-07", "2021-01-08"], "1 weekday", "2021-01-11"),
        (["2021-01-08", "2021-01-11"], "1 weekday", "2021-01-12"),
        (["2021-01-07", "2021-01-08"], "1 day", "2021-01-09"),
        (["2021-02-28"], "1 month", "2021-03-31"),
        (["2021-01-08 10:00"], "30 minutes", "2021-01-08 10:30"),
    ],
)
def test_trained_interval_selects_calendar_of_short_history(history, step, next_time):
    data = read_times(history, step, channels=("y",))
    assert format_interval(data) == step
    assert get_next_times(data)[0] == pd.Timestamp(next_time)


@pytest.mark.parametrize("days", [(14, 28), (1, 15), (15, 31), (1,), (10, 20, 31)])
def test_fixed_days_of_month_tolerate_shifted_rows(days):
    times = pd.DatetimeIndex([month + pd.DateOffset(day=day) for month in build_times("MS", 60) for day in days])
    shifts = np.random.default_rng(0).choice([-2, -1, 0, 1, 2], len(times), p=[0.03, 0.03, 0.88, 0.03, 0.03])
    data = read_times((times + pd.to_timedelta(shifts, unit="D"))[:-5])
    assert data.series[0].sampling_interval == SamplingInterval(1 / len(days), "month")
    assert len(get_values(data)) == len(times) - 5
    assert list(get_next_times(data, 5)) == list(times[-5:])


@pytest.mark.parametrize("day_count", [10, 14, 15, 28, 30])
@pytest.mark.parametrize("row_count", [6, 14])
def test_fixed_day_steps_are_not_read_as_months(day_count, row_count):
    assert format_interval(read_times(build_times(f"{day_count}D", row_count))) == f"{day_count} days"


@pytest.mark.parametrize(("zone", "transition"), [("Africa/Cairo", "2024-04-26"), ("America/Santiago", "2024-09-08")])
@pytest.mark.parametrize(("frequency", "days_before"), [("D", 3), (None, 3), (None, 0), (None, -3)])
def test_daily_series_crosses_nonexistent_midnight(zone, transition, frequency, days_before):
    local = pd.date_range(end=pd.Timestamp(transition) + pd.Timedelta(days=8 - days_before), periods=38)
    times = local.tz_localize(zone, nonexistent="shift_forward")
    data = read_source(pd.Series(generate_noise(30), pd.DatetimeIndex(times[:30], freq=frequency)))
    assert format_interval(data) == "1 day"
    assert list(get_next_times(data, 8)) == list(times[30:])


@pytest.mark.parametrize("text", ["2 days", "1 weekday", "0.333 months", "1.67 hours", "0.05", "2.63e+06", "1"])
def test_stored_interval_round_trips(text):
    assert str(SamplingInterval.parse(text)) == text


def test_interval_equals_its_rounded_stored_form():
    interval = read_times(build_times("100min")).series[0].sampling_interval
    assert interval == SamplingInterval.parse("1.67 hours")
    assert interval != SamplingInterval.parse("1.67")
