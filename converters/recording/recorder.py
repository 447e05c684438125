"""`epireel.recorder`: its arguments, and the life of its episodes and of its worker."""

import datetime
import numbers
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import msgspec

from epireel.common.progress import Progress
from epireel.common.text import as_list, printable
from epireel.converters.recording.commit import is_taken
from epireel.converters.recording.episode import LiveEpisode
from epireel.converters.recording.folder import Folder, Header
from epireel.converters.recording.journal import Journal
from epireel.converters.recording.worker import Worker
from epireel.converters.writing.arguments import checked_id, checked_names, require_mappings, require_small
from epireel.converters.writing.labels import label_text
from epireel.schema import jsontext, limits
from epireel.schema.errors import EpireelError, StoreError, UsageError
from epireel.schema.snapshot import NotAStoreError, take_snapshot
from epireel.schema.storage import Location, Storage, is_url, open_storage
from epireel.schema.video.opencv import with_opencv


def recorder(
    out: Location,
    *,
    fps: float,
    profile: str = "seek",
    tactile: str | Collection[str] = (),
    state_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    embodiment: str | None = None,
    wait: bool = True,
    progress: bool = True,
) -> "Recorder":
    """Record episodes from a control loop, row by row. Use it in a `with` block.

        with epireel.recorder("store", fps=30) as recorder:
            with recorder.episode("lab/run_008", task="open the jar") as episode:
                for row in range(100):
                    episode.add(streams={"front": frames[row]}, state=state[row], action=action[row])
                episode.outcome = "success"

    Another process encodes and commits, and takes the store's lock only for that. No row is dropped. A kill loses at
    most the last second, and the next recorder, writer or convert on the store commits the rest. The block ends when
    all its episodes are committed.

    Args:
        out: the store to make or add to. It must be a folder.
        fps: the rate of the loop, in rows a second.
        profile: "seek" encodes RGB arrays as H.264, with some loss. "exact" stores them without loss, at many times the
            size. Under both, depth and tactile streams lose nothing, and JPEGs and PNGs are copied.
        tactile: the streams that come from tactile sensors.
        state_names: a name for each value. Episodes are pooled only where they have the same.
        action_names: likewise.
        embodiment: the robot. Episodes are pooled only where it is the same.
        wait: an episode's block ends when the episode is committed, unless another run holds the store's lock for over
            a second. With False it ends at once, for a loop that must not pause between episodes.
        progress: print notes to stderr.

    Returns:
        A Recorder.

    Raises:
        UsageError: an argument is wrong, or `out` is a URL or holds something other than a store.
        StoreError: the store cannot be written, or an episode could not be committed. That episode is kept.
    """
    if is_url(out):
        raise UsageError(
            "A recorder needs a store in a folder, since every row goes to disk at once. Record into one, and then "
            "upload it with: epireel convert FOLDER --out URL"
        )
    if isinstance(fps, bool) or not isinstance(fps, numbers.Real) or not limits.LOWEST_FPS <= fps <= limits.HIGHEST_FPS:
        raise UsageError(f"fps must be a number from {limits.LOWEST_FPS:g} to {limits.HIGHEST_FPS:,}, not {fps!r}.")
    if profile not in ("seek", "exact"):
        raise UsageError(f"A recorder's profile must be seek or exact, not {profile!r}.")
    shared = Header(
        id="",
        fps=float(fps),
        profile=profile,
        tactile=checked_names("tactile", as_list(tactile or ())) or [],
        state_names=checked_names("state", state_names),
        action_names=checked_names("action", action_names),
        embodiment=label_text("embodiment", embodiment),
    )
    return Recorder(open_storage(out), shared, wait, Progress(progress, counts=False))


class RecorderClosed(Exception):
    """Named as the cause if a recorder's block ends before that of its episode."""


