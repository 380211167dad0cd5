"""The time axis of a series: the calendar on which its rows are evenly spaced, its gaps and its continuation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.io import calendars
from l96exp.io.business_calendar import count_business_slots
from l96exp.io.calendars import CalendarTicks
from l96exp.io.dates import parse_serial_dates
from l96exp.io.time_zones import localize_times
from l96exp.sampling_interval import SECONDS, SamplingInterval

_STEP_TOLERANCE = 0.1  # relative deviation from the median step that counts as jitter
_MAX_GAP_ROWS = 2000  # bounds the rows of NaN that one gap inserts
_MAX_MISSING_COUNT = 1e15  # keeps the length of a gap within int64
_INTERVAL_SAMPLE_RANGE = (60, 5000)  # times generated from a pandas frequency to infer its interval; bounds the cost
_MAX_ROUNDING = 0.45  # the rounding error tolerated, in steps; at 0.5, a gap would pass as rounding


@dataclass(frozen=True)
class TimeAxis:
    """The time stamps of a series, past and future."""

    name: str | None
    sampling_interval: SamplingInterval | None  # None for a DataFrame's row numbers
    step: float  # in ticks
    get_times: Callable[[Array], pd.Index]  # as in `CalendarTicks`
    discontinuities: tuple[tuple[int, float], ...] = ()  # per break: the offset of the next row, and the ticks omitted
    origin: int = 0  # minus the number of closing rows that were split off the series

    @property
    def is_dated(self) -> bool:
        """Whether the time stamps are pandas dates or periods, not numbers, durations or cftime dates."""
        return isinstance(self.get_times(np.zeros(1)), pd.DatetimeIndex | pd.PeriodIndex)

    def get_timestamps(self, offsets: Array) -> pd.Index:
        """Return the times at row offsets from the last row, which has offset 0, in the type of the data's times."""
        offsets = np.asarray(offsets) + self.origin
        ticks = self.step * offsets.astype(float)
        if self.discontinuities:
            rows, omitted = np.array(self.discontinuities).T
            ticks -= np.append(np.cumsum(omitted[::-1])[::-1], 0)[np.searchsorted(rows, offsets, side="right")]
        return self.get_times(ticks).rename(self.name)


