"""Time calls and streams from Cython beside hand-written C, and measure the CPU's peak."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, median

import networks
import numpy as np
from harness import create_parser, format_target, measure_seconds_per_call, print_header, print_row

import cynn

CALL_COUNT = 20_000
METHODS = {
    "pointers": "cynn.embed, pointers", "memoryviews": "cynn.embed, memoryviews",
    "libm": "C, libm", "polynomial": "C, polynomial tanh",
}  # fmt: skip
TARGET_CALL_RATIO = 1.2

BLOCK_STEPS, BLOCK_COUNT = 64, 256
# Nanoseconds a step for RTNeural's faster backend, on a Zen 3 core where by_hand.h takes
# REFERENCE_C_NANOSECONDS. They are scaled to this CPU by the time of by_hand.h.
RTNEURAL_NANOSECONDS = {("LSTM", 16): 110, ("LSTM", 40): 329, ("GRU", 8): 44, ("GRU", 32): 187}
REFERENCE_C_NANOSECONDS = 240
TARGET_STREAM_RATIO = 1.25  # in geometric mean


@cache
def build_extension(name):
    with tempfile.TemporaryDirectory() as directory:
        for filename in f"{name}.pyx", "by_hand.h":
            shutil.copy(Path(__file__).with_name(filename), directory)
        environment = os.environ | {"PYTHONPATH": str(Path(cynn.__file__).parents[1])}
        command = [sys.executable, "-m", "Cython.Build.Cythonize", "-qi", f"{name}.pyx"]
        subprocess.run(
            command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL
        )
        sys.path.append(directory)
        return importlib.import_module(name)


def measure_peak_gflops(options):
    """Return the maximum over the rounds, since contention lowers most of them."""
    core_count, run_loop, rates = cynn.get_num_threads(), build_extension("loops").run_peak_loop, []
    with ThreadPoolExecutor(core_count) as pool:
        for _ in range(3 * options.rounds):
            start = time.perf_counter()
            flop_count = sum(pool.map(run_loop, [10**8] * core_count))
            rates.append(flop_count / (time.perf_counter() - start))
    return max(rates) / 1e9


def prepare_calls():
    """Return a loop, and the calls that it makes, for each method."""
    loops, calls = build_extension("loops"), {}
    network = networks.create_standard_case("surrogate").network
    first, second, last = network[::2]
    arrays = [first.weight.T, first.bias, second.weight.T, second.bias, last.weight, last.bias]
    loops.load_weights(np.concatenate(arrays, None))
    for method in METHODS:
        x, out = np.ones(8, np.float32), np.empty(4, np.float32)
        run_chain = partial(loops.run_chain, method, network.freeze(8).workspace(), x, out)
        run_chain(1)
        np.testing.assert_allclose(out, network.predict(np.ones(8)), atol=1e-5)
        calls[method] = partial(run_chain, CALL_COUNT), CALL_COUNT
    return calls


def prepare_streams():
    """Return a loop, and the steps that it makes, for each stream."""
    streams, calls = build_extension("streams"), {}
    x = np.random.default_rng(0).uniform(-1, 1, BLOCK_COUNT * BLOCK_STEPS).astype(np.float32)
    for class_name, hidden_size in RTNEURAL_NANOSECONDS:
        recurrent = getattr(cynn, class_name)(1, hidden_size)
        network, out = cynn.Sequential(recurrent, cynn.Linear(hidden_size, 1)), np.empty_like(x)
        call = partial(streams.Stream(network.freeze((None, 1)), BLOCK_STEPS).run, x, out)
        expected = network.predict(x.reshape(1, -1, 1)).ravel()
        for _ in range(2):  # the second run depends on reset_state
            call()
            np.testing.assert_allclose(out, expected, atol=1e-4)
        calls[class_name, hidden_size] = call, len(x)
    return calls


def print_streams(nanoseconds):
    scale, ratios = nanoseconds["polynomial"] / REFERENCE_C_NANOSECONDS, []
    print_header(
        f"Blocks of {BLOCK_STEPS} steps", "cynn, ns", "RTNeural, scaled", "Ratio", "Target"
    )
    for key, reference_time in RTNEURAL_NANOSECONDS.items():
        ratios.append(scale * reference_time / nanoseconds[key])
        target = format_target(ratios[-1], minimum=1)
        print_row(
            f"{key[0]} {key[1]}", nanoseconds[key], scale * reference_time, ratios[-1], target
        )
    mean = geometric_mean(ratios)
    print_row("Geometric mean", "", "", mean, format_target(mean, minimum=TARGET_STREAM_RATIO))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--no-streams", action="store_true", help="time only the one-row call")
    options = parser.parse_args()
    cynn.manual_seed(0)
    calls = prepare_calls() | ({} if options.no_streams else prepare_streams())
    samples = {key: [] for key in calls}
    for _ in range(options.rounds):
        for key, (call, count) in calls.items():
            samples[key].append(measure_seconds_per_call(call, options.seconds) / count)
    nanoseconds = {key: 1e9 * median(times) for key, times in samples.items()}
    print_header("surrogate, one row", "ns", "Ratio to the faster C", "Target")
    for method, title in METHODS.items():
        ratio = min(nanoseconds["libm"], nanoseconds["polynomial"]) / nanoseconds[method]
        target = format_target(ratio, minimum=TARGET_CALL_RATIO) if "cynn" in title else ""
        print_row(title, nanoseconds[method], ratio, target)
    if not options.no_streams:
        print_streams(nanoseconds)


if __name__ == "__main__":
    main()
