"""The reference reading of a LeRobot episode, with pyarrow and PyAV, from the shared files themselves.

It does not use the parts that conversion cuts out. It takes from `dataset` which files are the episode's, and which
times the list gives for a shared video. It takes from the record whether the timestamps are the clock, and the streams'
names and the keys of the state and the action. Pictures are in `reference_pictures`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from epireel.converters.api import (
    Original,
    PlainEpisode,
    PlainStream,
    SharedFile,
    SourceError,
    SourcePath,
    as_float32,
    limits,
    python_values,
    read_json_object,
    read_json_objects,
    remembered,
    strict_json,
    without_strays,
)
from epireel.converters.lerobot.describe import Episode, EpisodeRecording
from epireel.converters.lerobot.reference_pictures import VideoSpan, clip_times, image_stream, paired
from epireel.converters.lerobot.rows import TABLE

_STATE, _ACTION = "observation.state", "action"
_LOCATION_FIELDS = ("data/", "videos/", "meta/episodes/", "dataset_from_index", "dataset_to_index")


@dataclass
class _Pictures:
    streams: dict[str, PlainStream] = field(default_factory=dict)
    signals: dict[str, Iterable[dict[str, Any]]] = field(default_factory=dict)
    bad: dict[str, Sequence[int]] = field(default_factory=dict)
    not_kept: list[str] = field(default_factory=list)


class _Meta:
    """The files in meta/."""

    def __init__(self, root: SourcePath, episode: Episode) -> None:
        listing = (root / "meta").listing()
        self.files = {name.lower(): file for name, file in listing.files.items()}
        self.info = read_json_object(self.files["info.json"]) or {}
        self.modality = read_json_object(self.files["modality.json"]) if "modality.json" in self.files else None
        is_v3 = episode.info.shares_files
        self.tasks_file, subtasks_file = (
            self.files.get(f"{name}.{'parquet' if is_v3 else 'jsonl'}")
            or self.files.get(f"{name}.{'jsonl' if is_v3 else 'parquet'}")
            for name in ("tasks", "subtasks")
        )
        self.tasks = _texts(self.tasks_file, "task") if self.tasks_file else {}
        self.subtasks = _texts(subtasks_file, "subtask") if subtasks_file else None
        self._lists: dict[str, dict[float, dict[str, Any]]] = {}

    def entry(self, file: SourcePath, number: int) -> dict[str, Any]:
        if str(file) not in self._lists:
            self._lists[str(file)] = {_number(row.get("episode_index")): row for row in reversed(_rows(file))}
        return self._lists[str(file)][number]


def read(original: Original, paths: dict[str, Path]) -> PlainEpisode:
    meta, record, episode = _meta_of(original), original.record, _episode_of(original)
    number, fps = _number_of(original), float(meta.info["fps"])
    entry, own = meta.entry(episode.entry.where, number), _own_rows(original, number, episode.shares_table)
    count, columns = len(next(iter(own.values()))), ["frame_index", *own]
    if record["clock"] == "recorded":
        times = [int(float(_single(value)) * 1e9) for value in own["timestamp"]]
        seconds = (without_strays(np.array(times)) / 1e9).tolist()
    else:
        times, seconds = [round(row * 1e9 / fps) for row in range(count)], [row / fps for row in range(count)]
    pictures = _pictures(original, paths, own, times, seconds)
    states, actions = _vectors(own, _STATE, record, "state", count), _vectors(own, _ACTION, record, "action", count)
    is_finite = [[math.isfinite(value) for value in state] for state in states]
    flags = own.get("state_valid")
    described = {"features": meta.info["features"]}
    tasks = [meta.tasks.get(_single(index)) for index in own.get("task_index", [None])]
    if tasks and None not in tasks:
        described["task"] = tasks[0] or None
        if len(set(tasks)) > 1:
            own.setdefault("task", tasks)
    indexes = [_single(index) for index in own.get("subtask_index", [])]
    if meta.subtasks is not None and indexes and all(isinstance(index, int | float | None) for index in indexes):
        own.setdefault("subtask", [meta.subtasks.get(index, "") for index in indexes])
    return PlainEpisode(
        common={
            "timestamp_ns": times,
            "state": states,
            "state_valid": flags if flags and np.shape(flags) == np.shape(states) and np.all(is_finite) else is_finite,
            "action": actions,
            "action_valid": [bool(action) and all(map(math.isfinite, action)) for action in actions],
        },
        streams=pictures.streams,
        own=dict(own),
        signals=pictures.signals,
        metadata={
            "modality": meta.modality,
            "episode": {name: value for name, value in entry.items() if not name.startswith(_LOCATION_FIELDS)},
        },
        described=described,
        bad=pictures.bad,
        compared={TABLE: columns},
        unheld=pictures.not_kept,
    )


def shared_files(originals: list[Original]) -> Iterator[SharedFile]:
    ordered = sorted(originals, key=lambda each: str(each.origin.parent))
    for _, group in groupby(ordered, lambda each: str(each.origin.parent)):
        members = list(group)
        yield from _meta_files(_meta_of(members[0]), [each.record["source_metadata"] for each in members])
        # LeRobot's recorder puts frames there until they are encoded, and leaves the folders.
        images = members[0].origin.parent / "images"
        yield from map(SharedFile, [images, *(images / key for key in _meta_of(members[0]).info["features"])])
        yield from _spare_rows(members)


def _pictures(
    original: Original, paths: dict[str, Path], own: dict[str, list[Any]], times: list[int], seconds: list[float]
) -> _Pictures:
    """Takes the image columns out of `own`. `seconds` are the times by which rows and frames are paired."""
    pictures, record, info = _Pictures(), original.record, _meta_of(original).info
    fps, rows = float(info["fps"]), range(len(times))
    stream_of = {key: name for name, key in record["original_keys"].items() if name in record["streams"]}
    for key, feature in info["features"].items():
        name, file = stream_of.get(key, key), f"{key}.mp4"
        members = [feature[member] for member in ("video_info", "info") if isinstance(feature.get(member), dict)]
        details = {detail.removeprefix("video."): value for member in members for detail, value in member.items()}
        if file in paths:
            if shared := _episode_of(original).shared_videos.get(key):
                listed = shared.listed.tolist()
                start, stop, last, is_in_doubt = clip_times(shared.file, listed, _number_of(original), fps)
                video = VideoSpan(shared.file, start, stop, last, fps, details)
            else:
                video, is_in_doubt = VideoSpan(original.recording.files[file], 0, math.inf, None, fps, details), False
            shown, ended, in_gaps, spare = paired(video.seconds, video.lead_s, seconds, fps)
            doubtful = rows if is_in_doubt or abs(spare) > 2 else []
            pictures.bad |= {f"{name}_gap": in_gaps, f"{name}_ended": ended, f"doubtful_pairing:{name}": doubtful}
            pictures.streams[name] = PlainStream(video.frames, shown)
        elif str(feature.get("dtype")).lower() == "image" and key in own:
            if any(map(_has_more_than_bytes, own[key], rows)):
                pictures.not_kept.append(f"{key}: the paths of its images")
            images = [(image["bytes"] if isinstance(image, dict) else image) or b"" for image in own.pop(key)]
            stream = image_stream(images, details.get("depth_unit"))
            if f"{name}_originals" in record["signals"]:
                pictures.signals[f"{name}_originals"] = [
                    {"timestamp_ns": time, "bytes": image} for time, image in zip(times, images, strict=True)
                ]
                stream = replace(stream, encoded=tuple)  # the signal has their bytes
            if len(set(stream.rows)) < len(rows):
                pictures.not_kept.append(f"{key}: the broken images")
            pictures.streams[name] = stream
    return pictures


def _has_more_than_bytes(image: Any, row: int) -> bool:
    """A path does not count if it is only the frame's number, as LeRobot writes it."""
    others = {name: value for name, value in image.items() if name != "bytes"} if isinstance(image, dict) else {}
    name = re.fullmatch(r"frame[-_]?(\d*)\.(png|jpe?g|tiff?)", str(others.pop("path", None) or "frame.png"))
    return name is None or int(name[1] or row) != row or any(value is not None for value in others.values())


