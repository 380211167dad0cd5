"""Combination weights from backtest errors, for each range of leads and each channel.

The weights are exponential in the logarithm of the loss, as in AFTER (Yang 2004) and in Bayesian model averaging:

    weight ∝ prior * loss ** -evidence

`evidence` grows with the number of independent forecasts. A long series therefore selects one model, and a short one
averages, with a prior for exponential smoothing. Equal blends of two candidates compete as well.

The comment above each group of constants names the data on which it was set.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from l96exp.arrays import Array
from l96exp.models.base import FAILED_ERROR, Task
from l96exp.parameters.groups import MAX_HORIZON
from l96exp.valid_time import VALID_ERROR

_NAIVE = ("climatology", "persistence", "seasonal_naive")
_CLOSED_FORM = (*_NAIVE, "smoothing", "drift")  # cheap and stable at any lead
_RANGE_EDGES = np.unique(np.geomspace(1, 2 * MAX_HORIZON, 31).round().astype(int)) - 1  # each 1.5 times the last

# Set on holdouts from the M3 monthly histories and on the dysts training files (`benchmarks.m3 --development` and
# `benchmarks.series dysts_train`). The learned models' hyperparameters saw the backtest's rows, hence their low priors.
_PRIORS = {"smoothing": 1.0, "autoregression": 0.05, "persistence": 0.03, "seasonal_naive": 0.03}
_STATIONARY_PRIORS = _PRIORS | {"smoothing": 0.3, "linear": 0.3, "autoregression": 0.3, "kernel": 0.03, "drift": 0.03}
_DEFAULT_PRIOR, _PAIR_PRIOR = 0.1, 0.3
_PRIOR_ROWS = 200  # with more training rows, the log prior is scaled down in proportion
_MIN_RELIABLE_ROWS = 100  # with fewer, it is scaled up in proportion, and stationarity is not assumed
_FIRST_LEAD_EVIDENCE, _MAX_FIRST_LEAD_EXCESS = 2, 2  # skill at the first lead adds to the prior at the other leads
_EVIDENCE_PER_FORECAST, _MIN_EVIDENCE = 0.4, 8

# For long series, set on taylor.csv with 2,800 and 3,427 rows. They take effect as the prior above is scaled down.
_NAIVE_LOG_PRIOR = 3.5  # the best naive forecast gets more prior weight than all others together
_MAX_NAIVE_EXCESS = 0.4  # in log loss; that prior breaks near ties, so it vanishes for a clearly worse forecast
_NAIVE_CYCLE_FRACTION = 0.5  # at shorter leads it is reduced, since a seasonal naive forecast ignores the newest rows
_SMOOTHING_LOG_PRIOR = -2.5  # the two near-duplicates would otherwise count double in every blend
_STALE_INDEX_ERROR = 0.45  # fixed seasonal indices err this much more on later rows than in the backtest
_KERNEL_OPTIMISM = 0.1  # on seasonal data `kernel` errs at least this much more on later rows than in the backtest
_OLDEST_WEIGHT = 0.3  # of the first origin relative to the last, because a seasonal pattern changes

# For long series, set on validation rows of the laser and of simulated forced and piecewise-linear oscillators.
_MIN_VALID_FRACTION = 0.1  # a smaller fraction of valid forecasts has little effect on the loss
_MAX_REWARDED_ERROR_RATIO = 1.1  # to the best closed-form mean error; above it, valid forecasts do not reduce the loss
_ANALOGUE_LOSS_FACTOR = 1.3  # few forecasts are independent at long leads, and the analogue was selected on them

_MAX_PREDICTABLE_ERROR = VALID_ERROR / 3  # at lead 1; with more, noise and not chaos ends most valid times
_MIN_LOSS, _MAX_ERROR = 1e-9, 100  # in standard deviations: below float32 rounding, and certain divergence

# Heuristics.
_RELIABLE_ORIGINS = 30  # with fewer, a channel's own losses count proportionally less than the pooled ones
_MAX_POOLED_EXCESS = 0.3  # bounds one channel's influence on the others, in log loss
_MIN_WEIGHTS = (0.1, 0.03)  # on a long and a short series; a smaller weight is dropped, which saves a rollout
_SKILL_RATIO = 0.9  # a forecast has skill while its error is below this fraction of the simpler one's
_MIN_GROWTH_EXPONENT = 0.25  # bounds how far beyond the backtest a model is used
_MAX_POLYNOMIAL_EXPONENT = 1.5  # an error that grows faster than this power of the lead is taken to be exponential
_GROWTH_RANGES = 2  # the growth is measured over this many ranges
_TRANSITION_LEAD_RATIO = 2  # the transition to the fallback spans this ratio of leads; skill delays it at least as much


@dataclass(frozen=True)
class LeadRange:
    """The result of one range of leads. Arrays are (candidates, channels), with one channel on a ring.

    Attributes:
        lead: The middle of the range.
        mean_errors: Mean absolute errors, in standard deviations.
        excess: (blends, channels) the logarithm of each loss over the lowest one.
        weights: The combination weights.
        fallback_weights: The weights of the closed-form candidates alone, for leads beyond the backtest.
        error_ratio: (channels,) the best learned model's mean error over the best closed-form one's.
    """

    lead: float
    mean_errors: Array
    excess: Array
    weights: Array
    fallback_weights: Array
    error_ratio: Array

    @property
    def has_skill(self) -> Array:
        """Whether a learned model clearly beats the closed-form forecasts, (channels,)."""
        return self.error_ratio < _SKILL_RATIO


class RangeWeighter:
    """Accumulates a `LeadRange` for each range of leads, from backtests of increasing horizon.

    Args:
        names: The candidates' names, which include climatology and persistence.
        task: The task on which they were fitted.
        row_count: The number of rows that the backtests forecast.
        is_drifting: (channels,) whether the mean is nonstationary.
    """

    def __init__(self, names: Sequence[str], task: Task, row_count: int, is_drifting: Array) -> None:
        self.ranges: list[LeadRange] = []
        self._horizon, self._row_count, self._is_ring = 0, row_count, task.ring is not None
        self._has_inputs, self._longest_cycle = bool(task.exogenous), max(task.cycles, default=0)
        self.targets = np.zeros(1, int) if self._is_ring else task.targets
        self._is_drifting = np.zeros(1, bool) if self._is_ring else is_drifting
        self._is_closed_form, self._climatology = np.isin(names, _CLOSED_FORM), names.index("climatology")
        self._naive = np.flatnonzero(np.isin(names, _NAIVE))
        singles = np.eye(len(names))
        self._blends = np.vstack([singles, *(sum(pair) / 2 for pair in itertools.combinations(singles, 2))])
        shortness = max(1, _MIN_RELIABLE_ROWS / len(task.train))
        priors = _PRIORS if shortness > 1 or self._is_drifting[self.targets].any() else _STATIONARY_PRIORS
        log_priors = np.log([priors.get(name, _DEFAULT_PRIOR) for name in names])
        self._prior_strength = min(1, _PRIOR_ROWS / len(task.train))
        self._log_priors = shortness * self._prior_strength * self._blends @ log_priors
        is_smoothing = self._is_closed_form & ~np.isin(names, _NAIVE)
        self._log_priors += (1 - self._prior_strength) * _SMOOTHING_LOG_PRIOR * (self._blends @ is_smoothing)
        self._log_priors[len(names) :] += np.log(_PAIR_PRIOR)
        self._error_factors = 1 + (1 - self._prior_strength) * _STALE_INDEX_ERROR * is_smoothing * bool(task.cycles)
        self._loss_factors = np.where(self._blends @ np.isin(names, "analogue"), _ANALOGUE_LOSS_FACTOR, 1)
        self._loss_factors *= 1 + (1 - self._prior_strength) * _KERNEL_OPTIMISM * bool(task.cycles) * (
            self._blends @ np.isin(names, "kernel") > 0
        )
        self._oldest_weight = _OLDEST_WEIGHT ** ((1 - self._prior_strength) * bool(task.cycles))
        self._min_weight = np.interp(self._prior_strength, (0, 1), _MIN_WEIGHTS)

    def add_backtest(self, forecasts: Array, truth: Array) -> None:
        """Weigh the leads that no earlier backtest covered.

        Args:
            forecasts: (candidates, origins, horizon, channels); NaN counts as a failed forecast.
            truth: (origins, horizon, channels), with NaN where it is unobserved.
        """
        is_observed = ~np.isnan(truth)
        errors = np.nan_to_num((forecasts - truth).astype(np.float32), copy=False, nan=FAILED_ERROR)
        errors = np.clip(errors, -_MAX_ERROR, _MAX_ERROR, out=errors)
        errors *= self._error_factors[:, None, None, None] * is_observed
        edges = np.unique(np.clip(_RANGE_EDGES, self._horizon, truth.shape[1]))

        origin_weights = np.geomspace(self._oldest_weight, 1, len(truth), dtype=np.float32)

        def sum_ranges(values: Array) -> Array:
            sums = np.add.reduceat(np.tensordot(origin_weights, values, 1), edges[:-1], dtype=float)
            return sums.sum(axis=1, keepdims=True) if self._is_ring else sums

        counts = sum_ranges(is_observed)
        statistics = np.empty((len(counts), 3, len(self._blends), counts.shape[1]))
        for index, blend in enumerate(self._blends):
            first, last = np.flatnonzero(blend)[[0, -1]]
            absolute = np.abs(errors[first] + errors[last]) / 2
            is_valid = np.logical_and.accumulate(absolute <= VALID_ERROR, axis=1) & is_observed
            for statistic, values in enumerate((absolute, np.sqrt(np.sqrt(absolute)), is_valid)):
                statistics[:, statistic, index] = sum_ranges(values) / np.maximum(counts, self._oldest_weight)
        for lead, count, range_statistics in zip((edges[:-1] + 1 + edges[1:]) / 2, counts, statistics):
            if count.any():
                self.ranges.append(self._weigh_range(float(lead), len(truth), *range_statistics))
        self._horizon = edges[-1]

    def extrapolate_weights(self) -> tuple[Array, Array]:
        """Return leads (knots,) up to `MAX_HORIZON`, and the weights (candidates, knots, channels) at them.

        Beyond the backtest, the last range's weights hold until the learned model's error is expected to reach the
        closed-form one's, and then change to the fallback weights. Skill from exogenous inputs is permanent.
        """
        last, earlier = self.ranges[-1], self.ranges[-min(len(self.ranges), 1 + _GROWTH_RANGES)]
        span, remaining_growth = max(last.lead / earlier.lead, _TRANSITION_LEAD_RATIO), -np.log(last.error_ratio)
        exponent = np.maximum(np.log(last.error_ratio / earlier.error_ratio) / np.log(span), _MIN_GROWTH_EXPONENT)
        exponential_factor = 1 + (1 - 1 / span) * remaining_growth / (exponent * np.log(span))
        factor = np.where(exponent > _MAX_POLYNOMIAL_EXPONENT, exponential_factor, np.exp(remaining_growth / exponent))
        transition_lead = self._horizon * np.where(last.has_skill, np.maximum(factor, _TRANSITION_LEAD_RATIO), 1)

        far_leads = _RANGE_EDGES[self._horizon < _RANGE_EDGES]
        fallback_fraction = np.clip(np.log(far_leads[:, None] / transition_lead) / np.log(_TRANSITION_LEAD_RATIO), 0, 1)
        fallback_fraction *= ~(self._has_inputs & last.has_skill)
        far_weights = (1 - fallback_fraction) * last.weights[:, None] + fallback_fraction * last.fallback_weights[
            :, None
        ]
        weights = np.hstack([np.stack([lead_range.weights for lead_range in self.ranges], axis=1), far_weights])
        # A channel that is only an input is never reported, so it must not keep another candidate in use.
        is_target = np.isin(np.arange(weights.shape[2]), self.targets)
        weights[..., ~is_target] = weights[..., is_target].mean(axis=2, keepdims=True)
        return np.append([lead_range.lead for lead_range in self.ranges], far_leads), weights

    def _weigh_range(
        self, lead: float, origin_count: int, mean_errors: Array, mean_roots: Array, valid_fractions: Array
    ) -> LeadRange:
        """Weigh one range, from each blend's statistics (blends, channels)."""
        candidate_count, mean_errors = self._blends.shape[1], mean_errors + _MIN_LOSS
        single_errors = mean_errors[:candidate_count]
        closed_form_error = single_errors[self._is_closed_form].min(axis=0)
        # The power mean with exponent 1/4, set with the priors, is robust to a few diverged forecasts.
        losses = (mean_roots**4 + _MIN_LOSS) * self._loss_factors[:, None]
        # It underweights large errors, so a mean error above the best baseline's is a further penalty.
        losses *= np.maximum(mean_errors / closed_form_error, 1)
        # Under chaos, averaging lowers the mean error but ends the forecasts that are still valid.
        first_errors = self.ranges[0].mean_errors if self.ranges else single_errors
        is_rewarded = mean_errors < _MAX_REWARDED_ERROR_RATIO * closed_form_error
        is_rewarded &= first_errors.min(axis=0) < _MAX_PREDICTABLE_ERROR
        losses /= (is_rewarded * valid_fractions + _MIN_VALID_FRACTION) ** (1 - self._prior_strength)
        excess = np.log(losses / losses.min(axis=0))

        pooled = np.minimum(excess[:, self.targets], _MAX_POOLED_EXCESS).mean(axis=1, keepdims=True)
        pooled_fraction = 1 - 1 / len(self.targets)
        own_fraction = 1 - pooled_fraction * max(0, 1 - origin_count / _RELIABLE_ORIGINS)
        evidence = max(_EVIDENCE_PER_FORECAST * min(self._row_count / lead, origin_count), _MIN_EVIDENCE)
        scores = self._log_priors[:, None] - evidence * (own_fraction * excess + pooled_fraction * pooled)
        best_naive = self._naive[single_errors[self._naive].argmin(axis=0)]
        naive_index = best_naive, np.arange(len(best_naive))
        closeness = np.maximum(1 - (excess[naive_index] / _MAX_NAIVE_EXCESS) ** 2, 0)
        closeness *= min(1, lead / (_NAIVE_CYCLE_FRACTION * self._longest_cycle or 1))
        scores[naive_index] += (1 - self._prior_strength) * closeness * _NAIVE_LOG_PRIOR
        if self._prior_strength < 1:  # with this many rows, detected drift is reliable
            scores[(self._blends[:, self._climatology, None] > 0) & self._is_drifting] = -np.inf
        if self.ranges:
            first_excess = np.minimum(self.ranges[0].excess, _MAX_FIRST_LEAD_EXCESS)
            scores -= self._prior_strength * _FIRST_LEAD_EVIDENCE * first_excess

        # Far ahead, a drifting channel has no climatology, and a stationary one without a cycle has nothing else.
        is_climatology = np.arange(candidate_count)[:, None] == self._climatology
        is_unpredictable = closed_form_error > _SKILL_RATIO * single_errors[self._climatology]
        is_allowed = np.where(self._is_drifting, ~is_climatology, is_climatology | ~is_unpredictable)
        is_excluded = self._blends @ ~(is_allowed & self._is_closed_form[:, None]) > 0
        weights, fallback_weights = map(self._normalize, (scores, np.where(is_excluded, -np.inf, scores)))
        error_ratio = single_errors[~self._is_closed_form].min(axis=0) / closed_form_error
        return LeadRange(lead, single_errors, excess, weights, fallback_weights, error_ratio)

    def _normalize(self, scores: Array) -> Array:
        """Convert the blends' log weights to the candidates' weights."""
        weights = self._blends.T @ softmax(scores, axis=0)
        weights[weights < np.minimum(self._min_weight, weights.max(axis=0))] = 0
        return weights / weights.sum(axis=0)
