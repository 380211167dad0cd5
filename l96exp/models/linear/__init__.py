"""`linear`: direct multi-step ridge regression, for long windows, seasonality, trends and many channels.

Each lead has its own regression on the window, so errors do not accumulate from step to step.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from l96exp.arrays import Array
from l96exp.models.base import Model, Task, TrainingCallback, WindowRange, unpack

if TYPE_CHECKING:
    from l96exp.models.linear.ensemble import LinearEnsemble

# Heuristics that bound the lags searched without t_l.
_MIN_DEFAULT_WINDOW, _WINDOW_DECORRELATION_TIMES, _WINDOW_PERIODS = 512, 6, 3


class Linear(Model):
    """An ensemble of ridge regressions of all leads on the window, selected by cross-validation."""

    name = "linear"
    version = 2
    accepts_exogenous = True

    def get_window_range(self, task: Task) -> WindowRange:
        """Default to the longest window, since the fit selects its own lags within it."""
        seasonal_window = _WINDOW_PERIODS * max(task.cycles, default=0)
        window = max(_MIN_DEFAULT_WINDOW, _WINDOW_DECORRELATION_TIMES * task.decorrelation_steps, seasonal_window)
        return WindowRange(window, 1, window)

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> LinearEnsemble:
        """As `Model.fit`. The result does not depend on `seed`."""
        from l96exp.models.linear.fitting import fit_ensemble

        return fit_ensemble(task, monitor)

    def refit(self, fitted: LinearEnsemble, task: Task, seed: int, monitor: TrainingCallback) -> LinearEnsemble:
        """As `Model.refit`. A long series keeps the hyperparameters of `fitted`."""
        from l96exp.models.linear.fitting import refit_ensemble

        return refit_ensemble(fitted, task)

    def load(self, state: Mapping[str, Array], version: int) -> LinearEnsemble:
        from l96exp.models.linear.ensemble import LinearEnsemble

        return unpack(LinearEnsemble, state)


MODEL = Linear
