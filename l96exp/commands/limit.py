"""The `limit` command: the information limit and the optimal filter's valid time by window, without training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from l96exp.commands.result import Figures, Result
from l96exp.commands.result_logging import log_result
from l96exp.config.builders import build_measured_source, build_simulation, open_store, reject_reader_options
from l96exp.config.command_parameters import Limit
from l96exp.data.sources import SimulationSource
from l96exp.experiments.learned_limits import compute_learned_limit
from l96exp.experiments.limit_result import LimitResult, build_limit_metrics
from l96exp.experiments.limits import LimitExperiment, build_observation_models, validate_state_size
from l96exp.parameters.dynamics import Dynamics
from l96exp.parameters.groups import Observation
from l96exp.reporting.experiment_figures import plot_limit, plot_optimal_valid_time
from l96exp.reporting.limit_summary import summarize_limits
from l96exp.reporting.progress import show_progress
from l96exp.systems.simulator import Simulator

if TYPE_CHECKING:
    from l96exp.tracking.runs import Run


class _Case(NamedTuple):
    """One combination of the listed parameters, with a result for each noise level."""

    parameters: dict[str, Any]
    results: list[LimitResult]


def run(requests: list[Limit]) -> Result:
    """Compute every combination of the listed parameters, and log them as one run."""
    min_valid_steps, is_learned = requests[0].min_valid_steps, requests[0].data is not None
    name, cases = (_compute_measured_cases if is_learned else _compute_simulated_cases)(requests)
    table, curves = _build_tables(cases, min_valid_steps)
    metrics = [build_limit_metrics(case.results, min_valid_steps) for case in cases]
    values = pd.DataFrame([case.parameters for case in cases])

    def log_metrics_by_sparsity(tracking_run: Run) -> None:
        if len(values.drop(columns=["s", "noise"] if is_learned else "s").drop_duplicates()) == 1:
            for case, case_metrics in zip(cases, metrics):
                tracking_run.log_metrics(case_metrics, step=case.parameters["s"])

    def plot_figures() -> dict[str, Any]:
        return {"limit": plot_limit(table)} | ({"valid_time": plot_optimal_valid_time(curves)} if len(curves) else {})

    dimensions = [len(case.results[0].observation.indices) for case in cases]
    logged = values.assign(dimension=dimensions, min_valid_steps=min_valid_steps)
    parameters = {key: ",".join(map(str, column.unique())) for key, column in logged.dropna(axis=1).items()}
    run_name = f"limit {name}" + "".join(f" {key}={parameters[key]}" for key in ("s", "pattern", "dt", "noise"))
    reasons = [result.no_curve_reason for case in cases for result in case.results]
    summary = summarize_limits(name, table, reasons, min_valid_steps, is_learned=is_learned)
    arrays = {str(key): column.to_numpy() for key, column in curves.items()}
    result = Result(None, metrics[0] if len(cases) == 1 else {}, table, arrays=arrays, figures=Figures(plot_figures))
    tables, store = {"limit": table} | ({"valid_time": curves} if len(curves) else {}), open_store(requests[0])
    return log_result(result, lambda _: summary, store, "limit", run_name, parameters, tables, log_metrics_by_sparsity)


def _compute_simulated_cases(requests: Sequence[Limit]) -> tuple[str, list[_Case]]:
    """The system's name and the cases. Those with one `dt` share their trajectories."""
    reject_reader_options(requests[0])
    simulations = [build_simulation(request) for request in requests]
    validate_state_size(Simulator.from_parameters(simulations[0]))
    observations = [build_observation_models(simulation) for simulation in simulations]
    open_store(requests[0])  # an unusable store fails before the computation
    cases = [_Case(simulation.get_values(Dynamics, Observation), []) for simulation in simulations]
    with show_progress() as progress:
        intervals = list(dict.fromkeys(simulation.dt for simulation in simulations))
        for dt in progress.track(intervals, description="sampling intervals"):
            indices, models = zip(
                *(
                    (index, model)
                    for index, item in enumerate(simulations)
                    if item.dt == dt
                    for model in observations[index]
                )
            )
            experiment = LimitExperiment.from_simulation(simulations[indices[0]])
            for index, result in zip(indices, experiment.compute_limits(models)):
                cases[index].results.append(result)
    return SimulationSource(simulations[0]).name, cases


def _compute_measured_cases(requests: Sequence[Limit]) -> tuple[str, list[_Case]]:
    """The data's name and the cases, each from its own fit. `noise` is the fit's estimate."""
    sources, cases = [build_measured_source(request) for request in requests], []
    open_store(requests[0])
    with show_progress() as progress:
        for source, request in progress.track(list(zip(sources, requests)), description="learning the dynamics"):
            result = compute_learned_limit(dataset := source.load_dataset(), seed=request.data_seed)
            estimates = {"dt": dataset.dt, "noise": result.observation.noise_level}
            cases.append(_Case(source.parameters | estimates, [result]))
    return sources[0].name, cases


def _build_tables(cases: Sequence[_Case], min_valid_steps: int | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table with a row for each case and noise level, and one with a row for each window too."""
    rows, curves = [], []
    for parameters, results in cases:
        for result in results:
            sites = result.observation.indices
            keys = {name: parameters[name] for name in ("pattern", "dt", "s")}
            keys |= {"dimension": len(sites), "noise": result.observation.noise_level}
            lowest, median, highest = result.limits
            row = keys | {"limit": median, "lowest": lowest, "highest": highest, "method": result.method}
            row |= result.curve.summarize(min_valid_steps) if result.curve else {}
            rows.append(row | ({"sites": ",".join(map(str, sites))} if keys["pattern"] == "optimal" else {}))
            if result.curve:
                frame = result.curve.to_frame()
                curves.append(pd.DataFrame(keys, index=frame.index).join(frame))
    table = pd.DataFrame(rows)
    curve_table = pd.concat(curves, ignore_index=True) if curves else pd.DataFrame()
    windows = ["optimal_t_l_50", "optimal_t_l_80", "optimal_t_l_95"] + ["required_t_l"] * bool(min_valid_steps)
    table = table.assign(
        **{name: np.nan for name in ("optimal_valid_time", "optimal_valid_steps", *windows) if name not in table}
    )
    if table["dt"].nunique() > 1:
        table = table.assign(**{f"{name}_duration": table[name] * table["dt"] for name in ("limit", *windows)})
        if curves:
            curve_table["t_l_duration"] = curve_table["t_l"] * curve_table["dt"]
    return table, curve_table
