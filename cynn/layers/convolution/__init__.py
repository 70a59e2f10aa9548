"""The convolution layers and their algorithms. Pickles refer to the classes by this module."""

from cynn.layers.convolution.layers import (
    Conv1d,
    Conv2d,
    Convolution,
    ConvTranspose1d,
    ConvTranspose2d,
    TransposedConvolution,
)

__all__ = [
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Convolution",
    "TransposedConvolution",
]
