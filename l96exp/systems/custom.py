"""A custom system, from a function that returns dx/dt or, for a map, the next state."""

import functools

import numpy as np

from l96exp import user_code
from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.parameters.dynamics import Dynamics
from l96exp.systems.base import System, SystemConfig
from l96exp.systems.custom_kernel import build_kernel
from l96exp.systems.right_hand_side import RightHandSide

_DEFAULT_FUNCTION = "rhs"
_RELATIVE_PERTURBATION = 1e-6  # of `start`: small enough to stay in its basin of attraction
_MIN_RELATIVE_MAGNITUDE = 1e-3  # of the largest entry of `start`, so that a zero entry is perturbed too
_RANDOM_START_BOUNDS = (0.1, 1.0)  # positive, as concentrations and populations must be


def resolve_state_size(parameters: Dynamics) -> int:
    """Return the number of variables, from `n` or from `start`. Raises `UserError` if they are absent or disagree."""
    start = parameters.parse_initial_state()
    if start is None and parameters.n is None:
        raise UserError(
            f"The size of {parameters.system} is unknown. Give a state as start, or the number of variables as n."
        )
    if start and parameters.n not in (None, len(start)):
        raise UserError(f"start must have n={parameters.n} values; it has {len(start)}. Omit n.")
    return parameters.n or len(start or ())


def load_custom_system(parameters: Dynamics) -> System:
    """Return the system that `parameters` describe. It is compiled once, and again after its source changes."""
    equations = parameters.extract_equations().model_copy(update={"n": resolve_state_size(parameters), "dt": None})
    return _build_system(equations, user_code.read_source(parameters.system))


@functools.lru_cache(maxsize=16)
def _build_system(parameters: Dynamics, _source: bytes) -> System:
    function = user_code.import_object(parameters.system, _DEFAULT_FUNCTION)
    rhs = RightHandSide.from_function(function, parameters.system, parameters.parse_system_parameters())
    start, is_map = parameters.parse_initial_state(), parameters.system_kind == "map"

    def sample_variables(rng: np.random.Generator) -> Array:
        if start is None:
            return rng.uniform(*_RANDOM_START_BOUNDS, size=resolve_state_size(parameters))
        # The perturbation is positive, so that a population of zero does not become negative.
        magnitudes = np.abs(start) + _MIN_RELATIVE_MAGNITUDE * (np.abs(start).max() or 1)
        return start + _RELATIVE_PERTURBATION * magnitudes * rng.uniform(size=len(start))

    def sample_initial_state(_: SystemConfig, rng: np.random.Generator) -> Array:
        return np.append(sample_variables(rng), 0.0) if rhs.uses_time else sample_variables(rng)

    return System(
        build_kernel(rhs, sample_variables(np.random.default_rng(0)), is_map),
        n=None,
        forcing=0.0,
        dt=1.0 if is_map else 0.01,
        max_step=1.0 if is_map else 0.005,
        is_map=is_map,
        has_integer_time=is_map,
        training_steps=200_000,
        sample_initial_state=sample_initial_state,
        has_fixed_start=start is not None,
        is_time_dependent=rhs.uses_time,
    )
