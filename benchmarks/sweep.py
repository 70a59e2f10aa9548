"""Time networks drawn from seeds, through each interface, beside the fastest peer."""

from functools import partial
from statistics import geometric_mean

import backends
import graph_networks
import networks
from harness import Benchmark, compute_speedup, create_parser, print_header, print_row

KINDS = ["chain", *graph_networks.BUILDERS]  # a chain is dense or convolutional
TRAINING = {"cynn": backends.prepare_cynn_step, "cynn fit": backends.prepare_cynn_fit}
INFERENCE = {
    "cynn": backends.prepare_cynn_predict,
    "cynn predict": partial(backends.prepare_cynn_predict, frozen=False),
}


def measure_case(benchmark, case):
    """Return the time of a step, and the ratio for each interface."""
    use_compile = benchmark.options.compile
    step = benchmark.run(TRAINING | backends.get_training_backends(case, use_compile), case)
    batch, single = (
        benchmark.run(
            INFERENCE | backends.get_inference_backends(case, use_compile, rows),
            case,
            rows,
        )
        for rows in (case.batch, 1)
    )
    ratios = [compute_speedup(step, name) for name in TRAINING]
    ratios += [compute_speedup(batch, name) for name in INFERENCE]
    return step["cynn"], [*ratios, compute_speedup(single)]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="taken in turn")
    parser.add_argument("--compile", action="store_true", help="add torch.compile: slow to start")
    options = parser.parse_args()
    benchmark, all_ratios = Benchmark(options), []
    print_header(
        "Seed: batch and network", "step, us", "step", "fit", "frozen", "predict", "frozen, 1 row"
    )
    for seed in range(options.first_seed, options.first_seed + options.count):
        kind = options.kinds[seed % len(options.kinds)]
        case = networks.draw_case(seed) if kind == "chain" else graph_networks.draw_case(kind, seed)
        step_time, ratios = measure_case(benchmark, case)
        all_ratios.append(ratios)
        print_row(case.name, step_time, *ratios)
    for title, aggregate in ("Geometric mean", geometric_mean), ("Lowest", min):
        print_row(title, "", *map(aggregate, zip(*all_ratios, strict=True)))


if __name__ == "__main__":
    main()
