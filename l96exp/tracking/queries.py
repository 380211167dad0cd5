"""Reading searches from the tracking store. Runs nest as search, sparsity, and trial or train."""

import io
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import pandas as pd
from mlflow.entities import Run as RunRecord

from l96exp.errors import UserError
from l96exp.evaluation.result import HISTOGRAM_FILE
from l96exp.models.base import Curves
from l96exp.studies.significance import Verdict
from l96exp.studies.sweep import FitRecord, StudyResult, Sweep, SweepSettings
from l96exp.tracking.runs import HEADLINE_PREFIX
from l96exp.tracking.store import Store
from l96exp.tracking.tags import (
    BLOCKS_TAG,
    BY_LEAD_TAG,
    IDENTITY_TAG,
    LAG_ONE_TEST_TAG,
    MODEL_RUN_TAG,
    PARENT_TAG,
    SETTINGS_TAG,
    TUNED_TAG,
)

TEST_OBJECTIVE = "test_objective"  # the logged name of the objective on test data
CHARTED_METRICS = ("objective", "forecast_error")  # a trial also logs these as `val_<name>`, as `train` does
_MAX_LISTED_STUDIES = 20  # bounds the length of an error message


def read_studies(store: Store, name: str | None) -> list[StudyResult]:
    """Return every study: first the one with this name or family, and otherwise the most recently updated.

    Raises:
        UserError: If the store has no such study.
    """
    searches = sorted(store.search_runs({"kind": "search"}, None, everywhere=True), key=_get_end_time, reverse=True)
    matches = [run for run in searches if name in (None, run.data.tags["study"], run.data.tags["family"])]
    if searches and not matches:
        names = ", ".join(run.data.tags["study"] for run in searches[:_MAX_LISTED_STUDIES])
        raise UserError(f"The store has no study {name!r}. Set study to one of: {names}.")
    searches.sort(key=lambda run: (run.data.tags["study"] != name, run not in matches))
    children = defaultdict(list)
    for kind, status in (("sparsity", None), ("trial", "FINISHED"), ("train", "FINISHED")):
        for run in store.search_runs({"kind": kind}, status, everywhere=True):
            children[run.data.tags.get(PARENT_TAG)].append(run)
    studies = []
    for search in searches:
        if runs := list(_index_by_sparsity(children[search.info.run_id]).values()):
            sweeps = [_build_sweep(store, run, children[run.info.run_id]) for run in runs]
            is_finished = search.info.status in ("FINISHED", "FAILED") and all(map(_has_ended, runs, sweeps))
            studies.append(
                StudyResult(search.data.tags["study"], store.read_json(runs[0], IDENTITY_TAG), sweeps, is_finished)
            )
        elif name and not studies:
            break
    if not studies:
        raise UserError("The store holds no search with results. Run one first: mlflow run . -e search -P s=1-8")
    return studies


def find_newest_run(store: Store, tags: Mapping[str, str], status: str | None = None) -> RunRecord | None:
    """Return the newest run with these tags and this status, in any experiment."""
    return next(store.search_runs(tags, status, everywhere=True), None)


def find_sparsity_runs(store: Store, study: str) -> dict[int, RunRecord]:
    """Return the run of each sparsity of a stored study."""
    search = find_newest_run(store, {"kind": "search", "study": study})
    assert search
    return _index_by_sparsity(store.search_runs({PARENT_TAG: search.info.run_id}, None, everywhere=True))


def read_sweep(store: Store, sparsity_run: RunRecord) -> Sweep:
    """Return the fits under a sparsity's run."""
    children = store.search_runs({PARENT_TAG: sparsity_run.info.run_id}, everywhere=True)
    return _build_sweep(store, sparsity_run, list(children))


def read_tables(store: Store, run_id: str, paths: Collection[str]) -> dict[str, pd.DataFrame]:
    """Return those of the CSV artifacts `paths` that the run has."""
    stored_paths = (file.path for file in store.client.list_artifacts(run_id, "tables"))
    return {path: _read_table(store, run_id, path) for path in stored_paths if path in paths}


