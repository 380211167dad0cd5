"""`generate_data`, `train` and `evaluate` on real stores, through every interface."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from conftest import PROJECT, build_command_line, list_runs, load_logged_model
from page_checks import get_checked_description

import l96exp
from benchmarks.processes import start_process, wait_until
from l96exp.cli import run_cli
from l96exp.models.lstm.epochs import EpochTrainer
from l96exp.tracking.datasets import load_dataset
from l96exp.tracking.models import list_model_runs
from l96exp.tracking.store import Store

QUICK = {"preset": "smoke", "model": "polynomial", "n": 8}
LAUNCHER = [sys.executable, "-P", "-c", "from l96exp.tracking.launcher import main; main()"]


def select_evaluation_metrics(result):
    """`evaluate` does not run the optimal filter."""
    return {name: value for name, value in result.metrics.items() if not name.startswith("optimal_")}


def list_artifacts(run):
    directory = Path(run.info.artifact_uri)
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_mlflow_run_logs_metrics_artifacts_and_loadable_model(working_directory):
    parameters = ["-P", "s=4", "-P", "preset=smoke", "-P", "t_l=22", "-P", "batch_size=100"]
    process = subprocess.run([*LAUNCHER, "run", PROJECT, "-e", "train", *parameters], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert all(word in process.stdout for word in ("floor", "mlflow ui", "linear autoregression"))
    summary = re.sub(r"^.*: \d[\d,]* of \d.*\n", "", process.stdout, flags=re.MULTILINE)  # a slow run prints progress
    assert summary.lstrip().startswith("The model lstm forecasts lorenz96 at s = 4 from a window of 22 samples")
    assert "thesis" not in process.stdout  # its figures are for another test length

    (run,) = list_runs()
    assert (run.info.status, run.data.tags["kind"]) == ("FINISHED", "train")
    assert f"/runs/{run.info.run_id}?workflowType=machine_learning" in process.stdout
    assert run.info.run_name == "lstm lorenz96 s=4 t_l=22 seed=0 batch_size=100 preset=smoke"
    assert "Lyapunov times) on average" in get_checked_description(run)
    assert run.data.params.items() >= {"s": "4", "dimension": "10", "seed": "0", "model": "lstm"}.items()
    assert run.data.params.items() >= {"t_l": "22", "leads": "40", "width": "32"}.items()
    metric_names = (
        "train_loss val_loss pointwise_error kl_divergence hist_diff_mean hist_diff_min hist_diff_max acf_error"
    )
    metric_names += (
        " approx_entropy_error forecast_error valid_steps valid_time diverged floor_acf_error ar_acf_error"
        " optimal_share test_objective val_objective val_valid_time val_acf_error"
    )
    assert "objective" not in run.data.metrics
    assert run.data.metrics["optimal_valid_steps"] == pytest.approx(490, rel=0.3)  # as `limit` gives at s = 4
    assert f"{run.data.metrics['optimal_share']:.0%} of the valid time" in " ".join(process.stdout.split())
    assert run.data.metrics.keys() >= set(metric_names.split())
    assert len(Store().client.get_metric_history(run.info.run_id, "val_loss")) == 2
    figure_names = "loss phase series_full series_early histograms autocorrelation error_by_lead space_time"
    assert list_artifacts(run) >= {"tables/per_variable.csv", *(f"figures/{name}.png" for name in figure_names.split())}
    assert sum(path.stat().st_size for path in working_directory.rglob("*") if path.is_file()) < 15e6

    trained = next(list_model_runs(Store())).load_forecaster()
    np.save("history.npy", history := 2 + 3 * np.sin(0.05 * np.arange(60)[:, None] + np.arange(10)))
    script = f"""
import mlflow, numpy, pandas
history = pandas.DataFrame(numpy.load("history.npy"), columns={list(trained.channels)})
model = mlflow.pyfunc.load_model("runs:/{run.info.run_id}/model")
numpy.save("forecast.npy", model.predict(history, params={{"horizon": 7}}))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert np.array_equal(np.load("forecast.npy"), trained.forecast(history, 7, bands=False))


def test_invalid_parameter_under_mlflow_run_exits_with_status_2():
    process = subprocess.run([*LAUNCHER, "run", PROJECT, "-e", "train", "-P", "ss=4"], capture_output=True, text=True)
    assert process.returncode == 2
    assert "Did you mean s?" in process.stderr
    assert "Traceback" not in process.stderr


