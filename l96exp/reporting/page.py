"""Rendering of a report to files, including a self-contained HTML page."""

import base64
from collections.abc import Sequence

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from l96exp.reporting.section import ReportData, Section
from l96exp.reporting.study_tables import build_curve_table
from l96exp.reporting.style import PANEL_SIZE, render_figure, use_narrow_layout
from l96exp.reporting.summary import Summary
from l96exp.reporting.tables import CSV_DIGITS, csv_bytes, find_nonempty_columns, format_cell
from l96exp.reporting.terms import find_definitions

PAGE_FILE = "index.html"
_PIXELS_PER_INCH = 112  # the display resolution, so that text has the same size in all figures


def render_report(
    report_data: ReportData, summary: Summary, sections: Sequence[Section]
) -> tuple[dict[str, bytes], dict[str, Figure]]:
    """Return the content of each file by name, and the figures by name."""
    files, figures, images = {}, {}, {}
    if len(curve := build_curve_table(report_data.study)):
        files["curve.csv"] = csv_bytes(curve, CSV_DIGITS)
    for section in sections:
        if section.data is not None and len(section.data):
            files[f"{section.name}.csv"] = csv_bytes(section.data, CSV_DIGITS)
        if section.draw is None:
            continue
        figures[section.name] = figure = section.draw()
        files |= {f"{section.name}.{file_format}": render_figure(figure, file_format) for file_format in ("png", "pdf")}
        width = round(_PIXELS_PER_INCH * figure.get_figwidth())
        images[section.name] = {"source": _encode_data_url(files[f"{section.name}.png"]), "width": width}
        if figure.get_figwidth() > PANEL_SIZE[0]:
            with use_narrow_layout():
                images[section.name]["narrow_source"] = _encode_data_url(render_figure(section.draw()))
    environment = jinja2.Environment(loader=jinja2.PackageLoader("l96exp.reporting", "."), autoescape=True)
    environment.filters["cell"] = format_cell
    page = environment.get_template("page.html").render(
        study=report_data.study,
        labels=report_data.labels,
        summary=summary,
        answers=pd.DataFrame(summary.rows, dtype=object).filter(find_nonempty_columns(summary.rows)),
        sections=sections,
        terms=_find_first_uses(summary, sections),
        files=files,
        images=images,
    )
    return files | {PAGE_FILE: page.encode()}, figures


def _encode_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _find_first_uses(summary: Summary, sections: Sequence[Section]) -> dict[str, dict[str, str]]:
    """Return, by section name, the definitions of the terms that the section is the first to use."""
    defined, definitions = summary.get_definitions(), {}
    for section in sections:
        tables = [*section.tables.values(), *section.collapsed_tables.values()]
        headings = (str(name) for table in tables for name in table)
        definitions[section.name] = find_definitions([section.title, section.caption, *headings], defined)
        defined |= definitions[section.name]
    return definitions
