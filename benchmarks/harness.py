"""Timing of commands and functions in temporary directories."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd
import psutil

from l96exp.config.builders import build_experiment_config
from l96exp.config.command_parameters import Train
from l96exp.config.parsing import parse_parameters
from l96exp.experiments.config import ExperimentConfig

PROJECT = Path(__file__).parents[1]
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@contextlib.contextmanager
def enter_temporary_directory() -> Iterator[Path]:
    """Change to an empty working directory, which has no store and no cache."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        yield Path(directory)


def build_benchmark_config(**parameters: object) -> ExperimentConfig:
    """Build the configuration that `train` would use, for a benchmark that runs only some of its steps."""
    return build_experiment_config(parse_parameters(Train, parameters), None)


def measure_process(*command: object) -> dict[str, float]:
    """Return the wall seconds of a command, and the peak resident memory summed over its process tree."""
    start_time, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak_bytes = max(
                peak_bytes, sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
            )
        time.sleep(0.1)
    if process.returncode:
        raise RuntimeError(f"{command} ended with status {process.returncode}")
    return {"seconds": time.perf_counter() - start_time, "GB": peak_bytes / 1e9}


def measure_warm_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the median duration of `repeats` calls after one warm-up call."""
    function()
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return float(statistics.median(durations))


def measure_plain_keras() -> dict[str, float]:
    """Time the plain Keras baseline in a separate process, with TensorFlow's default settings."""
    command = [sys.executable, "-m", "benchmarks.plain_keras"]
    return json.loads(subprocess.run(command, cwd=PROJECT, capture_output=True, check=True).stdout)


def print_table(rows: Sequence[Mapping[str, object]] | pd.DataFrame) -> None:
    """Print rows as a table."""
    print(pd.DataFrame(rows).to_string(index=False, na_rep="", float_format="{:.3g}".format), end="\n\n", flush=True)
