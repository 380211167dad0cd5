"""The summary of a result, shared by the terminal, the run's page and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from l96exp.reporting.tables import find_nonempty_columns
from l96exp.reporting.terms import find_definitions


@dataclass(frozen=True)
class Link:
    """Text that links to another run, in outputs that support links."""

    text: str
    run_id: str | None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Summary:
    """All fields are plain text that may contain user input, so each output format must escape them."""

    answer: str
    remarks: Sequence[str] = ()  # warnings and further findings
    next_step: str = ""  # one suggested command per line
    rows: Sequence[Mapping[str, object]] = ()  # the main table
    data_notes: Sequence[str] = ()  # from the reader and the preprocessor
    links: Sequence[Link] = ()

    @property
    def notes(self) -> list[str]:
        """The sentences of `Result.notes`."""
        return [self.answer, *self.remarks, *self.data_notes]

    def get_definitions(self) -> dict[str, str]:
        """Return the definitions of the glossary terms that the summary uses."""
        cells = (value for row in self.rows for value in row.values() if isinstance(value, str))
        return find_definitions([self.answer, *self.remarks, self.next_step, *find_nonempty_columns(self.rows), *cells])


def format_command(entry_point: str, **parameters: object) -> str:
    """Return the `mlflow run` command line of an entry point."""
    return f"mlflow run . -e {entry_point}" + "".join(f" -P {name}={value}" for name, value in parameters.items())
