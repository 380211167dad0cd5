"""Thomas's cyclically symmetric system, with coupling to the preceding site only.

dx_i/dt = sin(x_{i-1}) - b x_i, and `forcing` is the damping b.
"""

import numpy as np

from l96exp.arrays import Array
from l96exp.systems.base import System, compile_kernel


@compile_kernel
def compute_tendency(x: Array, constants: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = np.sin(x[i - 1]) - constants[0] * x[i]


SYSTEM = System(
    compute_tendency,
    n=40,
    forcing=0.1,
    dt=0.25,
    max_step=0.125,
    size_bounds=(3, 100_000),
    is_ring=True,
    training_steps=400_000,
)
