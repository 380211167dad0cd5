"""Writing output files without overwriting or deleting a user's file.

Only a *generated* file, one that l96exp wrote and that is unmodified, is replaced or deleted. Each output directory has
a hidden manifest of file names and digests, which needs no tracking store and moves with the directory.
"""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from l96exp.errors import UserError
from l96exp.paths import resolve_path

MANIFEST_NAME = ".l96exp-outputs"


class _ManifestEntry(NamedTuple):
    """One line of a manifest. `is_directory_output` marks the files that `write_directory` replaces together."""

    name: str
    digest: str
    is_directory_output: bool


def validate_output_path(
    path: str,
    parameter: str,
    suffix: str,
    sibling_suffixes: tuple[str, ...] = (),
    input_paths: Iterable[str | None] = (),
) -> Path:
    """Resolve an output path, and check that writing to it destroys no user file.

    Args:
        path: The path as the user gave it.
        parameter: The parameter that holds `path`, for error messages.
        suffix: The required suffix.
        sibling_suffixes: The suffixes of sibling files with the same stem, such as a chart.
        input_paths: Input files, which are protected even if l96exp generated them.

    Raises:
        UserError: The path has another suffix, is not writable, or holds a user's file.
    """
    expanded_path = Path(path).expanduser()
    target = (
        resolve_path(str(expanded_path.parent)) / expanded_path.name
    )  # a symbolic link in the last component is not followed
    if target.suffix.lower() != suffix or target.is_dir():
        raise UserError(f"{parameter} must name a {suffix} file; got {path!r}.")
    inputs = [resolve_path(source) for source in input_paths if source]
    for file in (target, *map(target.with_suffix, sibling_suffixes)):
        if file.exists() and any(source.exists() and file.samefile(source) for source in inputs):
            raise UserError(f"{parameter}={path} would overwrite the data. Choose another name.")
        _require_writable(file, parameter)
    return target


def write_file(path: Path, content: bytes, *, is_directory_output: bool = False) -> None:
    """Atomically create a file or replace a generated one. After a failure the previous file remains."""
    _require_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".l96exp-{uuid.uuid4().hex}.part")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        # Record before renaming, so that the file is recognized after a kill. Appending is safe across processes.
        with path.with_name(MANIFEST_NAME).open("a", encoding="ascii") as manifest:
            manifest.write(
                "\n" + json.dumps(_ManifestEntry(path.name, hashlib.sha256(content).hexdigest(), is_directory_output))
            )
        _require_writable(path)  # a file may have been created during the write
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_directory(directory: Path, files: Mapping[str, bytes], parameter: str = "out") -> None:
    """Write a set of files, such as a report, and delete the generated files left from the previous set."""
    for name in files:
        _require_writable(directory / name, parameter)
    directory.mkdir(parents=True, exist_ok=True)
    for path in list(directory.iterdir()):
        if path.name not in files and (entry := _find_manifest_entry(path)) and entry.is_directory_output:
            path.unlink()
    for name, content in files.items():
        write_file(directory / name, content, is_directory_output=True)


def _require_writable(path: Path, parameter: str | None = None) -> None:
    hint = f"set {parameter} to another name" if parameter else "write elsewhere"
    if os.path.lexists(path) and not _find_manifest_entry(path):
        raise UserError(
            f"l96exp replaces only its own files. It did not write {path}, or the file has been modified since. "
            f"Move it, or {hint}."
        )
    directory = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
        raise UserError(
            f"Cannot write {path}: {directory} is not a writable directory. Fix its permissions, or {hint}."
        )


def _find_manifest_entry(path: Path) -> _ManifestEntry | None:
    """Return the entry that matches the file's name and content. A symbolic link never matches."""
    if path.is_symlink() or not path.is_file():
        return None
    entries = {entry.digest: entry for entry in _read_manifest(path.parent) if entry.name == path.name}
    if not entries:
        return None
    with path.open("rb") as file:
        return entries.get(hashlib.file_digest(file, "sha256").hexdigest())


def _read_manifest(directory: Path) -> list[_ManifestEntry]:
    entries = []
    with contextlib.suppress(FileNotFoundError):
        for line in (directory / MANIFEST_NAME).read_text("ascii", "replace").splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a full disk can truncate a line
                entries.append(_ManifestEntry(*json.loads(line)))
    return entries
