"""Everything that differs between the releases of PyAV, from 15 (FFmpeg 7.1) on. It uses PyAV's public interface only.

Every release gives the same RGB, or raises. From 17 on, PyAV's reformatter obeys a frame's colour matrix, range and
chroma siting. Before 17 it ignores them, so FFmpeg's scale filter does the work, and is told all three. PyAV does not
show the siting, so it is read from the stream's headers. 8-bit 4:2:0, 4:2:2 and 4:4:4 can be read under every
release at any size with even sides. `_steps` and `_siting_for` have the cases that raise.

Lossy encoding does differ, since each PyAV brings its own x264. Once written, a store reads the same everywhere.
"""

import io
import math
import os
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from cachetools import LRUCache

from epireel.schema.errors import EpireelError
from epireel.schema.spans import Array
from epireel.schema.video import bitstream, h264, hevc

BT601, LIMITED_RANGE, FULL_RANGE = 6, 1, 2

_MAJOR = int(av.__version__.partition(".")[0])
_SCALES_BY_FILTER = _MAJOR < 17
_UNSPECIFIED, _RESERVED = 2, 3
_PACKETS_AHEAD = 8
_CHROMA_IS_REPEATED = ("yuv420p", "yuvj420p", "yuva420p", "yuv422p", "yuvj422p")
"""At their own size, with an even height, these become RGB without any interpolation of chroma."""
_FIXED_SITINGS = {
    "mjpeg": bitstream.SITING_CENTRE,
    "mpeg2video": bitstream.SITING_LEFT,
    "mpeg4": bitstream.SITING_LEFT,
    "ffv1": bitstream.SITING_UNSPECIFIED,
    "prores": bitstream.SITING_UNSPECIFIED,
    "vp8": bitstream.SITING_UNSPECIFIED,
    "vp9": bitstream.SITING_UNSPECIFIED,
}
_AV1_SITINGS = {1: bitstream.SITING_LEFT, 2: bitstream.SITING_TOP_LEFT}
_AV1C_MARKER = b"\x81"
_MATROSKA_SITING = re.compile(rb"\x55\xb7\x81([\1\2])\x55\xb8\x81([\1\2])")
"""ChromaSitingHorz and ChromaSitingVert, as FFmpeg writes them. 1 is at the first luma sample, and 2 is halfway."""
_MATROSKA_SITINGS = {
    (1, 2): bitstream.SITING_LEFT,
    (2, 2): bitstream.SITING_CENTRE,
    (1, 1): bitstream.SITING_TOP_LEFT,
    (2, 1): bitstream.SITING_TOP,
}


class Scaler:
    """Changes a frame's size and pixel format, as its colour tags ask. For one thread at a time."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def scale(
        self, frame: av.VideoFrame, pixel_format: str, width: int = 0, height: int = 0, to_bt601: bool = False
    ) -> av.VideoFrame:
        """The size is the frame's unless given. `to_bt601` converts any colours to limited-range BT.601."""
        width, height = width or frame.width, height or frame.height
        if _SCALES_BY_FILTER:
            return _scale_by_filter(frame, _Layout(width, height, pixel_format), to_bt601)
        if _MAJOR == 17:  # it refuses some transfer curves and primaries, though it converts none
            frame.color_trc = frame.color_primaries = _UNSPECIFIED
        colours: dict[str, Any] = {"dst_colorspace": "ITU601", "dst_color_range": "MPEG"} if to_bt601 else {}
        return self._reformatter.reformat(frame, width, height, pixel_format, threads=1, **colours)


class _Layout(NamedTuple):
    width: int
    height: int
    pixel_format: str


class _Conversion(NamedTuple):
    source: _Layout
    target: _Layout
    source_colours: tuple[int, int]
    """The matrix and the range."""
    target_colours: tuple[int, int]
    siting: int
    is_interlaced: bool


