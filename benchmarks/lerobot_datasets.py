"""LeRobot datasets to import, made from a real one of version 2.1 without encoding anything."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.export.tasks import table_of_texts

from .measure import Bench

_VIDEO_FILE_BYTES = 200 << 20
_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_FIRST = _NUMBERED.format(chunk_index=0, file_index=0)


@dataclass
class RealDataset:
    root: Path

    @cached_property
    def info(self) -> dict[str, Any]:
        return json.loads((self.root / "meta/info.json").read_text())

    @cached_property
    def _cameras(self) -> list[str]:
        return [key for key, feature in self.info["features"].items() if feature["dtype"] == "video"]

    def _lines(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.root / f"meta/{name}.jsonl").read_text().splitlines()]

    def _files(self, episode: int) -> list[str]:
        """Its table, then its videos."""
        numbers = {"episode_index": episode, "episode_chunk": episode // self.info["chunks_size"]}
        videos = [self.info["video_path"].format(video_key=key, **numbers) for key in self._cameras]
        return [self.info["data_path"].format(**numbers), *videos]

    @cached_property
    def _whole_episodes(self) -> list[int]:
        listed = [entry["episode_index"] for entry in self._lines("episodes")]
        return [episode for episode in listed if all((self.root / name).exists() for name in self._files(episode))]

    def write_whole_episodes(self, out: Path) -> None:
        """Those that have all their files, numbered without gaps, as LeRobot's script needs."""
        frames, new_numbers = 0, {old: new for new, old in enumerate(self._whole_episodes)}
        for old, new in new_numbers.items():
            table, *videos = self._files(old)
            new_table, *new_videos = (_with_folder(out / name) for name in self._files(new))
            rows = _numbered(pq.read_table(self.root / table), new, frames)
            pq.write_table(rows, new_table)
            frames += len(rows)
            for video, new_video in zip(videos, new_videos, strict=True):
                shutil.copy2(self.root / video, new_video)
        shutil.copyfile(self.root / "meta/tasks.jsonl", _with_folder(out / "meta/tasks.jsonl"))
        for name in ("episodes", "episodes_stats"):
            kept = [line for line in self._lines(name) if line["episode_index"] in new_numbers]
            lines = [json.dumps(line | {"episode_index": new_numbers[line["episode_index"]]}) for line in kept]
            (out / f"meta/{name}.jsonl").write_text("\n".join(lines) + "\n")
        (out / "meta/info.json").write_text(json.dumps(self.info | _totals(len(new_numbers), frames), indent=4))

    def _pieces(self, length: int | None) -> Iterator[tuple[pa.Table, Any, list[Any]]]:
        """Without end: whole episodes or `length` rows of them, and the first camera's stream and packets."""
        for episode in cycle(self._whole_episodes):
            table, video = self._files(episode)[:2]
            rows = pq.read_table(self.root / table)
            with av.open(str(self.root / video)) as container:
                packets = [packet for packet in container.demux(video=0) if packet.size]
                size = length or len(rows)
                if len(rows) < size or [p.pts for p in packets] != sorted(p.pts for p in packets):
                    raise ValueError(f"{video} must have {size} frames or more, and no B-frames.")
                for start in range(0, len(rows) - size + 1, size):
                    if packets[start].is_keyframe:
                        yield rows.slice(start, size), packets[0].stream, packets[start : start + size]

    def write_shared_files(self, out: Path, count: int, length: int | None = None) -> None:
        """Of version 3.0 and one camera, in shared files."""
        key, fps = self._cameras[0], self.info["fps"]
        tasks = {line["task_index"]: line["task"] for line in self._lines("tasks")}
        videos, tables, entries = _SharedVideos(out / "videos" / key, fps), [], []
        for episode, (rows, stream, packets) in zip(range(count), self._pieces(length), strict=False):
            file, first_frame = videos.add(stream, packets)
            size, first_row = len(rows), sum(map(len, tables))
            rows = _replaced(rows, frame_index=np.arange(size), timestamp=np.arange(size) / fps)
            tables.append(_numbered(rows, episode, first_row))
            video = {"chunk_index": 0, "file_index": file}
            video |= {"from_timestamp": first_frame / fps, "to_timestamp": (first_frame + size) / fps}
            entry = {"episode_index": episode, "tasks": [tasks[rows["task_index"][0].as_py()]], "length": size}
            entry |= {"dataset_from_index": first_row, "dataset_to_index": first_row + size}
            entry |= {f"{part}/{name}_index": 0 for part in ("data", "meta/episodes") for name in ("chunk", "file")}
            entries.append(entry | {f"videos/{key}/{name}": value for name, value in video.items()})
        videos.close()
        with pq.ParquetWriter(_with_folder(out / f"data/{_FIRST}.parquet"), tables[0].schema) as writer:
            for table in tables:  # a row group an episode, as LeRobot records them
                writer.write_table(table)
        pq.write_table(pa.Table.from_pylist(entries), _with_folder(out / f"meta/episodes/{_FIRST}.parquet"))
        pq.write_table(
            table_of_texts("task", [tasks[index] for index in range(len(tasks))]), out / "meta/tasks.parquet"
        )
        info = {name: self.info[name] for name in ("robot_type", "fps", "total_tasks")}
        info |= {"codebase_version": "v3.0", **_totals(count, sum(map(len, tables)))}
        info |= {"data_path": f"data/{_NUMBERED}.parquet", "video_path": f"videos/{{video_key}}/{_NUMBERED}.mp4"}
        info["features"] = {name: each for name, each in self.info["features"].items() if name not in self._cameras[1:]}
        (out / "meta/info.json").write_text(json.dumps(info, indent=4))


