"""Usage: python -m benchmarks.against_release BASELINE_CHECKOUT [JOB_COUNT]

Time common commands in this checkout and in another, which needs its own `.venv`.
JOB_COUNT limits both to the first jobs.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import PROJECT, enter_temporary_directory, measure_process, print_table
from l96exp.data.simulated import simulate_dataset
from l96exp.parameters.groups import Simulation

_SCORING = ["train", "--s", 4, "--model", "polynomial", "--t_l", 2, "--steps", 20_000, "--test_steps"]


def measure_jobs(project: Path) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield the wall time and the peak memory of each job. The first job also creates the store."""
    l96exp, data = project / ".venv/bin/l96exp", simulate_dataset(Simulation(s=4, steps=400, test_steps=200))
    jobs: dict[str, list[object]] = {
        "mlflow run, train s=4": [project / ".venv/bin/mlflow", "run", project, "-e", "train", "-P", "s=4"],
        "forecast": [l96exp, "forecast", "--data", "history.npz"],
        "train, smoke": [l96exp, "train", "--preset", "smoke"],
        "train s=4 t_l=330": [l96exp, "train", "--s", 4, "--t_l", 330],
        "polynomial, 50,000 test steps": [l96exp, *_SCORING, 50_000],
        "polynomial, 500,000 test steps": [l96exp, *_SCORING, 500_000],
    }
    with enter_temporary_directory():
        np.savez("history.npz", values=np.rec.fromarrays(data.training.values.T, names=",".join(data.channels)))
        for name in list(jobs)[: int(sys.argv[2]) if sys.argv[2:] else None]:
            yield name, measure_process(*jobs[name])


if __name__ == "__main__":
    baseline = dict(measure_jobs(Path(sys.argv[1]).resolve()))
    print_table(
        [
            {"job": name} | cost | {f"baseline {key}": value for key, value in baseline.get(name, {}).items()}
            for name, cost in measure_jobs(PROJECT)
        ]
    )
