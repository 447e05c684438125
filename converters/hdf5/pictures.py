"""Which datasets hold pictures, and their streams. No more than one block of a dataset's rows is in memory."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import (
    ImageFrames,
    PixelFrames,
    SourceError,
    StreamSpec,
    hdf5,
    limits,
    millimetres_in_unit,
    slug,
)

Form = Literal["encoded", "colour", "planes", "grey", "16-bit", "float depth"]
Reader = Callable[[int], NDArray[Any]]

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_GREY_16 = b"\x10\x00"
"""A PNG's bit depth and colour type."""
_SHORTEST_IMAGE, _SHORTEST_SIDE, _SNIFFED_ROWS = 64, 16, 8
_DEPTH = re.compile(r"depth|distance_to", re.IGNORECASE)
_GENERAL_FOLDERS = re.compile(r"obs|observations?|images?|rgb_images|cameras?|data", re.IGNORECASE)
_DEPTH_FOLDERS = re.compile(r"(images?_)?depths?(_images?)?", re.IGNORECASE)
_RESERVED = ("episode", "frame_index", "timestamp_ns", "state", "state_valid", "action", "action_valid", "bad")


def form_of(path: str, dataset: Any, where: str) -> Form | None:
    """How it holds a picture for each row, or None if it does not."""
    if not dataset.shape or not dataset.size:
        return None
    sides, kind = dataset.shape[1:], (dataset.dtype.kind, dataset.dtype.itemsize)
    if len(sides) == 3 and kind == ("u", 1):
        if sides[2] in (3, 4):
            return "colour"
        if sides[0] == 3 and min(sides[1:]) >= _SHORTEST_SIDE:
            return "planes"
    if len(sides) >= 2 and sides[2:] in ((), (1,)) and min(sides[:2]) >= _SHORTEST_SIDE:
        forms: dict[tuple[str, int], Form] = {("u", 1): "grey", ("u", 2): "16-bit"}
        return "float depth" if kind[0] == "f" and _DEPTH.search(path) else forms.get(kind)
    return "encoded" if _first_image(dataset, where) else None


def may_hold_images(dataset: Any) -> bool:
    """Whether each row is a run of bytes: padded with zeros, a string of fixed length, or of its own length."""
    import h5py

    if dataset.ndim == 1 and dataset.dtype.kind in "SV" and not dataset.dtype.names:
        return bool(_SHORTEST_IMAGE <= dataset.dtype.itemsize <= limits.JPEG_BYTES)
    if dataset.ndim == 2 and dataset.dtype == np.uint8:
        return bool(_SHORTEST_IMAGE <= dataset.shape[1] <= limits.JPEG_BYTES)
    return bool(dataset.ndim == 1 and h5py.check_vlen_dtype(dataset.dtype) == np.uint8)


def _first_image(dataset: Any, where: str) -> bytes | None:
    """A JPEG or a PNG in one of a few rows, since some may be lost."""
    if not may_hold_images(dataset):
        return None
    rows = sorted({(len(dataset) - 1) * step // _SNIFFED_ROWS for step in range(_SNIFFED_ROWS + 1)})
    images = (np.asarray(hdf5.read(dataset, where, slice(row, row + 1))[0]).tobytes() for row in rows)
    return next((image for image in images if image.startswith((_JPEG, _PNG))), None)


def stream_names(paths: Iterable[str]) -> dict[str, str]:
    """For each path, the camera's own name where that tells it from the others."""
    short = {}
    for path in paths:
        *folders, last = path.split("/")
        is_depth = any(map(_DEPTH_FOLDERS.fullmatch, folders)) and not _DEPTH.search(last)
        own = [name for name in folders if not _GENERAL_FOLDERS.fullmatch(name) and not _DEPTH_FOLDERS.fullmatch(name)]
        short[path] = slug("_".join([*own, last, *(["depth"] if is_depth else [])]))
    names = list(short.values())
    return unique_names({path: name if names.count(name) == 1 else slug(path) for path, name in short.items()})


def unique_names(wanted: dict[str, str]) -> dict[str, str]:
    """With `raw_` in front of a name that is taken, or that the store reserves."""
    names: dict[str, str] = {}
    taken = {*_RESERVED, "bad_reasons", "source_rows"}
    for path, name in wanted.items():
        while name in taken:
            name = f"raw_{name}"
        taken.add(names.setdefault(path, name))
    return names


def stream(path: str, dataset: Any, form: Form, is_swapped: bool, where: str) -> StreamSpec:
    """`is_swapped` says that the recorder gave RGB arrays to OpenCV's encoder, which expects BGR."""
    count, read = len(dataset), hdf5.row_reader(dataset, where)
    kind = "depth" if _DEPTH.search(path) else "grey16"
    if form == "encoded":
        first = _first_image(dataset, where) or b""
        if first.startswith(_PNG) and first[24:26] == _GREY_16:
            return StreamSpec(_deep_pngs(path, count, first, read, where), kind=kind)
        channels: Literal["rgb", "bgr"] = "bgr" if is_swapped else "rgb"
        return StreamSpec(ImageFrames(path, count, lambda row: read(row).tobytes(), channels=channels))
    size = dataset.shape[2:] if form == "planes" else dataset.shape[1:3]
    if form in ("16-bit", "float depth"):
        scale = depth_scale(dataset, where) if form == "float depth" else None
        frames = PixelFrames(path, (count, *size), lambda row: _as_uint16(read(row).reshape(size), scale))
        return StreamSpec(frames, kind=kind)
    as_rgb: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
        "colour": lambda pixels: pixels[..., :3],
        "planes": lambda pixels: pixels.transpose(1, 2, 0),
        "grey": lambda pixels: pixels.reshape(*size, 1).repeat(3, axis=2),
    }
    return StreamSpec(PixelFrames(path, (count, *size, 3), lambda row: as_rgb[form](read(row))))


def depth_scale(dataset: Any, where: str) -> int:
    return millimetres_in_unit(hdf5.row_reader(dataset, where), len(dataset))


def _as_uint16(frame: NDArray[Any], scale: int | None) -> NDArray[Any]:
    if scale is not None:
        frame = np.rint(frame.astype(np.float64) * scale)
        frame = np.where((frame >= 0) & (frame < 1 << 16), frame, 0)  # 0 means no reading
    return frame.astype(np.uint16)


def _deep_pngs(path: str, count: int, first: bytes, read: Reader, where: str) -> PixelFrames:
    """A chunk cannot hold a 16-bit PNG, so its pixels are stored."""
    import cv2

    def decode(row: int) -> NDArray[Any]:
        image = read(row).tobytes()
        # The header has the size, which PixelFrames has checked only for the first.
        is_alike = image[:26] == first[:26]
        pixels = cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_UNCHANGED) if is_alike else None
        if pixels is None:
            raise SourceError(f"The PNG in row {row} of {where} is broken, or unlike the others.")
        return np.asarray(pixels)

    return PixelFrames(path, (count, int.from_bytes(first[20:24]), int.from_bytes(first[16:20])), decode)
