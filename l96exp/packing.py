"""Conversion between nested dataclasses and named arrays. Nothing is pickled, and no stored name selects a class.

A field's stored key is its name, unless `stored_as` declares another. `tests/stored/keys.json` pins every key.
"""

import dataclasses
import itertools
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from l96exp.arrays import Array


def stored_as(key: str, **options: Any) -> Any:
    """Declare a dataclass field whose stored key differs from its name. `options` go to `dataclasses.field`."""
    return dataclasses.field(metadata={"key": key}, **options)


def get_stored_keys(dataclass_type: Any) -> dict[str, str]:
    """Return the stored key of each field, by field name."""
    return {field.name: field.metadata.get("key", field.name) for field in dataclasses.fields(dataclass_type)}


def pack(value: Any, path: str = "") -> dict[str, Array]:
    """Flatten nested dataclasses and tuples into arrays under dotted keys. None produces no entry."""
    if dataclasses.is_dataclass(value):
        members = {key: getattr(value, name) for name, key in get_stored_keys(value).items()}
    elif isinstance(value, tuple):
        members = {str(index): member for index, member in enumerate(value)}
    else:
        return {} if value is None else {path: np.asarray(value)}
    packed = (pack(member, _join_keys(path, key)) for key, member in members.items())
    return dict(itertools.chain.from_iterable(arrays.items() for arrays in packed))


def unpack(value_type: Any, state: Mapping[str, Array], path: str = "") -> Any:
    """Rebuild the value that `pack` stored under `path`, following the annotations of `value_type`.

    Raises:
        KeyError: A required key is missing from `state`.
    """

    def is_stored(prefix: str) -> bool:
        return prefix in state or any(key.startswith(f"{prefix}.") for key in state)

    origin, arguments = typing.get_origin(value_type), typing.get_args(value_type)
    if dataclasses.is_dataclass(value_type) and isinstance(value_type, type):
        hints, keys = typing.get_type_hints(value_type), get_stored_keys(value_type)
        return value_type(**{name: unpack(hints[name], state, _join_keys(path, key)) for name, key in keys.items()})
    if origin is types.UnionType:
        return unpack(arguments[0], state, path) if is_stored(path) else None
    if origin is tuple:
        paths = itertools.takewhile(is_stored, (_join_keys(path, str(index)) for index in itertools.count()))
        member_types = itertools.repeat(arguments[0]) if arguments[-1] is ... else arguments
        return tuple(unpack(member_type, state, key) for member_type, key in zip(member_types, paths))
    return value_type(state[path]) if value_type in (int, float, str, bool) else state[path]


def select_prefix(prefix: str, state: Mapping[str, Array]) -> dict[str, Array]:
    """Return the entries whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def add_prefix(prefix: str, state: Mapping[str, Array]) -> dict[str, Array]:
    """Return the entries with `prefix` prepended to each key."""
    return {prefix + key: value for key, value in state.items()}


def _join_keys(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
