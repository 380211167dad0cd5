"""A peer as a user-defined model that tunes itself on validation data within a time budget.

A peer is a module in this package with `fit(trial, task, budget_seconds)`, which draws its hyperparameters from an
Optuna trial and returns a `Rollout`, and with `FIRST_TRIALS`, the hyperparameters to try first. It may also set
`MAX_TRIALS` and `VALIDATION_ORIGINS`.
"""

import importlib
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna

from l96exp import Task
from l96exp.arrays import Array
from l96exp.models.base import compute_forecast_errors
from l96exp.valid_time import count_valid_steps

type Rollout = Callable[[Array, int], Array]  # as `FittedModel.rollout`
type Loss = Callable[[Rollout, Task, int], float]  # the last argument is the number of starts

_rollout_lock = threading.Lock()  # `train` scores on several threads, and some peers keep state in a rollout
optuna.logging.set_verbosity(optuna.logging.ERROR)


def import_peer(peer: str) -> Any:
    """Import a peer's module, and with it its library."""
    return importlib.import_module(f"benchmarks.peers.{peer}")


def compute_validation_errors(rollout: Rollout, task: Task, origin_count: int, steps: int) -> Array:
    """Return the forecast errors on validation data, (origins, steps)."""
    history, truth = (windows[:origin_count] for windows in task.sample_validation_windows(steps))
    return compute_forecast_errors(rollout(history, steps), truth)


def compute_log_error(rollout: Rollout, task: Task, origin_count: int) -> float:
    """Return the mean over leads of the log error, which weights all leads equally however fast errors grow."""
    return float(np.log(compute_validation_errors(rollout, task, origin_count, task.leads).mean(axis=0) + 1e-12).mean())


def compute_valid_time_loss(rollout: Rollout, task: Task, origin_count: int) -> float:
    """Return minus the valid steps, with the mean error as tie-break. The horizon grows while most are censored."""
    steps = max(2 * task.decorrelation_steps, 5 * task.leads // 2)
    while True:
        errors = compute_validation_errors(rollout, task, origin_count, steps)
        if (valid := count_valid_steps(errors).mean()) < 0.7 * steps or steps > 20 * task.leads:
            return float(np.minimum(errors, 1).mean() - valid)
        steps *= 3


@dataclass
class TunedPeer:
    """A peer with `budget_seconds` of processor time for tuning. Once `chosen` is set, it fits only those values."""

    peer: str
    budget_seconds: float
    loss: Loss = compute_log_error
    chosen: dict[str, Any] | None = None
    best_trial: int = 0  # its number, which seeds the fit
    trials: int = 0
    tuning_seconds: float = 0.0

    def fit(self, task: Task) -> None:
        """Tune and keep the best fit. The trial that exceeds the budget is completed."""
        peer, start_time = import_peer(self.peer), time.process_time()
        if self.chosen is not None or getattr(peer, "MAX_TRIALS", None) == 0:
            self.chosen = self.chosen or {}
            self._rollout = peer.fit(optuna.trial.FixedTrial(self.chosen, self.best_trial), task, self.budget_seconds)
            return
        study, best_loss = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=0)), np.inf
        for parameters in peer.FIRST_TRIALS:
            study.enqueue_trial(parameters)
        while self.chosen is None or (
            self.tuning_seconds < self.budget_seconds and self.trials < getattr(peer, "MAX_TRIALS", np.inf)
        ):
            trial, loss = study.ask(), np.nan
            try:
                rollout = peer.fit(trial, task, self.budget_seconds)
                loss = self.loss(rollout, task, getattr(peer, "VALIDATION_ORIGINS", 20))
            except np.linalg.LinAlgError:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                study.tell(trial, loss)
            if loss < best_loss:
                best_loss, self._rollout, self.chosen, self.best_trial = loss, rollout, trial.params, trial.number
            self.trials, self.tuning_seconds = self.trials + 1, time.process_time() - start_time

    def rollout(self, history: Array, steps: int) -> Array:
        """As `FittedModel.rollout`."""
        with _rollout_lock:
            return self._rollout(history, steps)

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the cost of tuning and the selected hyperparameters."""
        return {"trials": self.trials, "tuning_seconds": self.tuning_seconds, "chosen": json.dumps(self.chosen)}
