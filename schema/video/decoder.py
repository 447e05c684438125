"""Packets to pictures. A decoder remembers where it is, and runs on when the next frame lies ahead."""

import math
import struct
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av
import msgspec
import numpy as np
from av.video.codeccontext import VideoCodecContext

from epireel.schema.errors import DamageError, StoreError, UndecodableError
from epireel.schema.spans import Array
from epireel.schema.video.bitstream import is_disposable, must_give_a_frame
from epireel.schema.video.chunk import BLOSC, HIDDEN, JPEG, MOST_REORDERED, PNG, ChunkIndex, Coding, PacketFeed
from epireel.schema.video.damage import fails_own_checksum, strict_options
from epireel.schema.video.h264 import frames_to_recover, may_be_lost
from epireel.schema.video.opencv import with_opencv
from epireel.schema.video.versions import reorder_depth

# MERGED from orientation.py: Display matrices, as a mirror and quarter turns.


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


# MERGED from decoder.py: Packets to pictures. A decoder remembers where it is, and runs on when the next frame lies
# ahead.


Picture = av.VideoFrame | Array
"""A frame as its decoder gives it, or finished RGB or depth pixels."""

_DECODER_NAMES = {"av1": "libdav1d"}


class Decoder:
    """For one thread at a time. It serves any chunk of its coding.

    A concealed error is a made-up picture, and so is every frame predicted from it. So a frame is served only once all
    the reference frames that were decoded before it have come out whole.
    """

    def __init__(self, coding: Coding) -> None:
        self.coding = coding
        self._context: VideoCodecContext | None = None
        self._options: dict[str, str] = {}
        self._index: ChunkIndex | None = None
        self._began = self._next = self._shown = 0
        self._drained = self._is_recovering = False
        self._ready: dict[int, av.VideoFrame] = {}
        self._awaited: list[int] = []
        """The packets that went in and have not come out, in order."""
        self._spoiled: tuple[ChunkIndex, int, int, int] | None = None
        """The chunk, start and packet that failed over a reference frame, and that one. Later ones fail at once."""

    def packets_to(self, index: ChunkIndex, packet: int) -> int | None:
        """How many packets lie between here and that frame, or None if it takes a fresh start."""
        if index is not self._index:
            return None
        if packet in self._ready:
            return 0
        runs_on = not self._drained and self._began <= index.starts.item(packet) <= self._next
        return max(packet + 1 - self._next, 0) if runs_on and index.frames.item(packet) > self._shown else None

    def picture(self, index: ChunkIndex, packet: int, feed: PacketFeed, is_last: bool = False) -> Picture:
        """`is_last` gives up the decoder's place, which saves the packets that only push this frame out."""
        if self.coding.codec in (JPEG, PNG):
            return decode_image(feed[packet], self.coding)
        if self.coding.codec == BLOSC:
            return _decode_blosc(feed[packet], self.coding)
        try:
            frame = self._frame(index, packet, feed, is_last)
        except BaseException:
            self._index = None  # its position is unknown now
            raise
        if unlike := misfit(frame, self.coding):
            raise UndecodableError(f"frame {index.frames[packet]} is {unlike}, unlike the start of its video")
        return frame

    def _frame(self, index: ChunkIndex, packet: int, feed: PacketFeed, is_last: bool) -> av.VideoFrame:
        start = index.starts.item(packet)
        if self._spoiled and self._spoiled[:2] == (index, start) and self._spoiled[2] <= packet:
            raise _damage(index, packet, self._spoiled[3])
        if self.packets_to(index, packet) is None:
            self._restart(index, start, feed)
        if self._run(index, packet, feed, alone=is_last) is not None:
            # The fault may lie in a frame that this one does not need. Alone, it has one verdict for any reader.
            self._context = None
            self._restart(index, start, feed)
            if (fault := self._run(index, packet, feed, alone=True)) is not None:
                self._context, self._spoiled = None, None if fault == packet else (index, start, packet, fault)
                raise _damage(index, packet, fault)
        return self._ready[packet]

    def _restart(self, index: ChunkIndex, start: int, feed: PacketFeed) -> None:
        codec = self.coding.codec
        options = strict_options(codec, feed[start] if codec == "hevc" else memoryview(b""))
        # A flush keeps the parameter sets, and any colour tags that the next ones leave out.
        if self._context is None or options != self._options or self.coding.parameters_vary:
            self._context, self._options = open_context(self.coding, options), options
        self._context.flush_buffers()
        self._index, self._drained, self._ready, self._awaited = index, False, {}, []
        self._began = self._next = start

    def _run(self, index: ChunkIndex, packet: int, feed: PacketFeed, alone: bool) -> int | None:
        """Until the frame is ready. Otherwise gives the first packet at which something was amiss."""
        context, frame_of, start_of, awaited = self._context, index.frames.item, index.starts.item, self._awaited
        assert context is not None
        target = self._shown = frame_of(packet)
        ready = self._ready = {number: frame for number, frame in self._ready.items() if frame_of(number) >= target}
        stop = packet + 1 if alone else index.limits.item(packet)
        codec, extradata, reorders = self.coding.codec, self.coding.extradata, self.coding.reorder_depth
        while packet not in ready or (awaited and awaited[0] < packet):
            if self._drained:
                lost = [number for number in awaited if number < packet and frame_of(number) != HIDDEN]
                return lost[0] if lost and not self._is_recovering else None if packet in ready else packet
            fed, self._drained = self._next, self._next >= stop
            try:
                if self._drained:
                    decoded = context.decode(None)
                else:
                    data, self._next = feed[fed], fed + 1
                    if fed == self._began:
                        self._is_recovering = _will_recover(index, fed, data)
                    if codec == "ffv1" and fails_own_checksum(codec, extradata, data):
                        return fed
                    is_wanted = fed == packet or (not alone and frame_of(fed) >= target)
                    if not (reorders and self._spare(index, fed, data, is_wanted)) and must_give_a_frame(codec, data):
                        awaited.append(fed)
                    decoded = context.decode(make_packet(data, fed))
            except av.FFmpegError:
                return min(fed, packet)
            for frame in decoded:
                number: Any = frame.pts
                if number in awaited:
                    awaited.remove(number)
                if start_of(number) < self._began:
                    continue
                if frame.is_corrupt:
                    return int(number)
                if self._is_recovering:  # those before the first whole picture are not lost, but never come
                    awaited[:] = [other for other in awaited if frame_of(other) > frame_of(number)]
                    self._is_recovering = False
                if frame_of(number) >= target:
                    ready[number] = frame
        return None

    def _spare(self, index: ChunkIndex, packet: int, data: memoryview, is_wanted: bool) -> bool:
        """Tell the decoder whether it may skip the packet. True if its frame need not come out."""
        assert self._context is not None
        if is_hidden := index.frames.item(packet) == HIDDEN:
            # Only one that is shown after the last frame has to be waited for. Those before the first may never come.
            is_spare = not 0 < index.last_shown - packet <= MOST_REORDERED + 1
        else:
            is_spare = index.starts.item(packet) < self._began  # it leans on the GOP before
        # Asked of the packet itself, since a decoder that may skip keeps quiet about one that it cannot read.
        is_spare = is_spare or (not is_wanted and is_disposable(self.coding.codec, data))
        self._context.skip_frame = "NONREF" if is_spare or is_hidden else "DEFAULT"
        return is_spare


