"""`lstm`: a recurrent network that filters a history and forecasts from its state.

The modern recipe trains an LSTM whose sites exchange state (`cell.py`). `recipe=thesis` is the published network and
training of Wang (2023), which mostly loses to a linear autoregression.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.models.base import FittedModel, LossAxes, Model, Task, TrainingCallback, WindowRange, unpack
from l96exp.models.common.default_windows import estimate_window_range, get_default_max_window, get_window_for_sparsity
from l96exp.models.common.parameters import Examples, TrainSteps, Width
from l96exp.models.lstm.budget import TrainingConfig, build_training_config
from l96exp.models.lstm.fitted import LstmFit

_MAX_UNROLLED_STEPS = 500  # bounds the size of the thesis recipe's graph
_THESIS_DEFAULTS = {"examples": 5000, "width": 200, "epochs": 2000, "batch_size": 32, "loss_steps": 5}
_THESIS_WINDOWS = (5, 5, 11, 19, 34, 47, 60, 60)  # for s = 1 to 8; the thesis found none for 7 and 8
_MODERN_WINDOWS = (30, 100, 150, 150, 150, 150, 150, 150)  # on the plateau of valid time: docs/models/lstm.md
_SEARCH_RANGE_FACTOR = 2  # the modern recipe gains from windows up to this multiple of the other models' range
_MODERN_ONLY = ("budget", "train_steps")
_SIZES = ("width", "epochs", "examples", "batch_size", "train_steps")


class Lstm(Model):
    """An LSTM. The recipe and the data determine the parameters that are left out."""

    name = "lstm"
    version = 5
    requirements = ("tensorflow",)

    recipe: Literal["modern", "thesis"] = Field("modern", description="How to train; `preset=thesis` sets `thesis`")
    budget: float | None = Field(
        None, ge=1e-3, le=1e4, description="Multiplies the training cost, by more examples and more width (default: 1)"
    )
    examples: Examples = None
    width: Width = None
    epochs: int | None = Field(None, ge=1, le=10**6, description="Epoch limit (default: 16; the thesis's, 2,000)")
    train_steps: TrainSteps = None
    minutes: float | None = Field(None, gt=0, description="Stop after training for this long")
    batch_size: int | None = Field(
        None, ge=1, le=65_536, description="Examples in a batch (default: grows with the training; the thesis's, 32)"
    )
    loss_steps: int | None = Field(
        None, ge=1, le=100, description="Fed-back steps in the loss of the thesis's recipe (default: 5)"
    )

    @property
    def loss_axes(self) -> Mapping[str, LossAxes]:  # type: ignore[override]
        """The axes of this recipe's loss curves."""
        if self.recipe == "thesis":
            return {"": LossAxes("epoch", "loss")}
        return {"": LossAxes("epoch", "free-run RMSE (standard deviations)", is_logarithmic=True)}

    @property
    def fit_ignores_window(self) -> bool:
        return self.recipe == "modern"

    @property
    def has_window_curve(self) -> bool:
        return self.fit_ignores_window

    @property
    def unscaled_on(self) -> tuple[str, ...]:
        """The thresholds of the thesis's stopping rule are in raw units."""
        return ("lorenz96",) if self.recipe == "thesis" else ()

    @property
    def stopping_parameters(self) -> tuple[str, ...]:
        """The modern recipe's learning rate schedule depends on `epochs`."""
        return ("epochs", "minutes") if self.recipe == "thesis" else ("minutes",)

    def get_identity(self) -> dict[str, Any]:
        """Return the identity in the form that the names of stored studies were computed from."""
        identity = {
            name: value
            for name, value in super().get_identity().items()
            if value is not None or name not in _MODERN_ONLY
        }
        if self.recipe == "thesis":
            del identity["recipe"]
            identity |= {
                name: identity[name] or _THESIS_DEFAULTS[name] for name in ("epochs", "batch_size", "loss_steps")
            }
        return identity

    @classmethod
    def extract_parameters(cls, identity: Mapping[str, Any]) -> dict[str, Any]:
        return {"recipe": "thesis"} | super().extract_parameters(identity)

    def get_results_version(self) -> int:
        return 2 if self.recipe == "thesis" else self.version

    def resolve_parameters(self, task: Task) -> dict[str, Any]:
        parameters = self.get_parameters()
        if self.recipe == "thesis":
            return parameters | {name: parameters[name] or default for name, default in _THESIS_DEFAULTS.items()}
        config = self._build_config(task)
        return parameters | {"budget": self.budget or 1.0} | {name: getattr(config, name) for name in _SIZES}

    def get_window_range(self, task: Task) -> WindowRange:
        if not task.ring:
            return estimate_window_range(task)
        is_thesis = self.recipe == "thesis"
        longest = get_default_max_window(task) * (1 if is_thesis else _SEARCH_RANGE_FACTOR)
        default = get_window_for_sparsity(_THESIS_WINDOWS if is_thesis else _MODERN_WINDOWS, task)
        return WindowRange(min(default, longest), 1, longest)

    def require_suitable(self, task: Task) -> None:
        if self.recipe == "modern" and self.loss_steps:
            raise UserError(f"loss_steps={self.loss_steps} is part of the thesis's recipe. Add recipe=thesis.")
        if self.recipe == "thesis":
            if self.budget:
                raise UserError(f"budget={self.budget} is part of the modern recipe. With recipe=thesis, set epochs.")
            if task.window > (longest := _MAX_UNROLLED_STEPS - self.resolve_parameters(task)["loss_steps"]):
                raise UserError(f"recipe=thesis takes t_l of at most {longest}; got {task.window}. Lower t_l.")

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> FittedModel:
        self.require_suitable(task)
        if self.recipe == "modern":
            from l96exp.models.lstm.training import ModernTrainer  # imports Keras

            return ModernTrainer(task, seed, self._build_config(task), self.minutes).run(monitor)
        from l96exp.models.lstm.thesis_training import ThesisTrainer  # imports TensorFlow

        parameters = self.resolve_parameters(task)
        sizes = {name: parameters[name] for name in _THESIS_DEFAULTS}
        return ThesisTrainer(task, seed, minutes=self.minutes, **sizes).run(monitor)

    def refit(self, fitted: Any, task: Task, seed: int, monitor: TrainingCallback) -> FittedModel:
        """Train for as many epochs as the first fit took to reach the one that it kept."""
        changes = {"epochs": fitted.kept_epoch}
        if self.recipe == "modern":
            config = self._build_config(task)
            changes |= {"examples": config.examples, "batch_size": config.batch_size}
        return self.replace_parameters(changes).fit(task, seed, monitor)

    def get_requirements(self, fitted: Any) -> tuple[str, ...]:
        return () if isinstance(fitted, LstmFit) else self.requirements

    def export_artifacts(self, fitted: Any, directory: Path, steps: int) -> None:
        """Write a network of the modern recipe as `lstm.keras`, which forecasts `steps` samples, and its summary."""
        if isinstance(fitted, LstmFit):
            model, lines = fitted.build_keras_model(steps), list[str]()
            model.save(directory / "lstm.keras")
            model.summary(line_length=76, print_fn=lambda text, **_: lines.append(text))
            (directory / "lstm_summary.txt").write_text("\n".join(lines), encoding="utf-8")

    def load(self, state: Mapping[str, Array], version: int) -> FittedModel:
        if "site_types" in state:
            return unpack(LstmFit, state)
        from l96exp.models.lstm.thesis_network import ThesisFit  # both import TensorFlow
        from l96exp.models.lstm.version3 import Version3Fit

        return unpack(Version3Fit if "is_direct" in state else ThesisFit, state)

    def _build_config(self, task: Task) -> TrainingConfig:
        return build_training_config(task, budget=self.budget, **{name: getattr(self, name) for name in _SIZES})


MODEL = Lstm
