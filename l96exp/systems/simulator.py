"""A system with a fixed size, parameters and sampling interval, which maps states to trajectories."""

import math
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.parameters.dynamics import CUSTOM_SYSTEM_PARAMETERS, Dynamics
from l96exp.systems import get_system
from l96exp.systems.base import System, SystemConfig
from l96exp.systems.custom import load_custom_system, resolve_state_size
from l96exp.systems.integrators import integrate_states
from l96exp.user_code import is_import_path

NO_VARIABLES = np.arange(0)  # as `indices`, advances states without recording them
_MAX_SUBSTEPS = 400  # integrator steps per sample; for Lorenz 96 that is 2.5 decorrelation times
_SPIN_UP_SAMPLES = 2000  # at the system's default dt; for Lorenz 96 that is 34 Lyapunov times
_SPIN_UP_BOUNDS = (100, 1000 * _SPIN_UP_SAMPLES)  # at any other dt
_MIN_TRAINING_STEPS, _MAX_FULL_LENGTH_SIZE = 20_000, 42  # a larger system gets proportionally fewer training samples
# Two nearby trajectories have separated once their distance has grown by the first factor. Growth below the second
# factor after the first number of spin-ups means that they never will.
_SEPARATED_GROWTH, _STALLED_GROWTH, _STALLED_SPIN_UPS, _MAX_SPIN_UPS = 1000, 10, 10, 100
_CHUNK_UPDATES, _MIN_STEP_COST = 20_000_000, 40  # variable updates between checks for divergence and Ctrl-C; per step
_DIVERGED_STATE = 1e12


