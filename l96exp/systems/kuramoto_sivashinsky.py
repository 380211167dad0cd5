"""Kuramoto–Sivashinsky: u_t = -u u_x - u_xx - u_xxxx on a periodic domain. `forcing` is its length.

One step is fourth-order exponential time differencing (Cox and Matthews), which is exact for the stiff
linear part. Each Fourier multiplier is applied as a circular convolution.
"""

import numpy as np

from l96exp.arrays import Array
from l96exp.compilation import compile_cached
from l96exp.errors import UserError
from l96exp.systems.base import System, SystemConfig, compile_kernel

MAX_GRID_SPACING = 1.0  # about nine points per wavelength of the most unstable mode, 2π√2
_CONTOUR_POINTS = 32


@compile_cached()
def _convolve(doubled_stencil: Array, u: Array) -> Array:
    n = len(u)
    total = np.zeros(n)
    for j in range(n):
        shifted = doubled_stencil[n - j : 2 * n - j]
        for i in range(n):
            total[i] += shifted[i] * u[j]
    return total


@compile_kernel
def advance_state(u: Array, constants: Array, out: Array) -> None:
    full_step, half_step, midpoint, first, middle, last = constants.reshape((6, -1))
    linear_midpoint = _convolve(half_step, u)
    a = linear_midpoint + _convolve(midpoint, u * u)
    b = linear_midpoint + _convolve(midpoint, a * a)
    c = _convolve(half_step, a) + _convolve(midpoint, 2 * b * b - u * u)
    out[:] = _convolve(full_step, u) + _convolve(first, u * u) + _convolve(middle, a * a + b * b)
    out += _convolve(last, c * c)


def _build_constants(config: SystemConfig) -> Array:
    if not 0 < config.forcing <= MAX_GRID_SPACING * config.n:
        raise UserError(
            f"The domain's length must be positive and at most {MAX_GRID_SPACING:g} per grid point; "
            f"got forcing={config.forcing:g} with n={config.n}. "
            + ("Raise n." if config.forcing > 0 else "Set a positive forcing.")
        )
    k = 2 * np.pi * np.fft.rfftfreq(config.n, config.forcing / config.n)
    growth = config.step * (k**2 - k**4)
    # A contour integral around each value avoids cancellation near zero.
    z = growth[:, None] + np.exp(1j * np.pi * (np.arange(_CONTOUR_POINTS) + 0.5) / _CONTOUR_POINTS)
    weights = [
        (np.exp(z / 2) - 1) / z,
        (-4 - z + np.exp(z) * (4 - 3 * z + z**2)) / z**3,
        2 * (2 + z + np.exp(z) * (z - 2)) / z**3,
        (-4 - 3 * z - z**2 + np.exp(z) * (4 - z)) / z**3,
    ]
    multipliers = [np.exp(growth), np.exp(growth / 2)]
    multipliers += [-0.5j * k * config.step * weight.mean(axis=1).real for weight in weights]
    return np.tile(np.fft.irfft(np.array(multipliers), config.n), 2).ravel()


def _sample_initial_state(config: SystemConfig, rng: np.random.Generator) -> Array:
    u = 0.1 * rng.normal(size=config.n)
    return u - u.mean()  # the mean is conserved


SYSTEM = System(
    advance_state,
    n=32,
    forcing=22.0,
    dt=0.5,
    max_step=0.25,
    size_bounds=(8, 512),
    is_map=True,
    is_ring=True,
    training_steps=200_000,
    build_constants=_build_constants,
    sample_initial_state=_sample_initial_state,
)
