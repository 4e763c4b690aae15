"""Opens `.npy` and `.npz` files as arrays, without reading them where the format allows."""

from __future__ import annotations

import os
import struct
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from compiler.errors import InvalidArgumentError, NotFoundError
from compiler.hlo.types import Array
from replica.frontend.trees import Tree
from replica.training.chunks import split_fields

_ZIP_MAGIC = b"PK"
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field


def open_arrays(name: str | os.PathLike[str]) -> Tree:
    """The array of a `.npy` file, or those of a `.npz` file by name. The content says which."""
    path = Path(name).expanduser()
    try:
        with path.open("rb") as file:
            magic = file.read(len(npy.MAGIC_PREFIX))
            if magic == npy.MAGIC_PREFIX:
                return split_fields(_mapped(file, 0, path.stat().st_size))
            if magic.startswith(_ZIP_MAGIC):
                return {key: split_fields(x) for key, x in _members(file).items()}
    except FileNotFoundError:
        raise NotFoundError(f"there is no file {path}") from None
    except (OSError, ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error}") from None
    raise InvalidArgumentError(
        f"{path} is not a file from np.save or np.savez; load it yourself, and pass the arrays"
    )


def _members(file: IO[bytes]) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename or name.startswith("__MACOSX/"):
                continue
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + file.tell()
                arrays[name] = _mapped(file, start, member.file_size)
            else:
                with archive.open(member) as compressed:
                    arrays[name] = npy.read_array(compressed)
    return arrays


def _mapped(file: IO[bytes], start: int, nbytes: int) -> Array:
    file.seek(start)
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    dims, is_column_major, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects; save arrays of numbers")
    needed, present = dtype.itemsize * int(np.prod(dims)), start + nbytes - file.tell()
    if present < needed:
        raise ValueError(f"it is cut short, with {present:,} of its {needed:,} bytes of data")
    if not needed:
        return np.empty(dims, dtype)
    mapped = np.memmap(file, dtype, "r", file.tell(), dims, "F" if is_column_major else "C")
    return np.asarray(mapped)
