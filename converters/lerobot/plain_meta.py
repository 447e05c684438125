"""The plain reading of meta/, and what of a dataset's shared files no episode holds."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..api import (
    Original,
    SharedFile,
    SourcePath,
    read_json_object,
    read_json_objects,
    remembered,
    strict_json,
)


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
        tasks = _rows(self.tasks_file) if self.tasks_file else []
        self.tasks = {
            int(float(row["task_index"])): str(row.get("task", row.get("__index_level_0__"))) for row in tasks
        }
        self.task_fields = {name for row in tasks for name in row} - {"task_index", "task", "__index_level_0__"}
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


def whole_table(file: SourcePath) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(file.read() or b"")).read(use_threads=False)


def _rows(file: SourcePath) -> list[dict[str, Any]]:
    if not file.name.lower().endswith(".parquet"):
        return read_json_objects(file) or []
    table = whole_table(file)
    return list(table.select([name for name in table.column_names if not name.startswith("stats/")]).to_pylist())


def shared_files(originals: list[Original]) -> Iterator[SharedFile]:
    ordered = sorted(originals, key=lambda each: str(each.origin.parent))
    for _, group in groupby(ordered, lambda each: str(each.origin.parent)):
        members = list(group)
        yield from _meta_files(meta_of(members[0]), [each.record["source_metadata"] for each in members])
        yield from _spare_content(meta_of(members[0]), members)


def _meta_files(meta: Meta, kept: list[dict[str, Any]]) -> Iterator[SharedFile]:
    info = {
        name: value
        for name, value in strict_json(meta.info).items()
        if name != "features" and not name.startswith("total_")
    }
    has_split = bool(set(info.pop("splits", None) or ()) - {"train"})
    differing = [f'"{name}"' for name, value in info.items() if any(each["info"].get(name) != value for each in kept)]
    yield SharedFile(meta.files["info.json"], ['"splits"'] * has_split, differing)
    if meta.modality is not None:
        yield SharedFile(meta.files["modality.json"])
    absent = meta.entries.keys() - {int(float(each["episode"]["episode_index"])) for each in kept}
    unheld = [f"the entries of {len(absent):,} other episodes"] * bool(absent)
    yield from (SharedFile(file, unheld + ["the statistics"] * meta.is_v3) for file in meta.lists)
    if meta.tasks_file:
        held = {int(index): text for each in kept for index, text in each["tasks"].items()}
        wrong = [f"task {index}" for index, text in held.items() if strict_json(meta.tasks.get(index)) != text]
        unheld = [f'"{name}"' for name in sorted(meta.task_fields)]
        yield SharedFile(
            meta.tasks_file, unheld + [f"task {index}" for index in meta.tasks if index not in held], wrong
        )


def _spare_content(meta: Meta, members: list[Original]) -> Iterator[SharedFile]:
    """Rows and frames of shared files that none of these episodes took."""
    files: dict[str, SourcePath] = {}
    taken = Counter[str]()
    for original in members if meta.is_v3 else ():
        streams = {stream["source_file"]: stream["source_frames"] for stream in original.record["streams"].values()}
        for name, part in original.recording.parts.items():
            files |= {str(file): file for file in part.files}
            taken[str(part.files[0])] += streams.get(name, original.record["frames"])
    for name, file in files.items():
        with file.open() as opened:
            if file.name.endswith(".parquet"):
                spare, noun = pq.ParquetFile(opened).metadata.num_rows - taken[name], "rows"
            else:
                with av.open(opened, "r", options={"format_whitelist": "mov,matroska"}) as container:
                    spare, noun = sum(packet.size > 0 for packet in container.demux(video=0)) - taken[name], "frames"
        if spare > 0:
            yield SharedFile(file, [f"{spare:,} {noun} that belong to no compared episode"])
