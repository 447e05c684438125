"""What one message of a camera holds, and its pixels.

A store has 8-bit RGB and 16-bit grey. Where the picture that is shown lacks some of the message's bits, as with float
depth or YUV, `bit_planes` has all of them.
"""

import re
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import limits
from epireel.converters.ros.decoders import Decoder

Array = NDArray[Any]

RAW_TYPES = {"sensor_msgs/msg/Image", "foxglove_msgs/msg/RawImage", "foxglove.RawImage"}
PICTURE_TYPES = RAW_TYPES | {
    *("sensor_msgs/msg/CompressedImage", "foxglove_msgs/msg/CompressedImage", "foxglove.CompressedImage"),
    *("foxglove_msgs/msg/CompressedVideo", "foxglove.CompressedVideo", "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"),
}
_PNG_START, _PNG_END, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82", b"\xff\xd8"
_DEPTH_HEADER = struct.Struct("<4xff")
_SIZE = struct.Struct("<II")
_ALIASES = {"8uc1": "mono8", "8uc3": "bgr8", "8uc4": "bgra8", "16uc3": "bgr16", "16uc4": "bgra16"}
_ALIASES |= {"yuv422": "uyvy", "yuv422_yuy2": "yuyv", "yuy2": "yuyv"}
_BAYER = [f"bayer_{pattern}" for pattern in ("rggb", "bggr", "gbrg", "grbg")]
_CHANNELS = {"mono": 1, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4} | dict.fromkeys(_BAYER, 1)
_LAYOUTS = {f"{name}{8 * size}": (f"u{size}", channels) for name, channels in _CHANNELS.items() for size in (1, 2)}
_LAYOUTS |= {"16uc1": ("u2", 1), "32fc1": ("f4", 1), "64fc1": ("f8", 1)}
_LAYOUTS |= {"uyvy": ("u1", 2), "yuyv": ("u1", 2), "nv12": ("u1", 1), "nv21": ("u1", 1)}
"""For each encoding, the type of a sample and the number of channels."""
_YUV = ("uyvy", "yuyv", "nv12", "nv21")


class Form(NamedTuple):
    """The frames of a stream all have one."""

    packing: str
    """Pixels come as "raw", "png16", "depth_png" or "rvl". "image", "h264" and "hevc" are copied. Or "unknown"."""
    encoding: str = ""
    """That of the pixels. For an image, the order of its channels."""
    height: int = 0
    width: int = 0

    @property
    def is_16_bit_grey(self) -> bool:
        return self.encoding in ("mono16", "16uc1", "32fc1", "64fc1")


def form_of(is_raw: bool, decoder: Decoder, message: Any) -> Form | None:
    """None for a picture that is empty or broken."""
    data = decoder.data_of(message)
    if not len(data):
        return None
    form = _raw_form(decoder, message, len(data)) if is_raw else _compressed_form(decoder, message, data)
    return form if form and max(form.height, form.width) <= limits.PICTURE_SIDE else None


def _raw_form(decoder: Decoder, message: Any, size: int) -> Form | None:
    name = str(decoder.get(message, "encoding"))
    if (encoding := _ALIASES.get(name.lower(), name.lower())) not in _LAYOUTS:
        return Form("unknown", name)
    form = Form("raw", encoding, int(decoder.get(message, "height") or 0), int(decoder.get(message, "width") or 0))
    is_odd = encoding in _YUV and (form.width % 2 or (encoding.startswith("nv") and form.height % 2))
    is_too_small = min(form.height, form.width) < (2 if encoding.startswith("bayer") else 1)
    return None if is_odd or is_too_small or not _step(form, decoder.get(message, "step"), size) else form


def rows_of(form: Form) -> int:
    return form.height * 3 // 2 if form.encoding.startswith("nv") else form.height


def _step(form: Form, stated: Any, size: int) -> int:
    """The bytes from row to row, or 0 if the data do not fit. Many publishers leave `step` unset, or count pixels."""
    kind, channels = _LAYOUTS[form.encoding]
    rows, used, step = rows_of(form), form.width * channels * int(kind[1]), int(stated or 0)
    if size == rows * used:
        return used
    return step if step >= used and (rows - 1) * step + used <= size < (rows + 1) * step else 0