class _GraphPool:
    """Idle filter graphs, which all scalers share.

    A graph starts threads, which PyAV before 17 cannot turn off, and a forked child hangs if it frees one. So the pool
    is emptied before a fork, and locked until it is over. The child never frees the graphs that other threads are
    using. Scalers do not wait for the lock, since another fork handler may be waiting for them.
    """

    def __init__(self) -> None:
        self._idle: LRUCache[_Conversion, list[Any]] = LRUCache(16)
        self._lock = threading.Lock()
        os.register_at_fork(before=self._empty, after_in_parent=self._lock.release, after_in_child=self._lock.release)

    def take(self, conversion: _Conversion) -> Any:
        if self._lock.acquire(blocking=False):
            try:
                if idle := self._idle.get(conversion):
                    return idle.pop()
            finally:
                self._lock.release()
        return _filter_graph(conversion)

    def give_back(self, conversion: _Conversion, graph: Any) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._idle.setdefault(conversion, []).append(graph)
            finally:
                self._lock.release()

    def _empty(self) -> None:
        self._lock.acquire()
        self._idle.clear()


_graphs = _GraphPool()


def _scale_by_filter(frame: av.VideoFrame, target: _Layout, to_bt601: bool) -> av.VideoFrame:
    source = _Layout(frame.width, frame.height, frame.format.name)
    if source == target and not to_bt601:
        return frame
    if frame.colorspace == _RESERVED:
        frame.colorspace = _UNSPECIFIED
    colours = (frame.colorspace, frame.color_range)
    siting = _siting_for(frame, source, target)
    target_colours = (BT601, LIMITED_RANGE) if to_bt601 else colours
    conversion = _Conversion(source, target, colours, target_colours, siting, frame.interlaced_frame)
    graph = _graphs.take(conversion)
    graph.vpush(frame)
    scaled: av.VideoFrame = graph.vpull()
    _graphs.give_back(conversion, graph)
    return scaled


def _siting_for(frame: av.VideoFrame, source: _Layout, target: _Layout) -> int:
    if _repeats_chroma(source, target, frame.interlaced_frame):
        return bitstream.SITING_UNSPECIFIED
    if isinstance(mark := frame.opaque, _SitingMark):
        return mark.siting
    if frame.format.chroma_width(2) == frame.format.chroma_height(2) == 2:  # it is not subsampled
        return bitstream.SITING_UNSPECIFIED
    raise _inexact(source, target, "it does not show where their chroma samples are", 17)


def _repeats_chroma(source: _Layout, target: _Layout, is_interlaced: bool) -> bool:
    is_plain_rgb = target == (source.width, source.height, "rgb24")
    has_even_fields = source.height % (4 if is_interlaced else 2) == 0
    return is_plain_rgb and has_even_fields and source.pixel_format in _CHROMA_IS_REPEATED


def _filter_graph(conversion: _Conversion) -> Any:
    source, target, colours, target_colours, siting, is_interlaced = conversion
    steps = _steps(conversion)
    graph = av.filter.Graph()
    description = "video_size={}x{}:pix_fmt={}:colorspace={}:range={}:time_base=1".format(*source, *colours)
    nodes = [graph.add("buffer", description)]
    for layout, flags, new_siting in steps:
        scale = f"{layout.width}:{layout.height}:flags={flags}:threads=1:interl={is_interlaced:d}"
        scale += f":in_chroma_loc={siting}:out_chroma_loc={new_siting}"
        if layout.pixel_format.startswith("yuv"):
            scale += ":out_color_matrix={}:out_range={}".format(*(target_colours if layout == target else colours))
        nodes += [graph.add("scale", scale), graph.add("format", layout.pixel_format)]
        siting = new_siting
    graph.link_nodes(*nodes, graph.add("buffersink")).configure()
    return graph


