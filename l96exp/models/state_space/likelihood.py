"""The likelihood of a latent model by the prediction error decomposition, with its gradient and Fisher information.

With the innovations e and their variances S, the loss is Σ ½ log S + ½ (ν + 1) log(1 + e² / (ν S)): Student's t.
"""

from dataclasses import replace

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.state_space_model import CompiledFunction, compile_numeric
from l96exp.models.state_space.adjoint_filter import FieldArrays, FilterTape, Workspace, run_backward, run_forward
from l96exp.models.state_space.latent_model import MIN_OBSERVATION_VARIANCE, MIN_PROCESS_VARIANCE, LatentModel
from l96exp.models.state_space.sequences import Sequences

DEGREES_OF_FREEDOM = 8  # ν; the tails bound the influence of a row at which the filter has lost the state
_MAX_LATENT_VALUE = 20  # below the value at which `extended_kalman_filter` reports divergence
_LOG_VARIANCE_STEP = 1e-3  # of the finite differences


def get_parameter_vector(model: LatentModel) -> Array:
    """Return θ, followed by the logarithms of the process variances and of the observation variances."""
    return np.concatenate(
        [model.field.parameters, np.log(model.process_variances), np.log(model.observation_variances)]
    )


def replace_parameter_vector(model: LatentModel, vector: Array) -> LatentModel:
    """Return the model that `vector` describes: the inverse of `get_parameter_vector`."""
    parameters, process, observation = np.split(vector, -model.channel_count - np.array([model.field.dimension, 0]))
    return replace(
        model,
        field=model.field.replace_parameters(parameters),
        process_variances=np.maximum(np.exp(process), MIN_PROCESS_VARIANCE),
        observation_variances=np.maximum(np.exp(observation), MIN_OBSERVATION_VARIANCE),
    )


