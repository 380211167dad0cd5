"""The names of searches and studies. Users resume a search by its name, so these must never change."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from l96exp.experiments.config import ExperimentConfig, compute_json_digest

_MAX_SOURCE_NAME_LENGTH = 60


def build_study_identity(
    experiment: ExperimentConfig, tune: str | None = None, lead: int | None = None
) -> dict[str, Any]:
    """Return the settings that all fits of a search share, at every sparsity."""
    identity = {name: value for name, value in experiment.get_identity().items() if name != "s"}
    return identity | {name: value for name, value in {"tune": tune, "lead": lead}.items() if value}


def format_default_search_name(experiment: ExperimentConfig, identity: Mapping[str, Any]) -> str:
    """Return a name such as `delay_net-lorenz96-90b4742d`, which ends in the digest of `identity`."""
    source_name = experiment.source.name[:_MAX_SOURCE_NAME_LENGTH]
    return _sanitize_name(f"{experiment.model.label}-{source_name}-{compute_json_digest(identity)}")


def format_search_name(family: str, experiment: ExperimentConfig, varied_parameters: Iterable[str]) -> str:
    """Return the user's name with a suffix for each parameter that varies within it, such as `mine.noise=0.1`."""
    values = experiment.get_identity()
    return _sanitize_name(family + "".join(f".{name}={values.get(name)}" for name in varied_parameters))


def format_study_name(search_name: str, s: int) -> str:
    """Return the name of the Optuna study for one sparsity of a search."""
    return f"{search_name}/s={s}"


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w.=+-]", "_", name)
