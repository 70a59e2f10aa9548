"""Python bindings of the kernel table. None is passed as NULL, and nothing is validated."""

import mmap

import numpy as np

from posix.mman cimport PROT_NONE, mprotect

from cynn.kernels cimport table
from cynn.kernels.dispatch cimport get_kernels

ACTIVATION_KINDS = {
    "identity": table.IDENTITY, "relu": table.RELU, "sigmoid": table.SIGMOID, "tanh": table.TANH,
    "leaky_relu": table.LEAKY_RELU, "elu": table.ELU, "gelu": table.GELU,
    "gelu_tanh": table.GELU_TANH, "softplus": table.SOFTPLUS, "swish": table.SWISH,
    "hard_swish": table.HARD_SWISH, "mish": table.MISH, "exp": table.EXP, "log": table.LOG,
    "sqrt": table.SQRT, "sin": table.SIN, "cos": table.COS, "abs": table.ABS, "power": table.POWER,
    "clip": table.CLIP, "affine": table.AFFINE,
}
BINARY_KINDS = {
    "add": table.ADD, "subtract": table.SUBTRACT, "multiply": table.MULTIPLY,
    "divide": table.DIVIDE, "pow": table.POW, "maximum": table.MAXIMUM_OF,
    "minimum": table.MINIMUM_OF, "greater_step": table.GREATER_STEP,
}


cdef void* get_address(array) except? NULL:
    return NULL if array is None else <void*><size_t>array.ctypes.data


cdef table.ActivationParams make_activation(activation) except *:
    """From a tuple of the kind's name and up to two parameters."""
    name, parameter, second_parameter = (*activation, 0.0, 0.0)[:3]
    return table.ActivationParams(ACTIVATION_KINDS[name], parameter, second_parameter)


def copy_before_guard_page(array):
    """A copy that ends at an inaccessible page, so that an access past its end faults."""
    cdef size_t size = (array.nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    if mprotect(<char*>get_address(memory) + size, mmap.PAGESIZE, PROT_NONE):
        raise OSError("mprotect failed")
    result = memory[size - array.nbytes:size].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def allocate_output(shape, dtype):
    return copy_before_guard_page(np.full(shape, np.nan, dtype))


def activate(activation, x):
    out = allocate_output(x.shape, x.dtype)
    get_kernels(x.dtype).activate(make_activation(activation), get_address(x), get_address(out),
                                  x.size)
    return out


def activate_backward(activation, saved, next_grad):
    grad = allocate_output(saved.shape, saved.dtype)
    get_kernels(saved.dtype).activate_backward(make_activation(activation), get_address(saved),
                                               get_address(next_grad), get_address(grad), grad.size)
    return grad


def activate_derivatives(activation, x, orders=(0, 1, 2)):
    outputs = [allocate_output(x.shape, x.dtype) if k in orders else None for k in range(3)]
    cdef void* addresses[3]
    for k in range(3):
        addresses[k] = get_address(outputs[k])
    get_kernels(x.dtype).activate_derivatives(make_activation(activation), get_address(x),
                                              addresses, x.size)
    return outputs


def activate_derivatives_backward(activation, x, next_grads):
    grad = allocate_output(x.shape, x.dtype)
    cdef const void* addresses[3]
    for k in range(3):
        addresses[k] = get_address(next_grads[k])
    get_kernels(x.dtype).activate_derivatives_backward(make_activation(activation), get_address(x),
                                                       addresses, get_address(grad), x.size)
    return grad


def apply_binary(name, a, b):
    out = allocate_output(a.shape, a.dtype)
    get_kernels(a.dtype).apply_binary(BINARY_KINDS[name], get_address(a), get_address(b),
                                      get_address(out), a.size)
    return out


def apply_binary_backward(name, a, b, next_grad, requires_grads=(True, True)):
    grads = [allocate_output(next_grad.shape, next_grad.dtype) if required else None
             for required in requires_grads]
    get_kernels(next_grad.dtype).apply_binary_backward(
        BINARY_KINDS[name], get_address(a), get_address(b), get_address(next_grad),
        get_address(grads[0]), get_address(grads[1]), next_grad.size)
    return grads


def get_element_strides(array):
    return [stride // array.itemsize for stride in array.strides]


def pack(b, for_gemv=False):
    cdef const table.Kernels* kernels = get_kernels(b.dtype)
    depth, columns = b.shape
    row_stride, column_stride = get_element_strides(b)
    size = (kernels.get_gemv_packed_size if for_gemv else kernels.get_packed_size)(depth, columns)
    packed = allocate_output(size, b.dtype)
    (kernels.pack_gemv if for_gemv else kernels.pack)(get_address(b), depth, columns, row_stride,
                                                      column_stride, get_address(packed))
    return packed


def gemv(x, packed_weights, bias, out, activation):
    cdef table.GemvArgs args = table.GemvArgs(
        get_address(x), get_address(packed_weights), get_address(bias), get_address(out), x.size,
        out.size, make_activation(activation))
    get_kernels(x.dtype).select_gemv(args.depth, args.columns, args.activation)(&args)


def gemm(a, b, c, bias=None, activation=("identity",), accumulate=False, packed=False,
         partition_count=1):
    source = pack(b) if packed else b
    cdef table.GemmArgs args = table.make_gemm_args(get_address(a), get_address(source),
                                                    get_address(c), len(a), len(b), c.shape[1])
    args.a_row_stride, args.a_column_stride = get_element_strides(a)
    args.b_row_stride, args.b_column_stride = get_element_strides(b)
    args.c_row_stride = get_element_strides(c)[0]
    args.bias, args.activation = get_address(bias), make_activation(activation)
    args.accumulate, args.packed = accumulate, packed
    # In reverse, so that a write past the end of a partition corrupts a finished one.
    for index in reversed(range(partition_count)):
        get_kernels(a.dtype).gemm_partition(&args, index, partition_count)
