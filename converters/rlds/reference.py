"""The reference reading of an RLDS record: value by value, with parsers of its own.

From the episode's record it takes only where a feature went, such as into which stream, and the scale of depth.
"""

import json
import math
import struct
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import google_crc32c
import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import (
    Original,
    PlainEpisode,
    PlainStream,
    SharedFile,
    SourceError,
    SourcePath,
    as_float32,
    closest,
    read_json_object,
    remembered,
)

_PART, _LARGE = "episode.pb", "episode_metadata"
_OLDER_KINDS = {"dataset": "sequence", "scalar": "tensor", "labeledimage": "image", "bboxfeature": "boundingbox"}
_LEAVES = ("tensor", "audio", "boundingbox", "classlabel", "text", "image", "video")
_AS_CODED = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION


class _Leaf(NamedTuple):
    path: tuple[str, ...]
    sequences: int
    dtype: str
    shape: list[int]
    encoding: str


def read(original: Original, paths: dict[str, Path]) -> PlainEpisode:
    record, data = original.record, paths[_PART].read_bytes()
    _require_its_record(original, data)
    file = original.recording.side_files["features.json"]
    leaves = remembered("rlds features", file.version, lambda: list(_leaves(read_json_object(file), (), 0)))
    lists = _lists(data)
    steps, metadata, large, dtypes = dict[str, Any](), dict[str, Any](), dict[str, Any](), {}
    for leaf in sorted(leaves, key=lambda leaf: -1 in leaf.shape):
        key = "/".join(leaf.path)
        if not any(each == key or each.startswith((f"{key}/value", f"{key}/ragged_")) for each in lists):
            continue
        if leaf.path[0] == "steps" and leaf.sequences:
            name = key.removeprefix("steps/")
            steps[name], dtypes[name] = _values(lists, leaf, len(next(iter(steps.values()), ()))), leaf.dtype
            continue
        values = _plain(_values(lists, leaf, 1))
        place = large if key in record["decisions"].get("large_metadata", []) else metadata
        for name in leaf.path[:-1] if place is metadata else ():
            place = place.setdefault(name, {})
        place[key if place is large else leaf.path[-1]] = values if leaf.sequences else values[0]
    count = len(next(iter(steps.values())))

    streams, signals = {}, {_LARGE: [large]} if large else {}
    unheld = [f"its {key}" for key, values in lists.items() if values]
    for name in record["streams"]:
        values = steps.pop(key := record["original_keys"][name])
        scale = record["decisions"].get("depth_scale", {}).get(name)
        streams[name] = _stream(values, dtypes[key], scale)
        unheld += [f"{key}: the broken images"] if len(set(streams[name].rows)) < count else []
        if scale:
            kept = (each if isinstance(each, bytes) else each.tobytes() for each in values)
            signals[f"{name}_originals"] = [{"step": step, "bytes": each} for step, each in enumerate(kept)]

    is_last = np.ravel(steps.get("is_last", [False] * count)).tolist()
    states, actions = _vectors(steps, "observation/state"), _vectors(steps, "action")
    return PlainEpisode(
        common={
            "timestamp_ns": [round(row * 1e9 / record["fps"]) for row in range(count)],
            "state": states or [[]] * count,
            "state_valid": [list(map(math.isfinite, state)) for state in states or [[]] * count],
            "action": actions or [None] * count,
            "action_valid": [
                bool(actions) and not is_last[row] and all(map(math.isfinite, actions[row])) for row in range(count)
            ],
        },
        streams=streams,
        own={name: _plain(values) for name, values in steps.items()},
        signals=dict(signals),
        metadata=metadata,
        compared={_PART: []},
        unheld=unheld,
    )


