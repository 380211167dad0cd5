"""Custom systems, against SciPy, exact solutions and published exponents."""

import functools
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydantic
import pytest
from scipy.integrate import solve_ivp

import l96exp
from l96exp.assimilation.optimal_filter import ObservationModel
from l96exp.errors import UserError
from l96exp.experiments.limits import LimitExperiment
from l96exp.parameters.dynamics import Dynamics
from l96exp.parameters.groups import Simulation
from l96exp.systems.lyapunov import estimate_leading_exponent
from l96exp.systems.simulator import Simulator

HYPERCHAOS = """
def rhs(t, state, a, b, c=0.5, d=0.05):
    x, y, z, w = state
    return [-y - z, x + a * y + w, b + x * z, -c * z + d * w]
"""
HYPERCHAOTIC = {"system": "hyper.py", "start": "-10,-6,0,10", "system_params": "a=0.25,b=3"}


def build_simulator(system, **parameters):
    return Simulator.from_parameters(Dynamics(system=system, **parameters))


def spin_up(system, seed=0):
    return system.spin_up(np.random.default_rng(seed))


def compute_limit(noise_std, **parameters):
    """The median information limit with the first variable observed."""
    observation = ObservationModel(np.arange(1), noise_std)
    return LimitExperiment.from_simulation(Simulation(**parameters)).run_linearized_filter(observation).limits[1]


def evaluate_ueda(t, x):
    return [x[1], -0.05 * x[1] - x[0] ** 3 + 7.5 * math.sin(t)]


def evaluate_autonomous_ueda(x):
    return [x[1], -0.05 * x[1] - x[0] ** 3 + 7.5 * x[2], x[3], -x[2]]


def evaluate_logistic_map(x, r):
    return r * x * (1 - x)


@pytest.fixture
def hyperchaos():
    Path("hyper.py").write_text(HYPERCHAOS)
    return build_simulator(**HYPERCHAOTIC)


def test_hyperchaotic_rossler_has_its_published_exponent(hyperchaos):
    assert hyperchaos.config.n == 4
    assert estimate_leading_exponent(hyperchaos, 25_000, 40) == pytest.approx(0.112, rel=0.1)  # Sprott (2003)


def test_trajectories_from_one_start_do_not_overlap(hyperchaos):
    first, second = (hyperchaos.advance(spin_up(hyperchaos, seed), 20_000)[0] for seed in (0, 1))
    distances = [np.linalg.norm((second - state) / first.std(axis=0), axis=1).min() for state in first[::200]]
    assert np.median(distances) > 0.05


def test_time_dependent_system_matches_scipy():
    system = build_simulator(evaluate_ueda, start=[2.5, 0], dt=0.1)
    state = spin_up(system)
    *x, t = state[0]
    solution = solve_ivp(evaluate_ueda, (t, t + 2), x, rtol=1e-11, atol=1e-11).y[:, -1]
    np.testing.assert_allclose(system.advance(state, 20)[0, -1], solution, atol=1e-6)
    assert estimate_leading_exponent(system, 30_000, 10) == pytest.approx(0.1034, rel=0.12)  # Sprott (2003)


@pytest.mark.slow
def test_limit_with_unknown_forcing_phase_is_invariant_to_the_time_unit():
    def evaluate_accelerated_ueda(t, x):
        return [100 * x[1], -5 * x[1] - 100 * x[0] ** 3 + 750 * math.sin(100 * t)]

    limit = compute_limit(0.2, system=evaluate_ueda, dt=0.02, start=[2.5, 0])
    assert compute_limit(0.2, system=evaluate_accelerated_ueda, dt=0.0002, start=[2.5, 0]) == pytest.approx(
        limit, rel=0.3
    )
    # With the forcing as two hidden variables, its amplitude is unknown too, and both must be recovered.
    assert limit < compute_limit(0.2, system=evaluate_autonomous_ueda, dt=0.02, start=[2.5, 0, 0, 1]) < 3 * limit


def test_forced_decay_has_its_exact_exponent_and_a_random_phase():
    def decay(x, t, *, rate):  # the order of SciPy's `odeint`
        return -rate * x + np.cos(t)

    system = build_simulator(decay, n=1, system_params={"rate": 2})
    assert estimate_leading_exponent(system, 5000, 50) == pytest.approx(-2, rel=1e-3)
    (x, t), (other, _) = spin_up(system, 0)[0], spin_up(system, 1)[0]
    assert x == pytest.approx((2 * math.cos(t) + math.sin(t)) / 5)
    assert abs(x - other) > 0.01


def test_logistic_map_has_its_exact_exponent():
    chaotic = build_simulator(evaluate_logistic_map, system_kind="map", start=0.3, system_params="r=3.9999999")
    assert estimate_leading_exponent(chaotic, 20_000, 2) == pytest.approx(math.log(2), rel=0.02)


