"""Checks and readers for the kinds of file that several sources have."""

from pathlib import Path
from typing import Any

import numpy as np

from ...schema import jsontext, limits
from ...schema.errors import SourceError
from ...schema.spans import Array
from .paths import SourcePath

_LFS_POINTER = b"version https://git-lfs"


def require_content(head: bytes, where: object) -> None:
    if not head:
        raise SourceError(f"{where} is empty. Copy it again.")
    if head.startswith(_LFS_POINTER):
        raise SourceError(f"{where} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def require_file(path: Path) -> None:
    if not path.is_file():
        raise SourceError(f"{path} is missing, or not a regular file.")
    with path.open("rb") as file:
        require_content(file.read(len(_LFS_POINTER)), path)


def require_rows(count: int, where: object) -> None:
    if count == 0:
        raise SourceError(f"{where} holds no frames.")
    if count > limits.ROWS:
        raise SourceError(f"{where} has {count:,} rows, over the limit of {limits.ROWS:,}.")


def require_picture_size(height: int, width: int, where: object) -> None:
    if not 0 < min(height, width) <= max(height, width) <= limits.PICTURE_SIDE:
        raise SourceError(f"{where} has {height}x{width} pictures. The limit is {limits.PICTURE_SIDE} pixels a side.")


def read_json_objects(place: SourcePath) -> list[dict[str, Any]] | None:
    """The objects of a JSON Lines file, or of a JSON list. None if there is no such file."""
    data = place.read()
    if data is None:
        return None
    require_content(data, place)
    try:
        values = jsontext.load_edited(data)
    except ValueError as error:
        raise SourceError(f"{place} is not valid JSON: {error}.") from None
    objects = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if not all(isinstance(value, dict) for value in objects):
        raise SourceError(f"{place} must hold JSON objects, and holds something else.")
    return objects


def read_json_object(place: SourcePath) -> dict[str, Any] | None:
    objects = read_json_objects(place)
    if objects is not None and len(objects) != 1:
        raise SourceError(f"{place} must hold one JSON object, and holds {len(objects)}.")
    return objects[0] if objects else None


def seconds_to_ns(seconds: Array, where: object) -> Array:
    """Converted once, by truncating the float64 product, and refused if they cannot be seconds."""
    if seconds.ndim != 1 or seconds.dtype.kind not in "fiu":
        raise SourceError(f"{where} must hold one time for each frame, not {seconds.dtype} of shape {seconds.shape}.")
    values = seconds.astype(np.float64)
    if not np.isfinite(values).all():
        raise SourceError(f"{where} has a time that is not a number, at frame {np.argmin(np.isfinite(values))}.")
    period = float(np.median(np.abs(np.diff(values)))) if len(values) > 1 else 1.0
    if np.abs(values).max(initial=0) > 9e9 or not 1e-4 <= period <= 5:
        raise SourceError(
            f"{where} does not hold seconds, or not precisely enough: its {seconds.dtype} times start at "
            f"{values[0]:.6g} and lie {period:.6g} apart. Save them as float64 seconds."
        )
    return (values * 1e9).astype(np.int64)


def first_out_of_order(times_ns: Array) -> int | None:
    backward = np.flatnonzero(np.diff(times_ns) < 0)
    return int(backward[0]) + 1 if len(backward) else None


def times_from_rate(count: int, fps: float, start_ns: int = 0) -> Array:
    return np.asarray(start_ns + np.round(np.arange(count) * 1e9 / fps).astype(np.int64))


def measured_fps(times_ns: Array, nominal: float) -> float:
    duration = int(times_ns.max() - times_ns.min())
    return (len(times_ns) - 1) * 1e9 / duration if duration else nominal
