"""The definition of a system: its equations, its initial states and its default parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from l96exp.arrays import Array
from l96exp.compilation import compile_cached

VECTOR = numba.float64[::1]
KERNEL_SIGNATURE = numba.void(VECTOR, VECTOR, VECTOR)

# A kernel is a system's equations as a compiled function `f(state, constants, out)`. All kernels have the same
# signature, so the integrator is compiled only once.
compile_kernel = compile_cached(KERNEL_SIGNATURE, error_model="numpy")


@dataclass(frozen=True)
class SystemConfig:
    """The number of observable variables, the control parameter, and the integrator's time step."""

    n: int
    forcing: float
    step: float


def _pack_forcing(config: SystemConfig) -> Array:
    return np.array([config.forcing])


def _sample_standard_normal(config: SystemConfig, rng: np.random.Generator) -> Array:
    return rng.normal(size=config.n)


@dataclass(frozen=True)
class System:
    """A dynamical system. The first `n` entries of its state are observable, and any others are always hidden.

    Attributes:
        kernel: From `compile_kernel`. It writes dx/dt for a flow, and the next state for a map.
        n: The default number of observable variables; None for a custom system.
        forcing: The default control parameter.
        dt: The default sampling interval.
        max_step: The largest time step at which the integration is accurate.
        size_bounds: The smallest and the largest `n`.
        is_map: Whether the kernel writes the next state.
        has_integer_time: Whether time counts iterations, so that `dt` must be an integer.
        is_ring: Whether the variables are equivalent sites on a circle.
        training_steps: The default number of training samples.
        build_constants: Returns the kernel's `constants`.
        sample_initial_state: Returns a random state, before any spin-up.
        has_fixed_start: Whether those states nearly coincide, so that trajectories need time to separate.
        is_time_dependent: Whether the last entry of the state is the time t.
    """

    kernel: Any
    n: int | None
    forcing: float
    dt: float
    max_step: float
    size_bounds: tuple[int, int] = (1, 100_000)
    is_map: bool = False
    has_integer_time: bool = False
    is_ring: bool = False
    training_steps: int = 1_000_000
    build_constants: Callable[[SystemConfig], Array] = _pack_forcing
    sample_initial_state: Callable[[SystemConfig, np.random.Generator], Array] = _sample_standard_normal
    has_fixed_start: bool = False
    is_time_dependent: bool = False
