"""Time each layer's own `forward` and `backward` beside PyTorch's."""

from functools import partial

import numpy as np
from harness import Benchmark, Workload, create_parser, find_fastest_peer, print_header, print_row
from networks import ACTIVATIONS

import cynn


def create_layers(width, side, channels):
    flat, signal, image = (width,), (side * 8, channels), (side, side, channels)
    conv = partial(cynn.Conv2d, channels, channels, 3, padding=1)
    vector_layers = [kind() for kind in ACTIVATIONS[1:]] + [
        cynn.Softmax(),
        cynn.LogSoftmax(),
        cynn.Dropout(),
    ]
    vector_layers += [cynn.Linear(width, width), cynn.BatchNorm(width), cynn.LayerNorm(width)]
    vector_layers += [cynn.Standardize(np.ones(width), 2), cynn.Residual(cynn.Linear(width, width))]
    image_layers = [conv(), conv(stride=2), conv(dilation=2), conv(groups=2), conv(groups=channels)]
    image_layers += [cynn.BatchNorm(channels), cynn.MaxPool2d(), cynn.MaxPool2d(3, stride=2)]
    image_layers += [
        cynn.AvgPool2d(),
        cynn.GlobalAvgPool(),
        cynn.ChannelsFirst(),
        cynn.ChannelsLast(),
    ]
    signal_layers = [cynn.Conv1d(channels, channels, 5), cynn.MaxPool1d(), cynn.AvgPool1d()]
    groups = [(vector_layers, flat), (image_layers, image), (signal_layers, signal)]
    return [(layer, shape) for layers, shape in groups for layer in layers]


def create_arrays(layer, shape, rows):
    x = np.random.default_rng(0).standard_normal((rows, *shape), np.float32)
    return x, np.cos(layer.predict(x))


def prepare_cynn(layer, shape, rows, backward):
    x, next_grad = create_arrays(layer, shape, rows)
    layer.forward(x)
    call = partial(layer.backward, x, next_grad) if backward else partial(layer.forward, x)
    return Workload(call, None if isinstance(layer, cynn.Dropout) else call())


def prepare_torch(layer, shape, rows, backward, threads):
    import torch
    import torch_reference

    torch.set_num_threads(threads)
    modules = list(torch_reference.ReferenceModel(layer, shape).module)
    x, next_grad = map(torch.tensor, create_arrays(layer, shape, rows))
    # Convert to PyTorch's layout outside the timed call.
    transposes = len(modules) > 1
    if transposes:
        x, next_grad = (tensor.movedim(-1, 1) for tensor in (x, next_grad))
        if x.ndim == 3:
            x, next_grad = x.contiguous(), next_grad.contiguous()
    module = modules[transposes].to(memory_format=torch.channels_last)
    out, inputs = module(x.requires_grad_()), [x, *module.parameters()]

    def compute_gradients():
        grad = torch.autograd.grad(out, inputs, next_grad, retain_graph=True)[0]
        return (
            grad if transposes else grad.contiguous()
        )  # a transpose's would be a view, not yet copied

    result = (compute_gradients() if backward else out).detach()
    result = (
        None
        if isinstance(layer, cynn.Dropout)
        else (result.movedim(1, -1) if transposes else result).numpy()
    )
    return Workload(compute_gradients if backward else partial(module, x), result)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", help="substrings of layer names; by default, all")
    options = parser.parse_args()
    benchmark = Benchmark(options)
    backends = {"cynn": prepare_cynn} | {
        f"PyTorch {n}": partial(prepare_torch, threads=n) for n in (1, 2)
    }
    print_header(
        "PyTorch's time over cynn's", "small forward", "backward", "large forward", "backward"
    )
    for small, large in zip(create_layers(50, 9, 6), create_layers(1000, 28, 48), strict=True):
        if options.names and not any(word in large[0].name for word in options.names):
            continue
        runs = [(*small, 16), (*large, 256 if len(large[1]) == 1 else 32)]
        results = [
            benchmark.run(backends, *run, backward) for run in runs for backward in (False, True)
        ]
        config = large[0].config()
        notes = [
            f"{key} {config[key]}"
            for key in ("stride", "dilation", "groups")
            if np.max(config.get(key, 1)) > 1
        ]
        print_row(
            " ".join([large[0].name, *notes]),
            *(find_fastest_peer(t)[0] / t["cynn"] for t in results),
        )


if __name__ == "__main__":
    main()
