"""Parameters as headerless little-endian float32, which is also MicroDNN's format."""

import errno
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from cynn.layers.copying import ChangeDetector

if TYPE_CHECKING:
    from cynn.layers.base import Layer


def _list_views(network: Layer) -> list[NDArray[Any]]:
    return [view for _, layer in network._list_layers() for view in layer._get_stream_views()]


def write(network: Layer, stream: BinaryIO) -> None:
    if network.dtype != np.float32:
        raise ValueError("a stream stores float32: write astype(np.float32), or use cynn.save")
    for _, layer in network._list_layers():
        layer._check_streamable()
    detector = ChangeDetector(network)
    data = memoryview(b"".join(view.astype("<f4").tobytes() for view in _list_views(network)))
    detector.check_unchanged()
    offset = 0
    while offset < len(data):  # a raw stream may accept only a prefix
        byte_count: int | None = stream.write(data[offset:])
        # None means "would block" from a raw stream; other file-like objects just report no count.
        if byte_count is None and not hasattr(stream, "readall"):
            return
        if not byte_count:
            message = f"the stream accepted only {offset} of {len(data)} bytes"
            raise BlockingIOError(errno.EAGAIN, message, offset)
        offset += byte_count


def read(network: Layer, stream: BinaryIO) -> None:
    views = _list_views(network)
    size = 4 * sum(view.size for view in views)
    data = bytearray()
    while len(data) < size:
        chunk = stream.read(size - len(data))
        if not chunk:
            raise ValueError(f"{network.name} needs {size} bytes; the stream had only {len(data)}")
        data += chunk
    values, offset = np.frombuffer(data, "<f4"), 0
    with network._get_try_lock():
        for view in views:
            view[...] = values[offset : offset + view.size].reshape(view.shape)
            offset += view.size
