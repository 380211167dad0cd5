"""Reading the lines of a plain or compressed text file, in blocks that bound the memory."""

import bz2
import gzip
import io
import lzma
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from l96exp.errors import UserError
from l96exp.io.table import MAX_UNPACKED_BYTES, check_byte_count

_BLOCK_CHARACTERS = 8_000_000  # bounds the memory of the lines that are parsed at once
_MAX_CELL_LINES = 50  # bounds the lines that a stray quotation mark can join


def open_text(path: Path) -> IO[str]:
    """Open the file as UTF-8. A compressed file is unpacked first, so that its size is checked before parsing."""
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
    if not (opener := (openers | {".zip": _open_zip_member}).get(path.suffix.lower())):
        return path.open(encoding="utf-8-sig")
    unpacked = io.BytesIO()
    with opener(path) as file:
        while unpacked.write(file.read(_BLOCK_CHARACTERS)):
            check_byte_count(unpacked.tell(), MAX_UNPACKED_BYTES, f"{path.name}, once unpacked,")
    unpacked.seek(0)
    return io.TextIOWrapper(unpacked, encoding="utf-8-sig")


def _open_zip_member(path: Path) -> IO[bytes]:
    with ZipFile(path) as archive:
        members = [item for item in archive.infolist() if not item.is_dir() and "__MACOSX" not in item.filename]
        if len(members) != 1:
            raise UserError(f"A zip file must hold one text file; {path.name} holds {len(members)}. Unpack it.")
        check_byte_count(members[0].file_size, MAX_UNPACKED_BYTES, f"{path.name}, once unpacked,")
        return archive.open(members[0])


def read_line_blocks(file: IO[str]) -> Iterator[tuple[pd.Series, bool]]:
    """Yield (lines indexed by line number, is_last). A short final block is merged into the previous one."""
    text, first_line, is_last = file.read(_BLOCK_CHARACTERS) + file.readline(), 1, False
    while not is_last:
        next_text = file.read(_BLOCK_CHARACTERS) + file.readline()
        if is_last := len(next_text) < _BLOCK_CHARACTERS:
            text += next_text
        lines = pd.Series(pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").flatten(), dtype="str")
        lines.index += first_line
        yield (_join_quoted_lines(lines) if '"' in text else lines), is_last
        text, first_line = next_text, first_line + len(lines)


def _join_quoted_lines(lines: pd.Series) -> pd.Series:
    """Join the lines that a quoted cell spans."""
    unbalanced = lines[np.asarray(pc.count_substring(pa.array(lines), '"')) % 2 == 1]
    opens_cell = unbalanced.str.contains(r'(?:^|[,;\t|])"(?:[^"]|"")*$')
    joined, dropped = {}, list[int]()
    for start, end in zip(unbalanced.index, unbalanced.index[1:]):
        if opens_cell[start] and end - start <= _MAX_CELL_LINES and dropped[-1:] != [start]:
            joined[start] = " ".join(lines.loc[start:end])
            dropped += range(start + 1, end + 1)
    return pd.Series(joined, dtype="str").combine_first(lines.drop(dropped)) if joined else lines
