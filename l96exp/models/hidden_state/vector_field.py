"""The model class: dx_i/dt is one quadratic polynomial in x_{i-2} … x_{i+2}, the same at every site of a ring.

A vector field is its `coefficients`, one for each row of `TERMS`. A term is the product of two factors. Factor
k < STENCIL_SIZE is x_{i + k - STENCIL_RADIUS}, and `CONSTANT_FACTOR` is 1.
"""

import itertools

import numpy as np
from scipy.linalg import orth

from l96exp.arrays import Array
from l96exp.assimilation.state_space_model import compile_numeric, compile_tangent, compile_transition

STENCIL_RADIUS = 2
STENCIL_SIZE = CONSTANT_FACTOR = 2 * STENCIL_RADIUS + 1
TERMS = np.array(
    [
        (CONSTANT_FACTOR, CONSTANT_FACTOR),
        *((factor, CONSTANT_FACTOR) for factor in range(STENCIL_SIZE)),
        *itertools.combinations_with_replacement(range(STENCIL_SIZE), 2),
    ]
)
DAMPING_TERM = 1 + STENCIL_RADIUS  # x_i alone
JACOBIAN_WIDTH = STENCIL_SIZE  # the bands of ∂(dx/dt)/∂x
_INTERLEAVED_RUNS = 16  # integrated together, which fills the vector registers and still fits the L1 cache
_MIN_PRINTED_FRACTION = 1e-3  # of the largest coefficient


@compile_numeric
def _step_rk4(x: Array, coefficients: Array, duration: float, step_count: int, workspace: Array) -> None:
    """Advance x, flattened from (sites, runs), in place by RK4. `workspace` has the shape (3, (sites + 4) * runs)."""
    # The letters a to e stand for x_{i-2} to x_{i+2}: `la` is the linear coefficient of a, and `ab` that of a * b.
    constant, la, lb, lc, ld, le, aa, ab, ac, ad, ae, bb, bc, bd, be, cc, cd, ce, dd, de, ee = coefficients
    n, h = len(x), duration / step_count
    padded, tendency, weighted_sum = workspace[0], workspace[1], workspace[2]
    runs = (len(padded) - n) // 4
    at_a, at_b, at_c, at_d, at_e = padded, padded[runs:], padded[2 * runs :], padded[3 * runs :], padded[4 * runs :]
    for _ in range(step_count):
        for i in range(n):
            at_c[i], weighted_sum[i] = x[i], 0.0
        for weight, next_stage in ((1.0, 0.5), (2.0, 0.5), (2.0, 1.0), (1.0, 0.0)):
            for i in range(2 * runs):
                padded[i], at_c[n + i] = padded[n + i], at_c[i]
            for i in range(n):
                a, b, c, d, e = at_a[i], at_b[i], at_c[i], at_d[i], at_e[i]
                tendency[i] = (
                    constant
                    + a * (la + aa * a + ab * b + ac * c + ad * d + ae * e)
                    + b * (lb + bb * b + bc * c + bd * d + be * e)
                    + c * (lc + cc * c + cd * d + ce * e)
                    + d * (ld + dd * d + de * e)
                    + e * (le + ee * e)
                )
            for i in range(n):
                at_c[i] = x[i] + next_stage * h * tendency[i]
                weighted_sum[i] += weight * tendency[i]
        for i in range(n):
            x[i] += h / 6 * weighted_sum[i]


@compile_numeric
def integrate_ring(
    states: Array, coefficients: Array, time_step: float, substeps: int, sample_count: int, sites: Array
) -> Array:
    """Integrate states (runs, n) by RK4, and return the next samples at `sites`, shape (runs, sample_count, sites)."""
    trajectories = np.empty((len(states), sample_count, len(sites)))
    for first in range(0, len(states), _INTERLEAVED_RUNS):
        runs, n = min(_INTERLEAVED_RUNS, len(states) - first), states.shape[1]
        x, workspace = np.empty(n * runs), np.empty((3, (n + 2 * STENCIL_RADIUS) * runs))
        for i in range(n * runs):
            x[i] = states[first + i % runs, i // runs]
        for t in range(sample_count):
            _step_rk4(x, coefficients, time_step, substeps, workspace)
            for run in range(runs):
                for k in range(len(sites)):
                    trajectories[first + run, t, k] = x[sites[k] * runs + run]
    return trajectories


@compile_numeric
def _add_banded_product(bands: Array, matrix: Array, weight: float, base: Array, out: Array) -> None:
    """Write base + weight * A @ matrix to `out`, where row i of A has `bands[i]` in the columns i - 2 to i + 2."""
    n = len(bands)
    for i in range(n):
        a, b, c, d, e = matrix[i - 2], matrix[i - 1], matrix[i], matrix[i + 1 - n], matrix[(i + 2) % n]
        wa, wb, wc = weight * bands[i, 0], weight * bands[i, 1], weight * bands[i, 2]
        wd, we = weight * bands[i, 3], weight * bands[i, 4]
        for j in range(matrix.shape[1]):
            out[i, j] = base[i, j] + wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j] + we * e[j]


