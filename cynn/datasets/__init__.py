"""Example data: the digits that ship with cynn, and a reader for IDX files."""

import gzip
import math
import os
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.engine.arrays import MAX_DIMENSIONS

__all__ = ["load_digits", "load_idx_folder", "read_idx"]

Array = NDArray[Any]

MAX_IDX_BYTES = 1 << 34
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CHUNK_BYTES = 1 << 22


def load_digits() -> tuple[Array, Array]:
    """Return 1,797 handwritten digits from the UCI Machine Learning Repository.

    They are by E. Alpaydin and C. Kaynak, under CC BY 4.0: see DIGITS-LICENSE.txt beside this file.

    Returns
    -------
    images : numpy.ndarray of shape (1797, 8, 8, 1)
        float32, from 0 to 1.
    labels : numpy.ndarray of shape (1797,)
    """
    with np.load(Path(__file__).with_name("digits.npz")) as data:
        return data["images"][..., None] / np.float32(16), data["labels"].astype(np.int64)


def _parse_idx(stream: BufferedIOBase) -> Array:
    magic = stream.read(4)
    if (
        len(magic) < 4
        or magic[:2] != b"\0\0"
        or magic[2] not in _IDX_DTYPES
        or magic[3] > MAX_DIMENSIONS
    ):
        raise ValueError(f"invalid magic number {magic!r}")
    dtype, header = np.dtype(_IDX_DTYPES[magic[2]]), stream.read(4 * magic[3])
    if len(header) < 4 * magic[3]:
        raise ValueError("the header is truncated")
    shape = tuple(np.frombuffer(header, ">u4").tolist())
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_IDX_BYTES:
        raise ValueError(f"shape {shape} exceeds the limit of {MAX_IDX_BYTES} bytes")
    data = bytearray()  # grows with the bytes read, so a corrupt header allocates nothing
    while len(data) <= size and (chunk := stream.read(min(_CHUNK_BYTES, size + 1 - len(data)))):
        data += chunk
    if len(data) != size:
        actual = "more" if len(data) > size else len(data)
        raise ValueError(f"shape {shape} requires {size} bytes of data, got {actual}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _find_idx_file(directory: Path, stem: str, ndim: int) -> Path:
    """Prefer an exact name to one with a suffix, such as a browser's " (1).gz"."""
    candidates = sorted(filter(Path.is_file, directory.glob(f"{stem}[-.]idx{ndim}-ubyte*")))
    expected = f"{stem}-idx{ndim}-ubyte[.gz]"
    if not candidates:
        raise FileNotFoundError(f"{directory} does not contain {expected}")
    for path in candidates:
        if path.name.partition("-ubyte")[2] in ("", ".gz"):
            return path
    if len(candidates) > 1:
        names = [path.name for path in candidates]
        raise ValueError(f"{directory} contains {names}: rename the correct one to {expected}")
    return candidates[0]


def read_idx(path: str | os.PathLike[str]) -> Array:
    """Read an IDX file, the format of MNIST, gzipped or not.

    Parameters
    ----------
    path : path

    Returns
    -------
    numpy.ndarray
    """
    with open(os.fspath(path), "rb") as file:
        try:  # detect gzip by content: browsers decompress such files and keep the ".gz"
            return _parse_idx(gzip.GzipFile(fileobj=file) if file.peek(1)[:1] == b"\x1f" else file)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{os.fspath(path)!r} is not a valid IDX file: {error}") from error


def load_idx_folder(
    folder: str | os.PathLike[str],
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Read MNIST or Fashion-MNIST from a directory of its four files, gzipped or not.

    Parameters
    ----------
    folder : path

    Returns
    -------
    (images, labels), (test_images, test_labels)
        Images are uint8, of shape (rows, height, width, 1).
    """

    def read_split(name: str) -> tuple[Array, Array]:
        images = read_idx(_find_idx_file(Path(folder), f"{name}-images", 3))
        labels = read_idx(_find_idx_file(Path(folder), f"{name}-labels", 1))
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise ValueError(
                f"the {name} images and labels must have shapes (rows, height, width) and "
                f"(rows,); got {images.shape} and {labels.shape}"
            )
        return images[..., None], labels

    return read_split("train"), read_split("t10k")
