"""LeRobot's side, with its best settings. It runs in LeRobot's environment, and imports epireel only for a link."""

import importlib
import json
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.streaming_dataset import StreamingLeRobotDataset
from torch.utils.data import DataLoader

KEYS = {camera: f"observation.images.{camera}" for camera in ("top", "left", "right")}
_VECTORS = ("observation.state", "action")
_BATCH = 64


def _video_feature(height: int, width: int) -> dict[str, Any]:
    return {"dtype": "video", "shape": (height, width, 3), "names": ["height", "width", "channels"]}


def write(source: str, out: str, codec: str = "") -> None:
    """The same pictures, in its default codec unless one is given. It is spared reading the MCAP files."""
    from lerobot.configs.video import RGBEncoderConfig

    encoder = RGBEncoderConfig(vcodec=codec) if codec else None
    features = {key: _video_feature(480, 640) for key in KEYS.values()}
    vectors = {name: np.zeros(14, np.float32) for name in _VECTORS}
    features |= {name: {"dtype": "float32", "shape": (14,), "names": None} for name in vectors}
    dataset = LeRobotDataset.create(
        "local/bench", 30, features, out, rgb_encoder=encoder, streaming_encoding=True, encoder_drop_on_full=False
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


def shrink(source: str, episodes: str, side: str, out: str) -> None:
    """Its first episodes, with square pictures, in LeRobot's default encoding."""
    whole, size = open_dataset(source, 1), (int(side), int(side))
    cameras = whole.meta.camera_keys
    features = {key: whole.features[key] for key in _VECTORS}
    features |= {key: _video_feature(*size) for key in cameras}
    dataset = LeRobotDataset.create(
        "local/bench", whole.fps, features, out, streaming_encoding=True, encoder_drop_on_full=False
    )
    for number in range(int(episodes)):
        episode = whole.meta.episodes[number]
        for row in range(episode["dataset_from_index"], episode["dataset_to_index"]):
            item = whole[row]
            frames = {key: item[key].permute(1, 2, 0).numpy() for key in cameras}
            pictures = {key: cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for key, frame in frames.items()}
            dataset.add_frame({**pictures, **{key: item[key].numpy() for key in _VECTORS}, "task": "bench"})
        dataset.save_episode()
    dataset.finalize()


def open_dataset(root: str, rows: int, is_streaming: bool = False) -> Any:
    """Its meta/info.json says whether it is Parquet and MP4, Lance, or a link."""
    info = json.loads(Path(root, "meta/info.json").read_text())
    if info.get("storage_format") == "epireel":
        importlib.import_module("epireel.integrations.lerobot")
    keys = [*(key for key, feature in info["features"].items() if feature["dtype"] == "video"), *_VECTORS]
    deltas = {key: [row / info["fps"] for row in range(rows)] for key in keys}
    options = {"delta_timestamps": deltas if rows > 1 else None, "return_uint8": True, "video_backend": "torchcodec"}
    return (StreamingLeRobotDataset if is_streaming else LeRobotDataset)("local/bench", root, **options)


@cache
def _warm(root: str, rows: int) -> Any:
    """It has met every episode, so all its decoders are open."""
    dataset = open_dataset(root, rows)
    for number in np.linspace(0, len(dataset) - 1, 2 * dataset.num_episodes, dtype=int).tolist():
        dataset[number]
    return dataset


def random(root: str, rows: int, count: int, seed: int) -> float:
    """CPU seconds a window, in whole batches as a DataLoader asks for them."""
    dataset, size = _warm(root, rows), max(1, _BATCH // rows)
    batches = np.random.default_rng(seed).integers(len(dataset), size=(max(1, count // size), size))
    began = time.process_time()
    for numbers in batches.tolist():
        dataset.__getitems__(numbers)
    return (time.process_time() - began) / batches.size


def streaming(root: str, rows: int, count: int) -> float:
    """CPU seconds a window, once it is under way."""
    items = iter(open_dataset(root, rows, is_streaming=True))
    _use_up(items, _BATCH)
    began = time.process_time()
    _use_up(items, count)
    return (time.process_time() - began) / count


def loader(root: str, is_streaming: bool, workers: int, batches: int) -> float:
    """Wall seconds a single row through a DataLoader, once it is under way."""
    dataset = open_dataset(root, 1, is_streaming)
    context = "spawn" if workers else None  # Lance cannot be forked
    items = iter(DataLoader(dataset, _BATCH, not is_streaming, num_workers=workers, multiprocessing_context=context))
    _use_up(items, 4)
    began = time.perf_counter()
    _use_up(items, batches)
    return (time.perf_counter() - began) / (batches * _BATCH)


def _use_up(items: Iterator[Any], count: int) -> None:
    for _ in range(count):
        next(items)


def serve() -> None:
    """Answers each line, which names a function and its arguments."""
    torch.set_num_threads(1)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), flush=True)


def dump(root: str, every: str, rows: str, out: str) -> None:
    dataset = open_dataset(root, 1)
    items = (dataset[row] for row in range(0, int(rows), int(every)))
    np.save(out, np.array([[item[key].permute(1, 2, 0).numpy() for key in KEYS.values()] for item in items]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