def shared_files(originals: list[Original]) -> Iterator[SharedFile]:
    held = defaultdict[SourcePath, set[int]](set)
    for part in (original.recording.parts[_PART] for original in originals):
        held[part.files[0]].add(part.chosen_by["record"])
    for file, numbers in held.items():
        ends = _record_ends(file)
        unheld = [f"its record {number}" for number in range(len(ends)) if number not in numbers]
        rest = file.status().size - (ends[-1] if ends else 0)
        yield SharedFile(file, unheld + ([f"its last {rest:,} bytes"] if rest else []))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (crc // 2**15 + crc % 2**15 * 2**17 + 0xA282EAD8) % 2**32)


def _record_ends(file: SourcePath) -> list[int]:
    """Up to the first header that is damaged."""
    ends, size = [0], file.status().size
    with file.open() as opened:
        while len(header := opened.read(12)) == 12 and header[8:] == _checksum(header[:8]):
            if (end := ends[-1] + 16 + struct.unpack("<Q", header[:8])[0]) > size:
                break
            ends.append(opened.seek(end))
    return ends[1:]


def _require_its_record(original: Original, data: bytes) -> None:
    """The part was cut by the converter's code."""
    part = original.recording.parts[_PART]
    file, number = part.files[0], part.chosen_by["record"]
    ends = remembered("rlds record ends", file.version, lambda: _record_ends(file))
    if number >= len(ends):
        raise SourceError(f"{file} is damaged before record {number}")
    with file.open() as opened:
        opened.seek(ends[number] - 4)
        if opened.read(4) != _checksum(data):
            raise SourceError(f"what was read is not record {number} of {file}")


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    place = 0
    while place < len(data):
        tag, place = _number(data, place)
        if tag % 8 == 0:
            value, place = _number(data, place)
            yield tag // 8, value
            continue
        length, place = _number(data, place) if tag % 8 == 2 else ({1: 8, 5: 4}[tag % 8], place)
        yield tag // 8, data[place : place + length]
        place += length


def _number(data: bytes, place: int) -> tuple[int, int]:
    value, factor = 0, 1
    while data[place] >= 128:
        value, factor, place = value + (data[place] - 128) * factor, factor * 128, place + 1
    return value + data[place] * factor, place + 1


def _lists(data: bytes) -> dict[str, list[Any]]:
    lists = dict[str, list[Any]]()
    for entry in (dict(_fields(entry)) for _, features in _fields(data) for _, entry in _fields(features)):
        values = lists[entry[1].decode()] = []
        for kind, item in ((kind, item) for kind, items in _fields(entry.get(2, b"")) for _, item in _fields(items)):
            if kind == 1 or isinstance(item, int):
                values.append(item)
            elif kind == 2:
                values += struct.unpack(f"<{len(item) // 4}f", item)
            else:
                place = 0
                while place < len(item):
                    value, place = _number(item, place)
                    values.append(value)
    return lists


def _leaves(node: Any, path: tuple[str, ...], sequences: int) -> Iterator[_Leaf]:
    node = {key.replace("_", "").lower(): value for key, value in node.items()}
    older = node.get("content", node.get("jsonfeature", {}).get("json"))
    if older is not None:
        kind = node.get("type", node.get("pythonclassname")).split(".")[-1].lower()
        content = json.loads(older) if isinstance(older, str) else older
        is_bare = kind == "featuresdict" and not node.get("protocls")
        node = {_OLDER_KINDS.get(kind, kind): {"features": content} if is_bare else content}
    for name, member in node.get("featuresdict", {}).get("features", {}).items():
        yield from _leaves(member, (*path, name), sequences)
    if "sequence" in node:
        yield from _leaves(node["sequence"]["feature"], path, sequences + 1)
    for kind in node.keys() & _LEAVES:
        dtype = node[kind].get("dtype", {"text": "string", "classlabel": "int64"}.get(kind, ""))
        if kind in ("image", "video"):
            yield _Leaf(path, sequences + (kind == "video"), dtype, [], "image")
            continue
        shape, encoding = node[kind].get("shape", []), (node[kind].get("encoding") or "none").lower()
        shape = [
            -1 if n is None else int(n) for n in (shape.get("dimensions", []) if isinstance(shape, dict) else shape)
        ]
        is_sequence = path[0] == "steps" and not sequences and shape[:1] == [-1] and encoding == "none"
        if 0 not in shape and dtype.rstrip("0123456789") in ("float", "int", "uint", "bool", "string"):
            yield _Leaf(path, sequences + is_sequence, dtype, shape[is_sequence:], encoding)


def _values(lists: dict[str, list[Any]], leaf: _Leaf, count: int) -> Sequence[Any]:
    """One for each step: bytes, an array, or lists of those. What it reads is taken out of `lists`."""

    def take(key: str) -> tuple[list[Any], list[list[int]]]:
        levels = [lists.pop(f"{key}/ragged_row_lengths_{level}") for level in range(leaf.sequences - 1)]
        return lists.pop(f"{key}/ragged_flat_values" if levels else key), levels

    key, items = "/".join(leaf.path), list[Any]()
    flat, levels = take(f"{key}/value" if leaf.shape.count(-1) > 1 else key)
    if leaf.encoding in ("bytes", "zlib"):
        shapes = take(f"{key}/shape")[0] if leaf.shape.count(-1) > 1 else leaf.shape * len(flat)
        for number, packed in enumerate(flat):
            array = np.frombuffer(zlib.decompress(packed) if leaf.encoding == "zlib" else packed, leaf.dtype)
            array = array.astype(np.float32) if leaf.dtype == "float16" else array
            items.append(array.reshape(shapes[number * len(leaf.shape) : (number + 1) * len(leaf.shape)]))
    else:
        if flat and isinstance(flat[0], int):
            array = np.array(flat, np.uint64).view("uint64" if leaf.dtype == "uint64" else "int64")
            with suppress(TypeError):
                fits = "float" not in leaf.dtype and (array.astype(leaf.dtype) == array).all()
                array = array.astype(leaf.dtype) if fits else array
        else:
            array = np.array(flat, np.float32 if flat and isinstance(flat[0], float) else object)
        tensors = (sum(levels[-1]) if levels else count) if -1 in leaf.shape else -1
        items = list(array.reshape(tensors, *leaf.shape)) if tensors else []
    for lengths in reversed(levels):
        items = [items[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]
    return items


def _plain(values: Sequence[Any]) -> list[Any]:
    """As Python's own values. Bytes become text if all of them are UTF-8."""

    def plain(value: Any, as_text: bool) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return plain(value.tolist(), as_text) if value.dtype == object else value.tolist()
        if isinstance(value, list):
            return [plain(item, as_text) for item in value]
        return value.decode() if as_text else value

    with suppress(UnicodeDecodeError):
        return [plain(value, True) for value in values]
    return [plain(value, False) for value in values]


def _vectors(steps: dict[str, Any], key: str) -> list[list[float]]:
    """Empty unless it is one vector a step. It is taken out of `steps` if it is float32."""
    values = steps.get(key, [])
    kinds = {(getattr(each, "shape", (0,)), getattr(each, "dtype", np.dtype(object))) for each in values}
    if len(kinds) != 1:
        return []
    ((shape, dtype),) = kinds
    if len(shape) > 1 or 0 in shape or dtype.kind == "O":
        return []
    if dtype == np.float32:
        del steps[key]
    return [as_float32(np.ravel(each)) for each in values]


def _stream(values: Sequence[Any], dtype: str, scale: int | None) -> PlainStream:
    frames = partial(_pictures, values, dtype, scale)
    if not isinstance(values[0], bytes) or scale:  # a signal has the bytes of what was rounded
        return PlainStream(frames, range(len(values)), tuple)
    kinds = [None if each is None else (each.shape, image[:2]) for each, image in zip(frames(), values, strict=True)]
    usual = Counter(filter(None, kinds)).most_common(1)[0][0]
    good = [row for row, kind in enumerate(kinds) if kind == usual]
    rows = [good[closest(good, row)] for row in range(len(values))]
    return PlainStream(frames, rows, lambda: (values[row].rstrip(b"\0") for row in good))


def _pictures(values: Sequence[Any], dtype: str, scale: int | None) -> Iterator[NDArray[Any] | None]:
    for value in values:
        picture = _decoded(value, dtype) if isinstance(value, bytes) else value
        if picture is not None and picture.shape[2:] == (1,):
            picture = picture[..., 0]
        if picture is not None and scale:
            with np.errstate(all="ignore"):
                picture = np.round(picture.astype(float) * scale)
            picture[~((picture >= 0) & (picture < 2**16))] = 0
        yield picture


def _decoded(image: bytes, dtype: str) -> NDArray[Any] | None:
    if not image.rstrip(b"\0").endswith((b"\xff\xd9", b"IEND\xaeB`\x82")):
        return None
    is_deep = image.startswith(b"\x89PNG") and (image[24] == 16 or (dtype == "float32" and image[25] == 6))
    pixels = cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_UNCHANGED if is_deep else _AS_CODED)
    if pixels is None or pixels.ndim == 2:
        return None if pixels is None else np.asarray(pixels)
    if is_deep:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA)).view("<f4")
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
