"""Online learning through cffi, with no compiler."""

from pathlib import Path

import cffi
import numpy as np

import cynn

ffi = cffi.FFI()
ffi.cdef(Path(cynn.get_include(), "cynn_api.h").read_text())
api = ffi.cast("cynn_api *", cynn.embed.API_ADDRESS)

network = cynn.Linear(1, 1)
trainer, shape = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.SGD(0.1)), (1,)
objects = [ffi.cast("void *", id(value)) for value in (trainer, shape, shape)]
learner = ffi.gc(api.open_learner(*objects, 1), api.close_learner)

loss = ffi.new("double *")
for x in np.random.default_rng(0).uniform(-1, 1, 500):
    sample, target = ffi.new("float *", x), ffi.new("float *", 2 * x + 1)
    if status := api.step(learner, ffi.sizeof("float"), sample, 1, target, 1, loss):
        raise RuntimeError(f"cynn status {status}")
print(f"weight {network.weight.item():.3f}, bias {network.bias.item():.3f}")