class FilterPass:
    """One run of the filter over a batch of sequences.

    Attributes:
        model: The filtered model.
        losses: The loss of each scored value. It is NaN once the filter has diverged.
        innovations: e for each scored value.
        normalized_innovations: e / √S for each scored value.
    """

    def __init__(self, model: LatentModel, sequences: Sequences) -> None:
        field, emissions = model.field, model.expand_substeps(sequences.emissions)
        (step_count, channel_count, batch_size), n = emissions.shape, field.dimension
        self.model, self._sequences = model, sequences
        self._field = FieldArrays(field.weights, field.unit_weights, field.monomial_index, field.tableau)
        self._workspace = Workspace.allocate(self._field, batch_size)
        shapes = (step_count + 1, n), (step_count + 1, n, n), *[(step_count, channel_count)] * 2
        self._tape = FilterTape(
            *(np.empty((*shape, batch_size)) for shape in (*shapes, (step_count, channel_count, n)))
        )
        self._tape.means[0] = model.states[sequences.initial_rows].T
        self._tape.covariances[0] = np.diag(model.initial_variances)[..., None]
        variances = model.process_variances, model.observation_variances
        run_forward(self._field, emissions, np.arange(channel_count), *variances, self._tape, self._workspace)
        is_scored_row = np.repeat(sequences.rows >= 0, field.substeps, axis=0)
        self._is_scored = is_scored_row[:, None] & np.isfinite(emissions) & ~model.is_input[:channel_count, None]
        self.innovations, self._variances = (
            self._tape.innovations[self._is_scored],
            self._tape.variances[self._is_scored],
        )
        with np.errstate(all="ignore"):
            self.normalized_innovations = self.innovations / np.sqrt(self._variances)
            tails = np.log1p(self.normalized_innovations**2 / DEGREES_OF_FREEDOM)
            self.losses = (np.log(self._variances) + (DEGREES_OF_FREEDOM + 1) * tails) / 2
        if np.abs(self._tape.means[:, channel_count:]).max(initial=0) > _MAX_LATENT_VALUE:
            self.losses[:1] = np.nan

    def update_states(self) -> LatentModel:
        """Return the model with this pass's filtered states. The pass must be over the training rows."""
        states, rows = self.model.states.copy(), self._sequences.rows
        states[rows[rows >= 0]] = self._tape.means[: -1 : self.model.field.substeps].swapaxes(1, 2)[rows >= 0]
        return replace(self.model, states=states)

    def compute_gradient(self) -> Array:
        """Return the gradient of the summed loss by the vector of `get_parameter_vector`."""
        innovation_adjoints, variance_adjoints = np.zeros((2, *self._is_scored.shape))
        slopes = (
            (DEGREES_OF_FREEDOM + 1) * self.innovations / (DEGREES_OF_FREEDOM * self._variances + self.innovations**2)
        )
        innovation_adjoints[self._is_scored] = slopes
        variance_adjoints[self._is_scored] = (1 - slopes * self.innovations) / (2 * self._variances)
        weights, unit_weights, process, observation = run_backward(
            self._field,
            np.arange(self.model.channel_count),
            self._tape,
            innovation_adjoints,
            variance_adjoints,
            self._workspace,
            Workspace.allocate(self._field, self._is_scored.shape[2]),
        )
        noise = process * self.model.process_variances, observation * self.model.observation_variances
        return np.concatenate([weights.ravel(), unit_weights.T.ravel(), *noise])

    def linearize_at_fixed_gain(self) -> tuple[Array, Array]:
        """Return the Gauss–Newton matrix (p, p) and the gradient (p,) of the loss by θ, with the Kalman gain fixed."""
        model = self.model.field.to_state_space_model(np.arange(self.model.channel_count))
        products = np.zeros((len(model.parameters) + 1,) * 2)
        for index in range(self._is_scored.shape[2]):
            means, _, innovations, variances, gains = (array[..., index] for array in self._tape)
            is_scored = self._is_scored[..., index]
            rows = _compute_sensitivities(
                model.transition, model.parameters, model.constants, means.copy(), gains.copy()
            )
            rows, errors = rows[is_scored], innovations[is_scored]
            rows[:, -1] = -errors
            rows *= np.sqrt((DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM * variances[is_scored] + errors**2))[:, None]
            products += rows.T @ rows
        return products[:-1, :-1], products[:-1, -1]

    def compute_noise_information(self) -> Array:
        """Return the Fisher information of the log variances, by finite differences, shape (n + channels,) * 2."""
        vector, columns = get_parameter_vector(self.model), []
        count = self.model.field.dimension + self.model.channel_count
        for offset in _LOG_VARIANCE_STEP * np.eye(count, len(vector), len(vector) - count):
            other = FilterPass(replace_parameter_vector(self.model, vector + offset), self._sequences)
            mean_change = (other.innovations - self.innovations) / np.sqrt(self._variances)
            columns.append(np.append(mean_change, np.log(other._variances / self._variances) / np.sqrt(2)))
        derivatives = np.array(columns) / _LOG_VARIANCE_STEP
        return derivatives @ derivatives.T


@compile_numeric
def _compute_sensitivities(
    transition: CompiledFunction, parameters: Array, constants: Array, means: Array, gains: Array
) -> Array:
    """Return each prediction's derivative S[c] by θ, (steps, channels, p + 1), with a spare last column.

    The recursion is S ← S − K S[c] in each update, and S ← F S + F_θ in each transition.
    """
    (step_count, channel_count, n), count = gains.shape, len(parameters)
    rows, jacobian = np.empty((step_count, channel_count, count + 1)), np.empty((n, n))
    sensitivity, advanced = np.zeros((n, count)), np.empty((n, count))
    for t in range(step_count):
        for c in range(channel_count):
            for k in range(count):
                rows[t, c, k] = sensitivity[c, k]
            for i in range(n):
                gain = gains[t, c, i]
                for k in range(count):
                    sensitivity[i, k] -= gain * rows[t, c, k]
        transition(means[t].copy(), parameters, constants, jacobian, advanced)
        for i in range(n):
            for j in range(n):
                entry = jacobian[i, j]
                for k in range(count):
                    advanced[i, k] += entry * sensitivity[j, k]
        sensitivity, advanced = advanced, sensitivity
    return rows
