"""The calendar of series that cover part of the week: trading days, Monday to Saturday, or opening hours."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.io.calendars import MIN_REGULAR_FRACTION, CalendarTicks
from l96exp.io.time_zones import localize_times
from l96exp.sampling_interval import SamplingInterval

_DAY, _WEEK = 86_400, 7 * 86_400
_WEEKDAY = SamplingInterval(1, "weekday")
_MONDAY = np.datetime64("1970-01-05", "s")  # the origin of all seconds and day numbers in this module
_MAX_HOLIDAY_DAYS = 6  # consecutive business days; a longer closure is a gap
_HOLIDAY_HORIZON_DAYS = 3660  # annual holidays are extrapolated for ten years
_MAX_CLOCK_SHIFT = 3 * 3600  # seconds by which the time of day of a daily series may vary
_MIN_DAILY_STEP = 0.9 * _DAY  # below the 23 hours of the shortest day
_MAX_OPEN_TIME = 0.97 * _WEEK  # with closures of under five hours a week, the series is treated as continuous
_MIN_WEEKS_FOR_DAYS, _MIN_WEEKS_FOR_HOURS = 3, 6  # distinguish closed days, and each day's hours, from missing rows
_RARE_DAY_FRACTION = 0.2  # of the rows of the most frequent day of the week; a rarer day is not extrapolated


@dataclass(frozen=True)
class BusinessCalendar:
    """Time in slots: the times of the week that have rows, numbered consecutively across weeks."""

    slots: Array  # (slots per week,); seconds since Monday 00:00
    holiday_slots: Array  # sorted numbers of the slots on holidays, which are not counted
    last_index: int  # the number of open slots before the last row
    zone: Any

    def get_times(self, ticks: Array) -> pd.Index:
        """Return the times that lie `ticks` open slots after the last row."""
        open_indices, closed = self.last_index + ticks.round().astype(int), self.holiday_slots
        slot_numbers = open_indices + np.searchsorted(closed - np.arange(len(closed)), open_indices, side="right")
        weeks, slot_indices = np.divmod(slot_numbers, len(self.slots))
        return localize_times(pd.DatetimeIndex(_MONDAY + (weeks * _WEEK + self.slots[slot_indices])), self.zone)


def count_business_slots(times: pd.DatetimeIndex, expected_interval: SamplingInterval | None) -> CalendarTicks | None:
    """Count open slots, if the rows are restricted to some days of the week or times of day."""
    expects_weekdays = expected_interval == _WEEKDAY
    seconds = (times.tz_localize(None).to_numpy().astype("datetime64[s]") - _MONDAY).astype(np.int64)
    step = int(np.quantile(np.diff(seconds), 0.5, method="lower"))
    whole_days = seconds[-1] + _DAY * np.round((seconds - seconds[-1]) / _DAY).astype(np.int64)
    if step > _MIN_DAILY_STEP and np.abs(seconds - whole_days).max() <= _MAX_CLOCK_SHIFT:
        # A daily closing time in UTC shifts with daylight saving time.
        seconds, step = whole_days, _DAY if expects_weekdays else _DAY * round(step / _DAY)
    if np.diff(seconds).min() <= 0 or step >= 6 * _DAY:
        return None
    days = np.unique(seconds // _DAY)
    slots = _find_slots(seconds, days, expects_weekdays)
    is_daily = len(np.unique(slots % _DAY)) == 1
    covers_week = len(slots) == 7 and not len(_find_rare_days(days)) if is_daily else len(slots) * step > _MAX_OPEN_TIME
    slot_numbers = seconds // _WEEK * len(slots) + np.searchsorted(slots, seconds % _WEEK)
    is_regular = len(days) >= 3 and (np.diff(slot_numbers) == 1).mean() >= MIN_REGULAR_FRACTION
    if covers_week or not (is_regular or expects_weekdays):
        return None
    past, future = _find_holidays(days, np.unique(slots // _DAY))
    edges = np.searchsorted(slots, np.arange(8) * _DAY)  # the first slot of each day of the week
    closed = [day // 7 * len(slots) + np.arange(edges[day % 7], edges[day % 7 + 1]) for day in (*past, *future)]
    holiday_slots = np.concatenate([np.empty(0, int), *closed])
    open_indices = slot_numbers - np.searchsorted(holiday_slots, slot_numbers)
    interval = _WEEKDAY if is_daily and step == _DAY and slots.max() < 5 * _DAY else SamplingInterval.from_seconds(step)
    notes = (f"{len(past):,} days without rows are treated as holidays, not as gaps.",) if len(past) else ()
    calendar = BusinessCalendar(slots, holiday_slots, int(open_indices[-1]), times.tz)
    return CalendarTicks(
        (open_indices - open_indices[-1]).astype(float), calendar.get_times, lambda _: interval, notes=notes
    )


def _find_slots(seconds: Array, days: Array, expects_weekdays: bool) -> Array:
    """Return the times of the week that have rows, in seconds since Monday 00:00."""
    weekdays = np.unique(days % 7)
    week_count = len(days) / len(weekdays)
    if week_count >= _MIN_WEEKS_FOR_HOURS:
        return np.unique(seconds % _WEEK)
    if week_count < _MIN_WEEKS_FOR_DAYS:
        skips_weekend = expects_weekdays or (days[-1] // 7 > days[0] // 7 and len(seconds) > 7)
        weekdays = np.arange(5 if weekdays.max() < 5 and skips_weekend else 7)
    return (weekdays[:, None] * _DAY + np.unique(seconds % _DAY)).ravel()


def _find_rare_days(days: Array) -> Array:
    """Return the days of the week that have rows only exceptionally, or never."""
    counts = np.bincount(days % 7, minlength=7)
    return np.flatnonzero((counts < _RARE_DAY_FRACTION * counts.max()) & (counts.max() > 1 / _RARE_DAY_FRACTION))


def _find_holidays(days: Array, weekdays: Array) -> tuple[Array, Array]:
    """Return the past short closures, and the future dates that were closed in every year, at least twice."""
    calendar = np.arange(days[0], days[-1] + _HOLIDAY_HORIZON_DAYS)
    calendar = calendar[np.isin(calendar % 7, weekdays)]
    dates = pd.DatetimeIndex(_MONDAY + calendar * _DAY)
    month_days, is_open, is_future = 100 * dates.month + dates.day, np.isin(calendar, days), calendar > days[-1]
    closure_ids = np.cumsum(is_open)  # shared by an open day and the closed days that follow it
    is_holiday = ~is_open & ~is_future & (np.bincount(closure_ids)[closure_ids] <= 1 + _MAX_HOLIDAY_DAYS)
    closed_dates, counts = np.unique(month_days[is_holiday], return_counts=True)
    is_annual = np.isin(month_days, np.setdiff1d(closed_dates[counts >= 2], month_days[is_open]))
    return calendar[is_holiday], calendar[is_future & (is_annual | np.isin(calendar % 7, _find_rare_days(days)))]
