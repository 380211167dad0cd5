"""Bias correction of sample paths: their long-run mean, standard deviation and power spectrum.

Feedback amplifies small one-step errors into biased statistics. The bias is measured once, against the training data.
Only a small bias is corrected. A large one indicates a wrong model, such as too short a window, and must show in the
scores.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import Task
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.packing import stored_as

type Sampler = Callable[[Array, int], Array]  # maps histories and a number of steps to sample paths

# Cost limits of the measurement. The runs are counted over all groups.
_RUN_COUNT, _MAX_RUN_STEPS, _MAX_REFERENCE_VALUES = 200, 4000, 3_000_000
_RUN_LENGTH, _SPIN_UP, _FILTER_LENGTH, _MIN_SPECTRUM_DATA = 80, 5, 8, 1000  # in decorrelation times
# Heuristics that define a small bias, and when a spectrum is reliable.
_MAX_MEAN_BIAS, _MAX_STD_RATIO, _MAX_GAIN = 0.4, 1.25, 1.5
_POWER_FLOOR = 0.01  # of the mean power; weaker frequencies are left unchanged
_MAX_MISSING_FRACTION = 0.01


@dataclass(frozen=True)
class BiasCorrection:
    """The network runs on offset + scale * value, and a causal FIR filter is applied to its output."""

    taps: Array  # (lags, channels) of the filter minus the identity; no rows without a filter
    offset: Array = stored_as("shift")  # (channels,)
    scale: Array = stored_as("stretch")  # (channels,)

    @classmethod
    def fit(cls, sample: Sampler, task: Task, grouping: ChannelGrouping) -> BiasCorrection:
        """Measure the bias of `sample`. Sites of one stencil type share their correction."""
        decorrelation, channel_count = task.decorrelation_steps, len(task.sites)
        history = task.sample_validation_windows(1)[0][: grouping.count_origins(_RUN_COUNT)]
        runs = sample(history, min(_RUN_LENGTH * decorrelation, _MAX_RUN_STEPS))[:, _SPIN_UP * decorrelation :]
        reference = task.train[:: 1 if task.ring else max(1, task.train.size // _MAX_REFERENCE_VALUES)]
        reference = reference[: max(_MAX_REFERENCE_VALUES // channel_count, runs.shape[1])]
        labels = grouping.stencil_types if task.ring else np.arange(channel_count)
        length = min(_FILTER_LENGTH * decorrelation, runs.shape[1], len(reference))
        # Without a ring, a series usually lies on a low-dimensional attractor, which a filter would distort.
        has_filter = (
            task.ring
            and reference.size >= _MIN_SPECTRUM_DATA * decorrelation
            and np.isnan(reference).mean() <= _MAX_MISSING_FRACTION
        )
        offset, scale = np.zeros(channel_count), np.ones(channel_count)
        taps = np.zeros((length if has_filter else 0, channel_count))
        for label in np.unique(labels):
            channels = labels == label
            simulated, observed = runs[..., channels], reference[:, channels]
            simulated_std, observed_std = simulated.std(), np.nanstd(observed)
            is_similar = simulated_std < _MAX_STD_RATIO * observed_std and observed_std < _MAX_STD_RATIO * simulated_std
            if not (is_similar and abs(simulated.mean() - np.nanmean(observed)) <= _MAX_MEAN_BIAS):
                continue
            scale[channels] = simulated_std / observed_std
            offset[channels] = simulated.mean() - simulated_std / observed_std * np.nanmean(observed)
            if has_filter:
                spectra = _estimate_spectrum(simulated, length), _estimate_spectrum(observed[None], length)
                taps[:, channels] = _design_filter(*spectra, length)[:, None]
        return cls(taps, offset, scale)

    def sample(self, sample: Sampler, history: Array, steps: int) -> Array:
        """Return corrected paths from `sample`. The filter ramps up, so that they are continuous with `history`."""
        runs = (sample(self.offset + self.scale * history, steps) - self.offset) / self.scale
        if len(self.taps):
            ramp = np.minimum(1, np.arange(steps) / len(self.taps))[:, None]
            length = 1 << (steps + len(self.taps)).bit_length()  # NumPy's FFT avoids importing scipy.signal
            response = np.fft.rfft(self.taps, length, axis=0)
            for run in runs:
                run += ramp * np.fft.irfft(np.fft.rfft(run, length, axis=0) * response, length, axis=0)[:steps]
        return runs


def _estimate_spectrum(runs: Array, length: int) -> Array:
    """Return the mean power spectrum of (runs, steps, channels), normalized to a mean of 1."""
    from scipy.signal import welch

    centred = np.nan_to_num(runs - np.nanmean(runs))
    power = welch(centred, nperseg=length, detrend=False, axis=1)[1].mean(axis=(0, 2))
    return power / power.mean()


def _design_filter(source_spectrum: Array, target_spectrum: Array, length: int) -> Array:
    """Return the minimum-phase filter between two power spectra, minus the identity, by folding the cepstrum."""
    log_gain = 0.5 * np.log((target_spectrum + _POWER_FLOOR) / (source_spectrum + _POWER_FLOOR))
    cepstrum, lags = np.fft.irfft(np.clip(log_gain, -np.log(_MAX_GAIN), np.log(_MAX_GAIN)), length), np.arange(length)
    causal_cepstrum = cepstrum * (np.sign(lags) + np.sign(length - 2 * lags))
    return np.fft.irfft(np.exp(np.fft.rfft(causal_cepstrum)) - 1, length)