def real_dataset(bench: Bench) -> tuple[RealDataset, str, Path]:
    """The one that was named, the name of the folder for what is made from it, and its whole episodes."""
    real = RealDataset(bench.lerobot_dataset.resolve())
    if not (real.root / "meta/episodes_stats.jsonl").exists():
        raise SystemExit(f"{real.root} is not a LeRobot v2.1 dataset. Name one with --lerobot-dataset.")
    name = f"import-{hashlib.sha256(os.fsencode(real.root)).hexdigest()[:8]}"
    return real, name, bench.footage.made(f"{name}/whole", real.write_whole_episodes)


class _SharedVideos:
    def __init__(self, folder: Path, fps: int) -> None:
        self._folder, self._tick, self._number = folder, 1 / Fraction(fps), -1
        self._container: Any = None
        self._bytes = self._frames = 0

    def add(self, like: Any, packets: list[Any]) -> tuple[int, int]:
        """Gives the number of their file, and of their first frame in it."""
        if self._container is None or self._bytes > _VIDEO_FILE_BYTES:
            self.close()
            self._number, self._bytes, self._frames = self._number + 1, 0, 0
            path = _with_folder(self._folder / f"{_NUMBERED.format(chunk_index=0, file_index=self._number)}.mp4")
            self._container = av.open(str(path), "w", options={"movflags": "faststart"})
            self._stream = self._container.add_stream_from_template(like, opaque=True)
        for packet in packets:
            self._bytes += packet.size
            packet.stream, packet.time_base = self._stream, self._tick
            packet.pts, packet.dts, packet.duration = self._frames, self._frames, 1
            self._container.mux_one(packet)
            self._frames += 1
        return self._number, self._frames - len(packets)

    def close(self) -> None:
        if self._container is not None:
            self._container.close()


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _replaced(table: pa.Table, **columns: np.ndarray) -> pa.Table:
    for name, values in columns.items():
        field = table.schema.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, pa.array(values).cast(field.type))
    return table


def _numbered(rows: pa.Table, episode: int, first_row: int) -> pa.Table:
    return _replaced(rows, episode_index=np.full(len(rows), episode), index=first_row + np.arange(len(rows)))


def _totals(episodes: int, frames: int) -> dict[str, Any]:
    return {"total_episodes": episodes, "total_frames": frames, "splits": {"train": f"0:{episodes}"}}
