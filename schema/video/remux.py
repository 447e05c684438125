"""All remuxing: packets into an MP4 without decoding them, and an MP4 into a chunk.

Packets are always in decoding order. With B-frames that is not the order of the frames, and with a variable rate a time
is no frame number, so frames are ranked by their integer presentation times.
"""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import av
import msgspec
import numpy as np

from epireel.schema import limits
from epireel.schema.errors import SourceError
from epireel.schema.record import IndexPlace
from epireel.schema.spans import Array
from epireel.schema.video.chunk import HIDDEN, JPEG, ChunkIndex, Coding, payload_crc
from epireel.schema.video.decoder import make_packet
from epireel.schema.video.versions import (
    add_image_stream,
    add_stream_like,
    has_side_data,
    mp4_muxer,
    open_input,
    packet_places,
)

_TURNS = {0: (1, 0), 90: (0, 1), 180: (-1, 0), 270: (0, -1)}
"""The cosine and sine of each rotation."""
_READ_BYTES = 1 << 20
_FEWEST_TICKS = 10000
"""The MP4 muxer doubles a video's ticks a second until there are this many."""


@dataclass(frozen=True)
class Chunk:
    """The bytes of a chunk's file, its index, and where in those bytes the index is."""

    data: bytes
    index: ChunkIndex
    place: IndexPlace

    @classmethod
    def of(cls, packets: bytes, index: ChunkIndex, ending: bytes = b"") -> "Chunk":
        box = index.encode()
        return cls(b"".join([packets, box, ending]), index, IndexPlace(len(packets), len(box), payload_crc(box)))


def open_mp4(file: Any, codec: str) -> Any:
    muxer, options = mp4_muxer(codec)
    return av.open(file, "w", format=muxer, options={"fflags": "+bitexact"} | options)


def tag_rotation(file: io.BytesIO, degrees: int, mirrored: bool = False) -> None:
    """Set the display matrix of an MP4 that `open_mp4` wrote, counter-clockwise. PyAV can only from release 18 on."""
    mp4 = file.getvalue()
    header = mp4.rindex(b"tkhd") + 4
    file.seek(header + (52 if mp4[header] else 40))  # version 1 has wider times
    (cos, sin), flip = _TURNS[degrees], -1 if mirrored else 1
    # The first five entries, in 16.16 fixed point. The others only shift the picture.
    file.write(struct.pack(">5i", *(entry << 16 for entry in (flip * cos, flip * -sin, 0, sin, cos))))


def mux(
    file: Any, like: Any, rate: Fraction, packets: Iterable[Any], order: Array, keys: Array, delay: int = 0
) -> None:
    """Write packets as they are. `order` is each one's place in presentation order. Below 0 it is never shown.

    `like` is the stream that they come from, or for still pictures their Coding. A packet is decoded at least `delay`
    frames before it is shown.
    """
    delay = max(delay, int((np.arange(len(order)) - order).max()))
    tick = 1 / rate
    with open_mp4(file, like.codec if isinstance(like, Coding) else like.codec_context.name) as container:
        if isinstance(like, Coding):
            codec = "mjpeg" if like.codec == JPEG else like.codec
            stream = add_image_stream(container, codec, rate, like.height, like.width)
        else:
            stream = _add_copied_stream(container, like)
        stream.time_base = tick
        _write_packets(container, stream, tick, packets, order, keys, -delay)


def _write_packets(
    container: Any, stream: Any, tick: Fraction, packets: Iterable[Any], order: Array, keys: Array, first_dts: int
) -> None:
    for dts, (data, pts, is_key) in enumerate(zip(packets, order.tolist(), keys.tolist(), strict=True), first_dts):
        packet = make_packet(data, pts)
        packet.dts, packet.duration, packet.time_base = dts, 1, tick
        packet.is_keyframe, packet.stream = is_key, stream
        container.mux_one(packet)


class Joined:
    """An MP4 of other MP4 files' packets, one file after the other. They must have one coding and one delay."""

    def __init__(self, path: str, rate: Fraction) -> None:
        self._path, self._tick, self._frames = path, 1 / rate, 0
        self._container: Any = None

    def append(self, path: str, order: Array, keys: Array, delay: int) -> None:
        """The arguments are as `mux` had them for that file. A demuxer would mark keyframes by its own rules."""
        if self._container is None:
            with av.open(path, format="mp4") as first:
                like = first.streams.video[0]
                self._container = open_mp4(self._path, like.codec_context.name)
                _add_copied_stream(self._container, like).time_base = self._tick
        with av.open(path, options={"ignore_editlist": "1", "probesize": "32"}, format="mp4") as container:
            places = packet_places(container.streams.video[0])
        with open(path, "rb", buffering=_READ_BYTES) as file:

            def packets() -> Iterator[bytes]:
                for offset, size in places:
                    file.seek(offset)
                    yield file.read(size)

            stream, first_dts = self._container.streams.video[0], self._frames - delay
            _write_packets(self._container, stream, self._tick, packets(), self._frames + order, keys, first_dts)
        self._frames += len(order)

    def close(self) -> None:
        if self._container is not None:
            self._container.close()


