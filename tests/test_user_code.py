"""Importing user code from an import path."""

import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

from l96exp import user_code
from l96exp.errors import UserError

DATACLASS = b"""from __future__ import annotations
import dataclasses
@dataclasses.dataclass
class Mine:
    size: int = 3
"""


@pytest.fixture(autouse=True)
def isolate_sys_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("import_path", ["mine.py", "mine.py:value", "mine:value", "my_package.mine:value"])
def test_edited_file_is_reimported_from_any_working_directory(working_directory, monkeypatch, import_path):
    Path("my_package").mkdir()
    file = working_directory / ("my_package/mine.py" if "package" in import_path else "mine.py")
    file.write_text("value = [1]")
    import_path = user_code.resolve_import_path(import_path, working_directory)
    monkeypatch.chdir(working_directory.parent)
    first = user_code.import_object(import_path, "value")
    assert first == [1]
    assert user_code.import_object(import_path, "value") is first
    file.write_text("value = [2]")
    assert user_code.import_object(import_path, "value") == [2]
    assert user_code.read_source(import_path) == b"value = [2]"


def test_dataclass_is_serialized_by_value():
    serialized = cloudpickle.dumps(user_code.import_object_from_source(DATACLASS, "Mine")(size=5))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    assert subprocess.check_output([sys.executable, "-c", code], input=serialized).strip() == b"Mine(size=5)"


@pytest.mark.parametrize(
    ("source", "import_path", "message"),
    [
        ("", "absent.py:f", "no file absent.py"),
        ("", "absent:f", "No module named 'absent'"),
        ("", "mine.py", "file.py:Name"),
        ("def g(): ...", "mine.py:f", "defines no 'f'.*: g"),
        ("def f(:", "mine.py:f", "SyntaxError.*line 1"),
        ("1 / 0", "mine.py:f", "ZeroDivisionError"),
        ("raise SystemExit(3)", "mine.py:f", "SystemExit"),
    ],
)
def test_import_error_names_its_cause(source, import_path, message):
    Path("mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        user_code.import_object(import_path)


def test_code_digest_ignores_comments_and_formatting_only():
    expected = user_code.compute_code_digest(b"def f(x): return x+1,'a'")
    assert (
        user_code.compute_code_digest(b'"""Mine."""\ndef f(x):\n    """Add."""\n    return (x + 1, "a")  # one\n')
        == expected
    )
    assert user_code.compute_code_digest(b"def f(x): return x+2,'a'") != expected
    assert user_code.compute_code_digest(b"def f(x): return x+1,'b'") != expected
