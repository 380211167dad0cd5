"""Terminal output. Rich's markup is disabled, because the text may contain user input."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import click
from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table

from l96exp.reporting.summary import Summary
from l96exp.reporting.tables import find_nonempty_columns, format_cell

console = Console(markup=False, highlight=False, emoji=False, force_jupyter=False)


class RunBrowser(Protocol):
    """The part of a tracking store that locates a run in the MLflow UI."""

    def format_ui_command(self) -> str | None:
        """Return the command that starts the UI, or None if a server already provides it."""

    def format_ui_links(self, run_id: str) -> tuple[str, str]:
        """Return the URLs of the run's page and of its experiment's run list."""


def print_lines(*lines: str) -> None:
    """Print lines without wrapping, so that run ids and commands can be copied."""
    for line in lines:
        console.print(line, soft_wrap=True)


def print_summary(
    summary: Summary, store: RunBrowser | None = None, run_id: str | None = None, title: str = ""
) -> None:
    """Print a command's result, unless the command was called from Python, where the `Result` holds it.

    Args:
        summary: The text and table. Its `data_notes` are omitted, because commands print them at the start.
        store: The tracking store, if the command was tracked.
        run_id: The run whose UI links end the output.
        title: A line above the result.
    """
    if not _is_command_line():
        return
    print_lines(*filter(None, [title]), "")
    console.print(summary.answer, style="bold", soft_wrap=not console.is_terminal)
    print_lines(*(f"- {remark}" for remark in summary.remarks))
    if summary.rows:
        _print_table(summary.rows)
    print_lines("", *filter(None, [summary.next_step]))
    if store and run_id:
        instruction = f"Start the UI with `{command}`, and open" if (command := store.format_ui_command()) else "Open"
        run_url, run_list_url = store.format_ui_links(run_id)
        print_lines(f"Run {run_id}. {instruction}", f"  this run: {run_url}", f"  all runs: {run_list_url}")


def _is_command_line() -> bool:
    context = click.get_current_context(silent=True)
    return context is not None and context.find_root().info_name == "l96exp"


def _print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print the non-empty columns, the first left-aligned and the others right-aligned."""
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    column_names = [name for name in find_nonempty_columns(rows) if name != "meaning"]  # it would exceed 80 columns
    for index, name in enumerate(column_names):
        # Headings are wrapped at the width of the cells, so that a row stays on one line wherever it can.
        width = max(map(len, [*name.split(), *(format_cell(row[name]) for row in rows)]))
        justify: JustifyMethod = "left" if index == 0 else "right"
        table.add_column(name, justify=justify, overflow="fold", no_wrap=index == 0, max_width=width)
    for row in rows:
        table.add_row(*(format_cell(row[name]) for name in column_names))
    console.print(table)
