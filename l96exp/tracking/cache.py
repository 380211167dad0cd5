"""Checkpoints and caches beside the store. They only save time, so a damaged file is treated as absent."""

import contextlib
import os
import zipfile
from pathlib import Path

import numpy as np

from l96exp.arrays import Array
from l96exp.tracking.store import Store


class CheckpointFile:
    """The state of an unfinished training, identified by `key`. Saving is atomic."""

    def __init__(self, store: Store, key: str) -> None:
        self.path = store.private_directory / "checkpoints" / f"{key}.npz"

    def load(self) -> dict[str, Array] | None:
        """Return the saved state, or None if there is none."""
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError:
            return None

    def save(self, state: dict[str, Array]) -> None:
        """Replace the saved state."""
        self.path.parent.mkdir(exist_ok=True)
        temporary_path = self.path.with_suffix(f".{os.getpid()}.npz")
        np.savez(temporary_path, allow_pickle=False, **state)
        temporary_path.replace(self.path)

    def discard(self) -> None:
        """Delete the state, and the temporary files of interrupted saves."""
        for path in self.path.parent.glob(f"{self.path.stem}.*"):
            path.unlink(missing_ok=True)


class NumberCache(dict[str, float]):
    """A dictionary backed by an append-only file, which several processes can share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with contextlib.suppress(FileNotFoundError):
            for line in path.read_text("ascii", errors="replace").splitlines():
                with contextlib.suppress(ValueError):  # a truncated line lacks the terminator
                    key, value, _terminator = line.split()
                    super().__setitem__(key, float(value))

    def __setitem__(self, key: str, value: float) -> None:
        super().__setitem__(key, value)
        with self.path.open("a") as file:
            file.write(f"\n{key} {value!r} ;")


def open_entropy_cache(store: Store) -> NumberCache:
    """Open the cache of the approximate entropies of true series, keyed by digest."""
    return NumberCache(store.private_directory / "entropies.txt")
