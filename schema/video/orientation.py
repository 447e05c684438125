"""Display matrices, as a mirror and quarter turns."""

import math
import struct
from typing import Any, NamedTuple

import av

_ONE = 1 << 16
_TURNS = {0: (1, 0), 90: (0, 1), 180: (-1, 0), 270: (0, -1)}


class Orientation(NamedTuple):
    mirrored: bool
    """Left to right, before the rotation."""
    rotation: Any
    """Counter-clockwise, to the nearest quarter turn."""
    is_exact: bool
    """Whether that is all that the matrix asks, to within a degree, and but for a stretch."""


def orientation_of(frame: av.VideoFrame) -> Orientation:
    a, b, c, d = _matrix_of(frame)
    if a * d == b * c:  # it would show nothing, so FFmpeg passes over it
        return Orientation(False, 0, False)
    if mirrored := a * d < b * c:
        a, b = -a, -b
    rotation = (90 if b < 0 else 270) if abs(b * c) > abs(a * d) else (0 if a > 0 else 180)
    angles = math.degrees(math.atan2(-b, a)), math.degrees(math.atan2(c, d))  # of its two axes
    is_exact = all(abs((angle - rotation + 180) % 360 - 180) < 1 for angle in angles)
    return Orientation(mirrored, rotation, is_exact)


def _matrix_of(frame: av.VideoFrame) -> tuple[float, ...]:
    try:
        matrix: Any = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # PyAV lists none of a frame's side data if it does not know one kind
        turn = math.radians(frame.rotation)
        return math.cos(turn), -math.sin(turn), math.sin(turn), math.cos(turn)
    return (1, 0, 0, 1) if matrix is None else struct.unpack_from("2i4x2i", matrix)


def mp4_matrix(rotation: int, mirrored: bool) -> bytes:
    """Its first five entries, which hold all that is not a shift."""
    (cos, sin), flip = _TURNS[rotation], -1 if mirrored else 1
    return struct.pack(">5i", *(entry * _ONE for entry in (flip * cos, flip * -sin, 0, sin, cos)))
