"""The cost of `train` as its input grows. Usage: python -m benchmarks.scaling [PART ...]

The parts are `shapes` (wide and long inputs, against their limits), `files` (large CSV files) and `worker` (a worker's
memory over 100 fits). The default is all of them.
"""

import contextlib
import io
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import psutil
from scipy.signal import lfilter

import l96exp
from benchmarks.harness import build_benchmark_config, enter_temporary_directory, measure_process, print_table
from l96exp.studies.fits import TrialSpec, run_trial
from l96exp.studies.workers import open_workers


def simulate_table(denominator: list[float], row_count: int, channel_count: int) -> pd.DataFrame:
    """Return independent autoregressions with the lag polynomial `denominator`."""
    innovations = np.random.default_rng(0).normal(size=(row_count, channel_count))
    return pd.DataFrame(lfilter([1], denominator, innovations, axis=0)).add_prefix("x")


# By name: a factory of the parameters of `train`, the limit in processor seconds, and the limit in GB.
SHAPES: dict[str, tuple[Callable[[], dict[str, Any]], float, float]] = {
    "1,000 rows of 2,000 channels": (lambda: {"data": simulate_table([1, -0.8], 1000, 2000)}, 60, 2),
    "30,000 rows of 10 random walks": (lambda: {"data": simulate_table([1, -1], 30_000, 10)}, 25, 1),
    "polynomial on 400 channels": (lambda: {"model": "polynomial", "s": 1, "n": 400}, np.nan, 3),
}


def measure_shape(name: str) -> dict[str, object]:
    """Train on one of `SHAPES`, and return the processor time and peak memory of this process."""
    build_parameters, max_seconds, max_gigabytes = SHAPES[name]
    with contextlib.redirect_stdout(io.StringIO()):
        l96exp.train(**build_parameters(), track=False)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = {"processor seconds": time.process_time(), "limit (s)": max_seconds}
    return {"train": name, **seconds, "GB": peak_bytes / 1e9, "limit (GB)": max_gigabytes}


def measure_worker_memory(index: int) -> float:
    """Run a short fit whose window and seed depend on `index`, and return the resident memory in GB."""
    budget = {"steps": 20_000, "test_steps": 3000, "examples": 4000, "train_steps": 50, "starts": 30}
    config = build_benchmark_config(**budget, s=4, seed=index)
    run_trial(TrialSpec(config, 1 + index * 7 % 50, config.compute_code_version()))
    return psutil.Process().memory_info().rss / 1e9


def run_shapes() -> None:
    """Measure each shape in a new process."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        print_table(list(executor.map(measure_shape, SHAPES)))


def run_files() -> None:
    """Measure the command line on CSV files of ten channels."""
    rows = []
    for value_count in (10**6, 10**7):
        with enter_temporary_directory():
            simulate_table([1, -1.5, 0.6], value_count // 10, 10).round(4).to_csv("series.csv", index=False)
            cost = measure_process("l96exp", "train", "--data", "series.csv")
        rows.append({"train": f"CSV of {value_count:,} values", **cost})
    print_table(rows)


def run_worker() -> None:
    """Measure one worker's memory as it runs 100 fits."""
    with open_workers(1, None) as workers:
        sizes = [workers.submit(measure_worker_memory, index).result() for index in range(100)]
    print_table([{"fits": count, "worker GB": sizes[count - 1]} for count in (10, 25, 50, 75, 100)])


PARTS = {"shapes": run_shapes, "files": run_files, "worker": run_worker}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
