"""`epireel.writer`: episodes from memory. Each becomes a recording, and takes the same path as in `convert`."""

import hashlib
import math
import numbers
import os
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from epireel.common.progress import Progress
from epireel.common.text import as_list, printable
from epireel.converters.api import EpisodeSpec, Recording, SourcePath, StreamSpec, VideoFile, hash_values
from epireel.converters.formats.paths import locate, require_rows
from epireel.converters.formats.pictures import ImageFrames, Pictures, PixelFrames
from epireel.converters.pipeline.discovery import FoundRecording
from epireel.converters.pipeline.executors import run_in_processes
from epireel.converters.pipeline.planner import Planner, RunSettings, run_settings
from epireel.converters.pipeline.run import Run
from epireel.converters.pipeline.summary import ConvertError, ConvertSummary
from epireel.converters.recording.commit import commit_abandoned
from epireel.converters.writing.arguments import (
    checked_frame,
    checked_id,
    named_vector,
    precise_columns,
    require_mappings,
    require_small,
)
from epireel.converters.writing.draft import as_column, as_signal, as_vectors, is_timed
from epireel.converters.writing.labels import label_flags
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.transaction import Transaction
from epireel.schema import jsontext, limits
from epireel.schema.errors import SourceError, UsageError
from epireel.schema.spans import Array
from epireel.schema.storage import Location, Storage, open_storage
from epireel.schema.times import without_strays

_ENDED = object()


def writer(
    out: Location,
    *,
    profile: str | None = None,
    resize: tuple[int, int] | None = None,
    overwrite: bool = False,
    keep_labels: bool = False,
    restore: str | Iterable[str] = (),
    repair: bool = False,
    progress: bool = True,
) -> "Writer":
    """Add episodes that are in memory, or in a layout of your own, to a store. Use it in a `with` block.

        with epireel.writer("store") as writer:
            writer.add("lab/run_007", fps=30, streams={"front": "front.mp4"}, state=state, action=action)

    The block holds the store's lock, so another writer, `convert` or `label` waits until it ends. Each `add` commits
    one episode, whole or not at all, and what was committed stays, whatever ends the block. After a kill, the same
    script skips what was added, and adds the rest. The block first commits what a killed recorder has left.
    For a control loop, use `epireel.recorder`.

    Args:
        out: the store to make or add to: a folder, s3:// or gs://.
        profile: "exact" (the default) copies videos and stores arrays without loss, at about the size of "raw". "seek"
            encodes both for quick random access, with some loss except in depth and tactile streams, and is the default
            with `resize`. "raw" stores plain pixels.
        resize: (height, width) for every picture.
        overwrite: replace an episode that the store has with other content, unless a user has labelled it. The task
            and the outcome of the earlier `add` are dropped.
        keep_labels: with `overwrite`, confirm that each id is still the same recording. Its labels then stay, even if
            its values or pictures differ.
        restore: one or more globs of the ids of removed episodes that may be added again.
        repair: write an episode again if it is damaged in the store, or if this version reads it differently.
        progress: print notes to stderr.

    Returns:
        A Writer.

    Raises:
        UsageError: an argument is wrong, or `out` holds something other than a store.
        StoreError: the store cannot be reached or written.
    """
    settings = run_settings(
        profile=profile,
        resize=resize,
        of_sources={},
        flags={},
        overwrite=overwrite,
        keep_labels=keep_labels,
        restore=restore,
        repair=repair,
    )
    return Writer(open_storage(out), settings, Progress(progress, counts=False))


