"""A 4:2:0 frame copied out of its decoder, to wait in half the bytes of RGB.

Keeping the frame itself would make each decoder's pool grow, and stay so.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import av
import numpy as np

from epireel.schema.spans import Array
from epireel.schema.video.decoder import Picture
from epireel.schema.video.versions import frame_of_420

_FORMATS = ("yuv420p", "yuvj420p")


def fits_planes(pixel_format: str | None, height: int, width: int) -> bool:
    return pixel_format in _FORMATS and not height % 2 and not width % 2


class Planes(NamedTuple):
    values: Array
    pixel_format: str
    colorspace: int
    color_range: int

    @classmethod
    def of(cls, picture: Picture, empty: Callable[[tuple[int, ...], str], Array]) -> Self | None:
        """None for a frame whose copy would not convert to the same pixels."""
        if not isinstance(picture, av.VideoFrame) or picture.interlaced_frame:
            return None
        if not fits_planes(pixel_format := picture.format.name, picture.height, picture.width):
            return None
        values = empty((picture.height * 3 // 2, picture.width), "uint8")
        planes: tuple[Any, ...] = picture.planes
        offset = 0
        for plane in planes:
            shape = plane.height, plane.width
            lines: Array = np.ndarray(shape, np.uint8, plane, strides=(plane.line_size, 1))
            np.ndarray(shape, np.uint8, values, offset)[...] = lines
            offset += shape[0] * shape[1]
        return cls(values, pixel_format, picture.colorspace, picture.color_range)

    def frame(self) -> av.VideoFrame:
        frame = frame_of_420(self.values, self.pixel_format)
        frame.colorspace, frame.color_range = self.colorspace, self.color_range
        return frame
