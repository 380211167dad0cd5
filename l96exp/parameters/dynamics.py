"""The parameters that describe a simulated system."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from l96exp import user_code
from l96exp.parameters.base import MAX_SEED, ParameterGroup

CUSTOM_SYSTEM_PARAMETERS = ("start", "system_params", "system_kind")  # no built-in system takes these


class Dynamics(ParameterGroup):
    """System"""

    system: str = Field(
        "lorenz96",
        description="A built-in system, or your own `rhs(x)` or `rhs(t, x)` as `file.py`, `file.py:function` or "
        "`module:function`. From Python, also the function itself",
    )
    n: int | None = Field(None, ge=1, le=100_000, description="Number of variables (default: the system's)")
    forcing: float | None = Field(
        None, description="A built-in system's control parameter, F for Lorenz 96 (default: the system's)"
    )
    start: str | None = Field(
        None,
        description="Your own system: the state to start near, such as `-10,-6,0,10`. It also gives `n` "
        "(default: random values from 0.1 to 1)",
    )
    system_params: str | None = Field(
        None, description="Your own system: keyword arguments for its function, such as `a=0.25,b=3`"
    )
    system_kind: Literal["flow", "map"] | None = Field(
        None,
        description="Your own system: a `flow`'s function returns dx/dt, a `map`'s the next state (default: `flow`)",
    )
    dt: float | None = Field(None, ge=1e-9, le=1e6, description="Time between samples (default: the system's)")
    noise: float = Field(0.0, ge=0, le=10, description="Observation noise, in standard deviations")
    data_seed: int = Field(0, ge=0, le=MAX_SEED, description="Seed of the trajectories, noise and pattern")

    def extract_equations(self) -> Dynamics:
        """Return the parameters that determine the equations, as a cache key: no noise, seed or subclass fields."""
        return Dynamics(**self.model_dump(include=Dynamics.model_fields.keys() - {"noise", "data_seed"}))

    def parse_initial_state(self) -> tuple[float, ...] | None:
        """Return `start` as numbers."""
        return None if self.start is None else _parse_state(self.start)

    def parse_system_parameters(self) -> dict[str, float]:
        """Return `system_params` as numbers by name."""
        return _parse_keywords(self.system_params or "")

    # Parameters are compared, logged and sent to workers, so each value is normalized to a canonical string.

    @field_validator("system", mode="before")
    @classmethod
    def _normalize_system(cls, value: Any) -> Any:
        return user_code.register_function(value) if callable(value) else value

    @field_validator("start", mode="before")
    @classmethod
    def _normalize_start(cls, value: Any) -> str | None:
        return None if value is None else ",".join(repr(number).removesuffix(".0") for number in _parse_state(value))

    @field_validator("system_params", mode="before")
    @classmethod
    def _normalize_system_params(cls, value: Any) -> str | None:
        keywords = {} if value is None else _parse_keywords(value)
        return ",".join(f"{name}={number!r}" for name, number in sorted(keywords.items())) or None


def _parse_state(value: Any) -> tuple[float, ...]:
    if isinstance(value, str):
        value = value.strip("()[] ").replace("−", "-").split(",")
    try:
        state = tuple(map(float, value if isinstance(value, Iterable) else [value]))
    except TypeError, ValueError:
        state = ()
    if not state or not all(map(math.isfinite, state)):
        raise ValueError("Input should be one finite number for each variable, such as -10,-6,0,10")
    return state


def _parse_keywords(value: Any) -> dict[str, float]:
    pairs: list[Any]
    try:
        if isinstance(value, Mapping):
            pairs = list(value.items())
        else:
            pairs = [part.split("=") for part in str(value).split(",") if part.strip()]
        keywords = {str(name).strip(): _parse_number(number) for name, number in pairs}
        if len(keywords) == len(pairs) and all(
            name.isidentifier() and math.isfinite(x) for name, x in keywords.items()
        ):
            return keywords
    except TypeError, ValueError, OverflowError:
        pass
    raise ValueError("Input should be distinct names, each with a finite number, such as a=0.25,b=3")


def _parse_number(value: Any) -> float:
    """As in Python, 3 is an integer and 3.0 is not, since the function may use the value as an index."""
    is_integer = isinstance(value, numbers.Integral) or (isinstance(value, str) and value.strip(" +-").isdecimal())
    return int(value) if is_integer else float(value)
