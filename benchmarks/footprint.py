"""Measure memory added by training, import time, scaling with rows, and a busy machine."""

import subprocess
import sys
import time
from functools import partial
from statistics import median

import backends
import networks
import numpy as np
from harness import (
    get_peak_megabytes,
    measure_seconds_per_call,
    print_header,
    print_row,
    run_in_processes,
)

import cynn

CASES = {name: networks.create_standard_case(name) for name in networks.STANDARD_CASES}


def measure_added_megabytes(name, library):
    prepare = (
        backends.prepare_cynn_step
        if library == "cynn"
        else partial(backends.prepare_torch_step, threads=2)
    )
    prepare(CASES["tiny"])  # imports, and starts the library
    batches = CASES[name].generate_data(CASES[name].batch, 2)
    CASES[name].generate_data = lambda rows: batches  # the data is not part of what training adds
    before = get_peak_megabytes()
    workload = prepare(CASES[name])
    for _ in range(10):
        workload.call()
    return get_peak_megabytes() - before


def measure_steps_per_second(name, threads, start):
    workload, steps = backends.prepare_cynn_step(CASES[name], threads), 0
    time.sleep(start - time.time())
    while time.time() < start + 2:
        workload.call()
        steps += 1
    return steps / 2


def measure_throughput(name, processes, threads):
    return sum(
        run_in_processes(
            measure_steps_per_second, name, threads, time.time() + 1.5, count=processes
        )
    )


def main():
    print_header("Peak memory added by training, MB", "cynn", "PyTorch")
    for name in "convbn", "vgg":
        print_row(
            name,
            *(
                run_in_processes(measure_added_megabytes, name, library)[0]
                for library in ("cynn", "torch")
            ),
        )

    print_header(
        "Steps a second over one default run", "Two runs at once, together", "Eight threads"
    )
    for name in "surrogate", "mlp", "convbn":
        single_process_rate = measure_throughput(name, 1, None)
        print_row(
            name,
            measure_throughput(name, 2, None) / single_process_rate,
            measure_throughput(name, 1, 8) / single_process_rate,
        )

    print_header("Time for ten times the rows, over", "fit", "predict")
    case, times = CASES["tabular"], []
    trainer = cynn.Trainer(case.network, case.loss, case.optimizer)
    for rows in 10**5, 10**6:
        x, y = (array[0] for array in case.generate_data(rows, 1))
        calls = (
            partial(trainer.fit, x, y, batch_size=64, verbose=False),
            partial(case.network.predict, x),
        )
        times.append([measure_seconds_per_call(call, 1) for call in calls])
    print_row("100,000 rows", *np.divide(times[1], times[0]))

    code = (
        "import numpy, time; t = time.perf_counter(); import cynn; print(time.perf_counter() - t)"
    )
    seconds = [float(subprocess.check_output([sys.executable, "-Pc", code])) for _ in range(9)]
    print(f"\nimport cynn, after NumPy: {1e3 * median(seconds):.0f} ms")


if __name__ == "__main__":
    main()
