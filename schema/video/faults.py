"""Faults of a recorded stream that a decoder would not report: lost packets, and changes of size or colour.

Packets may be lost before the file is written, as over RTP. The headers of H.264 and HEVC show that, so nothing is
decoded to find it. Not found are a lost frame that no other refers to, and any loss in another codec: AV1 then mostly
fails when it is read, and VP9 gives wrong pictures.

To find changes, only a keyframe with new headers is decoded. VP9 and AV1 may also change size between keyframes, which
is an error when that frame is read.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from epireel.schema.spans import Array
from epireel.schema.video.bitstream import CODECS, ParameterSets, listed_units, nal_units, picture_header
from epireel.schema.video.chunk import Coding
from epireel.schema.video.decoder import decode_keyframe
from epireel.schema.video.h264 import FrameNumbers
from epireel.schema.video.hevc import ReferenceSets

_START_CODE = b"\0\0\1"


class LostPackets:
    """Finds lost packets, given a stream's packets in decoding order."""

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
        """For each packet, whether there is a loss between it and the packet at which its decoding starts."""
        after = np.array(sorted(self.found), np.int64)
        return np.asarray(after.searchsorted(np.arange(len(starts)), "right") > after.searchsorted(starts, "right"))

    def _declare(self, extradata: bytes) -> None:
        if self._headers and extradata:
            is_annex_b = extradata.startswith((_START_CODE, b"\0" + _START_CODE))
            self._headers.lost_before(_split(extradata) if is_annex_b else listed_units(self._codec, extradata))


def _split(annex_b: bytes) -> list[bytes]:
    return [unit for unit in annex_b.split(_START_CODE)[1:] if unit]


class FrameFormat(NamedTuple):
    height: int
    width: int
    pixel_format: str
    colorspace: int
    color_range: int

    @property
    def colours(self) -> tuple[str, int, int]:
        return self.pixel_format, self.colorspace, self.color_range


class FormatChanges:
    """Finds changes of size or colour, given a stream's packets in decoding order."""

    def __init__(self, declared: Coding) -> None:
        self._declared, self._count = declared, 0
        self._parameters = ParameterSets(declared.codec, declared.extradata)
        self._has_sets = declared.codec in CODECS
        self._first: tuple[int, bytes] | None = None
        self._formats: dict[int, FrameFormat | None] = {}
        self.found: list[tuple[int, FrameFormat, FrameFormat]] = []
        """The number of each keyframe whose format differs from the one before, with the old and the new format."""

    def follow(self, packet: memoryview, is_keyframe: bool, new_extradata: bytes) -> None:
        if self._has_sets:
            self._parameters.follow(packet, is_keyframe, new_extradata)
        if is_keyframe:
            self._follow_keyframe(packet)
        self._count += 1

    def _follow_keyframe(self, packet: memoryview) -> None:
        headers = hash((self._has_sets and self._parameters.current_sets()) or picture_header(self._declared, packet))
        if self._first is None:
            self._first = headers, bytes(self._parameters.completed(packet))
        if not self._formats:
            if headers == self._first[0]:
                return
            self._formats[self._first[0]] = self._format_of(memoryview(self._first[1]))
        if headers not in self._formats:
            self._formats[headers] = self._format_of(self._parameters.completed(packet))
        old, new = self.found[-1][2] if self.found else self._formats[self._first[0]], self._formats[headers]
        if old and new and old != new:
            self.found.append((self._count, old, new))

    def _format_of(self, keyframe: memoryview) -> FrameFormat | None:
        """None if it is damaged. Reading it will report that."""
        if (frame := decode_keyframe(self._declared, keyframe)) is None:
            return None
        return FrameFormat(frame.height, frame.width, frame.format.name, frame.colorspace, frame.color_range)

    def with_flags(self, coding: Coding) -> Coding:
        """The coding, with flags for what was found to vary."""
        colours_vary = any(old.colours != new.colours for _, old, new in self.found)
        sets_vary = self._parameters.differ_from_extradata
        return msgspec.structs.replace(
            coding, parameters_vary=sets_vary or msgspec.UNSET, colours_vary=colours_vary or msgspec.UNSET
        )
