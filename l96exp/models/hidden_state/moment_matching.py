"""Coefficient search by the method of simulated moments.

It needs no state estimate, so it works however few sites are observed. The candidates are the damped and forced vector
fields whose quadratic part conserves energy, and so is a sum of pairs of terms that cancel in d(Σ x_i²)/dt. In suitable
units of time and value, dx/dt = Σ weight * pair - x + 1, and the data fix those units, so a candidate is its weights.
Every single pair is tried, and further pairs are added greedily while the cost exceeds the sampling noise.
"""

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.data.windows import Segment
from l96exp.models.hidden_state.ring_model import RingModel
from l96exp.models.hidden_state.vector_field import (
    DAMPING_TERM,
    build_energy_conserving_pairs,
    convert_units,
    integrate_ring,
)
from l96exp.parallel import map_in_threads

# Lags and lengths count shooting intervals, each an eighth of a decorrelation time. The constants are empirical;
# `python -m benchmarks.hidden_state coefficients` measures their combined effect.
_AUTO_LAGS, _CROSS_LAGS = (2, 4, 8, 14), range(-16, 17, 4)
_BLOCK_LENGTH, _MIN_BLOCKS, _MAX_BLOCKS = 132, 20, 6000  # the moments' sampling noise is estimated between blocks
_SPIN_UP_LENGTH, _SHORT_LENGTH, _LONG_LENGTH = 300, 1200, 10_000  # of the simulations
# For Lorenz 96 the weight is F. The grid is geometric, and the default F = 8 lies midway between two of its points.
_INITIAL_WEIGHTS = np.geomspace(6.3, 43, 5)
_ADDED_WEIGHT_FRACTIONS = (0.3, 0.7)  # of the largest weight, for a further pair
_BEAM_WIDTH, _MAX_PAIRS = 4, 3
_DIFFERENCE_STEP, _MAX_STEP = 0.08, 3  # the relative step of the central differences; the trust region in such steps
_ACCEPTED_COST = 1.2  # sampling noise explains this much; the true vector field has about 0.5
_MIN_VARIANCE = 1e-6  # bounds a variance from which the noise has been subtracted
_DIVERGED_STATE, _MIN_MOVING_STD = 100, 1e-3  # a simulation beyond these has diverged, or reached a fixed point

_get_cost = operator.attrgetter("cost")


@dataclass(frozen=True)
class Candidate:
    """A vector field, the units in which it is closest to the data, and the residuals of its moments."""

    weights: Array  # (pairs,)
    interval_duration: float = np.nan  # the candidate's time in one shooting interval
    mean: float = 0.0
    scale: float = 1.0  # its standard deviation; negative if the data match -x
    residuals: Array | None = None  # whitened by their sampling covariance; None if the simulation failed

    @property
    def cost(self) -> float:
        """The mean squared residual."""
        return np.inf if self.residuals is None else float(np.mean(self.residuals**2))


def match_moments(training: Segment, model: RingModel, seed: int) -> tuple[Array, float] | None:
    """Find the vector field whose moments are closest to the data's.

    Args:
        training: The standardized training rows.
        model: The ring; its coefficients are ignored.
        seed: Seed of the simulations' initial state.

    Returns:
        The coefficients in the units of `model`, and their cost. None if the data are too short, or no candidate runs.
    """
    blocks = _extract_blocks(training, model)
    if blocks.shape[1] < _MIN_BLOCKS:
        return None
    search = _MomentSearch(blocks, model, seed)
    signs, identity = (1, -1), np.eye(len(search.pairs))
    beam = search.fit_best(sign * weight * unit for unit in identity for sign in signs for weight in _INITIAL_WEIGHTS)
    for _ in range(1, _MAX_PAIRS):
        if not beam or beam[0].cost < _ACCEPTED_COST:
            break
        extended = search.fit_best(
            candidate.weights + sign * fraction * np.abs(candidate.weights).max() * unit
            for candidate in beam
            for unit in identity[candidate.weights == 0]
            for sign, fraction in itertools.product(signs, _ADDED_WEIGHT_FRACTIONS)
        )
        beam = sorted([*beam, *extended], key=_get_cost)[:_BEAM_WIDTH]
    if not beam or (best := beam[0]).residuals is None:
        return None
    scale = np.sqrt(max(blocks.var() - model.noise_std**2, _MIN_VARIANCE)) / best.scale
    time_scale = model.shooting_interval * model.time_step / best.interval_duration
    return convert_units(
        search.build_coefficients(best), blocks.mean() - scale * best.mean, scale, time_scale
    ), best.cost


