"""Checks for hooks and overrides before tracing, and of the outputs after it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cynn.torch.parameters import torch

_HOOK_KINDS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_CALL_METHODS = "__call__", "_wrapped_call_impl", "_call_impl"
# Relative to an output's largest value. Deep float32 networks differ by 1e-5 through rounding.
_TOLERANCES = {"float32": 1e-3, "float64": 1e-7}
_MIN_SCALE = 1e-2  # an output near zero still has the rounding errors of its terms


def check_traceable(module: Any) -> None:
    """Raise ValueError if anything but `forward` decides the outputs or the gradients."""
    if any(getattr(torch.nn.modules.module, f"_global_{kind}") for kind in _HOOK_KINDS):
        raise ValueError("cannot convert a module while global module hooks are registered")
    for path, child in module.named_modules(prefix="module"):
        location = f"cannot convert {path} ({type(child).__name__})"
        if any(getattr(child, f"_{kind}") for kind in _HOOK_KINDS):
            raise ValueError(f"{location}: it has forward or backward hooks")
        if "forward" in vars(child) or isinstance(child, torch.jit.ScriptModule):
            raise ValueError(f"{location}: its forward is replaced, scripted or compiled")
        for name in _CALL_METHODS:
            if name in vars(child) or getattr(type(child), name) is not getattr(
                torch.nn.Module, name
            ):
                raise ValueError(f"{location}: it overrides {name}")
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise ValueError(f"cannot convert the parameter {name}: it has gradient hooks")


def check_outputs(
    actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], names: Sequence[str]
) -> None:
    """Raise ValueError unless the converted network's outputs are the module's."""
    for result, reference, name in zip(actual, expected, names, strict=True):
        prefix = f"the converted network differs from the module on example_input: {name}"
        if result.shape != reference.shape:
            raise ValueError(f"{prefix} has shape {result.shape}, expected {reference.shape}")
        scale = abs(reference[np.isfinite(reference)]).max(initial=_MIN_SCALE)
        tolerance = _TOLERANCES[result.dtype.name] * scale
        is_close = np.isclose(result, reference, rtol=0, atol=tolerance, equal_nan=True)
        if not is_close.all():
            index = tuple(np.argwhere(~is_close)[0].tolist())
            raise ValueError(
                f"{prefix}{list(index)} is {result[index]:.7g}, expected {reference[index]:.7g}"
            )
