"""The adapter for a scikit-learn regressor, which predicts the next row and is applied recursively."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import NotStorableError
from l96exp.models.adapters.base import Adapter, roll_out_guarded
from l96exp.models.base import Task, TrainingCallback

_TRUSTED_TYPE_PREFIXES = ("sklearn.", "numpy.dtype")  # in addition to the types that skops trusts by default
_MAX_RESIDUAL_COUNT = 500  # bounds the size of the stored model


@dataclass(frozen=True)
class RegressorFit:
    """A fitted regressor. Sampled rollouts bootstrap its one-step validation `residuals`, (rows, channels)."""

    regressor: Any
    residuals: Array

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """See `FittedModel.rollout`."""
        noise = None if rng is None else self.residuals[rng.integers(len(self.residuals), size=(len(history), steps))]
        return roll_out_guarded(
            lambda window: self.regressor.predict(window.reshape(len(window), -1)), history, steps, noise
        )


class RegressorAdapter(Adapter):
    """The features are the flattened window, oldest row first."""

    name = "own_regressor"
    requirements = ("scikit-learn", "skops")

    @classmethod
    def accepts_object(cls, wrapped: Any) -> bool:
        return all(hasattr(wrapped, method) for method in ("fit", "predict", "get_params"))

    def get_default_parameters(self) -> dict[str, Any]:
        return self._create_regressor().get_params()

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> RegressorFit:
        regressor = self._fit_regressor(task, seed)
        inputs, targets = (array[:_MAX_RESIDUAL_COUNT] for array in task.sample_validation_windows(1))
        residuals = targets[:, 0] - RegressorFit(regressor, np.empty(0)).rollout(inputs, 1)[:, 0]
        return RegressorFit(regressor, np.nan_to_num(residuals - np.nanmean(residuals, axis=0)))

    def refit(self, fitted: RegressorFit, task: Task, seed: int, monitor: TrainingCallback) -> RegressorFit:
        """Keep the first fit's residuals, since new ones would be in-sample."""
        return RegressorFit(self._fit_regressor(task, seed), fitted.residuals)

    def save(self, fitted: RegressorFit) -> dict[str, Array]:
        """Store the regressor with skops, which needs no pickle."""
        import skops.io

        try:
            content = skops.io.dumps(fitted.regressor)
        except Exception as error:  # skops propagates the exceptions of the objects that it serializes
            raise NotStorableError(f"skops cannot store {self.label}: {error}") from None
        for name in skops.io.get_untrusted_types(data=content):
            if not name.startswith(_TRUSTED_TYPE_PREFIXES):
                raise NotStorableError(f"{self.label} holds {name}, which is not a scikit-learn type")
        return {"regressor": np.frombuffer(content, np.uint8), "residuals": fitted.residuals}

    def load(self, state: Mapping[str, Array], version: int) -> RegressorFit:
        import skops.io

        content = state["regressor"].tobytes()
        type_names = skops.io.get_untrusted_types(data=content)
        trusted = [name for name in type_names if name.startswith(_TRUSTED_TYPE_PREFIXES)]
        return RegressorFit(skops.io.loads(content, trusted=trusted), state["residuals"])

    def _create_regressor(self) -> Any:
        from sklearn.base import clone

        return self.wrapped() if inspect.isclass(self.wrapped) else clone(self.wrapped)

    def _fit_regressor(self, task: Task, seed: int) -> Any:
        from sklearn.multioutput import MultiOutputRegressor
        from sklearn.utils import get_tags

        regressor = self._create_regressor().set_params(**self.overrides)
        parameters = regressor.get_params()
        regressor.set_params(
            **{name: seed for name in parameters if name.endswith("random_state") and parameters[name] is None}
        )
        inputs, targets = task.examples(seed=seed)
        targets = targets[:, 0] if targets.shape[2] > 1 else targets[:, 0, 0]
        if targets.ndim > 1 and not get_tags(regressor).target_tags.multi_output:
            regressor = MultiOutputRegressor(regressor)
        regressor.fit(inputs.reshape(len(inputs), -1), targets)
        return regressor


MODEL = RegressorAdapter
