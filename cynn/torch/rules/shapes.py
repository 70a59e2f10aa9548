"""Rules that select and rearrange elements."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import cynn
from cynn.operators.indexing import Index
from cynn.torch.graph import RankError, Size, Symbol, UnknownSizeError, require_known
from cynn.torch.parameters import to_array

ALL = slice(None)


def unpack_sizes(arguments: Sequence[Any]) -> list[Any]:
    """Read both ``f(2, 3)`` and ``f((2, 3))``."""
    is_packed = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return list(arguments[0] if is_packed else arguments)


def _expand_key(x: Symbol, key: Any) -> list[Any]:
    """Return one entry for each axis, and None for each new one."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        if isinstance(entry, Symbol):
            raise ValueError("an index must be a constant")
        if isinstance(entry, slice):
            entry = slice(*require_known([entry.start, entry.stop, entry.step]))
        elif entry is not None and entry is not ...:
            array = to_array(*require_known([entry]) if isinstance(entry, Size) else [entry])
            if array.ndim > 1 or (array.dtype == bool and not array.ndim):
                raise ValueError(f"an index array must have one axis, got shape {array.shape}")
            entry = array.tolist()
        entries.append(entry)
    position = entries.index(...) if ... in entries else len(entries)
    entries = [entry for entry in entries if entry is not ...]
    missing_count = x.ndim - len(entries) + entries.count(None)
    if missing_count < 0:
        raise RankError(f"too many indices for {x.ndim} axes")
    return [*entries[:position], *[ALL] * missing_count, *entries[position:]]


def _index_stored(x: Symbol, key: Sequence[Any]) -> Symbol:
    return x if all(entry == ALL for entry in key) else x.apply(Index.from_key([ALL, *key]))


def index(x: Symbol, key: Any) -> Symbol:
    entries = _expand_key(x, key)
    if x in x.graph.stacks and isinstance(entries[0], int):  # as in h_n[-1]
        return index(x.graph.stacks[x][entries[0]], tuple(entries[1:]))
    sources = [entry for entry in entries if entry is not None]
    if x.batch_axis is not None and sources[x.batch_axis] != ALL:
        raise ValueError("indexing the batch axis would mix rows")
    if sum(isinstance(entry, list) for entry in sources) > 1:
        raise ValueError("at most one index may be an array")
    # The array goes first: NumPy, unlike PyTorch, would broadcast the integers against it.
    x = _index_stored(x, [sources[a] if isinstance(sources[a], list) else ALL for a in x.order])
    targets: dict[int, int] = {}  # for each axis that remains, its axis in the result
    new_axes: list[int] = []
    source_axes = itertools.count()
    for entry in entries:
        target = len(targets) + len(new_axes)
        if entry is None:
            new_axes.append(target)
            continue
        axis = next(source_axes)
        if not isinstance(entry, int):
            targets[axis] = target
    # A new axis 1 is likely to be the channels, and any other to be spatial.
    before, after = [axis for axis in new_axes if axis != 1], [1] * (1 in new_axes)
    stored_key = [ALL if isinstance(sources[a], list) else sources[a] for a in x.order]
    result = _index_stored(x, [*[None] * len(before), *stored_key, *[None] * len(after)])
    order = [*before, *(targets[axis] for axis in x.order if axis in targets), *after]
    return result.with_layout(order, None if x.batch_axis is None else targets[x.batch_axis])


def _get_item(x: Symbol, key: Any) -> Symbol:
    """`index`, but a slice of an open axis must not seem to have a known size."""
    sources = [entry for entry in _expand_key(x, key) if entry is not None]
    for position, axis in enumerate(x.order):
        if isinstance(entry := sources[axis], slice) and x.shape[axis] is Size.UNKNOWN:
            lengths = {len(range(shape[position])[entry]) for shape in x.step.trial_shapes}
            if len(lengths) == 1 and lengths != {1}:  # a shorter input gives a shorter slice
                raise UnknownSizeError
    return index(x, key)


def copy_symbol(x: Symbol) -> Symbol:
    """The same values as another tensor, which an in-place operation on `x` does not change."""
    return x.with_layout(x.order, x.batch_axis)


def index_axis(x: Symbol, dim: int, entry: Any) -> Symbol:
    return index(x, (*[ALL] * x.get_sample_axis(dim), entry))


def unsqueeze(x: Symbol, dim: int) -> Symbol:
    return index(x, (*[ALL] * x.normalize_axis(dim, 1), None))


def _squeeze(x: Symbol, dim: int | Sequence[int] | None = None) -> Symbol:
    axes = set(x.order) & set(
        x.order if dim is None else map(x.normalize_axis, unpack_sizes([dim]))
    )
    require_known(x.shape[axis] for axis in axes)
    return index(x, tuple(0 if a in axes and x.shape[a] == 1 else ALL for a in range(x.ndim)))


def permute(x: Symbol, *arguments: Any, dims: Sequence[int] | None = None) -> Symbol:
    axes = [x.normalize_axis(dim) for dim in dims or unpack_sizes(arguments)]
    if sorted(axes) != list(range(x.ndim)):
        raise RankError(f"{axes} is not a permutation of {x.ndim} axes")
    batch_axis = None if x.batch_axis is None else axes.index(x.batch_axis)
    return x.with_layout(map(axes.index, x.order), batch_axis)


def transpose(x: Symbol, dim0: int, dim1: int) -> Symbol:
    axes = list(range(x.ndim))
    axes[x.normalize_axis(dim0)], axes[x.normalize_axis(dim1)] = dim1, dim0
    return permute(x, axes)


