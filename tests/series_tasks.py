"""Small series with known dynamics, as tasks for a model."""

from dataclasses import replace

import numpy as np
from scipy.integrate import solve_ivp

from l96exp.data.windows import Segment
from l96exp.models.base import Task, TrainingCallback


class SplitTask:
    """A standardized series, split 70 : 15 : 15 into training, validation and test rows."""

    def __init__(self, series, window, leads=8, **task_fields):
        series = np.asarray(series, float).reshape(len(series), -1)
        self.training_end, self.test_start = int(0.7 * len(series)), int(0.85 * len(series))
        self.mean, self.scale = series[: self.training_end].mean(axis=0), series[: self.training_end].std(axis=0)
        self.segment = Segment.from_values((series - self.mean) / self.scale)
        task = Task.from_arrays(self.segment.values[: self.training_end], self.segment.values, window, leads=leads)
        self.task = replace(
            task, validation_segment=self.segment.slice_rows(self.training_end, self.test_start, window), **task_fields
        )

    def fit(self, model, seed=0):
        return model.fit(self.task, seed, TrainingCallback())

    def refit(self, model, fitted):
        return model.refit(
            fitted,
            replace(self.task, training_segment=self.segment.slice_rows(0, self.test_start)),
            0,
            TrainingCallback(),
        )

    def get_test_windows(self, steps):
        origins = np.arange(self.test_start, len(self.segment) - steps + 1)
        return self.segment.get_inputs(origins, self.task.window), self.segment.get_targets(origins, steps)

    def compute_test_error(self, fitted, steps=1):
        history, truth = self.get_test_windows(steps)
        return np.abs(fitted.rollout(history, steps) - truth)[..., self.task.targets].mean()

    def sample_path(self, fitted, steps):
        return fitted.rollout(self.get_test_windows(1)[0][:1], steps, np.random.default_rng(0))[0]


def simulate_lorenz63(rows, step):
    def compute_tendency(_, state):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    times = 5 + step * np.arange(rows)
    return solve_ivp(compute_tendency, (0, times[-1]), (1, 2, 20), "DOP853", times, rtol=1e-9, atol=1e-9).y.T


def simulate_logistic_map(rows):
    values = [0.3]
    while len(values) < rows:
        values.append(3.9 * values[-1] * (1 - values[-1]))
    return np.array(values)


def generate_noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def mask_random_cells(segment, fraction):
    """Return the segment with `fraction` of its cells missing, and forward-filled in its inputs."""
    values, inputs = segment.values.copy(), segment.inputs.copy()
    for row, channel in np.argwhere(np.random.default_rng(5).random(values[1:].shape) < fraction):
        values[row + 1, channel], inputs[row + 1, channel] = np.nan, inputs[row, channel]
    return Segment(values, inputs, segment.context)
