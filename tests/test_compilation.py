"""Compiled functions work with and without a writable cache directory."""

import numba
import pytest
from numba.core.caching import CacheImpl

from l96exp.compilation import compile_cached


def double(value):
    return 2 * value


def test_function_compiles_without_a_cache_directory(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    with pytest.raises(RuntimeError, match="no locator available"):
        numba.njit(cache=True)(double)
    assert compile_cached()(double)(3) == 6


def test_cache_is_enabled_where_a_directory_is_writable():
    assert compile_cached()(double).stats.cache_path is not None
