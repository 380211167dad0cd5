"""The model registry. To add a model, write a module here that defines `MODEL`, and list it in `BUILT_IN`."""

import importlib

from l96exp.errors import UserError
from l96exp.models.base import Model

BUILT_IN = ("auto", "kernel", "linear", "delay_net", "lstm", "polynomial", "hidden_state", "state_space")
# The stored name of each adapter, and its module.
ADAPTERS = {
    "own_class": "adapters.custom_class",
    "own_regressor": "adapters.sklearn_regressor",
    "own_keras": "adapters.keras_builder",
}


def get_model_class(name: str) -> type[Model]:
    """Return the class that declares a model's parameters, without importing its numerical libraries."""
    if name not in (*BUILT_IN, *ADAPTERS):
        raise UserError(f"model must be one of {', '.join(BUILT_IN)}, file.py:Name or module:Name; got {name[:80]!r}.")
    return importlib.import_module(f"l96exp.models.{ADAPTERS.get(name, name)}").MODEL


def get_default_model(system: str | None) -> str:
    """Return the name of the default model. `system` is None for measured data."""
    return "lstm" if system in ("lorenz96", "two_scale") else "auto"
