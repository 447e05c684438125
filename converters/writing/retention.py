"""Which files of a store are still needed, and deleting the others.

A replaced record moves into the history, and keeps its files alive. Pruning deletes the records that no tag names, and
the files that only they used. If it is not certain that a file is unused, the file stays.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from epireel.schema import files, findings, history, layout, past
from epireel.schema.errors import RemovedError, StoreError
from epireel.schema.record import Record
from epireel.schema.snapshot import Snapshot, read_record
from epireel.schema.storage import Storage

KEPT_S = 7 * 24 * 3600
"""How long a replaced record is kept without a tag."""

_KEPT_RECORDS, _KEPT_TABLES = layout.in_history(layout.RECORDS), layout.in_history(layout.TABLES)


def unmoved_records(now: Snapshot) -> list[str]:
    """The replaced records that are still beside the current ones. They stay there while the current one is damaged."""
    others = set(now.record_paths).difference(now.records)
    damaged = layout.newest_records(now.unreadable)
    return sorted(path for path in others if (parts := layout.split_record_path(path)) and parts[0] not in damaged)


def replaced_records(storage: Storage, now: Snapshot) -> list[str]:
    """All of them, by their paths outside the history."""
    paths = {*now.record_paths, *map(layout.outside_history, storage.names(_KEPT_RECORDS))}
    return sorted(filter(layout.split_record_path, paths.difference(now.records)))


def read_records(storage: Storage, paths: Iterable[str]) -> Iterator[tuple[str, Record | None]]:
    """None for one that cannot be read. Removals are left out, since they name no file."""

    def read(path: str) -> tuple[str, Record | None] | None:
        try:
            return path, read_record(storage, path)[0]
        except RemovedError:
            return None
        except StoreError:
            return path, None

    return filter(None, storage.map(read, paths))


def unreferenced(storage: Storage, now: Snapshot) -> list[str]:
    """The data files and folders that no current episode uses."""
    arrays = now.catalog["arrays"].to_pylist()
    used = {*arrays, *now.catalog["table"].to_pylist(), *map(layout.signals_folder, arrays)}
    listed = (path for folder in (*layout.DATA_FOLDERS, _KEPT_TABLES) for path in storage.names(folder))
    return [path for path in listed if layout.outside_history(path) not in used and layout.revision_of(path)]


def unused_data(storage: Storage, now: Snapshot, kept: Iterable[str], candidates: Collection[str]) -> list[str]:
    """Of these unreferenced files and folders, those that no record of `kept` uses either."""
    slugs, used, uncertain = set(map(layout.slug_of, candidates)), set[str](), set[str]()
    records = (path for path in (*kept, *now.unreadable) if layout.slug_of(path) in slugs)
    for path, record in read_records(storage, records):
        if record is None:
            uncertain.add(layout.slug_of(path))
        else:
            used |= {record.arrays, layout.signals_folder(record.arrays), record.table}
    return [
        path
        for path in candidates
        if layout.outside_history(path) not in used and layout.slug_of(path) not in uncertain
    ]


def unused_archives(
    storage: Storage, now: Snapshot, kept: Iterable[str], is_candidate: Callable[[str, files.Archive], bool]
) -> list[str]:
    """The candidates that no current or `kept` record names. The catalog names no archive, so records are read."""
    by_owner = defaultdict[str | None, set[str]](set)
    for path in storage.names(layout.SIDE_FILES):
        if (archive := files.archive_at(path.removesuffix(layout.UNFINISHED_SUFFIX))) and is_candidate(path, archive):
            by_owner[archive.owner].add(path)
    if not by_owner:
        return []
    for path in [*now.unreadable, *now.catalog["record"].to_pylist(), *kept]:
        if any(possible := (by_owner[None], by_owner[layout.slug_of(path)])):
            for _, record in read_records(storage, [path]):
                for paths in possible:  # a record that cannot be read may name any
                    paths.difference_update(list(record.side_files if record else paths))
    return sorted(set[str]().union(*by_owner.values()))


def unused_columns(storage: Storage, now: Snapshot, records: Collection[str]) -> list[str]:
    """The files of derived columns that no version of these episodes has. They are not named after their run."""
    keys, named = set(map(layout.key_of, records)), set[str]()
    kept = (path for path in replaced_records(storage, now) if layout.key_of(path) in keys)
    for _, record in read_records(storage, kept):
        named.update(record.files if record else ())
    unused = []
    for _, record in read_records(storage, records):
        if record:
            listed = storage.names(folder := layout.derived_path(record.arrays, "").rpartition("/")[0])
            own = sorted(set(listed) - named - record.files.keys())
            unused += [folder] if len(own) == len(listed) else own
    return unused


def orphans(now: Snapshot, replaced: Iterable[str]) -> list[str]:
    """Of replaced records, those whose episode has lost its current one. It may be recovered from them."""
    keys = set(map(layout.key_of, now.records))
    return [path for path in replaced if layout.key_of(path) not in keys]


def unfinished_files(storage: Storage) -> list[str]:
    """What writes of records, of the log and of the marker leave when they are killed."""
    folders = ("", layout.RECORDS, _KEPT_RECORDS, _KEPT_TABLES, layout.CALLS, layout.TAGS, layout.FINDINGS)
    ours = (layout.MARKER, layout.CATALOG, layout.README, f"{layout.RECORDS}/", f"{layout.HISTORY}/")
    listed = (path for folder in folders for path in storage.names(folder))
    return [path for path in listed if path.endswith(layout.UNFINISHED_SUFFIX) and path.startswith(ours)]


class Pruning(NamedTuple):
    paths: list[str]
    """In the order of deletion. Records go last: while one exists, the next pruning knows to look for its files."""
    next_time: float | None
    """When the oldest of the remaining records that have no tag was replaced."""


def plan_pruning(storage: Storage, now: Snapshot, replaced_before: float, with_side_files: bool = True) -> Pruning:
    """Without `with_side_files` those are left out, which saves reading the current records."""
    tags = history.read_tags(storage)
    tagged = {path for tag in tags for path in tag.records}.union(now.records)
    tagged.update(orphans(now, replaced := replaced_records(storage, now)))
    places = [(entry.path, entry.modified) for entry in storage.entries(_KEPT_RECORDS)]
    places += [(path, 0.0) for path in unmoved_records(now) if replaced_before == float("inf")]
    untagged = {
        path: time
        for path, time in places
        if layout.split_record_path(name := layout.outside_history(path)) and name not in tagged
    }
    dropped = [path for path, time in untagged.items() if time < replaced_before]
    old_findings = _replaced_findings(storage, now, tags, replaced_before)
    expired = [path for path, time in old_findings.items() if time < replaced_before]
    times = (*untagged.values(), *old_findings.values())
    next_time = min((time for time in times if time >= replaced_before), default=None)
    if not dropped:
        return Pruning(expired, next_time)
    kept = set(replaced).difference(map(layout.outside_history, dropped))
    slugs = set(map(layout.slug_of, dropped))
    data = unused_data(
        storage, now, kept, [path for path in unreferenced(storage, now) if layout.slug_of(path) in slugs]
    )

    def is_candidate(_: str, archive: files.Archive) -> bool:
        return with_side_files and (archive.owner is None or archive.owner in slugs)

    return Pruning([*data, *unused_archives(storage, now, kept, is_candidate), *expired, *dropped], next_time)


def _replaced_findings(storage: Storage, now: Snapshot, tags: list[history.Tag], since: float) -> dict[str, float]:
    """The files of findings that neither the present nor a tag has. Each with when it was replaced, or 0 if before."""
    numbers = set(history.numbers_in(storage, layout.FINDINGS))
    if numbers and (numbers := numbers - {findings.newest_number(storage, now.marker)}):
        numbers -= {findings.number_at(storage, tag.version) for tag in tags}
    times = dict.fromkeys(sorted(numbers), 0.0)
    for call in takewhile(lambda call: call.at / 1e9 >= since, past.calls(storage, now) if times else ()):
        if call.changes_findings and call.earlier_findings in times:
            times[call.earlier_findings] = max(times[call.earlier_findings], call.at / 1e9)
    return {layout.findings_path(number): time for number, time in times.items()}


def size_of(storage: Storage, paths: Iterable[str]) -> int:
    """In bytes, with everything in the folders among them."""
    wanted = set(paths)
    parents = {path.rpartition("/")[0] for path in wanted}
    entries = [entry for listed in storage.map(storage.entries, parents) for entry in listed if entry.path in wanted]
    size = 0
    while entries:
        size += sum(entry.size for entry in entries if not entry.is_folder)
        folders = [entry.path for entry in entries if entry.is_folder]
        entries = [entry for listed in storage.map(storage.entries, folders) for entry in listed]
    return size
