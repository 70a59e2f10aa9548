"""Call descent.f90, after building it in the current directory."""

import ctypes

import numpy as np

import cynn

library = ctypes.PyDLL("./libdescent.so")  # keeps the GIL, and raises any exception that is set
array = np.ctypeslib.ndpointer(np.float64, flags="C")
library.minimize_output.argtypes = ctypes.py_object, array, ctypes.c_ssize_t, ctypes.c_ssize_t

point = cynn.Input(2)
model = cynn.Model(point, ((point - [3, -1]) ** 2).sum(axis=1))
x = np.zeros(2)
status = library.minimize_output(model.astype(np.float64).freeze(), x, x.size, 100)
print(f"status {status}, minimum at {x[0]:.3f}, {x[1]:.3f}")
