"""The limit of any reader: PyAV alone, with one decoder thread and one reused reformatter."""

import time
from bisect import bisect_right
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import VideoReformatter


def chunk_files(array: Path) -> list[Path]:
    """Each chunk of a stream is an MP4 file."""
    return sorted(array.glob("c.*"), key=lambda path: int(path.name.split(".")[1]))


def in_order(files: list[Path], reuses_reformatter: bool = True) -> Iterator[Any]:
    """Their frames as RGB, without end."""
    reformatter = VideoReformatter()
    for file in cycle(files):
        with av.open(str(file), format="mp4") as container:
            container.streams.video[0].codec_context.thread_count = 1
            for frame in container.decode(video=0):
                if reuses_reformatter:
                    yield reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                else:
                    yield frame.to_ndarray(format="rgb24")


def frames_a_second(files: list[Path], seconds: float = 10) -> float:
    frames, count, began = in_order(files), 0, time.perf_counter()
    while (passed := time.perf_counter() - began) < seconds:
        next(frames)
        count += 1
    return count / passed


class RandomFrames:
    """Streams of one coding without B-frames. Their packets are in memory, so it reads and checks nothing."""

    def __init__(self, arrays: list[Path]) -> None:
        self._packets: dict[Path, list[Any]] = {array: [] for array in arrays}
        for array, packets in self._packets.items():
            for file in chunk_files(array):
                with av.open(str(file), format="mp4") as container:
                    like = container.streams.video[0].codec_context
                    name, extradata = like.name, like.extradata
                    packets += [packet for packet in container.demux(video=0) if packet.size]
        self._keyframes = {
            array: [number for number, packet in enumerate(packets) if packet.is_keyframe]
            for array, packets in self._packets.items()
        }
        self._context: Any = av.CodecContext.create(name, "r")
        self._context.thread_count, self._context.extradata = 1, extradata
        self._reformatter = VideoReformatter()

    def read(self, array: Path, start: int, rows: int) -> None:
        keyframes = self._keyframes[array]
        first = keyframes[bisect_right(keyframes, start) - 1]
        self._context.flush_buffers()
        for number, packet in enumerate(self._packets[array][first : start + rows], first):
            (frame,) = self._context.decode(packet)
            if number >= start:
                self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
