"""The reference decode of LeRobot's videos and images, and which frame each row should show.

The rules are those of `clips` and `describe`, written a second time, so that a fault in either shows as a difference.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import (
    PlainStream,
    PlainVideo,
    SourceError,
    SourcePath,
    closest,
    remembered,
    rgb_converter,
)

_AS_CODED = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION


def paired(
    frames_s: list[float], lead_s: float, rows_s: list[float], fps: float
) -> tuple[list[int], list[int], list[int], int]:
    """Each row's frame, the rows past the last frame, the rows in a hole, and the frames to spare at the end."""
    rows, period = range(len(rows_s)), float(np.median(np.diff(frames_s))) if len(frames_s) > 1 else 1 / fps
    if len(frames_s) == len(rows) or (abs(len(frames_s) - len(rows)) <= 2 and abs(period * fps - 1) > 0.02):
        return [min(row, len(frames_s) - 1) for row in rows], list(rows[len(frames_s) :]), [], 0
    start = 0 if 0 <= rows_s[0] <= frames_s[-1] else rows_s[0]
    if 0 < round(lead_s / period) <= len(rows) - len(frames_s):
        frames_s = [lead_s + second for second in frames_s]
    frames_ns, wanted = [round(s * 1e9) for s in frames_s], [round((s - start) * 1e9) for s in rows_s]
    shown = [closest(frames_ns, time) for time in wanted]
    lacking = [row for row in rows if abs(frames_ns[shown[row]] - wanted[row]) > 0.51e9 * period]
    step = 1e9 * max(period, 1 / fps)
    spare = round((frames_ns[-1] - max(wanted)) / step)
    return (
        shown,
        [row for row in lacking if wanted[row] > frames_ns[-1]],
        [row for row in lacking if wanted[row] <= frames_ns[-1]],
        0 if spare > 0 and wanted[0] > 2.5 * step else spare,
    )


def clip_times(
    file: SourcePath, listed: list[list[float]], number: int, fps: float
) -> tuple[float, float, float, bool]:
    """An episode's start and stop, the last stop in its file, and whether its frames are clearly in doubt.

    `listed` has the number, start, stop and length of each of the file's episodes, in the order of time.
    """
    times, _, tick, half = _scanned(file, fps)
    frame = 2 * half
    first, end = times[0] * tick, times[-1] * tick + frame
    numbers, starts, stops, lengths = np.array(listed).T

    def length_by(last: float) -> float:
        return float(min(end - first, end, key=lambda length: abs(length - last)))

    def cut_back(limit: float) -> NDArray[Any]:
        limits = np.minimum(np.append(starts, math.inf)[starts.searchsorted(starts, "right")], limit)
        by_rows = starts + lengths / fps
        return np.asarray(np.where((by_rows - half < limits) & (stops - limits > max(0.2, half)), by_rows, stops))

    stops = cut_back(math.inf)
    # Each stop may be the last frame's own time.
    is_one_short = np.round(lengths - (stops - starts) * fps) == 1
    if len(starts) > 1 and is_one_short.all() and (starts[1:] - stops[:-1] > frame / 2).all():
        stops, is_one_short = stops + 1 / fps, ~is_one_short
    # The times may continue from the file before.
    lacking = round((stops.max() - length_by(stops.max())) / frame)
    if 0 <= round((end - first - stops.max() + starts[0]) / frame) < min(3, lacking):
        starts, stops = starts - starts[0], stops - starts[0]
    stops = cut_back(end)
    # They may be counts at another rate.
    are_counts = (np.round((stops - starts) * fps) == lengths).all() and round(stops.max() * fps) == len(times)
    if are_counts and abs(len(times) * frame - end + first) < half <= abs(stops.max() - end + first):
        starts, stops, fps = starts * fps * frame, stops * fps * frame, 1 / frame
    # A clip far past the end says nothing about the others.
    is_beyond = np.append(False, (starts[1:] > stops[:-1] + 2.5 * frame) & (starts[1:] > end - frame / 2))
    numbers, starts, stops, lengths, is_one_short = (
        each[is_beyond.cumsum() == 0] for each in (numbers, starts, stops, lengths, is_one_short)
    )
    length = length_by(stops.max())
    stops = stops + (is_one_short & (np.round((np.append(starts[1:], length) - stops) / frame) == 1)) / fps
    is_own = numbers == number
    start, stop = float(starts[is_own][0]), float(stops[is_own][0])
    is_claimed = (np.minimum(stops, stop) - np.maximum(starts, start))[~is_own].max(initial=0) > 0.2 + frame
    ends = np.append(stops, starts + lengths / fps)
    is_short = len(starts) > 1 and stops.max() - length > frame / 2 and np.abs(ends - length).min() > frame / 2
    following = starts[starts > start].min(initial=math.inf)
    stop = float(following if stop - 0.2 < following < stop else stop)
    return start, stop, float(stops.max()), is_claimed or is_short


