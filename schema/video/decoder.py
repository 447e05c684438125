"""Packets to pictures. A decoder remembers where it is, and runs on when the next frame lies ahead."""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from ..errors import DamageError, StoreError, UndecodableError
from ..spans import Array
from .index import BLOSC, JPEG, PNG, ChunkIndex, Coding
from .opencv import with_opencv
from .packets import PacketFeed
from .versions import reorder_depth

Picture = av.VideoFrame | Array
"""A frame as its decoder gives it, or finished RGB or depth pixels."""

_DECODER_NAMES = {"av1": "libdav1d"}


class Decoder:
    """For one thread at a time. It serves any chunk of its coding."""

    def __init__(self, coding: Coding) -> None:
        self.coding = coding
        self._context: VideoCodecContext | None = None
        self._index: ChunkIndex | None = None
        self._began = self._next = self._shown = 0
        self._drained = False
        self._ready: dict[int, av.VideoFrame] = {}

    def packets_to(self, index: ChunkIndex, packet: int) -> int | None:
        """How many packets lie between here and that frame, or None if it takes a fresh start."""
        if index is not self._index:
            return None
        if packet in self._ready:
            return 0
        runs_on = not self._drained and self._began <= index.starts.item(packet) <= self._next
        return max(packet + 1 - self._next, 0) if runs_on and index.frames.item(packet) > self._shown else None

    def picture(self, index: ChunkIndex, packet: int, feed: PacketFeed) -> Picture:
        if self.coding.codec in (JPEG, PNG):
            return decode_image(feed[packet], self.coding)
        if self.coding.codec == BLOSC:
            return _decode_blosc(feed[packet], self.coding)
        try:
            return self._frame(index, packet, feed)
        except BaseException as error:
            self._index = None  # its position is unknown now
            if isinstance(error, av.FFmpegError):
                raise UndecodableError(f"frame {index.frames[packet]} does not decode ({error.strerror})") from None
            raise

    def _frame(self, index: ChunkIndex, packet: int, feed: PacketFeed) -> av.VideoFrame:
        context = self._context = self._context or _open_context(self.coding)
        if self.packets_to(index, packet) is None:
            context.flush_buffers()
            self._index, self._drained, self._ready = index, False, {}
            self._began = self._next = index.starts.item(packet)
        frame_of, start_of = index.frames.item, index.starts.item
        target = self._shown = frame_of(packet)
        ready = self._ready = {number: frame for number, frame in self._ready.items() if frame_of(number) >= target}
        while packet not in ready:
            if self._drained:
                raise UndecodableError(f"frame {target} does not decode")
            if self._next <= packet or self._next < index.limits.item(packet):
                if self.coding.reorder_depth:
                    context.skip_frame = "NONREF" if frame_of(self._next) < target else "DEFAULT"
                decoded = context.decode(make_packet(feed[self._next], self._next))
                self._next += 1
            else:
                decoded, self._drained = context.decode(None), True
            for frame in decoded:
                number: Any = frame.pts
                if start_of(number) < self._began:
                    continue
                # A concealed error is a made-up picture, and so is every frame predicted from it.
                if frame.is_corrupt:
                    raise UndecodableError(f"frame {frame_of(number)} was damaged in the recording")
                if frame_of(number) >= target:
                    ready[number] = frame
        frame = ready[packet]
        if (frame.height, frame.width) != (self.coding.height, self.coding.width):
            raise UndecodableError(f"frame {target} is {frame.height}x{frame.width}, unlike the rest of its video")
        return frame


def decode_in_order(stream: Any, coding: Coding, times: Array) -> Iterator[av.VideoFrame]:
    """The frames of a file's stream, which must be those with these presentation times."""
    stream.codec_context.thread_count = 1
    frames = stream.container.decode(stream)
    for number, time in enumerate(times.tolist()):
        if (frame := next(frames, None)) is None:
            raise UndecodableError(f"ends before frame {number}")
        if frame.is_corrupt or (frame.pts, frame.height, frame.width) != (time, coding.height, coding.width):
            raise UndecodableError(f"is damaged at frame {number}")
        yield frame


def coding_of(context: Any, frame: av.VideoFrame, times: Array) -> Coding:
    """Of a stream whose decoder has given this frame. `times` are its packets', in decoding order."""
    rotation: Any = round(frame.rotation / 90) * 90 % 360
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
        rotation=rotation,
    )


def make_packet(data: Any, pts: int) -> "av.Packet[Any]":
    # av.Packet(data) would lack the padding that decoders read into.
    packet: av.Packet[Any] = av.Packet(len(data))
    packet.update(data)
    packet.pts = pts
    return packet


def _open_context(coding: Coding) -> VideoCodecContext:
    try:
        context = av.CodecContext.create(_DECODER_NAMES.get(coding.codec, coding.codec), "r")
    except ValueError:
        raise StoreError(f"this build of PyAV has no decoder for {coding.codec!r}") from None
    if not isinstance(context, VideoCodecContext):
        raise DamageError(f"{coding.codec!r} is not a video codec")
    context.thread_count = 1  # FFmpeg's threads delay frames, and hang in a forked child
    context.height, context.width = coding.height, coding.width
    context.options = {"has_b_frames": str(coding.reorder_depth)}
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
