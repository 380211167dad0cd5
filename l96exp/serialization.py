"""Serialization of a forecaster as an NPZ archive of plain arrays. Nothing is pickled."""

import contextlib
import io
import json
import typing
import zipfile
from collections.abc import Iterator, Mapping

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import UserError
from l96exp.forecaster import Forecaster
from l96exp.migrations import migrate_archive
from l96exp.models import ADAPTERS, BUILT_IN, get_model_class
from l96exp.packing import add_prefix, get_stored_keys, pack, select_prefix, unpack
from l96exp.sampling_interval import SamplingInterval

FORMAT = 3
_FITTED_PREFIX = "forecaster."
_PLAIN_FIELDS = {name: key for name, key in get_stored_keys(Forecaster).items() if name not in ("model", "fitted")}


def serialize_forecaster(forecaster: Forecaster) -> bytes:
    """Return the archive of `forecaster`.

    Raises:
        NotStorableError: It holds a user's model that only pickle could store.
    """
    model = forecaster.model
    arrays = add_prefix(_FITTED_PREFIX, model.save(forecaster.fitted)) | pack(
        model.get_requirements(forecaster.fitted), "requirements"
    )
    for name, key in _PLAIN_FIELDS.items():
        arrays |= pack(getattr(forecaster, name), key)
    header: dict[str, typing.Any] = {
        "format": FORMAT,
        "model": model.name,
        "version": model.version,
        "settings": model.model_dump_json(),
    }
    np.savez(buffer := io.BytesIO(), allow_pickle=False, **header, **arrays)
    return buffer.getvalue()


def deserialize_forecaster(archive: bytes) -> Forecaster:
    """Return the forecaster in an archive of the current or an earlier format.

    Raises:
        UserError: The archive is damaged, or was written by a later version.
    """
    with _open_archive(archive) as arrays:
        model = get_model_class(str(arrays["model"])).model_validate(json.loads(str(arrays["settings"])))
        if arrays["version"] > model.version:
            raise UserError(f"This {model.label} model is from a later l96exp. Upgrade l96exp.")
        field_types = typing.get_type_hints(Forecaster)
        fields = {name: unpack(field_types[name], arrays, key) for name, key in _PLAIN_FIELDS.items()}
        return Forecaster(model, model.load(select_prefix(_FITTED_PREFIX, arrays), int(arrays["version"])), **fields)


class Header(typing.NamedTuple):
    """The fields of a stored forecaster that can be read without importing its model."""

    channels: tuple[str, ...]
    mean: Array
    scale: Array
    sampling_interval: SamplingInterval | None
    series_column: str | None
    window: int
    targets: Array
    decorrelation_steps: int
    model: str
    requirements: tuple[str, ...]
    reader_options: tuple[tuple[str, str], ...]
    exogenous: tuple[int, ...]

    @property
    def time_step(self) -> str | None:
        """`sampling_interval` formatted for display, such as "30 minutes"."""
        return str(self.sampling_interval) if self.sampling_interval else None


def read_header(archive: bytes) -> Header:
    """Return the header of an archive."""
    with _open_archive(archive) as arrays:
        return Header(*(unpack(hint, arrays, key) for key, hint in typing.get_type_hints(Header).items()))


def read_user_code(archive: bytes) -> tuple[str, bytes] | None:
    """Return the import path and the source of the user's code that loading the archive would run, or None."""
    with _open_archive(archive) as arrays:
        state = select_prefix(_FITTED_PREFIX, arrays)
        return (str(state["reference"]), state["source"].tobytes()) if "source" in state else None


@contextlib.contextmanager
def _open_archive(archive: bytes) -> Iterator[Mapping[str, Array]]:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(archive), allow_pickle=False) as file:
            arrays = dict(file)
        if arrays["format"] > FORMAT or str(arrays["model"]) not in (*BUILT_IN, *ADAPTERS):
            raise UserError(f"The model has format {arrays['format']}, from a later l96exp. Upgrade l96exp.")
        yield migrate_archive(arrays)
    except (zipfile.BadZipFile, KeyError, EOFError) as error:
        raise UserError(f"The stored model is damaged ({error}). Train it again.") from None
