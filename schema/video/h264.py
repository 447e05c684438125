"""H.264's headers: lost frames, intra refresh and chroma siting. The section numbers are those of ITU-T H.264.

Each slice's header counts the reference frames before it in `frame_num`, so a lost one leaves a gap. That does not show
a lost field, a loss after which `frame_num` happens to fit, or one in a stream that allows gaps.

Low-latency encoders use intra refresh: a keyframe only begins to renew the picture. A decoder that starts there gives
no frame until that is done, so the frames in between need an earlier keyframe.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from epireel.schema.spans import Array
from epireel.schema.video.bitstream import (
    MOST_HEADER_BYTES,
    SITING_LEFT,
    SITING_UNSPECIFIED,
    Bits,
    is_disposable,
    is_slice,
    nal_type,
    nal_units,
    read_vui_siting,
)

_SLICE, _FIRST_PARTITION, _IDR, _SEI, _SPS, _PPS = 1, 2, 5, 6, 7, 8
_RECOVERY_POINT = 6
_B, _I, _SI = 1, 2, 4
_PROFILES_WITH_CHROMA_FORMAT = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244)
_BYTES_TO_FRAME_NUM = 16
_SHORTEST_FRAME_NUM = 4
_RESET = 5
_NUMBERS_AFTER_OPERATION = {1: 1, 2: 1, 3: 2, 4: 1, 6: 1}


class _Sequence(NamedTuple):
    """What a sequence parameter set says of the slices' headers."""

    has_chroma: bool
    has_colour_planes: bool
    frame_num_bits: int
    order_bits: int
    has_order_deltas: bool
    allows_gaps: bool
    has_fields: bool


class _Picture(NamedTuple):
    """What a picture parameter set says of them."""

    sequence_id: int
    has_bottom_order: bool
    references: tuple[int, int]
    weights_p: bool
    weights_b: bool
    has_redundant_count: bool


class _Slice(NamedTuple):
    """A header up to its `frame_num`, and the bits that follow."""

    begins_picture: bool
    kind: int
    frame_num: int
    sequence: _Sequence
    picture: _Picture
    rest: Bits


class FrameNumbers:
    """Finds gaps in `frame_num`, given a stream's packets in decoding order."""

    leading = 0
    """Always 0: unlike in HEVC, a slice does not say whether its frame is a leading one."""

    def __init__(self) -> None:
        self._sequences: dict[int, _Sequence] = {}
        self._pictures: dict[int, _Picture] = {}
        self._frame_num: int | None = None
        """The number of the last reference frame."""
        self._reference: memoryview | bytes = b""
        """That frame's first slice, unless it is an IDR frame."""

    def lost_before(self, units: Iterable[memoryview | bytes]) -> int:
        """The least number of frames that are lost just before the packet of these units."""
        try:
            for unit in units:
                if (kind := unit[0] & 31) in (_SLICE, _FIRST_PARTITION, _IDR):
                    return self._lost_before_slice(unit, kind == _IDR)
                if kind == _SPS:
                    number, sequence = _read_sequence(bytes(unit[1:MOST_HEADER_BYTES]))
                    self._sequences[number] = sequence
                elif kind == _PPS:
                    number, picture = _read_picture(bytes(unit[1:MOST_HEADER_BYTES]))
                    self._pictures[number] = picture
        except (EOFError, KeyError):  # the decoder reports a malformed header
            self._frame_num = None
        return 0

    def _lost_before_slice(self, unit: memoryview | bytes, is_idr: bool) -> int:
        header, before, lost = self._read_slice(unit[1:_BYTES_TO_FRAME_NUM]), self._frame_num, 0
        number, sequence, is_reference = header.frame_num, header.sequence, bool(unit[0] & 0x60)
        modulus = 1 << sequence.frame_num_bits
        if not is_idr and before is not None and number != (before + 1) % modulus and not sequence.allows_gaps:
            is_field = sequence.has_fields and header.rest.read(1)  # the second one has the first one's number
            may_repeat = is_field or not header.begins_picture or not is_reference or not number  # some never count
            before = 0 if number <= 1 and self._was_reset() else before
            if number != before or not may_repeat:
                lost = (number - before - 1) % modulus
                self._frame_num, self._reference = (number - 1) % modulus, b""
        if is_reference:
            self._frame_num, self._reference = number, b"" if is_idr else unit
        return min(lost, number or lost)  # if an IDR frame is among the lost ones, the count restarted there

    def _read_slice(self, data: memoryview | bytes) -> _Slice:
        bits = Bits(data)
        first_macroblock, kind, picture = bits.golomb(), bits.golomb() % 5, self._pictures[bits.golomb()]
        sequence = self._sequences[picture.sequence_id]
        if sequence.has_colour_planes:
            bits.read(2)
        return _Slice(not first_macroblock, kind, bits.read(sequence.frame_num_bits), sequence, picture, bits)

    def _was_reset(self) -> bool:
        """Whether the last reference frame set the count to 0. It is costly to read, so only a gap checks it."""
        return bool(self._reference) and _resets(self._read_slice(self._reference[1:MOST_HEADER_BYTES]))


