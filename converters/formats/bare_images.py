"""Whether an image file says anything that its decoded pixels do not."""

import struct

_PNG, _TIFF = b"\x89PNG\r\n\x1a\n", b"II*\0\x08\0\0\0"
# The bit depth and the colour type of 8-bit grey, 16-bit grey and 8-bit RGB.
_KEPT_WHOLE = (b"\x08\x00", b"\x10\x00", b"\x08\x02")
_TAG = struct.Struct("<H2xII")
_TAGS = 9
_WIDTH, _HEIGHT = 256, 257


def is_only_pixels(image: bytes) -> bool:
    return _is_bare_png(image) if image.startswith(_PNG) else image.startswith(_TIFF) and _is_bare_tiff(image)


def _is_bare_png(image: bytes) -> bool:
    start, kind = len(_PNG), b""
    while kind != b"IEND" and (kind := image[start + 4 : start + 8]) in (b"IHDR", b"IDAT", b"IEND"):
        start += 12 + int.from_bytes(image[start : start + 4])
    return image[24:26] in _KEPT_WHOLE and kind == b"IEND" and start == len(image)


def _is_bare_tiff(image: bytes) -> bool:
    """As Pillow writes depth: one directory, and then one strip of 16-bit grey without compression."""
    stop = len(_TIFF) + 2 + _TAGS * _TAG.size
    if image[len(_TIFF) : len(_TIFF) + 2] != _TAGS.to_bytes(2, "little") or image[stop : stop + 4] != bytes(4):
        return False
    tags = {tag: value for tag, count, value in _TAG.iter_unpack(image[len(_TIFF) + 2 : stop]) if count == 1}
    width, height, start = tags.pop(_WIDTH, 0), tags.pop(_HEIGHT, 0), stop + 4
    # Bits, compression, what 0 means; the strip's start, rows and bytes; the order of planes.
    usual = {258: 16, 259: 1, 262: 1, 273: start, 278: height, 279: 2 * width * height, 284: 1}
    return tags == usual and len(image) == start + 2 * width * height
