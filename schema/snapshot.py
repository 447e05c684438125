"""What a store holds at one moment: its marker, and its catalog brought up to date from the records.

Readers take no lock and write nothing. If the catalog's checksum is the one in the marker, opening costs two reads.
While a conversion runs, or if the catalog or the marker is lost or damaged, the missing rows come from the records. A
web folder cannot be listed, so there that is an error. The marker names the call that is running. An edit does not
count until the marker says that it has ended, and a removal counts from its start.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import pyarrow as pa

from epireel.schema import FORMAT_VERSION, catalog, columns, history, jsontext, layout
from epireel.schema.errors import DamageError, MissingFileError, RemovedError, StoreError, TooNewError
from epireel.schema.files import get_kept
from epireel.schema.history import Call, Effect, Kind
from epireel.schema.migrations import records
from epireel.schema.record import Record, Removal
from epireel.schema.record_file import decode_fields, parse_record
from epireel.schema.storage import Storage

_LISTING_ATTEMPTS = 20
_REMOVED = b"epireel.removed"
_VERSION = b"epireel.version"


class NotAStoreError(StoreError):
    """There is neither a marker nor a record."""


class Marker(msgspec.Struct, frozen=True):
    """The content of epireel.json."""

    format: str = "epireel"
    version: int = FORMAT_VERSION
    catalog: str | None = None
    last_catalog: str | None = None
    unswept_runs: dict[str, int] = {}
    call: Call | None = None
    prune_after: int | None = None
    findings: int | None = None

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self), indent=1).encode() + b"\n"


@dataclass
class Snapshot:
    marker: Marker | None
    """None where it is lost or damaged."""
    catalog: pa.Table
    catalog_checksum: str | None
    """The file's checksum, or None if the records have changed since it was written."""
    record_paths: list[str] = field(default_factory=list)
    unreadable: dict[str, StoreError] = field(default_factory=dict)
    """By path, the current records that could not be read."""
    removed: dict[str, str] = field(default_factory=dict)
    """By record key, the paths of the records of removed episodes."""
    logged_version: str | None = None
    """None if the catalog does not say."""
    erased: list[str] = field(default_factory=list)
    """In an earlier version, the ids of the episodes that it had until they were removed."""

    @property
    def records(self) -> list[str]:
        """The paths that make up this state."""
        return [*self.catalog["record"].to_pylist(), *self.removed.values(), *self.unreadable]

    @property
    def version(self) -> str:
        return self.logged_version or history.unlogged_version(self.catalog, [*self.removed.values(), *self.unreadable])

    def encode_catalog(self) -> bytes:
        metadata = {_VERSION: self.version}
        if self.removed:
            metadata[_REMOVED] = json.dumps(sorted(self.removed.values()))
        return columns.encode_table(catalog.with_fields(self.catalog).replace_schema_metadata(metadata))


def take_snapshot(storage: Storage, check_records: bool = False) -> Snapshot:
    """With `check_records`, even a catalog whose checksum matches is compared with the list of records. The episodes
    of an unfinished removal then stay in it."""
    marker = read_marker(storage)
    for _ in range(_LISTING_ATTEMPTS):
        stored = stored_catalog(storage, marker)
        if marker and stored.catalog_checksum and stored.catalog_checksum == marker.catalog and not check_records:
            return stored
        # Each reading of the marker shows whether a call began or ended meanwhile.
        if marker == (marker := read_marker(storage)):
            with suppress(MissingFileError):  # a writer moved a record between our listing and our reading
                snapshot = _from_records(storage, stored, check_records)
                if marker == (marker := read_marker(storage)):
                    return snapshot
    raise StoreError(f"The records of {storage.name} changed too often while they were read. Try again.")


def _from_records(storage: Storage, stored: Snapshot, keeps_removed: bool) -> Snapshot:
    paths, call = _list_records(storage, stored.marker), stored.marker.call if stored.marker else None
    if call and call.is_atomic:
        replaced = {change.old_path for change in call.changes if change.old_path}
        paths = list(set(paths) - {change.new_path for change in call.changes} | replaced)
    snapshot = catch_up(storage, replace(stored, record_paths=paths))
    if call and call.kind == Kind.REMOVE and not keeps_removed:
        going = [change for change in call.changes if change.effect == Effect.REMOVED]
        table = catalog.updated(snapshot.catalog, [], [change.old_path or "" for change in going])
        removed = snapshot.removed | {change.key: change.new_path for change in going}
        snapshot = replace(snapshot, catalog=table, catalog_checksum=None, removed=removed)
    if snapshot.catalog_checksum and not snapshot.unreadable and snapshot.removed == stored.removed:
        return snapshot
    return replace(snapshot, logged_version=_version_in_log(storage, history.digest_of(snapshot.records), call))