@lru_cache(16)
def _read_sequence(data: bytes) -> tuple[int, _Sequence]:
    return _parse_sequence(Bits(data))


def _parse_sequence(bits: Bits) -> tuple[int, _Sequence]:
    """7.3.2.1.1, up to `frame_mbs_only_flag`. Gives its id too."""
    profile, number = bits.read(24) >> 16, bits.golomb()
    chroma_format, has_planes = 1, False
    if profile in _PROFILES_WITH_CHROMA_FORMAT:
        chroma_format = bits.golomb()
        has_planes = chroma_format == 3 and bool(bits.read(1))
        bits.skip_golombs(2)  # the bit depths
        bits.read(1)
        for matrix in range(12 if chroma_format == 3 else 8) if bits.read(1) else ():
            if bits.read(1):
                _skip_scaling_list(bits, 16 if matrix < 6 else 64)
    frame_num_bits, order_type = min(bits.golomb() + 4, 16), bits.golomb()
    order_bits, has_deltas = bits.golomb() + 4 if order_type == 0 else 0, False
    if order_type == 1:
        has_deltas = not bits.read(1)
        bits.skip_golombs(2)
        bits.skip_golombs(bits.golomb())
    references, gaps_flag = bits.golomb(), bits.read(1)
    allows_gaps = bool(gaps_flag) and references > 1  # a gap would push out the only reference frame
    bits.skip_golombs(2)  # the size
    has_chroma, has_fields = chroma_format > 0 and not has_planes, not bits.read(1)
    return number, _Sequence(has_chroma, has_planes, frame_num_bits, order_bits, has_deltas, allows_gaps, has_fields)


def chroma_siting(unit: memoryview | bytes) -> int | None:
    """What FFmpeg takes from a sequence parameter set. None for another kind of unit. EOFError if it is malformed."""
    if nal_type("h264", unit) != _SPS:
        return None
    _, sequence = _parse_sequence(bits := Bits(unit[1:MOST_HEADER_BYTES]))
    bits.read(2 if sequence.has_fields else 1)
    bits.skip_golombs(4 if bits.read(1) else 0)  # any cropping
    if not bits.read(1):
        return SITING_UNSPECIFIED
    return SITING_LEFT if (stated := read_vui_siting(bits)) is None else stated


