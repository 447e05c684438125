"""Writing the archives of side files, and trimming the shared ones.

One process writes them, so that each shared archive is written once. Trimming cuts a shared file down to the episodes
that a store still holds, or that a copy or an export takes.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import filterfalse
from typing import Any, NamedTuple, Self

import numpy as np

from epireel.converters.formats import entries
from epireel.converters.formats.entries import Absent, IndexFile, Names
from epireel.converters.writing.transaction import Transaction
from epireel.schema import columns, layout
from epireel.schema import files as side_files
from epireel.schema.errors import DamageError, MissingFileError, StoreError
from epireel.schema.files import read_table
from epireel.schema.record import Record, Removal
from epireel.schema.snapshot import read_record, read_removal, take_snapshot
from epireel.schema.storage import Storage

_TABLE_WRAPPER = ".parquet" + side_files.WRAPPER


class Archives:
    """`put_own` and `put_shared` only give an archive its path. It gets into the store when it is passed to `write`."""

    def __init__(self, writing: Transaction) -> None:
        self._writing = writing
        self._shared: dict[str, list[str]] | None = None
        self._is_intact: dict[str, bool] = {}
        self._successors: dict[str, str] = {}
        self.unwritten: dict[str, bytes] = {}

    def put_own(self, episode_id: str, data: bytes, earlier: Collection[str]) -> str:
        """`earlier` are the archives that the episode has, one of which may be the same."""
        checksum = layout.checksum(data)
        same = (path for path in earlier if (name := side_files.archive_at(path)) and name.owner and checksum in name)
        return next(filter(self.is_intact, same), None) or self._new(episode_id, data, checksum)

    def put_shared(self, data: bytes) -> str:
        if self._shared is None:
            self._shared = {}
            for path in sorted(self._writing.storage.names(layout.SIDE_FILES)):
                if (archive := side_files.archive_at(path)) and not archive.owner:
                    self._shared.setdefault(archive.sha256, []).append(path)
        same = self._shared.setdefault(checksum := layout.checksum(data), [])
        if not any(map(self.is_intact, same)):
            same.append(self._new(None, data, checksum))
        return next(filter(self.is_intact, same))

    def write(self, paths: Iterable[str], for_commit: bool = False) -> None:
        """With `for_commit`, an episode's own archive is left for the commit of its record to sync."""
        for path in paths:
            if path in self.unwritten:
                self._writing.begin()
                storage = self._writing.storage
                if for_commit and not side_files.is_shared(path):
                    storage = storage.unsynced()
                    self._writing.unsynced.add(path)
                storage.create(path, self.unwritten[path])
                del self.unwritten[path]

    def commit(self, records: Iterable[Record], contents: Mapping[str, bytes]) -> None:
        """Give stored episodes these records' `side_files`, with new archives for those that `contents` has."""
        writing = self._writing
        for record in records:
            fields = read_record(writing.storage, writing.stored(record.id, "record"))[1]
            if (kept := self.with_contents(record, contents, before := fields.get("side_files", {}))) != before:
                writing.commit(fields | {"side_files": kept}, is_noticed=False)

    def with_contents(
        self, record: Record, contents: Mapping[str, bytes], earlier: Collection[str]
    ) -> dict[str, list[str]]:
        """The record's `side_files`, with new archives for those that `contents` has. They are written."""
        for path in (record.side_files.keys() & contents.keys()) - self._successors.keys():
            data = contents[path]
            is_shared = side_files.is_shared(path)
            self._successors[path] = self.put_shared(data) if is_shared else self.put_own(record.id, data, earlier)
        self.write(kept := {self._successors.get(path, path): names for path, names in record.side_files.items()})
        return kept

    def is_intact(self, path: str) -> bool:
        if path not in self._is_intact:
            try:
                self._is_intact[path] = bool(side_files.read_archive(self._writing.storage, path))
            except (MissingFileError, DamageError):
                self._is_intact[path] = False
        return self._is_intact[path]

    def _new(self, episode_id: str | None, data: bytes, checksum: str) -> str:
        path = side_files.new_path(episode_id, self._writing.run, checksum)
        self.unwritten[path], self._is_intact[path] = data, True
        return path


class AbsentEpisode(NamedTuple):
    """An episode that is to leave no trace. If it was removed earlier, only digests of its texts are known."""

    id: str
    texts: Collection[str] = ()
    digests: Collection[str] = ()

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(record.id, entries.texts_in(_free_text(record)))

    @classmethod
    def of_removal(cls, removal: Removal) -> Self:
        return cls(removal.id, digests=removal.texts)

    def may_be_of(self, source: str) -> bool:
        """An id may have any prefix."""
        return f"{source}/" in self.id


def removed_episodes(storage: Storage, paths: Iterable[str]) -> list[AbsentEpisode]:
    return [AbsentEpisode.of_removal(removal) for removal in readable_removals(storage, paths)]


def readable_removals(storage: Storage, paths: Iterable[str], superseded: bool | None = False) -> Iterator[Removal]:
    """By default those that a user has made. With None, all."""
    for path in paths:
        with suppress(MissingFileError, DamageError):
            if superseded in (None, (removal := read_removal(storage, path)).superseded):
                yield removal


def removed_by_users(storage: Storage, removed: Mapping[str, str]) -> dict[str, str]:
    """Of a snapshot's `removed`. One that cannot be read counts as a user's."""
    others = {layout.record_key(each.id) for each in readable_removals(storage, removed.values(), superseded=True)}
    return {key: path for key, path in removed.items() if key not in others}


def readable_records(storage: Storage, paths: Iterable[str]) -> Iterator[Record]:
    for path in paths:
        with suppress(StoreError):  # verify reports it
            yield read_record(storage, path)[0]


