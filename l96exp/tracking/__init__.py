"""Runs, logged models and queries. This is the only package that imports MLflow."""

import os
import sys

IS_LOGGING_LEVEL_USER_SET = "MLFLOW_LOGGING_LEVEL" in os.environ
if "mlflow" not in sys.modules:  # otherwise MLflow is loading the plugin for another program, which keeps its logging
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