class Writer:
    """Adds episodes to a store, within a `with` block. Get one from `epireel.writer`.

    with epireel.writer("store") as writer:
        writer.add("lab/run_007", fps=30, streams={"front": frames})
    """

    def __init__(self, storage: Storage, settings: RunSettings, progress: Progress) -> None:
        self._storage, self._settings, self._progress = storage, settings, progress
        self._open: tuple[Transaction, Planner] | None = None
        self._exits, self._lock = ExitStack(), threading.Lock()

    def __enter__(self) -> Self:
        if self._open:
            raise UsageError("This writer is open already.")
        commit_abandoned(self._storage, self._progress)
        with ExitStack() as exits:
            writing = exits.enter_context(transaction(self._storage, self._progress, create=True))
            self._open = writing, Planner(writing, self._settings, self._progress)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._open = None
            self._exits.__exit__(*error)

    def add(
        self,
        id: str,
        *,
        fps: float | None = None,
        timestamps_ns: ArrayLike | None = None,
        streams: Mapping[str, Location | ArrayLike | Iterable[ArrayLike | bytes]] | None = None,
        state: ArrayLike | None = None,
        action: ArrayLike | None = None,
        columns: Mapping[str, Any] | None = None,
        signals: Mapping[str, Any] | None = None,
        task: str | None = None,
        outcome: str | None = None,
        tactile: str | Collection[str] = (),
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        embodiment: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        recording: str | None = None,
    ) -> ConvertSummary:
        """Commit one episode. Row i of everything is the same moment, so all have one length, T.

            writer.add("lab/run_007", fps=30, streams={"front": "front.mp4", "touch": frames}, tactile="touch",
                       state=state, action=action, columns={"force": force}, task="open the jar", outcome="success")

        As in `convert`, an episode that the store has with the same content is skipped, and keeps its labels.

        Args:
            id: "source/name". Its first part is the catalog's `source`.
            fps: rows a second. Give this or `timestamps_ns`.
            timestamps_ns: each row's time, as integer nanoseconds. A row with a stray one, such as 0, is bad.
            streams: by name, an MP4 or Matroska file, an array, or an iterator of frames. A frame is uint8 RGB of
                (H, W, 3), uint16 depth in millimetres of (H, W), or the bytes of a JPEG or PNG, which are copied. If a
                later image is broken, its row is bad. An iterator's frames wait, compressed, in a file under $TMPDIR.
                Several iterators are read in step, so they may share one source.
            state: (T, N) numbers, stored as float32. A row with a masked or non-finite value is bad.
            action: (T, M) numbers, stored as float32. A row with NaN has no valid action.
            columns: further values for each row, as arrays or lists. They keep their type.
            signals: what has a rate of its own: by name, a mapping of arrays or an Arrow table, with `timestamp_ns`.
            task: what was to be done.
            outcome: how it went, such as "success" or "failure".
            tactile: the streams that come from tactile sensors.
            state_names: a name for each value. Episodes are pooled only where they have the same.
            action_names: likewise.
            embodiment: the robot. Episodes are pooled only where it is the same.
            metadata: JSON values to keep, as `episode.metadata["source_metadata"]`.
            recording: a name that the pieces of one recording share, so that no split separates them. By default,
                the id.

        Returns:
            A ConvertSummary, with the id in `converted`, `skipped` or `relabelled`.

        Raises:
            SourceError: the data does not fit together, a video is damaged, or the store has this id with other
                content and `overwrite` is off. The store is as it was, and the writer can go on.
            UsageError: an argument is wrong, or the `with` block has ended.
        """
        id, flags = checked_id(id), label_flags(task, outcome)
        require_mappings(streams=streams, columns=columns, signals=signals, metadata=metadata)
        source = id.partition("/")[0]
        spec = EpisodeSpec(
            fps=fps,
            timestamps_ns=timestamps_ns,
            state=state,
            state_vector=named_vector(source, "state", state_names),
            action=action,
            action_vector=named_vector(source, "action", action_names),
            columns={} if columns is None else columns,
            signals=signals or {},
            embodiment=embodiment,
            source_metadata=metadata or {},
            recording=recording,
        )
        with self._lock:
            if self._open is None:
                raise UsageError("A writer adds episodes only inside its `with` block.")
            with _as_recording(spec, streams or {}, as_list(tactile or ())) as given:
                placed = replace(given, source_folder=id.rpartition("/")[0])
                found = FoundRecording(
                    id=id, source=source, origin=SourcePath(id), prepare=lambda _: placed, flags=flags
                )
                summary = ConvertSummary(self._storage.name)
                Run(*self._open, summary, self._progress).convert([found], partial(run_in_processes, workers=1))
        if summary.waiting:
            summary.failed[summary.waiting.pop()] = "A video changed while it was read. Finish writing it first."
        if summary.failed:
            raise ConvertError(summary)
        return summary

    def __repr__(self) -> str:
        return printable(f"<Writer of {self._storage.name}, {'open' if self._open else 'closed'}>")


