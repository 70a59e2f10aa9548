"""Time the eight networks beside every peer. It prints the tables of docs/performance.md."""

from functools import partial
from statistics import geometric_mean

import backends
import compiled
import networks
import numpy as np
import tables
from harness import BASELINE, Benchmark, print_header, print_row

import cynn

# The title, and the rows in one prediction.
TABLES = {
    "step": ("Training step", None),
    "row": ("Frozen, 1 row", 1),
    "batch": ("Frozen, 256 rows", 256),
}
VARIANTS = {
    "step": {
        "cynn fit": backends.prepare_cynn_fit,
        "cynn 1 thread": partial(backends.prepare_cynn_step, threads=1),
        "cynn AVX2": backends.prepare_cynn_step,
        "cynn float64": partial(backends.prepare_cynn_step, dtype=np.float64),
    },
    "row": {"cynn predict": partial(backends.prepare_cynn_predict, frozen=False)},
    "batch": {
        "cynn predict": partial(backends.prepare_cynn_predict, frozen=False),
        "cynn AVX2": backends.prepare_cynn_predict,
        "cynn float64": partial(backends.prepare_cynn_predict, dtype=np.float64),
    },
}


def count_flops(case, rows):
    """A step is the forward pass and both gradients; the first layer has no input gradient."""
    if rows is not None:
        return rows * case.flops
    return case.batch * (3 * case.flops - case.network[0].summary(case.shape).flops)


def create_extra_columns(cases, rows, results, peak_gflops):
    fractions = [
        count_flops(case, rows) / tables.select_median_pass(passes)["cynn"] / 1e3 / peak_gflops
        for case, passes in zip(cases, results.values(), strict=True)
    ]
    columns = {"Share of peak": [*(f"{fraction:.0%}" for fraction in fractions), ""]}
    if BASELINE in results[cases[0].name][0]:
        ratios = [tables.compute_relative_time(passes, BASELINE) for passes in results.values()]
        columns["Ratio to baseline"] = [f"{r:.2f}" for r in [*ratios, geometric_mean(ratios)]]
    return columns


def parse_arguments():
    parser = tables.create_table_parser(__doc__, list(networks.STANDARD_CASES))
    parser.add_argument("--variants", action="store_true", help="add fit, 1 thread, float64...")
    parser.add_argument("--baseline", metavar="PATH", help="also time the cynn built at PATH")
    parser.add_argument("--chart", metavar="PATH", help="where to draw the ratios")
    return parser.parse_args()


def main():
    options = parse_arguments()
    cases = list(map(networks.create_standard_case, options.names or networks.STANDARD_CASES))
    benchmark, peak_gflops = (
        Benchmark(options, options.baseline),
        compiled.measure_peak_gflops(options),
    )
    print(f"Peak: {peak_gflops:.0f} GFLOP/s")
    output, variant_rows = (
        {"build": cynn.build_info(), "peak_gflops": peak_gflops, "tables": {}},
        [],
    )
    for table in options.tables:
        title, rows = TABLES[table]
        prepare = backends.prepare_cynn_predict if rows else backends.prepare_cynn_step
        variants = VARIANTS[table] if options.variants else {}
        if cynn.build_info()["isa"] != "avx512":
            variants.pop("cynn AVX2", None)
        cynn_backends = (
            {"cynn": prepare} | variants | ({BASELINE: prepare} if options.baseline else {})
        )
        results = tables.measure_table(benchmark, cases, cynn_backends, lambda _, rows=rows: rows)
        tables.print_table(title, results, create_extra_columns(cases, rows, results, peak_gflops))
        output["tables"][title] = results
        tables.write_results(options.json, output)
        for name in variants:
            ratios = [f"{tables.compute_relative_time(p, name):.2f}" for p in results.values()]
            variant_rows.append([f"{title}, {name.removeprefix('cynn ')}", *ratios])
    if variant_rows:
        print_header("Time over the default", *(case.name for case in cases))
        for row in variant_rows:
            print_row(*row)
    if options.chart:
        import chart

        chart.draw_chart(output, options.chart)


if __name__ == "__main__":
    main()
