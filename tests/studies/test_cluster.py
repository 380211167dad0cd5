"""A search on PostgreSQL, a tracking server and a Dask cluster, all on loopback."""

import contextlib
import subprocess

import optuna
import pytest
from conftest import PASSWORD, build_command_line, list_runs
from distributed import Client

import l96exp
from benchmarks.processes import find_free_port, start_process, wait_until


@pytest.fixture
def cluster(tmp_path):
    port, loopback_options = (
        find_free_port(),
        ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    )
    address, options = f"tcp://127.0.0.1:{port}", ("--nthreads", 1, "--no-nanny", "--memory-limit", 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            start_process("dask", "scheduler", *loopback_options, "--port", port, port=port, cwd=tmp_path)
        )
        workers = {
            name: stack.enter_context(
                start_process("dask", "worker", address, *loopback_options, *options, "--name", name, cwd=tmp_path)
            )
            for name in "ab"
        }
        client = stack.enter_context(Client(address, set_as_default=False))
        client.wait_for_workers(2, timeout=120)
        yield address, client, workers


@pytest.mark.slow
def test_search_survives_killed_worker_and_stores_no_password(cluster, postgresql, tracking_server, working_directory):
    address, client, workers = cluster
    storage = postgresql.url
    settings = {"preset": "smoke", "model": "polynomial", "n": 8, "s": 2, "t_l_max": 6, "study": "mine"}
    command = build_command_line("search", **settings, storage=storage, scheduler=address)
    with start_process(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as search:

        def list_busy_workers():
            assert search.poll() is None, search.stdout.read()
            return [worker for worker, keys in client.processing().items() if any("run_trial" in key for key in keys)]

        workers[client.scheduler_info()["workers"][wait_until(list_busy_workers)[0]]["name"]].kill()
        output = search.communicate(timeout=300)[0]
    assert search.returncode == 0, output
    assert len(client.nthreads()) == 1

    study = optuna.load_study(study_name="mine/s=2", storage=storage.replace("://", "+psycopg://"))
    assert sum(len(trial.intermediate_values) for trial in study.trials if trial.state.is_finished()) == 8
    assert [run.info.status for run in list_runs()] == ["FINISHED"] * 11
    assert l96exp.load_studies()[0].curve()["recommended_t_l"].tolist() == [study.user_attrs["recommended_t_l"]]
    assert l96exp.evaluate().metrics["forecast_error"] < 1
    assert not list(working_directory.glob("*.db"))
    stored = (
        path.read_bytes()
        for directory in (working_directory, tracking_server.directory)
        for path in directory.rglob("*")
        if path.is_file()
    )
    assert PASSWORD not in output
    assert not any(PASSWORD.encode() in content for content in stored)


def test_unreachable_storage_raises_user_error():
    with pytest.raises(l96exp.UserError, match="Cannot open storage"):
        l96exp.search(preset="smoke", storage=f"postgresql://me@127.0.0.1:{find_free_port()}/db")
