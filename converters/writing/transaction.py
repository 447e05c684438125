"""The commit protocol: one call's writes, from the marker that announces it to the marker that ends it.

Data is synced before its record, and a record before anything that it replaces is moved. The marker names the call
all along, so that after a kill the next writer knows what to do:

- An edit is atomic. Its last write, the marker, makes it count. Until then readers see the store as it was, and the
  call is taken back if it fails or is killed. So a call that did not return has not happened.
- A conversion commits each episode with its record, in groups that share their syncs. What it has committed stays, and
  goes into the log.
- A removal counts from its first write, and is finished.

The tests kill a process at every write, and fail every write in turn. A real power cut has not been tried.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from epireel.converters.writing import retention
from epireel.converters.writing.writer import ZARR_GROUP
from epireel.schema import catalog, files, findings, history, layout, past
from epireel.schema.errors import DamageError, FileTakenError, FullError, MissingFileError, StoreError
from epireel.schema.findings import Findings
from epireel.schema.history import Call, Change, Effect, Kind
from epireel.schema.record import Record, Removal, to_fields
from epireel.schema.record_file import encode_record, parse_record
from epireel.schema.snapshot import Marker, NotAStoreError, Snapshot, catch_up, read_marker, read_record, take_snapshot
from epireel.schema.storage import Storage

REMOTE_GRACE_S = 24 * 3600
"""On an object store, a run that lost its lease may still be alive. Its files are left alone for this long."""
_PRUNE_EVERY_S = 24 * 3600
_COPIES_BYTES = 4 << 20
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
`history/` has the log of changes, the tags, what the checks have found, and what earlier versions need.
"""


class NewRecord(NamedTuple):
    """A valid record, and the bytes of its file."""

    record: Record
    data: bytes


