"""What all kinds of edit share: choosing the episodes, committing one call, and undoing one.

A kind of edit is a `Change`: a function from an episode's record to its new labels. `edit_episodes` applies it to all
chosen episodes under the store's lock, with one time for the whole call. That time identifies the call in each
episode's log, and `undo` goes by it. Only a removal has no `Change`, since it leaves no episode with a log.
"""

import json
import time
from collections.abc import Iterable
from typing import NamedTuple

from epireel.common.progress import Progress
from epireel.common.text import printable
from epireel.converters.writing import edit_log
from epireel.converters.writing.edit_log import ColumnFiles
from epireel.converters.writing.revisions import Change, prepare_revision, record_to_edit
from epireel.converters.writing.transaction import Transaction, transaction
from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.schema.errors import UsageError
from epireel.schema.migrations.edits import is_real_time
from epireel.schema.record import Edit, Labels, Record, Span
from epireel.schema.storage import Location, Storage

MOST_LISTED = 10
"""Of episodes, edits or lines in a message."""


class _Plan(NamedTuple):
    """One call, checked for all its episodes, before anything is written."""

    labels: dict[str, Labels]
    """The new labels of each episode whose log changes."""
    changed: list[str]
    """The episodes in which a reader would notice the change."""


def choose_episodes(store: Store | Episode | Location, episodes: str | Iterable[str] | None, done: str) -> Store:
    """`done` completes the error for an empty choice: nothing was ..."""
    chosen = as_store(store).select(episodes=episodes)
    if not len(chosen):
        raise UsageError(f"No episode matches, so nothing was {done}.")
    return chosen


def edit_episodes(
    storage: Storage,
    ids: Iterable[str],
    change: Change,
    progress: Progress,
    title: str | None = None,
    column_files: ColumnFiles | None = None,
) -> list[str]:
    """Make one call. Gives the episodes that changed. With a `title`, a progress bar is shown."""
    with transaction(storage, progress) as writing:
        plan = _plan(writing, list(ids), change)
        _commit(writing, plan, progress, title, column_files or {})
    return plan.changed


def _plan(writing: Transaction, ids: list[str], change: Change) -> _Plan:
    at = time.time_ns()
    while True:
        plan, first_time = _Plan({}, []), at
        for episode_id in ids:
            record = record_to_edit(writing, episode_id)
            at = edit_log.next_time(record.labels, at)
            if (labels := change(record, at)) != record.labels:
                plan.labels[episode_id] = labels
                if edit_log.effect(labels) != edit_log.effect(record.labels):
                    plan.changed.append(episode_id)
        # An earlier edit from a clock that is ahead has moved the time. Start again, so that the call has one time.
        if at == first_time:
            return plan


def _commit(
    writing: Transaction, plan: _Plan, progress: Progress, title: str | None, column_files: ColumnFiles
) -> None:
    """All files are written before the first record, so a call that fails or is stopped early changes no episode."""
    records = []
    with progress.counting(title or "", len(plan.labels) if title else 0, "episode"):
        for episode_id, labels in plan.labels.items():
            own = {digest: column_files[digest] for digest in labels.columns.values() if digest in column_files}
            records.append(json.dumps(prepare_revision(writing, episode_id, labels, own)))  # text needs less memory
            progress.advance()
    for record in records:
        writing.commit(json.loads(record))


def undo_last(storage: Storage, ids: list[str], progress: Progress) -> list[str]:
    """Undo the latest call that changed any of these episodes, and say what it was. Gives those that changed."""
    with transaction(storage, progress) as writing:
        since = max((last_change(record_to_edit(writing, episode_id).labels) or 0 for episode_id in ids), default=0)
        if not since:
            raise UsageError("These episodes have no edit to undo.")
        descriptions: dict[str, str] = {}

        def change(record: Record, at: int) -> Labels:
            before, after = record.labels, _undone_since(record.labels, since, at)
            descriptions[record.id] = _describe_since(before, since)
            is_retimed = any(edit.kind == "retimed" and edit.at > since for edit in before.edits)
            if is_retimed and _restores_rows(before, after):
                raise UsageError(f"{record.id} has other rows than at its last edit, so that edit cannot be undone.")
            return after

        plan = _plan(writing, ids, change)
        _commit(writing, plan, progress, None, {})
    for episode_id in plan.changed[:MOST_LISTED]:
        progress.say(printable(f"Undone in {episode_id}: {descriptions[episode_id]}"))
    return plan.changed


def last_change(labels: Labels) -> int | None:
    """The time of the latest call that a reader would notice if it were undone."""
    now = edit_log.effect(labels)
    times = reversed(_undoable_times(labels))
    return next((at for at in times if edit_log.effect(_undone_since(labels, at, 0)) != now), None)


def _undoable_times(labels: Labels) -> list[int]:
    return sorted({edit.at for edit in _user_edits(labels) if is_real_time(edit.at)})


def _user_edits(labels: Labels) -> list[Edit]:
    edits = [*edit_log.active_edits(labels), *edit_log.shifts_as_edits(labels)]
    return [edit for edit in edits if edit.kind not in edit_log.NOTE_KINDS]


def _undone_since(labels: Labels, since: int, now: int) -> Labels:
    if not (times := tuple(at for at in _undoable_times(labels) if at >= since)):
        return labels
    return edit_log.with_edits(labels, [Edit(edit_log.next_time(labels, now), "undo", cancels=times)])


def _restores_rows(before: Labels, after: Labels) -> bool:
    """Whether a mark or a span comes back."""

    def marks(labels: Labels) -> set[tuple[str | None, Span]]:
        return {(key, mark) for key in (None, *before.shifted_keys) for _, mark in labels.marks_in(key)}

    return not marks(after) <= marks(before) or not set(after.spans) <= set(before.spans)


def _describe_since(labels: Labels, since: int) -> str:
    edits = [edit for edit in _user_edits(labels) if edit.at >= since][:MOST_LISTED]
    return "; ".join(f"{edit_log.describe_target(edit)} {edit_log.describe_value(edit)}" for edit in edits)
