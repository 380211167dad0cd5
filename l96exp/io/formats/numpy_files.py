"""NumPy's NPY and NPZ files. Nothing is unpickled."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from l96exp.arrays import Array
from l96exp.io.table import MAX_FILE_BYTES, ReadRequest, Table, build_array_table, check_byte_count
from l96exp.io.variables import build_variables_table


def read_table(path: Path, request: ReadRequest) -> Table:
    """Read the array, or the selected arrays of an archive. Shapes are checked before values are loaded."""
    if path.suffix.lower() == ".npy":
        return build_array_table(np.asarray(npy.open_memmap(path, mode="r")), request)
    with ZipFile(path) as archive:

        def read_shape(name: str) -> tuple[int, ...]:
            with archive.open(name) as file:
                read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
                return read_header(file)[0]

        def load_array(name: str) -> Array:
            check_byte_count(archive.getinfo(f"{name}.npy").file_size, MAX_FILE_BYTES, f"{name} in {path.name}")
            with archive.open(f"{name}.npy") as file:
                return npy.read_array(file, allow_pickle=False)

        shapes = {name.removesuffix(".npy"): read_shape(name) for name in archive.namelist() if name.endswith(".npy")}
        return build_variables_table(shapes, load_array, request)
