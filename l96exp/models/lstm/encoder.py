"""The fixed linear maps between samples and the LSTM's inputs and outputs.

A *delay vector* holds a site's newest samples, oldest first. Its principal components are whitened, because
consecutive samples are nearly equal and the information about hidden variables lies in their high-order differences.
A Wiener filter gives the posterior mean of those components for a history that is noisy or shorter than the vector.
"""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from l96exp.arrays import Array

MAX_NOISE_STD = 0.1  # bounds the noise that is added in training and attributed to a history
_SAMPLING_NOISE_STD = 0.01  # a sampled block is never as smooth as the truth, so it is read as at least this noisy
_MIN_COMPONENT_STD = 1e-8  # just under the rounding error of float32
_PREDICTOR_NOISE_STD = 0.02  # ridge of the linear predictor: bounds its amplification of fed-back errors
_FEEDBACK_NOISE_STD = 0.03  # bounds the whitening of fed-back delay vectors, for the same reason
_MIN_OUTPUT_STD = 0.01  # bounds the scale of an output from below, so that every direction can be corrected
_SOFT_LIMIT = 4.0  # whitened components are heavy-tailed, and saturate at this many standard deviations
_NOISE_ROWS = 48  # the newest rows, from which a history's noise is estimated
_DETECTION_FACTOR = 2.0  # noise is detected once it multiplies the smallest component's standard deviation by this
_NORMAL_MEDIAN_DEVIATION = 0.6745  # the median of |x| for standard normal x
_LOG_NOISE_CENTER, _LOG_NOISE_SCALE = -4.0, 3.0  # map log10 of the noise, from -7 to -1, to [-1, 1]


