"""Small and medium neural networks on ordinary CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

try:
    import_module("cynn.kernels.dispatch")
except ModuleNotFoundError as _error:
    raise ImportError(
        f"{_error}. If this is cynn's source directory, it hides the installed package: start "
        "Python elsewhere, or build in place with `python setup.py build_ext -i`"
    ) from None

from cynn import schedules
from cynn.engine.requirements import OpContext, Requirements
from cynn.engine.threads import get_num_threads, set_num_threads
from cynn.info import __version__, build_info, get_include
from cynn.layers.activations import (
    ELU,
    GELU,
    HardSwish,
    Identity,
    LeakyReLU,
    Mish,
    ReLU,
    Sigmoid,
    Softplus,
    Swish,
    Tanh,
)
from cynn.layers.base import Layer
from cynn.layers.containers import Residual, Sequential
from cynn.layers.linear import Linear
from cynn.seeding import manual_seed

if TYPE_CHECKING:
    from cynn import datasets as datasets
    from cynn import embed as embed
    from cynn import mpi as mpi
    from cynn import onnx as onnx
    from cynn import sklearn as sklearn
    from cynn import testing as testing
    from cynn import torch as torch
    from cynn.inference.frozen import Frozen
    from cynn.inference.streaming import StreamState
    from cynn.layers.attention import MultiheadAttention
    from cynn.layers.batch_norm import BatchNorm
    from cynn.layers.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
    from cynn.layers.dropout import Dropout
    from cynn.layers.embedding import Embedding, PositionalEmbedding
    from cynn.layers.group_norm import GroupNorm
    from cynn.layers.layer_norm import LayerNorm
    from cynn.layers.pooling import AvgPool1d, AvgPool2d, GlobalAvgPool, MaxPool1d, MaxPool2d
    from cynn.layers.prelu import PReLU
    from cynn.layers.recurrent import GRU, LSTM
    from cynn.layers.rescaling import Standardize
    from cynn.layers.shapes import ChannelsFirst, ChannelsLast, Flatten, Reshape
    from cynn.layers.softmax import LogSoftmax, Softmax
    from cynn.layers.transformer import TransformerEncoderLayer
    from cynn.layers.upsampling import PixelShuffle, Upsample
    from cynn.model.gradient import gradient
    from cynn.model.model import Model
    from cynn.model.tensor import Input, Tensor, concatenate
    from cynn.storage import load, read_metadata, save
    from cynn.training.history import History
    from cynn.training.losses import (
        BinaryCrossEntropy,
        CrossEntropy,
        Huber,
        Loss,
        MeanAbsoluteError,
        MeanSquaredError,
        Poisson,
    )
    from cynn.training.optimizers import SGD, Adam, AdamW, Optimizer
    from cynn.training.trainer import Trainer

SiLU = Swish

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "SGD",
    "Adam",
    "AdamW",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "BinaryCrossEntropy",
    "ChannelsFirst",
    "ChannelsLast",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropy",
    "Dropout",
    "Embedding",
    "Flatten",
    "Frozen",
    "GlobalAvgPool",
    "GroupNorm",
    "HardSwish",
    "History",
    "Huber",
    "Identity",
    "Input",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "Loss",
    "MaxPool1d",
    "MaxPool2d",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Mish",
    "Model",
    "MultiheadAttention",
    "OpContext",
    "Optimizer",
    "PReLU",
    "PixelShuffle",
    "Poisson",
    "PositionalEmbedding",
    "ReLU",
    "Requirements",
    "Reshape",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Standardize",
    "StreamState",
    "Swish",
    "Tanh",
    "Tensor",
    "Trainer",
    "TransformerEncoderLayer",
    "Upsample",
    "__version__",
    "build_info",
    "concatenate",
    "get_include",
    "get_num_threads",
    "gradient",
    "load",
    "manual_seed",
    "read_metadata",
    "save",
    "schedules",
    "set_num_threads",
]  # fmt: skip

# These would double the time of `import cynn`, and most programs use few of them.
_LAZY_MODULES = {
    "inference.frozen": ["Frozen"],
    "inference.streaming": ["StreamState"],
    "layers.attention": ["MultiheadAttention"],
    "layers.batch_norm": ["BatchNorm"],
    "layers.convolution": ["Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"],
    "layers.dropout": ["Dropout"],
    "layers.embedding": ["Embedding", "PositionalEmbedding"],
    "layers.group_norm": ["GroupNorm"],
    "layers.layer_norm": ["LayerNorm"],
    "layers.pooling": ["AvgPool1d", "AvgPool2d", "GlobalAvgPool", "MaxPool1d", "MaxPool2d"],
    "layers.prelu": ["PReLU"],
    "layers.recurrent": ["GRU", "LSTM"],
    "layers.rescaling": ["Standardize"],
    "layers.shapes": ["ChannelsFirst", "ChannelsLast", "Flatten", "Reshape"],
    "layers.softmax": ["LogSoftmax", "Softmax"],
    "layers.transformer": ["TransformerEncoderLayer"],
    "layers.upsampling": ["PixelShuffle", "Upsample"],
    "model.gradient": ["gradient"],
    "model.model": ["Model"],
    "model.tensor": ["Input", "Tensor", "concatenate"],
    "storage": ["load", "read_metadata", "save"],
    "training.history": ["History"],
    "training.losses": [
        "BinaryCrossEntropy",
        "CrossEntropy",
        "Huber",
        "Loss",
        "MeanAbsoluteError",
        "MeanSquaredError",
        "Poisson",
    ],
    "training.optimizers": ["SGD", "Adam", "AdamW", "Optimizer"],
    "training.trainer": ["Trainer"],
}
_LAZY_NAMES = {name: module for module, names in _LAZY_MODULES.items() for name in names}
_SUBMODULES = ("datasets", "embed", "mpi", "onnx", "sklearn", "testing", "torch")

if not TYPE_CHECKING:  # a type checker would accept any name

    def __getattr__(name: str) -> Any:
        """Import on use what is slow to import, or optional."""
        if name in _LAZY_NAMES:
            globals()[name] = getattr(import_module(f"cynn.{_LAZY_NAMES[name]}"), name)
            return globals()[name]
        if name in _SUBMODULES:
            return import_module(f"cynn.{name}")
        raise AttributeError(f"module 'cynn' has no attribute {name!r}")


def _import_savable_classes() -> None:
    """Storage finds built-in classes among the imported ones, and needs their codecs."""
    for module in *_LAZY_MODULES, "operators.axes", "training.codecs":
        import_module(f"cynn.{module}")


def __dir__() -> list[str]:
    # Without the modules that need an extra: tools that read every attribute would import them.
    return sorted({*globals(), *_LAZY_NAMES, "datasets", "embed", "testing"})
