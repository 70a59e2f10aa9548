"""The layer calls that a module converts to, and the axis order in which each tensor is stored."""

import enum
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import cynn
from cynn.engine.requirements import Shape
from cynn.graph.tracer import trace_network
from cynn.operators.indexing import Transpose
from cynn.torch.parameters import LayerCache


class Size(enum.Enum):
    """A size that the converted network must not depend on."""

    BATCH = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Unavailable:
    """A tensor that cynn cannot compute. That is an error only if something reads it."""

    reason: str


class UnknownSizeError(ValueError):
    def __init__(self) -> None:
        super().__init__("it depends on the input's sizes; pass example_input")


class RankError(ValueError):
    """The input's rank is invalid for an operation."""


def require_known(sizes: Iterable[Any]) -> list[int]:
    sizes = list(sizes)
    if Size.BATCH in sizes:
        raise ValueError("it depends on the batch size, but cynn computes each row by itself")
    if Size.UNKNOWN in sizes:
        raise UnknownSizeError
    return sizes


@dataclass(frozen=True, eq=False)
class Step:
    """A call of `layer`, or an input. A size is known if all of `trial_shapes` agree on it."""

    number: int
    layer: cynn.Layer | None
    inputs: tuple[Step, ...]
    trial_shapes: tuple[Shape, ...]  # of a sample; empty without an example
    train_mode: bool


@dataclass(frozen=True, eq=False)
class Symbol:
    """A PyTorch tensor. The samples of `step` hold its axes `order`, so permuting it is free.

    A tensor computed from parameters and constants alone has no `batch_axis`; each row holds a
    copy of it.
    """

    graph: Graph
    step: Step
    order: tuple[int, ...]
    batch_axis: int | None

    @property
    def ndim(self) -> int:
        return len(self.order) + (self.batch_axis is not None)

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes: list[Any] = [Size.BATCH] * self.ndim
        for index, axis in enumerate(self.order):
            trials = {shape[index] for shape in self.step.trial_shapes}
            sizes[axis] = trials.pop() if len(trials) == 1 else Size.UNKNOWN
        return tuple(sizes)

    def normalize_axis(self, dim: int, extra_axes: int = 0) -> int:
        if not -self.ndim - extra_axes <= dim < self.ndim + extra_axes:
            raise RankError(f"{dim=} is out of range for {self.ndim} axes")
        return dim % (self.ndim + extra_axes)

    def get_sample_axis(self, dim: int) -> int:
        if (axis := self.normalize_axis(dim)) == self.batch_axis:
            raise ValueError(f"{dim=} is the batch axis, and would mix rows")
        return axis

    def with_layout(self, order: Iterable[int], batch_axis: int | None) -> Symbol:
        return Symbol(self.graph, self.step, tuple(order), batch_axis)

    def apply(self, layer: cynn.Layer, *others: Symbol) -> Symbol:
        """Call `layer` on the stored samples. The result has this layout."""
        step = self.graph.add_step(layer, [self.step, *(x.step for x in others)])
        return Symbol(self.graph, step, self.order, self.batch_axis)

    def to_layout(self, order: Iterable[int] | None = None) -> Symbol:
        """Return the same tensor, stored in `order`: by default PyTorch's."""
        order = tuple(sorted(self.order) if order is None else order)
        if order == self.order:
            return self
        axes = tuple(self.order.index(axis) for axis in order)
        if (self.step, axes) not in self.graph.transposes:
            layer = self._create_transpose(axes, list(order) == sorted(order))
            self.graph.transposes[self.step, axes] = self.apply(layer).step
        return Symbol(self.graph, self.graph.transposes[self.step, axes], order, self.batch_axis)

    def _create_transpose(self, axes: tuple[int, ...], restores_order: bool) -> cynn.Layer:
        # The rotations accept any rank. With two axes they are equivalent.
        if restores_order and axes == (len(axes) - 1, *range(len(axes) - 1)):
            return cynn.ChannelsFirst()
        if axes == (*range(1, len(axes)), 0):
            return cynn.ChannelsLast()
        return Transpose([1 + axis for axis in axes])

    def store_last(self, dim: int) -> Symbol:
        """Return the same tensor, with `dim` as the last stored axis."""
        axis = self.get_sample_axis(dim)
        if self.order[-1] == axis:
            return self
        return self.to_layout([*sorted(set(self.order) - {axis}), axis])

    def store_channels_last(self, spatial_axis_count: int | None = None) -> Symbol:
        """The tensor is ``(batch, channels, ...)``."""
        if self.batch_axis != 0 or self.ndim < 2 or spatial_axis_count not in (None, self.ndim - 2):
            raise RankError(
                f"expected (batch, channels) and {spatial_axis_count or 'any'} spatial axes, got "
                f"{self.ndim} axes with the batch axis at {self.batch_axis}"
            )
        return self.to_layout([*range(2, self.ndim), 1])


class Graph:
    """One trace of a module, in training mode or in evaluation mode."""

    def __init__(
        self, layers: LayerCache, training: bool, training_modes: Mapping[Any, bool]
    ) -> None:
        self.training_modes = training_modes  # of each module, while the whole one trains
        self.layers, self.training = layers, training
        self.inputs: list[Symbol] = []
        self.outputs: list[Step] = []
        self.train_mode = training  # of the module that is being converted, as the caller left it
        self.needs_example = False  # some step is a placeholder
        self.transposes: dict[tuple[Step, tuple[int, ...]], Step] = {}
        self.parameters: dict[Step, Any] = {}  # the steps that hold a bare parameter
        self.stacks: dict[Symbol, list[Symbol]] = {}  # the parts of each result of stack(dim=0)
        self.zeros: set[Step] = set()
        self._numbers = itertools.count()

    def add_input(self, rank: int, trial_shapes: Sequence[Shape]) -> Symbol:
        step = Step(next(self._numbers), None, (), tuple(trial_shapes), self.train_mode)
        self.inputs.append(Symbol(self, step, tuple(range(1, rank)), 0))
        return self.inputs[-1]

    def add_step(self, layer: cynn.Layer, inputs: Sequence[Step]) -> Step:
        trials = zip(*(step.trial_shapes for step in inputs), strict=True)
        shapes = tuple(trace_network(layer, trial).outputs[0].shape for trial in trials)
        return Step(next(self._numbers), layer, tuple(inputs), shapes, self.train_mode)

    def list_calls(self) -> list[tuple[Step, cynn.Layer]]:
        """The steps that the outputs depend on, in order, with their layers."""
        live: dict[Step, cynn.Layer] = {}
        stack = list(self.outputs)
        while stack:
            if (step := stack.pop()) not in live and step.layer is not None:
                live[step] = step.layer
                stack += step.inputs
        return sorted(live.items(), key=lambda item: item[0].number)

    def compute_signature(self, ignored: tuple[type, ...] = ()) -> list[Hashable]:
        """Equal for graphs that make the same calls, except of the `ignored` layer types."""
        signature: list[Hashable] = [None] * len(self.inputs)
        indices = {x.step: index for index, x in enumerate(self.inputs)}
        for step, layer in self.list_calls():
            if isinstance(layer, ignored):
                indices[step] = indices[step.inputs[0]]
                continue
            indices[step] = len(signature)
            identity = id(layer) if layer.state() else _make_hashable(layer.config())
            signature.append((type(layer), identity, *(indices[x] for x in step.inputs)))
        return [*signature, *(indices[step] for step in self.outputs)]


def _make_hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, dict | list | tuple):
        return tuple(map(_make_hashable, value.items() if isinstance(value, dict) else value))
    return repr(value)
