"""The latent dynamics with their noise. The state holds the channels, in their order, and then the latent variables.

A known input is a state variable without dynamics, which has a large process variance and is observed exactly.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.models.state_space.vector_field import VectorField

# Lower bounds that keep the covariance recursion accurate in float64. float32 data have a variance of about 1e-15.
MIN_OBSERVATION_VARIANCE, MIN_PROCESS_VARIANCE = 1e-12, 1e-15
_INITIAL_VARIANCE_FRACTION = 0.02  # of a variable's variance: about the squared error of an analogue's state


@dataclass(frozen=True)
class LatentModel:
    """A state-space model with diagonal noise.

    Attributes:
        field: The dynamics.
        process_variances: Added at each transition, shape (n,).
        observation_variances: Shape (channels,).
        is_input: Whether each variable is a known input, shape (n,).
        states: The filtered state at each training row, shape (rows, n).
        input_lead: α. From row t to the next, an input u is held at (1 − α) u[t] + α u[t + 1].
    """

    field: VectorField
    process_variances: Array
    observation_variances: Array
    is_input: Array
    states: Array
    input_lead: float = 0.0

    @property
    def channel_count(self) -> int:
        """The number of observed variables, including the inputs."""
        return len(self.observation_variances)

    @functools.cached_property
    def state_range(self) -> Array:
        """The minimum and the maximum of `states`, shape (2, n)."""
        return np.array([self.states.min(axis=0), self.states.max(axis=0)])

    @functools.cached_property
    def initial_variances(self) -> Array:
        """The variances with which a filter starts from one of `states`, shape (n,)."""
        return _INITIAL_VARIANCE_FRACTION * self.states.T.copy().var(axis=1) + MIN_OBSERVATION_VARIANCE

    def align_inputs(self, values: Array) -> Array:
        """Return `values` (rows, channels, ...) with each input replaced by the value that acts up to the next row."""
        if not self.input_lead:
            return values
        aligned, inputs = values.copy(), np.flatnonzero(self.is_input)
        aligned[:-1, inputs] += self.input_lead * np.diff(values[:, inputs], axis=0)
        return aligned

    def scale_noise(self, process_factor: float, observation_factors: Array | float) -> LatentModel:
        """Return a copy with the variances multiplied, except those of the inputs."""
        process = np.maximum(self.process_variances * process_factor, MIN_PROCESS_VARIANCE)
        observation = np.maximum(self.observation_variances * observation_factors, MIN_OBSERVATION_VARIANCE)
        return replace(
            self,
            process_variances=np.where(self.is_input, 1.0, process),
            observation_variances=np.where(self.is_input[: self.channel_count], MIN_OBSERVATION_VARIANCE, observation),
        )

    def expand_substeps(self, emissions: Array) -> Array:
        """Return emissions (rows, channels, ...) with a row per transition. Between rows, only inputs are observed."""
        expanded = np.repeat(self.align_inputs(emissions), self.field.substeps, axis=0)
        for substep in range(1, self.field.substeps):
            expanded[substep :: self.field.substeps, ~self.is_input[: self.channel_count]] = np.nan
        return expanded
