"""The memory with which one thread runs a frozen network and its derivatives."""

import numpy as np

from cynn.arguments import validate_integer
from cynn.engine.arrays import allocate
from cynn.graph.ir import Mode

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy, memset

from cynn.engine.plan cimport round_up_capacity
from cynn.layers.predictor cimport Predictor, Signature

cnp.import_array()

cdef enum:
    # The buffers of a prediction,
    INPUT = 0
    OUTPUT = 1
    # and those of a differentiation after INPUT.
    OUTPUT_GRAD = 1
    RECORDED_OUTPUT = 2
    INPUT_GRAD = 3


cdef inline void fill_column(char* data, Py_ssize_t rows, Py_ssize_t width, Py_ssize_t itemsize,
                             double value) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(rows):
        if itemsize == 4:
            (<float*>data)[row * width] = value
        else:
            (<double*>data)[row * width] = value


@cython.final
cdef class Workspace(CacheEntry):
    """What `Frozen.workspace` returns. Keep it for as long as its `address` is in use."""

    def __cinit__(self, Predictor predictor not None: Predictor,
                  Signature signature not None: Signature, rows: int, threads: int = 1,
                  is_stream: bool = False) -> None:
        (x,), (out,), dtype = signature.graph.inputs, signature.graph.outputs, predictor.dtype
        self.capacity = round_up_capacity(min(validate_integer("rows", rows), signature.chunk_rows))
        self.width, self.out_width = x.value.width, out.value.width
        self.itemsize, self.input_row_bytes = dtype.itemsize, x.value.row_bytes
        if is_stream:
            self.stream = StreamRunner(predictor, signature, self.capacity)
            self.state = allocate((self.stream.step_plan.state_bytes,), np.uint8)
            self.sequence_state = allocate((self.stream.step_plan.state_bytes,), np.uint8)
            return
        self.prediction = predictor.create_plan(signature, Mode.PREDICT, self.capacity, threads)
        self.differentiation = predictor.create_plan(signature, Mode.DIFFERENTIATE, self.capacity,
                                                     threads)
        size = max(self.prediction.workspace_bytes, self.differentiation.workspace_bytes)
        self.memory = allocate((size,), np.uint8)
        self.prediction.attach(cnp.PyArray_DATA(self.memory), NULL)
        self.differentiation.attach(cnp.PyArray_DATA(self.memory), NULL)
        self.out = allocate((self.capacity, self.out_width), dtype)
        self.next_grad = allocate((self.capacity, self.out_width), dtype)
        self.grad = allocate((self.capacity, self.width), dtype)
        self.nbytes = size + sum([part.nbytes for part in (
            self.prediction, self.differentiation, self.out, self.next_grad, self.grad)])

    @property
    def address(self) -> int:
        """The first argument of the C functions in `cynn.embed`."""
        return <size_t><void*>self

    cdef Py_ssize_t predict(self, const char* x, char* out, Py_ssize_t rows) noexcept nogil:
        cdef Py_ssize_t row = 0
        while row < rows:
            self.prediction.bind(INPUT, x + row * self.input_row_bytes)
            self.prediction.bind(OUTPUT, out + row * self.out_width * self.itemsize)
            if self.prediction.run_forward(min(self.capacity, rows - row)):
                return row
            row += self.capacity
        return -1

    cdef Py_ssize_t predict_sequence(self, const char* x, char* out,
                                     Py_ssize_t rows) noexcept nogil:
        memset(cnp.PyArray_DATA(self.sequence_state), 0, self.stream.step_plan.state_bytes)
        return self.stream.process(cnp.PyArray_DATA(self.sequence_state), x, out, rows)

    cdef Py_ssize_t process(self, const char* x, char* out, Py_ssize_t rows) noexcept nogil:
        return self.stream.process(cnp.PyArray_DATA(self.state), x, out, rows)

    cdef void reset_state(self) noexcept nogil:
        memset(cnp.PyArray_DATA(self.state), 0, self.stream.step_plan.state_bytes)

    cdef int run_forward(self, const char* x, Py_ssize_t rows) noexcept nogil:
        self.differentiation.bind(INPUT, x)
        self.differentiation.bind(RECORDED_OUTPUT, cnp.PyArray_DATA(self.out))
        return self.differentiation.run_forward(rows)

    cdef Py_ssize_t compute_vjp(self, const char* x, const char* next_grad, char* grad,
                                Py_ssize_t rows) noexcept nogil:
        cdef Py_ssize_t row = 0, count
        while row < rows:
            count = min(self.capacity, rows - row)
            if self.run_forward(x + row * self.input_row_bytes, count):
                return row
            self.differentiation.bind(OUTPUT_GRAD, next_grad + row * self.out_width * self.itemsize)
            self.differentiation.bind(INPUT_GRAD, grad + row * self.width * self.itemsize)
            self.differentiation.run_backward(count)
            row += count
        return -1

    cdef Py_ssize_t compute_jacobian(self, const char* x, char* result,
                                     Py_ssize_t rows) noexcept nogil:
        cdef Py_ssize_t first = 0, count, output, row, row_bytes = self.width * self.itemsize
        cdef char* one_hot = <char*>cnp.PyArray_DATA(self.next_grad)
        cdef char* grad = <char*>cnp.PyArray_DATA(self.grad)
        cdef char* column
        self.differentiation.bind(OUTPUT_GRAD, one_hot)
        self.differentiation.bind(INPUT_GRAD, grad)
        while first < rows:
            count = min(self.capacity, rows - first)
            if self.run_forward(x + first * self.input_row_bytes, count):
                return first
            for output in range(self.out_width):
                column = one_hot + output * self.itemsize
                fill_column(column, count, self.out_width, self.itemsize, 1)
                self.differentiation.run_backward(count)
                fill_column(column, count, self.out_width, self.itemsize, 0)
                for row in range(count):
                    memcpy(result + ((first + row) * self.out_width + output) * row_bytes,
                           grad + row * row_bytes, row_bytes)
            first += count
        return -1

    cdef void clear_errors(self) noexcept nogil:
        if self.stream is not None:
            self.stream.check_plan.clear_index_errors()
        else:
            self.prediction.clear_index_errors()
            self.differentiation.clear_index_errors()
