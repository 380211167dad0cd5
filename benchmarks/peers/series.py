"""Our default model and the peers on the tasks of `benchmarks.series`, with a row for each figure and contender.

Rows that the table already holds are kept, so an interrupted run continues. To run a contender again on a group of
tasks, delete all its rows for that group. `seconds` and `tuning_seconds` are processor time, for dysts summed over the
systems. A rollout that diverges has no histogram difference, and so no row for it.
"""

import argparse
import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks import series
from benchmarks.harness import print_table
from benchmarks.peers.forecasters import BenchmarkConfig, DefaultForecaster, PeerForecaster

DEFAULT_MODEL = "l96exp"
PEERS = ("analogue", "simplex", "s_map", "echo_state", "mstl", "chronos_bolt")
GROUPS = {
    "dysts_test": BenchmarkConfig(budget_seconds=1, system_stride=6),
    "simulations": BenchmarkConfig(budget_seconds=5, starts=20, is_scored_by_valid_time=True),
    "laser": BenchmarkConfig(budget_seconds=4, is_scored_by_valid_time=True),
    "electricity": BenchmarkConfig(budget_seconds=4, starts=100),
    "transformer": BenchmarkConfig(budget_seconds=4, starts=40),
    "weather": BenchmarkConfig(budget_seconds=3, starts=40),
    "coupled_maps": BenchmarkConfig(budget_seconds=2),
}
SEASONAL = ("electricity", "transformer", "weather")
COLUMNS = ["group", "task", "subset", "contender", "score", "seconds", "tuning_seconds", "trials"]


def iterate_scores(group: str, forecaster: DefaultForecaster, directory: Path) -> Iterator[dict[str, object]]:
    """Yield the group's scores with their costs. Further scores of the same forecasts have no cost."""
    tasks = series.ROWS[group]
    if forecaster.config.system_stride > 1:
        tasks = functools.partial(tasks, every=forecaster.config.system_stride)  # type: ignore[call-arg]
    task_name, start_time = "", forecaster.get_processor_time()
    with forecaster.patch_tasks():
        for label, value in tasks(directory):
            task_name = task_name if label.startswith(" ") else label.partition(":")[0]
            row: dict[str, object] = {"task": f"{task_name}: {label.strip()}" if label.startswith(" ") else label}
            if (seconds := forecaster.get_processor_time() - start_time) > 0.01:
                row["seconds"] = seconds
            if tuned_peers := forecaster.tuned_peers:
                row["tuning_seconds"] = sum(peer.tuning_seconds for peer in tuned_peers)
                row["trials"] = sum(peer.trials for peer in tuned_peers)
            if "processor seconds" not in label and not np.isnan(value):
                yield row | {"score": float(value)}
            start_time, forecaster.tuned_peers = forecaster.get_processor_time(), []


def main() -> None:
    """Fill the table, saving it after each group and forecaster."""
    parser = argparse.ArgumentParser("python -m benchmarks.peers.series", description=__doc__)
    parser.add_argument("directory", type=Path, help="the published data files")
    parser.add_argument("table", type=Path, help="the CSV to fill")
    parser.add_argument("--contenders", nargs="+", choices=(DEFAULT_MODEL, *PEERS), default=(DEFAULT_MODEL, *PEERS))
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--whole", action="store_true", help="all systems and starts, in place of the subsets")
    parser.add_argument("--budget_factor", type=float, default=1, help="a factor on the peers' tuning time")
    arguments = parser.parse_args()
    rows = pd.read_csv(arguments.table).to_dict("records") if arguments.table.exists() else []
    for group in arguments.groups:
        config = replace(GROUPS[group], budget_seconds=GROUPS[group].budget_seconds * arguments.budget_factor)
        config = replace(config, starts=None, system_stride=1) if arguments.whole else config
        for name in arguments.contenders:
            key = {"group": group, "subset": config.subset, "contender": name}
            if any(key.items() <= row.items() for row in rows) or (name == "mstl" and group not in SEASONAL):
                continue
            forecaster = (
                DefaultForecaster(config)
                if name == DEFAULT_MODEL
                else PeerForecaster(config, name, arguments.directory)
            )
            with threadpool_limits(1):
                new_rows = [key | row for row in iterate_scores(group, forecaster, arguments.directory)]
            print_table(new_rows)
            rows += new_rows
            table = pd.DataFrame(rows, columns=COLUMNS).sort_values(["group", "task", "subset", "score"])
            table.to_csv(arguments.table, index=False, float_format="%.5g")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
