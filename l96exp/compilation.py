"""Compilation with numba, cached on disk wherever a cache directory is writable."""

from collections.abc import Callable
from typing import Any

import numba


def compile_cached(*signature: Any, compiler: Any = numba.njit, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `compiler(*signature, cache=True, **options)` that also works in a read-only install.

    Args:
        *signature: An optional numba signature, which makes compilation eager.
        compiler: `numba.njit` or `numba.cfunc`.
        **options: Passed to `compiler`.
    """

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return compiler(*signature, cache=True, **options)(function)
        except RuntimeError:  # numba found no writable cache directory; any other cause is raised again below
            return compiler(*signature, **options)(function)

    return compile_function
