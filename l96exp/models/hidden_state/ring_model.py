"""The state-space model of a partially observed ring. Values are standardized, and time is in model units."""

from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.extended_kalman_filter import FilterConfig, FilterOutput, Localization, extended_kalman_filter
from l96exp.assimilation.state_space_model import StateSpaceModel
from l96exp.models.hidden_state.vector_field import (
    JACOBIAN_WIDTH,
    STENCIL_RADIUS,
    advance_perturbations,
    advance_state,
    integrate_ring,
)
from l96exp.packing import stored_as

# The model's time unit is chosen so that the data decorrelate as fast as Lorenz 96 does in its own, which makes the
# coefficients of order one.
DECORRELATION_TIME = 0.4
TANGENT_STEP = 0.01  # the nominal step of the tangent linear model; the filter's process noise is given per such step
_INTERVALS_PER_DECORRELATION = 8  # short enough for the dynamics to be nearly linear over a shooting interval
_FILTER_RK4_STEPS = 3  # in each tangent step
_PRECISE_NOISE_STD, _PRECISE_RK4_STEPS = 1e-4, 4  # below this noise, one RK4 step's truncation error would matter
_SPREAD_CHECK_INTERVAL = 100  # samples; it bounds the overhead of that check


def build_tracking_config(observation_variance: float, process_variance: float) -> FilterConfig:
    """Return the filter settings for nearly correct coefficients. The adaptive gains are empirical."""
    return FilterConfig(
        observation_variance,
        process_variance,
        linearization_variance=0.007,
        observation_error_inflation=0.3,
        covariance_inflation=0.25,
    )


@dataclass(frozen=True)
class RingModel:
    """A vector field on a ring, with the observed sites and their noise.

    Attributes:
        coefficients: One for each of `vector_field.TERMS`.
        sites: The sorted indices of the observed sites.
        size: The number of sites of the ring.
        time_step: The model time between two samples.
        noise_std: The standard deviation of the observation noise.
    """

    coefficients: Array = stored_as("rule")
    sites: Array = stored_as("sites")
    size: int = stored_as("ring")
    time_step: float = stored_as("step")
    noise_std: float = stored_as("noise")

    @property
    def shooting_interval(self) -> int:
        """The number of samples from one node of the smoother to the next."""
        return max(1, round(DECORRELATION_TIME / self.time_step / _INTERVALS_PER_DECORRELATION))

    @property
    def _tangent_steps(self) -> int:
        return max(1, round(self.time_step / TANGENT_STEP))

    @property
    def _rk4_steps(self) -> int:
        return 1 if self.noise_std > _PRECISE_NOISE_STD else _PRECISE_RK4_STEPS

    def simulate(self, states: Array, sample_count: int, sites: Array | None = None) -> Array:
        """Integrate states (runs, size), and return (runs, sample_count, sites). By default all sites are returned."""
        sites, substeps = np.arange(self.size) if sites is None else sites, self._rk4_steps * self._tangent_steps
        return integrate_ring(states, self.coefficients, self.time_step, substeps, sample_count, sites)

    def simulate_observations(self, members: Array, sample_count: int) -> Array:
        """Return `simulate` at the observed sites, with fewer RK4 steps once the members' spread hides their error."""
        model, chunks = self, []
        while len(members) > 1 and model._rk4_steps > 1 and sample_count > _SPREAD_CHECK_INTERVAL:
            chunk = model.simulate(members, _SPREAD_CHECK_INTERVAL)
            members, sample_count = chunk[:, -1].copy(), sample_count - _SPREAD_CHECK_INTERVAL
            model = replace(model, noise_std=float(members.std(axis=0).mean()))
            chunks.append(chunk[..., self.sites])
        return np.concatenate([*chunks, model.simulate(members, sample_count, self.sites)], axis=1)

    def to_state_space_model(self, rk4_steps: int | None = None) -> StateSpaceModel:
        """Return the model for the filter and the smoother, with `rk4_steps` in each tangent step."""
        steps = self._tangent_steps
        constants = np.array([self.time_step / steps, rk4_steps or self._rk4_steps])
        return StateSpaceModel(
            advance_state, advance_perturbations, self.coefficients, constants, JACOBIAN_WIDTH, self.sites, steps
        )

    def run_filter(
        self,
        emissions: Array,
        config: FilterConfig,
        initial_state: tuple[Array, Array] | None = None,
        parameter_basis: Array | None = None,
    ) -> FilterOutput:
        """Run the extended Kalman filter, with its adaptive terms localized on the ring.

        Args:
            emissions: Shape (samples, observed sites).
            config: Its process noise and parameter drift are per `TANGENT_STEP`.
            initial_state: The mean and covariance one sample before the first. The default is the climatology.
            parameter_basis: As for `extended_kalman_filter`.
        """
        rate, all_sites = self.time_step / self._tangent_steps / TANGENT_STEP, np.arange(self.size)
        stencils = (all_sites[:, None] + np.arange(-STENCIL_RADIUS, STENCIL_RADIUS + 1)) % self.size
        next_channel = np.searchsorted(self.sites, all_sites) % len(self.sites)
        previous_channel = next_channel - (self.sites[next_channel] != all_sites)
        mean, covariance = initial_state or (np.zeros(self.size), np.eye(self.size))
        return extended_kalman_filter(
            self.to_state_space_model(_FILTER_RK4_STEPS),
            emissions,
            mean,
            covariance,
            config._replace(
                process_variance=rate * config.process_variance,
                linearization_variance=rate * config.linearization_variance,
                parameter_drift=rate * config.parameter_drift,
            ),
            parameter_basis=parameter_basis,
            localization=Localization(stencils, np.column_stack([next_channel, previous_channel])),
        )
