"""The share of the optimal filter's valid time that a model reaches on a simulation."""

import math
from collections.abc import MutableMapping

from l96exp.evaluation.evaluator import SIMULATED_ORIGIN_COUNT
from l96exp.experiments.config import ExperimentConfig, compute_json_digest
from l96exp.parameters.groups import Trajectories

_CACHE_VERSION = 1  # incremented when the estimate changes
_STARTS_PER_ORIGIN, _MIN_ORIGIN_COUNT = 8, 4  # the default of 200 `starts` goes with the 24 origins of `limit`
_process_cache: dict[str, float] = {}


def load_optimal_valid_steps(config: ExperimentConfig, cache: MutableMapping[str, float] | None) -> float:
    """Return the optimal filter's valid steps with unlimited history, from `cache` if they are in it.

    An experiment with few `starts` gets a cheaper estimate from fewer origins.

    Args:
        config: The experiment.
        cache: A cache that outlives the process, or None for one that does not.

    Returns:
        NaN for measured data, if only some channels are scored, or if the filter gives no valid time.
    """
    source, start_count = config.source, config.evaluation.scoring.starts or SIMULATED_ORIGIN_COUNT
    dataset = source.load_evaluation_splits()
    if source.simulation is None or len(dataset.targets) < dataset.dimension:
        return math.nan
    is_reduced = start_count < SIMULATED_ORIGIN_COUNT
    origin_count = max(_MIN_ORIGIN_COUNT, start_count // _STARTS_PER_ORIGIN) if is_reduced else None
    identity = {name: value for name, value in source.identity.items() if name not in Trajectories.model_fields}
    key = f"optimal_valid_steps_{compute_json_digest(identity | {'origins': origin_count, 'version': _CACHE_VERSION})}"
    cache = _process_cache if cache is None else cache
    if key not in cache:
        from l96exp.experiments.limits import estimate_optimal_valid_steps  # imports numba

        cache[key] = float(estimate_optimal_valid_steps(source.simulation, origin_count) or math.nan)
    return cache[key]


def compute_optimal_share(valid_steps: float, optimal_valid_steps: float) -> dict[str, float]:
    """Return the metrics `optimal_valid_steps` and `optimal_share`, or none if `optimal_valid_steps` is NaN."""
    if math.isnan(optimal_valid_steps):
        return {}
    return {"optimal_valid_steps": optimal_valid_steps, "optimal_share": valid_steps / optimal_valid_steps}
