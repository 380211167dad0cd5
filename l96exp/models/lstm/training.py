"""Training by the modern recipe: SOAP on fresh sequences, with the shards of each batch on separate cores."""

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from l96exp.arrays import Array, require_memory
from l96exp.models.base import Task, compute_feedback_bounds
from l96exp.models.common.keras_backend import compile_function, compute_gradients, has_gpu, ops, select_cpu_device
from l96exp.models.common.soap import SoapOptimizer
from l96exp.models.lstm.budget import TrainingConfig
from l96exp.models.lstm.cell import Architecture, Cell
from l96exp.models.lstm.encoder import DelayEncoder
from l96exp.models.lstm.epochs import EpochTrainer, TrainedWeights
from l96exp.models.lstm.fitted import LstmFit, build_architecture
from l96exp.models.lstm.loss import Batch, compute_loss
from l96exp.models.lstm.sampler import SequenceSampler
from l96exp.parallel import get_thread_count

_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 0.02  # rates from 0.006 to 0.014 gave the same validation valid time
_SHARD_SIZE, _MAX_SHARDS = 128, 8  # examples; set by the batch alone, so results do not depend on the core count
_MIN_XLA_EXAMPLES = 20_000  # below this total, compiling takes longer than it saves
_VALIDATION_BATCHES = 4  # bounds validation to a few percent of a default epoch
_ENCODER_EXAMPLES = 30_000  # bounds the sampling error of the principal standard deviations to about 1%
_BYTES_PER_ACTIVATION = 200  # about 50 float32 values are stored for each unit and step
_compile_update = functools.partial(compile_function, use_xla=has_gpu())  # on a CPU, the plain graph uses several cores


@functools.lru_cache(maxsize=4)
def _compile_gradients(architecture: Architecture, use_xla: bool) -> Callable[..., Any]:
    """Compile the gradient of `compute_loss` once for all fits with the same sizes."""
    loss = functools.partial(compute_loss, architecture=architecture)
    return compile_function(lambda *arguments: compute_gradients(loss, *arguments), use_xla=use_xla)


class ModernTrainer(EpochTrainer[LstmFit]):
    """One training run. Its losses are the geometric mean of the free runs' root mean square errors."""

    def __init__(self, task: Task, seed: int, config: TrainingConfig, minutes: float | None = None) -> None:
        rng = np.random.default_rng(seed)
        site_types = _classify_sites(task)
        activations = config.sequence_count * len(site_types) * (config.observed_steps + config.free_steps)
        needed = _BYTES_PER_ACTIVATION * config.width * (activations + 5 * config.width)
        require_memory(needed, "Training lstm", "Lower budget, batch_size or width.")
        self._task, self._seed, self._encoder = task, seed, _fit_encoder(task, config, len(site_types), rng)
        self._site_types = site_types
        self.architecture = build_architecture(self._encoder, site_types, config.width)
        self._constants = {name: ops.convert_to_tensor(matrix) for name, matrix in self._encoder.constants.items()}

        shard_count = int(np.clip(config.batch_size // _SHARD_SIZE, 1, min(_MAX_SHARDS, config.sequence_count)))
        self.config = replace(config, sequence_count=shard_count * round(config.sequence_count / shard_count))
        self._shard_count = 1 if has_gpu() else shard_count
        self._sampler = SequenceSampler(task.training_segment, self._encoder, self.config)
        validation = SequenceSampler(task.validation_segment, self._encoder, self.config).generate_batches(rng)
        self._validation_batches = [self._split(batch) for batch in itertools.islice(validation, _VALIDATION_BATCHES)]

        weights = self.architecture.initialize_weights(rng)
        cell = Cell(np, self.architecture, weights, self.config.sequence_count // self._shard_count)
        self._initial_state = cell.get_initial_state()
        self._optimizer = SoapOptimizer(
            weights, config.train_steps, _LEARNING_RATE, _WEIGHT_DECAY, xp=ops, compiler=_compile_update
        )
        use_xla = config.train_steps * config.batch_size >= _MIN_XLA_EXAMPLES
        self._compute_gradients = _compile_gradients(self.architecture, use_xla)
        super().__init__(self.architecture.flatten_weights(weights), config.width, config.epochs, minutes)

    def _train_epoch(self, epoch: int) -> tuple[float, float, Array]:
        optimizer = self._optimizer
        if epoch and not optimizer.iterations:
            optimizer.set_state(self.state)
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # glibc keeps what the data preparation and XLA's compiler have freed
        step_count = self.config.train_steps * (epoch + 1) // self.epochs - optimizer.iterations
        batches = self._sampler.generate_batches(np.random.default_rng([self._seed, epoch]))
        train_loss = self._run_batches(map(self._split, itertools.islice(batches, step_count)), is_training=True)
        validation_loss = self._run_batches(iter(self._validation_batches), is_training=False)
        self.state |= optimizer.get_state()
        return train_loss, validation_loss, self.architecture.flatten_weights(optimizer.weights)

    def _run_batches(self, batches: Iterator[list[Batch]], *, is_training: bool) -> float:
        """Run consecutive batches from the zero state, and return their loss."""
        states, log_errors = [self._initial_state] * self._shard_count, []
        with ThreadPoolExecutor(min(get_thread_count(), self._shard_count + 1)) as pool:
            next_shards = pool.submit(next, batches, None)
            while shards := next_shards.result():
                gradients, outputs = zip(*pool.map(self._run_shard, itertools.count(), states, shards))
                next_shards = pool.submit(next, batches, None)  # overlaps with the optimizer
                if is_training:
                    self._optimizer.apply_gradients(gradients)
                states = [state for state, _ in outputs]
                log_errors += [float(log_error) for _, log_error in outputs]
        return float(np.exp(np.mean(log_errors) / 2))

    def _run_shard(self, index: int, state: Any, shard: Batch) -> Any:
        with select_cpu_device(index):
            return self._compute_gradients(self._optimizer.weights, self._constants, state, shard)

    def _split(self, arrays: tuple[Array, ...]) -> list[Batch]:
        """Split a batch by sequence, and merge the axes of sites and sequences."""
        shards = zip(*(np.split(array, self._shard_count, axis=2) for array in arrays))
        return [Batch(*(array.reshape(len(array), -1, array.shape[3]) for array in shard)) for shard in shards]

    def _build_fit(self, trained: TrainedWeights) -> LstmFit:
        bounds = compute_feedback_bounds(self._task.train, shared=self._task.ring is not None)
        return LstmFit(**vars(trained), encoder=self._encoder, site_types=self._site_types, bounds=bounds)


def _classify_sites(task: Task) -> Array:
    """Number the sites by their distances to both neighbours. Without a ring, all channels form one site."""
    if task.ring is None:
        return np.zeros(1, int)
    distances = (np.roll(task.sites, -1) - task.sites) % task.ring
    return np.unique(np.column_stack([distances, np.roll(distances, 1)]), axis=0, return_inverse=True)[1]


def _fit_encoder(task: Task, config: TrainingConfig, site_count: int, rng: np.random.Generator) -> DelayEncoder:
    segment, length = task.training_segment, config.delay_count + config.block_length
    origins = segment.sample_origins(length, 0, -(-_ENCODER_EXAMPLES // site_count), rng)
    windows = segment.get_inputs(origins, length).reshape(len(origins), length, site_count, -1)
    by_site = windows.swapaxes(1, 2).reshape(len(origins) * site_count, length, -1)
    return DelayEncoder.fit(by_site[:, : config.delay_count], by_site[:, config.delay_count :])
