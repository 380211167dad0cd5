"""The definition of a forecast's valid time."""

from l96exp.arrays import Array

VALID_ERROR = 0.5  # standard deviations; a forecast is valid until its error first exceeds this


def count_valid_steps(errors: Array) -> Array:
    """Return, for errors of shape (n_origins, n_steps), the number of steps before each first exceeds `VALID_ERROR`."""
    return (errors <= VALID_ERROR).cumprod(axis=1).sum(axis=1)