def _vectors(own: dict[str, list[Any]], key: str, record: dict[str, Any], part: str, count: int) -> list[list[float]]:
    """Takes its column out of `own`, unless the store has that too or float32 would lose digits."""
    if record[part]["space"] is None:
        return [[] for _ in range(count)]
    width, key = len(record[part]["names"]), record["original_keys"].get(part, key)
    given = [value if isinstance(value, list) else [None] * width if value is None else [value] for value in own[key]]
    rounded: list[list[float]] = as_float32(given)
    is_kept = f"raw_{key}" in record["keys"] or (key != part and key in record["keys"])
    if not is_kept and np.array_equal(np.array(given, np.float64), rounded, equal_nan=True):
        del own[key]
    return rounded


def _own_rows(original: Original, number: int, is_shared: bool) -> dict[str, list[Any]]:
    own: dict[str, list[Any]] = {}
    for file in original.recording.parts[TABLE].files:
        table = remembered("reference rows", file.version, partial(_whole_table, file))
        if is_shared:
            episodes = remembered("reference episodes", file.version, partial(_episodes_of, table))
            table = table.take(np.flatnonzero(episodes == number))
        for name in table.column_names:
            own.setdefault(name, []).extend(python_values(table[name]))
    order = [_single(value) for value in own.get("frame_index", [])]
    if order and None not in order and len(set(order)) == len(order):
        own = {name: [values[row] for row in np.argsort(order)] for name, values in own.items()}
        if sorted(order) == list(range(len(order))):
            del own["frame_index"]
    return own


