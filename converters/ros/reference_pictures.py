"""The reference reading of a picture topic. It reads the bag again for each stream, so it holds only a few pictures."""

import base64
import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import PlainStream, PlainVideo, closest

_Values = dict[str, Any]
_PNG = b"\x89PNG"
_OPENCV_NAMES = {
    "8uc1": "mono8",
    "8uc3": "bgr8",
    "8uc4": "bgra8",
    "16uc1": "mono16",
    "16uc3": "bgr16",
    "16uc4": "bgra16",
}
# OpenCV names a mosaic after the second and third pixels of its second row.
_BAYER = {
    "rggb": cv2.COLOR_BayerBG2RGB,
    "bggr": cv2.COLOR_BayerRG2RGB,
    "gbrg": cv2.COLOR_BayerGR2RGB,
    "grbg": cv2.COLOR_BayerGB2RGB,
}
_YUV = dict.fromkeys(("yuv422", "uyvy"), cv2.COLOR_YUV2RGB_UYVY)
_YUV |= dict.fromkeys(("yuv422_yuy2", "yuyv", "yuy2"), cv2.COLOR_YUV2RGB_YUY2)
_YUV |= {"nv12": cv2.COLOR_YUV2RGB_NV12, "nv21": cv2.COLOR_YUV2RGB_NV21}
_AS_CODED = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION


