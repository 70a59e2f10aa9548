"""An immutable snapshot of a network."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.inference.snapshot import Snapshot
from cynn.layers.base import Layer

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals

from cynn.engine.arrays cimport (
    allocate_batch, as_contiguous_array, as_numeric_array, has_shape, is_contiguous_array,
    validate_out,
)
from cynn.engine.executor cimport Executor
from cynn.engine.plan cimport round_up_capacity
from cynn.engine.system cimport try_lock, unlock
from cynn.engine.threads cimport get_thread_limit
from cynn.inference.streaming cimport StreamState

cnp.import_array()

cdef Py_ssize_t DIFFERENTIATION_ROWS = 256  # what backward reads for each output stays in cache


cdef bint may_overlap(cnp.ndarray x, cnp.ndarray out) except -1:
    cdef char* first = <char*>cnp.PyArray_DATA(x)
    cdef char* second = <char*>cnp.PyArray_DATA(out)
    if not cnp.PyArray_IS_C_CONTIGUOUS(x):
        return np.may_share_memory(x, out)
    return first < second + cnp.PyArray_NBYTES(out) and second < first + cnp.PyArray_NBYTES(x)


cdef inline bint is_valid_out(object out, Signature signature, cnp.ndarray x,
                              cnp.dtype dtype) except -1:
    return (is_contiguous_array(out, dtype.type_num) and cnp.PyArray_ISWRITEABLE(out)
            and has_shape(out, not signature.is_single, signature.output_shapes[0])
            and (signature.is_single or cnp.PyArray_DIM(out, 0) == cnp.PyArray_DIM(x, 0)))


cdef cnp.ndarray pack_rows(list arrays, Py_ssize_t start, Py_ssize_t stop, cnp.dtype dtype):
    if len(arrays) == 1:
        return as_contiguous_array(arrays[0][start:stop], dtype)
    return np.concatenate([x[start:stop].reshape(stop - start, -1) for x in arrays], 1, dtype=dtype,
                          casting="unsafe")


@cython.final
cdef class Frozen:
    """A snapshot of a network: scaling folded, weights packed, dropout removed.

    Make one with `Layer.freeze`. Any number of threads may use it at once, and it pickles.

    Attributes
    ----------
    sample_shape, output_shape : tuple of int or None, or a list or dict of them
    dtype : numpy.dtype
    """

    def __cinit__(self, network: Layer, sample_shape: Any = None) -> None:
        if not isinstance(network, Layer):
            raise ValueError(f"expected a layer to freeze, got {type(network).__name__}")
        self._snapshot = Snapshot(network, sample_shape)
        self.runtime = self._snapshot.network._runtime
        self.predictor = Predictor(self._snapshot.trace, network.dtype, True)
        self.packed_predictor = Predictor(self._snapshot.trace_packed, network.dtype, True,
                                          Executor(self.predictor.executor.shared_arrays))
        self.streamer = Streamer(self._snapshot, Executor(self.predictor.executor.shared_arrays))

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self._snapshot.network, self.sample_shape)

    def __repr__(self) -> str:
        return f"<frozen {self.sample_shape} -> {self.output_shape}, {self.dtype}>"

    @property
    def sample_shape(self) -> Any:
        return self.runtime.input_structure.unflatten(self._snapshot.input_shapes)

    @property
    def output_shape(self) -> Any:
        return self.runtime.output_structure.unflatten(self._snapshot.output_shapes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.predictor.dtype

    def predict(self, x: Any, out: Any = None) -> Any:
        """Compute a batch or a single sample.

        Parameters
        ----------
        x : array_like, or a list or dict of them
        out : numpy.ndarray, or a list or dict of them, optional
            Receives the result: contiguous, and of its shape and dtype.

        Returns
        -------
        numpy.ndarray, or a list or dict of them
        """
        cdef Signature signature = self.predictor.match_last(x)
        if signature is not None and self.runtime.is_unstructured and (out is None or (
                is_valid_out(out, signature, x, self.predictor.dtype)
                and not may_overlap(x, out))):
            return self.predictor.run_array(signature, x, out)
        arrays = self._snapshot.network._read_inputs(x, True)
        signature = self.predictor.find_signature(arrays)
        outputs = None if out is None else self.check_out(signature, arrays, out)
        outputs = self.predictor.run(signature, arrays, outputs, NULL)
        return self.runtime.output_structure.unflatten(outputs) if out is None else out

    cdef list check_out(self, Signature signature, list arrays, object out):
        """Return the arrays of `out`. Replace any of `arrays` that overlaps one by a copy."""
        rows = () if signature.is_single else arrays[0].shape[:1]
        outputs = validate_out(out, self.runtime.output_structure,
                               [rows + shape for shape in signature.output_shapes], self.dtype)
        for y in outputs:
            arrays[:] = [x.copy() if isinstance(x, np.ndarray) and may_overlap(x, y) else x
                         for x in arrays]
        return outputs

    def create_state(self) -> StreamState:
        """Return the state at the start of a stream, for `process`.

        Raises
        ------
        ValueError
            If the first axis was not frozen as None, or a layer is not causal.
        """
        return self.streamer.create_state()

    def process(self, block: Any, state: StreamState, out: Any = None) -> Any:
        """Compute the next steps of a stream, and advance `state`.

        Any split of a sequence into blocks gives what `predict` gives on the sequence. A call that
        raises leaves `state` unchanged.

        Parameters
        ----------
        block : array_like of shape (steps, features), or a list or dict of them
            One step may omit the first axis, and a single feature the second.
        state : StreamState
            From this network's `create_state`. One thread at a time may use it.
        out : numpy.ndarray, or a list or dict of them, optional
            Receives the result: contiguous, and of its shape and dtype. It may be `block`.

        Returns
        -------
        numpy.ndarray of shape (steps, outputs), or a list or dict of them
            Without the first axis for one step, and without a second of size 1 if `block` had none.
        """
        if not isinstance(state, StreamState):
            raise ValueError(f"state must come from create_state(), got {type(state).__name__}")
        return self.streamer.process(block, state, out)

    def jacobian(self, x: Any) -> NDArray[Any]:
        """Return the derivative of each output with respect to each input.

        Parameters
        ----------
        x : array_like, or a list or dict of them
            A batch or a single sample.

        Returns
        -------
        numpy.ndarray of shape (batch, outputs, inputs)
            Samples are flattened, and several inputs or outputs are concatenated. A single sample's
            has no batch axis.
        """
        return self.differentiate(x, None)

    def vjp(self, x: Any, next_grad: Any) -> Any:
        """Return the gradient of ``sum(predict(x) * next_grad)`` with respect to `x`.

        Parameters
        ----------
        x : array_like, or a list or dict of them
            A batch or a single sample.
        next_grad : array_like, or a list or dict of them
            Shaped like the output.

        Returns
        -------
        numpy.ndarray, or a list or dict of them
            Shaped like `x`.
        """
        leaves = self.runtime.output_structure.flatten(next_grad, "next_grad")
        return self.differentiate(x, [as_numeric_array(leaf, "next_grad") for leaf in leaves])

    cdef object differentiate(self, object x, object next_grads):
        """The vector-Jacobian product or, without `next_grads`, the Jacobian."""
        arrays = self._snapshot.network._read_inputs(x)
        cdef Signature signature = self.predictor.find_signature(arrays)
        batch_shape = () if signature.is_single else arrays[0].shape[:1]
        cdef bint is_jacobian = next_grads is None
        if not is_jacobian:
            expected = [batch_shape + shape for shape in signature.output_shapes]
            if [g.shape for g in next_grads] != expected:
                unflatten = self.runtime.output_structure.unflatten
                raise ValueError(f"next_grad must have shape {unflatten(expected)}, got "
                                 f"{unflatten([g.shape for g in next_grads])}")
        if signature.is_single:
            arrays = [array[None] for array in arrays]
            next_grads = next_grads and [g[None] for g in next_grads]
        cdef Py_ssize_t rows = len(arrays[0]), start = 0, stop, failed_row
        cdef cnp.ndarray chunk, gradient = None, result
        cdef char* target
        cdef Workspace workspace = self.lock_workspace(
            signature.input_shapes, any([d != self.dtype for d in signature.input_dtypes]), rows)
        try:
            result = allocate_batch(rows, (workspace.out_width, workspace.width)[not is_jacobian:],
                                    self.predictor.dtype)
            input_dtype = np.dtype(f"f{workspace.input_row_bytes // workspace.width}")
            while start < rows:
                stop = min(start + workspace.capacity, rows)
                chunk = pack_rows(arrays, start, stop, input_dtype)
                if not is_jacobian:
                    gradient = pack_rows(next_grads, start, stop, self.predictor.dtype)
                target = <char*>cnp.PyArray_DATA(result) + start * (cnp.PyArray_NBYTES(result)
                                                                    // rows)
                with nogil:
                    failed_row = workspace.compute_jacobian(
                        <char*>cnp.PyArray_DATA(chunk), target, stop - start
                    ) if is_jacobian else workspace.compute_vjp(
                        <char*>cnp.PyArray_DATA(chunk), <char*>cnp.PyArray_DATA(gradient), target,
                        stop - start)
                if failed_row >= 0:
                    workspace.differentiation.raise_error(start)
                start = stop
                PyErr_CheckSignals()
        finally:
            unlock(&workspace.is_locked)
        if is_jacobian:
            return result[0] if signature.is_single else result
        gradients, start = [], 0
        for shape in signature.input_shapes:
            stop = start + math.prod(shape)
            gradients.append(result[:, start:stop].reshape(batch_shape + shape))
            start = stop
        return self.runtime.input_structure.unflatten(gradients)

    cdef Workspace lock_workspace(self, tuple shapes, bint is_wide, Py_ssize_t rows):
        """The cached workspace or, while another thread uses that, a new one."""
        capacity = round_up_capacity(min(rows, DIFFERENTIATION_ROWS))
        key = Workspace, shapes, is_wide, capacity, get_thread_limit()
        cdef Workspace workspace = <Workspace>self.packed_predictor.executor.get_entry(key)
        if workspace is None or not try_lock(&workspace.is_locked):
            signature = self.packed_predictor.get_signature(shapes, (is_wide,))
            workspace = Workspace(self.packed_predictor, signature, capacity, get_thread_limit())
            workspace.is_locked = True
            self.packed_predictor.executor.add_entry(key, workspace)
        return workspace

    def workspace(self, rows: int = 1) -> Workspace:
        """Return memory for one thread that calls the C functions in `cynn.embed`.

        Parameters
        ----------
        rows : int
            How many rows, or steps of a stream, it computes at a time. A call may pass any number.
        """
        if self._snapshot.has_open_axes:
            return Workspace(self.streamer.predictor, self.streamer.get_signature(False), rows, 1,
                             True)
        signature = self.packed_predictor.get_signature(self._snapshot.input_shapes, (False,))
        return Workspace(self.packed_predictor, signature, rows)
