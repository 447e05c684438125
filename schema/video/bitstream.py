"""What a packet's headers say, without decoding it. Bytes that make no sense give no answer."""

import re
from collections.abc import Iterator

from epireel.schema.video.index import Coding

NAL_CODECS = ("h264", "hevc")
MOST_HEADER_BYTES = 4096
_HEVC_SUFFIX_SEI, _PICTURE_HASH = 40, 132
_HEVC_WITHOUT_PICTURE = range(32, 41)  # parameter sets, delimiters, filler and SEI
_AV1_SEQUENCE_HEADER = 1
_LONGEST_UNCODED_MPEG4_FRAME = 19
_JPEG_FRAME_HEADERS = (0xC0, 0xC1, 0xC2)
# The start code of a picture, and the byte that has its type.
_MPEG_PICTURE = {"mpeg4": re.compile(rb"\0\0\x01\xb6(.)", re.S), "mpeg2video": re.compile(rb"\0\0\x01\0.(.)", re.S)}
_FIXED_HEADERS = {"png": (16, 26), "vp9": (0, 9), "mpeg2video": (0, 22)}


def nal_units(packet: memoryview) -> Iterator[memoryview]:
    """Of H.264 or HEVC, where each has its length in front."""
    at = 4
    while at < len(packet) and 0 < (size := int.from_bytes(packet[at - 4 : at])) <= len(packet) - at:
        yield packet[at : at + size]
        at += size + 4


def nal_type(codec: str, unit: memoryview | bytes) -> int:
    return unit[0] & 31 if codec == "h264" else unit[0] >> 1 & 63


def is_slice(codec: str, kind: int) -> bool:
    return 1 <= kind <= 5 if codec == "h264" else kind < 32


def bits_of(unit: memoryview | bytes) -> str:
    return bin(int.from_bytes(b"\1" + bytes(unit).replace(b"\0\0\3", b"\0\0")))[3:]


def exp_golomb(bits: str, at: int) -> tuple[int, int]:
    """The number that starts there, and the place after it."""
    zeros = (bits[at:] + "1").index("1")
    return max(int("0" + bits[at : at + 2 * zeros + 1], 2) - 1, 0), at + 2 * zeros + 1


class Bits:
    """Reads the fields of a header in turn. Past its end it raises EOFError."""

    def __init__(self, unit: memoryview | bytes) -> None:
        self._bits, self._at = bits_of(unit), 0

    def read(self, count: int) -> int:
        start, self._at = self._at, self._at + count
        if self._at > len(self._bits):
            raise EOFError
        return int(self._bits[start : self._at] or "0", 2)

    def golomb(self) -> int:
        if (one := self._bits.find("1", self._at)) < 0:
            raise EOFError
        return self.read(2 * (one - self._at) + 1) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


def is_disposable(codec: str, packet: memoryview) -> bool:
    """Whether it says that no other frame is predicted from it."""
    if codec in NAL_CODECS:
        for unit in nal_units(packet):
            if is_slice(codec, kind := nal_type(codec, unit)):
                return not unit[0] & 0x60 if codec == "h264" else kind < 16 and not kind % 2
    elif codec in _MPEG_PICTURE and (found := _MPEG_PICTURE[codec].search(packet)):
        return found[1][0] >> 6 == 2 if codec == "mpeg4" else found[1][0] >> 3 & 7 == 3
    return False


def must_give_a_frame(codec: str, packet: memoryview) -> bool:
    """Other packets may hold no picture, and their decoders tell of damage at once."""
    if codec == "hevc" and len(packet) > 4 and nal_type(codec, packet[4:]) in _HEVC_WITHOUT_PICTURE:
        units = list(nal_units(packet))
        is_whole = sum(4 + len(unit) for unit in units) == len(packet)
        return not (is_whole and all(nal_type(codec, unit) in _HEVC_WITHOUT_PICTURE for unit in units))
    return codec in ("h264", "hevc", "mpeg2video") or (codec == "mpeg4" and len(packet) > _LONGEST_UNCODED_MPEG4_FRAME)


def has_picture_hash(hevc_packet: memoryview) -> bool:
    units = nal_units(hevc_packet)
    return any(
        len(unit) > 2 and (nal_type("hevc", unit), unit[2]) == (_HEVC_SUFFIX_SEI, _PICTURE_HASH) for unit in units
    )


def picture_header(coding: Coding, keyframe: memoryview) -> bytes:
    """The bytes that hold its size and pixel format, in a codec whose every keyframe has them."""
    if (codec := coding.codec) == "av1":
        return _sequence_header(keyframe)
    if codec == "ffv1" and not coding.extradata:  # before level 2
        return bytes(keyframe[:4])
    if codec == "mjpeg":
        return jpeg_frame_header(keyframe)
    return bytes(keyframe[slice(*_FIXED_HEADERS.get(codec, (0, 0)))])


def jpeg_frame_header(data: memoryview) -> bytes:
    """Its marker and length, then the bits of a sample, the height, the width and the components."""
    at = 2
    while at + 9 <= len(data) and data[at] == 0xFF:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] in _JPEG_FRAME_HEADERS:
            return bytes(data[at:end])
        at = end
    return b""


def _sequence_header(packet: memoryview) -> bytes:
    at = 0
    while at < len(packet) and packet[at] & 2:  # the unit states its size
        kind, size = packet[at] >> 3 & 15, 0
        at += 2 if packet[at] & 4 else 1
        for place, byte in enumerate(packet[at : at + 8]):
            size, at = size | (byte & 127) << 7 * place, at + 1
            if byte < 128:
                break
        if kind == _AV1_SEQUENCE_HEADER:
            return bytes(packet[at : at + size])
        at += size
    return b""
