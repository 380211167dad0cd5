"""Lorenz 96: dx_i/dt = (x_{i+1} - x_{i-2}) x_{i-1} - x_i + F on a ring. `forcing` is F."""

from l96exp.arrays import Array
from l96exp.systems.base import System, compile_kernel


@compile_kernel
def compute_tendency(x: Array, constants: Array, out: Array) -> None:
    forcing, n = constants[0], len(x)
    # Shifted views keep wrap-around tests out of the loop, so it vectorizes.
    second_left, left, center, right, inner = x[:-3], x[1:-2], x[2:-1], x[3:], out[2:-1]
    for i in range(n - 3):
        inner[i] = (right[i] - second_left[i]) * left[i] - center[i] + forcing
    out[0] = (x[1] - x[n - 2]) * x[n - 1] - x[0] + forcing
    out[1] = (x[2] - x[n - 1]) * x[0] - x[1] + forcing
    out[n - 1] = (x[0] - x[n - 3]) * x[n - 2] - x[n - 1] + forcing


SYSTEM = System(compute_tendency, n=40, forcing=8.0, dt=0.01, max_step=0.0025, size_bounds=(4, 100_000), is_ring=True)
