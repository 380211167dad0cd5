"""The state-space model that the filter and the smoother take: any dynamics with a Jacobian.

    x[k + 1] = f(x[k], θ) + w[k]      `steps_per_sample` such steps lie between two samples
    y[t] = x[t][observed_indices] + v[t]

The dynamics are two compiled functions with fixed signatures, so each algorithm is compiled once for all models.
F_x = ∂f/∂x is given as an operator, so that a banded Jacobian costs O(n) for each column and not O(n²).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from l96exp.arrays import Array
from l96exp.compilation import compile_cached

type CompiledFunction = Any  # a `numba.cfunc`

_VECTOR, _MATRIX = numba.float64[::1], numba.float64[:, ::1]
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy"}

compile_numeric = compile_cached(nogil=True, **_OPTIONS)


def compile_transition(function: Callable[..., None]) -> CompiledFunction:
    """Compile `function(state, parameters, constants, jacobian, parameter_jacobian)`.

    It must replace `state` (n,) by f(state, θ), and write F_x to `jacobian` (n, jacobian_width) in any layout that the
    model's `tangent` reads. It must write F_θ = ∂f/∂θ to `parameter_jacobian` (n, p), unless that has no columns.
    """
    return _compile_callback(function, numba.void(_VECTOR, _VECTOR, _VECTOR, _MATRIX, _MATRIX))


def compile_tangent(function: Callable[..., None]) -> CompiledFunction:
    """Compile `function(jacobian, constants, perturbations, out)`, which writes F_x @ perturbations to `out` (n, k)."""
    return _compile_callback(function, numba.void(_MATRIX, _VECTOR, _MATRIX, _MATRIX))


def _compile_callback(function: Callable[..., None], signature: Any) -> CompiledFunction:
    compiled = compile_cached(signature, compiler=numba.cfunc, **_OPTIONS)(function)
    compiled._numba_type_ = numba.typeof(compiled)  # otherwise numba rebuilds this type each time it is an argument
    return compiled


class StateSpaceModel(NamedTuple):
    """Dynamics with their tangent linear model, and the observed variables.

    Attributes:
        transition: A function from `compile_transition`.
        tangent: A function from `compile_tangent`.
        parameters: θ, shape (p,). The filter and the smoother can estimate it with the state.
        constants: Fixed values for both functions, such as the time step.
        jacobian_width: The number of columns in which `transition` stores F_x: n if it is dense.
        observed_indices: The state index of each emission channel, shape (m,).
        steps_per_sample: The number of transitions between two samples.
    """

    transition: CompiledFunction
    tangent: CompiledFunction
    parameters: Array
    constants: Array
    jacobian_width: int
    observed_indices: Array
    steps_per_sample: int = 1


def simulate_states(model: StateSpaceModel, states: Array, sample_count: int) -> Array:
    """Advance states (runs, n), and return the following samples, (runs, sample_count, n). They may diverge."""
    return _simulate_states(*model, np.array(states, dtype=float, order="C"), sample_count)


def linearize_transitions(model: StateSpaceModel, state: Array, sample_count: int) -> tuple[Array, Array]:
    """Advance one state (n,), together with the tangent linear model.

    Returns:
        The following samples, (sample_count, n), and the Jacobian of the step to each, (sample_count, n, n).
    """
    return _linearize_transitions(*model, np.array(state, dtype=float), sample_count)


@compile_numeric
def _simulate_states(
    transition: CompiledFunction,
    tangent: CompiledFunction,
    parameters: Array,
    constants: Array,
    jacobian_width: int,
    observed_indices: Array,
    steps_per_sample: int,
    states: Array,
    sample_count: int,
) -> Array:
    run_count, n = states.shape
    samples = np.empty((run_count, sample_count, n))
    jacobian, no_parameter_jacobian = np.empty((n, jacobian_width)), np.empty((n, 0))
    for run in range(run_count):
        for t in range(sample_count):
            for _ in range(steps_per_sample):
                transition(states[run], parameters, constants, jacobian, no_parameter_jacobian)
            for i in range(n):
                samples[run, t, i] = states[run, i]
    return samples


@compile_numeric
def _linearize_transitions(
    transition: CompiledFunction,
    tangent: CompiledFunction,
    parameters: Array,
    constants: Array,
    jacobian_width: int,
    observed_indices: Array,
    steps_per_sample: int,
    state: Array,
    sample_count: int,
) -> tuple[Array, Array]:
    n = len(state)
    samples, jacobians = np.empty((sample_count, n)), np.zeros((sample_count, n, n))
    jacobian, no_parameter_jacobian, product = np.empty((n, jacobian_width)), np.empty((n, 0)), np.empty((n, n))
    for t in range(sample_count):
        for i in range(n):
            jacobians[t, i, i] = 1.0
        for _ in range(steps_per_sample):
            transition(state, parameters, constants, jacobian, no_parameter_jacobian)
            tangent(jacobian, constants, jacobians[t], product)
            for i in range(n):
                for j in range(n):
                    jacobians[t, i, j] = product[i, j]
        for i in range(n):
            samples[t, i] = state[i]
    return samples, jacobians
