"""`kernel`: kernel ridge regression on delay vectors, for nonlinear series.

By Takens' theorem, a vector of lagged values can substitute for the state of a deterministic system. The model
regresses the next rows on that vector.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from l96exp.arrays import Array
from l96exp.models.base import LossAxes, Model, Task, TrainingCallback, WindowRange, unpack
from l96exp.models.common.parameters import Examples, Reach

if TYPE_CHECKING:
    from l96exp.models.kernel.ensemble import KernelEnsemble

_MIN_DEFAULT_WINDOW, _WINDOW_DECORRELATION_TIMES = 200, 6  # heuristics that bound the lags searched without t_l


class Kernel(Model):
    """Kernel ridge regression on delay vectors. Cross-validation selects the lags, the kernel and the ridge."""

    name = "kernel"
    version = 3
    accepts_exogenous = True
    loss_axes = {"": LossAxes("stage of successive halving", "cross-validation error (standard deviations)", True)}

    examples: Examples = None
    reach: Reach = None

    def get_window_range(self, task: Task) -> WindowRange:
        """Default to the longest window, since the fit selects its own lags within it."""
        window = max(_MIN_DEFAULT_WINDOW, _WINDOW_DECORRELATION_TIMES * task.decorrelation_steps)
        return WindowRange(window, 1, window)

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> KernelEnsemble:
        from l96exp.models.kernel.fitting import fit_ensemble

        return fit_ensemble(task, self.examples, self.reach, seed, monitor)

    def refit(self, fitted: KernelEnsemble, task: Task, seed: int, monitor: TrainingCallback) -> KernelEnsemble:
        """As `Model.refit`, warm-started from the best hyperparameters of `fitted`."""
        from l96exp.models.kernel.fitting import refit_ensemble

        return refit_ensemble(fitted, task, self.examples, self.reach, seed)

    def load(self, state: Mapping[str, Array], version: int) -> KernelEnsemble:
        from l96exp.models.kernel.ensemble import KernelEnsemble

        return unpack(KernelEnsemble, state)


MODEL = Kernel
