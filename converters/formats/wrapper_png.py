"""Whether a PNG says anything that its decoded pixels do not."""

_START = b"\x89PNG\r\n\x1a\n"
# The bit depth and the colour type of 8-bit grey, 16-bit grey and 8-bit RGB.
_KEPT_WHOLE = (b"\x08\x00", b"\x10\x00", b"\x08\x02")


def is_only_pixels(image: bytes) -> bool:
    if not image.startswith(_START) or image[24:26] not in _KEPT_WHOLE:
        return False
    start, kind = len(_START), b""
    while kind != b"IEND" and (kind := image[start + 4 : start + 8]) in (b"IHDR", b"IDAT", b"IEND"):
        start += 12 + int.from_bytes(image[start : start + 4])
    return kind == b"IEND" and start == len(image)
