"""Writes a React task folder as its producer does."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.converters.api import Encoder, scene
from epireel.converters.react.describe import good_runs
from epireel.converters.react.latency import LAG

ENCODER = Encoder("libx264", "yuv444p", (("crf", "18"),))
DEPTH_ENCODER = Encoder("ffv1", "gray16le")
_VIEWS = {"left": -1.0, "middle": 0.0, "right": 1.0}


def write_samples(root: Path, seconds: float, size: tuple[int, int]) -> None:
    """One episode from before the rig's fix, uncorrected, whose touch lags its contact; and one from after."""
    task, frames = root / "react" / "data" / "press_cube", round(30 * seconds)
    old, new = "2026-05-10/episode_000", "2026-09-14/episode_000"
    _write_episode(task, old, frames, size, lag=LAG, cube=2)
    _write_episode(task, new, frames, size, lag=0, cube=1)
    spike, loss = frames * 3 // 5, frames // 2
    write_index(
        task,
        {old: (frames, {"intensity_spikes": [[spike, spike + 6]]}), new: (frames, {"ot_loss_L": [[loss, loss + 8]]})},
    )
    write_calibration(task / "calibration", size)


def write_index(task: Path, episodes: dict[str, tuple[int, dict[str, list[list[int]]]]]) -> None:
    """`episodes` has each key's length and its bad intervals."""
    segments, lines = [], []
    for key, (frames, faults) in episodes.items():
        bad = [(max(first, 0), last + 1) for pairs in faults.values() for first, last in pairs]
        clean = [(start, stop) for start, stop in good_runs(bad, frames) if stop - start >= 16]
        segments += [
            {"source_episode": key, "segment_idx": number, "frame_range": [start, stop - 1], "n_frames": stop - start}
            for number, (start, stop) in enumerate(clean)
        ]
        lines.append({"episode": key, "date": key[:10], "n_frames": frames, "active_sensors": ["left", "right"]})
    entries = {key: {"n_frames": frames, **faults} for key, (frames, faults) in episodes.items()}
    (task / "bad_frames.json").write_text(json.dumps({"episodes": entries}, indent=1))
    (task / "segments.json").write_text(json.dumps({"schema": "segments_v2_video", "segments": segments}, indent=1))
    (task / "episodes.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_calibration(folder: Path, size: tuple[int, int]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    height, width = size
    intrinsics = {
        "fx": 0.95 * width,
        "fy": 0.95 * width,
        "ppx": width / 2,
        "ppy": height / 2,
        "width": width,
        "height": height,
    }
    for name in _VIEWS:
        camera = {"T_mocap_to_cam": np.eye(4).tolist(), "intrinsics": intrinsics, "camera_serial": f"sample-{name}"}
        (folder / f"T_mocap_to_cam_{name}.json").write_text(json.dumps(camera, indent=1))


def _write_episode(task: Path, key: str, frames: int, size: tuple[int, int], lag: int, cube: int) -> None:
    times = np.arange(frames) / 29.9
    forces = np.array([scene.pressure(t - lag / 29.9) for t in times])
    start = datetime.fromisoformat(key[:10]).replace(hour=14, tzinfo=UTC).timestamp()
    table: dict[str, Any] = {"frame_idx": np.arange(frames, dtype=np.int32), "timestamp": start + times}
    for name, angle in _VIEWS.items():
        ENCODER.write(task / "videos" / key / f"view_{name}.mp4", (scene.view(t, size, angle, cube) for t in times))
        DEPTH_ENCODER.write(task / "depth" / key / f"depth_{name}.mkv", (scene.depth(t, size, angle) for t in times))
    noise = np.random.default_rng(0).uniform(0, 0.2, frames)
    for side, sign in (("left", -1), ("right", 1)):
        ENCODER.write(task / "videos" / key / f"tactile_{side}.mp4", (scene.tactile(f, size, sign) for f in forces))
        poses = [[0.04 * sign, 0.1 + 0.2 * scene.lift(t), 0.3 - 0.05 * scene.lift(t), 0, 0, 0, 1] for t in times]
        table[f"sensor_{side}_pose"] = pa.array(poses, pa.list_(pa.float32()))
        for name, values in (("intensity", 12 * forces + noise), ("area", 0.3 * forces), ("mixed", 9 * forces)):
            table[f"tactile_{side}_{name}"] = values.astype(np.float32)
    (task / "meta" / key).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), task / "meta" / f"{key}.parquet")
