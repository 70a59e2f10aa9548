"""The step, batch and one-row tables that compare.py and graphs.py share."""

import json
from pathlib import Path
from statistics import geometric_mean, median

import backends
from harness import (
    compute_speedup,
    create_parser,
    find_fastest_peer,
    format_number,
    print_header,
    print_row,
)

TABLES = ["step", "row", "batch"]


def create_table_parser(description, names):
    parser = create_parser(description)
    parser.add_argument("names", nargs="*", choices=names, help="by default, all the networks")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    # Contention on a shared machine outlasts the rounds of one pass.
    parser.add_argument("--passes", type=int, default=5, help="over all the networks of a table")
    parser.add_argument("--compile", action="store_true", help="add torch.compile: slow to start")
    parser.add_argument("--json", type=Path, help="where to write the results")
    return parser


def measure_table(benchmark, cases, cynn_backends, get_rows):
    """Return each case's times, in every pass. `get_rows(case)` is None for a training step."""
    options, results = benchmark.options, {case.name: [] for case in cases}
    for _ in range(options.passes):
        for case in cases:
            if (rows := get_rows(case)) is None:
                peer_backends = backends.get_training_backends(case, options.compile)
                arguments = [case]
            else:
                peer_backends = backends.get_inference_backends(case, options.compile, rows)
                arguments = [case, rows]
            times = benchmark.run(
                cynn_backends | peer_backends, *arguments, cache_key=(case.name, rows)
            )
            results[case.name].append(times)
    return results


def select_median_pass(passes):
    return sorted(passes, key=compute_speedup)[(len(passes) - 1) // 2]


def compute_relative_time(passes, name):
    """Return the median over `passes` of the time of backend `name` over cynn's."""
    return median(times[name] / times["cynn"] for times in passes)


def print_table(title, results, extra_columns):
    """Print each case's pass of median ratio.

    `extra_columns` maps a heading to its cells: one for each case, then one for the mean.
    """
    print_header(title, "cynn, us", "Fastest peer, us", "Ratio", "Range", *extra_columns)
    rows, ratios = [], []
    for name, passes in results.items():
        times, speedups = select_median_pass(passes), list(map(compute_speedup, passes))
        peer_time, peer_name = find_fastest_peer(times)
        ratios.append(compute_speedup(times))
        peer_cell = f"{format_number(peer_time)} {peer_name}"
        range_cell = f"{min(speedups):.2f} to {max(speedups):.2f}"
        rows.append([name, times["cynn"], peer_cell, f"{ratios[-1]:.2f}", range_cell])
    rows.append(["Geometric mean", "", "", f"**{geometric_mean(ratios):.2f}**", ""])
    for row, *extra_cells in zip(rows, *extra_columns.values(), strict=True):
        print_row(*row, *extra_cells)


def write_results(path, results):
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")
