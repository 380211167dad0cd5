"""Observation patterns: which state variables are observed."""

import math

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError


def parse_site_indices(pattern: str) -> list[int] | None:
    """Return the indices of a pattern such as "0,3,7", or None for a named pattern."""
    items = [item.strip() for item in pattern.split(",")]
    return [int(item) for item in items] if all(item.isdecimal() for item in items) else None


def select_observed_sites(n: int, s: int, pattern: str, seed: int) -> Array:
    """Return the sorted indices of the observed variables.

    Args:
        n: The number of state variables.
        s: The sparsity. A named pattern observes ceil(n / s) variables.
        pattern: "strided", "block", "random", or comma-separated indices. For "optimal", which needs the equations, see
            `data.simulated.resolve_observed_sites`.
        seed: Seeds the "random" pattern.

    Raises:
        UserError: The pattern is unknown, or inconsistent with `n` or `s`.
    """
    if (indices := parse_site_indices(pattern)) is not None:
        if max(indices) >= n or len(set(indices)) < len(indices):
            raise UserError(f"pattern must list distinct indices from 0 to {n - 1}; got {pattern!r}.")
        if s != 1:
            raise UserError(f"s={s} conflicts with pattern={pattern}, which lists every index. Omit s.")
        return np.array(sorted(indices))
    if s > n:
        raise UserError(f"s must be from 1 to the number of variables, {n}; got {s}. Lower it.")
    count = math.ceil(n / s)
    if pattern == "strided":
        return np.arange(0, n, s)
    if pattern == "block":
        return np.arange(count)
    if pattern == "random":
        return np.sort(np.random.default_rng(seed).permutation(n)[:count])
    if pattern == "optimal":
        raise UserError(
            "pattern=optimal needs a system's equations, and data has none. List the indices, such as 0,3,7."
        )
    raise UserError(f"pattern must be strided, block, random, optimal or indices such as 0,3,7; got {pattern!r}.")
