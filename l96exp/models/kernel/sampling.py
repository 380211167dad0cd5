"""Selection of a residual sampler whose long rollouts reproduce the data's distribution.

An accurate regressor can still converge to a spurious attractor. Samplers are therefore tested by simulation, in order
of increasingly frequent restarts from the training data.
"""

from collections.abc import Sequence

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.models.kernel.nystrom import NystromProblem
from l96exp.models.kernel.regressor import KernelRegressor, ResidualSampler
from l96exp.models.kernel.search import ProblemBuilder

# (regressor index, quantile, factor): restart beyond factor * that quantile of the examples' squared distances.
_CANDIDATES = ((0, 1.0, 4), (1, 1.0, 4), (0, 1.0, 1), (2, 0.99, 1), (0, 0.95, 1))
# Cost limits of the simulation, and of the stored restart histories.
_RUN_COUNT, _BLOCK_COUNT, _MAX_REFERENCE_ROWS = 16, 300, 20_000
_MAX_CHANNELS, _MIN_BLOCK_COUNT = 64, 20  # beyond these channels, fewer blocks are simulated
_RESTART_VALUES, _MAX_RESTARTS = 20_000, 500
_QUANTILES = np.linspace(0.02, 0.98, 25)
# Heuristics: the weights of values and increments, and the tolerance as a bias plus a multiple of the standard error.
_VALUE_WEIGHT, _INCREMENT_WEIGHT = 1.5, 0.5
_BIAS_TOLERANCE, _STANDARD_ERROR_FACTOR = 0.05, 1.5


def select_sampler(
    builder: ProblemBuilder,
    problems: Sequence[NystromProblem],
    regressors: Sequence[KernelRegressor],
    rng: np.random.Generator,
) -> tuple[int, ResidualSampler]:
    """Return a regressor's index and its sampler: the first pair within the tolerance, or else the closest."""
    segment = builder.pool.segment
    reference = segment.inputs[-_MAX_REFERENCE_ROWS:]
    channels = subsample_evenly(np.arange(reference.shape[1]), _MAX_CHANNELS)
    expected = _compute_quantiles(reference[None, :, channels])
    tolerance = _BIAS_TOLERANCE + _STANDARD_ERROR_FACTOR * np.sqrt(builder.space.time_scale / len(reference))
    residuals_by_index, results = {}, []
    for index, quantile, factor in (candidate for candidate in _CANDIDATES if candidate[0] < len(regressors)):
        embedding = regressors[index].embedding
        if index not in residuals_by_index:
            residuals_by_index[index] = problems[index].compute_residuals()
        residuals, neighbours, distances = residuals_by_index[index]
        restart_count = np.clip(_RESTART_VALUES // (embedding.window * reference.shape[1]), _RUN_COUNT, _MAX_RESTARTS)
        restarts = segment.get_inputs(segment.sample_origins(embedding.window, 0, restart_count, rng), embedding.window)
        sampler = ResidualSampler(residuals, neighbours, factor * float(np.quantile(distances, quantile)), restarts)
        history = restarts[: -(-_RUN_COUNT // len(embedding.channels))]
        block_count = np.clip(_BLOCK_COUNT * _MAX_CHANNELS // len(embedding.channels), _MIN_BLOCK_COUNT, _BLOCK_COUNT)
        steps = min(block_count * embedding.block_size, len(reference))
        runs = regressors[index].sample(history, steps, builder.bounds, sampler, rng)[:, steps // 2 :, channels]
        error = float(np.abs(_compute_quantiles(runs) - expected).mean())
        results.append((error, index, sampler))
        if error < tolerance:
            break
    return min(results, key=lambda result: result[0])[1:]


def _compute_quantiles(runs: Array) -> Array:
    """Return each channel's weighted quantiles of the values and of the increments."""
    values, increments = (np.nanquantile(array, _QUANTILES, axis=(0, 1)) for array in (runs, np.diff(runs, axis=1)))
    return np.array([_VALUE_WEIGHT * values, _INCREMENT_WEIGHT * increments])
