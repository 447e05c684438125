"""The plain reading of meta/, and the rows of shared tables that no episode holds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..api import (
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
from .rows import TABLE


class Meta:
    def __init__(self, root: SourcePath) -> None:
        listing = (root / "meta").listing()
        self.files = {name.lower(): file for name, file in listing.files.items()}
        self.info = read_json_object(self.files["info.json"]) or {}
        self.modality = read_json_object(self.files["modality.json"]) if "modality.json" in self.files else None
        self.is_v3 = str(self.info["codebase_version"]).strip().lower().lstrip("v").startswith("3")
        self.lists = (
            [self.files["episodes.jsonl"]]
            if not self.is_v3
            else [
                file
                for chunk in listing.folders["episodes"].listing().folders.values()
                for name, file in chunk.listing().files.items()
                if name.endswith(".parquet")
            ]
        )
        self.entries = {int(float(row["episode_index"])): row for file in self.lists for row in _rows(file)}
        self.tasks_file = self.files.get("tasks.parquet" if self.is_v3 else "tasks.jsonl")
        self.tasks = _texts(self.tasks_file, "task") if self.tasks_file else {}
        subtasks_file = self.files.get("subtasks.parquet") or self.files.get("subtasks.jsonl")
        self.subtasks = _texts(subtasks_file, "subtask") if subtasks_file else None
        self._ends: dict[tuple[Any, ...], NDArray[Any]] = {}

    def times_of(self, entry: dict[str, Any], key: str) -> tuple[float, float, float]:
        """Its start, its stop or the next one's start if that comes just before, and the last stop in its file."""
        names = [f"videos/{key}/{name}" for name in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")]
        chunk, file, start, stop = (entry[name] for name in names)
        if (key, chunk, file) not in self._ends:
            alike = [each for each in self.entries.values() if (each[names[0]], each[names[1]]) == (chunk, file)]
            self._ends[key, chunk, file] = np.array([[each[names[2]], each[names[3]]] for each in alike], np.float64)
        starts, stops = self._ends[key, chunk, file].T
        following = starts[starts > start].min(initial=math.inf)
        return float(start), float(following if stop - 0.2 < following < stop else stop), float(np.nanmax(stops))


def meta_of(original: Original) -> Meta:
    return remembered("plain meta", str(original.origin.parent), lambda: Meta(original.origin.parent))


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
        yield from _spare_rows(meta_of(members[0]), members)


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


def _spare_rows(meta: Meta, members: list[Original]) -> Iterator[SharedFile]:
    """Before v3 an episode takes its whole table."""
    users: dict[SourcePath, list[int]] = {}
    for original in members:
        for file in original.recording.parts[TABLE].files:
            users.setdefault(file, []).append(int(original.origin.name.rpartition("_")[2]))
    for file, numbers in users.items():
        spare = 0
        if meta.is_v3:
            with file.open() as opened:
                column = pq.ParquetFile(opened, pre_buffer=False).read(["episode_index"], use_threads=False)[0]
            spare = int((~np.isin(np.array(column.to_pylist()).ravel(), numbers)).sum())
        yield SharedFile(file, [f"{spare:,} rows that belong to no compared episode"] * bool(spare))
