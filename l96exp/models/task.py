"""The data that a model may see: standardized training and validation rows of the observed channels."""

from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset
from l96exp.data.precision import round_to_float32
from l96exp.data.timescale import detect_seasonal_periods, detect_variation
from l96exp.data.windows import Segment

VALIDATION_FRACTION = 0.15  # as in `data.splits`
_MIN_VALIDATION_WINDOWS = 100


@dataclass(frozen=True)
class Task:
    """A forecasting problem. All values are standardized, and rounded to float32 precision.

    Attributes:
        training_segment: The rows to fit.
        validation_segment: The rows for model selection and early stopping.
        window: The maximum number of history rows that the model may read (`t_l`).
        decorrelation_steps: The decorrelation time, in rows.
        leads: The number of leads over which the forecast error is averaged.
        sites: The index of each channel among all state variables, (channels,).
        ring: The number of state variables, if they lie on a periodic lattice.
        targets: The indices of the scored channels. A rollout still returns every channel.
        cycles: The seasonal periods in rows, ascending.
        exogenous: The indices of the input channels whose future values are known.
    """

    training_segment: Segment
    validation_segment: Segment
    window: int
    decorrelation_steps: int
    leads: int
    sites: Array
    ring: int | None
    targets: Array
    cycles: tuple[int, ...] = ()
    exogenous: tuple[int, ...] = ()

    @classmethod
    def from_arrays(
        cls, train: Array, validation: Array, window: int, decorrelation_steps: int = 8, leads: int = 8
    ) -> Task:
        """Build a task from two standardized arrays, each (rows, channels). All channels are targets."""
        channels, segments = np.arange(train.shape[1]), (Segment.from_values(train), Segment.from_values(validation))
        return cls(*segments, window, decorrelation_steps, leads, channels, None, channels)

    @property
    def train(self) -> Array:
        """The training rows, (rows, channels). NaN marks a missing value and the boundary between two series."""
        return self.training_segment.values

    @property
    def validation(self) -> Array:
        """The validation rows, in the same form, without the training rows that precede them as context."""
        return self.validation_segment.values[self.validation_segment.find_scored_rows()]

    def examples(self, steps: int = 1, count: int = 20_000, seed: int = 0) -> tuple[Array, Array]:
        """Sample up to `count` training windows without NaN, in time order.

        Returns:
            The inputs, (examples, window, channels), and the targets, (examples, steps, channels).
        """
        segment, rng = self.training_segment, np.random.default_rng(seed)
        origins = np.sort(segment.sample_origins(self.window, steps, count, rng, complete=True))
        return segment.get_inputs(origins, self.window), segment.get_targets(origins, steps)

    def sample_validation_windows(self, steps: int, values: int = 2000) -> tuple[Array, Array]:
        """Sample validation windows, reproducibly.

        Args:
            steps: The number of target rows.
            values: The sample size: `values / channels` windows on a ring and `values / 2` otherwise, at least 100.

        Returns:
            The inputs, (windows, window, channels), and the targets, (windows, steps, channels), which may hold NaN.
        """
        count = max(_MIN_VALIDATION_WINDOWS, values // (self.train.shape[1] if self.ring else 2))
        segment = self.validation_segment
        origins = segment.sample_origins(self.window, steps, count, np.random.default_rng(0))
        return segment.get_inputs(origins, self.window), segment.get_targets(origins, steps)

    def hold_out_earliest_rows(self) -> Task:
        """Return a task that validates on the earliest training rows and trains on the rest, for a refit.

        Returns `self` if the earliest rows would hold fewer than ten windows.
        """
        end = self.window + int(VALIDATION_FRACTION * len(self.training_segment))
        earliest = self.training_segment.slice_rows(0, end)
        if len(earliest.find_origins(self.window, 2 * self.leads)) < 10:
            return self
        training = self.training_segment.slice_rows(end - self.window)
        return replace(self, training_segment=training, validation_segment=earliest)


def build_task(dataset: Dataset, training: Segment, window: int, leads: int, mean: Array, scale: Array) -> Task:
    """Build the task of fitting the rows `training` of `dataset`, standardized by `mean` and `scale` (channels,)."""

    def standardize_values(values: Array) -> Array:
        rounded = round_to_float32(values, mean, scale)
        rounded -= mean
        rounded /= scale
        # Rounding leaves a constant channel slightly off its mean, where it would be collinear with an intercept.
        rounded[:, constant] = (values[:, constant] - mean[constant]) / scale[constant]
        return rounded

    constant = np.flatnonzero(~detect_variation(training.values))
    periods = dataset.cycles
    if dataset.refits and len(training) > len(dataset.training):  # a short series may show its period only now
        periods = detect_seasonal_periods(training.values, dataset.longest_window, dataset.sampling_interval) or periods
    training, validation = training.transform(standardize_values), dataset.validation.transform(standardize_values)
    layout = dataset.sites, dataset.ring, dataset.targets
    return Task(training, validation, window, dataset.decorrelation_steps, leads, *layout, periods, dataset.exogenous)
