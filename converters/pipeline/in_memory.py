"""What `epireel.writer` is given, as a recording like any other."""

import hashlib
import json
import numbers
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from epireel.converters.api import EpisodeSpec, Recording, SourcePath, StreamSpec, VideoFile, hash_values
from epireel.converters.formats.images import PixelFrames
from epireel.converters.formats.paths import locate, require_picture_size, require_rows
from epireel.converters.formats.pictures import Pictures
from epireel.converters.writing.draft import as_column, as_signal, as_vectors, is_timed
from epireel.schema import jsontext, limits
from epireel.schema.errors import SourceError, UsageError
from epireel.schema.record import Vector
from epireel.schema.spans import Array
from epireel.schema.times import without_strays

# MERGED from spool.py: Frames that come one by one, kept compressed in a temporary file until their episode is
# written.


class Spool:
    """With no `file` it only checks and hashes, for frames that are in memory already."""

    def __init__(self, name: str, file: IO[bytes] | None) -> None:
        self._name, self._file, self._ends = name, file, [0]
        self._shape: tuple[int, ...] = ()
        self._digest, self.count = hashlib.sha256(), 0

    def add(self, picture: Any) -> None:
        from numcodecs import blosc

        frame = np.asarray(picture)
        is_picture = (frame.dtype.str, frame.ndim, frame.shape[2:]) in (("|u1", 3, (3,)), ("<u2", 2, ()))
        if not is_picture or frame.shape != (self._shape or frame.shape):
            wanted = self._shape or "uint8 RGB of (H, W, 3), or uint16 depth of (H, W)"
            raise SourceError(
                f"Frame {self.count} of {self._name} is {frame.dtype} {frame.shape}, and must be {wanted}."
            )
        require_picture_size(frame.shape[0], frame.shape[1], self._name)
        self._shape, self.count, frame = frame.shape, self.count + 1, np.ascontiguousarray(frame)
        self._digest.update(frame.data)
        if self._file:
            self._ends.append(self._ends[-1] + self._file.write(blosc.compress(frame, b"lz4", 1, blosc.SHUFFLE)))

    @property
    def content(self) -> list[Any]:
        return [self.count, *self._shape, self._digest.hexdigest()]

    def pictures(self, in_memory: Array | None) -> PixelFrames:
        if not self.count:
            raise SourceError(f"{self._name} holds no frames. An iterator can be used only once.")
        return PixelFrames(
            self._name, (self.count, *self._shape), self._read if in_memory is None else in_memory.__getitem__
        )

    def _read(self, number: int) -> Array:
        from numcodecs import blosc

        assert self._file
        self._file.seek(self._ends[number])
        frame = np.empty(self._shape, np.uint8 if len(self._shape) == 3 else np.uint16)
        blosc.decompress(self._file.read(self._ends[number + 1] - self._ends[number]), frame)
        return frame


# MERGED from in_memory.py: What `epireel.writer` is given, as a recording like any other.


_ENDED = object()


def named_vector(source: str, part: str, names: Sequence[str] | None) -> Vector | None:
    """Episodes of a source are pooled only where they name the same values. The draft adds the robot."""
    if names is None:
        return None
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{part}_names must be a list of names, not {names!r}.")
    mark = hashlib.sha256(json.dumps(list(names)).encode()).hexdigest()[:6]
    return Vector(f"{source}/{part}-{len(names)}-{mark}", list(names))


@contextmanager
def recording_of(spec: EpisodeSpec, streams: Mapping[str, Any], tactile: Collection[str]) -> Iterator[Recording]:
    """`spec` has all but the streams."""
    if unknown := [name for name in tactile if name not in streams]:
        raise UsageError(f"tactile names {unknown[0]!r}, which is not in streams.")
    _require_small(spec.source_metadata)
    spec = replace(
        spec,
        state=as_vectors("state", limits.bounded("state", spec.state)),
        action=as_vectors("action", limits.bounded("action", spec.action)),
        columns={name: _column(f"The column {name}", values) for name, values in spec.columns.items()},
        signals={name: _signal(name, table) for name, table in spec.signals.items()},
    )
    if untimed := [name for name, table in spec.signals.items() if not is_timed(table)]:
        raise SourceError(f"The signal {untimed[0]} needs a timestamp_ns, of integer nanoseconds.")
    spec = replace(spec, precise_columns=[name for name, values in spec.columns.items() if _is_float64(values.type)])
    if spec.timestamps_ns is not None:
        spec = _with_checked_times(spec, _column("timestamps_ns", spec.timestamps_ns))
    files = {name: _video(name, given) for name, given in streams.items() if isinstance(given, str | os.PathLike)}
    frames = {name: given for name, given in streams.items() if name not in files}
    with ExitStack() as cleanup:
        arrays = {name: given for name, given in frames.items() if isinstance(given, np.ndarray)}
        spools = {
            name: Spool(name, None if name in arrays else cleanup.enter_context(tempfile.TemporaryFile()))
            for name in frames
        }
        lengths = [
            len(each)
            for each in (spec.timestamps_ns, spec.state, spec.action, *spec.columns.values())
            if isinstance(each, Sized)
        ]
        _fill(spools, frames, max(lengths, default=limits.ROWS))
        pictures: dict[str, Pictures] = {name: spool.pictures(arrays.get(name)) for name, spool in spools.items()}

        def describe(paths: dict[str, Path]) -> EpisodeSpec:
            videos = {name: VideoFile(paths[name], file.name) for name, file in files.items()}
            kinds = dict.fromkeys(tactile, "tactile")
            described = {name: StreamSpec((pictures | videos)[name], kind=kinds.get(name)) for name in streams}
            return replace(
                spec, streams=described, not_kept=[item for video in videos.values() for item in video.not_kept]
            )

        content = {name: spool.content for name, spool in spools.items()}
        yield Recording(
            describe=describe, files=files, shaped_by={"frames": content, "tactile": sorted(tactile), **_content(spec)}
        )


