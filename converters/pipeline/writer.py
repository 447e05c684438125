"""`epireel.writer`: episodes from memory, or from a layout of one's own."""

import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

from numpy.typing import ArrayLike

from epireel.common.progress import Progress
from epireel.common.text import as_list, normal_name, printable
from epireel.converters.api import EpisodeSpec, SourcePath
from epireel.converters.pipeline.discovery import Claim
from epireel.converters.pipeline.executors import run_in_processes
from epireel.converters.pipeline.in_memory import named_vector, recording_of
from epireel.converters.pipeline.planner import Planner, RunSettings
from epireel.converters.pipeline.run import Run
from epireel.converters.pipeline.summary import ConvertError, ConvertSummary
from epireel.converters.writing.labels import label_flags, label_text
from epireel.converters.writing.spec import Options
from epireel.converters.writing.transaction import Transaction, transaction
from epireel.schema.errors import UsageError
from epireel.schema.storage import Location, Storage, open_storage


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
    one episode, whole or not at all, and what was committed stays, whatever ends the block.

    Args:
        out: the store to make or add to: a folder, s3:// or gs://.
        profile: "exact" (the default) copies videos and stores arrays without loss. "seek" encodes both for quick
            random access, with some loss, and is the default with `resize`. "raw" stores plain pixels.
        resize: (height, width) for every picture.
        overwrite: replace an episode that the store has with other content.
        keep_labels: with `overwrite`, vouch that each id is still the same recording, so that its labels stay on it
            though its values or pictures differ.
        restore: one or more globs of the ids of removed episodes that may be added again.
        repair: write an episode again if it is damaged in the store, or if this release reads it otherwise.
        progress: print notes to stderr.

    Returns:
        A Writer.

    Raises:
        UsageError: an argument is wrong, or `out` holds something other than a store.
        StoreError: the store cannot be reached or written.
    """
    if keep_labels and not overwrite:
        raise UsageError("keep_labels needs overwrite.")
    options = Options(profile or ("seek" if resize else "exact"), resize)
    globs = [normal_name(label_text("restore", glob) or "") for glob in as_list(restore)]
    settings = RunSettings(options, {}, overwrite, repair, globs, keep_labels)
    return Writer(open_storage(out), settings, Progress(progress, counts=False))


class Writer:
    """Adds episodes to a store, within a `with` block. Get one from `epireel.writer`.

    with epireel.writer("store") as writer:
        writer.add("lab/run_007", fps=30, streams={"front": frames})
    """

    def __init__(self, storage: Storage, settings: RunSettings, progress: Progress) -> None:
        self._storage, self._settings, self._progress = storage, settings, progress
        self._open: tuple[Transaction, Planner] | None = None
        self._exits, self._turn = ExitStack(), threading.Lock()

    def __enter__(self) -> Self:
        if self._open:
            raise UsageError("This writer is open already.")
        with ExitStack() as exits:
            writing = exits.enter_context(transaction(self._storage, self._progress, create=True))
            self._open = writing, Planner(writing, self._settings, self._progress)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._turn:
            self._open = None
            self._exits.__exit__(*error)

    def add(
        self,
        id: str,
        *,
        fps: float | None = None,
        timestamps_ns: ArrayLike | None = None,
        streams: Mapping[str, Location | ArrayLike | Iterable[ArrayLike]] | None = None,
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

        As in `convert`, an episode that the store has with the same content is skipped, and its labels outlive this.

        Args:
            id: "source/name". Its first part is the catalog's `source`.
            fps: rows a second. Give this or `timestamps_ns`.
            timestamps_ns: each row's time, as integer nanoseconds. A row with a stray one, such as 0, is bad.
            streams: by name, an MP4 or Matroska file, an array, or an iterator of frames. A frame is uint8 RGB of
                (H, W, 3), or uint16 depth in millimetres of (H, W). An iterator's frames wait in a temporary file.
            state: (T, N) numbers, stored as float32. A row with a value that is not finite is bad.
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
            recording: a name that the pieces of one recording share, so that no split parts them. By default, the id.

        Returns:
            A ConvertSummary, with the id in `converted`, `skipped` or `relabelled`.

        Raises:
            SourceError: the data does not fit together, a video is damaged, or the store has this id with other
                content and `overwrite` is off. The store is as it was, and the writer can go on.
            UsageError: an argument is wrong, or the `with` block has ended.
        """
        if not isinstance(id, str) or len(parts := id.split("/")) < 2 or not all(map(str.strip, parts)):
            raise UsageError(f'An id is "source/name", such as "lab/run_007", not {id!r}.')
        for name, value in {"streams": streams, "columns": columns, "signals": signals, "metadata": metadata}.items():
            if value is not None and not (hasattr(value, "items") and all(isinstance(key, str) for key in value)):
                raise UsageError(f"{name} must be a mapping from names.")
        id, flags = normal_name(id), label_flags(task, outcome)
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
        with self._turn:
            if self._open is None:
                raise UsageError("A writer adds episodes only inside its `with` block.")
            with recording_of(
                spec, streams or {}, [tactile] if isinstance(tactile, str) else list(tactile or ())
            ) as given:
                placed = replace(given, source_folder=id.rpartition("/")[0])
                claim = Claim(id=id, source=source, origin=SourcePath(id), prepare=lambda _: placed, flags=flags)
                summary = ConvertSummary(self._storage.name)
                Run(*self._open, summary, self._progress).convert([claim], partial(run_in_processes, workers=1))
        if summary.waiting:
            summary.failed[summary.waiting.pop()] = "A video changed while it was read. Finish writing it first."
        if summary.failed:
            raise ConvertError(summary)
        return summary

    def __repr__(self) -> str:
        return printable(f"<Writer of {self._storage.name}, {'open' if self._open else 'closed'}>")
