"""Usage: python -m benchmarks.state_space DATA_DIRECTORY [TASK ...]

`state_space` with its default parameters, through the public interface. A TASK is a key of `TASKS` (default: all).
DATA_DIRECTORY holds `noisy_systems.npz` and `taylor.csv`. The peers' figures need `nolds` and `pysindy` installed.
"""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.integrate import odeint

import l96exp
from benchmarks.harness import print_table
from l96exp.arrays import Array
from l96exp.forecaster import Forecaster
from l96exp.models.dynamics import compute_invariants, get_dynamics

type Rows = Iterator[dict[str, object]]

TRAINING_ROWS, HORIZON, VALID_ERROR = 6000, 600, 0.5
ORIGINS = np.arange(7000, 14_321, 120)
LORENZ_TERMS = {"x: x": -10, "x: y": 10, "y: x": 28, "y: y": -1, "y: x*z": -1, "z: z": -8 / 3, "z: x*y": 1}


def compute_lorenz_tendency(state: Array, _: float) -> tuple[float, ...]:
    """Lorenz (1963)."""
    x, y, z = state
    return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z


def compute_rossler_tendency(state: Array, _: float) -> tuple[float, ...]:
    """Rössler (1976)."""
    x, y, z = state
    return -y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)


def compute_food_chain_tendency(state: Array, _: float) -> tuple[float, ...]:
    """Hastings and Powell (1991)."""
    x, y, z = state
    grazing, predation = 5 * x * y / (1 + 3 * x), 0.1 * y * z / (1 + 2 * y)
    return x * (1 - x) - grazing, grazing - predation - 0.4 * y, predation - 0.01 * z


# The equations, the sampling interval, an initial state, and the true exponent and dimension. The food chain's are
# from Benettin's method and the mean divergence over a million time units; the others are the accepted values.
SYSTEMS = {
    "Lorenz 63": (compute_lorenz_tendency, 0.04, (1, 1, 20), 0.906, 2.062),
    "Rössler": (compute_rossler_tendency, 0.3, (1, 1, 0), 0.0714, 2.013),
    "food chain": (compute_food_chain_tendency, 1.5, (0.8, 0.2, 9), 0.0068, 2.015),
}


def simulate_system(name: str, noise: float) -> pd.DataFrame:
    """Return `TRAINING_ROWS` rows with a time column, and noise of `noise` standard deviations on each variable."""
    tendency, step, initial_state = SYSTEMS[name][:3]
    times = step * np.arange(-1000, TRAINING_ROWS)
    values = odeint(tendency, initial_state, times, rtol=1e-10, atol=1e-10)[times >= 0]
    values += noise * values.std(axis=0) * np.random.default_rng(0).normal(size=values.shape)
    return pd.DataFrame(values, columns=list("xyz")).assign(time=times[times >= 0])


def train_model(data: object, model: str = "state_space") -> Forecaster:
    """Return the forecaster of a default run."""
    forecaster = l96exp.train(data=data, model=model, track=False).model
    assert forecaster is not None
    return forecaster


def measure_valid_steps(directory: Path, model: str = "state_space") -> Rows:
    """The mean number of leads before a forecast from noisy rows is more than `VALID_ERROR` from the clean row."""
    systems = np.load(directory / "noisy_systems.npz")
    for name in (key.removesuffix("_noisy") for key in systems if key.endswith("_noisy")):
        noisy, clean, start_time = systems[f"{name}_noisy"], systems[f"{name}_clean"], time.process_time()
        forecaster = train_model(noisy[:TRAINING_ROWS], model)
        seconds = time.process_time() - start_time
        forecasts = [forecaster.forecast(noisy[:origin], HORIZON, bands=False).to_numpy()[:, 0] for origin in ORIGINS]
        is_valid = np.abs(forecasts - clean[ORIGINS[:, None] + np.arange(HORIZON)]) <= VALID_ERROR
        counts, info = is_valid.cumprod(axis=1).sum(axis=1), forecaster.get_fit_info()
        yield {
            "system": name,
            "valid steps": counts.mean(),
            "standard error": counts.std() / np.sqrt(len(counts)),
            "processor seconds": seconds,
        } | {key: info.get(key) for key in ("state_dimension", "polynomial_degree", "ridge_functions")}


def measure_equations(_: Path) -> Rows:
    """All variables of Lorenz 63 at 2% noise. PySINDy gets a threshold that suits the true coefficients."""
    table = simulate_system("Lorenz 63", 0.02)
    equations = train_model(table).get_equations()
    estimates = {"state_space": dict(zip(equations.variable + ": " + equations.term, equations.coefficient))}
    if importlib.util.find_spec("pysindy"):
        pysindy = importlib.import_module("pysindy")
        smoothed = pysindy.SmoothedFiniteDifference(smoother_kws={"window_length": 7, "polyorder": 5}, order=4)
        for label, method in {"PySINDy, default": None, "PySINDy, smoothed": smoothed}.items():
            peer = pysindy.SINDy(pysindy.STLSQ(threshold=0.5), differentiation_method=method)
            peer.fit(table[list("xyz")].to_numpy(), t=SYSTEMS["Lorenz 63"][1], feature_names=list("xyz"))
            terms = [f"{variable}: {term.replace(' ', '*')}" for variable in "xyz" for term in peer.get_feature_names()]
            estimates[label] = {term: value for term, value in zip(terms, peer.coefficients().ravel()) if value}
    for method, values in estimates.items():
        error = max(abs(values.get(term, 0) / expected - 1) for term, expected in LORENZ_TERMS.items())
        yield {"method": method, "terms": len(values), "largest error of a true term (%)": 100 * error}


def measure_invariants(_: Path) -> Rows:
    """The exponent and the dimension from the first variable at 3% noise, beside nolds with its defaults."""
    for name, (_tendency, step, _state, exponent, dimension) in SYSTEMS.items():
        table = simulate_system(name, 0.03)[["time", "x"]]
        row: dict[str, object] = {"system": name, "true exponent": exponent, "true dimension": dimension}
        row |= describe_invariants(train_model(table), step)
        if importlib.util.find_spec("nolds"):
            nolds = importlib.import_module("nolds")
            row["nolds.lyap_r"] = nolds.lyap_r(table.x.to_numpy(), fit="poly") / step
            row["nolds.lyap_e"] = nolds.lyap_e(table.x.to_numpy()).max() / step
        yield row


def measure_stochastic_series(directory: Path) -> Rows:
    """Series that have no attractor, for which there should be no invariants."""
    noise = np.random.default_rng(0).normal(size=3000)
    for name, data in {"noise": noise, "walk": noise.cumsum(), "demand": str(directory / "taylor.csv")}.items():
        yield {"series": name, "invariants": describe_invariants(train_model(data), 1.0) or "none"}


def describe_invariants(forecaster: Forecaster, time_step: float) -> dict[str, str]:
    """Return each invariant with its interval."""
    dynamics = get_dynamics(forecaster.fitted)
    invariants = compute_invariants(dynamics, time_step) if dynamics else None
    estimates = invariants._asdict() if invariants else {}
    return {name: "{:.4g} [{:.4g}, {:.4g}]".format(*estimate) for name, estimate in estimates.items()}


TASKS: dict[str, Callable[[Path], Rows]] = {
    "valid_steps": measure_valid_steps,
    "auto": lambda directory: measure_valid_steps(directory, "auto"),
    "equations": measure_equations,
    "invariants": measure_invariants,
    "stochastic": measure_stochastic_series,
}

if __name__ == "__main__":
    for task in sys.argv[2:] or TASKS:
        print_table(list(TASKS[task](Path(sys.argv[1]))))
