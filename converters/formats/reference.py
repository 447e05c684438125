"""The parts of a *reference reading*: a recording read the slow and obvious way, for `epireel verify --against`.

A reference reading repeats the work of conversion with other code, so that a fault in either shows as a difference.
`epireel.verify` says what the two still share.
"""

import tempfile
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
from av.video.reformatter import VideoReformatter

from epireel.converters.formats.paths import SourcePath
from epireel.schema.errors import SourceError
from epireel.schema.spans import Array
from epireel.schema.video.bitstream import fails_own_checksum, strict_options
from epireel.schema.video.versions import ChromaSiting, Scaler, open_input

_HAS_EXACT_RGB = int(av.__version__.partition(".")[0]) >= 18
"""Earlier releases of PyAV ignore or refuse some colour tags."""


@dataclass(frozen=True)
class PlainStream:
    """One stream of a reference reading.

        PlainStream(video.frames, range(video.count))

    Args:
        frames: gives every picture in order, and None for one that is lost.
        rows: the frame that each row should show.
        encoded: if the pictures are image files, such as JPEGs in a dataset, gives the bytes of each. For raw pixels it
            gives nothing. A video does not need it.
    """

    frames: Callable[[], Iterator[Array | None]]
    rows: Sequence[int]
    encoded: Callable[[], Iterable[bytes]] | None = None


@dataclass(frozen=True, kw_only=True)
class PlainEpisode:
    """A reference reading: what the store should hold of a recording, as Python values. Verify compares the two.

        PlainEpisode(common={"timestamp_ns": times, "state": states, ...}, streams={"top": stream})

    Args:
        common: `timestamp_ns`, `state`, `state_valid`, `action` and `action_valid`, a value for each row. A row
            without an action has None or NaNs.
        streams: by name.
        own: the source's own columns.
        signals: by name, a mapping for each message.
        metadata: what the record's `source_metadata` should have.
        described: what other fields of the record should be, as JSON values.
        bad: for a reason, the rows that must be marked with it.
        compared: for each of the recording's files and parts, the MCAP topics, HDF5 datasets or Parquet columns whose
            every value is in this reading. Verify lists the others. Videos and side files need no entry. For a file of
            any other format, an entry means that all of it was compared, and without one it is listed. Name
            "Message.publish_time" and "Message.sequence" beside an MCAP file's topics if the reading has those too.
        unheld: anything else that the store lacks of these files, in words. Verify lists it.
    """

    common: dict[str, Sequence[Any]]
    streams: dict[str, PlainStream]
    own: dict[str, Sequence[Any]] = field(default_factory=dict)
    signals: dict[str, Iterable[dict[str, Any]]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    described: dict[str, Any] = field(default_factory=dict)
    bad: dict[str, Sequence[int]] = field(default_factory=dict)
    compared: Mapping[str, Collection[str]] = field(default_factory=dict)
    unheld: list[str] = field(default_factory=list)


@dataclass
class SharedFile:
    """A file that several episodes use, such as an index, or a table that parts are cut from.

        SharedFile(root / "index.json", differing=["the entry of run_7"])

    Args:
        path: the file. Or a folder that the recorder leaves empty, so that it is not listed.
        unheld: for a file of parts, what in it belongs to none of these episodes.
        differing: the entries that differ from what the records have.
    """

    path: SourcePath
    unheld: list[str] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)


class PlainVideo:
    """The reference decode of a video. It has `count`, `rate`, `seconds`, `unheld` (its other tracks) and `frames()`.

        video = PlainVideo(paths["top.mp4"], "top.mp4")

    `PlainVideo.bare_frames(codec, pieces)` decodes a stream that has no container.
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
    def bare_frames(codec: str, pieces: Iterable[bytes]) -> Iterator[Array]:
        """The RGB frames of an "h264" or "hevc" stream without a container, which comes in pieces of any size."""
        with tempfile.TemporaryFile() as file:
            file.writelines(pieces)
            file.seek(0)
            with open_input(file, {}, codec) as container:
                to_rgb = rgb_converter()
                for frame, _ in PlainVideo.decoded(container.streams.video[0], container.demux(video=0)):
                    yield to_rgb(frame)

    @staticmethod
    def decoded(stream: Any, packets: Iterable[Any]) -> Iterator[tuple[av.VideoFrame, Callable[[Array], Array]]]:
        """The frames up to the first sign of damage, each with a function that turns its pixels as a player would."""
        upright = None
        context, siting = stream.codec_context, ChromaSiting.of_stream(stream)
        for frame in takewhile(lambda frame: not frame.is_corrupt, _decode(context, packets, siting)):
            siting.mark(frame)
            yield frame, (upright := upright or _upright(frame))


def rgb_converter() -> Callable[[av.VideoFrame], Array]:
    """A function from PyAV's frames to RGB, for one thread. Unlike `to_ndarray` it obeys colour tags in PyAV 15 too.

        pictures = map(rgb_converter(), container.decode(video=0))

    Before PyAV 17, it refuses frames whose chroma must be interpolated, as with 10 bits. PlainVideo reads those.
    """
    if _HAS_EXACT_RGB:  # then it need not share the reader's code
        reformatter = VideoReformatter()
        return lambda frame: reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    scaler = Scaler()
    return lambda frame: scaler.scale(frame, "rgb24").to_ndarray()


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


def _decode(context: Any, packets: Iterable[Any], siting: ChromaSiting) -> Iterator[av.VideoFrame]:
    context.thread_count, codec, extradata = 1, context.codec.canonical_name, context.extradata or b""
    hidden = set[int]()
    with suppress(av.InvalidDataError):
        for packet in (packet for packet in packets if packet.size):
            if not context.is_open:
                context.options |= strict_options(codec, memoryview(packet))
            if fails_own_checksum(codec, extradata, memoryview(packet)):
                return
            siting.follow(memoryview(packet))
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


def _is_frame(packet: Any) -> bool:
    return bool(packet.size) and not packet.is_discard
