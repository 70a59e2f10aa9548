"""Time an epoch on one thread per rank: mpiexec -n N python benchmarks/ranks.py."""

import time

import networks

import cynn
from cynn import mpi

cynn.set_num_threads(1)
for case in map(networks.create_standard_case, ["surrogate", "mlp", "convbn"]):
    trainer = cynn.Trainer(case.network, case.loss, case.optimizer)
    trainer = mpi.distribute(trainer) if mpi.size > 1 else trainer
    x, y = (mpi.shard(array[0]).copy() for array in case.generate_data(200 * case.batch, 1))
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        trainer.fit(x, y, batch_size=case.batch, verbose=False)
        seconds.append(time.perf_counter() - start)
    if mpi.rank == 0:
        print(f"{case.name}: {1e3 * sorted(seconds)[2]:.1f} ms")