def trimmed_for(storage: Storage, chosen: Collection[Record], own_folders: bool = False) -> dict[str, bytes]:
    """As `trimmed`, for a copy or an export of these episodes. The store's other episodes count as absent.

    With `own_folders`, only those do that came from the same folders, so that no other record is read.
    """
    if not (sources := {record.source for record in chosen if any(map(side_files.is_shared, record.side_files))}):
        return {}
    snapshot, ids = take_snapshot(storage), {record.id for record in chosen}
    rows = snapshot.catalog.select(["id", "source", "record", "source_folder"]).to_pylist()
    if own_folders:
        folders = {record.source_folder for record in chosen}
        rows = [row for row in rows if row["source_folder"] in folders]
    others = {row["id"]: row["record"] for row in rows if row["source"] in sources and row["id"] not in ids}
    absent_episodes = {name: AbsentEpisode(name) for name in others}
    absent_episodes |= {record.id: AbsentEpisode.of(record) for record in readable_records(storage, others.values())}
    return trimmed(storage, chosen, [*absent_episodes.values(), *removed_episodes(storage, snapshot.removed.values())])


def trimmed(
    storage: Storage,
    staying: Iterable[Record],
    absent_episodes: list[AbsentEpisode],
    unwritten: Mapping[str, bytes] | None = None,
) -> dict[str, bytes]:
    """By path, the new content of each archive that changes. `unwritten` are those not yet in the store."""

    def read(path: str) -> dict[str, bytes]:
        with suppress(MissingFileError, DamageError):  # --repair replaces it, and verify says so
            data = (unwritten or {}).get(path) or side_files.read_archive(storage, path)
            return side_files.unpack_all(data, storage.where(path))
        return {}

    by_source, changed = defaultdict(list), dict[str, dict[str, bytes]]()
    for record in staying:
        by_source[record.source].append(record)
    for source, records in by_source.items():
        # A file knows only whole recordings, and its entry is needed while any cut of that one stays.
        ids = {record.id for record in records}
        needed = set(map(layout.uncut_id, ids))
        absent = (each for each in absent_episodes if each.id in ids or layout.uncut_id(each.id) not in needed)
        if theirs := [each for each in absent if each.may_be_of(source)]:
            changed |= _shared_without(storage, records, theirs, read)
            folders = {each.id.rpartition("/")[0] for each in theirs}
            for record in (record for record in records if record.id.rpartition("/")[0] in folders):
                changed |= _without_shared_footers(record, read)
    return {path: side_files.pack(files, is_trimmed=True) for path, files in changed.items()}


def _shared_without(
    storage: Storage,
    staying: list[Record],
    absent_episodes: list[AbsentEpisode],
    read: Callable[[str], dict[str, bytes]],
) -> dict[str, dict[str, bytes]]:
    users, changed = defaultdict[str, dict[str, Record]](dict), {}
    for record in staying:  # which may have several versions of an episode
        for path in filter(side_files.is_shared, record.side_files):
            users[path][record.id] = record
    if not users:
        return {}
    absent = Absent(
        names=Names(layout.uncut_id(each.id) for each in absent_episodes),
        texts={text for each in absent_episodes for text in each.texts},
        digests={digest for each in absent_episodes for digest in each.digests},
        staying_folders=Names(record.id for record in staying).folders,
        staying_texts={text for record in staying for text in _needed_texts(record)},
    )
    indexes = {}
    for path, by_id in users.items():
        records = list(by_id.values())
        rows_by_id = {layout.uncut_id(record.id): record.source_frames for record in records}
        names, rows = Names(rows_by_id), sum(rows_by_id.values())
        values_of = cache(partial(_column_values, storage, records))
        indexes[path] = [IndexFile(name, data, names, rows, values_of) for name, data in read(path).items()]
    # One file may link a text to an episode, and another may have that text without the episode's name.
    listed: set[str] = set()
    for own, others in [file.texts_of(absent) for files in indexes.values() for file in files]:
        absent.texts |= own
        listed |= others
    for path, files in indexes.items():
        cut = {file.name: file.without(absent, listed) for file in files}
        if any(cut[file.name] != file.data for file in files):
            changed[path] = cut
    return changed


def _without_shared_footers(record: Record, read: Callable[[str], dict[str, bytes]]) -> dict[str, dict[str, bytes]]:
    """A run that took one episode from a shared table has put the table's wrapper among that one's own files."""
    changed = {}
    for path in filterfalse(side_files.is_shared, record.side_files):
        wrappers = [name for name in record.side_files[path] if name.endswith(_TABLE_WRAPPER)]
        files = read(path) if wrappers else {}
        for name in files.keys() & wrappers:
            footer = entries.parquet_footer(files[name])
            if footer and footer.num_rows > record.source_frames and entries.has_episode_column(footer):
                files[name] = entries.emptied_wrapper(files[name])
                changed[path] = files
    return changed


def _needed_texts(record: Record) -> set[str]:
    """With its keys and the names of its joints, since a task may be a word such as `gripper`."""
    strings = list(entries.strings_in([_free_text(record), record.features, record.calibration]))
    return {text for _, text in strings} | {
        key for under in {under for under, _ in strings} for key in under.split("/")
    }


def _free_text(record: Record) -> dict[str, Any]:
    return {"task": [record.task, *(span.reason for span in record.task_spans)], "metadata": record.source_metadata}


def _column_values(storage: Storage, records: list[Record], column: str) -> set[float] | None:
    """The values that the episodes have in this column. None if none has it, or that cannot be told."""
    having, values = [record for record in records if column in record.keys], set()
    try:
        for record in having:
            table = read_table(storage, record, record.table)
            values |= set(np.unique(columns.to_numpy(table[column], record.keys[column].shape, "float64")).tolist())
    except (MissingFileError, DamageError):
        return None
    return values if having else None
