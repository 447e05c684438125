"""The cameras, their clocks, and which frame of each goes with which row."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...common.text import slug
from ...schema import limits, spans
from ...schema.errors import SourceError
from ...schema.record import Span, spans_where
from ...schema.spans import Array
from ..formats.inputs import first_out_of_order, require_file, require_rows, seconds_to_ns, times_from_rate
from ..formats.video_file import VideoFile
from .nodes import side_of
from .source import TIMES_SUFFIX, VIDEO_SUFFIX

GAP_PERIODS = 2


@dataclass(frozen=True)
class Camera:
    name: str
    video: VideoFile
    times_ns: Array
    """As recorded, so maybe not one for each frame."""
    is_estimated: bool

    @property
    def frame_times_ns(self) -> Array:
        return self.times_ns[: self.video.count]

    def paired(self, row_times_ns: Array, align: str) -> tuple[Array, list[Span]]:
        """The frame that each row shows, and the rows that it does not fit."""
        if align == "index":
            rows = np.arange(len(row_times_ns))
            return rows.clip(max=self.video.count - 1), spans_where(rows >= self.video.count, self.ended)
        times = self.frame_times_ns
        frames = spans.nearest(times, row_times_ns)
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
        times = _read_times(path) if path else times_from_rate(video.count, float(video.rate), start_ns or 0)
        cameras[name] = Camera(name, video, times, path is None)
    return sorted(cameras.values(), key=lambda c: (c.name != "camera_top", "top" not in c.name, bool(side_of(c.name))))


def _read_times(path: Path) -> Array:
    require_file(path)
    try:
        seconds = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(seconds, np.ndarray):
            raise ValueError("it is an archive")
    except (ValueError, EOFError, OverflowError, SyntaxError) as error:
        raise SourceError(f"{path} is not a whole NumPy array of numbers: {str(error).partition('. ')[0]}.") from None
    require_rows(min(seconds.size, limits.ROWS + 1), path)
    times = seconds_to_ns(seconds, path)
    if (frame := first_out_of_order(times)) is not None:
        raise SourceError(f"{path} is out of order: time runs backward at frame {frame}.")
    return times
