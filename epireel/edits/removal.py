"""`epireel.remove`: choosing the episodes to delete permanently. `converters/writing/erasure.py` deletes them."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from epireel.common.progress import Progress
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.side_files import readable_removals
from epireel.converters.writing.transaction import Transaction
from epireel.edits.calls import choose_episodes
from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.schema import catalog, history, layout
from epireel.schema.errors import DamageError, UsageError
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
    if not len(chosen := as_store(store).select(episodes=episodes)) and (ids := finish_killed_removal(chosen.storage)):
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
        tags = tags_with(storage, ids := [row["id"] for row in rows])
        writing.plan(Kind.REMOVE, time.time_ns(), dict.fromkeys(ids, Effect.REMOVED))
    if tags:
        progress.say(f"These tags have lost episodes too: {', '.join(tags)}.")


def finish_killed_removal(storage: Storage) -> list[str]:
    """Its episodes are hidden already, so the same command would not find them. Gives their ids."""
    marker = read_marker(storage)
    if not marker or not marker.call or not (keys := marker.call.keys(Effect.REMOVED)):
        return []
    with transaction(storage, Progress(False), frees_space=True) as writing:
        paths = [path for key, path in writing.before.removed.items() if key in keys]
        return sorted(removal.id for removal in readable_removals(storage, paths))


def tags_with(storage: Storage, ids: Iterable[str]) -> list[str]:
    """The tags that have a version of any of these episodes."""
    keys, names = set(map(layout.record_key, ids)), []
    for name in history.tag_names(storage):
        with suppress(DamageError):
            if not keys.isdisjoint(map(layout.key_of, history.read_tag(storage, name).records)):
                names.append(name)
    return names


def _is_unchanged(writing: Transaction, row: Mapping[str, Any]) -> bool:
    """A newer record alone is no change, since removing another episode may give this one new side files."""
    if not writing.holds(row["id"]):
        return False
    if writing.stored(row["id"], "record") == row["record"]:
        return True
    return all(writing.stored(row["id"], name) == row.get(name) for name in catalog.SCHEMA.names if name != "record")
