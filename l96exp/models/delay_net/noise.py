"""Estimation and removal of the noise that a history has in excess of the training data's.

The delay vectors of a smooth series have principal components of nearly zero variance. White noise, rounding included,
adds the same variance to every component, so the smallest ones reveal its level. The Wiener filter for that level is
the best linear estimate of the clean history.
"""

from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import Task
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.common.whitening import MAX_LINEAR_EXAMPLES, compute_covariance_factor
from l96exp.packing import stored_as

_MIN_STD = 1e-8  # just below float32's rounding error on standardized data
# Heuristics; `benchmarks.rounding` measures their combined effect.
_MAX_NOISE_STD, _LEVELS_PER_DECADE = 0.2, 4
_TEST_COMPONENT_COUNT = 16  # the smallest components, from which the level is estimated
_DEGREES_OF_FREEDOM = 4  # of their Student's t likelihood; a Gaussian would mistake a sharp, clean peak for noise
_CLEAN_QUANTILE = 0.99  # this fraction of the training histories must be classified as clean
_AUGMENTED_FRACTION = 0.25  # of the multi-step network's training windows


@dataclass(frozen=True)
class NoiseFilter:
    """A bank of Wiener filters, one per noise level. Level 0 is the identity."""

    centre: Array  # (inputs,) the mean delay vector
    components: Array = stored_as("axes")  # (components, inputs), by decreasing variance
    component_stds: Array = stored_as("spreads")  # (components,)
    noise_stds: Array = stored_as("noises")  # (levels,)
    min_detectable_level: int = stored_as("first_detectable")  # lower levels are indistinguishable from clean data

    @classmethod
    def build_identity(cls) -> NoiseFilter:
        """Return the filter that classifies every history as clean."""
        return cls(np.empty(0), np.empty((0, 0)), np.empty(0), np.zeros(1), 1)

    @classmethod
    def fit(cls, task: Task, grouping: ChannelGrouping, rng: np.random.Generator) -> NoiseFilter:
        """Fit filters for noise levels from the smallest component's standard deviation up to `_MAX_NOISE_STD`."""
        origin_count = grouping.count_origins(MAX_LINEAR_EXAMPLES)
        training, validation = (
            grouping.embed_delays(
                segment.get_inputs(segment.sample_origins(task.window, 1, origin_count, rng), task.window)
            )
            for segment in (task.training_segment, task.validation_segment)
        )
        centre = training.mean(axis=0)
        _, stds, components = np.linalg.svd(compute_covariance_factor(training - centre, min_ridge=_MIN_STD))
        exponents = np.arange(np.log10(stds[-1]), np.log10(_MAX_NOISE_STD), 1 / _LEVELS_PER_DECADE)
        uncalibrated = cls(centre, components, stds, np.concatenate([[0], 10**exponents]), 1)
        training_levels, validation_levels = (
            uncalibrated.estimate_levels(delays, grouping.group_count) for delays in (training, validation)
        )
        # Some validation histories may truly be noisy, so only their median can raise the threshold.
        level = max(np.quantile(training_levels, _CLEAN_QUANTILE, method="higher"), np.median(validation_levels))
        return replace(uncalibrated, min_detectable_level=int(level) + 1)

    def estimate_levels(self, delays: Array, group_count: int) -> Array:
        """Return each row's maximum-likelihood level, (rows,), pooled over the `group_count` rows of its window."""
        if self.min_detectable_level >= len(self.noise_stds):
            return np.zeros(len(delays), int)
        components, stds = self.components[-_TEST_COMPONENT_COUNT:], self.component_stds[-_TEST_COMPONENT_COUNT:]
        power = np.square((delays - self.centre) @ components.T).reshape(-1, group_count, len(stds)).mean(axis=1)
        deviances = [
            (_DEGREES_OF_FREEDOM + 1) * np.log1p(power / (_DEGREES_OF_FREEDOM * variances)).sum(axis=1)
            + np.log(variances).sum()
            for variances in np.square(stds) + np.square(self.noise_stds[:, None])
        ]
        levels = np.argmin(deviances, axis=0)
        return np.where(levels < self.min_detectable_level, 0, levels).repeat(group_count)

    def filter_delays(self, delays: Array, group_count: int) -> tuple[Array, Array]:
        """Return the denoised delay vectors (rows, inputs) and their levels (rows,)."""
        levels = self.estimate_levels(delays, group_count)
        if (is_noisy := levels > 0).any():
            scores = (delays[is_noisy] - self.centre) @ self.components.T
            delays = delays.copy()
            delays[is_noisy] -= (scores * self._compute_noise_fractions()[levels[is_noisy]]) @ self.components
        return delays, levels

    def denoise(self, history: Array, grouping: ChannelGrouping) -> tuple[Array, Array]:
        """As `filter_delays`, for histories (origins, window, channels)."""
        delays, levels = self.filter_delays(grouping.embed_delays(history), grouping.group_count)
        return grouping.ungroup_rows(delays)[:, ::-1], levels

    def add_noise(self, delays: Array, group_count: int, rng: np.random.Generator) -> Array:
        """Return the delay vectors with noise of a log-uniform level on some windows, for data augmentation."""
        if len(self.noise_stds) == 1:
            return delays
        window_count, (log_low, log_high) = len(delays) // group_count, np.log(self.noise_stds[[1, -1]])
        stds = np.exp(rng.uniform(log_low, log_high, window_count)).repeat(group_count)
        is_noisy = (rng.random(window_count) < _AUGMENTED_FRACTION).repeat(group_count)
        delays = delays.copy()
        delays[is_noisy] += stds[is_noisy, None] * rng.standard_normal((is_noisy.sum(), delays.shape[1]), np.float32)
        return delays

    def compute_added_variance(self, coefficients: Array) -> Array:
        """Return (levels, outputs): what each level adds to the error variance of `delays @ coefficients`."""
        if len(self.noise_stds) == 1:
            return np.zeros((1, coefficients.shape[1]))
        lost_variances = self._compute_noise_fractions() * np.square(self.component_stds)
        return lost_variances @ np.square(self.components @ coefficients)

    def _compute_noise_fractions(self) -> Array:
        """Return the fraction of each component's variance that is noise: (levels, components)."""
        noise_variances = np.square(self.noise_stds[:, None])
        return noise_variances / (noise_variances + np.square(self.component_stds))
