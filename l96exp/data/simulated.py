"""Building a `Dataset` from a simulated dynamical system."""

import functools
from dataclasses import replace

import numpy as np

from l96exp.arrays import Array, require_memory
from l96exp.assimilation.site_selection import select_optimal_sites
from l96exp.assimilation.standardized_system import StandardizedSystem
from l96exp.data.dataset import Dataset, compute_mean_and_scale
from l96exp.data.optimal_pattern import load_or_select_sites
from l96exp.data.patterns import select_observed_sites
from l96exp.data.timescale import estimate_decorrelation_time
from l96exp.data.windows import Segment
from l96exp.errors import UserError
from l96exp.parameters.base import MAX_SEED
from l96exp.parameters.dynamics import Dynamics
from l96exp.parameters.groups import MAX_WINDOW, MIN_LIMIT_NOISE, Simulation
from l96exp.sampling_interval import SamplingInterval
from l96exp.systems.lyapunov import estimate_leading_exponent
from l96exp.systems.simulator import Simulator

_TRAIN, _VALIDATION, _TEST, _REFERENCE, _CLIMATOLOGY = range(5)  # independent random streams
_THESIS_PERTURBATIONS = {_TRAIN: 0.0081, _TEST: 0.01}  # of the first variable, from the equilibrium (Wang 2023)
_PERTURBATION_RANGE = (0.005, 0.015)  # for the other trajectories of that protocol; it contains both values
# The reference trajectory is at least 3 test lengths long and 48 summed over its variables, which bounds the
# sampling error of the noise floors.
_MIN_REFERENCE_LENGTHS, _MIN_REFERENCE_SERIES = 3, 48
_MIN_TEST_DECORRELATION_TIMES = 5
_CLIMATOLOGY_SAMPLES, _MAX_CLIMATOLOGY_SITES = 30_000, 100  # bound the cost of the climatology
_MIN_LYAPUNOV_SAMPLES, _MAX_RENORMALIZATION_INTERVAL = 1000, 40
_MIN_E_FOLDINGS = 10  # growth over the estimation run that distinguishes a positive exponent from zero
_TEST_VALUES, _TEST_STEP_LIMITS = 2_500_000, (5000, 50_000)  # bound the memory; metrics average over the variables
_MAX_OPTIMAL_PATTERN_SIZE = 100  # bounds the cost of pattern=optimal, which is cubic


def apply_system_defaults(simulation: Simulation) -> Simulation:
    """Return the parameters with the system's defaults for those that are unset."""
    simulator = Simulator.from_parameters(simulation)
    values = {"n": simulator.config.n, "dt": simulator.dt, "steps": simulation.steps or simulator.default_steps}
    forcing = {} if simulator.system.n is None else {"forcing": simulator.config.forcing}
    test_steps = _resolve_test_steps(simulation, simulator.config.n)
    return simulation.model_copy(update=values | forcing | {"test_steps": test_steps})