def _skip_scaling_list(bits: Bits, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = bits.golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if not scale:
            return


@lru_cache(16)
def _read_picture(data: bytes) -> tuple[int, _Picture]:
    """7.3.2.2. Gives its id too."""
    bits = Bits(data)
    number, sequence_id, has_bottom_order = bits.golomb(), bits.golomb(), bool(bits.read(2) & 1)
    if bits.golomb():
        raise EOFError  # it has slice groups, which FFmpeg does not decode
    references, weights_p, weights_b = (bits.golomb() + 1, bits.golomb() + 1), bool(bits.read(1)), bits.read(2) == 1
    bits.skip_golombs(3)  # the quantisers
    return number, _Picture(sequence_id, has_bottom_order, references, weights_p, weights_b, bool(bits.read(3) & 1))


def _resets(header: _Slice) -> bool:
    """7.3.3: whether a reference slice has memory management operation 5."""
    bits, sequence, picture = header.rest, header.sequence, header.picture
    is_field = sequence.has_fields and bits.read(1)
    bits.read(int(is_field) + sequence.order_bits)
    has_bottom = picture.has_bottom_order and not is_field and bool(sequence.order_bits or sequence.has_order_deltas)
    bits.skip_golombs(sequence.has_order_deltas + has_bottom + picture.has_redundant_count)
    if header.kind not in (_I, _SI):
        _skip_references(header)
    if not bits.read(1):
        return False
    while (operation := bits.golomb()) in _NUMBERS_AFTER_OPERATION:
        bits.skip_golombs(_NUMBERS_AFTER_OPERATION[operation])
    return operation == _RESET


def _skip_references(header: _Slice) -> None:
    """The lengths of its lists of references, the changes of their order, and their weights."""
    bits, is_b = header.rest, header.kind == _B
    lengths = list(header.picture.references[: 2 if is_b else 1])
    if is_b:
        bits.read(1)
    if bits.read(1):
        lengths = [bits.golomb() + 1 for _ in lengths]
    for _ in lengths:
        if bits.read(1):
            while bits.golomb() != 3:
                bits.golomb()
    if header.picture.weights_b if is_b else header.picture.weights_p:
        bits.skip_golombs(2 if header.sequence.has_chroma else 1)
        for _ in range(sum(lengths)):
            bits.skip_golombs(2 if bits.read(1) else 0)
            bits.skip_golombs(4 if header.sequence.has_chroma and bits.read(1) else 0)


def frames_to_recover(codec: str, keyframe: memoryview) -> int:
    """How many reference frames it takes to finish the intra refresh that starts here. 0 if none starts."""
    count = 0
    for unit in nal_units(keyframe) if codec == "h264" else ():
        if is_slice(codec, kind := nal_type(codec, unit)):
            return 0 if kind == _IDR else count
        if kind == _SEI:
            count = count or _recovery_count(bytes(unit[1:]))
    return 0


def may_be_lost(keyframe: memoryview) -> bool:
    """Whether its frame_num may be 0. FFmpeg then silently drops it, together with its part of the refresh."""
    unit = next(unit for unit in nal_units(keyframe) if is_slice("h264", nal_type("h264", unit)))
    bits = Bits(unit[1:_BYTES_TO_FRAME_NUM])
    with suppress(EOFError):
        bits.skip_golombs(3)  # the first macroblock, the slice's type and its parameter set
        return not bits.read(_SHORTEST_FRAME_NUM)
    return True


def _recovery_count(escaped: bytes) -> int:
    messages, at = escaped.replace(b"\0\0\3", b"\0\0"), 0
    while at + 2 < len(messages):
        kind, at = _number_at(messages, at)
        size, at = _number_at(messages, at)
        if kind == _RECOVERY_POINT:
            with suppress(EOFError):
                return Bits(messages[at : at + 5]).golomb()
        at += size
    return 0


def _number_at(data: bytes, start: int) -> tuple[int, int]:
    """The sum of the bytes up to the first that is not 255, and the place after it."""
    end = start
    while data[end : end + 1] == b"\xff":
        end += 1
    return sum(data[start : end + 1]), end + 1


class IntraRefreshes:
    """Finds where each intra refresh ends, given a stream's packets in decoding order."""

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
        # A decoder may drop the keyframe at which it starts, so the picture is only sure after the next refresh.
        places = np.where(places == np.flatnonzero(keys), places, np.append(places[1:], self._count))
        return np.minimum.accumulate(places[::-1])[::-1]
