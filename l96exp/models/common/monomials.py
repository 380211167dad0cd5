"""Polynomial features. Each monomial is the product of an earlier monomial and one input."""

import itertools
import math

import numpy as np

from l96exp.arrays import Array
from l96exp.compilation import compile_cached


def count_monomials(input_count: int, degree: int) -> int:
    """Return the number of monomials up to `degree`, including the constant."""
    return math.comb(input_count + degree, degree)


def list_monomials(input_count: int, degree: int) -> list[tuple[int, ...]]:
    """Return the indices of the inputs that each monomial multiplies, in order of degree. The constant is first."""
    powers = (itertools.combinations_with_replacement(range(input_count), power) for power in range(degree + 1))
    return list(itertools.chain.from_iterable(powers))


def build_monomial_index(input_count: int, degree: int) -> Array:
    """Return (monomials - 1, 2): for each non-constant monomial, the earlier monomial and the input to multiply."""
    indices = {factors: index for index, factors in enumerate(list_monomials(input_count, degree))}
    return np.array([(indices[factors[:-1]], factors[-1]) for factors in indices if factors])


@compile_cached(nogil=True)
def evaluate_monomials(inputs: Array, monomial_index: Array) -> Array:
    """Map inputs (inputs, examples) to monomials (monomials, examples). Compiled rollouts can call it."""
    monomials = np.empty((len(monomial_index) + 1, inputs.shape[1]))
    monomials[0] = 1.0
    for k in range(len(monomial_index)):
        earlier, factor, product = monomials[monomial_index[k, 0]], inputs[monomial_index[k, 1]], monomials[k + 1]
        for example in range(len(product)):
            product[example] = earlier[example] * factor[example]
    return monomials
