"""The reference reading of a React episode, with pyarrow and a full decode.

It takes the tactile shift and the up axis from the record, and applies the shift row by row.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from epireel.converters.api import (
    Original,
    PlainEpisode,
    PlainStream,
    PlainVideo,
    SharedFile,
    SourcePath,
    as_float32,
    python_values,
    read_json_object,
    read_json_objects,
    strict_json,
)
from epireel.converters.react.task_folder import TABLE

_NO_POSE = [None] * 7


def read(original: Original, paths: dict[str, Path]) -> PlainEpisode:
    with pq.ParquetFile(paths[TABLE]) as file:
        table = file.read(use_threads=False)
    own = {name: python_values(table[name]) for name in table.column_names}
    count, lag = len(table), original.record["decisions"]["tactile_shift"]["ours"]
    later = [min(row + lag, count - 1) for row in range(count)]
    tactile = {name: values for name, values in own.items() if name.startswith(("tactile_", "force_"))}
    pushed_out = [
        {"source_index": row, **{name: values[row] for name, values in tactile.items()}}
        for row in range(min(lag, count))
    ]
    own |= {name: [values[row] for row in later] for name, values in tactile.items()}
    streams, not_kept = {}, []
    for name in sorted(paths.keys() - {TABLE}):
        video = PlainVideo(paths[name], name)
        streams[Path(name).stem] = PlainStream(video.frames, later if name.startswith("tactile_") else range(count))
        not_kept += video.unheld
    sides = zip(own["sensor_left_pose"], own["sensor_right_pose"], strict=True)
    poses = [(left or _NO_POSE, right or _NO_POSE) for left, right in sides]
    actions, valid = _actions(own, original.record, count)
    if "timestamp" in own:
        times = [int(float(second) * 1e9) for second in own["timestamp"]]
    else:
        times = [round(row * 1e9 / 30) for row in range(count)]
    space = f"react/{original.record['decisions']['up_axis']}-up-next-poses"
    metadata = {key.decode(errors="replace"): value for key, value in (table.schema.metadata or {}).items()}
    return PlainEpisode(
        common={
            "timestamp_ns": times,
            "state": [as_float32(left + right) for left, right in poses],
            "state_valid": [[_is_tracked(left)] * 7 + [_is_tracked(right)] * 7 for left, right in poses],
            "action": actions,
            "action_valid": valid,
        },
        streams=streams,
        own=dict(own),
        signals={"tactile_before_shift": pushed_out} if lag else {},
        metadata={"parquet": {key: value for key, value in metadata.items() if key != "pandas"}},
        described={"action": {"space": space}} if any(actions) else {},
        compared={TABLE: table.column_names},
        unheld=not_kept,
    )


def shared_files(originals: list[Original]) -> list[SharedFile]:
    tasks: dict[str, tuple[SourcePath, dict[str, list[dict[str, Any]]]]] = {}
    for original in originals:
        table = original.recording.files[TABLE]
        task = table.parent.parent.parent
        records = tasks.setdefault(str(task), (task, defaultdict(list)))[1]
        records[f"{table.parent.name}/{table.name.removesuffix('.parquet')}"].append(original.record)
    return [file for task, records in tasks.values() for file in _index_files(task, records)]


def _actions(own: dict[str, list[Any]], record: dict[str, Any], count: int) -> tuple[list[Any], list[bool]]:
    """Each row's action, and whether it is valid. Takes its column out of `own`, unless float32 would lose digits."""
    if record["action"]["space"] is None:
        return [None] * count, [False] * count
    given = [values or [None] * len(record["action"]["names"]) for values in own["action"]]
    actions = as_float32(given)
    if np.array_equal(np.array(given, np.float64), actions, equal_nan=True):
        del own["action"]
    flags = [own[name] for name in own if name in ("action_valid", "action_valid_left", "action_valid_right")]
    return actions, [
        all(map(math.isfinite, values)) and all(_is_set(flag[row]) for flag in flags)
        for row, values in enumerate(actions)
    ]


def _is_tracked(pose: list[Any]) -> bool:
    return all(value is not None and math.isfinite(value) for value in pose) and any(pose[3:])


def _is_set(flag: Any) -> bool:
    return isinstance(flag, str) or bool((np.array(flag, np.float64) > 0).all())


def _index_files(task: SourcePath, records: dict[str, list[dict[str, Any]]]) -> Iterator[SharedFile]:
    def compared(name: str, field: str, entries: dict[str, Any]) -> SharedFile:
        file = SharedFile((task / name).in_any_case())
        for key, kept in records.items():
            if any(
                (record["source_metadata"].get(field) or None) != (strict_json(entries.get(key)) or None)
                for record in kept
            ):
                file.differing.append(f"the entry of {key}")
        return file

    for name, field in (("bad_frames.json", "bad_frames"), ("splits.json", "splits")):
        if (content := read_json_object((task / name).in_any_case())) is not None:
            yield compared(name, field, content["episodes"])
    if (content := read_json_object((task / "segments.json").in_any_case())) is not None:
        ranges = defaultdict(list)
        for segment in content["segments"]:
            ranges[segment["source_episode"]].append(segment.get("frame_range"))
        yield compared("segments.json", "segments", ranges)
    if (lines := read_json_objects((task / "episodes.jsonl").in_any_case())) is not None:
        yield compared("episodes.jsonl", "episodes", {line["episode"]: line for line in lines})
