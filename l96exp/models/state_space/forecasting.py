"""Free runs of a latent model that stay on the attractor of the training data."""

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.state_space_model import compile_numeric
from l96exp.models.state_space.latent_model import LatentModel
from l96exp.models.state_space.vector_field import evaluate_features

# The margin around the training states, as a fraction of their range. Inputs can drive a state farther.
_MARGIN, _DRIVEN_MARGIN = 0.3, 3.0


def simulate_ensemble(model: LatentModel, states: Array, draws: Array, inputs: Array | None = None) -> Array:
    """Integrate states with process noise. A run that leaves the attractor restarts from the nearest training state.

    Args:
        model: The dynamics.
        states: Shape (runs, n).
        draws: Standard normal values for the process noise, shape (steps, n, runs).
        inputs: The value of each input during each step, shape (steps, inputs, runs), if the model has inputs.

    Returns:
        The channels after each step, shape (runs, steps, channels).
    """
    field, low, high = model.field, *model.state_range
    margin = (_DRIVEN_MARGIN if model.is_input.any() else _MARGIN) * (high - low) + np.sqrt(model.process_variances)
    bounds = np.array([np.fmin(low, states).T - margin[:, None], np.fmax(high, states).T + margin[:, None]], order="C")
    bounds[:, model.is_input] = np.reshape([-np.inf, np.inf], (2, 1, 1))
    noise = np.ascontiguousarray(draws * np.sqrt(field.substeps * model.process_variances * ~model.is_input)[:, None])
    trajectories = _integrate(
        field.weights,
        field.unit_weights,
        field.monomial_index,
        field.tableau,
        field.substeps,
        np.array(states.T, order="C"),
        noise,
        np.flatnonzero(model.is_input),
        np.zeros((len(draws), 0, len(states))) if inputs is None else np.array(inputs, order="C"),
        bounds,
        model.states,
    )
    return trajectories[:, : model.channel_count].transpose(2, 0, 1)


@compile_numeric
def _integrate(
    weights: Array,
    unit_weights: Array,
    monomial_index: Array,
    tableau: Array,
    substeps: int,
    states: Array,
    trajectories: Array,
    input_indices: Array,
    inputs: Array,
    bounds: Array,
    training_states: Array,
) -> Array:
    """Replace the noise in `trajectories`, (steps, n, runs), by the states that follow `states`, (n, runs)."""
    n, run_count = states.shape
    for t in range(len(trajectories)):
        for k in range(len(input_indices)):
            for run in range(run_count):
                states[input_indices[k], run] = inputs[t, k, run]
        previous = states.copy()
        for _ in range(substeps):
            start, stage_states = states.copy(), states.copy()
            for stage in range(tableau.shape[1]):
                slopes = weights @ evaluate_features(stage_states, monomial_index, unit_weights)
                weight, next_node = tableau[1, stage], tableau[0, (stage + 1) % tableau.shape[1]]
                for i in range(n):
                    for run in range(run_count):
                        states[i, run] += weight * slopes[i, run]
                        stage_states[i, run] = start[i, run] + next_node * slopes[i, run]
        for run in range(run_count):
            is_inside = True
            for i in range(n):
                states[i, run] += trajectories[t, i, run]
                is_inside &= bounds[0, i, run] <= states[i, run] <= bounds[1, i, run]
            nearest = 0 if is_inside else _find_nearest(training_states, previous[:, run])
            for i in range(n):
                if not is_inside:
                    states[i, run] = training_states[nearest, i]
                trajectories[t, i, run] = states[i, run]
    return trajectories


@compile_numeric
def _find_nearest(training_states: Array, state: Array) -> int:
    nearest, nearest_distance = 0, np.inf
    for row in range(len(training_states)):
        distance = 0.0
        for i in range(len(state)):
            distance += (training_states[row, i] - state[i]) ** 2
        if distance < nearest_distance:
            nearest, nearest_distance = row, distance
    return nearest
