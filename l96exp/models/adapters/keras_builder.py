"""The adapter for a function `build(window, channels)` that returns a Keras model.

The network maps histories (batch, window, channels) to the next row, (batch, channels), or to several next rows,
(batch, steps, channels). If it is not compiled, it is trained with Adam on the mean squared error.
"""

import inspect
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import NoResultError, NotStorableError, UserError
from l96exp.models.adapters.base import Adapter, get_keyword_defaults, roll_out_guarded, split_for_refit
from l96exp.models.base import Task, TrainingCallback

# Conventional values, not tuned. The builder overrides the first with an `epochs` argument.
_DEFAULT_EPOCHS, _BATCH_SIZE, _EARLY_STOPPING_PATIENCE, _VALIDATION_EXAMPLE_COUNT = 30, 64, 5, 2000


class KerasFit:
    """A trained network with a compiled prediction step."""

    def __init__(self, network: Any) -> None:
        from l96exp.models.common.backend import compile_graph, tf

        self.network = network
        compile_function = compile_graph(tf.TensorSpec(network.input_shape))
        self._predict = compile_function(lambda history: network(history, training=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return KerasFit, (self.network,)  # a worker sends the network, and the receiver traces the graph again

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """See `FittedModel.rollout`."""
        return roll_out_guarded(lambda window: self._predict(window.astype(np.float32)), history, steps)

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the number of weights."""
        return {"parameters": self.network.count_params()}


class KerasAdapter(Adapter):
    """Keeps the weights of the best validation epoch. The builder's keyword arguments are the parameters."""

    name = "own_keras"
    requirements = ("tensorflow", "keras")

    @classmethod
    def accepts_object(cls, wrapped: Any) -> bool:
        return inspect.isfunction(wrapped)

    def get_default_parameters(self) -> dict[str, Any]:
        return {"epochs": _DEFAULT_EPOCHS} | get_keyword_defaults(self.wrapped)

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> KerasFit:
        from l96exp.models.common.backend import tf

        tf.keras.utils.set_random_seed(seed)
        network, segment = self._build_network(task), task.validation_segment
        steps = int(np.prod(network.output_shape[1:])) // task.train.shape[1]
        rng = np.random.default_rng(0)
        origins = segment.sample_origins(task.window, steps, _VALIDATION_EXAMPLE_COUNT, rng, complete=True)
        validation_windows = segment.get_inputs(origins, task.window), segment.get_targets(origins, steps)
        train, validation = (
            (inputs, targets.reshape(-1, *network.output_shape[1:]))
            for inputs, targets in (task.examples(steps, seed=seed), validation_windows)
        )
        epochs = int((self.get_default_parameters() | self.overrides)["epochs"])

        def report_epoch(epoch: int, logs: dict[str, float]) -> None:
            monitor.report(self.label, epoch + 1, epochs, train_loss=logs["loss"], val_loss=logs["val_loss"])

        callbacks = [
            tf.keras.callbacks.LambdaCallback(on_epoch_end=report_epoch),
            tf.keras.callbacks.EarlyStopping(patience=_EARLY_STOPPING_PATIENCE, restore_best_weights=True),
        ]
        log = network.fit(*train, _BATCH_SIZE, epochs, verbose=0, validation_data=validation, callbacks=callbacks)
        if not np.isfinite(log.history["val_loss"]).any():
            raise NoResultError(f"Training {self.label} diverged: val_loss is not finite. Lower the learning rate.")
        return KerasFit(network)

    def refit(self, fitted: KerasFit, task: Task, seed: int, monitor: TrainingCallback) -> KerasFit:
        return self.fit(split_for_refit(task), seed, monitor)

    def save(self, fitted: KerasFit) -> dict[str, Array]:
        """Store a `.keras` archive, provided that it loads in safe mode without the user's code."""
        with tempfile.TemporaryDirectory() as directory:
            try:
                fitted.network.save(path := Path(directory) / "network.keras")
                state = {"network": np.frombuffer(path.read_bytes(), np.uint8)}
                self.load(state, self.version)
            except (TypeError, ValueError, NotImplementedError) as error:
                raise NotStorableError(f"Keras cannot load {self.label} in safe mode: {str(error)[:120]}") from None
        return state

    def load(self, state: Mapping[str, Array], version: int) -> KerasFit:
        from l96exp.models.common.backend import tf

        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory) / "network.keras").write_bytes(state["network"].tobytes())
            return KerasFit(tf.keras.models.load_model(path, compile=False, safe_mode=True))

    def _build_network(self, task: Task) -> Any:
        shape, accepted = (task.window, task.train.shape[1]), get_keyword_defaults(self.wrapped)
        network = self.wrapped(*shape, **{name: value for name, value in self.overrides.items() if name in accepted})
        if not hasattr(network, "count_params"):
            raise UserError(
                f"{self.label}(window, channels) must return a Keras model; got a {type(network).__name__}."
            )
        if not network.built:
            network.build((None, *shape))
        if network.input_shape[1:] != shape or network.output_shape[-1] != shape[1]:
            raise UserError(
                f"The network must map (batch, {shape[0]}, {shape[1]}) to (batch, {shape[1]}) or (batch, steps, "
                f"{shape[1]}); it maps {network.input_shape} to {network.output_shape}."
            )
        if not network.compiled:
            network.compile("adam", "mse")
        return network


MODEL = KerasAdapter
