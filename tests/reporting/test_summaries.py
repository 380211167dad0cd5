"""Summaries of synthetic studies: sentences, units, tables, definitions and progress."""

import html
import re
from dataclasses import replace

import pytest
from conftest import list_runs
from page_checks import get_checked_description
from rich.progress import Progress
from synthetic_studies import TEST, build_study, build_sweep, build_sweep_recommending

import l96exp
from l96exp.reporting.curve_sections import build_skill_map_section
from l96exp.reporting.labels import ReportLabels, format_data_name
from l96exp.reporting.model_summary import format_valid_time
from l96exp.reporting.page import PAGE_FILE, render_report
from l96exp.reporting.progress import format_progress_line
from l96exp.reporting.report import build_sections, summarize_report
from l96exp.reporting.search_summary import summarize_search
from l96exp.reporting.section import ReportData
from l96exp.reporting.side_by_side import NO_LAW, side_by_side_figure, side_by_side_table
from l96exp.reporting.study_tables import build_curve_table
from l96exp.reporting.summary import Link, Summary
from l96exp.reporting.sweep_figures import marked_table, plot_objective
from l96exp.reporting.terms import find_definitions
from l96exp.reporting.window_choice import build_window_rows
from l96exp.studies.sweep import StudyResult
from l96exp.tracking.descriptions import format_description

DEMAND = ReportLabels("demand.csv", "linear", False, "30 minutes")
RING = ReportLabels("lorenz96", "delay_net", True)


@pytest.mark.parametrize(
    ("step", "count", "expected"),
    [
        ("30 minutes", 48, "48 rows (1 day)"),
        ("30 minutes", 3, "3 rows (90 minutes)"),
        ("1 hour", 30, "30 rows (30 hours)"),
        ("7 days", 1.54, "1.5 rows (11 days)"),
        ("7 days", 52, "52 rows (1 year)"),
        ("3 months", 10, "10 rows (2.5 years)"),
        ("1 weekday", 1, "1 row (1 weekday)"),
        ("0.05", 1200, "1,200 rows (60 time units)"),
        ("1", 5, "5 rows"),
        (None, 5, "5 rows"),
    ],
)
def test_step_counts_are_formatted_in_the_units_of_the_data(step, count, expected):
    assert replace(DEMAND, time_step=step).format_steps(count) == expected


def test_data_name_omits_directories():
    assert format_data_name("/a,b/one.csv") == "one.csv"
    assert format_data_name("/runs/a.csv,/runs/b.csv,/runs/c.csv") == "a.csv and 2 more files"


def test_answer_states_window_valid_time_and_baseline_ratio():
    summary = summarize_search([build_sweep_recommending(48)], DEMAND)
    assert summary.answer == (
        "To forecast demand.csv, the model linear needs a window of 48 rows (1 day). Recommended t_l: 48 (90% interval "
        "48 to 48). On test data, forecasts hold for 96 rows (2 days) on average. Over the scored leads the model "
        "beats the best baseline, linear autoregression (0.5× its error)."
    )
    assert summary.get_definitions().keys() >= {"window", "90% interval", "valid time", "baseline"}
    assert format_valid_time(TEST | {"outlasting_share": 0.5}, DEMAND) == "at least 96 rows (2 days)"
    assert format_valid_time(TEST | {"valid_steps": 0.2}, DEMAND) == "less than 1 row (30 minutes)"


def test_summary_reports_baseline_loss_and_undercoverage():
    poor = TEST | {"forecast_error": 1.8, "coverage_90": 0.72}
    summary = summarize_search(
        [
            build_sweep_recommending(4),
            build_sweep_recommending(9, 2, test=poor),
            build_sweep_recommending(9, 3, test=poor),
        ],
        RING,
    )
    assert "beats the best baseline at s = 1, and loses to the best baseline at s = 2, 3." in summary.answer
    assert "At s = 2, 3: The 90% band held only 72% of the test values, so it is too narrow." in summary.remarks


def test_table_ranks_the_best_window_first():
    """Two windows were fitted only with the seed that scores lower, so their raw means are the lowest."""
    sweep = build_sweep({1: [0.9], 20: [0.40, 0.62], 30: [0.399], 40: [0.41], 56: [0.39, 0.6], 90: [None]})
    rows = {row["t_l"]: row for row in build_window_rows(sweep)}
    assert (
        min(rows, key=lambda window: float(rows[window]["adjusted objective"])) == sweep.recommend_window().best == 56
    )
    assert [rows[window]["outcome"] for window in (1, 20, 30, 56, 90)] == [
        "worse (few seeds)",
        "recommended",
        "as good (few seeds)",
        "best",
        "diverged",
    ]
    assert marked_table(sweep).set_index("t_l")["adjusted objective"]["56"].endswith("(1st)")


