"""Coverage-guided fuzzing with atheris: fuzz.py TARGET CORPUS [libFuzzer's flags]. See .ci/fuzz."""

import contextlib
import functools
import gzip
import io
import math
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import numpy as np
import onnx
import onnx_graphs

with atheris.instrument_imports(include=["cynn", "zipfile", "gzip"]):
    import cynn.datasets
    import cynn.onnx
    import cynn.storage
    from cynn.graph.tracer import trace_network

VERSION_1_PATH = Path(__file__).parent / "data" / "version1.cynn"
SAMPLE = np.ones((2, 2, 6, 6), np.float32)


def read_entries(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@functools.cache
def get_sample_files():
    """Return the content of one checkpoint in each format version."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "checkpoint")
        cynn.save(cynn.load(VERSION_1_PATH), path, metadata={"loss": np.inf, "$key": (1, {2})})
        return VERSION_1_PATH.read_bytes(), path.read_bytes()


def load_checkpoint(path):
    data = path.read_bytes()
    if data.startswith(b"{"):  # only the JSON, since the zip's checksums reject any mutation
        entries = read_entries(get_sample_files()[b'"version": 1' not in data])
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (entries | {"cynn.json": data}).items():
                archive.writestr(name, content)
    cynn.read_metadata(path)
    loaded = cynn.load(path)
    if isinstance(loaded, dict):
        return
    network = getattr(loaded, "network", loaded)
    if network.summary(SAMPLE.shape[1:]).flops < 1e6 and network is not loaded:
        loaded.step(SAMPLE, [0, 1])


def read_shape(path):
    axes = onnx.load(path, "protobuf").graph.input[0].type.tensor_type.shape.dim
    return [max(axis.dim_value, 0) for axis in axes[1:]]


def create_onnx_seeds():
    """Each test graph, with fixed sizes and, where it needs no sample_shape, with open ones."""
    seeds = []
    for graphs in onnx_graphs.SIZE_INDEPENDENT_GRAPHS, onnx_graphs.SIZE_DEPENDENT_GRAPHS:
        for arguments in graphs.values():
            model = onnx_graphs.parse_model(*arguments)
            if graphs is onnx_graphs.SIZE_INDEPENDENT_GRAPHS:
                seeds.append(model.SerializeToString())
            for declaration in model.graph.input:
                for axis in declaration.type.tensor_type.shape.dim[1:]:
                    axis.dim_value = axis.dim_value or onnx_graphs.OPEN_SIZES[axis.dim_param]
            seeds.append(model.SerializeToString())
    return seeds


def import_onnx(path):
    network = cynn.onnx.from_onnx(path)
    shapes = [
        tuple(size or 6 for size in shape)
        for shape in network._declared_shapes or [read_shape(path)]
    ]
    nodes = trace_network(network, shapes).nodes
    tensors = [tensor for node in nodes for tensor in (*node.inputs, *node.outputs)]
    structure = network._input_structure
    is_small = sum(map(math.prod, [*shapes, *(tensor.shape for tensor in tensors)])) < 1e6
    if is_small and network.summary(structure.unflatten(shapes)).flops < 1e6:
        network.predict(structure.unflatten([np.ones((2, *shape)) for shape in shapes]))


def create_seeds(target):
    idx = b"\0\0\x08\x02\0\0\0\x02\0\0\0\x03abcdef"
    model = cynn.onnx.to_onnx(
        cynn.load(VERSION_1_PATH).network, SAMPLE.shape[1:]
    ).SerializeToString()
    documents = [read_entries(content)["cynn.json"] for content in get_sample_files()]
    seeds = {
        "load": [*get_sample_files(), *documents],
        "onnx": [model, *create_onnx_seeds()],
        "idx": [idx, gzip.compress(idx)],
    }
    return seeds[target]


def main():
    target, corpus = sys.argv.pop(1), Path(sys.argv[1])
    read = {"load": load_checkpoint, "idx": cynn.datasets.read_idx, "onnx": import_onnx}[target]
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(create_seeds(target)):
        (corpus / f"seed{index}").write_bytes(seed)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "input")

        def test_one_input(data):
            path.write_bytes(data)
            with contextlib.suppress(ValueError, FloatingPointError, MemoryError):
                read(path)

        atheris.Setup(sys.argv, test_one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
