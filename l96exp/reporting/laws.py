"""Scaling laws of the recommended window, fitted to log t_l and compared by AICc and leave-one-out error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from statsmodels.regression.linear_model import OLS
from statsmodels.tools.eval_measures import aicc_sigma

from l96exp.arrays import Array

MIN_POINTS = 5  # small-sample AIC is undefined below this
_MIN_AICC_DIFFERENCE = 4.0  # considerably less support (Burnham and Anderson 2002)
_MAX_LEAVE_ONE_OUT_ERROR = 0.35  # in log t_l; a law that is off by a factor above 1.4 is rejected
_RESAMPLE_COUNT = 200  # five bootstrap samples in each tail of a 95% interval
_MIN_VARIANCE = 1e-4  # windows are integers, so a fit within 1% is a rounding coincidence


@dataclass(frozen=True)
class Law:
    """A two-parameter law: `fit(x, log_t_l)` returns (a, b), and `predict((a, b), x)` returns log t_l."""

    formula: str
    fit: Callable[[Array, Array], Array]
    predict: Callable[[Array, Array], Array]
    parameter_count: int = 2


def _clip_and_log(values: Array) -> Array:
    return np.log(np.maximum(values, 1e-9))


def _fit_log_linear(x: Array, y: Array) -> Array:
    intercept, slope = OLS(y, np.column_stack([np.ones_like(x), x])).fit().params
    return np.array([np.exp(intercept), slope])


def _build_nonlinear_law(formula: str, predict: Callable[[Array, Array], Array]) -> Law:
    """Build a law that is fitted by Levenberg–Marquardt, starting from the constant law (b = 0)."""

    def fit(x: Array, y: Array) -> Array:
        return least_squares(lambda p: predict(p, x) - y, [np.exp(y.mean()), 0.0], method="lm").x

    return Law(formula, fit, predict)


LAWS = {
    "constant": Law("a", lambda x, y: np.array([np.exp(y.mean()), np.nan]), lambda p, x: np.log(p[0]) + 0 * x, 1),
    "linear": _build_nonlinear_law("a + b {x}", lambda p, x: _clip_and_log(p[0] + p[1] * x)),
    "exponential": Law("a exp(b {x})", _fit_log_linear, lambda p, x: np.log(p[0]) + p[1] * x),
    "power": Law("a {x}^b", lambda x, y: _fit_log_linear(np.log(x), y), lambda p, x: np.log(p[0]) + p[1] * np.log(x)),
    "saturating": _build_nonlinear_law(
        "a {x} / (b + {x})", lambda p, x: _clip_and_log(p[0] * x) - _clip_and_log(p[1] + x)
    ),
}


def compare_laws(x: Array, windows: Array, name: str = "s") -> pd.DataFrame:
    """Return one row per law, best first: AICc, leave-one-out error, and 95% residual-bootstrap intervals."""
    x, y, rng, rows = np.asarray(x, float), np.log(np.asarray(windows, float)), np.random.default_rng(0), []
    for title, law in LAWS.items():
        fitted = law.predict(best := law.fit(x, y), x)
        residuals = y - fitted
        held_out_errors = [law.predict(law.fit(np.delete(x, i), np.delete(y, i)), x[i]) - y[i] for i in range(len(x))]
        inflated_residuals = residuals * np.sqrt(len(x) / (len(x) - law.parameter_count))
        resampled = [law.fit(x, fitted + rng.choice(inflated_residuals, len(x))) for _ in range(_RESAMPLE_COUNT)]
        low, high = np.quantile(resampled, [0.025, 0.975], axis=0)
        variance = max(np.square(residuals).mean(), _MIN_VARIANCE)
        rows.append(
            {
                "law": title,
                "t_l =": law.formula.format(x=name),
                "AICc": aicc_sigma(variance, len(x), law.parameter_count + 1) * len(x),
                "leave-one-out error": np.sqrt(np.square(held_out_errors).mean()),
                **{"a": best[0], "a low": low[0], "a high": high[0], "b": best[1], "b low": low[1], "b high": high[1]},
            }
        )
    return pd.DataFrame(rows).sort_values("AICc", ignore_index=True)


def select_law(laws: pd.DataFrame | None) -> str | None:
    """Return the law that is best in both criteria by a clear margin and fits adequately, if there is one."""
    if laws is None or laws["leave-one-out error"].min() > _MAX_LEAVE_ONE_OUT_ERROR:
        return None
    plausible = _find_plausible_laws(laws)
    return plausible[0] if len(plausible) == 1 else None


def _find_plausible_laws(laws: pd.DataFrame) -> list[str]:
    aicc_differences, errors = laws["AICc"] - laws["AICc"].iloc[0], laws["leave-one-out error"]
    return laws["law"][(aicc_differences < _MIN_AICC_DIFFERENCE) | (errors == errors.min())].tolist()


def verdict(laws: pd.DataFrame | None) -> str:
    """Return a sentence that names the selected law, or states why there is none."""
    if laws is None:
        return f"These data cannot tell which law holds: that takes {MIN_POINTS} sparsities."
    if law := select_law(laws):
        margin = laws["AICc"].iloc[1] - laws["AICc"].iloc[0]
        return f"The {law} law fits best, ahead by {margin:.1f} in AICc and also in leave-one-out error."
    plausible, errors = _find_plausible_laws(laws), laws["leave-one-out error"]
    rejected = "" if "exponential" in plausible else "; the exponential law fits clearly worse"
    if errors.min() > _MAX_LEAVE_ONE_OUT_ERROR:
        factor = np.exp(errors.min())
        return f"None of the laws describes these points: the best misses a left-out one by a factor of {factor:.1f}."
    return f"These data cannot tell the {', '.join(plausible[:-1])} and {plausible[-1]} laws apart{rejected}."


def laws_of(curve: pd.DataFrame, column: str) -> pd.DataFrame | None:
    """Apply `compare_laws` to a study's curve against `s` or `dimension`. Return None for too few points."""
    if curve[column].nunique() < MIN_POINTS:
        return None
    return compare_laws(curve[column].to_numpy(), curve["recommended_t_l"].to_numpy(), column[0])
