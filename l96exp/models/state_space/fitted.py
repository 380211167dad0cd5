"""A fitted `state_space`: its forecasts, its state estimates and its equations."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.monomials import list_monomials
from l96exp.models.dynamics import Attractor, StateEstimate, StateVariable
from l96exp.models.equations import Equations, Term
from l96exp.models.state_space.estimator import StateEstimator
from l96exp.models.state_space.forecasting import simulate_ensemble
from l96exp.models.state_space.latent_model import LatentModel

_ENSEMBLE_SIZE = 16  # in antithetic pairs
_ORIGINS_PER_BATCH = 8  # enough members to amortize the overhead of a step
_TRUNCATION_CONSTANT = 0.05  # heuristic: RK4 with step h biases a coefficient by about this times h⁴
_LINEAR_FRACTION = 0.3  # its square bounds the second-order error of a parameter draw, in posterior deviations


@dataclass(frozen=True)
class StateSpaceFit:
    """A forecaster that filters the history, and integrates an ensemble from the final state.

    Attributes:
        estimator: The latent model with its filter and smoother.
        parameter_factor: L, shape (p, k), for which L Lᵀ is the posterior covariance of θ.
        has_attractor: Whether the equations alone, without process noise, describe the data.
    """

    spread_tracks_error: ClassVar[bool] = True

    estimator: StateEstimator
    parameter_factor: Array
    has_attractor: bool

    @property
    def model(self) -> LatentModel:
        """The dynamics and the noise."""
        return self.estimator.model

    @property
    def includes_baselines(self) -> bool:
        """See `FittedModel`. An ensemble of the right dynamics reverts to the mean at each origin's own rate."""
        return self.has_attractor

    @property
    def dynamics(self) -> Self:
        """See `FittedModel`."""
        return self

    def rollout(
        self, history: Array, steps: int, rng: np.random.Generator | None = None, future: Array | None = None
    ) -> Array:
        """See `FittedModel.rollout`. The point forecast is the center of an ensemble."""
        model, n = self.model, self.model.field.dimension
        means, factors = map(np.array, zip(*map(self.estimator.estimate_final_state, history)))
        inputs = np.zeros((steps, 0, len(history)))
        if future is not None:
            known = np.concatenate([history[:, -1:, np.flatnonzero(model.is_input)], future[:, :steps]], axis=1)
            inputs = (known[:, :-1] + model.input_lead * np.diff(known, axis=1)).transpose(1, 2, 0)
        if rng is not None:
            draws = rng.normal(size=(steps + 1, n + model.channel_count, len(history)))
            states = means + np.einsum("rij,jr->ri", factors, draws[0, :n])
            noise = draws[1:, n:].transpose(2, 0, 1) * np.sqrt(model.observation_variances)
            return simulate_ensemble(model, states, draws[1:, :n], inputs) + noise
        draws = np.random.default_rng(0).normal(size=(steps + 1, n, _ENSEMBLE_SIZE // 2))
        draws, forecasts = np.concatenate([draws, -draws], axis=2), []
        for first in range(0, len(history), _ORIGINS_PER_BATCH):
            batch = slice(first, first + _ORIGINS_PER_BATCH)
            states = means[batch, None] + (factors[batch] @ draws[0]).swapaxes(1, 2)
            member_inputs = inputs[..., batch].repeat(_ENSEMBLE_SIZE, axis=2)
            member_draws = np.tile(draws[1:], len(states))
            members = simulate_ensemble(
                self.estimator.forecast_model, states.reshape(-1, n), member_draws, member_inputs
            )
            forecasts.append(_summarize_members(members.reshape(len(states), _ENSEMBLE_SIZE, steps, -1)))
        return np.concatenate(forecasts)

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the selected structure, and the noise in standard deviations of the data."""
        model, field = self.model, self.model.field
        return {
            "parameters": field.parameters.size,
            "dynamics": "map" if field.is_map else "ode",
            "state_dimension": int((~model.is_input).sum()),
            "polynomial_degree": field.degree,
            "ridge_functions": len(field.unit_weights),
            "observation_noise": float(
                np.sqrt(model.observation_variances[~model.is_input[: model.channel_count]].mean())
            ),
            "process_noise": float(np.sqrt(field.substeps * model.process_variances[~model.is_input].mean())),
        }

    def get_variables(self) -> list[StateVariable]:
        """See `LearnedDynamics`."""
        latent_count = self.model.field.dimension - self.model.channel_count
        latents = [StateVariable(f"z{index + 1}", None) for index in range(latent_count)]
        return [StateVariable(None, channel) for channel in range(self.model.channel_count)] + latents

    def smooth_states(self, history: Array) -> StateEstimate:
        """See `LearnedDynamics`."""
        return self.estimator.smooth_history(history)

    def get_equations(self) -> Equations:
        """See `LearnedDynamics`. A ridge function's own coefficients are part of its term, and have no error."""
        model, field = self.model, self.model.field
        n, monomials = field.dimension, list_monomials(field.dimension, field.degree)
        bases = [(factors, ()) for factors in monomials] + [((), tuple(row)) for row in field.unit_weights.tolist()]
        terms = [Term(int(variable), *basis) for variable in np.flatnonzero(~model.is_input) for basis in bases]
        weights = field.time_step * field.weights + field.is_map * np.eye(n, len(bases), 1)
        factor = field.time_step * self.parameter_factor[: field.weights.size].reshape(*field.weights.shape, -1)
        is_identifiable = n == model.channel_count and not len(field.unit_weights)
        factor = factor[~model.is_input].reshape(len(terms), -1)
        if not field.is_map:
            truncation_error = _TRUNCATION_CONSTANT * field.time_step * (field.time_step / field.substeps) ** 4
            factor = np.hstack([factor, truncation_error * np.eye(len(terms))])
        return Equations(terms, weights[~model.is_input].ravel(), factor, field.is_map, is_identifiable)

    def get_attractor(self) -> Attractor | None:
        """See `LearnedDynamics`."""
        if not self.has_attractor:
            return None
        dynamics = self.model.field.to_state_space_model(np.arange(self.model.channel_count))
        # The posterior is flat along the curves on which only the latent coordinates change. A draw along a tangent
        # leaves the curve by the square of its length, which must stay below the smallest posterior deviation.
        stds = np.linalg.norm(self.parameter_factor, axis=0)
        factor = self.parameter_factor * np.minimum(1, _LINEAR_FRACTION * np.sqrt(stds.min()) / stds)
        return Attractor(dynamics, self.model.states, np.sqrt(self.model.observation_variances), factor)


def _summarize_members(members: Array) -> Array:
    """Reduce axis 1 to the median, which ignores a few stray members, or to the mean as their variance approaches 1."""
    median, weight = np.median(members, axis=1), np.minimum(members.var(axis=1), 1.0) ** 2
    return median + weight * (members.mean(axis=1) - median)
