"""The summary of the `limit` command."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from l96exp.experiments.limits import MAX_ENSEMBLE_LYAPUNOV_TIMES, MAX_RECOVERY_DECORRELATIONS
from l96exp.reporting.labels import format_count
from l96exp.reporting.summary import Summary, format_command
from l96exp.reporting.tables import format_cell

_LABELS = {
    "limit": "limit",
    "optimal_valid_time": "valid time",
    "optimal_t_l_50": "t_l for 50%",
    "optimal_t_l_80": "80%",
    "optimal_t_l_95": "95%",
    "required_t_l": "required t_l",
    "limit_duration": "limit × dt",
    "optimal_t_l_50_duration": "t_l for 50% × dt",
    "required_t_l_duration": "required t_l × dt",
}


def summarize_limits(
    system: str, table: pd.DataFrame, no_curve_reasons: Sequence[str], min_valid_steps: int | None, *, is_learned: bool
) -> Summary:
    """Return a summary that quotes the cases with the shortest and the longest limit, at the lowest noise.

    Args:
        system: The name of the system or of the data.
        table: The command's table.
        no_curve_reasons: For each of its rows, why it has no valid time, or an empty string.
        min_valid_steps: The command's parameter.
        is_learned: Whether the dynamics and the noise were estimated from data.
    """
    noise = table["noise"].min()
    rows = table[(table["noise"] == noise) | is_learned].sort_values("limit", kind="stable").to_dict("records")
    keys = ["s", *(name for name in ("pattern", "dt") if table[name].nunique() > 1)]
    quoted = {_format_case(row, keys): row for row in (rows[0], rows[-1])}
    limits = " and ".join(
        f"{format_count(row['limit'], 'sample') if np.isfinite(row['limit']) else 'not reached'} at {case}"
        for case, row in quoted.items()
    )
    sentences = [f"With noise of {noise:.3g} standard deviations, the information limit of {system} is {limits}."]
    sentences += [
        _describe_curve(case, row, min_valid_steps) for case, row in quoted.items() if row["optimal_valid_time"] >= 0
    ]
    remarks = [
        "Windows are in samples, and noise in standard deviations. The limit is the median over starts, with its "
        "range. The other brackets are 90% intervals. Percentages are of the valid time with unlimited history."
    ]
    if is_learned:
        remarks.append("The dynamics and the noise were learned from the data. The intervals omit their uncertainty.")
    if has_ensemble := (table["method"] == "ensemble").any():
        remarks.append(
            "method=ensemble: the dynamics are too nonlinear between two samples for the linearized filter. These are "
            "the results of an ensemble Kalman filter that knows the equations, and an optimal filter may do better."
        )
    if np.isinf(table["highest"]).any():
        bound = f" (for the ensemble filter, {MAX_ENSEMBLE_LYAPUNOV_TIMES} Lyapunov times)" if has_ensemble else ""
        remarks.append(f"inf: the state is not recovered in {MAX_RECOVERY_DECORRELATIONS} decorrelation times{bound}.")
    remarks += [f"Where the valid time is missing, {reason}." for reason in dict.fromkeys(no_curve_reasons) if reason]
    records = (
        table.fillna({"sites": ""}).rename(columns={"lowest": "limit_low", "highest": "limit_high"}).to_dict("records")
    )
    columns = [
        *keys,
        "dimension",
        "noise",
        *(["method"] if has_ensemble else []),
        *(["sites"] if "sites" in table else []),
    ]
    return Summary(
        " ".join(sentences),
        remarks,
        f"For the window that a model needs, give the same parameters to: {format_command('search')}",
        [
            {name: row[name] for name in columns}
            | {label: _format_estimate(row, name) for name, label in _LABELS.items() if name in row}
            for row in records
        ],
    )


def _format_case(row: Mapping[Any, Any], keys: Sequence[str]) -> str:
    return ", ".join(f"{name} = {row[name]}" for name in keys)


def _describe_curve(case: str, row: Mapping[Any, Any], min_valid_steps: int | None) -> str:
    subject = "the optimal filter" if row["method"] == "linearized" else "an ensemble Kalman filter"
    text = (
        f"At {case}, {subject} forecasts for {row['optimal_valid_time']:.1f} Lyapunov times "
        f"({format_count(round(row['optimal_valid_steps']), 'sample')}), and reaches half of that with "
        f"t_l = {row['optimal_t_l_50']:.0f}."
    )
    if min_valid_steps is None:
        return text
    if np.isnan(row["required_t_l"]):
        return f"{text} No window reaches min_valid_steps={min_valid_steps}."
    return f"{text} min_valid_steps={min_valid_steps} requires t_l = {row['required_t_l']:.0f}."


def _format_estimate(row: Mapping[Any, Any], name: str) -> str:
    value, low, high = (format_cell(row.get(name + suffix)) for suffix in ("", "_low", "_high"))
    return value if low == high else f"{value} [{low}, {high}]"
