"""The model interface: immutable parameters with `fit`, which returns a fitted model that continues histories."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset
from l96exp.errors import UserError
from l96exp.models.task import Task
from l96exp.packing import pack, unpack
from l96exp.parameters.base import ParameterGroup

__all__ = [
    "FittedModel",
    "Model",
    "Task",
    "TrainingCallback",
    "WindowRange",
    "compute_forecast_errors",
    "pack",
    "unpack",
]

type Curves = dict[str, list[tuple[int, float]]]  # (step, value) pairs by loss name

FAILED_ERROR = 3.0  # the score of a non-finite forecast; an independent true trajectory scores sqrt(2)
_MAX_ERROR = 100.0  # standard deviations; keeps one diverged forecast from overflowing a mean
# Margins beyond the training range and beyond a drifted history, as fractions of the range. They bound extrapolation.
_FEEDBACK_MARGIN, _DRIFT_MARGIN = 0.1, 0.25


class FittedModel(Protocol):
    """A fitted model. Only `rollout` is required; these attributes are optional:

    - `get_fit_info()`: a dict of selected hyperparameters and estimates, which is logged.
    - `window`: the number of rows that it reads, if that is below `task.window`.
    - `includes_baselines`: its forecast already reverts to a baseline at long leads, so it gets no shrinkage.
    - `spread_tracks_error`: the spread of its samples predicts its error, so prediction intervals scale with it.
    - `posterior_steps`: for this many steps its samples are posterior draws, whose spread sets the interval widths.
    - `dynamics`: the equations that it has learned; see `models.dynamics`.

    If the task has exogenous channels, `rollout` also receives the keyword `future`: their standardized values at the
    rows of the forecast, (origins, steps, inputs). Its output for those channels is ignored.
    """

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """Continue each history.

        Args:
            history: Standardized values, (origins, window, channels).
            steps: The number of steps to forecast.
            rng: If given, a stochastic model samples one trajectory in place of its point forecast.

        Returns:
            (origins, steps, channels), with NaN where there is no forecast.
        """


class WindowRange(NamedTuple):
    """The default window of `train` and the initial range of `search`, in rows."""

    default: int
    shortest: int
    longest: int


class LossAxes(NamedTuple):
    """The axis labels and the scale of a loss curve."""

    step: str = "step"
    loss: str = "loss"
    is_logarithmic: bool = False


class Traces(NamedTuple):
    """Variables that a model reconstructed at the start of the test split, for a figure."""

    title: str
    names: list[str]
    estimate: Array  # (rows, variables)
    truth: Array | None


class Diagnostics(NamedTuple):
    """Model-specific output beyond the scores: sentences and traces, each by name."""

    statements: Mapping[str, str] = {}
    traces: Mapping[str, Traces] = {}


class Checkpoint(Protocol):
    """Storage for the state of an unfinished training run."""

    def load(self) -> dict[str, Array] | None:
        """Return the saved state, if there is one."""

    def save(self, state: dict[str, Array]) -> None:
        """Replace the saved state."""


@dataclass
class TrainingCallback:
    """Records the loss curves during training, and forwards each point to `listener`."""

    listener: Callable[[str, int, int, dict[str, float]], None] | None = None
    checkpoint: Checkpoint | None = None
    curves: Curves = field(default_factory=dict)

    def report(self, stage: str, step: int, total: int, **losses: float) -> None:
        """Record `losses` after `step` of the `total` steps of `stage`."""
        for name, value in losses.items():
            self.curves.setdefault(name, []).append((step, float(value)))
        if self.listener:
            self.listener(stage, step, total, losses)


class Model(ParameterGroup):
    """A forecasting method, whose fields are its parameters. A subclass must define `name`, `fit` and `load`.

    A study holds the fits of one `get_identity()`, and stops if `get_results_version()` changes.
    """

    name: ClassVar[str]  # also the name of its module
    version: ClassVar[int] = 1  # incremented when results change, so that a study does not mix incomparable fits
    requirements: ClassVar[tuple[str, ...]] = ()  # additional packages for serving
    assumption: ClassVar[str] = ""  # displayed with every result
    accepts_exogenous: ClassVar[bool] = False  # whether its fit's `rollout` takes `future`
    loss_axes: ClassVar[Mapping[str, LossAxes]] = {}  # by the prefix of `train_loss` and `val_loss`

    @property
    def label(self) -> str:
        """The display name."""
        return self.name

    @property
    def fit_ignores_window(self) -> bool:
        """Whether one fit serves every window, so that a search fits each seed only once."""
        return False

    @property
    def has_window_curve(self) -> bool:
        """Whether a run measures valid time against the window. That needs `fit_ignores_window` and cheap forecasts."""
        return False

    @property
    def unscaled_on(self) -> tuple[str, ...]:
        """The systems whose data the model receives without standardization."""
        return ()

    @property
    def stopping_parameters(self) -> tuple[str, ...]:
        """The parameters that may change when training resumes from a checkpoint."""
        return ()

    def get_parameters(self) -> dict[str, Any]:
        """Return every parameter with its value. None stands for a default that depends on the data."""
        return self.model_dump()

    def replace_parameters(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with `changes` applied."""
        return self.validate_parameters(self.get_parameters() | dict(changes))

    def get_identity(self) -> dict[str, Any]:
        """Return the values that distinguish this model's fits from another's."""
        return {"model": self.label} | self.get_parameters()

    @classmethod
    def extract_parameters(cls, identity: Mapping[str, Any]) -> dict[str, Any]:
        """Return this model's parameters from the identity of an experiment."""
        return {name: value for name, value in identity.items() if name in cls.model_fields}

    def get_results_version(self) -> int | str:
        """Return `version`, or for user code a digest: a value that changes whenever the fits would."""
        return self.version

    def resolve_parameters(self, task: Task) -> dict[str, Any]:
        """Return the value that each parameter takes on `task`, as it is logged."""
        return self.get_parameters()

    def require_suitable(self, task: Task) -> None:
        """Raise `UserError` before fitting if the model or one of its parameters does not apply to `task`."""
        if task.ring is None and (reach := getattr(self, "reach", None)) is not None:
            raise UserError(
                f"reach={reach} counts neighbours on a ring, and these data are not from a ring. Leave it out."
            )

    def get_window_range(self, task: Task) -> WindowRange | None:
        """Return the default window and the search range, or None to have them estimated from the data.

        `task.window` is the longest window that the data allow.
        """
        return None

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> Any:
        """Fit the model to the training rows, and select hyperparameters on the validation rows.

        Args:
            task: The standardized data, the window and the leads.
            seed: The seed of all random choices.
            monitor: Receives the loss curves, and holds any checkpoint.

        Returns:
            A `FittedModel`.
        """
        raise NotImplementedError

    def refit(self, fitted: Any, task: Task, seed: int, monitor: TrainingCallback) -> Any:
        """Fit again on more training rows, which now include the validation rows of `fitted`."""
        return self.fit(task, seed, monitor)

    def diagnose(self, fitted: Any, dataset: Dataset, window: int, mean: Array, scale: Array) -> Diagnostics:
        """Return model-specific findings. `mean` and `scale`, (channels,), undo the standardization."""
        return Diagnostics()

    def get_requirements(self, fitted: Any) -> tuple[str, ...]:
        """Return the additional packages needed to serve `fitted`."""
        return self.requirements

    def export_artifacts(self, fitted: Any, directory: Path, steps: int) -> None:
        """Write additional files that describe `fitted`, such as a Keras model that forecasts `steps` rows."""

    def save(self, fitted: Any) -> dict[str, Array]:
        """Serialize `fitted` to named arrays."""
        return pack(fitted)

    def load(self, state: Mapping[str, Array], version: int) -> Any:
        """Rebuild a fit from the arrays that `save` produced at `version`."""
        raise NotImplementedError


