"""HEVC's headers: lost frames and chroma siting. The section numbers are those of ITU-T H.265.

Each slice's header lists its reference frames by their order count, so a listed frame that never came is lost.
Long-term references are not followed.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from epireel.schema.video.bitstream import (
    MOST_HEADER_BYTES,
    SITING_LEFT,
    SITING_UNSPECIFIED,
    Bits,
    nal_type,
    read_vui_siting,
    skip_hevc_profiles,
)

_LEADING, _KEYFRAMES, _IDR = range(6, 10), range(16, 22), (19, 20)
_SPS, _PPS = 33, 34
_BYTES_TO_REFERENCES = 64
_MOST_REFERENCES, _MOST_SETS = 16, 64

_ReferenceSet = list[tuple[int, bool]]
"""The frames to keep, in the standard's order: how far each is from this one, and whether this one uses it."""


class _Sequence(NamedTuple):
    """What a sequence parameter set says of the slices' headers."""

    chroma_format: int
    has_colour_planes: bool
    order_bits: int
    sets: list[_ReferenceSet]


class _Picture(NamedTuple):
    """What a picture parameter set says of them."""

    sequence_id: int
    has_output_flag: bool
    extra_bits: int


class ReferenceSets:
    """Finds references to frames that never came, given a stream's packets in decoding order."""

    def __init__(self) -> None:
        self._sequences: dict[int, _Sequence] = {}
        self._pictures: dict[int, _Picture] = {}
        self._kept: set[int] | None = None
        """The order counts of the frames that a decoder holds, or None until a keyframe."""
        self._anchor = 0
        """The order count from which the next one's high bits follow."""
        self._since_keyframe: int | None = None
        """How many frames have followed the last keyframe, while all are shown before it."""

    @property
    def leading(self) -> int:
        """For a leading frame, how far back its keyframe is. Its lost references do not affect the rest of the GOP."""
        return self._since_keyframe or 0

    def lost_before(self, units: Iterable[memoryview | bytes]) -> int:
        """The least number of frames that the packet of these units needs, and that are lost."""
        try:
            for unit in units:
                if unit[0] & 1 or unit[1] >> 3:  # of a further layer
                    continue
                if (kind := nal_type("hevc", unit)) < _LEADING.stop or kind in _KEYFRAMES:
                    return self._lost_before_slice(Bits(unit[2:_BYTES_TO_REFERENCES]), kind, unit[1] == 1)
                if kind == _SPS:
                    number, sequence = _read_sequence(bytes(unit[2:MOST_HEADER_BYTES]))
                    self._sequences[number] = sequence
                elif kind == _PPS:
                    bits = Bits(unit[2:_BYTES_TO_REFERENCES])
                    number, sequence_id = bits.golomb(), bits.golomb()
                    self._pictures[number] = _Picture(sequence_id, bool(bits.read(2) & 1), bits.read(3))
        except (EOFError, LookupError):  # the decoder reports a malformed header
            self._kept = None
        return 0

    def _lost_before_slice(self, bits: Bits, kind: int, is_base_layer: bool) -> int:
        if not bits.read(1):  # it does not begin a picture
            return 0
        order, references = self._read_slice(bits, kind)
        is_keyframe, is_leading = kind in _KEYFRAMES, kind in _LEADING
        if is_base_layer and not is_leading and (is_keyframe or kind % 2):
            self._anchor = order
        since = self._since_keyframe
        self._since_keyframe = 0 if is_keyframe else since + 1 if is_leading and since is not None else None
        if self._kept is None and not is_keyframe:
            return 0
        kept, used = self._kept or set(), {order + step for step, is_used in references if is_used}
        self._kept = {order, *used} | (kept & {order + step for step, _ in references})
        # A repeated count means that counting restarted, at an IDR frame that is lost.
        return 0 if is_keyframe else len(used - kept) or int(order in kept)

    def _read_slice(self, bits: Bits, kind: int) -> tuple[int, _ReferenceSet]:
        """7.3.6.1 and 8.3.1: its order count, and its set."""
        if kind in _IDR:
            return 0, []
        bits.read(int(kind in _KEYFRAMES))
        picture = self._pictures[bits.golomb()]
        sequence = self._sequences[picture.sequence_id]
        bits.read(picture.extra_bits)
        bits.golomb()  # its type
        bits.read(picture.has_output_flag + 2 * sequence.has_colour_planes)
        half = 1 << sequence.order_bits - 1
        order = self._anchor + half - (self._anchor + half - bits.read(sequence.order_bits)) % (2 * half)
        if bits.read(1):
            return order, sequence.sets[bits.read((len(sequence.sets) - 1).bit_length())]
        return order, _read_set(bits, sequence.sets, is_in_slice=True)


