"""Python, the `forecast` command and a served model give the same forecast or the same refusal."""

import contextlib
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
from conftest import load_logged_model, simulate_ar_process, write_daily
from mlflow.exceptions import MlflowException

import l96exp
from benchmarks.processes import find_free_port, start_process
from l96exp.data.simulated import simulate_dataset
from l96exp.parameters.groups import Simulation

HORIZON = 5
pytestmark = pytest.mark.filterwarnings("ignore:Imputed")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """A trained model behind `mlflow models serve`: its directory, training table, result and URL."""
    directory = tmp_path_factory.mktemp("deployment")
    with contextlib.chdir(directory):
        Path("pyproject.toml").write_text("[project]\nname = 'private'\n")
        Path("uv.lock").write_text("version = 1\n")
        table = write_daily("river.csv", 400)
        result = l96exp.train(data="river.csv", model="linear", t_l=10, time_column="date")
    table = table.assign(date=table["date"].astype(str), flow=table["flow"].round(3), level=table["level"].round(6))
    port = find_free_port()
    command = "mlflow", "models", "serve", "--env-manager", "local", "-m", f"runs:/{result.run_id}/model", "-p", port
    with start_process(*command, port=port, cwd=directory):
        yield directory, table, result, f"http://127.0.0.1:{port}/invocations"


def post_history(url, history, **params):
    request = {"dataframe_split": history.to_dict("split", index=False), "params": {"horizon": HORIZON} | params}
    return requests.post(url, json=request)


def insert_marker(table):
    return table.assign(level=table["level"].mask(table.index == len(table) - 3, -999))


@pytest.mark.parametrize(
    ("change", "options"),
    [
        pytest.param(lambda table: table[::-1].rename(columns=str.upper), {}, id="newest first"),
        pytest.param(lambda table: table.drop([395, 397]), {}, id="missing dates"),
        pytest.param(lambda table: table[["level", "flow"]], {}, id="no time column"),
        pytest.param(insert_marker, {"missing": "-999"}, id="declared marker"),
    ],
)
def test_all_interfaces_return_the_same_forecast(deployment, monkeypatch, change, options):
    directory, table, result, url = deployment
    monkeypatch.chdir(directory)
    (history := change(table)).to_csv("history.csv", index=False)
    expected = result.model.forecast(history, HORIZON, **options)
    from_command = l96exp.forecast(data="history.csv", horizon=HORIZON, **options).table
    served = pd.DataFrame(post_history(url, history, bands=True, **options).json()["predictions"])
    np.testing.assert_allclose(from_command[expected.columns], expected, rtol=1e-9)
    np.testing.assert_allclose(served[expected.columns], expected, rtol=1e-9)
    if isinstance(expected.index, pd.DatetimeIndex):
        assert pd.to_datetime(served[expected.index.name]).tolist() == expected.index.tolist()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table[::2], "time step of 1 day; the data have 2 days"),
        (lambda table: table.drop(range(380, 398)), "last 10 rows"),
        (lambda table: table.drop(columns="level"), "no column 'level'"),
        (insert_marker, "set missing=-999"),
    ],
)
def test_all_interfaces_refuse_with_the_same_message(deployment, monkeypatch, change, cause):
    directory, table, result, url = deployment
    monkeypatch.chdir(directory)
    (history := change(table)).to_csv("history.csv", index=False)
    with pytest.raises(l96exp.UserError, match=cause) as refusal:
        result.model.forecast(history, HORIZON)
    with pytest.raises(l96exp.UserError, match=cause):
        l96exp.forecast(data="history.csv", horizon=HORIZON)
    response = post_history(url, history)
    assert response.status_code == 400
    assert response.json()["message"].endswith(str(refusal.value))


