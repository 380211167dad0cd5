"""Mackey–Glass: dx/dt = 0.2 x(t - tau) / (1 + x(t - tau)^10) - 0.1 x. `forcing` is tau.

The state is the delay line, newest value first. One step applies the trapezoidal rule.
"""

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.systems.base import System, SystemConfig, compile_kernel

MAX_DELAY_STEPS = 100_000  # bounds the size of the state


@compile_kernel
def advance_state(delay_line: Array, constants: Array, out: Array) -> None:
    step, delay = constants[0], constants[1]
    whole_steps, fraction = int(delay), delay % 1
    production = 0.0
    for lag in (whole_steps, whole_steps - 1):
        delayed = (1 - fraction) * delay_line[lag] + fraction * delay_line[lag + 1]
        production += 0.1 * delayed / (1 + delayed**10)
    shifted = out[1:]
    for i in range(len(shifted)):
        shifted[i] = delay_line[i]
    out[0] = (delay_line[0] * (1 - 0.05 * step) + step * production) / (1 + 0.05 * step)


def _build_constants(config: SystemConfig) -> Array:
    if not 1 <= config.forcing / config.step <= MAX_DELAY_STEPS:
        raise UserError(
            f"The delay must be 1 to {MAX_DELAY_STEPS} integrator steps of {config.step:g}; "
            f"got forcing={config.forcing:g}. The default is 17."
        )
    return np.array([config.step, config.forcing / config.step])


def _sample_initial_state(config: SystemConfig, rng: np.random.Generator) -> Array:
    return np.full(int(config.forcing / config.step) + 2, rng.uniform(0.5, 1.3))


SYSTEM = System(
    advance_state,
    n=1,
    forcing=17.0,
    dt=1.0,
    max_step=0.1,
    size_bounds=(1, 1),
    is_map=True,
    build_constants=_build_constants,
    sample_initial_state=_sample_initial_state,
)
