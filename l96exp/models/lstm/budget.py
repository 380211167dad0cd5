"""The default sizes of the modern recipe, from the task and from `budget`."""

import math
from dataclasses import dataclass

import numpy as np

from l96exp.models.base import Task

# The defaults for ample data. An example is one site's sequence of observed and free steps; the cost is their product.
_CELL_STEPS, _EPOCHS, _BATCH_SIZE, _WIDTH = 7_500_000, 16, 280, 48
# The cost is proportional to examples * width^2, so _EXAMPLE_EXPONENT + 2 * _WIDTH_EXPONENT = 1.
_EXAMPLE_EXPONENT, _WIDTH_EXPONENT = 0.64, 0.18
_BATCH_EXPONENT = 0.3  # batch size against the total of cell steps
_EXAMPLES_PER_SAMPLE, _MIN_EXAMPLES = 4, 64_000  # bound the passes over a short series
# Durations in decorrelation times, set by the valid time on Lorenz 96's validation data (docs/models/lstm.md). Sites
# exchange state once a block, and a perturbation takes longer to reach a distant neighbour.
_SITE_SPACINGS, _BLOCK_DURATIONS = (1, 2, 3), (0.125, 0.2, 0.3)
_OBSERVED_DURATION, _FREE_DURATION = 0.5, 1.4
_STEP_LIMITS, _MAX_BLOCK_LENGTH = (4, 8), 16  # bound the cost of a sequence; off a ring, both phases take the maximum
_DELAY_OVERLAP = 3  # samples of the previous block in a delay vector
_MIN_DELAY_COUNT = 10  # a noise-free Lorenz 96 series reaches float32's rounding at about its tenth difference
_MAX_BLOCK_SIZE, _MAX_DELAY_SIZE = 64, 200  # values; bound the matrices for many channels without a ring
_CYCLE_FACTOR, _MAX_OBSERVED_STEPS = 1.3, 100  # gradients span a seasonal cycle and a third, up to this many steps


@dataclass(frozen=True)
class TrainingConfig:
    """Every size of one training run."""

    width: int
    epochs: int
    examples: int  # in an epoch
    batch_size: int  # examples
    train_steps: int  # optimizer steps in all epochs
    sequence_count: int  # in a batch; on a ring, a sequence gives one example for each site
    block_length: int
    delay_count: int
    observed_steps: int
    free_steps: int


def build_training_config(
    task: Task,
    *,
    budget: float | None = None,
    width: int | None = None,
    epochs: int | None = None,
    examples: int | None = None,
    batch_size: int | None = None,
    train_steps: int | None = None,
) -> TrainingConfig:
    """Complete the parameters that are None. If both are given, the smaller of `examples` and `train_steps` binds."""
    site_count, channel_count = (len(task.sites), 1) if task.ring else (1, len(task.sites))
    block_length, delay_count, observed_steps, free_steps = _choose_lengths(task, channel_count)
    affordable = _CELL_STEPS / (observed_steps + free_steps)
    supported = max(_MIN_EXAMPLES, _EXAMPLES_PER_SAMPLE * len(task.train) * site_count)
    budget = budget or 1.0
    default_examples = math.ceil(min(affordable, supported) * budget**_EXAMPLE_EXPONENT / _EPOCHS)
    epochs = epochs or _EPOCHS
    total = epochs * (examples or default_examples)
    batch_size = batch_size or round(_BATCH_SIZE * (total / affordable) ** _BATCH_EXPONENT)
    step_count = math.ceil(total / batch_size)
    if train_steps:
        step_count = min(step_count, train_steps) if examples else train_steps
    return TrainingConfig(
        width=width or round(_WIDTH * budget**_WIDTH_EXPONENT),
        epochs=min(epochs, step_count),
        examples=examples or math.ceil(step_count * batch_size / epochs),
        batch_size=batch_size,
        train_steps=step_count,
        sequence_count=max(1, round(batch_size / site_count)),
        block_length=block_length,
        delay_count=delay_count,
        observed_steps=observed_steps,
        free_steps=free_steps,
    )


def _choose_lengths(task: Task, channel_count: int) -> tuple[int, int, int, int]:
    """Return the samples in a block and in a delay vector, and the observed and the free steps of a sequence."""
    training, validation = task.training_segment, task.validation_segment
    training_rows = int(np.median(training.count_remaining_rows(training.find_origins(0, 1))))
    validation_rows = int(validation.count_remaining_rows(validation.find_origins(0, 1)).max())
    max_length = max(1, min(training_rows // 2, validation.context + validation_rows // 2))
    spacing = np.median(np.diff(task.sites, append=task.sites[0] + task.ring)) if task.ring else 1
    block_length = int(task.decorrelation_steps * np.interp(spacing, _SITE_SPACINGS, _BLOCK_DURATIONS))
    block_length = max(1, min(block_length, _MAX_BLOCK_LENGTH, _MAX_BLOCK_SIZE // channel_count, max_length // 2))
    delay_count = max(_MIN_DELAY_COUNT, block_length + _DELAY_OVERLAP)
    delay_count = max(block_length, min(delay_count, _MAX_DELAY_SIZE // channel_count, max_length // 2))
    durations = np.array([_OBSERVED_DURATION, _FREE_DURATION] if task.ring else [np.inf, np.inf])
    step_counts = np.clip(np.ceil(durations * task.decorrelation_steps / block_length), *_STEP_LIMITS)
    observed_steps, free_steps = step_counts.astype(int).tolist()
    cycle_steps = math.ceil(_CYCLE_FACTOR * max(task.cycles, default=0) / block_length)
    observed_steps = min(max(observed_steps, cycle_steps), _MAX_OBSERVED_STEPS, max_length // block_length)
    return block_length, delay_count, observed_steps, free_steps
