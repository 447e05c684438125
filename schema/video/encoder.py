"""All encoding: pictures to video, for the `seek` profile, exports, previews and sample recordings."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import msgspec
import numpy as np
from av.video.frame import PictureType

from epireel.schema.spans import Array
from epireel.schema.video.chunk import BLOSC, JPEG, Coding
from epireel.schema.video.decoder import COLOUR_TAGS, Picture
from epireel.schema.video.pixels import millimetres, resize_nearest
from epireel.schema.video.remux import Chunk, decoding_starts, open_mp4, tag_rotation, to_chunk
from epireel.schema.video.versions import BT601, FULL_RANGE, LIMITED_RANGE, Scaler, add_encoder

_FFV1_OPTIONS = {"level": "3", "g": "1"}
_ENCODABLE = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p")
_RGB = {"pixel_format": "gbrp", "colorspace": 0, "color_range": FULL_RANGE}


@dataclass(frozen=True)
class Encoder:
    """Writes a video file as a recorder would, for a source's samples.

        Encoder("libx264", "yuv420p", (("crf", "18"),)).write(folder / "top.mp4", frames)

    Args:
        codec: FFmpeg's name for the encoder.
        pixel_format: FFmpeg's name for it.
        options: the encoder's own, as pairs.
    """

    codec: str
    pixel_format: str
    options: tuple[tuple[str, str], ...] = ()

    def write(self, path: Path, frames: Iterable[Array], fps: int = 30) -> None:
        """`frames` are RGB, or uint16 depth. The container follows from the path's suffix."""
        path.parent.mkdir(parents=True, exist_ok=True)
        first = next(rest := iter(frames))
        layout = "rgb24" if first.ndim == 3 else "gray16le"
        coding = Coding(self.codec, first.shape[0], first.shape[1], self.pixel_format)
        with av.open(str(path), "w") as container:
            pictures = (av.VideoFrame.from_ndarray(pixels, layout) for pixels in chain([first], rest))
            _encode(container, pictures, coding, Fraction(fps), dict(self.options), threads=0)


def lossless_x264(gop: int) -> dict[str, str]:
    """x264's options for lossless video that is quick to decode, with a keyframe every `gop` frames."""
    parameters = f"keyint={gop}:bframes=0:scenecut=0:qp=0:partitions=none:8x8dct=0"
    return {"preset": "veryfast", "tune": "fastdecode", "x264-params": parameters}


# Tuned for the cost of one random frame at a given size and PSNR. A fixed quantiser without psychovisual tricks keeps
# the most of each pixel, finer chroma is a cheap gain in RGB, and fewer partitions decode faster.
_H264_OPTIONS = {
    "preset": "veryfast",
    "tune": "fastdecode",
    "x264-params": "keyint=3:bframes=0:scenecut=0:qp=26:ipratio=1.1:chroma-qp-offset=-4:psy=0:partitions=none:8x8dct=0",
}
# In a tactile stream, contact differs from the gel at rest by only a few levels. A quantiser fine enough to keep 0.9 of
# the mask of a firm contact saves only about a tenth of the bytes, and still blurs a light contact.
_LOSSLESS_OPTIONS = lossless_x264(3)


def seek_chunk(
    pictures: Iterable[Picture], frames: Array, rows: Array, coding: Coding, fps: float, is_tactile: bool
) -> Chunk:
    """A chunk of the `seek` profile. `frames` has each picture's number, and `rows` the number that each row shows."""
    options = _LOSSLESS_OPTIONS if is_tactile else _H264_OPTIONS
    keys = write_video(file := io.BytesIO(), pictures, coding, Fraction(max(1, round(fps))), options)
    return to_chunk(file.getvalue(), coding, frames, decoding_starts(np.arange(len(keys)), keys), rows)


