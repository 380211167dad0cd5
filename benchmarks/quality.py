"""Test scores of `train` for every combination of parameter values, over seeds that each have data of their own.

Usage: python -m benchmarks.quality OUT.csv [NAME=VALUE,VALUE ...] [--seeds COUNT] [--workers COUNT], such as
`lstm.csv s=2,4 noise=0,0.01`. Rows are appended to OUT.csv, and a rerun skips those that it holds.
"""

import argparse
import itertools
import multiprocessing
import resource
import time
from pathlib import Path
from typing import Any

import pandas as pd

import l96exp
from benchmarks.harness import print_table

FIRST_SEED = 101  # no seed from here on was used in development
LONG_RUN_METRICS = ("hist_diff_mean", "kl_divergence", "approx_entropy_error", "acf_error", "diverged")
METRICS = ("valid_time", "ar_valid_time", "optimal_share", "coverage_90", *LONG_RUN_METRICS)


def measure_run(case: str, seed: int) -> dict[str, Any]:
    """Train with the parameters in `case`, such as `s=4 noise=0.01`, and return the scores and the cost."""
    parameters: dict[str, Any] = dict(pair.split("=", 1) for pair in case.split())
    start_time = time.perf_counter()
    metrics = l96exp.train(seed=seed, data_seed=seed, track=False, **parameters).metrics
    cost = {"seconds": time.perf_counter() - start_time, "processor_seconds": time.process_time()}
    peak = {"GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}
    return {"case": case, "seed": seed} | {name: metrics.get(name) for name in METRICS} | cost | peak


def append_run(job: tuple[Path, str, int]) -> None:
    """Measure one run, and append its row."""
    pd.DataFrame([measure_run(*job[1:])]).to_csv(job[0], mode="a", header=False, index=False, float_format="%.4g")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("grid", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    if not options.out.exists():
        options.out.write_text(",".join(["case", "seed", *METRICS, "seconds", "processor_seconds", "GB"]) + "\n")
    axes = [[f"{axis.split('=')[0]}={value}" for value in axis.split("=")[1].split(",")] for axis in options.grid]
    finished = set(pd.read_csv(options.out)[["case", "seed"]].itertuples(index=False, name=None))
    runs = itertools.product(range(FIRST_SEED, FIRST_SEED + options.seeds), map(" ".join, itertools.product(*axes)))
    jobs = [(options.out, case, seed) for seed, case in runs if (case, seed) not in finished]
    with multiprocessing.get_context("spawn").Pool(options.workers, maxtasksperchild=1) as pool:
        pool.map(append_run, jobs, chunksize=1)
    print_table(pd.read_csv(options.out).drop(columns="seed").groupby("case").median().reset_index())
