"""Rössler's system with a = b = 0.2, in which errors double about every ten time units. `forcing` is c."""

from l96exp.arrays import Array
from l96exp.systems.base import System, compile_kernel


@compile_kernel
def compute_tendency(state: Array, constants: Array, out: Array) -> None:
    x, y, z = state[0], state[1], state[2]
    out[0] = -y - z
    out[1] = x + 0.2 * y
    out[2] = 0.2 + z * (x - constants[0])


SYSTEM = System(
    compute_tendency,
    n=3,
    forcing=5.7,
    dt=0.1,
    max_step=0.025,
    size_bounds=(3, 3),
    sample_initial_state=lambda _, rng: rng.uniform(0.1, 1, size=3),
)
