"""A sliding window's geometry as a C struct."""

from cynn.layers.window import Axis


cdef class Geometry:
    def __init__(self, height: Axis, width: Axis, channels: int) -> None:
        self.window = {"height": height._asdict(), "width": width._asdict(), "channels": channels}