def _resolve_test_steps(simulation: Simulation, n: int) -> int:
    return simulation.test_steps or int(np.clip(_TEST_VALUES // n, *_TEST_STEP_LIMITS))


def resolve_observed_sites(simulation: Simulation) -> Array:
    """Return the sorted indices of the observed variables. Those of `pattern=optimal` do not depend on any seed.

    Raises:
        UserError: The pattern does not apply to the system.
    """
    simulator, is_optimal = Simulator.from_parameters(simulation), simulation.pattern == "optimal"
    pattern, noise_std = "strided" if is_optimal else simulation.pattern, simulation.noise or MIN_LIMIT_NOISE
    sites = select_observed_sites(simulator.config.n, simulation.s, pattern, simulation.data_seed)
    if not is_optimal or len(sites) == simulator.config.n:
        return sites
    if simulator.state_size > _MAX_OPTIMAL_PATTERN_SIZE:
        raise UserError(
            f"pattern=optimal takes at most {_MAX_OPTIMAL_PATTERN_SIZE} variables; this system has "
            f"{simulator.state_size}. Lower n, or use pattern=strided."
        )

    def select_sites() -> Array:
        if not (exponent := estimate_lyapunov_exponent(simulation)):
            raise UserError(
                f"pattern=optimal needs a chaotic system, and {simulation.system} is not chaotic with these "
                "parameters, so its valid time has no limit. Use pattern=strided."
            )
        system = StandardizedSystem.from_simulator(simulator, MAX_SEED + 1)  # no data_seed gives this trajectory
        return select_optimal_sites(system, sites, noise_std, 1 / (exponent * simulator.dt))

    equations = apply_system_defaults(simulation).extract_equations()
    return load_or_select_sites(equations, sites, noise_std, select_sites)


def simulate_dataset(simulation: Simulation) -> Dataset:
    """Simulate independent training, validation, test and reference trajectories of the observed variables."""
    return simulate_training_split(simulate_evaluation_splits(simulation), simulation)


def simulate_evaluation_splits(simulation: Simulation) -> Dataset:
    """Simulate the splits that all training draws share. The training split of the result is empty.

    Raises:
        UserError: The parameters are inconsistent, or the trajectories would not fit in memory.
    """
    simulator = Simulator.from_parameters(simulation)
    n, steps = simulator.config.n, simulation.steps or simulator.default_steps
    sites = resolve_observed_sites(simulation)
    if simulation.protocol == "thesis" and simulation.system != "lorenz96":
        raise UserError(f"protocol=thesis requires system=lorenz96; got system={simulation.system}. Omit one of them.")
    context = min(MAX_WINDOW, steps // 2)
    test_steps = _resolve_test_steps(simulation, n)
    split_length = context + test_steps
    value_count = (2 * steps + 12 * split_length) * len(sites) + split_length * n  # with the standardized copies
    require_memory(8 * value_count, f"Simulating {steps:,} steps of {n} variables", "Lower steps, test_steps or n.")
    decorrelation = estimate_climatology(simulation)[1]
    if test_steps < (min_test_steps := _MIN_TEST_DECORRELATION_TIMES * decorrelation):
        raise UserError(
            f"test_steps must cover {_MIN_TEST_DECORRELATION_TIMES} decorrelation times, {min_test_steps} samples; "
            f"got {test_steps}."
        )
    reference_length = max(_MIN_REFERENCE_LENGTHS, _MIN_REFERENCE_SERIES // n) * test_steps
    test_state = _simulate_trajectory(simulation, _TEST, split_length, np.arange(n))
    return Dataset(
        name=simulation.system,
        channels=tuple(f"x{site}" for site in sites),
        training=Segment.from_values(np.empty((0, len(sites)))),
        validation=Segment.from_values(_simulate_observations(simulation, _VALIDATION, split_length, sites), context),
        test=Segment.from_values(_add_noise(simulation, _TEST, test_state.take(sites, axis=1), sites), context),
        reference=Segment.from_values(_simulate_observations(simulation, _REFERENCE, reference_length, sites)),
        decorrelation_steps=decorrelation,
        dt=simulator.dt,
        sampling_interval=SamplingInterval(simulator.dt),
        sites=sites,
        ring=n if simulator.system.is_ring else None,
        lyapunov=estimate_lyapunov_exponent(simulation),
        test_state=test_state[: context + min_test_steps].copy(),
    )


def simulate_training_split(dataset: Dataset, simulation: Simulation) -> Dataset:
    """Return `dataset` with the training trajectory that `simulation.draw` seeds."""
    steps = simulation.steps or Simulator.from_parameters(simulation).default_steps
    values = _simulate_observations(simulation, _TRAIN, steps, dataset.sites)
    return replace(dataset, training=Segment.from_values(values))


def estimate_climatology(dynamics: Dynamics) -> tuple[Array, int]:
    """Return each variable's standard deviation, (n,), and the decorrelation time in samples. No seed affects them."""
    return _estimate_climatology(dynamics.extract_equations(), Simulator.from_parameters(dynamics).system.kernel)


def estimate_lyapunov_exponent(dynamics: Dynamics) -> float | None:
    """Return the leading Lyapunov exponent, or None if the system is not chaotic."""
    return _estimate_exponent(dynamics.extract_equations(), Simulator.from_parameters(dynamics).system.kernel)


def _get_seeds(simulation: Simulation, stream: int) -> list[int]:
    return [simulation.data_seed, stream, simulation.draw if stream == _TRAIN else 0]


def _simulate_observations(simulation: Simulation, stream: int, sample_count: int, sites: Array) -> Array:
    return _add_noise(simulation, stream, _simulate_trajectory(simulation, stream, sample_count, sites), sites)


def _add_noise(simulation: Simulation, stream: int, series: Array, sites: Array) -> Array:
    """Add observation noise in place. Each site has its own seed, so its noise is the same under every pattern."""
    for column, site in enumerate(sites if simulation.noise else ()):
        noise = np.random.default_rng([*_get_seeds(simulation, stream), site + 1]).normal(size=len(series))
        series[:, column] += simulation.noise * estimate_climatology(simulation)[0][site] * noise
    return series


def _simulate_trajectory(simulation: Simulation, stream: int, sample_count: int, sites: Array) -> Array:
    simulator, rng = Simulator.from_parameters(simulation), np.random.default_rng(_get_seeds(simulation, stream))
    if simulation.protocol == "independent":
        return simulator.advance(simulator.spin_up(rng), sample_count, sites)[0]
    state = np.full(simulator.config.n, simulator.config.forcing)
    is_published = stream in _THESIS_PERTURBATIONS and _get_seeds(simulation, stream) == [0, stream, 0]
    state[0] += _THESIS_PERTURBATIONS[stream] if is_published else rng.uniform(*_PERTURBATION_RANGE)
    return simulator.solve_rk45(state, sample_count).take(sites, axis=1)


# The kernel is part of the cache keys because a user's system can change while its import path stays the same.
@functools.lru_cache(maxsize=16)
def _estimate_climatology(dynamics: Dynamics, _kernel: object) -> tuple[Array, int]:
    simulator = Simulator.from_parameters(dynamics)
    n, is_ring = simulator.config.n, simulator.system.is_ring
    sites = np.arange(min(n, _MAX_CLIMATOLOGY_SITES) if is_ring else n)
    state = simulator.spin_up(np.random.default_rng(_CLIMATOLOGY))
    series = simulator.advance(state, _CLIMATOLOGY_SAMPLES, sites)[0]
    if not series[len(series) // 2 :].std(axis=0).min() > 1e-9 * max(1, np.abs(series).max()):
        raise simulator.build_fixed_point_error()
    _, scale = compute_mean_and_scale(series, shared=is_ring)
    return np.resize(scale, n), estimate_decorrelation_time(series, MAX_WINDOW)


@functools.lru_cache(maxsize=16)
def _estimate_exponent(dynamics: Dynamics, kernel: object) -> float | None:
    simulator = Simulator.from_parameters(dynamics)
    step_ratio = min(1, simulator.system.dt / simulator.dt)
    sample_count = max(_MIN_LYAPUNOV_SAMPLES, int(simulator.default_steps / 8 * step_ratio))
    decorrelation = _estimate_climatology(dynamics, kernel)[1]
    interval = max(1, round(min(decorrelation, _MAX_RENORMALIZATION_INTERVAL) * step_ratio))
    exponent = estimate_leading_exponent(simulator, sample_count, interval)
    return exponent if exponent * sample_count * simulator.dt > _MIN_E_FOLDINGS else None
