"""A PH2D file by way of h5py and `cv2.imdecode`, a row at a time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np

from ...common.text import normal_name
from ...schema.errors import SourceError
from ...schema.jsontext import strict
from ...schema.spans import Array
from ..formats.inputs import read_json_object
from ..formats.plain import (
    Original,
    PlainEpisode,
    PlainStream,
    SharedFile,
    action_or_none,
    as_float32,
    closest,
    loses_digits,
)
from .source import CAMERAS, FILE, METADATA

_STATE, _ACTION = "observation.state", "action"


def read(original: Original, paths: dict[str, Path]) -> PlainEpisode:
    path, name, keys = paths[FILE], original.recording.files[FILE].name, original.record.keys
    with h5py.File(path, "r", locking=False) as file:
        datasets = {key: file[key] for key in file if _is_inside(file, key)}
        streams = {stream: _stream(path, key) for stream, key in CAMERAS.items() if key in datasets}
        if not streams:
            raise SourceError(f"{path} has no pictures")
        known = {*CAMERAS.values(), _STATE, _ACTION} & datasets.keys()
        own = {key: datasets[key][()].tolist() for key in datasets.keys() - known if {key, f"raw_{key}"} & keys.keys()}
        vectors = {key: datasets[key][()] for key in (_STATE, _ACTION) if key in datasets}
        unheld = [key for key in file if key not in known and key not in own]
        unheld += [f"the attributes of {key}" for key in sorted({*known, *own}) if len(datasets[key].attrs)]
        unheld += [f"the digits of {key} beyond float32" for key, values in vectors.items() if loses_digits(values)]
        attributes = dict(file.attrs)
    count = len(next(iter(streams.values())).rows)
    fps = 50 if original.record.embodiment == "sim_aloha" else 30
    states = as_float32(vectors.get(_STATE, np.zeros((count, 128))))
    actions = as_float32(vectors.get(_ACTION, np.full((count, 1), np.nan)))
    return PlainEpisode(
        common={
            "timestamp_ns": [round(row * 1e9 / fps) for row in range(count)],
            "state": states,
            "state_valid": [[_STATE in vectors and math.isfinite(value) for value in state] for state in states],
            "action": [action_or_none(action) for action in actions],
            "action_valid": [all(map(math.isfinite, action)) for action in actions],
        },
        streams=streams,
        own=own,
        metadata={"attributes": attributes},
        unheld=[f"{name}: {item}" for item in unheld],
    )


def _is_inside(file: Any, key: str) -> bool:
    if isinstance(file.get(key, getlink=True), h5py.ExternalLink):
        return False
    item = file.get(key)
    return isinstance(item, h5py.Dataset) and item.file == file and not item.is_virtual and not item.external


def _stream(path: Path, key: str) -> PlainStream:
    shapes = [None if picture is None else picture.shape for picture in _pictures(path, key)]
    usual = Counter(filter(None, shapes)).most_common(1)
    if not usual:
        raise SourceError(f"{key} of {path} has no picture that decodes")
    good = [row for row, shape in enumerate(shapes) if shape == usual[0][0]]
    return PlainStream(partial(_pictures, path, key), [good[closest(good, row)] for row in range(len(shapes))])


def _pictures(path: Path, key: str) -> Iterator[Array | None]:
    with h5py.File(path, "r", locking=False) as file:
        for row in file[key]:
            if row.ndim == 3:
                yield row.transpose(1, 2, 0)
                continue
            jpeg = row.tobytes().rstrip(b"\0")
            is_whole = jpeg[:2] == b"\xff\xd8" and jpeg[-2:] == b"\xff\xd9"
            # OpenCV's BGR order undoes the producer's swap, so this is RGB.
            yield cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR) if is_whole else None


def shared_files(originals: list[Original]) -> list[SharedFile]:
    by_root = defaultdict(list)
    for original in originals:
        by_root[str(original.recording.files[FILE].parent.parent)].append(original)
    files = []
    for members in by_root.values():
        place = members[0].recording.files[FILE].parent.parent / METADATA
        if (content := strict(read_json_object(place))) is None:
            continue
        entries = {normal_name(folder): entry for folder, entry in content["per_task_attributes"].items()}
        kept = [(each.recording.files[FILE].parent.name, each.record.source_metadata) for each in members]
        unheld = [f'"{key}"' for key in sorted(content.keys() - {"metadata", "per_task_attributes"})]
        unheld += [f"the entry of {folder}" for folder in sorted(entries.keys() - {folder for folder, _ in kept})]
        if all(held.get("metadata") != content.get("metadata") for _, held in kept):
            unheld.append('"metadata"')
        differing = {f"the entry of {folder}" for folder, held in kept if held.get("folder") != entries.get(folder)}
        files.append(SharedFile(place, unheld, sorted(differing)))
    return files
