"""Faults in real tactile video, played to and fro with React's repeats, and in depth made from a camera's grey."""

from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np

import epireel
from epireel.converters.api import Encoder
from epireel.schema.spans import Array

from .episodes import Episode, Planted
from .in_pictures import Random, length_of, noise_maker

_ROWS = 240
_ENCODER = Encoder("libx264", "yuv444p", (("crf", "18"), ("preset", "veryfast")))
_KINDS = (None, "frozen", "spike", "frozen", None, "no_contact")


def read_clip(path: Path) -> Array:
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def add_gel(
    writer: epireel.Writer, name: str, clip: Array, number: int, scratch: Path, random: Random
) -> list[Planted]:
    kind, noisy = _KINDS[number // 2 % len(_KINDS)], noise_maker((clip.shape[1], 3 * clip.shape[2]), random)
    places = np.abs((random.integers(len(clip)) + np.arange(_ROWS)) % (2 * len(clip) - 2) - (len(clip) - 1))
    # A sensor at its own rate: 40% to 72% of the rows repeat the one before.
    ticks = (np.arange(_ROWS) * random.uniform(0.28, 0.6) + random.uniform(0, 0.4, _ROWS)).astype(int)
    shown = np.maximum.accumulate(ticks).searchsorted(np.maximum.accumulate(ticks))
    fresh = {
        row: noisy(clip[0 if kind == "no_contact" else places[row]].reshape(clip.shape[1], -1)) for row in set(shown)
    }
    frames = [fresh[row].reshape(clip.shape[1:]) for row in shown]
    start, stop = (0, _ROWS) if kind in (None, "no_contact") else next(_places(kind, clip[places], shown, random))
    for row in range(start, stop) if kind in ("frozen", "spike") else ():
        frames[row] = frames[start - 1] if kind == "frozen" else cv2.add(frames[row], (40, 40, 40, 0))
    _ENCODER.write(scratch / "gel.mp4", frames)
    writer.add(name, fps=30, streams={"gel": scratch / "gel.mp4"}, tactile="gel")
    return [Planted(f"touch: {kind}", (kind,), "gel", start, stop)] if kind else []


def _places(kind: str, frames: Array, shown: Array, random: Random) -> Iterator[tuple[int, int]]:
    """A freeze goes where the gel changes meanwhile: a 200th of it, by 15 levels."""
    while True:
        start = int(shown[random.integers(20, _ROWS - 80)]) + 1
        stop = start + (length_of(random, 30, 2) if kind == "frozen" else int(random.integers(1, 11)))
        if kind != "frozen" or np.mean(cv2.absdiff(frames[start - 1], frames[shown[stop - 1]]) > 15) > 0.005:
            yield start, stop


def add_depth(writer: epireel.Writer, name: str, episode: Episode, random: Random) -> list[Planted]:
    start, length = int(random.integers(20, 60)), length_of(random, episode.fps, 2)
    frames = []
    for row, planes in zip(range(150), episode.frames(), strict=False):
        depth = 400 + 8 * planes[: len(planes) * 2 // 3 : 4, ::4].astype(np.uint16)
        frames.append(depth * (random.random(depth.shape) > (0.93 if start <= row < start + length else 0.15)))
    writer.add(name, fps=episode.fps, streams={"depth": np.stack(frames)})
    return [Planted("empty_depth", ("empty_depth",), "depth", start, start + length)]
