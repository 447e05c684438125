"""Deletion of what was replaced, or left by a dead run. Whatever is in doubt stays."""

import time
from collections.abc import Callable
from contextlib import suppress

from epireel.converters.writing.archive_sweep import unused_archives
from epireel.schema import layout
from epireel.schema.errors import RemovedError, StoreError
from epireel.schema.snapshot import Snapshot, read_record
from epireel.schema.storage import Storage

REMOTE_GRACE_S = 24 * 3600


def due_runs(storage: Storage, runs: dict[str, int]) -> set[str]:
    """On an object store, a run that lost its lease may still be alive, so its files get a day."""
    return {run for run, began in runs.items() if not storage.remote or time.time() - began > REMOTE_GRACE_S}


def unreferenced(storage: Storage, snapshot: Snapshot) -> list[str]:
    """The data files and folders that no episode of the catalog uses."""
    arrays = snapshot.catalog["arrays"].to_pylist()
    used = {*arrays, *snapshot.catalog["table"].to_pylist()}
    used |= {layout.beside(path) for path in arrays}
    listed = (path for folder in layout.DATA_FOLDERS for path in storage.names(folder))
    return [path for path in listed if path not in used and layout.revision_of(path)]


def sweep(
    storage: Storage,
    snapshot: Snapshot,
    runs: set[str],
    replaced: set[str],
    committed: set[str],
    check: Callable[[], None],
) -> None:
    """`replaced` are the keys of records that this run superseded, and `committed` the archives of its records."""
    newest = layout.newest_records(snapshot.record_paths)
    doubted = {layout.slug_of(path) for path in snapshot.unreadable}
    old_records = []
    for path in snapshot.record_paths:
        if (parts := layout.split_record_path(path)) and path != newest[parts[0]]:
            try:
                with suppress(RemovedError):
                    read_record(storage, newest[parts[0]])
                old_records.append(path)
            except StoreError:
                doubted.add(layout.slug_of(path))
    outdated = {layout.slug_of(name) for name in (*old_records, *replaced)}
    litter = [
        path
        for path in unreferenced(storage, snapshot)
        if (revision := layout.revision_of(path))
        and layout.slug_of(path) not in doubted
        and (revision[1] in runs or layout.slug_of(path) in outdated)
    ]
    litter += unused_archives(storage, snapshot, runs, old_records, committed)
    unfinished = [path for path in snapshot.record_paths if path.endswith(f".json{layout.UNFINISHED_SUFFIX}")]
    # Old records go last: while one stands, the next run knows that its data is still to be deleted.
    for path in (*litter, *unfinished, *old_records):
        check()
        storage.delete(path)
