"""Enlargements of a latent model that leave its forecasts unchanged, so that its optimization can continue."""

from dataclasses import replace

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.monomials import count_monomials, list_monomials
from l96exp.models.state_space.latent_model import LatentModel
from l96exp.models.state_space.vector_field import VectorField

_UNIT_STEEPNESS = 1.5  # heuristic: a new ridge function bends within about one standard deviation of the state
_MIN_VARIANCE = 1e-4  # bounds the weight of a constant variable in a random direction
_NEW_VARIABLE_RATE = 0.5  # heuristic: a new latent variable remembers a third of a period


def add_units(model: LatentModel, count: int, rng: np.random.Generator) -> LatentModel:
    """Add ridge functions with zero weight, each in a random direction and with its bend at a random training state."""
    field, states = model.field, model.states
    directions = rng.normal(size=(count, field.dimension)) / _compute_scales(model)
    directions *= _UNIT_STEEPNESS / np.maximum((states @ directions.T).std(axis=0), 1.0)[:, None]
    biases = -(directions * rng.choice(states, count)).sum(axis=1)
    unit_weights = np.vstack([field.unit_weights, np.column_stack([biases, directions])])
    weights = np.pad(field.weights, ((0, 0), (0, count)))
    return replace(model, field=replace(field, weights=weights, unit_weights=unit_weights))


def raise_degree(model: LatentModel) -> LatentModel:
    """Add the monomials of the next degree with zero weight."""
    return replace(model, field=_enlarge_field(model.field, model.field.dimension, model.field.degree + 1))


def add_variable(model: LatentModel, rng: np.random.Generator) -> LatentModel:
    """Add a latent variable that low-pass filters a random combination of the others, and does not yet affect them."""
    n, direction = model.field.dimension, rng.normal(size=model.field.dimension) / _compute_scales(model)
    direction /= max((model.states @ direction).std(), 1.0)
    field = _enlarge_field(model.field, n + 1, model.field.degree)
    field.weights[n, 1 : n + 2] = np.append(direction, -1.0) * (1.0 if field.is_map else _NEW_VARIABLE_RATE)
    return replace(
        model,
        field=field,
        process_variances=np.append(model.process_variances, model.process_variances[~model.is_input].mean()),
        is_input=np.append(model.is_input, False),
        states=np.column_stack([model.states, model.states @ direction]),
    )


def double_substeps(model: LatentModel) -> LatentModel:
    """Halve the Runge–Kutta step."""
    return replace(model, field=replace(model.field, substeps=2 * model.field.substeps)).scale_noise(0.5, 1.0)


def _compute_scales(model: LatentModel) -> Array:
    return np.sqrt(np.maximum(model.initial_variances, _MIN_VARIANCE))


def _enlarge_field(field: VectorField, dimension: int, degree: int) -> VectorField:
    monomials, unit_count = list_monomials(dimension, degree), len(field.unit_weights)
    columns = [monomials.index(factors) for factors in list_monomials(field.dimension, field.degree)]
    weights = np.zeros((dimension, count_monomials(dimension, degree) + unit_count))
    weights[: field.dimension, [*columns, *range(len(monomials), len(monomials) + unit_count)]] = field.weights
    unit_weights = np.pad(field.unit_weights, ((0, 0), (0, dimension - field.dimension)))
    return replace(field, weights=weights, unit_weights=unit_weights, degree=degree)
