"""The MLflow plugin for `sqlite:` URIs, declared in `pyproject.toml`.

It returns MLflow's own stores. If l96exp created the database and its directory has since been moved or copied, the
store reads the current artifact paths. MLflow imports this module during its own import, so the functions import
the modules that depend on MLflow.
"""

from pathlib import Path
from typing import Any


def tracking_store(store_uri: str, artifact_uri: str | None = None) -> Any:
    """Build the store of runs."""
    from l96exp.tracking import compat

    return _follow_relocation(compat.build_tracking_store(store_uri, artifact_uri))


def registry_store(store_uri: str) -> Any:
    """Build the store of registered models."""
    from l96exp.tracking import compat

    return _follow_relocation(compat.build_registry_store(store_uri))


def _follow_relocation(store: Any) -> Any:
    from l96exp.tracking import compat, relocation

    engine = compat.get_engine(store)
    if engine.url.database and compat.is_own_database(file := Path(engine.url.database).resolve()):
        relocation.follow_relocation(file, engine)
    return store
