"""H.264 with intra refresh, as low-latency encoders write it. Its keyframes only begin to renew the picture.

A decoder that starts at one gives no frame until that is done, so the frames in between need an earlier keyframe.
"""

import numpy as np

from epireel.schema.spans import Array
from epireel.schema.video.bitstream import bits_of, exp_golomb, is_disposable, is_slice, nal_type, nal_units

_IDR, _SEI, _RECOVERY_POINT = 5, 6, 6
_SHORTEST_FRAME_NUM = 4


def frames_to_recover(codec: str, keyframe: memoryview) -> int:
    """How many reference frames after this one the picture is whole."""
    count = 0
    for unit in nal_units(keyframe) if codec == "h264" else ():
        if is_slice(codec, kind := nal_type(codec, unit)):
            return 0 if kind == _IDR else count
        if kind == _SEI:
            count = count or _recovery_count(bytes(unit[1:]))
    return 0


def may_be_lost(keyframe: memoryview) -> bool:
    """Whether its frame_num may be 0. FFmpeg then drops it in silence, and its part of the refresh with it."""
    unit = next(unit for unit in nal_units(keyframe) if is_slice("h264", nal_type("h264", unit)))
    bits = bits_of(unit[1:16])
    at = 0
    for _ in range(3):  # the first macroblock, the slice's type and its parameter set
        _, at = exp_golomb(bits, at)
    return "1" not in bits[at : at + _SHORTEST_FRAME_NUM]


def _recovery_count(escaped: bytes) -> int:
    messages, at = escaped.replace(b"\0\0\3", b"\0\0"), 0
    while at + 2 < len(messages):
        kind, at = _number_at(messages, at)
        size, at = _number_at(messages, at)
        if kind == _RECOVERY_POINT:
            return exp_golomb(bits_of(messages[at : at + 5]), 0)[0]
        at += size
    return 0


def _number_at(data: bytes, start: int) -> tuple[int, int]:
    """The sum of the bytes up to the first that is not 255, and the place after it."""
    end = start
    while data[end : end + 1] == b"\xff":
        end += 1
    return sum(data[start : end + 1]), end + 1


class Refreshes:
    """Follows one stream's packets, in decoding order."""

    def __init__(self, codec: str) -> None:
        self._codec, self._count = codec, 0
        self._references: list[int] = []
        self._ends: dict[int, int] = {}
        """For each keyframe that begins a refresh, the place among the references of the one that ends it."""

    def follow(self, packet: memoryview, is_keyframe: bool) -> None:
        if is_keyframe and (count := frames_to_recover(self._codec, packet)):
            self._ends[self._count] = len(self._references) + count
        if self._ends and not is_disposable(self._codec, packet):
            self._references.append(self._count)
        self._count += 1

    def whole_at(self, keys: Array) -> Array:
        """For each keyframe, the packet at which a decoder that starts there has a whole picture, or the end."""
        places = np.arange(len(keys))
        for keyframe, end in self._ends.items():
            places[keyframe : keyframe + 1] = self._references[end] if end < len(self._references) else self._count
        places = places[keys]
        # Any keyframe may be lost to a decoder that starts there, so it is the next refresh that counts.
        places = np.where(places == np.flatnonzero(keys), places, np.append(places[1:], self._count))
        return np.minimum.accumulate(places[::-1])[::-1]