def _scanned(file: SourcePath, fps: float) -> tuple[NDArray[Any], NDArray[Any], float, float]:
    """The times of its frames and of its keyframes, the seconds of a tick, and those of half a frame."""

    def scan() -> tuple[NDArray[Any], NDArray[Any], float, float]:
        with file.open() as opened, PlainVideo.opened(opened) as container:
            stream = container.streams.video[0]
            packets = [(p.pts, p.is_keyframe) for p in container.demux(stream) if p.size and not p.is_discard]
            times, are_keys = np.array(sorted(packets)).T
            tick, average = float(stream.time_base), 1 / float(stream.average_rate or 30)
            usual = float(np.median(np.diff(times))) * tick if len(times) > 1 else 0
            frame = min(average, usual or average, key=lambda seconds: abs(math.log(seconds * fps)))
            return times, times[are_keys > 0], tick, frame / 2

    return remembered(f"reference {file.parent}", file.version, scan)


class VideoSpan:
    """The frames between two times of a file."""

    def __init__(
        self, file: SourcePath, start_s: float, stop_s: float, last_s: float | None, fps: float, details: dict[str, Any]
    ) -> None:
        self._file, self._details = file, details
        times, keyframes, tick, half = _scanned(file, fps)
        in_file = times * tick
        # Times count from the first frame, unless the list's last time shows that the file has lost its start.
        end = in_file[-1] + 2 * half
        zero = 0 if last_s is not None and abs(end - last_s) < abs(end - in_file[0] - last_s) else in_file[0]
        first = int(in_file.searchsorted(zero + start_s - half))
        self.lead_s = float(
            in_file[first] if last_s is None else round((in_file[first] - zero - start_s) / (2 * half)) * 2 * half
        )
        stop = in_file.searchsorted(in_file[first] - self.lead_s + stop_s - start_s - half)
        self._times = times[first:stop].tolist()
        self.seconds = [(time - self._times[0]) * tick for time in self._times]
        earlier = keyframes[keyframes <= self._times[0]]
        self._seek_to = int(earlier[-1]) if len(earlier) > 1 else None

    def frames(self) -> Iterator[NDArray[Any]]:
        with self._file.open() as opened, PlainVideo.opened(opened) as container:
            stream, to_rgb = container.streams.video[0], rgb_converter()
            if self._seek_to is not None:
                container.seek(self._seek_to, stream=stream)
                # FFmpeg may land on a later keyframe. Then decode from the file's start.
                is_early = next(container.demux(stream)).pts <= self._times[0]
                container.seek(self._seek_to if is_early else 0, stream=stream)
            decoded = PlainVideo.decoded(stream, container.demux(stream))
            decoded = (each for each in decoded if each[0].pts >= self._times[0])
            for number, time in enumerate(self._times):
                if (shown := next(decoded, None)) is None or shown[0].pts != time:
                    raise SourceError(f"{self._file} does not decode at frame {number} of the episode")
                frame, upright = shown
                yield upright(self._pixels(frame, to_rgb))

    def _pixels(self, frame: av.VideoFrame, to_rgb: Callable[[av.VideoFrame], NDArray[Any]]) -> NDArray[Any]:
        bits = frame.format.components[0].bits
        if frame.format.name == "gray16le":
            return frame.to_ndarray()
        if not self._details.get("is_depth_map") or not 8 < bits < 16:
            return to_rgb(frame)
        plane: Any = frame.planes[0]
        codes = np.frombuffer(plane, "<u2").reshape(frame.height, -1)[:, : frame.width].astype(np.float32)
        given = {"depth_min": 0.01, "depth_max": 10, "shift": 3.5, "use_log": True}
        given |= {name: value for name, value in self._details.items() if value is not None}
        near, far, shift = (float(given[name]) for name in ("depth_min", "depth_max", "shift"))
        low, high = (math.log(near + shift), math.log(far + shift)) if given["use_log"] else (near, far)
        metres = codes * np.float32((high - low) / 4095) + np.float32(low)
        if given["use_log"]:
            metres = np.exp(metres, dtype=np.float64).astype(np.float32) - np.float32(shift)
        return np.asarray(np.rint(metres.clip(near, far) * np.float32(1000)), np.uint16)


def image_stream(images: list[bytes], unit: Any) -> PlainStream:
    def frames() -> Iterator[NDArray[Any] | None]:
        return (_picture(data, unit) for data in images)

    shapes = [None if picture is None else picture.shape for picture in frames()]
    usual = Counter(filter(None, shapes)).most_common(1)[0][0]
    good = [row for row, shape in enumerate(shapes) if shape == usual]
    rows = [good[closest(good, row)] for row in range(len(images))]
    return PlainStream(frames, rows, lambda: filter(None, map(_unpadded, images)))


def _unpadded(data: bytes) -> bytes:
    """Zeros after a JPEG are padding, and at the end of a TIFF they are pixels."""
    return data.rstrip(b"\0") if data.startswith(b"\xff\xd8") else data


def _picture(data: bytes, unit: Any) -> NDArray[Any] | None:
    if not data or (data[:2] == b"\xff\xd8" and not data.rstrip(b"\0").endswith(b"\xff\xd9")):
        return None
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if image is None:
        return None
    if image.dtype == np.uint8:
        return np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), _AS_CODED))[..., ::-1]
    scale = 1000 if unit == "m" or (unit is None and image.dtype.kind == "f") else 1
    millimetres = np.nan_to_num(np.rint(image.astype(np.float64) * scale), posinf=-1)
    return np.where((millimetres < 0) | (millimetres > 65535), 0, millimetres).astype(np.uint16)
