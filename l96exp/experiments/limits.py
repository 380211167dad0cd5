"""The information limit and the optimal filter's valid time for known dynamics."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.optimal_filter import (
    ObservationModel,
    compute_valid_steps,
    find_recovery_window,
    measure_linearization_error,
    measure_saturation_ratio,
)
from l96exp.assimilation.standardized_system import StandardizedSystem
from l96exp.assimilation.twin_experiment import run_twin_experiment
from l96exp.data.simulated import (
    estimate_climatology,
    estimate_lyapunov_exponent,
    resolve_observed_sites,
)
from l96exp.errors import UserError
from l96exp.experiments.limit_result import NOISE_LEVELS, LimitResult
from l96exp.experiments.valid_time_curve import ValidTimeCurve, build_window_grid
from l96exp.parallel import map_in_threads
from l96exp.parameters.groups import Simulation
from l96exp.systems.simulator import Simulator
from l96exp.user_code import is_import_path
from l96exp.valid_time import VALID_ERROR

MAX_RECOVERY_DECORRELATIONS = 25  # the state counts as not recovered after this many decorrelation times
MAX_ENSEMBLE_LYAPUNOV_TIMES, _MIN_ENSEMBLE_WINDOW = 30, 25  # the same for the ensemble filter, which is costlier
_RECOVERY_STARTS = 12  # bounds the cost of the information limit, which is their median
# Where linearization holds. `python -m benchmarks.optimal_filter ensemble` prints the first measure beside a nonlinear
# filter's results. The second is 0.96 to 1.11 on the built-in systems with one time scale.
_MAX_LINEARIZATION_ERROR, _MAX_SATURATION_RATIO = 0.5, 1.5
# Unlimited history is at least this many Lyapunov times, and this multiple of the information limit.
_UNLIMITED_LYAPUNOV_TIMES, _UNLIMITED_LIMIT_MULTIPLE = 15, 4
_MAX_LEAD_LYAPUNOV_TIMES = 40  # an error of 1e-16 grows to order one in 37
# Bounds on the cost, which is proportional to the window times the cube of the state size.
_MAX_STATE_SIZE, _MAX_SEARCH_STATE_SIZE = 1000, 200
_MIN_ORIGINS, _MAX_ORIGINS = 4, 24
_SMALL_STATE_SIZE, _MAX_SMALL_ORIGINS = 10, 64  # the valid time of a small system varies more between origins
_ORIGIN_BUDGET, _MAX_ORIGIN_COST = 24 * 4000 * 40**3, 4000 * 200**3


def validate_state_size(simulator: Simulator) -> None:
    """Raise `UserError` if the system is too large for the limit. Nothing is simulated."""
    if (size := simulator.state_size) > _MAX_STATE_SIZE:
        raise UserError(f"The limit takes at most {_MAX_STATE_SIZE} variables; this system has {size}. Lower n.")


def build_observation_models(simulation: Simulation) -> list[ObservationModel]:
    """Return the observed sites with the simulation's noise, or with each of `NOISE_LEVELS` if that is zero."""
    sites = resolve_observed_sites(simulation)
    return [ObservationModel(sites, noise) for noise in ((simulation.noise,) if simulation.noise else NOISE_LEVELS)]


