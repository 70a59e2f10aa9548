"""A feedback loop in Numba, whose controller is a streaming network."""

import numba
import numpy as np

import cynn

process = cynn.embed.get_ctypes_function("process")


@numba.njit(nogil=True)
def simulate(workspace, target, step_count):
    error, command, position = np.empty(1, np.float32), np.empty(1, np.float32), 0.0
    for _ in range(step_count):
        error[0] = target - position
        if process(workspace, 4, error.ctypes.data, 1, command.ctypes.data, 1):
            raise ValueError("the network must stream one float32 to one")
        position += 0.1 * command[0]
    return position


controller = cynn.Conv1d(1, 1, 2, padding="causal")
controller.weight = [[[-0.5, 1.5]]]  # proportional and derivative terms
workspace = controller.freeze((None, 1)).workspace()  # keep it while its address is in use
print(f"position {simulate(workspace.address, 2.0, 200):.3f}")
