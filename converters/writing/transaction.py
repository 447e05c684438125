"""The commit protocol: one writer at a time, data first, then records, then the catalog, and only then deletion."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from epireel.common.progress import Progress
from epireel.converters.writing.writer import ZARR_GROUP
from epireel.schema import catalog, files, layout
from epireel.schema.errors import RemovedError, StoreError, UsageError
from epireel.schema.record import Removal, to_fields
from epireel.schema.record_file import encode_record, parse_record
from epireel.schema.snapshot import Marker, NotAStoreError, Snapshot, catch_up, read_marker, read_record, take_snapshot
from epireel.schema.storage import Storage

# MERGED from archive_sweep.py: Which archives of side files no episode uses any more. The catalog does not name them,
# so records are read.


def unused_archives(
    storage: Storage, snapshot: Snapshot, runs: set[str], old_records: list[str], committed: Collection[str]
) -> list[str]:
    """Of those that these runs wrote or the superseded records may name. `committed` are known to be in use."""
    listed = {
        path: archive
        for path in storage.names(layout.SIDE_FILES)
        if (archive := files.archive_at(path.removesuffix(layout.UNFINISHED_SUFFIX))) and path not in committed
    }
    outdated, shared = set(map(layout.slug_of, old_records)), {path for path in listed if not listed[path].owner}
    suspects = {path for path, archive in listed.items() if archive.run in runs or archive.owner in outdated}
    for path in old_records:
        if not shared <= suspects:
            named = _named_by(storage, path)
            suspects |= shared if named is None else shared & named
    if not suspects:
        return []
    current = [*snapshot.unreadable, *snapshot.catalog["record"].to_pylist()]
    owners = {listed[path].owner for path in suspects}
    # An episode's neighbours share its files, so starting there ends the search early.
    nearest = min(outdated, default="")
    first = sum(layout.slug_of(path) < nearest for path in current)
    for path in [*current[first:], *reversed(current[:first])]:
        if (slug := layout.slug_of(path)) in owners or not suspects.isdisjoint(shared):
            named = _named_by(storage, path)
            suspects -= {each for each in suspects if listed[each].owner in (None, slug)} if named is None else named
    return sorted(suspects)


def _named_by(storage: Storage, record: str) -> set[str] | None:
    """None where it cannot be read, and so may name any."""
    try:
        return set(read_record(storage, record)[0].side_files)
    except RemovedError:
        return set()
    except StoreError:
        return None


# MERGED from sweep.py: Deletion of what was replaced, or left by a dead run. Whatever is in doubt stays.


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


# MERGED from transaction.py: The commit protocol: one writer at a time, data first, then records, then the catalog,
# and only then deletion.


_README = b"""# An epireel store

Robot recordings as Zarr v3 arrays and Parquet tables. Row i of an episode's table and of each of its arrays is the
same moment. Do not edit these files: they are checksummed. Copying the whole folder is safe.

    import epireel
    store = epireel.open("this folder")

With plain tools (picture chunks need the epireel package installed, unless the profile is `raw`):

    import pyarrow.parquet as pq, zarr
    row = pq.read_table("episodes.parquet").to_pylist()[0]
    table = pq.read_table(row["table"])                 # state, action, bad, bad_reasons, ...
    arrays = zarr.open_group(row["arrays"], mode="r")   # one array for each stream