class PlainCamera:
    """Messages are numbered in the order in which `messages` gives them."""

    def __init__(self, messages: Callable[[], Iterator[_Values]]) -> None:
        self._messages = messages
        self._codec, self._planes = "", Counter[Any]()
        self._shapes: list[Any] = []
        """For each message, what tells its picture from one of another kind or size, or None if it has none."""
        self._units: list[list[bytes]] = []
        self._logged: list[int] = []

    def look_at(self, values: _Values, logged: int) -> None:
        data, text = _data(values), _format(values)
        is_video = "step" not in values and not data.startswith((_PNG, b"\xff\xd8"))
        codec = "hevc" if re.search("hevc|265", text) else "h264" if re.search("avc|264", text) else ""
        self._codec = self._codec or (codec if is_video else "")
        self._logged.append(logged)
        self._units.append([unit[:3] for unit in data.split(b"\0\0\1")[1:] if len(unit) > 2] if is_video else [])
        try:
            picture, planes = (None, []) if codec and is_video else _decode(values)
        except (ValueError, KeyError, StopIteration, struct.error, cv2.error):
            picture, planes = None, []
        shape = (
            None
            if picture is None
            else (
                picture.shape,
                values.get("encoding"),
                data[:2] if "step" not in values and "depth" not in text else b"",
            )
        )
        self._shapes.append(shape)
        self._planes[shape] = max(self._planes[shape], len(planes))

    def sent(self, order: list[int]) -> list[tuple[int, bool]]:
        """Of the messages in this order, those that stand for a picture, and whether that can be had."""
        if self._codec:
            found = self._video()[0]
            return [(number, found[number]) for number in order if number in found]
        usual = self._usual()
        return [(number, self._shapes[number] == usual) for number in order]

    def frame_messages(self, sent: list[tuple[int, bool]]) -> list[int]:
        return [number for number, is_good in sent if is_good or not self._codec]

    def frames_shown(self, sent: list[tuple[int, bool]]) -> list[int]:
        good = [place for place, (_, is_good) in enumerate(sent) if is_good]
        if self._codec:
            return [max(int(np.searchsorted(good, place, "right")) - 1, 0) for place in range(len(sent))]
        return [good[closest(good, place)] for place in range(len(sent))]

    def streams(self, frames: list[int], rows: list[int]) -> dict[str, PlainStream]:
        """By what follows the camera's name."""
        if self._codec:
            pieces = self._video()[1]
            return {
                "": PlainStream(lambda: PlainVideo.bare_frames(self._codec, map(_data, self._in_order(pieces))), rows)
            }
        usual = self._usual()

        def pictures(plane: int | None) -> Iterator[NDArray[Any] | None]:
            for number, values in zip(frames, self._in_order(frames), strict=True):
                if self._shapes[number] != usual:
                    yield None
                else:
                    yield _decode(values)[0] if plane is None else _decode(values, always=True)[1][plane]

        def encoded() -> Iterator[bytes]:
            for values, shape in zip(self._messages(), self._shapes, strict=True):
                if shape == usual and "step" not in values and (data := _data(values)).startswith((_PNG, b"\xff\xd8")):
                    yield data.rstrip(b"\0")

        planes = {f"_bits{n}": PlainStream(partial(pictures, n), rows, tuple) for n in range(self._planes[usual])}
        return {"": PlainStream(partial(pictures, None), rows, encoded)} | planes

    def _usual(self) -> Any:
        return Counter(filter(None, self._shapes)).most_common(1)[0][0]

    def _in_order(self, numbers: list[int]) -> Iterator[_Values]:
        messages, held, wanted = enumerate(self._messages()), dict[int, _Values](), set(numbers)
        for number in numbers:
            while number not in held:
                held.update(each for each in [next(messages)] if each[0] in wanted)
            yield held.pop(number)

    def _video(self) -> tuple[dict[int, bool], list[int]]:
        """For each message that begins a frame, whether it decodes. And the messages that the decoder gets."""
        is_h264, found, pieces, seen = self._codec == "h264", {}, [], set[int]()
        keyframes, is_kept = 0, False
        for number in sorted(range(len(self._logged)), key=self._logged.__getitem__):
            kinds = [unit[0] % 32 if is_h264 else unit[0] // 2 % 64 for unit in self._units[number]]
            slices = [
                (k, unit)
                for k, unit in zip(kinds, self._units[number], strict=True)
                if (0 < k < 6 if is_h264 else k < 32)
            ]
            if not slices:
                seen.update(kinds)
            elif slices[0][1][1 if is_h264 else 2] >= 128:
                recovers = any(unit[:2] == b"\6\6" for unit in self._units[number])
                is_key = (slices[0][0] == 5 or recovers) if is_h264 else 16 <= slices[0][0] <= 21
                keyframes += is_key and (keyframes > 0 or ({7, 8} if is_h264 else {32, 33, 34}) <= seen | set(kinds))
                found[number] = is_kept = keyframes > 0 and (is_h264 or keyframes > 1 or slices[0][0] not in (8, 9))
            pieces += [number] if is_kept or not slices else []
        return found, pieces


def _data(values: _Values) -> bytes:
    data = values.get("data")
    return b"" if data is None else base64.b64decode(data) if isinstance(data, str) else bytes(data)


def _format(values: _Values) -> str:
    return str(values.get("format") or values.get("encoding") or "").lower()


def _decode(values: _Values, always: bool = False) -> tuple[NDArray[Any] | None, list[NDArray[Any]]]:
    """The picture, and the planes of the message's bits if the picture lacks some, or `always`."""
    data, text = _data(values), _format(values)
    if "format" not in values:
        return _raw(values, data, _OPENCV_NAMES.get(text, text), always)
    if "compresseddepth" in text:
        body = data if data.startswith(_PNG) else data[12:]
        codes = _rvl(body) if "rvl" in text else cv2.imdecode(np.frombuffer(body, np.uint8), cv2.IMREAD_UNCHANGED)
        if codes is None or not text.startswith("32fc1"):
            return codes, []
        a, b = np.frombuffer(data[4:12], "<f4")
        with np.errstate(all="ignore"):
            metres = a / (codes.astype("<f4") - b)
        metres[codes == 0] = np.nan
        return _millimetres(metres), _planes(metres)
    if data.startswith(_PNG) and data[24:26] == b"\x10\0":
        return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED), []
    is_whole = b"IEND" in data if data.startswith(_PNG) else b"\xff\xd9" in data
    if not is_whole or (bgr := cv2.imdecode(np.frombuffer(data, np.uint8), _AS_CODED)) is None:
        return None, []
    before, mark, after = text.partition("compressed")
    was_given_rgb = mark and ";" in before and (after.strip() or before).startswith("rgb")
    return bgr if was_given_rgb else bgr[..., ::-1], []


