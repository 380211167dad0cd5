"""Dynamical systems. To add one, write a module that defines `SYSTEM` and name it in `BUILT_IN`."""

import importlib

from l96exp.errors import UserError
from l96exp.systems.base import System

BUILT_IN = (
    "lorenz96",
    "two_scale",
    "lorenz63",
    "rossler",
    "kuramoto_sivashinsky",
    "mackey_glass",
    "henon",
    "thomas_ring",
)


def get_system(name: str) -> System:
    """Return the built-in system of that name, or raise `UserError`."""
    if name not in BUILT_IN:
        raise UserError(f"system must be one of {', '.join(BUILT_IN)}, module:function or file.py; got {name!r}.")
    return importlib.import_module(f"l96exp.systems.{name}").SYSTEM
