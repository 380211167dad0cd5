"""Sensor placement by the linearized optimal filter's valid time, with an exchange algorithm (Fedorov, 1972).

One true trajectory is cut into blocks, whose propagators all candidates share. A candidate's filter runs along it, and
block boundaries are forecast origins. The forecast covariance follows the tangent linear model, so no draws are needed.
"""

import itertools

import numpy as np
from scipy.linalg import LinAlgError, cholesky, solve_triangular

from l96exp.arrays import Array
from l96exp.assimilation.optimal_filter import RECOVERY_ERROR
from l96exp.assimilation.standardized_system import StandardizedSystem
from l96exp.valid_time import VALID_ERROR

_BLOCK_LYAPUNOV_TIMES = 0.7  # errors double in a block, so its normal equations are well conditioned
_SPIN_UP_BLOCKS, _LEAD_BLOCKS = 20, 24  # 14 and 17 Lyapunov times
_MIN_NOISE_STD = 1e-4  # errors of this size saturate within `_LEAD_BLOCKS`
# Bounds on the cost. A small system gets more origins, and more of the samples in each block.
_MAX_EVALUATIONS, _ORIGIN_STRIDE = 800, 2
_ORIGIN_BUDGET, _ORIGIN_COUNT_BOUNDS = 60 * 40**3, (60, 300)
_POINT_BUDGET, _POINT_COUNT_BOUNDS = 6 * 40**2, (6, 48)
# An exchange must gain this many standard errors of the paired batch means, since hundreds are tested.
_MIN_GAIN_ERRORS, _BATCH_COUNT = 4, 12


def select_optimal_sites(
    system: StandardizedSystem, initial_sites: Array, noise_std: float, lyapunov_steps: float
) -> Array:
    """Exchange an observed site for another while that significantly lengthens the valid time.

    Args:
        system: The dynamics.
        initial_sites: The first candidate, which sets the number of sites.
        noise_std: The observation noise, in standard deviations.
        lyapunov_steps: The number of samples in one Lyapunov time.

    Returns:
        The sorted indices of the sites.
    """
    trajectory = _LinearizedTrajectory(system, max(noise_std, _MIN_NOISE_STD), lyapunov_steps)
    sites, best_scores = initial_sites, trajectory.compute_valid_points(initial_sites)
    pairs = list(itertools.product(range(len(sites)), system.observable_indices))
    exchanges, rejection_count = np.random.default_rng(0).permutation(pairs), 0
    evaluated = {frozenset(sites)}
    for position, site in itertools.cycle(exchanges):
        if (rejection_count := rejection_count + 1) > len(exchanges) or len(evaluated) > _MAX_EVALUATIONS:
            break
        candidate = np.r_[sites[:position], site, sites[position + 1 :]]
        if site in sites or frozenset(candidate) in evaluated:
            continue
        evaluated.add(frozenset(candidate))
        scores = trajectory.compute_valid_points(candidate)
        gains = np.array([batch.mean() for batch in np.array_split(scores - best_scores, _BATCH_COUNT)])
        if gains.mean() > _MIN_GAIN_ERRORS * gains.std(ddof=1) / np.sqrt(_BATCH_COUNT):
            sites, best_scores, rejection_count = candidate, scores, 0
    return np.sort(sites)


class _LinearizedTrajectory:
    """The propagators from each block's start to evenly spaced *points* in it, of which the last is its end."""

    def __init__(self, system: StandardizedSystem, noise_std: float, lyapunov_steps: float) -> None:
        n, state = len(system.scale), system.states[-1]
        block_length = max(1, round(_BLOCK_LYAPUNOV_TIMES * lyapunov_steps))
        point_count = min(block_length, int(np.clip(_POINT_BUDGET // n**2, *_POINT_COUNT_BOUNDS)))
        stride, origin_count = round(block_length / point_count), np.clip(_ORIGIN_BUDGET // n**3, *_ORIGIN_COUNT_BOUNDS)
        self._origins = slice(_SPIN_UP_BLOCKS, _SPIN_UP_BLOCKS + _ORIGIN_STRIDE * origin_count, _ORIGIN_STRIDE)
        self._noise_std = noise_std / np.sqrt(stride)  # a point stands for `stride` samples
        self._prior_factor, self._observable_indices = system.covariance_factor, system.observable_indices
        self._propagators = np.empty((self._origins.stop + _LEAD_BLOCKS, point_count, n, n))
        for block in self._propagators:
            jacobians = itertools.chain.from_iterable(system.generate_jacobians(state, stride * point_count))
            products = itertools.accumulate(jacobians, lambda product, jacobian: jacobian @ product)
            block[:] = list(itertools.islice(products, stride - 1, None, stride))
            state = system.advance_states(state[None], stride * point_count)[0]

    @np.errstate(all="ignore")
    def compute_valid_points(self, sites: Array) -> Array:
        """Return the valid time from each origin, in points. It is 0 if the filter does not recover the state."""
        block_count, point_count, n, _ = self._propagators.shape
        operators, transitions = self._propagators[:, :, sites].reshape(block_count, -1, n), self._propagators[:, -1]
        all_factors, identity = [self._prior_factor], np.eye(n)
        try:
            for operator, transition in zip(operators[: self._origins.stop], transitions):
                whitened = operator @ all_factors[-1] / self._noise_std  # W; the update is L ← L (I + WᵀW)^(−1/2)
                root = cholesky(identity + whitened.T @ whitened, lower=True, check_finite=False)
                all_factors.append(
                    transition @ solve_triangular(root, all_factors[-1].T, lower=True, check_finite=False).T
                )
        except LinAlgError:  # the covariance has diverged
            return np.zeros(len(transitions[self._origins]))
        factors = np.array(all_factors[self._origins])
        errors = np.sqrt(np.square(factors[:, self._observable_indices]).sum(axis=2).mean(axis=1))
        is_valid, valid_points = np.full(len(factors), np.median(errors) < RECOVERY_ERROR), np.zeros(len(factors))
        for lead in range(_LEAD_BLOCKS):
            if not is_valid.any():
                break
            observed = (operators[lead:][self._origins] @ factors).reshape(len(factors), point_count, -1)
            is_small = np.vecdot(observed, observed) / len(sites) <= VALID_ERROR**2
            is_valid_point = np.logical_and.accumulate(is_small, axis=1) & is_valid[:, None]
            valid_points, is_valid = valid_points + is_valid_point.sum(axis=1), is_valid_point[:, -1]
            factors = transitions[lead:][self._origins] @ factors
        return valid_points
