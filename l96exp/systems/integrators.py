"""Compiled time stepping for any system."""

from typing import Any

import numba
import numpy as np

from l96exp.arrays import Array
from l96exp.compilation import compile_cached
from l96exp.systems.base import KERNEL_SIGNATURE, VECTOR

_SIGNATURE = numba.void(
    numba.types.FunctionType(KERNEL_SIGNATURE),
    VECTOR,
    numba.boolean,
    numba.float64,
    numba.int64,
    numba.float64[:, ::1],
    numba.int64[::1],
    numba.float64[:, :, ::1],
)


@compile_cached(_SIGNATURE, nogil=True)
def integrate_states(
    kernel: Any, constants: Array, is_map: bool, step: float, substeps: int, states: Array, indices: Array, out: Array
) -> None:
    """Advance `states` (runs, size) in place: a flow by the classical Runge–Kutta method (RK4), a map by iteration.

    After every `substeps` steps, the variables at `indices` are written to `out` (runs, samples, len(indices)).
    """
    size = states.shape[1]
    k1, k2, k3, k4, stage = np.empty(size), np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    for run in range(len(states)):
        x = states[run]
        for sample in range(out.shape[1]):
            for _ in range(substeps):
                kernel(x, constants, k1)
                if is_map:
                    for i in range(size):
                        x[i] = k1[i]
                    continue
                for i in range(size):
                    stage[i] = x[i] + 0.5 * step * k1[i]
                kernel(stage, constants, k2)
                for i in range(size):
                    stage[i] = x[i] + 0.5 * step * k2[i]
                kernel(stage, constants, k3)
                for i in range(size):
                    stage[i] = x[i] + step * k3[i]
                kernel(stage, constants, k4)
                for i in range(size):
                    x[i] += step / 6 * (k1[i] + 2 * (k2[i] + k3[i]) + k4[i])
            for column in range(len(indices)):
                out[run, sample, column] = x[indices[column]]
