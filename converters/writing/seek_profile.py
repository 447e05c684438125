"""The `seek` profile: short GOPs of H.264, and lossless FFV1 for depth."""

import io
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
import msgspec
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from ...schema.spans import Array
from ...schema.video import remux
from ...schema.video.decoder import Picture, tag_colours
from ...schema.video.index import BLOSC, JPEG, Coding
from ...schema.video.pixels import resize_nearest
from ...schema.video.remux import Chunk
from ..formats.pictures import Chunks, Pictures, rows_per_chunk, split_rows
from .picture_pass import pictures_by_part

# Tuned for the cost of one random frame at a given size and PSNR. A fixed quantiser without psychovisual tricks keeps
# the most of each pixel, finer chroma is a cheap gain in RGB, and fewer partitions decode faster.
H264_OPTIONS = {
    "preset": "veryfast",
    "tune": "fastdecode",
    "x264-params": "keyint=3:bframes=0:scenecut=0:qp=26:ipratio=1.1:chroma-qp-offset=-4:psy=0:partitions=none:8x8dct=0",
}
_FFV1_OPTIONS = {"level": "3", "g": "1"}
_ENCODABLE = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "yuvj444p")
_BT601, _LIMITED_RANGE = 6, 1


def encode(pictures: Pictures, rows: Array, size: tuple[int, int] | None, fps: float) -> Chunks:
    coding = encoded_coding(pictures.coding, size)
    bytes_per_pixel = 0.8 if coding.is_depth else 0.04
    length = rows_per_chunk(len(rows), len(rows) * coding.height * coding.width * bytes_per_pixel)
    rate = Fraction(max(1, round(fps)))

    def chunks() -> Iterator[Chunk]:
        for part, frames, decoded in pictures_by_part(pictures, split_rows(rows, length)):
            file = io.BytesIO()
            keys = write_video(file, decoded, coding, rate, H264_OPTIONS)
            starts = remux.decoding_starts(np.arange(len(keys)), keys)
            yield remux.to_chunk(file.getvalue(), coding, frames, starts, part)

    return Chunks(length, chunks(), lossy=not coding.is_depth or coding.shape != pictures.coding.shape)


def encoded_coding(source: Coding, size: tuple[int, int] | None) -> Coding:
    """The source's chroma format and colour tags, so that its planes go to the encoder as they are."""
    height, width = (source.height, source.width) if size is None else size[:: -1 if source.rotation % 180 else 1]
    if source.is_depth:
        return Coding("ffv1", height, width, "gray16le", rotation=source.rotation)
    coding = msgspec.structs.replace(source, codec="h264", height=height, width=width, reorder_depth=0, channels="rgb")
    if source.codec in (JPEG, BLOSC) or source.pixel_format not in _ENCODABLE:
        chroma = "yuv420p" if "420" in source.pixel_format else "yuv444p"
        coding = msgspec.structs.replace(coding, pixel_format=chroma, colorspace=_BT601, color_range=_LIMITED_RANGE)
    if height % 2 or width % 2:  # H.264 cannot halve the chroma of an odd side
        coding = msgspec.structs.replace(coding, pixel_format=coding.pixel_format[:-4] + "444p")
    return coding


def write_video(
    file: Any, pictures: Iterable[Picture], coding: Coding, rate: Fraction, options: dict[str, str]
) -> Array:
    """Encode on one thread, so that the bytes do not depend on the machine. Gives which packets are keyframes."""
    scaler, keys = VideoReformatter(), []
    with remux.open_mp4(file) as container:
        codec, options = ("ffv1", _FFV1_OPTIONS) if coding.is_depth else ("libx264", options)
        stream = container.add_stream(codec, rate, options=dict(options))
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = coding.height, coding.width, coding.pixel_format
        context.thread_count = 1
        tag_colours(context, coding)
        if coding.rotation:
            stream.set_display_rotation(coding.rotation)

        def write(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                keys.append(packet.is_keyframe)
                container.mux_one(packet)

        for number, picture in enumerate(pictures):
            frame = _frame_for(picture, coding, scaler)
            # A decoded frame remembers its type, which the encoder would obey.
            frame.pts, frame.time_base, frame.pict_type = number, 1 / rate, PictureType.NONE
            write(frame)
        write(None)
    return np.array(keys)


def _frame_for(picture: Picture, coding: Coding, scaler: VideoReformatter) -> av.VideoFrame:
    if coding.is_depth:
        depth = picture.to_ndarray() if isinstance(picture, av.VideoFrame) else picture
        return av.VideoFrame.from_ndarray(resize_nearest(depth, coding.height, coding.width), "gray16le")
    if not isinstance(picture, av.VideoFrame):
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
    colours: dict[str, Any] = {}
    if picture.format.name not in _ENCODABLE:
        colours = {"dst_colorspace": "ITU601", "dst_color_range": "MPEG"}
    return scaler.reformat(picture, coding.width, coding.height, coding.pixel_format, threads=1, **colours)
