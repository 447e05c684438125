"""Writes a LeRobot v3.0 dataset, whose episodes share one table and one video for each camera."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.converters.api import Encoder, scene

_FPS = 30
_EPISODES = 2
_CAMERAS = {"observation.images.front": 0.0, "observation.images.side": 1.0}
_ENCODER = Encoder("libx264", "yuv420p", (("crf", "23"), ("g", "2")))
_JOINTS = ["shoulder", "elbow", "wrist", "gripper"]
_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"


def write_samples(folder: Path, seconds: float, size: tuple[int, int]) -> None:
    root, length = folder / "lerobot" / "press_cube", round(seconds * _FPS)
    index = np.arange(_EPISODES * length)
    episodes, frames = np.divmod(index, length)
    first = _NUMBERED.format(chunk_index=0, file_index=0)
    features: dict[str, Any] = {}
    for key, angle in _CAMERAS.items():
        pictures = (
            scene.view(frame / _FPS, size, angle, episode) for episode, frame in zip(episodes, frames, strict=True)
        )
        _ENCODER.write(root / "videos" / key / f"{first}.mp4", pictures, _FPS)
        features[key] = {"dtype": "video", "shape": [*size, 3], "names": ["height", "width", "channels"]}
    rows: dict[str, Any] = {}
    for key, ahead in (("observation.state", 0), ("action", 3)):
        rows[key] = pa.array([_pose((frame + ahead) / _FPS) for frame in frames], pa.list_(pa.float32()))
        features[key] = {"dtype": "float32", "shape": [len(_JOINTS)], "names": _JOINTS}
    counters = {"timestamp": (frames / _FPS).astype(np.float32), "frame_index": frames, "episode_index": episodes}
    counters |= {"index": index, "task_index": 0 * index}
    features |= {key: {"dtype": str(values.dtype), "shape": [1], "names": None} for key, values in counters.items()}
    tasks = pa.table({"task_index": [0], "task": ["press the cube"]})
    entries = pa.Table.from_pylist([_entry(number, length) for number in range(_EPISODES)])
    for name, table in {
        f"data/{first}": pa.table(rows | counters),
        f"meta/episodes/{first}": entries,
        "meta/tasks": tasks,
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / f"{name}.parquet")
    info = {"codebase_version": "v3.0", "robot_type": "sample_arm", "fps": _FPS, "features": features}
    info |= {"total_episodes": _EPISODES, "total_frames": len(index), "total_tasks": 1}
    info |= {"data_path": f"data/{_NUMBERED}.parquet", "video_path": f"videos/{{video_key}}/{_NUMBERED}.mp4"}
    (root / "meta" / "info.json").write_text(json.dumps(info, indent=4))


def _pose(seconds: float) -> list[float]:
    up = scene.lift(seconds)
    return [0.3 * math.sin(seconds), 0.9 - 0.4 * up, 0.7 + 0.3 * up, 0.4 + 0.6 * up]


def _entry(number: int, length: int) -> dict[str, Any]:
    entry: dict[str, Any] = {"episode_index": number, "tasks": ["press the cube"], "length": length}
    entry |= {"dataset_from_index": number * length, "dataset_to_index": (number + 1) * length}
    for prefix in ("data", *(f"videos/{key}" for key in _CAMERAS)):
        entry |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": 0}
    for key in _CAMERAS:
        entry[f"videos/{key}/from_timestamp"] = number * length / _FPS
        entry[f"videos/{key}/to_timestamp"] = (number + 1) * length / _FPS
    return entry