`records/` holds each episode's metadata and checksums, and `signals/` whatever has a rate of its own.
`side_files/` has the recordings' small files as they came, in ZIP archives.
"""
_BEFORE_THE_MARKER = (layout.LOCK, layout.LEASES, layout.MARKER + layout.UNFINISHED_SUFFIX, "lost+found")


@contextmanager
def transaction(storage: Storage, progress: Progress, create: bool = False) -> Iterator["Transaction"]:
    storage.require_writable()
    if read_marker(storage) is None:
        _require_store_or_empty(storage) if create else take_snapshot(storage)
    with storage.lock(lambda: progress.say(f"Waiting for another run that is writing to {storage.name}")) as check:
        writing = Transaction(storage, check)
        try:
            yield writing
        except BaseException:
            # What was committed counts without the catalog, and the first error is the one to tell.
            with suppress(StoreError):
                writing.finish()
            raise
        writing.finish()


def _require_store_or_empty(storage: Storage) -> None:
    others = [name for name in storage.names("") if name not in _BEFORE_THE_MARKER and not name.startswith(".")]
    # The marker is read again, since another run may be creating the store just now.
    if others and read_marker(storage) is None and not layout.newest_records(storage.names(layout.RECORDS)):
        raise UsageError(
            f"{storage.name} is not an epireel store, and holds other things ({', '.join(sorted(others)[:3])}). "
            "Give --out a new or empty folder."
        )


class Transaction:
    def __init__(self, storage: Storage, check_lock: Callable[[], None]) -> None:
        self.storage, self.run, self._check_lock = storage, layout.new_run(), check_lock
        try:
            self.before = take_snapshot(storage, check_records=True)
        except NotAStoreError:
            self.before = Snapshot(None, catalog.SCHEMA.empty_table(), None)
        self._marker = self.before.marker or Marker()
        self._newest = layout.newest_records(
            [*self.before.record_paths, *self.before.catalog["record"].to_pylist(), *self.before.removed.values()]
        )
        self._rows: dict[str, dict[str, Any]] = {}
        self._replaced: set[str] = set()
        self._archives: dict[str, list[str]] = {}
        self._begun = self._is_edited = False
        self._numbers = {episode: number for number, episode in enumerate(self.before.catalog["id"].to_pylist())}

    def holds(self, episode_id: str) -> bool:
        return episode_id in self._rows or episode_id in self._numbers

    def stored(self, episode_id: str, column: str) -> Any:
        """A value of the episode's catalog row, as it is now."""
        if episode_id in self._rows:
            return self._rows[episode_id][column]
        return self.before.catalog[column][self._numbers[episode_id]].as_py()

    def begin(self) -> None:
        """Tell readers that the catalog may lag, and later runs whose litter to clear. Call before any write."""
        if self._begun:
            return
        last = self.before.catalog_checksum or self._marker.catalog or self._marker.last_catalog
        self._set_marker(None, last, self._marker.unswept_runs | {self.run: int(time.time())})
        self._begun = True
        if layout.README not in self.storage.names(""):
            self.storage.create(layout.README, _README)
        self.storage.create(f"{layout.ARRAYS}/zarr.json", ZARR_GROUP, replace=True)

    def commit(self, fields: dict[str, Any]) -> None:
        """Make an episode exist, or change its labels. Its data must be written already."""
        record = parse_record(fields, f"The new record of {fields['id']}")
        if not self._is_edited and (record.labels.spans or record.labels.fields or record.labels.columns):
            self.begin()
            self.storage.create(layout.EDITED, b"This store has spans, fields or derived columns.\n", replace=True)
            self._is_edited = True
        self._rows[record.id] = catalog.row_of(record, self._add_record(record.id, fields))
        self._archives[record.id] = list(record.side_files)

    def remove(self, removal: Removal) -> None:
        """The episode's files go with the sweep."""
        self._archives.pop(removal.id, None)
        self._add_record(removal.id, to_fields(removal))

    def _add_record(self, episode_id: str, fields: dict[str, Any]) -> str:
        key = layout.record_key(episode_id)
        previous = self._newest.get(key)
        path = layout.record_path(episode_id, layout.record_number(previous) + 1 if previous else 1)
        self.begin()
        self._check_lock()
        self._replaced |= {key} if previous else set()
        self._newest[key] = path
        self.storage.create(path, encode_record(fields))
        return path

    def finish(self) -> None:
        before, marker = self.before, self._marker
        is_current = before.catalog_checksum is not None and before.catalog_checksum == marker.catalog
        if not self._begun and is_current and not due_runs(self.storage, marker.unswept_runs):
            # A run that was killed at its very first write leaves nothing else to tell of it.
            if layout.MARKER + layout.UNFINISHED_SUFFIX in self.storage.names(""):
                self.storage.delete(layout.MARKER + layout.UNFINISHED_SUFFIX)
            return
        self.begin()
        # From the records as they lie, since an interrupt may have come between a record and its row.
        paths = self.storage.names(layout.RECORDS)
        table = catalog.updated(before.catalog, list(self._rows.values()))
        after = catch_up(self.storage, Snapshot(marker, table, None, paths, removed=before.removed))
        data = after.encode_catalog()
        self._check_lock()
        self.storage.create(layout.CATALOG, data, replace=True)
        checksum, runs = layout.checksum(data), self._marker.unswept_runs
        # A catalog that lacks an unreadable record must not look whole, or readers would never hear of it.
        current, last = (None, checksum) if after.unreadable else (checksum, None)
        self._set_marker(current, last, runs)
        swept = due_runs(self.storage, runs) | {self.run}
        committed = {path for paths in self._archives.values() for path in paths}
        sweep(self.storage, after, swept, self._replaced, committed, self._check_lock)
        self._set_marker(current, last, {run: began for run, began in runs.items() if run not in swept})

    def _set_marker(self, checksum: str | None, last: str | None, runs: dict[str, int]) -> None:
        self._check_lock()
        marker = Marker(catalog=checksum, last_catalog=last, unswept_runs=runs)
        self.storage.create(layout.MARKER, marker.encode(), replace=True)
        self._marker = marker
