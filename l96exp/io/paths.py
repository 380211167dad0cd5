"""Expansion of the `data` parameter to file paths."""

import glob
import os
import re
from pathlib import Path

from l96exp.errors import UserError


def expand_paths(text: str, directory: Path) -> list[Path]:
    """Expand a path, a glob pattern or a list such as `a.csv,b.csv`.

    Args:
        text: The value of `data`.
        directory: The base of relative paths.

    Returns:
        Distinct absolute paths. The matches of a pattern are in natural order: run2 before run10.

    Raises:
        UserError: An item matches no file.
    """
    if paths := _match_files(text, directory):
        return paths
    for item in list(filter(None, map(str.strip, text.split(",")))) or [text]:
        if not (matches := _match_files(item, directory)):
            raise UserError(f"data must be an existing file; got {directory / item}. Check the path.")
        paths += matches
    return list(dict.fromkeys(paths))


def _match_files(pattern: str, directory: Path) -> list[Path]:
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 (Path.expanduser raises for a file named ~draft.csv)
    if (directory / pattern).is_file():
        return [(directory / pattern).absolute()]
    names = glob.glob(pattern, root_dir=directory, recursive=True)  # noqa: PTH207
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    return [(directory / name).absolute() for name in names if (directory / name).is_file()]