def test_custom_henon_map_has_the_limit_of_the_built_in_one():
    def evaluate_henon_map(x):
        return [1 - 1.4 * x[0] ** 2 + x[1], 0.3 * x[0]]

    assert compute_limit(0.01, system=evaluate_henon_map, system_kind="map", start="0,0") == 2
    assert compute_limit(0.01, system="henon") == 2


def test_time_dependent_map_falls_back_to_the_interpreter():
    system = build_simulator(lambda t, x: json.loads("[1, 5]")[int(t) % 2] + 0 * x, system_kind="map", n=1)
    assert system.advance(np.zeros((1, 2)), 4).ravel().tolist() == [1, 5, 1, 5]


def test_function_identity_depends_on_code_and_captured_values():
    def build_decay(rate, weights):
        return lambda x: -rate * weights * x

    def get_import_path(function):
        return Dynamics(system=function).system

    weights = np.ones(5000)
    first = get_import_path(build_decay(1, weights))
    assert get_import_path(build_decay(1, weights.copy())) == first
    assert get_import_path(build_decay(2, weights)) != first
    weights[2500] = 2
    assert get_import_path(build_decay(1, weights)) != first
    assert get_import_path(functools.partial(evaluate_logistic_map, r=3)) != get_import_path(
        functools.partial(evaluate_logistic_map, r=4)
    )
    with pytest.raises(UserError, match="Pass it again"):
        build_simulator("rhs@0123456789ab:rhs", n=1)


def test_equivalent_parameter_values_are_normalized():
    from_text = Dynamics(system="f.py", start="(−10, -6.0, 0.5)", system_params="b=3, a=0.25", noise=0.1, data_seed=3)
    from_objects = Dynamics(
        system="f.py", start=np.array([-10, -6, 0.5]), system_params={"a": np.float64(0.25), "b": 3}
    )
    assert {from_text.extract_equations(), from_objects.extract_equations()} == {from_objects}
    assert (from_objects.start, from_objects.system_params) == ("-10,-6,0.5", "a=0.25,b=3")


@pytest.mark.parametrize(
    ("name", "value"),
    [("start", text) for text in ("", "1,,2", "1,nan", [[1, 2]])]
    + [("system_params", text) for text in ("a", "a=b", "a=1,a=2", "a=inf", "=1", {"a": [1, 2]}, 3)],
)
def test_malformed_value_is_rejected(name, value):
    with pytest.raises(pydantic.ValidationError, match=name):
        Dynamics(**{name: value})


@pytest.mark.parametrize(
    ("function", "parameters", "message"),
    [
        (evaluate_logistic_map, {}, "Give a state as start"),
        (evaluate_logistic_map, {"start": "1,2", "n": 3}, "start must have n=3"),
        (evaluate_logistic_map, {"n": 1}, "needs a value for r"),
        (evaluate_logistic_map, {"n": 1, "system_params": "r=1,q=2"}, "names q, which .* does not take"),
        (lambda x, r=1: -x, {"n": 1, "system_params": "r=2"}, "names r, which .* never uses"),
        (evaluate_logistic_map, {"n": 1, "forcing": 3}, "forcing=3 does not apply"),
        (evaluate_ueda, {"start": "1"}, "IndexError.*Check start"),
        (evaluate_ueda, {"start": "1,2,3"}, "must return n=3 values"),
        ("math:pi", {"n": 1}, "must be a function"),
        (lambda x: x * x, {"start": "1"}, "from start=1 diverged.*Set start"),
        (lambda x: [math.exp(x[0]) * json.loads("1")], {"n": 1}, "from a random start diverged.*Set start"),
    ],
)
def test_invalid_system_raises_user_error(function, parameters, message):
    with pytest.raises(UserError, match=message):
        spin_up(build_simulator(function, **parameters))


@pytest.mark.slow
def test_custom_system_works_in_limit_train_and_search(hyperchaos):
    observed = HYPERCHAOTIC | {"s": 2}
    assert 2 <= l96exp.limit(**observed).metrics["limit_t_l"] < 1000
    small = observed | {"preset": "smoke", "dt": 0.1}
    trained = l96exp.train(**small)
    assert l96exp.evaluate(run_id=trained.run_id).metrics["forecast_error"] < 1
    assert l96exp.search(**small, trials=3, workers=1).metrics["recommended_t_l"] >= 1


@pytest.mark.slow
def test_example_script_runs():
    script = Path(__file__).parents[2] / "examples" / "own_system.py"
    assert "determine the full state" in subprocess.check_output([sys.executable, script], text=True)
