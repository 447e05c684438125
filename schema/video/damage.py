"""How to learn of damage that a decoder would pass over in silence.

FFmpeg's log is not used: its handler and level belong to the whole process, and so to the program that imports us.
"""

import zlib

from epireel.schema.video.bitstream import has_picture_hash

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_FFV1_LEVEL_3 = b"\x4f\xb0"
"""The level is the first number in the range-coded extradata, so a higher one gives higher bytes."""
# FFV1's CRC starts at 0, or from level 4 on at a constant, and a sound slice brings it back there. As zlib counts them.
_FFV1_RESIDUES = (0xFFFFFFFF, 0xA1CEFD61)


def strict_options(codec: str, keyframe: memoryview) -> dict[str, str]:
    """Only where they find more, since they also make a flaw in a stream's side messages fatal."""
    finds_more = codec in ("mjpeg", "png") or (codec == "hevc" and has_picture_hash(keyframe))
    return {"err_detect": "crccheck+explode"} if finds_more else {}


def fails_own_checksum(codec: str, extradata: bytes, packet: memoryview) -> bool:
    """FFV1's decoder checks each slice, but only logs a mismatch, and shows the frame before in its place."""
    if codec != "ffv1" or extradata[:2] < _FFV1_LEVEL_3:
        return False
    if not _is_chain_of_slices(packet, 8):
        return not _is_chain_of_slices(packet, 3)  # which have no checksums
    # zlib's CRC is the same one with the bits in the other order. Each slice ends where it began, so one pass does.
    mirrored = bytes(packet).translate(_REVERSED_BITS)
    is_sound = any(zlib.crc32(mirrored, residue) == residue for residue in _FFV1_RESIDUES)
    return not is_sound and not _is_chain_of_slices(packet, 3)


def _is_chain_of_slices(packet: memoryview, footer: int) -> bool:
    """Each slice is followed by a footer that starts with its size."""
    end = len(packet)
    while end > footer and (size := int.from_bytes(packet[end - footer : end - footer + 3])):
        end -= footer + size
    return end == 0
