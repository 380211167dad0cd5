"""Selection of the lagged values that predict a channel's next value.

The method is forward selection by orthogonal least squares, followed by backward elimination. Each step evaluates only
a shortlist, which is found by correlating the current residual with all lags at once (iterative sure independence
screening). A step must pass a likelihood ratio test with Bonferroni's correction for the number of candidates.
"""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy import fft
from scipy.special import chdtri

from l96exp.arrays import Array
from l96exp.data.timescale import crop_series
from l96exp.data.windows import Segment

type LaggedValue = tuple[int, int]  # the lag and the channel
type Effect = tuple[LaggedValue, ...]  # one value for a main effect, two for an interaction

_SIGNIFICANCE = 0.01  # the family-wise error rate of one step
_COLLINEARITY_TOLERANCE = 1e-6  # relative norm of a term; about ten times float32's rounding error
# Heuristics. Candidates are compared at a low degree. Given enough examples, a selected value is fitted at a higher
# one, or else later steps would select other lags only to reduce its approximation error.
_SCREENING_DEGREE, _FITTING_DEGREE, _INTERACTION_DEGREE = 4, 8, 2
_MIN_EXAMPLES_PER_TERM, _AMPLE_EXAMPLES = 4, 500
_FENCE_QUANTILES, _FENCE_MARGIN = (0.05, 0.95), 0.25  # powers saturate here, at ±2.5 standard deviations if Gaussian
_SHORT_LAG, _SAME_LAG_FRACTION = 4, 0.25  # every search range covers a short lag, and this much beyond a long one
# Cost limits.
_MAX_EXAMPLES = 2000
_MAX_SCREENED_VALUES = 50_000  # origins * channels, but at least _MAX_EXAMPLES origins
_SHORTLIST_SIZE = 64  # this many of the target's newest lags, and as many screened candidates