def _raw(values: _Values, data: bytes, encoding: str, always: bool) -> tuple[NDArray[Any], list[NDArray[Any]]]:
    height, width, name = values["height"], values["width"], re.sub(r"\d+$", "", encoding)
    if encoding in _YUV:
        dtype, channels = np.dtype("u1"), 1 if name == "nv" else 2
    elif name in ("32fc", "64fc"):
        dtype, channels = np.dtype(f"float{name[:2]}"), 1
    else:
        dtype, channels = (
            np.dtype("u2" if encoding.endswith("16") else "u1"),
            len(name) if name[0] in "rb" and "_" not in name else 1,
        )
    count, used = height * 3 // 2 if name == "nv" else height, width * channels * dtype.itemsize
    step = used if len(data) == count * used else values.get("step", 0)
    if not data or step < used or len(data) >= (count + 1) * step:
        raise ValueError("the data do not fit the size")
    tight = b"".join(data[row * step : row * step + used] for row in range(count))
    samples = np.frombuffer(tight, dtype).reshape(count, width, channels)
    samples = samples.byteswap() if values.get("is_bigendian") else samples
    if dtype.kind == "f":
        return _millimetres(samples[..., 0]), _planes(samples)
    if encoding == "mono16":
        return samples[..., 0], []
    bytewise = (samples // 256).astype(np.uint8) if dtype.itemsize == 2 else samples
    if encoding in _YUV:
        picture = cv2.cvtColor(bytewise, _YUV[encoding])
    elif name.startswith("bayer"):
        framed = cv2.copyMakeBorder(bytewise, 2, 2, 2, 2, cv2.BORDER_REFLECT_101)
        picture = cv2.cvtColor(framed, _BAYER[name[6:]])[2:-2, 2:-2]
    else:
        picture = bytewise[..., [0, 0, 0] if name == "mono" else [name.index(colour) for colour in "rgb"]]
    lacks_bits = encoding in _YUV or dtype.itemsize == 2 or (channels == 4 and (samples[..., 3] != 255).any())
    return picture, _planes(samples) if lacks_bits or always else []


def _millimetres(metres: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        rounded = np.nan_to_num(np.round(metres.astype(float) * 1000), nan=0, posinf=0, neginf=0)
    rounded[(rounded < 0) | (rounded > 65535)] = 0
    return np.asarray(rounded, np.uint16)


def _planes(samples: NDArray[Any]) -> list[NDArray[Any]]:
    each = np.frombuffer(samples.tobytes(), np.uint8).reshape(*samples.shape[:2], -1).astype(np.uint16)
    if each.shape[2] == 1:
        return [each[..., 0]]
    return [each[..., low] + 256 * each[..., low + 1] for low in range(0, each.shape[2], 2)]


def _rvl(body: bytes) -> NDArray[Any]:
    width, height = struct.unpack_from("<II", body)
    words = struct.unpack_from(f"<{len(body) // 4 - 2}I", body, 8)
    nibbles = (word >> shift & 15 for word in words for shift in range(28, -1, -4))

    def number() -> int:
        value, shift = 0, 0
        while (nibble := next(nibbles)) & 8:
            value, shift = value | (nibble & 7) << shift, shift + 3
        return int(value | nibble << shift)

    pixels, last = list[int](), 0
    while len(pixels) < width * height:
        pixels += [0] * min(number(), width * height + 1)
        for _ in range(number()):
            coded = number()
            pixels.append(last := (last + (-(coded + 1) // 2 if coded % 2 else coded // 2)) % 65536)
    return np.array(pixels, np.uint16).reshape(height, width)