def _compressed_form(decoder: Decoder, message: Any, data: memoryview) -> Form | None:
    stated = str(decoder.get(message, "format") or decoder.get(message, "encoding") or "")
    text, start = stated.lower(), bytes(data[:40])
    encoding = text.partition(";")[0].strip()
    if "compresseddepth" in text:
        body = data[0 if start.startswith(_PNG_START) else _DEPTH_HEADER.size :]
        depth = "32fc1" if encoding == "32fc1" else "16uc1"
        if "rvl" in text:
            width, height = _SIZE.unpack_from(body) if len(body) > _SIZE.size else (0, 0)
            return Form("rvl", depth, height, width) if height and width else None
        return _png16_form("depth_png", depth, body) if len(body) < len(data) or depth == "16uc1" else None
    if start.startswith(_PNG_START) and start[24:25] == b"\x10":
        if start[25:26] != b"\0":
            return Form("unknown", "PNG with 16-bit colour")
        return _png16_form("png16", "16uc1" if encoding == "16uc1" else "mono16", data)
    if start.startswith((_PNG_START, _JPEG_START)):
        # OpenCV's encoder takes BGR. What it was given is named last, or by old publishers only first.
        given = re.fullmatch(r"(\w*);.*compressed *(\w*) *", text)
        return Form("image", "bgr" if given and (given[2] or given[1]).startswith("rgb") else "rgb")
    if found := re.search(r"(h\.?|x)264|avc|((h\.?|x)265|hevc)", text):
        return Form("hevc" if found[2] else "h264")
    return None if re.search("jpe?g|png", text) else Form("unknown", stated)


def _png16_form(packing: str, encoding: str, png: memoryview) -> Form | None:
    if png[:8] != _PNG_START or bytes(png[24:26]) != b"\x10\0" or _PNG_END not in bytes(png[-64:]):
        return None
    height, width = int.from_bytes(png[20:24]), int.from_bytes(png[16:20])
    return Form(packing, encoding, height, width) if height and width else None


def image_of(data: memoryview) -> bytes:
    """A JPEG or PNG file. USB cameras send the rest of their buffer after it."""
    image = bytes(data)
    ending = _PNG_END if image.startswith(_PNG_START) else b"\xff\xd9"
    return image[: end + len(ending)] if (end := image.rfind(ending)) > 0 else image


def samples_of(form: Form, decoder: Decoder, message: Any) -> Array:
    """The message's own values, as (rows, width, channels). Raises ValueError if they do not decode."""
    import cv2

    data = decoder.data_of(message)
    if form.packing == "raw":
        kind, channels = _LAYOUTS[form.encoding]
        dtype = np.dtype((">" if decoder.get(message, "is_bigendian") else "<") + kind)
        strides = (_step(form, decoder.get(message, "step"), len(data)), channels * dtype.itemsize, dtype.itemsize)
        return np.ndarray((rows_of(form), form.width, channels), dtype, data, strides=strides).astype(kind, copy=False)
    body = data[0 if data[:8] == _PNG_START else _DEPTH_HEADER.size :]
    if form.packing == "rvl":
        codes = decode_rvl(body[_SIZE.size :], form.height * form.width).reshape(form.height, form.width)
    elif (codes := cv2.imdecode(np.frombuffer(body, np.uint8), cv2.IMREAD_UNCHANGED)) is None or codes.ndim != 2:
        raise ValueError("its PNG does not decode")
    if form.encoding != "32fc1":
        return codes[..., None]
    scale, offset = np.array(_DEPTH_HEADER.unpack_from(data), np.float32)
    with np.errstate(all="ignore"):  # the codes are quantised inverses, and 0 means no reading
        return np.where(codes > 0, scale / (codes.astype(np.float32) - offset), np.float32("nan"))[..., None]