def select_lags(segment: Segment, target: int, max_lag: int, *, nonlinear: bool, max_count: int = 8) -> Array:
    """Select the lagged values, of any channel, that significantly improve a one-step forecast of one channel.

    Args:
        segment: The series.
        target: The index of the channel to forecast.
        max_lag: The longest lag to consider. Lag 1 is the newest row.
        nonlinear: Consider polynomials and pairwise interactions, and not only linear effects.
        max_count: The selection stops at this many values, or at one more if the last step adds an interaction.

    Returns:
        (values, 2): the lag and the channel of each value, in the order of their selection.
    """
    origins = segment.find_origins(max_lag, 1)
    origins = origins[~np.isnan(segment.values[origins, target])]
    origins = origins[-max(_MAX_SCREENED_VALUES // segment.values.shape[1], _MAX_EXAMPLES) :]
    degree = 1 if not nonlinear else _FITTING_DEGREE if len(origins) >= _AMPLE_EXAMPLES else _SCREENING_DEGREE
    if len(origins) < _MIN_EXAMPLES_PER_TERM * (degree + 1) or not np.ptp(segment.values[origins, target]):
        return np.empty((0, 2), int)
    first_row = origins[0] - max_lag
    terms = _expand_polynomials(segment.inputs[first_row : origins[-1]], degree)
    if len(origins) > _MAX_EXAMPLES:
        origins = np.sort(np.random.default_rng(0).choice(origins, _MAX_EXAMPLES, replace=False))
    selector = _StepwiseSelector(terms, origins - first_row, segment.values[origins, target], max_lag)
    return np.array(selector.run(target, max_count).lagged_values, int).reshape(-1, 2)


def find_long_lags(series: Array, max_lag: int) -> list[int]:
    """Return up to two long lags of a series (rows, channels) that a window search must cover, in ascending order.

    Lags that are selected early take precedence. A lag close to an earlier selected one counts as the same.
    """
    segment = Segment.from_values(crop_series(series))
    max_lag = min(max_lag, len(segment) // 3)
    ranked_lags: list[tuple[int, int]] = []
    for target in range(segment.values.shape[1] if max_lag > _SHORT_LAG else 0):
        lags = select_lags(segment, target, max_lag, nonlinear=True)[:, 0]
        is_duplicate = np.tril(np.abs(lags - lags[:, None]) <= np.ceil(_SAME_LAG_FRACTION * lags), -1).any(axis=1)
        ranked_lags += enumerate(lags[(lags > _SHORT_LAG) & ~is_duplicate].tolist())
    ranked_lags.sort(key=lambda rank_and_lag: (rank_and_lag[0], -rank_and_lag[1]))
    return sorted(list(dict.fromkeys(lag for _, lag in ranked_lags))[:2])


@dataclass(frozen=True)
class _Regression:
    """A least-squares fit to some effects."""

    effects: tuple[Effect, ...]
    basis: Array  # (terms, examples), orthonormal
    residual: Array  # (examples,)
    penalty: float  # the sum of the effects' critical values

    @property
    def lagged_values(self) -> list[LaggedValue]:
        return list(dict.fromkeys(value for effect in self.effects for value in effect))

    def compute_gain(self, reduced: _Regression) -> float:
        """Return the likelihood ratio statistic against a reduced model, minus its critical value.

        The statistic is the smaller of the Gaussian and the Laplace one. The Gaussian one alone would accept a lag at
        which two outliers coincide.
        """
        residuals = np.abs([reduced.residual, self.residual]) + _COLLINEARITY_TOLERANCE
        scales = np.array([np.linalg.norm(residuals, axis=1), residuals.sum(axis=1)])
        statistic = 2 * len(self.residual) * np.log(scales[:, 0] / scales[:, 1]).min()
        return float(statistic - (self.penalty - reduced.penalty))


class _StepwiseSelector:
    """Stepwise regression of `response` on the `terms` (channels, degrees, rows) at each lag before the `origins`."""

    def __init__(self, terms: Array, origins: Array, response: Array, max_lag: int) -> None:
        self.terms, self.origins, self.max_lag = terms, origins, max_lag
        self.is_nonlinear = terms.shape[1] > 1
        self.fft_length = fft.next_fast_len(terms.shape[2] + 1, real=True)
        self.spectra = fft.rfft(terms[:, :_SCREENING_DEGREE].astype(np.float32), self.fft_length).conj()
        constant = np.full((1, len(origins)), len(origins) ** -0.5)
        self.null_model = _Regression((), constant, (response - response.mean()) / response.std(), 0.0)

    def run(self, target: int, max_count: int) -> _Regression:
        model = self._select_forward(target, max_count)
        for effect in model.effects[:-1]:  # an early effect may be a proxy for later ones
            reduced = self._add_effects(self.null_model, *(other for other in model.effects if other != effect))
            model = model if model.compute_gain(reduced) > 0 else reduced
        return model

    def _select_forward(self, target: int, max_count: int) -> _Regression:
        model, max_terms = self.null_model, len(self.origins) // _MIN_EXAMPLES_PER_TERM
        while len(model.lagged_values) < max_count and model.residual.std() > _COLLINEARITY_TOLERANCE:
            shortlist = self._screen_candidates(model, target)
            terms = np.array([self._get_terms(value, _SCREENING_DEGREE) for value in shortlist])
            effects: list[Effect] = [(shortlist[_find_main_effect(terms, model)],)]
            if self.is_nonlinear and len(shortlist) > 1:
                effects.append(tuple(shortlist[index] for index in _find_interaction(terms, model.residual)))
            proposals = (self._add_effects(model, effect) for effect in effects)
            feasible = (proposal for proposal in proposals if len(proposal.basis) <= max_terms)
            best = max((model, *feasible), key=functools.partial(_Regression.compute_gain, reduced=model))
            if best is model:
                break
            model = best
        return model

    def _screen_candidates(self, model: _Regression, target: int) -> list[LaggedValue]:
        """Return the shortlist. An interaction without main effects shows in the residual's magnitude."""
        scores = np.zeros((len(self.terms), self.max_lag))
        for signal in (model.residual, np.abs(model.residual))[: 1 + self.is_nonlinear]:
            padded = np.zeros(self.fft_length, np.float32)
            padded[self.origins] = (signal - signal.mean()) / max(signal.std(), _COLLINEARITY_TOLERANCE)
            correlations = fft.irfft(fft.rfft(padded) * self.spectra, self.fft_length)[..., 1 : self.max_lag + 1]
            scores += np.square(correlations).sum(axis=1)
        scores[target, :_SHORTLIST_SIZE] = np.inf
        for lag, channel in model.lagged_values:
            scores[channel, lag - 1] = np.inf
        count = min(2 * _SHORTLIST_SIZE, scores.size)
        channels, lag_indices = np.unravel_index(np.argpartition(-scores, count - 1, axis=None)[:count], scores.shape)
        return sorted(zip((lag_indices + 1).tolist(), channels.tolist()))

    def _get_terms(self, value: LaggedValue, degree: int = _FITTING_DEGREE) -> Array:
        lag, channel = value
        return self.terms[channel, :degree].take(self.origins - lag, axis=1)

    def _add_effects(self, model: _Regression, *effects: Effect) -> _Regression:
        if not effects:
            return model
        extended = _Regression((*model.effects, *effects), model.basis, model.residual, model.penalty)
        blocks = [self._get_terms(value) for value in extended.lagged_values[len(model.lagged_values) :]]
        for effect in (effect for effect in effects if len(effect) == 2):
            first, second = (self._get_terms(value, _SCREENING_DEGREE) for value in effect)
            blocks.append((first[:, None] * second).reshape(-1, len(self.origins)))
        if not blocks:
            return model
        level = _SIGNIFICANCE / (self.max_lag * len(self.terms))
        penalty = model.penalty + sum(chdtri(len(block), level) for block in blocks)
        terms = np.vstack(blocks)
        terms -= terms @ model.basis.T @ model.basis
        variances, axes = np.linalg.eigh(terms @ terms.T)
        is_independent = variances > _COLLINEARITY_TOLERANCE**2 * len(self.origins)
        basis = (axes[:, is_independent] / np.sqrt(variances[is_independent])).T @ terms
        residual = model.residual - basis @ model.residual @ basis
        return _Regression(extended.effects, np.vstack([model.basis, basis]), residual, penalty)


def _expand_polynomials(series: Array, degree: int) -> Array:
    """Return (channels, degree, rows): each channel's orthonormal polynomials, with zeros for missing rows."""
    is_valid = ~np.isnan(series).any(axis=1)
    values = series[is_valid]
    low, high = np.quantile(values, _FENCE_QUANTILES, axis=0)
    radius = (0.5 + _FENCE_MARGIN) * (high - low)
    scaled = ((values - (low + high) / 2) / np.where(radius > 0, radius, 1)).T
    powers = chebvander(np.clip(scaled, -1, 1), degree)  # clipping keeps outliers from dominating the powers
    powers[..., 1] = scaled
    orthonormal, r_factor = np.linalg.qr(powers)
    is_independent = np.abs(np.diagonal(r_factor, axis1=1, axis2=2)) > _COLLINEARITY_TOLERANCE * np.sqrt(len(values))
    terms = np.zeros((series.shape[1], degree, len(series)))
    terms[..., is_valid] = (orthonormal * is_independent[:, None]).swapaxes(1, 2)[:, 1:] * np.sqrt(len(values))
    return terms


def _find_main_effect(terms: Array, model: _Regression) -> int:
    """Return the first candidate in `terms` (candidates, degrees, examples) that explains the most of the residual."""
    candidate_count, degree, example_count = terms.shape
    flat_terms = terms.reshape(-1, example_count)
    projections = (flat_terms @ model.basis.T).reshape(candidate_count, degree, -1)
    grams = terms @ terms.swapaxes(1, 2) - projections @ projections.swapaxes(1, 2)
    grams += _COLLINEARITY_TOLERANCE**2 * example_count * np.eye(degree)
    covariances = (flat_terms @ model.residual).reshape(candidate_count, degree, 1)
    explained = (covariances * np.linalg.solve(grams, covariances)).sum(axis=(1, 2))
    return int(np.argmax(explained >= (1 - _COLLINEARITY_TOLERANCE) * explained.max()))


def _find_interaction(terms: Array, residual: Array) -> tuple[int, int]:
    """Return the two candidates whose products correlate most with the residual."""
    flat_terms = terms[:, :_INTERACTION_DEGREE].reshape(-1, len(residual)).astype(np.float32)
    covariances = (flat_terms * (residual / residual.std()).astype(np.float32)) @ flat_terms.T
    scores = np.square(covariances).reshape(len(terms), _INTERACTION_DEGREE, len(terms), -1).sum(axis=(1, 3))
    first, second = np.triu_indices(len(terms), 1)
    best = scores[first, second].argmax()
    return int(first[best]), int(second[best])
