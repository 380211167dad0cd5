"""The sampling interval of a series, as a value and a unit."""

from dataclasses import dataclass
from typing import Self

SECONDS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


@dataclass(frozen=True, eq=False)
class SamplingInterval:
    """The time between two rows.

    `str` gives the stored and reported form, such as "2 days" or "0.05". It has three significant digits, and two
    intervals are equal if their stored forms are.

    Attributes:
        value: The number of units.
        unit: A key of `SECONDS`, "weekday" or "month"; "" if the times are plain numbers.
    """

    value: float
    unit: str = ""

    @classmethod
    def from_seconds(cls, seconds: float) -> Self:
        """Return the interval in the largest unit of `SECONDS` that does not exceed it."""
        unit = next((name for name, size in SECONDS.items() if seconds >= size), "second")
        return cls(seconds / SECONDS[unit], unit)

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """Parse the stored form. Empty text and None give None."""
        value, _, unit = (text or "").partition(" ")
        return cls(float(value), unit.removesuffix("s")) if value else None

    def __str__(self) -> str:
        value = f"{self.value:.3g}"
        return f"{value} {self.unit}{'s' * (value != '1')}" if self.unit else value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingInterval) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))
