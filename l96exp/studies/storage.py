"""The Optuna study of one sparsity, and the header that records the settings under which its trials are comparable.

A study mirrors the fits of a search. A finished trial is immutable, so when the ranking of the fits changes, the study
is archived under another name and rebuilt from them.
"""

import contextlib
import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import optuna

from l96exp.errors import UserError
from l96exp.studies.plateau import WINDOW_PARAMETER
from l96exp.studies.sampler import is_user_enqueued

FORMAT = 2
optuna.logging.set_verbosity(optuna.logging.ERROR)

_HEADER_ATTRIBUTE = "l96exp"
_ARCHIVE_MARK = " (superseded "
_DIGEST_MARK = " in content "  # separates a user's system from the digest of its code
_RANKING_DEPENDENT_ATTRIBUTES = ("answer", "batch", "plan", "earned_trials", "recommended_t_l")
_MAX_LISTED_DIFFERENCES = 8  # bounds the length of an error message
# optuna-dashboard shows these system attributes as a study's note.
_NOTE_VERSION_ATTRIBUTE, _NOTE_ATTRIBUTE = "dashboard:note_ver", "dashboard:note_str:0"


class StudyStorage:
    """Optuna studies in memory. `DatabaseStorage` persists them."""

    def __init__(self, backend: optuna.storages.BaseStorage | None = None) -> None:
        self.backend = backend or optuna.storages.InMemoryStorage()

    def acquire_locks(
        self, names: Iterable[str], on_wait: Callable[[str], None] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Hold the named locks, which give each study one writer. `on_wait` receives the name of a contended one."""
        return contextlib.nullcontext()

    def list_study_names(self) -> list[str]:
        """Return the names of all studies, except the archived ones."""
        return [name for name in optuna.get_all_study_names(self.backend) if _ARCHIVE_MARK not in name]

    def read_attributes(self, name: str) -> dict[str, Any]:
        """Return a study's user attributes, such as `recommended_t_l`. They are empty if it does not exist."""
        return self._load(name).user_attrs if name in self.list_study_names() else {}

    def read_headers(self, search_name: str, identity: Mapping[str, Any] | None = None) -> dict[str, dict[str, Any]]:
        """Return the header of each study of a search that has a fit, by study name.

        Args:
            search_name: The search.
            identity: The current settings, for the conversion of a header of format 1.
        """
        names = (name for name in self.list_study_names() if name.rpartition("/")[0] == search_name)
        headers = {name: _read_header(self._load(name), identity or {}) for name in names}
        return {name: header for name, header in headers.items() if header and header["has_fits"]}

    def require_compatible(self, search_name: str, identity: Mapping[str, Any], versions: Mapping[str, str]) -> None:
        """Check that new fits are comparable with the stored fits of a search.

        Args:
            search_name: The search.
            identity: The settings of the new fits.
            versions: The digest of their code and data, by study name. Other studies are not checked for it.

        Raises:
            UserError: If the settings or a digest differ.
        """
        current = _normalize_json(identity)
        for name, header in self.read_headers(search_name, current).items():
            stored = header["identity"]
            if keys := [key for key in stored | current if stored.get(key) != current.get(key)]:
                changes = "; ".join(
                    f"{key} was {stored.get(key)}, now {current.get(key)}" for key in keys[:_MAX_LISTED_DIFFERENCES]
                )
                raise UserError(
                    f"The study {search_name} has other settings: {changes}. Restore them, or give another study name."
                )
            if versions.get(name, header["source"]) != header["source"]:
                raise UserError(
                    f"The model, the metrics or the parsed data have changed since the fits of the study {search_name}."
                    " To add to them anyway, set on_source_change=continue. To start anew, give a new name as study."
                )

    def open_study(self, name: str, identity: Mapping[str, Any], version: str) -> tuple[optuna.Study, str]:
        """Create or load a study, and write its header. The caller holds its lock.

        Returns:
            The study, and the token that links MLflow runs to it.
        """
        study, archived = self._create(name), self._list_archived_names(name)
        # A kill between archiving a study and creating its successor leaves the header only in the archived study.
        header = _read_header(self._load(archived[-1]) if archived and not study.user_attrs else study, identity)
        if header and not header["has_fits"] and header["identity"] != _normalize_json(identity):
            study, header = self._recreate(study, {}), None
        token = header["token"] if header else uuid.uuid4().hex
        study.set_user_attr("has_fits", bool(header and header["has_fits"]))
        study.set_user_attr(
            _HEADER_ATTRIBUTE, {"format": FORMAT, "token": token, "identity": identity, "source": version}
        )
        return study, token

    def rebuild_if_stale(self, study: optuna.Study, ranking: Mapping[str, Any], allowed_windows: range) -> optuna.Study:
        """Return the study, or an empty successor if it has values of another ranking or a disallowed window."""
        ranking = _normalize_json(ranking)
        trials = [trial for trial in study.trials if WINDOW_PARAMETER in trial.params]
        are_allowed = (trial.params[WINDOW_PARAMETER] in allowed_windows or is_user_enqueued(trial) for trial in trials)
        if trials and (study.user_attrs.get("ranking") != ranking or not all(are_allowed)):
            name, attributes = study.study_name, study.user_attrs
            optuna.copy_study(
                from_study_name=name,
                from_storage=self.backend,
                to_storage=self.backend,
                to_study_name=f"{name}{_ARCHIVE_MARK}{len(self._list_archived_names(name)) + 1})",
            )
            kept = {key: value for key, value in attributes.items() if key not in _RANKING_DEPENDENT_ATTRIBUTES}
            study = self._recreate(study, kept)
        study.set_user_attr("ranking", ranking)
        return study

    def set_note(self, study: optuna.Study, text: str) -> None:
        """Set the attribute `answer`, which optuna-dashboard lists first, and its note unless that was edited."""
        study.set_user_attr("answer", text)
        study_id = self.backend.get_study_id_from_name(study.study_name)
        # The dashboard increments the version with each edit.
        if self.backend.get_study_system_attrs(study_id).get(_NOTE_VERSION_ATTRIBUTE, 0) == 0:
            self.backend.set_study_system_attr(study_id, _NOTE_ATTRIBUTE, text)
            self.backend.set_study_system_attr(study_id, _NOTE_VERSION_ATTRIBUTE, 0)

    def _load(self, name: str) -> optuna.Study:
        return optuna.load_study(study_name=name, storage=self.backend)

    def _create(self, name: str) -> optuna.Study:
        return optuna.create_study(storage=self.backend, study_name=name, direction="minimize", load_if_exists=True)

    def _list_archived_names(self, name: str) -> list[str]:
        return [item for item in optuna.get_all_study_names(self.backend) if item.startswith(name + _ARCHIVE_MARK)]

    def _recreate(self, study: optuna.Study, attributes: Mapping[str, Any]) -> optuna.Study:
        """Replace the study by one that has only `attributes` and the user's unfinished enqueued trials."""
        enqueued = [trial for trial in study.trials if is_user_enqueued(trial) and not trial.state.is_finished()]
        optuna.delete_study(study_name=study.study_name, storage=self.backend)
        successor = self._create(study.study_name)
        for key in sorted(attributes, key=lambda key: key != _HEADER_ATTRIBUTE):
            successor.set_user_attr(key, attributes[key])
        for trial in enqueued:
            successor.enqueue_trial(trial.system_attrs["fixed_params"])
        return successor


def _read_header(study: optuna.Study, identity: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the study's header in the current format, with the key `has_fits` added."""
    if not (header := study.user_attrs.get(_HEADER_ATTRIBUTE)):
        return None
    if header["format"] > FORMAT:
        raise UserError(f"The study {study.study_name} is from a later l96exp. Upgrade l96exp.")
    if header["format"] > 1:
        return header | {"has_fits": study.user_attrs.get("has_fits", False)}
    # Format 1 digested a user's system by its text, comments included, so the current digest replaces that one.
    converted = {
        key: identity[key]
        for key, value in header["identity"].items()
        if _DIGEST_MARK in str(value) and str(identity.get(key)).startswith(value.split(_DIGEST_MARK)[0] + _DIGEST_MARK)
    }
    has_fits = any(trial.value is not None for trial in study.trials)
    return header | {"identity": header["identity"] | converted, "has_fits": has_fits}


def _normalize_json(value: Any) -> Any:
    """Return the value as it reads back from storage, where tuples become lists."""
    return json.loads(json.dumps(value))
