"""`auto`: a combination of learned models and baselines, weighted by backtests for each range of leads."""

from collections.abc import Mapping
from typing import Any

from pydantic import create_model

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset
from l96exp.models.auto.ensemble import WeightedEnsemble
from l96exp.models.base import Diagnostics, Model, Task, TrainingCallback, WindowRange
from l96exp.models.delay_net import DelayNet
from l96exp.models.kernel import Kernel
from l96exp.models.linear import Linear
from l96exp.models.polynomial import Polynomial
from l96exp.models.state_space import StateSpace

_fields: dict[str, Any] = {name: (field.annotation, field) for name, field in DelayNet.model_fields.items()}
_WithNetworkParameters: Any = create_model("WithNetworkParameters", __base__=Model, **_fields)


class Auto(_WithNetworkParameters):
    """A combination of `linear`, `kernel`, exponential smoothing and the baselines. Large data add more models.

    It takes the parameters of `delay_net`. Setting one that `kernel` does not have makes `delay_net` a candidate.
    """

    name = "auto"
    version = 4
    accepts_exogenous = True

    def get_window_range(self, task: Task) -> WindowRange:
        longest = max(model.get_window_range(task).longest for model in (Kernel(), Linear()))
        return WindowRange(longest, 1, longest)

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> WeightedEnsemble:
        from l96exp.models.auto.selection import fit_ensemble  # imports SciPy

        return fit_ensemble(self.get_parameters(), task, seed, monitor)

    def refit(self, fitted: WeightedEnsemble, task: Task, seed: int, monitor: TrainingCallback) -> WeightedEnsemble:
        from l96exp.models.auto.selection import refit_ensemble  # imports SciPy

        return refit_ensemble(fitted, self.get_parameters(), task, seed, monitor)

    def diagnose(
        self, fitted: WeightedEnsemble, dataset: Dataset, window: int, mean: Array, scale: Array
    ) -> Diagnostics:
        info = fitted.get_fit_info()
        statement = f"auto chose {info['chosen']}."
        if info["runner_up"] != "none":
            ratio = f"{info['runner_up_error_ratio']:.3g} times the backtest error of the first"
            statement += f" The best other candidate, {info['runner_up']}, has {ratio}."
        return Diagnostics({"choice": statement})

    def get_requirements(self, fitted: WeightedEnsemble) -> tuple[str, ...]:
        fits = [(candidate.model, candidate.fitted) for candidate in fitted.candidates]
        return tuple(name for model, fit in fits if model is not None for name in model.get_requirements(fit))

    def get_results_version(self) -> str:
        return ".".join(str(model.version) for model in (self, Kernel, Linear, Polynomial, DelayNet, StateSpace))

    def save(self, fitted: WeightedEnsemble) -> dict[str, Array]:
        return fitted.to_state()

    def load(self, state: Mapping[str, Array], version: int) -> WeightedEnsemble:
        return WeightedEnsemble.from_state(state)


MODEL = Auto
