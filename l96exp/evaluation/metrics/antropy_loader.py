"""A private instance of antropy with its two slow parts replaced. A program's own `import antropy` is unaffected.

antropy compiles unrelated functions when it is imported, which takes six seconds, and its k-d tree is 20 times slower
than `count_neighbors`. `pyproject.toml` bounds its version, and a test compares the results with unmodified antropy.
"""

import functools
import importlib.util
import sys
import threading
import types
from typing import Any

import numba

from l96exp.arrays import Array
from l96exp.evaluation.metrics.neighbors import count_neighbors

_MODULE_NAME = "_l96exp_antropy"
_import_lock = threading.Lock()


class _NeighborCounter:
    """The part of scikit-learn's `KDTree` interface that `app_entropy` uses. It queries only the indexed points."""

    valid_metrics = ("chebyshev",)

    def __init__(self, points: Array, metric: str) -> None:
        pass

    def query_radius(self, points: Array, radius: float, count_only: bool) -> Array:
        return count_neighbors(points, radius)


def load_antropy() -> types.ModuleType:
    """Import the private instance once, and return it."""
    with _import_lock:
        return _import_antropy()


@functools.cache
def _import_antropy() -> types.ModuleType:
    installed = importlib.util.find_spec("antropy")
    spec = installed and importlib.util.spec_from_file_location(_MODULE_NAME, installed.origin)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    jit = numba.jit

    def jit_lazily(*arguments: Any, **options: Any) -> Any:
        """Drop the signature, so that compilation waits for a call. Other threads' functions pass through."""
        return jit(**options) if threading.get_ident() == thread_id else jit(*arguments, **options)

    thread_id, numba.jit = threading.get_ident(), jit_lazily
    try:
        spec.loader.exec_module(module)
    finally:
        numba.jit = jit
    module.entropy.KDTree = _NeighborCounter
    return module