class Transaction:
    """One call's writes to a store, whose lock is held. It is a conversion unless `plan` says otherwise.

    If the marker names a call that did not end, this continues that call. `locking.transaction` ends it first.
    """

    def __init__(
        self, storage: Storage, check_lock: Callable[[], None], frees_space: bool, unlogged: Call | None = None
    ) -> None:
        """A call that `frees_space` must work on a full disk, and may delete the catalog for that. `unlogged` is the
        marker's call, if there was no room to end it. It is then logged with this one."""
        self.storage, self._check_lock, self.frees_space = storage, check_lock, frees_space
        try:
            self.before = take_snapshot(storage, check_records=True)
            """The store as the call found it."""
        except NotAStoreError:
            self.before = Snapshot(None, catalog.SCHEMA.empty_table(), None)
        self._marker = self.before.marker or Marker()
        self.follows_a_stop = bool(self._marker.unswept_runs)
        self._numbers = {episode: number for number, episode in enumerate(self.before.catalog["id"].to_pylist())}
        self._rows: dict[str, dict[str, Any]] = {}
        self._archives: set[str] = set()
        self.unsynced: set[str] = set()
        """Files that were written through `storage.unsynced()`. The commit of a record that names them syncs them."""
        self._unlogged = [unlogged] if unlogged and unlogged.changes else []
        unfinished = past.unfinished_call(storage, self.before) if self._marker.call and not unlogged else None
        self.is_resumed = self._begun = unfinished is not None
        self.call = unfinished or Call(number=0, run=layout.new_run(), kind=Kind.CONVERT, at=time.time_ns(), before=0)
        self.run = self.call.run
        self._replaced = {each.key: each.old_path for each in reversed(self.call.changes)}
        """By key, the record that the call found."""
        self._effects = {each.new_path: each.effect for each in self.call.changes}
        """By path, the records that it writes, in order."""

    @cached_property
    def _newest(self) -> dict[str, str]:
        return {layout.key_of(path): path for path in self.before.records}

    @cached_property
    def _last_in_history(self) -> dict[str, str]:
        """If an episode's current record was lost, its next one must not take a name that a tag has."""
        paths = retention.replaced_records(self.storage, self.before)
        with suppress(DamageError):
            paths += [path for tag in history.read_tags(self.storage) for path in tag.records]
        return layout.newest_records(paths)

    @cached_property
    def earlier_findings(self) -> int:
        """The call whose findings count until this one ends."""
        return findings.newest_number(self.storage, self.before.marker)

    @property
    def is_tidy(self) -> bool:
        """Whether `finish` has nothing to do."""
        checksum, marker = self.before.catalog_checksum, self._marker
        is_current = checksum is not None and checksum == marker.catalog and not marker.call
        return is_current and not (self._begun or self._ended_runs() or self.unmoved_before)

    @cached_property
    def unmoved_before(self) -> list[str]:
        return retention.unmoved_records(self.before)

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

    def now(self) -> Snapshot:
        """The store with this call's records. They are listed, since an interrupt may come before a row is kept."""
        table = catalog.updated(self.before.catalog, list(self._rows.values()))
        paths = self.storage.names(layout.RECORDS)
        return catch_up(self.storage, Snapshot(self._marker, table, None, paths, removed=self.before.removed))

    def plan(self, kind: Kind, at: int, effects: Mapping[str, Effect], summary: str = "", **more: Any) -> None:
        """Say, before the first write, which stored episodes get a new record. `summary` must quote no label."""
        changes = []
        for episode_id, effect in effects.items():
            number = layout.record_number(self.stored(episode_id, "record"))
            changes.append(Change(layout.record_key(episode_id), number, number + 1, effect))
        self.call = msgspec.structs.replace(self.call, kind=kind, at=at, changes=changes, summary=summary, **more)

    def begin(self) -> None:
        """Call before any write. It names the call in the marker."""
        if self._begun:
            return
        number = max([past.last_number(self.storage, self.before), *(each.number for each in self._unlogged)]) + 1
        digest = history.digest_of(self.before.records)
        self.call = msgspec.structs.replace(
            self.call,
            number=number,
            before=digest,
            follows=self.before.version,
            findings=self.earlier_findings,
            earlier_findings=self.earlier_findings,
        )
        marker = self._marker
        last = self.before.catalog_checksum or marker.catalog or marker.last_catalog
        stays = self.call.is_atomic and self.before.catalog_checksum == marker.catalog
        runs = marker.unswept_runs | {self.run: int(time.time())}
        self._set_marker(
            catalog=marker.catalog if stays else None,
            last_catalog=last,
            unswept_runs=runs,
            call=self.call,
            findings=self.earlier_findings,
        )
        self._begun = True
        if self.call.kind == Kind.CONVERT and not self.frees_space:
            self._write_readme()
            self.storage.create(f"{layout.ARRAYS}/zarr.json", ZARR_GROUP, replace=True)

    def _write_readme(self) -> None:
        if layout.README not in self.storage.names(""):
            self.storage.create(layout.README, _README)

    def commit(self, fields: dict[str, Any], is_noticed: bool = True) -> None:
        """Make an episode exist, or give it a new record. Its data must be written already."""
        self.commit_all([self.checked(fields)], is_noticed)

    @staticmethod
    def checked(fields: dict[str, Any]) -> NewRecord:
        return NewRecord(parse_record(fields, f"The new record of {fields['id']}"), encode_record(fields))

    def commit_all(self, group: Sequence[NewRecord], is_noticed: bool = True) -> None:
        """Records of different episodes. A kill may leave any of them committed."""
        records = [new.record for new in group]
        unsynced = self.unsynced.intersection(path for each in records for path in (*each.files, *each.side_files))
        self.storage.sync(unsynced)
        self.unsynced -= unsynced
        changed = Effect.CHANGED if is_noticed else Effect.NONE
        paths = self._add_records(
            [(record.id, data, changed if self.holds(record.id) else Effect.ADDED) for record, data in group]
        )
        for record, path in zip(records, paths, strict=True):
            self._rows[record.id] = catalog.row_of(record, path)
            self._archives.update(record.side_files)

    def write_findings(self, found: Findings) -> None:
        """All of the store's. They count when the call ends."""
        self.begin()
        self.write(layout.findings_path(self.call.number), findings.encode_findings(found))
        self.use_findings(self.call.number)

    def use_findings(self, number: int) -> None:
        self.begin()
        self.call = msgspec.structs.replace(self.call, findings=number)

    def remove(self, removal: Removal) -> None:
        """Only its record. `erasure` deletes the episode's files."""
        effect = Effect.REMOVED if self.holds(removal.id) else Effect.NONE
        self._add_records([(removal.id, encode_record(to_fields(removal)), effect)])

    def _add_records(self, records: Sequence[tuple[str, bytes, Effect]]) -> list[str]:
        """Each comes with its episode's id. Gives their paths."""
        if not records:
            return []
        contents, former = {}, {}
        self.begin()
        for episode_id, data, effect in records:
            key = layout.record_key(episode_id)
            former[key] = current = self._newest.get(key)
            last = current or self._last_in_history.get(key)
            path = layout.numbered_record(key, layout.record_number(last) + 1 if last else 1)
            self._replaced.setdefault(key, current)
            self._newest[key], self._effects[path], contents[path] = path, effect, data
        try:
            self.storage.create_all(contents, self._check_lock)
        except StoreError as error:
            # A failed put may still arrive. Otherwise take them all back, or an episode that failed would be stored.
            if isinstance(error, FileTakenError) or (self.storage.remote and not isinstance(error, FullError)):
                raise
            for path in contents:
                self.storage.delete(path)
            self._newest |= {key: current for key, current in former.items() if current}
            raise
        return list(contents)

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._check_lock()
            self.storage.delete(path)

    def make_room(self) -> None:
        """Delete the two files that can be made again. That is enough to announce a removal."""
        self.delete([layout.README, layout.CATALOG])

    def finish(self, stopped: bool = False) -> None:
        """Log the call, move what it has replaced into the history, and write the catalog. The marker goes last."""
        if self.is_tidy:
            # A run that was killed at its very first write leaves only this file.
            self.delete({layout.MARKER + layout.UNFINISHED_SUFFIX}.intersection(self.storage.names("")))
            return
        if self.call.is_atomic and self._begun:
            after = replace(self.before, catalog=catalog.updated(self.before.catalog, list(self._rows.values())))
            call, swept = self.call, {self.run}
            pairs = (
                (self.before.catalog["table"][self._numbers[name]].as_py(), row) for name, row in self._rows.items()
            )
            moved = [old for old, row in pairs if old != row["table"]] + [each.old_path or "" for each in call.changes]
        else:
            after = self.now()
            swept = self._ended_runs() | (set() if self.is_resumed else {self.run})
            self._sweep(after, swept)  # first, since on a full disk the rest needs that room
            self.begin()
            call = self.as_logged(after, stopped or self.is_resumed)
            moved = self._replaced_files(after, call)
        for each in (logged := [*self._unlogged, call] if call.has_effect else self._unlogged):
            self.write(layout.call_path(each.number), history.encode_call(each))
        self._copy_into_history(moved)
        version = logged[-1].version if logged else self.before.logged_version
        checksum = self._write_catalog(replace(after, logged_version=version))
        self.delete(moved)
        has_replaced = moved or (call.changes_findings and call.earlier_findings)
        prune_after = self._marker.prune_after or (int(time.time()) + retention.KEPT_S if has_replaced else None)
        # A catalog that lacks an unreadable record must not look complete, or readers would never be warned.
        current, last = (None, checksum) if after.unreadable else (checksum, None)
        self._end(swept, catalog=current, last_catalog=last, prune_after=prune_after, findings=call.findings)
        if self.frees_space:
            with suppress(StoreError):
                self._write_readme()

    def is_announced(self) -> bool:
        """Whether the marker names this call. After a failed write, only the marker itself can say."""
        if (marker := read_marker(self.storage)) and marker.call and marker.call.run == self.run:
            self._marker, self._begun = marker, True
            return True
        return False

    def take_back(self) -> None:
        """Undo the writes of an atomic call that has not ended. No reader has seen them."""
        before, replaced = self.before, {each.old_path for each in self.call.changes}
        rows = [row for row in before.catalog.select(["record", "table"]).to_pylist() if row["record"] in replaced]
        try:
            checksum = self._restore(rows)
        except FullError:
            self._delete_own_files(rows)
            checksum = self._restore(rows)
        self._delete_own_files(rows)
        current, last = (None, checksum) if before.unreadable else (checksum, None)
        self._end(self._ended_runs() | (set() if self.is_resumed else {self.run}), catalog=current, last_catalog=last)

    def _restore(self, rows: list[dict[str, Any]]) -> str | None:
        """Put the replaced files back, and the catalog if the call has written its own. Gives its checksum."""
        present = {*self.storage.names(layout.RECORDS), *self.storage.names(layout.TABLES)}
        for path in (row[name] for row in rows for name in ("record", "table")):
            if path not in present:
                with suppress(MissingFileError):
                    self.write(path, self.storage.get(layout.in_history(path)))
            self.delete([layout.in_history(path)])
        return self.before.catalog_checksum if self._has_catalog_of_before() else self._write_catalog(self.before)

    def _has_catalog_of_before(self) -> bool:
        with suppress(MissingFileError):
            return layout.checksum(self.storage.get(layout.CATALOG)) == self.before.catalog_checksum
        return False

    def _delete_own_files(self, rows: list[dict[str, Any]]) -> None:
        storage, is_column = self.storage, self.call.kind == Kind.ADD_COLUMN
        self.delete(each.new_path for each in self.call.changes)
        self.delete([layout.call_path(self.call.number), layout.findings_path(self.call.number)])
        self.delete(path for path in retention.unreferenced(storage, self.before) if layout.run_of(path) == self.run)
        if is_column:
            self.delete(retention.unused_columns(storage, self.before, [row["record"] for row in rows]))
        self.delete(retention.unfinished_files(storage))

    def as_logged(self, after: Snapshot, stopped: bool) -> Call:
        existing = set(after.record_paths)
        written = (path for path in self._effects if path in existing)
        changes = history.changes_of(filter(None, self._replaced.values()), written, self._effects)
        return msgspec.structs.replace(self.call, changes=changes, stopped=stopped)

    def _replaced_files(self, after: Snapshot, call: Call) -> list[str]:
        """The old records, and the tables that would give `tables/` an episode twice."""
        records = sorted(
            {*retention.unmoved_records(after), *(each.old_path for each in call.changes if each.old_path)}
        )
        slugs, damaged = set(map(layout.slug_of, records)), set(map(layout.slug_of, after.unreadable))
        tables = set(self.storage.names(layout.TABLES)).difference(after.catalog["table"].to_pylist())
        return records + [
            path
            for path in sorted(tables)
            if (layout.slug_of(path) in slugs or layout.run_of(path) in self._marker.unswept_runs)
            and layout.run_of(path)
            and layout.slug_of(path) not in damaged
        ]

    def _copy_into_history(self, paths: Iterable[str]) -> None:
        """Copies, since object stores cannot rename. Their times then say when they were replaced."""
        copies, size = {}, 0
        for path in paths:
            try:
                data = files.get_kept(self.storage, path)
            except MissingFileError:
                data = b""  # pruning finds the other files of a lost record by this
            copies[layout.in_history(path)] = data
            if (size := size + len(data)) > _COPIES_BYTES:
                self._write_all(copies)
                copies, size = {}, 0
        self._write_all(copies)

    def _write_catalog(self, snapshot: Snapshot) -> str | None:
        data = snapshot.encode_catalog()
        try:
            self.write(layout.CATALOG, data)
        except FullError:
            if not self.frees_space:
                raise
            return None  # readers use the records
        return layout.checksum(data)

    def write(self, path: str, data: bytes) -> None:
        """One of the store's own files, which may exist."""
        self._write_all({path: data})

    def _write_all(self, contents: Mapping[str, bytes]) -> None:
        try:
            self.storage.create_all(contents, self._check_lock, replace=True)
        except FullError:
            if not self.frees_space:
                raise
            self.make_room()
            self.storage.create_all(contents, self._check_lock, replace=True)

    def _end(self, swept: set[str], **fields: Any) -> None:
        runs = {run: began for run, began in self._marker.unswept_runs.items() if run not in swept}
        try:
            self._set_marker(unswept_runs=runs, call=None, **fields)
        except StoreError:
            # If the marker is there all the same, the call counts. It must not look as if it had failed.
            if not (marker := read_marker(self.storage)) or marker.call or marker.catalog != fields["catalog"]:
                raise

    def _set_marker(self, **fields: Any) -> None:
        marker = msgspec.structs.replace(self._marker, **fields)
        self.write(layout.MARKER, marker.encode())
        self._marker = marker

    def _sweep(self, after: Snapshot, runs: set[str]) -> None:
        """Delete what these runs wrote, but did not commit."""
        storage = self.storage
        kept = retention.replaced_records(storage, after)
        candidates = [path for path in retention.unreferenced(storage, after) if layout.run_of(path) in runs]
        self.delete(retention.unused_data(storage, after, kept, candidates))
        self.delete(
            retention.unused_archives(
                storage, after, kept, lambda path, archive: archive.run in runs and path not in self._archives
            )
        )
        self.delete(retention.unfinished_files(storage))

    def prune_expired(self) -> None:
        """Delete what was replaced over seven days ago, if it is time to look."""
        now, due = time.time(), self._marker.prune_after
        if due is None or now <= due:
            return
        try:
            pruning = retention.plan_pruning(self.storage, self.before, now - retention.KEPT_S)
        except DamageError:  # a tag, which may need any file
            pruning = retention.Pruning([], 0)
        self.delete(pruning.paths)
        oldest = pruning.next_time
        due = None if oldest is None else int(max(oldest + retention.KEPT_S, now + _PRUNE_EVERY_S))
        self._set_marker(prune_after=due)

    def _ended_runs(self) -> set[str]:
        """The runs that are not swept yet, and that can no longer be writing."""
        runs, is_remote = self._marker.unswept_runs, self.storage.remote
        return {run for run, began in runs.items() if not is_remote or time.time() - began > REMOTE_GRACE_S}
