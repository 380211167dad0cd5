"""User-defined models, metrics and external predictions."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import PROJECT, list_runs, load_logged_model, simulate_ar_process
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import SVR

import l96exp
from l96exp.models.adapters.base import adapt_model

SERIES = simulate_ar_process({1: 0.3, 3: 0.6}, 4200)
RIDGE_SOURCE = """
import numpy as np

class Ridge:
    def __init__(self, strength=1.0):
        self.strength = strength

    def fit(self, task):
        past, future = task.examples()
        x = past.reshape(len(past), -1)
        self.weights = np.linalg.solve(x.T @ x + self.strength * np.eye(x.shape[1]), x.T @ future[:, 0])

    def rollout(self, history, steps):
        rows = []
        for _ in range(steps):
            rows.append(history.reshape(len(history), -1) @ self.weights)
            history = np.concatenate([history[:, 1:], rows[-1][:, None]], axis=1)
        return np.stack(rows, axis=1)
"""


def test_class_in_a_file_is_searched_on_workers_resumed_and_served():
    Path("mine.py").write_text(RIDGE_SOURCE)
    request = {"data": SERIES[:1500], "model": "mine.py:Ridge", "t_l_max": 6, "seeds": 2, "strength": "0.5"}
    result = l96exp.search(**request, workers=2)
    assert result.metrics["recommended_t_l"] == 3
    assert list_runs("train")[0].data.params["strength"] == "0.5"
    Path("mine.py").write_text(f"# Now with a comment.\n{RIDGE_SOURCE}")
    assert l96exp.search(**request, workers=1).run_id == result.run_id
    assert "Ridge" in l96exp.report().notes[0]
    Path("mine.py").write_text(RIDGE_SOURCE.replace("self.strength *", "2 * self.strength *"))
    with pytest.raises(l96exp.UserError, match="have changed since"):
        l96exp.search(**request, workers=1)

    Path("mine.py").unlink()
    run_id, history = list_runs("train")[0].info.run_id, pd.DataFrame({"x0": SERIES[:50, 0]})
    with pytest.raises(l96exp.UserError, match=f"To run that copy, set run_id={run_id}"):
        l96exp.evaluate()
    assert l96exp.evaluate(run_id=run_id).metrics["forecast_error"] == result.table["forecast_error"][0]
    np.testing.assert_allclose(load_logged_model(run_id).predict(history), result.model.forecast(history, bands=False))


@pytest.mark.parametrize("regressor", [KNeighborsRegressor(3), SVR()], ids=repr)
def test_regressor_passes_check_model_and_is_not_modified(regressor):
    assert l96exp.check_model(regressor) == []
    assert not hasattr(regressor, "n_features_in_")


def test_regressor_is_tuned_and_logged_without_pickle():
    result = l96exp.search(
        data=SERIES[:1000], model=LinearRegression(), tune="positive:True|False", tune_trials=2, t_l_max=4, workers=1
    )
    assert result.metrics["recommended_t_l"] == 3
    assert not list(Path().rglob("*.pkl"))
    assert load_logged_model(list_runs("train")[0].info.run_id).predict(pd.DataFrame({"x0": [1, 2, 3]})).shape[1] == 1


def test_unserializable_model_still_gets_a_scored_run():
    class Closure:
        def fit(self, task):
            self.rollout = lambda history, steps: 0.5 ** np.arange(1, steps + 1)[:, None] * history[:, -1:]

    result = l96exp.search(
        data=simulate_ar_process({1: 0.5}, 3000), model=Closure(), leads=1, t_l_max=1, trials=1, workers=2
    )
    (run,) = list_runs("train", "FINISHED")
    assert "only pickle could store it" in run.data.tags["mlflow.note.content"]
    assert run.data.metrics["coverage_90"] > 0.8
    assert len(result.model.forecast(np.ones(3), horizon=2)) == 2


@pytest.mark.parametrize(
    ("rollout", "requirement"),
    [
        (lambda history, steps: np.random.default_rng().normal(size=(len(history), steps, 2)), "deterministic"),
        (lambda history, steps: np.full((len(history), steps, 2), history.mean()), "each history independently"),
        (lambda history, steps: np.full((len(history), steps, 2), np.nan), "finite"),
    ],
)
def test_check_model_names_the_violated_requirement(rollout, requirement):
    with pytest.raises(AssertionError, match=requirement):
        l96exp.check_model(type("Broken", (), {"fit": lambda self, task: None, "rollout": staticmethod(rollout)}))


def test_custom_metrics_get_floors_baselines_and_weights():
    def worst_error(truth, forecast):
        return np.abs(truth - forecast).max(axis=(1, 2)).mean()

    def spread_error(truth, rollout):
        return abs(truth.std() - rollout.std())

    result = l96exp.train(
        data=SERIES, model="linear", metric=[worst_error, spread_error], weight_metric=[2, 0], track=False
    )
    metrics, arrays = result.metrics, result.arrays
    leads = result.model.decorrelation_steps
    truth = arrays["truth"][arrays["forecast_starts"][:, None] + np.arange(leads)]
    assert metrics["worst_error"] == pytest.approx(worst_error(truth, arrays["forecasts"][:, :leads]))
    assert metrics["floor_worst_error"] == 0
    assert metrics["persistence_worst_error"] > metrics["ar_worst_error"]
    term = np.log(metrics["worst_error"] / metrics["climatology_worst_error"])
    plain = l96exp.train(data=SERIES, model="linear", track=False).metrics["objective"]
    assert metrics["objective"] == pytest.approx(plain + 2 * term)
    simulated = l96exp.train(
        system="henon", preset="smoke", model="polynomial", metric=spread_error, track=False
    ).metrics
    assert 0 < simulated["floor_spread_error"] < 0.05
    assert "ar_spread_error" in simulated


def test_external_predictions_get_the_same_scores():
    data = {"system": "henon", "steps": 3000, "test_steps": 3000}
    trained = l96exp.train(**data, model="polynomial", track=False)
    assert np.array_equal(l96exp.split(**data)["forecast_starts"], trained.arrays["forecast_starts"])
    np.savez("external.npz", forecasts=trained.arrays["forecasts"], rollout=trained.arrays["rollout"])
    external = l96exp.evaluate(**data, predictions="external.npz").metrics
    assert external == pytest.approx({name: trained.metrics[name] for name in external}, nan_ok=True)
    assert "floor_acf_error" in external

    rows = np.arange(3700, 4100)
    perfect = {"forecast_rows": rows, "forecasts": SERIES[rows[:, None] + np.arange(5), 0]}
    assert l96exp.evaluate(data=SERIES, predictions=perfect, leads=5, track=False).metrics["forecast_error"] == 0
    with pytest.raises(l96exp.UserError, match="must lie in the test split"):
        l96exp.evaluate(data=SERIES, predictions=perfect | {"forecast_rows": rows - 3000}, leads=5, track=False)


@pytest.mark.parametrize(
    "script",
    [pytest.param(path, marks=pytest.mark.slow, id=path.stem) for path in sorted((PROJECT / "examples").glob("*.py"))],
)
def test_example_runs(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert re.search("forecast_error|Recommended t_l", capsys.readouterr().out)


@pytest.mark.slow
def test_notebook_runs():
    script = "import nbclient, nbformat, sys; nbclient.execute(book := nbformat.read(sys.argv[1], 4)); print(book)"
    process = subprocess.run(
        [sys.executable, "-c", script, PROJECT / "examples" / "tour.ipynb"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-2000:]
    assert "image/png" in process.stdout
    assert "<table" in process.stdout


def test_search_resumes_for_a_local_class_and_restarts_for_changed_attributes():
    class Damped:
        def __init__(self, factor=0.5):
            self._factor = factor

        def fit(self, task):
            pass

        def rollout(self, history, steps):
            return history[:, -1:] * self._factor ** np.arange(1, steps + 1)[:, None]

    request = {"data": simulate_ar_process({1: 0.9}, 600), "t_l_max": 2, "seeds": 1, "workers": 1}
    original, resumed, changed = (l96exp.search(**request, model=Damped(factor)) for factor in (0.9, 0.9, 0.3))
    assert resumed.run_id == original.run_id
    assert changed.run_id != original.run_id
    assert resumed.model is not None
    assert original.table["forecast_error"][0] < changed.table["forecast_error"][0]


def test_tuned_search_skips_infeasible_values_and_is_repeatable():
    request = {"data": SERIES[:700], "model": "polynomial", "tune": "degree:1..4", "tune_trials": 6, "trials": 12}
    first, second = (l96exp.search(**request, t_l_max=24, workers=1) for _ in range(2))
    assert first.metrics["recommended_t_l"] == second.metrics["recommended_t_l"]
    assert first.metrics["recommended_t_l"] >= 3


@pytest.mark.parametrize(("row_count", "window"), [(40, 8), (120, 4), (600, 100)])
def test_validation_rows_of_a_class_are_disjoint_from_its_training_rows_in_every_fit(row_count, window):
    fits = []

    class Persistence:
        def fit(self, task):
            fits.append((task.train, task.validation))

        def rollout(self, history, steps):
            return history[:, -1:].repeat(steps, axis=1)

    l96exp.train(data=SERIES[:row_count], model=Persistence, t_l=window, track=False)
    assert len(fits) > 1
    for train, validation in fits:
        assert len(validation) > 0
        assert not np.isin(validation, train).any()


def test_refitted_regressor_keeps_out_of_sample_residuals():
    model = l96exp.train(data=SERIES[:400], model=KNeighborsRegressor(1), t_l=3, track=False).model
    assert model.fitted.residuals.std() > 0.3  # in-sample residuals of one nearest neighbor are zero


def test_class_requires_the_distributions_that_it_imports():
    Path("mine.py").write_text(f"import json, l96exp\nimport yaml\nfrom sklearn import utils\n{RIDGE_SOURCE}")
    assert adapt_model("mine.py:Ridge").get_requirements(None) == ("PyYAML", "scikit-learn")
