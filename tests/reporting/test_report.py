"""Laws on curves of known form, and the report from a real store, in a real browser."""

import contextlib
import html
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import PROJECT, list_runs, require_executable
from page_checks import get_checked_description
from requests import get

import l96exp
from benchmarks.processes import find_free_port, start_process
from l96exp.reporting.laws import compare_laws, verdict
from l96exp.tracking.store import Store

S = np.arange(1, 9)
SEARCH = {"preset": "smoke", "model": "polynomial", "n": 10, "t_l_max": 4, "trials": 4, "workers": 2}


@pytest.mark.parametrize(
    ("law", "windows", "a", "b"),
    [
        ("linear", 10 + 6 * S, 10, 6),
        ("exponential", 3 * np.exp(0.5 * S), 3, 0.5),
        ("power", 2 * S**1.7, 2, 1.7),
        ("saturating", 50 * S / (2 + S), 50, 2),
    ],
)
def test_known_law_and_parameters_are_recovered(law, windows, a, b):
    laws = compare_laws(S, windows * np.exp(0.01 * np.random.default_rng(1).normal(size=8)))
    assert verdict(laws).startswith(f"The {law} law fits best")
    best = laws.iloc[0]
    assert (best["a"], best["b"]) == pytest.approx((a, b), rel=0.08)
    assert best["b low"] < best["b"]
    assert best["b high"] > best["b"]
    assert best["b high"] < 1.2 * b


def test_no_law_is_selected_for_ambiguous_or_erratic_points():
    assert "cannot tell" in verdict(compare_laws(S, 5 * S * np.exp(0.1 * np.cos(3 * S))))
    assert "None of the laws" in verdict(compare_laws(S, np.array([2, 50, 3, 60, 2, 40, 4, 70])))


def write_logistic_csv():
    """Two daily channels that follow the logistic map, so that a polynomial clearly beats every baseline."""
    rows = [np.array([0.3, 0.6])]
    while len(rows) < 900:
        rows.append(3.9 * rows[-1] * (1 - rows[-1]))
    days = pd.date_range("2001-01-01", periods=len(rows), name="date")
    pd.DataFrame(np.round(rows, 4), days, ["<b>flow", "level"]).to_csv("river.csv")


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    with contextlib.chdir(directory := tmp_path_factory.mktemp("studies")):
        write_logistic_csv()
        l96exp.search(data="river.csv", model="polynomial", trials=3, workers=1, study="river")
        l96exp.search(**SEARCH, s="1-5", study="ring")
    return directory


@pytest.fixture
def studies(store_directory, working_directory):
    shutil.copytree(store_directory, working_directory, dirs_exist_ok=True)


LAYOUT_SCRIPT = """<script>
onload = () => document.title = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, images = [...page.images];
    return {
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
        answer_ends: page.getElementById("answer").getBoundingClientRect().bottom,
        images: images.filter(image => image.naturalWidth > 400).length,
        least_scale: Math.min(...images.map(image => image.width / image.naturalWidth)),
        row_labels: getComputedStyle(page.querySelector("td")).position,
        links: [...page.links].map(link => link.getAttribute("href")),
    };
}))</script>"""


