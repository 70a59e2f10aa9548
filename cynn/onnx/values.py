"""A computed ONNX tensor, as a cynn Tensor and the permutation between their axes.

A Transpose only changes the permutation. Data moves when a layer needs another layout, so a
channels-first graph stays channels-last from its first convolution to its last.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import TensorProto

import cynn
from cynn.engine.requirements import Shape
from cynn.model.tensor import Tensor, apply_operator, get_trial_shape
from cynn.onnx.constants import SYMBOLIC_BATCH_SIZE, Constant
from cynn.operators.axes import CheckShape, ReshapeAxes
from cynn.operators.indexing import Transpose

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE)
MAX_SAMPLE_SIZE = 1 << 28  # elements in one sample of any tensor
MAX_TABLE_SIZE = 1 << 24  # elements in a table of indices or of padding values


@dataclass(eq=False)
class ImportState:
    """What the converters of one graph share."""

    fixed_batch_size: int | None
    has_open_axes: bool  # the model leaves a sample size of some input open
    rng: np.random.Generator
    depends_on_input_shapes: bool = False  # the network is valid at the import's shapes only
    constants: dict[str, Constant] = field(default_factory=dict)
    shared_tensors: set[Tensor] = field(default_factory=set)  # those with several readers
    transposes: dict[tuple[Tensor, tuple[int, ...]], Tensor] = field(default_factory=dict)

    @property
    def batch_size(self) -> int:
        return self.fixed_batch_size or SYMBOLIC_BATCH_SIZE


def check_sample_size(shape: Iterable[int], limit: int = MAX_SAMPLE_SIZE) -> None:
    sizes = tuple(shape)
    if not 0 < math.prod(sizes) <= limit or min(sizes, default=1) < 1:
        raise ValueError(f"a sample must have 1 to {limit} elements, got shape {sizes}")


def call_layer(layer: cynn.Layer, *inputs: Tensor) -> Tensor:
    is_operator = type(layer).__module__.startswith("cynn.operators")
    output: Tensor = apply_operator(layer, *inputs) if is_operator else layer(*inputs)
    check_sample_size(get_trial_shape(output, 0))
    return output


@dataclass(frozen=True, eq=False)
class Value:
    """ONNX's axis `i` is axis ``order[i]`` of `tensor`, whose axis 0 is the batch axis."""

    tensor: Tensor
    order: tuple[int, ...]
    state: ImportState
    element_type: int = TensorProto.FLOAT  # in ONNX; the network stores integers as floats
    merges_leading_axes: bool = False  # ONNX has the first two axes as one, such as batch * steps

    @property
    def stored_shape(self) -> Shape:
        """Of one sample of `tensor`."""
        return get_trial_shape(self.tensor, 0)

    @property
    def shape(self) -> Shape:
        """In ONNX's axis order, with the batch axis."""
        sizes = (self.state.batch_size, *self.stored_shape)
        return tuple(sizes[axis] for axis in self.order)

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def batch_axis(self) -> int:
        return self.order.index(0)

    @property
    def layout(self) -> list[int]:
        """ONNX's sample axes, in storage order."""
        return sorted(range(self.rank), key=self.order.__getitem__)[1:]

    @property
    def producer(self) -> cynn.Layer | None:
        """The layer that computes `tensor`, if it has no other reader."""
        call = self.tensor._call
        return call.layer if call and self.tensor not in self.state.shared_tensors else None

    def get_producer_input(self) -> Value:
        assert self.tensor._call
        return replace(self, tensor=self.tensor._call.inputs[0])

    def normalize_axis(self, axis: int) -> int:
        """Return the non-negative index of a sample axis."""
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"axis {axis} is out of range for rank {self.rank}")
        if axis % self.rank == self.batch_axis:
            raise ValueError(f"axis {axis} is the batch axis, so it would mix rows")
        return axis % self.rank

    def apply(self, layer: cynn.Layer, *others: Value) -> Value:
        """Call a layer that keeps the number and the meaning of the stored axes."""
        tensors = [other.tensor for other in others]
        return replace(self, tensor=call_layer(layer, self.tensor, *tensors))

    def with_layout(self, tensor: Tensor, batch_axis: int, layout: Sequence[int]) -> Value:
        """Return `tensor` as a value of this graph and element type."""
        axes = [batch_axis, *layout]
        return replace(self, tensor=tensor, order=tuple(map(axes.index, range(len(axes)))))

    def transpose(self, permutation: Iterable[int]) -> Value:
        return replace(self, order=tuple(self.order[axis] for axis in permutation))

    def to_layout(self, layout: Sequence[int]) -> Value:
        """Return the same ONNX tensor, with its sample axes stored in the order `layout`."""
        axes, identity = tuple(self.order[axis] for axis in layout), tuple(range(1, self.rank))
        if axes == identity:
            return self
        if (self.tensor, axes) not in self.state.transposes:
            layer: cynn.Layer = Transpose(axes)
            if axes == identity[1:] + identity[:1]:
                layer = cynn.ChannelsLast()
            elif axes == identity[-1:] + identity[:-1]:
                layer = cynn.ChannelsFirst()
            self.state.transposes[self.tensor, axes] = call_layer(layer, self.tensor)
        return self.with_layout(self.state.transposes[self.tensor, axes], self.batch_axis, layout)

    def to_onnx_layout(self) -> Value:
        return self.to_layout(sorted(self.layout))

    def to_channels_last(self) -> Value:
        """For an operator that takes (batch, channels, ...)."""
        return self.move_batch_axis(0).to_layout([*range(2, self.rank), 1])

    def store_last(self, axis: int) -> Value:
        axis = self.normalize_axis(axis)
        return self.to_layout([*(other for other in self.layout if other != axis), axis])

    def check_sizes(self, axes: Iterable[int]) -> Value:
        """Make the network refuse inputs that change the sizes of `axes`."""
        stored_axes = {self.order[axis] for axis in axes}
        sizes = enumerate(self.stored_shape, 1)
        return self.apply(CheckShape([n if axis in stored_axes else None for axis, n in sizes]))

    def move_batch_axis(self, axis: int) -> Value:
        """Require the batch at `axis`. With a fixed batch of 1, any axis of size 1 can be it."""
        if axis == self.batch_axis:
            return self
        if self.state.fixed_batch_size != 1 or self.shape[axis] != 1:
            raise ValueError(f"the batch must be axis {axis}, but it is axis {self.batch_axis}")
        permutation = list(range(self.rank))
        permutation[axis], permutation[self.batch_axis] = self.batch_axis, axis
        return self.check_sizes([axis]).transpose(permutation)

    def avoid_batch_axis(self, axes: Iterable[int]) -> Value:
        """With a fixed batch of 1, move the batch out of `axes` if another axis has size 1."""
        excluded = {axis % self.rank for axis in axes}
        candidates = [i for i, size in enumerate(self.shape) if size == 1 and i not in excluded]
        if self.batch_axis in excluded and self.state.fixed_batch_size == 1 and candidates:
            return self.move_batch_axis(candidates[0])
        return self

    def unmerge_batch_axis(self) -> Value:
        """With a fixed batch of 1, move a merged batch axis to a later axis of size 1, if any."""
        if not self.merges_leading_axes:
            return self
        x = replace(self, merges_leading_axes=False).avoid_batch_axis([0, 1])
        return self if x.batch_axis < 2 else x.squeeze_axes([self.batch_axis])

    def insert_axes(self, axes: Sequence[int]) -> Value:
        """Add axes of size 1, at the indices `axes` of the result."""
        if not axes:
            return self
        old_axes = [axis for axis in range(self.rank + len(axes)) if axis not in axes]
        tensor = call_layer(ReshapeAxes(1, 1, [1] * len(axes)), self.tensor)
        layout = [*sorted(axes), *(old_axes[axis] for axis in self.layout)]
        return self.with_layout(tensor, old_axes[self.batch_axis], layout)

    def drop_axes(self, axes: Sequence[int], tensor: Tensor) -> Value:
        """Return `tensor`, which has the stored axes of this value other than `axes`."""
        remaining = [axis for axis in range(self.rank) if axis not in axes]
        layout = [remaining.index(axis) for axis in self.layout if axis not in axes]
        return self.with_layout(tensor, remaining.index(self.batch_axis), layout)

    def squeeze_axes(self, axes: Sequence[int]) -> Value:
        tensor = self.tensor
        for axis in sorted((self.order[axis] for axis in axes), reverse=True):
            tensor = call_layer(ReshapeAxes(axis, axis + 1, ()), tensor)
        return self.drop_axes(axes, tensor)

    def reshape_axes(self, start: int, stop: int, sizes: Sequence[int]) -> Value:
        """Replace the adjacent sample axes from `start` to `stop` by `sizes`. One may be -1."""
        axes = range(start, stop)
        first = next((index for index, axis in enumerate(self.layout) if axis in axes), 0)
        others = [axis for axis in self.layout if axis not in axes]
        x = self.to_layout([*others[:first], *axes, *others[first:]])
        layer: cynn.Layer = ReshapeAxes(first + 1, first + 1 + len(axes), sizes)
        if not others:
            layer = cynn.Flatten() if list(sizes) == [-1] else cynn.Reshape(sizes)
        shift = len(sizes) - len(axes)
        batch_axis, *others = (axis + shift * (axis >= stop) for axis in (self.batch_axis, *others))
        layout = [*others[:first], *range(start, start + len(sizes)), *others[first:]]
        return self.with_layout(call_layer(layer, x.tensor), batch_axis, layout)


def _get_layout_priority(x: Value) -> tuple[bool, bool, int]:
    """A layout is free to change if one axis has all elements. A permuted one suits a layer."""
    size = math.prod(x.stored_shape)
    return size > max(x.stored_shape, default=1), x.layout != sorted(x.layout), size


def align_layouts(values: Sequence[Value]) -> list[Value]:
    """Return `values`, which must have equal ranks, in one layout."""
    reference = max(values, key=_get_layout_priority)
    if any(x.rank != reference.rank for x in values):
        raise ValueError(f"its inputs have different ranks: {[x.rank for x in values]}")
    return [x.move_batch_axis(reference.batch_axis).to_layout(reference.layout) for x in values]
