"""All that differs between the releases of PyAV that epireel runs on, from 15 (FFmpeg 7.1) on."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from cachetools import LRUCache

from epireel.schema.spans import Array

_MAJOR = int(av.__version__.partition(".")[0])
_BT601, _LIMITED_RANGE, _UNSPECIFIED, _RESERVED = 6, 1, 2, 3
_MARK = 0x5EED5EED
_PACKETS_AHEAD = 8


def open_input(file: Any, options: dict[str, str], container: str | None = None) -> Any:
    """Cameras write tags in other encodings than UTF-8, on which PyAV before 19 would fail."""
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if _MAJOR < 19 else {}
    return av.open(file, "r", format=container, options=options, **lenient)


class Scaler:
    """Changes a frame's size and pixel format as its colour tags ask. For one thread at a time, and starts none."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._graphs: LRUCache[tuple[Any, ...], Any] = LRUCache(16)
        self._wrappers: LRUCache[tuple[Any, ...], _FrameWrapper] = LRUCache(16)

    def scale(
        self, frame: av.VideoFrame, pixel_format: str, width: int = 0, height: int = 0, to_bt601: bool = False
    ) -> av.VideoFrame:
        """The size is the frame's unless given. `to_bt601` makes limited-range BT.601 of any colours."""
        width, height = width or frame.width, height or frame.height
        if _MAJOR == 17:  # it refuses some curves and primaries, though it converts none
            frame.color_trc = frame.color_primaries = _UNSPECIFIED
        if _MAJOR >= 17:
            colours: dict[str, Any] = {"dst_colorspace": "ITU601", "dst_color_range": "MPEG"} if to_bt601 else {}
            return self._reformatter.reformat(frame, width, height, pixel_format, threads=1, **colours)
        # The older reformatter ignores the frame's matrix, range and chroma siting. The scale filter can be told them.
        source, target = (frame.width, frame.height, frame.format.name), (width, height, pixel_format)
        if source == target and not to_bt601:
            return frame
        if source not in self._wrappers:
            self._wrappers[source] = _FrameWrapper(*source)
        if frame.colorspace == _RESERVED:
            frame.colorspace = _UNSPECIFIED
        tags = (frame.colorspace, frame.color_range)
        key = (
            source,
            target,
            tags,
            (_BT601, _LIMITED_RANGE) if to_bt601 else tags,
            self._wrappers[source].siting(frame),
        )
        if key not in self._graphs:
            self._graphs[key] = _scaling_graph(*key)
        self._graphs[key].vpush(frame)
        scaled: av.VideoFrame = self._graphs[key].vpull()
        return scaled


def _scaling_graph(
    source: tuple[int, int, str], target: tuple[int, int, str], tags: tuple[int, int], new: tuple[int, int], siting: int
) -> Any:
    graph = av.filter.Graph()
    with _on_one_core():
        first = graph.add(
            "buffer", "video_size={}x{}:pix_fmt={}:colorspace={}:range={}:time_base=1".format(*source, *tags)
        )
    steps = [((*source[:2], "yuv422p16le"), tags)] if _blends_chroma_coarsely(source, target) else []
    rest = []
    for (width, height, pixel_format), colours in [*steps, (target, new)]:
        scale = f"{width}:{height}:flags=bilinear:threads=1:in_chroma_loc={siting}:out_chroma_loc={siting}"
        scale += ":out_color_matrix={}:out_range={}".format(*colours) if pixel_format.startswith("yuv") else ""
        rest += [graph.add("scale", scale), graph.add("format", pixel_format)]
    graph.link_nodes(first, *rest, graph.add("buffersink")).configure()
    return graph


def _blends_chroma_coarsely(source: tuple[int, int, str], target: tuple[int, int, str]) -> bool:
    """Where the height stays, FFmpeg 7 rounds the weights of 4:2:0's chroma rows to halves on the way to RGB."""
    blends_none = source[2] in ("yuv420p", "yuvj420p") and source[0] == target[0] and source[1] % 2 == 0
    is_affected = "420" in source[2] and target[1:] == (source[1], "rgb24") and not blends_none
    return is_affected and av.library_versions["libswscale"] < (9,)


@contextmanager
def _on_one_core() -> Iterator[None]:
    """A graph's first filter starts a thread for each core of its caller, and freeing those hangs a forked child."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


class _FrameWrapper:
    """Reads a frame's chroma siting, which PyAV does not show. This encoder's packets are FFmpeg's AVFrame itself."""

    def __init__(self, width: int, height: int, pixel_format: str) -> None:
        self._encoder: Any = av.CodecContext.create("wrapped_avframe", "w")
        self._encoder.width, self._encoder.height, self._encoder.pix_fmt = width, height, pixel_format
        marked = av.VideoFrame(width, height, pixel_format)
        marked.colorspace = _MARK
        self._offset = bytes(self._encoder.encode(marked)[0]).index(struct.pack("i", _MARK)) + 4  # the next field

    def siting(self, frame: av.VideoFrame) -> int:
        pts, time_base = frame.pts, frame.time_base
        (packet,) = self._encoder.encode(frame)
        frame.pts, frame.time_base = pts, time_base or self._encoder.time_base  # encoding retimes it
        return int(struct.unpack_from("i", packet, self._offset)[0])


