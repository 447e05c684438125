"""What a packet's own bytes tell without a decoder: its kind, its parameter sets and its checksums.

Malformed bytes give an empty answer here, since the decoder reports them.
"""

import re
import zlib
from collections.abc import Iterable, Iterator

from epireel.schema.video.chunk import Coding

NAL_CODECS = ("h264", "hevc")
CODECS = (*NAL_CODECS, "mpeg4")
"""Those that have parameter sets."""
MOST_HEADER_BYTES = 4096
SITING_UNSPECIFIED, SITING_LEFT, SITING_CENTRE, SITING_TOP_LEFT, SITING_TOP = range(5)
"""Where chroma samples are, relative to luma samples, by FFmpeg's numbers."""

_HEVC_SUFFIX_SEI, _PICTURE_HASH = 40, 132
_HEVC_WITHOUT_PICTURE = range(32, 41)  # parameter sets, delimiters, filler and SEI
_AV1_SEQUENCE_HEADER = 1
_LONGEST_UNCODED_MPEG4_FRAME = 19
_JPEG_FRAME_HEADERS = (0xC0, 0xC1, 0xC2)
# The start code of a picture, and the byte that has its type.
_MPEG_PICTURE = {"mpeg4": re.compile(rb"\0\0\x01\xb6(.)", re.S), "mpeg2video": re.compile(rb"\0\0\x01\0.(.)", re.S)}
_FIXED_HEADERS = {"png": (16, 26), "vp9": (0, 9), "mpeg2video": (0, 22)}


_H264_SPS, _H264_PPS, _VPS, _HEVC_SPS, _HEVC_PPS = 7, 8, 32, 33, 34
_KINDS = {"h264": (_H264_SPS, _H264_PPS), "hevc": (_VPS, _HEVC_SPS, _HEVC_PPS)}
_DELIMITERS = {"h264": 9, "hevc": 35}
_MOST_IDS = 256
_MPEG4_PICTURE = re.compile(rb"\0\0\x01[\xb3\xb6]")
_MPEG4_LAYER = re.compile(rb"\0\0\x01[\x20-\x2f].*?(?=\0\0\x01|\Z)", re.S)
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_FFV1_LEVEL_3 = b"\x4f\xb0"
"""The level is the first number in the range-coded extradata, so a higher one gives higher bytes."""
# FFV1's CRC starts at 0, or at a constant from level 4 on, and an intact slice brings it back there. In zlib's form:
_FFV1_RESIDUES = (0xFFFFFFFF, 0xA1CEFD61)

_Sets = dict[tuple[int, int], bytes]
"""By kind and id, which is the order in which a decoder needs them."""


def nal_units(packet: memoryview) -> Iterator[memoryview]:
    """The units of an H.264 or HEVC packet, in which each is preceded by its length."""
    at = 4
    while at < len(packet) and 0 < (size := int.from_bytes(packet[at - 4 : at])) <= len(packet) - at:
        yield packet[at : at + size]
        at += size + 4


def nal_type(codec: str, unit: memoryview | bytes) -> int:
    return unit[0] & 31 if codec == "h264" else unit[0] >> 1 & 63


def is_slice(codec: str, kind: int) -> bool:
    return 1 <= kind <= 5 if codec == "h264" else kind < 32


class Bits:
    """Reads the fields of a header in turn. Past its end it raises EOFError."""

    def __init__(self, unit: memoryview | bytes) -> None:
        # The leading 1 keeps the zeros after it.
        self._bits, self._at = bin(int.from_bytes(b"\1" + bytes(unit).replace(b"\0\0\3", b"\0\0")))[3:], 0

    def read(self, count: int) -> int:
        start, self._at = self._at, self._at + count
        if self._at > len(self._bits):
            raise EOFError
        return int(self._bits[start : self._at] or "0", 2)

    def golomb(self) -> int:
        if (one := self._bits.find("1", self._at)) < 0:
            raise EOFError
        self._at = 2 * one - self._at + 1
        if self._at > len(self._bits):
            raise EOFError
        return int(self._bits[one : self._at], 2) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


def read_vui_siting(bits: Bits) -> int | None:
    """The chroma siting in the VUI of H.264 or HEVC, which starts at these bits. None if it states none."""
    if bits.read(1) and bits.read(8) == 255:  # the aspect ratio
        bits.read(32)
    if bits.read(1):  # overscan
        bits.read(1)
    if bits.read(1) and bits.read(5) & 1:  # the range, and the colour tags
        bits.read(24)
    if not bits.read(1):
        return None
    return location + 1 if (location := bits.golomb()) <= 5 else SITING_UNSPECIFIED


def begins_with_idr(h264_packet: memoryview) -> bool:
    """Whether its first unit makes a decoder drop all earlier frames."""
    return len(h264_packet) > 4 and h264_packet[4] & 31 == 5


def is_disposable(codec: str, packet: memoryview) -> bool:
    """Whether no other frame is predicted from this packet."""
    if codec in NAL_CODECS:
        for unit in nal_units(packet):
            if is_slice(codec, kind := nal_type(codec, unit)):
                return not unit[0] & 0x60 if codec == "h264" else kind < 16 and not kind % 2
    elif codec in _MPEG_PICTURE and (found := _MPEG_PICTURE[codec].search(packet)):
        return found[1][0] >> 6 == 2 if codec == "mpeg4" else found[1][0] >> 3 & 7 == 3
    return False


