"""A LeRobot episode by way of pyarrow and PyAV alone, read from the shared files themselves."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from ..api import (
    Original,
    PlainEpisode,
    PlainStream,
    SharedFile,
    SourceError,
    SourcePath,
    as_float32,
    closest,
    python_values,
    read_json_object,
    read_json_objects,
    remembered,
    strict_json,
)
from .rows import TABLE

_STATE, _ACTION = "observation.state", "action"
_FOLLOWS_FROM_THE_FILES = ("data/", "videos/", "meta/episodes/", "dataset_from_index", "dataset_to_index")


class _Meta:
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


def _meta_of(original: Original) -> _Meta:
    return remembered("plain meta", str(original.origin.parent), lambda: _Meta(original.origin.parent))


def _table(file: SourcePath) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(file.read() or b"")).read(use_threads=False)


def _rows(file: SourcePath) -> list[dict[str, Any]]:
    if not file.name.lower().endswith(".parquet"):
        return read_json_objects(file) or []
    table = _table(file)
    return list(table.select([name for name in table.column_names if not name.startswith("stats/")]).to_pylist())


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _own_rows(original: Original, number: int, is_shared: bool) -> dict[str, list[Any]]:
    own: dict[str, list[Any]] = {}
    for file in original.recording.parts[TABLE].files:
        table = remembered("plain rows", file.version, partial(_table, file))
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
    meta, record, number = _meta_of(original), original.record, int(original.origin.name.rpartition("_")[2])
    entry, fps, own = meta.entries[number], float(meta.info["fps"]), _own_rows(original, number, meta.is_v3)
    count = len(next(iter(own.values())))
    is_recorded = record["clock"] == "recorded"
    seconds = (
        [float(_single(value)) for value in own["timestamp"]] if is_recorded else [row / fps for row in range(count)]
    )
    times = (
        [int(second * 1e9) for second in seconds] if is_recorded else [round(row * 1e9 / fps) for row in range(count)]
    )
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
            source = original.recording.parts[file].files[0] if meta.is_v3 else original.recording.files[file]
            start, stop, last = meta.times_of(entry, key) if meta.is_v3 else (0, math.inf, None)
            video = _Video(source, start, stop, last, details)
            rows, bad[f"{name}_ended"], bad[f"{name}_gap"] = _paired(video.seconds, video.lead_s, seconds, fps)
            streams[name] = PlainStream(video.frames, rows)
            unheld += [f"{source.name}: its {kind} track" for kind in video.other_tracks]
        elif str(feature.get("dtype")).lower() == "image" and key in own:
            images = [(image["bytes"] if isinstance(image, dict) else image) or b"" for image in own.pop(key)]
            streams[name] = _image_stream(images, details.get("depth_unit"))
            if f"{name}_originals" in record["signals"]:
                signals[f"{name}_originals"] = [
                    {"timestamp_ns": t, "bytes": b} for t, b in zip(times, images, strict=True)
                ]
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
        unheld=unheld,
    )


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


def _paired(
    frames_s: list[float], lead_s: float, rows_s: list[float], fps: float
) -> tuple[list[int], list[int], list[int]]:
    """Each row's frame, the rows past the last frame, and the rows in a hole."""
    rows, period = range(len(rows_s)), float(np.median(np.diff(frames_s))) if len(frames_s) > 1 else 1 / fps
    if len(frames_s) == len(rows) or (abs(len(frames_s) - len(rows)) <= 2 and abs(period * fps - 1) > 0.02):
        return [min(row, len(frames_s) - 1) for row in rows], list(rows[len(frames_s) :]), []
    start = 0 if 0 <= rows_s[0] <= frames_s[-1] else rows_s[0]
    if 0 < round(lead_s / period) <= len(rows) - len(frames_s):
        frames_s = [lead_s + second for second in frames_s]
    frames_ns, wanted = [round(s * 1e9) for s in frames_s], [round((s - start) * 1e9) for s in rows_s]
    shown = [closest(frames_ns, time) for time in wanted]
    lacking = [row for row in rows if abs(frames_ns[shown[row]] - wanted[row]) > 0.51e9 * period]
    return (
        shown,
        [row for row in lacking if wanted[row] > frames_ns[-1]],
        [row for row in lacking if wanted[row] <= frames_ns[-1]],
    )


