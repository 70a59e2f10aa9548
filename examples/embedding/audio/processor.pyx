# cython: language_level=3, boundscheck=False, wraparound=False
# cython: freethreading_compatible=True
"""What an audio plugin does: allocate once, and then process each block without the GIL."""

import numpy as np

from cynn cimport embed


cdef class Processor:
    """One stream of one channel. Its state carries over from each `run` to the next."""

    cdef embed.Workspace* workspace
    cdef Py_ssize_t block_steps

    def __cinit__(self, frozen, Py_ssize_t block_steps):
        cdef embed.Network* network = embed.open_network(frozen)
        try:
            self.workspace = embed.open_workspace(network, block_steps)
        finally:
            embed.close_network(network)
        self.block_steps = block_steps

    def __dealloc__(self):
        embed.close_workspace(self.workspace)

    def reset(self):
        check_status(embed.reset_state(self.workspace))

    def run(self, const float[::1] signal not None):
        cdef float[::1] out = np.empty(len(signal), np.float32)
        cdef Py_ssize_t start = 0, stop
        cdef int status = embed.OK
        with nogil:
            while start < signal.shape[0] and status == embed.OK:
                stop = min(start + self.block_steps, signal.shape[0])
                status = embed.process(self.workspace, signal[start:stop], out[start:stop])
                start = stop
        check_status(status)
        return np.asarray(out)


cdef int check_status(int status) except -1:
    if status != embed.OK:
        raise ValueError(f"the network must stream one float32 to one; got cynn status {status}")
    return 0
