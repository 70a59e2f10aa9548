"""One sample through frozen imports of ONNX files, beside ONNX Runtime on one and two threads.

    python benchmarks/onnx_files.py model.onnx policy.onnx:action,value

The names after a colon are the outputs to import. Both libraries compute those alone.
"""

import sys
from functools import partial
from pathlib import Path

import harness
import numpy as np
from harness import Workload

TOLERANCE = 1e-4  # relative to the largest output


def load_model(specification, open_size):
    """Return the part of a file that computes the selected outputs, and one sample for it."""
    import onnx

    path, _, outputs = specification.partition(":")
    model = onnx.load(path)
    if outputs:
        declarations = {output.name: output for output in model.graph.output}
        model.graph.ClearField("output")
        for name in outputs.split(","):
            model.graph.output.append(declarations.get(name, onnx.ValueInfoProto(name=name)))
    required = {output.name for output in model.graph.output}
    for node in reversed(list(model.graph.node)):
        if required.intersection(node.output):
            required.update(node.input)
        else:
            model.graph.node.remove(node)
    weights, rng, inputs = (
        {item.name for item in model.graph.initializer},
        np.random.default_rng(0),
        {},
    )
    for declaration in list(model.graph.input):
        if declaration.name not in required:
            model.graph.input.remove(declaration)
        elif declaration.name not in weights:
            tensor_type = declaration.type.tensor_type
            shape = [axis.dim_value or open_size for axis in tensor_type.shape.dim[1:]]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            inputs[declaration.name] = rng.uniform(0, 2, (1, *shape)).astype(dtype)
    return model, inputs


def prepare_cynn(specification, open_size, threads):
    import cynn

    cynn.set_num_threads(threads)
    model, inputs = load_model(specification, open_size)
    shapes = {name: x.shape[1:] for name, x in inputs.items()}
    network = cynn.onnx.from_onnx(model, shapes)
    if len(inputs) == 1:
        (inputs,), (shapes,) = inputs.values(), shapes.values()
    call = partial(network.freeze(shapes).predict, inputs)
    outputs = call()
    return Workload(
        call, np.concatenate([*outputs.values()] if isinstance(outputs, dict) else [outputs], None)
    )


def prepare_onnxruntime(specification, open_size, threads):
    import onnxruntime

    model, inputs = load_model(specification, open_size)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    call = partial(session.run, None, inputs)
    arrays = [  # ZipMap gives a dict for each row
        [list(row.values()) for row in output] if isinstance(output, list) else output
        for output in call()
    ]
    return Workload(call, np.concatenate(arrays, None))


def main():
    parser = harness.create_parser(__doc__)
    parser.add_argument("files", nargs="+", help="PATH or PATH:OUTPUT,OUTPUT")
    parser.add_argument("--open-size", type=int, default=16384, help="for each open sample axis")
    options = parser.parse_args()
    benchmark, disagreements = harness.Benchmark(options), []
    backends = {"cynn": prepare_cynn, "ONNX Runtime": prepare_onnxruntime}
    harness.print_header("File", "Error", "Threads", "cynn, µs", "ONNX Runtime, µs", "Speedup")
    for specification in options.files:
        actual, expected = (
            prepare(specification, options.open_size, 1).result for prepare in backends.values()
        )
        name = Path(specification.partition(":")[0]).stem
        error = np.max(np.abs(actual - expected)) / np.max(np.abs(expected))
        if not error <= TOLERANCE:
            disagreements.append(f"{name} differs by {error:.1e}")
            continue
        for threads in 1, 2:
            times = benchmark.run(backends, specification, options.open_size, threads)
            speedup = harness.compute_speedup(times)
            harness.print_row(name, f"{error:.0e}", threads, *times.values(), speedup)
    sys.exit("; ".join(disagreements) or None)


if __name__ == "__main__":
    main()
