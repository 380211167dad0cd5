"""The base class of parameter groups."""

import ast
import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from l96exp.errors import UserError

MAX_SEED = 2**31 - 1


class ParameterGroup(BaseModel):
    """An immutable, validated set of parameters. Its fields generate the CLI options and the reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def validate_parameters(cls, explicit_parameters: Mapping[str, Any]) -> Self:
        """Build the group from `explicit_parameters`, or raise a `UserError` with the rule, the value and the fix."""
        require_known(explicit_parameters, cls.model_fields)
        try:
            return cls(**explicit_parameters)
        except ValidationError as error:
            detail = error.errors()[0]
            name = str(detail["loc"][0])
            rule = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
            raise UserError(
                f"{name} {rule[0].lower()}{rule[1:]}; got {str(explicit_parameters.get(name))[:80]!r}. "
                f"Change it or leave it out. ({name}: {cls.model_fields[name].description}.)"
            ) from None

    def extract_group[Group: ParameterGroup](self, group: type[Group]) -> Group:
        """Return the parameters of one base group as an instance of that group."""
        return group.model_validate(self.get_values(group))

    def get_values(self, *groups: type[ParameterGroup]) -> dict[str, Any]:
        """Return the values of the fields of `groups`, by name."""
        return {name: getattr(self, name) for group in groups for name in group.model_fields}


def parse_literal(text: Any) -> Any:
    """Parse a string as a Python literal. Other strings are stripped, and other types returned unchanged."""
    try:
        return ast.literal_eval(text.strip()) if isinstance(text, str) else text
    except ValueError, SyntaxError:
        return text.strip()


def require_known(explicit_parameters: Iterable[str], known: Iterable[str]) -> None:
    """Raise `UserError` for a name that is not in `known`, suggesting the closest match."""
    names = list(known)
    for name in explicit_parameters:
        if name not in names:
            suggestions = difflib.get_close_matches(name.lower(), names, n=1)
            hint = f"Did you mean {suggestions[0]}?" if suggestions else f"It takes: {', '.join(names)}."
            raise UserError(f"This command has no parameter {name!r}. {hint}")
