"""The adapter for a user-defined class with `fit(task)` and `rollout(history, steps)`."""

import ast
import copy
import importlib.metadata
import inspect
import json
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from l96exp import user_code
from l96exp.arrays import Array
from l96exp.errors import NotStorableError, UserError
from l96exp.function_digest import compute_function_digest
from l96exp.models.adapters.base import Adapter, call_with_accepted_keywords, get_keyword_defaults, split_for_refit
from l96exp.models.base import Task, TrainingCallback

_ROLLOUT_LOCK = threading.RLock()  # scoring is multithreaded, and a user's `rollout` may keep state on `self`


@dataclass(frozen=True)
class CustomFit:
    """A user's fitted object, with its output validated.

    Attributes:
        inner: The object.
        uses_validation: Whether its `fit` read the validation rows.
    """

    inner: Any
    uses_validation: bool = True

    def rollout(self, history: Array, steps: int, rng: np.random.Generator | None = None) -> Array:
        """See `FittedModel.rollout`. The user's method need not accept `rng`."""
        with _ROLLOUT_LOCK:
            forecast = np.array(call_with_accepted_keywords(self.inner.rollout, history.copy(), steps, rng=rng), float)
        if forecast.shape != (expected := (len(history), steps, history.shape[2])):
            raise UserError(
                f"{type(self.inner).__name__}.rollout must return (starts, steps, channels), here {expected}; "
                f"got {forecast.shape}."
            )
        return forecast

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the result of the object's `get_fit_info`, if it has that method."""
        return dict(getattr(self.inner, "get_fit_info", dict)())


class _MonitoredTask(Task):
    """A task that records whether its validation rows were read."""

    was_validation_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "validation_segment":
            object.__setattr__(self, "was_validation_read", True)
        return super().__getattribute__(name)


class CustomClassAdapter(Adapter):
    """Wraps a class or an instance. Its `fit` may return `self`, None, or another object that has `rollout`."""

    name = "own_class"

    @classmethod
    def accepts_object(cls, wrapped: Any) -> bool:
        return hasattr(wrapped, "fit") and (hasattr(wrapped, "rollout") or not hasattr(wrapped, "predict"))

    def get_default_parameters(self) -> dict[str, Any]:
        if inspect.isclass(self.wrapped):
            return get_keyword_defaults(self.wrapped)
        names = inspect.signature(type(self.wrapped)).parameters
        return {name: getattr(self.wrapped, name) for name in names if hasattr(self.wrapped, name)}

    def get_identity(self) -> dict[str, Any]:
        """Include all attributes of an instance, since it may keep its constructor's arguments under other names."""
        if inspect.isclass(self.wrapped):
            return super().get_identity()
        digest = compute_function_digest(getattr(self.wrapped, "__dict__", {}))
        return super().get_identity() | {"model.attributes": digest}

    def fit(self, task: Task, seed: int, monitor: TrainingCallback) -> CustomFit:
        model, monitored = self._create_instance(), _MonitoredTask(**vars(task))
        fitted = call_with_accepted_keywords(model.fit, monitored, seed=seed, monitor=monitor)
        if not hasattr(fitted := model if fitted is None else fitted, "rollout"):
            raise UserError(f"{self.label}.fit must return an object with `rollout`; got a {type(fitted).__name__}.")
        return CustomFit(fitted, monitored.was_validation_read)

    def refit(self, fitted: CustomFit, task: Task, seed: int, monitor: TrainingCallback) -> CustomFit:
        """Hold out new validation rows if the first fit read any. Otherwise train on all rows."""
        if fitted.uses_validation:
            return self.fit(split_for_refit(task), seed, monitor)
        return self.fit(replace(task, validation_segment=task.validation_segment.slice_rows(0, 0)), seed, monitor)

    def get_requirements(self, fitted: CustomFit) -> tuple[str, ...]:
        """Return the installed distributions that the class's file imports or belongs to."""
        location = user_code.split_import_path(self.reference or "")[0]
        modules = [] if location.endswith(".py") else [location]
        for node in ast.walk(ast.parse(self.source)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.append(node.module or "")
        packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"l96exp", "numpy"}
        distributions = importlib.metadata.packages_distributions() if packages else {}
        return tuple(sorted({name for package in packages for name in distributions.get(package, ())}))

    def save(self, fitted: CustomFit) -> dict[str, Array]:
        """Store the source of the class's file and the attributes of the fitted object."""
        if not self.reference or not self.source:
            raise NotStorableError(f"{self.label} is not defined in a module. Give it as file.py:{self.label}")
        arrays: dict[str, Array] = {}
        layout = _encode_value(fitted.inner, arrays, getattr(self.wrapped, "__module__", ""))
        code = {"reference": np.array(self.reference), "source": np.frombuffer(self.source, np.uint8)}
        return arrays | code | {"layout": np.array(json.dumps(layout))}

    def load(self, state: Mapping[str, Array], version: int) -> CustomFit:
        return CustomFit(_decode_value(json.loads(str(state["layout"])), state))

    def _create_instance(self) -> Any:
        if inspect.isclass(self.wrapped):
            try:
                inspect.signature(self.wrapped).bind(**self.overrides)
            except TypeError as error:
                raise UserError(f"Failed to construct {self.label}: {error}. Give each argument a default.") from None
            return self.wrapped(**self.overrides)
        if not self.overrides:
            return copy.deepcopy(self.wrapped)
        if missing := get_keyword_defaults(type(self.wrapped)).keys() - self.get_default_parameters().keys():
            raise UserError(
                f"Cannot copy this {self.label} with other parameters: it has no attribute {min(missing)}. "
                "Store each argument under its own name, or pass the class instead of an instance."
            )
        return type(self.wrapped)(**self.get_default_parameters() | self.overrides)


def _encode_value(value: Any, arrays: dict[str, Array], module: str) -> Any:
    """Convert `value` to JSON, moving its arrays to `arrays`. Instances must be of classes defined in `module`."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        arrays[key := f"array{len(arrays)}"] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": key}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encode_value(item, arrays, module) for item in value]}
    if type(value) is dict:
        return {"dict": _encode_value(list(value.items()), arrays, module)}
    if type(value).__module__ == module and hasattr(value, "__dict__") and "<" not in type(value).__qualname__:
        return {"object": [type(value).__qualname__, _encode_value(vars(value), arrays, module)]}
    raise NotStorableError(
        f"The fit holds a {type(value).__name__}. Use only arrays, numbers, strings, lists and dicts"
    )


def _decode_value(layout: Any, state: Mapping[str, Array]) -> Any:
    match layout:
        case {"array": key}:
            return state[key]
        case {"scalar": key}:
            return state[key][()]
        case {"list": items}:
            return [_decode_value(item, state) for item in items]
        case {"tuple": items}:
            return tuple(_decode_value(item, state) for item in items)
        case {"dict": items}:
            return dict(_decode_value(items, state))
        case {"object": [name, attributes]}:
            instance: Any = object.__new__(_import_class(name, str(state["reference"]), state["source"].tobytes()))
            vars(instance).update(_decode_value(attributes, state))
            return instance
    return layout


def _import_class(name: str, import_path: str, source: bytes) -> type:
    """Import from the original file if it is unchanged, since it may import sibling files; else from `source`."""
    if user_code.read_source(import_path) == source:
        return user_code.import_object(f"{user_code.split_import_path(import_path)[0]}:{name}")
    return user_code.import_object_from_source(source, name)


MODEL = CustomClassAdapter
