"""Measurements that need a fresh process. Each prints its result as JSON."""

import importlib
import io
import json
import os
import resource
import sys
import time
from pathlib import Path

KARMA_KEYS = ["camera_top", "camera_left", "camera_right", "state", "action"]


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def bare_loop(folder: str) -> float:
    """CPU seconds to decode a folder's videos in order, with PyAV alone and without RGB."""
    import av

    began = time.process_time()
    for path in sorted(Path(folder).rglob("*.mp4")):
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for _ in container.decode(video=0):
                pass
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
    name, *arguments = sys.argv[1:]
    measure = globals().get(name) or getattr(importlib.import_module("benchmarks.reading_probes"), name)
    print(json.dumps(measure(*arguments)))