class Recorder:
    """Records episodes into a store, within a `with` block. Get one from `epireel.recorder`.

    with epireel.recorder("store", fps=30) as recorder, recorder.episode("lab/run_008") as episode:
        episode.add(streams={"front": frames[0]})
    """

    def __init__(self, storage: Storage, shared: Header, waits: bool, progress: Progress) -> None:
        """`shared` has what all its episodes have in common."""
        self._storage, self._shared, self._waits, self._progress = storage, shared, waits, progress
        self._worker: Worker | None = None
        self._live: dict[LiveEpisode, tuple[Folder, Journal]] = {}
        self._lock, self._process = threading.Lock(), os.getpid()

    def __enter__(self) -> Self:
        if self._worker:
            raise UsageError("This recorder is open already.")
        worker, self._process = Worker(self._storage, self._progress), os.getpid()
        try:
            worker.start()
            with_opencv(lambda cv2: None)  # meanwhile, since loading it would hold up the first row with a JPEG
            worker.wait_for(None)
            self._report(worker.take_errors(), is_failing=False)
        except BaseException:
            worker.stop()
            raise
        self._worker = worker
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if not (worker := self._worker) or os.getpid() != self._process:
            return
        try:
            with ExitStack() as ending:  # those whose block has not ended, or was left by a second Ctrl-C
                for episode in list(self._live):
                    ending.callback(episode.__exit__, kind or RecorderClosed)
            worker.finish()
        finally:
            self._worker = None
            worker.stop()
            while self._live:
                self._live.popitem()[1][0].release()
        self._report(worker.take_errors(), is_failing=kind is not None)

    def episode(
        self,
        id: str,
        *,
        task: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        recording: str | None = None,
    ) -> LiveEpisode:
        """Begin an episode. Use it in a `with` block, whose end commits it.

            with epireel.recorder("store", fps=30) as recorder:
                with recorder.episode("lab/run_008", task="open the jar", metadata={"operator": "A"}) as episode:
                    episode.add(state=state[0])

        After an exception, Ctrl-C or a kill it is committed too, with `metadata["decisions"]["interrupted"]`. Its
        outcome is then "interrupted", unless one was set.

        Args:
            id: "source/name". Its first part is the catalog's `source`.
            task: what is to be done.
            metadata: JSON values to keep, as `episode.metadata["source_metadata"]`.
            recording: a name that the pieces of one recording share, so that no split separates them. By default,
                the id.

        Returns:
            A LiveEpisode.

        Raises:
            UsageError: an argument is wrong, the id is taken, or the recorder's block has ended.
            StoreError: the store cannot be written, or an earlier episode could not be committed.
        """
        if not (worker := self._worker) or os.getpid() != self._process:
            raise UsageError("A recorder records only inside its `with` block, and in its own process.")
        require_mappings(metadata=metadata)
        require_small(metadata or {})
        header = msgspec.structs.replace(
            self._shared,
            id=checked_id(id),
            date=datetime.date.today().isoformat(),
            task=label_text("task", task),
            metadata=_as_json(metadata or {}),
            recording=label_text("recording", recording),
        )
        self._report(worker.take_errors(), is_failing=False)
        folder = Folder.create(self._storage, header)
        try:
            # After the folders, since a commit deletes its folder last.
            with suppress(NotAStoreError):
                if is_taken(take_snapshot(self._storage), header.id):
                    raise UsageError(f"The id {header.id} is taken: {self._storage.name} has such an episode.")
            journal = Journal(folder, header.fps, partial(worker.encode, folder), partial(self._note, header.id))
        except BaseException:
            folder.delete()
            folder.release()
            raise
        episode = LiveEpisode(header, folder, journal, self._end)
        self._live[episode] = folder, journal
        return episode

    def __repr__(self) -> str:
        return printable(f"<Recorder of {self._storage.name}, {'open' if self._worker else 'closed'}>")

    def _end(self, episode: LiveEpisode, is_kept: bool, is_failing: bool) -> None:
        with self._lock:
            if not (worker := self._worker) or episode not in self._live:
                return
            folder, journal = self._live[episode]
            is_lost = is_kept and not folder.exists()
            worker.commit(folder)
            del self._live[episode]
        if is_kept and self._waits and not is_failing:
            worker.wait_for(folder)
        unseen = [journal.error] if is_kept and journal.error and not journal.has_raised else []
        if is_lost:
            unseen = [StoreError(f"{folder.path} was deleted during the recording, which is lost.")]
        self._report([*unseen, *worker.take_errors()], is_failing)

    def _note(self, episode_id: str, note: str) -> None:
        with suppress(OSError, ValueError):  # a closed terminal must not stop the recording
            self._progress.say(f"Note: {episode_id}: {note}")

    def _report(self, errors: list[EpireelError], is_failing: bool) -> None:
        """Raise the first. One that is under way already, such as the loop's own, is not replaced."""
        for error in errors[0 if is_failing else 1 :]:
            Progress().say(f"Error: {error}")
        if errors and not is_failing:
            raise errors[0]


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    try:
        plain = msgspec.to_builtins(dict(metadata), enc_hook=jsontext.strict, builtin_types=[bytes])
        return msgspec.json.decode(msgspec.json.encode(jsontext.strict(plain)), type=dict[str, Any])
    except (TypeError, ValueError) as error:
        raise UsageError(f"metadata must be JSON values: {error}.") from None
