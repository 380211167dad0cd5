"""Usage: python -m benchmarks.peers OUTPUT.csv [SECONDS]

Compare on Lorenz 96. Each forecaster gets one core, and each peer SECONDS of tuning. Existing rows are kept.
"""

import json
import os
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.harness import PROJECT, print_table
from benchmarks.peers.lorenz96_task import PEERS

HELD_OUT_SEEDS: dict[str, Any] = {"data_seed": 201, "seed": 201, "starts": 100}  # data that no model was developed on
LONG_RUN = ("hist_diff_mean", "kl_divergence", "approx_entropy_error", "acf_error")
COST = ("trials", "tuning_seconds", "seconds", "rollout_ms_per_step", "GB")
SKILL = ("valid_steps", "valid_time", "ar_valid_steps", "forecast_error", "diverged", "collapsed")
COLUMNS = ["task", "contender", *COST, *SKILL, *LONG_RUN, *(f"floor_{name}" for name in LONG_RUN), "chosen"]
# The parameters of each task, and the l96exp models that run on it.
TASKS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "s=1": (HELD_OUT_SEEDS | {"s": 1}, ("delay_net", "polynomial", "hidden_state")),
    "s=4": (HELD_OUT_SEEDS | {"s": 4}, ("delay_net", "hidden_state")),
    "s=4, noise 1%": (HELD_OUT_SEEDS | {"s": 4, "noise": 0.01}, ("delay_net", "hidden_state")),
}


def run_on_free_core(cores: queue.Queue[int], *arguments: object) -> dict[str, Any]:
    """Run `lorenz96_task` in a process that is pinned to one core."""
    core = cores.get()
    try:
        command = [
            "taskset",
            "-c",
            str(core),
            sys.executable,
            "-m",
            "benchmarks.peers.lorenz96_task",
            json.dumps(arguments),
        ]
        process = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    finally:
        cores.put(core)
    if process.returncode:
        raise RuntimeError(f"{arguments} failed:\n{process.stderr[-2000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def main(output_path: str, budget_seconds: str = "90") -> None:
    """Fill the table, saving it after each row."""
    rows = pd.read_csv(output_path).to_dict("records") if Path(output_path).exists() else []
    cores: queue.Queue[int] = queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with ThreadPoolExecutor(cores.qsize()) as pool:
        jobs = {
            pool.submit(run_on_free_core, cores, name, parameters, float(budget_seconds)): {
                "task": task,
                "contender": name,
            }
            for task, (parameters, models) in TASKS.items()
            for name in (*PEERS, *models)
            if not any((row["task"], row["contender"]) == (task, name) for row in rows)
        }
        for job in as_completed(jobs):
            if job.exception():
                print(job.exception(), file=sys.stderr)
                continue
            rows.append(jobs[job] | job.result())
            table = pd.DataFrame(rows, columns=COLUMNS).sort_values(["task", "valid_steps"], ascending=[True, False])
            table.to_csv(output_path, index=False, float_format="%.4g")
    print_table(pd.read_csv(output_path)[["task", "contender", *COST, *SKILL[:2], *LONG_RUN]])
    sys.exit(any(job.exception() for job in jobs))


if __name__ == "__main__":
    main(*sys.argv[1:])
