"""A report's page agrees with its files, and the comparison with the optimal filter with its studies."""

import io
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from synthetic_studies import build_study, build_sweep

from l96exp.reporting.interval_tables import format_intervals, print_and_save_table
from l96exp.reporting.labels import ReportLabels
from l96exp.reporting.optimal_comparison import (
    OPTIMAL,
    THESIS,
    build_optimal_comparison,
    plot_optimal_comparison,
    select_comparable_studies,
)
from l96exp.reporting.page import PAGE_FILE, render_report
from l96exp.reporting.report import build_sections, summarize_report
from l96exp.reporting.section import ReportData
from l96exp.studies.sweep import StudyResult

LABELS = ReportLabels("lorenz96", "lstm", True)


def read_section_tables(page, name):
    """Return the tables of a section of the page, as text."""
    section = re.search(rf'<section id="{name}">.*?</section>', page, re.DOTALL)[0]
    tables = [re.findall(r"<tr>(.*?)</tr>", table) for table in section.split("<table>")[1:]]
    cells = [[re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row) for row in rows] for rows in tables]
    return [pd.DataFrame(rows, columns=header) for header, *rows in cells]


def test_tables_and_figure_of_windows_agree_with_the_csv():
    """Windows 30 and 40 have only the seed with the lower errors, so the adjustment changes their objective."""
    sweep = build_sweep({1: [0.9], 20: [0.40, 0.62], 30: [0.399], 40: [0.41], 56: [0.39, 0.6]}, test={})
    sweep.settings = sweep.settings.model_copy(update={"preset": "smoke"})
    report_data = ReportData(StudyResult("name", {"model": "lstm"}, [sweep], True), LABELS)
    sections = [section for section in build_sections(report_data) if section.name == "windows"]
    files, figures = render_report(report_data, summarize_report(report_data, sections), sections)
    page, table = files[PAGE_FILE].decode(), pd.read_csv(io.BytesIO(files["windows.csv"]))
    assert table["adjusted_objective"][2] > table["objective"][2] + 0.1
    for cells in read_section_tables(page, "windows"):
        displayed = cells["adjusted objective"].str.split().str[0].astype(float)
        assert displayed.tolist() == pytest.approx(table["adjusted_objective"], abs=5e-4)
    assert figures["windows"].axes[0].lines[1].get_ydata() == pytest.approx(table["regret"], abs=1e-5)
    assert "This is a smoke run" in page


def build_saturating_study(model, **identity):
    """Return a study at s = 1 and 2 whose valid steps are 10 times the window, up to 160."""
    study = build_study([16, 16], model, 0.01)
    for sweep in study.sweeps:
        sweep.optimal = {"optimal_valid_steps": 384.0, "optimal_t_l_50": 13.0, "optimal_t_l_95": 99.0}
        steps = {fit.t_l: 10.0 * min(fit.t_l, 16) for fit in sweep.trials}
        sweep.trials = [
            replace(
                fit,
                metrics={**fit.metrics, "valid_steps": steps[fit.t_l]},
                blocks={"valid_steps": [steps[fit.t_l]] * 12},
            )
            for fit in sweep.trials
        ]
    return replace(study, identity={**study.identity, **identity})


def test_comparison_defines_windows_by_each_model_s_own_valid_time():
    studies = [build_saturating_study("lstm", budget=4.0), build_study([3, 9]), build_saturating_study("lstm")]
    table = build_optimal_comparison(select_comparable_studies(studies))
    rows = table[table["s"] == 2].set_index("series")
    assert rows.index.tolist() == [OPTIMAL, "lstm", "lstm, budget=4.0", THESIS]  # without the noise-free study
    assert rows.loc["lstm", ["t_l_50", "t_l_80", "recommended_t_l", "optimal_share"]].tolist() == [8, 13, 16, 0.25]
    assert rows.loc[OPTIMAL, "t_l_50"] == 13
    assert rows.loc[THESIS, "recommended_t_l"] == 5
    recommended_axes = plot_optimal_comparison(table).axes[2]
    plotted = {item.get_label(): item.lines[0].get_ydata()[1] for item in recommended_axes.containers}
    assert plotted == {OPTIMAL: 99, "lstm": 16, "lstm, budget=4.0": 16, THESIS: 5}


def test_latex_table_has_intervals_marks_and_escaped_names(capsys):
    table = pd.DataFrame({"t_l": [12, 7], "t_l_low": [9, 7], "t_l_high": [15, 8], "provisional": [False, True]})
    print_and_save_table(pd.DataFrame({"model": ["hidden_state", "a&b"], "t_l": format_intervals(table, "t_l")}), "out")
    latex = Path("out.tex").read_text()
    assert r"model & t\_l \\" in latex
    assert r"hidden\_state & 12 [9, 15] \\" in latex
    assert r"a\&b & 7 [7, 8]* \\" in latex
    assert "7 [7, 8]*" in capsys.readouterr().out
