"""Time the manual protocol, labelled rows and two threads against the paths they should match."""

import itertools
import sys
from functools import partial

import backends
import networks
import numpy as np
from harness import Benchmark, Workload, create_parser, format_target, print_header, print_row

import cynn


def prepare_manual_step(case):
    network, loss, optimizer = case.network, case.loss, case.optimizer

    def step(x, y):
        network.clear_grad()
        network.backward(x, loss.gradient(network.forward(x), y))
        network.update(optimizer)

    batches = list(zip(*case.generate_data(case.batch), strict=True))
    first_loss = loss(network.forward(batches[0][0]), batches[0][1])
    batches = itertools.cycle(batches)
    return Workload(lambda: step(*next(batches)), first_loss)


def print_manual_protocol(benchmark, cases):
    print_header("Manual protocol", "us", "`Trainer.step`, us", "Ratio", "Target, us")
    for case in cases:
        times = benchmark.run(
            {"cynn": backends.prepare_cynn_step, "cynn manual": prepare_manual_step}, case
        )
        manual, step = times["cynn manual"], times["cynn"]
        target = format_target(manual, maximum=1.3 * step + 10)
        print_row(case.name, manual, step, manual / step, target)


def create_frame(column_count):
    """Return columns of mixed dtypes, as in a table with encoded categories."""
    import pandas

    rng, dtypes = np.random.default_rng(0), [float, int, bool]
    columns = [rng.uniform(0, 9, 64).round().astype(dtypes[i % 3]) for i in range(column_count)]
    return pandas.DataFrame({f"column_{index}": column for index, column in enumerate(columns)})


def prepare_to_numpy(column_count, _):
    return Workload(create_frame(column_count).iloc[:1].to_numpy, None)


def prepare_labelled_row(column_count, as_dict, frozen):
    cynn.manual_seed(0)
    frame = create_frame(column_count)
    layers = networks.build_dense_layers([column_count, 64, 1], cynn.ReLU)
    network = cynn.Sequential(cynn.Standardize.from_data(frame), *layers)
    trainer = cynn.Trainer(network, cynn.MeanSquaredError(), cynn.Adam())
    trainer.fit(frame, np.zeros(len(frame)), verbose=False)
    predict = (network.freeze(column_count) if frozen else network).predict
    row = frame.iloc[:1].to_dict("records")[0] if as_dict else frame.iloc[:1]
    try:
        actual = np.ravel(predict(row))
    except ValueError as error:
        print(f"predict refused the row: {error}", file=sys.stderr)
        return None
    np.testing.assert_allclose(actual, predict(frame.to_numpy(float))[0], atol=1e-4)
    return Workload(partial(predict, row), actual)


def print_labelled_rows(benchmark, _):
    predictors = {
        "cynn predict": partial(prepare_labelled_row, frozen=False),
        "cynn frozen": partial(prepare_labelled_row, frozen=True),
    }
    print_header("One row", "us", "Target, us")
    for title, column_count, as_dict in ("DataFrame", 145, False), ("dict", 10, True):
        times = benchmark.run(predictors | {"pandas": prepare_to_numpy}, column_count, as_dict)
        limit = 5 if as_dict else 3 * times["pandas"]
        for name in predictors:
            target = format_target(times.get(name, np.inf), maximum=limit)
            print_row(f"{title} of {column_count}, {name}", times.get(name, "refused"), target)


def print_thread_scaling(benchmark, cases):
    print_header("`Trainer.step`", "1 thread, us", "2 threads, us", "Ratio", "Target")
    variants = backends.vary_threads("cynn", backends.prepare_cynn_step)
    for case in cases:
        serial, parallel = benchmark.run(variants, case).values()
        target = format_target(serial / parallel, minimum=1.8 if serial > 1000 else 1)
        print_row(case.name, serial, parallel, serial / parallel, target)


TABLES = {
    "manual": print_manual_protocol,
    "rows": print_labelled_rows,
    "threads": print_thread_scaling,
}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", choices=networks.STANDARD_CASES, help="by default, all")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args()
    cases = list(map(networks.create_standard_case, options.names or networks.STANDARD_CASES))
    benchmark = Benchmark(options)
    for table in options.tables:
        TABLES[table](benchmark, cases)


if __name__ == "__main__":
    main()
