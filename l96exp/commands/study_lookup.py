"""The lookup of a stored search for `train` with `t_l=best`. Importing this module imports Optuna."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

from l96exp.config.command_parameters import LISTS, Search, Train
from l96exp.errors import UserError
from l96exp.experiments.config import ExperimentConfig
from l96exp.studies.database import DatabaseStorage
from l96exp.studies.names import build_study_identity, format_default_search_name, format_search_name, format_study_name

_MAX_LISTED_STUDIES = 10  # bounds the length of an error message


def load_recommended_window(request: Train, config: ExperimentConfig, directory: Path) -> tuple[int, dict[str, Any]]:
    """Return the window and the tuned parameters that the matching search recommends.

    That is the search named by `study`, or else the one with the same settings, with this seed or the default seed.
    `directory` holds the default storage.

    Raises:
        UserError: If no matching search recommends a window.
    """
    if request.study is None:
        identity = build_study_identity(config)
        names = [format_default_search_name(config, item) for item in (identity, identity | {"seed": 0, "draw": 0})]
    else:
        listable = [name for name in LISTS[Search] if name != "s"]
        subsets = (itertools.combinations(listable, count) for count in range(len(listable) + 1))
        names = [format_search_name(request.study, config, subset) for subset in itertools.chain(*subsets)]
    with contextlib.closing(DatabaseStorage(request.storage, directory)) as storage:
        for name in names:
            attributes = storage.read_attributes(format_study_name(name, request.s))
            if window := attributes.get("recommended_t_l"):
                return window, attributes.get("ranking", {}).get("tuned", {})
        available = [
            name for name in storage.list_study_names() if storage.read_attributes(name).get("recommended_t_l")
        ]
    search = f"the study {request.study}" if request.study else "a search with these settings"
    listing = ", ".join(name.replace("/s=", " at s=") for name in available[-_MAX_LISTED_STUDIES:]) or "none"
    raise UserError(
        f"t_l=best needs a finished search at s={request.s} that recommends a window, and {search} has none. "
        f"Run search with the same parameters first, or set study. Studies with a recommendation: {listing}."
    )