def roll_out_standardized(
    fitted: Any,
    history: Array,
    steps: int,
    rng: np.random.Generator | None,
    future: Array | None,
    exogenous: tuple[int, ...],
    mean: Array,
    scale: Array,
) -> Array:
    """Call `FittedModel.rollout` with `history` and `future` in the data's units, and return its result in them.

    `mean` and `scale` have shape (channels,) or (origins, 1, channels). The `exogenous` channels get `future`.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        if not exogenous:
            return mean + scale * fitted.rollout((history - mean) / scale, steps, rng)
        assert future is not None, "A model with exogenous channels needs their future values."
        inputs = (future[:, :steps] - mean[..., exogenous]) / scale[..., exogenous]
        forecast = mean + scale * fitted.rollout((history - mean) / scale, steps, rng, future=inputs)
    forecast[..., exogenous] = future[:, :steps]
    return forecast


def compute_forecast_errors(forecast: Array, truth: Array, scale: Array | float = 1.0) -> Array:
    """Return the RMSE over channels, divided by `scale`: (origins, steps, channels) to (origins, steps).

    Missing truth is skipped. A step with no observed channel gets its lead's mean, so averages are unchanged.
    """
    is_observed = ~np.isnan(truth)
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.sqrt(
            np.square((forecast - truth) / scale).sum(axis=-1, where=is_observed) / is_observed.sum(axis=-1)
        )
    errors = np.where(np.isfinite(errors), np.minimum(errors, _MAX_ERROR), FAILED_ERROR)
    if (is_scored := is_observed.any(axis=-1)).all():
        return errors
    return np.where(is_scored, errors, errors.sum(axis=0, where=is_scored) / np.maximum(is_scored.sum(axis=0), 1))


def compute_feedback_bounds(train: Array, shared: bool) -> Array:
    """Return the (2, channels) range to which fed-back output is clipped: that of `train`, with a margin.

    With `shared`, as on a ring, all channels get the same range.
    """
    low, high = np.fmin.reduce(train), np.fmax.reduce(train)
    if shared:
        low, high = np.full_like(low, low.min()), np.full_like(high, high.max())
    return np.array([low - _FEEDBACK_MARGIN * (high - low), high + _FEEDBACK_MARGIN * (high - low)])


def widen_feedback_bounds(history: Array, bounds: Array) -> tuple[Array, Array]:
    """Return the lower and upper bounds per origin, (origins, channels), widened where a history lies outside them."""
    margin = _DRIFT_MARGIN * (bounds[1] - bounds[0])
    history_min, history_max = history.min(axis=1), history.max(axis=1)
    is_below, is_above = history_min < bounds[0] - 1e-9, history_max > bounds[1] + 1e-9
    return np.where(is_below, history_min - margin, bounds[0]), np.where(is_above, history_max + margin, bounds[1])
