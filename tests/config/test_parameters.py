"""Parameter parsing, presets and generated files."""

import inspect
import subprocess
import sys

import pytest
from conftest import PROJECT
from hypothesis import given
from hypothesis import strategies as st

import l96exp
from l96exp.config.codegen import GENERATORS
from l96exp.config.command_parameters import COMMANDS, Search, Train, get_parameter_fields
from l96exp.config.parsing import parse_parameter_grid, parse_parameters
from l96exp.errors import UserError
from l96exp.forecaster import Forecaster


@pytest.mark.parametrize("path", GENERATORS)
def test_generated_files_are_current(path):
    assert (PROJECT / path).read_text("utf-8") == GENERATORS[path](), "run: python -m l96exp.config.codegen"


def test_every_command_has_an_entry_point():
    assert {path.stem for path in (PROJECT / "entrypoints").glob("*.py")} == COMMANDS.keys()


def test_explicit_parameter_overrides_the_preset():
    parameters = parse_parameters(Train, {"preset": "thesis", "model": "polynomial"})
    assert (parameters.model, parameters.protocol) == ("polynomial", "thesis")


def test_lists_expand_to_every_combination():
    grid = parse_parameter_grid(Search, {"s": "1-3,8", "pattern": "strided,block"})
    assert [(case.pattern, case.s) for case in grid] == [(p, s) for p in ("strided", "block") for s in (1, 2, 3, 8)]
    assert [case.pattern for case in parse_parameter_grid(Search, {"pattern": "0,3,7"})] == ["0,3,7"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"s": 0}, "s must be greater than or equal to 1; got '0'"),
        ({"t_l": 0}, "t_l must be a whole number from 1"),
        ({"modle": "lstm"}, "Did you mean model"),
        ({"data": "a.csv", "dt": 0.1}, "dt=0.1 cannot go with data"),
        ({"width": 1}, "width must be greater than or equal to 2"),
        ({"data": "a.csv", "data_seed": 3}, "data_seed=3 cannot go with data"),
        ({"track": False, "study": "a"}, "study=a cannot go with track=False"),
        ({"weight_metric": 2}, "no effect without metric"),
        ({"noise": "nan"}, "noise must be a finite number"),
    ],
)
def test_invalid_parameter_error_states_rule_and_value(given, message):
    with pytest.raises(UserError, match=message):
        parse_parameters(Train, given)


def test_signature_and_docstring_list_the_parameters():
    assert {"data", "t_l", "width", "track"} < inspect.signature(l96exp.train).parameters.keys()
    assert "Sparsity: one variable" in l96exp.search.__doc__


def test_password_is_rejected_and_not_echoed():
    with pytest.raises(UserError, match="PGPASSWORD") as error:
        parse_parameters(Train, {"storage": "postgresql://me:hunter2@127.0.0.1/db"})
    assert "hunter2" not in str(error.value)


@given(
    st.sampled_from(sorted(get_parameter_fields(Search).keys() - {"model", "data", "metric"})),
    st.text("0123456789-,.e ²x", max_size=8) | st.floats() | st.integers(),
)
def test_arbitrary_value_parses_or_raises_user_error(name, value):
    try:
        assert parse_parameter_grid(Search, {name: value})
    except UserError as error:
        assert name in str(error) or "combinations" in str(error)


@pytest.mark.parametrize(("arguments", "expected"), [(["train", "--s", "0"], "2"), (["train", "--help"], "0")])
def test_help_and_validation_import_no_slow_library(arguments, expected):
    script = f"import sys; from l96exp.cli import run_cli; print(run_cli({arguments}), *sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    status, *modules = output.splitlines()[-1].split()
    assert status == expected
    assert not {"mlflow", "tensorflow", "numba", "pandas", "optuna"} & set(modules)


def test_public_functions_and_methods_have_signatures():
    public = [getattr(l96exp, name) for name in l96exp.__all__] + [Forecaster]
    functions = [item for item in public if inspect.isfunction(item)]
    for public_class in filter(inspect.isclass, public):
        functions += [method for name, method in inspect.getmembers(public_class, inspect.isfunction) if name[0] != "_"]
    signatures = {function.__qualname__: inspect.signature(function) for function in functions}
    assert "horizon" in signatures["Forecaster.forecast"].parameters
