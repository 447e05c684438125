"""`epireel.remove`: deleting episodes permanently, with their entries in side files that other episodes share.

A small record of the removal stays, so that a later conversion recognizes the recording and skips it.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from epireel.common.progress import Progress
from epireel.converters.formats.entries import digest
from epireel.converters.writing.content import DIGEST_FIELDS, Content
from epireel.converters.writing.side_files import AbsentEpisode, Archives, readable_records, removed_episodes, trimmed
from epireel.converters.writing.transaction import Transaction, transaction
from epireel.edits.calls import choose_episodes
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import FORMAT_VERSION, catalog, files, layout
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.record import Removal, Requirement
from epireel.schema.storage import Location, Storage


def remove(store: Store | Episode | Location, *, episodes: str | Iterable[str] | None = None) -> list[str]:
    """Delete episodes permanently, with their labels. It does not ask first, and there is no undo.

        epireel.remove(store.select(outcome="discard"))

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
    chosen = choose_episodes(store, episodes, "removed")
    if chosen.part:
        raise UsageError("One side of source_split() has parts of episodes, but only whole episodes can be removed.")
    rows = chosen.catalog.to_pylist()
    remove_chosen(chosen.storage, rows, Progress())
    return [row["id"] for row in rows]


def remove_chosen(storage: Storage, rows: Sequence[Mapping[str, Any]], progress: Progress) -> None:
    """`rows` are the catalog's rows as the user saw them. Even with none, unfinished earlier removals are completed."""
    with transaction(storage, progress) as writing:
        for row in rows:
            if not _is_unchanged(writing, row):
                raise UsageError(f"{row['id']} has changed since it was chosen, so nothing was removed. Try again.")
        ids, now = [row["id"] for row in rows], time.time_ns()
        # Start from the catalog, so that an episode with a damaged record can be removed too.
        gone = {name: AbsentEpisode(name) for name in ids}
        lineages = {name: [writing.stored(name, "fingerprint")] for name in ids}
        contents = {name: {mark: writing.stored(name, mark) for mark in DIGEST_FIELDS} for name in ids}
        for record in readable_records(storage, (writing.stored(name, "record") for name in ids)):
            gone[record.id], lineages[record.id] = AbsentEpisode.of(record), record.lineage
            with suppress(StoreError):
                content = Content(storage, record)
                if not record.content_digest:
                    contents[record.id] |= content.digests()
                contents[record.id]["pictures_digest"] = content.pictures_digest()
        writing.begin()  # even with no rows, so that the catalog is written again without removed episodes' fields
        # This comes first, so that after a kill the same command still finds the episodes.
        _trim_the_others(writing, gone)
        for name in ids:
            writing.remove(
                Removal(
                    format_version=FORMAT_VERSION,
                    requires=[Requirement.REMOVED.value],
                    id=name,
                    at=now,
                    stamp=writing.stored(name, "stamp"),
                    lineage=lineages[name],
                    texts=sorted(map(digest, gone[name].texts)),
                    **contents[name],
                )
            )


def _is_unchanged(writing: Transaction, row: Mapping[str, Any]) -> bool:
    """A newer record alone is no change, since removing another episode may give this one new side files."""
    if not writing.holds(row["id"]):
        return False
    if writing.stored(row["id"], "record") == row["record"]:
        return True
    return all(writing.stored(row["id"], name) == row.get(name) for name in catalog.SCHEMA.names if name != "record")


def _trim_the_others(writing: Transaction, chosen: dict[str, AbsentEpisode]) -> None:
    """Cut the entries of removed episodes out of the side files of the remaining ones."""
    storage = writing.storage
    if not any(map(files.is_shared, storage.names(layout.SIDE_FILES))):
        return
    gone = [*chosen.values(), *removed_episodes(storage, writing.before.removed.values())]
    rows = writing.before.catalog.select(["id", "source", "record"]).to_pylist()
    sources = {source for source in {row["source"] for row in rows} if any(each.may_be_of(source) for each in gone)}
    paths = (row["record"] for row in rows if row["source"] in sources and row["id"] not in chosen)
    remaining = list(readable_records(storage, paths))
    Archives(writing).commit(remaining, trimmed(storage, remaining, gone))