def _will_recover(index: ChunkIndex, start: int, keyframe: memoryview) -> bool:
    """Whether it begins an intra refresh, after which the frames that the index starts here are whole."""
    if not frames_to_recover(index.coding.codec, keyframe):
        return False
    allows_for_loss = index.starts.item(start) < start or index.frames.item(start) == HIDDEN  # 1.0.0's does not
    return allows_for_loss or not may_be_lost(keyframe)


def _damage(index: ChunkIndex, packet: int, fault: int) -> UndecodableError:
    frame, cause = index.frames[packet], index.frames[fault]
    if fault == packet:
        return UndecodableError(f"frame {frame} was damaged in the recording, and does not decode")
    other = "a hidden frame" if cause == HIDDEN else f"frame {cause}"
    return UndecodableError(f"frame {frame} does not decode, since {other} was damaged in the recording")


def misfit(frame: av.VideoFrame, coding: Coding) -> str | None:
    """What the frame is, if it cannot be served as one of this coding. Colour converts from any pixel format."""
    if (frame.height, frame.width) != (coding.height, coding.width):
        return f"{frame.height}x{frame.width}"
    return frame.format.name if coding.is_depth and frame.format.name != coding.pixel_format else None


def decode_in_order(
    stream: Any, coding: Coding, times: Array, damaged: Collection[int] = ()
) -> Iterator[av.VideoFrame]:
    """The frames of a file's stream, which must be those with these presentation times.

    `damaged` are the times of frames whose rows are bad already. Where one does not decode, a neighbour stands in.
    """
    numbers: dict[Any, int] = {time: number for number, time in enumerate(times.tolist())}
    frames, last, ahead = _whole_frames(stream, coding, set(numbers), damaged), None, None
    for number, time in enumerate(times.tolist()):
        with suppress(UndecodableError):
            ahead = ahead or next(frames, None)
            while ahead and ahead.pts in damaged and (time not in damaged or numbers[ahead.pts] < number):
                ahead = next(frames, None)  # that one came out of turn
        if ahead and ahead.pts == time:
            last, ahead = ahead, None
        elif time not in damaged:
            last = ahead = None
        if (frame := last or ahead) is None:
            raise UndecodableError(f"is damaged at frame {number}")
        if unlike := misfit(frame, coding):
            raise UndecodableError(f"changes to {unlike} at frame {number}")
        yield frame


