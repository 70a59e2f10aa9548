"""What the planner tells an operation, and what the operation requires in return."""

import math
from collections.abc import Hashable
from threading import RLock
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from cynn.kernels.dispatch import lanes

if TYPE_CHECKING:
    from cynn.engine.operation import Operation

Shape = tuple[int, ...]


class OpContext(NamedTuple):
    """The conditions under which one node will run.

    Attributes
    ----------
    input_shapes, output_shapes : tuple of tuple of int
        Sample shapes, without the batch axis.
    rows : int
        The largest batch.
    threads : int
    dtype : numpy.dtype
    training : bool
    frozen : bool
        The parameters never change, so `run_prepare` is called once.
    recording : bool
        The plan serves `Layer.forward` and `Layer.backward`.
    input_grads : tuple of bool
        Which inputs' gradients backward must write.
    requires_parameter_grads : bool
    call_index, call_count : int
        This node's position among the graph's nodes of the same operation.
    """

    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    rows: int
    threads: int
    dtype: np.dtype[Any]
    training: bool = False
    frozen: bool = False
    recording: bool = False
    input_grads: tuple[bool, ...] = ()
    requires_parameter_grads: bool = False
    call_index: int = 0
    call_count: int = 1

    @property
    def shape(self) -> Shape:
        """The first input's sample shape."""
        return self.input_shapes[0]

    @property
    def out_shape(self) -> Shape:
        """The first output's sample shape."""
        return self.output_shapes[0]

    @property
    def width(self) -> int:
        """The element count of one sample of the first input."""
        return math.prod(self.shape)

    @property
    def out_width(self) -> int:
        """The element count of one sample of the first output."""
        return math.prod(self.out_shape)

    @property
    def features(self) -> int:
        """The size of the first input's last axis."""
        return self.shape[-1]

    @property
    def requires_input_grad(self) -> bool:
        """Whether backward must write the gradient of any input."""
        return any(self.input_grads)

    @property
    def requires_backward(self) -> bool:
        """Whether backward will be called."""
        return self.requires_input_grad or self.requires_parameter_grads

    @property
    def vectors(self) -> float:
        """SIMD vectors in one sample of the first input."""
        return self.width / lanes(self.dtype)

    def count_vectors(self, element_count: int) -> int:
        """Return the number of SIMD vectors that hold `element_count` elements."""
        return -(-element_count // lanes(self.dtype))


class Requirements(NamedTuple):
    """What an operation requires of a plan. Sizes count elements.

    Attributes
    ----------
    cycles : float
        A rough cost of forward on one row. It decides the number of threads.
    backward_reads : tuple of {"x", "out"}
        Whether backward reads the inputs and the outputs. Other values are freed or fused.
    preferred_rows : int
        Microbatches of fewer rows run slowly.
    min_rows : int
        A smaller batch is an error.
    standalone : bool
        Run as a stage of its own, on the full batch, under the base class's ``prange``.
    partitions_within_rows : bool
        If standalone: `get_partition` has work for more threads than there are rows.
    follows_producer : bool
        If standalone: use as many partitions as the previous node, whose output is in their caches.
    defers_parameter_grads : bool
        `run_parameter_backward` computes them on the full batch, into one copy for all threads.
    saved_size : int
        Per row, from forward to backward.
    scratch_size : int
        Per partition. Uninitialised on entry to every call.
    prepared_size : int
        Shared by all partitions. Uninitialised before `run_prepare`.
    prepared_format : hashable
        Frozen plans share prepared data of equal size and format.
    accumulator_size : int
        Doubles per partition. They start at zero, and keep their values between calls.
    state_size : int
        Per stream. It starts at zero, and keeps its values between calls.
    sizes : tuple of int
        Up to six numbers for ``context.sizes``.
    layout : object
        Any object, for ``context.layout``.
    prepare_tasks : int
        How many independent calls of `run_prepare` precede the batch.
    reduces_statistics : bool
        Call the accumulate and finalize methods before forward and before backward.
    commits : bool
        Call `run_commit`.
    supports_fused_activation : bool
        Forward applies ``context.activation`` to its output.
    implementation : Operation, optional
        Runs instead of this operation, on the same parameters.
    lock : threading.RLock, optional
        Marks an operation written in Python, which takes the GIL and may keep state.
    """

    cycles: float
    backward_reads: tuple[Literal["x", "out"], ...] = ("x", "out")
    preferred_rows: int = 1
    min_rows: int = 1
    standalone: bool = False
    partitions_within_rows: bool = False
    follows_producer: bool = False
    defers_parameter_grads: bool = False

    saved_size: int = 0
    scratch_size: int = 0
    prepared_size: int = 0
    prepared_format: Hashable = None
    accumulator_size: int = 0
    state_size: int = 0
    sizes: tuple[int, ...] = ()
    layout: object = None

    prepare_tasks: int = 0
    reduces_statistics: bool = False
    commits: bool = False

    supports_fused_activation: bool = False
    implementation: Operation | None = None
    lock: RLock | None = None

    @property
    def requires_gil(self) -> bool:
        """Whether the operation is written in Python."""
        return self.lock is not None