def _move_axis(x: Symbol, source: int, destination: int) -> Symbol:
    axes = list(range(x.ndim))
    axes.insert(x.normalize_axis(destination), axes.pop(x.normalize_axis(source)))
    return permute(x, axes)


def reshape(x: Symbol, *arguments: Any, shape: Sequence[Any] | None = None) -> Symbol:
    sizes, batch_axis = list(shape or unpack_sizes(arguments)), None
    if x.batch_axis is not None:
        if Size.BATCH not in sizes and -1 not in sizes:
            raise ValueError(f"the sizes {sizes} fix the batch size: use x.size(0) or -1")
        batch_axis = sizes.index(Size.BATCH if Size.BATCH in sizes else -1)
        if sizes.pop(batch_axis) == -1:
            require_known(sizes)
    if Size.UNKNOWN in sizes and -1 not in sizes:
        sizes[sizes.index(Size.UNKNOWN)] = -1
    layer = cynn.Flatten() if sizes == [-1] else cynn.Reshape(require_known(sizes))
    message = "the new shape splits or merges the batch axis, and would mix rows"
    try:
        result = x.to_layout().apply(layer)
    except ValueError:
        raise ValueError(message) from None
    axes = range(len(sizes) + (batch_axis is not None))
    result = result.with_layout([axis for axis in axes if axis != batch_axis], batch_axis)
    outer_sizes = [math.prod(require_known(y.shape[: y.batch_axis or 0])) for y in (x, result)]
    if outer_sizes[0] != outer_sizes[1]:
        raise ValueError(message)
    return result


def flatten(x: Symbol, start_dim: int = 0, end_dim: int = -1) -> Symbol:
    start, end = x.normalize_axis(start_dim), x.normalize_axis(end_dim)
    if x.batch_axis in range(start, end + 1):
        raise ValueError(f"{start_dim=} and {end_dim=} include the batch axis, and would mix rows")
    return reshape(x, [*x.shape[:start], -1, *x.shape[end + 1 :]])


def _unflatten(x: Symbol, dim: int, sizes: Sequence[Any]) -> Symbol:
    axis = x.get_sample_axis(dim)
    try:
        return reshape(x, [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]])
    except UnknownSizeError:
        if x.step.trial_shapes or x.batch_axis != 0:
            raise
    if -1 not in sizes and axis == 1:
        # Without an example, only rank 2 converts, and its Reshape rejects other samples.
        raise RankError(f"unflattening one of {x.ndim} axes needs their sizes; pass example_input")
    # Continue tracing without the sizes, because later layers may rule out this rank.
    x.graph.needs_example = True
    return x.with_layout(range(1, x.ndim + len(sizes) - 1), 0)


def _split(x: Symbol, split_size: Any = None, dim: int = 0, **options: Any) -> tuple[Symbol, ...]:
    sections = split_size or options["split_size_or_sections"]
    if isinstance(sections, tuple | list):
        bounds = list(itertools.accumulate(require_known(sections), initial=0))
    else:
        size, step = require_known([x.shape[x.get_sample_axis(dim)], sections])
        bounds = [*range(0, size, step), size]
    return tuple(index_axis(x, dim, slice(*pair)) for pair in itertools.pairwise(bounds))


def _chunk(x: Symbol, chunks: int, dim: int = 0) -> tuple[Symbol, ...]:
    (size,) = require_known([x.shape[x.get_sample_axis(dim)]])
    return _split(x, math.ceil(size / chunks), dim)


def _unbind(x: Symbol, dim: int = 0) -> tuple[Symbol, ...]:
    (size,) = require_known([x.shape[x.get_sample_axis(dim)]])
    return tuple(index_axis(x, dim, position) for position in range(size))


def _narrow(x: Symbol, dim: int, start: int, length: int) -> Symbol:
    entry = slice(start, sum(require_known([start, length])) or None)
    return _get_item(x, (*[ALL] * x.get_sample_axis(dim), entry))


def _flip(x: Symbol, *arguments: Any, dims: Sequence[int] | None = None) -> Symbol:
    for dim in dims or unpack_sizes(arguments):
        x = index_axis(x, dim, slice(None, None, -1))
    return x


# PyTorch may return a view of the input from these.
VIEW_RULES: dict[str, Callable[..., Any]] = {
    "getitem": _get_item,
    "select": lambda x, dim, index: index_axis(x, dim, index),
    "narrow": _narrow,
    "unsqueeze": unsqueeze,
    "squeeze": _squeeze,
    "permute": permute,
    "transpose": transpose,
    "swapaxes": transpose,
    "movedim": _move_axis,
    "moveaxis": _move_axis,
    "t": lambda x: transpose(x, 0, -1),
    "T": lambda x: permute(x, list(range(x.ndim))[::-1]),
    "mT": lambda x: transpose(x, -2, -1),
    "reshape": reshape,
    "view": reshape,
    "reshape_as": lambda x, other: reshape(x, other.shape),
    "view_as": lambda x, other: reshape(x, other.shape),
    "flatten": flatten,
    "unflatten": _unflatten,
    "split": _split,
    "chunk": _chunk,
    "unbind": _unbind,
    "contiguous": lambda x, memory_format=None: copy_symbol(x),
}
RULES: dict[str, Callable[..., Any]] = VIEW_RULES | {
    "flip": _flip,
    "index_select": lambda x, dim, index: index_axis(x, dim, to_array(index).reshape(-1)),
    "clone": copy_symbol,
}
