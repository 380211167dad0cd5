"""The tables behind a study's figures."""

from collections.abc import Collection, Sequence

import pandas as pd

from l96exp.evaluation import published
from l96exp.evaluation.objective import FORECAST, Objective
from l96exp.reporting.window_choice import build_window_ranking, is_provisional
from l96exp.studies.sweep import StudyResult

_SENSITIVITY_TOLERANCES = (0.02, 0.05, 0.15)  # the default, and about a third and three times that
_MAX_LABEL_LENGTH = 45  # characters; two such legend entries fit the width of a figure


def thesis_table(study: StudyResult | None = None) -> pd.DataFrame:
    """Return the thesis's results by `s`. For a study, they are those at its sparsities, if its system is the same."""
    table = pd.DataFrame.from_dict(published.BY_SPARSITY, orient="index").rename_axis("s").reset_index()
    table["dimension"] = -(-published.RING_SIZE // table["s"])
    if study is None:
        return table
    return table[table["s"].isin(study.curve()["s"]) & published.matches_thesis_system(study.identity)]


def build_thesis_windows_table(study: StudyResult) -> pd.DataFrame:
    """Return the thesis's results by window at s = 1, or no rows if the study is not comparable."""
    table = pd.DataFrame.from_dict(published.BY_WINDOW, orient="index").rename_axis("t_l").reset_index()
    return table if published.matches_thesis_test(study.identity) and study.sweeps[0].settings.s == 1 else table[:0]


def answers_table(
    study: StudyResult, objective: Objective | None = None, tolerance: float | None = None
) -> pd.DataFrame:
    """Return `study.curve`, with the 90% interval of each window and whether it is provisional."""
    rows = [
        sweep.compute_interval(objective, tolerance) | {"provisional": is_provisional(sweep)}
        for sweep in study.sweeps
        if sweep.recommend_window(objective, tolerance)
    ]
    columns = ["recommended_t_l_low", "recommended_t_l_high", "provisional"]
    return study.curve(objective, tolerance).join(pd.DataFrame(rows, columns=columns))


def build_curve_table(study: StudyResult) -> pd.DataFrame:
    """Return `answers_table` with the other series of the curve's figure: the thesis's windows and the limits."""
    table = answers_table(study)
    if len(thesis := thesis_table(study)):
        table["thesis_t_l"] = table["s"].map(thesis.set_index("s")["t_l"])
    for noise, limits in limit_table(study).groupby("noise"):
        table[f"limit_t_l_noise_{noise:g}"] = table["s"].map(limits.set_index("s")["limit"])
    return table


def build_results_table(study: StudyResult) -> pd.DataFrame:
    """Return `answers_table` with the test metrics of each recommended model."""
    scores = pd.DataFrame(
        [{"s": sweep.settings.s, **sweep.test, **sweep.compute_valid_time_metrics()} for sweep in study.sweeps]
    )
    return answers_table(study).merge(scores.drop(columns=[name for name in scores if name.endswith("_loss")]), on="s")


def limit_table(study: StudyResult) -> pd.DataFrame:
    """Return the information limit at each sparsity and noise level."""
    rows = [
        (sweep.settings.s, sweep.dimension, noise, *row) for sweep in study.sweeps for noise, row in sweep.limit.items()
    ]
    return pd.DataFrame(rows, columns=["s", "dimension", "noise", "lowest", "limit", "highest"])


def sensitivity_table(study: StudyResult) -> pd.DataFrame:
    """Return the curve under other objectives and tolerances, ranked again from the same fits."""
    objective = study.sweeps[0].settings.objective
    curves = {"all terms": answers_table(study)}
    if any("floor_acf_error" in trial.metrics for sweep in study.sweeps for trial in sweep.trials):
        curves["forecast term alone"] = answers_table(study, objective.select_terms([FORECAST]))
        curves["long-run terms alone"] = answers_table(study, objective.select_terms(list(objective.metric_names)))
    curves |= {
        f"tolerance {tolerance:g}": answers_table(study, None, tolerance) for tolerance in _SENSITIVITY_TOLERANCES
    }
    return pd.concat(curves, names=["ranked by"]).reset_index(level=0).reset_index(drop=True)


def windows_table(study: StudyResult) -> pd.DataFrame:
    """Return one row per sparsity and window tried."""
    tables = {sweep.settings.s: build_window_ranking(sweep) for sweep in study.sweeps if sweep.in_range()}
    return pd.concat(tables, names=["s"]).reset_index(level=0).reset_index(drop=True)


def build_comparison_table(studies: Sequence[StudyResult]) -> pd.DataFrame:
    """Return the results of all studies, each labeled by the parameters in which it differs."""
    tables = [
        build_results_table(study).assign(study=study.name, label=label)
        for study, label in zip(studies, build_study_labels(studies))
    ]
    table = pd.concat(tables, ignore_index=True)
    return table[["study", "label", *table.columns.drop(["study", "label"])]]


def build_study_labels(studies: Sequence[StudyResult], ignored: Collection[str] = ()) -> list[str]:
    """Return a short label per study: its model, and its differences from the first study of that model."""
    labels: list[str] = []
    for study in studies:
        identity = study.identity
        first_identity = next(other.identity for other in studies if other.identity["model"] == identity["model"])
        differing = [key for key in identity if key not in ignored and identity[key] != first_identity.get(key)]
        # Another system changes many parameters, which would make the label too long.
        details = ", ".join(f"{key}={identity[key]}" for key in (["system"] if "system" in differing else differing))
        model = str(identity["model"]).partition(" in content")[0]
        label = f"{model}, {details}" if details else model
        is_unsuitable = len(label) > _MAX_LABEL_LENGTH or "data" in differing or (label in labels and not ignored)
        labels.append(study.name if is_unsuitable else label)
    return labels
