"""features.json, and the values that it makes of a record's flat lists.

A feature is spelled `{"pythonClassName": ..., "<kind>": content}`. Older files have `{"type": ..., "content": ...}`,
whose content is plain JSON, or with `proto_cls` that of the newer spelling, perhaps as a text.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import SourceError, limits
from epireel.converters.rlds.example import Blobs, Flat

STEPS = "steps"
Values: TypeAlias = NDArray[Any] | Blobs | pa.Array
"""A value for each step: numbers of one shape, one string of bytes, or else nested lists."""

_TEXT = "string"
_DTYPES = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "bool", _TEXT),
}
_UNREAD_DTYPES = {"bfloat16", "complex64", "complex128"}
_KINDS_OF_CLASSES = {"dataset": "sequence", "scalar": "tensor", "bboxfeature": "boundingbox", "labeledimage": "image"}
_TENSORS = {"tensor", "audio", "boundingbox"}
_KINDS = {"featuresdict", "sequence", "image", "video", "text", "classlabel", "jsonfeature", *_TENSORS}


@dataclass(frozen=True)
class Feature:
    path: tuple[str, ...]
    depth: int
    """The number of sequences that it is in. The steps are one."""
    dtype: str
    shape: tuple[int, ...] = ()
    """With -1 for a length that varies."""
    encoding: str = "none"
    """Or "bytes", "zlib" or "image"."""
    is_optional: bool = False

    @property
    def key(self) -> str:
        return "/".join(self.path)

    @property
    def name(self) -> str:
        return self.key.removeprefix(f"{STEPS}/")

    @property
    def is_of_steps(self) -> bool:
        return self.path[0] == STEPS and self.depth > 0


def parse_features(content: dict[str, Any], where: object) -> tuple[Feature, ...]:
    """Sorted by key. Those of unknown kinds are left out, and episodes list their data as not kept."""
    try:
        return tuple(sorted(_leaves(content, (), 0), key=lambda feature: feature.key))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{where} does not describe features as TensorFlow Datasets does: {error}.") from None


def _leaves(node: Any, path: tuple[str, ...], depth: int) -> Iterator[Feature]:
    name = "/".join(path) or "the whole"
    kind, content, is_plain = _unwrapped(_object(node, name), name)
    if kind == "featuresdict":
        for key, member in (content if is_plain else _object(content.get("features", {}), name)).items():
            yield from _leaves(member, (*path, key), depth)
    elif kind == "sequence":
        yield from _leaves(content.get("feature"), path, depth + 1)
    elif not path:
        return
    elif (
        kind in ("tensor", "image")
        and str(content.get("dtype", "uint8" if kind == "image" else None)) not in _DTYPES | _UNREAD_DTYPES
    ):
        raise ValueError(f"{name} has the dtype {content.get('dtype')!r:.40}")
    elif kind in ("image", "video"):
        yield Feature(path, depth + (kind == "video"), str(content.get("dtype", "uint8")), encoding="image")
    elif kind in ("text", "classlabel"):
        yield Feature(path, depth, _TEXT if kind == "text" else "int64", is_optional=bool(content.get("optional")))
    elif kind in _TENSORS and str(content.get("dtype")) in _DTYPES:
        encoding = str(content.get("encoding") or "none").lower()
        if encoding not in (("none",) if content["dtype"] == _TEXT else ("none", "bytes", "zlib")):
            raise ValueError(f"{name} has the encoding {encoding!r}")
        shape = _shape(content.get("shape", []), name)
        if path[0] == STEPS and not depth and shape[:1] == (-1,) and encoding == "none":  # stored as a sequence is
            depth, shape = 1, shape[1:]
        if 0 not in shape:
            yield Feature(path, depth, content["dtype"], shape, encoding, bool(content.get("optional")))


def _unwrapped(node: dict[str, Any], name: str) -> tuple[str | None, dict[str, Any], bool]:
    """A feature's kind, its content, and whether that is in the older, plain form."""
    members = {key.replace("_", "").lower(): value for key, value in node.items()}
    of_class = str(members.get("type", members.get("pythonclassname"))).rpartition(".")[2].lower()
    of_class = _KINDS_OF_CLASSES.get(of_class, of_class)
    if "type" in members:
        return of_class, _object(members.get("content"), name), not members.get("protocls")
    kind = next((key for key in members if key in _KINDS), None)
    if kind == "jsonfeature":
        return of_class, _object(_object(members[kind], name).get("json"), name), True
    return kind, _object(members[kind], name) if kind else {}, False


