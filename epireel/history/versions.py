"""`epireel.log`, `tag`, `tags` and `prune`: listing a store's versions, and choosing which of them to keep."""

import math
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Any

from epireel.common.progress import Progress
from epireel.common.text import as_lines, counted, printable
from epireel.converters.writing import retention
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.side_files import readable_removals
from epireel.readers.store import Store, as_store
from epireel.schema import findings, history, layout, past
from epireel.schema.errors import (
    DamageError,
    MissingFileError,
    StoreError,
    UnknownKeyError,
    UsageError,
    suggest,
    whole_number,
)
from epireel.schema.files import get_kept
from epireel.schema.history import Call, Effect, Kind, Tag
from epireel.schema.snapshot import Snapshot, take_snapshot
from epireel.schema.storage import Location, Storage, open_storage

_NOTICED = (Effect.ADDED, Effect.CHANGED, Effect.REMOVED)


def storage_of(store: Store | Location) -> Storage:
    return open_storage(store) if isinstance(store, str | os.PathLike) else as_store(store).storage


def log(store: Store | Location, *, limit: int | None = None) -> list[dict[str, Any]]:
    """The calls that have changed a store, newest first. Earlier releases kept no such log.

        newest = epireel.log("store")[0]["version"]

    Args:
        store: a path or URL, or a Store. The log is that of the whole store, as it is now.
        limit: the most calls to give.

    Returns:
        For each call, its `number`, the `version` that it made, its `time`, its `kind` and a `summary`; the ids that it
        `added`, `changed` and `removed`; whether it changed the `findings`; the `tags` of that version; and `stopped`,
        which is true for a conversion that did not reach its end, or still runs. The log holds no labels: `diff` shows
        those.

    Raises:
        StoreError: the store cannot be read.
    """
    storage = storage_of(store)
    now, most = take_snapshot(storage), None if limit is None else whole_number("limit", limit)
    ids = {layout.key_of(row["record"]): row["id"] for row in now.catalog.select(["id", "record"]).to_pylist()}
    ids |= {layout.record_key(each.id): each.id for each in readable_removals(storage, now.removed.values(), None)}
    names = defaultdict(list)
    for each in readable_tags(storage):
        names[each.version].append(each.name)
    running = now.marker.call.number if now.marker and now.marker.call else None
    return [
        {
            "number": call.number,
            "version": call.version,
            "time": datetime.fromtimestamp(call.at / 1e9).astimezone().isoformat(timespec="seconds"),
            "kind": str(call.kind),
            "summary": call.summary,
            **{effect.value: sorted(ids.get(key, key) for key in _keys(call, effect)) for effect in _NOTICED},
            "findings": call.changes_findings,
            "tags": names[call.version],
            "stopped": call.kind == Kind.CONVERT and (call.stopped or call.number == running),
        }
        for call in islice(_with_gaps_reported(storage, now), most)
    ]


def _keys(call: Call, effect: Effect) -> set[str]:
    return call.keys(effect) - call.keys(Effect.ADDED) if effect == Effect.CHANGED else call.keys(effect)


def _with_gaps_reported(storage: Storage, now: Snapshot) -> Iterator[Call]:
    digest = history.digest_of(now.records)
    for call in past.calls(storage, now):
        if call.after != digest:
            warnings.warn(
                f"The log lacks what happened after call {call.number}: an earlier release has written to the store, "
                "or files were lost.",
                stacklevel=3,
            )
        digest = call.before
        yield call


def log_as_text(calls: Sequence[Mapping[str, Any]]) -> str:
    lines, width = [], max((len(call["version"]) for call in calls), default=0)
    for call in calls:
        counts = [
            f"{effect} {ids[0] if len(ids) == 1 else counted(len(ids), 'episode')}"
            for effect in _NOTICED
            if (ids := call[effect])
        ]
        counts += ["changed the findings"] if call["findings"] else []
        what = f"{call['kind']} ({call['summary']})" if call["summary"] else call["kind"]
        notes = [*(f"tag {name}" for name in call["tags"]), *(["did not end"] if call["stopped"] else [])]
        line = f"{call['version']:>{width}}  {call['time'][:19].replace('T', ' ')}  {what}: "
        lines.append(line + (", ".join(counts) or "no visible change") + (f"  [{', '.join(notes)}]" if notes else ""))
    return as_lines(lines or ["The log is empty. It begins with the first change that this release makes."])


