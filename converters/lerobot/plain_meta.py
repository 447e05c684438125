"""The plain reading of meta/, and the rows of shared tables that no episode holds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.converters.api import (
    Original,
    SharedFile,
    SourceError,
    SourcePath,
    limits,
    read_json_object,
    read_json_objects,
    remembered,
    strict_json,
)
from epireel.converters.lerobot.describe import Episode, EpisodeRecording
from epireel.converters.lerobot.rows import TABLE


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
