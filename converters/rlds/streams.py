"""The features that are pictures. JPEGs and PNGs are copied, and the rest is stored without loss."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import ImageFrames, PixelFrames, SourceError, StreamSpec, millimetres_in_unit
from epireel.converters.rlds.example import Blobs
from epireel.converters.rlds.features import Feature, Values

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG"
_PNG_FORMAT = slice(24, 26)
"""Where its header has the bits of a sample, and the kind of colour."""
_GREY_16, _RGBA_8, _WITH_ALPHA = b"\x10\x00", b"\x08\x06", (4, 6)
_DEPTH_NAME = re.compile(r"depth|distance", re.IGNORECASE)
_LEAST_SIDE = 16  # of a tensor that counts as a picture
_MOST_MILLIMETRES = 65535


@dataclass(frozen=True)
class Stream:
    spec: StreamSpec
    note: str | None = None
    """The rest of a sentence that starts with its name."""
    originals: pa.Array | None = None
    """Each step's bytes, if the stream does not have all that is in them."""
    scale: int | None = None
    """What its values were multiplied by, if they were rounded to millimetres."""


class _BrokenImageError(SourceError):
    """Its message names the record."""


def stream_of(feature: Feature, values: Values, where: str) -> Stream | None:
    """None if it is not pictures."""
    try:
        return _of_images(feature, values, where) if isinstance(values, list) else _of_tensors(feature, values)
    except _BrokenImageError:
        raise
    except SourceError as error:
        raise SourceError(f"{where}: {error}") from None


def _of_tensors(feature: Feature, values: Values) -> Stream | None:
    if not isinstance(values, np.ndarray) or values.ndim not in (3, 4) or min(values.shape[1:3]) < _LEAST_SIDE:
        return None
    if values.dtype == np.uint8 and values.shape[3:] == (3,):
        return Stream(StreamSpec(PixelFrames(feature.name, values.shape, values.__getitem__)))
    is_depth = values.dtype == np.uint16 or (values.dtype != bool and _DEPTH_NAME.search(feature.name))
    if values.shape[3:] not in ((), (1,)) or not is_depth:
        return None
    frames = values.reshape(values.shape[:3])
    if frames.dtype.kind != "f" and frames.min() >= 0 and frames.max() <= _MOST_MILLIMETRES:
        return _of_16_bits(feature, frames.shape, lambda row: frames[row].astype(np.uint16))
    originals = [frame.tobytes() for frame in frames]
    return _rounded(feature, frames.shape, frames.__getitem__, originals, f"{frames.dtype} values")


def _of_images(feature: Feature, images: Blobs, where: str) -> Stream | None:
    """The content decides, since some datasets declare their images as text."""
    first = next((bytes(image[:32]) for image in images if image[:3] == _JPEG or image[:4] == _PNG), None)
    if first is None:
        return None
    png = first[_PNG_FORMAT] if first.startswith(_PNG) else b""
    if png == _RGBA_8 and feature.dtype == "float32":
        return _of_float_images(feature, images, first, where)
    is_16_bit = png == _GREY_16
    if png[:1] == b"\x10" and not is_16_bit:
        return None
    frames = ImageFrames(feature.name, len(images), lambda row: bytes(images[row]), is_16_bit=is_16_bit)
    has_alpha = len(png) == 2 and png[1] in _WITH_ALPHA
    note = "is read without its alpha channel, which stays in the stored PNGs." if has_alpha else None
    return Stream(StreamSpec(frames, kind=_kind_of_16_bits(feature) if is_16_bit else None), note)


def _of_float_images(feature: Feature, images: Blobs, first: bytes, where: str) -> Stream:
    """PNGs in which each pixel is the four bytes of a float. `first` is the start of one."""
    import cv2

    def floats(row: int) -> NDArray[Any]:
        is_alike = images[row][: _PNG_FORMAT.stop] == first[: _PNG_FORMAT.stop]
        pixels = cv2.imdecode(np.frombuffer(images[row], np.uint8), cv2.IMREAD_UNCHANGED) if is_alike else None
        if pixels is None:
            raise _BrokenImageError(f"{where}: in step {row}, {feature.name} is broken or unlike the other images.")
        return np.asarray(pixels).take([2, 1, 0, 3], axis=2).view("<f4")[..., 0]

    shape = (len(images), int.from_bytes(first[20:24]), int.from_bytes(first[16:20]))
    return _rounded(feature, shape, floats, images, "PNGs, whose pixels are float32 values")


def _kind_of_16_bits(feature: Feature) -> str:
    return "depth" if _DEPTH_NAME.search(feature.name) else "grey16"


def _of_16_bits(feature: Feature, shape: tuple[int, ...], read: Callable[[int], NDArray[Any]]) -> Stream:
    return Stream(StreamSpec(PixelFrames(feature.name, shape, read), kind=_kind_of_16_bits(feature)))


def _rounded(
    feature: Feature, shape: tuple[int, ...], read: Callable[[int], NDArray[Any]], originals: list[Any], what: str
) -> Stream:
    """Depth that 16 bits cannot hold. No dataset states its unit: floats are metres, unless they are too large."""

    def millimetres(row: int) -> NDArray[np.uint16]:
        with np.errstate(invalid="ignore", over="ignore"):
            values = np.rint(read(row).astype(np.float64) * scale)
        return np.where((values >= 0) & (values <= _MOST_MILLIMETRES), values, 0).astype(np.uint16)

    spec = _of_16_bits(feature, shape, millimetres).spec  # it checks the size, before any is decoded
    scale = millimetres_in_unit(read, len(originals)) if feature.dtype.startswith("float") else 1
    unit = "metres" if scale > 1 else "millimetres"
    note = f"is taken as {unit}, and rounded to millimetres of 16 bits. A signal keeps the original {what}."
    return Stream(spec, note, pa.array(originals, pa.binary()), scale)
