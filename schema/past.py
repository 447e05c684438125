"""A store as it was: at a tag, or at a version that the log leads back to."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from epireel.schema import catalog, history, layout
from epireel.schema.errors import MissingFileError, RemovedError, StoreError, UnknownKeyError, UsageError, suggest
from epireel.schema.history import Call, Effect, Kind
from epireel.schema.snapshot import Snapshot, read_record, read_removal, stored_catalog, take_snapshot
from epireel.schema.storage import Storage


def calls(storage: Storage, now: Snapshot) -> Iterator[Call]:
    """The log, newest first. That includes a conversion or a removal that is running, or was killed."""
    running = now.marker and now.marker.call
    if running and not running.is_atomic and (call := unfinished_call(storage, now)).changes:
        yield call
    yield from history.calls_from(storage, running.number - 1 if running else last_number(storage, now))


def last_number(storage: Storage, now: Snapshot) -> int:
    return history.number_in(now.version) or history.last_number(storage)


def unfinished_call(storage: Storage, now: Snapshot) -> Call:
    """The marker's call. The changes that it did not know in advance are found from the records."""
    assert now.marker and now.marker.call
    call = now.marker.call
    if call.is_atomic:
        return call
    if (logged := history.read_call(storage, call.number)) and logged.run == call.run:
        return logged
    before = stored_catalog(storage, now.marker)
    if history.digest_of(before.records) != call.before:
        return call  # the catalog is lost, so the log will have a gap here
    held, times = set(layout.newest_records(before.catalog["record"].to_pylist())), {}
    newest = layout.newest_records(now.records)
    effects = dict[str, str]()
    for entry in storage.entries(layout.RECORDS):
        key, number = layout.split_record_path(entry.path) or ("", 0)
        if key in newest and number <= layout.record_number(newest[key]):  # not one that came after `now`
            times[entry.path] = entry.modified, number
            is_noticed = call.kind == Kind.CONVERT and key not in now.removed
            effects[entry.path] = (Effect.CHANGED if key in held else Effect.ADDED) if is_noticed else Effect.NONE
    planned = {change.new_path: change.effect for change in call.changes}
    changes = history.changes_of(before.records, [*planned, *sorted(times, key=times.__getitem__)], effects | planned)
    return msgspec.structs.replace(call, changes=changes)


def snapshot_at(storage: Storage, at: str | None) -> Snapshot:
    """`at` is a tag or a version. None is the present."""
    now = take_snapshot(storage)
    return now if at is None else snapshot_of(storage, now, *state_at(storage, now, at))


def state_at(storage: Storage, now: Snapshot, at: str) -> tuple[str, list[str]]:
    """The version, and its records."""
    if not isinstance(at, str):
        raise UsageError(f"at must be the name of a tag, or a version such as {now.version!r}, not {at!r:.80}.")
    if history.number_in(at) is not None:
        return at, _records_at(storage, now, at)
    if history.is_tag_name(at):
        with suppress(MissingFileError):
            tag = history.read_tag(storage, at)
            return tag.version, tag.records
    advice = ""
    with suppress(StoreError):  # a web folder cannot be listed
        names = history.tag_names(storage)
        advice = suggest(at, names) if names else "It has no tags."
    raise UnknownKeyError(f"{storage.name} has no tag {at!r:.120}. {advice}")


def _records_at(storage: Storage, now: Snapshot, version: str) -> list[str]:
    """Take the changes out of the present state, one by one, until it has that name."""
    records, number = set(now.records), history.number_in(version) or 0
    digest = history.digest_of(records)
    if version == now.version:
        return list(records)
    for call in calls(storage, now):
        if call.number < number:
            break
        if call.after != digest:
            raise StoreError(
                f"The log of {storage.name} does not lead back to version {version}. After call {call.number}, an "
                "earlier release has written to the store, or files were lost. Tags still open."
            )
        for change in reversed(call.changes):
            if version == call.version_of(digest):
                return list(records)
            records.discard(change.new_path)
            records.update(filter(None, [change.old_path]))
            digest ^= change.digest
        if version == call.follows:
            return list(records)
    raise UnknownKeyError(f"{storage.name} has no version {version}. `epireel log` lists its versions.")


def snapshot_of(storage: Storage, now: Snapshot, version: str, records: list[str]) -> Snapshot:
    """The present catalog has the rows of unchanged episodes. The other records are read."""
    running, wanted = now.marker and now.marker.call, set(records)
    going = running.keys(Effect.REMOVED) if running else set()
    current = set(now.catalog["record"].to_pylist())
    then = replace(now, catalog_checksum=None, logged_version=version, unreadable={}, removed={}, erased=[])

    def row_of(path: str) -> dict[str, Any] | None:
        try:
            record = read_record(storage, path)[0]
            if layout.record_key(record.id) not in going:
                return catalog.row_of(record, path)
            then.erased.append(record.id)
        except RemovedError:
            if (removal := read_removal(storage, path)).replaces_a_version:
                then.erased.append(removal.id)
        except MissingFileError:
            raise StoreError(
                f"Version {version} of {storage.name} is no longer whole: {path} was pruned or is lost. Only a tag "
                "keeps a version through `epireel prune`, or for more than seven days."
            ) from None
        except StoreError as error:
            then.unreadable[path] = error
            return None
        then.removed.update(layout.newest_records([path]))
        return None

    rows = list(filter(None, storage.map(row_of, sorted(wanted - current))))
    return replace(then, catalog=catalog.updated(now.catalog, rows, current - wanted), erased=sorted(then.erased))
