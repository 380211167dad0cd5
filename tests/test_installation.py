"""Installing, running and serving outside the checkout. Each test builds an environment or a clone, so all are slow."""

import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests
from conftest import PROJECT, build_command_line, list_runs, require_executable, simulate_ar_process

import l96exp
from benchmarks.processes import find_free_port, start_process
from l96exp.tracking.store import Store

pytestmark = pytest.mark.slow

LAUNCHER = [sys.executable, "-P", "-c", "from l96exp.tracking.launcher import main; main()"]
QUICK = {"preset": "smoke", "model": "polynomial", "n": 8}
CUSTOM_MODEL_SOURCE = """
import rich  # not a dependency of a logged built-in model

class Persistence:
    def fit(self, task):
        pass

    def rollout(self, history, steps):
        return history[:, -1:].repeat(steps, axis=1)
"""


def run_uv(*arguments):
    subprocess.run([require_executable(shutil.which("uv"), "uv"), "--quiet", *arguments], check=True)


def install_packages(directory, *requirements):
    """Install into a virtual environment under `directory`, creating it if needed, and return its `bin` directory."""
    if not (environment := directory / "clean env").exists():
        run_uv("venv", "--python", sys.executable, environment)
    run_uv("pip", "install", "--python", environment, *requirements)
    return environment / "bin"


def assert_run_is_in_working_directory():
    (run,) = list_runs("train", "FINISHED")
    assert Path(run.info.artifact_uri).is_relative_to(Path.cwd())
    assert run.data.metrics["forecast_error"] < 1


def assert_served_forecast_matches(result, history, directory, monkeypatch):
    """Serve a copy of the logged model in an environment that has only its recorded requirements."""
    model_path = mlflow.artifacts.download_artifacts(
        f"runs:/{result.run_id}/model", dst_path=directory / result.run_id, tracking_uri=Store().uri
    )
    bin_directory, port = install_packages(directory, "-r", Path(model_path) / "requirements.txt"), find_free_port()
    command = [bin_directory / "mlflow", "models", "serve", "--env-manager", "local", "-m", model_path, "-p", port]
    request = {"dataframe_split": history.to_dict("split", index=False), "params": {"horizon": 7, "bands": True}}
    with monkeypatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        patch.setenv("PATH", str(bin_directory), prepend=":")
        with start_process(*command, port=port, cwd=directory, stderr=None):
            response = requests.post(f"http://127.0.0.1:{port}/invocations", json=request)
    assert response.ok, response.text
    expected = result.model.forecast(history, 7)
    np.testing.assert_allclose(pd.DataFrame(response.json()["predictions"])[expected.columns], expected, atol=1e-5)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_in_the_working_directory(source, tmp_path):
    requirement = f"git+{PROJECT.as_uri()}"
    if source == "wheel":
        run_uv("build", "--wheel", "--out-dir", tmp_path, PROJECT)
        (requirement,) = tmp_path.glob("*.whl")
    executable, *arguments = build_command_line("train", preset="smoke", s=4)
    subprocess.run([install_packages(tmp_path, requirement) / executable, *arguments], check=True)
    assert_run_is_in_working_directory()


@pytest.mark.parametrize("scheme", ["file", "git"])
def test_mlflow_run_accepts_a_git_url(scheme, tmp_path):
    """MLflow runs a file URL in place, and clones any other."""
    subprocess.run(["git", "clone", "--quiet", PROJECT, clone := tmp_path / "l96exp"], check=True)
    port = find_free_port()
    url = clone.as_uri() if scheme == "file" else f"git://127.0.0.1:{port}/l96exp"
    parameters = [argument for name, value in QUICK.items() for argument in ("-P", f"{name}={value}")]
    daemon_options = ["--export-all", f"--base-path={tmp_path}", "--listen=127.0.0.1", f"--port={port}"]
    with start_process("git", "daemon", *daemon_options, port=port):
        subprocess.run([*LAUNCHER, "run", url, "-e", "train", *parameters], check=True)
    assert_run_is_in_working_directory()


def test_default_model_and_custom_class_are_served_from_their_recorded_requirements(tmp_path, monkeypatch):
    days = pd.date_range("2020-01-01", periods=300).astype(str)
    history = pd.DataFrame({"date": days, "y": simulate_ar_process({1: 0.8}, 300)[:, 0]})
    assert_served_forecast_matches(l96exp.train(data=history), history, tmp_path, monkeypatch)
    Path("mine.py").write_text(CUSTOM_MODEL_SOURCE)
    result = l96exp.train(data=history, model="mine.py:Persistence", t_l=2)
    Path("mine.py").unlink()
    assert_served_forecast_matches(result, history, tmp_path, monkeypatch)


def test_delay_net_is_served_from_its_recorded_requirements(tmp_path, monkeypatch):
    result = l96exp.train(**QUICK | {"model": "delay_net", "t_l": 10})
    history = pd.DataFrame(2 + 3 * np.sin(0.05 * np.arange(20)[:, None] + np.arange(8))).add_prefix("x")
    assert_served_forecast_matches(result, history, tmp_path, monkeypatch)
