"""Measurements that need a fresh process. Each prints its result as JSON."""

import io
import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

KARMA_KEYS = ["camera_top", "camera_left", "camera_right", "state", "action"]
REACT_KEYS = [
    "view_left",
    "view_middle",
    "view_right",
    "tactile_left",
    "tactile_right",
    "sensor_left_pose",
    "sensor_right_pose",
]


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _windows(store: str, rows: str) -> Any:
    import epireel

    opened = epireel.open(store)
    return opened.windows(int(rows), keys=REACT_KEYS if len(opened.select(source="react")) else KARMA_KEYS)


def epoch(store: str, rows: str, seed: str) -> dict[str, Any]:
    """A whole shuffled epoch, the filling of its buffer included."""
    import psutil

    shuffled, order, memory = _windows(store, rows).shuffled(int(seed)), [], []
    process, cpu, wall = psutil.Process(), time.process_time(), time.perf_counter()
    for number, sample in enumerate(shuffled):
        order.append((sample["episode"], sample["frame_start"]))
        if number % (len(shuffled) // 10) == 0:
            memory.append(process.memory_info().rss / 1e6)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    return {"cpu": cpu / len(order), "wall": wall / len(order), "order": order, "memory": memory, "peak": _peak_mb()}


def loader_order(store: str, workers: str) -> list[tuple[str, int]]:
    from torch.utils.data import DataLoader

    def places(batch: list[dict[str, Any]]) -> list[tuple[str, int]]:
        return [(sample["episode"], sample["frame_start"]) for sample in batch]

    shuffled = _windows(store, "1").shuffled(0, batch_size=64)
    return [place for batch in DataLoader(shuffled, 64, num_workers=int(workers), collate_fn=places) for place in batch]


def random_windows(store: str, rows: str, count: str, seed: str) -> float:
    import warnings

    import numpy as np

    import epireel

    warnings.simplefilter("ignore")
    keys = [key for key in _windows(store, rows).keys() if key not in ("episode", "frame_start")]  # noqa: SIM118
    windows = epireel.open(store).windows(int(rows), step=1, keys=keys)
    numbers, warm_up = (
        np.random.default_rng(int(seed)).integers(len(windows), size=int(count) + 16),
        min(16, int(count) // 4),
    )
    for number in numbers[:warm_up]:
        windows[number]
    began = time.process_time()
    for number in numbers[16:]:
        windows[number]
    return (time.process_time() - began) / int(count)


def bare_loop(folder: str, to_rgb: str) -> float:
    """CPU seconds to decode a folder's videos in order, with PyAV alone."""
    import av

    began = time.process_time()
    for path in sorted(Path(folder).rglob("*.mp4")):
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for frame in container.decode(video=0):
                if to_rgb == "rgb":
                    frame.to_ndarray(format="rgb24")
    return time.process_time() - began


def bytes_read(dataset: str, out: str) -> int:
    """From a LeRobot dataset's videos and tables, as it is converted. FFmpeg and Arrow are given files that count."""
    import av
    import pyarrow as pa

    import epireel

    counts = {str(path): 0 for part in ("data", "videos") for path in Path(dataset, part).rglob("file-*")}

    class Counting(io.FileIO):
        def read(self, size: int | None = -1) -> bytes:
            data = super().read(size)
            counts[self.name] += len(data)
            return data

    def is_shared(file: object) -> bool:
        return isinstance(file, str | bytes) and os.fsdecode(file) in counts

    open_video, open_table = av.open, pa.OSFile
    av.open = lambda file, *rest, **options: open_video(Counting(file) if is_shared(file) else file, *rest, **options)
    pa.OSFile = lambda file: pa.PythonFile(Counting(os.fsdecode(file)), "r") if is_shared(file) else open_table(file)
    epireel.convert(dataset, out, workers=1, progress=False)
    if not all(counts.values()):
        raise RuntimeError(f"Some files were read in a way that is not counted: {counts}")
    return sum(counts.values())


def open_and_count(store: str) -> dict[str, float]:
    """From before `import epireel`."""
    began = time.perf_counter()
    import epireel

    count = len(epireel.open(store).select(source="karma").windows(16, step=1))
    return {"wall": time.perf_counter() - began, "peak": _peak_mb(), "windows": count}


def one_window(store: str, *numbers: str) -> None:
    import epireel

    windows = epireel.open(store).windows(16, step=1, keys=KARMA_KEYS)
    for number in numbers:
        windows[int(number)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
