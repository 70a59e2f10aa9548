"""Optimizers, and the update that binds one to some parameters."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.arguments import is_sequence, validate_real
from cynn.engine.arrays import allocate
from cynn.engine.locks import LockFlag
from cynn.layers.copying import bind_arguments, construct
from cynn.signatures import ConstructorSignature
from cynn.training.python_overrides import update_parameters

cimport cython
cimport numpy as cnp
from libc.math cimport pow, sqrt

from cynn.engine.arrays cimport is_contiguous_array
from cynn.engine.gradient_buffer cimport (
    Span, count_update_partitions, intersect_partition, pad_to_cache_line,
)
from cynn.engine.locks cimport TryLock
from cynn.engine.team cimport run_tasks
from cynn.engine.threads cimport get_thread_limit
from cynn.kernels.cpu cimport flush_subnormals, restore_subnormals
from cynn.kernels.dispatch cimport get_kernels
from cynn.layers.runtime cimport LayerState, Runtime

cnp.import_array()


cdef class Optimizer:
    """The base of the optimizers. One written in Python overrides `_update`.

    Parameters
    ----------
    lr : float
        The learning rate. It may be changed between steps.
    """

    __signature__ = ConstructorSignature()

    def __cinit__(self, *args: Any, **kwargs: Any) -> None:
        self.arguments, self._state, self._flag, self.rate = (args, kwargs), {}, LockFlag(), 1e-3

    def __init__(self, lr: float = 1e-3) -> None:
        self.lr = lr

    @property
    def lr(self) -> float:
        return self.rate

    @lr.setter
    def lr(self, value: float) -> None:
        self.rate = validate_real("lr", value, 0)

    @property
    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"<{self.name} lr={self.lr:g}>"

    def config(self) -> dict[str, Any]:
        """Return the keyword arguments that build this optimizer again."""
        arguments = self.arguments
        if type(self).__init__ is Optimizer.__init__:
            arguments = (), {"lr": self.lr}
        return bind_arguments(self, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.lr, self._state, getattr(self, "__dict__", {})
        return construct, (type(self), self.config()), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.lr, states, attributes = state
        self.last_key = None
        self._state.update({key: self._copy_state(entry) for key, entry in states.items()})
        if attributes:
            vars(self).update(attributes)

    def _copy_state(self, state: dict[str, Any]) -> dict[str, Any]:
        if self._moments is None:
            return dict(state)
        copies = {name: allocate(array.shape, array.dtype) for name, array in state.items()}
        for name, array in state.items():
            copies[name][...] = array
        return copies

    @property
    def _moments(self) -> tuple[str, ...] | None:
        """What a compiled optimizer keeps for each parameter."""
        return None

    def _update(self, value: NDArray[Any], grad: NDArray[Any], state: dict[str, Any]) -> None:
        """Change one parameter's `value` in place. `state` is its own, and starts empty."""
        raise NotImplementedError(f"{self.name} must override _update")

    def _update_network(self, network: Layer) -> None:
        """`Layer.update`."""
        cdef Runtime runtime = network._runtime
        cdef TryLock lock = TryLock((*runtime.states, self._flag))
        cdef Update update
        cdef StepStatus status
        lock.acquire()
        try:
            key = runtime, runtime.get_modes(False)
            if self.last_key != key:
                entries = [(layer, parameter, parameter.grad_storage) for layer in runtime.layers
                           for parameter in layer._get_parameters()
                           if parameter.trained and layer.trainable]
                self.last_update, self.last_key = Update(self, entries, network.dtype), key
            update = self.last_update
            with nogil:
                status = update.run(1, update.compute_norm(), 1)
            error, update.error = update.error, None
        finally:
            lock.release()
        if status == RAISED:
            raise error
        if status == NOT_FINITE:
            raise FloatingPointError(f"the gradients of {network.name} are not finite, or too "
                                     "large for a step; nothing was changed")

    cdef OptimizerParams get_params(self, int64_t steps, double scale, double rate) noexcept nogil:
        return OptimizerParams(scale, self.weight_decay, rate, 0, 0, 0, 1, False)


