"""What all kinds of edit share: choosing the episodes, and committing one call.

A kind of edit is a `Change`: a function from an episode's record to its new labels. `edit_episodes` applies it to all
chosen episodes under the store's lock, with one time for the whole call. That time identifies the call in each
episode's own edits, by which stores merge. `transaction` makes the call whole, and puts it into the store's log.
"""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from epireel.common.progress import Progress
from epireel.converters.writing import edit_log
from epireel.converters.writing.edit_log import ColumnFiles
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.revisions import Change, prepare_revision, record_to_edit
from epireel.converters.writing.transaction import Transaction
from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.schema.errors import UsageError
from epireel.schema.history import Effect, Kind
from epireel.schema.record import Labels
from epireel.schema.storage import Location, Storage

MOST_LISTED = 10
"""Of episodes, edits or lines in a message."""


class _Plan(NamedTuple):
    """One call, checked for all its episodes, before anything is written."""

    at: int
    labels: dict[str, Labels]
    """The new labels of each episode whose log changes."""
    changed: list[str]
    """The episodes in which a reader would notice the change."""


def choose_episodes(
    store: Store | Episode | Location, episodes: str | Iterable[str] | None, done: str, writes: bool = True
) -> Store:
    """`done` completes the error for an empty choice: nothing was ..."""
    chosen = as_store(store).select(episodes=episodes)
    if writes:
        require_present(chosen)
    if not len(chosen):
        raise UsageError(f"No episode matches, so nothing was {done}.")
    return chosen


def require_present(store: Store) -> None:
    """An edit acts on the episodes as they are now, which an earlier version does not show."""
    for part in store.opened.members:
        if part.at is not None:
            raise UsageError(
                f"The store was opened at {part.at}, which cannot change. Open it without `at` to edit it."
            )


def edit_episodes(
    storage: Storage,
    ids: Iterable[str],
    change: Change,
    kind: Kind,
    summary: str,
    progress: Progress,
    title: str | None = None,
    column_files: ColumnFiles | None = None,
    also: Callable[[Transaction], None] | None = None,
) -> list[str]:
    """Make one call. Gives the episodes that changed. With a `title`, a progress bar is shown.

    `also` writes what else belongs to the call.

    `summary` goes into the store's log, where a removal does not reach. So it must quote no label.
    """
    with transaction(storage, progress) as writing:
        plan = _plan(writing, list(ids), change)
        noticed = set(plan.changed)
        effects = {name: Effect.CHANGED if name in noticed else Effect.NONE for name in plan.labels}
        writing.plan(kind, plan.at, effects, summary)
        with progress.counting(title or "", len(plan.labels) if title else 0, "episode"):
            for episode_id, labels in plan.labels.items():
                own = {
                    key: column_files[key] for key in labels.columns.values() if column_files and key in column_files
                }
                writing.commit(prepare_revision(writing, writing.stored(episode_id, "record"), labels, own))
                progress.advance()
        if also:
            also(writing)
    return plan.changed


def _plan(writing: Transaction, ids: list[str], change: Change) -> _Plan:
    at = time.time_ns()
    while True:
        plan = _Plan(at, {}, [])
        for episode_id in ids:
            record = record_to_edit(writing, episode_id)
            at = edit_log.next_time(record.labels, at)
            if (labels := change(record, at)) != record.labels:
                plan.labels[episode_id] = labels
                if edit_log.effect(labels) != edit_log.effect(record.labels):
                    plan.changed.append(episode_id)
        # An earlier edit from a clock that is ahead has moved the time. Start again, so that the call has one time.
        if at == plan.at:
            return plan