class _Video:
    """The frames between two times of a file."""

    def __init__(
        self, file: SourcePath, start_s: float, stop_s: float, last_s: float | None, details: dict[str, Any]
    ) -> None:
        self._file, self._details = file, details
        times, keyframes, tick, half, self.other_tracks = remembered(f"plain {file.parent}", file.version, self._scan)
        in_file = times * tick
        # Times count from the first frame, unless the list's last time shows that the file has lost its start.
        end = in_file[-1] + 2 * half
        zero = 0 if last_s is not None and abs(end - last_s) < abs(end - in_file[0] - last_s) else in_file[0]
        first = int(in_file.searchsorted(zero + start_s - half))
        self.lead_s = float(
            in_file[first] if last_s is None else round((in_file[first] - zero - start_s) / (2 * half)) * 2 * half
        )
        self._times = times[
            first : in_file.searchsorted(in_file[first] - self.lead_s + stop_s - start_s - half)
        ].tolist()
        self.seconds = [(time - self._times[0]) * tick for time in self._times]
        earlier = keyframes[keyframes <= self._times[0]]
        self._seek_to = int(earlier[-1]) if len(earlier) > 1 else None

    def _open(self, opened: Any) -> Any:
        return av.open(opened, options={"format_whitelist": "mov,matroska"})

    def _scan(self) -> tuple[NDArray[Any], NDArray[Any], float, float, list[str]]:
        with self._file.open() as opened, self._open(opened) as container:
            stream = container.streams.video[0]
            packets = [(p.pts, p.is_keyframe) for p in container.demux(stream) if p.size and not p.is_discard]
            times, are_keys = np.array(sorted(packets)).T
            others = [other.type for other in container.streams if other != stream]
            return times, times[are_keys > 0], float(stream.time_base), 0.5 / float(stream.average_rate or 30), others

    def frames(self) -> Iterator[NDArray[Any]]:
        with self._file.open() as opened, self._open(opened) as container:
            stream, scaler = container.streams.video[0], VideoReformatter()
            stream.codec_context.thread_count = 1
            if self._seek_to is not None:
                container.seek(self._seek_to, stream=stream)
                # FFmpeg may land on a later keyframe. Then the way is from the file's start.
                is_early = next(container.demux(stream)).pts <= self._times[0]
                container.seek(self._seek_to if is_early else 0, stream=stream)
            decoded = (frame for frame in container.decode(stream) if frame.pts >= self._times[0])
            for number, time in enumerate(self._times):
                if (frame := next(decoded, None)) is None or frame.is_corrupt or frame.pts != time:
                    raise SourceError(f"{self._file} does not decode at frame {number} of the episode")
                yield np.rot90(self._pixels(frame, scaler), round(frame.rotation / 90))

    def _pixels(self, frame: av.VideoFrame, scaler: VideoReformatter) -> NDArray[Any]:
        bits = frame.format.components[0].bits
        if frame.format.name == "gray16le":
            return frame.to_ndarray()
        if not self._details.get("is_depth_map") or not 8 < bits < 16:
            return scaler.reformat(frame, format="rgb24", threads=1).to_ndarray()
        plane: Any = frame.planes[0]
        codes = np.frombuffer(plane, "<u2").reshape(frame.height, -1)[:, : frame.width].astype(np.float32)
        given = {"depth_min": 0.01, "depth_max": 10, "shift": 3.5, "use_log": True} | {
            k: v for k, v in self._details.items() if v is not None
        }
        near, far, shift = (float(given[name]) for name in ("depth_min", "depth_max", "shift"))
        low, high = (math.log(near + shift), math.log(far + shift)) if given["use_log"] else (near, far)
        metres = codes * np.float32((high - low) / 4095) + np.float32(low)
        if given["use_log"]:
            metres = np.exp(metres, dtype=np.float64).astype(np.float32) - np.float32(shift)
        return np.asarray(np.rint(metres.clip(near, far) * np.float32(1000)), np.uint16)


def _image_stream(images: list[bytes], unit: Any) -> PlainStream:
    def frames() -> Iterator[NDArray[Any] | None]:
        return (_picture(data, unit) for data in images)

    shapes = [None if picture is None else picture.shape for picture in frames()]
    usual = Counter(filter(None, shapes)).most_common(1)[0][0]
    good = [row for row, shape in enumerate(shapes) if shape == usual]
    return PlainStream(frames, [good[closest(good, row)] for row in range(len(images))])


def _picture(data: bytes, unit: Any) -> NDArray[Any] | None:
    if not data or (data[:2] == b"\xff\xd8" and not data.rstrip(b"\0").endswith(b"\xff\xd9")):
        return None
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        return None
    if image.dtype == np.uint8:
        return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR))[..., ::-1]
    scale = 1000 if unit == "m" or (unit is None and image.dtype.kind == "f") else 1
    millimetres = np.nan_to_num(np.rint(image.astype(np.float64) * scale), posinf=-1)
    return np.where((millimetres < 0) | (millimetres > 65535), 0, millimetres).astype(np.uint16)


def shared_files(originals: list[Original]) -> Iterator[SharedFile]:
    ordered = sorted(originals, key=lambda each: str(each.origin.parent))
    for _, group in groupby(ordered, lambda each: str(each.origin.parent)):
        members = list(group)
        yield from _meta_files(_meta_of(members[0]), [each.record["source_metadata"] for each in members])
        yield from _spare_content(_meta_of(members[0]), members)


def _meta_files(meta: _Meta, kept: list[dict[str, Any]]) -> Iterator[SharedFile]:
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


def _spare_content(meta: _Meta, members: list[Original]) -> Iterator[SharedFile]:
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