def _version_in_log(storage: Storage, digest: int, running: Call | None) -> str | None:
    if running:
        return running.follows if digest == running.before else running.version_of(digest)
    last = history.read_call(storage, history.last_number(storage))
    return last.version if last and last.after == digest else None


def catch_up(storage: Storage, snapshot: Snapshot) -> Snapshot:
    """The snapshot with its catalog brought up to its list of records."""
    known = [*snapshot.catalog["record"].to_pylist(), *snapshot.removed.values()]
    new = layout.newest_records(set(snapshot.record_paths).difference(known))
    if not new and not snapshot.removed:
        return replace(snapshot, unreadable={})
    listed = layout.newest_records(known)
    rows, outdated, unreadable = [], [], {}
    removed = {key: path for key, path in snapshot.removed.items() if listed[key] == path}
    for key, path in new.items():
        # A row whose record is lost stays, so that reading it raises and no episode disappears silently.
        if key in listed and layout.record_number(listed[key]) >= layout.record_number(path):
            continue
        outdated += [listed[key]] if key in listed else []
        removed.pop(key, None)
        try:
            rows.append(catalog.row_of(read_record(storage, path)[0], path))
        except MissingFileError:
            raise
        except RemovedError:
            removed[key] = path
        except StoreError as error:
            unreadable[path] = error
    snapshot = replace(snapshot, unreadable=unreadable, removed=removed)
    if rows or outdated:
        return replace(snapshot, catalog=catalog.updated(snapshot.catalog, rows, outdated), catalog_checksum=None)
    return snapshot


def read_marker(storage: Storage) -> Marker | None:
    try:
        (fields,) = jsontext.load_lenient(storage.get(layout.MARKER))
        if not isinstance(fields, dict) or fields.get("format") != "epireel" or type(fields.get("version")) is not int:
            return None
    except (MissingFileError, ValueError):
        return None
    if fields["version"] > FORMAT_VERSION:
        raise TooNewError(
            f"{storage.name} has format version {fields['version']}, and this epireel reads up to {FORMAT_VERSION}. "
            "Upgrade epireel."
        )
    try:
        return msgspec.convert(fields, Marker)
    except msgspec.ValidationError:
        return None


def is_store(storage: Storage) -> bool:
    return read_marker(storage) is not None


def read_record(storage: Storage, path: str) -> tuple[Record, dict[str, Any]]:
    """A record, and all its fields as stored, including unknown ones."""
    where = storage.where(path)
    parts = layout.split_record_path(path)
    if parts is None:
        raise DamageError(f"{where} is not the name of a record")
    fields = decode_fields(get_kept(storage, path), where)
    record = parse_record(fields, where)
    if layout.record_key(record.id) != parts[0]:
        raise DamageError(f"{where} holds the record of another episode, {record.id}")
    return records.upgraded(record), fields


def read_removal(storage: Storage, path: str) -> Removal:
    return msgspec.convert(decode_fields(get_kept(storage, path), storage.where(path)), Removal)


def _list_records(storage: Storage, marker: Marker | None) -> list[str]:
    try:
        paths = storage.names(layout.RECORDS)
    except StoreError as error:
        state = "a catalog that is unfinished or damaged" if marker else f"no readable {layout.MARKER}"
        raise StoreError(f"{storage.name} has {state}, and its records cannot be used instead. {error}") from None
    if marker is None and not layout.newest_records(paths):
        raise NotAStoreError(
            f"{storage.name} is not an epireel store: it has no readable {layout.MARKER}. Make one with: "
            "epireel convert SRC --out STORE"
        )
    return paths


def stored_catalog(storage: Storage, marker: Marker | None) -> Snapshot:
    """The catalog's file, which may be behind the records. It is empty if the marker does not vouch for it."""
    nothing = Snapshot(marker, catalog.SCHEMA.empty_table(), None)
    try:
        data = storage.get(layout.CATALOG)
    except MissingFileError:
        return nothing
    checksum = layout.checksum(data)
    if not marker or checksum not in (marker.catalog, marker.last_catalog):
        return nothing
    stored = columns.decode_table(data)
    if (table := records.upgraded_catalog(stored, catalog.SCHEMA)) is None:
        return nothing
    metadata = stored.schema.metadata or {}
    removed, version = layout.newest_records(json.loads(metadata.get(_REMOVED, "[]"))), metadata.get(_VERSION)
    rows = []
    for path in records.records_of_outdated_rows(stored, storage):
        # Reading the episode reports these. After any other error, such as a timeout, it would use the outdated row.
        with suppress(DamageError, MissingFileError, TooNewError):
            rows.append(catalog.row_of(read_record(storage, path)[0], path))
    table = catalog.updated(table, rows) if rows else table
    return Snapshot(marker, table, checksum, removed=removed, logged_version=version and version.decode())
