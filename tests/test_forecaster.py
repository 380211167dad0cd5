"""Sampled trajectories, state estimates and channel importance, from a trained model."""

import dataclasses
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import list_runs, simulate_ar_process

import l96exp
from l96exp.models.dynamics import StateEstimate, StateVariable

SERIES = pd.Series(simulate_ar_process({1: 0.8}, 600)[:, 0], pd.date_range("2020-01-01", periods=600), name="level")


class DeterministicAutoregression:
    def fit(self, task):
        pass

    def rollout(self, history, steps):
        return history[:, -1:] * 0.8 ** np.arange(1, steps + 1)[:, None]


@pytest.fixture(scope="module")
def model():
    return l96exp.train(data=SERIES, model=DeterministicAutoregression, t_l=1, track=False).model


def test_samples_of_a_deterministic_model_have_the_statistics_of_the_data(model):
    samples = model.simulate(SERIES, 500, sample_count=8)["level"]
    assert samples.index.names == ["sample", "time"]
    assert samples.loc[7].index.equals(model.forecast(SERIES, 500).index)
    assert samples.std() == pytest.approx(SERIES.std(), rel=0.2)
    assert samples.autocorr() == pytest.approx(0.8, abs=0.05)


def test_seed_determines_the_samples(model):
    first, repeated, reseeded = (model.simulate(SERIES, 3, seed=seed) for seed in (1, 1, 2))
    assert first.equals(repeated)
    assert not first.equals(reseeded)


@pytest.mark.parametrize(("name", "value"), [("steps", 0), ("steps", 2.5), ("sample_count", -1)])
def test_invalid_count_is_rejected(model, name, value):
    with pytest.raises(l96exp.UserError, match=f"{name} must be a whole number"):
        model.simulate(SERIES, **{"steps": 3} | {name: value})


def test_diverging_samples_are_no_result(model):
    diverging = types.SimpleNamespace(rollout=lambda history, steps, rng: np.full((len(history), steps, 1), np.nan))
    with pytest.raises(l96exp.NoResultError, match="diverge"):
        dataclasses.replace(model, fitted=diverging).simulate(SERIES, 3)


def test_model_without_dynamics_names_those_that_have_them(model):
    with pytest.raises(l96exp.UserError, match=r"estimate_state needs.*state_space.*hidden_state"):
        model.estimate_state(SERIES)
    with pytest.raises(l96exp.UserError, match="get_equations needs"):
        model.get_equations()


def test_state_table_has_the_times_units_and_missing_values_of_the_history(model):
    dynamics = types.SimpleNamespace(
        get_variables=lambda: [StateVariable(None, 0)],
        smooth_states=lambda history: StateEstimate(history, np.ones_like(history)),
    )
    history = SERIES.mask(SERIES.index == SERIES.index[5])
    states = dataclasses.replace(model, fitted=types.SimpleNamespace(dynamics=dynamics)).estimate_state(history)
    pd.testing.assert_series_equal(states["level"], history, check_freq=False)
    np.testing.assert_allclose(states["level_std"], model.scale[0])


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
def test_importance_finds_only_the_planted_channels_and_lags(seed):
    table = pd.DataFrame(simulate_ar_process({1: 0.5}, 800, 12, seed), columns=list("abcdefghijkl"))
    noise = np.random.default_rng([seed, 1]).normal(0, 0.2, len(table))
    table["y"] = np.roll(table["a"], 1) + np.roll(table["c"], 20) + noise
    result = l96exp.train(data=table, target="y", model="linear", t_l=30, leads=2, track=False)
    important = result.importance.query("importance > 0")
    assert dict(zip(important["channel"], important["longest_lag"])) == {"a": 1, "c": 20}
    assert len(result.importance) == len(table.columns)
    assert result.figures["importance"].axes


@pytest.mark.slow
def test_run_and_forecast_command_write_the_learned_dynamics():
    values = [0.3]
    for _ in range(799):
        values.append(3.9 * values[-1] * (1 - values[-1]))
    pd.DataFrame({"x": values + np.random.default_rng(0).normal(0, 0.003, len(values))}).to_csv("map.csv", index=False)
    result = l96exp.train(data="map.csv", model="state_space", work_budget=2)
    assert result.metrics["lyapunov_exponent"] == pytest.approx(0.49, rel=0.15)  # of the logistic map at r = 3.9
    assert "Lyapunov exponent of 0." in " ".join(result.notes)

    artifacts = Path(list_runs("train")[0].info.artifact_uri)
    equations = pd.read_csv(artifacts / "tables/equations.csv")
    np.testing.assert_allclose(equations["coefficient"], result.model.get_equations()["coefficient"], rtol=1e-5)
    assert len(pd.read_csv(artifacts / "tables/state.csv")) == len(values)
    assert (artifacts / "tables/sampled_trajectory.csv").exists()
    assert (artifacts / "figures/state.png").exists()

    l96exp.forecast(state_out="state.csv")
    np.testing.assert_allclose(pd.read_csv("state.csv")["x"], result.model.estimate_state("map.csv")["x"])
