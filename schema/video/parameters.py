"""The parameter sets of H.264, HEVC and MPEG-4, which a stream may replace as it goes.

A decoder keeps the last that it saw. So where they change, a keyframe decodes alone only if it brings all that hold.
"""

import re
from collections.abc import Iterable, Iterator

from epireel.schema.video.bitstream import NAL_CODECS, bits_of, exp_golomb, is_slice, nal_type, nal_units

CODECS = (*NAL_CODECS, "mpeg4")
_H264_SPS, _H264_PPS, _VPS, _HEVC_SPS, _HEVC_PPS = 7, 8, 32, 33, 34
_KINDS = {"h264": (_H264_SPS, _H264_PPS), "hevc": (_VPS, _HEVC_SPS, _HEVC_PPS)}
_DELIMITERS = {"h264": 9, "hevc": 35}
_MOST_IDS = 256
_MPEG4_PICTURE = re.compile(rb"\0\0\x01[\xb3\xb6]")
_MPEG4_LAYER = re.compile(rb"\0\0\x01[\x20-\x2f].*?(?=\0\0\x01|\Z)", re.S)

_Sets = dict[tuple[int, int], bytes]
"""By kind and id, which is the order in which a decoder needs them."""


class ParameterSets:
    """Follows one stream's packets, in decoding order. In other codecs it finds none."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._codec = codec
        self._declared = self._of_extradata(extradata)
        self._current, self._has_begun = dict(self._declared), False
        self.vary = False
        """Whether some frame so far depends on which packets its decoder saw before its keyframe."""

    def follow(self, packet: memoryview, is_keyframe: bool, new_extradata: bytes = b"") -> None:
        own = self._of_packet(packet)
        news = self._of_extradata(new_extradata) | own if new_extradata else own
        if news:
            self.vary |= self._has_begun and not news.items() <= self._current.items()
            self._current |= news
        if is_keyframe:
            self.vary |= self._declared | own != self._current
        self._has_begun = True

    @property
    def differ_from_extradata(self) -> bool:
        """Even if they never vary, they would then mislead the next stream of a decoder."""
        return self.vary or not self._declared.items() <= self._current.items()

    def in_force(self) -> bytes:
        """As a packet would hold them."""
        units = [unit for _, unit in sorted(self._current.items())]
        return b"".join(units if self._codec == "mpeg4" else (len(unit).to_bytes(4) + unit for unit in units))

    def completed(self, keyframe: memoryview) -> memoryview:
        """The keyframe that was followed last, with every set that is in force."""
        if self._of_packet(keyframe) == self._current:
            return keyframe
        first = next(nal_units(keyframe), None) if self._codec in NAL_CODECS else None
        at = 4 + len(first) if first and nal_type(self._codec, first) == _DELIMITERS[self._codec] else 0
        return memoryview(b"".join([keyframe[:at], self.in_force(), keyframe[at:]]))

    def _of_packet(self, packet: memoryview) -> _Sets:
        if self._codec in NAL_CODECS:
            return self._of_units(nal_units(packet))
        if self._codec != "mpeg4":
            return {}
        picture = _MPEG4_PICTURE.search(packet)
        layer = _MPEG4_LAYER.search(packet[: picture.start()] if picture else packet)
        return {(0, 0): layer[0]} if layer else {}

    def _of_extradata(self, data: bytes) -> _Sets:
        if self._codec in NAL_CODECS:
            return self._of_units(listed_units(self._codec, data))
        return self._of_packet(memoryview(data))

    def _of_units(self, units: Iterable[memoryview | bytes]) -> _Sets:
        sets = {}
        for unit in units:
            if is_slice(self._codec, kind := nal_type(self._codec, unit)):
                break
            if kind in _KINDS[self._codec] and (data := bytes(unit).rstrip(b"\0")):
                sets[kind, _id_of(kind, data)] = data
        return sets


def listed_units(codec: str, record: bytes) -> Iterator[bytes]:
    """Of an avcC or an hvcC record."""
    at, lists = (5, 2) if codec == "h264" else (23, int.from_bytes(record[22:23]))
    for number in range(lists):
        if codec == "h264":
            count, at = int.from_bytes(record[at : at + 1]) & (255 if number else 31), at + 1
        else:
            count, at = int.from_bytes(record[at + 1 : at + 3]), at + 3
        for _ in range(count):
            size = int.from_bytes(record[at : at + 2])
            if not (unit := record[at + 2 : at + 2 + size]):
                return
            yield unit
            at += 2 + size


def _id_of(kind: int, unit: bytes) -> int:
    bits = bits_of(unit[:160]).ljust(1024, "0")
    layer = int(bits[7:13], 2) if kind >= _VPS else 0
    if kind == _VPS:
        return int(bits[16:20], 2)
    at = {_H264_SPS: 32, _H264_PPS: 8, _HEVC_SPS: 120, _HEVC_PPS: 16}[kind]
    if kind == _HEVC_SPS and (sub_layers := int(bits[20:23], 2)):  # each may have a profile and a level of its own
        flags = bits[at : at + 2 * sub_layers]
        at += 16 + 88 * flags[::2].count("1") + 8 * flags[1::2].count("1")
    return layer * _MOST_IDS + exp_golomb(bits, at)[0] % _MOST_IDS
