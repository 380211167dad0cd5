"""The extended Kalman filter's innovations for a batch of sequences, and their adjoint (reverse-mode derivative).

The adjoint includes the dependence of the Kalman gain on the parameters. Without it, the filter is a biased estimator
that may not converge (Ljung 1979). The sequences lie on the last axis of every array, so that the loops vectorize.
A *dual* array has an axis of length 1 + n: a value, and its derivative by each variable at the start of the step.
"""

from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.compilation import compile_cached

_compile = compile_cached(nogil=True, fastmath={"contract", "reassoc"}, error_model="numpy")


class FieldArrays(NamedTuple):
    """The attributes of a `VectorField` that compiled code reads."""

    weights: Array
    unit_weights: Array
    monomial_index: Array
    tableau: Array


class FilterTape(NamedTuple):
    """The intermediate values of the filter, from which the adjoint is computed. Step t follows the update at t."""

    means: Array  # (steps + 1, n, batch); the prediction for step t is updated in place
    covariances: Array  # (steps + 1, n, n, batch), likewise
    innovations: Array  # (steps, channels, batch)
    variances: Array  # of the innovations, the same shape
    gains: Array  # (steps, channels, n, batch); 0 where a value is missing


class Workspace(NamedTuple):
    """The dual arrays of one Runge–Kutta step, or their adjoints."""

    features: Array  # (stages, features, 1 + n, batch)
    arguments: Array  # (stages, units, 1 + n, batch), of the ridge functions
    slopes: Array  # (n, 1 + n, batch)
    result: Array  # (n, 1 + n, batch): the next state and its Jacobian

    @classmethod
    def allocate(cls, field: FieldArrays, batch_size: int) -> Workspace:
        """Return zeros for `batch_size` sequences."""
        (n, feature_count), stage_count = field.weights.shape, field.tableau.shape[1]
        shapes = (stage_count, feature_count), (stage_count, len(field.unit_weights)), (n,), (n,)
        return cls(*(np.zeros((*shape, 1 + n, batch_size)) for shape in shapes))


@_compile
def run_forward(
    field: FieldArrays,
    emissions: Array,
    observed_indices: Array,
    process_variances: Array,
    observation_variances: Array,
    tape: FilterTape,
    work: Workspace,
) -> None:
    """Filter `emissions`, (steps, channels, batch), from the first mean and covariance of `tape`, and fill `tape`."""
    means, covariances, innovations, variances, gains = tape
    n, batch_size = means.shape[1:]
    jacobian, product = np.empty((n, n, batch_size)), np.empty((n, n, batch_size))
    for t in range(len(emissions)):
        mean, covariance = means[t], covariances[t]
        for c in range(len(observed_indices)):
            index, gain = observed_indices[c], gains[t, c]
            for b in range(batch_size):
                is_observed = not np.isnan(emissions[t, c, b])
                variances[t, c, b] = covariance[index, index, b] + observation_variances[c]
                innovations[t, c, b] = emissions[t, c, b] - mean[index, b] if is_observed else 0.0
                product[0, 0, b] = 1 / variances[t, c, b] if is_observed else 0.0
            for i in range(n):
                for b in range(batch_size):
                    gain[i, b] = covariance[i, index, b] * product[0, 0, b]
                    mean[i, b] += gain[i, b] * innovations[t, c, b]
            for i in range(n):
                for j in range(n):
                    for b in range(batch_size):
                        covariance[i, j, b] -= gain[i, b] * gain[j, b] * variances[t, c, b]
        _advance_duals(field, mean, work, means[t + 1], jacobian)
        _multiply_transposed(jacobian, covariance, product)
        _multiply_transposed(jacobian, product, covariances[t + 1])
        for i in range(n):
            for b in range(batch_size):
                covariances[t + 1, i, i, b] += process_variances[i]
            for j in range(i):
                for b in range(batch_size):
                    covariances[t + 1, i, j, b] = covariances[t + 1, j, i, b]


