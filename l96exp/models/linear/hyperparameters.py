"""The hyperparameters of one linear regression: its features, its weight sharing and its ridge."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from l96exp.arrays import Array
from l96exp.packing import stored_as

# Weight sharing: one regression for all channels, one per channel, or one in which every channel reads all channels.
SHARED, SEPARATE, JOINT = "shared", "separate", "joint"
# Feature types. The strings are stored.
ALL_LAGS = "rows"  # every row of the window
POOLED = "pooled"  # means over geometrically growing spans, and Fourier coefficients of each period
SEASONAL_LAGS = "echoes"  # for each lead, the newest rows and those one period before the lead or the origin
SELECTED_LAGS = "selected"  # for each channel, individual lagged values of any channels

MAX_LAGS = 800  # bounds the Gram matrix; a longer window is only pooled
MAX_UNSHARED_FEATURES = 250  # over all channels; bounds the cost of SEPARATE and JOINT
_MAX_SELECTED_PRODUCTS = 2_000_000  # channels * features²; bounds each fold's Gram matrices to 16 MB
# Heuristics that define the candidates. Cross-validation selects among them.
_WINDOWS = (1, 2, 3, 5, 8, 16, 32, 64, 128, 256, 512)
_MIN_LONG_WINDOW, _MAX_PERIOD_MULTIPLE = 9, 7
_POOL_EDGES = np.round(1.6 ** np.arange(22))  # up to 19,343 rows
_POOL_NORM_EXPONENT = 0.75  # between a mean (1) and unit variance under white noise (0.5)
_HARMONIC_COUNT, _RECENT_LAG_COUNT, _LAGS_PER_PERIOD = 4, 6, 4


@dataclass(frozen=True)
class LinearHyperparameters:
    """One ridge regression of every lead on features of the window."""

    window: int
    feature_type: str = stored_as("summaries")
    periods: Array = field(default_factory=lambda: np.arange(0))  # in rows
    sharing: str = SHARED
    is_centred: bool = stored_as("centred", default=False)  # subtract the window's mean, to follow a drifting level
    ridge: float = 0.01  # per example
    has_intercept: bool = stored_as("intercept", default=True)  # with centring, the intercept is a trend
    inputs: Array | None = None  # (channels, features, 2): the lags and channels under SELECTED_LAGS

    def build_pooling_matrix(self) -> Array | None:
        """Return the matrix (window, features) that pools one channel, oldest row first; None unless POOLED."""
        if self.feature_type != POOLED:
            return None
        lags = np.arange(self.window)
        pool_indices = np.searchsorted(np.unique(np.minimum(_POOL_EDGES, self.window)), lags, side="right")
        columns = list(pool_indices == np.arange(pool_indices.max() + 1)[:, None])
        for period in self.periods[self.periods <= self.window]:
            in_whole_periods = lags < self.window // period * period
            for harmonic in range(1, min(_HARMONIC_COUNT, (period - 1) // 2) + 1):
                angle = 2 * np.pi * harmonic * lags / period
                columns += [in_whole_periods * np.cos(angle), in_whole_periods * np.sin(angle)]
        matrix = np.array(columns, float).T
        return (matrix / np.abs(matrix).sum(axis=0) ** _POOL_NORM_EXPONENT)[::-1]

    def get_seasonal_lags(self, lead_indices: Array) -> Array:
        """Return (leads, features): the rows that each lead reads under SEASONAL_LAGS, where 0 is the newest."""
        leads, lags = lead_indices[:, None], np.arange(self.window)
        same_phase_lags = self.periods * (leads // self.periods + 1) - leads - 1
        distances = np.broadcast_to(lags / _RECENT_LAG_COUNT, (len(leads), self.window))
        for seasonal_lag in (*same_phase_lags.T[..., None], *self.periods):
            distances = np.minimum(distances, np.abs(lags - seasonal_lag))
        feature_count = _RECENT_LAG_COUNT + _LAGS_PER_PERIOD * len(self.periods)
        return np.argsort(distances, axis=1, kind="stable")[:, :feature_count]


def list_dense_candidates(max_window: int) -> list[LinearHyperparameters]:
    """Return the ALL_LAGS candidates, shortest window first."""
    return [LinearHyperparameters(window, ALL_LAGS) for window in sorted({min(w, max_window) for w in _WINDOWS})]


def list_long_candidates(max_window: int, cycles: tuple[int, ...], lags: Array) -> list[LinearHyperparameters]:
    """Return the long-window candidates for the level, the seasonal periods `cycles` and the selected `lags`."""
    seasons, max_lag = np.array(cycles, int), min(max_window, MAX_LAGS)
    windows = (max_window // 8, max_window // 3, max_window)
    candidates = [LinearHyperparameters(window, POOLED, seasons) for window in windows if window >= _MIN_LONG_WINDOW]
    multiples = np.unique(seasons[:, None] * np.arange(1, _MAX_PERIOD_MULTIPLE + 1))
    for periods in dict.fromkeys(map(tuple, (seasons, multiples, lags))):
        if feasible := [period for period in periods if period <= max_lag]:
            window = min(int(max(feasible)) + _LAGS_PER_PERIOD - 1, max_lag)
            candidates.append(LinearHyperparameters(window, SEASONAL_LAGS, np.array(feasible)))
    longest = int(max([*seasons[seasons <= max_lag]] or [*lags, 0]))
    if longest >= _MIN_LONG_WINDOW:
        candidates.append(LinearHyperparameters(min(longest + longest // 6, max_lag), ALL_LAGS, seasons))
    return candidates


def build_sparse_candidate(
    selected_lags: Mapping[int, Array], channel_count: int, block_size: int
) -> LinearHyperparameters:
    """Build the SELECTED_LAGS candidate.

    Args:
        selected_lags: By target channel, the (values, 2) lags and channels that predict its next value. At least one
            value in all. A value that acts at lag L lies at lag L - h for the lead h rows later.
        channel_count: The number of channels. Those with fewer features than others also read their own newest rows.
        block_size: The number of leads.
    """
    values_by_target = {
        target: [(lag - shift, source) for shift in range(block_size) for lag, source in values.tolist() if lag > shift]
        for target, values in selected_lags.items()
    }
    window = max(lag for values in values_by_target.values() for lag, _ in values)
    max_count = min(MAX_UNSHARED_FEATURES, max(1, int(np.sqrt(_MAX_SELECTED_PRODUCTS / channel_count))))
    count = min(max_count, max(len(set(values)) for values in values_by_target.values()))
    inputs = []
    for channel in range(channel_count):
        padding = [(lag, channel) for lag in range(1, min(window, count) + 1)]
        inputs.append(np.resize(list(dict.fromkeys(values_by_target.get(channel, []) + padding)), (count, 2)))
    return LinearHyperparameters(window, SELECTED_LAGS, sharing=SEPARATE, inputs=np.array(inputs))