@dataclass(frozen=True)
class DelayEncoder:
    """Maps that all sites share. With `channel_count` channels at a site, a sample has that many values."""

    block_length: int  # samples in one recurrent step
    channel_count: int
    covariance_factor: Array  # (delay values, delay values): principal axes in rows, times their standard deviations
    transition: Array  # (delay values, delay values): shifts a delay vector, and appends the linear forecast
    residual_axes: Array  # (block values, block values): principal axes of that forecast's errors, in rows
    residual_stds: Array  # (block values,)

    @classmethod
    def fit(cls, delays: Array, blocks: Array) -> Self:
        """Fit the maps to standardized training windows.

        Args:
            delays: (examples, delay count, channels), oldest first.
            blocks: (examples, block length, channels): the samples that follow.
        """
        _, block_length, channel_count = blocks.shape
        inputs, outputs = (array.reshape(len(array), -1) / np.sqrt(len(array)) for array in (delays, blocks))
        size, block_size = inputs.shape[1], outputs.shape[1]
        _, stds, axes = np.linalg.svd(np.vstack([inputs, _MIN_COMPONENT_STD * np.eye(size)]), full_matrices=False)
        ridge = _PREDICTOR_NOISE_STD**2 + (size / len(inputs)) ** 2  # the second term prevents interpolation
        predictor = (axes.T / (stds**2 + ridge)) @ axes @ (inputs.T @ outputs)
        residuals = outputs - inputs @ predictor
        variances, residual_axes = np.linalg.eigh(residuals.T @ residuals)
        transition = np.hstack([np.eye(size)[:, block_size:], predictor])
        residual_stds = np.sqrt(variances + _MIN_OUTPUT_STD**2)
        return cls(block_length, channel_count, stds[:, None] * axes, transition, residual_axes.T, residual_stds)

    @property
    def delay_count(self) -> int:
        """The number of samples in a delay vector."""
        return len(self.transition) // self.channel_count

    @property
    def data_noise_std(self) -> float:
        """The smallest principal standard deviation, which bounds the white noise in the training data."""
        return float(np.linalg.norm(self.covariance_factor[-1]))

    @property
    def sampling_noise_std(self) -> float:
        """The noise, on top of the training data's own, that a sampled rollout attributes to its samples."""
        return float(np.sqrt(max(_SAMPLING_NOISE_STD**2 - self.data_noise_std**2, 0)))

    @functools.cached_property
    def constants(self) -> dict[str, Array]:
        """The float32 matrices that the cell applies."""
        stds = np.linalg.norm(self.covariance_factor, axis=1, keepdims=True)
        whitening = self.covariance_factor / stds / np.hypot(stds, _FEEDBACK_NOISE_STD)
        block_size = len(self.residual_stds)
        axes = np.pad(self.residual_axes, [(0, 0), (len(stds) - block_size, 0)])  # the block ends the delay vector
        matrices = {
            "transition": self.transition,
            "feedback_projection": whitening[: max(block_size, len(stds) // 2)].T,
            "innovation_projection": axes.T,
            "output_projection": self.residual_stds[:, None] * axes,
            "residual_whitening": self.residual_axes.T / self.residual_stds,
        }
        return {name: np.ascontiguousarray(matrix, np.float32) for name, matrix in matrices.items()}

    def encode(self, samples: Array, known_counts: Array, noise_stds: Array) -> Array:
        """Build the observations that the cell assimilates.

        Args:
            samples: (sequences, time, channels), ending with the last block. Unknown samples may hold any finite value.
            known_counts: (steps, sequences): how many samples are known at the end of each block.
            noise_stds: (sequences,): the white noise on top of the training data's own.

        Returns:
            (steps, sites, sequences, 2 * delay values + 2) in float32: the filtered delay vector, its whitened
            components, the noise level, and 1 if the state continues from the previous step or 0 if it restarts.
        """
        delays = self._extract_delays(samples, self.delay_count, len(known_counts), self.block_length)
        whitened = np.zeros_like(delays)
        counts = np.minimum(known_counts, self.delay_count)
        for count in np.unique(counts[counts > 0]).tolist():
            steps, sequences = np.nonzero(counts == count)
            known = delays[steps, :, sequences]
            whitened[steps, :, sequences] = self._filter(known, count, noise_stds[sequences, None, None])
        return self._assemble(whitened, noise_stds, known_counts[:, None] > self.block_length)

    def encode_delays(self, delays: Array, noise_std: float) -> Array:
        """Apply `encode` to the complete delay vectors (rows, delay values) of one step that continues a state."""
        return self._assemble(self._filter(delays, self.delay_count, noise_std), noise_std, True)

    def encode_history(self, history: Array, min_noise_std: float = 0.0) -> Array:
        """Apply `encode` to whole histories (sequences, window, channels), at their estimated noise levels."""
        sequence_count, window, _ = history.shape
        known_counts = np.arange(window, 0, -self.block_length)[::-1, None].repeat(sequence_count, axis=1)
        padded = np.pad(history, [(0, 0), (self.delay_count, 0), (0, 0)])
        return self.encode(padded, known_counts, np.maximum(self.estimate_noise(history), min_noise_std))

    def estimate_noise(self, history: Array) -> Array:
        """Estimate the white noise that each history has on top of the training data's own: (sequences,).

        A smooth series leaves its last principal components nearly empty, while noise fills all components alike.
        """
        recent = history[:, -_NOISE_ROWS:]
        count = min(self.delay_count, recent.shape[1])
        _, stds, axes = self._decompose(count)
        delays = self._extract_delays(recent, count, recent.shape[1] - count + 1, 1)
        components = delays @ axes[-self.channel_count :].T
        observed = np.median(np.abs(components), axis=(0, 1, 3)) / _NORMAL_MEDIAN_DEVIATION
        expected = stds[-self.channel_count]
        excess = np.sqrt(np.maximum(observed**2 - expected**2, 0))
        return np.where(observed > _DETECTION_FACTOR * expected, np.minimum(excess, MAX_NOISE_STD), 0.0)

    def split_blocks(self, samples: Array) -> Array:
        """Convert (sequences, time, channels) to (steps, sites, sequences, block values)."""
        length = self.block_length
        return self._extract_delays(samples, length, samples.shape[1] // length, length)

    def join_blocks(self, blocks: Array, sequence_count: int) -> Array:
        """Convert (steps, sites * sequences, block values) to (sequences, time, channels)."""
        grouped = blocks.reshape(len(blocks), -1, sequence_count, self.block_length, self.channel_count)
        return grouped.transpose(2, 0, 3, 1, 4).reshape(sequence_count, len(blocks) * self.block_length, -1)

    def _filter(self, delays: Array, count: int, noise_std: Array | float) -> Array:
        """Return the posterior mean of the whitened components, given the newest `count` samples."""
        left, stds, right = self._decompose(count)
        return (delays[..., -len(stds) :] @ right.T * (stds / (stds**2 + noise_std**2))) @ left.T

    def _assemble(self, whitened: Array, noise_std: Array | float, continuation_mask: Array | bool) -> Array:
        size = whitened.shape[-1]
        observations = np.empty((*whitened.shape[:-1], 2 * size + 2), np.float32)
        observations[..., :size] = whitened @ self.covariance_factor
        observations[..., size:-2] = whitened / np.sqrt(1 + np.square(whitened / _SOFT_LIMIT))
        log_noise = np.log10(np.hypot(noise_std, self.data_noise_std))
        observations[..., -2] = (log_noise - _LOG_NOISE_CENTER) / _LOG_NOISE_SCALE
        observations[..., -1] = continuation_mask
        return observations

    def _extract_delays(self, samples: Array, length: int, step_count: int, stride: int) -> Array:
        """Return the last `step_count` windows of `length` samples: (steps, sites, sequences, values)."""
        by_site = samples.reshape(*samples.shape[:2], -1, self.channel_count)
        windows = sliding_window_view(by_site, length, axis=1)[:, -1 - (step_count - 1) * stride :: stride]
        return windows.transpose(1, 2, 0, 4, 3).reshape(step_count, by_site.shape[2], len(samples), -1)

    def _decompose(self, count: int) -> tuple[Array, Array, Array]:
        """Return the cached SVD of the map from whitened components to the newest `count` samples."""
        if count not in self._decompositions:
            columns = self.covariance_factor[:, -count * self.channel_count :]
            self._decompositions[count] = np.linalg.svd(columns, full_matrices=False)
        return self._decompositions[count]

    @functools.cached_property
    def _decompositions(self) -> dict[int, tuple[Array, Array, Array]]:
        return {}
