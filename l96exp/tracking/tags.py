"""The names of run tags. They are stored, so they must never change."""

FORMAT_TAG, FORMAT = "l96exp.format", 2  # the version of a run's contents
OWNER_TAG = "l96exp.owner"  # the process that writes the run
SETTINGS_TAG = "l96exp.settings"  # JSON: the typed parameters
IDENTITY_TAG = "l96exp.identity"  # JSON: the settings that the fits of a search share
LABELS_TAG = "l96exp.subject"  # JSON: `ReportLabels`
BLOCKS_TAG = "l96exp.blocks"  # JSON: `FitRecord.blocks`
BY_LEAD_TAG = "l96exp.by_lead"  # optional JSON: `FitRecord.by_lead`
TUNED_TAG = "l96exp.tuned"  # JSON: `FitRecord.tuned`
LAG_ONE_TEST_TAG = "l96exp.lag_one_test"  # optional: `Sweep.lag_one_test`
MODEL_FILE_TAG = "l96exp.weights"  # the artifact with the evaluated model
MODEL_RUN_TAG = "recommended_run"  # the run that tested a search's recommended fit
DESCRIPTION_DIGEST_TAG = "l96exp.description_digest"  # detects edits of the description in the UI

# MLflow's documented system tags.
PARENT_TAG = "mlflow.parentRunId"
NAME_TAG = "mlflow.runName"
DESCRIPTION_TAG = "mlflow.note.content"
ENTRY_POINT_TAG = "mlflow.project.entryPoint"
