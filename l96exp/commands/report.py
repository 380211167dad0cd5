"""`report`: curves, tables and one HTML page from the tracking store."""

from dataclasses import replace

from l96exp.commands.result import Figures, Result
from l96exp.config.command_parameters import Report
from l96exp.errors import UserError
from l96exp.outputs import write_directory
from l96exp.paths import resolve_path
from l96exp.reporting import terminal
from l96exp.reporting.labels import ReportLabels
from l96exp.reporting.model_tables import ERROR_FILE, EXAMPLES_FILE
from l96exp.reporting.page import PAGE_FILE, render_report
from l96exp.reporting.report import build_sections, summarize_report
from l96exp.reporting.section import ReportData
from l96exp.reporting.summary import Link
from l96exp.tracking.descriptions import log_run_description
from l96exp.tracking.models import has_model
from l96exp.tracking.queries import find_sparsity_runs, read_studies, read_tables
from l96exp.tracking.runs import open_run
from l96exp.tracking.store import Store
from l96exp.tracking.tags import LABELS_TAG, MODEL_RUN_TAG, PARENT_TAG


def run(request: Report) -> Result:
    """Report the named study, or else the most recently updated one, and compare it with others of the same data."""
    store, output_directory = Store(), resolve_path(request.out)
    study, *others = read_studies(store, request.study)
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"out must name a directory; {output_directory} is a file. Choose another name.")
    sparsity_run = find_sparsity_runs(store, study.name)[study.sweeps[0].settings.s]
    test_run_id = sparsity_run.data.tags[MODEL_RUN_TAG] if study.sweeps[0].test else None
    report_data = ReportData(
        study,
        ReportLabels(**store.read_json(sparsity_run, LABELS_TAG)),
        others,
        test_run_id if test_run_id and has_model(store.get_run(test_run_id)) else None,
        read_tables(store, test_run_id, (ERROR_FILE, EXAMPLES_FILE)) if test_run_id else {},
    )
    summary = summarize_report(report_data, sections := list(build_sections(report_data)))
    files, figures = render_report(report_data, summary, sections)
    write_directory(output_directory, files)
    confirmation = f"Wrote {output_directory / PAGE_FILE}."
    summary = replace(summary, next_step=f"{confirmation} Open it in a browser.\n{summary.next_step}".strip())
    with open_run(store, "report", f"report {study.name}") as report_run:
        report_run.log_params({"study": study.name})
        report_run.log_files(files)
        log_run_description(
            report_run, replace(summary, links=[Link("The search", sparsity_run.data.tags[PARENT_TAG])])
        )
    terminal.print_summary(summary, store, report_run.id, title=f"Study {study.name}")
    return Result(
        report_run.id,
        table=study.curve(),
        figures=Figures(lambda: figures),
        notes=[*summary.notes, confirmation],
        shown=summary.rows,
    )
