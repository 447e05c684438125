"""Writing the archives of side files. One process does it, so that each shared one is written once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np

from epireel.converters.formats import entries
from epireel.converters.formats.entries import Absent, Listing, Names
from epireel.converters.writing.transaction import Transaction
from epireel.schema import columns, layout
from epireel.schema import files as side_files
from epireel.schema.errors import DamageError, MissingFileError, StoreError
from epireel.schema.files import read_table
from epireel.schema.record import Record
from epireel.schema.snapshot import read_record, read_removal, take_snapshot
from epireel.schema.storage import Storage

# MERGED from archives.py: Writing the archives of side files. One process does it, so that each shared one is written
# once.


class Archives:
    """`put` gives an archive its path. It is in the store only after `write`, so one that is not wanted never is."""

    def __init__(self, writing: Transaction) -> None:
        self._writing = writing
        self._shared: dict[str, list[str]] | None = None
        self._is_sound: dict[str, bool] = {}
        self.unwritten: dict[str, bytes] = {}

    def put_own(self, episode_id: str, data: bytes, earlier: Collection[str]) -> str:
        """`earlier` are the archives that the episode has, one of which may be the same."""
        checksum = layout.checksum(data)
        same = (path for path in earlier if (name := side_files.archive_at(path)) and name.owner and checksum in name)
        return next(filter(self.is_sound, same), None) or self._new(episode_id, data, checksum)

    def put_shared(self, data: bytes) -> str:
        if self._shared is None:
            self._shared = {}
            for path in sorted(self._writing.storage.names(layout.SIDE_FILES)):
                if (archive := side_files.archive_at(path)) and not archive.owner:
                    self._shared.setdefault(archive.sha256, []).append(path)
        same = self._shared.setdefault(checksum := layout.checksum(data), [])
        if not any(map(self.is_sound, same)):
            same.append(self._new(None, data, checksum))
        return next(filter(self.is_sound, same))

    def write(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path in self.unwritten:
                self._writing.begin()
                self._writing.storage.create(path, self.unwritten[path])
                del self.unwritten[path]

    def commit(self, records: Iterable[Record], contents: Mapping[str, bytes]) -> None:
        """Give stored episodes these records' `side_files`, with new archives for those that `contents` has."""
        writing = self._writing
        new = {path: self.put_shared(data) for path, data in contents.items() if side_files.is_shared(path)}
        for record in records:
            fields = read_record(writing.storage, writing.stored(record.id, "record"))[1]
            before, own = fields.get("side_files", {}), (record.side_files.keys() & contents.keys()) - new.keys()
            new |= {path: self.put_own(record.id, contents[path], before) for path in own}
            if (kept := {new.get(path, path): names for path, names in record.side_files.items()}) != before:
                self.write(kept)
                writing.commit(fields | {"side_files": kept})

    def is_sound(self, path: str) -> bool:
        if path not in self._is_sound:
            try:
                self._is_sound[path] = bool(side_files.read_archive(self._writing.storage, path))
            except (MissingFileError, DamageError):
                self._is_sound[path] = False
        return self._is_sound[path]

    def _new(self, episode_id: str | None, data: bytes, checksum: str) -> str:
        path = side_files.new_path(episode_id, self._writing.run, checksum)
        self.unwritten[path], self._is_sound[path] = data, True
        return path


# MERGED from trimming.py: Shared side files, cut down to the episodes that a store still holds, or that a copy or an
# export takes.


_TABLE_WRAPPER = ".parquet" + side_files.WRAPPER


class Gone(NamedTuple):
    """An episode that is to leave no trace. Of one that was removed earlier, only digests of its texts are known."""

    id: str
    texts: Collection[str] = ()
    digests: Collection[str] = ()

    @classmethod
    def of(cls, record: Record) -> "Gone":
        return cls(record.id, entries.texts_in(_described(record)))

    def may_be_of(self, source: str) -> bool:
        """An id may have any prefix."""
        return f"{source}/" in self.id


def removed_from(storage: Storage, paths: Iterable[str]) -> list[Gone]:
    gone = []
    for path in paths:
        with suppress(MissingFileError, DamageError):
            removal = read_removal(storage, path)
            gone.append(Gone(removal.id, digests=removal.texts))
    return gone


