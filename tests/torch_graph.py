"""Run a `cynn.Model` in PyTorch, from its recorded calls and not from its traced graph."""

import numpy as np
import torch
from torch.nn import functional

import cynn

BINARY = {
    "add": torch.add, "subtract": torch.sub, "multiply": torch.mul, "divide": torch.div,
    "power": torch.pow, "maximum": torch.maximum, "minimum": torch.minimum,
}  # fmt: skip
PARAMETERLESS = {
    "Tanh": torch.tanh, "Sigmoid": torch.sigmoid, "ReLU": torch.relu, "Swish": functional.silu,
    "Softplus": functional.softplus, "HardSwish": functional.hardswish, "Mish": functional.mish,
    "LeakyReLU": functional.leaky_relu, "ELU": functional.elu, "GELU": functional.gelu,
    "Identity": lambda x: x, "Flatten": lambda x: x.flatten(1),
    "Softmax": lambda x: x.softmax(-1), "LogSoftmax": lambda x: x.log_softmax(-1),
    "ChannelsLast": lambda x: x.movedim(1, -1), "ChannelsFirst": lambda x: x.movedim(-1, 1),
    "Reshape": lambda x, shape: x.reshape(len(x), *shape),
}  # fmt: skip


def apply_unary(x, function, a, b):
    special = {"power": lambda: x**a, "clip": lambda: x.clamp(a, b), "affine": lambda: a * x + b}
    return special[function]() if function in special else getattr(torch, function)(x)


def apply_index(x, key):
    """PyTorch has no negative steps, so NumPy computes the positions."""
    key = [slice(*k) if isinstance(k, tuple) else ... if isinstance(k, str) else k for k in key]
    return x.flatten()[torch.tensor(np.arange(x.numel()).reshape(x.shape)[*key].copy())]


class TorchGraph:
    """`parameters` has the model's names."""

    def __init__(self, model):
        self.model = model
        self.parameters = {
            name: torch.tensor(value, requires_grad=name in model.parameters())
            for name, value in model.state().items()
        }
        self.prefixes = {id(layer): prefix for prefix, layer in model._list_layers()}

    def __call__(self, inputs):
        tensors = list(inputs)
        for target, indices in self.model._program.steps:
            layer = self.model.layers[int(target)] if isinstance(target, str) else target
            tensors.append(self.apply(layer, *(tensors[index] for index in indices)).clone())
        return [tensors[index] for index in self.model._program.outputs]

    def apply(self, layer, x, *others):
        name, config = type(layer).__name__, layer.config()

        def get_parameter(key):
            return self.parameters.get(f"{self.prefixes[id(layer)]}{key}")

        if name in PARAMETERLESS:
            return PARAMETERLESS[name](x, **config)
        match name:
            case "Sequential":
                for child in layer:
                    x = self.apply(child, x)
                return x
            case "Residual":
                shortcut = cynn.Identity() if layer.shortcut is None else layer.shortcut
                return self.apply(layer.body, x) + self.apply(shortcut, x)
            case "Linear":
                return functional.linear(x, get_parameter("weight"), get_parameter("bias"))
            case "LayerNorm":
                z = (x - x.mean(-1, True)) / (
                    x.var(-1, correction=0, keepdim=True) + layer.eps
                ) ** 0.5
                return z * get_parameter("gamma") + get_parameter("beta")
            case "Standardize":
                mean, std = get_parameter("mean"), get_parameter("std")
                return x * std + mean if layer.inverted else (x - mean) / std
            case "Unary":
                return apply_unary(x, **config)
            case "Arithmetic":
                operands = [x, *(others or [torch.tensor(layer.constant)])]
                return BINARY[layer.function](*operands[:: -1 if layer.constant_first else 1])
            case "Index":
                return apply_index(x, layer.key)
            case "Transpose":
                return x.permute(0, *layer.axes)
            case "Sum":
                return (torch.mean if layer.mean else torch.sum)(x, layer.axes, layer.keepdims)
            case "Concatenate":
                return torch.cat([x, *others], layer.axis)
            case "Gradient":
                return torch.autograd.grad(x.sum(), others, create_graph=True)[0]
        raise NotImplementedError(name)
