"""Run a forward graph: for any sample shapes and row count, from any number of threads."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.graph.ir import Graph, Mode, PlanOptions
from cynn.graph.planner import make_plan
from cynn.graph.precision import center_before_narrowing

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals

from cynn.engine.arrays cimport (
    allocate_batch, as_contiguous_array, exceeds_float32, has_shape, is_contiguous_array,
    tag_output,
)
from cynn.engine.plan cimport FORWARD_SECTION, PREPARE_SECTION, round_up_capacity
from cynn.engine.threads cimport get_thread_limit

cnp.import_array()

# A large batch runs in chunks. A chunk's inputs take about the first of these sizes, and its widest
# value up to the second: most values are only ever stored a microbatch at a time.
cdef Py_ssize_t CHUNK_BYTES = 4 << 20, MAX_CHUNK_BYTES = 32 << 20
cdef Py_ssize_t ROWS_PER_THREAD = 16, MAX_CHUNK_ROWS = 16384
cdef Py_ssize_t NODE_BYTES = 1024


cdef inline bint is_wide_array(cnp.dtype array_dtype, cnp.dtype dtype) noexcept:
    return dtype.type_num == cnp.NPY_FLOAT and exceeds_float32(array_dtype)


cpdef tuple find_wide_arrays(list arrays, cnp.dtype dtype):
    """For each array, whether converting it to `dtype` could round it."""
    return tuple([is_wide_array(array.dtype, dtype) for array in arrays])


@cython.final
cdef class Signature(CacheEntry):
    """The graph for one kind of input, and its plans."""

    def __cinit__(self, graph: Graph, tuple is_wide: tuple[bool, ...], is_single: bool) -> None:
        self.graph, self.is_single, self.threads = graph, is_single, get_thread_limit()
        self.is_wide = is_wide
        self.input_shapes = tuple([tensor.shape for tensor in graph.inputs])
        self.output_shapes = tuple([tensor.shape for tensor in graph.outputs])
        self.input_dtypes = tuple([tensor.value.dtype for tensor in graph.inputs])
        self.row_bytes = tuple([tensor.value.row_bytes for tensor in graph.inputs + graph.outputs])
        self.output_tags = tuple([
            operation if operation is not None and operation.outputs_probabilities else None
            for operation in graph.describe_output_operations()])
        is_simple = len(graph.inputs) == len(graph.outputs) == 1
        self.first_type_number = self.input_dtypes[0].num if is_simple else -1

        max_row_bytes = max(self.row_bytes + tuple([y.value.row_bytes for node in graph.nodes
                                                    for y in node.outputs]))
        rows = max(CHUNK_BYTES // sum(self.row_bytes[:len(graph.inputs)]),
                   ROWS_PER_THREAD * self.threads)
        rows = min(rows, MAX_CHUNK_BYTES // max_row_bytes, MAX_CHUNK_ROWS)
        self.chunk_rows = round_up_capacity(rows // 2 + 1)
        self.idle_plans = [None] * int(self.chunk_rows).bit_length()
        self.nbytes = NODE_BYTES * (1 + len(graph.nodes))


@cython.final
cdef class Predictor:
    """Each call takes a plan and a workspace from the executor, and so has memory of its own.

    Parameters
    ----------
    trace : callable
        Returns the simplified graph for a tuple of sample shapes.
    dtype : numpy.dtype
    frozen : bool
        The parameters never change, so the plans share what they prepare from them.
    executor : Executor, optional
    """

    def __cinit__(self, trace: Callable[..., Graph], cnp.dtype dtype not None: np.dtype[Any],
                  frozen: bool = False, Executor executor: Executor | None = None) -> None:
        self.trace, self.dtype, self.frozen = trace, dtype, frozen
        self.executor = Executor() if executor is None else executor

    cpdef Signature get_signature(self, tuple shapes, tuple is_wide, bint is_single=False):
        key = (shapes, is_wide, is_single, get_thread_limit())
        cdef Signature signature = <Signature>self.executor.get_entry(key)
        if signature is None:
            graph = center_before_narrowing(self.trace(shapes), is_wide)
            signature = Signature(graph, is_wide, is_single)
            self.executor.add_entry(key, signature)
        return signature

    cdef Signature find_signature(self, list arrays):
        """Read the arrays as a batch or, where that fails, as one sample."""
        cdef Signature signature
        with cython.critical_section(self):
            signature = self.last
        if signature is not None and matches_arrays(signature, arrays, self.dtype):
            self.executor.mark_used(signature)
            return signature
        shapes = tuple([array.shape for array in arrays])
        is_wide = find_wide_arrays(arrays, self.dtype)
        # This entry exists only where reading the same shapes as a batch has failed.
        signature = <Signature>self.executor.get_entry((shapes, is_wide, True, get_thread_limit()))
        if signature is None:
            try:
                if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
                    raise ValueError("x must be a sample, or a batch with the same number of rows "
                                     f"in each array; got the shapes {list(shapes)}")
                signature = self.get_signature(tuple([shape[1:] for shape in shapes]), is_wide)
            except ValueError as batch_error:
                if not any(shapes):
                    raise
                try:
                    signature = self.get_signature(shapes, is_wide, True)
                except Exception:
                    batch_error.add_note(f"The first axis of {' and '.join(map(str, shapes))} "
                                         "was read as the rows of a batch.")
                    raise batch_error from batch_error.__cause__
        with cython.critical_section(self):
            self.last = signature
        return signature

    cdef Signature match_last(self, object x):
        """The last call's signature, if `x` is its only input and needs no conversion or chunks."""
        cdef Signature last
        with cython.critical_section(self):
            last = self.last
        if (last is None or not is_contiguous_array(x, last.first_type_number)
                or not has_shape(x, not last.is_single, last.input_shapes[0])
                or not (last.is_single or 0 < cnp.PyArray_DIM(x, 0) <= last.chunk_rows)
                or last.threads != get_thread_limit()):
            return None
        self.executor.mark_used(last)
        return last

    cpdef Plan create_plan(self, Signature signature, object mode, Py_ssize_t capacity,
                           int threads):
        options = PlanOptions(mode, self.dtype, capacity, threads, self.frozen)
        return make_plan(signature.graph, options, self.executor.shared_arrays)

    cdef double run_chunk(self, Signature signature, const void** buffers, Py_ssize_t rows,
                          Py_ssize_t first_row) except? -1:
        """Return the sum of the rows' losses, if the graph has any."""
        cdef Py_ssize_t power = 0, index
        while 1 << power < rows:
            power += 1
        cdef Plan plan
        with cython.critical_section(signature):
            plan = <Plan>signature.idle_plans[power]
            if plan is not None:
                signature.idle_plans[power], plan.next_idle = plan.next_idle, None
        if plan is None:
            plan = self.create_plan(signature, Mode.PREDICT, 1 << power, signature.threads)
            self.executor.grow_entry(signature, plan.nbytes)
        cdef cnp.ndarray workspace = self.executor.acquire_workspace(plan)
        for index in range(len(signature.row_bytes)):
            plan.bind(index, buffers[index])
        try:
            plan.run_or_raise(PREPARE_SECTION, FORWARD_SECTION, rows, first_row)
            return plan.take_loss() if plan.loss_count else 0
        finally:
            self.executor.release_workspace(workspace)
            with cython.critical_section(signature):
                plan.next_idle = <Plan>signature.idle_plans[power]
                signature.idle_plans[power] = plan

    cdef object run_array(self, Signature signature, cnp.ndarray x, cnp.ndarray out):
        """For a signature from `match_last`. The caller has checked `out`, or passes None."""
        cdef Py_ssize_t rows = 1 if signature.is_single else cnp.PyArray_DIM(x, 0)
        cdef const void* buffers[2]
        if out is None:
            out = allocate_output(signature, 0, rows, self.dtype)
        buffers[0], buffers[1] = cnp.PyArray_DATA(x), cnp.PyArray_DATA(out)
        self.run_chunk(signature, buffers, rows, 0)
        return out

    cdef list run(self, Signature signature, list arrays, list outputs, double* loss,
                  Py_ssize_t first_row=0):
        """The arrays are converted a chunk at a time. The caller has checked any `outputs`."""
        cdef Py_ssize_t rows = 1 if signature.is_single else arrays[0].shape[0]
        cdef Py_ssize_t input_count = len(arrays), start = 0, count, index
        cdef cnp.npy_intp buffer_count = len(signature.row_bytes)
        cdef cnp.ndarray table = cnp.PyArray_SimpleNew(1, &buffer_count, cnp.NPY_INTP)
        cdef const void** buffers = <const void**>cnp.PyArray_DATA(table)
        cdef cnp.dtype dtype
        cdef double total = 0
        if outputs is None:
            outputs = [allocate_output(signature, index, rows, self.dtype)
                       for index in range(len(signature.output_shapes))]
        while start < rows:
            count, converted = min(rows - start, signature.chunk_rows), []
            for index, array in enumerate(arrays + outputs):
                dtype = signature.input_dtypes[index] if index < input_count else self.dtype
                if is_contiguous_array(array, dtype.type_num):
                    buffers[index] = (<char*>cnp.PyArray_DATA(<cnp.ndarray>array)
                                      + start * <Py_ssize_t>signature.row_bytes[index])
                else:
                    array = as_contiguous_array(
                        array if count == rows else array[start:start + count], dtype)
                    converted.append(array)
                    buffers[index] = cnp.PyArray_DATA(<cnp.ndarray>array)
            total += self.run_chunk(signature, buffers, count, first_row + start)
            start += count
            if start < rows:
                PyErr_CheckSignals()
        if loss:
            loss[0] = total
        return outputs

    def run_batch(self, list arrays not None: list[NDArray[Any]],
                  first_row: int = 0) -> tuple[list[NDArray[Any]], float]:
        """Return the outputs and the summed loss, for numeric arrays of one length."""
        if len({len(array) for array in arrays}) != 1:
            raise ValueError("the arrays must have the same number of rows")
        cdef double loss = 0
        signature = self.get_signature(tuple([array.shape[1:] for array in arrays]),
                                       find_wide_arrays(arrays, self.dtype))
        if not signature.graph.outputs:
            return [], loss
        outputs = self.run(signature, arrays, None, &loss, first_row)
        return outputs, loss


cdef bint matches_arrays(Signature signature, list arrays, cnp.dtype dtype) except -1:
    """Whether `find_signature` would return `signature`, without building a key."""
    cdef Py_ssize_t index
    cdef cnp.ndarray array
    if len(arrays) != len(signature.input_shapes) or signature.threads != get_thread_limit():
        return False
    for index in range(len(arrays)):
        if not cnp.PyArray_CheckExact(arrays[index]):
            return False
        array = <cnp.ndarray>arrays[index]
        if not has_shape(array, not signature.is_single, signature.input_shapes[index]) or (
                is_wide_array(array.descr, dtype) != (signature.is_wide[index] is True)):
            return False
        if not signature.is_single and (cnp.PyArray_DIM(array, 0)
                                        != cnp.PyArray_DIM(<cnp.ndarray>arrays[0], 0)):
            return False
    return True


cdef inline cnp.ndarray allocate_output(Signature signature, Py_ssize_t index, Py_ssize_t rows,
                                        cnp.dtype dtype):
    cdef cnp.ndarray array = allocate_batch(-1 if signature.is_single else rows,
                                            signature.output_shapes[index], dtype)
    operation = signature.output_tags[index]
    return array if operation is None else tag_output(array, operation, True)