@compile_transition
def advance_state(state: Array, coefficients: Array, constants: Array, bands: Array, parameter_jacobian: Array) -> None:
    """The ring's transition over the time h, for `constants` = (h, number of RK4 steps).

    `bands` gets A = ∂(dx/dt)/∂x at the midpoint. With B = ∂(dx/dt)/∂θ there, F_θ = hB + h²AB / 2.
    """
    n, h = len(state), constants[0]
    midpoint, gradient = np.empty(n + 2 * STENCIL_RADIUS), np.zeros((STENCIL_SIZE + 1, STENCIL_SIZE + 1))
    for i in range(n):
        midpoint[i + 2] = state[i]
    _step_rk4(state, coefficients, h, int(constants[1]), np.empty((3, len(midpoint))))
    for i in range(n):
        midpoint[i + 2] = (midpoint[i + 2] + state[i]) / 2
    midpoint[0], midpoint[1], midpoint[n + 2], midpoint[n + 3] = midpoint[n], midpoint[n + 1], midpoint[2], midpoint[3]
    for term in range(len(TERMS)):  # the derivative by factor k is row k of `gradient` times the factors
        gradient[TERMS[term, 0], TERMS[term, 1]] += coefficients[term]
        gradient[TERMS[term, 1], TERMS[term, 0]] += coefficients[term]
    for k in range(STENCIL_SIZE):
        ga, gb, gc, gd, ge, constant = gradient[k]
        for i in range(n):
            left = ga * midpoint[i] + gb * midpoint[i + 1]
            bands[i, k] = constant + left + gc * midpoint[i + 2] + gd * midpoint[i + 3] + ge * midpoint[i + 4]
    if parameter_jacobian.size:
        forcing, factors = np.empty_like(parameter_jacobian), np.ones(STENCIL_SIZE + 1)
        for i in range(n):
            for k in range(STENCIL_SIZE):
                factors[k] = midpoint[i + k]
            for term in range(len(TERMS)):
                forcing[i, term] = h * factors[TERMS[term, 0]] * factors[TERMS[term, 1]]
        _add_banded_product(bands, forcing, h / 2, forcing, parameter_jacobian)


@compile_tangent
def advance_perturbations(bands: Array, constants: Array, perturbations: Array, out: Array) -> None:
    """The tangent linear model of `advance_state`, to second order: F_x = I + hA + (hA)² / 2."""
    h, midpoint = constants[0], np.empty_like(perturbations)
    _add_banded_product(bands, perturbations, h / 2, perturbations, midpoint)
    _add_banded_product(bands, midpoint, h, perturbations, out)


def evaluate_terms(states: Array) -> Array:
    """Return every term at every site: from shape (..., n) to (..., n, terms)."""
    factors = [*(np.roll(states, STENCIL_RADIUS - k, axis=-1) for k in range(STENCIL_SIZE)), np.ones_like(states)]
    return np.stack([factors[first] * factors[second] for first, second in TERMS], axis=-1)


def build_energy_conserving_pairs() -> Array:
    """Return every difference of two quadratic terms that conserves Σ x_i², shape (pairs, terms).

    Multiplied by x_i, both terms are products of three equally spaced sites, so they cancel in the sum over the ring.
    """

    def get_spacing(term: int) -> tuple[int, ...]:
        return tuple(np.diff(sorted([STENCIL_RADIUS, *TERMS[term]])))

    identity, pairs = np.eye(len(TERMS)), itertools.combinations(range(STENCIL_SIZE + 1, len(TERMS)), 2)
    return np.array([identity[a] - identity[b] for a, b in pairs if get_spacing(a) == get_spacing(b)])


def build_energy_conserving_basis() -> Array:
    """Return orthonormal columns, shape (terms, k), that span the vector fields with an energy-conserving quadratic."""
    affine_terms = np.eye(len(TERMS))[: STENCIL_SIZE + 1]
    return np.ascontiguousarray(orth(np.vstack([affine_terms, build_energy_conserving_pairs()]).T))


def convert_units(coefficients: Array, offset: float, scale: float, time_scale: float) -> Array:
    """Return the coefficients of the same vector field for y = offset + scale * x and the time τ = time_scale * t."""
    states = np.random.default_rng(0).normal(size=(len(TERMS), 4 * STENCIL_SIZE))  # generic states give an exact fit
    tendencies = evaluate_terms(states) @ coefficients * scale / time_scale
    design = evaluate_terms(offset + scale * states).reshape(-1, len(TERMS))
    norms = np.linalg.norm(design, axis=0)
    return np.linalg.lstsq(design / norms, tendencies.ravel())[0] / norms


def format_equation(coefficients: Array) -> str:
    """Return the equation as text, without the terms below a thousandth of the largest non-constant one."""
    is_printed = np.abs(coefficients) >= _MIN_PRINTED_FRACTION * np.abs(coefficients[1:]).max()
    terms = [
        f"{'+' if coefficient > 0 else '-'} {abs(coefficient):.6f} {format_term(term)}".rstrip()
        for term, coefficient in enumerate(coefficients)
        if is_printed[term]
    ]
    return "dx[i]/dt = " + " ".join(terms).removeprefix("+ ")


def format_term(term: int) -> str:
    """Return a term's factors, such as `x[i-2] x[i-1]`. The constant term gives an empty string."""
    offsets = (factor - STENCIL_RADIUS for factor in TERMS[term] if factor != CONSTANT_FACTOR)
    return " ".join(f"x[i{offset:+d}]" if offset else "x[i]" for offset in offsets)
