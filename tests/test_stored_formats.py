"""Stores written by released versions still load. `python tests/test_stored_formats.py NAME` adds an archive."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
from conftest import load_logged_model

import l96exp
from l96exp.serialization import deserialize_forecaster

ARCHIVES = Path(__file__).parent / "stored"
DATA = {"n": 8, "steps": 8000, "test_steps": 400}
SEARCH = {"model": "polynomial", "s": 2, "t_l_max": 3, "seeds": 2, "study": "kept", "workers": 1, **DATA}
MODELS = {
    "delay_net": {"t_l": 4, "width": 4, "train_steps": 20},
    "lstm": {"t_l": 2, "width": 4, "epochs": 1, "examples": 64},
    "polynomial": {"t_l": 2},
    "hidden_state": {},
    "auto": {"t_l": 3, "examples": 100},
    "kernel": {"t_l": 3, "examples": 100},
    "linear": {"t_l": 3},
    "user_model.py:Damped": {"t_l": 2},
}
USER_MODEL = """import numpy as np


class Damped:
    def fit(self, task):
        self.decay = float(np.mean(task.train[1:] * task.train[:-1]))

    def rollout(self, history, steps):
        return history[:, -1:] * self.decay ** np.arange(1, steps + 1)[:, None]
"""


@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("*.tar.xz")), ids=lambda path: path.name)
def test_stored_models_data_and_studies_load_completely(archive):
    with tarfile.open(archive) as tar:
        tar.extractall(filter="data")
    expected = json.loads(Path("expected.json").read_text())
    for run_id, values in expected["forecasts"].items():
        table = l96exp.forecast(run_id=run_id, data="history.npz", horizon=3, out="continued.csv").table
        np.testing.assert_allclose(table[["x0", "x0_q95"]], values, atol=1e-3)
    assert l96exp.train(data_run=expected["data_run"], model="polynomial", t_l=1).metrics["forecast_error"] < 1
    assert l96exp.load_studies()[0].curve().to_dict("records") == expected["curve"]
    before = {trial.run_id for trial in l96exp.load_studies()[0].sweeps[0].trials}
    if archive.name.startswith(("format-1", "format-2")):  # their scores are not comparable with the current ones
        with pytest.raises(l96exp.UserError, match="on_source_change=continue"):
            l96exp.search(**SEARCH, trials=5)
    l96exp.search(**SEARCH, trials=5, on_source_change="continue")
    after = {trial.run_id for trial in l96exp.load_studies()[0].sweeps[0].trials}
    assert before < after
    assert len(after) >= 5
    assert optuna.load_study(study_name="kept/s=2", storage="sqlite:///optuna.db").best_params.keys() == {"t_l"}


@pytest.mark.parametrize("model", ["state_space", "exogenous"])
def test_models_of_version_0_5_forecast_as_they_did(model):
    """The archives hold `state_space` on one variable, and `auto` with a known input."""
    with np.load(ARCHIVES / "version-0.5-models.npz") as stored:
        forecaster = deserialize_forecaster(stored[f"{model}.archive"].tobytes())
        point, quantiles = forecaster.predict(
            stored[f"{model}.history"], 10, True, future=stored.get(f"{model}.future")
        )
        np.testing.assert_allclose(point, stored[f"{model}.point"], atol=1e-3)
        np.testing.assert_allclose(quantiles, stored[f"{model}.quantiles"], atol=1e-3)


@pytest.mark.slow
def test_logged_models_and_unnamed_studies_of_format_1_load():
    with tarfile.open(ARCHIVES / "format-1-models.tar.xz") as tar:
        tar.extractall(filter="data")
    expected = json.loads(Path("expected.json").read_text())
    history = pd.DataFrame(np.load("history.npz")["values"])
    for run_id, values in expected["served"].items():
        served = load_logged_model(run_id).predict(history, params={"horizon": 150, "bands": True})
        np.testing.assert_allclose(served[["x0", "x0_q95"]], values, atol=1e-3)
        assert l96exp.evaluate(run_id=run_id).metrics["forecast_error"] < 3
    # In a new process, MLflow loads the copy of the package that was logged with the model.
    script = f"import mlflow; mlflow.pyfunc.load_model('runs:/{run_id}/model')"
    subprocess.run([sys.executable, "-c", script], check=True)
    studies = {study.name: study for study in l96exp.load_studies()}
    assert {name: study.curve()["fits"].tolist() for name, study in studies.items()} == {
        name: [row["fits"] for row in curve] for name, curve in expected["curves"].items()
    }
    l96exp.report()
    resume_parameters = {"trials": 5, "on_source_change": "continue"}
    unnamed = {name: value for name, value in SEARCH.items() if name != "study"}
    assert l96exp.search(**unnamed, noise=0.01, **resume_parameters).table["study"][0] in studies
    file_study = next(name for name in studies if "river" in name)  # fitted with the default model of format 1
    assert (
        l96exp.search(data="river.csv", study=file_study, t_l_max=3, workers=1, **resume_parameters).table["fits"][0]
        >= 5
    )
    assert len(l96exp.load_studies()) == len(studies)


def make_archive(target):
    from l96exp.data.simulated import simulate_dataset
    from l96exp.parameters.groups import Simulation

    history = simulate_dataset(Simulation(s=2, **DATA)).test.values[:300]
    np.savez("history.npz", values=np.rec.fromarrays(history.T, names="x0,x2,x4,x6"))
    forecasts = {}
    Path("user_model.py").write_text(USER_MODEL)
    for model, parameters in MODELS.items():
        run_id = l96exp.train(model=model, s=2, starts=5, **DATA, **parameters).run_id
        forecasts[run_id] = l96exp.forecast(data="history.npz", horizon=3).table[["x0", "x0_q95"]].to_numpy().tolist()
    l96exp.search(**SEARCH, trials=4)
    data_run = l96exp.generate_data(system="henon", steps=400, test_steps=200).run_id
    curve = l96exp.load_studies()[0].curve().to_dict("records")
    Path("expected.json").write_text(json.dumps({"forecasts": forecasts, "curve": curve, "data_run": data_run}))

    # Drop the logged models for size, and remove host names and absolute paths.
    shutil.rmtree("mlruns/0/models")
    with contextlib.closing(sqlite3.connect("mlflow.db", isolation_level=None)) as database:
        database.execute("DELETE FROM tags WHERE key = 'l96exp.owner'")
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            for _, column, *_ in database.execute(f"PRAGMA table_info({table})").fetchall():
                statement = (
                    f'UPDATE {table} SET "{column}" = replace("{column}", :here, :there) WHERE instr("{column}", :here)'
                )
                database.execute(statement, {"here": str(Path.cwd()), "there": "/store"})
        database.execute("DELETE FROM inputs WHERE source_type = 'RUN_OUTPUT'")
        for table in ("logged_model_tags", "logged_model_metrics", "logged_model_params", "logged_models"):
            database.execute(f"DELETE FROM {table}")
        database.execute("VACUUM")
    Path(".l96exp/mlflow.db.home").write_text("/store/mlruns")
    with tarfile.open(target, "w:xz") as tar:
        for path in sorted(Path().rglob("*")):
            if path.is_file() and path.suffix not in (".png", ".lock", ".txt"):
                tar.add(path, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    target = ARCHIVES.resolve() / f"{sys.argv[1]}.tar.xz"
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        make_archive(target)
