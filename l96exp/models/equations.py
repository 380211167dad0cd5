"""Equations that are linear in their coefficients: their change of units, their significant terms and their text."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array

# In standard errors. Of 100 terms that are truly zero, one exceeds this with a probability of 0.6%.
_SIGNIFICANCE_THRESHOLD = 4.0
_ELIMINATED_RATIO = 1e-6  # a standard error that conditioning reduces by this factor is zero up to rounding


class Term(NamedTuple):
    """One term of a right-hand side: a monomial, or a ridge function √(1 + (a₀ + Σ aᵢ xᵢ)²).

    Attributes:
        variable: The index of the variable in whose equation the term appears.
        factors: The indices of the variables that it multiplies, sorted, with repeats. It is empty for the constant.
        ridge: For a ridge function, a₀ and then one value for each variable. `factors` is then empty.
    """

    variable: int
    factors: tuple[int, ...]
    ridge: tuple[float, ...] = ()


class Equations(NamedTuple):
    """dx/dt = Σ coefficient · term for each variable x or, for a map, x[t + 1] = Σ coefficient · term.

    Attributes:
        terms: The terms of all equations.
        coefficients: Shape (terms,).
        covariance_factor: L, shape (terms, k), for which L Lᵀ is their covariance. Tied coefficients have equal rows.
        is_map: Whether time is discrete.
        is_identifiable: Whether the data determine the coordinates, so that terms can be tested one by one.
    """

    terms: Sequence[Term]
    coefficients: Array
    covariance_factor: Array
    is_map: bool = False
    is_identifiable: bool = True


def convert_equations(equations: Equations, mean: Array, scale: Array, time_step: float) -> Equations:
    """Rewrite equations for standardized variables and a time unit of one row in the data's units.

    Args:
        equations: In the variables (x − mean) / scale.
        mean: Shape (variables,).
        scale: Shape (variables,).
        time_step: The time between two rows.

    Returns:
        The equations in x, sorted by variable and degree. The shift by `mean` adds terms of lower degree.
    """
    columns = np.column_stack([equations.coefficients, equations.covariance_factor])
    converted: dict[Term, Array] = collections.defaultdict(lambda: np.zeros(columns.shape[1]))
    for term, row in zip(equations.terms, columns):
        factors = np.array(term.factors, dtype=int)
        row = row * scale[term.variable] / (1.0 if equations.is_map else time_step)
        if term.ridge:
            slopes = np.array(term.ridge[1:]) / scale
            converted[term._replace(ridge=(term.ridge[0] - slopes @ mean, *slopes))] += row
            continue
        for selection in itertools.product((True, False), repeat=len(factors)):  # expands Π (x − mean) / scale
            is_kept = np.array(selection, dtype=bool)
            if weight := np.prod(-mean[factors[~is_kept]]) / np.prod(scale[factors]):
                converted[Term(term.variable, tuple(factors[is_kept].tolist()))] += weight * row
    if equations.is_map:
        for variable in {term.variable for term in equations.terms if mean[term.variable]}:
            converted[Term(variable, ())][0] += mean[variable]
    terms = sorted(converted, key=lambda term: (term.variable, bool(term.ridge), len(term.factors), term.factors))
    columns = np.array([converted[term] for term in terms])
    return equations._replace(terms=terms, coefficients=columns[:, 0], covariance_factor=columns[:, 1:])


def prune_terms(equations: Equations) -> Equations:
    """Remove insignificant terms by backward elimination with Wald tests.

    Each step conditions the Gaussian posterior on the least significant coefficient being zero, which also corrects
    the other coefficients. Terms without a standard error are kept.
    """
    coefficients, factor = equations.coefficients.copy(), equations.covariance_factor.copy()
    initial_errors = np.linalg.norm(factor, axis=1)
    is_kept = np.ones(len(coefficients), dtype=bool)
    while True:
        errors = np.linalg.norm(factor, axis=1)
        is_testable = is_kept & (errors > _ELIMINATED_RATIO * initial_errors)
        scores = np.divide(np.abs(coefficients), errors, out=np.full(len(errors), np.inf), where=is_testable)
        if scores[index := np.argmin(scores)] > _SIGNIFICANCE_THRESHOLD:
            break
        direction = factor[index] / errors[index]
        projection = factor @ direction
        coefficients -= projection * coefficients[index] / errors[index]
        factor -= np.outer(projection, direction)
        is_determined = np.linalg.norm(factor, axis=1) < _ELIMINATED_RATIO * initial_errors
        is_kept &= ~(is_determined & (np.abs(coefficients) < _ELIMINATED_RATIO * initial_errors))
        is_kept[index] = False
    terms = list(itertools.compress(equations.terms, is_kept))
    return equations._replace(terms=terms, coefficients=coefficients[is_kept], covariance_factor=factor[is_kept])


def format_term(term: Term, names: Sequence[str]) -> str:
    """Return a term as text, such as `1`, `x*y` or `x^2`, given the name of each variable."""
    if term.ridge:
        products = "".join(f"{slope:+.9g}*{name}" for slope, name in zip(term.ridge[1:], names))
        return f"sqrt(1+({term.ridge[0]:.9g}{products})^2)"
    powers = collections.Counter(term.factors)
    return "*".join(names[index] + f"^{power}" * (power > 1) for index, power in powers.items()) or "1"
