"""The container: an uncompressed zip of one JSON document and .npy arrays."""

import io
import json
import math
import os
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from cynn.storage.atomic import StrPath

type Arrays = dict[str, NDArray[Any]]
type Document = dict[str, Any]

VERSION = 2
DOCUMENT_NAME = "cynn.json"
MAX_DOCUMENT_BYTES = 64 << 20


def serialize_document(document: Document) -> str:
    text = json.dumps({"format": "cynn", "version": VERSION} | document, allow_nan=False)
    if len(text) > MAX_DOCUMENT_BYTES:
        raise ValueError(
            f"the JSON document has {len(text)} bytes, and the limit is {MAX_DOCUMENT_BYTES}: "
            "store bulk data in arrays"
        )
    return text


def write_archive(file: BinaryIO, document_text: str, arrays: Arrays) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(DOCUMENT_NAME), document_text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                npy.write_array(entry, array, (1, 0), allow_pickle=False)


@contextmanager
def open_archive(path: StrPath) -> Iterator[zipfile.ZipFile]:
    """Within the block, every error that a corrupt file causes becomes a ValueError."""
    with open(os.fspath(path), "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_entries(archive, os.fstat(file.fileno()).st_size)
                yield archive
        except (
            zipfile.BadZipFile, tokenize.TokenError, ValueError, TypeError, EOFError, OSError,
            RuntimeError, OverflowError, SyntaxError,
        ) as error:  # fmt: skip
            raise ValueError(f"{os.fspath(path)!r} is not a valid cynn file: {error}") from error


def _check_entries(archive: zipfile.ZipFile, file_size: int) -> None:
    entries = archive.infolist()
    if DOCUMENT_NAME not in archive.namelist():
        raise ValueError(f"the entry {DOCUMENT_NAME} is missing")
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        raise ValueError("compressed entries are not supported")
    if sum(max(entry.file_size, entry.compress_size) for entry in entries) > file_size:
        raise ValueError(f"the entry sizes exceed the file size of {file_size} bytes")
    if archive.getinfo(DOCUMENT_NAME).file_size > MAX_DOCUMENT_BYTES:
        raise ValueError(f"{DOCUMENT_NAME} exceeds the limit of {MAX_DOCUMENT_BYTES} bytes")


def read_document(archive: zipfile.ZipFile) -> Document:
    document = json.loads(archive.read(DOCUMENT_NAME))
    if not isinstance(document, dict) or document.get("format") != "cynn":
        raise ValueError(f'{DOCUMENT_NAME} lacks "format": "cynn"')
    if document.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"the format version is {document.get('version')!r:.40} and this cynn reads up to "
            f"{VERSION}; if the file is newer, upgrade cynn"
        )
    return document


def read_arrays(archive: zipfile.ZipFile) -> Arrays:
    names = {name for name in archive.namelist() if name.endswith(".npy")}
    return {name.removesuffix(".npy"): _parse_array(archive.read(name)) for name in names}


def _parse_array(data: bytes) -> NDArray[Any]:
    """Return a view of `data`, so that a corrupt header allocates nothing."""
    stream = io.BytesIO(data)
    if (version := npy.read_magic(stream)) != (1, 0):
        raise ValueError(f"an array has .npy version {version}, expected (1, 0)")
    shape, is_fortran_order, dtype = npy.read_array_header_1_0(stream)
    size = math.prod(shape) * dtype.itemsize
    if dtype.kind not in "biufc" or min(shape, default=0) < 0 or size != len(data) - stream.tell():
        raise ValueError(f"an array of dtype {dtype} and shape {shape} does not match its data")
    array = np.frombuffer(data, dtype, offset=stream.tell())
    return array.reshape(shape, order="F" if is_fortran_order else "C")