def encoded_coding(source: Coding, size: tuple[int, int] | None) -> Coding:
    """The coding for a new encoding. It keeps the source's chroma format and colour tags, so no colour is converted."""
    height, width = (source.height, source.width) if size is None else size[:: -1 if source.rotation % 180 else 1]
    if source.is_depth:
        return Coding("ffv1", height, width, "gray16le", rotation=source.rotation, mirrored=source.mirrored)
    coding = msgspec.structs.replace(source, codec="h264", height=height, width=width, reorder_depth=0, channels="rgb")
    coding = msgspec.structs.replace(coding, parameters_vary=msgspec.UNSET, colours_vary=msgspec.UNSET)
    if not _has_planes_to_keep(source):
        chroma = "yuv420p" if "420" in source.pixel_format and not source.colours_vary else "yuv444p"
        coding = msgspec.structs.replace(coding, pixel_format=chroma, colorspace=BT601, color_range=LIMITED_RANGE)
    if height % 2 or width % 2:  # H.264 cannot halve the chroma of an odd side
        coding = msgspec.structs.replace(coding, pixel_format=coding.pixel_format[:-4] + "444p")
    return coding


def lossless_coding(source: Coding, size: tuple[int, int] | None) -> Coding:
    """The coding for a lossless encoding: the source's own planes if H.264 can hold them, or else the RGB of a read."""
    coding = encoded_coding(source, size)
    keeps_planes = size is None and coding.pixel_format == source.pixel_format and _has_planes_to_keep(source)
    return coding if keeps_planes else msgspec.structs.replace(coding, **_RGB)


def _has_planes_to_keep(source: Coding) -> bool:
    return source.codec not in (JPEG, BLOSC) and source.pixel_format in _ENCODABLE and not source.colours_vary


def write_video(
    file: Any, pictures: Iterable[Picture], coding: Coding, rate: Fraction, options: dict[str, str], threads: int = 1
) -> Array:
    """Write an MP4 in the coding's codec. On one thread, its bytes do not depend on the machine.

    Gives which packets are keyframes. Unless the coding is upright, `file` must be a BytesIO.
    """
    scaler = Scaler()
    with open_mp4(file, coding.codec) as container:
        frames = (_frame_for(picture, coding, scaler) for picture in pictures)
        keys = _encode(container, frames, coding, rate, _FFV1_OPTIONS if coding.is_depth else options, threads)
    if not coding.is_upright:
        tag_rotation(file, coding.rotation, bool(coding.mirrored))
    return keys


def _encode(
    container: Any,
    frames: Iterator[av.VideoFrame],
    coding: Coding,
    rate: Fraction,
    options: dict[str, str],
    threads: int,
) -> Array:
    name, layout = "libx264" if coding.codec == "h264" else coding.codec, coding.pixel_format
    if (name, layout) == ("libx264", "gbrp"):
        name, layout = "libx264rgb", "rgb24"
    settings = {"height": coding.height, "width": coding.width, "pix_fmt": layout, "thread_count": threads}
    settings |= {tag: getattr(coding, tag) for tag in COLOUR_TAGS}
    encoder, stream = add_encoder(container, name, rate, settings | {"options": dict(options)})
    keys = []
    for number, frame in enumerate(chain(frames, [None])):
        if frame is not None:
            # A decoded frame remembers its type, which the encoder would obey.
            frame.pts, frame.time_base, frame.pict_type = number, 1 / rate, PictureType.NONE
        for packet in encoder.encode(frame):
            packet.stream = stream
            keys.append(packet.is_keyframe)
            container.mux_one(packet)
    return np.array(keys)


def _frame_for(picture: Picture, coding: Coding, scaler: Scaler) -> av.VideoFrame:
    if coding.is_depth:
        depth = np.ascontiguousarray(millimetres(picture, coding))
        return av.VideoFrame.from_ndarray(resize_nearest(depth, coding.height, coding.width), "gray16le")
    if not isinstance(picture, av.VideoFrame):
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
    if coding.pixel_format == "gbrp":
        return scaler.scale(picture, "rgb24", coding.width, coding.height)
    wanted, tags = (coding.colorspace, coding.color_range), (picture.colorspace, picture.color_range)
    needs_new_tags = wanted == (BT601, LIMITED_RANGE) and tags != wanted
    to_bt601 = needs_new_tags or picture.format.name not in (*_ENCODABLE, coding.pixel_format)
    return scaler.scale(picture, coding.pixel_format, coding.width, coding.height, to_bt601)
