"""The time and memory that reading ten million values takes, from text and from binary files.

python -m benchmarks.reading [NAME ...]

Each file is read in a new process, whose peak memory includes Python and the libraries.
"""

import gzip
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from l96exp.io import read_data
from l96exp.parameters.reader_options import ReaderOptions

VALUE_COUNT = 10_000_000
MAX_SECONDS, MAX_BYTES = 10, 1e9  # the targets for every file


def generate_noise(channel_count: int) -> pd.DataFrame:
    """Return `VALUE_COUNT` normal values, which take 20 bytes each as text."""
    return pd.DataFrame(np.random.default_rng(0).normal(size=(VALUE_COUNT // channel_count, channel_count))).add_prefix(
        "c"
    )


def build_dated_table(channel_count: int) -> pd.DataFrame:
    """Return noise with a time column of one-minute steps."""
    return generate_noise(channel_count).assign(
        time=pd.date_range("2000", periods=VALUE_COUNT // channel_count, freq="min", unit="s")
    )


def build_panel() -> pd.DataFrame:
    """Return 1,000 trajectories of ten channels."""
    return generate_noise(10).assign(run=np.arange(VALUE_COUNT // 10) // 1000, t=np.arange(VALUE_COUNT // 10) % 1000)


def write_text(table: pd.DataFrame, path: Path, separator: str = ",") -> None:
    """Write the table with pyarrow, which is faster than pandas."""
    with gzip.open(path, "wb", compresslevel=1) if path.suffix == ".gz" else path.open("wb") as file:
        csv.write_csv(pa.table(table), file, csv.WriteOptions(delimiter=separator, quoting_style="none"))


def write_matlab(path: Path) -> None:
    from scipy.io import savemat

    savemat(path, {"state": generate_noise(10).to_numpy()})


def write_hdf5(path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file["state"] = generate_noise(10).to_numpy()


WRITERS: dict[str, Callable[[Path], Any]] = {
    "dates_and_10_channels.csv": lambda path: write_text(build_dated_table(10), path),
    "dates_and_1_channel.csv": lambda path: write_text(build_dated_table(1), path),
    "1_channel.csv": lambda path: write_text(generate_noise(1), path),
    "2000_channels.csv": lambda path: write_text(generate_noise(2000), path),
    "1000_series.csv": lambda path: write_text(build_panel(), path),
    "aligned.txt": lambda path: write_text(generate_noise(10), path, " "),
    "compressed.csv.gz": lambda path: write_text(build_dated_table(10), path),
    "array.npy": lambda path: np.save(path, generate_noise(10)),
    "table.parquet": lambda path: build_dated_table(10).to_parquet(path),
    "variables.nc": lambda path: build_dated_table(10).set_index("time").to_xarray().to_netcdf(path),
    "array.mat": write_matlab,
    "array.h5": write_hdf5,
}


def write_file(path: Path) -> None:
    WRITERS[path.name](path)


def measure_reading(path: Path) -> tuple[float, float]:
    """Return the processor seconds to read the file, and the peak resident memory in bytes."""
    start_time = time.process_time()
    data = read_data(path, ReaderOptions(series_column="run" if "series" in path.name else None))
    seconds = time.process_time() - start_time
    if sum(series.values.size for series in data.series) != VALUE_COUNT:
        raise RuntimeError(f"Not all values were read. {data.notes[0]}")
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(names: list[str]) -> int:
    """Print a table, and return 1 if any file takes too long or too much memory."""
    print("| File | Size (MB) | Time (s) | Memory (MB) |\n|---|---|---|---|")
    within_limits = True
    with tempfile.TemporaryDirectory() as directory, multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        for path in (Path(directory, name) for name in names or WRITERS):
            pool.apply(write_file, [path])
            seconds, peak = pool.apply(measure_reading, [path])
            print(f"| `{path.name}` | {path.stat().st_size / 1e6:.0f} | {seconds:.1f} | {peak / 1e6:.0f} |", flush=True)
            within_limits &= seconds < MAX_SECONDS and peak < MAX_BYTES
            path.unlink()
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
