"""The equations, against SciPy, DART's truth run, and published constants."""

from pathlib import Path

import numpy as np
import pytest
import xarray
from scipy.integrate import solve_ivp

import l96exp
from l96exp.data.simulated import estimate_lyapunov_exponent, simulate_dataset
from l96exp.errors import UserError
from l96exp.experiments.limits import validate_state_size
from l96exp.parameters.groups import Simulation
from l96exp.systems.base import SystemConfig
from l96exp.systems.integrators import integrate_states
from l96exp.systems.simulator import Simulator


def compute_lorenz96_tendency(x, forcing=8):
    return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + forcing


def compute_two_scale_tendency(state):
    slow, fast = state[:36], state[36:]
    advection = -100 * np.roll(fast, -1) * (np.roll(fast, -2) - np.roll(fast, 1))
    return np.r_[
        compute_lorenz96_tendency(slow, 10) - fast.reshape(36, 10).sum(1), advection - 10 * fast + slow.repeat(10)
    ]


def compute_kuramoto_sivashinsky_tendency(u):
    k = 2 * np.pi * np.fft.rfftfreq(32, 22 / 32)
    return np.fft.irfft((k**2 - k**4) * np.fft.rfft(u) - 0.5j * k * np.fft.rfft(u * u), 32)


def build_simulator(**parameters):
    return Simulator.from_parameters(Simulation(**parameters))


@pytest.mark.parametrize(
    ("parameters", "tendency", "tolerance"),
    [
        ({}, compute_lorenz96_tendency, 1e-6),
        ({"n": 4, "forcing": 12}, lambda x: compute_lorenz96_tendency(x, 12), 1e-6),
        ({"dt": 0.05}, compute_lorenz96_tendency, 1e-5),
        ({"system": "two_scale"}, compute_two_scale_tendency, 1e-3),
        (
            {"system": "lorenz63"},
            lambda v: [10 * (v[1] - v[0]), v[0] * (28 - v[2]) - v[1], v[0] * v[1] - 8 / 3 * v[2]],
            1e-4,
        ),
        ({"system": "rossler"}, lambda v: [-v[1] - v[2], v[0] + 0.2 * v[1], 0.2 + v[2] * (v[0] - 5.7)], 1e-3),
        ({"system": "thomas_ring"}, lambda x: np.sin(np.roll(x, 1)) - 0.1 * x, 1e-3),
        ({"system": "kuramoto_sivashinsky"}, compute_kuramoto_sivashinsky_tendency, 1e-3),
    ],
)
def test_integration_matches_scipy(parameters, tendency, tolerance):
    system = build_simulator(**parameters)
    state = system.spin_up(np.random.default_rng(1))
    solution = solve_ivp(
        lambda _, x: tendency(x), (0, 5 * system.dt), state[0].copy(), "DOP853", rtol=1e-11, atol=1e-11
    )
    np.testing.assert_allclose(system.advance(state, 5)[0, -1], solution.y[: system.config.n, -1], atol=tolerance)


def step_rk4(states, step, substeps=1):
    system, out = build_simulator().system, np.empty((len(states), 1, 40))
    integrate_states(
        system.kernel,
        system.build_constants(SystemConfig(40, 8.0, step)),
        False,
        step,
        substeps,
        states.copy(),
        np.arange(40),
        out,
    )
    return out[:, 0]


def test_one_step_reproduces_the_dart_truth_run(reference_data):
    states = (
        xarray.load_dataset(reference_data / "true_state.nc", decode_times=False)["state"].values[:, 0].astype(float)
    )
    np.testing.assert_allclose(step_rk4(states[:-1], 0.05), states[1:], rtol=0, atol=1e-13)


def test_integrator_has_fourth_order():
    state = build_simulator().spin_up(np.random.default_rng(0))
    coarse, fine, exact = (step_rk4(state, 0.08 / count, count) for count in (8, 16, 512))
    assert np.abs(coarse - exact).max() / np.abs(fine - exact).max() == pytest.approx(16, rel=0.15)


@pytest.mark.parametrize(
    ("parameters", "published", "tolerance"),
    [
        ({}, 1.68, 0.05),
        ({"system": "lorenz63"}, 0.906, 0.03),
        ({"system": "rossler"}, 0.0714, 0.05),  # Sprott, Chaos and Time-Series Analysis (2003)
        ({"system": "henon"}, 0.419, 0.02),
        ({"system": "kuramoto_sivashinsky"}, 0.046, 0.2),  # reported as 0.043 to 0.048 at L = 22
        ({"system": "mackey_glass"}, 0.0055, 0.2),  # reported as 0.005 to 0.006 at tau = 17
    ],
)
def test_leading_lyapunov_exponent(parameters, published, tolerance):
    assert estimate_lyapunov_exponent(Simulation(**parameters)) == pytest.approx(published, rel=tolerance)


