"""Calendars: units of time in which a regular series is evenly spaced, such as months for month ends.

Each `count_*` function converts distinct, sorted times to ticks of its unit, or returns None if they do not fit it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.io.numeric import count_decimals
from l96exp.io.time_zones import localize_times
from l96exp.sampling_interval import SECONDS, SamplingInterval

MIN_REGULAR_FRACTION = 0.7  # of the rows that must lie on a weekly calendar; bounds false matches of irregular data
_MAX_SHIFT_DAYS = 4  # a weekend and two holidays
_MAX_SMALL_SHIFT_DAYS = 2  # the shift allowed in a weekly or short series, which could fit other calendars
_SHIFT_MARGIN, _ROUNDING_MARGIN = 1.05, 1.01  # factors that absorb a daylight saving hour, and floating-point error
_DECIMAL_SAMPLE_SIZE = 1000  # the newest times, whose decimals are counted
_MAX_PARTS_PER_MONTH = 3
_MAX_MONTH_END_SPREAD_DAYS = 3  # between the 28th and the 31st
# Series of up to these lengths can match by chance a step within a month, a weekday of the month, and a large shift.
_AMBIGUOUS_STEP_ROWS, _AMBIGUOUS_WEEKDAY_ROWS, _AMBIGUOUS_SHIFT_ROWS = 3, 6, 12


@dataclass(frozen=True)
class CalendarTicks:
    """The times of a series, counted in the unit of one calendar."""

    ticks: Array  # (rows,); 0 at the last row
    get_times: Callable[[Array], pd.Index]  # converts any ticks to times
    get_interval: Callable[[float], SamplingInterval]  # converts a step in ticks
    rounding_error: float = 0.0  # bound on the error of a step due to rounded times, in ticks
    notes: tuple[str, ...] = ()


def count_numbers(times: pd.Index) -> CalendarTicks:
    """Count plain numbers, such as simulation time or decimal years."""
    numbers = times.to_numpy(dtype=np.int64 if times.dtype.kind in "iu" else float)
    last, decimals = numbers[-1], count_decimals(numbers[-_DECIMAL_SAMPLE_SIZE:])
    # Months as years with two decimals lie 0.08 or 0.09 apart; float32 times are uneven in the same way.
    resolution = 10.0**-decimals if decimals else 0.0
    if times.dtype == np.float32:
        resolution = float(np.spacing(np.abs(times.to_numpy()).max()))
    decimals = decimals or 10 - int(np.log10((last - numbers[0]) / (len(numbers) - 1)))

    def get_times(ticks: Array) -> pd.Index:
        is_integer = isinstance(last, np.integer) and not (ticks % 1).any()
        return pd.Index(last + ticks.astype(np.int64) if is_integer else np.round(last + ticks, decimals))

    ticks = (numbers - last).astype(float, copy=False)
    return CalendarTicks(ticks, get_times, SamplingInterval, _ROUNDING_MARGIN * resolution)


def count_seconds(times: pd.DatetimeIndex, zone: Any = None) -> CalendarTicks:
    """Count elapsed seconds. With `zone`, the times are naive local times, and generated times are localized to it."""
    last = times[-1]

    def get_times(ticks: Array) -> pd.Index:
        durations = pd.TimedeltaIndex((ticks * 1e6).round().astype("timedelta64[us]"))
        if np.abs(ticks[ticks != 0]).min(initial=1) < 1e-4:  # microseconds would be too coarse
            durations = pd.to_timedelta(ticks, unit="s")
        return localize_times(last + durations, zone)

    ticks = (times.asi8 - times.asi8[-1]) / (np.timedelta64(1, "s") / np.timedelta64(1, times.unit))
    return CalendarTicks(ticks, get_times, SamplingInterval.from_seconds)


def count_local_seconds(times: pd.DatetimeIndex) -> CalendarTicks | None:
    """Count seconds of local time, in which every day has 24 hours. Applies to steps of over an hour."""
    if times.tz is None or np.diff((local := times.tz_localize(None)).to_numpy()).min() <= np.timedelta64(1, "h"):
        return None
    # Where daylight saving time starts at midnight, that day's 00:00 is stored as 01:00.
    unshifted = (times - pd.Timedelta(1, "s")).tz_localize(None) + pd.Timedelta(1, "s")
    return count_seconds(unshifted.where(unshifted == unshifted.normalize(), local), times.tz)


def count_weeks(times: pd.DatetimeIndex) -> CalendarTicks | None:
    """Count whole weeks in seconds, for a weekly series in which some rows are shifted by up to two days."""
    if times[-1] - times[0] < pd.Timedelta(days=6) * len(times):
        return None
    local, week = times.tz_localize(None), pd.Timedelta(weeks=1)
    regular = local[local.day_of_week == np.bincount(local.day_of_week).argmax()]
    snapped = regular[-1] + (local - regular[-1]).round(week)
    max_shift = pd.Timedelta(days=_SHIFT_MARGIN * _MAX_SMALL_SHIFT_DAYS)
    is_near = abs(local - snapped).max() <= max_shift and snapped.is_unique
    return count_seconds(snapped, times.tz) if is_near and len(regular) >= MIN_REGULAR_FRACTION * len(times) else None


def count_months(times: pd.DatetimeIndex) -> CalendarTicks | None:
    """Count months, half months or thirds of months. Rows may be shifted by up to `_MAX_SHIFT_DAYS`."""
    if len(times) > 12 * _MAX_PARTS_PER_MONTH * (times[-1].year - times[0].year + 1):
        return None
    local, last = times.tz_localize(None), times[-1]
    dates, months = (local.to_numpy().astype(f"datetime64[{unit}]").astype(np.int64) for unit in "DM")
    steps = np.diff(dates)
    per_month = max(1, round(30.4 / max(np.median(steps), 1)))
    if steps.min() == 0 or per_month > (_MAX_PARTS_PER_MONTH if len(times) > _AMBIGUOUS_STEP_ROWS else 1):
        return None
    # The most frequent days of the month, the later one in a tie. A month's last day also counts as any later day.
    matches = (local.day.to_numpy() == np.minimum.outer(np.arange(1, 32), local.days_in_month.to_numpy())).sum(axis=1)
    days = 1 + np.sort(np.argsort(matches, kind="stable")[-per_month:])
    if (np.abs(np.diff(days) - 30 / per_month) > _MAX_SMALL_SHIFT_DAYS).any():
        return None
    grid = np.arange(per_month * (months[0] - 1), per_month * (months[-1] + 2))
    indices = grid[pd.Index(_get_month_days(grid, days)).get_indexer(dates, method="nearest")]
    shifts = np.abs(dates - _get_month_days(indices, days))
    offset = _find_monthly_offset(local) if per_month == 1 and shifts.any() else None
    if offset:
        indices, days = months, np.array([1])
    elif shifts.any():
        has_fixed_step = len(times) > _AMBIGUOUS_STEP_ROWS and not (steps % steps.min()).any()  # such as 14 or 28 days
        max_shift = _MAX_SHIFT_DAYS if len(times) > _AMBIGUOUS_SHIFT_ROWS else _MAX_SMALL_SHIFT_DAYS
        if has_fixed_step or shifts.max() > max_shift:
            return None

    def get_times(ticks: Array) -> pd.Index:
        result = pd.to_datetime(_get_month_days(indices[-1] + ticks.round().astype(int), days).astype("datetime64[D]"))
        result = (result.map(offset.rollforward) if offset else result) + (local[-1] - local[-1].normalize())
        return localize_times(result, last.tz).where(ticks != 0, last)

    ticks = (indices - indices[-1]).astype(float)
    if not np.diff(ticks).all() or (per_month > 1 and np.median(np.diff(ticks)) != 1):
        return None
    return CalendarTicks(ticks, get_times, lambda step: SamplingInterval(step / per_month, "month"))


def _get_month_days(indices: Array, days: Array) -> Array:
    """Return days since 1970 for indices that run through `days` in every month. Day 31 is the month's last."""
    months, parts = np.divmod(indices, len(days))
    start, end = ((months + k).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64) for k in (0, 1))
    return np.minimum(start + days[parts], end) - 1


