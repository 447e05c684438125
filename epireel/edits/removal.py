"""Deleting episodes for good, with their entries in the side files that others share."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from epireel.common.progress import Progress
from epireel.converters.formats.entries import digest
from epireel.converters.writing.content import MARKS, Content
from epireel.converters.writing.side_files import Archives, Gone, readable_records, removed_from, trimmed
from epireel.converters.writing.transaction import Transaction, transaction
from epireel.schema import FORMAT_VERSION, catalog, files, layout
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.record import Removal
from epireel.schema.record_file import REMOVED
from epireel.schema.storage import Storage


def remove_chosen(storage: Storage, rows: Sequence[Mapping[str, Any]], progress: Progress) -> None:
    """`rows` are those of the catalog that the user chose by. Even with none, earlier removals are completed."""
    with transaction(storage, progress) as writing:
        for row in rows:
            if not _is_as_chosen(writing, row):
                raise UsageError(f"{row['id']} has changed since it was chosen, so nothing was removed. Choose again.")
        ids, now = [row["id"] for row in rows], time.time_ns()
        # A damaged episode can be removed too.
        gone = {name: Gone(name) for name in ids}
        lineages = {name: [writing.stored(name, "fingerprint")] for name in ids}
        contents = {name: {mark: writing.stored(name, mark) for mark in MARKS} for name in ids}
        for record in readable_records(storage, (writing.stored(name, "record") for name in ids)):
            gone[record.id], lineages[record.id] = Gone.of(record), record.lineage
            with suppress(StoreError):
                content = Content(storage, record)
                contents[record.id] |= {} if record.content_digest else content.marks()
                contents[record.id]["pictures_digest"] = content.pictures_digest()
        writing.begin()  # so that the catalog is written again, which 1.1.0 left with removed episodes' fields
        # First, so that after a kill the same command finds the episodes again.
        _trim_the_others(writing, gone)
        for name in ids:
            writing.remove(
                Removal(
                    format_version=FORMAT_VERSION,
                    requires=[REMOVED],
                    id=name,
                    at=now,
                    stamp=writing.stored(name, "stamp"),
                    lineage=lineages[name],
                    texts=sorted(map(digest, gone[name].texts)),
                    **contents[name],
                )
            )


def _is_as_chosen(writing: Transaction, row: Mapping[str, Any]) -> bool:
    """Its record may be a newer one, since removing another episode gives it other side files."""
    if not writing.holds(row["id"]):
        return False
    if writing.stored(row["id"], "record") == row["record"]:
        return True
    return all(writing.stored(row["id"], name) == row.get(name) for name in catalog.SCHEMA.names if name != "record")


def _trim_the_others(writing: Transaction, chosen: dict[str, Gone]) -> None:
    storage = writing.storage
    if not any(map(files.is_shared, storage.names(layout.SIDE_FILES))):
        return
    gone = [*chosen.values(), *removed_from(storage, writing.before.removed.values())]
    rows = writing.before.catalog.select(["id", "source", "record"]).to_pylist()
    sources = {source for source in {row["source"] for row in rows} if any(each.may_be_of(source) for each in gone)}
    paths = (row["record"] for row in rows if row["source"] in sources and row["id"] not in chosen)
    staying = list(readable_records(storage, paths))
    Archives(writing).commit(staying, trimmed(storage, staying, gone))
