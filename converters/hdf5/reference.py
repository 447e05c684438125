"""The reference reading of an HDF5 episode, with h5py and `cv2.imdecode`, one row at a time.

A group is read from the file itself, and not from its part. For ALOHA and DROID, this spells the names of the state,
the action and the clock itself. The record says what became of each other dataset, and one that it does not mention
must be a column.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import (
    Original,
    PlainEpisode,
    PlainStream,
    PlainVideo,
    SourceError,
    SourcePath,
    as_float32,
    closest,
    hdf5,
    strict_json,
)
from epireel.converters.hdf5.describe import FILE, PART

_VECTORS = {
    "aloha": (["observations/qpos"], ["action"]),
    "droid": (
        ["observation/robot_state/joint_positions", "observation/robot_state/gripper_position"],
        ["action/joint_position", "action/gripper_position"],
    ),
}
_DROID_CLOCK, _DROID_SKIPPED = "observation/timestamp/control/step_start", "observation/timestamp/skip_action"
_CONTROL_FREQ = re.compile(r'"control_freq": *([\d.]+)')


@dataclass(frozen=True)
class _Place:
    file: SourcePath
    group: str

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with self.file.open() as opened, h5py.File(opened, "r") as content:
            yield content[self.group]


def read(original: Original, paths: dict[str, Path]) -> PlainEpisode:
    record, part = original.record, original.recording.parts.get(PART)
    place = _Place(original.origin, part.chosen_by) if part else _Place(SourcePath(str(paths[FILE])), "/")
    decided, layout = record["decisions"], record["decisions"]["layout"]
    with place.opened() as top:
        datasets = {path: each for path, each in hdf5.walk(top, place.file) if each is not None and each.size}
        datasets = {path: each for path, each in datasets.items() if path not in decided["left_out"]}
        values = {path: each[()] for path, each in datasets.items() if path not in decided["pictures"].values()}
        unheld = [_unheld(path, datasets[path]) for path in decided["pictures"].values()]
        attributes = _attributes(top)
        masks = _masks(top) if part else {}
    compared = [*(f"{place.group.rstrip('/')}/{path}" for path in datasets), *(f"/mask/{name}" for name in masks)]
    channels = original.options.get("jpeg_channels", "usual")
    is_swapped = channels == "bgr" or (channels, layout) == ("usual", "aloha")
    for path in decided["one_row_short"]:
        values[path] = np.insert(
            values[path].astype(np.result_type(values[path], np.float32)), len(values[path]), np.nan, 0
        )
    streams = {name: _stream(place, path, decided, is_swapped) for name, path in decided["pictures"].items()}
    signals = {name: _messages(values, *source) for name, source in decided["signals"].items()}
    constants = {path: values.pop(path) for path in record["source_metadata"]["constants"] if path in values}
    for path, _ in decided["signals"].values():
        del values[path]
    if layout == "aloha":
        rows = len(values["observations/qpos"])
        values |= {p: v.T for p, v in values.items() if p.endswith("compress_len") and v.shape[1:] == (rows,)}
    count = len(next(iter(streams.values())).rows if streams else next(iter(values.values())))

    named = _VECTORS.get(layout) or (decided["state"], ["actions"] if layout else decided["action"])
    vectors = [each if set(each) <= values.keys() else [] for each in named]
    states, actions = (_joined([values[path] for path in each], count) for each in vectors)
    is_sent = (
        [not each for each in values.get(_DROID_SKIPPED, [False] * count)] if layout == "droid" else [True] * count
    )
    clock = (_DROID_CLOCK, 10**6) if layout == "droid" and _DROID_CLOCK in values else decided["clock"]
    stated = _CONTROL_FREQ.search(f"{attributes.get('env_args')} {attributes.get('env_info')}")
    fps = float(stated[1]) if stated and layout == "robomimic" else record["fps"]
    times = _times(values, clock) if clock else [round(row * 1e9 / fps) for row in range(count)]
    only_vectors = [each[0] for each in vectors if len(each) == 1 and np.can_cast(values[each[0]].dtype, np.float32)]

    bad = {f"{name}_lost": [row for row in range(count) if each.rows[row] != row] for name, each in streams.items()}
    unheld += [f"{decided['pictures'][name]}: the broken images" for name in streams if bad[f"{name}_lost"]]
    for name, file in decided.get("videos", {}).items():
        video = PlainVideo(paths[file], file)
        streams[name] = PlainStream(video.frames, [min(row, video.count - 1) for row in range(count)])
        bad[f"{name}_lost"] = list(range(video.count, count))
        unheld += video.unheld
    own_masks = [name for name, members in masks.items() if place.group.split("/")[-1] in members]
    return PlainEpisode(
        common={
            "timestamp_ns": times,
            "state": states,
            "state_valid": [list(map(math.isfinite, state)) for state in states],
            "action": [None if action and all(map(math.isnan, action)) else action for action in actions],
            "action_valid": [
                bool(action) and sent and all(map(math.isfinite, action))
                for action, sent in zip(actions, is_sent, strict=True)
            ],
        },
        streams=streams,
        own={path: _plain(each) for path, each in values.items() if path not in only_vectors},
        signals=dict(signals),
        metadata={"attributes": attributes, "constants": constants} | ({"masks": own_masks} if part else {}),
        bad=dict(bad),
        compared={PART if part else FILE: compared},
        unheld=list(filter(None, unheld)),
    )


def _plain(values: NDArray[Any]) -> list[Any]:
    return list(strict_json(values) if values.dtype.kind in "SO" else values.tolist())


def _joined(parts: list[NDArray[Any]], count: int) -> list[list[float]]:
    return [as_float32([value for part in parts for value in np.ravel(part[row])]) for row in range(count)]


def _times(values: dict[str, Any], clock: tuple[str, int]) -> list[int]:
    return [round(time * clock[1]) for time in values[clock[0]].ravel().tolist()]


def _messages(values: dict[str, Any], path: str, clock: tuple[str, int] | None) -> list[dict[str, Any]]:
    messages = [{"values": value} for value in values[path].tolist()]
    for message, time in zip(messages, _times(values, clock) if clock else (), strict=False):
        message["timestamp_ns"] = time
    return messages


def _attributes(top: Any) -> dict[str, Any]:
    above = {} if top.name == "/" else hdf5.attributes(top.file) | hdf5.attributes(top.parent)
    return {name: value for name, value in above.items() if name not in ("total", "num_demos")} | hdf5.attributes(top)


def _masks(top: Any) -> dict[str, list[str]]:
    """Each episode has the names of those that list it, so together they hold the masks."""
    group = hdf5.group(top.file, "mask")
    found = {} if group is None else dict(hdf5.walk(group, "mask"))
    return {name: strict_json(each[()]) for name, each in sorted(found.items()) if each is not None}


def _unheld(path: str, dataset: Any) -> str | None:
    if dataset.dtype.kind == "f":
        return f"{path}: its digits below a millimetre, and distances over 65.5 m"
    return f"{path}: its fourth channel" if dataset.ndim == 4 and dataset.shape[3] == 4 else None


def _stream(place: _Place, path: str, decided: dict[str, Any], is_swapped: bool) -> PlainStream:
    frames = partial(_pictures, place, path, is_swapped, decided["millimetres_in_unit"].get(path))
    shapes = [None if picture is None else picture.shape for picture in frames()]
    if not (usual := Counter(filter(None, shapes)).most_common(1)):
        raise SourceError(f"{path} of {place.file} has no picture that decodes")
    good = [row for row, shape in enumerate(shapes) if shape == usual[0][0]]
    return PlainStream(frames, [good[closest(good, row)] for row in range(len(shapes))], partial(_images, place, path))


def _rows(place: _Place, path: str) -> Iterator[NDArray[Any]]:
    with place.opened() as top:
        dataset = top[path]
        step = min(dataset.chunks[0], 64) if dataset.chunks else 1  # or each row would unpack the same chunks again
        for start in range(0, len(dataset), step):
            yield from map(np.asarray, dataset[start : start + step])


def _images(place: _Place, path: str) -> Iterator[bytes]:
    for row in _rows(place, path):
        if row.ndim > 1:
            return
        yield from filter(None, [row.tobytes().rstrip(b"\0")])


def _pictures(place: _Place, path: str, is_swapped: bool, scale: int | None) -> Iterator[NDArray[Any] | None]:
    for row in _rows(place, path):
        if row.ndim < 2:
            yield _decoded(row.tobytes().rstrip(b"\0"), is_swapped)
        elif scale:
            millimetres = np.round(row.reshape(row.shape[:2]).astype(np.float64) * scale)
            millimetres[~((millimetres >= 0) & (millimetres <= 65535))] = 0
            yield millimetres.astype(np.uint16)
        elif row.dtype.itemsize == 2:
            yield row.reshape(row.shape[:2])
        elif row.shape[2:] in ((), (1,)):
            yield np.dstack([row] * 3)
        else:
            yield row[:, :, :3] if row.shape[2] in (3, 4) else np.moveaxis(row, 0, 2)


def _decoded(image: bytes, is_swapped: bool) -> NDArray[Any] | None:
    is_png = image[1:4] == b"PNG" and image[-8:-4] == b"IEND"
    if not is_png and not (image[:2] == b"\xff\xd8" and image[-2:] == b"\xff\xd9"):
        return None
    mode = cv2.IMREAD_UNCHANGED if is_png and image[24] == 16 else cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    if (pixels := cv2.imdecode(np.frombuffer(image, np.uint8), mode)) is None:
        return None
    # OpenCV's BGR order undoes the recorder's swap.
    return np.asarray(pixels if is_swapped or pixels.ndim == 2 else pixels[:, :, ::-1])
