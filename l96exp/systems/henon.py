"""The Hénon map: (x, y) becomes (1 - a x² + y, 0.3 x). `forcing` is a."""

import numpy as np

from l96exp.arrays import Array
from l96exp.systems.base import System, SystemConfig, compile_kernel


@compile_kernel
def advance_state(state: Array, constants: Array, out: Array) -> None:
    out[0] = 1.0 - constants[0] * state[0] ** 2 + state[1]
    out[1] = 0.3 * state[0]


def _sample_initial_state(config: SystemConfig, rng: np.random.Generator) -> Array:
    return rng.uniform(-0.1, 0.1, size=2)


SYSTEM = System(
    advance_state,
    n=2,
    forcing=1.4,
    dt=1.0,
    max_step=1.0,
    size_bounds=(2, 2),
    is_map=True,
    has_integer_time=True,
    sample_initial_state=_sample_initial_state,
)
