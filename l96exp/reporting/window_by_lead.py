"""The window against the lead, from the fits that a search already has."""

import math
from collections.abc import Sequence

import pandas as pd

from l96exp.evaluation.objective import compute_error_term
from l96exp.studies.plateau import estimate_window_means, select_window
from l96exp.studies.sweep import FitRecord, Sweep

_COLUMNS = ["s", "lead", "recommended_t_l", "required_t_l", "best_t_l", "best_error", "baseline_error"]
_MIN_GAIN = 0.02  # a heuristic: with a smaller gain at a lead, or one below 1 / sqrt(rows), no window is given for it
_DESCRIBED_LEAD_COUNT = 3


def build_lead_table(sweeps: Sequence[Sweep]) -> pd.DataFrame:
    """Return a row for each sparsity and lead, on validation data, up to the scored leads or the longest valid time.

    `recommended_t_l` is the shortest tried window on the plateau of the error at that lead alone, and is missing if no
    window improves on `baseline_error`, that of the better baseline without history. `required_t_l` is the shortest
    whose mean valid time reaches the lead, and is missing if none does.
    """
    rows = []
    for sweep in sweeps:
        if not (fits := sweep.get_valid_fits()) or not all(fit.by_lead for fit in fits):
            continue
        max_lead = max(fits[0].metrics["forecast_leads"], *sweep.compute_valid_steps().values())
        for lead in sorted({int(lead) for fit in fits for lead in fit.by_lead["leads"] if lead <= max_lead}):
            keys = {"s": sweep.settings.s, "lead": lead, "required_t_l": sweep.find_required_window(lead)}
            rows.append(keys | _select_window_at_lead(sweep, fits, lead))
    windows = dict.fromkeys(["recommended_t_l", "required_t_l", "best_t_l"], float)
    return pd.DataFrame(rows, columns=_COLUMNS).astype(windows)


def describe_window_by_lead(sweep: Sweep) -> list[str]:
    """Return a sentence with the window at the first, the middle and the last lead that has one, if several do."""
    if len(table := build_lead_table([sweep]).dropna(subset="recommended_t_l")) < _DESCRIBED_LEAD_COUNT:
        return []
    rows = table.iloc[[0, len(table) // 2, -1]]
    *first, last = (f"{window:.0f} at lead {lead}" for lead, window in zip(rows["lead"], rows["recommended_t_l"]))
    return [f"For one lead alone, the window is {', '.join(first)} and {last}."]


def _select_window_at_lead(sweep: Sweep, fits: Sequence[FitRecord], lead: int) -> dict[str, float | None]:
    """Rank the fits that have an error at `lead`. The forecasts of the others were invalid long before it."""
    errors, baselines, terms = (dict[int, dict[int, float]]() for _ in range(3))
    row_count = fits[0].metrics["scored_rows"]
    for fit in (fit for fit in fits if lead in fit.by_lead["leads"]):
        error, baseline = (fit.by_lead[name][fit.by_lead["leads"].index(lead)] for name in ("model", "without_history"))
        term = compute_error_term(error, baseline, row_count)
        for table, value in ((errors, error), (baselines, baseline), (terms, term)):
            table.setdefault(fit.t_l, {})[fit.seed] = value
    selection = select_window(terms, 1, sweep.settings.tolerance)
    selected = sweep.recommend_window()
    selection = selected if selected and lead == sweep.settings.lead and selected.best in errors else selection
    error, baseline = (estimate_window_means(table)[selection.best] for table in (errors, baselines))
    has_gain = error < (1 - max(_MIN_GAIN, 1 / math.sqrt(row_count))) * baseline or selection is selected
    windows = {"recommended_t_l": selection.recommended, "best_t_l": selection.best} if has_gain and selected else {}
    return {"best_error": error, "baseline_error": baseline, **windows}
