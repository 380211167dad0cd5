"""An observed time series with its training, validation and test splits."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from l96exp.arrays import Array, compute_array_digest
from l96exp.data.preprocessing import Preprocessor
from l96exp.data.windows import Segment
from l96exp.sampling_interval import SamplingInterval

type SplitName = Literal["validation", "test"]

_MAX_STATISTICS_VALUES = 2_000_000  # bounds the copy that `nanstd` makes; larger arrays are subsampled
_LAGS_PER_DECORRELATION_TIME = 2.5  # 100 lags for Lorenz 96 at dt = 0.01, whose decorrelation time is 40 rows
_RESAMPLING_DIVISOR = 10  # a resampled training split lacks a tenth of its rows


@dataclass(frozen=True)
class Refit:
    """One fold of rolling-origin validation.

    Attributes:
        part: The split that the fold forecasts.
        first: The first forecast origin of the fold, as a row of that split.
        training: The rows that precede it.
    """

    part: SplitName
    first: int
    training: Segment


@dataclass(frozen=True)
class Dataset:
    """The splits of a series, in physical units, and its metadata.

    Attributes:
        reference: Rows that do not depend on the training draw. Noise floors and baselines are estimated on them.
        decorrelation_steps: The decorrelation time, in rows.
        sites: The index of each channel among all state variables, (channels,).
        dt: The time between rows, in model time or in the unit of `sampling_interval`.
        ring: The number of state variables, if they lie on a periodic lattice.
        lyapunov: The leading Lyapunov exponent, if known.
        test_state: The full state at the start of `test`, (rows, variables). Used only for figures.
        sampling_interval: The time between rows with its unit. None for measured data without a time axis.
        reader_options: The reader options that were set, as (name, value) pairs.
        cycles: The seasonal periods of the training split, in rows, in ascending order.
        target_names: The channels to forecast and score. Empty means all.
        exogenous_names: The input channels whose future values are known. If any, `target_names` is not empty.
        preprocessor: The preprocessor of measured data, fitted on the training split.
        all_rows: Every measured row, for the final refit. None for a simulation.
        all_rows_preprocessor: The preprocessor that produced `all_rows`.
        refits: The folds of rolling-origin validation, for a short series.
        notes: Messages for the user about reading and preprocessing.
    """

    name: str
    channels: tuple[str, ...]
    training: Segment
    validation: Segment
    test: Segment
    reference: Segment
    decorrelation_steps: int
    sites: Array
    dt: float = 1.0
    ring: int | None = None
    lyapunov: float | None = None
    test_state: Array | None = None
    sampling_interval: SamplingInterval | None = None
    series_column: str | None = None
    reader_options: tuple[tuple[str, str], ...] = ()
    cycles: tuple[int, ...] = ()
    target_names: tuple[str, ...] = ()
    preprocessor: Preprocessor | None = None
    all_rows: Segment | None = None
    all_rows_preprocessor: Preprocessor | None = None
    refits: tuple[Refit, ...] = ()
    notes: tuple[str, ...] = ()
    exogenous_names: tuple[str, ...] = ()

    @property
    def dimension(self) -> int:
        """The number of observed channels."""
        return len(self.channels)

    @property
    def targets(self) -> Array:
        """The indices of the channels to forecast and score."""
        return np.array([self.channels.index(name) for name in self.target_names] or range(self.dimension))

    @property
    def exogenous(self) -> tuple[int, ...]:
        """The indices of the channels whose future values are known."""
        return tuple(map(self.channels.index, self.exogenous_names))

    @property
    def longest_window(self) -> int:
        """The number of history rows available at every validation and test origin."""
        return self.validation.context

    @property
    def is_simulated(self) -> bool:
        """Whether the splits are independent trajectories of a dynamical system."""
        return self.all_rows is None

    @property
    def lags(self) -> int:
        """The maximum lag of the autocorrelation metric."""
        return round(_LAGS_PER_DECORRELATION_TIME * self.decorrelation_steps)

    @property
    def time_step(self) -> str | None:
        """The sampling interval of measured data for display, such as "30 minutes"."""
        return str(self.sampling_interval) if self.sampling_interval and not self.is_simulated else None

    def compute_digest(self) -> str:
        """Return a hash of the three splits."""
        return compute_array_digest(self.training.values, self.validation.values, self.test.values)

    def select_channels(self, indices: Array) -> Dataset:
        """Return a simulated dataset restricted to the channels at `indices`."""
        if len(indices) == self.dimension:
            return self
        splits = {
            name: getattr(self, name).transform(lambda array: array.take(indices, axis=1))
            for name in ("training", "validation", "test", "reference")
        }
        return replace(self, channels=tuple(self.channels[i] for i in indices), sites=self.sites[indices], **splits)

    def resample_training_rows(self, draw: int) -> Dataset:
        """Return the dataset with a random contiguous 90% of its training rows, seeded by `draw`. Draw 0 keeps all."""
        if draw == 0:
            return self
        dropped_count = len(self.training) // _RESAMPLING_DIVISOR
        start = int(np.random.default_rng(draw).integers(dropped_count + 1))
        return replace(self, training=self.training.slice_rows(start, len(self.training) - dropped_count + start))


def compute_mean_and_scale(series: Array, shared: bool) -> tuple[Array, Array]:
    """Return the mean and the standard deviation of each channel, both (channels,).

    Args:
        series: (rows, channels). NaN is ignored.
        shared: Pool all channels, as for the sites of a ring.

    Returns:
        The means and the scales. The scale of a constant channel is its magnitude, or 1 if that is larger.
    """
    sample = series[:: max(1, series.size // _MAX_STATISTICS_VALUES)]
    axis = None if shared else 0
    maximum = np.fmax.reduce(sample, axis=axis) * np.ones(series.shape[1])
    varies = maximum > np.fmin.reduce(sample, axis=axis)
    mean = np.where(varies, np.nanmean(sample, axis=axis), maximum)  # a sum of equal values is not exact
    return mean, np.where(varies, np.nanstd(sample, axis=axis), np.maximum(np.abs(mean), 1.0))
