"""Recording three 640x480 cameras at 30 Hz on two cores, beside LeRobot's recorder."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

import epireel
from epireel.schema.spans import Array

from . import recording_loop
from .measure import Bench, run, size_of
from .peers import HAS_LEROBOT
from .recording_loop import CAMERAS, FPS, pictures_of

_ROWS, _CLIP_FRAMES, _COMPARED_EVERY = 450, 300, 7
_LEROBOT_PYTHON = Path(__file__).parents[1] / ".venv-lerobot" / "bin" / "python"


def recording(bench: Bench) -> None:
    """One round: it has 450 calls of `add`, and takes its 15 s by the clock."""

    def make(folder: Path) -> None:
        np.save(folder / "clip.npy", list(bench.footage.frames(0, _CLIP_FRAMES)))

    clip = bench.footage.made("recording", make) / "clip.npy"
    ours = _loop(sys.executable, "epireel", clip, out := bench.scratch("recorded"))
    episode = epireel.open(out)[0]
    _tell(bench, "epireel", ours, out, clip, {camera: episode[camera] for camera in CAMERAS}, has_goals=True)
    if HAS_LEROBOT:
        theirs = _loop(_LEROBOT_PYTHON, "lerobot", clip, out := bench.scratch("recorded by LeRobot"))
        videos = {camera: _decoded(next(out.glob(f"videos/*.{camera}/*/*.mp4"))) for camera in CAMERAS}
        _tell(bench, "LeRobot", theirs, out, clip, videos, has_goals=False)


def _loop(python: object, side: str, clip: Path, out: Path) -> Any:
    return json.loads(run(python, "-P", recording_loop.__file__, side, clip, _ROWS, out).output.splitlines()[-1])


def _decoded(path: Path) -> Iterable[Array]:
    with av.open(str(path)) as container:
        yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


def _tell(
    bench: Bench, side: str, figures: Any, out: Path, clip_file: Path, videos: dict[str, Any], has_goals: bool
) -> None:
    def tell(what: str, value: float, detail: str = "", **goal: float) -> None:
        bench.tell(f"recording, {side}: {what}", value, detail, **(goal if has_goals else {}))

    clip, count, qualities = np.load(clip_file, mmap_mode="r"), 0, []
    for camera, frames in videos.items():
        for row, frame in enumerate(frames):
            count += 1
            if row % _COMPARED_EVERY == 0:
                qualities.append(cv2.PSNR(frame, np.array(pictures_of(clip, row)[camera])))
    median, high, longest = figures["add_ms"]
    tell("add, 99th percentile, ms", high, f"median {median:.2f}, longest {longest:.1f}", most=2)
    tell("add, 99th percentile of its CPU time, ms", figures["add_cpu_ms"])
    tell("rows a second", figures["rate"], least=0.99 * FPS)
    tell("frames stored / given", count / (len(CAMERAS) * _ROWS), least=1)
    tell("from the last row to the end, s", figures["ending_s"])
    tell("CPU s for each second recorded", figures["cpu_s"] * FPS / _ROWS, most=2)
    tell("PSNR, dB", float(np.mean(qualities)), f"lowest {min(qualities):.1f}")
    tell("MB a minute", size_of(out) / 1e6 * 60 * FPS / _ROWS)
