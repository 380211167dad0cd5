"""The cache of `pattern=optimal`, which gives the processes of one machine the same sites for one computation."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from l96exp import user_code
from l96exp.arrays import Array
from l96exp.data.patterns import parse_site_indices
from l96exp.parameters.dynamics import Dynamics

_VERSION = 1  # incremented when the selection changes


def load_or_select_sites(
    equations: Dynamics, initial_sites: Array, noise_std: float, select: Callable[[], Array]
) -> Array:
    """Return the cached sites, or else call `select` and cache its result. A damaged file counts as absent."""
    description = equations.model_dump()
    if user_code.is_import_path(equations.system):
        description["code"] = user_code.compute_code_digest(user_code.read_source(equations.system))
    key = hashlib.sha256(repr((_VERSION, description, initial_sites.tolist(), noise_std)).encode()).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "l96exp", f"sites-{key[:24]}.txt")
    with contextlib.suppress(OSError, UnicodeError):
        text = path.read_text("ascii")
        if text.endswith("\n") and len(indices := parse_site_indices(text) or []) == len(initial_sites):
            return np.array(indices)
    sites = select()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(",".join(map(str, sites)) + "\n", "ascii")
    return sites
