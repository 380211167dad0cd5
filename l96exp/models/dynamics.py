"""The interface of a fit that has learned dynamics, and its results in the data's units.

A fit exposes them as its optional attribute `dynamics`. Within the interface, values are standardized and time is
counted in rows.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from l96exp.arrays import Array
from l96exp.models.equations import Equations, convert_equations, format_term, prune_terms

if TYPE_CHECKING:  # slow imports, which the validation of parameters must not pay for
    import pandas as pd

    from l96exp.assimilation.lyapunov_spectrum import Invariants
    from l96exp.assimilation.state_space_model import StateSpaceModel


class StateVariable(NamedTuple):
    """The name and the units of one state variable."""

    name: str | None  # None for the name of `channel`
    channel: int | None  # the channel whose mean and scale it has; None for a latent variable without units


class StateEstimate(NamedTuple):
    """The smoothing distribution's mean and standard deviation, each of shape (rows, variables)."""

    means: Array
    stds: Array


class Attractor(NamedTuple):
    """Autonomous dynamics that fit the data, for simulation and linearization.

    Attributes:
        model: The transition, its Jacobian and the observed variables.
        states: States on the attractor, such as the smoothed training rows, shape (samples, n). None is NaN.
        noise_stds: The standard deviation of the observation noise, one for each of `model.observed_indices`.
        parameter_factor: L, shape (p, k), for which L Lᵀ is the posterior covariance of `model.parameters`.
    """

    model: StateSpaceModel
    states: Array
    noise_stds: Array
    parameter_factor: Array


class LearnedDynamics(Protocol):
    """Equations that were learned from the data, with their state estimator."""

    def get_variables(self) -> list[StateVariable]:
        """Return the variables to which `smooth_states` and `get_equations` refer."""

    def smooth_states(self, history: Array) -> StateEstimate:
        """Estimate the state at every row of one series, (rows, channels), in which NaN marks a missing value."""

    def get_equations(self) -> Equations:
        """Return the right-hand side for each variable, with the uncertainty of its coefficients."""

    def get_attractor(self) -> Attractor | None:
        """Return None if the equations are not a deterministic description of the data, or if they have inputs."""


class DataUnits(NamedTuple):
    """What undoes the standardization."""

    channels: Sequence[str]
    mean: Array  # (channels,)
    scale: Array  # (channels,)
    time_step: float = 1.0  # the time between two rows


def get_dynamics(fitted: Any) -> LearnedDynamics | None:
    """Return the dynamics that a fitted model has learned, or None."""
    return getattr(fitted, "dynamics", None)


def build_state_table(dynamics: LearnedDynamics, history: Array, units: DataUnits) -> pd.DataFrame:
    """Estimate every state variable at every row of a history.

    Args:
        dynamics: From `get_dynamics`.
        history: One evenly spaced series in the data's units, (rows, channels), with NaN where a value is missing.
        units: The standardization with which the model was fitted.

    Returns:
        A row for each row of `history`, with a column for each variable and then `<name>_std` for each.
    """
    import pandas as pd

    names, mean, scale = _resolve_variables(dynamics, units)
    estimate = dynamics.smooth_states((history - units.mean) / units.scale)
    values = np.hstack([mean + scale * estimate.means, scale * estimate.stds])
    return pd.DataFrame(values, columns=[*names, *(f"{name}_std" for name in names)])


def build_equation_table(dynamics: LearnedDynamics, units: DataUnits) -> pd.DataFrame:
    """Return the equations in the data's units of value and time.

    Args:
        dynamics: From `get_dynamics`.
        units: The standardization with which the model was fitted.

    Returns:
        The columns `variable`, `term`, `coefficient` and `standard_error`. The terms of a variable add up to its time
        derivative or, for a map, to its value in the next row.
    """
    import pandas as pd

    names, mean, scale = _resolve_variables(dynamics, units)
    equations = convert_equations(dynamics.get_equations(), mean, scale, units.time_step)
    if equations.is_identifiable:
        equations = prune_terms(equations)
    return pd.DataFrame(
        {
            "variable": [names[term.variable] for term in equations.terms],
            "term": [format_term(term, names) for term in equations.terms],
            "coefficient": equations.coefficients,
            "standard_error": np.linalg.norm(equations.covariance_factor, axis=1),
        }
    )


def compute_invariants(dynamics: LearnedDynamics, time_step: float = 1.0) -> Invariants | None:
    """Return the leading Lyapunov exponent per time unit and the Kaplan–Yorke dimension, each with an interval.

    Args:
        dynamics: From `get_dynamics`.
        time_step: The time between two rows.

    Returns:
        None if the dynamics have no attractor that fits the data.
    """
    from l96exp.assimilation.lyapunov_spectrum import estimate_invariants  # imports numba

    if (attractor := dynamics.get_attractor()) is None:
        return None
    return estimate_invariants(attractor.model, attractor.states, attractor.parameter_factor, time_step)


def _resolve_variables(dynamics: LearnedDynamics, units: DataUnits) -> tuple[list[str], Array, Array]:
    """Return each variable's name, mean and scale. A latent variable never takes the name of a channel."""
    names, moments = [], []
    for name, channel in dynamics.get_variables():
        if channel is None:
            while name in units.channels:
                name = f"{name}_"
        names.append(name or units.channels[channel or 0])
        moments.append((0.0, 1.0) if channel is None else (units.mean[channel], units.scale[channel]))
    mean, scale = np.array(moments).T
    return names, mean, scale
