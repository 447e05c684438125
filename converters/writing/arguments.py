"""Checks of what a user gives from memory, which `epireel.writer` and `epireel.recorder` share."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.common.text import normal_name
from epireel.converters.formats.paths import require_picture_size
from epireel.converters.formats.pictures import JPEG_END, JPEG_START, PNG_START, jpeg_size, png_size
from epireel.schema import limits
from epireel.schema.errors import SourceError, UsageError
from epireel.schema.record import Vector
from epireel.schema.spans import Array


def checked_id(given: Any) -> str:
    if not isinstance(given, str) or len(parts := given.split("/")) < 2 or not all(map(str.strip, parts)):
        raise UsageError(f'An id is "source/name", such as "lab/run_007", not {given!r}.')
    return normal_name(given)


def require_mappings(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and not (hasattr(value, "items") and all(isinstance(key, str) for key in value)):
            raise UsageError(f"{name} must be a mapping from names.")


def checked_names(part: str, names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{part}_names must be a list of names, not {names!r}.")
    return list(names)


def named_vector(source: str, part: str, given: Sequence[str] | None) -> Vector | None:
    """Episodes of a source are pooled only where they name the same values. The draft adds the robot."""
    if (names := checked_names(part, given)) is None:
        return None
    digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:6]
    return Vector(f"{source}/{part}-{len(names)}-{digest}", names)


def require_small(value: Any, depth: int = 1, room: int = limits.JSON_BYTES) -> int:
    """Metadata goes into the record, as JSON. Returns the room that is left, at a byte or two for each value."""
    if depth > limits.JSON_DEPTH:
        raise UsageError(f"metadata nests deeper than the limit of {limits.JSON_DEPTH} levels.")
    room -= len(value) if isinstance(value, str | bytes) else 2 * (value.size if isinstance(value, np.ndarray) else 1)
    if room < 0:
        raise UsageError(f"metadata is over the limit of {limits.JSON_BYTES >> 20} MiB for JSON.")
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        room = require_small(item, depth + 1, room)
    return room


def precise_columns(columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> list[str]:
    return [name for name, values in columns.items() if _is_float64(values.type)]


def _is_float64(kind: pa.DataType) -> bool:
    return _is_float64(kind.value_type) if hasattr(kind, "value_type") else bool(kind == pa.float64())


def checked_frame(name: str, number: int, picture: Any, form: str | None) -> tuple[Array | bytes, str]:
    """A frame as pixels or as an image's bytes, and its form in words. `form` is that of the stream's first frame.

    A later image whose header cannot be read passes, since one glitch of a camera should cost only its row.
    """
    frame = _pixels_or_image(picture)
    if isinstance(frame, bytes):
        if len(frame) > limits.JPEG_BYTES:
            raise SourceError(f"Frame {number} of {name} is over the limit of {limits.JPEG_BYTES >> 20} MiB.")
        codec, size = _image_header(frame)
        if form and form.startswith("a ") and not all(size):
            return frame, form
        is_picture = all(size)
        found = f"a {codec} of {size[0]}x{size[1]}" if is_picture else "bytes that are no JPEG or 8-bit PNG"
    else:
        is_picture = (frame.dtype.str, frame.ndim, frame.shape[2:]) in (("|u1", 3, (3,)), ("<u2", 2, ()))
        is_picture, size = is_picture and frame.size > 0, frame.shape[:2]
        found = "None" if picture is None else f"{frame.dtype} {frame.shape}"
    if not is_picture or found != (form or found):
        wanted = form or "uint8 RGB of (H, W, 3), uint16 depth of (H, W), or the bytes of a JPEG or PNG"
        raise SourceError(f"Frame {number} of {name} is {found}, and must be {wanted}.")
    require_picture_size(size[0], size[1], name)
    return frame, found


def _pixels_or_image(picture: Any) -> Array | bytes:
    if isinstance(picture, bytes | bytearray):
        image = bytes(picture)
    else:
        try:
            pixels = np.asarray(picture)
        except (TypeError, ValueError):  # ragged lists, or a tensor on a GPU
            return np.empty((), object)
        # OpenCV gives a JPEG as one row or one column of bytes.
        if pixels.dtype != np.uint8 or pixels.ndim not in (1, 2) or pixels.size not in pixels.shape:
            return pixels
        image = pixels.tobytes()
    # A USB camera hands over its whole buffer, which goes on after the image.
    end = image.rfind(JPEG_END) if image.startswith(JPEG_START) else -1
    return image[: end + len(JPEG_END)] if end > 0 else image


def _image_header(image: bytes) -> tuple[str, tuple[int, ...]]:
    """Its codec, and its height and width. Those are 0 if they cannot be read."""
    if image.startswith(PNG_START) and image[24:25] <= b"\x08":
        return "PNG", png_size(image)
    return "JPEG", jpeg_size(image) if image.startswith(JPEG_START) else (0, 0)
