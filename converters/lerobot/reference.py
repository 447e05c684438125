"""A LeRobot episode by way of pyarrow and PyAV alone, read from the shared files themselves."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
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

# MERGED from plain_meta.py: The plain reading of meta/, and the rows of shared tables that no episode holds.


class Meta:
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


def episode_of(original: Original) -> Episode:
    """Which files are the episode's is not found out a second time."""
    assert isinstance(original.recording, EpisodeRecording)
    return original.recording.episode


def meta_of(original: Original) -> Meta:
    return remembered(
        "plain meta", str(original.origin.parent), lambda: Meta(original.origin.parent, episode_of(original))
    )


def whole_table(file: SourcePath, without: str | None = None) -> pa.Table:
    with file.open() as opened:
        table = pq.ParquetFile(opened, pre_buffer=False)
        if sum(table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)) > limits.TABLE_BYTES:
            raise SourceError(f"{file} unpacks to over the limit of {limits.TABLE_BYTES >> 30} GiB.")
        names = without and [name for name in table.schema_arrow.names if not name.startswith(without)]
        return table.read(names, use_threads=False)


def _rows(file: SourcePath) -> list[dict[str, Any]]:
    """Those that can be read. Finding the recordings reports the rest."""
    try:
        if not file.name.lower().endswith(".parquet"):
            return read_json_objects(file, broken_lines=[]) or []
        return list(whole_table(file, without="stats/").to_pylist())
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


def shared_files(originals: list[Original]) -> Iterator[SharedFile]:
    ordered = sorted(originals, key=lambda each: str(each.origin.parent))
    for _, group in groupby(ordered, lambda each: str(each.origin.parent)):
        members = list(group)
        yield from _meta_files(meta_of(members[0]), [each.record["source_metadata"] for each in members])
        # LeRobot's recorder puts frames there until they are encoded, and leaves the folders.
        images = members[0].origin.parent / "images"
        yield from map(SharedFile, [images, *(images / key for key in meta_of(members[0]).info["features"])])
        yield from _spare_rows(members)


def _meta_files(meta: Meta, kept: list[dict[str, Any]]) -> Iterator[SharedFile]:
    info = {
        name: value
        for name, value in strict_json(meta.info).items()
        if name != "features" and not name.startswith("total_")
    }
    info.pop("splits", None)
    differing = [f'"{name}"' for name, value in info.items() if any(each["info"].get(name) != value for each in kept)]
    yield SharedFile(meta.files["info.json"], differing=differing)
    if meta.tasks_file:
        held = {int(index): text for each in kept for index, text in each["tasks"].items()}
        wrong = [f"task {index}" for index, text in held.items() if strict_json(meta.tasks.get(index)) != text]
        yield SharedFile(meta.tasks_file, differing=wrong)


def _spare_rows(members: list[Original]) -> Iterator[SharedFile]:
    """An episode takes the whole of a table that is not shared."""
    users: dict[SourcePath, list[int]] = {}
    for original in members:
        for file in original.recording.parts[TABLE].files:
            users.setdefault(file, []).append(int(original.origin.name.rpartition("_")[2]))
    for file, numbers in users.items():
        spare = 0
        if episode_of(members[0]).shares_table:
            with file.open() as opened:
                column = pq.ParquetFile(opened, pre_buffer=False).read(["episode_index"], use_threads=False)[0]
            spare = int((~np.isin(np.array(column.to_pylist()).ravel(), numbers)).sum())
        yield SharedFile(file, [f"{spare:,} rows that belong to no compared episode"] * bool(spare))


# MERGED from plain.py: A LeRobot episode by way of pyarrow and PyAV alone, read from the shared files themselves.


_STATE, _ACTION = "observation.state", "action"
_FOLLOWS_FROM_THE_FILES = ("data/", "videos/", "meta/episodes/", "dataset_from_index", "dataset_to_index")


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _own_rows(original: Original, number: int, is_shared: bool) -> dict[str, list[Any]]:
    own: dict[str, list[Any]] = {}
    for file in original.recording.parts[TABLE].files:
        table = remembered("plain rows", file.version, partial(whole_table, file))
        if is_shared:
            episodes = remembered("plain episodes", file.version, partial(_episodes_of, table))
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