class _MomentSearch:
    """The data's moments, and the scoring of candidates against them."""

    def __init__(self, blocks: Array, model: RingModel, seed: int) -> None:
        self.pairs, self._ring_size, self._seed = build_energy_conserving_pairs(), model.size, seed
        self._site_spacing, self._noise_std = _find_modal_spacing(model), model.noise_std / blocks.std()
        blocks = (blocks - blocks.mean()) / blocks.std()
        self._increment_std = np.sqrt(max(np.mean(np.diff(blocks[0]) ** 2) - 2 * self._noise_std**2, _MIN_VARIANCE))
        by_sign = {sign: _compute_moments(*sign * blocks) for sign in (1, -1)}
        self._targets = {sign: (moments.mean(axis=0), _fit_whitening(moments)) for sign, moments in by_sign.items()}
        self._block_count = blocks.shape[1]

    def build_coefficients(self, candidate: Candidate) -> Array:
        """Return the candidate's coefficients in its own units."""
        coefficients = candidate.weights @ self.pairs
        coefficients[0], coefficients[DAMPING_TERM] = 1.0, -1.0
        return coefficients

    def fit_best(self, weight_vectors: Iterable[Array]) -> list[Candidate]:
        """Score all candidates, and fit the best `_BEAM_WIDTH` with distinct sign patterns. The best comes first."""
        candidates = map_in_threads(lambda weights: self._score(self._fit_time(weights), _SHORT_LENGTH), weight_vectors)
        distinct: dict[bytes, Candidate] = {}
        for candidate in sorted(candidates, key=_get_cost):
            if candidate.residuals is not None:
                distinct.setdefault(np.sign(candidate.weights).astype(int).tobytes(), candidate)
        return sorted(map_in_threads(self._fit_weights, list(distinct.values())[:_BEAM_WIDTH]), key=_get_cost)

    def _fit_weights(self, candidate: Candidate) -> Candidate:
        """Take Gauss–Newton steps on the time unit and the nonzero weights."""
        active = np.flatnonzero(candidate.weights)

        def apply_step(step: Array) -> Candidate:
            weights = candidate.weights.copy()
            weights[active] += _DIFFERENCE_STEP * np.abs(weights).max() * step[1:]
            duration = candidate.interval_duration * np.exp(_DIFFERENCE_STEP * step[0])
            return replace(candidate, weights=weights, interval_duration=duration)

        for length in (_SHORT_LENGTH, _SHORT_LENGTH, _SHORT_LENGTH, _LONG_LENGTH):
            probes = np.kron([[1], [-1]], np.eye(len(active) + 1))
            results = [self._score(apply_step(probe), length, np.sign(candidate.scale)).residuals for probe in probes]
            if any(residuals is None for residuals in results):
                break
            forward, backward = np.split(np.array(results), 2)
            step = np.linalg.lstsq((forward - backward).T / 2, -(forward + backward).mean(axis=0) / 2)[0]
            candidate = apply_step(step / max(1, np.abs(step).max() / _MAX_STEP))
        return self._score(candidate, _LONG_LENGTH)

    def _fit_time(self, weights: Array) -> Candidate:
        """Return the candidate with the time unit in which its increments are as large as the data's."""
        # The rate of Lorenz 96 grows about as F^(2/3), and this gives its interval of 0.05 at F = 8.
        duration = 0.2 / np.abs(weights).sum() ** (2 / 3)
        for _ in range(2):
            if (series := self._simulate(Candidate(weights, duration), _SHORT_LENGTH // 4)) is None:
                return Candidate(weights)
            ratio = self._increment_std * series.std() / np.sqrt(np.mean(np.diff(series) ** 2) + 1e-30)
            duration *= np.clip(ratio, 1 / 5, 5)
        return Candidate(weights, duration)

    def _score(self, candidate: Candidate, length: int, required_sign: float | None = None) -> Candidate:
        """Return the candidate with the units and residuals of a simulation, for the better sign of x."""
        if (series := self._simulate(candidate, length)) is None:
            return replace(candidate, residuals=None)
        mean, std = float(series.mean()), float(series.std())
        noise = self._noise_std * np.random.default_rng(0).standard_normal(series.shape, dtype=np.float32)
        series = ((series - mean) * np.sqrt(max(1 - self._noise_std**2, 0)) / std).astype(np.float32) + noise
        moments = _compute_moments(series, np.roll(series, -self._site_spacing, axis=0)).mean(axis=0)
        # Adjacent sites of a simulation are correlated, so half of them count as independent.
        standard_error = np.sqrt(1 / self._block_count + 2 * _BLOCK_LENGTH / series.size)
        by_sign = (
            replace(candidate, mean=mean, scale=sign * std, residuals=(moments - target) @ whitening / standard_error)
            for sign, (target, whitening) in self._targets.items()
            if required_sign in (None, sign)
        )
        return min(by_sign, key=_get_cost)

    def _simulate(self, candidate: Candidate, length: int) -> Array | None:
        """Return shape (sites, length), or None if the candidate diverges or reaches a fixed point."""
        state = 0.3 * np.random.default_rng(self._seed).normal(size=(1, self._ring_size))
        coefficients, sites = self.build_coefficients(candidate), np.arange(self._ring_size)
        series = integrate_ring(state, coefficients, candidate.interval_duration, 2, _SPIN_UP_LENGTH + length, sites)
        series = np.ascontiguousarray(series[0, _SPIN_UP_LENGTH:].T)
        is_bounded = (np.abs(series) < _DIVERGED_STATE).all()
        return series if is_bounded and series[:, -50:].std(axis=1).mean() > _MIN_MOVING_STD else None


def _compute_spacings(model: RingModel) -> Array:
    return np.diff(model.sites, append=model.sites[0] + model.size)


def _find_modal_spacing(model: RingModel) -> int:
    """The most frequent distance from an observed site to the next."""
    return int(np.bincount(_compute_spacings(model)).argmax())


def _extract_blocks(training: Segment, model: RingModel) -> Array:
    """Half-overlapping blocks of an observed site and of the next one, shape (2, blocks, _BLOCK_LENGTH)."""
    row_count = _BLOCK_LENGTH * model.shooting_interval
    channels = np.flatnonzero(_compute_spacings(model) == _find_modal_spacing(model))
    ends = subsample_evenly(
        training.find_origins(row_count, 0)[:: row_count // 2], max(1, _MAX_BLOCKS // len(channels))
    )
    blocks = training.inputs[ends[:, None] - np.arange(row_count, 0, -model.shooting_interval)].swapaxes(1, 2)
    return np.array([blocks[:, (channels + k) % len(model.sites)].reshape(-1, _BLOCK_LENGTH) for k in (0, 1)])


def _compute_moments(series: Array, neighbor: Array) -> Array:
    """Each block's moments up to order 4 of value, slope and curvature, and its lagged auto- and cross-moments."""
    margin = max(_CROSS_LAGS)

    def shift(values: Array, lag: int) -> Array:
        return values[:, margin + lag : values.shape[1] - margin + lag : 2]

    value, previous, following = shift(series, 0), shift(series, -1), shift(series, 1)
    local = [value, following - previous, following - 2 * value + previous]
    products = [first * second for first, second in itertools.combinations_with_replacement(local, 2)]
    squares = [products[0], products[3], products[5]]
    groups = [
        (local + products, local + [shift(series, lag) for lag in _AUTO_LAGS]),
        ([value, squares[0]], [shift(neighbor, lag) for lag in _CROSS_LAGS]),
        (squares[:2], squares),
    ]
    means = [np.stack(left, axis=1) @ np.stack(right, axis=2) / value.shape[1] for left, right in groups]
    return np.hstack([mean.reshape(len(series), -1) for mean in means]).astype(float)


def _fit_whitening(moments: Array) -> Array:
    """The whitening matrix for one block's moments, without their linear dependencies."""
    stds = moments.std(axis=0) + 1e-12
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov((moments / stds).T))
    is_independent = eigenvalues > 1e-9
    regularized = eigenvalues[is_independent] + 1e-3 + moments.shape[1] / len(moments) / 10  # more for fewer blocks
    return eigenvectors[:, is_independent] / np.sqrt(regularized) / stds[:, None]
