"""The `generate_data` command."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from l96exp.commands.result import Figures, Result
from l96exp.commands.result_logging import log_result
from l96exp.config.builders import build_simulation, open_store
from l96exp.config.command_parameters import GenerateData
from l96exp.data.sources import SimulationSource
from l96exp.parallel import submit_to_thread
from l96exp.parameters.dynamics import Dynamics
from l96exp.parameters.groups import Trajectories
from l96exp.reporting.labels import format_count
from l96exp.reporting.model_figures import plot_attractor
from l96exp.reporting.summary import Summary, format_command

if TYPE_CHECKING:
    from l96exp.tracking.runs import Run

_CHUNK_VALUES = 100_000  # `np.std` would copy the whole trajectory


def run(request: GenerateData) -> Result:
    """Simulate every variable and log the dataset, which `train` and `search` can then use as `data_run`."""
    store, source = open_store(request), SimulationSource(simulation := build_simulation(request))
    dataset = source.load_dataset()
    digest, train = submit_to_thread(dataset.compute_digest), dataset.training.values
    mean, chunks = train.mean(axis=0), np.array_split(train, train.size // _CHUNK_VALUES + 1)
    variance = np.sum([np.square(chunk - mean).sum(axis=0) for chunk in chunks], axis=0) / len(train)
    metrics = {
        "mean": mean.mean(),
        "std": np.sqrt(np.mean(variance) + mean.var()),
        "min": train.min(),
        "max": train.max(),
    }
    metrics |= {"decorrelation_steps": dataset.decorrelation_steps, "lyapunov_exponent": dataset.lyapunov}
    metrics = {name: float(value) for name, value in metrics.items() if value is not None}
    values = simulation.get_values(Dynamics, Trajectories)

    def log_data(tracked: Run) -> None:
        from l96exp.tracking.datasets import log_dataset, log_input

        tracked.log_settings(values)
        tracked.log_metrics(metrics)
        log_dataset(tracked, dataset)
        log_input(tracked, dataset, digest.result(), "generated")

    table = pd.DataFrame({"variable": dataset.channels, "mean": mean, "std": np.sqrt(variance)})
    arrays = {"train": train, "validation": dataset.validation.values.copy(), "test": dataset.test.values.copy()}
    summary_rows = [{"statistic": name, "value": value} for name, value in metrics.items()]
    figures = Figures(lambda: {"phase_3d": plot_attractor(dataset)})
    result = Result(None, metrics, table, arrays=arrays, figures=figures)
    headline = (
        f"Simulated {format_count(len(train), 'training sample')} of {source.name}, with "
        f"{format_count(dataset.dimension, 'variable')}. Its decorrelation time is "
        f"{format_count(dataset.decorrelation_steps, 'sample')}"
        + (
            f", and its Lyapunov time {format_count(1 / (dataset.lyapunov * dataset.dt), 'sample')}."
            if dataset.lyapunov
            else "."
        )
    )

    def build_summary(run_id: str | None) -> Summary:
        return Summary(
            headline, (), f"To use it: {format_command('train', data_run=run_id)}" if run_id else "", summary_rows
        )

    name = f"data {source.name} n={simulation.n} steps={simulation.steps} data_seed={simulation.data_seed}"
    parameters = values | {"dimension": dataset.dimension, "preset": request.preset}
    return log_result(result, build_summary, store, "data", name, parameters, {"per_variable": table}, log_data)