@cython.final
cdef class SGD(Optimizer):
    """Stochastic gradient descent, by PyTorch's formulas.

    Parameters
    ----------
    lr : float
    momentum : float
    nesterov : bool
    weight_decay : float
        Adds ``weight_decay * value`` to the gradient of every parameter.
    """

    cdef readonly double momentum
    cdef readonly bint nesterov

    def __init__(self, lr: float, *, momentum: float = 0, nesterov: bool = False,
                 weight_decay: float = 0) -> None:
        self.lr, self.momentum = lr, validate_real("momentum", momentum, 0, 1)
        self.nesterov, self.weight_decay = nesterov, validate_real("weight_decay", weight_decay, 0)
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above 0")

    def config(self) -> dict[str, Any]:
        return {"lr": self.lr, "momentum": self.momentum, "nesterov": self.nesterov,
                "weight_decay": self.weight_decay}

    @property
    def _moments(self) -> tuple[str, ...] | None:
        return ("velocity",) if self.momentum else ()

    cdef OptimizerParams get_params(self, int64_t steps, double scale, double rate) noexcept nogil:
        return OptimizerParams(scale, self.weight_decay, rate, self.momentum, 0, 0, 1,
                               self.nesterov)


cdef class Adaptive(Optimizer):
    cdef double first_beta, second_beta
    cdef readonly double eps
    cdef bint decoupled
    cdef public bint _raw_eps  # as in the Adam paper's faster form, which scikit-learn uses

    cdef int configure(self, lr, betas, eps, weight_decay) except -1:
        if not is_sequence(betas) or len(betas) != 2:
            raise ValueError(f"betas must be two numbers, got {betas!r}")
        self.first_beta, self.second_beta = [validate_real("betas", b, 0, below=1) for b in betas]
        self.lr, self.eps = lr, validate_real("eps", eps, 0)
        self.weight_decay = validate_real("weight_decay", weight_decay, 0)
        return 0

    def config(self) -> dict[str, Any]:
        return {"lr": self.lr, "betas": (self.first_beta, self.second_beta), "eps": self.eps,
                "weight_decay": self.weight_decay}

    @property
    def _moments(self) -> tuple[str, ...] | None:
        return "mean", "square"

    cdef OptimizerParams get_params(self, int64_t steps, double scale, double rate) noexcept nogil:
        cdef double sqrt_bias_correction = sqrt(1 - pow(self.second_beta, steps + 1))
        cdef double eps = self.eps if self._raw_eps else self.eps * sqrt_bias_correction
        return OptimizerParams(
            scale=scale, decay=0 if self.decoupled else self.weight_decay,
            rate=rate * sqrt_bias_correction / (1 - pow(self.first_beta, steps + 1)),
            momentum=self.first_beta, square_momentum=self.second_beta,
            eps=max(eps, 1e-37),  # never 0 / 0
            decay_factor=1 - rate * self.weight_decay if self.decoupled else 1, nesterov=False)


@cython.final
cdef class Adam(Adaptive):
    """Adam, by PyTorch's formulas. It counts steps for each parameter.

    Parameters
    ----------
    lr : float
    betas : pair of float
    eps : float
    weight_decay : float
        Adds ``weight_decay * value`` to the gradient of every parameter.
    """

    def __init__(self, lr: float = 1e-3, *, betas: tuple[float, float] = (0.9, 0.999),
                 eps: float = 1e-8, weight_decay: float = 0) -> None:
        self.configure(lr, betas, eps, weight_decay)


@cython.final
cdef class AdamW(Adaptive):
    """`Adam`, but `weight_decay` shrinks every parameter by ``lr * weight_decay`` each step."""

    def __init__(self, lr: float = 1e-3, *, betas: tuple[float, float] = (0.9, 0.999),
                 eps: float = 1e-8, weight_decay: float = 0.01) -> None:
        self.configure(lr, betas, eps, weight_decay)
        self.decoupled = True


cdef char* retain_data(list references, object array, object dtype, tuple shape,
                       str description) except NULL:
    if not is_contiguous_array(array, np.dtype(dtype).num) or array.size != math.prod(shape):
        raise ValueError(f"{description} has shape {np.shape(array)}, expected a contiguous "
                         f"{np.dtype(dtype)} array of shape {shape}")
    references.append(array)
    return <char*>cnp.PyArray_DATA(<cnp.ndarray>array)


cdef struct UpdateTask:
    void* update
    double scale, rate


cdef void run_update_task(void* data, int index) noexcept nogil:
    cdef UpdateTask* task = <UpdateTask*>data
    (<Update>task.update).run_partition(index, task.scale, task.rate)


