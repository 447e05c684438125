"""A recording read the slow and obvious way, for `epireel verify --against`.

Each source's `plain` module has `read(original, paths)` and `shared_files(originals)`. They use none of the
converter's parsing or alignment, so that a fault there shows as a difference.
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
from av.video.reformatter import VideoReformatter

from ...schema.errors import SourceError
from ...schema.record import Record
from ...schema.spans import Array
from ..writing.options import Options
from ..writing.spec import Recording
from .paths import SourcePath


@dataclass(frozen=True)
class Original:
    """A recording, with the record and the options of the episode that was made from it."""

    recording: Recording
    record: Record
    options: Options


@dataclass(frozen=True)
class PlainStream:
    frames: Callable[[], Iterator[Array | None]]
    """Every picture in order, and None for one that is lost."""
    rows: Sequence[int]
    """The frame that each row should show."""


@dataclass(frozen=True, kw_only=True)
class PlainEpisode:
    common: dict[str, Sequence[Any]]
    """`timestamp_ns`, `state`, `state_valid`, `action` and `action_valid`, as Python values."""
    streams: dict[str, PlainStream]
    own: dict[str, Sequence[Any]] = field(default_factory=dict)
    signals: dict[str, Iterable[dict[str, Any]]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """What the record's `source_metadata` should have."""
    unheld: list[str] = field(default_factory=list)


@dataclass
class SharedFile:
    """An index or calibration file: what in it no record keeps, and what a record keeps otherwise."""

    place: SourcePath
    unheld: list[str] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)


class PlainVideo:
    def __init__(self, path: Path, name: str, most_frames: int | None = None) -> None:
        self._path = path
        with self._open() as container:
            stream = container.streams.video[0]
            self.rate = float(stream.average_rate or stream.guessed_rate or 30)
            self.unheld = [f"{name}: its {other.type} track" for other in container.streams if other != stream]
            is_whole = [not packet.is_corrupt for packet in container.demux(stream) if _is_frame(packet)]
        self.count = sum(takewhile(bool, is_whole[:most_frames]))
        if self.count < len(is_whole):
            self.unheld.append(f"{name}: its cut-off end")

    def _open(self) -> Any:
        # A playlist would send FFmpeg to other files and hosts.
        return av.open(str(self._path), options={"format_whitelist": "mov,matroska"})

    def frames(self) -> Iterator[Array]:
        with self._open() as container:
            context, scaler = container.streams.video[0].codec_context, VideoReformatter()
            context.thread_count = 1
            packets = takewhile(lambda packet: packet.size and not packet.is_corrupt, container.demux(video=0))
            decoded = (frame for packet in chain(packets, [None]) for frame in context.decode(packet))
            for number in range(self.count):
                frame = next(decoded, None)
                if frame is None or frame.is_corrupt:
                    raise SourceError(f"{self._path} does not decode at frame {number}")
                picture = (
                    frame if frame.format.name == "gray16le" else scaler.reformat(frame, format="rgb24", threads=1)
                )
                yield np.rot90(picture.to_ndarray(), round(frame.rotation / 90))


def _is_frame(packet: Any) -> bool:
    return bool(packet.size) and not packet.is_discard


def closest(ascending: Sequence[int], wanted: int) -> int:
    """The place of the nearest value. A tie takes the later one."""
    later = min(bisect_left(ascending, wanted), len(ascending) - 1)
    return later - 1 if later and abs(ascending[later - 1] - wanted) < abs(ascending[later] - wanted) else later


def as_float32(values: Any) -> Any:
    """Numbers, or lists of them, as a float32 column gives them back. None becomes NaN."""
    with np.errstate(over="ignore"):
        return np.array(values, np.float64).astype(np.float32).tolist()


def loses_digits(values: Any) -> bool:
    return not np.array_equal(np.array(values, np.float64), as_float32(values), equal_nan=True)


def action_or_none(values: list[float]) -> list[float] | None:
    return None if np.isnan(values).all() else values


def python_values(column: Any) -> list[Any]:
    # Python's own time types cannot hold nanoseconds.
    has_unit = getattr(column.type, "unit", None) == "ns"
    return list((column.cast(pa.int64()) if has_unit else column).to_pylist())
