"""Kills `search` and `train` at random times, resumes each, and compares the results with uninterrupted ones."""

import os
import random
import signal
import subprocess

from benchmarks.harness import enter_temporary_directory, measure_process, print_table
from benchmarks.processes import count_running_records, query_sqlite

KILLS_PER_COMMAND = 15
COMMANDS = {  # by the kind of run that is compared
    "trial": "l96exp search --preset smoke --model polynomial --n 8 --s 1-2 --t_l_max 6 --trials 16 --workers 2",
    "train": "l96exp train --preset smoke --model lstm --n 8 --t_l 2 --width 8 --examples 800 --epochs 150",
}


def list_finished_runs(kind: str) -> list[tuple]:
    """Return the name, the validation objective and the id of each finished run of that kind."""
    return query_sqlite(
        "mlflow.db",
        "SELECT runs.name, m.value, run_uuid FROM runs JOIN tags t USING (run_uuid) "
        "JOIN latest_metrics m USING (run_uuid) "
        f"WHERE status = 'FINISHED' AND t.key = 'kind' AND t.value = '{kind}' AND m.key = 'val_objective' "
        "ORDER BY 1, 2",
    )


def run_with_kills(kind: str, duration_seconds: float, max_kills: int, rng: random.Random) -> tuple[int, list[tuple]]:
    """Kill a command up to `max_kills` times and then let it finish. Return the kill count and the finished runs."""
    kill_count, earlier_runs = 0, set[tuple]()
    while kill_count < max_kills and not list_finished_runs("train"):
        process = subprocess.Popen(
            COMMANDS[kind].split(), start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            process.wait(rng.uniform(0.1, 0.6) * duration_seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal_number := rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            print(signal_number.name, process.wait(60), count_running_records(), flush=True)
            kill_count += 1
        assert process.returncode not in (1, 2), "a restart failed"
        earlier_runs |= set(list_finished_runs(kind))
    if kind == "trial" or not list_finished_runs("train") or count_running_records():
        measure_process(*COMMANDS[kind].split())
    assert earlier_runs <= set(list_finished_runs(kind)), "a finished run was lost"
    assert not count_running_records()
    return kill_count, list_finished_runs(kind)


if __name__ == "__main__":
    rng, rows = random.Random(0), []
    for kind, command in COMMANDS.items():
        with enter_temporary_directory():
            duration_seconds = measure_process(*command.split())["seconds"]
            expected = [run[:2] for run in list_finished_runs(kind)]
        total_kills = completion_count = 0
        while total_kills < KILLS_PER_COMMAND:
            with enter_temporary_directory():
                kill_count, runs = run_with_kills(kind, duration_seconds, KILLS_PER_COMMAND - total_kills, rng)
            assert [run[:2] for run in runs] == expected, "the result differs from the uninterrupted one"
            total_kills, completion_count = total_kills + kill_count, completion_count + 1
        rows.append({"command": command.split()[1], "kills": total_kills, "identical completions": completion_count})
    print_table(rows)