def test_thomas_ring_of_three_turns_chaotic_below_its_published_damping():
    assert estimate_lyapunov_exponent(Simulation(system="thomas_ring", n=3, forcing=0.3)) is None  # a limit cycle
    assert (
        estimate_lyapunov_exponent(Simulation(system="thomas_ring", n=3, forcing=0.18)) > 0.01
    )  # chaos sets in near 0.208


def test_two_scale_fast_variables_are_hidden_and_an_order_of_magnitude_smaller():
    system = build_simulator(system="two_scale")
    states = system.advance(system.spin_up(np.random.default_rng(0)), 2000, np.arange(396))[0]
    assert 10 < states[:, :36].std() / states[:, 36:].std() < 20
    assert simulate_dataset(Simulation(system="two_scale", steps=400, test_steps=400)).dimension == 36


def test_lorenz96_climatology():
    train = simulate_dataset(Simulation(steps=100_000, test_steps=200)).training.values
    assert (train.mean(), train.std()) == pytest.approx((2.34, 3.64), abs=0.03)


def test_thesis_protocol_is_rk45_from_the_published_initial_states():
    dataset = simulate_dataset(Simulation(protocol="thesis", steps=400, test_steps=200))
    times = 0.01 * np.arange(400)
    expected = solve_ivp(
        lambda _, x: compute_lorenz96_tendency(x), (0, times[-1]), np.r_[8.0081, [8.0] * 39], t_eval=times
    ).y.T
    np.testing.assert_allclose(dataset.training.values, expected, atol=1e-6)
    assert dataset.test.values[0, :2].tolist() == [8.01, 8.0]


@pytest.mark.parametrize(
    "source",
    [
        "def rhs(v): return [10 * (v[1] - v[0]), v[0] * (28 - v[2]) - v[1], v[0] * v[1] - 8 / 3 * v[2]]",
        "import json\n"  # numba cannot compile this one
        "def rhs(t, v):\n"
        "    return [json.loads('10') * (v[1] - v[0]), v[0] * (28 - v[2]) - v[1], v[0] * v[1] - 8 / 3 * v[2]]",
    ],
)
def test_custom_right_hand_side_matches_the_built_in_system(source):
    Path("system.py").write_text(source)
    custom, built_in = build_simulator(system="system.py", n=3, dt=0.02), build_simulator(system="lorenz63")
    np.testing.assert_allclose(custom.advance(np.ones((1, 3)), 50), built_in.advance(np.ones((1, 3)), 50), rtol=1e-9)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n": 3}, "n must be from 4"),
        ({"dt": 5}, "dt must be at most 1"),
        ({"forcing": 1e5}, "diverged"),
        ({"forcing": 0.5}, "fixed point"),
        ({"system": "lorenz69"}, "system must be one of"),
        ({"system": "absent.py", "n": 3}, "Failed to import"),
        ({"start": "1,2,3,4"}, "start=1,2,3,4 applies to a custom system"),
        ({"system_params": "a=1"}, "system_params=a=1 applies to a custom system"),
        ({"system": "henon", "system_kind": "map"}, "system_kind=map applies to a custom system"),
        ({"steps": 10**12}, "GB of memory"),
    ],
)
def test_invalid_simulation_is_rejected(parameters, message):
    with pytest.raises(UserError, match=message):
        simulate_dataset(Simulation(**parameters))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n": 100_000}, "at most 1000 variables"),
        ({"system": "two_scale", "n": 100}, "this system has 1100"),
        ({"system": "mackey_glass", "forcing": 1000}, "at most 1000 variables"),
        ({"system": "mackey_glass", "forcing": 1e6}, "The delay must be"),
        ({"system": "kuramoto_sivashinsky", "n": 1000}, "n must be from 8 to 512"),
        ({"system": "kuramoto_sivashinsky", "forcing": 100}, "The domain's length"),
        ({"system": "henon", "dt": 1.5}, "whole number"),
        ({"dt": 5}, "dt must be at most"),
    ],
)
def test_out_of_range_parameter_is_rejected_before_simulating(monkeypatch, parameters, message):
    monkeypatch.setattr(Simulator, "advance", lambda *_, **__: pytest.fail("Simulator.advance was called"))
    with pytest.raises(UserError, match=message):
        validate_state_size(build_simulator(**parameters))


def test_limit_command_validates_the_size_before_simulating(monkeypatch):
    monkeypatch.setattr(Simulator, "advance", lambda *_, **__: pytest.fail("Simulator.advance was called"))
    with pytest.raises(UserError, match="at most 1000 variables"):
        l96exp.limit(n=100_000)