def tag(store: Store | Location, name: str, *, at: str | None = None, move: bool = False, delete: bool = False) -> str:
    """Name a version, and keep it through `prune`. No picture is copied.

        epireel.tag("store", "run-17")
        then = epireel.open("store", at="run-17")

    A tag reads the same for ever, except for episodes that `remove` erases. It stays in this store: `convert` does not
    copy it. Tagging is not a change, so it gives no new version.

    Args:
        store: a path or URL, to tag the store as it is now. Or a Store, to tag the version that it has open.
        name: up to 100 ASCII letters, digits and `_ . + -`.
        at: a version or another tag, to tag that instead.
        move: allow a name that another version has.
        delete: delete the tag instead. `prune` then frees what only it needed.

    Returns:
        The version that the tag names, or named.

    Raises:
        UsageError: the name is wrong or taken, there is no such version, or `store` is a selection.
        StoreError: the version was pruned, or the store cannot be read or written.
    """
    storage, name = storage_of(store), history.checked_tag_name(name)
    if delete and (move or at is not None):
        raise UsageError("--delete cannot go with --move or --at.")
    if not isinstance(store, str | os.PathLike) and at is None and not delete:
        if not isinstance(store, Store) or not store.is_whole:
            raise UsageError("A tag names a version of a whole store, and this is a selection. Tag the whole store.")
        at = store.version
    with transaction(storage, Progress(), frees_space=delete, prunes=False) as writing:
        if delete:
            return _delete_tag(storage, name)
        now = writing.before
        version, records = (now.version, now.records) if at is None else past.state_at(storage, now, at)
        past.snapshot_of(storage, now, version, records)  # raises if it was pruned
        _require_files(storage, version, set(records).difference(now.records))
        new = Tag(name, version, time.time_ns(), history.digest_of(records), records)
        if _is_free(storage, new, move):
            writing.write(layout.tag_path(name), history.encode_tag(new))
    return version


def _require_files(storage: Storage, version: str, records: set[str]) -> None:
    """A pruning that was killed leaves records without their files."""
    found = retention.read_records(storage, records)
    paths = {path for _, record in found if record for path in (*record.files, *record.side_files)}
    if number := findings.number_at(storage, version):
        paths.add(layout.findings_path(number))
    try:
        list(storage.map(lambda path: get_kept(storage, path, 1), paths))
    except MissingFileError as error:
        raise StoreError(f"Version {version} cannot be tagged, since it was pruned in part: {error}.") from None


def _is_free(storage: Storage, new: Tag, move: bool) -> bool:
    """False if the store has this very tag."""
    for name in history.tag_names(storage):
        if name != new.name and name.lower() == new.name.lower():  # many disks do not tell them apart
            raise UsageError(f"The store has the tag {name}, and {new.name} differs only in its case. Choose another.")
        if name == new.name and not move:
            if (old := history.read_tag(storage, name)).version == new.version:
                return False
            raise UsageError(
                f"The tag {name} names version {old.version}, and stays there. Choose another name, or add --move."
            )
    return True


def _delete_tag(storage: Storage, name: str) -> str:
    if name not in (names := history.tag_names(storage)):
        raise UnknownKeyError(f"{storage.name} has no tag {name!r}. {suggest(name, names) if names else ''}".strip())
    version = "unknown"
    with suppress(DamageError):
        version = history.read_tag(storage, name).version
    storage.delete(layout.tag_path(name))
    return version


def tags(store: Store | Location) -> dict[str, str]:
    """From each tag of a store to its version, oldest first.

        versions = epireel.tags("store")

    Args:
        store: a path or URL, or a Store.

    Returns:
        A mapping.

    Raises:
        StoreError: the store cannot be read, or is a web folder, which cannot be listed.
    """
    take_snapshot(storage := storage_of(store))  # raises if this is no store
    if not storage.can_list:
        raise StoreError(f"{storage.name} is a web folder, so its tags cannot be listed. They still open by name.")
    return {each.name: each.version for each in readable_tags(storage)}


def readable_tags(storage: Storage) -> list[Tag]:
    """A web folder cannot be listed, so there it finds none."""
    found = []
    for name in history.tag_names(storage) if storage.can_list else ():
        try:
            found.append(history.read_tag(storage, name))
        except DamageError as error:
            warnings.warn(printable(str(error)), stacklevel=3)
        except MissingFileError:
            continue
    return sorted(found, key=lambda each: each.at)


def prune(store: Store | Location) -> int:
    """Delete the files that neither the store as it is now, nor any tag, needs. It works on a full disk.

        freed = epireel.prune("store")

    Versions without a tag can then no longer be opened. A program that has one open fails at an episode that was
    shifted or replaced since. Labels, shifts and derived columns can still be undone, but not redone. Other calls can
    no longer be undone. Without `prune`, writers do the same for what was replaced over seven days ago.

    Args:
        store: a path or URL, or a Store. The whole store is pruned.

    Returns:
        The number of bytes that it freed.

    Raises:
        StoreError: a tag is damaged, so that nothing can be deleted safely, or the store cannot be written.
    """
    with transaction(storage := storage_of(store), Progress(), frees_space=True) as writing:
        paths = retention.plan_pruning(storage, writing.before, math.inf).paths
        size = retention.size_of(storage, paths)
        writing.delete([*paths, *retention.unfinished_files(storage)])
    return size


def prunable_bytes(storage: Storage) -> int | None:
    """What `prune` would free, apart from side files. None if that cannot be told."""
    if not storage.can_list:
        return None
    if not storage.names(layout.in_history(layout.RECORDS)) and not storage.names(layout.FINDINGS):
        return 0
    try:
        pruning = retention.plan_pruning(storage, take_snapshot(storage), math.inf, with_side_files=False)
    except DamageError:
        return None
    return retention.size_of(storage, pruning.paths)
