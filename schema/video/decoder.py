"""All decoding: any frame of a chunk, the frames of a file in order, and what a stream's first frames tell.

Damage that a decoder conceals is an error here, never a picture. It is known from the decoder's errors, its flag for
a corrupt frame, a frame that does not come out, and the codec's own checksums. FFmpeg's log is not used, since its
handler and level belong to the program that imports us. Damage that leaves valid syntax in a codec without checksums
cannot be noticed.
"""

import math
import struct
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av
import msgspec
import numpy as np
from av.video.codeccontext import VideoCodecContext

from epireel.schema import limits
from epireel.schema.errors import DamageError, StoreError, UndecodableError
from epireel.schema.spans import Array
from epireel.schema.video.bitstream import (
    begins_with_idr,
    fails_own_checksum,
    is_disposable,
    must_give_a_frame,
    strict_options,
)
from epireel.schema.video.chunk import BLOSC, HIDDEN, JPEG, MOST_REORDERED, PNG, ChunkIndex, Coding, PacketFeed
from epireel.schema.video.h264 import frames_to_recover, may_be_lost
from epireel.schema.video.opencv import with_opencv
from epireel.schema.video.versions import ChromaSiting, new_extradata, reorder_depth

Picture = av.VideoFrame | Array
"""A frame as its decoder gives it, or finished RGB or depth pixels."""

COLOUR_TAGS = ("color_range", "colorspace", "color_primaries", "color_trc")

_DECODER_NAMES = {"av1": "libdav1d"}


class _Failure(NamedTuple):
    """A packet that did not decode because of a damaged reference frame. Later packets from that start fail too."""

    chunk: ChunkIndex
    start: int
    packet: int
    cause: int


class Decoder:
    """Decodes any chunk of its coding, for one thread at a time. It continues from its last place if it can.

    A concealed error gives a false picture, and so does every frame that is predicted from it. So a frame is returned
    only after all the reference frames that were decoded before it have come out intact.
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
        self._failure: _Failure | None = None
        self._siting = ChromaSiting(coding.codec, coding.extradata)

    def packets_to(self, index: ChunkIndex, packet: int) -> int | None:
        """How many packets must be decoded to reach that one, or None if the decoder must restart."""
        if index is not self._index:
            return None
        if packet in self._ready:
            return 0
        can_continue = not self._drained and self._began <= index.starts.item(packet) <= self._next
        return max(packet + 1 - self._next, 0) if can_continue and index.frames.item(packet) > self._shown else None

    def picture(self, index: ChunkIndex, packet: int, feed: PacketFeed, is_last: bool = False) -> Picture:
        """With `is_last` the decoder is flushed at this packet. That saves decoding later ones, but loses its place."""
        if self.coding.codec in (JPEG, PNG):
            return decode_image(feed[packet], self.coding)
        if self.coding.codec == BLOSC:
            return _decode_blosc(feed[packet], self.coding)
        try:
            frame = self._frame(index, packet, feed, is_last)
        except BaseException:
            self._index = None  # its position is unknown now
            raise
        if other := _other_format(frame, self.coding):
            raise UndecodableError(f"frame {index.frames[packet]} is {other}, unlike the start of its video")
        self._siting.mark(frame)
        return frame

    def plain_frames(self, packets: list["av.Packet[Any]"]) -> Iterator[av.VideoFrame]:
        """A frame for each packet from a keyframe on, if `is_plain`. It ends early where `picture` is needed."""
        coding, keyframe = self.coding, memoryview(packets[0])
        context, self._context, self._index = self._context or _open_context(coding, {}), None, None
        if self._drained or self._awaited or not (coding.codec == "h264" and begins_with_idr(keyframe)):
            context.flush_buffers()  # this frees the decoder's tables, so it is left out where the stream resets itself
        self._drained, self._ready, self._awaited = False, {}, []
        self._siting.follow(keyframe)
        for packet in packets:
            try:
                (frame,) = context.decode(packet)
            except (av.FFmpegError, ValueError):
                return
            if frame.pts != packet.pts or frame.is_corrupt or _other_format(frame, coding):
                return
            self._siting.mark(frame)
            yield frame
        self._context = context

    def _frame(self, index: ChunkIndex, packet: int, feed: PacketFeed, is_last: bool) -> av.VideoFrame:
        start = index.starts.item(packet)
        if (known := self._failure) and (known.chunk, known.start) == (index, start) and known.packet <= packet:
            raise _damage(index, packet, known.cause)
        if self.packets_to(index, packet) is None:
            self._restart(index, start, feed)
        if self._run(index, packet, feed, alone=is_last) is not None:
            # The damage may be in a frame that this one does not need. Decoding it alone gives every reader one result.
            self._context = None
            self._restart(index, start, feed)
            if (fault := self._run(index, packet, feed, alone=True)) is not None:
                self._context = None
                self._failure = None if fault == packet else _Failure(index, start, packet, fault)
                raise _damage(index, packet, fault)
        return self._ready[packet]

    def _restart(self, index: ChunkIndex, start: int, feed: PacketFeed) -> None:
        codec = self.coding.codec
        options = strict_options(codec, feed[start] if codec == "hevc" else memoryview(b""))
        # A flush keeps the parameter sets, and any colour tags that the next ones leave out.
        if self._context is None or options != self._options or self.coding.parameters_vary:
            self._context, self._options = _open_context(self.coding, options), options
            self._siting = ChromaSiting(codec, self.coding.extradata)
        self._context.flush_buffers()
        self._index, self._drained, self._ready, self._awaited = index, False, {}, []
        self._began = self._next = start

    def _run(self, index: ChunkIndex, packet: int, feed: PacketFeed, alone: bool) -> int | None:
        """Decode until the frame is ready. If that fails, gives the first packet that showed damage."""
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
                    if fed == self._began or self.coding.parameters_vary:
                        self._siting.follow(data)
                    if codec == "ffv1" and fails_own_checksum(codec, extradata, data):
                        return fed
                    is_wanted = fed == packet or (not alone and frame_of(fed) >= target)
                    may_skip = reorders and self._allow_skipping(index, fed, data, is_wanted)
                    if not may_skip and must_give_a_frame(codec, data):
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
                if self._is_recovering:  # frames before the end of the refresh never come out, and are not lost
                    awaited[:] = [other for other in awaited if frame_of(other) > frame_of(number)]
                    self._is_recovering = False
                if frame_of(number) >= target:
                    ready[number] = frame
        return None

    def _allow_skipping(self, index: ChunkIndex, packet: int, data: memoryview, is_wanted: bool) -> bool:
        """Tell the decoder whether it may skip the packet. True if its frame need not come out."""
        assert self._context is not None
        if is_hidden := index.frames.item(packet) == HIDDEN:
            # Wait only for hidden frames after the last shown one. Those before the first may never come out.
            is_unneeded = not 0 < index.last_shown - packet <= MOST_REORDERED + 1
        else:
            is_unneeded = index.starts.item(packet) < self._began  # it depends on the GOP before
        # Check the packet itself: a decoder that may skip does not report a packet that it cannot read.
        is_unneeded = is_unneeded or (not is_wanted and is_disposable(self.coding.codec, data))
        self._context.skip_frame = "NONREF" if is_unneeded or is_hidden else "DEFAULT"
        return is_unneeded


def is_plain(coding: Coding) -> bool:
    """Whether each packet should give its frame at once, and needs no check but the decoder's."""
    return coding.codec in ("h264", "av1") and not (coding.reorder_depth or coding.parameters_vary)


