"""Time networks with sequences, branches and derivatives beside PyTorch, JAX and ONNX Runtime."""

from statistics import geometric_mean, median

import backends
import graph_networks
import tables
from harness import Benchmark, compute_speedup, format_target, print_header, print_row

import cynn

# The title, the rows in one prediction, and cynn's backend.
TABLES = {
    "step": ("Training step", lambda _: None, backends.prepare_cynn_step),
    "batch": ("Frozen, batch", lambda case: case.batch, backends.prepare_cynn_predict),
    "row": ("Frozen, 1 sample", lambda _: 1, backends.prepare_cynn_predict),
}
TARGET_RATIOS = {
    "step": {"lstm": 2, "gru": 4, "transformer": 1.7, "unet": 2.2, "forces": 1.6, "burgers": 2},
    "batch": {"lstm": 1.25, "gru": 4, "transformer": 1.5, "unet": 1.6, "forces": 2, "burgers": 1.7},
    "row": {"lstm": 1.3, "gru": 1.8, "transformer": 1.5, "unet": 1.5, "forces": 15, "burgers": 10},
}


def format_targets(table, results):
    pairs = [
        (compute_speedup(tables.select_median_pass(passes)), TARGET_RATIOS[table][name])
        for name, passes in results.items()
    ]
    pairs.append(tuple(map(geometric_mean, zip(*pairs, strict=True))))
    return [format_target(ratio, minimum=target) for ratio, target in pairs]


def print_backend_times(title, results):
    names = dict.fromkeys(name for passes in results.values() for name in passes[0])
    print_header(f"{title}, us", *results)
    for name in names:
        cells = [
            median(times[name] for times in passes) if name in passes[0] else ""
            for passes in results.values()
        ]
        print_row(name, *cells)


def main():
    parser = tables.create_table_parser(__doc__, list(graph_networks.STANDARD_CASES))
    parser.add_argument("--no-cynn", action="store_true", help="time only the peers")
    options = parser.parse_args()
    names = options.names or graph_networks.STANDARD_CASES
    cases = list(map(graph_networks.create_standard_case, names))
    benchmark, output = Benchmark(options), {"build": cynn.build_info(), "tables": {}}
    for table in options.tables:
        title, get_rows, prepare = TABLES[table]
        cynn_backends = {} if options.no_cynn else {"cynn": prepare}
        results = tables.measure_table(benchmark, cases, cynn_backends, get_rows)
        if options.no_cynn:
            print_backend_times(title, results)
        else:
            tables.print_table(title, results, {"Target": format_targets(table, results)})
        output["tables"][title] = results
        tables.write_results(options.json, output)


if __name__ == "__main__":
    main()
