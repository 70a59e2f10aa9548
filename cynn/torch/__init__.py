"""Convert PyTorch modules. It needs the extra ``torch``."""

from cynn.torch.conversion import from_torch

__all__ = ["from_torch"]
