"""Importing a user-defined system, model or metric.

An *import path* is `file.py:Name`, `module:Name`, or `file.py` where the name has a default. A function passed from
Python is registered under an import path that is valid only in this process.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import linecache
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from l96exp.errors import UserError
from l96exp.function_digest import compute_function_digest

_REGISTERED_LOCATION = re.compile(r"\w+@[0-9a-f]{12}")  # replaces the file name for a function in memory
_registered_functions: dict[str, Any] = {}
_imported_sources: dict[str, bytes] = {}  # by module name, to detect edits


def is_import_path(import_path: str) -> bool:
    """Return whether the string is an import path, as opposed to a built-in name."""
    return ":" in import_path or import_path.endswith(".py")


def register_function(function: Any) -> str:
    """Register an in-memory function and return its import path, which depends only on its code and values."""
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    _registered_functions[location := f"{name}@{compute_function_digest(function)}"] = function
    return f"{location}:{name}"


def split_import_path(import_path: str, default_name: str | None = None) -> tuple[str, str | None]:
    """Return the file or module of an import path, and the attribute name."""
    if import_path.endswith(".py"):
        return import_path, default_name
    location, _, name = import_path.rpartition(":")
    return location, name or default_name


def resolve_import_path(import_path: str, directory: Path, default_name: str | None = None) -> str:
    """Make an import path that is relative to `directory` independent of the working directory.

    A module that is a file in `directory` becomes that file. For a package, `directory` is added to `sys.path`.
    """
    location, name = split_import_path(import_path, default_name)
    if _REGISTERED_LOCATION.fullmatch(location):
        return import_path
    if location.endswith(".py"):
        location = str((directory / Path(location).expanduser()).resolve())
    elif (file := directory / f"{location}.py").is_file():
        location = str(file.resolve())
    elif str(directory) not in sys.path:
        sys.path.append(str(directory))
    return f"{location}:{name}" if name else location


def read_source(import_path: str) -> bytes:
    """Return the content of the file behind an import path, or empty bytes if there is none."""
    location, _ = split_import_path(import_path)
    if _REGISTERED_LOCATION.fullmatch(location):
        return location.encode()  # the digest in the location substitutes for the source
    if not location.endswith(".py"):
        with contextlib.suppress(Exception):  # `find_spec` runs the parent package; `import_object` reports errors
            location = str(importlib.util.find_spec(location).origin)  # type: ignore[union-attr]
    return Path(location).read_bytes() if Path(location).is_file() else b""


def import_object(import_path: str, default_name: str | None = None) -> Any:
    """Import the object at an import path. Its file is executed once, and again after each edit.

    Raises:
        UserError: The file, module or attribute does not exist, or executing the file fails.
    """
    location, name = split_import_path(import_path, default_name)
    if not location or not name:
        raise UserError(f"An import path must be file.py:Name or module:Name; got {import_path!r}.")
    if location in _registered_functions:
        return _registered_functions[location]
    if _REGISTERED_LOCATION.fullmatch(location):
        raise UserError(
            f"{name} was passed as a Python function, which a run does not store. Pass it again, or put it in a file "
            f"and name it as file.py:{name}."
        )
    if location.endswith(".py") and not Path(location).is_file():
        raise UserError(f"Failed to import {import_path!r}: there is no file {location}. Check the path.")
    with _wrap_import_errors(import_path):
        source = read_source(import_path)
        module = (
            _execute_source(source, Path(location).absolute())
            if location.endswith(".py")
            else _import_module(location, source)
        )
    return _get_member(module, name, location)


def import_object_from_source(source: bytes, name: str) -> Any:
    """Return the attribute `name` of a module given as source code, as stored in a logged model."""
    with _wrap_import_errors(name):
        module = _execute_source(source, None)
    return _get_member(module, name, "The code")


def compute_code_digest(source: bytes) -> str:
    """Return a 12-character digest of source code that ignores comments, docstrings and formatting."""
    with contextlib.suppress(SyntaxError, ValueError):  # source that does not parse is hashed as it is
        source = ast.unparse(_DocstringRemover().visit(ast.parse(source))).encode()
    return hashlib.sha256(source).hexdigest()[:12]


class _DocstringRemover(ast.NodeTransformer):
    """Removes statements without effect: bare constants, including docstrings, and `pass`."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Pass(self, node: ast.Pass) -> None:
        return None


@functools.lru_cache(maxsize=32)
def _execute_source(source: bytes, file: Path | None) -> types.ModuleType:
    """Execute `source` as a new module that can import its sibling files.

    The module is in `sys.modules` only during execution, as dataclasses require. cloudpickle therefore serializes its
    classes and functions by value, and a worker does not need the file.
    """
    module = types.ModuleType(f"l96exp_user_{hashlib.sha256(source).hexdigest()[:12]}")
    module.__file__ = filename = str(file or f"{module.__name__}.py")
    text = importlib.util.decode_source(source)
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)  # for tracebacks
    sys.modules[module.__name__] = module
    if file and str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        exec(compile(text, filename, "exec"), vars(module))
    finally:
        sys.modules.pop(module.__name__, None)
    return module


def _import_module(name: str, source: bytes) -> types.ModuleType:
    module = importlib.import_module(name)
    if _imported_sources.get(name, source) != source:
        # `importlib.reload` would use stale bytecode if an edit kept the file's size and its mtime in seconds.
        exec(compile(source, str(module.__file__), "exec"), vars(module))
    _imported_sources[name] = source
    return module


def _get_member(module: types.ModuleType, name: str, location: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(
            f"{location} defines no {name!r}. Names that it defines: {', '.join(defined[:10]) or 'none'}."
        ) from None


@contextlib.contextmanager
def _wrap_import_errors(import_path: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Failed to import {import_path!r}: {type(error).__name__}: {error}. Fix the code or the import path."
        ) from error
