"""statsforecast's MSTL: each channel's seasonal cycles are continued, and exponential smoothing forecasts the rest."""

import numpy as np
import optuna
from statsforecast.models import MSTL, AutoETS

from benchmarks.peers.tuning import Rollout
from l96exp import Task
from l96exp.arrays import Array

FIRST_TRIALS = [{"cycles": cycles, "trend": trend} for cycles in ("all", "shortest") for trend in ("ZZN", "ANN")]
MAX_TRIALS, VALIDATION_ORIGINS = len(FIRST_TRIALS), 12


def fit(trial: optuna.Trial, task: Task, budget_seconds: float) -> Rollout:
    """It learns from each history afresh. The trend model is chosen automatically (ZZN), or is a level (ANN)."""
    cycles = list(task.cycles[: 1 if trial.suggest_categorical("cycles", ["all", "shortest"]) == "shortest" else None])
    jump = max(1, cycles[0] // 10)  # smooth every few rows and interpolate, as R's `stl` does
    trend = AutoETS(model=trial.suggest_categorical("trend", ["ZZN", "ANN"]))
    model = MSTL(cycles, trend, {"trend_jump": jump, "low_pass_jump": jump})

    def rollout(history: Array, steps: int) -> Array:
        return np.apply_along_axis(lambda series: model.forecast(series.copy(), steps)["mean"], 1, history)

    return rollout
