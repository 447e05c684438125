"""Decoded frames to output pixels: colour, size and orientation.

RGB is what FFmpeg's bilinear scaler gives when it obeys the frame's colour tags. Depth is resized by nearest neighbour,
so that no distance is made up.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import av
import numpy as np

from epireel.schema.spans import Array
from epireel.schema.video.chunk import Coding
from epireel.schema.video.decoder import Picture
from epireel.schema.video.opencv import with_opencv
from epireel.schema.video.versions import FULL_RANGE, Scaler, frame_of_420

_FORMATS_420 = ("yuv420p", "yuvj420p")
_WITH_8_BIT_LUMA = {f"yuv{full}{chroma}p" for full in ("", "j") for chroma in (420, 422, 444)}
_TO_FULL_RANGE = np.round((np.arange(256) - 16) * 255 / 219).clip(0, 255).astype(np.uint8)
# Kr and Kb by FFmpeg's colorspace number. Untagged video is BT.601, as in swscale.
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 5: (0.299, 0.114), 6: (0.299, 0.114)}


class PixelConverter:
    """For one thread at a time. It owns its scaler, since PyAV's shared one hangs after a fork."""

    def __init__(self) -> None:
        self._scaler = Scaler()

    def convert(self, picture: Picture, coding: Coding, out: Array, fast_color: bool = False) -> None:
        """Fill `out`, scaling to its size. With `fast_color`, 4:4:4 may be off by one level."""
        if coding.rotation:
            out = np.rot90(out, -coding.rotation // 90)
        if coding.mirrored:
            out = out[:, ::-1]
        height, width = out.shape[:2]
        if coding.is_depth:
            out[...] = resize_nearest(millimetres(picture, coding), height, width)
            return
        if not isinstance(picture, av.VideoFrame):
            if picture.shape == out.shape:
                out[...] = picture
                return
            picture = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(picture), "rgb24")
        is_444 = coding.pixel_format == "yuv444p"
        if is_444 and (picture.height, picture.width) == (height, width) and out.flags.c_contiguous:
            if fast_color and _convert_444(picture, out):
                return
            if _planar_is_exact(picture.format.name, height, width, picture.colorspace, picture.color_range):
                _convert_through_planes(self._scaler, picture, out)
                return
        plane: Any = self._scaler.scale(picture, "rgb24", width, height).planes[0]
        out[...] = np.ndarray(out.shape, np.uint8, plane, 0, (plane.line_size, 3, 1))


class GreyConverter:
    """The brightness of one stream's frames. If they have an 8-bit luma plane, nothing is converted."""

    def __init__(self) -> None:
        self._scaler, self._is_limited = Scaler(), False

    def lines(self, picture: Picture, step: int) -> Array:
        """Every `step`th line, in the frame's own levels."""
        if not isinstance(picture, av.VideoFrame):
            rgb = picture[::step]
            return np.asarray(with_opencv(lambda cv2: cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)))
        if picture.format.name not in _WITH_8_BIT_LUMA:
            picture = self._scaler.scale(picture, "yuv420p", to_bt601=True)
        self._is_limited = picture.color_range != FULL_RANGE and not picture.format.name.startswith("yuvj")
        return _lines_of(picture.planes[0], (picture.height, picture.width))[::step]

    def to_full_range(self, levels: Array) -> Array:
        return np.asarray(with_opencv(lambda cv2: cv2.LUT(levels, _TO_FULL_RANGE))) if self._is_limited else levels


def millimetres(picture: Picture, coding: Coding) -> Array:
    """The distances in a depth picture."""
    if not isinstance(picture, av.VideoFrame):
        return picture
    plane: Any = picture.planes[0]
    codes = np.frombuffer(plane, "<u2").reshape(picture.height, -1)[:, : picture.width]
    return np.frombuffer(coding.depth_table, "<u2").take(codes, mode="clip") if coding.depth_table else codes


def resize_nearest(pixels: Array, height: int, width: int) -> Array:
    if pixels.shape[:2] == (height, width):
        return pixels
    rows = (2 * np.arange(height) + 1) * pixels.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * pixels.shape[1] // (2 * width)
    return np.asarray(pixels.take(rows, axis=0).take(columns, axis=1))


