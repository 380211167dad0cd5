"""Usage: python -m benchmarks.optimal_filter_law [CSV]

How the optimal filter's 50% window grows with the sparsity s, on which settings that depends, and a rule of thumb.
The measurements are read from CSV if it exists, and otherwise computed and written to it.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.harness import print_table
from l96exp.data.simulated import apply_system_defaults, estimate_climatology
from l96exp.experiments.limits import LimitExperiment, build_observation_models
from l96exp.parameters.groups import Simulation
from l96exp.reporting.laws import compare_laws

BASE, EVEN = "N = 40", "N = 42"
SPARSITIES = (2, 4, 6, 8)  # they divide N = 24, so the sites are evenly spaced
# The parameters that differ from Lorenz 96 with N = 24, F = 8, dt = 0.01 and 1% noise, and the sparsities.
CASES: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
    BASE: ({"n": 40}, (1, 2, 3, 4, 5, 6, 7, 8)),
    EVEN: ({"n": 42}, (3, 6, 7)),
    "N = 24": ({}, SPARSITIES),
    "noise 0.1%": ({"noise": 0.001}, SPARSITIES),
    "noise 5%": ({"noise": 0.05}, SPARSITIES),
    "dt = 0.03": ({"dt": 0.03}, SPARSITIES),
    "F = 6": ({"forcing": 6}, SPARSITIES),
    "F = 12": ({"forcing": 12}, SPARSITIES),
    "N = 30, F = 10, dt = 0.02, noise 2%": ({"n": 30, "forcing": 10, "dt": 0.02, "noise": 0.02}, (2, 3, 5, 6)),
    "Thomas's ring": ({"system": "thomas_ring"}, SPARSITIES),
}


def measure_case(name: str) -> list[dict[str, Any]]:
    """Return a row for each sparsity. `slope` is the case's least-squares b in t_l = 1 + b (s − 1)."""
    changes, sparsities = CASES[name]
    simulation = apply_system_defaults(Simulation(**{"n": 24, "noise": 0.01} | changes))
    observations = [build_observation_models(simulation.model_copy(update={"s": s}))[0] for s in sparsities]
    results = LimitExperiment.from_simulation(simulation).compute_limits(observations)
    curves = {
        s: result.curve for s, result in zip(sparsities, results) if result.curve and result.method == "linearized"
    }
    # All sparsities share their origins and their resamples, so each column is one bootstrap replicate.
    windows = np.array([curve.find_windows(curve.mean_curves[:, -1] / 2) for curve in curves.values()])
    slopes = np.linalg.lstsq(np.array([list(curves)]).T - 1, windows - 1)[0][0]
    case = {"case": name, "noise": simulation.noise, "decorrelation_steps": estimate_climatology(simulation)[1]}
    case |= dict(zip(("slope", "slope_low", "slope_high"), (slopes[0], *np.quantile(slopes[1:], [0.05, 0.95]))))
    return [case | {"s": s} | curve.summarize() for s, curve in curves.items()]


def print_laws(table: pd.DataFrame) -> None:
    """Print the competing laws for the base case, and each case's slope and best law."""
    lines = dict(list(table[table["s"] > 1].groupby("case", sort=False)))  # a window cannot be below 1
    print_table(compare_laws(lines[BASE]["s"].to_numpy(), lines[BASE]["optimal_t_l_50"].to_numpy()))
    rows = []
    for name, line in lines.items():
        s, log_windows = line["s"].to_numpy(), np.log(line["optimal_t_l_50"].to_numpy())
        slopes = line[["slope", "slope_low", "slope_high"]].iloc[0] / line["decorrelation_steps"].iloc[0]
        residuals = {
            "linear": log_windows
            - np.log(np.polyval(np.polyfit(s, np.exp(log_windows), 1, w=np.exp(-log_windows)), s)),
            "exponential": log_windows - np.polyval(np.polyfit(s, log_windows, 1), s),
        }
        errors = {f"{law} error": np.sqrt(np.mean(values**2)) for law, values in residuals.items()}
        rows.append({"case": name, **slopes, "power": np.polyfit(np.log(s - 1), log_windows, 1)[0], **errors})
    print_table(rows)


def print_spacing_effect(table: pd.DataFrame) -> None:
    """Print the windows at N = 40, where one gap is shorter, beside those at N = 42, where all gaps are s."""
    is_compared = table["case"].isin([BASE, EVEN]) & table["s"].isin(CASES[EVEN][1])
    columns = ["s", "case", "optimal_t_l_50", "optimal_t_l_50_low", "optimal_t_l_50_high"]
    print_table(table.loc[is_compared, columns].sort_values("s", kind="stable"))


def print_rule_errors(table: pd.DataFrame) -> None:
    """Print the relative errors of 1 + c (s − 1) decorrelation times, where c is fitted to the base case alone."""
    factor = (table["slope"] / table["decorrelation_steps"])[table["case"] == BASE].iloc[0]
    predictions = 1 + factor * (table["s"] - 1) * table["decorrelation_steps"]
    errors = (predictions / table["optimal_t_l_50"] - 1)[table["s"] > 1]
    print(f"c = {factor:.3f}")
    print_table(errors.groupby(table["case"], sort=False).agg(["min", "max"]).reset_index())


if __name__ == "__main__":
    threadpool_limits(1)
    path = Path(sys.argv[1] if sys.argv[1:] else "optimal_filter_law.csv")
    if not path.exists():
        pd.DataFrame([row for name in CASES for row in measure_case(name)]).to_csv(
            path, index=False, float_format="%.4g"
        )
    for print_part in (print_laws, print_spacing_effect, print_rule_errors):
        print_part(pd.read_csv(path))
