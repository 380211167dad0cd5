"""Time zones and daylight saving time (DST)."""

from datetime import timezone
from typing import Any

import numpy as np
import pandas as pd

UTC_OFFSET_PATTERN = r" ?(?:Z|UTC|GMT|(?:UTC|GMT)?[-+]\d\d(?::?\d\d)?)$"
# One zone for each widespread pair of standard and DST offsets.
_ZONES = [
    *(f"Europe/{city}" for city in ("London", "Berlin", "Athens")),
    *(f"America/{city}" for city in ("Halifax", "New_York", "Chicago", "Denver", "Los_Angeles", "Anchorage")),
    *("America/Santiago", "America/Sao_Paulo", "Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
]
_HOUR = np.timedelta64(1, "h")


def localize_times(times: pd.DatetimeIndex, zone: Any) -> pd.DatetimeIndex:
    """Localize naive times to `zone`, unless it is None. Ambiguous times are DST; nonexistent ones shift forward."""
    return times if zone is None else times.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")


def restore_time_zone(utc_times: pd.Series, local_times: pd.Series) -> pd.Series:
    """Convert UTC times to a zone that reproduces all the naive `local_times`, or else to the last UTC offset."""
    offsets = local_times - utc_times.dt.tz_localize(None)
    if offsets.isna().all():
        return utc_times
    last_offset = timezone(offsets.iloc[utc_times.argmax()].to_pytimedelta())
    for zone in _ZONES if offsets.nunique() > 1 else [last_offset]:
        converted = utc_times.dt.tz_convert(zone)
        if (converted.dt.tz_localize(None) == local_times)[offsets.notna()].all():
            return converted
    is_daily_or_slower = local_times.dropna().dt.time.nunique() == 1
    return local_times.dt.tz_localize(last_offset) if is_daily_or_slower else utc_times.dt.tz_convert(last_offset)


def undo_dst_transitions(times: pd.DatetimeIndex) -> tuple[pd.DatetimeIndex, pd.Timestamp] | None:
    """Shift naive local times to the UTC offset of the last row, and return them with the first repeated time.

    Returns None unless every duplicate is an hour repeated once a year, on a weekend night in spring or autumn.
    """
    steps = np.diff(times.to_numpy())
    median = np.quantile(steps, 0.5, method="lower")
    if times.tz is not None or not np.timedelta64(0, "s") < median <= _HOUR:
        return None
    ends = times[1:]
    is_possible = np.isin(ends.month, [3, 4, 9, 10, 11]) & (ends.day_of_week >= 5) & ((ends.hour + 1) % 24 <= 5)
    is_backward, is_forward = is_possible & (steps == median - _HOUR), is_possible & (steps == median + _HOUR)
    if not is_backward.any() or (np.diff(ends[is_backward]) < np.timedelta64(300, "D")).any():
        return None
    is_forward &= np.abs(ends.month - ends[is_backward][0].month) >= 5
    hours = np.concatenate([[0], np.cumsum(is_backward.astype(int) - is_forward)])
    shifted = times + (hours - hours[-1]) * _HOUR
    return (shifted, ends[is_backward][0]) if shifted.is_unique else None
