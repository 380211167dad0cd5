"""Lorenz 63 with sigma = 10 and beta = 8/3. `forcing` is rho."""

from l96exp.arrays import Array
from l96exp.systems.base import System, compile_kernel


@compile_kernel
def compute_tendency(state: Array, constants: Array, out: Array) -> None:
    x, y, z = state[0], state[1], state[2]
    out[0] = 10.0 * (y - x)
    out[1] = x * (constants[0] - z) - y
    out[2] = x * y - 8.0 / 3.0 * z


SYSTEM = System(compute_tendency, n=3, forcing=28.0, dt=0.02, max_step=0.005, size_bounds=(3, 3))
