"""The hyperparameters of one kernel regression, and their sampling and mutation in an evolutionary search.

The ranges and mutation widths in `SearchSpace` are priors, set heuristically. Cross-validation selects the values.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.models.kernel.regressor import KERNELS, DelayEmbedding
from l96exp.packing import stored_as

JOINT = -1  # the stencil radius that stands for a single delay vector over all channels
# Cost limits: the length of a delay vector, its dimensions after projection, and the outputs of one regression.
MAX_INPUTS, _MAX_DIMENSIONS, _MAX_OUTPUTS = 400, 64, 120
_PCA_SAMPLE_SIZE = 1000
_MAX_BLOCK_TIME_SCALES = 4  # two thirds of a period
_RIDGE_LIMITS = (1e-14, 100)  # from float64's rounding error to a constant forecast
_SPARSE_LAG_COUNTS = (2, 4, 8)  # of the selected lags, in the initial candidates
_FULL_WINDOW_LAG_COUNT = 16
# Set on validation data of Lorenz 63's x. They only propose a candidate, which validation then ranks.
_SMOOTHED_LAG_COUNT, _SMOOTHED_LAGS_PER_TIME_SCALE, _SMOOTHED_LAG_DECAY = 14, 4, 2.5


@dataclass(frozen=True, kw_only=True)
class KernelHyperparameters:
    """The delay embedding, the distance metric and the regularization of one regression."""

    lag_count: int = stored_as("count")  # evenly spaced lags; may be 0 if there are extra lags
    lag_spacing: int = stored_as("spacing", default=1)
    block_size: int = stored_as("block", default=1)  # rows predicted at once
    extra_lags: Array = stored_as("singles")  # (values, 2): the lag and channel of each individually selected value
    stencil_radius: int = stored_as("reach")  # if the channels share one regression; otherwise JOINT
    # Read the rows between the lags too, and keep the leading principal components, which averages out noise.
    is_smoothed: bool = stored_as("smoothed", default=False)
    lag_decay: float = stored_as("fading", default=0.0)  # the oldest lag has weight exp(-lag_decay)
    whitening: float = 0.0  # the exponent: 0 keeps the principal components' variances, and 1 equalizes them
    kernel: str = "gaussian"
    length_scale: float = stored_as("length", default=3.0)  # in standard deviations of the projected delay vectors
    ridge: float = 1e-8
    linear_scale: float = stored_as("linear", default=1.0)  # the prior standard deviation of a linear term; 0 for none
    jitter: float = 0.0  # the standard deviation of noise added to the training inputs, which stabilizes rollouts
    upsampling_factor: int = stored_as("phases", default=1)  # examples per row; all but one are interpolated
    fitc_weight: float = stored_as("caution", default=0.5)  # of the FITC variance correction; 0 for least squares
    symmetry_centre: float | None = stored_as("mirror", default=None)  # the dynamics are odd about this value
    metric: Array | None = None  # (inputs, dimensions); if learned, it replaces lag_decay and whitening

    @property
    def span(self) -> int:
        """The longest of the evenly spaced lags, or 0 if there are none."""
        return max(0, (self.lag_count - 1) * self.lag_spacing + 1)

    def compute_projection(self, embedding: DelayEmbedding, inputs: Array) -> Array:
        """Return the matrix (inputs, dimensions) into the kernel's space, given delay vectors (examples, inputs)."""
        sample = inputs[:: len(inputs) // _PCA_SAMPLE_SIZE + 1]
        sample = sample - sample.mean(axis=0)
        matrix = self.metric
        if matrix is None:
            span = max(1, self.span)
            weights = np.exp(-self.lag_decay * np.where(embedding.lags <= span, (embedding.lags - 1) / span, 0))
            matrix = np.diag(weights)
            if self.is_smoothed or self.whitening or len(weights) > _MAX_DIMENSIONS:
                weighted = sample * weights
                variances, axes = np.linalg.eigh(weighted.T @ weighted)
                rank = min(_MAX_DIMENSIONS, self.lag_count * np.sum(embedding.lags == 1) + len(self.extra_lags))
                scales = np.sqrt(np.abs(variances[-rank:]) + 1e-8 * variances[-1] + 1e-30)  # floors avoid 0 / 0
                matrix = weights[:, None] * axes[:, -rank:] / scales**self.whitening
        spread = np.sqrt(np.square(sample @ matrix).sum(axis=1).mean())
        return matrix / (self.length_scale * max(spread, 1e-12))


@dataclass(frozen=True)
class SearchSpace:
    """The hyperparameters that are feasible for one task."""

    window: int
    time_scale: float  # in rows; see `estimate_time_scale`
    channel_count: int = stored_as("channels")
    stencil_radii: Array = stored_as("reaches")  # sampled uniformly, so a repeated value is more likely
    max_upsampling_factor: int = stored_as("phases")
    selected_lags: Array = stored_as("informative")  # (values, 2) candidates for `extra_lags`, best first

    def build_embedding(self, parameters: KernelHyperparameters) -> DelayEmbedding:
        """Build the delay embedding that `parameters` describe."""
        radius, is_shared = parameters.stencil_radius, parameters.stencil_radius != JOINT
        offsets = np.arange(-radius, radius + 1) if is_shared else np.arange(self.channel_count)
        span, stride = parameters.span, parameters.lag_spacing
        if parameters.is_smoothed:
            stride = min(stride, span * len(offsets) // (MAX_INPUTS // 3) + 1)
        pairs = [(lag, offset) for lag in range(1, span + 1, stride) for offset in offsets.tolist()]
        pairs += [(lag, 0 if is_shared else channel) for lag, channel in parameters.extra_lags.tolist()]
        lags, channels = np.array(list(dict.fromkeys(pairs))).T
        groups = np.arange(self.channel_count if is_shared else 1)
        return DelayEmbedding(lags, (groups[:, None] + channels) % self.channel_count, parameters.block_size)

    def sample(self, rng: np.random.Generator) -> KernelHyperparameters:
        """Sample from the prior."""

        def sample_log_uniform(low: float, high: float) -> float:
            return float(np.exp(rng.uniform(np.log(low), np.log(high))))

        is_multivariate = self.channel_count > 1
        spacing = max(1, round(self.time_scale * sample_log_uniform(0.15, 0.9)))
        parameters = KernelHyperparameters(
            lag_count=round(sample_log_uniform(1, 12) if is_multivariate else sample_log_uniform(2.5, 36)),
            lag_spacing=spacing,
            block_size=max(1, round(spacing * sample_log_uniform(0.7, 2))),
            extra_lags=self.selected_lags[:0],
            stencil_radius=int(rng.choice(self.stencil_radii)),
            is_smoothed=bool(rng.random() < 0.4),
            lag_decay=rng.uniform(0, 3),
            whitening=float(rng.choice([0, 0, 0.3, 0.6])),
            kernel=str(rng.choice(KERNELS)),
            length_scale=sample_log_uniform(0.7, 6),
            ridge=sample_log_uniform(1e-11, 0.1),
            linear_scale=float(rng.choice([0, 0.1, 1])),
            jitter=sample_log_uniform(3e-4, 3e-2) if is_multivariate and rng.random() < 0.5 else 0.0,
            upsampling_factor=int(rng.choice([1, self.max_upsampling_factor])),
        )
        return self._clip(parameters)

    def get_initial_candidates(self, are_lags_complete: bool) -> list[KernelHyperparameters]:
        """Return candidates that the prior rarely yields: the whole window, the selected lags, and the newest rows.

        If `are_lags_complete`, the lags were selected for every target, so their candidates need no other inputs.
        """
        base = replace(self.build_markov_candidate(1), kernel="cauchy", ridge=1e-3, jitter=0.0)
        spacing = -(-self.window // _FULL_WINDOW_LAG_COUNT)
        full_window = replace(base, lag_count=_FULL_WINDOW_LAG_COUNT, lag_spacing=spacing, block_size=spacing)
        candidates = [replace(full_window, is_smoothed=True, lag_decay=1.0)]
        if are_lags_complete and len(self.selected_lags):
            base = replace(base, lag_count=0, stencil_radius=JOINT)
        lag_count = len(self.selected_lags)
        counts = {min(count, lag_count) for count in _SPARSE_LAG_COUNTS}
        if 1 < lag_count < _SPARSE_LAG_COUNTS[-1]:  # the selection ended by itself, so its last lag may be spurious
            counts.add(lag_count - 1)
        for count in sorted(counts):
            candidates += [replace(base, extra_lags=self.selected_lags[:count], ridge=ridge) for ridge in (1e-8, 1e-2)]
        return [*map(self._clip, candidates), self.build_markov_candidate(2), self.build_markov_candidate(3)]

    def build_markov_candidate(self, order: int) -> KernelHyperparameters:
        """Return a smooth function of the newest `order` rows, which suits an almost fully observed state."""
        radius, no_lags = int(self.stencil_radii[0]), self.selected_lags[:0]
        return self._clip(
            KernelHyperparameters(lag_count=order, extra_lags=no_lags, stencil_radius=radius, jitter=5e-3)
        )

    def build_smoothed_candidate(self, parent: KernelHyperparameters) -> KernelHyperparameters:
        """Return `parent` with every row of the last half period as input, which averages out noise and rounding."""
        spacing = max(1, round(self.time_scale / _SMOOTHED_LAGS_PER_TIME_SCALE))
        smoothed = replace(parent, lag_count=_SMOOTHED_LAG_COUNT, lag_spacing=spacing, is_smoothed=True, metric=None)
        return self._clip(replace(smoothed, block_size=max(parent.block_size, spacing), lag_decay=_SMOOTHED_LAG_DECAY))

    def mutate(self, parent: KernelHyperparameters, rng: np.random.Generator) -> KernelHyperparameters:
        """Change two or three hyperparameters. A change to the embedding discards the learned metric."""

        def perturb_scale(value: float, log_std: float) -> float:
            return float(value * np.exp(log_std * rng.normal()))

        def perturb_count(value: int) -> int:
            return value + int(rng.choice([-1, 1])) * max(1, round(value * rng.uniform(0.1, 0.4)))

        spacing, jitter = max(1, perturb_count(parent.lag_spacing)), parent.jitter
        mutations: list[dict[str, Any]] = [
            {"length_scale": perturb_scale(parent.length_scale, 0.5)},
            {"ridge": perturb_scale(parent.ridge, 3)},
            {"kernel": str(rng.choice(KERNELS))},
            {"linear_scale": float(rng.choice([0, 0.03, 0.3, 3]))},
            {"block_size": perturb_count(parent.block_size) if rng.random() < 0.7 else 3 * parent.block_size},
            {"fitc_weight": perturb_scale(parent.fitc_weight / 2, 2)},
            {"jitter": perturb_scale(jitter, 1.2) * (rng.random() < 0.8) if jitter else perturb_scale(1e-3, 2)},
        ]
        embedding_mutations: list[dict[str, Any]] = [
            {"lag_count": perturb_count(parent.lag_count)},
            {"lag_count": perturb_count(parent.lag_count)},
            {"lag_spacing": spacing, "block_size": round(parent.block_size * spacing / parent.lag_spacing)},
            {"is_smoothed": not parent.is_smoothed},
            {"lag_decay": max(0.0, parent.lag_decay + rng.normal())},
            {"whitening": float(np.clip(parent.whitening + 0.25 * rng.normal(), 0, 1))},
        ]
        if self.max_upsampling_factor > 1:
            mutations.append({"upsampling_factor": self.max_upsampling_factor + 1 - parent.upsampling_factor})
        if len(self.selected_lags):
            multiplicity = 3 if len(parent.extra_lags) else 1
            embedding_mutations += [{"extra_lags": self._mutate_lags(parent.extra_lags, rng)}] * multiplicity
        if len(self.stencil_radii) > 1:
            embedding_mutations.append({"stencil_radius": int(rng.choice(self.stencil_radii))})
        if parent.metric is None or rng.random() < 0.4:
            mutations += [mutation | {"metric": None} for mutation in embedding_mutations]
        child = parent
        for index in rng.choice(len(mutations), rng.integers(2, 4), replace=False):
            child = replace(child, **mutations[index])
        return self._clip(child)

    def _mutate_lags(self, extra_lags: Array, rng: np.random.Generator) -> Array:
        """Add a selected lag, drop a lag, or duplicate or shift the longest lag by a few rows."""
        operation = ("add", "drop", "duplicate", "shift")[rng.integers(4) if len(extra_lags) else 0]
        if operation == "add":
            return np.vstack([extra_lags, rng.choice(self.selected_lags)])
        if operation == "drop":
            return np.delete(extra_lags, rng.integers(len(extra_lags)), axis=0)
        lag, channel = extra_lags[longest := extra_lags[:, 0].argmax()]
        lag = np.clip(lag + round(rng.normal() * (1 + self.time_scale / 4)), 1, self.window)
        return np.vstack(
            [np.delete(extra_lags, longest, axis=0) if operation == "shift" else extra_lags, [lag, channel]]
        )

    def _clip(self, parameters: KernelHyperparameters) -> KernelHyperparameters:
        """Return the nearest hyperparameters within the window and the cost limits."""
        min_count = 0 if len(parameters.extra_lags) else 1
        if self.channel_count > MAX_INPUTS and parameters.stencil_radius == JOINT and min_count:
            parameters = replace(parameters, stencil_radius=0)
        is_joint = parameters.stencil_radius == JOINT
        width = self.channel_count if is_joint else 2 * parameters.stencil_radius + 1
        count = int(np.clip(parameters.lag_count, min_count, min(self.window, MAX_INPUTS // width)))
        spacing = min(parameters.lag_spacing, (self.window - 1) // (count - 1)) if count > 1 else parameters.lag_spacing
        max_block_size = min(_MAX_BLOCK_TIME_SCALES * self.time_scale + 1, _MAX_OUTPUTS / (width if is_joint else 1))
        block_size = max(1, min(parameters.block_size, int(max_block_size)))
        ridge = float(np.clip(parameters.ridge, *_RIDGE_LIMITS))
        return replace(parameters, lag_count=count, lag_spacing=spacing, block_size=block_size, ridge=ridge)
