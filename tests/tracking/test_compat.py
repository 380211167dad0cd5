"""The assumptions of `tracking/compat.py` about MLflow's internals. Review that module when one of these fails."""

import ast
import importlib
import inspect
import tomllib

import mlflow
import pytest
from conftest import PROJECT
from mlflow.store.model_registry.dbmodels import models as registry_models
from mlflow.store.tracking.dbmodels.models import Base
from packaging.requirements import Requirement
from packaging.version import Version

from l96exp.tracking import compat

# The modules in MLflow's API reference that the package may import.
DOCUMENTED_MODULES = {"mlflow", *(f"mlflow.{name}" for name in ("entities", "exceptions", "models", "pyfunc", "types"))}
DOCUMENTED_MODULES |= {"mlflow.types.schema"}
SIGNATURES = {
    "tracking._tracking_service.utils:_get_sqlalchemy_store": "store_uri artifact_uri",
    "tracking._model_registry.utils:_get_sqlalchemy_store": "store_uri",
    "tracking.context.registry:resolve_tags": "tags ignore",
    "store.db.utils:_all_tables_exist": "engine",
    "store.db.utils:_verify_schema": "engine",
    "store.model_registry.sqlalchemy_store:_all_tables_exist": "engine",
    "entities:RunInfo._copy_with_overrides": "self status end_time lifecycle_stage run_name",
    "projects.submitted_run:LocalSubmittedRun.__init__": "self run_id command_proc",
    "projects.submitted_run:LocalSubmittedRun.wait": "self",
}
SERVER_SIGNATURES = {
    "server.handlers:TrackingStoreRegistryWrapper._get_sqlalchemy_store": "store_uri artifact_uri",
    "server.handlers:ModelRegistryStoreRegistryWrapper._get_sqlalchemy_store": "store_uri",
}


def test_requirement_admits_only_installed_minor_version():
    dependencies = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = (item for item in map(Requirement, dependencies) if item.name == "mlflow")
    version = Version(mlflow.__version__)
    assert version in requirement.specifier
    assert f"{version.major}.{version.minor + 1}.0" not in requirement.specifier


@pytest.mark.parametrize(("path", "parameters"), (SIGNATURES | SERVER_SIGNATURES).items())
def test_internal_function_has_expected_parameters(path, parameters):
    module, _, name = path.partition(":")
    function = importlib.import_module(f"mlflow.{module}")
    for attribute in name.split("."):
        function = getattr(function, attribute)
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_path_columns_cover_every_column_with_an_artifact_location():
    assert registry_models.Base is Base
    found = {
        (table.name, column.name)
        for table in Base.metadata.tables.values()
        for column in table.columns
        if column.name in ("artifact_location", "artifact_uri", "storage_location")
    }
    assert found | {("model_versions", "source")} == set(compat.PATH_COLUMNS)
    assert Base.metadata.tables.keys() >= set(compat.USED_TABLES)


def test_generated_run_names_are_recognized():
    assert compat.is_generated_run_name(mlflow.utils.name_utils._generate_random_name())
    assert not compat.is_generated_run_name("my-try-2")


def test_only_compat_imports_undocumented_modules():
    imported = set()
    for path in (PROJECT / "l96exp").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "compat.py" else ():
            if isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    assert {name for name in imported if name.partition(".")[0] == "mlflow"} <= DOCUMENTED_MODULES
