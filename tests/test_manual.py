"""The manual's code runs, its commands parse, its links resolve and its glossary is complete."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import PROJECT, write_daily

from l96exp.cli import run_cli
from l96exp.config.command_parameters import COMMANDS, LISTS
from l96exp.config.parsing import parse_parameter_grid, parse_parameters
from l96exp.reporting.terms import TERMS

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md"))]


def find_code_blocks(page, *languages):
    """The page's code blocks in these languages, as pairs of language and code."""
    match = re.findall(r"^```(\w*)\n(.*?)^```", (PROJECT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in match if language in languages]


def parse_entry_point(line):
    """The entry point and the parameters of a line with `mlflow run`, or None."""
    if match := re.match(r"(?:\./)?mlflow run \. -e (\w+)(.*)", line):
        return match[1], dict(word.split("=", 1) for word in shlex.split(match[2], comments=True) if word != "-P")
    return None


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_commands_parse_and_links_resolve(page):
    for _, code in find_code_blocks(page, "sh"):
        for name, parameters in filter(None, map(parse_entry_point, code.splitlines())):
            assert (parse_parameter_grid if COMMANDS[name] in LISTS else parse_parameters)(COMMANDS[name], parameters)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_glossary_matches_the_definitions_in_results():
    glossary = (PROJECT / "docs/glossary.md").read_text("utf-8").replace("`", "").lower()
    assert [term for term, meaning in TERMS.items() if f"| {term} | {meaning}".lower() not in glossary] == []


def mask_numbers(text):
    """The text without its numbers and their time units, which may differ a little between machines."""
    return " ".join(re.sub(r"\d[\d.,]*|\bdays\b|\byears?\b|beats|ties with|loses to", "#", text).split())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Imputed")
def test_tutorial_and_reading_results_code_runs(capsys):
    """Entry points run in this process, which saves the start-up time of `mlflow run`."""
    names, output = {}, ""
    for language, code in find_code_blocks("docs/tutorial.md", "sh", "python", "text") + find_code_blocks(
        "docs/reading-results.md", "python"
    ):
        output += capsys.readouterr().out
        if language == "python":
            exec(code, names)
        elif language == "text":
            assert mask_numbers(code) in mask_numbers(output)
        for line in code.splitlines() if language == "sh" else ():
            if match := parse_entry_point(line):
                assert run_cli([match[0], *(f"--{name}={value}" for name, value in match[1].items())]) == 0
            elif line.startswith("python "):
                subprocess.run([sys.executable, *shlex.split(line)[1:]], check=True)
            else:
                assert line.startswith(("scripts/setup", ". .venv/", "mlflow ui"))
    assert Path("report/forecasts.png").exists()
    assert len(pd.read_csv("forecast.csv")) == 52


@pytest.mark.slow
def test_hidden_state_tutorial_recovers_the_true_values():
    names = {}
    exec("\n".join(code for _, code in find_code_blocks("docs/tutorial-hidden-state.md", "python")), names)
    assert names["smoothing_error"] < 0.6
    assert names["invariants"]["lyapunov_exponent"] == pytest.approx(0.906, rel=0.1)
    assert names["invariants"]["kaplan_yorke_dimension"] == pytest.approx(2.06, rel=0.1)
    assert names["share"] == pytest.approx(0.8, abs=0.3)  # the recommended window is near `optimal_t_l_80`


@pytest.mark.slow
def test_readme_python_code_runs(capsys):
    """The user's own data are a small daily table, as `frame` and under every CSV name that the code reads."""
    code = "\n".join(code for _, code in find_code_blocks("README.md", "python"))
    for name in re.findall(r'"([\w.-]+\.csv)"', code):
        write_daily(name, 150)
    exec(code, {"frame": write_daily("frame.csv", 150)})
    assert "baseline" in capsys.readouterr().out
