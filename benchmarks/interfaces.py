"""Time every entry point and model at three sizes. Usage: python -m benchmarks.interfaces [SIZE ...]

The sizes are `smoke`, `default` and `large`. An interface adds only its startup time, so `smoke` uses all three and the
other sizes the CLI, unless `everywhere` is given. The baseline of a large job is the default one.
"""

import functools
import subprocess
import sys
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import requests

from benchmarks.harness import PROJECT, enter_temporary_directory, measure_process, measure_warm_seconds, print_table
from benchmarks.large_store import grow_to
from benchmarks.processes import find_free_port, start_process
from l96exp.data.simulated import simulate_dataset
from l96exp.parameters.groups import Simulation
from l96exp.tracking.models import ModelRun, list_model_runs
from l96exp.tracking.store import Store

Job = tuple[str, dict[str, object]]
Row = dict[str, object]

INTERFACES: dict[str, Callable[[str, dict[str, object]], list[object]]] = {
    "CLI": lambda name, parameters: ["l96exp", name, *(f"--{key}={value}" for key, value in parameters.items())],
    "Python": lambda name, parameters: [sys.executable, "-c", f"import l96exp; l96exp.{name}(**{parameters})"],
    "mlflow run": lambda name, parameters: [
        "mlflow",
        "run",
        PROJECT,
        "-e",
        name,
        *(f"-P{k}={v}" for k, v in parameters.items()),
    ],
}
SMOKE, S4, FORECAST = {"preset": "smoke"}, {"s": 4}, {"data": "history.npz"}
POLYNOMIAL, LSTM = {"model": "polynomial", "s": 1}, {"model": "lstm", "s": 4, "epochs": 1}
HIDDEN, KERNEL, LINEAR, AUTO = ({"model": model, "s": 4} for model in ("hidden_state", "kernel", "linear", "auto"))
MODELS = (POLYNOMIAL, LSTM, HIDDEN, KERNEL, LINEAR, AUTO, S4)

# In order: `evaluate` and `forecast` take the latest model, and `report` the search.
JOBS: dict[str, list[Job]] = {
    "smoke": [
        ("generate_data", {**SMOKE}),
        *(("train", {**SMOKE, **model}) for model in MODELS),
        ("evaluate", {}),
        ("forecast", {**FORECAST}),
        ("search", {**SMOKE, **S4}),
        ("report", {}),
        ("limit", {**S4}),
        ("bursts", {**SMOKE, "degree": 1}),
    ],
    "default": [
        ("generate_data", {}),
        *(("train", {**model}) for model in MODELS),
        ("evaluate", {}),
        ("forecast", {**FORECAST}),
    ],
    "large": [
        ("generate_data", {"steps": 10_000_000}),
        ("train", {**POLYNOMIAL, "n": 400}),
        ("train", {**LSTM, "t_l": 190}),
        *(("train", dict[str, object](model, steps=10_000_000)) for model in (HIDDEN, KERNEL, LINEAR, AUTO, S4)),
        ("forecast", {**FORECAST, "horizon": 400}),
        ("train", {**S4, "t_l": 330}),
        ("train", {**S4, "n": 400}),
        ("evaluate", {}),
        ("limit", {**S4, "n": 400}),
    ],
}


def measure_jobs(jobs: list[Job], interface: str, serve: bool) -> Iterator[Row]:
    """Run the jobs in order in an empty directory."""
    history = pd.DataFrame(simulate_dataset(Simulation(steps=2000, test_steps=200)).training.values).add_prefix("x")
    with enter_temporary_directory():
        np.savez("history.npz", values=history.to_records(index=False))
        for name, parameters in jobs:
            job = " ".join([name, *(f"{key}={value}" for key, value in parameters.items())])
            latest = {"run_id": get_latest_model().id} if name == "forecast" else {}  # several models fit the history
            row = {"job": job, "interface": interface} | measure_process(
                *INTERFACES[interface](name, parameters | latest)
            )
            yield row | (measure_serving(history) if serve and name == "train" else {})


def get_latest_model() -> ModelRun:
    """Return the run of the newest model in the working directory's store."""
    return next(list_model_runs(Store()))


def measure_serving(history: pd.DataFrame) -> Row:
    """Return the latency in milliseconds of the latest model, over HTTP and in process, by horizon."""
    run = get_latest_model()
    model = run.load_forecaster()
    history, port, latencies = history[list(model.channels)][-model.window :], find_free_port(), {}
    with start_process("mlflow", "models", "serve", "-m", f"runs:/{run.id}/model", "-p", port, port=port):

        def request_forecast(horizon: int) -> None:
            request = {"dataframe_split": history.to_dict("split", index=False), "params": {"horizon": horizon}}
            requests.post(f"http://127.0.0.1:{port}/invocations", json=request).raise_for_status()

        for horizon in (40, 400):
            latencies[f"served {horizon}"] = 1000 * measure_warm_seconds(functools.partial(request_forecast, horizon))
            latencies[f"direct {horizon}"] = 1000 * measure_warm_seconds(
                functools.partial(model.forecast, history, horizon)
            )
    return dict(latencies)


def measure_reports() -> Iterator[Row]:
    """Time `report` on a search over s = 1 to 8 as the store grows."""
    with enter_temporary_directory():
        search = INTERFACES["CLI"]("search", {**SMOKE, "model": "polynomial", "s": "1-8", "t_l_max": 4, "trials": 4})
        subprocess.run(list(map(str, search)), check=True, stdout=subprocess.DEVNULL)
        for count in (500, 5000):
            grow_to(count)
            yield {"job": f"report on {count} runs", "interface": "CLI", **measure_process("l96exp", "report")}


if __name__ == "__main__":
    arguments = sys.argv[1:]
    for size in [name for name in JOBS if name in arguments] or JOBS:
        interfaces = list(INTERFACES) if size == "smoke" or "everywhere" in arguments else ["CLI"]
        rows = [
            row
            for name in interfaces
            for row in measure_jobs(JOBS[size], name, serve=(size, name) == ("default", "CLI"))
        ]
        print_table(rows + (list(measure_reports()) if size == "large" else []))
