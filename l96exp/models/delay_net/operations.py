"""The array operations of the networks, in NumPy. `tensor_operations` implements them in TensorFlow.

A stored model makes short forecasts with these, and so avoids TensorFlow's import, which takes seconds.
"""

from typing import Any

import numpy as np


class Operations:
    """The NumPy backend."""

    concatenate: Any = staticmethod(np.concatenate)
    maximum: Any = staticmethod(np.maximum)
    exp: Any = staticmethod(np.exp)
    clip: Any = staticmethod(np.clip)

    def cast(self, values: Any, dtype: str) -> Any:
        """Convert `values` to `dtype`."""
        return values.astype(dtype)

    def rsqrt(self, values: Any) -> Any:
        """Return the reciprocal square root."""
        return 1 / np.sqrt(values)

    def reduce_row_max(self, values: Any) -> Any:
        """Return each row's maximum, (rows, 1)."""
        return values.max(axis=1, keepdims=True)

    def apply_layer(self, values: Any, weights: Any, bias: Any, is_output: bool = False) -> Any:
        """Apply a dense layer, with the SiLU activation unless it is the output layer."""
        outputs = values @ weights
        outputs += bias
        if not is_output:  # x * sigmoid(x) = x / 2 * (1 + tanh(x / 2))
            outputs *= 0.5
            outputs += outputs * np.tanh(outputs)
        return outputs

    def gather_rows(self, values: Any, indices: Any) -> Any:
        """Concatenate the rows of `values` that each row of `indices` lists."""
        return values[indices].reshape(len(indices), -1)

    def index_rows(self, values: Any) -> Any:
        """Return the row indices, (rows, 1)."""
        return np.arange(len(values))[:, None]

    def permute_blocks(self, values: Any, permutation: Any, inverse: Any) -> Any:
        """Permute the equal blocks of all rows. `inverse` is needed only for gradients."""
        return values.reshape(permutation.size, -1)[permutation.ravel()].reshape(values.shape)

    def split(self, vector: Any, lengths: list[Any], shapes: list[Any]) -> list[Any]:
        """Split `vector` into consecutive arrays of these lengths and shapes."""
        return [part.reshape(shape) for part, shape in zip(np.split(vector, np.cumsum(lengths)[:-1]), shapes)]


NUMPY_OPERATIONS = Operations()