@cython.final
cdef class Update:
    """An optimizer bound to a list of (layer, Parameter, gradient)."""

    def __cinit__(self, Optimizer optimizer not None: Optimizer, list entries: list[Any],
                  dtype: Any, partition_count: int | None = None) -> None:
        self.optimizer, self.entries, self.kernels = optimizer, entries, get_kernels(dtype)
        moments = optimizer._moments
        self.is_python, self.references, self.count = moments is None, [], len(entries)
        size = (self.count + 1) * sizeof(Target)
        self.targets = <Target*>retain_data(self.references, np.zeros(size, np.uint8), np.uint8,
                                            (size,), "")
        cdef Target* target
        for index, (layer, parameter, grad) in enumerate(entries):
            shape, description = parameter.storage.shape, f"{layer.name}'s {parameter.name}"
            target = &self.targets[<Py_ssize_t>index]
            target.offset, target.size = self.total_size, parameter.storage.size
            target.value = retain_data(self.references, parameter.storage, dtype, shape,
                                       description)
            target.grad = retain_data(self.references, grad, dtype, shape, description)
            target.lr_scale = &(<LayerState?>layer._layer_state).lr_scale
            self.total_size += pad_to_cache_line(target.size)
            if self.is_python:
                continue
            state = optimizer._state.setdefault((layer, parameter.name), {})
            for name in ("steps", *moments):
                if name not in state:
                    state[name] = (np.zeros(1, np.int64) if name == "steps"
                                   else allocate(shape, dtype))
            description = f"the optimizer state for {description}"
            target.steps = <int64_t*>retain_data(self.references, state["steps"], np.int64, (1,),
                                                 description)
            for position, name in enumerate(moments):
                target.moments[<int>position] = retain_data(self.references, state[name], dtype,
                                                            shape, description)
        self.partition_count = partition_count or count_update_partitions(
            self.total_size, self.kernels, get_thread_limit())

    cdef double compute_norm(self) noexcept nogil:
        cdef double squares = 0
        cdef Py_ssize_t index
        for index in range(self.count):
            squares += self.kernels.sum_squares(self.targets[index].grad, self.targets[index].size)
        return sqrt(squares)

    cdef StepStatus run(self, double scale, double norm, double lr_factor) noexcept nogil:
        cdef double rate = self.optimizer.rate * lr_factor, max_lr_scale = 1
        cdef double limit = 1e37 if self.kernels.itemsize == 4 else 1e306
        cdef Py_ssize_t i
        for i in range(self.count):
            max_lr_scale = max(max_lr_scale, self.targets[i].lr_scale[0])
        # Neither the step nor, for Adam, a squared gradient may overflow.
        if not (max(norm, 1.) * rate * max_lr_scale < limit
                and norm * (norm if self.targets[0].moments[1] else 1) < limit):
            return NOT_FINITE
        if self.is_python:
            return self.run_in_python(scale, rate)
        cdef UpdateTask task = UpdateTask(<void*>self, scale, rate)
        run_tasks(run_update_task, &task, self.partition_count)
        for i in range(self.count):
            self.targets[i].steps[0] += 1
        return DONE

    cdef void run_partition(self, int index, double scale, double rate) noexcept nogil:
        cdef unsigned long mode = flush_subnormals()
        cdef int64_t steps = -1
        cdef double lr_scale = -1
        cdef OptimizerParams params
        cdef Target* target
        cdef Span span
        cdef Py_ssize_t i, offset
        for i in range(self.count):
            target = &self.targets[i]
            span = intersect_partition(target.offset, target.size, self.total_size, index,
                                       self.partition_count)
            if span.count <= 0:
                continue
            if target.steps[0] != steps or target.lr_scale[0] != lr_scale:
                steps, lr_scale = target.steps[0], target.lr_scale[0]
                params = self.optimizer.get_params(steps, scale, rate * lr_scale)
            offset = span.start * self.kernels.itemsize
            if target.moments[1]:
                self.kernels.adam(&params, target.value + offset, target.grad + offset,
                                  target.moments[0] + offset, target.moments[1] + offset,
                                  span.count)
            else:
                self.kernels.sgd(&params, target.value + offset, target.grad + offset,
                                 target.moments[0] + offset if target.moments[0] else NULL,
                                 span.count)
        restore_subnormals(mode)

    cdef StepStatus run_in_python(self, double scale, double rate) noexcept with gil:
        try:
            is_finite = update_parameters(self.optimizer, self.entries, scale, rate)
            return DONE if is_finite else NOT_FINITE
        except BaseException as error:
            self.error = error
            return RAISED
