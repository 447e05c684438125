"""The cameras, their clocks, and which frame of each goes with which row."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..api import (
    SourceError,
    Span,
    VideoFile,
    nearest,
    read_times,
    slug,
    spans_where,
)
from .names import TIMES_SUFFIX, VIDEO_SUFFIX
from .nodes import side_of

GAP_PERIODS = 2


@dataclass(frozen=True)
class Camera:
    name: str
    video: VideoFile
    times_ns: NDArray[Any]
    """As recorded, so maybe not one for each frame."""
    is_estimated: bool

    @property
    def frame_times_ns(self) -> NDArray[Any]:
        return self.times_ns[: self.video.count]

    def paired(self, row_times_ns: NDArray[Any], align: str) -> tuple[NDArray[Any], list[Span]]:
        """The frame that each row shows, and the rows that it does not fit."""
        if align == "index":
            rows = np.arange(len(row_times_ns))
            return rows.clip(max=self.video.count - 1), spans_where(rows >= self.video.count, self.ended)
        times = self.frame_times_ns
        frames = nearest(times, row_times_ns)
        period = np.median(np.diff(times)) if len(times) > 1 else 1e9 / self.video.rate
        return frames, spans_where(np.abs(times[frames] - row_times_ns) > GAP_PERIODS * period, f"{self.name}_gap")

    @property
    def ended(self) -> str:
        return f"{self.name}_ended"


def open_videos(paths: dict[str, Path], salvage: bool) -> dict[str, VideoFile]:
    """By node name."""
    videos = {name: path for name, path in paths.items() if name.endswith(VIDEO_SUFFIX)}
    return {name.removesuffix(VIDEO_SUFFIX): VideoFile(path, name, salvage) for name, path in videos.items()}


def read_cameras(videos: dict[str, VideoFile], paths: dict[str, Path], start_ns: int | None) -> list[Camera]:
    """The camera that gives the rows comes first. `start_ns` is where estimated times begin."""
    cameras: dict[str, Camera] = {}
    for node, video in videos.items():
        name, path = slug(node), paths.get(node + TIMES_SUFFIX)
        if name in cameras:
            raise SourceError(f"{video.path} and {cameras[name].video.path} would both be the stream {name}.")
        if path is None and start_ns is None:
            raise SourceError(f"{video.path} has no timestamps, and nothing says when the episode began.")
        times = (
            _read_times(path)
            if path
            else (start_ns or 0) + np.round(np.arange(video.count) * 1e9 / float(video.rate)).astype(np.int64)
        )
        cameras[name] = Camera(name, video, times, path is None)
    return sorted(cameras.values(), key=lambda c: (c.name != "camera_top", "top" not in c.name, bool(side_of(c.name))))


def _read_times(path: Path) -> NDArray[Any]:
    times = read_times(path)
    if len(backward := np.flatnonzero(np.diff(times) < 0)):
        raise SourceError(f"{path} is out of order: time runs backward at frame {backward[0] + 1}.")
    return times