def readable_records(storage: Storage, paths: Iterable[str]) -> Iterator[Record]:
    for path in paths:
        with suppress(StoreError):  # verify tells of it
            yield read_record(storage, path)[0]


def trimmed_for(storage: Storage, chosen: Collection[Record]) -> dict[str, bytes]:
    """The archives of these episodes that have something of the store's other episodes, or of its removed ones."""
    if not (sources := {record.source for record in chosen if any(map(side_files.is_shared, record.side_files))}):
        return {}
    snapshot, ids = take_snapshot(storage), {record.id for record in chosen}
    rows = snapshot.catalog.select(["id", "source", "record"]).to_pylist()
    others = {row["id"]: row["record"] for row in rows if row["source"] in sources and row["id"] not in ids}
    gone = {name: Gone(name) for name in others}
    gone |= {record.id: Gone.of(record) for record in readable_records(storage, others.values())}
    return trimmed(storage, chosen, [*gone.values(), *removed_from(storage, snapshot.removed.values())])


def trimmed(
    storage: Storage, staying: Iterable[Record], gone: list[Gone], unwritten: Mapping[str, bytes] | None = None
) -> dict[str, bytes]:
    """By path, the new content of each archive that changes. `unwritten` are those that the store lacks as yet."""

    def read(path: str) -> dict[str, bytes]:
        with suppress(MissingFileError, DamageError):  # --repair replaces it, and verify says so
            data = (unwritten or {}).get(path) or side_files.read_archive(storage, path)
            return side_files.unpack_all(data, storage.where(path))
        return {}

    by_source, changed = defaultdict(list), dict[str, dict[str, bytes]]()
    for record in staying:
        by_source[record.source].append(record)
    for source, records in by_source.items():
        if theirs := [each for each in gone if each.may_be_of(source)]:
            changed |= _shared_without(storage, records, theirs, read)
            folders = {each.id.rpartition("/")[0] for each in theirs}
            for record in (record for record in records if record.id.rpartition("/")[0] in folders):
                changed |= _without_shared_footers(record, read)
    return {path: side_files.pack(files, is_trimmed=True) for path, files in changed.items()}


def _shared_without(
    storage: Storage, staying: list[Record], gone: list[Gone], read: Callable[[str], dict[str, bytes]]
) -> dict[str, dict[str, bytes]]:
    users, changed = defaultdict(list), {}
    for record in staying:
        for path in filter(side_files.is_shared, record.side_files):
            users[path].append(record)
    if not users:
        return {}
    absent = Absent(
        names=Names(each.id for each in gone),
        texts={text for each in gone for text in each.texts},
        digests={digest for each in gone for digest in each.digests},
        staying_folders=Names(record.id for record in staying).folders,
        staying_texts={text for record in staying for text in _needed_texts(record)},
    )
    listings = {}
    for path, records in users.items():
        names, rows = Names(record.id for record in records), sum(record.frames for record in records)
        pointed_at = cache(partial(_pointed_at, storage, records))
        listings[path] = [Listing(name, data, names, rows, pointed_at) for name, data in read(path).items()]
    # One file says which texts were an episode's, and another may have them without its name.
    listed: set[str] = set()
    for own, others in [file.texts_of(absent) for files in listings.values() for file in files]:
        absent.texts |= own
        listed |= others
    for path, files in listings.items():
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
            if footer and footer.num_rows > record.frames and entries.has_episode_column(footer):
                files[name] = entries.hollow(files[name])
                changed[path] = files
    return changed


def _needed_texts(record: Record) -> set[str]:
    """With its keys and the names of its joints, since a task may be a word such as `gripper`."""
    strings = list(entries.strings_in([_described(record), record.features, record.calibration]))
    return {text for _, text in strings} | {
        key for under in {under for under, _ in strings} for key in under.split("/")
    }


def _described(record: Record) -> dict[str, Any]:
    return {"task": [record.task, *(span.reason for span in record.task_spans)], "metadata": record.source_metadata}


def _pointed_at(storage: Storage, records: list[Record], column: str) -> set[float] | None:
    """The values that the episodes have in this column. None if none has it, or that cannot be told."""
    having, values = [record for record in records if column in record.keys], set()
    try:
        for record in having:
            table = read_table(storage, record, record.table)
            values |= set(np.unique(columns.to_numpy(table[column], record.keys[column].shape, "float64")).tolist())
    except (MissingFileError, DamageError):
        return None
    return values if having else None
