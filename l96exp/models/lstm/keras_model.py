"""The network as a Keras model. Import this module before `keras.saving.load_model`, which needs its class."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Self

from l96exp.arrays import Array
from l96exp.models.common.keras_backend import keras, ops, scan
from l96exp.models.lstm.cell import Architecture, Cell, Tensor


@keras.saving.register_keras_serializable(package="l96exp")
class LstmForecaster(keras.Model):
    """Maps encoded histories (starts, steps, sites, observation size) to standardized forecasts.

    The forecasts are (starts, `steps`, channels). Each matrix of the cell is the kernel of one `Dense` layer.

    Args:
        architecture: The fields of `Architecture`.
        shapes: The shape of each weight matrix and constant matrix, by name.
        channel_count: The channels at a site.
        steps: The samples to forecast.
    """

    def __init__(
        self, architecture: dict[str, Any], shapes: dict[str, list[int]], channel_count: int, steps: int, **options: Any
    ) -> None:
        super().__init__(**options)
        fields: dict[str, Any] = architecture | {"site_types": tuple(architecture["site_types"])}
        self._architecture = Architecture(**fields)
        self._channel_count, self._steps = channel_count, steps
        trainable = self._architecture.get_weight_shapes()
        self.matrix_layers = {}
        for name, (rows, columns) in shapes.items():
            layer = keras.layers.Dense(columns, use_bias=False, trainable=name in trainable, name=name)
            layer.build((None, rows))
            self.matrix_layers[name] = layer
        self.built = True

    @classmethod
    def from_matrices(
        cls, architecture: Architecture, matrices: Mapping[str, Array], channel_count: int, steps: int
    ) -> Self:
        """Build the model with the given weights and constants."""
        shapes = {name: list(matrix.shape) for name, matrix in matrices.items()}
        model = cls(asdict(architecture), shapes, channel_count, steps, name="lstm")
        for name, matrix in matrices.items():
            model.matrix_layers[name].set_weights([matrix])
        return model

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        shapes = {name: list(layer.kernel.shape) for name, layer in self.matrix_layers.items()}
        sizes = {"shapes": shapes, "channel_count": self._channel_count, "steps": self._steps}
        return {"name": self.name, "architecture": asdict(self._architecture)} | sizes

    def call(self, observations: Tensor) -> Tensor:
        """Assimilate the observations, and run free."""
        start_count, step_count, site_count, size = ops.shape(observations)
        block_size = self._architecture.block_size
        block_length = block_size // self._channel_count
        matrices = {name: ops.convert_to_tensor(layer.kernel) for name, layer in self.matrix_layers.items()}
        cell = Cell(ops, self._architecture, matrices, start_count)
        rows = ops.reshape(ops.transpose(observations, (1, 2, 0, 3)), (step_count, -1, size))
        state, _ = scan(cell.assimilate, cell.get_initial_state(), rows)
        block_count = -(-self._steps // block_length)
        _, later = scan(lambda state, _: cell.forecast(state), state, ops.zeros(block_count))
        blocks = ops.concatenate([state.delays[None, :, -block_size:], later], 0)
        grouped = ops.reshape(blocks, (block_count + 1, site_count, -1, block_length, self._channel_count))
        shape = (-1, (block_count + 1) * block_length, site_count * self._channel_count)
        return ops.reshape(ops.transpose(grouped, (2, 0, 3, 1, 4)), shape)[:, : self._steps]
