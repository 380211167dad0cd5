"""The normal equations of one Gauss–Newton iteration of the smoother.

Each node is coupled only to its two neighbors, so the matrix is block tridiagonal. SciPy's banded Cholesky solver
takes about twice as long as the block factorization here.
"""

from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.state_space_model import compile_numeric

_RELATIVE_JITTER = 1e-13  # about 500 machine epsilons on the diagonal, so that rounding leaves the matrix definite


class Linearization(NamedTuple):
    """The residuals of the smoother's cost at a trajectory, and their Jacobians."""

    observation_residuals: Array  # (nodes, rows): predicted minus observed, with rows = interval * m; 0 if unobserved
    defects: Array  # (nodes - 1, n): the end of each interval minus the next node
    prior_residuals: Array  # (nodes, n): the nodes minus their prior means
    jacobians: Array  # (nodes, rows + n, n + p): of the predictions and the interval's end, by its node and by θ


class ErrorVariances(NamedTuple):
    """The variances that weight a linearization."""

    observation: Array  # (nodes, rows)
    model: Array  # (nodes - 1, n)


class ParameterEquations(NamedTuple):
    """The equations `precision @ change = descent` for θ after eliminating the nodes (the Schur complement).

    For that change of θ, the step of the flattened nodes is `node_step - node_sensitivity @ change`.
    """

    precision: Array  # (p, p)
    descent: Array  # (p,)
    node_step: Array  # (nodes * n,)
    node_sensitivity: Array  # (nodes * n, p)


class NormalEquations:
    """The Cholesky-factorized normal equations.

    Args:
        linearization: The residuals and Jacobians.
        variances: The variances of the observation residuals and of the defects.
        prior_variances: The variances of the prior residuals, shape (nodes, n).
    """

    def __init__(self, linearization: Linearization, variances: ErrorVariances, prior_variances: Array) -> None:
        self._state_size = prior_variances.shape[1]
        no_defect = np.zeros((1, self._state_size))  # the last node has no successor
        weights = np.hstack([1 / variances.observation, np.vstack([1 / variances.model, no_defect])])
        residuals = np.hstack([linearization.observation_residuals, np.vstack([linearization.defects, no_defect])])
        self._factor, self._right_sides = _factorize(
            linearization.jacobians, weights, residuals, 1 / prior_variances, linearization.prior_residuals
        )

    def solve_node_step(self) -> Array:
        """Return the Gauss–Newton step of the nodes at fixed parameters, shape (nodes, n)."""
        return _substitute(self._factor, self._right_sides[:, -1, : self._state_size].copy())

    def eliminate_nodes(self) -> ParameterEquations:
        """Return the equations for the parameters alone. The linearization must include their columns."""
        couplings = self._right_sides[..., : self._state_size].swapaxes(0, 1)
        solutions = np.column_stack([_substitute(self._factor, coupling.copy()).ravel() for coupling in couplings])
        reduced = self._right_sides[..., self._state_size :].sum(axis=0).T
        reduced -= couplings[:-1].reshape(len(couplings) - 1, -1) @ solutions
        return ParameterEquations(reduced[:, :-1], reduced[:, -1], solutions[:, -1], solutions[:, :-1])

    def compute_marginal_covariances(self) -> Array:
        """Return each node's posterior covariance at fixed parameters, shape (nodes, n, n).

        With R and S a node's diagonal and off-diagonal blocks, Σ[j] = R⁻¹ (I + S Σ[j + 1] Sᵀ) R⁻ᵀ.
        """
        inverses = np.linalg.inv(self._factor[..., : self._state_size])
        covariances, gains = inverses @ inverses.mT, inverses @ self._factor[..., self._state_size :]
        for node in reversed(range(len(gains) - 1)):
            covariances[node] += gains[node] @ covariances[node + 1] @ gains[node].T
        return covariances

    def get_final_precision_factor(self) -> Array:
        """Return the upper triangular R, shape (n, n), for which RᵀR is the posterior precision of the last node."""
        return np.triu(self._factor[-1, :, : self._state_size])


