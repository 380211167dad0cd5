"""Writing outputs never replaces or deletes a user's file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from l96exp.errors import UserError
from l96exp.outputs import validate_output_path, write_directory, write_file

NOT_GENERATED = "replaces only its own files"


def read_visible_files(working_directory):
    return {path.name: path.read_bytes() for path in working_directory.iterdir() if not path.name.startswith(".")}


def test_generated_file_is_replaced_after_its_directory_moves(working_directory):
    write_file(validate_output_path("a/größe 1.csv", "out", ".csv"), b"first")
    Path("a").rename("b")
    write_file(validate_output_path("b/größe 1.csv", "out", ".csv"), b"second")
    assert read_visible_files(working_directory / "b") == {"größe 1.csv": b"second"}


@pytest.mark.parametrize("name", ["f.csv", "f.png"])
@pytest.mark.parametrize("origin", ["written", "edited", "renamed", "linked", "dangling"])
def test_user_file_is_rejected_on_validation_and_on_write(working_directory, name, origin):
    path = working_directory / name
    write_file(working_directory / "other", b"generated")
    if origin == "edited":
        write_file(path, b"generated")
    if origin in ("written", "edited"):
        path.write_bytes(b"user")
    elif origin == "renamed":
        (working_directory / "other").rename(path)
    else:
        path.symlink_to("other" if origin == "linked" else "absent")
    before = path.lstat()
    with pytest.raises(UserError, match=f"{NOT_GENERATED}.*{name}.*set out"):
        validate_output_path("f.csv", "out", ".csv", sibling_suffixes=(".png",))
    with pytest.raises(UserError, match=NOT_GENERATED):
        write_file(path, b"new")
    assert (path.lstat().st_ino, path.lstat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_input_file_is_protected_even_if_generated(working_directory):
    write_file(working_directory / "f.csv", b"generated")
    with pytest.raises(UserError, match="would overwrite the data"):
        validate_output_path("f.csv", "out", ".csv", input_paths=[None, "./f.csv"])


@pytest.mark.parametrize(("path", "message"), [("f.txt", "a .csv file"), ("file/f.csv", "not a writable directory")])
def test_invalid_output_path_is_rejected(path, message):
    Path("file").touch()
    with pytest.raises(UserError, match=message):
        validate_output_path(path, "out", ".csv")


def test_failed_write_keeps_the_previous_file_replaceable(working_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    write_file(working_directory / "f.csv", b"first")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", raise_disk_full)
        write_file(working_directory / "f.csv", b"second")
    assert read_visible_files(working_directory) == {"f.csv": b"first"}
    assert not list(working_directory.glob("*.part"))
    write_file(working_directory / "f.csv", b"third")
    assert read_visible_files(working_directory) == {"f.csv": b"third"}


def test_write_directory_deletes_only_unmodified_files_of_the_previous_set(working_directory):
    write_directory(working_directory, {"page": b"1", "stale": b"1", "edited": b"1"})
    write_file(working_directory / "forecast", b"generated")
    for name in ("edited", "notes"):
        (working_directory / name).write_bytes(b"user")
    write_directory(working_directory, {"page": b"2"})
    expected = {"page": b"2", "edited": b"user", "notes": b"user", "forecast": b"generated"}
    assert read_visible_files(working_directory) == expected
    with pytest.raises(UserError, match=NOT_GENERATED):
        write_directory(working_directory, {"page": b"3", "edited": b"3"})
    assert read_visible_files(working_directory) == expected


def test_path_validation_does_not_import_mlflow():
    code = "import sys, l96exp.outputs, l96exp.user_code; assert 'mlflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