def _will_recover(index: ChunkIndex, start: int, keyframe: memoryview) -> bool:
    """Whether it begins an intra refresh that ends before the frames whose decoding starts here."""
    if not frames_to_recover(index.coding.codec, keyframe):
        return False
    # FFmpeg may drop this keyframe. That is harmless only if the index does not rely on the refresh that it begins.
    allows_for_loss = index.starts.item(start) < start or index.frames.item(start) == HIDDEN
    return allows_for_loss or not may_be_lost(keyframe)


def _damage(index: ChunkIndex, packet: int, fault: int) -> UndecodableError:
    frame, cause = index.frames[packet], index.frames[fault]
    if fault == packet:
        return UndecodableError(f"frame {frame} was damaged in the recording, and does not decode")
    other = "a hidden frame" if cause == HIDDEN else f"frame {cause}"
    return UndecodableError(f"frame {frame} does not decode, since {other} was damaged in the recording")


def _other_format(frame: av.VideoFrame, coding: Coding) -> str | None:
    """The frame's size or pixel format, if it does not fit the coding. For colour, any pixel format fits."""
    if (frame.height, frame.width) != (coding.height, coding.width):
        return f"{frame.height}x{frame.width}"
    return frame.format.name if coding.is_depth and frame.format.name != coding.pixel_format else None


def decode_in_order(
    stream: Any, coding: Coding, times: Array, damaged: Collection[int] = (), first: int = 0
) -> Iterator[av.VideoFrame]:
    """The frames of a file's stream, which must be those with these presentation times, from frame `first` on.

    `damaged` are the times of frames whose rows are bad already. If one does not decode, a neighbour replaces it.
    """
    numbers: dict[Any, int] = {time: number for number, time in enumerate(times.tolist(), first)}
    frames, last, ahead = _intact_frames(stream, coding, set(numbers), damaged), None, None
    for number, time in enumerate(times.tolist(), first):
        with suppress(UndecodableError):
            ahead = ahead or next(frames, None)
            while ahead and ahead.pts in damaged and (time not in damaged or numbers[ahead.pts] < number):
                ahead = next(frames, None)  # that one came out of order
        if ahead and ahead.pts == time:
            last, ahead = ahead, None
        elif time not in damaged:
            last = ahead = None
        if (frame := last or ahead) is None:
            raise UndecodableError(f"is damaged at frame {number}")
        if other := _other_format(frame, coding):
            raise UndecodableError(f"changes to {other} at frame {number}")
        yield frame


