"""The suffix that distinguishes runs with otherwise equal names."""

from l96exp.config.command_parameters import MODEL_PARAMETERS, PRESETS
from l96exp.parameters.base import ParameterGroup

_ALREADY_IN_NAME = {"model", "data", "system", "s", "t_l", "seed", "run_id", "predictions"}
_WITHOUT_EFFECT_ON_SCORES = {"track", "study", "storage", "export"}
_MAX_PARAMETERS, _MAX_VALUE_LENGTH = 4, 20  # these bound the length of a name


def format_run_name_suffix(request: ParameterGroup) -> str:
    """Return the other parameters that the user has set, such as ` noise=0.01 width=64`."""
    values = {name: getattr(request, name) for name in request.model_fields_set} | getattr(
        request, MODEL_PARAMETERS, {}
    )
    preset = PRESETS[values.get("preset", "default")]
    items = [
        f" {name}={str(value)[:_MAX_VALUE_LENGTH]}"
        for name, value in sorted(values.items())
        if isinstance(value, str | int | float)
        and name not in _ALREADY_IN_NAME | _WITHOUT_EFFECT_ON_SCORES
        and value != preset.get(name)
    ]
    return "".join(items[:_MAX_PARAMETERS])
