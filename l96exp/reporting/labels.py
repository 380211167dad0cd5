"""The labels of a result: the names of its model and data, and step counts in the units of the data."""

import math
from dataclasses import dataclass

from l96exp.data.sources import IN_MEMORY, Source
from l96exp.sampling_interval import SECONDS, SamplingInterval

IN_MEMORY_LABEL = "your data"
# Mutually convertible units with their sizes, largest first.
_UNIT_FAMILIES: list[dict[str, float]] = [{"year": 365.25 * SECONDS["day"], **SECONDS}, {"year": 12, "month": 1}]


@dataclass(frozen=True)
class ReportLabels:
    """Names and units for text and figures. The field names are the keys of a run's stored JSON."""

    data: str  # the name of a file or a system
    model: str
    is_simulated: bool
    time_step: str | None = None  # of measured data, as `str(SamplingInterval)`, such as "30 minutes"

    @classmethod
    def from_dataset(cls, source: Source, model: str) -> ReportLabels:
        """Build the labels for the model named `model` on the data of `source`."""
        dataset = source.load_evaluation_splits()
        name = source.name if dataset.is_simulated else format_data_name(source.parameters["data"])
        return cls(name, model, dataset.is_simulated, dataset.time_step)

    @property
    def unit(self) -> str:
        """The name of one step."""
        return "sample" if self.is_simulated else "row"

    @property
    def axis_unit(self) -> str:
        """The unit for an axis that counts steps, such as "rows of 30 minutes"."""
        return f"{self.unit}s" + (f" of {self.time_step}" if self.time_step not in (None, "", "1") else "")

    def format_steps(self, count: float) -> str:
        """Format a step count, such as "48 rows (1 day)" or "11 samples"."""
        duration = format_duration(count, self.time_step)
        return format_count(count, self.unit) + (f" ({duration})" if duration else "")


def format_data_name(paths: str) -> str:
    """Shorten the logged parameter `data`, a comma-separated list of absolute paths, to a file name."""
    if paths == IN_MEMORY:
        return IN_MEMORY_LABEL
    first, *others = paths.split(",/")
    return first.rpartition("/")[2] + (f" and {format_count(len(others), 'more file')}" if others else "")


def format_count(count: float, unit: str) -> str:
    """Format a rounded number with its unit, such as "1 row", "2.5 days" or "1,200 samples"."""
    number = f"{count:,.0f}" if count >= 9.95 else f"{count:.2g}"
    return f"{number} {unit}{'s' * (number != '1')}"


def format_duration(steps: float, time_step: str | None) -> str:
    """Format the duration of `steps` in the largest unit that gives at least 2, or exactly 1. Empty for row numbers."""
    interval = SamplingInterval.parse(time_step)
    if interval is None or interval == SamplingInterval(1):
        return ""
    if not interval.unit:
        return format_count(steps * interval.value, "time unit")
    sizes = next((family for family in _UNIT_FAMILIES if interval.unit in family), {interval.unit: 1})
    amounts = {unit: steps * interval.value * sizes[interval.unit] / size for unit, size in sizes.items()}
    readable = (unit for unit, amount in amounts.items() if amount >= 2 or math.isclose(amount, 1, rel_tol=0.01))
    unit = next(readable, list(amounts)[-1])
    return format_count(amounts[unit], unit)