def must_give_a_frame(codec: str, packet: memoryview) -> bool:
    """Whether a missing frame means damage. Other packets may hold no picture, or their decoder reports damage."""
    if codec == "hevc" and len(packet) > 4 and nal_type(codec, packet[4:]) in _HEVC_WITHOUT_PICTURE:
        units = list(nal_units(packet))
        is_whole = sum(4 + len(unit) for unit in units) == len(packet)
        return not (is_whole and all(nal_type(codec, unit) in _HEVC_WITHOUT_PICTURE for unit in units))
    return codec in ("h264", "hevc", "mpeg2video") or (codec == "mpeg4" and len(packet) > _LONGEST_UNCODED_MPEG4_FRAME)


def strict_options(codec: str, keyframe: memoryview) -> dict[str, str]:
    """Decoder options that turn damage into errors.

    They are set only where they find more, since they also make a flaw in an SEI message fatal. Checking HEVC's
    picture hashes takes 60 to 90% more decoding time.
    """
    finds_more = codec in ("mjpeg", "png") or (codec == "hevc" and _has_picture_hash(keyframe))
    return {"err_detect": "crccheck+explode"} if finds_more else {}


def _has_picture_hash(hevc_packet: memoryview) -> bool:
    units = nal_units(hevc_packet)
    return any(
        len(unit) > 2 and (nal_type("hevc", unit), unit[2]) == (_HEVC_SUFFIX_SEI, _PICTURE_HASH) for unit in units
    )


def fails_own_checksum(codec: str, extradata: bytes, packet: memoryview) -> bool:
    """FFV1's decoder checks each slice, but only logs a mismatch, and shows the previous frame instead."""
    if codec != "ffv1" or extradata[:2] < _FFV1_LEVEL_3:
        return False
    if not _is_chain_of_slices(packet, 8):
        return not _is_chain_of_slices(packet, 3)  # which have no checksums
    # zlib's CRC is the same one with the bits in the other order. Each slice ends where it began, so one pass does.
    mirrored = bytes(packet).translate(_REVERSED_BITS)
    is_intact = any(zlib.crc32(mirrored, residue) == residue for residue in _FFV1_RESIDUES)
    return not is_intact and not _is_chain_of_slices(packet, 3)


def _is_chain_of_slices(packet: memoryview, footer: int) -> bool:
    """Each slice is followed by a footer that starts with its size."""
    end = len(packet)
    while end > footer and (size := int.from_bytes(packet[end - footer : end - footer + 3])):
        end -= footer + size
    return end == 0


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


class ParameterSets:
    """The parameter sets of an H.264, HEVC or MPEG-4 stream, as its packets replace them in decoding order.

    A decoder keeps the last sets that it saw. So where they change, a keyframe decodes alone only if it carries all
    the current ones. In other codecs there are none.
    """

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._codec = codec
        self._declared = self._of_extradata(extradata)
        self._current, self._has_begun = dict(self._declared), False
        self.vary = False
        """Whether some frame so far depends on which packets its decoder saw before its keyframe."""

    def follow(self, packet: memoryview, is_keyframe: bool, new_extradata: bytes = b"") -> None:
        own = self._of_packet(packet)
        new_sets = self._of_extradata(new_extradata) | own if new_extradata else own
        if new_sets:
            self.vary |= self._has_begun and not new_sets.items() <= self._current.items()
            self._current |= new_sets
        if is_keyframe:
            self.vary |= self._declared | own != self._current
        self._has_begun = True

    @property
    def differ_from_extradata(self) -> bool:
        """If so, a decoder keeps the wrong sets for the next stream that it gets, even if they never vary."""
        return self.vary or not self._declared.items() <= self._current.items()

    def current_sets(self) -> bytes:
        """The current sets, as a packet would hold them."""
        units = [unit for _, unit in sorted(self._current.items())]
        return b"".join(units if self._codec == "mpeg4" else (len(unit).to_bytes(4) + unit for unit in units))

    def completed(self, keyframe: memoryview) -> memoryview:
        """The keyframe that was followed last, with all the current sets in it."""
        if self._of_packet(keyframe) == self._current:
            return keyframe
        first = next(nal_units(keyframe), None) if self._codec in NAL_CODECS else None
        at = 4 + len(first) if first and nal_type(self._codec, first) == _DELIMITERS[self._codec] else 0
        return memoryview(b"".join([keyframe[:at], self.current_sets(), keyframe[at:]]))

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
    """The units in an avcC or hvcC record."""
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
    bits = Bits(unit[:160])
    try:
        layer = bits.read(16) >> 3 & 63 if kind >= _VPS else 0
        if kind == _VPS:
            return bits.read(4)
        if kind == _HEVC_SPS:
            skip_hevc_profiles(bits)
        elif kind != _HEVC_PPS:
            bits.read(32 if kind == _H264_SPS else 8)
        return layer * _MOST_IDS + bits.golomb() % _MOST_IDS
    except EOFError:
        return 0


def skip_hevc_profiles(bits: Bits) -> int:
    """Skip what comes before the id of an HEVC sequence parameter set. Gives the number of its further sub-layers."""
    sub_layers = bits.read(8) >> 1 & 7
    bits.read(96)  # the profile and the level, which each sub-layer may have too
    flags = [bits.read(2) for _ in range(8 if sub_layers else 0)][:sub_layers]
    bits.read(sum(88 * (each >> 1) + 8 * (each & 1) for each in flags))
    return sub_layers
