# cython: language_level=3, freethreading_compatible=True
"""cynn.embed as another package calls it, for test_embed.py."""

import ctypes

from cython cimport floating
from posix.unistd cimport usleep

from cynn cimport embed

ctypedef long (*Counter)() noexcept nogil

cdef extern from *:
    """
    static volatile int phase;
    """
    int phase


cdef class Caller:
    cdef embed.Workspace* workspace
    cdef embed.Learner* learner
    cdef readonly tuple sizes

    def __init__(self, frozen=None, rows=1, trainer=None, shapes=()):
        cdef embed.Network* network
        if frozen is not None:
            network = embed.open_network(frozen)
            self.sizes = embed.input_size(network), embed.output_size(network)
            self.workspace = embed.open_workspace(network, rows)
            embed.close_network(network)
        if trainer is not None:
            self.learner = embed.open_learner(trainer, shapes[0], shapes[1], rows)

    def __dealloc__(self):
        embed.close_workspace(self.workspace)
        embed.close_learner(self.learner)

    def predict(self, floating[::1] x, floating[::1] out, int repeats=1):
        cdef int status = 0
        with nogil:
            for _ in range(repeats):
                status |= embed.predict(self.workspace, x, out)
        return status

    def process(self, floating[::1] x, floating[::1] out):
        return <int>embed.process(self.workspace, x, out)

    def reset_state(self):
        return <int>embed.reset_state(self.workspace)

    def vjp(self, floating[::1] x, floating[::1] next_grad, floating[::1] grad):
        return <int>embed.vjp(self.workspace, x, next_grad, grad)

    def jacobian(self, floating[::1] x, floating[::1] result):
        return <int>embed.jacobian(self.workspace, x, result)

    def step(self, floating[::1] x, floating[::1] y):
        cdef double loss
        cdef int status = embed.step(self.learner, x, y, &loss)
        return status, loss

    cdef int call_all(self, float[::1] x, float[::1] y, float[::1] out, float[::1] grad,
                      float[::1] jacobian) noexcept nogil:
        if not self.learner:  # a stream of one feature
            return (<int>embed.process(self.workspace, x, out)
                    | <int>embed.process(self.workspace, x[:1], out[:1])
                    | <int>embed.predict(self.workspace, x, out)
                    | <int>embed.reset_state(self.workspace))
        return (<int>embed.predict(self.workspace, x, out)
                | <int>embed.vjp(self.workspace, x, out, grad)
                | <int>embed.jacobian(self.workspace, x, jacobian)
                | <int>embed.step(self.learner, x, y, NULL))

    def count_allocations(self, float[::1] x, float[::1] y, float[::1] out, float[::1] grad,
                          float[::1] jacobian):
        address = ctypes.cast(ctypes.CDLL(None).allocations, ctypes.c_void_p).value
        cdef Counter count = <Counter><size_t>address
        cdef long before = count()
        cdef int status = self.call_all(x, y, out, grad, jacobian)
        return status, count() - before

    def run_while_gil_is_held(self, float[::1] x, float[::1] y, float[::1] out, float[::1] grad,
                              float[::1] jacobian):
        global phase
        with nogil:
            phase = 1
            while phase != 2:
                usleep(100)
            phase = 3 + self.call_all(x, y, out, grad, jacobian)


def hold_gil():
    """Return whether the other thread finished meanwhile."""
    global phase
    with nogil:
        while phase != 1:
            usleep(100)
    phase = 2
    for _ in range(200_000):
        if phase == 2:
            usleep(100)
    return phase == 3
