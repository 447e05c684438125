"""Real episodes in memory, and each written out again as a LeRobot dataset of its own, which any checker can read."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import epireel
from epireel.schema.spans import Array

ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "crf": "20"}),
    "av1": ("libsvtav1", {"preset": "12", "crf": "30", "g": "2"}),
}
"""As karma and React record, and as LeRobot does."""


class Planted(NamedTuple):
    kind: str
    checks: tuple[str, ...]
    """Any of these finds it."""
    key: str | None
    start: int
    stop: int
    element: str | None = None
    """Where one element of a vector has it, a finding must name that one."""


@dataclass
class Episode:
    name: str
    fps: float
    state: Array
    action: Array
    seconds: Array
    video: Path | None = None
    """Of its first camera."""
    planted: list[Planted] = field(default_factory=list)

    def frames(self) -> Iterator[Array]:
        """As 4:2:0 planes, one below the other."""
        with av.open(str(self.video)) as container:
            for frame, _ in zip(container.decode(video=0), self.state, strict=False):
                yield frame.to_ndarray(format="yuv420p")


def read_episodes(store: Path) -> list[Episode]:
    episodes = []
    for each in epireel.open(store):
        record, name = each.metadata, each.id.removeprefix("lerobot/").replace("/", "-")
        video = next((store / record["arrays"] / stream / "c.0.0.0.0" for stream in record["streams"]), None)
        episodes.append(Episode(name, record["fps"], each["state"], each["action"], each["timestamp_ns"] / 1e9, video))
    return episodes


def encode(path: Path, frames: Iterable[Array], fps: float, encoder: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(ENCODERS[encoder][0], round(fps), ENCODERS[encoder][1])
        for number, planes in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            if not number:
                stream.codec_context.width, stream.codec_context.height = frame.width, frame.height
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def video_path(root: Path, camera: str) -> Path:
    return root / "videos/chunk-000" / f"observation.images.{camera}" / "episode_000000.mp4"


def write_dataset(root: Path, episode: Episode) -> None:
    """Of version 2.1, with the videos that lie in it already."""
    count, vectors = len(episode.state), {"observation.state": episode.state, "action": episode.action}
    counters = {
        "timestamp": episode.seconds.astype(np.float32),
        "frame_index": np.arange(count),
        "index": np.arange(count),
    }
    counters |= dict.fromkeys(("episode_index", "task_index"), np.zeros(count, int))
    features = {
        name: {"dtype": "float32", "shape": [values.shape[1]], "names": None} for name, values in vectors.items()
    }
    features |= {name: {"dtype": str(values.dtype), "shape": [1], "names": None} for name, values in counters.items()}
    for video in sorted(root.glob("videos/*/*/*.mp4")):
        with av.open(str(video)) as container:
            context = container.streams.video[0].codec_context
            features[video.parent.name] = {"dtype": "video", "shape": [context.height, context.width, 3], "names": None}
    info = {"codebase_version": "v2.1", "robot_type": "planted", "fps": round(episode.fps), "chunks_size": 1000}
    info |= {"total_episodes": 1, "total_frames": count, "total_tasks": 1, "features": features}
    info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    (root / "data/chunk-000").mkdir(parents=True)
    lists = {name: pa.array(list(values.astype(np.float32))) for name, values in vectors.items()}
    pq.write_table(pa.table(lists | counters), root / "data/chunk-000/episode_000000.parquet")
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "planted"}))
    (root / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "tasks": ["planted"], "length": count}))
