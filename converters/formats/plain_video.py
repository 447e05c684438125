"""A video decoded the slow and obvious way, for `epireel verify --against`."""

from collections.abc import Callable, Iterator
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import av
import numpy as np

from ...schema.errors import SourceError
from ...schema.spans import Array
from ...schema.video.versions import Scaler


class PlainVideo:
    """A full decode with PyAV alone. It has `count`, `rate`, `seconds`, `unheld` (its other tracks) and `frames()`.

    video = PlainVideo(paths["top.mp4"], "top.mp4")
    """

    def __init__(self, path: Path, name: str, most_frames: int | None = None) -> None:
        self._path = path
        with self._open() as container:
            stream = container.streams.video[0]
            self.rate = float(stream.average_rate or stream.guessed_rate or 30)
            self.unheld = [f"{name}: its {other.type} track" for other in container.streams if other != stream]
            packets = [(p.is_corrupt, float(p.pts * p.time_base)) for p in container.demux(stream) if _is_frame(p)]
        is_whole = [not is_corrupt for is_corrupt, _ in packets]
        self.count = sum(takewhile(bool, is_whole[:most_frames]))
        self.seconds = sorted(time for _, time in packets[: self.count])
        if self.count < len(is_whole):
            self.unheld.append(f"{name}: its cut-off end")

    def _open(self) -> Any:
        # A playlist would send FFmpeg to other files and hosts.
        return av.open(str(self._path), options={"format_whitelist": "mov,matroska"})

    def frames(self) -> Iterator[Array]:
        """RGB, or depth as it is coded."""
        with self._open() as container:
            context, to_rgb = container.streams.video[0].codec_context, rgb_converter()
            context.thread_count = 1
            packets = takewhile(lambda packet: packet.size and not packet.is_corrupt, container.demux(video=0))
            decoded = (frame for packet in chain(packets, [None]) for frame in context.decode(packet))
            for number in range(self.count):
                frame = next(decoded, None)
                if frame is None or frame.is_corrupt:
                    raise SourceError(f"{self._path} does not decode at frame {number}")
                pixels = frame.to_ndarray() if frame.format.name == "gray16le" else to_rgb(frame)
                yield np.rot90(pixels, round(frame.rotation / 90))


def rgb_converter() -> Callable[[av.VideoFrame], Array]:
    """A function from PyAV's frames to RGB, for one thread. Unlike `to_ndarray` it obeys colour tags in PyAV 15 too.

    pictures = map(rgb_converter(), container.decode(video=0))
    """
    scaler = Scaler()
    return lambda frame: scaler.scale(frame, "rgb24").to_ndarray()


def _is_frame(packet: Any) -> bool:
    return bool(packet.size) and not packet.is_discard
