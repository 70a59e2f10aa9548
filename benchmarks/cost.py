"""Check that time and memory grow no faster than the work. Linux only.

Each row is the ratio of two measurements, and each measurement has a new process.
"""

import os
import time
import warnings
from functools import partial
from statistics import median

import networks
import numpy as np
from harness import (
    create_parser,
    format_target,
    get_peak_megabytes,
    measure_seconds_per_call,
    print_header,
    print_row,
    run_in_processes,
)

import cynn

LINEAR_MARGIN = 1.5  # a cost counts as linear, or constant, within this factor


def run_isolated(function, *arguments):
    return run_in_processes(function, *arguments)[0]


def measure_milliseconds(options, call):
    samples = [measure_seconds_per_call(call, options.seconds) for _ in range(options.rounds)]
    return 1e3 * median(samples)


def create_trainer(*layers):
    return cynn.Trainer(cynn.Sequential(*layers), cynn.CrossEntropy(), cynn.Adam(1e-4))


def generate_batch(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32), np.arange(shape[0]) % 2


def measure_alternation(options, method, variant_count):
    """Return the time of a call when the variants alternate, and when each one repeats."""
    convolutions = cynn.Conv1d(4, 16, 5), cynn.ReLU(), cynn.Conv1d(16, 16, 5), cynn.ReLU()
    trainer = create_trainer(*convolutions, cynn.GlobalAvgPool(), cynn.Linear(16, 2))
    batches = [generate_batch(4, 32 + index, 4) for index in range(variant_count)]

    def toggle_and_step(index):
        if trainer.network[0].trainable != bool(index):
            trainer.network[0].trainable = bool(index)
        trainer.step(*batches[0])

    call = {
        "predict": lambda index: trainer.network.predict(batches[index][0]),
        "step": lambda index: trainer.step(*batches[index]),
        "trainable": toggle_and_step,
    }[method]
    indices, repeated = range(variant_count), []
    for index in indices:
        call(index)  # plans it
        budget_seconds = options.rounds * options.seconds / variant_count
        repeated.append(measure_seconds_per_call(partial(call, index), budget_seconds))
    alternating = measure_milliseconds(options, lambda: list(map(call, indices)))
    return alternating / variant_count, 1e3 * np.mean(repeated)


def compare_plan_cache(options):
    for method, count in ("predict", 9), ("predict", 256), ("step", 25), ("step", 256):
        times = run_isolated(measure_alternation, options, method, count)
        yield f"`{method}` on {count} lengths in turn, against repeated, ms", *times, 1.5
    times = run_isolated(measure_alternation, options, "trainable", 2)
    yield "`step` while toggling `trainable`, against constant, ms", *times, 1.5


def measure_image_megabytes(sides):
    blocks = *networks.build_conv_block(3, 32), *networks.build_conv_block(32, 32)
    trainer = create_trainer(*blocks, cynn.GlobalAvgPool(), cynn.Linear(32, 2))
    batches = [generate_batch(16, side, side, 3) for side in sides]
    before = get_peak_megabytes()
    for batch in batches * 2:
        trainer.step(*batch)
    return get_peak_megabytes() - before


def compare_image_sizes(_):
    sides = range(41, 65)
    megabytes = [run_isolated(measure_image_megabytes, subset) for subset in (sides, sides[-1:])]
    yield "Training on 24 image sizes, against the largest, MB", *megabytes, 3