@pytest.mark.parametrize("encode", [lambda rows: rows.to_numpy().tolist(), lambda rows: rows.to_dict("list")])
def test_served_model_accepts_tensor_inputs(deployment, encode):
    _, table, result, url = deployment
    history = table[["flow", "level"]]
    served = pd.DataFrame(requests.post(url, json={"inputs": encode(history)}).json()["predictions"])
    np.testing.assert_allclose(served, result.model.forecast(history, bands=False), rtol=1e-9)


def test_pyfunc_does_not_open_a_string_as_a_path(deployment, monkeypatch):
    directory, _, result, _ = deployment
    monkeypatch.chdir(directory)
    with pytest.raises(MlflowException):
        load_logged_model(result.run_id).predict(["river.csv"])


def test_logged_model_excludes_the_project_files_of_the_working_directory(deployment):
    (model_file,) = (deployment[0] / "mlruns").rglob("MLmodel")
    assert not {"uv.lock", "pyproject.toml"} & {path.name for path in model_file.parent.iterdir()}


def test_model_reuses_the_reader_options_of_its_training_data():
    values = np.round(1300 + 200 * np.sin(np.arange(300) / 4) + simulate_ar_process({1: 0.5}, 300)[:, 0])
    frame = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=300), "load": values})
    text = frame.assign(day=frame["day"].dt.strftime("%d/%m/%Y"), load=[f"{value / 1000:.3f}" for value in values])
    text.to_csv("load.csv", sep=";", index=False)  # 1.300 is 1300 with decimal=comma
    text[-200:].to_csv("recent.csv", sep=";", index=False)
    frame.astype(str).to_csv("iso.csv", index=False)
    options = {"decimal": "comma", "date_format": "%d/%m/%Y", "time_column": "day"}
    model = l96exp.train(data="load.csv", model="linear", t_l=20, track=False, **options).model
    expected = model.forecast(values, 2, bands=False)
    assert expected["load"].iloc[0] == pytest.approx(1300 + 200 * np.sin(300 / 4), abs=10)
    for history in ("load.csv", "recent.csv", "iso.csv", frame):
        np.testing.assert_allclose(model.forecast(history, 2, bands=False), expected)


@pytest.mark.slow
def test_model_of_a_simulation_refuses_another_time_step():
    model = l96exp.train(system="lorenz63", steps=3000, test_steps=400, model="polynomial", starts=5, track=False).model
    history = pd.DataFrame(simulate_ar_process({1: 0.5}, 50, 3), pd.Index(0.5 * np.arange(50), name="time"))
    with pytest.raises(l96exp.UserError, match=r"the data have 0\.5"):
        model.forecast(history)


def test_forecast_that_exceeds_the_memory_is_refused_before_any_rollout(deployment, monkeypatch):
    model = deployment[2].model
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 16e9}))
    monkeypatch.setattr(type(model), "predict", None)
    panel = pd.DataFrame(simulate_ar_process({1: 0.5}, 20_000, 2), columns=model.channels)
    with pytest.raises(l96exp.UserError, match=r"2,000 series .* horizon=100000 needs about"):
        model.forecast(panel.assign(site=np.arange(20_000) // 10), 100_000, series_column="site")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lstm", "polynomial", "hidden_state"])
def test_pyfunc_in_a_new_process_matches_the_forecast_command(model):
    run_id = l96exp.train(preset="smoke", model=model, n=8, starts=5).run_id
    series = simulate_dataset(Simulation(n=8, steps=400, test_steps=200, data_seed=9)).training.values
    np.save("history.npy", series[:-3])
    forecast = l96exp.forecast(data="history.npy", horizon=3).table
    script = f"import mlflow, numpy; model = mlflow.pyfunc.load_model('runs:/{run_id}/model'); "
    script += "print(model.predict(numpy.load('history.npy'), params={'horizon': 3}).to_csv(index=False))"
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    served = pd.read_csv(io.BytesIO(output))
    np.testing.assert_allclose(served, forecast[served.columns], rtol=1e-12)
    if model != "lstm":  # which is untrained after two short epochs
        np.testing.assert_allclose(served, series[-3:], atol=0.05)
