"""Interrupted and simultaneous searches."""

import contextlib
import os
import signal
import subprocess

import pandas as pd
import pytest
from conftest import build_command_line, list_runs
from page_checks import get_checked_description

import l96exp
from benchmarks.processes import count_running_records, query_sqlite, start_process, wait_until
from l96exp.interrupts import defer_signals

SEARCH = {"preset": "smoke", "model": "polynomial", "n": 8, "s": 2, "t_l_max": 6, "trials": 14, "study": "mine"}


def list_trial_states():
    return [state for (state,) in query_sqlite("optuna.db", "SELECT state FROM trials")]


def count_finished_fits():
    fits = "SELECT 1 FROM runs JOIN tags USING (run_uuid) WHERE key = 'kind' AND value = 'trial'"
    return len(query_sqlite("mlflow.db", f"{fits} AND status = 'FINISHED'"))


def list_fit_results():
    trials = list_runs("trial", "FINISHED")
    return sorted((run.data.params["t_l"], run.data.params["seed"], run.data.metrics["objective"]) for run in trials)


def assert_search_complete():
    assert not count_running_records()
    assert set(list_trial_states()) <= {"COMPLETE", "PRUNED"}
    assert [len(list_runs(kind, "FINISHED")) for kind in ("search", "sparsity", "trial", "train")] == [1, 1, 14, 1]


@pytest.fixture(scope="module")
def uninterrupted_results(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("uninterrupted_results")):
        l96exp.search(**SEARCH, workers=2)
        return list_fit_results()


@pytest.mark.slow
def test_search_resumes_after_sigkill_sigint_and_sigterm_with_same_result(uninterrupted_results):
    finished_run_ids = set()
    for signal_number, count in ((signal.SIGKILL, 2), (signal.SIGINT, 5), (signal.SIGTERM, 8)):
        with start_process(*build_command_line("search", **SEARCH, workers=1)) as process:
            wait_until(lambda count=count: count_finished_fits() >= count)
            os.killpg(process.pid, signal_number)
            assert process.wait(60) == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
        if signal_number != signal.SIGKILL:
            assert not count_running_records()
        finished_run_ids |= {run.info.run_id for run in list_runs("trial", "FINISHED")}
    assert "unfinished" in l96exp.report().notes[0]
    assert pd.read_csv("report/windows.csv")["seeds"].sum() == len(finished_run_ids)
    result = l96exp.search(**SEARCH, workers=1)
    assert l96exp.report().notes[0] == result.notes[0]
    assert get_checked_description(list_runs("search")[0]).startswith("To forecast")
    assert_search_complete()
    assert finished_run_ids < {run.info.run_id for run in list_runs("trial", "FINISHED")}
    assert list_fit_results() == uninterrupted_results


def test_signal_is_deferred_unless_repeated():
    completed_blocks = []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    for repeats in (1, 2):
        with pytest.raises(KeyboardInterrupt), defer_signals():
            for _ in range(repeats):
                signal.raise_signal(signal.SIGINT)
            completed_blocks.append(repeats)
    assert completed_blocks == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_kill_during_store_creation_leaves_no_partial_database(working_directory):
    with start_process(*build_command_line("limit")) as process:
        wait_until(lambda: any(path.stat().st_size > 50_000 for path in working_directory.rglob("mlflow.db")))
        process.kill()
    assert l96exp.limit(system="henon").metrics["limit_t_l"] == 1


@pytest.mark.slow
def test_fit_logged_only_in_mlflow_is_not_repeated(monkeypatch):
    def raise_storage_error(*_):
        raise OSError("gone")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):
        patch.setattr("optuna.Study.tell", raise_storage_error)
        l96exp.search(**SEARCH | {"trials": 1}, workers=1)
    assert list_trial_states() != ["COMPLETE"]
    l96exp.search(**SEARCH | {"trials": 1}, workers=1)
    assert list_trial_states() == ["COMPLETE"]
    assert len(list_runs("trial")) == 1


@pytest.mark.slow
def test_concurrent_searches_share_one_study(uninterrupted_results):
    command = build_command_line("search", **SEARCH, workers=1)
    with (
        start_process(*command, stderr=subprocess.PIPE) as first,
        start_process(*command, stderr=subprocess.PIPE) as second,
    ):
        assert [(item.communicate(timeout=300)[1], item.returncode) for item in (first, second)] == [(b"", 0)] * 2
    assert_search_complete()
    assert list_fit_results() == uninterrupted_results