def _planes_of(frame: av.VideoFrame) -> list[Array]:
    buffers: list[Any] = list(frame.planes)
    return [np.frombuffer(buffer, np.uint8).reshape(frame.height, -1)[:, : frame.width] for buffer in buffers]


def _convert_through_planes(scaler: Scaler, frame: av.VideoFrame, out: Array) -> None:
    """From 4:4:4, swscale makes planar RGB so much faster than packed that interleaving it here halves the cost."""
    out[..., 1], out[..., 2], out[..., 0] = _planes_of(scaler.scale(frame, "gbrp"))


@lru_cache(64)
def _planar_is_exact(pixel_format: str, height: int, width: int, colorspace: int, color_range: int) -> bool:
    """Whether planar RGB equals packed RGB. That depends on the CPU and the FFmpeg build, so it is tried on noise."""
    if pixel_format != "yuv444p":
        return False
    noise, random = av.VideoFrame(width, height, pixel_format), np.random.default_rng(0)
    noise.colorspace, noise.color_range = colorspace, color_range
    for plane in noise.planes:
        plane.update(random.bytes(plane.buffer_size))
    _convert_through_planes(Scaler(), noise, planar := np.empty((height, width, 3), np.uint8))
    return np.array_equal(planar, Scaler().scale(noise, "rgb24").to_ndarray())


def _convert_444(frame: av.VideoFrame, out: Array) -> bool:
    """One matrix product, within a level of swscale's result. False if the frame is of another kind."""
    if frame.format.name != "yuv444p" or frame.colorspace not in _LUMA_WEIGHTS:
        return False
    red, blue = _LUMA_WEIGHTS[frame.colorspace]
    green = 1 - red - blue
    matrix = np.array(
        [
            [1, 0, 2 * (1 - red)],
            [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
            [1, 2 * (1 - blue), 0],
        ]
    )
    black = 0 if frame.color_range == FULL_RANGE else 16
    if black:
        matrix *= [255 / 219, 255 / 224, 255 / 224]
    affine = np.column_stack([matrix, -matrix @ [black, 128, 128]])
    with_opencv(lambda cv2: cv2.transform(cv2.merge(_planes_of(frame)), affine, dst=out))
    return True


def fits_planes(pixel_format: str | None, height: int, width: int) -> bool:
    return pixel_format in _FORMATS_420 and not height % 2 and not width % 2


class Planes:
    """A 4:2:0 frame copied out of its decoder. It waits in half the bytes of RGB, and is converted at its own size.

    Keeping the frame itself would make each decoder's pool of buffers grow, and that never shrinks.
    """

    __slots__ = ("_home", "_lines", "coding", "frame")

    def __init__(self, frame: av.VideoFrame, lines: list[Array], coding: Coding, home: list[Any]) -> None:
        self.frame, self._lines, self.coding, self._home = frame, lines, coding, home

    def __del__(self) -> None:
        self._home.append((self.frame, self._lines))


class PlanesPool:
    """Reuses the frames of Planes that are gone, since making one costs a third as much as filling it."""

    def __init__(self, empty: Callable[[tuple[int, ...], str], Array]) -> None:
        self._empty, self._idle = empty, dict[tuple[str, int, int], list[Any]]()

    def copy(self, picture: Picture, coding: Coding) -> Planes | None:
        """None for a frame whose copy would not convert to the same pixels."""
        if not isinstance(picture, av.VideoFrame) or picture.interlaced_frame:
            return None
        pixel_format, height, width = kind = picture.format.name, picture.height, picture.width
        if not fits_planes(*kind):
            return None
        try:
            frame, lines = (home := self._idle.setdefault(kind, [])).pop()
        except IndexError:
            frame = frame_of_420(self._empty((height * 3 // 2, width), "uint8"), pixel_format)
            lines = [_lines_of(plane, (plane.height, plane.width)) for plane in frame.planes]
        for own, plane in zip(lines, picture.planes, strict=True):
            own[...] = _lines_of(plane, own.shape)
        frame.colorspace, frame.color_range = picture.colorspace, picture.color_range
        return Planes(frame, lines, coding, home)

    def clear(self) -> None:
        self._idle = {}


def _lines_of(plane: Any, shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, np.uint8, plane, 0, (plane.line_size, 1))