@_compile
def run_backward(
    field: FieldArrays,
    observed_indices: Array,
    tape: FilterTape,
    innovation_adjoints: Array,
    variance_adjoints: Array,
    work: Workspace,
    adjoint: Workspace,
) -> tuple[Array, Array, Array, Array]:
    """Return a loss's gradient by W, A, the process variances and the observation variances.

    `innovation_adjoints` and `variance_adjoints` are its partial derivatives by those arrays of `tape`. They are
    overwritten.
    """
    means, covariances, innovations, variances, gains = tape
    n, batch_size = means.shape[1:]
    weight_gradient, unit_gradient = np.zeros(field.weights.shape), np.zeros(field.unit_weights.shape)
    process_gradient, observation_gradient = np.zeros(n), np.zeros(len(observed_indices))
    mean_adjoint, covariance_adjoint = np.zeros((n, batch_size)), np.zeros((n, n, batch_size))
    vector, jacobian = np.empty((n, batch_size)), np.empty((n, n, batch_size))
    transposed, product = np.empty((n, n, batch_size)), np.empty((n, n, batch_size))
    for t in range(len(innovations) - 1, -1, -1):
        _advance_duals(field, means[t], work, vector, jacobian)
        for i in range(n):
            for b in range(batch_size):
                process_gradient[i] += covariance_adjoint[i, i, b]
            for j in range(n):
                for b in range(batch_size):
                    transposed[i, j, b] = jacobian[j, i, b]
        _multiply_transposed(covariance_adjoint, transposed, product)  # P̄ F
        _multiply_transposed(product, covariances[t], jacobian)  # F̄ = 2 P̄ F P
        for i in range(n):
            for b in range(batch_size):
                adjoint.result[i, 0, b] = mean_adjoint[i, b]
            for j in range(n):
                for b in range(batch_size):
                    adjoint.result[i, j + 1, b] = 2 * jacobian[i, j, b]
        _multiply_transposed(transposed, covariance_adjoint, product)
        _multiply_transposed(transposed, product, covariance_adjoint)  # P̄ ← Fᵀ P̄ F
        for i in range(n):
            for j in range(i):
                for b in range(batch_size):
                    covariance_adjoint[i, j, b] = covariance_adjoint[j, i, b]
        _reverse_duals(field, work, adjoint, mean_adjoint, weight_gradient, unit_gradient)
        for c in range(len(observed_indices) - 1, -1, -1):
            index, gain = observed_indices[c], gains[t, c]
            innovation_adjoint, variance_adjoint = innovation_adjoints[t, c], variance_adjoints[t, c]
            for i in range(n):
                for b in range(batch_size):  # `vector` is half of the adjoint of the observed column of P
                    is_observed = gain[index, b] != 0
                    vector[i, b] = is_observed * mean_adjoint[i, b] * innovations[t, c, b] / (2 * variances[t, c, b])
                for j in range(n):
                    for b in range(batch_size):
                        vector[i, b] -= covariance_adjoint[i, j, b] * gain[j, b]
                for b in range(batch_size):
                    direct = mean_adjoint[i, b] * gain[i, b]
                    innovation_adjoint[b] += direct
                    variance_adjoint[b] -= vector[i, b] * gain[i, b]
                    variance_adjoint[b] -= direct * innovations[t, c, b] / (2 * variances[t, c, b])
            for b in range(batch_size):
                observation_gradient[c] += variance_adjoint[b]
                mean_adjoint[index, b] -= innovation_adjoint[b]
                covariance_adjoint[index, index, b] += variance_adjoint[b]
            for i in range(n):
                for b in range(batch_size):
                    covariance_adjoint[i, index, b] += vector[i, b]
                for b in range(batch_size):
                    covariance_adjoint[index, i, b] += vector[i, b]
    return weight_gradient, unit_gradient, process_gradient, observation_gradient


@_compile
def _multiply_transposed(left: Array, right: Array, out: Array) -> None:
    """Write left @ rightᵀ to `out`, for each sequence. All have the shape (n, n, batch)."""
    out.fill(0.0)
    for i in range(len(out)):
        for j in range(len(out)):
            for k in range(len(out)):
                for b in range(out.shape[2]):
                    out[i, j, b] += left[i, k, b] * right[j, k, b]


@_compile
def _flatten_duals(duals: Array) -> Array:
    return duals.reshape(len(duals), duals.shape[1] * duals.shape[2])


