"""The `limit` command, against independent computations, a closed form and a nonlinear filter."""

import numpy as np
import pandas as pd
import pytest
from conftest import build_dataset, list_runs

import l96exp
from benchmarks.hidden_state import LORENZ_96
from l96exp.assimilation.standardized_system import StandardizedSystem
from l96exp.data.simulated import resolve_observed_sites, simulate_dataset
from l96exp.errors import NoResultError
from l96exp.experiments.learned_limits import compute_limits_if_deterministic
from l96exp.experiments.limit_result import build_limit_metrics
from l96exp.experiments.limits import (
    LimitExperiment,
    build_observation_models,
    compute_limits_if_affordable,
    estimate_optimal_valid_steps,
)
from l96exp.experiments.valid_time_curve import ValidTimeCurve
from l96exp.models.hidden_state.estimator import StateEstimator
from l96exp.models.hidden_state.fitted import HiddenStateFit
from l96exp.models.hidden_state.ring_model import RingModel
from l96exp.models.hidden_state.vector_field import TERMS, convert_units
from l96exp.parameters.groups import Simulation

# x[0] is an autonomous logistic map, which drives a Hénon map. Observing x[0] cannot recover the other two variables.
DRIVEN_HENON = """
import numpy as np

def rhs(x):
    return np.array([3.7 * x[0] * (1 - x[0]), 1 - (1.25 + 0.1 * x[0]) * x[1] ** 2 + x[2], 0.3 * x[1]])
"""


def test_lorenz96_limit_matches_an_independent_computation():
    experiment = LimitExperiment.from_simulation(Simulation())
    observations = [build_observation_models(Simulation(s=s)) for s in (1, 2, 4, 8)]
    medians = [[experiment.run_linearized_filter(model).limits[1] for model in models] for models in observations]
    np.testing.assert_allclose(medians, [[1, 1, 1], [3, 8, 15], [16.5, 29.5, 46.5], [52.5, 77.5, 112.5]], rtol=0.13)


@pytest.mark.slow
def test_lorenz96_curve_matches_an_independent_computation():
    table = l96exp.limit(s=[1, 4, 8], noise=0.01, track=False).table
    np.testing.assert_allclose(table["optimal_valid_time"], [6.9, 6.0, 5.4], rtol=0.1)
    np.testing.assert_allclose(table["optimal_t_l_50"], [1, 40, 97], rtol=0.1)


def test_valid_time_gains_one_lyapunov_time_per_e_folding_of_noise():
    table = l96exp.limit(system="henon", s=2, noise=[1e-3, 1e-6], track=False).table
    assert table["optimal_valid_time"].diff().iloc[1] == pytest.approx(np.log(1000), abs=0.7)


def test_linearized_valid_time_matches_the_ensemble_filter():
    simulation = Simulation(system="henon", s=2, noise=0.001)
    experiment, (observation,) = LimitExperiment.from_simulation(simulation), build_observation_models(simulation)
    (linearized,) = experiment.add_linearized_curves([experiment.run_linearized_filter(observation)])
    ensemble = experiment.run_ensemble_filter(observation)
    # Every window from 10 samples on has converged, so their mean reduces the sampling noise.
    expected = ensemble.curve.valid_steps[:, ensemble.curve.windows >= 10].mean()
    assert linearized.curve.summarize()["optimal_valid_steps"] == pytest.approx(expected, rel=0.15)
    assert ensemble.limits[1] == linearized.limits[1]


def test_coarse_sampling_does_not_report_the_linearized_limit(monkeypatch):
    monkeypatch.setattr("l96exp.experiments.limits._RECOVERY_STARTS", 3)
    result = l96exp.limit(n=8, s=8, dt=0.25, noise=0.01, track=False)
    assert result.table["method"].tolist() == ["ensemble"]
    assert result.table["limit"].tolist() == [np.inf]
    assert "optimal_valid_time" not in result.metrics
    assert compute_limits_if_affordable(Simulation(n=8, s=8, dt=0.25, noise=0.01)) == []


def test_periodic_system_has_a_limit_and_no_valid_time():
    result = l96exp.limit(system="thomas_ring", n=3, forcing=0.3, noise=0.01, track=False)
    assert result.metrics["limit_t_l"] == 1
    assert "optimal_valid_time" not in result.metrics
    assert any("not chaotic" in note for note in result.notes)


def test_data_seed_selects_the_trajectories():
    def compute_windows(data_seed):
        simulation = Simulation(n=12, s=4, noise=0.01, data_seed=data_seed)
        result = LimitExperiment.from_simulation(simulation).run_linearized_filter(
            *build_observation_models(simulation)
        )
        return result.recovery_windows.tolist()

    assert compute_windows(1) == compute_windows(1)
    assert compute_windows(1) != compute_windows(0)


