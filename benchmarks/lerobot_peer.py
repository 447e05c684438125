"""LeRobot's side, with its best settings. It runs in LeRobot's environment, and does not import epireel."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

KEYS = {camera: f"observation.images.{camera}" for camera in ("top", "left", "right")}


def write(source: str, out: str) -> None:
    """The same pictures. It is spared reading the MCAP files."""
    features: dict[str, Any] = {
        key: {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
        for key in KEYS.values()
    }
    vectors = {name: np.zeros(14, np.float32) for name in ("observation.state", "action")}
    features |= {name: {"dtype": "float32", "shape": (14,), "names": None} for name in vectors}
    dataset = LeRobotDataset.create(
        "local/bench", 30, features, out, streaming_encoding=True, encoder_drop_on_full=False
    )
    for episode in sorted(Path(source).glob("*/episode_*")):
        videos = [av.open(str(episode / f"camera_{camera}-images-rgb.mp4")) for camera in KEYS]
        for frames in zip(*(video.decode(video=0) for video in videos), strict=True):
            pictures = {key: frame.to_ndarray(format="rgb24") for key, frame in zip(KEYS.values(), frames, strict=True)}
            dataset.add_frame({**pictures, **vectors, "task": "bench"})
        dataset.save_episode()
    dataset.finalize()


def repeat(source: str, times: str, out: str) -> None:
    from lerobot.datasets.aggregate import aggregate_datasets

    aggregate_datasets(["local/bench"] * int(times), "local/bench", [Path(source)] * int(times), Path(out))


def _open(root: str, rows: int) -> Any:
    """Its meta/info.json says whether it is Parquet and MP4, or Lance."""
    deltas = {key: [row / 30 for row in range(rows)] for key in (*KEYS.values(), "observation.state", "action")}
    options = {"delta_timestamps": deltas if rows > 1 else None, "return_uint8": True, "video_backend": "torchcodec"}
    return LeRobotDataset("local/bench", root, **options)


def serve() -> None:
    """For each line (root, rows, count, seed): CPU seconds for one random window, after a warm-up."""
    torch.set_num_threads(1)
    for line in sys.stdin:
        root, rows, count, seed = json.loads(line)
        dataset = _open(root, rows)
        numbers = np.random.default_rng(seed).integers(len(dataset), size=count + 16).tolist()
        read = dataset.__getitems__  # whole batches, as a DataLoader asks for them
        read(numbers[:16])
        began, batch = time.process_time(), max(1, 32 // rows)
        for first in range(16, len(numbers), batch):
            read(numbers[first : first + batch])
        print(json.dumps((time.process_time() - began) / count), flush=True)


def dump(root: str, every: str, rows: str, out: str) -> None:
    dataset = _open(root, 1)
    items = (dataset[row] for row in range(0, int(rows), int(every)))
    np.save(out, np.array([[item[key].permute(1, 2, 0).numpy() for key in KEYS.values()] for item in items]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
