"""Array utilities shared by all layers."""

import hashlib
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from l96exp.errors import UserError

Array = NDArray[Any]

_MAX_MEMORY_FRACTION = 0.8  # of physical memory; the rest is left to the interpreter and the operating system


def compute_array_digest(*arrays: Array) -> str:
    """Return a 16-character SHA-256 digest of the arrays' shapes and contents."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr(array.shape).encode())
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:16]


def subsample_evenly(items: Array, count: int) -> Array:
    """Return at most `count` items, evenly spaced along axis 0 from the first to the last."""
    return items[np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def require_memory(needed_bytes: float, job: str, hint: str) -> None:
    """Raise `UserError`, naming `job` and `hint`, if `needed_bytes` does not fit in physical memory."""
    total_bytes = psutil.virtual_memory().total
    if needed_bytes > _MAX_MEMORY_FRACTION * total_bytes:
        raise UserError(
            f"{job} needs about {needed_bytes / 1e9:,.1f} GB of memory, "
            f"and this machine has {total_bytes / 1e9:.1f} GB. {hint}"
        )


def factorize_covariance(covariance: Array) -> Array:
    """Return L, for which L Lᵀ is `covariance`, (n, n). An eigenvalue that rounding has made negative counts as 0."""
    variances, axes = np.linalg.eigh(covariance)
    return axes * np.sqrt(np.maximum(variances, 0))
