"""A custom function as a kernel: compiled by numba if possible, and otherwise called through the interpreter.

If the function depends on t, the state is augmented with t. Compiled code cannot propagate an exception, so where the
function raises, the kernel writes NaN, which the simulator reports as a divergence.
"""

import inspect
import warnings
from typing import Any

import numba
import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.systems.base import KERNEL_SIGNATURE
from l96exp.systems.right_hand_side import RightHandSide


def build_kernel(rhs: RightHandSide, x: Array, is_map: bool) -> Any:
    """Return the kernel for `rhs`, after validating the function at the state `x`."""
    expected = _validate_output(rhs, x)
    state = np.append(x, 0.0) if rhs.uses_time else x.copy()
    try:
        with warnings.catch_warnings(action="ignore"):
            kernel = _wrap_as_kernel(_compile_function(rhs), rhs.uses_time, is_map)
        kernel(state, np.empty(0), out := np.empty_like(state))
        if np.allclose(out[: len(x)], expected, rtol=1e-9, atol=1e-12):  # numba's integers differ from Python's
            return kernel
    except Exception:  # numba rejects code with many unrelated types of exception
        pass
    return _wrap_as_kernel(_wrap_interpreted(rhs), rhs.uses_time, is_map)


def _validate_output(rhs: RightHandSide, x: Array) -> Array:
    try:
        with np.errstate(all="ignore"):
            value = np.atleast_1d(np.asarray(rhs(0.0, x.copy()), dtype=float))
    except Exception as error:
        raise UserError(
            f"{rhs.name} failed on a state of n={len(x)} values: {type(error).__name__}: {error}. Check start and n."
        ) from error
    if value.shape != x.shape:
        raise UserError(
            f"{rhs.name} must return n={len(x)} values; it returned shape {value.shape}. Check start and n."
        )
    if not np.isfinite(value).all():
        raise UserError(f"{rhs.name} must return finite numbers; at the start it returned {value}. Check start.")
    return value


def _wrap_as_kernel(evaluate: Any, is_time_dependent: bool, is_map: bool) -> Any:
    """Return the kernel that calls a compiled `evaluate(t, x, out)`."""

    def evaluate_with_time(state: Array, constants: Array, out: Array) -> None:
        t = np.rint(state[-1]) if is_map else state[-1]
        evaluate(t, state[:-1].copy(), out[:-1])
        out[-1] = t + 1 if is_map else 1.0

    def evaluate_autonomous(state: Array, constants: Array, out: Array) -> None:
        evaluate(0.0, state.copy(), out)

    return numba.njit(KERNEL_SIGNATURE)(evaluate_with_time if is_time_dependent else evaluate_autonomous)


def _compile_function(rhs: RightHandSide) -> Any:
    function = numba.njit(rhs.function, error_model="numpy", boundscheck=True)
    leading_arguments = rhs.order_arguments(0.0, np.empty(0))
    bound = inspect.signature(rhs.function).bind(*leading_arguments, **rhs.keywords)
    bound.apply_defaults()
    extra_arguments = tuple(bound.arguments.values())[len(leading_arguments) :]
    call = numba.njit(
        {
            "x": lambda t, x: function(x, *extra_arguments),
            "t, x": lambda t, x: function(t, x, *extra_arguments),
            "x, t": lambda t, x: function(x, t, *extra_arguments),
        }[rhs.order]
    )

    @numba.njit
    def evaluate(t: float, x: Array, out: Array) -> None:
        try:
            out[:] = np.asarray(call(t, x))
        except Exception:
            out[:] = np.nan

    return evaluate


def _wrap_interpreted(rhs: RightHandSide) -> Any:
    def call_interpreter(t: float, x: Array, out: Array) -> None:
        try:
            with np.errstate(all="ignore"):
                out[:] = rhs(t, x)
        except Exception:
            out[:] = np.nan

    @numba.njit
    def evaluate(t: float, x: Array, out: Array) -> None:
        if np.isnan(x[0]):  # the trajectory has diverged, so skip the slow call
            out[:] = np.nan
        else:
            with numba.objmode():
                call_interpreter(t, x, out)

    return evaluate
