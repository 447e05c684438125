"""A video decoded the slow and obvious way, for `epireel verify --against`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import av
import numpy as np

from epireel.schema.errors import SourceError
from epireel.schema.spans import Array
from epireel.schema.video.damage import fails_own_checksum, strict_options
from epireel.schema.video.versions import Scaler, open_input


class PlainVideo:
    """A full decode with PyAV alone. It has `count`, `rate`, `seconds`, `unheld` (its other tracks) and `frames()`.

    video = PlainVideo(paths["top.mp4"], "top.mp4")
    """

    def __init__(self, path: Path, name: str, most_frames: int | None = None) -> None:
        self._path = path
        with self.opened(str(self._path)) as container:
            stream = container.streams.video[0]
            self.rate = float(stream.average_rate or stream.guessed_rate or 30)
            self.unheld = [f"{name}: its {other.type} track" for other in container.streams if other != stream]
            packets = [(p.is_corrupt, float(p.pts * p.time_base)) for p in container.demux(stream) if _is_frame(p)]
        is_whole = [not is_corrupt for is_corrupt, _ in packets]
        self.count = sum(takewhile(bool, is_whole[:most_frames]))
        self.seconds = sorted(time for _, time in packets[: self.count])
        if self.count < len(is_whole):
            self.unheld.append(f"{name}: its cut-off end")

    @staticmethod
    def opened(file: Any) -> Any:
        # A playlist would send FFmpeg to other files and hosts.
        return open_input(file, {"format_whitelist": "mov,matroska"})

    def frames(self) -> Iterator[Array]:
        """RGB, or depth as it is coded."""
        with self.opened(str(self._path)) as container:
            to_rgb = rgb_converter()
            packets = takewhile(lambda packet: packet.size and not packet.is_corrupt, container.demux(video=0))
            decoded = self.decoded(container.streams.video[0], packets)
            for number in range(self.count):
                if (shown := next(decoded, None)) is None:
                    raise SourceError(f"{self._path} does not decode at frame {number}")
                frame, upright = shown
                yield upright(frame.to_ndarray() if frame.format.name == "gray16le" else to_rgb(frame))

    @staticmethod
    def decoded(stream: Any, packets: Iterable[Any]) -> Iterator[tuple[av.VideoFrame, Callable[[Array], Array]]]:
        """The frames up to the first sign of damage, each with a function that turns its pixels as a player would."""
        upright = None
        for frame in takewhile(lambda frame: not frame.is_corrupt, _decode(stream.codec_context, packets)):
            yield frame, (upright := upright or _upright(frame))


def _decode(context: Any, packets: Iterable[Any]) -> Iterator[av.VideoFrame]:
    context.thread_count, codec, extradata = 1, context.codec.canonical_name, context.extradata or b""
    hidden = set[int]()
    with suppress(av.InvalidDataError):
        for packet in (packet for packet in packets if packet.size):
            if not context.is_open:
                context.options |= strict_options(codec, memoryview(packet))
            if fails_own_checksum(codec, extradata, memoryview(packet)):
                return
            if codec == "vp9" and packet.is_discard:  # or FFmpeg would also drop a later frame that shows it again
                hidden.add(packet.pts)
                packet = _unmarked(packet)
            yield from (frame for frame in context.decode(packet) if frame.pts not in hidden)
        yield from context.decode(None)


def _unmarked(packet: Any) -> Any:
    copy: Any = av.Packet(packet.size)
    copy.update(packet)
    copy.pts = packet.pts
    return copy


def _upright(frame: av.VideoFrame) -> Callable[[Array], Array]:
    """The display matrix sends a step to the right to (a, b), and a step down to (c, d)."""
    try:
        matrix: Any = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # it has side data that PyAV cannot list
        return lambda pixels: np.rot90(pixels, round(frame.rotation / 90))
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
    if a * d == b * c:
        return lambda pixels: pixels
    if abs(b * c) > abs(a * d):
        return lambda pixels: pixels.swapaxes(0, 1)[:: np.sign(b), :: np.sign(c)]
    return lambda pixels: pixels[:: np.sign(d), :: np.sign(a)]


def rgb_converter() -> Callable[[av.VideoFrame], Array]:
    """A function from PyAV's frames to RGB, for one thread. Unlike `to_ndarray` it obeys colour tags in PyAV 15 too.

    pictures = map(rgb_converter(), container.decode(video=0))
    """
    scaler = Scaler()
    return lambda frame: scaler.scale(frame, "rgb24").to_ndarray()


def _is_frame(packet: Any) -> bool:
    return bool(packet.size) and not packet.is_discard