def test_only_command_line_prints_summary(capsys):
    l96exp.train(**QUICK, starts=5, track=False)
    assert capsys.readouterr().out == ""
    assert run_cli(build_command_line("train", **QUICK, starts=5, track=False)[1:]) == 0
    table = [
        line for line in capsys.readouterr().out.splitlines() if line.strip().startswith(("metric", "valid_", "acf_"))
    ]
    assert len(table) == 4


def test_stored_dataset_gives_same_metrics_as_simulation():
    data = l96exp.generate_data(preset="smoke", n=8, data_seed=3)
    assert "figures/phase_3d.png" in list_artifacts(list_runs("data")[0])
    assert "with 8 variables" in get_checked_description(list_runs("data")[0])
    assert data.run_id in get_checked_description(list_runs("data")[0])
    train = load_dataset(Store(), data.run_id).training.values
    assert (data.metrics["mean"], data.metrics["std"]) == pytest.approx((train.mean(), train.std()))
    np.testing.assert_allclose(data.table["std"], train.std(axis=0))
    stored = l96exp.train(preset="smoke", model="polynomial", s=2, data_run=data.run_id)
    assert stored.metrics == pytest.approx(l96exp.train(**QUICK, s=2, data_seed=3).metrics, nan_ok=True)
    assert len({run.data.tags["data_digest"] for run in list_runs("train")}) == 1


def test_evaluate_reproduces_metrics_links_run_and_exports(capsys):
    trained = l96exp.train(**QUICK)
    assert capsys.readouterr().err == ""  # although MLflow was imported before it could be told to be quiet
    repeated, reseeded = l96exp.evaluate(export="out/rollouts.npz"), l96exp.evaluate(run_id=trained.run_id, data_seed=5)
    assert repeated.metrics == pytest.approx(select_evaluation_metrics(trained), nan_ok=True)
    assert reseeded.metrics["forecast_error"] != trained.metrics["forecast_error"]
    assert {run.data.tags["scored_run"] for run in list_runs("evaluate")} == {trained.run_id}
    assert all(f"/{trained.run_id}?" in get_checked_description(run) for run in list_runs("evaluate"))
    assert list_runs("evaluate")[0].info.run_name.endswith(" data_seed=5")
    saved = np.load("out/rollouts.npz")
    truth = saved["truth"][saved["rollout_start"] :]
    assert np.abs(saved["rollout"] - truth).mean() == pytest.approx(trained.metrics["pointwise_error"])
    for change, message in (({"dt": 0.02}, "trained with dt=0.01"), ({"n": 9}, "takes 8 channels")):
        with pytest.raises(l96exp.UserError, match=message):
            l96exp.evaluate(**change)


def test_evaluate_keeps_training_sites_and_time_step():
    l96exp.train(**QUICK, s=2, pattern="random", starts=5)
    channels = list(next(list_model_runs(Store())).load_forecaster().channels)
    l96exp.evaluate(data_seed=5, export="other.npz")
    reseeded = np.load("other.npz")
    assert reseeded["channels"].tolist() == channels
    np.savez("coarse.npz", values=reseeded["truth"][:500:5], time=0.05 * np.arange(100))
    with pytest.raises(l96exp.UserError, match=r"time step of 0\.01; the data have 0\.05"):
        l96exp.forecast(data="coarse.npz", columns="x0,x1,x2,x3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --s 41", "s must be from 1 to the number of variables, 40; got 41"),
        ("train --steps 1000 --test_steps 300 --t-l 2000", "t_l must be at most 500"),
        ("train --sparsity 4", "no parameter 'sparsity'"),
        ("train --dt 9", "dt must be at most 1"),
        ("train --data absent.csv", "data must be an existing file"),
        ("train --columns a,b", "describes a file"),
        ("train --preset smoke --t_l best", "needs a finished search"),
        ("train --data_run 0123", "data_run must name a run"),
        ("evaluate --run_id 0123", "run_id must name a run"),
        ("evaluate", "holds no trained model"),
        ("search --preset smoke --t_l_min 9 --t_l_max 3", "t_l_min must be at most t_l_max"),
        ("search --preset smoke --model hidden_state --examples 100,200", "examples=100 has no effect on the model"),
        ("train --preset smoke --degree 3", "degree=3 has no effect on the model lstm. It belongs to polynomial"),
        ("train --preset smoke --system henon --reach 1", "reach=1 counts neighbours on a ring"),
        ("train --preset smoke --study mine", "only with t_l=best"),
        ("train --model lsmt", "model must be one of"),
        ("search --preset smoke --tune width:9", "tune must list"),
        ("search --preset smoke --tune width:1..9", "width must be greater than or equal to 2"),
        ("limit --n 100000", "at most 1000 variables"),
        ("train --data_run 0123 --data_seed 1", "data_seed=1 cannot go with data_run"),
        ("train --steps 100000000000", "GB of memory, and this machine has"),
        ("report", "mlflow run . -e search"),
    ],
)
def test_invalid_input_gives_one_message_and_no_run(arguments, message, capsys):
    assert run_cli(arguments.split()) == 2
    assert message in (error := capsys.readouterr().err)
    assert error.count("\n") == 1
    assert not list_runs()


