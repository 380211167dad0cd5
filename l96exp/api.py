"""The entry points as functions. Each takes the parameters of docs/parameters.md as keywords."""

from __future__ import annotations  # `inspect.signature` would otherwise evaluate names that are imported lazily

import gc
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from threadpoolctl import threadpool_limits

from l96exp.arrays import Array
from l96exp.commands.result import Result
from l96exp.config import keywords
from l96exp.config.command_parameters import FUNCTIONS, LISTS, get_parameter_fields
from l96exp.config.parsing import parse_parameter_grid, parse_parameters

if TYPE_CHECKING:
    from l96exp.studies.sweep import StudyResult

# With the default of 5 ms, a NumPy thread waits that long after each call for a thread that is importing.
_SWITCH_INTERVAL_SECONDS = 2e-4
_GC_THRESHOLD = 100_000  # allocations; the imports create millions of long-lived objects


def _add_parameter_signature[Function: Callable[..., Any]](function: Function) -> Function:
    """Expose the command's parameters to `help()` and to completion in notebooks. Editors read `keywords`."""
    fields = get_parameter_fields(FUNCTIONS[function.__name__])
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default) for name, field in fields.items()
    ]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    descriptions = "".join(f"\n{name}\n    {field.description}" for name, field in fields.items())
    function.__doc__ = f"{function.__doc__}\n\nParameters\n----------{descriptions}"
    return function


@_add_parameter_signature
def generate_data(**parameters: Unpack[keywords.GenerateData]) -> Result:
    """Simulate a system and log the data set. Pass the result's `run_id` to `train` as `data_run`."""
    return run("generate_data", parameters)


@_add_parameter_signature
def train(**parameters: Unpack[keywords.Train]) -> Result:
    """Fit a forecaster and score it on test data. It is the result's `model`, and logged at `runs:/<run_id>/model`."""
    return run("train", parameters)


@_add_parameter_signature
def evaluate(**parameters: Unpack[keywords.Evaluate]) -> Result:
    """Score a logged model on its own or other test data, or score `predictions` that were made elsewhere."""
    return run("evaluate", parameters)


@_add_parameter_signature
def search(**parameters: Unpack[keywords.Search]) -> Result:
    """Find the window for each sparsity, resuming earlier work. The result's `table` has a row for each."""
    return run("search", parameters)


@_add_parameter_signature
def report(**parameters: Unpack[keywords.Report]) -> Result:
    """Write curves, tables and one HTML page from the store. The result's `table` is the curve."""
    return run("report", parameters)


@_add_parameter_signature
def limit(**parameters: Unpack[keywords.Limit]) -> Result:
    """Compute the optimal filter's valid time for each window. The result's `table` has a row for each case."""
    return run("limit", parameters)


@_add_parameter_signature
def bursts(**parameters: Unpack[keywords.Bursts]) -> Result:
    """Test the law of why short windows learn better. The result's `table` holds the exponents."""
    return run("bursts", parameters)


@_add_parameter_signature
def forecast(**parameters: Unpack[keywords.Forecast]) -> Result:
    """Continue a series with a logged model. The result's `table` is the forecast."""
    return run("forecast", parameters)


@_add_parameter_signature
def split(**parameters: Unpack[keywords.Split]) -> dict[str, Array]:
    """The data's parts as arrays, for training a model elsewhere. `evaluate` scores its `predictions`."""
    return run("split", parameters)


def load_studies(study: str | None = None) -> list[StudyResult]:
    """Load every study in the tracking store.

    Args:
        study: The name of the study to list first (default: the most recently updated).

    Returns:
        The studies, each with its `sweeps` and its `curve()`.

    Raises:
        UserError: The store has no such study.
    """
    from l96exp.tracking.queries import read_studies
    from l96exp.tracking.store import Store

    return read_studies(Store(), study)


def run(name: str, parameters: Mapping[str, Any]) -> Any:
    """Run the command `name`. Parameters are validated before the slow imports."""
    parameter_type = FUNCTIONS[name]
    request = (
        parse_parameter_grid(parameter_type, parameters)
        if parameter_type in LISTS
        else parse_parameters(parameter_type, parameters)
    )
    thresholds, switch_interval = gc.get_threshold(), sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.set_threshold(_GC_THRESHOLD)
    try:
        command = importlib.import_module(f"l96exp.commands.{name}")
        with threadpool_limits(1):  # l96exp runs its own threads, and BLAS sums must be reproducible
            return command.run(request)
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(switch_interval)
