"""A network's training examples. They are built with NumPy alone, concurrently with TensorFlow's import."""

from collections.abc import Callable
from typing import NamedTuple

from l96exp.arrays import Array

type LossCallback = Callable[[int, float, float], None]  # receives the step, the training loss and the validation loss

# Antithetic jitter: a batch of the one-step network holds each window with both signs, which reduces gradient noise.
JITTER_SIGNS = (1.0, -1.0)


class NetworkExamples(NamedTuple):
    """One row per window, jitter sign and group, in that order of nesting."""

    inputs: Array  # (rows, features)
    neighbour_rows: Array  # (rows, stencil)
    covariates: Array  # (rows, covariates)
    targets: Array  # (rows, components): the encoded residuals of the linear forecast
    # For masking missing outputs. If none is missing, their output axis has length 0.
    is_missing: Array  # (rows, outputs)
    decoder: Array  # (components, outputs)
    encoder: Array  # (outputs, components)
