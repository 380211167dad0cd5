"""SOAP: Adam in the eigenbases of each weight matrix's gradient covariances, for `numpy` or `keras.ops`.

Vyas and others, "SOAP: Improving and Stabilizing Shampoo using Adam" (2024), with an exact
eigendecomposition in place of its power iteration. Keras has no such optimizer.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from l96exp.arrays import Array

type Tensors = dict[str, Any]  # arrays of the namespace in use, by name
type Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.99, 1e-7  # Adam's
_COVARIANCE_DECAY = 0.98  # per step: a memory of 50 steps, about one interval between eigendecompositions
_REFRESH_INTERVAL, _EARLY_REFRESH_STEPS = 40, (1, 3, 8, 20)  # bound the share of time in eigendecompositions
_MAX_BASIS_SIZE = 512  # a longer axis is not rotated: bounds the cost of a basis
_WARM_UP_STEPS, _DECAY_FRACTION = 30, 0.8  # the learning rate falls linearly to zero over this fraction of the steps
_MAX_GRADIENT_NORM = 1.0
_SIDES = ("left", "right")


class SoapOptimizer:
    """Optimizes matrices for a fixed number of steps, with a warm-up and a linear decay of the learning rate.

    Each matrix has *slots*: both moments in the eigenbases, and a covariance and a basis for each rotated side.

    Args:
        weights: The initial float32 matrices, by name.
        step_count: The number of calls to `apply_gradients` that the schedule spans.
        learning_rate: The peak of the schedule.
        weight_decay: Decoupled weight decay, per unit of learning rate.
        xp: The array namespace.
        compiler: Compiles the update, a function of nested arrays.
        covariance_stride: The number of steps from one update of the covariances to the next.
    """

    def __init__(
        self,
        weights: Mapping[str, Array],
        step_count: int,
        learning_rate: float,
        weight_decay: float = 0.0,
        *,
        xp: Any = np,
        compiler: Compiler | None = None,
        covariance_stride: int = 1,
    ) -> None:
        self._xp, self._compiler, self._covariance_stride = xp, compiler, covariance_stride
        self._step_count, self._learning_rate, self._weight_decay = step_count, learning_rate, weight_decay
        self.weights, self.iterations = self._convert_arrays(weights), 0
        self._slots = {name: self._convert_arrays(_initialize_slots(matrix.shape)) for name, matrix in weights.items()}

    def apply_gradients(self, shard_gradients: Sequence[Mapping[str, Any]]) -> None:
        """Update `weights` with the mean of the shards' gradients, clipped by its global norm."""
        remaining_fraction, stride = 1 - self.iterations / self._step_count, self._covariance_stride
        decay = None if self.iterations % stride else _COVARIANCE_DECAY**stride
        self.iterations = step = self.iterations + 1
        rate = self._learning_rate * min(1, step / _WARM_UP_STEPS, remaining_fraction / _DECAY_FRACTION)
        step_size = rate * np.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)
        factors = np.array([step_size, 1 - rate * self._weight_decay], np.float32)
        update = _build_update(self._xp, self._compiler, decay)
        self.weights, changed_slots = update(self.weights, self._slots, list(shard_gradients), factors)
        for name, slots in self._slots.items():
            slots |= changed_slots[name]
            if step in _EARLY_REFRESH_STEPS or step % _REFRESH_INTERVAL == 0:
                slots |= self._convert_arrays(_refresh_bases({key: np.asarray(value) for key, value in slots.items()}))

    def get_state(self) -> dict[str, Array]:
        """Return all that `set_state` needs, as named arrays."""
        state = {f"soap.{name}": np.asarray(matrix) for name, matrix in self.weights.items()}
        for name, slots in self._slots.items():
            state |= {f"soap.{name}.{key}": np.asarray(value) for key, value in slots.items()}
        return state | {"soap_iterations": np.array(self.iterations)}

    def set_state(self, state: Mapping[str, Array]) -> None:
        """Continue from the result of `get_state`."""
        self.iterations = int(state["soap_iterations"])
        self.weights = self._convert_arrays({name: state[f"soap.{name}"] for name in self.weights})
        for name, slots in self._slots.items():
            slots |= self._convert_arrays({key: state[f"soap.{name}.{key}"] for key in slots})

    def _convert_arrays(self, arrays: Mapping[str, Array]) -> Tensors:
        return {name: self._xp.array(array) for name, array in arrays.items()}


def _initialize_slots(shape: tuple[int, ...]) -> dict[str, Array]:
    slots = dict.fromkeys(("first_moment", "second_moment"), np.zeros(shape, np.float32))
    for side, size in zip(_SIDES, shape):
        if 1 < size <= _MAX_BASIS_SIZE:
            identity = np.eye(size, dtype=np.float32)
            slots |= {f"{side}_covariance": 0 * identity, f"{side}_basis": identity}
    return slots


def _rotate_matrix(xp: Any, matrix: Any, slots: Tensors, *, inverse: bool = False) -> Any:
    """Project a matrix onto the eigenbases, or back."""
    if (left := slots.get("left_basis")) is not None:
        matrix = (left if inverse else xp.transpose(left)) @ matrix
    if (right := slots.get("right_basis")) is not None:
        matrix = matrix @ (xp.transpose(right) if inverse else right)
    return matrix


@functools.cache
def _build_update(xp: Any, compiler: Compiler | None, covariance_decay: float | None) -> Callable[..., Any]:
    """Return the function that gives the new weights and the changed slots. Without a decay, it skips covariances."""

    def compute_update(weights: Tensors, all_slots: Any, shards: Any, factors: Any) -> tuple[Tensors, Any]:
        gradients = {name: functools.reduce(xp.add, (shard[name] for shard in shards)) for name in weights}
        norm = xp.sqrt(sum(xp.sum(xp.square(gradient)) for gradient in gradients.values())) / len(shards)
        scale, new_weights, changed_slots = _MAX_GRADIENT_NORM / xp.maximum(norm, _MAX_GRADIENT_NORM), {}, {}
        for name, slots in all_slots.items():
            gradient = scale / len(shards) * gradients[name]
            rotated = _rotate_matrix(xp, gradient, slots)
            first = _BETA_1 * slots["first_moment"] + (1 - _BETA_1) * rotated
            second = _BETA_2 * slots["second_moment"] + (1 - _BETA_2) * xp.square(rotated)
            direction = _rotate_matrix(xp, first / (xp.sqrt(second) + _EPSILON), slots, inverse=True)
            new_weights[name] = factors[1] * weights[name] - factors[0] * direction
            changed_slots[name] = {"first_moment": first, "second_moment": second}
            for side, factor in zip(_SIDES, (gradient, xp.transpose(gradient))):
                if covariance_decay and (key := f"{side}_covariance") in slots:
                    changed_slots[name][key] = covariance_decay * slots[key] + factor @ xp.transpose(factor)
        return new_weights, changed_slots

    return compiler(compute_update) if compiler else compute_update


def _refresh_bases(slots: dict[str, Array]) -> dict[str, Array]:
    """Return new eigenbases, and the first moment in them. At these sizes LAPACK outruns a GPU."""
    bases = {
        f"{side}_basis": np.linalg.eigh(np.nan_to_num(slots[f"{side}_covariance"]))[1]
        for side in _SIDES
        if f"{side}_basis" in slots
    }
    moment = _rotate_matrix(np, slots["first_moment"], slots, inverse=True)
    return bases | {"first_moment": _rotate_matrix(np, moment, bases)}