def extradata_of(path: str) -> bytes:
    with av.open(path, options={"probesize": "32"}, format="mp4") as container:
        return container.streams.video[0].codec_context.extradata or b""


def mux_bare(path: str, codec: str, keyframe: bytes, rate: Fraction, packets: Iterable[bytes], keys: Array) -> None:
    """Write H.264 or HEVC packets that have start codes. `keyframe` is the first, and has the parameter sets."""
    options = {"max_pixels": str(limits.PICTURE_SIDE**2)}
    with open_input(io.BytesIO(keyframe), options, codec) as bare:
        if not bare.streams.video[0].codec_context.width:
            raise SourceError("its first keyframe does not decode")
        mux(path, bare.streams.video[0], rate, packets, np.arange(len(keys)), keys)


def _add_copied_stream(container: Any, like: Any) -> Any:
    try:
        return add_stream_like(container, like)
    except ValueError:
        codec = like.codec_context.name
        raise SourceError(f"An MP4 cannot hold packets of {codec}. Use --profile seek or raw.") from None


def mux_as_timed(file: Any, like: Any, packets: Iterable[Any]) -> None:
    """Write demuxed packets with the times that they have. Those before 0 are never shown."""
    with open_mp4(file, like.codec_context.name) as container:
        stream = add_stream_like(container, like)
        stream.time_base = like.time_base
        stream.codec_context.bit_rate = 0  # so that the header states that of these packets
        for packet in packets:
            packet.stream = stream
            container.mux_one(packet)


class SteadyClip(NamedTuple):
    """An MP4 in memory that `cut` would make again if it kept all of it, and its packets."""

    mp4: bytes
    packets: list[Any]
    rate: Fraction
    start: int
    """Where the packets are in the MP4, one after the other."""

    def chunk(self, coding: Coding, starts: Array, rows: Array) -> Chunk:
        """`starts` and `rows` are as in a ChunkIndex."""
        sizes = np.array([packet.size for packet in self.packets])
        offsets, crcs = self.start + np.cumsum(sizes) - sizes, np.array(list(map(zlib.crc32, self.packets)))
        return Chunk.of(self.mp4, ChunkIndex(coding, offsets, sizes, crcs, np.arange(len(sizes)), starts, rows))


def steady_clip(like: Any, packets: list[Any]) -> SteadyClip | None:
    """None unless the packets are evenly timed from 0, in the ticks that `mux` would use, and are muxed unchanged."""
    if not packets or not (step := packets[0].duration) or "mp4" not in like.container.format.name:
        return None
    rate = 1 / (step * Fraction(like.time_base))
    ticks = rate.numerator
    while ticks < _FEWEST_TICKS:
        ticks *= 2
    if like.time_base != Fraction(1, ticks) or rate != rate.limit_denominator(1001):
        return None
    for number, packet in enumerate(packets):
        if not packet.pts == packet.dts == number * step or packet.duration != step:
            return None
        if packet.is_discard or packet.is_disposable or has_side_data(packet):
            return None
    mux_as_timed(file := io.BytesIO(), like, packets)
    mp4 = file.getvalue()
    at = start = mp4.index(b"mdat") + 4
    for packet in packets:
        if not mp4.startswith(packet, at):  # the muxer has rewritten it
            return None
        at += packet.size
    is_all = int.from_bytes(mp4[start - 8 : start - 4]) == 8 + at - start
    return SteadyClip(mp4, packets, rate, start) if is_all else None


@contextmanager
def stream_of(chunk: bytes) -> Iterator[Any]:
    with av.open(io.BytesIO(chunk), format="mp4") as container:
        yield container.streams.video[0]


def times_by_offset(chunk: bytes) -> dict[int, int]:
    """The presentation time of each packet, by its offset in the chunk."""
    with stream_of(chunk) as stream:
        return {packet.pos: packet.pts for packet in stream.container.demux(stream)}


def presentation_order(times: Array, shown: Array) -> Array:
    """The rank of each packet by its time, counted from the first one that is shown."""
    ranks = np.argsort(np.argsort(times, kind="stable"), kind="stable")
    return np.asarray(ranks - (ranks[shown].min() if shown.any() else 0))


def decoding_starts(times: Array, keys: Array, whole_at: Array | None = None) -> Array:
    """For each packet, the keyframe at which its decoding must start.

    In an open GOP, a frame that is shown before its keyframe needs the GOP before. With intra refresh, `whole_at` has
    for each keyframe the packet at which the picture is complete, and frames before that need the GOP before too.
    """
    keyframes = np.flatnonzero(keys)
    whole_at = keyframes if whole_at is None else whole_at
    gop = whole_at.searchsorted(np.arange(len(keys)), side="right") - 1
    return np.asarray(keyframes[np.maximum(gop - (times < times.take(whole_at[gop], mode="clip")), 0)])


