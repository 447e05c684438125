"""The reference reading of a PH2D file, with h5py and `cv2.imdecode`, one row at a time.

It spells the datasets' names itself, so that verify would notice if the conversion took the wrong one.
"""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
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
    SharedFile,
    SourceError,
    as_float32,
    closest,
    read_json_object,
    strict_json,
)
from epireel.converters.ph2d.describe import FILE, METADATA

_CAMERAS = {f"image_{side}": f"observation.image.{side}" for side in ("left", "right")}
_STATE, _ACTION = "observation.state", "action"
_AS_CODED = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION


def read(original: Original, paths: dict[str, Path]) -> PlainEpisode:
    path, keys = paths[FILE], original.record["keys"]
    with h5py.File(path, "r", locking=False) as file:
        datasets = {key: file[key] for key in file if _is_inside(file, key)}
        streams = {stream: _stream(path, key) for stream, key in _CAMERAS.items() if key in datasets}
        if not streams:
            raise SourceError(f"{path} has no pictures")
        known = {*_CAMERAS.values(), _STATE, _ACTION} & datasets.keys()
        count = len(next(iter(streams.values())).rows)
        # The store has keys of its own, such as `state`, so the name alone does not make a dataset a column.
        named = {key: datasets[key] for key in datasets.keys() - known if {key, f"raw_{key}"} & keys.keys()}
        own = {key: each[()].tolist() for key, each in named.items() if _has_numbers(each, count)}
        vectors = {key: datasets[key][()] for key in (_STATE, _ACTION) if key in datasets}
        not_kept = [
            f"the digits of {key} beyond float32"
            for key, values in vectors.items()
            if not np.array_equal(values, as_float32(values), equal_nan=True)
        ]
        attributes = dict(file.attrs)
    not_kept += [
        f"{_CAMERAS[name]}: the broken JPEGs" for name, each in streams.items() if len(set(each.rows)) < len(each.rows)
    ]
    fps = 50 if original.record["embodiment"] == "sim_aloha" else 30
    states = as_float32(vectors.get(_STATE, np.zeros((count, 128))))
    actions = as_float32(vectors.get(_ACTION, np.full((count, 1), np.nan)))
    return PlainEpisode(
        common={
            "timestamp_ns": [round(row * 1e9 / fps) for row in range(count)],
            "state": states,
            "state_valid": [[_STATE in vectors and math.isfinite(value) for value in state] for state in states],
            "action": actions,
            "action_valid": [all(map(math.isfinite, action)) for action in actions],
        },
        streams=streams,
        own=own,
        metadata={"attributes": attributes},
        compared={FILE: [*known, *own]},
        unheld=not_kept,
    )


def shared_files(originals: list[Original]) -> list[SharedFile]:
    by_root = defaultdict(list)
    for original in originals:
        by_root[str(original.recording.files[FILE].parent.parent)].append(original)
    files = []
    for members in by_root.values():
        location = (members[0].origin.parent.parent / METADATA).in_any_case()
        if (content := strict_json(read_json_object(location))) is None:
            continue
        entries = {
            unicodedata.normalize("NFC", folder): entry for folder, entry in content["per_task_attributes"].items()
        }
        kept = [(each.recording.files[FILE].parent.name, each.record["source_metadata"]) for each in members]
        differing = {f"the entry of {folder}" for folder, stored in kept if stored.get("folder") != entries.get(folder)}
        files.append(SharedFile(location, differing=sorted(differing)))
    return files


def _is_inside(file: Any, key: str) -> bool:
    if isinstance(file.get(key, getlink=True), h5py.ExternalLink):
        return False
    item = file.get(key)
    return isinstance(item, h5py.Dataset) and item.file == file and not item.is_virtual and not item.external


def _has_numbers(dataset: Any, rows: int) -> bool:
    return bool(dataset.shape) and dataset.shape[0] == rows and dataset.dtype.kind in "biuf"


def _stream(path: Path, key: str) -> PlainStream:
    shapes = [None if picture is None else picture.shape for picture in _pictures(path, key)]
    usual = Counter(filter(None, shapes)).most_common(1)
    if not usual:
        raise SourceError(f"{key} of {path} has no picture that decodes")
    good = [row for row, shape in enumerate(shapes) if shape == usual[0][0]]
    return PlainStream(
        partial(_pictures, path, key),
        [good[closest(good, row)] for row in range(len(shapes))],
        partial(_jpegs, path, key),
    )


def _jpegs(path: Path, key: str) -> Iterator[bytes]:
    with h5py.File(path, "r", locking=False) as file:
        if file[key].ndim < 4:
            yield from filter(None, (row.tobytes().rstrip(b"\0") for row in file[key]))


def _pictures(path: Path, key: str) -> Iterator[NDArray[Any] | None]:
    with h5py.File(path, "r", locking=False) as file:
        for row in file[key]:
            if row.ndim == 3:
                yield row.transpose(1, 2, 0)
                continue
            jpeg = row.tobytes().rstrip(b"\0")
            is_whole = jpeg[:2] == b"\xff\xd8" and jpeg[-2:] == b"\xff\xd9"
            # OpenCV's BGR order undoes the producer's swap, so this is RGB.
            yield cv2.imdecode(np.frombuffer(jpeg, np.uint8), _AS_CODED) if is_whole else None
