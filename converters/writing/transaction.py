"""The commit protocol: one writer at a time, data first, then records, then the catalog, and only then deletion.

An episode, or its next revision, exists from the moment that its record does. Data is synced before its record, and
the record before any deletion. So after a kill, an interrupt or a full disk the store opens, each episode in it is
whole, and none that was there before is lost. The next writer brings the catalog up to date, and deletes what the
failed run left. If it is not certain that a file is unused, the file stays.

Readers take no lock. A second writer waits. On a network file system, the lock is only as good as its `flock`.
The tests kill a process at every write, and fail every write in turn. A real power cut has not been tried.
"""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from epireel.common.progress import Progress
from epireel.converters.writing.writer import ZARR_GROUP
from epireel.schema import catalog, files, layout
from epireel.schema.errors import RemovedError, StoreError, UsageError
from epireel.schema.record import Record, Removal, to_fields
from epireel.schema.record_file import encode_record, parse_record
from epireel.schema.snapshot import (
    Marker,
    NotAStoreError,
    Snapshot,
    catch_up,
    read_marker,
    read_record,
    take_snapshot,
)
from epireel.schema.storage import Storage

REMOTE_GRACE_S = 24 * 3600
"""On an object store, a run that lost its lease may still be alive. Its files are left alone for this long."""
_BEFORE_THE_MARKER = (layout.LOCK, layout.LEASES, layout.MARKER + layout.UNFINISHED_SUFFIX, "lost+found")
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


@contextmanager
def transaction(storage: Storage, progress: Progress, create: bool = False) -> Iterator["Transaction"]:
    """Hold the store's lock. With `create`, an empty folder becomes a store."""
    storage.require_writable()
    if read_marker(storage) is None:
        if create:
            _require_store_or_empty(storage)
        else:
            take_snapshot(storage)  # raises if this is no store, before the lock leaves a file there
    with storage.lock(lambda: progress.say(f"Waiting for another run that is writing to {storage.name}")) as check:
        writing = Transaction(storage, check)
        try:
            yield writing
        except BaseException:
            # Committed records count even without the catalog, and the first error is the one to report.
            with suppress(StoreError):
                writing.finish()
            raise
        writing.finish()


def _require_store_or_empty(storage: Storage) -> None:
    others = [name for name in storage.names("") if name not in _BEFORE_THE_MARKER and not name.startswith(".")]
    # The marker is read again, since another run may be creating the store just now.
    if others and read_marker(storage) is None and not layout.newest_records(storage.names(layout.RECORDS)):
        raise UsageError(
            f"{storage.name} is not an epireel store, and has other files ({', '.join(sorted(others)[:3])}). "
            "Give --out a new or empty folder."
        )