@dataclass(frozen=True)
class Simulator:
    """A system that is ready to integrate. A state holds the observable variables first, and then any hidden ones.

    Attributes:
        name: The `system` parameter.
        system: The equations and their defaults.
        config: The size, control parameter and integrator step.
        dt: The sampling interval.
        constants: The kernel's constants.
        parameters: The parameters that determine the equations.
    """

    name: str
    system: System
    config: SystemConfig
    dt: float
    constants: Array
    parameters: Dynamics

    @classmethod
    def from_parameters(cls, parameters: Dynamics) -> Simulator:
        """Apply the system's defaults, without simulating. Raises `UserError` for a value that it does not accept."""
        name = parameters.system
        if is_import_path(name):
            if parameters.forcing is not None:
                raise UserError(f"forcing={parameters.forcing:g} does not apply to {name}. Use system_params instead.")
            system, n = load_custom_system(parameters), resolve_state_size(parameters)
        else:
            system = get_system(name)
            n = parameters.n or system.n or 0
            if unused := [key for key in CUSTOM_SYSTEM_PARAMETERS if getattr(parameters, key) is not None]:
                raise UserError(
                    f"{unused[0]}={getattr(parameters, unused[0])} applies to a custom system, and {name} is built in. "
                    "Omit it, or give your function as system."
                )
        dt, (min_size, max_size) = parameters.dt or system.dt, system.size_bounds
        if not min_size <= n <= max_size:
            allowed = min_size if min_size == max_size else f"from {min_size} to {max_size}"
            raise UserError(f"n must be {allowed} for {name}; got {n}. Change it or omit it.")
        if system.has_integer_time and dt % 1:
            raise UserError(f"dt must be a whole number of iterations for {name}; got {dt:g}.")
        substeps = max(1, math.ceil(dt / system.max_step - 1e-9))
        if substeps > _MAX_SUBSTEPS:
            raise UserError(
                f"dt must be at most {_MAX_SUBSTEPS * system.max_step:g} for {name}; got {dt:g}. "
                f"Samples at that interval are uncorrelated. Try dt={system.dt:g}."
            )
        config = SystemConfig(n, system.forcing if parameters.forcing is None else parameters.forcing, dt / substeps)
        return cls(name, system, config, dt, system.build_constants(config), parameters.extract_equations())

    @property
    def default_steps(self) -> int:
        """The number of training samples. A larger ring needs fewer, because each site gives an example."""
        steps, full_length_size = self.system.training_steps, max(self.system.n or self.config.n, _MAX_FULL_LENGTH_SIZE)
        return max(_MIN_TRAINING_STEPS, min(steps, steps * full_length_size // self.config.n))

    @property
    def state_size(self) -> int:
        """The number of variables, including the hidden ones."""
        return len(self.system.sample_initial_state(self.config, np.random.default_rng(0)))

    @property
    def _substeps(self) -> int:
        return round(self.dt / self.config.step)

    def spin_up(self, rng: np.random.Generator) -> Array:
        """Return a random state on the attractor, shape (1, state_size)."""
        state = self.system.sample_initial_state(self.config, rng)[None]
        if self.system.has_fixed_start:
            self._separate(state, self.system.sample_initial_state(self.config, rng)[None])
        else:
            self.advance(
                state, int(np.clip(_SPIN_UP_SAMPLES * self.system.dt / self.dt, *_SPIN_UP_BOUNDS)), NO_VARIABLES
            )
        if self.system.has_fixed_start or self.system.is_time_dependent:
            # Randomize the phase of a limit cycle or of the forcing.
            self.advance(state, int(rng.integers(_SPIN_UP_SAMPLES, 2 * _SPIN_UP_SAMPLES)), NO_VARIABLES)
        return state

    def advance(
        self, states: Array, sample_count: int, indices: Array | None = None, *, allow_divergence: bool = False
    ) -> Array:
        """Advance states in place, and return their trajectories.

        Args:
            states: Shape (runs, state_size), contiguous.
            sample_count: The number of sampling intervals.
            indices: The variables to return. The default is the observable ones.
            allow_divergence: Whether to return huge or non-finite values instead of raising.

        Returns:
            Shape (runs, sample_count, len(indices)), without the initial states.

        Raises:
            UserError: A trajectory diverged.
        """
        indices = np.arange(self.config.n) if indices is None else np.ascontiguousarray(indices, dtype=np.int64)
        system, substeps = self.system, self._substeps
        trajectories = np.empty((len(states), sample_count, len(indices)))
        # A slice of several runs would not be contiguous, so only a single run is split into chunks.
        chunk_size = (
            _CHUNK_UPDATES // (substeps * max(states.size, _MIN_STEP_COST)) if len(states) == 1 else sample_count
        )
        for first in range(0, sample_count, chunk_size := max(1, chunk_size)):
            chunk = trajectories[:, first : first + chunk_size]
            integrate_states(
                system.kernel, self.constants, system.is_map, self.config.step, substeps, states, indices, chunk
            )
            if not allow_divergence and not np.abs(states).max() < _DIVERGED_STATE:
                raise self._build_divergence_error()
        return trajectories

    def evaluate_kernel(self, state: Array) -> Array:
        """Return dx/dt at a state, or the next state of a map."""
        self.system.kernel(state, self.constants, out := np.empty_like(state))
        return out

    def solve_rk45(self, initial_state: Array, sample_count: int) -> Array:
        """Return a trajectory (sample_count, n) by SciPy's RK45 at its default tolerances, as in the thesis."""
        from scipy.integrate import solve_ivp  # slow to import

        # This raises for a diverging trajectory, on which RK45 would shrink its step without bound.
        self.advance(initial_state[None].copy(), min(sample_count, _SPIN_UP_SAMPLES))
        times = np.arange(sample_count) * self.dt
        return solve_ivp(lambda _, x: self.evaluate_kernel(x), (0, times[-1]), initial_state, "RK45", times).y.T

    def build_fixed_point_error(self) -> UserError:
        """Return the error for a trajectory that reaches a fixed point. It names the parameters to change."""
        if is_import_path(self.name):
            condition, hint = self._describe_start(), "start or system_params"
        else:
            condition, hint = f"with forcing={self.config.forcing:g}", "forcing"
        return UserError(
            f"{self.name} converges to a fixed point {condition}, at least in one variable, so there is nothing to "
            f"forecast. Change {hint}."
        )

    def _separate(self, state: Array, neighbor: Array) -> None:
        """Advance two nearby states until they separate, so that trajectories from one `start` are independent."""
        initial_distance = np.linalg.norm(state - neighbor)
        for spin_up_count in range(1, _MAX_SPIN_UPS + 1):
            first, second = self.advance(state, _SPIN_UP_SAMPLES)[0], self.advance(neighbor, _SPIN_UP_SAMPLES)[0]
            distance, attractor_size = np.linalg.norm(first - second, axis=1).max(), np.linalg.norm(first.std(axis=0))
            has_stalled = spin_up_count >= _STALLED_SPIN_UPS and distance < _STALLED_GROWTH * initial_distance
            if has_stalled or distance > max(attractor_size, _SEPARATED_GROWTH * initial_distance):
                return

    def _build_divergence_error(self) -> UserError:
        if not is_import_path(self.name):
            return UserError(
                f"The simulation of {self.name} diverged with forcing={self.config.forcing:g} and an integrator "
                f"step of {self.config.step:g}. Use a smaller forcing, or a dt below that step."
            )
        advice = f" If the equations are stiff, set dt below {self.config.step:g}. For a map, set system_kind=map."
        return UserError(
            f"The trajectory of {self.name} {self._describe_start()} diverged, or reached a state where the function "
            f"fails. Set start to a state on the attractor.{'' if self.system.is_map else advice}"
        )

    def _describe_start(self) -> str:
        return f"from start={self.parameters.start[:80]}" if self.parameters.start else "from a random start"