@contextmanager
def _as_recording(spec: EpisodeSpec, streams: Mapping[str, Any], tactile: Collection[str]) -> Iterator[Recording]:
    """`spec` has all but the streams."""
    if unknown := [name for name in tactile if name not in streams]:
        raise UsageError(f"tactile names {unknown[0]!r}, which is not in streams.")
    require_small(spec.source_metadata)
    spec = replace(
        spec,
        state=as_vectors("state", limits.bounded("state", spec.state)),
        action=as_vectors("action", limits.bounded("action", spec.action)),
        columns={name: _column(f"The column {name}", values) for name, values in spec.columns.items()},
        signals={name: _signal(name, table) for name, table in spec.signals.items()},
    )
    if untimed := [name for name, table in spec.signals.items() if not is_timed(table)]:
        raise SourceError(f"The signal {untimed[0]} needs a timestamp_ns, of integer nanoseconds.")
    spec = replace(spec, precise_columns=precise_columns(spec.columns))
    if spec.timestamps_ns is not None:
        spec = _with_checked_times(spec, _column("timestamps_ns", spec.timestamps_ns))
    files = {name: _video(name, given) for name, given in streams.items() if isinstance(given, str | os.PathLike)}
    frames = {name: given for name, given in streams.items() if name not in files}
    with ExitStack() as cleanup:
        arrays = {name: given for name, given in frames.items() if isinstance(given, np.ndarray) and given.ndim > 2}
        spools = {
            name: _Spool(name, None if name in arrays else cleanup.enter_context(tempfile.TemporaryFile()))
            for name in frames
        }
        lengths = [
            len(each)
            for each in (spec.timestamps_ns, spec.state, spec.action, *spec.columns.values())
            if isinstance(each, Sized)
        ]
        _fill(spools, frames, max(lengths, default=limits.ROWS))
        pictures = {name: spool.pictures(arrays.get(name), spec.fps) for name, spool in spools.items()}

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


def _fill(spools: dict[str, "_Spool"], frames: dict[str, Any], most: int) -> None:
    """Reads in step, since iterators that share one source would otherwise pile up each other's frames."""
    if wrong := [name for name, given in frames.items() if isinstance(given, bytes) or not isinstance(given, Iterable)]:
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


class _Spool:
    """Frames that come one by one, kept compressed in a temporary file until their episode is written.

    With no `file` it only checks and hashes them, for frames that are in memory already.
    """

    def __init__(self, name: str, file: IO[bytes] | None) -> None:
        self._name, self._file, self._ends = name, file, [0]
        self._form: str | None = None
        self._shape: tuple[int, ...] = ()
        """Empty for JPEGs and PNGs."""
        self._digest, self.count = hashlib.sha256(), 0

    def add(self, picture: Any) -> None:
        from numcodecs import blosc

        frame, self._form = checked_frame(self._name, self.count, picture, self._form)
        self.count += 1
        if isinstance(frame, bytes):
            self._digest.update(len(frame).to_bytes(8) + frame)
        else:
            self._shape, frame = frame.shape, np.ascontiguousarray(frame)
            self._digest.update(frame.data)
        if self._file:
            packed = frame if isinstance(frame, bytes) else blosc.compress(frame, b"lz4", 1, blosc.SHUFFLE)
            self._ends.append(self._ends[-1] + self._file.write(packed))

    @property
    def content(self) -> list[Any]:
        return [self.count, *self._shape, self._digest.hexdigest()]

    def pictures(self, in_memory: Array | None, fps: Any) -> Pictures:
        if not self.count:
            raise SourceError(f"{self._name} holds no frames. An iterator can be used only once.")
        if not self._shape:
            rate = float(fps) if isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf else 30
            return ImageFrames(self._name, self.count, self._read, rate).without_torn()
        return PixelFrames(
            self._name, (self.count, *self._shape), self._pixels if in_memory is None else in_memory.__getitem__
        )

    def _read(self, number: int) -> bytes:
        assert self._file
        self._file.seek(self._ends[number])
        return self._file.read(self._ends[number + 1] - self._ends[number])

    def _pixels(self, number: int) -> Array:
        from numcodecs import blosc

        frame = np.empty(self._shape, np.uint8 if len(self._shape) == 3 else np.uint16)
        blosc.decompress(self._read(number), frame)
        return frame