def _intact_frames(stream: Any, coding: Coding, wanted: set[int], damaged: Collection[int]) -> Iterator[av.VideoFrame]:
    """Each is held back until the frames that were decoded before it have come out intact."""
    context, held, first = stream.codec_context, deque[tuple[av.VideoFrame, int]](), min(wanted)
    context.thread_count, extradata, awaited = 1, context.extradata or b"", dict[int, int]()
    siting = ChromaSiting.of_stream(stream)
    for number, packet in enumerate(stream.container.demux(stream)):
        if packet.size:
            data = memoryview(packet)
            if not context.is_open:
                context.options |= strict_options(coding.codec, data)
            if fails_own_checksum(coding.codec, extradata, data):
                raise UndecodableError
            if number == 0 or coding.parameters_vary:
                siting.follow(data)
                siting.declare(new_extradata(packet))
            if packet.pts >= first and packet.pts not in damaged and must_give_a_frame(coding.codec, data):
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
                siting.mark(frame)
                held.append((frame, place))
            while held and held[0][1] <= min(awaited.values(), default=number):
                yield held.popleft()[0]


def first_frame(context: Any, packet: Any) -> av.VideoFrame | None:
    """Feed a file's next packet, or None after the last one. Gives the first frame that comes out, if any does."""
    return next(iter(context.decode(packet)), None)


def decode_keyframe(coding: Coding, keyframe: memoryview) -> av.VideoFrame | None:
    """In a decoder of its own, and at whatever size it has. None if it is damaged."""
    with suppress(av.FFmpegError):
        context = _open_context(coding, {"max_pixels": str(limits.PICTURE_SIDE**2)})
        return next(iter([*context.decode(make_packet(keyframe, 0)), *context.decode(None)]), None)
    return None


def order_of_output(context: Any, packets: Iterable[Any]) -> list[int]:
    """The numbers of the packets, in the order in which their frames come out. A damaged one may be missing."""
    numbers = []
    for number, packet in enumerate(packets):
        with suppress(av.InvalidDataError):
            numbers += [frame.pts for frame in context.decode(make_packet(bytes(packet), number))]
    return numbers + [frame.pts for frame in context.decode(None)]


def coding_of(context: Any, frame: av.VideoFrame, times: Array) -> Coding:
    """The coding of a stream whose decoder gave this frame. `times` are those of its packets, in decoding order."""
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


class Orientation(NamedTuple):
    """A display matrix, as a mirror and quarter turns."""

    mirrored: bool
    """Left to right, before the rotation."""
    rotation: Any
    """Counter-clockwise, to the nearest quarter turn."""
    is_exact: bool
    """Whether that matches the matrix to within a degree. Any stretch is ignored."""


def orientation_of(frame: av.VideoFrame) -> Orientation:
    a, b, c, d = _matrix_of(frame)
    if a * d == b * c:  # it would show nothing, so FFmpeg ignores it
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


def make_packet(data: Any, pts: int) -> "av.Packet[Any]":
    # av.Packet(data) would lack the padding that decoders read into.
    packet: av.Packet[Any] = av.Packet(len(data))
    packet.update(data)
    packet.pts = pts
    return packet


def _open_context(coding: Coding, options: dict[str, str]) -> VideoCodecContext:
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
    for tag in COLOUR_TAGS:
        setattr(context, tag, getattr(coding, tag))
    return context


def decode_image(data: Any, coding: Coding) -> Array:
    packed = np.frombuffer(data, np.uint8)

    def decode(cv2: Any) -> Any:  # as coded, since Pillow and TensorFlow ignore EXIF too
        mode = cv2.IMREAD_ANYDEPTH if coding.is_depth else cv2.IMREAD_COLOR
        return cv2.imdecode(packed, mode | cv2.IMREAD_IGNORE_ORIENTATION)

    pixels = with_opencv(decode)
    if pixels is None or (pixels.shape, pixels.dtype) != (coding.shape, coding.dtype):
        raise UndecodableError("an image does not decode")
    # OpenCV reverses the channels, which undoes a swap inside the file.
    return np.asarray(pixels if coding.is_depth or coding.channels == "bgr" else pixels[..., ::-1])


def is_whole_jpeg(data: bytes) -> bool:
    """By FFmpeg, at an eighth of the size. OpenCV fills in what is missing, and only prints a warning."""
    context = av.CodecContext.create("mjpeg", "r")
    context.options, context.thread_count = {"err_detect": "explode+bitstream+buffer", "lowres": "3"}, 1
    try:
        return bool(context.decode(av.Packet(data)))
    except av.FFmpegError:
        return False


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
