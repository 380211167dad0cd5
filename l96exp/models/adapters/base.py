"""The base class of the adapters for user-defined models, and the choice of an adapter."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import Field

from l96exp import user_code
from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.function_digest import compute_function_digest, is_from_library
from l96exp.models import ADAPTERS, get_model_class
from l96exp.models.base import Model
from l96exp.models.common.rollout import roll_out
from l96exp.models.task import VALIDATION_FRACTION, Task
from l96exp.parameters.base import parse_literal

_DIVERGENCE_THRESHOLD = 1e6  # standard deviations; keeps the inputs of a user's model far from float32 overflow


def adapt_model(model: Any) -> Model:
    """Wrap a user-defined model in the adapter that accepts it.

    Args:
        model: An import path such as `file.py:Name`, a class, an instance, or a function that builds a Keras model.

    Raises:
        UserError: The import fails, or no adapter accepts the object.
    """
    wrapped = user_code.import_object(model) if isinstance(model, str) else model
    if isinstance(wrapped, Model):
        return wrapped
    import_path = model if isinstance(model, str) else _find_import_path(wrapped)
    for adapter_class in map(get_model_class, ADAPTERS):
        assert issubclass(adapter_class, Adapter)
        if adapter_class.accepts_object(wrapped):
            title = re.sub(r"\W", "", getattr(wrapped, "__name__", type(wrapped).__name__))
            source = user_code.read_source(import_path) if import_path else b""
            return adapter_class(wrapped=wrapped, title=title, reference=import_path, source=source)
    raise UserError(
        "A user-defined model must have `fit` and `rollout`, be a scikit-learn regressor, or be a function that "
        f"builds a Keras model; got {repr(wrapped)[:80]}. See docs/own-model.md."
    )


class Adapter(Model):
    """A user's object as a `Model`. Its parameters are the arguments of the object's constructor.

    Attributes:
        title: The display name. Stored under this key.
        reference: The import path of the object, if it has one. Stored under this key.
        wrapped: The user's class, instance or function.
        source: The content of the file that defines it.
        overrides: The parameter values that replace the object's own.
    """

    title: str = ""
    reference: str | None = None
    wrapped: Any = Field(None, exclude=True)
    source: bytes = Field(b"", exclude=True)
    overrides: dict[str, Any] = Field({}, exclude=True)

    @classmethod
    def accepts_object(cls, wrapped: Any) -> bool:
        """Return whether this adapter can wrap the object."""
        raise NotImplementedError

    def get_default_parameters(self) -> dict[str, Any]:
        """Return the object's parameters before `overrides` apply."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        return self.title

    def get_parameters(self) -> dict[str, Any]:
        return {name: _to_json_value(value) for name, value in (self.get_default_parameters() | self.overrides).items()}

    def replace_parameters(self, changes: Mapping[str, Any]) -> Self:
        parsed = {name: parse_literal(value) for name, value in changes.items()}
        return self.model_copy(update={"overrides": self.overrides | parsed})

    def get_identity(self) -> dict[str, Any]:
        return {f"model.{name}": value for name, value in self.get_parameters().items()} | {"model": self.label}

    def get_results_version(self) -> int | str:
        """Return a digest of the user's code that ignores comments and formatting."""
        if self.source:
            return user_code.compute_code_digest(self.source)
        return compute_function_digest(_collect_definitions(self.wrapped))


def get_keyword_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the default values of the parameters of a function or class."""
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def call_with_accepted_keywords(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call `function` with `arguments` and those of `keywords` that its signature accepts."""
    parameters = inspect.signature(function).parameters
    accepts_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(
        *arguments, **{name: value for name, value in keywords.items() if accepts_all or name in parameters}
    )


def roll_out_guarded(
    predict: Callable[[Array], Array], history: Array, steps: int, noise: Array | None = None
) -> Array:
    """Run `roll_out` without passing a diverged window to `predict`. Such a trajectory continues as NaN.

    Args:
        predict: Maps windows (batch, window, channels) to the next row or rows.
        history: (origins, window, channels).
        steps: The number of rows to forecast.
        noise: Added to each prediction of one row, (origins, steps, channels).
    """

    def predict_block(window: Array, step: int) -> Array:
        origin_count, _, channel_count = window.shape
        if not (is_bounded := (np.abs(window) < _DIVERGENCE_THRESHOLD).all(axis=(1, 2))).any():
            return np.full((origin_count, steps, channel_count), np.nan)
        prediction = np.asarray(predict(window[is_bounded])).reshape(is_bounded.sum(), -1, channel_count)
        block = np.full((origin_count, *prediction.shape[1:]), np.nan)
        block[is_bounded] = prediction
        return block if noise is None else block + noise[:, step : step + 1]

    return roll_out(predict_block, history, steps)


def split_for_refit(task: Task) -> Task:
    """Split the training rows of a refit, which include the old validation rows, into two disjoint segments.

    The earliest rows become the validation rows. If they would be too few, the latest do.
    """
    if (held_out := task.hold_out_earliest_rows()) is not task:
        return replace(held_out, training_segment=held_out.training_segment.slice_rows(task.window))
    rows = task.training_segment
    end = len(rows) - max(int(VALIDATION_FRACTION * len(rows)), task.leads + 1)
    validation = rows.slice_rows(end, context=task.window)
    return replace(task, training_segment=rows.slice_rows(0, end), validation_segment=validation)


def _to_json_value(value: Any) -> Any:
    """Convert a parameter value to a JSON scalar that is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and np.isfinite(value)):
        return value
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _find_import_path(wrapped: Any) -> str | None:
    """Return `module:Name` for a top-level definition, and None for one in a script, a notebook or a function."""
    definition = wrapped if inspect.isclass(wrapped) or inspect.isfunction(wrapped) else type(wrapped)
    module, name = inspect.getmodule(definition), definition.__qualname__
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not definition:
        return None
    return f"{module.__name__}:{name}"


def _collect_definitions(wrapped: Any) -> list[Any]:
    """Return a function itself, or the methods and constants of a class and of its user-defined base classes."""
    if inspect.isfunction(wrapped):
        return [wrapped]
    return [
        (name, value)
        for base in (wrapped if inspect.isclass(wrapped) else type(wrapped)).__mro__
        if not is_from_library(base)
        for name, value in sorted(vars(base).items())
        if inspect.isfunction(value) or (isinstance(value, int | float | str | tuple) and not name.startswith("__"))
    ]