def picture_of(encoding: str, samples: Array) -> Array:
    """RGB, or uint16. Float depth becomes millimetres, with 0 where it has no reading or is too far for 16 bits."""
    import cv2

    if samples.dtype.kind == "f":
        with np.errstate(all="ignore"):
            depth = np.rint(samples[..., 0].astype(np.float64) * 1000)
            return np.where((depth > 0) & (depth < 1 << 16), depth, 0).astype(np.uint16)
    if encoding in ("mono16", "16uc1"):
        return samples[..., 0]
    samples = (samples >> 8).astype(np.uint8) if samples.itemsize == 2 else samples
    if encoding.startswith("bayer"):
        # Each pixel keeps its own sample, so the mosaic can be had back. Without a margin, those at the edge would not.
        mosaic = np.pad(samples[..., 0], 2, "reflect")
        return np.asarray(cv2.cvtColor(mosaic, getattr(cv2, f"COLOR_Bayer{encoding[6:10].upper()}2RGB")))[2:-2, 2:-2]
    if encoding in ("rgb8", "rgb16"):
        return samples
    source = "GRAY" if encoding == "mono8" else encoding.rstrip("168").upper()
    code = f"COLOR_YUV2RGB_{encoding.upper()}" if encoding in _YUV else f"COLOR_{source}2RGB"
    return np.asarray(cv2.cvtColor(samples, getattr(cv2, code)))


def has_alpha(form: Form, decoder: Decoder, message: Any) -> bool:
    return (
        form.encoding in ("rgba8", "bgra8")
        and form.packing == "raw"
        and (bool(samples_of(form, decoder, message)[..., 3].min() < 255))
    )


def plane_count(encoding: str, with_alpha: bool) -> int:
    """The number of its `bit_planes`, or 0 if the picture has all of its bits."""
    kind, channels = _LAYOUTS[encoding]
    is_whole = encoding in ("mono16", "16uc1") or (kind == "u1" and encoding not in _YUV and not with_alpha)
    return 0 if is_whole else max(int(kind[1]) * channels // 2, 1)


def bit_planes(samples: Array) -> Array:
    """Each pixel's little-endian bytes in pairs, as (rows, width, planes) of uint16. A single byte is widened."""
    if samples.itemsize * samples.shape[2] == 1:
        return samples.astype(np.uint16)
    return np.ascontiguousarray(samples).view(np.uint16)


def decode_rvl(data: memoryview, count: int) -> Array:
    """Runs of zeros take turns with runs of differences. A number is a chain of nibbles, each with 3 bits of it."""
    words = np.frombuffer(data[: min(len(data), 4 * count + 64) // 4 * 4], "<u4").astype(">u4").view(np.uint8)
    nibbles = np.stack([words >> 4, words & 15], axis=1).ravel()
    ends = np.flatnonzero(nibbles < 8)
    lengths = np.diff(ends, prepend=-1)
    if not len(ends) or lengths.max() > 10:
        raise ValueError("its RVL data are malformed")
    numbers = nibbles[ends].astype(np.int32)
    for back in range(1, lengths.max()):  # the last nibble has the highest bits
        longer = np.flatnonzero(lengths > back)
        numbers[longer] = numbers[longer] << 3 | nibbles[ends[longer] - back] & 7
    runs, at, done = [], 0, 0
    while done < count and at + 2 <= len(numbers):
        runs.append((zeros := numbers.item(at), filled := numbers.item(at + 1)))
        at, done = at + 2 + filled, done + zeros + filled
    if done != count or at > len(numbers):
        raise ValueError("its RVL data do not fill the picture")
    sizes, is_value = np.array(runs), np.tile([False, True], len(runs))
    is_filled = np.repeat(is_value, sizes.ravel())
    sizes[:, 0] = 2
    steps, depth = numbers[:at][np.repeat(is_value, sizes.ravel())], np.zeros(count, np.uint16)
    depth[is_filled] = np.cumsum((steps >> 1) ^ -(steps & 1)).astype(np.uint16)
    return depth
