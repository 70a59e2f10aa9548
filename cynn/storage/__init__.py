"""Save and load networks and Trainers. docs/format.md describes the file.

This package knows layers and the protocol of `cynn.state`; `cynn.training` registers the rest.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, overload

import cynn
from cynn.layers.base import Layer
from cynn.storage import archive
from cynn.storage.atomic import StrPath, check_replaceable, defer_interrupt, write_atomically
from cynn.storage.decoding import Decoder
from cynn.storage.migration import Version1Reader
from cynn.storage.snapshot import list_roots, take_snapshot

if TYPE_CHECKING:
    from cynn import Trainer

__all__ = ["load", "read_metadata", "save"]

cynn._import_savable_classes()

type Savable = Layer | Trainer
type Classes = Iterable[type] | type


def save(
    saved: Savable | Mapping[str, Savable],
    path: StrPath,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a network, a Trainer or a dict of them to one file, at exactly that path.

    An existing file stays intact until the new one is complete.

    Parameters
    ----------
    saved : Layer, Trainer or dict of them
        Layers, losses and optimizers that they share are shared again after `load`.
    path : path
    metadata : dict, optional
        Your own JSON values, for `read_metadata`.

    Raises
    ------
    ValueError
        If `load` could not restore something. Nothing is written.
    RuntimeError
        If another thread is training the network. Nothing is written.
    PermissionError
        If the existing file is read-only.
    """
    with defer_interrupt():
        text, arrays = take_snapshot(saved, metadata)
        write_atomically(path, lambda file: archive.write_archive(file, text, arrays))


def check_savable(saved: Savable, path: StrPath) -> None:
    """Raise before training what `save` would raise after it."""
    with defer_interrupt():
        take_snapshot(saved, None)
        check_replaceable(path)


@contextmanager
def _report_invalid_content(path: StrPath) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError, ValueError) as error:
        reason = str(error) if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"cannot load {os.fspath(path)!r}: {reason:.500}") from error


@overload
def load(
    path: StrPath, classes: Classes = (), *, expected_type: None = None
) -> Savable | dict[str, Savable]: ...
@overload
def load[T](path: StrPath, classes: Classes = (), *, expected_type: type[T]) -> T: ...
def load(path: StrPath, classes: Classes = (), *, expected_type: type | None = None) -> Any:
    """Read what `save` wrote. Nothing is unpickled, and nothing that the file names is imported.

    Parameters
    ----------
    path : path
    classes : iterable of type
        Your own layers, losses and optimizers that the file uses.
    expected_type : type, optional
        Require an instance of this type, such as `Trainer`, `Sequential` or `dict`. Type checkers
        infer it for the result.

    Returns
    -------
    Layer, Trainer or dict of them

    Raises
    ------
    ValueError
        If the file is corrupt, in another format, newer than this cynn or over a limit, or does
        not contain an `expected_type`.
    """
    with archive.open_archive(path) as zip_file:
        document, arrays = archive.read_document(zip_file), archive.read_arrays(zip_file)
    decoder = Decoder(arrays, [classes] if isinstance(classes, type) else classes)
    with _report_invalid_content(path):
        if document["version"] == 1:
            result = Version1Reader(document, arrays, decoder).read()
        else:
            result = decoder.decode_document(document)
        list_roots(result)
    if expected_type is not None and not isinstance(result, expected_type):
        raise ValueError(
            f"{os.fspath(path)!r} contains a {type(result).__name__}, "
            f"expected a {expected_type.__name__}"
        )
    return result


def read_metadata(path: StrPath) -> dict[str, Any]:
    """Return the `metadata` that `save` got, without reading the arrays or building any object.

    Parameters
    ----------
    path : path

    Returns
    -------
    dict
        Empty if the file has none.
    """
    with archive.open_archive(path) as zip_file:
        document = archive.read_document(zip_file)
    with _report_invalid_content(path):
        return dict(Decoder({}, ()).decode(document.get("metadata", {})))