@lru_cache(16)
def _read_sequence(data: bytes) -> tuple[int, _Sequence]:
    return _parse_sequence(Bits(data))


def _parse_sequence(bits: Bits) -> tuple[int, _Sequence]:
    """7.3.2.2, up to the short-term reference sets. Gives its id too."""
    sub_layers = skip_hevc_profiles(bits)
    number, chroma_format = bits.golomb(), bits.golomb()
    has_planes = chroma_format == 3 and bool(bits.read(1))
    bits.skip_golombs(2)  # the size
    bits.skip_golombs(6 if bits.read(1) else 2)  # any cropping, and the bit depths
    order_bits = min(bits.golomb() + 4, 16)
    bits.skip_golombs(3 * (sub_layers + 1 if bits.read(1) else 1) + 6)  # the buffers, and the blocks' sizes
    if bits.read(1) and bits.read(1):
        _skip_scaling_lists(bits)
    if bits.read(3) & 1:  # it may have uncoded blocks
        bits.read(8)
        bits.skip_golombs(2)
        bits.read(1)
    sets: list[_ReferenceSet] = []
    for _ in range(min(bits.golomb(), _MOST_SETS)):
        sets.append(_read_set(bits, sets, is_in_slice=False))
    return number, _Sequence(chroma_format, has_planes, order_bits, sets)


def chroma_siting(unit: memoryview | bytes) -> int | None:
    """What FFmpeg takes from a sequence parameter set. None for another kind of unit. EOFError if it is malformed."""
    if nal_type("hevc", unit) != _SPS or unit[0] & 1 or unit[1] >> 3:
        return None
    _, sequence = _parse_sequence(bits := Bits(unit[2:MOST_HEADER_BYTES]))
    if sequence.chroma_format != 1:  # only 4:2:0 has one
        return SITING_UNSPECIFIED
    if bits.read(1):  # long-term references
        bits.read(bits.golomb() * (sequence.order_bits + 1))
    bits.read(2)
    stated = read_vui_siting(bits) if bits.read(1) else None
    return SITING_LEFT if stated is None else stated


def _skip_scaling_lists(bits: Bits) -> None:
    for lists, length in ((6, 16), (6, 64), (6, 65), (2, 65)):
        for _ in range(lists):
            bits.skip_golombs(length if bits.read(1) else 1)


def _read_set(bits: Bits, earlier: list[_ReferenceSet], is_in_slice: bool) -> _ReferenceSet:
    """7.3.7 and 7.4.8. It is either listed, or an earlier set moved by some frames."""
    references = []
    if earlier and bits.read(1):
        like = earlier[-1 - (bits.golomb() if is_in_slice else 0)]
        move = (-1 if bits.read(1) else 1) * (bits.golomb() + 1)
        for step in [*(step for step, _ in like), 0]:
            is_used = bool(bits.read(1))
            if (is_used or bits.read(1)) and step + move:
                references.append((step + move, is_used))
        return sorted(references, key=lambda each: (each[0] > 0, abs(each[0])))
    for sign, count in (-1, bits.golomb()), (1, bits.golomb()):
        step = 0
        for _ in range(min(count, _MOST_REFERENCES)):
            step += sign * (bits.golomb() + 1)
            references.append((step, bool(bits.read(1))))
    return references
