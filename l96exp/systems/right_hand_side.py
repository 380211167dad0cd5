"""The calling convention of a custom system's function: its arguments for the state, the time and `system_params`."""

import dis
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from l96exp.arrays import Array
from l96exp.errors import UserError

_STATE_NAMES = ("x", "y", "z", "u", "v", "state")
_TIME_NAMES = ("t", "time")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class RightHandSide:
    """`f(x)`, `f(t, x)` as for SciPy's `solve_ivp`, or `f(x, t)` as for its `odeint`, with keyword arguments."""

    function: Callable[..., Any]
    name: str
    order: Literal["x", "t, x", "x, t"]
    keywords: Mapping[str, float]
    uses_time: bool

    @classmethod
    def from_function(cls, function: Any, name: str, keywords: Mapping[str, float]) -> RightHandSide:
        """Infer the argument order from the function's signature.

        Raises:
            UserError: It takes no state, or one of its keywords is unknown, unused or missing.
        """
        function = getattr(function, "py_func", function)  # unwraps a numba dispatcher
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except TypeError, ValueError:
            parameters = []
        leading = [p for p in parameters[:2] if p.kind in _POSITIONAL]
        if not leading:
            raise UserError(f"system must be a function rhs(x) or rhs(t, x); got {name}. Name such a function.")
        order: Literal["x", "t, x", "x, t"] = "x"
        if len(leading) == 2 and (second := leading[1]).name not in keywords:
            if second.name in _TIME_NAMES:
                order = "x, t"
            elif second.default is second.empty and (
                leading[0].name not in _STATE_NAMES or second.name in _STATE_NAMES
            ):
                order = "t, x"
        _validate_keywords(function, name, parameters[1 if order == "x" else 2 :], keywords)
        uses_time = order != "x" and _uses_argument(function, leading[order == "x, t"].name)
        return cls(function, name, order, keywords, uses_time)

    def order_arguments(self, t: float, x: Array) -> tuple[Any, ...]:
        """Return the leading arguments, in the function's order."""
        return (x,) if self.order == "x" else (t, x) if self.order == "t, x" else (x, t)

    def __call__(self, t: float, x: Array) -> Any:
        """Evaluate the function at that time and state."""
        return self.function(*self.order_arguments(t, x), **self.keywords)


def _validate_keywords(function: Any, name: str, extra: list[inspect.Parameter], keywords: Mapping[str, float]) -> None:
    named = {p.name: p for p in extra if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    accepts_any = any(p.kind is p.VAR_KEYWORD for p in extra)
    for key in keywords:
        if key not in named and not accepts_any:
            raise UserError(
                f"system_params names {key}, which {name} does not take. It takes: {', '.join(named) or 'none'}."
            )
        if not _uses_argument(function, key):
            raise UserError(f"system_params names {key}, which {name} takes but never uses. Remove it.")
    if missing := [key for key, p in named.items() if p.default is p.empty and key not in keywords]:
        example = ",".join(f"{key}=1" for key in missing)
        raise UserError(f"{name} needs a value for {', '.join(missing)}. Set it as in system_params={example}.")


def _uses_argument(function: Any, argument: str) -> bool:
    """Whether the function's bytecode refers to that argument; True if there is no bytecode to inspect."""
    code = getattr(function, "__code__", None)
    if code is None or argument not in code.co_varnames or "locals" in code.co_names:
        return True
    operands = (op.argval for op in dis.get_instructions(code) if op.opcode in (*dis.haslocal, *dis.hasfree))
    return any(argument in (names if isinstance(names, tuple) else (names,)) for names in operands)