def _steps(conversion: _Conversion) -> list[tuple[_Layout, str, int]]:
    """The output, the scaler's flags and the chroma siting of each step. Usually there is one.

    From 4:2:0 to RGB of the same height, FFmpeg 7 rounds the weights of the chroma rows to halves, and later releases
    do not. It blends them correctly on the way to 4:2:2, so there it takes two steps.
    """
    source, target, _, _, siting, is_interlaced = conversion
    if av.library_versions["libswscale"] >= (9,):
        return [(target, "bilinear", siting)]
    if is_interlaced and (source.height % 2 or target.height % 2):
        raise _inexact(source, target, "they are interlaced, and a height is odd", 16)
    if source.width % 2 and av.VideoFormat(source.pixel_format).is_rgb:  # only FFmpeg 7 would halve its chroma first
        return [(target, "bilinear+full_chroma_inp", siting)]
    keeps_height = (target.height, target.pixel_format) == (source.height, "rgb24")
    if not keeps_height or not _halves_chroma_rows(source) or _repeats_chroma(source, target, is_interlaced):
        return [(target, "bilinear", siting)]
    if target.width % 2:
        raise _inexact(source, target, "the height stays the same and the width is odd", 16)
    if source.pixel_format in _CHROMA_IS_REPEATED:  # 8 bits, so the first step does not dither
        flags, centre = "bilinear+accurate_rnd", bitstream.SITING_CENTRE
        return [(_Layout(target.width, target.height, "yuv422p"), flags, centre), (target, flags, centre)]
    if target.width != source.width:
        raise _inexact(source, target, "only the width changes", 16)
    if source.height % 2:
        raise _inexact(source, target, "the height is odd and stays the same", 16)
    if "420" not in source.pixel_format:
        raise _inexact(source, target, "the height stays the same", 16)
    return [(_Layout(source.width, source.height, "yuv422p16le"), "bilinear", siting), (target, "bilinear", siting)]


def _halves_chroma_rows(layout: _Layout) -> bool:
    return av.VideoFormat(layout.pixel_format).chroma_height(2) == 1


def _inexact(source: _Layout, target: _Layout, cause: str, release: int) -> EpireelError:
    return EpireelError(
        f"PyAV {av.__version__} cannot convert {source.height}x{source.width} {source.pixel_format} frames exactly to "
        f"{target.height}x{target.width} {target.pixel_format}: {cause}. Do this in an environment with PyAV {release} "
        "or later."
    )


@dataclass
class _SitingMark:
    siting: int


class ChromaSiting:
    """Tells the scaler, on PyAV before 17, where the chroma samples of a stream's frames are.

    Frames stay unmarked if the headers do not tell, or if they contradict each other.
    """

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._codec = codec
        self._found: set[int | None] = set()
        if not _SCALES_BY_FILTER:
            return
        if codec in bitstream.NAL_CODECS:
            self.declare(extradata)
        elif codec == "av1" and extradata.startswith(_AV1C_MARKER) and len(extradata) > 2:
            self._found.add(_AV1_SITINGS.get(extradata[2] & 3, bitstream.SITING_UNSPECIFIED))
        else:
            self._found.add(_FIXED_SITINGS.get(codec))

    @classmethod
    def of_stream(cls, stream: Any) -> Self:
        """For a file's stream. Where its codec states no siting, FFmpeg takes the one that a Matroska file states."""
        siting = cls(stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b"")
        if siting._found == {bitstream.SITING_UNSPECIFIED} and "matroska" in stream.container.format.name:
            siting._found = {_matroska_siting(stream)}
        return siting

    def declare(self, extradata: bytes) -> None:
        if _SCALES_BY_FILTER and self._codec in bitstream.NAL_CODECS:
            self._read(bitstream.listed_units(self._codec, extradata))

    def follow(self, packet: memoryview) -> None:
        """Give it the first packet, and all the others too if their parameter sets vary."""
        if _SCALES_BY_FILTER and self._codec in bitstream.NAL_CODECS:
            self._read(bitstream.nal_units(packet))

    def mark(self, frame: av.VideoFrame) -> None:
        if len(self._found) == 1 and (siting := next(iter(self._found))) is not None:
            # A new object, since PyAV finds it by its id and drops it with the frame.
            frame.opaque = _SitingMark(siting)

    def _read(self, units: Iterable[memoryview | bytes]) -> None:
        siting_in = h264.chroma_siting if self._codec == "h264" else hevc.chroma_siting
        try:
            self._found |= {siting for unit in units if (siting := siting_in(unit)) is not None}
        except (EOFError, IndexError):
            self._found.add(None)


def _matroska_siting(stream: Any) -> int:
    """PyAV does not show it, but copies it to a new file. FFmpeg's own header is easier to read than any writer's."""
    with av.open(header := io.BytesIO(), "w", format="matroska") as copy:
        copy.add_stream_from_template(stream, opaque=True)
        copy.start_encoding()
    found = _MATROSKA_SITING.search(header.getvalue())
    return _MATROSKA_SITINGS[ord(found[1]), ord(found[2])] if found else bitstream.SITING_UNSPECIFIED


