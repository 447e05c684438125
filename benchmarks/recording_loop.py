"""One control loop, for epireel's recorder and for LeRobot's. Each side runs it in its own environment."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

FPS, CAMERAS, JOINTS = 30, ("top", "left", "right"), 14
Add = Callable[[dict[str, Any], Any], None]


def pictures_of(clip: Any, row: int) -> dict[str, Any]:
    """The clip forward and back, so that it has no cut. Each camera starts elsewhere."""
    period = 2 * len(clip) - 2
    places = [(row + number * period // 5) % period for number in range(len(CAMERAS))]
    return {camera: clip[min(place, period - place)] for camera, place in zip(CAMERAS, places, strict=True)}


@contextmanager
def _epireel(out: str) -> Iterator[Add]:
    import epireel

    with epireel.recorder(out, fps=FPS) as recorder, recorder.episode("bench/loop", task="bench") as episode:
        yield lambda pictures, joints: episode.add(streams=pictures, state=joints, action=joints)


@contextmanager
def _lerobot(out: str) -> Iterator[Add]:
    """With streaming encoding, and told to drop no frame."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    video = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    vectors = ("observation.state", "action")
    features = {f"observation.images.{camera}": video.copy() for camera in CAMERAS}
    features |= {name: {"dtype": "float32", "shape": (JOINTS,), "names": None} for name in vectors}
    dataset = LeRobotDataset.create(
        "local/bench", FPS, features, out, streaming_encoding=True, encoder_drop_on_full=False
    )

    def add(pictures: dict[str, Any], joints: Any) -> None:
        frame = {f"observation.images.{camera}": picture for camera, picture in pictures.items()}
        dataset.add_frame({**frame, **dict.fromkeys(vectors, joints), "task": "bench"})

    yield add
    dataset.save_episode()
    dataset.finalize()


def main(side: str, clip_file: str, rows: str, out: str) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    clip, waits, costs = np.load(clip_file), [], []
    with {"epireel": _epireel, "lerobot": _lerobot}[side](out) as add:
        cpu, began = time.process_time(), time.perf_counter()
        for row in range(int(rows)):
            time.sleep(max(0, began + row / FPS - time.perf_counter()))
            pictures, joints = pictures_of(clip, row), np.full(JOINTS, row, np.float32)
            before, used = time.perf_counter(), time.thread_time()
            add(pictures, joints)
            waits.append(time.perf_counter() - before)
            costs.append(time.thread_time() - used)
        ended = time.perf_counter()
    times = os.times()
    figures = {
        "add_ms": (1e3 * np.percentile(waits, [50, 99, 100])).tolist(),
        "add_cpu_ms": 1e3 * np.percentile(costs, 99),
        "rate": (len(waits) - 1) / (ended - began),
        "ending_s": time.perf_counter() - ended,
        "cpu_s": time.process_time() - cpu + times.children_user + times.children_system,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