@compile_numeric
def _factorize(
    jacobians: Array, weights: Array, residuals: Array, prior_precisions: Array, prior_residuals: Array
) -> tuple[Array, Array]:
    """Return the upper Cholesky factor and the right-hand sides.

    The factor, (nodes, n, 2n), holds each node's diagonal block beside its block for the next node. The right-hand
    sides, (nodes, p + 1, n + p), hold each parameter's row of the matrix, and then the negative gradient.
    """
    (node_count, row_count, column_count), n = jacobians.shape, prior_precisions.shape[1]
    first_defect, parameter_count = row_count - n, column_count - n
    factor, right_sides = np.zeros((node_count, n, 2 * n)), np.zeros((node_count, parameter_count + 1, column_count))
    weighted, gram = np.empty((row_count, column_count)), np.empty((column_count, column_count))
    off_diagonal, schur_update = np.empty((n, n)), np.zeros((n, n))
    for node in range(node_count):
        block = factor[node]
        for row in range(row_count):
            for j in range(column_count):
                weighted[row, j] = weights[node, row] * jacobians[node, row, j]
                right_sides[node, -1, j] -= residuals[node, row] * weighted[row, j]
        np.dot(weighted.T, jacobians[node], gram)
        for k in range(parameter_count):
            right_sides[node, k] += gram[n + k]
        for i in range(n):
            for j in range(n):
                block[i, j], block[i, n + j] = gram[i, j] - schur_update[i, j], -weighted[first_defect + j, i]
            diagonal = prior_precisions[node, i] + (weights[node - 1, first_defect + i] if node else 0.0)
            jitter = _RELATIVE_JITTER * (gram[i, i] + diagonal)
            block[i, i] += diagonal + jitter
            right_sides[node, -1, i] -= prior_precisions[node, i] * prior_residuals[node, i]
            if node < node_count - 1:
                right_sides[node + 1, -1, i] += weights[node, first_defect + i] * residuals[node, first_defect + i]
                for k in range(parameter_count):
                    right_sides[node + 1, k, i] -= weighted[first_defect + i, n + k]
            _eliminate_earlier_rows(block, i)
            block[i, i] = max(block[i, i], jitter)
            scale = block[i, i] ** -0.5
            for j in range(2 * n):
                block[i, j] *= scale if j >= i else 0.0
            for j in range(n):
                off_diagonal[i, j] = block[i, n + j]
        np.dot(off_diagonal.T, off_diagonal, schur_update)
    return factor, right_sides


@compile_numeric
def _eliminate_earlier_rows(block: Array, i: int) -> None:
    """Subtract from row i each earlier row times its entry i. Taking four rows at once saves loads and stores."""
    row = block[i]
    for k in range(0, i - 3, 4):
        a, b, c, d = block[k], block[k + 1], block[k + 2], block[k + 3]
        wa, wb, wc, wd = a[i], b[i], c[i], d[i]
        for j in range(len(row)):
            row[j] -= wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j]
    for k in range(i - i % 4, i):
        multiplier = block[k, i]
        for j in range(len(row)):
            row[j] -= multiplier * block[k, j]


@compile_numeric
def _substitute(factor: Array, right_side: Array) -> Array:
    """Solve by forward and backward substitution, for a right-hand side of shape (nodes, n)."""
    node_count, n = right_side.shape
    solution = np.concatenate((right_side.ravel(), np.zeros(n)))
    for node in range(node_count):
        pair = solution[node * n : (node + 2) * n]
        for i in range(n):
            value = pair[i] / factor[node, i, i]
            for j in range(2 * n):
                pair[j] -= value * factor[node, i, j]
            pair[i] = value
    for node in range(node_count - 1, -1, -1):
        pair = solution[node * n : (node + 2) * n]
        for i in range(n - 1, -1, -1):
            value, pair[i] = pair[i], 0.0
            pair[i] = (value - np.dot(factor[node, i], pair)) / factor[node, i, i]
    return solution[:-n].reshape(node_count, n)
