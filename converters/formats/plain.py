"""A recording read the slow and obvious way, for `epireel verify --against`.

It uses none of the converters' parsing, alignment or decoding, so that a fault there shows as a difference.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.converters.formats.paths import SourcePath
from epireel.schema.spans import Array


@dataclass(frozen=True)
class PlainStream:
    """One stream of a PlainEpisode.

        PlainStream(video.frames, range(video.count))

    Args:
        frames: gives every picture in order, and None for one that is lost.
        rows: the frame that each row should show.
        encoded: where the pictures are image files, such as JPEGs in a dataset, gives the bytes of each. Where they are
            plain pixels, it gives none. A video needs none of this.
    """

    frames: Callable[[], Iterator[Array | None]]
    rows: Sequence[int]
    encoded: Callable[[], Iterable[bytes]] | None = None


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
        compared: for each of the recording's files and parts, the MCAP topics, HDF5 datasets or Parquet columns whose
            every value is in this reading. Verify lists the others. Videos and side files need no entry. For a file of
            any other format, an entry vouches for all of it, and without one it is listed.
        unheld: what the store lacks of those all the same, in words.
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
    """A file that several episodes draw on, such as an index, or a table that parts are cut from.

        SharedFile(root / "index.json", differing=["the entry of run_7"])

    Args:
        path: the file. Or a folder that the recorder leaves empty, which is then not listed for that.
        unheld: for a file of parts, what in it belongs to none of these episodes.
        differing: what a record keeps otherwise.
    """

    path: SourcePath
    unheld: list[str] = field(default_factory=list)
    differing: list[str] = field(default_factory=list)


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