class Transaction:
    """One run's writes to a store. `before` is the store as the run found it."""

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
        self._begun = False
        self._numbers = {episode: number for number, episode in enumerate(self.before.catalog["id"].to_pylist())}

    def holds(self, episode_id: str) -> bool:
        return episode_id in self._rows or episode_id in self._numbers

    def stored(self, episode_id: str, column: str) -> Any:
        """A value of the episode's catalog row, as it is now."""
        if episode_id in self._rows:
            return self._rows[episode_id][column]
        return self.before.catalog[column][self._numbers[episode_id]].as_py()

    def read(self, episode_id: str) -> tuple[Record, dict[str, Any]]:
        """The episode's record as it is now, and all fields of its file."""
        return read_record(self.storage, self.stored(episode_id, "record"))

    def begin(self) -> None:
        """Call before any write. Tells readers that the catalog may be behind, and later runs to clean up after us."""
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
        self._rows[record.id] = catalog.row_of(record, self._add_record(record.id, fields))
        self._archives[record.id] = list(record.side_files)

    def remove(self, removal: Removal) -> None:
        """The episode's files are deleted when the transaction finishes."""
        self._archives.pop(removal.id, None)
        self._add_record(removal.id, to_fields(removal))

    def _add_record(self, episode_id: str, fields: dict[str, Any]) -> str:
        key = layout.record_key(episode_id)
        previous = self._newest.get(key)
        path = layout.record_path(episode_id, layout.record_number(previous) + 1 if previous else 1)
        self.begin()
        self._check_lock()
        if previous:
            self._replaced.add(key)
        self._newest[key] = path
        self.storage.create(path, encode_record(fields))
        return path

    def finish(self) -> None:
        """Write the catalog, and then delete what is no longer needed."""
        before, marker = self.before, self._marker
        is_current = before.catalog_checksum is not None and before.catalog_checksum == marker.catalog
        if not self._begun and is_current and not self._ended_runs():
            # A run that was killed at its very first write leaves only this file.
            if layout.MARKER + layout.UNFINISHED_SUFFIX in self.storage.names(""):
                self.storage.delete(layout.MARKER + layout.UNFINISHED_SUFFIX)
            return
        self.begin()
        # List the records, since an interrupt may have come after a record was written and before its row was kept.
        paths = self.storage.names(layout.RECORDS)
        table = catalog.updated(before.catalog, list(self._rows.values()))
        after = catch_up(self.storage, Snapshot(marker, table, None, paths, removed=before.removed))
        data = after.encode_catalog()
        self._check_lock()
        self.storage.create(layout.CATALOG, data, replace=True)
        checksum, runs = layout.checksum(data), self._marker.unswept_runs
        # A catalog that lacks an unreadable record must not look complete, or readers would never be warned.
        current, last = (None, checksum) if after.unreadable else (checksum, None)
        self._set_marker(current, last, runs)
        swept = self._ended_runs() | {self.run}
        self._sweep(after, swept)
        self._set_marker(current, last, {run: began for run, began in runs.items() if run not in swept})

    def _set_marker(self, checksum: str | None, last: str | None, runs: dict[str, int]) -> None:
        self._check_lock()
        marker = Marker(catalog=checksum, last_catalog=last, unswept_runs=runs)
        self.storage.create(layout.MARKER, marker.encode(), replace=True)
        self._marker = marker

    def _sweep(self, snapshot: Snapshot, runs: set[str]) -> None:
        """Delete what was replaced, and what these runs wrote but did not commit."""
        storage, newest = self.storage, layout.newest_records(snapshot.record_paths)
        unreadable = {layout.slug_of(path) for path in snapshot.unreadable}
        old_records = []
        for path in snapshot.record_paths:
            if (parts := layout.split_record_path(path)) and path != newest[parts[0]]:
                try:
                    with suppress(RemovedError):
                        read_record(storage, newest[parts[0]])
                    old_records.append(path)
                except StoreError:
                    unreadable.add(layout.slug_of(path))
        outdated = {layout.slug_of(name) for name in (*old_records, *self._replaced)}
        unused = [
            path
            for path in unreferenced(storage, snapshot)
            if (revision := layout.revision_of(path))
            and layout.slug_of(path) not in unreadable
            and (revision[1] in runs or layout.slug_of(path) in outdated)
        ]
        committed = {path for paths in self._archives.values() for path in paths}
        unused += _unused_archives(storage, snapshot, runs, old_records, committed)
        unfinished = [path for path in snapshot.record_paths if path.endswith(f".json{layout.UNFINISHED_SUFFIX}")]
        # Old records go last: while one exists, the next run knows that its data is still to be deleted.
        for path in (*unused, *unfinished, *old_records):
            self._check_lock()
            storage.delete(path)

    def _ended_runs(self) -> set[str]:
        """The runs that are not swept yet, and that can no longer be writing."""
        runs, is_remote = self._marker.unswept_runs, self.storage.remote
        return {run for run, began in runs.items() if not is_remote or time.time() - began > REMOTE_GRACE_S}


def unreferenced(storage: Storage, snapshot: Snapshot) -> list[str]:
    """The data files and folders that no episode of the catalog uses."""
    arrays = snapshot.catalog["arrays"].to_pylist()
    used = {*arrays, *snapshot.catalog["table"].to_pylist()}
    used |= {layout.signals_folder(path) for path in arrays}
    listed = (path for folder in layout.DATA_FOLDERS for path in storage.names(folder))
    return [path for path in listed if path not in used and layout.revision_of(path)]


def _unused_archives(
    storage: Storage, snapshot: Snapshot, runs: set[str], old_records: list[str], committed: Collection[str]
) -> list[str]:
    """The archives of side files that no episode uses. The catalog does not name archives, so records are read.

    Only those that these runs wrote, or that an old record may name, are candidates. `committed` are in use.
    """
    listed = {
        path: archive
        for path in storage.names(layout.SIDE_FILES)
        if (archive := files.archive_at(path.removesuffix(layout.UNFINISHED_SUFFIX))) and path not in committed
    }
    outdated, shared = set(map(layout.slug_of, old_records)), {path for path in listed if not listed[path].owner}
    candidates = {path for path, archive in listed.items() if archive.run in runs or archive.owner in outdated}
    for path in old_records:
        if not shared <= candidates:
            named = _archives_of(storage, path)
            candidates |= shared if named is None else shared & named
    if not candidates:
        return []
    current = [*snapshot.unreadable, *snapshot.catalog["record"].to_pylist()]
    owners = {listed[path].owner for path in candidates}
    # An episode's neighbours share its files, so starting there ends the search early.
    nearest = min(outdated, default="")
    first = sum(layout.slug_of(path) < nearest for path in current)
    for path in [*current[first:], *reversed(current[:first])]:
        if (slug := layout.slug_of(path)) in owners or not candidates.isdisjoint(shared):
            named = _archives_of(storage, path)
            candidates -= (
                {each for each in candidates if listed[each].owner in (None, slug)} if named is None else named
            )
    return sorted(candidates)


def _archives_of(storage: Storage, record: str) -> set[str] | None:
    """None if the record cannot be read. It may then name any archive."""
    try:
        return set(read_record(storage, record)[0].side_files)
    except RemovedError:
        return set()
    except StoreError:
        return None