def _column(title: str, values: Any) -> pa.Array | pa.ChunkedArray:
    return as_column(title, limits.bounded(title, values))


def _signal(name: str, table: Any) -> pa.Table:
    if isinstance(table, Mapping):
        table = {key: limits.bounded(f"{key} of the signal {name}", values) for key, values in table.items()}
    return as_signal(name, limits.bounded(f"The signal {name}", table))


def _require_small(value: Any, depth: int = 1, room: int = limits.JSON_BYTES) -> int:
    """Metadata goes into the record, as JSON. Gives the room that is left, at a byte or two for each value."""
    if depth > limits.JSON_DEPTH:
        raise UsageError(f"metadata nests deeper than the limit of {limits.JSON_DEPTH} levels.")
    room -= len(value) if isinstance(value, str | bytes) else 2 * (value.size if isinstance(value, np.ndarray) else 1)
    if room < 0:
        raise UsageError(f"metadata is over the limit of {limits.JSON_BYTES >> 20} MiB for JSON.")
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        room = _require_small(item, depth + 1, room)
    return room


def _is_float64(kind: pa.DataType) -> bool:
    return _is_float64(kind.value_type) if hasattr(kind, "value_type") else bool(kind == pa.float64())


def _with_checked_times(spec: EpisodeSpec, given: pa.Array | pa.ChunkedArray) -> EpisodeSpec:
    if not pa.types.is_integer(given.type) or given.null_count:
        raise SourceError(f"timestamps_ns must be integer nanoseconds, one a row, not {given.type}.")
    times = given.to_numpy().astype(np.int64)
    if given.type == pa.uint64() and (times < 0).any():
        raise SourceError("timestamps_ns has a time after the year 2262, which int64 cannot hold.")
    backward = np.flatnonzero(np.diff(without_strays(times)) < 0)
    notes = [f"Its timestamps are out of order from row {row + 1}. They are kept as given." for row in backward[:1]]
    return replace(spec, timestamps_ns=times, notes=notes)


def _video(name: str, path: str | os.PathLike[str]) -> SourcePath:
    found = locate(path)
    if not found.partial:
        raise UsageError(f"The stream {name} is the folder {found.path}. Give a video file, an array or an iterator.")
    return next(iter(found.files.values()))


def _fill(spools: dict[str, Spool], frames: dict[str, Any], most: int) -> None:
    """In step, since iterators that share one source would otherwise pile up each other's frames."""
    if wrong := [name for name, given in frames.items() if not isinstance(given, Iterable)]:
        raise UsageError(f"The stream {wrong[0]} must be a video file, an array or an iterator of frames.")
    for name, given in frames.items():
        if isinstance(given, np.ndarray) and given.ndim and len(given) > limits.ROWS:
            require_rows(len(given), name)
    for number, pictures in enumerate(zip_longest(*frames.values(), fillvalue=_ENDED)):
        for name, picture in zip(frames, pictures, strict=True):
            if picture is not _ENDED:
                if number == most:
                    raise SourceError(f"The lengths differ: {name} has more than the {most:,} rows of the episode.")
                spools[name].add(picture)


def _content(spec: EpisodeSpec) -> dict[str, Any]:
    arrays = {"timestamps_ns": spec.timestamps_ns, "state": spec.state, "action": spec.action}
    columns = {name: as_column(name, values) for name, values in arrays.items() if values is not None}
    columns |= {f"column {name}": values for name, values in spec.columns.items()}
    columns |= {
        f"signal {name} {key}": table[key] for name, table in spec.signals.items() for key in table.column_names
    }
    digests = {name: hashlib.sha256() for name in columns}
    for name, values in columns.items():
        hash_values(values, digests[name].update)
    spaces = [vector and vector.space for vector in (spec.state_vector, spec.action_vector)]
    facts = jsontext.strict(
        [
            float(spec.fps) if isinstance(spec.fps, numbers.Real) else spec.fps,
            spaces,
            spec.embodiment,
            dict(spec.source_metadata),
            *([] if spec.recording is None else [spec.recording]),
        ]
    )
    return {"values": {name: digest.hexdigest() for name, digest in digests.items()}, "facts": facts}
