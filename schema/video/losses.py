"""Packets that were lost before the file was written, as over RTP. A decoder may pass over them in silence.

The headers of H.264 and HEVC show them, so nothing is decoded.
"""

import numpy as np

from epireel.schema.spans import Array
from epireel.schema.video.bitstream import nal_units
from epireel.schema.video.h264 import FrameNumbers
from epireel.schema.video.hevc import ReferenceSets
from epireel.schema.video.parameters import listed_units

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
