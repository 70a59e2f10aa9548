# cython: language_level=3, boundscheck=False, wraparound=False
"""A signal of one channel, processed in blocks as an audio callback would."""

from cynn cimport embed


cdef class Stream:
    cdef embed.Workspace* workspace
    cdef Py_ssize_t block_steps

    def __init__(self, frozen, Py_ssize_t block_steps):
        cdef embed.Network* network = embed.open_network(frozen)
        self.block_steps = block_steps
        try:
            self.workspace = embed.open_workspace(network, block_steps)
        finally:
            embed.close_network(network)

    def __dealloc__(self):
        embed.close_workspace(self.workspace)

    def run(self, float[::1] x, float[::1] out):
        """Reset the state and process `x`, whose length is a multiple of `block_steps`."""
        cdef Py_ssize_t block, start, stop
        cdef int status = 0
        with nogil:
            embed.reset_state(self.workspace)
            for block in range(x.shape[0] // self.block_steps):
                start = block * self.block_steps
                stop = start + self.block_steps
                status |= embed.process(self.workspace, x[start:stop], out[start:stop])
        if status:
            raise RuntimeError(f"embed.process returned status {status}")
