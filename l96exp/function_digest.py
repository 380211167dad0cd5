"""A content digest of a Python function that has no source file, such as one defined in a notebook."""

import dis
import functools
import hashlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def compute_function_digest(function: Any) -> str:
    """Return a 12-character digest of a function's bytecode and of the values and functions that it references."""
    return hashlib.sha256("\n".join(_iterate_tokens(function, {})).encode()).hexdigest()[:12]


def is_from_library(value: Any) -> bool:
    """Return whether `value` is a module, class or function of the standard library or of an installed package."""
    if inspect.isfunction(value):
        # A closure may be a library's wrapper around a user-defined function.
        is_top_level = not value.__closure__ and "<" not in value.__qualname__
        return is_top_level and value.__code__.co_filename.startswith(_LIBRARY_DIRECTORIES)
    if not (inspect.ismodule(value) or inspect.isclass(value)):
        return False
    name = value.__name__ if inspect.ismodule(value) else value.__module__
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name in sys.builtin_module_names or (name != "__main__" and file.startswith(_LIBRARY_DIRECTORIES))


def _iterate_tokens(value: Any, visited: dict[int, Any]) -> Iterator[str]:
    """Yield strings that identify `value`, depth first."""
    value = getattr(value, "py_func", value)  # unwrap a numba dispatcher
    if isinstance(value, types.CodeType):
        yield repr(value.co_varnames)
        for instruction in dis.get_instructions(value):
            yield instruction.opname
            yield from _iterate_tokens(instruction.argval, visited)
    elif is_from_library(value):
        yield f"{getattr(value, '__module__', '')}.{value.__name__}"
    elif hasattr(type(value), "tobytes"):  # an array, whose `repr` elides values
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif (children := _get_children(value)) is None:
        yield repr(value)
    elif id(value) not in visited:
        visited[id(value)] = value  # keep a reference, so that the id is not reused
        for child in children:
            yield from _iterate_tokens(child, visited)


def _get_children(value: Any) -> list[Any] | None:
    """Return the objects that `value` references, or None for a leaf that its `repr` identifies."""
    match value:
        case types.FunctionType():
            names = _find_global_names(value.__code__)
            used_globals = {name: value.__globals__[name] for name in names if name in value.__globals__}
            nonlocals = inspect.getclosurevars(value).nonlocals
            return [value.__code__, value.__defaults__, value.__kwdefaults__, nonlocals, used_globals]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case dict():
            return [*value.items()]
        case list() | tuple():
            return [len(value), *value]
        case types.ModuleType() | type():
            return [item for item in vars(value).items() if not item[0].startswith("__") or inspect.isfunction(item[1])]
    return [type(value), vars(value)] if hasattr(value, "__dict__") else None


def _find_global_names(code: types.CodeType) -> list[str]:
    """Return the global names that `code` and its nested functions load."""
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return names + [name for inner in nested for name in _find_global_names(inner)]
