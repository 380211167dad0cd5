"""Full disks, read-only directories, damaged files, and server outages."""

import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import build_command_line, list_runs, require_executable

import l96exp
from benchmarks.processes import count_running_records, start_process, wait_until

QUICK = {"preset": "smoke", "model": "polynomial", "n": 8, "s": 2}
SEARCH = QUICK | {"t_l_max": 6, "trials": 30, "workers": 1, "study": "mine"}
CAPTURED = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}


def assert_single_error_message(status, error, cause):
    assert status == 1, error
    assert cause in error, error
    assert "Traceback" not in error, error
    assert error.count("\n") <= 2, error


def assert_search_completes(**parameters):
    earlier_run_ids = {run.info.run_id for run in list_runs("trial", "FINISHED")}
    l96exp.search(**SEARCH, **parameters)
    finished = {run.info.run_id for run in list_runs("trial", "FINISHED")}
    assert earlier_run_ids <= finished
    assert len(finished) == SEARCH["trials"]
    assert not list_runs(status="RUNNING")


def run_in_mount_namespace(script, *command):
    """Run a shell script that may mount, with the command as its "$@"."""
    unshare = [require_executable(shutil.which("unshare"), "unshare"), "--map-root-user", "--mount"]
    return subprocess.run([*unshare, "sh", "-c", script, "sh", *command], **CAPTURED)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["300k", "1200k", "1700k"])
def test_search_resumes_after_full_disk(size, working_directory):
    script = f'mkdir disk; mount -t tmpfs -o size={size} none disk; cd disk; "$@"; status=$?; cp -a . ..; exit $status'
    process = run_in_mount_namespace(script, *build_command_line("search", **SEARCH))
    assert_single_error_message(process.returncode, process.stderr, "disk")
    assert_search_completes()
    assert not count_running_records()


@pytest.mark.slow
def test_read_only_directory_gives_one_error_message():
    process = run_in_mount_namespace(
        'mount --bind -o ro . . && cd "$PWD" && "$@"', *build_command_line("train", **QUICK)
    )
    assert_single_error_message(process.returncode, process.stderr, "Read-only file system")


def test_truncated_files_raise_user_error():
    data = l96exp.generate_data(system="henon", steps=400, test_steps=200).run_id
    l96exp.search(system="henon", model="polynomial", steps=3000, test_steps=300, trials=1, t_l_max=1, workers=1)
    for pattern, command, cause in (
        ("dataset.npz", lambda: l96exp.train(data_run=data), r"dataset\.npz of run .* is damaged"),
        ("forecaster.npz", l96exp.evaluate, "stored model is damaged"),
        ("optuna.db", lambda: l96exp.train(preset="smoke", t_l="best"), "optuna.db.*malformed"),
    ):
        for path in Path().rglob(pattern):
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with pytest.raises(l96exp.UserError, match=cause):
            command()
    Path("mlflow.db").write_bytes(Path("mlflow.db").read_bytes()[:100_000])
    process = subprocess.run(build_command_line("report"), **CAPTURED)
    assert process.returncode, process.stderr
    assert "malformed" in process.stderr, process.stderr
    assert process.stderr.count("\n") <= 2, process.stderr


@pytest.mark.slow
def test_search_outlasts_tracking_server_restart(tracking_server):
    with start_process(*build_command_line("search", **SEARCH), **CAPTURED) as search:
        wait_until(lambda: len(list_runs("trial", "FINISHED")) >= 3)
        tracking_server.close()
        assert search.poll() is None
        tracking_server.start()
        assert (search.communicate(timeout=300)[1], search.returncode) == ("", 0)
    assert len(list_runs("trial", "FINISHED")) == SEARCH["trials"]
    assert_search_completes()


@pytest.mark.slow
def test_search_resumes_after_database_outage(postgresql):
    with start_process(*build_command_line("search", **SEARCH, storage=postgresql.url), **CAPTURED) as search:
        wait_until(lambda: len(list_runs("trial", "FINISHED")) >= 3)
        postgresql.close()
        error = search.communicate(timeout=120)[1]
    assert_single_error_message(search.returncode, error, "any server")
    postgresql.start()
    wait_until(postgresql.is_ready)
    assert_search_completes(storage=postgresql.url)