def read(original: Original, paths: dict[str, Path]) -> PlainEpisode:
    meta, record, number = meta_of(original), original.record, int(original.origin.name.rpartition("_")[2])
    episode, fps = episode_of(original), float(meta.info["fps"])
    entry, own = meta.entry(episode.entry.where, number), _own_rows(original, number, episode.shares_table)
    count, columns = len(next(iter(own.values()))), ["frame_index", *own]
    is_recorded = record["clock"] == "recorded"
    seconds = (
        [float(_single(value)) for value in own["timestamp"]] if is_recorded else [row / fps for row in range(count)]
    )
    times = (
        [int(second * 1e9) for second in seconds] if is_recorded else [round(row * 1e9 / fps) for row in range(count)]
    )
    steady = (without_strays(np.array(times)) / 1e9).tolist() if is_recorded else seconds
    streams, signals, bad, unheld = {}, {}, {}, []
    stream_of = {key: name for name, key in record["original_keys"].items() if name in record["streams"]}
    for key, feature in meta.info["features"].items():
        name, file = stream_of.get(key, key), f"{key}.mp4"
        details = {
            k.removeprefix("video."): v
            for each in ("video_info", "info")
            if isinstance(feature.get(each), dict)
            for k, v in feature[each].items()
        }
        if file in paths:
            if shared := episode.shared_videos.get(key):
                start, stop, last, is_in_doubt = clip_times(shared.file, shared.listed.tolist(), number, fps)
                video = VideoSpan(shared.file, start, stop, last, fps, details)
            else:
                video, is_in_doubt = VideoSpan(original.recording.files[file], 0, math.inf, None, fps, details), False
            rows, ended, bad[f"{name}_gap"], spare = paired(video.seconds, video.lead_s, steady, fps)
            bad[f"{name}_ended"] = ended
            bad[f"doubtful_pairing:{name}"] = list(range(count)) if is_in_doubt or abs(spare) > 2 else []
            streams[name] = PlainStream(video.frames, rows)
        elif str(feature.get("dtype")).lower() == "image" and key in own:
            unheld += [f"{key}: the paths of its images"] * any(map(_says_more, own[key], range(count)))
            images = [(image["bytes"] if isinstance(image, dict) else image) or b"" for image in own.pop(key)]
            streams[name] = image_stream(images, details.get("depth_unit"))
            if f"{name}_originals" in record["signals"]:
                signals[f"{name}_originals"] = [
                    {"timestamp_ns": t, "bytes": b} for t, b in zip(times, images, strict=True)
                ]
                streams[name] = replace(streams[name], encoded=tuple)
            unheld += [f"{key}: the broken images"] * (len(set(streams[name].rows)) < count)
    states, actions = (
        _vectors(own, key, record, part, count) for key, part in ((_STATE, "state"), (_ACTION, "action"))
    )
    is_finite = [[math.isfinite(value) for value in state] for state in states]
    flags = own.get("state_valid")
    tasks = [meta.tasks.get(_single(index)) for index in own.get("task_index", [None])]
    runs = [(task, len(list(run))) for task, run in groupby(tasks)] if None not in tasks else []
    if len(runs) > 1:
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
        streams=streams,
        own=dict(own),
        signals=dict(signals),
        metadata={
            "modality": meta.modality,
            "episode": {k: v for k, v in entry.items() if not k.startswith(_FOLLOWS_FROM_THE_FILES)},
        },
        described={"features": meta.info["features"], **({"task": runs[0][0] or None} if runs else {})},
        bad=dict(bad),
        compared={TABLE: columns},
        unheld=unheld,
    )


def _says_more(image: Any, row: int) -> bool:
    """Beside its bytes, than the name that LeRobot gives every frame."""
    others = {name: value for name, value in image.items() if name != "bytes"} if isinstance(image, dict) else {}
    name = re.fullmatch(r"frame[-_]?(\d*)\.(png|jpe?g|tiff?)", str(others.pop("path", None) or "frame.png"))
    return name is None or int(name[1] or row) != row or any(value is not None for value in others.values())


def _vectors(own: dict[str, list[Any]], key: str, record: dict[str, Any], part: str, count: int) -> list[list[float]]:
    """Takes its column out of `own`, unless the store has that too or float32 would lose digits."""
    if record[part]["space"] is None:
        return [[] for _ in range(count)]
    width = len(record[part]["names"])
    given = [value if isinstance(value, list) else [value] * (width if value is None else 1) for value in own[key]]
    rounded: list[list[float]] = as_float32(given)
    is_kept = f"raw_{key}" in record["keys"] or (key != part and key in record["keys"])
    if not is_kept and np.array_equal(np.array(given, np.float64), rounded, equal_nan=True):
        del own[key]
    return rounded
