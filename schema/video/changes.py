"""Where a stream's pictures change in size or colour. Only a keyframe whose headers are new is decoded."""

from contextlib import suppress
from typing import NamedTuple

import av
import msgspec

from epireel.schema import limits
from epireel.schema.video.bitstream import picture_header
from epireel.schema.video.decoder import make_packet, open_context
from epireel.schema.video.index import Coding
from epireel.schema.video.parameters import ParameterSets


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
