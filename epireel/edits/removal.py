"""`epireel.remove`: choosing the episodes to delete permanently. `converters/writing/erasure.py` deletes them."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from epireel.common.progress import Progress
from epireel.common.text import as_list, glob_matcher, normal_name
from epireel.converters.recording.commit import commit_abandoned
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.side_files import readable_removals
from epireel.converters.writing.transaction import Transaction
from epireel.edits.calls import choose_episodes
from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.schema import catalog
from epireel.schema.errors import UsageError
from epireel.schema.history import Effect, Kind
from epireel.schema.snapshot import read_marker
from epireel.schema.storage import Location, Storage


def remove(store: Store | Episode | Location, *, episodes: str | Iterable[str] | None = None) -> list[str]:
    """Delete episodes permanently, with their labels. It does not ask first, and there is no undo.

        epireel.remove(store.select(outcome="discard"))

    They are erased from every version of the store, tagged ones too, and it says which tags had them. It works on a
    full disk. If it is killed, the episodes are hidden, and the next call that writes erases them.

    The recordings and any copies of the store are not touched. A later `convert` skips the recordings, unless `restore`
    names them: they then come back without their labels. To leave episodes out and keep them, use
    `label(..., exclude=True)`.

    Args:
        store: a selection or an episode; or a path or URL, with `episodes`.
        episodes: one or more globs of ids.

    Returns:
        Their ids.

    Raises:
        UsageError: no episode matches, or one was edited or replaced since it was chosen. Nothing is removed then.
        StoreError: the store cannot be read or written.
    """
    if episodes is None and not isinstance(store, Store | Episode):
        raise UsageError('Say which episodes to remove, with a selection or episodes=. For all: episodes="*".')
    if not len(chosen := as_store(store).select(episodes=episodes)) and (
        ids := finish_killed_removal(chosen.storage, episodes)
    ):
        return ids
    chosen = choose_episodes(chosen, None, "removed")
    if chosen.part:
        raise UsageError("One side of source_split() has parts of episodes, but only whole episodes can be removed.")
    rows = chosen.catalog.to_pylist()
    remove_chosen(chosen.storage, rows, Progress())
    return [row["id"] for row in rows]


def remove_chosen(storage: Storage, rows: Sequence[Mapping[str, Any]], progress: Progress) -> None:
    """`rows` are the catalog's rows as the user saw them. Even with none, earlier removals are completed."""
    with transaction(storage, progress, frees_space=True) as writing:
        for row in rows:
            if not _is_unchanged(writing, row):
                raise UsageError(f"{row['id']} has changed since it was chosen, so nothing was removed. Try again.")
        writing.plan(Kind.REMOVE, time.time_ns(), {row["id"]: Effect.REMOVED for row in rows})
    commit_abandoned(storage, progress)  # a recorder that was killed in its commit has left a copy


def finish_killed_removal(storage: Storage, globs: str | Iterable[str] | None) -> list[str]:
    """Its episodes are hidden already, so the same command would not find them. Gives those that match."""
    marker = read_marker(storage)
    if not marker or not marker.call or not (keys := marker.call.keys(Effect.REMOVED)):
        return []
    with transaction(storage, Progress(), frees_space=True) as writing:
        paths = [path for key, path in writing.before.removed.items() if key in keys]
        ids = sorted(removal.id for removal in readable_removals(storage, paths))
    return list(filter(glob_matcher([normal_name(glob) for glob in as_list(globs or "*")]), ids))


def _is_unchanged(writing: Transaction, row: Mapping[str, Any]) -> bool:
    """A newer record alone is no change, since removing another episode may give this one new side files."""
    if not writing.holds(row["id"]):
        return False
    if writing.stored(row["id"], "record") == row["record"]:
        return True
    return all(writing.stored(row["id"], name) == row.get(name) for name in catalog.SCHEMA.names if name != "record")
