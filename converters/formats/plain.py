"""A recording read the slow and obvious way, for `epireel verify --against`.

It uses none of the converters' parsing, alignment or decoding, so that a fault there shows as a difference.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa

from ...schema.errors import SourceError
from ...schema.spans import Array
from ...schema.video.versions import Scaler
from .paths import SourcePath


@dataclass(frozen=True)
class PlainStream:
    """One stream of a PlainEpisode.

        PlainStream(video.frames, range(video.count))

    Args:
        frames: gives every picture in order, and None for one that is lost.
        rows: the frame that each row should show.
    """

    frames: Callable[[], Iterator[Array | None]]
    rows: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class PlainEpisode:
    """What the store should hold of a recording, as Python values. Verify compares it with the store.

        PlainEpisode(common={"timestamp_ns": times, "state": states, ...}, streams={"top": stream})

    Args:
        common: `timestamp_ns`, `state`, `state_valid`, `action` and `action_valid`, a value for each row. An action
            that is None or all NaN is none.
        streams: by name.
        own: the source's own columns.
        signals: by name, a mapping for each message.
        metadata: what the record's `source_metadata` should have.
        described: what other fields of the record should be, as JSON values.
        bad: for a reason, the rows that must be marked with it.
        unheld: whatever is in the recording's files and not in the store, in words. Safe deletion rests on it.
    """

    common: dict[str, Sequence[Any]]
    streams: dict[str, PlainStream]
    own: dict[str, Sequence[Any]] = field(default_factory=dict)
    signals: dict[str, Iterable[dict[str, Any]]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    described: dict[str, Any] = field(default_factory=dict)
    bad: dict[str, Sequence[int]] = field(default_factory=dict)
    unheld: list[str] = field(default_factory=list)


@dataclass
class SharedFile:
    """A file that several episodes draw on, such as an index.

        SharedFile(root / "index.json", unheld=['"comment"'])

    Args:
        path: the file.
        unheld: what in it no record keeps.
        differing: what a record keeps otherwise.
    """

    path: SourcePath
    unheld: list[str] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)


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


def closest(ascending: Sequence[int], wanted: int) -> int:
    """The index of the nearest value. A tie takes the later one.

    message = messages[closest(times, row_time)]
    """
    later = min(bisect_left(ascending, wanted), len(ascending) - 1)
    return later - 1 if later and abs(ascending[later - 1] - wanted) < abs(ascending[later] - wanted) else later


def as_float32(values: Any) -> Any:
    """Numbers, or lists of them, as a float32 column gives them back. None becomes NaN.

    states = as_float32(file["qpos"][()])
    """
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(np.float32).tolist()


def python_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """An Arrow column as a list. Nanoseconds come as integers, since Python's own time types cannot hold them.

    own = {name: python_values(table[name]) for name in table.column_names}
    """
    has_unit = getattr(column.type, "unit", None) == "ns"
    return list((column.cast(pa.int64()) if has_unit else column).to_pylist())