def _object(value: Any, name: str) -> dict[str, Any]:
    content = msgspec.json.decode(value) if isinstance(value, str) and value.startswith("{") else value
    if not isinstance(content, dict):
        raise ValueError(f"{name} has {value!r:.40} in place of an object")
    return content


def _shape(given: Any, name: str) -> tuple[int, ...]:
    lengths = given.get("dimensions", []) if isinstance(given, dict) else given
    with suppress(msgspec.ValidationError):
        shape = tuple(-1 if each is None else each for each in msgspec.convert(lengths, list[int | None], strict=False))
        if min(shape, default=0) >= -1 and len(shape) <= 16:
            return shape
    raise ValueError(f"{name} has the shape {lengths!r:.60}")


class Decoder:
    """Decodes the features of one record. Its methods raise ValueError."""

    def __init__(self, lists: dict[str, Flat]) -> None:
        self._lists, self._room = dict(lists), limits.TABLE_BYTES

    @property
    def unread(self) -> list[str]:
        return sorted(key for key, values in self._lists.items() if len(values))

    def steps(self, features: tuple[Feature, ...]) -> dict[Feature, Values]:
        found, count = dict[Feature, Values](), None
        own = [feature for feature in features if feature.is_of_steps and not self._is_left_out(feature)]
        for feature in sorted(own, key=lambda each: -1 in each.shape):  # such a length follows from the steps' count
            found[feature] = self._values(feature, count)
            first, count = next(iter(found)), len(found[feature]) if count is None else count
            if len(found[feature]) != count:
                raise ValueError(f"{feature.key} has {len(found[feature]):,} steps, and {first.key} has {count:,}")
            if count > limits.ROWS:
                raise ValueError(f"it has {count:,} steps, over the limit of {limits.ROWS:,}")
        if not count:
            raise ValueError("it has no steps")
        return {feature: found[feature] for feature in own}

    def of_episode(self, features: tuple[Feature, ...]) -> dict[Feature, pa.Array]:
        """The other features, each as one row."""
        found = {}
        for feature in features:
            if feature.is_of_steps or self._is_left_out(feature):
                continue
            found[feature] = values = as_arrow(self._values(feature, None if feature.depth else 1))
            if feature.depth:
                found[feature] = _in_lists(values, np.array([len(values)]))
            elif len(values) != 1:
                raise ValueError(f"{feature.key} has {len(values):,} values in place of one")
        return found

    def _is_left_out(self, feature: Feature) -> bool:
        return feature.is_optional and feature.key not in self._lists

    def _values(self, feature: Feature, count: int | None) -> Values:
        key = feature.key
        has_shapes = feature.shape.count(-1) > 1 and feature.encoding != "none"
        flat, levels = self._take(f"{key}/value" if has_shapes else key, feature.depth)
        values: Values
        if feature.encoding == "none":
            values = _shaped(feature, flat, int(levels[-1].sum()) if levels else count)
        elif not isinstance(flat, list):
            raise ValueError(f"{key} holds numbers, but is declared with the encoding {feature.encoding}")
        elif feature.encoding == "image":
            values = flat
        else:
            shapes = _whole_numbers(self._take(f"{key}/shape", feature.depth)[0], key) if has_shapes else None
            values = self._unpacked(feature, flat, shapes)
        for lengths in reversed(levels):
            if lengths.sum() != len(values):
                raise ValueError(f"the lengths of {key} do not add up to its {len(values):,} values")
            values = _in_lists(as_arrow(values), lengths)
        return values

    def _take(self, key: str, depth: int) -> tuple[Flat, list[NDArray[np.int64]]]:
        """A list, and if it is ragged the lengths of its rows, from the outermost in."""
        levels = [f"{key}/ragged_row_lengths_{level}" for level in range(depth - 1)]
        keys = [f"{key}/ragged_flat_values" if levels else key, *levels]
        if absent := [each for each in keys if each not in self._lists]:
            raise ValueError(f"it lacks {absent[0]}")
        flat, *lengths = map(self._lists.pop, keys)
        return flat, [_whole_numbers(each, key) for each in lengths]

    def _unpacked(self, feature: Feature, blobs: Blobs, shapes: NDArray[np.int64] | None) -> Values:
        """Tensors that are each stored as their bytes."""
        dtype, rank = np.dtype(feature.dtype).newbyteorder("<"), len(feature.shape)
        unit = abs(math.prod(feature.shape)) * dtype.itemsize
        self._require_room(feature, unit * len(blobs))
        data, sizes = bytearray(), []
        for blob in blobs:
            most = limits.JPEG_BYTES if -1 in feature.shape else unit
            data += (piece := _inflated(blob, most, feature.key) if feature.encoding == "zlib" else blob)
            sizes.append(len(piece))
            self._require_room(feature, len(data))
        self._room -= len(data)
        if shapes is None:
            shapes = np.where(np.equal(feature.shape, -1), np.array(sizes)[:, None] // unit, feature.shape)
        fits = shapes.size == len(blobs) * rank
        shapes = shapes.reshape(len(blobs), rank).astype(np.int64) if fits else shapes
        if not fits or (shapes.prod(axis=1, dtype=float) * dtype.itemsize != sizes).any():
            raise ValueError(f"the bytes of {feature.key} are not {feature.dtype} of the shape {list(feature.shape)}")
        numbers = np.frombuffer(data, dtype)
        numbers = numbers.astype(np.float32) if dtype == np.float16 else numbers
        if len(numbers) and (shapes == shapes[0]).all():
            return numbers.reshape(len(blobs), *shapes[0])
        # Even without values, a shape such as (n, 0) takes room for its lists.
        self._require_room(feature, 64 * shapes[:, :-1].clip(min=1).prod(axis=1, dtype=float).sum())
        lists = pa.array(numbers)
        for axis in reversed(range(rank)):
            lists = _in_lists(lists, np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
        return lists

    def _require_room(self, feature: Feature, size: float) -> None:
        if size > self._room:
            raise ValueError(f"with {feature.key}, its tensors are over the limit of {limits.TABLE_BYTES >> 30} GiB")


def _inflated(blob: memoryview, most: int, key: str) -> bytes:
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(blob, most + 1)
    except zlib.error as error:
        raise ValueError(f"{key} does not unpack with zlib ({error})") from None
    if not stream.eof:
        raise ValueError(f"a tensor of {key} is cut off, or unpacks to over {most:,} bytes")
    return data


def _shaped(feature: Feature, flat: Flat, count: int | None) -> Values:
    """Tensors that are stored value by value. `count` is how many there should be, if that is known."""
    if len(flat) and isinstance(flat, list) != (feature.dtype == _TEXT):
        holds = "bytes" if isinstance(flat, list) else "numbers"
        raise ValueError(f"{feature.key} holds {holds}, but is declared as {feature.dtype}")
    if not len(flat):
        flat = [] if feature.dtype == _TEXT else np.zeros(0, "float32" if "float" in feature.dtype else feature.dtype)
    unit = abs(math.prod(feature.shape))
    if -1 in feature.shape:
        if count is None or feature.shape.count(-1) > 1:
            raise ValueError(f"nothing gives the lengths in the shape {list(feature.shape)} of {feature.key}")
        feature = replace(feature, shape=tuple(len(flat) // (unit * count or 1) if n < 0 else n for n in feature.shape))
    else:
        count = len(flat) // unit
    if count * math.prod(feature.shape) != len(flat) or count * unit > max(len(flat), limits.ROWS):
        raise ValueError(f"the {len(flat):,} values of {feature.key} do not fit its shape {list(feature.shape)}")
    if not isinstance(flat, list):
        return _as_declared(flat, feature.dtype).reshape(count, *feature.shape)
    values: Values = flat
    for axis in reversed(range(len(feature.shape))):
        values = _in_lists(as_arrow(values), np.full(count * math.prod(feature.shape[:axis]), feature.shape[axis]))
    return values


def _as_declared(numbers: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Floats stay 32 bits, since the record has no more. So does whatever the declared type would change."""
    if numbers.dtype != np.int64 or dtype.startswith("float"):
        return numbers
    declared = numbers.astype(dtype)
    return declared if dtype == "uint64" or np.array_equal(declared, numbers) else numbers


def _whole_numbers(flat: Flat, key: str) -> NDArray[np.int64]:
    if not len(flat):
        return np.zeros(0, np.int64)
    if isinstance(flat, list) or flat.dtype != np.int64 or flat.min() < 0 or flat.max() >= 2**31:
        raise ValueError(f"the lengths of {key} are not counts")
    return flat


def _in_lists(values: pa.Array, lengths: NDArray[Any]) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32()), values)


def as_arrow(values: Values) -> pa.Array:
    """Strings of bytes become text if all of them are UTF-8."""
    if isinstance(values, list):
        binary = pa.array(values, pa.binary())
        with suppress(pa.ArrowInvalid):
            return binary.cast(pa.string())
        return binary
    if not isinstance(values, np.ndarray):
        return values
    lists = pa.array(values.ravel())
    for axis in reversed(range(1, values.ndim)):
        lists = _in_lists(lists, np.full(math.prod(values.shape[:axis]), values.shape[axis]))
    return lists
