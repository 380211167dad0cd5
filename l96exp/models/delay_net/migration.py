"""Migration of a version 1 `delay_net`, which has no noise filter, no channel shift and no spectral correction."""

from collections.abc import Mapping

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.whitening import WhitenedRegression
from l96exp.models.delay_net.noise import NoiseFilter
from l96exp.packing import add_prefix, pack, select_prefix

_NETWORK_PREFIXES = {"stepper.": "one_step_net.", "leaper.": "multi_step_net."}


def migrate_version_1(state: Mapping[str, Array]) -> dict[str, Array]:
    """Return an equivalent state with the keys of version 2."""
    offset, scale = state["climate"]
    migrated = dict(state) | pack(NoiseFilter.build_identity(), "noise_filter")
    migrated |= add_prefix("climate.", {"shift": offset, "stretch": scale, "taps": np.empty((0, len(offset)))})
    migrated |= add_prefix("autoregression.", select_prefix("linear.", state))
    for old_prefix, new_prefix in _NETWORK_PREFIXES.items():
        network = select_prefix(old_prefix, state)
        regression = WhitenedRegression(*(network[key] for key in ("centre", "whitening", "offset", "linear")))
        network |= pack(regression, "linear") | {"residual_scale": np.ones((1, len(regression.offset)))}
        network |= {"features": np.array(len(regression.centre)), "exchanges": np.array(False)}
        migrated |= add_prefix(new_prefix, network)
    return migrated