def frame_of_420(planes: Array, pixel_format: str) -> av.VideoFrame:
    """From Y, U and V in one array. Before PyAV 18 it must be copied if V starts in the middle of a line."""
    must_copy = _MAJOR < 18 and len(planes) % 6
    return (av.VideoFrame.from_ndarray if must_copy else av.VideoFrame.from_numpy_buffer)(planes, pixel_format)


def open_input(file: Any, options: dict[str, str], container: str | None = None) -> Any:
    """Cameras write tags in other encodings than UTF-8, on which PyAV before 19 would fail."""
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if _MAJOR < 19 else {}
    return av.open(file, "r", format=container, options=options, **lenient)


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
    """The extradata of an MP4's next sample description, if one starts here.

    PyAV 15 does not show it, so there only `verify --against` notices such a change.
    """
    is_there = has_side_data(packet) and packet.has_sidedata("new_extradata")
    return bytes(packet.get_sidedata("new_extradata")) if is_there else b""


def has_side_data(packet: Any) -> bool:
    """Always false in PyAV 15. It is several times quicker than asking for one kind."""
    return _MAJOR > 15 and next(packet.iter_sidedata(), None) is not None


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
    """Roughly the file offset up to which packets are needed to reach that time, or 0. It may seek."""
    if hasattr(stream, "index_entries"):
        if not len(entries := stream.index_entries):
            return 0
        last = entries[min(max(entries.search_timestamp(time, any_frame=True), 0) + _PACKETS_AHEAD, len(entries) - 1)]
    else:
        stream.container.seek(time, stream=stream, any_frame=True)
        last = next(stream.container.demux(stream))
    return int((last.pos or 0) + last.size)


def mp4_muxer(codec: str) -> tuple[str, dict[str, str]]:
    """The muxer's name and options. Before FFmpeg 8, only QuickTime's muxer can write FFV1 in MP4's boxes."""
    return ("mov", {"strict": "unofficial", "brand": "isom"}) if _lacks_mp4_tag(codec) else ("mp4", {})


def _lacks_mp4_tag(codec: str) -> bool:
    return codec == "ffv1" and av.library_versions["libavformat"] < (62,)


def add_stream_like(container: Any, template: Any) -> Any:
    """Add a stream for the packets of `template`."""
    if _lacks_mp4_tag(template.codec_context.name):
        return _add_ffv1_stream(container, template.codec_context)
    return container.add_stream_from_template(template, opaque=True)


def add_encoder(container: Any, name: str, rate: Fraction, settings: dict[str, Any]) -> tuple[Any, Any]:
    """An encoder with these attributes, and the stream for its packets."""
    is_standalone = _lacks_mp4_tag(name) and container.format.name == "mov"
    stream = None if is_standalone else container.add_stream(name, rate)
    encoder = stream.codec_context if stream else av.CodecContext.create(name, "w")
    for attribute, value in (settings | {"framerate": rate, "time_base": 1 / rate}).items():
        setattr(encoder, attribute, value)
    if is_standalone:
        encoder.open()
    return encoder, stream or _add_ffv1_stream(container, encoder)


def _add_ffv1_stream(container: Any, context: Any) -> Any:
    """The muxer does not know FFV1, but writes the right boxes for a PNG stream that has FFV1's tag."""
    stream = add_image_stream(container, "png", context.framerate or Fraction(30), context.height, context.width)
    stream.codec_context.codec_tag, stream.codec_context.extradata = "FFV1", context.extradata
    return stream


def add_image_stream(container: Any, codec: str, rate: Fraction, height: int, width: int) -> Any:
    """Add a stream for packets that are whole JPEG or PNG files."""
    if hasattr(container, "add_mux_stream"):
        return container.add_mux_stream(codec, rate, height=height, width=width)
    pixel_format = "yuvj420p" if codec == "mjpeg" else "rgb24"  # for an encoder that is opened and never used
    return container.add_stream(codec, rate, {"threads": "1"}, height=height, width=width, pix_fmt=pixel_format)
