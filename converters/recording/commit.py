"""Committing an episode's folder exactly once, on the same path as in `convert`.

The folder is deleted after the record is written. Its token is the episode's fingerprint, so after a kill between those
two steps the next writer finds the episode committed, or removed since, and only deletes the folder.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pyarrow.compute as pc

from epireel.common.progress import Progress
from epireel.common.text import counted
from epireel.converters.api import EpisodeSpec, Recording, SourcePath
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import FoundRecording
from epireel.converters.pipeline.executors import run_in_processes
from epireel.converters.pipeline.job import IfChanged
from epireel.converters.pipeline.planner import Planner, RunSettings
from epireel.converters.pipeline.run import Run
from epireel.converters.pipeline.summary import ConvertSummary
from epireel.converters.recording.describe import describe
from epireel.converters.recording.folder import Folder, Header
from epireel.converters.writing.locking import say_waiting, transaction
from epireel.converters.writing.spec import Options
from epireel.converters.writing.transaction import Transaction
from epireel.schema import layout
from epireel.schema.errors import EpireelError, StoreError
from epireel.schema.snapshot import Snapshot
from epireel.schema.storage import Storage


def commit_abandoned(storage: Storage, progress: Progress, waits: Callable[[bool], None] | None = None) -> None:
    """Commit what recorders that are gone have left. A failure is only a note, and its folder stays.

    The store's lock must not be held. `waits` is told when a wait for a lock begins and ends.
    """

    def say(is_waiting: bool) -> None:
        if is_waiting:
            say_waiting(storage, progress)

    waits = waits or say
    for folder in Folder.abandoned(storage):
        try:
            if episode_id := commit(folder, progress, waits, is_abandoned=True):
                progress.say(f"Committed {episode_id}, which a recorder had left.")
        except EpireelError as error:
            progress.say(f"Note: {error}")


def uncommitted(storage: Storage) -> list[str]:
    """Sentences for a command that only reads the store, and so does not see those episodes."""
    are_owned, notices = [folder.is_owned() for folder in Folder.all_of(storage) if folder.exists()], []
    if live := sum(are_owned):
        notices.append(f"A recorder is at work on {counted(live, 'episode')}, which {storage.name} does not have yet.")
    if left := len(are_owned) - live:
        notices.append(
            f"A recorder has left {counted(left, 'episode')} in {storage.where(layout.RECORDING)}, which the store "
            "does not have yet. The next recorder, writer or convert into that store commits what was left."
        )
    return notices


def commit(folder: Folder, progress: Progress, waits: Callable[[bool], None], is_abandoned: bool = False) -> str | None:
    """Gives the episode's id, unless there was nothing to commit. If this raises, the folder stays."""
    episode_id = None
    try:
        with folder.working(is_abandoned, partial(waits, True)) as exists:
            waits(False)
            if exists and (spec := describe(folder, header := folder.header())):
                with transaction(folder.storage, progress, create=True, on_wait=partial(waits, True)) as writing:
                    waits(False)
                    episode_id = _write(writing, folder, header, spec, progress)
            elif exists:
                progress.say(f"Note: {header.id} has no rows, so nothing is committed.")
            folder.delete()
    except Exception as error:
        kind = type(error) if isinstance(error, StoreError) else StoreError
        cause = str(error) if isinstance(error, EpireelError) else repr(error)
        raise kind(
            f"A recorded episode could not be committed: {cause.rstrip('.')}. It stays in {folder.path}, and the next "
            "recorder, writer or convert tries again. To give it up, delete that folder."
        ) from error
    return episode_id


def _write(writing: Transaction, folder: Folder, header: Header, spec: EpisodeSpec, progress: Progress) -> str | None:
    # A new recording is never one that was removed, so `restore` has every id.
    settings = RunSettings(Options(header.profile), flags={}, if_changed=IfChanged.REFUSE, repair=False, restore=["*"])
    planner, (source_folder, _, _) = Planner(writing, settings, progress), header.id.rpartition("/")
    recording = Recording(describe=lambda _: spec, shaped_by={"recorded": folder.token}, source_folder=source_folder)
    content = fingerprint.content(recording, settings.options, {})
    episode_id, other_id = header.id, f"{header.id}-{folder.token[:8]}"
    for name in (episode_id, other_id):
        removal = planner.removals.read(name)
        if (removal and content in removal.lineage) or (
            writing.holds(name) and writing.stored(name, "fingerprint") == content
        ):
            return None
    if is_taken(writing.before, episode_id):
        episode_id, note = other_id, f"It was recorded as {header.id}, but another episode took that id meanwhile."
        recording = replace(recording, describe=lambda _: replace(spec, notes=[*spec.notes, note]))
    found = FoundRecording(
        id=episode_id, source=episode_id.partition("/")[0], origin=SourcePath(episode_id), prepare=lambda _: recording
    )
    summary = ConvertSummary(writing.storage.name)
    Run(writing, planner, summary, progress).convert([found], partial(run_in_processes, workers=1))
    if not summary.converted:
        raise StoreError(summary.failed.get(episode_id, "the store left it out"))
    return episode_id


def is_taken(store: Snapshot, episode_id: str) -> bool:
    """Also by an episode whose record cannot be read, or by the cuts of one."""
    ids = store.catalog["id"]
    is_named = pc.or_(pc.equal(ids, episode_id), pc.starts_with(ids, episode_id + layout.CUT))
    return bool(pc.any(is_named).as_py()) or layout.record_key(episode_id) in map(layout.key_of, store.unreadable)