def _whole_frames(stream: Any, coding: Coding, wanted: set[int], damaged: Collection[int]) -> Iterator[av.VideoFrame]:
    """Each is held back until the frames that were decoded before it have come out whole."""
    context, held, first = stream.codec_context, deque[tuple[av.VideoFrame, int]](), min(wanted)
    context.thread_count, extradata, awaited = 1, context.extradata or b"", dict[int, int]()
    for number, packet in enumerate(stream.container.demux(stream)):
        if packet.size:
            if not context.is_open:
                context.options |= strict_options(coding.codec, memoryview(packet))
            if fails_own_checksum(coding.codec, extradata, memoryview(packet)):
                raise UndecodableError
            if (
                packet.pts >= first
                and packet.pts not in damaged
                and must_give_a_frame(coding.codec, memoryview(packet))
            ):
                awaited[packet.pts] = number
        try:
            # The decoder would drop the frame of a packet that an edit list hides, and the sign of its damage too.
            decoded = context.decode(make_packet(bytes(packet), packet.pts) if packet.is_discard else packet)
        except av.FFmpegError:
            if packet.pts in damaged:
                continue
            raise UndecodableError from None
        for frame in decoded:
            if (frame.is_corrupt and frame.pts not in damaged) or len(held) > 2 * MOST_REORDERED:
                raise UndecodableError
            place = awaited.pop(frame.pts, 0)
            if frame.pts in wanted:
                held.append((frame, place))
            while held and held[0][1] <= min(awaited.values(), default=number):
                yield held.popleft()[0]


def coding_of(context: Any, frame: av.VideoFrame, times: Array) -> Coding:
    """Of a stream whose decoder has given this frame. `times` are its packets', in decoding order."""
    orientation = orientation_of(frame)
    return Coding(
        codec=context.codec.canonical_name,
        height=frame.height,
        width=frame.width,
        pixel_format=frame.format.name,
        reorder_depth=reorder_depth(context, times),
        color_range=int(frame.color_range),
        colorspace=int(frame.colorspace),
        color_primaries=int(context.color_primaries),
        color_trc=int(context.color_trc),
        rotation=orientation.rotation,
        mirrored=orientation.mirrored or msgspec.UNSET,
    )


def make_packet(data: Any, pts: int) -> "av.Packet[Any]":
    # av.Packet(data) would lack the padding that decoders read into.
    packet: av.Packet[Any] = av.Packet(len(data))
    packet.update(data)
    packet.pts = pts
    return packet


def open_context(coding: Coding, options: dict[str, str]) -> VideoCodecContext:
    try:
        context = av.CodecContext.create(_DECODER_NAMES.get(coding.codec, coding.codec), "r")
    except ValueError:
        raise StoreError(f"this build of PyAV has no decoder for {coding.codec!r}") from None
    if not isinstance(context, VideoCodecContext):
        raise DamageError(f"{coding.codec!r} is not a video codec")
    context.thread_count = 1  # FFmpeg's threads delay frames, and hang in a forked child
    context.height, context.width = coding.height, coding.width
    context.options = {"has_b_frames": str(coding.reorder_depth)} | options
    context.extradata = coding.extradata or None
    tag_colours(context, coding)
    return context


def tag_colours(target: Any, coding: Coding) -> None:
    for name in ("color_range", "colorspace", "color_primaries", "color_trc"):
        setattr(target, name, getattr(coding, name))


def decode_image(data: Any, coding: Coding) -> Array:
    pixels = with_opencv(lambda cv2: cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR))
    if pixels is None or pixels.shape != coding.shape:
        raise DamageError("an image does not decode")
    # OpenCV reverses the channels, which undoes a swap inside the file.
    return np.asarray(pixels if coding.channels == "bgr" else pixels[..., ::-1])


def _decode_blosc(data: memoryview, coding: Coding) -> Array:
    from numcodecs import blosc

    pixels = np.empty(coding.shape, coding.dtype)
    packed = data[:-4]  # Zarr's crc32c follows the Blosc frame
    if int.from_bytes(packed[4:8], "little") != pixels.nbytes or int.from_bytes(packed[12:16], "little") != len(packed):
        raise DamageError("a frame has the wrong size")
    try:
        blosc.decompress(packed, pixels)
    except RuntimeError:
        raise DamageError("a frame does not decompress") from None
    return pixels
