"""Column and axis names: their known meanings, case-insensitive lookup, and formatting for messages."""

import re
from collections.abc import Iterable, Sequence

from l96exp.errors import UserError

# All sets hold names as `normalize_name` returns them.
TIME_NAMES = {"time", "times", "date", "datetime", "timestamp", "epoch", "datum", "zeit", "fecha", "ds"}
TIME_NAMES |= {"decimaldate", "decimalyear", "unixtime", "validtime"}
# These also name measurements (T for temperature), so they count only if the values are monotonic.
AMBIGUOUS_TIME_NAMES = {"t", "step", "sample", "frame", "day", "days", "week", "month", "hour", "seconds"}
TIME_OF_DAY_NAMES = {"time", "zeit", "uhrzeit", "hora", "heure", "hour", "hr", "hhmm", "hhmmss", "hrmn", "timeofday"}
ROW_NUMBER_NAMES = {"index", "idx", "id", "row", "rownames", "unnamed", "doy", "weekday", "dayofweek", "dayofyear"}
SERIES_NAMES = {"series", "seriesid", "uniqueid", "itemid", "trajectory", "traj", "trajectoryid", "run", "runid"}
SERIES_NAMES |= {"member", "memberid", "ensemble", "ens", "ensemblemember", "realization", "realisation", "number"}
SERIES_NAMES |= {"replicate", "repeat", "rep", "trial", "episode", "experiment", "simulation", "subject", "segment"}
DAY_OF_YEAR_NAMES = {"doy", "dayofyear", "yday", "jday"}
WEEK_NAMES = {"week", "wk", "weekofyear", "isoweek"}
# For each component of a date: its names, minimum and maximum.
DATE_PARTS = {
    "year": ({"year", "yr", "yy", "yyyy"}, 0, 9999),
    "month": ({"month", "mon", "mo", "mm", "quarter", "qtr"}, 1, 12),
    "day": ({"day", "dy", "dd"}, 1, 31),
    "hour": ({"hour", "hr", "hh", "he", "hourending", "hourofday"}, 0, 24),
    "minute": ({"minute", "min", "mn", "mm"}, 0, 59),
    "second": ({"second", "sec", "ss"}, 0, 60),
}


class OptionMismatchError(UserError):
    """The reader parameter named by `option` does not fit the data."""

    def __init__(self, message: str, option: str = "columns") -> None:
        super().__init__(message)
        self.option = option


def normalize_name(name: str) -> str:
    """Return the lower-case letters of a name without its unit: `Time (s)` and `time_utc` give `time`."""
    return re.sub(r"[(\[].*|[ _](s|ms|sec|h|utc|local|years?)$|[^a-z]", "", name.casefold())


def make_names_unique(names: Iterable[object]) -> list[str]:
    """Return distinct names. A duplicate gets the suffix `.1`, `.2`, ...; a blank name becomes `x` and its index."""
    unique_names: dict[str, None] = {}
    for index, original in enumerate(names):
        base = " ".join(str(original).split()) or f"x{index}"
        candidates = (f"{base}.{count}" if count else base for count in range(index + 1))
        unique_names[next(name for name in candidates if name not in unique_names)] = None
    return list(unique_names)


def are_default_names(names: Iterable[str]) -> bool:
    """Return whether all names have the form x0, x1, ..."""
    return all(re.fullmatch(r"x\d+", name) for name in names)


def parse_column_names(names: str | Iterable[str], available: Sequence[str], option: str = "columns") -> list[str]:
    """Look up column names, ignoring case.

    Args:
        names: Separate names, or a list such as `a,b`. Where names in a list contain commas, the longest match wins.
        available: The columns of the data.
        option: The parameter that lists the names.

    Returns:
        The distinct names, spelled as in `available`.

    Raises:
        OptionMismatchError: A name is not in `available`.
    """
    spellings = {_fold_name(name): name for name in available} | {name: name for name in available}
    max_token_count = 1 + max((name.count(",") for name in available), default=0) * isinstance(names, str)
    tokens, matches = (names.strip(", ") or names).split(",") if isinstance(names, str) else list(names), []
    while tokens:
        for count in range(min(max_token_count, len(tokens)), 0, -1):
            name = ",".join(tokens[:count]).strip()
            if match := spellings.get(name) or spellings.get(_fold_name(name)):
                matches.append(match)
                break
        else:
            choices = format_names(available, 50)
            raise OptionMismatchError(f"The data have no column {name!r}. Their columns are {choices}.", option)
        del tokens[:count]
    return list(dict.fromkeys(matches))


def is_listed(name: str, names: str | None) -> bool:
    """Return whether a list such as `a,b` contains the name, ignoring case."""
    return names is not None and f" , {_fold_name(name)} , " in f" , {_fold_name(names)} , "


def format_names(names: Sequence[str], max_count: int = 14) -> str:
    """Join names for a message, abbreviated if there are more than `max_count`."""
    return ", ".join(names if len(names) <= max_count else [*names[:3], "…", names[-1]])


def _fold_name(name: str) -> str:
    return " ".join(name.casefold().replace(",", " , ").split()).strip("\"'")