@_compile
def _advance_duals(field: FieldArrays, state: Array, work: Workspace, next_state: Array, jacobian: Array) -> None:
    """Take one Runge–Kutta step from `state`, (n, batch), and write the result and its Jacobian, (n, n, batch)."""
    weights, unit_weights, monomial_index, tableau = field
    (n, batch_size), first_unit, slopes, result = state.shape, len(monomial_index) + 1, work.slopes, work.result
    slopes.fill(0.0)
    result.fill(0.0)
    for stage in range(tableau.shape[1]):
        features, arguments, node, weight = (
            work.features[stage],
            work.arguments[stage],
            tableau[0, stage],
            tableau[1, stage],
        )
        features[0, 0].fill(1.0)
        for i in range(n):
            for b in range(batch_size):
                features[i + 1, 0, b] = state[i, b] + node * slopes[i, 0, b]
            for d in range(1, n + 1):
                for b in range(batch_size):
                    features[i + 1, d, b] = (d == i + 1) + node * slopes[i, d, b]
        for k in range(n, len(monomial_index)):
            left, right, product = features[monomial_index[k, 0]], features[monomial_index[k, 1] + 1], features[k + 1]
            for b in range(batch_size):
                product[0, b] = left[0, b] * right[0, b]
            for d in range(1, n + 1):
                for b in range(batch_size):
                    product[d, b] = left[d, b] * right[0, b] + left[0, b] * right[d, b]
        if len(unit_weights):
            np.dot(unit_weights, _flatten_duals(features[: n + 1]), _flatten_duals(arguments))
        for unit in range(len(unit_weights)):
            argument, value = arguments[unit], features[first_unit + unit]
            for b in range(batch_size):  # the argument's value is replaced by the ridge function's derivative
                value[0, b] = np.sqrt(1 + argument[0, b] ** 2)
                argument[0, b] /= value[0, b]
            for d in range(1, n + 1):
                for b in range(batch_size):
                    value[d, b] = argument[0, b] * argument[d, b]
        np.dot(weights, _flatten_duals(features), _flatten_duals(slopes))
        _add_scaled(slopes, weight, result)
    for i in range(n):
        for b in range(batch_size):
            next_state[i, b] = state[i, b] + result[i, 0, b]
        for j in range(n):
            for b in range(batch_size):
                jacobian[i, j, b] = (i == j) + result[i, j + 1, b]


@_compile
def _reverse_duals(
    field: FieldArrays,
    work: Workspace,
    adjoint: Workspace,
    state_adjoint: Array,
    weight_gradient: Array,
    unit_gradient: Array,
) -> None:
    """Propagate `adjoint.result` back through `_advance_duals`, and add to the last three arguments."""
    weights, unit_weights, monomial_index, tableau = field
    (n, batch_size), first_unit = state_adjoint.shape, len(monomial_index) + 1
    feature_adjoints, argument_adjoints, slope_adjoints = adjoint.features[0], adjoint.arguments[0], adjoint.slopes
    weight_term, unit_term = np.empty(weights.shape), np.empty(unit_weights.shape)
    input_term, curvature = np.empty((n + 1, n + 1, batch_size)), np.empty(batch_size)
    slope_adjoints.fill(0.0)
    for stage in range(tableau.shape[1] - 1, -1, -1):
        features, arguments = work.features[stage], work.arguments[stage]
        _add_scaled(adjoint.result, tableau[1, stage], slope_adjoints)
        np.dot(_flatten_duals(slope_adjoints), _flatten_duals(features).T, weight_term)
        _add_scaled(weight_term, 1.0, weight_gradient)
        np.dot(weights.T, _flatten_duals(slope_adjoints), _flatten_duals(feature_adjoints))
        for unit in range(len(unit_weights)):
            argument, out, source = arguments[unit], argument_adjoints[unit], feature_adjoints[first_unit + unit]
            curvature.fill(0.0)
            for d in range(1, n + 1):
                for b in range(batch_size):
                    curvature[b] += source[d, b] * argument[d, b]
                    out[d, b] = source[d, b] * argument[0, b]
            for b in range(batch_size):
                out[0, b] = source[0, b] * argument[0, b] + curvature[b] / features[first_unit + unit, 0, b] ** 3
        if len(unit_weights):
            np.dot(_flatten_duals(argument_adjoints), _flatten_duals(features[: n + 1]).T, unit_term)
            _add_scaled(unit_term, 1.0, unit_gradient)
            np.dot(unit_weights.T, _flatten_duals(argument_adjoints), _flatten_duals(input_term))
            _add_scaled(input_term, 1.0, feature_adjoints[: n + 1])
        for k in range(len(monomial_index) - 1, n - 1, -1):
            first, second, source = monomial_index[k, 0], monomial_index[k, 1] + 1, feature_adjoints[k + 1]
            for _ in range(2):
                out, other = feature_adjoints[first], features[second]
                for b in range(batch_size):
                    curvature[b] = source[0, b] * other[0, b]
                for d in range(1, n + 1):
                    for b in range(batch_size):
                        curvature[b] += source[d, b] * other[d, b]
                        out[d, b] += source[d, b] * other[0, b]
                for b in range(batch_size):
                    out[0, b] += curvature[b]
                first, second = second, first
        slope_adjoints.fill(0.0)
        _add_scaled(feature_adjoints[1 : n + 1], tableau[0, stage], slope_adjoints)
        for i in range(n):
            for b in range(batch_size):
                state_adjoint[i, b] += feature_adjoints[i + 1, 0, b]


@_compile
def _add_scaled(source: Array, factor: float, out: Array) -> None:
    flat_source, flat_out = source.reshape(source.size), out.reshape(out.size)
    for index in range(len(flat_out)):
        flat_out[index] += factor * flat_source[index]
