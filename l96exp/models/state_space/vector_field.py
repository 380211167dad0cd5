"""The latent dynamics: a polynomial plus a layer of multiquadric ridge functions, as an ODE or as a map.

    f(z) = W φ(z),      φ(z) = [the monomials of z, √(1 + (A [1, z])²)]

A transition is one explicit Runge–Kutta step of dz/dt = f(z). For a map it is z + f(z).
"""

import functools
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.state_space_model import StateSpaceModel, compile_numeric, compile_tangent, compile_transition
from l96exp.models.common.monomials import build_monomial_index, count_monomials, evaluate_monomials

# The nodes and weights of the classical Runge–Kutta method and of Euler's. A stage depends only on its predecessor.
_RK4_TABLEAU = np.array([[0, 1 / 2, 1 / 2, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6]])
_EULER_TABLEAU = np.array([[0.0], [1.0]])


@dataclass(frozen=True)
class VectorField:
    """The dynamics of n state variables.

    Attributes:
        weights: W, shape (n, monomials + units).
        unit_weights: A, shape (units, 1 + n).
        degree: The degree of the polynomial.
        time_step: The model time between two rows.
        substeps: The number of transitions between two rows.
        is_map: Whether time is discrete.
    """

    weights: Array
    unit_weights: Array
    degree: int
    time_step: float
    substeps: int
    is_map: bool

    @property
    def dimension(self) -> int:
        """n, the number of state variables."""
        return len(self.weights)

    @property
    def monomial_count(self) -> int:
        """The number of monomials, including the constant."""
        return count_monomials(self.dimension, self.degree)

    @property
    def parameters(self) -> Array:
        """θ: W and then Aᵀ, flattened."""
        return np.append(self.weights, self.unit_weights.T)

    @functools.cached_property
    def monomial_index(self) -> Array:
        """The result of `build_monomial_index`."""
        return build_monomial_index(self.dimension, self.degree)

    @property
    def tableau(self) -> Array:
        """The nodes and the weights of the stages, times the step size, shape (2, stages)."""
        return (_EULER_TABLEAU if self.is_map else _RK4_TABLEAU) * self.time_step / self.substeps

    def replace_parameters(self, parameters: Array) -> VectorField:
        """Return a copy with another θ."""
        weights = parameters[: self.weights.size].reshape(self.weights.shape)
        unit_weights = parameters[self.weights.size :].reshape(self.unit_weights.shape[::-1]).T.copy()
        return VectorField(weights, unit_weights, self.degree, self.time_step, self.substeps, self.is_map)

    def to_state_space_model(self, observed_indices: Array) -> StateSpaceModel:
        """Return the model for the filter and the smoother."""
        header = [self.tableau.shape[1], self.monomial_count, len(self.unit_weights)]
        constants = np.concatenate([header, self.tableau.ravel(), self.monomial_index.ravel()])
        return StateSpaceModel(
            advance_state,
            multiply_jacobian,
            self.parameters,
            constants,
            self.dimension,
            observed_indices,
            self.substeps,
        )


@compile_numeric
def evaluate_features(states: Array, monomial_index: Array, unit_weights: Array) -> Array:
    """Map states (n, examples) to φ, (features, examples)."""
    monomials = evaluate_monomials(states, monomial_index)
    features, arguments = (
        np.empty((len(monomials) + len(unit_weights), states.shape[1])),
        unit_weights @ monomials[: len(states) + 1],
    )
    for k in range(len(monomials)):
        for example in range(states.shape[1]):
            features[k, example] = monomials[k, example]
    for unit in range(len(unit_weights)):
        for example in range(states.shape[1]):
            features[len(monomials) + unit, example] = np.sqrt(1 + arguments[unit, example] ** 2)
    return features


@compile_transition
def advance_state(
    state: Array, parameters: Array, constants: Array, jacobian: Array, parameter_jacobian: Array
) -> None:
    """Take one Runge–Kutta step. The Jacobians are accumulated backward through the stages."""
    n, stage_count, monomial_count, unit_count = len(state), int(constants[0]), int(constants[1]), int(constants[2])
    feature_count, index_offset = monomial_count + unit_count, 1 + 2 * stage_count
    unit_offset = n * feature_count
    # For each stage, row 0 is the value and row j is its derivative by variable j − 1.
    features, slopes = np.zeros((stage_count, n + 1, feature_count)), np.zeros((stage_count + 1, n + 1, n))
    unit_slopes, adjoint = np.empty((stage_count, unit_count)), np.zeros((2, n, n))
    for s in range(stage_count):
        features[s, 0, 0] = 1.0
        for i in range(n):
            features[s, 0, i + 1], features[s, i + 1, i + 1] = state[i] + constants[3 + s] * slopes[s, 0, i], 1.0
        for k in range(n + 1, monomial_count):
            earlier, factor = int(constants[index_offset + 2 * k]), int(constants[index_offset + 2 * k + 1]) + 1
            for j in range(n + 1):
                features[s, j, k] = features[s, j, earlier] * features[s, 0, factor]
            features[s, factor, k] += features[s, 0, earlier]
        for unit in range(unit_count):
            argument = 0.0
            for j in range(n + 1):
                argument += parameters[unit_offset + j * unit_count + unit] * features[s, 0, j]
            features[s, 0, monomial_count + unit] = np.sqrt(1 + argument**2)
            unit_slopes[s, unit] = argument / features[s, 0, monomial_count + unit]
            for j in range(1, n + 1):
                weight = parameters[unit_offset + j * unit_count + unit]
                features[s, j, monomial_count + unit] = unit_slopes[s, unit] * weight
        for i in range(n):
            for j in range(n + 1):
                total = 0.0
                for k in range(feature_count):
                    total += parameters[np.uint64(i * feature_count + k)] * features[s, j, k]
                slopes[s + 1, j, i] = total
    parameter_jacobian.fill(0.0)
    for i in range(n):
        for j in range(n):
            jacobian[i, j] = i == j
    for s in range(stage_count - 1, -1, -1):
        weight, next_node = constants[3 + stage_count + s], constants[4 + s]
        for i in range(n):
            state[i] += weight * slopes[s + 1, 0, i]
            for j in range(n):  # adjoint[0] is the step's derivative by this stage's slope, adjoint[1] by its state
                adjoint[0, i, j] = weight * (i == j) + next_node * adjoint[1, i, j]
            for j in range(n):
                total = 0.0
                for k in range(n):
                    total += adjoint[0, i, k] * slopes[s + 1, j + 1, k]
                adjoint[1, i, j] = total
                jacobian[i, j] += total
            if not parameter_jacobian.shape[1]:
                continue
            for j in range(n):
                multiplier = adjoint[0, i, j]
                for k in range(feature_count):
                    parameter_jacobian[i, np.uint64(j * feature_count + k)] += multiplier * features[s, 0, k]
            for unit in range(unit_count):
                total = 0.0
                for j in range(n):
                    total += adjoint[0, i, j] * parameters[j * feature_count + monomial_count + unit]
                total *= unit_slopes[s, unit]
                for j in range(n + 1):
                    parameter_jacobian[i, unit_offset + j * unit_count + unit] += total * features[s, 0, j]


@compile_tangent
def multiply_jacobian(jacobian: Array, constants: Array, perturbations: Array, out: Array) -> None:
    """Write the product of a dense Jacobian and `perturbations` to `out`."""
    np.dot(jacobian, perturbations, out)
