"""Conversion of stored runs to the current format. `Store` applies it, in memory, to every run that it reads."""

import json
from dataclasses import asdict

from mlflow import MlflowClient
from mlflow.entities import Run as RunRecord

from l96exp.errors import UserError
from l96exp.reporting.labels import ReportLabels, format_data_name
from l96exp.tracking.tags import BLOCKS_TAG, FORMAT, FORMAT_TAG, LABELS_TAG, MODEL_FILE_TAG, PARENT_TAG, TUNED_TAG


def has_later_format(run: RunRecord) -> bool:
    """Return whether a later version of l96exp wrote the run."""
    version = run.data.tags.get(FORMAT_TAG, "0")
    return not version.isdecimal() or int(version) > FORMAT


def migrate_run(run: RunRecord, client: MlflowClient) -> RunRecord:
    """Add the tags that a run of format 1 lacks, and return the run.

    Raises:
        UserError: If the run has a later format.
    """
    tags = run.data.tags
    if has_later_format(run):
        raise UserError(
            f"Run {run.info.run_id} is from a later l96exp: it has format {tags[FORMAT_TAG]}, and this "
            f"version reads up to {FORMAT}. Upgrade l96exp."
        )
    if tags.get(FORMAT_TAG) != "1":
        return run
    if tags.get("kind") in ("train", "trial"):
        tags |= {BLOCKS_TAG: "{}", TUNED_TAG: "{}"}
        if run.info.status == "FINISHED" and "parameters" in run.data.metrics:  # only a fitted model logged its size
            tags[MODEL_FILE_TAG] = "forecaster.npz"
    elif tags.get("kind") == "sparsity":  # only its child runs name the data
        children = client.search_runs(
            [run.info.experiment_id], f"tags.`{PARENT_TAG}` = '{run.info.run_id}'", max_results=1
        )
        parameters = children[0].data.params if children else {}
        is_simulated = "system" in parameters and "data" not in parameters
        name = parameters["system"] if is_simulated else format_data_name(parameters.get("data", "the data"))
        tags[LABELS_TAG] = json.dumps(asdict(ReportLabels(name, run.data.params.get("model", ""), is_simulated)))
    return run