@dataclass(frozen=True)
class Spacing:
    """The deviations of a series from even spacing on its time axis. All arrays have shape (deviations,)."""

    time_axis: TimeAxis
    rows: Array  # the rows that are not followed by the regular step
    steps: Array  # the step that follows each of them, in ticks
    missing_counts: Array  # the number of missing times after each; 0 if the step is no multiple of the regular one
    notes: tuple[str, ...] = ()

    def insert_missing_rows(self, values: Array, max_row_count: int) -> tuple[Array, tuple[int, ...], TimeAxis]:
        """Return `values` with up to `max_row_count` rows of NaN inserted, their breaks and their time axis."""
        if not len(self.rows):
            return values, (), self.time_axis
        inserted = np.minimum(self.missing_counts, _MAX_GAP_ROWS)
        while inserted.sum() > max_row_count:
            inserted = np.minimum(inserted, inserted.max() // 2)
        values = np.insert(values, np.repeat(self.rows + 1, inserted), np.nan, axis=0)
        is_break = (inserted < self.missing_counts) | (self.missing_counts == 0)
        breaks = (self.rows + 1 + np.cumsum(inserted))[is_break]
        omitted = (self.steps - (inserted + 1) * self.time_axis.step)[is_break]
        discontinuities = tuple(zip((breaks + 1 - len(values)).tolist(), omitted.tolist()))
        return values, tuple(breaks.tolist()), replace(self.time_axis, discontinuities=discontinuities)


def find_spacing(times: pd.Index, expected_interval: SamplingInterval | None = None) -> Spacing | None:
    """Return the spacing of distinct, sorted times on the calendar with the fewest deviations.

    A calendar that gives `expected_interval` takes precedence. Without it, a single row has no spacing.
    """
    spacings = []
    for calendar in _try_calendars(times, expected_interval):
        spacing = _measure_spacing(calendar, times.name)
        is_unexpected = expected_interval not in (None, spacing.time_axis.sampling_interval)
        if not is_unexpected and not len(spacing.rows):
            return spacing
        spacings.append(((is_unexpected, len(spacing.rows)), spacing))
    return min(spacings, key=lambda item: item[0])[1] if spacings else None


def _try_calendars(times: pd.Index, expected: SamplingInterval | None) -> Iterator[CalendarTicks]:
    """Yield the ticks on each calendar that fits, in order of precedence."""
    if isinstance(times, pd.PeriodIndex):
        periods = times if len(times) > 1 else pd.period_range(end=times[0], periods=2, freq=times.freq)
        for calendar in _try_calendars(periods.to_timestamp(), expected):
            yield _convert_times(calendar, partial(pd.DatetimeIndex.to_period, freq=times.freq))
    elif isinstance(times, pd.TimedeltaIndex):
        for calendar in _try_calendars(times.total_seconds(), expected):
            yield _convert_times(calendar, partial(pd.to_timedelta, unit="s"))
    elif isinstance(times, pd.DatetimeIndex) and times.freq is not None:
        # `freq` may hold future holidays. The interval is the one that the same times in a file would get.
        get_times = partial(calendars.apply_offset, times[-1], times.freq)
        spacing = find_spacing(
            pd.DatetimeIndex(get_times(np.arange(1 - np.clip(len(times), *_INTERVAL_SAMPLE_RANGE), 1)), freq=None)
        )
        if interval := spacing and spacing.time_axis.sampling_interval:
            yield CalendarTicks(np.array([-1.0, 0.0]), get_times, lambda _: interval)
    elif len(times) == 1:
        if expected and (previous := _subtract_interval(times, expected)) is not None:
            yield from _try_calendars(previous.append(times), expected)
    elif isinstance(times, pd.DatetimeIndex):
        counters = calendars.count_months, calendars.count_local_seconds, calendars.count_seconds, calendars.count_weeks
        yield from filter(None, (count(times) for count in counters))
        yield from filter(None, [count_business_slots(times, expected)])
    elif times.dtype.kind == "O":
        yield calendars.count_cf_time(times)
    else:
        yield from _try_numeric_calendars(times, expected)


def _try_numeric_calendars(times: pd.Index, expected: SamplingInterval | None) -> Iterator[CalendarTicks]:
    """Yield the ticks as plain numbers, and as serial dates or Unix time if those follow months or business days."""

    def count_dates(dates: pd.DatetimeIndex) -> Iterator[CalendarTicks]:
        return filter(None, [calendars.count_months(dates), count_business_slots(dates, expected)])

    if times.dtype.kind in "iu" and (dates := parse_serial_dates(times.to_numpy())) is not None:
        yield from count_dates(dates)
    yield calendars.count_numbers(times)
    for power, unit in enumerate(["s", "ms", "us", "ns"]):  # Unix time from 1973 to 2128
        if 1e8 * 1000**power < times[0] and times[-1] < 5e9 * 1000**power and not (times.to_numpy() % 1).any():
            for calendar in count_dates(pd.to_datetime(times.astype(np.int64), unit=unit)):
                yield _convert_times(calendar, partial(lambda unit, dates: pd.Index(dates.as_unit(unit).asi8), unit))


def _convert_times(calendar: CalendarTicks, convert: Callable[[pd.Index], pd.Index]) -> CalendarTicks:
    return replace(calendar, get_times=lambda ticks: convert(calendar.get_times(ticks)))


def _measure_spacing(calendar: CalendarTicks, name: str | None) -> Spacing:
    steps = np.diff(calendar.ticks)
    median = np.quantile(steps, 0.5, method="lower")
    rounding = calendar.rounding_error / median
    tolerance = max(_STEP_TOLERANCE, rounding if rounding < _MAX_ROUNDING else 0)
    is_even = np.abs(steps - median) <= tolerance * median
    step = float(steps[is_even].mean())
    multiples = steps[~is_even] / step
    is_gap = (np.abs(multiples - multiples.round()) <= tolerance) & (multiples > 1.5)
    missing_counts = np.where(is_gap, np.minimum(multiples.round(), _MAX_MISSING_COUNT) - 1, 0).astype(np.int64)
    time_axis = TimeAxis(name, calendar.get_interval(step), step, calendar.get_times)
    return Spacing(time_axis, np.flatnonzero(~is_even), steps[~is_even], missing_counts, calendar.notes)


def _subtract_interval(times: pd.Index, interval: SamplingInterval) -> pd.Index | None:
    value, unit = interval.value, interval.unit
    if not isinstance(times, pd.DatetimeIndex):
        return times - (value if value % 1 else int(value)) if times.dtype.kind in "iuf" and not unit else None
    if unit in SECONDS:
        return times - pd.Timedelta(seconds=value * SECONDS[unit])
    if not unit or value % 1:
        return None
    months = pd.offsets.MonthEnd(int(value)) if times[0].is_month_end else pd.DateOffset(months=int(value))
    return localize_times(times.tz_localize(None) - (months if unit == "month" else pd.offsets.BDay()), times.tz)
