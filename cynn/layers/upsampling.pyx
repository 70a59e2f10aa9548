"""Layers without parameters that enlarge a signal or an image."""

from typing import Any

from cynn.arguments import is_sequence, validate_choice, validate_integer, validate_integers
from cynn.graph.ir import Tensor
from cynn.graph.tracer import Tracer
from cynn.layers.window import Sizes
from cynn.operators.gather import Gather
from cynn.operators.interpolation import Interpolate
from cynn.operators.selection import Selection

cimport cython

from cynn.layers.base cimport Layer


@cython.final
cdef class Upsample(Layer):
    """Enlarge ``(batch, length, channels)`` or ``(batch, height, width, channels)``.

    Parameters
    ----------
    scale_factor : int or tuple of int
        One factor for all spatial axes, or one for each.
    mode : {"nearest", "linear"}
        On an image, "linear" is bilinear.
    align_corners : bool
        For "linear": align the centers of the corner pixels, instead of their outer edges.
    """

    cdef readonly object scale_factor
    cdef readonly str mode
    cdef readonly bint align_corners

    def __init__(self, scale_factor: Sizes, *, mode: str = "nearest",
                 align_corners: bool = False) -> None:
        Layer.__init__(self)
        self.mode = str(validate_choice("mode", mode, ["nearest", "linear"]))
        self.align_corners = align_corners
        if self.align_corners and mode != "linear":
            raise ValueError(f'align_corners requires mode="linear", got {mode=}')
        if is_sequence(scale_factor):
            factors = tuple(scale_factor)
            axis_count = 1 if len(factors) == 1 else 2
            self.scale_factor = validate_integers("scale_factor", factors, axis_count)
        else:
            self.scale_factor = validate_integer("scale_factor", scale_factor)

    @property
    def name(self) -> str:
        return f"upsample {self.scale_factor}, {self.mode}"

    def config(self) -> dict[str, Any]:
        return {"scale_factor": self.scale_factor, "mode": self.mode,
                "align_corners": self.align_corners}

    def _get_factors(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the factor of each spatial axis of `shape`."""
        layouts = {1: "(length, channels)", 2: "(height, width, channels)"}
        counts = [len(self.scale_factor)] if is_sequence(self.scale_factor) else [*layouts]
        if len(shape) - 1 not in counts:
            expected = " or ".join([layouts[count] for count in counts])
            raise self._make_shape_error(f"channels-last samples of shape {expected}", shape)
        return validate_integers("scale_factor", self.scale_factor, len(shape) - 1)

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([size * factor for size, factor in zip(shape, (*self._get_factors(shape), 1))])

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor:
        factors, out_shape = self._get_factors(x.shape), self._output_shape(x.shape)
        if self.mode == "linear":
            # The last axis has the shortest runs, so it goes first, on the fewest elements.
            for axis in reversed(range(len(factors))):
                if factors[axis] > 1:
                    x = tracer.apply(Interpolate(axis, factors[axis], self.align_corners), x,
                                     shape=x.shape[:axis] + out_shape[axis:])
        elif out_shape != x.shape:  # broadcast along a new axis after each spatial one
            channels = x.shape[len(factors):]
            source_shape = sum([(size, 1) for size in x.shape[:len(factors)]], ()) + channels
            shape = sum(zip(x.shape, factors), ()) + channels
            x = tracer.apply(Gather(Selection("broadcast", shape, source_shape)),
                             tracer.view(x, source_shape), shape=shape)
        return tracer.view(x, out_shape)


@cython.final
cdef class PixelShuffle(Layer):
    """From samples ``(height, width, channels * r**2)`` to ``(height * r, width * r, channels)``.

    As in PyTorch, input channel ``(c * r + i) * r + j`` is channel `c` of the pixel in row `i` and
    column `j` of each r x r block.

    Parameters
    ----------
    upscale_factor : int
        The factor `r`.
    """

    cdef readonly Py_ssize_t upscale_factor

    def __init__(self, upscale_factor: int) -> None:
        Layer.__init__(self)
        self.upscale_factor = validate_integer("upscale_factor", upscale_factor)

    @property
    def name(self) -> str:
        return f"pixelshuffle {self.upscale_factor}"

    def config(self) -> dict[str, Any]:
        return {"upscale_factor": self.upscale_factor}

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        factor = <object>self.upscale_factor
        if len(shape) != 3 or not factor or shape[2] % (factor * factor):
            raise self._make_shape_error(
                f"channels-last samples of shape (height, width, a multiple of {factor * factor})",
                shape)
        return shape[0] * factor, shape[1] * factor, shape[2] // (factor * factor)

    def _trace(self, tracer: Tracer, x: Tensor) -> Tensor:
        out_shape, factor = self._output_shape(x.shape), self.upscale_factor
        height, width, channels = x.shape[0], x.shape[1], out_shape[2]
        source_shape = height, width, channels, factor, factor
        if factor > 1:
            x = tracer.apply(Gather(Selection("transpose", (0, 1, 4, 2, 5, 3), source_shape)),
                             tracer.view(x, source_shape),
                             shape=(height, factor, width, factor, channels))
        return tracer.view(x, out_shape)