def test_answer_from_too_few_fits_is_provisional():
    assert "provisional" in summarize_search([build_sweep_recommending(5, seeds=1)], RING).answer
    summary = summarize_search([build_sweep_recommending(5), build_sweep_recommending(9, 2, seeds=1)], RING)
    assert "At s = 2 the window is provisional" in summary.answer
    assert [row["t_l"] for row in summary.rows] == ["5", "9 (provisional)"]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("by_seed", "expected"),
    [([], "No fit has finished"), pytest.param([None], "Every fit diverged", marks=pytest.mark.slow)],
)
def test_report_renders_without_a_recommendation(by_seed, expected, count):
    sweeps = [build_sweep({1: by_seed, 5: by_seed}, s, test={}) for s in range(1, count + 1)]
    report_data = ReportData(StudyResult("<i>", {"model": "linear"}, sweeps, False), replace(DEMAND, data="<i>.csv"))
    sections = list(build_sections(report_data))
    page = render_report(report_data, summarize_report(report_data, sections), sections)[0][PAGE_FILE].decode()
    assert all(
        expected_text in page for expected_text in ("unfinished", "There is no window", expected, "&lt;i&gt;.csv")
    )
    assert "<i>" not in page


def test_skill_map_falls_back_to_forecast_error():
    with_valid_time, without_valid_time = (
        build_skill_map_section(build_study([3, 9], valid_time=1.5)),
        build_skill_map_section(build_study([3, 9])),
    )
    assert set(with_valid_time.data["valid_time"]) == {1.5}
    assert with_valid_time.title.startswith("Valid time")
    assert "forecast_error" in without_valid_time.data
    assert "have not logged their valid time" in without_valid_time.caption
    lines = {line.get_label(): line for line in with_valid_time.draw().axes[0].lines}
    assert lines["information limit, noise 0.001"].get_ydata().tolist() == [7, 14]


@pytest.mark.slow
def test_comparison_has_one_row_per_noise_level_and_names_laws():
    exponential_windows = [round(3 * 1.8**s) for s in range(1, 9)]
    studies = [
        build_study(exponential_windows, "hidden_state"),
        build_study([3, 9], "lstm"),
        build_study([4, 12], "lstm", 0.01, seeds=1),
    ]
    table = side_by_side_table(studies)
    first = table.groupby("study", sort=False).first()
    assert first["label"].tolist() == ["hidden_state", "lstm", "lstm"]
    assert first["law_in_s"].tolist() == ["exponential", NO_LAW, NO_LAW]
    assert first["provisional"].tolist() == [False, False, True]
    assert first["thesis_t_l"].count() == 2
    legend_labels = [set(axes.get_legend_handles_labels()[1]) for axes in side_by_side_figure(studies, table).axes]
    assert legend_labels[:2] == 2 * [{"hidden_state", "lstm", "information limit", "thesis (LSTM)"}]
    assert legend_labels[2:] == 2 * [{"lstm", "information limit", "hollow: provisional"}]


def test_definitions_are_found_recursively_and_once():
    assert list(find_definitions(["The plateau"], known=["window"]))[:3] == ["plateau", "tolerance", "objective"]
    assert find_definitions(["a bandit on the seedbed"]) == {}


def test_run_description_escapes_user_text():
    text = "<img src=x> [a](http://b) `c` *d* | @e\n# f"
    page = format_description(
        Summary(text, [text], text, [{text: text}] * 60, [text], [Link(text, "1")]), "#/{}".format
    )
    assert not re.search(r"[<>`*@]|://|(?<!&)#(?!/1)", page.partition("---")[0])
    assert page.count("](") == 1
    assert "first 40 of 60 rows" in page


def test_progress_line_estimates_remaining_time():
    now = [0.0]
    bars = Progress(get_time=lambda: now[0], speed_estimate_period=3600)
    bar = bars.add_task("fits", total=30)
    assert format_progress_line(bars.tasks[0]) == "fits: 0 of 30"
    for now[0] in (10.0, 20.0, 30.0):
        bars.advance(bar)
    assert format_progress_line(bars.tasks[0]) == "fits: 3 of 30, about 4.5 minutes left"
    bars.add_task("scoring", total=1)
    now[0] += 40
    assert format_progress_line(bars.tasks[1]) == "scoring: 40 seconds so far"


@pytest.mark.slow
def test_limit_bursts_and_train_write_run_descriptions():
    limit = l96exp.limit(system="henon", s="1,2")
    assert re.search(r"limit of henon is 1 sample at s = 1 and \d+ samples at s = 2", limit.notes[0])
    assert html.unescape(get_checked_description(list_runs("limit")[0])).startswith(limit.notes[0])
    l96exp.bursts(preset="smoke", degree="1", seeds=2)
    assert "holds in" in get_checked_description(list_runs("bursts")[0])
    l96exp.train(preset="smoke", system="henon", s=2, model="kernel", t_l=2, examples=100, starts=5)
    assert get_checked_description(list_runs("train")[0]).startswith("The model kernel forecasts henon at s = 2")


def test_diverged_fit_does_not_set_the_scale_of_the_objective_plot():
    sweep = build_sweep({1: [0.5, 0.5], 20: [0.40, 0.41], 90: [None, None]})
    (axes,) = plot_objective([sweep]).axes
    assert axes.get_ylim()[1] < 0.5
    assert "diverged" in axes.get_legend_handles_labels()[1]


def test_curve_table_holds_every_plotted_series():
    table = build_curve_table(build_study([3, 9]))
    assert table["thesis_t_l"].tolist() == [5, 5]
    assert table["limit_t_l_noise_0.001"].tolist() == [7, 14]