def get_test_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the test scores among the logged metrics of a `train` run, under their names in `Scores`."""
    return {
        "objective" if name == TEST_OBJECTIVE else name: value
        for name, value in metrics.items()
        if not name.startswith(("val_", "system/", HEADLINE_PREFIX))
    }


def read_curves(store: Store, run_id: str) -> Curves:
    """Return a run's loss curves."""
    return {
        name: sorted((point.step, point.value) for point in store.client.get_metric_history(run_id, name))
        for name in store.get_run(run_id).data.metrics
        if name.endswith("_loss")
    }


def read_fit_record(store: Store, run: RunRecord) -> FitRecord:
    """Return the fit that a trial's run records."""
    duplicates = {f"val_{name}" for name in CHARTED_METRICS}
    metrics = {name: value for name, value in run.data.metrics.items() if name not in duplicates}
    blocks, tuned = store.read_json(run, BLOCKS_TAG), store.read_json(run, TUNED_TAG)
    by_lead = store.read_json(run, BY_LEAD_TAG) if BY_LEAD_TAG in run.data.tags else {}
    window, seed = int(run.data.params["t_l"]), int(run.data.params["seed"])
    return FitRecord(window, seed, metrics, run.info.run_id, blocks, tuned, by_lead)


def _index_by_sparsity(newest_first: Iterable[RunRecord]) -> dict[int, RunRecord]:
    """Return the newest run of each sparsity, among those with the newest identity."""
    runs = [run for run in newest_first if run.data.tags.get("kind") == "sparsity" and "dimension" in run.data.params]
    # A name can be reused with other settings after Optuna's database has been deleted.
    runs = [run for run in runs if run.data.tags[IDENTITY_TAG] == runs[0].data.tags[IDENTITY_TAG]]
    return dict(sorted({int(run.data.params["s"]): run for run in reversed(runs)}.items()))


def _read_table(store: Store, run_id: str, path: str) -> pd.DataFrame:
    """Read a CSV artifact. Only empty cells are missing values, because a channel may be named `NA`."""
    return pd.read_csv(io.BytesIO(store.read_artifact(run_id, path)), keep_default_na=False, na_values=[""])


def _has_ended(run: RunRecord, sweep: Sweep) -> bool:
    """Return whether a sparsity's run has its result. If that is that every fit diverged, its status is FAILED."""
    has_only_diverged_fits = bool(sweep.in_range()) and not sweep.get_valid_fits()
    return run.info.status == "FINISHED" or (run.info.status == "FAILED" and has_only_diverged_fits)


def _get_end_time(run: RunRecord) -> float:
    return math.inf if run.info.status == "RUNNING" else run.info.end_time


def _build_sweep(store: Store, run: RunRecord, children: Collection[RunRecord]) -> Sweep:
    stored, tags = store.read_json(run, SETTINGS_TAG), run.data.tags
    sweep = Sweep(
        SweepSettings.model_validate({name: stored[name] for name in stored.keys() & SweepSettings.model_fields}),
        int(run.data.params["dimension"]),
        [read_fit_record(store, child) for child in children if child.data.tags.get("kind") == "trial"],
        lag_one_test=Verdict(tags[LAG_ONE_TEST_TAG]) if LAG_ONE_TEST_TAG in tags else None,
    )
    sweep.set_limits(run.data.metrics)
    test_run = next((child for child in children if child.info.run_id == tags.get(MODEL_RUN_TAG)), None)
    if test_run and (plateau := sweep.select_plateau()) and int(test_run.data.params["t_l"]) == plateau.recommended:
        sweep.test = get_test_metrics(test_run.data.metrics)
        if "floor_hist_diff_mean" in sweep.test and not sweep.test["diverged"]:
            sweep.histogram = _read_table(store, test_run.info.run_id, HISTOGRAM_FILE)
    return sweep
