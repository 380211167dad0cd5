"""The ranking of a search's windows, as tables."""

import numpy as np
import pandas as pd

from l96exp.studies.plateau import WindowRecommendation, estimate_window_effects
from l96exp.studies.sweep import Sweep


def is_provisional(sweep: Sweep) -> bool:
    """Return whether the recommendation rests on too few fits."""
    return bool(sweep.describe_missing_fits())


def build_window_ranking(sweep: Sweep) -> pd.DataFrame:
    """Return `sweep.table()` with the columns on which the selection rests.

    `adjusted_objective` is the objective adjusted for seed effects, and `regret` its excess over the best window's.
    `is_eligible` marks the windows that have all their seeds and a fit that did not diverge. `plateau_regret` is the
    highest regret on the plateau.
    """
    table, plateau = sweep.table(), sweep.select_plateau()
    if plateau is None:
        return table.assign(
            adjusted_objective=table["objective"], regret=np.nan, is_eligible=False, plateau_regret=np.nan
        )
    objectives = sweep.compute_valid_objectives()
    effects = estimate_window_effects(objectives)
    best_objective = np.mean(list(objectives[plateau.best].values()))
    regrets = {window: effect - effects[plateau.best] for window, effect in effects.items()}
    required_seeds = min(sweep.settings.seeds, max(map(len, objectives.values())))
    return table.assign(
        adjusted_objective=(table["t_l"].map(regrets) + best_objective).fillna(table["objective"]),
        regret=table["t_l"].map(regrets),
        is_eligible=table["t_l"].isin(objectives) & (table["seeds"] >= required_seeds),
        plateau_regret=max(sweep.settings.tolerance, *(regrets[window] for window in plateau.plateau)),
    )


def build_window_rows(sweep: Sweep) -> list[dict[str, object]]:
    """Return a table row for each window, with the scores that ranked it and its outcome."""
    selected = sweep.recommend_window()
    return [
        {
            "t_l": row["t_l"],
            "seeds": row["seeds"],
            "adjusted objective": f"{row['adjusted_objective']:.3f}",
            "ranking error": row["ranking_error"] if sweep.settings.has_ranking_errors else None,
            "forecast error": None if sweep.settings.has_gains else row["forecast_error"],
            "gain": row["gain"] if sweep.settings.has_gains else None,
            "valid steps": row.get("valid_steps"),
            "outcome": "diverged" if row["diverged"] == 1 else _describe_outcome(row, selected) if selected else "",
        }
        for row in (build_window_ranking(sweep).to_dict("records") if sweep.in_range() else ())
    ]


def _describe_outcome(row: dict[str, float], selected: WindowRecommendation) -> str:
    roles = {"recommended": selected.recommended, "best": selected.best}
    comparison = ("as good" if row["regret"] <= row["plateau_regret"] else "worse") + (
        "" if row["is_eligible"] else " (few seeds)"
    )
    return " and ".join(role for role, window in roles.items() if window == row["t_l"]) or comparison
