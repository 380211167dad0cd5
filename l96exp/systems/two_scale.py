"""Two-scale Lorenz 96: each slow variable drives ten fast ones, which stay hidden. `forcing` is F.

dX_k/dt = (X_{k+1} - X_{k-2}) X_{k-1} - X_k + F - (h c / b) sum_j Y_{j,k}
dY_j/dt = c b (Y_{j-1} - Y_{j+2}) Y_{j+1} - c Y_j + (h c / b) X_k,    h = 1, b = c = 10
"""

import numpy as np

from l96exp.arrays import Array
from l96exp.systems.base import System, SystemConfig, compile_kernel
from l96exp.systems.lorenz96 import compute_tendency as compute_slow_tendency

FAST_PER_SLOW = 10
COUPLING, AMPLITUDE_RATIO, SPEED_RATIO = 1.0, 10.0, 10.0


@compile_kernel
def compute_tendency(state: Array, constants: Array, out: Array) -> None:
    n = len(state) // (FAST_PER_SLOW + 1)
    slow, fast, fast_out = state[:n], state[n:], out[n:]
    count = len(fast)
    exchange = COUPLING * SPEED_RATIO / AMPLITUDE_RATIO
    compute_slow_tendency(slow, constants, out[:n])
    for k in range(n):
        for j in range(k * FAST_PER_SLOW, (k + 1) * FAST_PER_SLOW):
            advection = (fast[j - 1] - fast[j + 2 - count]) * fast[j + 1 - count]
            fast_out[j] = SPEED_RATIO * (AMPLITUDE_RATIO * advection - fast[j]) + exchange * slow[k]
            out[k] -= exchange * fast[j]


def _sample_initial_state(config: SystemConfig, rng: np.random.Generator) -> Array:
    return np.concatenate([rng.normal(size=config.n), 0.1 * rng.normal(size=config.n * FAST_PER_SLOW)])


SYSTEM = System(
    compute_tendency,
    n=36,
    forcing=10.0,
    dt=0.01,
    max_step=0.0025,
    size_bounds=(4, 10_000),
    is_ring=True,
    training_steps=200_000,
    sample_initial_state=_sample_initial_state,
)