def measure_layout(page):
    """Render the page without its sibling files in Chromium, at laptop and phone widths, and return layout metrics."""
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={Path.cwd() / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    content = html.escape(page.read_text("utf-8"))
    frames = "".join(f'<iframe width="{width}" height="660" srcdoc="{content}"></iframe>' for width in (1280, 390))
    (wrapper := Path("alone.html")).write_text(f'<meta charset="utf-8">{frames}{LAYOUT_SCRIPT}', "utf-8")
    command = [
        require_executable(shutil.which("chromium"), "Chromium"),
        *flags,
        "--dump-dom",
        wrapper.resolve().as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<title>(\[.*?)</title>", dom)[1]))


@pytest.mark.slow
def test_report_matches_the_search_and_is_self_contained(studies):
    Path("optuna.db").unlink()
    curve = l96exp.report().table
    logged = {int(run.data.params["s"]): run.data.metrics["recommended_t_l"] for run in list_runs("sparsity")[:5]}
    assert dict(zip(curve["s"], curve["recommended_t_l"])) == logged
    assert pd.read_csv("report/curve.csv")[list(curve)].equals(curve)
    assert pd.read_csv("report/windows.csv")["seeds"].sum() == 20
    assert pd.read_csv("report/comparison.csv")["study"].unique().tolist() == ["ring"]  # the river is other data
    names = {path.name for path in Path("report").glob("*.*")} - {".l96exp-outputs"}
    assert {
        "laws_s.pdf",
        "heat_map.png",
        "skill_map.png",
        "sensitivity.csv",
        "histograms.png",
        "window_by_lead.png",
    } < names
    assert all(name.replace(".png", ".csv") in names for name in names)
    assert {file.path for file in Store().client.list_artifacts(list_runs("report")[0].info.run_id)} == names
    assert get_checked_description(list_runs("report")[0]).startswith(
        "To forecast lorenz96, the model polynomial needs a window of"
    )
    for screen in measure_layout(Path("report/index.html")):
        assert screen["overflow"] == 0
        assert screen["answer_ends"] < 660
        assert screen["row_labels"] == "sticky"
        assert screen["images"] == sum(name.endswith(".png") for name in names)
        assert screen["least_scale"] * 10 * 150 / 72 > 9  # pixels, for text of 10 points at 150 dots to the inch
        assert set(screen["links"]) == names - {"index.html"}


@pytest.mark.slow
def test_search_descriptions_link_to_the_recommended_model(studies):
    search, sparsities = list_runs("search")[0], list_runs("sparsity")[:5]
    assert all(f"/{run.info.run_id}?" in get_checked_description(search) for run in sparsities)
    assert "provisional" in get_checked_description(search)
    assert "Too few fits" in get_checked_description(search)
    client = Store().client
    curve = {point.step: point.value for point in client.get_metric_history(search.info.run_id, "recommended_t_l_by_s")}
    for run in sparsities:
        (point,) = client.get_metric_history(run.info.run_id, "recommended_t_l")
        assert curve[int(run.data.params["s"])] == point.value
        assert point.step == int(run.data.params["s"])
        assert f"/{run.data.tags['recommended_run']}?" in get_checked_description(run)
        assert "|recommended" in get_checked_description(run)
        tested = client.get_run(run.data.tags["recommended_run"]).data.metrics
        assert {"objective", "test_objective"} & set(tested) == {"test_objective"}
    for run in list_runs("trial"):
        assert run.data.metrics["val_objective"] == run.data.metrics["objective"]
        assert (
            run.info.run_name.startswith("diverged")
            == ("diverged" in get_checked_description(run))
            == run.data.metrics["diverged"]
        )
    names = [run.info.run_name for run in list_runs() if run.info.start_time >= search.info.start_time]
    assert len(set(names)) == len(names)
    for model in client.search_logged_models(["0"]):
        run = Store().get_run(model.source_run_id)
        assert model.params["t_l"] == run.data.params["t_l"]
        assert "forecasts hold for" in get_checked_description(run)
        assert {"answer/valid_steps", "answer/error_over_best_baseline"} < {metric.key for metric in model.metrics}


@pytest.mark.slow
def test_report_of_a_file_study_has_forecast_sections_and_no_curve(studies):
    result = l96exp.report(study="river")
    assert re.search(r"river\.csv.* \d+ rows? \(\d+ days?\).* forecasts hold .* best baseline", result.notes[0])
    assert list(result.figures)[:3] == ["error_by_window", "forecasts", "baselines"]
    assert "curve" not in result.figures
    examples = pd.read_csv("report/forecasts.csv")
    assert set(examples["channel"]) == {"<b>flow", "level"}
    assert examples["forecast"].notna().equals(examples["lead"] > 0)
    page = Path("report/index.html").read_text()
    assert "<b>" not in page
    assert "=content " not in page
    assert 'id="comparison"' not in page
    assert "&#60;b&#62;flow" in get_checked_description(list_runs("search")[1])


@pytest.mark.slow
def test_report_of_an_unfinished_study_states_what_is_missing(studies):
    store = Store()
    for run in list_runs("train") + list_runs("search"):
        store.client.set_terminated(run.info.run_id, "KILLED")
    Path("report").mkdir()
    Path("report/curve.csv").write_text("mine")
    with pytest.raises(l96exp.UserError, match="replaces only its own files"):
        l96exp.report(study="river")
    l96exp.report(study="river", out="river")
    page = Path("river/index.html").read_text()
    for missing in ("unfinished", "not been scored on test data", "forecast error alone"):
        assert missing in page
    assert Path("report/curve.csv").read_text() == "mine"
    with pytest.raises(l96exp.UserError, match="Set study to one of"):
        l96exp.report(study="rivr")


@pytest.mark.parametrize("script", sorted((PROJECT / "analysis").glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_analysis_script_writes_its_figure(studies, script, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script.name, "ring"])
    runpy.run_path(str(script), run_name="__main__")
    assert Path(f"{script.stem}.png").stat().st_size > 10_000
    assert r"\toprule" in Path(f"{script.stem}.tex").read_text()


@pytest.mark.slow
def test_optuna_dashboard_opens_the_studies(studies):
    with start_process("optuna-dashboard", "sqlite:///optuna.db", "--port", port := find_free_port(), port=port):
        listed = get(f"http://127.0.0.1:{port}/api/studies").json()["study_summaries"]
        trials = get(f"http://127.0.0.1:{port}/api/studies/{listed[-1]['study_id']}").json()["trials"]
    assert (listed[-1]["study_name"], len(trials)) == ("ring/s=5", 4)
