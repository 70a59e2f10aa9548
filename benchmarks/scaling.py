"""A model of the training step on many cores, from the time of each partition on one core.

It adds up the serial code, the longest partition of each parallel loop, and a barrier per loop.
It leaves out the cores' competition for memory bandwidth, and transfers between their caches.
"""

from statistics import median

import backends
import networks
from compiled import build_extension
from harness import create_parser, format_target, print_header, print_row

BARRIER_MICROSECONDS = 3  # an assumption: twice that of two distant Zen 3 cores
CASES = {"convbn": (64, 10), "vgg": (64, 10), "mlp": (1024, 6)}  # the batch, the target on 16


def model_step(options, name, batch, core_count):
    """Return the modelled microseconds of a step."""
    case = networks.create_standard_case(name)
    case.batch = batch
    step = backends.prepare_cynn_step(case, core_count).call
    measure = build_extension("task_timer").measure_critical_path
    samples = [measure(step) for _ in range(options.rounds)]
    return median(1e6 * seconds + BARRIER_MICROSECONDS * loops for seconds, loops in samples)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--cores", type=int, nargs="+", default=[4, 8, 16, 64])
    options = parser.parse_args()
    print_header("Modelled speed-up", "Batch", "1 core, us", *options.cores, "Target on 16")
    for name, (batch, target) in CASES.items():
        serial = model_step(options, name, batch, 1)
        ratios = {
            count: serial / model_step(options, name, batch, count) for count in options.cores
        }
        verdict = format_target(ratios[16], minimum=target) if 16 in ratios else ""
        print_row(name, batch, serial, *ratios.values(), verdict)


if __name__ == "__main__":
    main()
