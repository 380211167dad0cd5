"""Support for a SQLite store whose directory has been moved or copied.

MLflow records absolute artifact paths. After a move they are dangling; after a copy they point into the original, where
`mlflow gc` would delete files. Readers translate them in memory. Only a command that logs a run rewrites them.
"""

from pathlib import Path

import sqlalchemy

from l96exp.paths import ARTIFACT_DIRECTORY
from l96exp.tracking import compat


def find_path_replacements(database_file: Path) -> dict[str, str]:
    """Map each former artifact root of the store, as a path or URI prefix, to the root beside the database."""
    root, former_roots = database_file.parent / ARTIFACT_DIRECTORY, set()
    run_paths = [_parse_location(item) for item in compat.list_run_locations(database_file, f"{root}/")]
    for path in run_paths:  # each is <root>/<experiment>/<run>/artifacts
        is_candidate = path.is_absolute() and len(path.parts) > 4 and path.parents[2] not in former_roots
        if is_candidate and root.joinpath(*path.parts[-3:]).is_dir():
            former_roots.add(path.parents[2])
    # A store without artifacts offers no such evidence. If only the database file was moved, the paths are still valid.
    if (location := compat.read_created_location(database_file)) and (
        root.exists() or not any(map(Path.exists, run_paths))
    ):
        former_roots.add(_parse_location(location).parent)
    return {
        f"{prefix}/": f"{root}/"
        for former in former_roots
        if former != root and not (former.exists() and root.exists() and former.samefile(root))  # a link or a mount
        for prefix in (former, former.as_uri())
    }


def follow_relocation(database_file: Path, engine: sqlalchemy.Engine) -> dict[str, str]:
    """Make `engine` read the current artifact paths, and return the replacements that it applies."""
    compat.translate_paths(engine, replacements := find_path_replacements(database_file))
    return replacements


def _parse_location(location: str) -> Path:
    return Path.from_uri(location) if location.startswith("file:") else Path(location)