@pytest.mark.slow
def test_interrupted_training_resumes_from_checkpoint():
    settings = {"preset": "smoke", "model": "lstm", "recipe": "thesis", "n": 8, "t_l": 2, "width": 8, "examples": 3000}
    Store()
    with start_process(*build_command_line("train", **settings, epochs=10**6)) as process:
        checkpoint = wait_until(lambda: list(Path(".l96exp/checkpoints").glob("????????.npz")))[0]
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
    assert [run.info.status for run in Store().client.search_runs(["0"])] == ["KILLED"]
    saved = len(np.load(checkpoint)["losses"])
    with mock.patch.object(EpochTrainer, "run_epoch", autospec=True, side_effect=EpochTrainer.run_epoch) as run_epoch:
        assert l96exp.train(**settings, epochs=saved + 1).metrics["epochs_run"] == saved + 1
    assert run_epoch.call_count == 1
    assert not checkpoint.exists()
    assert get_checked_description(list_runs("train")[0]).startswith("The model lstm forecasts")


@pytest.mark.parametrize("step", ["attach_intervals", "evaluate_forecaster"])
@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, MemoryError])
def test_failure_after_fit_keeps_logged_model(step, exception_type):
    with mock.patch(f"l96exp.experiments.training.{step}", side_effect=exception_type), pytest.raises(exception_type):
        l96exp.train(**QUICK, starts=5)
    (run,) = list_runs("train")
    assert run.info.status == ("KILLED" if exception_type is KeyboardInterrupt else "FAILED")
    assert get_checked_description(run) == (
        "This run was interrupted." if exception_type is KeyboardInterrupt else "This run failed. MemoryError"
    )
    history = pd.DataFrame(np.full((4, 8), 2.0)).add_prefix("x")
    assert load_logged_model(run.info.run_id).predict(history).shape == (40, 8)
    assert l96exp.evaluate(run_id=run.info.run_id).metrics["forecast_error"] < 0.1


def test_model_is_logged_in_experiment_of_its_run():
    client = Store().client
    launched = client.create_run(client.create_experiment("other")).info.run_id
    subprocess.run(
        build_command_line("train", **QUICK, starts=5), check=True, env=os.environ | {"MLFLOW_RUN_ID": launched}
    )
    assert load_logged_model(launched).metadata.metadata.items() >= {"t_l": 4, "model": "polynomial"}.items()


def test_non_finite_loss_marks_fit_as_diverged():
    class Unstable:
        def fit(self, task, monitor):
            monitor.report("epochs", 1, 1, train_loss=np.inf, val_loss=np.nan)

        def rollout(self, history, steps):
            return np.repeat(history[:, -1:], steps, axis=1)

    result = l96exp.train(data=np.random.default_rng(0).normal(size=300), model=Unstable, t_l=1, track=False)
    assert result.metrics["diverged"] == 1
    assert result.validation["diverged"] == 1


def test_copied_store_never_writes_into_original(working_directory, monkeypatch):
    original = l96exp.train(**QUICK)
    before = sorted(working_directory.rglob("*"))
    monkeypatch.chdir(shutil.copytree(working_directory, working_directory.with_name("copy")))
    (Path(".l96exp") / "entropies.txt").write_text("\nabc 0.1")  # cut short
    assert l96exp.evaluate().metrics == pytest.approx(select_evaluation_metrics(original), nan_ok=True)
    assert sorted(working_directory.rglob("*")) == before
    assert all(Path(run.info.artifact_uri).is_relative_to(Path.cwd()) for run in list_runs())


@pytest.mark.slow
def test_hidden_state_logs_equation_assumption_and_hidden_variables():
    result = l96exp.train(preset="smoke", model="hidden_state", n=12, s=2, starts=10)
    (run,) = list_runs("train")
    assert result.metrics["valid_steps"] > 3 * result.metrics["ar_valid_steps"]
    assert run.data.tags["equation"].startswith("dx[i]/dt = ")
    assert "assumes a class" in get_checked_description(run)
    assert "figures/hidden_variables.png" in list_artifacts(run)
