"""A summary as the Markdown description of a run in the MLflow UI."""

from collections.abc import Callable, Mapping, Sequence

from l96exp.reporting.summary import Link, Summary
from l96exp.reporting.tables import find_nonempty_columns, format_cell
from l96exp.tracking.runs import Run
from l96exp.tracking.text import escape_markdown

_MAX_TABLE_ROWS = 40  # keeps a description within the 8,000 characters of a tag


def log_run_description(run: Run, summary: Summary) -> None:
    """Set the run's description to the summary."""
    run.set_description(format_description(summary, run.get_url))


def format_description(summary: Summary, get_url: Callable[[str], str]) -> str:
    """Return Markdown without code blocks, which would widen the page. `get_url` maps a run id to its link."""

    def format_value(value: object) -> str:
        text = escape_markdown(format_cell(value))
        return f"[{text}]({get_url(value.run_id)})" if isinstance(value, Link) and value.run_id else text

    glossary = "\n".join(f"- *{term}*: {format_value(text)}" for term, text in summary.get_definitions().items())
    paragraphs = [
        format_value(summary.answer),
        " · ".join(format_value(link) for link in summary.links if link.run_id),
        "\n".join(f"- {format_value(remark)}" for remark in summary.remarks),
        *map(format_value, summary.next_step.splitlines()),
        *map(format_value, summary.data_notes),
        _format_table(summary.rows, format_value) if summary.rows else "",
        f"---\n\n{glossary}" if glossary else "",
    ]
    return "\n\n".join(filter(None, paragraphs))


def _format_table(rows: Sequence[Mapping[str, object]], format_value: Callable[[object], str]) -> str:
    """Return a Markdown table. Each cell ends in an em space, because the UI does not pad cells."""
    names = find_nonempty_columns(rows)
    cells: list[Sequence[object]] = [names, *([row[name] for name in names] for row in rows[:_MAX_TABLE_ROWS])]
    header, *body = ("|" + "".join(f"{format_value(value)}&emsp;|" for value in line) for line in cells)
    footer = f"\n\nThese are the first {_MAX_TABLE_ROWS} of {len(rows)} rows." if len(rows) > _MAX_TABLE_ROWS else ""
    return "\n".join([header, "|" + ":--|" * len(names), *body]) + footer