def frame_of_420(planes: Array, pixel_format: str) -> av.VideoFrame:
    """Of Y, U and V in one array. Before PyAV 18, a frame that borrows it misplaces a V that starts in mid-line."""
    must_copy = _MAJOR < 18 and len(planes) % 6
    return (av.VideoFrame.from_ndarray if must_copy else av.VideoFrame.from_numpy_buffer)(planes, pixel_format)


def reorder_depth(context: Any, times: Array) -> int:
    """How many frames a decoder holds back. `times` are the packets' presentation times, in decoding order."""
    reorders = bool((np.diff(times) < 0).any())
    if hasattr(context, "reorder_depth"):
        return max(int(context.reorder_depth), int(reorders))
    overtaken = np.zeros(len(times), int)
    for back in range(1, 33 * reorders):
        overtaken[back:] += times[:-back] > times[back:]
    return min(max(int(overtaken.max()), int(context.has_b_frames)), 16)


def new_extradata(packet: Any) -> bytes:
    """What an MP4 with several sample descriptions gives where the next one starts. PyAV 15 does not show it."""
    is_there = _MAJOR > 15 and packet.has_sidedata("new_extradata")
    return bytes(packet.get_sidedata("new_extradata")) if is_there else b""


def packet_places(stream: Any) -> list[tuple[int, int]]:
    """The offset and size of each packet of an MP4 that was just opened."""
    if hasattr(stream, "index_entries"):
        return [(entry.pos, entry.size) for entry in stream.index_entries]
    return [(packet.pos, packet.size) for packet in stream.container.demux(stream) if packet.size]


def last_place(stream: Any) -> tuple[float, float]:
    """Where a file's tables say that its last packet starts and ends. It may seek. Infinite if that cannot be read."""
    if hasattr(stream, "index_entries"):
        return next(((last.pos, last.pos + last.size) for last in stream.index_entries[-1:]), (0, 0))
    if "mp4" not in stream.container.format.name:
        return 0, 0
    try:
        stream.container.seek(2**62, stream=stream, any_frame=True)
        last = [packet for packet in stream.container.demux(stream) if packet.size][-1]
    except (av.FFmpegError, IndexError):
        return math.inf, math.inf
    return last.pos, math.inf if last.is_corrupt else last.pos + last.size


def offset_after(stream: Any, time: int) -> int:
    """About where in its file the packets that are needed up to that time end, or 0. It may seek."""
    if hasattr(stream, "index_entries"):
        if not len(entries := stream.index_entries):
            return 0
        last = entries[min(max(entries.search_timestamp(time, any_frame=True), 0) + _PACKETS_AHEAD, len(entries) - 1)]
    else:
        stream.container.seek(time, stream=stream, any_frame=True)
        last = next(stream.container.demux(stream))
    return int((last.pos or 0) + last.size)


def mp4_muxer(codec: str) -> tuple[str, dict[str, str]]:
    """Its name and options. Before FFmpeg 8, only QuickTime's muxer can be brought to write FFV1 in these boxes."""
    return ("mov", {"strict": "unofficial", "brand": "isom"}) if _lacks_tag(codec) else ("mp4", {})


def _lacks_tag(codec: str) -> bool:
    return codec == "ffv1" and av.library_versions["libavformat"] < (62,)


def add_stream_like(container: Any, template: Any) -> Any:
    """For another stream's packets."""
    if _lacks_tag(template.codec_context.name):
        return _add_ffv1_stream(container, template.codec_context)
    return container.add_stream_from_template(template, opaque=True)


def add_encoder(container: Any, name: str, rate: Fraction, settings: dict[str, Any]) -> tuple[Any, Any]:
    """An encoder with these attributes, and the stream for its packets."""
    is_apart = _lacks_tag(name) and container.format.name == "mov"
    stream = None if is_apart else container.add_stream(name, rate)
    encoder = stream.codec_context if stream else av.CodecContext.create(name, "w")
    for attribute, value in (settings | {"framerate": rate, "time_base": 1 / rate}).items():
        setattr(encoder, attribute, value)
    if is_apart:
        encoder.open()
    return encoder, stream or _add_ffv1_stream(container, encoder)


def _add_ffv1_stream(container: Any, context: Any) -> Any:
    """The muxer writes the right boxes for a codec that it knows, if that goes under FFV1's tag."""
    stream = add_image_stream(container, "png", context.framerate or Fraction(30), context.height, context.width)
    stream.codec_context.codec_tag, stream.codec_context.extradata = "FFV1", context.extradata
    return stream


def add_image_stream(container: Any, codec: str, rate: Fraction, height: int, width: int) -> Any:
    """For packets that are whole JPEG or PNG files."""
    if hasattr(container, "add_mux_stream"):
        return container.add_mux_stream(codec, rate, height=height, width=width)
    pixel_format = "yuvj420p" if codec == "mjpeg" else "rgb24"  # for an encoder that is opened and never used
    return container.add_stream(codec, rate, {"threads": "1"}, height=height, width=width, pix_fmt=pixel_format)
