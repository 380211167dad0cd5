"""The choice of training examples, and of the Nyström centres among them."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.interpolate import BarycentricInterpolator

from l96exp.arrays import Array
from l96exp.data.windows import Segment
from l96exp.models.kernel.regressor import DelayEmbedding

UPSAMPLING_FACTOR = 3  # a heuristic that bounds the cost of interpolated examples
_INTERPOLATION_RADIUS = 6  # rows on each side, so the interpolating polynomial has degree 11
# Cost limits of the k-means++ seeding. Longer states are reduced by a random projection.
_CANDIDATES_PER_CENTRE, _MAX_STATE_DIMENSIONS = 8, 24


@dataclass(frozen=True)
class TrainingExamples:
    """Delay vectors and the blocks that follow them, sorted by forecast origin."""

    origins: Array  # (examples,)
    inputs: Array  # (examples, inputs)
    outputs: Array  # (examples, outputs)
    centre_ranks: Array  # (examples,); the examples of lowest rank become the centres


@dataclass(frozen=True)
class OriginPool:
    """Forecast origins in order of priority, from which every candidate takes its examples."""

    segment: Segment
    origins: Array
    rows_before: Array  # the number of consecutive valid rows before each origin
    rows_after: Array  # and from it on

    @classmethod
    def sample(cls, segment: Segment, count: int, rng: np.random.Generator) -> OriginPool:
        """Sample at most `count` origins in random order."""
        origins = segment.sample_origins(1, 1, count, rng)
        gaps = np.concatenate([[-1], np.flatnonzero(np.isnan(segment.inputs).any(axis=1)), [len(segment)]])
        next_gap = np.searchsorted(gaps, origins)
        return cls(segment, origins, origins - gaps[next_gap - 1] - 1, gaps[next_gap] - origins)

    def prioritize_centres(self, lags: Array, count: int, rng: np.random.Generator) -> OriginPool:
        """Move `count` origins to the front by k-means++ seeding on their `lags`, so that rare states get centres."""
        candidates = np.flatnonzero(self.rows_before >= lags.max())[: _CANDIDATES_PER_CENTRE * count]
        if len(candidates) <= count:
            return self
        states = self.segment.inputs[self.origins[candidates, None] - lags].reshape(len(candidates), -1)
        if states.shape[1] > _MAX_STATE_DIMENSIONS:
            states = states @ rng.normal(size=(states.shape[1], _MAX_STATE_DIMENSIONS))
        from sklearn.cluster import kmeans_plusplus

        _, seeds = kmeans_plusplus(states, count, random_state=int(rng.integers(2**32)), n_local_trials=1)
        first = candidates[list(dict.fromkeys(seeds.tolist()))]
        order = np.concatenate([first, np.setdiff1d(np.arange(len(self.origins)), first)])
        return OriginPool(self.segment, self.origins[order], self.rows_before[order], self.rows_after[order])

    def build_examples(
        self, embedding: DelayEmbedding, count: int, jitter: float = 0.0, upsampling_factor: int = 1
    ) -> TrainingExamples:
        """Build at most `count` * `upsampling_factor` examples without missing outputs, with `jitter` on the inputs."""
        origins = self.origins[(self.rows_before >= embedding.window) & (self.rows_after >= embedding.block_size)]
        origins = origins[:count]
        group_count, origin_count = len(embedding.channels), max(len(origins), 1)
        repeats = min(group_count, count // origin_count)  # if origins are scarce, each serves several groups
        repetition, index = np.divmod(np.arange(repeats * len(origins)), origin_count)
        origins, groups = origins[index], (origins[index] + repetition) % group_count
        past_rows, future_rows = origins[:, None] - embedding.lags, origins[:, None] + np.arange(embedding.block_size)
        sources = [(self.segment.inputs, self.segment.values)]
        if upsampling_factor > 1:
            sources += [(shifted, shifted) for shifted in self._shifted_series[: upsampling_factor - 1]]
        inputs = np.vstack([imputed[past_rows, embedding.channels[groups]] for imputed, _ in sources])
        if group_count > 1:
            outputs = np.vstack([values[future_rows, groups[:, None]] for _, values in sources])
        else:
            outputs = np.vstack([values[future_rows] for _, values in sources])
            outputs = outputs.reshape(len(inputs), -1 if len(origins) else 1)
        # The phase of lowest rank rotates from origin to origin, so that the centres cover all phases.
        phase, index = np.divmod(np.arange(len(inputs)), max(len(origins), 1))
        ranks, origins = (phase + index) % upsampling_factor * len(origins) + index, origins[index]
        valid = np.flatnonzero(~np.isnan(outputs.sum(axis=1) + inputs.sum(axis=1)))
        valid = valid[np.argsort(origins[valid], kind="stable")]
        inputs = inputs[valid]
        if jitter:
            inputs += jitter * np.random.default_rng(0).normal(size=inputs.shape)
        return TrainingExamples(origins[valid], inputs, outputs[valid], ranks[valid])

    @functools.cached_property
    def _shifted_series(self) -> list[Array]:
        """The series at each fractional offset k / UPSAMPLING_FACTOR, by local polynomial interpolation."""
        radius = _INTERPOLATION_RADIUS
        padded = np.pad(self.segment.values, ((radius - 1, radius), (0, 0)), constant_values=np.nan)
        basis = BarycentricInterpolator(np.arange(1 - radius, radius + 1), np.eye(2 * radius), rng=0)
        stencils = sliding_window_view(padded, 2 * radius, axis=0)
        return [stencils @ basis(phase / UPSAMPLING_FACTOR) for phase in range(1, UPSAMPLING_FACTOR)]