def _find_monthly_offset(times: pd.DatetimeIndex) -> pd.DateOffset | None:
    """Return the pandas offset for a day such as the third Friday or the last business day, if all rows have it."""
    days, weekdays = times.day.to_numpy(), times.day_of_week.to_numpy()
    days_left = times.days_in_month.to_numpy() - days
    if len(times) > _AMBIGUOUS_WEEKDAY_ROWS and not np.ptp(weekdays):
        if not np.ptp((days - 1) // 7) and days[0] <= 28:
            return pd.offsets.WeekOfMonth(week=int(days[0] - 1) // 7, weekday=int(weekdays[0]))
        if days_left.max() < 7:
            return pd.offsets.LastWeekOfMonth(weekday=int(weekdays[0]))
    if weekdays.max() < 5 and days_left.max() <= _MAX_SHIFT_DAYS:
        return pd.offsets.BusinessMonthEnd()
    is_month_start = days.max() <= 1 + _MAX_SHIFT_DAYS and np.bincount(days).argmax() == 1
    return pd.offsets.BusinessMonthBegin() if weekdays.max() < 5 and is_month_start else None


def apply_offset(start: pd.Timestamp, offset: pd.DateOffset, ticks: Array) -> pd.Index:
    """Return the times that lie `ticks` offsets after `start`, which must be on the offset."""
    # date_range raises on a local time that does not exist, so calendar offsets are applied to naive times.
    zone = None if isinstance(offset, pd.offsets.Tick) else start.tz
    start, steps = start.tz_localize(None) if zone else start, ticks.round().astype(int)
    before = pd.date_range(end=start, periods=1 - steps.min(initial=0), freq=offset)
    after = pd.date_range(start, periods=1 + steps.max(initial=0), freq=offset)
    return localize_times(before.append(after[1:])[steps + len(before) - 1], zone)


def count_cf_time(times: Any) -> CalendarTicks:
    """Count the months or the days of a CFTimeIndex, whose calendar may be `noleap` or `360_day`."""
    last, index_type = times[-1], type(times)
    days, months = (times.asi8 - times.asi8[-1]) / (1e6 * SECONDS["day"]), 12.0 * times.year + times.month

    def add_days(ticks: Array) -> pd.Index:
        return index_type([last + pd.Timedelta(days=tick).round("ms").to_pytimedelta() for tick in ticks])

    def add_months(ticks: Array) -> pd.Index:
        years, months = np.divmod(last.month - 1 + ticks.round().astype(int), 12)
        starts = [last.replace(year=last.year + year, month=month + 1, day=1) for year, month in zip(years, months)]
        day = 31 if last.day == last.daysinmonth else last.day
        return index_type([start.replace(day=min(day, start.daysinmonth)) for start in starts])

    if not np.diff(months).all() or np.ptp(times.day) > _MAX_MONTH_END_SPREAD_DAYS:
        return CalendarTicks(days, add_days, SamplingInterval)
    days_per_month = days[0] / (months[0] - months[-1])
    return CalendarTicks(months - months[-1], add_months, lambda step: SamplingInterval(step * days_per_month))
