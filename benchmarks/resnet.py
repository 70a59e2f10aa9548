"""Import ResNet-18 with the weights of timm/resnet18.a1_in1k, and time it beside ONNX Runtime."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from backends import create_prediction_workload
from harness import Benchmark, Workload, create_parser, find_fastest_peer, print_header, print_row

import cynn


def export_resnet(path, x):
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.conv1, self.bn1 = (
                nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
                nn.BatchNorm2d(outputs),
            )
            self.conv2, self.bn2 = (
                nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
                nn.BatchNorm2d(outputs),
            )
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            self.downsample = nn.Sequential(*projection if stride > 1 else ())

        def forward(self, x):
            return (
                self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)
            ).relu()

    modules = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    modules |= {"relu": nn.ReLU(), "pool": nn.MaxPool2d(3, 2, 1)}
    for stage, width in enumerate([64, 128, 256, 512], 1):
        modules[f"layer{stage}"] = nn.Sequential(
            Block(max(64, width // 2), width), Block(width, width)
        )
    modules |= {
        "mean": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(512, 1000),
    }
    module = nn.Sequential()
    for name, child in modules.items():
        module.add_module(name, child)
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    torch.onnx.export(module.eval(), (torch.tensor(x),), path, verbose=False)
    return module(torch.tensor(x)).detach().numpy()


def prepare_cynn(path, x):
    return create_prediction_workload(cynn.onnx.from_onnx(path).freeze(x.shape[1:]).predict, x)


def prepare_onnxruntime(path, x, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    call = partial(onnxruntime.InferenceSession(path, options).run, None, {"input": x})
    return Workload(call, call()[0])


def main():
    benchmark, lines = Benchmark(create_parser(__doc__).parse_args()), []
    backends = {"cynn": prepare_cynn} | {
        f"ONNX Runtime {n}": partial(prepare_onnxruntime, threads=n) for n in (1, 2)
    }
    for rows in 1, 16:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "resnet18.onnx")
            x = np.random.default_rng(0).standard_normal((rows, 3, 224, 224), np.float32)
            error = abs(export_resnet(path, x) - prepare_cynn(path, x).result).max()
            times = benchmark.run(backends, path, x)
        lines.append((rows, times["cynn"] / 1e3, find_fastest_peer(times)[0] / 1e3, f"{error:.0e}"))
    print_header(
        "ResNet-18, images", "cynn, ms", "ONNX Runtime, ms", "Largest difference from PyTorch"
    )
    for line in lines:
        print_row(*line)


if __name__ == "__main__":
    main()