class LimitExperiment:
    """The filters for one system and sampling interval. Its results share their true trajectories.

    Args:
        system: The dynamics.
        step_duration: The Lyapunov times in one sample; 0 if the system is not chaotic.
        decorrelation_steps: The decorrelation time in samples.
        scored_count: The information limit concerns this many leading variables.
        seed: Seed of the errors.
    """

    def __init__(
        self, system: StandardizedSystem, step_duration: float, decorrelation_steps: int, scored_count: int, seed: int
    ) -> None:
        self._system, self._step_duration, self._scored_count, self._seed = system, step_duration, scored_count, seed
        self._max_recovery_window = MAX_RECOVERY_DECORRELATIONS * decorrelation_steps
        self._starts = system.states[:: len(system.states) // _RECOVERY_STARTS][:_RECOVERY_STARTS]

    @classmethod
    def from_simulation(cls, simulation: Simulation) -> LimitExperiment:
        """Return the experiment for the system, `dt` and `data_seed` of `simulation`."""
        validate_state_size(simulator := Simulator.from_parameters(simulation))
        decorrelation_steps, seed = estimate_climatology(simulation)[1], simulation.data_seed
        step_duration = (estimate_lyapunov_exponent(simulation) or 0.0) * simulator.dt
        # With a single observable variable, only the hidden ones are left to recover.
        scored_count = simulator.config.n if simulator.config.n > 1 else simulator.state_size
        system = StandardizedSystem.from_simulator(simulator, seed)
        return cls(system, step_duration, decorrelation_steps, scored_count, seed)

    def compute_limits(self, observations: Sequence[ObservationModel]) -> list[LimitResult]:
        """Return a result for each observation model, from the linearized filter wherever that applies."""
        results = [
            self.run_linearized_filter(observation)
            if self.is_linearizable(observation)
            else self.run_ensemble_filter(observation)
            for observation in observations
        ]
        return self.add_linearized_curves(results)

    def estimate_valid_steps(self, observation: ObservationModel, max_origin_count: int | None) -> float | None:
        """Return the linearized filter's valid steps with unlimited history, or None if it has no curve."""
        if not self._step_duration or not self.is_linearizable(observation):
            return None
        result = self.run_linearized_filter(observation)
        if self._explain_undefined_curve(result) or self._explain_infeasible_curve(result):
            return None
        windows = np.array([1, self._get_unlimited_window(result)])
        return float(self._compute_curves([observation], windows, max_origin_count)[0].valid_steps[:, -1].mean())

    def measure_linearization_error(self, observation: ObservationModel) -> float:
        """Return the relative error of the tangent linear model over one sample."""
        return measure_linearization_error(self._system, self._starts, observation, np.random.default_rng(self._seed))

    def is_linearizable(self, observation: ObservationModel) -> bool:
        """Return whether the linearized filter applies."""
        return self.measure_linearization_error(observation) <= _MAX_LINEARIZATION_ERROR

    def run_linearized_filter(self, observation: ObservationModel) -> LimitResult:
        """Return the information limit, without a curve."""

        def find_window(state: Array) -> float:
            jacobians = self._system.generate_jacobians(state, self._max_recovery_window)
            return find_recovery_window(jacobians, self._system.covariance_factor, observation, self._scored_count)

        return LimitResult(observation, "linearized", np.array(map_in_threads(find_window, self._starts)))

    def run_ensemble_filter(self, observation: ObservationModel) -> LimitResult:
        """Return the ensemble Kalman filter's limit, with its curve if it recovers the state of a chaotic system."""
        max_window = self._count_samples(MAX_ENSEMBLE_LYAPUNOV_TIMES) or self._max_recovery_window
        windows = build_window_grid(max(max_window, _MIN_ENSEMBLE_WINDOW))

        def run_from_start(index: int) -> tuple[float, Array]:
            rng, state = np.random.default_rng([self._seed, index]), self._starts[index]
            return run_twin_experiment(
                self._system, state, observation, self._scored_count, windows, self._max_lead, VALID_ERROR, rng
            )

        recovery_windows, valid_steps = map(np.array, zip(*map_in_threads(run_from_start, range(len(self._starts)))))
        result = LimitResult(observation, "ensemble", recovery_windows)
        if reason := self._explain_undefined_curve(result):
            return replace(result, no_curve_reason=reason)
        return replace(result, curve=ValidTimeCurve(windows, valid_steps, self._step_duration))

    def add_linearized_curves(self, results: Sequence[LimitResult]) -> list[LimitResult]:
        """Return the results with a curve, or the reason for none, added to those of the linearized filter."""
        updated, indices_by_window = list(results), dict[int, list[int]]()
        for index, result in enumerate(results):
            if result.method != "linearized":
                continue
            if reason := self._explain_undefined_curve(result) or self._explain_infeasible_curve(result):
                updated[index] = replace(result, no_curve_reason=reason)
            else:
                indices_by_window.setdefault(self._get_unlimited_window(result), []).append(index)
        for window, indices in indices_by_window.items():
            observations = [results[index].observation for index in indices]
            for index, curve in zip(indices, self._compute_curves(observations, build_window_grid(window))):
                updated[index] = replace(results[index], curve=curve)
        return updated

    def _compute_curves(
        self, observations: Sequence[ObservationModel], windows: Array, max_origin_count: int | None = None
    ) -> list[ValidTimeCurve]:
        max_window, states = int(windows[-1]), [self._system.states[-1]]
        max_count = max_origin_count or (_MAX_ORIGINS if len(states[0]) > _SMALL_STATE_SIZE else _MAX_SMALL_ORIGINS)
        origin_count = np.clip(_ORIGIN_BUDGET // self._estimate_origin_cost(max_window), _MIN_ORIGINS, max_count)
        while len(states) < origin_count:  # the windows of different origins do not overlap
            states.append(self._system.advance_states(states[-1][None], max_window)[0])

        def run_origin(index: int) -> Array:
            rng = np.random.default_rng([self._seed, index])
            return compute_valid_steps(
                self._system, states[index], observations, windows, self._max_lead, VALID_ERROR, rng
            )

        valid_steps = np.stack(map_in_threads(run_origin, range(len(states))), axis=1)
        return [ValidTimeCurve(windows, steps, self._step_duration) for steps in valid_steps]

    def _explain_undefined_curve(self, result: LimitResult) -> str:
        if not self._step_duration:
            return "the system is not chaotic, so its valid time has no limit"
        return "" if np.isfinite(result.limits[1]) else "the filter does not recover the state"

    def _explain_infeasible_curve(self, result: LimitResult) -> str:
        if self._estimate_origin_cost(window := self._get_unlimited_window(result)) > _MAX_ORIGIN_COST:
            size = len(self._system.scale)
            return f"a filter over {size} variables and {window} samples costs too much; lower n or raise dt"
        if self._saturation_ratio > _MAX_SATURATION_RATIO:
            return "the errors of fast variables saturate, which a linearized filter cannot represent"
        return ""

    def _get_unlimited_window(self, result: LimitResult) -> int:
        """`_min_unlimited_window` times a power of 2, so that most cases share it."""
        ratio = _UNLIMITED_LIMIT_MULTIPLE * result.limits[1] / self._min_unlimited_window
        return self._min_unlimited_window * 2 ** max(0, math.ceil(math.log2(ratio)))

    def _estimate_origin_cost(self, max_window: int) -> int:
        return max_window * max(len(self._system.scale), 20) ** 3  # below 20 variables, overheads dominate

    @functools.cached_property
    def _saturation_ratio(self) -> float:
        rng = np.random.default_rng(self._seed)
        return measure_saturation_ratio(self._system, self._starts, self._max_lead, VALID_ERROR, rng)

    @property
    def _min_unlimited_window(self) -> int:
        return max(self._max_recovery_window, self._count_samples(_UNLIMITED_LYAPUNOV_TIMES))

    @property
    def _max_lead(self) -> int:
        return self._count_samples(_MAX_LEAD_LYAPUNOV_TIMES)

    def _count_samples(self, lyapunov_times: float) -> int:
        return math.ceil(lyapunov_times / self._step_duration) if self._step_duration else 0


def compute_limits_if_affordable(simulation: Simulation) -> list[LimitResult]:
    """Return the results that take seconds on any worker: linearized ones, with a curve at the lowest noise only."""
    if is_import_path(simulation.system) or Simulator.from_parameters(simulation).state_size > _MAX_SEARCH_STATE_SIZE:
        return []
    experiment = LimitExperiment.from_simulation(simulation)
    observations = filter(experiment.is_linearizable, build_observation_models(simulation))
    results = [experiment.run_linearized_filter(observation) for observation in observations]
    return experiment.add_linearized_curves(results[:1]) + results[1:]


def estimate_optimal_valid_steps(simulation: Simulation, max_origin_count: int | None = None) -> float | None:
    """Return `optimal_valid_steps` alone, at a fraction of the curve's cost.

    Args:
        simulation: The system, the sites and the noise.
        max_origin_count: Fewer forecast origins than `limit` uses, for a quicker estimate.

    Returns:
        None if the linearized filter gives no valid time, or if the system is too large.
    """
    if Simulator.from_parameters(simulation).state_size > _MAX_SEARCH_STATE_SIZE:
        return None
    observation = build_observation_models(simulation)[0]
    return LimitExperiment.from_simulation(simulation).estimate_valid_steps(observation, max_origin_count)
