"""Batches for truncated backpropagation through time (Williams and Peng, 1990).

Each sequence continues from one batch to the next, so the network learns from histories far longer than those that
gradients pass through. A sequence restarts at random, at any sample of a batch, so one fit serves every window.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.data.windows import Segment
from l96exp.models.lstm.budget import TrainingConfig
from l96exp.models.lstm.encoder import MAX_NOISE_STD, DelayEncoder

_RESTART_PROBABILITY = 0.3  # for each sequence and batch, so a history spans 3.3 batches on average
# The fractions of the sequences that get no added noise, the noise of a sampled rollout, and a log-uniform level.
# Noise rewards filtering at short leads, where a noise-free series could simply be extrapolated.
_NOISE_FRACTIONS = (0.4, 0.4, 0.2)
_MIN_LIKELIHOOD_NOISE = 0.5  # times the noise of a sampled rollout; no spread is ever needed for cleaner sequences


class SequenceSampler:
    """Draws the batches of one data split."""

    def __init__(self, segment: Segment, encoder: DelayEncoder, config: TrainingConfig) -> None:
        self._segment, self._encoder, self._config = segment, encoder, config
        self._observed_length = config.observed_steps * encoder.block_length
        self._origins = segment.find_origins(self._observed_length, 1)

    def generate_batches(self, rng: np.random.Generator) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the arrays of `loss.Batch` without end, each as (steps, sites, sequences, values)."""
        count, length = self._config.sequence_count, self._observed_length
        origins, known_counts, noise_stds = np.zeros(count, int), np.zeros(count, int), np.zeros(count)
        restarts = np.ones(count, bool)
        log_noise_range = np.log([min(self._encoder.data_noise_std, MAX_NOISE_STD), MAX_NOISE_STD])
        while True:
            origins = np.where(restarts, rng.choice(self._origins, count), origins + length)
            known_counts = np.where(restarts, rng.integers(1, length + 1, count), known_counts + length)
            levels: Any = (
                0.0,
                self._encoder.sampling_noise_std,
                np.exp(rng.uniform(log_noise_range[0], log_noise_range[1], count)),
            )
            added_stds = np.choose(rng.choice(len(levels), count, p=_NOISE_FRACTIONS), levels)
            noise_stds = np.where(restarts, added_stds, noise_stds)
            yield self._build_batch(origins, known_counts, noise_stds, rng)
            is_exhausted = self._segment.count_remaining_rows(origins) <= length
            restarts = is_exhausted | (rng.random(count) < _RESTART_PROBABILITY)

    def _build_batch(
        self, origins: Array, known_counts: Array, noise_stds: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Build the batch whose observed steps end at `origins`, after `known_counts` samples of history."""
        encoder, segment, config, block = self._encoder, self._segment, self._config, self._encoder.block_length
        input_length, target_length = self._observed_length - block + encoder.delay_count, self._observed_length
        inputs = np.nan_to_num(segment.inputs[np.maximum(origins[:, None] + np.arange(-input_length, 0), 0)])
        noise = np.zeros((len(origins), input_length + block, inputs.shape[2]))
        noisy = np.flatnonzero(noise_stds)
        noise[noisy] = noise_stds[noisy, None, None] * rng.standard_normal(noise[noisy].shape, np.float32)
        step_counts = known_counts - block * np.arange(config.observed_steps)[::-1, None]
        observations = encoder.encode(inputs + noise[:, :input_length], step_counts, noise_stds)

        past = segment.get_targets(origins - target_length + block, target_length - block)
        future = segment.get_padded_targets(origins, (config.free_steps + 1) * block)
        samples = np.concatenate([past, future], axis=1, dtype=np.float32)
        samples[:, :target_length][(step_counts.T <= 0).repeat(block, axis=1)] = np.nan
        noisy_samples = samples[:, :target_length] + noise[:, -target_length:].astype(np.float32)
        noisy_samples[noise_stds < _MIN_LIKELIHOOD_NOISE * encoder.sampling_noise_std] = np.nan
        return observations, encoder.split_blocks(samples), encoder.split_blocks(noisy_samples)
