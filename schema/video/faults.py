"""Packets that were lost before the file was written, as over RTP. A decoder may pass over them in silence.

The headers of H.264 and HEVC show them, so nothing is decoded."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import av
import msgspec
import numpy as np

from epireel.schema import limits
from epireel.schema.spans import Array
from epireel.schema.video.bitstream import ParameterSets, is_disposable, listed_units, nal_units, picture_header
from epireel.schema.video.chunk import Coding
from epireel.schema.video.decoder import make_packet, open_context
from epireel.schema.video.h264 import FrameNumbers
from epireel.schema.video.hevc import ReferenceSets

# MERGED from losses.py: Packets that were lost before the file was written, as over RTP. A decoder may pass over them
# in silence. The headers of H.264 and HEVC show them, so nothing is decoded.


_START_CODE = b"\0\0\1"


class Losses:
    """Follows one stream's packets, in decoding order. In other codecs it finds none."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._codec, self._count = codec, 0
        self._headers = FrameNumbers() if codec == "h264" else ReferenceSets() if codec == "hevc" else None
        self.found: dict[int, int] = {}
        """For each packet that follows a loss, the least number of frames that are lost."""
        self._declare(extradata)

    def follow(self, packet: memoryview, new_extradata: bytes = b"") -> None:
        if self._headers is None:
            return
        self._declare(new_extradata)
        is_annex_b = packet[:4] == b"\0" + _START_CODE
        if lost := self._headers.lost_before(_split(bytes(packet)) if is_annex_b else nal_units(packet)):
            self.found.setdefault(self._count - self._headers.leading, lost)
        self._count += 1

    def damaged(self, starts: Array) -> Array:
        """For each packet, whether a loss lies between it and the one from which it is decoded."""
        after = np.array(sorted(self.found), np.int64)
        return np.asarray(after.searchsorted(np.arange(len(starts)), "right") > after.searchsorted(starts, "right"))

    def _declare(self, extradata: bytes) -> None:
        if self._headers and extradata:
            is_annex_b = extradata.startswith((_START_CODE, b"\0" + _START_CODE))
            self._headers.lost_before(_split(extradata) if is_annex_b else listed_units(self._codec, extradata))


def _split(annex_b: bytes) -> list[bytes]:
    return [unit for unit in annex_b.split(_START_CODE)[1:] if unit]


# MERGED from order.py: The order of frames whose times do not tell it. A bare stream that was copied into a
# container, and Xvid's, has times that count up in decoding order, B-frames or not.


def has_disposable_frames(stream: Any) -> bool:
    """B-frames are, so a stream that has none need not be decoded to learn its order."""
    codec = stream.codec_context.codec.canonical_name
    return any(is_disposable(codec, memoryview(packet)) for packet in stream.container.demux(stream) if packet.size)


def order_of_output(context: Any, packets: Iterable[Any]) -> list[int]:
    """The numbers of the packets, as their frames come out. A damaged one may be missing."""
    numbers = []
    for number, packet in enumerate(packets):
        with suppress(av.InvalidDataError):
            numbers += [frame.pts for frame in context.decode(make_packet(bytes(packet), number))]
    return numbers + [frame.pts for frame in context.decode(None)]


# MERGED from changes.py: Where a stream's pictures change in size or colour. Only a keyframe whose headers are new is
# decoded.


class Look(NamedTuple):
    height: int
    width: int
    pixel_format: str
    colorspace: int
    color_range: int


class Changes:
    """Follows one stream's packets, in decoding order."""

    def __init__(self, declared: Coding) -> None:
        self._declared, self._count = declared, 0
        self.parameters = ParameterSets(declared.codec, declared.extradata)
        self._first: tuple[int, bytes] | None = None
        self._looks: dict[int, Look | None] = {}
        self.found: list[tuple[int, Look, Look]] = []
        """The number of each keyframe that looks unlike the one before, with the old look and the new."""

    def follow(self, packet: memoryview, is_keyframe: bool, new_extradata: bytes) -> None:
        self.parameters.follow(packet, is_keyframe, new_extradata)
        if is_keyframe:
            self._follow_keyframe(packet)
        self._count += 1

    def _follow_keyframe(self, packet: memoryview) -> None:
        headers = hash(self.parameters.in_force() or picture_header(self._declared, packet))
        if self._first is None:
            self._first = headers, bytes(self.parameters.completed(packet))
        if not self._looks:
            if headers == self._first[0]:
                return
            self._looks[self._first[0]] = self._look_of(memoryview(self._first[1]))
        if headers not in self._looks:
            self._looks[headers] = self._look_of(self.parameters.completed(packet))
        old, new = self.found[-1][2] if self.found else self._looks[self._first[0]], self._looks[headers]
        if old and new and old != new:
            self.found.append((self._count, old, new))

    def _look_of(self, keyframe: memoryview) -> Look | None:
        """None for one that is damaged, which is told when it is read."""
        with suppress(av.FFmpegError):
            context = open_context(self._declared, {"max_pixels": str(limits.PICTURE_SIDE**2)})
            for frame in [*context.decode(make_packet(keyframe, 0)), *context.decode(None)]:
                return Look(frame.height, frame.width, frame.format.name, frame.colorspace, frame.color_range)
        return None

    def flagged(self, coding: Coding) -> Coding:
        colours_vary = any(old[2:] != new[2:] for _, old, new in self.found)
        sets_vary = self.parameters.differ_from_extradata
        return msgspec.structs.replace(
            coding, parameters_vary=sets_vary or msgspec.UNSET, colours_vary=colours_vary or msgspec.UNSET
        )