def test_required_window_is_the_first_that_reaches_the_target():
    result = l96exp.limit(system="henon", s=2, noise=0.01, min_valid_steps=6)
    assert result.metrics["required_t_l"] == result.arrays["t_l"][result.arrays["valid_steps"] >= 6][0]
    assert list_runs("limit")[0].data.metrics == pytest.approx(result.metrics)
    search_metrics = build_limit_metrics(compute_limits_if_affordable(Simulation(system="henon", s=2, noise=0.01)))
    assert search_metrics["optimal_valid_time"] == result.metrics["optimal_valid_time"]
    valid_steps = estimate_optimal_valid_steps(Simulation(system="henon", s=2, noise=0.01))
    assert valid_steps == pytest.approx(result.metrics["optimal_valid_steps"], rel=0.02)


def test_fitted_dynamics_give_the_limit_of_the_true_equations_without_a_refit():
    simulation, coefficients = Simulation(n=8, s=2, dt=0.02, noise=0.01), [LORENZ_96.get(tuple(t), 0.0) for t in TERMS]
    model = RingModel(
        convert_units(np.array(coefficients), -2.3 / 3.6, 1 / 3.6, 1.0), np.arange(0, 8, 2), 8, 0.02, 0.01
    )
    fitted = HiddenStateFit(StateEstimator(model, None, 1e-4), 1e-12 * np.eye(len(TERMS)), "energy")
    dataset = simulate_dataset(simulation.model_copy(update={"steps": 200, "test_steps": 200}))  # too short to fit
    metrics = build_limit_metrics(compute_limits_if_deterministic(dataset, fitted))
    assert metrics["optimal_valid_steps"] == pytest.approx(estimate_optimal_valid_steps(simulation), rel=0.15)


@pytest.mark.slow
def test_limit_of_one_noisy_variable_matches_that_of_the_true_equations():
    simulation = Simulation(system="lorenz63", s=3, noise=0.02, steps=8000, test_steps=1000)
    metrics = l96exp.limit(data=simulate_dataset(simulation).training.values, track=False).metrics
    assert metrics["optimal_valid_steps"] == pytest.approx(estimate_optimal_valid_steps(simulation), rel=0.2)


def test_random_walk_has_no_optimal_filter():
    walk = pd.DataFrame({"x": np.random.default_rng(0).normal(size=2000).cumsum()})
    assert compute_limits_if_deterministic(build_dataset(walk)) == []
    with pytest.raises(NoResultError, match="no better than a global one"):
        l96exp.limit(data=walk, track=False)


def test_optimal_pattern_is_better_on_other_trajectories_and_is_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "system.py").write_text(DRIVEN_HENON)
    parameters = {"system": f"{tmp_path}/system.py:rhs", "system_kind": "map", "start": "0.1,0.1,0.1", "s": 3}
    table = l96exp.limit(**parameters, pattern=["strided", "optimal"], noise=0.001, track=False).table
    assert table["sites"].iloc[1] in {"1", "2"}
    assert table["limit"].iloc[0] == np.inf
    assert table["optimal_valid_time"].iloc[1] > 4
    monkeypatch.delattr(StandardizedSystem, "from_simulator")
    sites = resolve_observed_sites(Simulation(**parameters, pattern="optimal", noise=0.001, data_seed=1))
    assert sites.tolist() == [int(table["sites"].iloc[1])]


def test_optimal_pattern_is_refused_for_measured_data():
    with pytest.raises(l96exp.UserError, match="needs a system's equations"):
        l96exp.limit(data=np.random.default_rng(0).normal(size=(500, 4)), s=2, pattern="optimal", track=False)


def test_curve_interpolates_windows_and_omits_an_unreachable_target():
    curve = ValidTimeCurve(np.array([1, 11, 21]), np.array([[0, 50, 90], [0, 70, 110]]), step_duration=0.1)
    metrics = curve.summarize(min_valid_steps=30)
    assert [metrics[f"optimal_valid_time{suffix}"] for suffix in ("_low", "", "_high")] == [9, 10, 11]
    assert [metrics[f"optimal_t_l_{percent}"] for percent in (50, 80, 95)] == [10, 16, 20]
    assert [metrics[f"required_t_l{suffix}"] for suffix in ("_low", "", "_high")] == [6, 6, 7]
    assert "required_t_l" not in curve.summarize(min_valid_steps=101)
