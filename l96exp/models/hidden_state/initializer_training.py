"""Training of the state initializer on simulations of the learned vector field, in which no site is hidden."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from l96exp.arrays import Array
from l96exp.errors import NoResultError
from l96exp.models.base import TrainingCallback
from l96exp.models.common.soap import SoapOptimizer
from l96exp.models.hidden_state.initializer import HistoryEncoder, StateInitializer, UnobservedSpans, build_inputs
from l96exp.models.hidden_state.network import compute_gradients, initialize_weights
from l96exp.models.hidden_state.ring_model import RingModel

# The constants are empirical; `python -m benchmarks.hidden_state windows` measures their combined effect.
_BATCH_SIZE, _LEARNING_RATE, _BATCHES_PER_SIMULATION = 512, 4e-3, 50
_COVARIANCE_STRIDE = 2  # bounds the share of a step that the optimizer takes
_NODES_PER_SITE, _INTERVAL_COUNT_BOUNDS = 3, (6, 24)  # the input window grows with the spacing of the observed sites
_EXTRA_COMPONENTS = 3  # cosine components beyond one for each node
_SHORT_HISTORY_FRACTION, _HISTORY_LENGTH_COUNT = 0.25, 24  # of the examples; of the distinct lengths
_SPIN_UP_INTERVALS, _SPECTRUM_INTERVALS, _EXAMPLE_STRIDE = 400, 4000, 4  # in shooting intervals
_DIVERGED_STATE = 25  # standard deviations


class SimulationDivergedError(Exception):
    """The vector field has unbounded trajectories, so it is not that of the data."""


def train_initializer(
    model: RingModel, step_count: int, rng: np.random.Generator, monitor: TrainingCallback
) -> StateInitializer:
    """Train the initializer for the vector field, sites and noise of `model`, for `step_count` optimizer steps.

    Raises:
        SimulationDivergedError: The vector field cannot be simulated.
        NoResultError: The loss is not finite.
    """
    generator = _ExampleGenerator(model, rng)
    inputs, targets, _ = generator.generate_batches(1)
    weights = initialize_weights(inputs.shape[-1], targets.shape[-1], rng)
    matrices = {str(index): matrix for index, matrix in enumerate(weights)}
    optimizer = SoapOptimizer(matrices, step_count, _LEARNING_RATE, covariance_stride=_COVARIANCE_STRIDE)
    for first in range(0, step_count, _BATCHES_PER_SIMULATION):
        losses = []
        for batch in zip(*generator.generate_batches(min(step_count - first, _BATCHES_PER_SIMULATION))):
            loss, gradients = compute_gradients(list(optimizer.weights.values()), *batch)
            optimizer.apply_gradients([dict(zip(matrices, gradients))])
            losses.append(loss)
        if not np.isfinite(losses).all():
            raise NoResultError("The training loss of hidden_state's initializer is not finite. Try another seed.")
        monitor.report("initializer", first + len(losses), step_count, guess_train_loss=float(np.mean(losses)))
    return StateInitializer(generator.encoder, generator.node_count, tuple(optimizer.weights.values()))


class _ExampleGenerator:
    """Examples from fresh simulations. The dynamics are translation invariant, so every rotation gives an example."""

    def __init__(self, model: RingModel, rng: np.random.Generator) -> None:
        self._model, self._spans, self._rng = model, UnobservedSpans(model.sites, model.size), rng
        self.node_count = int(np.clip(_NODES_PER_SITE * (self._spans.sizes.max() + 1), *_INTERVAL_COUNT_BOUNDS)) + 1
        self._window = (self.node_count - 1) * model.shooting_interval + 1
        series = self._simulate(_SPECTRUM_INTERVALS * model.shooting_interval)
        power = np.square(np.abs(np.fft.rfft(series * np.hanning(len(series))[:, None], axis=0))).mean(axis=1)
        autocovariance = np.fft.irfft(power)[: self._window]  # from a spectrum, so that it is positive definite
        component_count = min(self._window, self.node_count + _EXTRA_COMPONENTS)
        self.encoder = HistoryEncoder(autocovariance / autocovariance[0], component_count)
        self._lengths = np.unique(np.geomspace(1, self._window, _HISTORY_LENGTH_COUNT).astype(int))
        self._matrices = {length: self.encoder.build_matrix(length, model.noise_std) for length in self._lengths}
        weights = np.sqrt(self._lengths[:-1])
        self._probabilities = np.append(_SHORT_HISTORY_FRACTION * weights / weights.sum(), 1 - _SHORT_HISTORY_FRACTION)

    def generate_batches(self, batch_count: int) -> tuple[Array, Array, Array]:
        """Return the inputs, the hidden values and the loss mask, each of shape (batch_count, _BATCH_SIZE, …)."""
        spans, rng, interval, ring_size = self._spans, self._rng, self._model.shooting_interval, self._model.size
        example_count = batch_count * _BATCH_SIZE
        window_count = -(-2 * example_count // ring_size)  # half of the rotations of each window are used
        series = self._simulate(self._window + (window_count - 1) * _EXAMPLE_STRIDE * interval)
        noisy = series + self._model.noise_std * rng.standard_normal(series.shape, dtype=np.float32)
        windows = sliding_window_view(noisy, self._window, axis=0)[:: _EXAMPLE_STRIDE * interval]
        lengths = rng.choice(self._lengths, window_count, p=self._probabilities)
        components = np.array([window[:, -k:] @ self._matrices[k] for window, k in zip(windows, lengths)], np.float32)

        # An example is a window, a rotation of the ring and a span.
        window_index, rotation = np.divmod(rng.permutation(window_count * ring_size)[:example_count], ring_size)
        span = rng.choice(np.flatnonzero(spans.sizes), example_count)
        input_sites = (rotation[:, None] + (spans.sites[spans.input_channels] - spans.sites[:, None])[span]) % ring_size
        features = components[window_index[:, None], input_sites].reshape(example_count, -1)
        inputs = build_inputs(features, spans.size_features[span], lengths[window_index] / self._window)
        nodes = sliding_window_view(series[::interval].astype(np.float32), self.node_count, axis=0)[::_EXAMPLE_STRIDE]
        offsets = spans.predicted_offsets[span]
        targets = nodes[window_index[:, None], (rotation[:, None] + offsets) % ring_size].swapaxes(1, 2)
        is_in_history = (self.node_count - 2 - np.arange(self.node_count)) * interval < lengths[window_index, None]
        mask = (is_in_history[:, :, None] & (offsets > 0)[:, None]).astype(np.float32)
        shape = (batch_count, _BATCH_SIZE, -1)
        return inputs.reshape(shape), targets.reshape(shape), mask.reshape(shape)

    def _simulate(self, sample_count: int) -> Array:
        spin_up = _SPIN_UP_INTERVALS * self._model.shooting_interval
        state = 0.3 * self._rng.normal(size=(1, self._model.size))
        series = self._model.simulate(state, spin_up + sample_count)[0, spin_up:]
        if not (np.abs(series) < _DIVERGED_STATE).all():
            raise SimulationDivergedError
        return series