def rate_of(stream: Any) -> Fraction:
    rate = stream.average_rate or stream.guessed_rate or 30
    return Fraction(rate.numerator, rate.denominator).limit_denominator(1001)


def packet_times(chunk: bytes) -> Array:
    """The presentation time of every packet, in decoding order. Hidden ones are included."""
    with av.open(io.BytesIO(chunk), "r", options={"ignore_editlist": "1"}, format="mp4") as container:
        return np.array([packet.pts for packet in container.demux(video=0) if packet.size])


class Video(NamedTuple):
    """What `cut` must know of a stream. The arrays have an entry for each packet, as in a ChunkIndex."""

    like: Any
    rate: Fraction
    coding: Coding
    frames: Array
    times: Array
    starts: Array

    def only(self, kept: range | None) -> tuple["Video", slice]:
        """The packets that these frames need, and which they are. Other frames among them are hidden."""
        if kept is None:
            return self, slice(0, len(self.frames))
        is_kept = (self.frames >= kept.start) & (self.frames < kept.stop)
        needed = slice(int(self.starts[is_kept].min()), int(np.flatnonzero(is_kept)[-1]) + 1)
        frames, starts = np.where(is_kept, self.frames, HIDDEN)[needed], (self.starts[needed] - needed.start).clip(0)
        return Video(self.like, self.rate, self.coding, frames, self.times[needed], starts), needed


def cut(video: Video, packets: Iterator[Any], parts: list[Array]) -> Iterator[Chunk]:
    """Make a chunk for each part. A part has, for each of its rows, the number of the packet that the row shows."""
    starts, keys = video.starts, np.bincount(video.starts, minlength=len(video.starts)) > 0
    ranges = covering_ranges([(int(starts[part].min()), int(part.max()) + 1) for part in parts], len(starts))
    held, held_from = list[Any](), 0
    for number, (part, (first, stop)) in enumerate(zip(parts, ranges, strict=True)):
        held += islice(packets, max(0, stop - held_from - len(held)))
        frames, file = video.frames[first:stop], io.BytesIO()
        order = presentation_order(video.times[first:stop], frames != HIDDEN)
        own = (memoryview(packet) for packet in held[first - held_from : stop - held_from])
        mux(file, video.like, video.rate, own, order, keys[first:stop])
        keep_from = min((later for later, _ in ranges[number + 1 :]), default=stop)
        held, held_from = held[keep_from - held_from :], keep_from
        # The frames of an open GOP that depend on the chunk before cannot be decoded here.
        frames = np.where(starts[first:stop] < first, HIDDEN, frames)
        yield _indexed(file.getvalue(), video.coding, frames, (starts[first:stop] - first).clip(0), part - first)


def to_chunk(mp4: bytes, coding: Coding, frames: Array, starts: Array, rows: Array) -> Chunk:
    """Add an index to an MP4. `frames` and `starts` are as in a ChunkIndex, but `rows` are frame numbers."""
    by_frame = np.argsort(frames, kind="stable")
    packets = by_frame[np.searchsorted(frames[by_frame], rows)]
    assert (frames[packets] == rows).all()
    return _indexed(mp4, coding, frames, starts, packets)


def _indexed(mp4: bytes, coding: Coding, frames: Array, starts: Array, packets: Array) -> Chunk:
    """Index the MP4 as written, since the muxer may rewrite packets and extradata."""
    with av.open(io.BytesIO(mp4), options={"ignore_editlist": "1", "probesize": "32"}, format="mp4") as container:
        stream = container.streams.video[0]
        coding = msgspec.structs.replace(coding, extradata=stream.codec_context.extradata or b"")
        places = packet_places(stream)
    if len(places) != len(frames):
        raise SourceError(f"Of {len(frames)} {coding.codec} packets, an MP4 holds only {len(places)}.")
    if empty := [frame for frame, (_, size) in zip(frames.tolist(), places, strict=True) if not size]:
        raise SourceError(f"Frame {empty[0]} is so damaged that an MP4 cannot hold its {coding.codec} packet.")
    view = memoryview(mp4)
    crcs = np.array([zlib.crc32(view[offset : offset + size]) for offset, size in places])
    offsets, sizes = np.array(places).T
    assert (frames[packets] != HIDDEN).all()
    return Chunk.of(mp4, ChunkIndex(coding, offsets, sizes, crcs, frames, starts, packets))


def covering_ranges(needed: list[tuple[int, int]], total: int) -> list[tuple[int, int]]:
    """Widen each chunk's range of packets, so that packets which no row shows are kept too."""
    firsts = [0, *(first for first, _ in needed[1:])]
    return [
        (first, max(stop, after)) for first, (_, stop), after in zip(firsts, needed, [*firsts[1:], total], strict=True)
    ]
