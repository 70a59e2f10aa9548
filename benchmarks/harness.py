"""Side-by-side timing: a process for each backend, alternating rounds, medians.

A backend is a picklable function that returns a Workload, or None if it does not support the case.
Backends whose names start with "cynn" are cynn's; the others are its peers.
"""

import argparse
import multiprocessing
import os
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the reference models

ROUNDS = 9
ROUND_SECONDS = 0.04
ELIMINATION_RATIO = 3  # a peer this many times slower than another skips the remaining rounds
BASELINE = "cynn baseline"  # this backend imports cynn from `Benchmark.baseline_path`

# Without these, PyTorch loses much of a step to page faults.
PEER_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**30)}


class Workload(NamedTuple):
    call: Callable  # what is timed
    result: object  # must agree between backends: the first loss, the output, or None
    step_count: int = 1  # per call


def create_parser(description):
    """Return a parser with the options that set the time budget."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="per measurement")
    parser.add_argument("--seconds", type=float, default=ROUND_SECONDS, help="per round")
    return parser


def measure_seconds_per_call(call, budget_seconds=ROUND_SECONDS):
    """Return the median over groups of calls, after one call that wakes the threads."""
    start = time.perf_counter()
    call()
    times, count = [time.perf_counter() - start], 1
    if times[0] > 5 * budget_seconds:
        return times[0]
    times, end = [], time.perf_counter() + budget_seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(count):
            call()
        times.append((time.perf_counter() - start) / count)
        count = max(1, int(0.003 / times[-1]))
    return statistics.median(times)


def get_peak_megabytes():
    """Unlike ru_maxrss, VmHWM is not inherited from the parent process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_in_processes(function, *arguments, count=1):
    """Return the results of `count` concurrent calls, each in a new process."""
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(function, *arguments) for _ in range(count)]
        return [future.result() for future in futures]


def run_worker(pipe, budget_seconds):
    """Serve `(key, prepare, *arguments)` by preparing a workload, and `(key,)` by timing it."""
    workloads = {}
    while True:
        try:
            key, *request = pipe.recv()
        except EOFError:
            return
        if request:
            workload = workloads[key] = request[0](*request[1:])
            pipe.send(workload and [workload.result])
        else:
            workload = workloads[key]
            pipe.send(measure_seconds_per_call(workload.call, budget_seconds) / workload.step_count)


class Benchmark:
    def __init__(self, options, baseline_path=None):
        """`options` comes from `create_parser`; `baseline_path` contains a built cynn package."""
        if baseline_path and not Path(baseline_path, "cynn", "__init__.py").is_file():
            raise SystemExit(f"{baseline_path} does not contain a cynn package")
        self.options, self.baseline_path = options, baseline_path
        self.pipes, self.processes, self.prepared_names = {}, {}, {}

    def run(self, backends, *arguments, cache_key=None):
        """Return microseconds for each backend that supports the case.

        Each result must agree with the first backend's. A later run with the same `cache_key`
        reuses the prepared workloads.
        """
        try:
            return self._run(backends, arguments, cache_key)
        except ChildProcessError as error:  # PyTorch can, on a strided 1x1 Conv1d of one channel
            print(f"{error}; retrying once in new processes", file=sys.stderr)
            for process in self.processes.values():
                process.kill()
            self.pipes, self.processes, self.prepared_names = {}, {}, {}
            return self._run(backends, arguments, cache_key)

    def _run(self, backends, arguments, key):
        if key is None or key not in self.prepared_names:
            self.prepared_names[key] = self._prepare(backends, arguments, key)
        try:
            return self._measure_rounds(self.prepared_names[key], key)
        finally:
            for process in self.processes.values():
                os.kill(process.pid, signal.SIGCONT)

    def _start_worker(self, name):
        self.pipes[name], worker_pipe = multiprocessing.Pipe()
        self.processes[name] = multiprocessing.get_context("spawn").Process(
            target=run_worker, args=[worker_pipe, self.options.seconds], daemon=True
        )
        environment = {} if name.startswith("cynn") else PEER_ENVIRONMENT
        environment = environment | ({"CYNN_ISA": "avx2"} if "AVX2" in name else {})
        paths = [os.path.abspath(self.baseline_path)] if name == BASELINE else []
        # A spawned process inherits both the environment and sys.path.
        with mock.patch.dict(os.environ, environment), mock.patch("sys.path", paths + sys.path):
            for variable in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
                os.environ.pop(variable, None)
            self.processes[name].start()

    def _receive(self, name):
        try:
            return self.pipes[name].recv()
        except EOFError:
            error_class = RuntimeError if name.startswith("cynn") else ChildProcessError
            raise error_class(f"{name} crashed") from None

    def _prepare(self, backends, arguments, key):
        for name in backends.keys() - self.pipes.keys():
            self._start_worker(name)
        for name, prepare in backends.items():
            self.pipes[name].send((key, prepare, *arguments))
        results = {name: reply[0] for name in backends if (reply := self._receive(name))}
        expected = next(iter(results.values()), None)
        for name, result in results.items():
            if result is not None:
                tolerance = 2e-3 * np.max(np.abs(expected))
                np.testing.assert_allclose(result, expected, 0, tolerance, False, err_msg=name)
        return list(results)

    def _measure_round(self, name, key):
        """The other processes are paused, since idle thread pools spin for up to 0.1 s."""
        for other_name, process in self.processes.items():
            os.kill(process.pid, signal.SIGCONT if other_name == name else signal.SIGSTOP)
        self.pipes[name].send((key,))
        return self._receive(name)

    def _measure_rounds(self, names, key):
        times = {name: [] for name in names}
        for _ in range(self.options.rounds):
            for name in names:
                times[name].append(self._measure_round(name, key))
            peer_times = {name: min(times[name]) for name in names if not name.startswith("cynn")}
            limit = ELIMINATION_RATIO * min(peer_times.values(), default=np.inf)
            names = [name for name in names if peer_times.get(name, 0) < limit]
        return {name: 1e6 * statistics.median(samples) for name, samples in times.items()}


def find_fastest_peer(times):
    return min((time, name) for name, time in times.items() if not name.startswith("cynn"))


def compute_speedup(times, name="cynn"):
    return find_fastest_peer(times)[0] / times[name]


def format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_row(*cells):
    texts = [format_number(cell) if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_target(value, *, minimum=None, maximum=None):
    """Return the bound on `value`, marked if `value` violates it."""
    if minimum is not None:
        return f">= {format_number(minimum)}" + (" **missed**" if value < minimum else "")
    return f"<= {format_number(maximum)}" + (" **missed**" if value > maximum else "")