def _episodes_of(table: pa.Table) -> NDArray[Any]:
    return np.array(table["episode_index"].to_pylist()).ravel()


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _episode_of(original: Original) -> Episode:
    assert isinstance(original.recording, EpisodeRecording)
    return original.recording.episode


def _number_of(original: Original) -> int:
    return int(original.origin.name.rpartition("_")[2])


def _meta_of(original: Original) -> _Meta:
    return remembered(
        "reference meta", str(original.origin.parent), lambda: _Meta(original.origin.parent, _episode_of(original))
    )


def _whole_table(file: SourcePath, without: str | None = None) -> pa.Table:
    with file.open() as opened:
        table = pq.ParquetFile(opened, pre_buffer=False)
        if sum(table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)) > limits.TABLE_BYTES:
            raise SourceError(f"{file} unpacks to over the limit of {limits.TABLE_BYTES >> 30} GiB.")
        names = without and [name for name in table.schema_arrow.names if not name.startswith(without)]
        return table.read(names, use_threads=False)


def _rows(file: SourcePath) -> list[dict[str, Any]]:
    """The rows that can be read. `find` has reported the rest."""
    try:
        if not file.name.lower().endswith(".parquet"):
            return read_json_objects(file, broken_lines=[]) or []
        return list(_whole_table(file, without="stats/").to_pylist())
    except (SourceError, pa.ArrowException, OSError, UnicodeError):
        return []


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _texts(file: SourcePath, name: str) -> dict[float, str]:
    found = defaultdict(set)
    for row in _rows(file):
        named = [row[key] for key in (name, "__index_level_0__") if key in row][:1]
        texts = named or [value for value in row.values() if isinstance(value, str)]
        if len(texts) == 1 and texts[0] is not None and (index := _number(row.get(f"{name}_index"))) >= 0:
            found[index].add(str(texts[0]))
    return {index: texts.pop() for index, texts in found.items() if len(texts) == 1}


def _meta_files(meta: _Meta, kept: list[dict[str, Any]]) -> Iterator[SharedFile]:
    changing = ("features", "splits", *(name for name in meta.info if name.startswith("total_")))
    info = {name: value for name, value in strict_json(meta.info).items() if name not in changing}
    differing = [f'"{name}"' for name, value in info.items() if any(each["info"].get(name) != value for each in kept)]
    yield SharedFile(meta.files["info.json"], differing=differing)
    if meta.tasks_file:
        stored = {int(index): text for each in kept for index, text in each["tasks"].items()}
        wrong = [f"task {index}" for index, text in stored.items() if strict_json(meta.tasks.get(index)) != text]
        yield SharedFile(meta.tasks_file, differing=wrong)


def _spare_rows(members: list[Original]) -> Iterator[SharedFile]:
    """The rows of each table that belong to none of these episodes. A table that is not shared has none."""
    users: dict[SourcePath, list[int]] = {}
    for original in members:
        for file in original.recording.parts[TABLE].files:
            users.setdefault(file, []).append(_number_of(original))
    for file, numbers in users.items():
        spare = 0
        if _episode_of(members[0]).shares_table:
            with file.open() as opened:
                column = pq.ParquetFile(opened, pre_buffer=False).read(["episode_index"], use_threads=False)[0]
            spare = int((~np.isin(np.array(column.to_pylist()).ravel(), numbers)).sum())
        yield SharedFile(file, [f"{spare:,} rows that belong to no compared episode"] if spare else [])