def measure_thread_limit(options, convolutional, thread_count):
    """Return the CPU time of a step on one core, and the memory that training adds."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    cynn.set_num_threads(thread_count)
    if convolutional:
        case = networks.create_standard_case("convbn")
        trainer, batch = create_trainer(case.network), generate_batch(case.batch, *case.shape)
    else:
        trainer = create_trainer(*[cynn.Linear(200, 200) for _ in range(8)])
        batch = generate_batch(64, 200)
    before, seconds = get_peak_megabytes(), []
    for _ in range(1 + 3 * options.rounds):
        start = time.process_time()
        trainer.step(*batch)
        seconds.append(time.process_time() - start)
    return 1e3 * median(seconds[1:]), get_peak_megabytes() - before


def compare_thread_limits(options):
    for title, convolutional, limits in ("8 x Linear", False, (1.5, 2)), ("convbn", True, (2, 3)):
        serial = run_isolated(measure_thread_limit, options, convolutional, 1)
        for count in 16, 64:
            results = run_isolated(measure_thread_limit, options, convolutional, count)
            for unit, *values, limit in zip(["CPU ms", "MB"], results, serial, limits, strict=True):
                name = f"{title}, thread limit {count} against 1, {unit}"
                yield name, *values, limit if count == 16 else None


def measure_nesting(options, depth):
    network = cynn.Linear(2, 2)
    for _ in range(depth):
        network = cynn.Sequential(network, cynn.Linear(2, 2))
    loss, optimizer = cynn.CrossEntropy(), cynn.Adam()
    return measure_milliseconds(options, partial(cynn.Trainer, network, loss, optimizer))


def measure_first_step(layer_count):
    layers = [cynn.Linear(2, 2) for _ in range(layer_count)]
    for layer in layers:
        layer.weight = np.eye(2)  # keeps the activations finite
    trainer, start = create_trainer(*layers), time.perf_counter()
    trainer.step(*generate_batch(4, 2))
    return 1e3 * (time.perf_counter() - start)


def compare_depths(options):
    times = [run_isolated(measure_nesting, options, depth) for depth in (20, 10)]
    yield "`Trainer(...)` on 20 nested containers, against 10, ms", *times, 2 * LINEAR_MARGIN
    times = [run_isolated(measure_first_step, count) for count in (10_000, 1000)]
    yield "First step on 10,000 layers, against 1,000, ms", *times, 10 * LINEAR_MARGIN


def measure_evaluation_megabytes(row_count):
    trainer, batch = create_trainer(cynn.Linear(8, 10_000)), generate_batch(row_count, 8)
    before = get_peak_megabytes()
    trainer.evaluate(*batch, metrics="accuracy")
    return get_peak_megabytes() - before


def compare_evaluation(_):
    megabytes = [run_isolated(measure_evaluation_megabytes, count) for count in (20_000, 5000)]
    yield "`evaluate`, 10,000 classes, 20,000 rows against 5,000, MB", *megabytes, LINEAR_MARGIN


def measure_sparse_estimator(options, use_cynn):
    from scipy import sparse
    from sklearn import neural_network

    import cynn.sklearn

    warnings.simplefilter("ignore")
    x = sparse.random_array((4000, 50_000), density=1e-3, format="csr", rng=0)
    module = cynn.sklearn if use_cynn else neural_network
    model, y = module.MLPClassifier(max_iter=1, random_state=0), np.arange(4000) % 2
    start = time.perf_counter()
    model.fit(x, y)
    fit_milliseconds = 1e3 * (time.perf_counter() - start)
    return fit_milliseconds, measure_milliseconds(options, partial(model.predict, x))


def compare_sparse_input(options):
    results = [run_isolated(measure_sparse_estimator, options, flag) for flag in (True, False)]
    for method, *times in zip(["fit", "predict"], *results, strict=True):
        yield f"Estimator's `{method}` on sparse input, against scikit-learn's, ms", *times, 1


COMPARISONS = {
    "plans": compare_plan_cache, "images": compare_image_sizes, "threads": compare_thread_limits,
    "depth": compare_depths, "evaluate": compare_evaluation, "sparse": compare_sparse_input,
}  # fmt: skip


def main():
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", choices=COMPARISONS, help="by default, all")
    options = parser.parse_args()
    print_header("Cost", "Measured", "Reference", "Ratio", "Target")
    for name in options.names or COMPARISONS:
        for title, measured, reference, limit in COMPARISONS[name](options):
            ratio = measured / reference
            target = format_target(ratio, maximum=limit) if limit else ""
            print_row(title, measured, reference, ratio, target)


if __name__ == "__main__":
    main()
