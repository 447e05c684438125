"""What a Store shares with its selections and episodes: the storage and a cache. Also joins several stores into one.

An open store is one version, whatever others write meanwhile: what they replace stays in the history. Once that is
pruned, a reader whose file is gone looks for a newer record of the same arrays, since a new label keeps those.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.readers.cache import Cache
from epireel.schema import catalog, history, layout, record_file
from epireel.schema.catalog import STORE
from epireel.schema.errors import (
    DamageError,
    MissingFileError,
    RemovedError,
    StoreError,
    UndecodableError,
    UsageError,
)
from epireel.schema.past import snapshot_at
from epireel.schema.record import Record
from epireel.schema.snapshot import Snapshot, read_record, take_snapshot
from epireel.schema.storage import Storage

T = TypeVar("T")

_CACHE_BYTES = 128 << 20
"""For records, tables and chunk indexes. No file stays open."""
_MAY_DIFFER_IN_A_COPY = ("stamp", "record", "arrays", "table", "bytes", "dismissed_checks", STORE)
_REPAIR_IT = "Restore it from a copy, or run `epireel convert SRC --out STORE --repair`."
_MARK_IT = "The recording is faulty. `epireel verify --deep` finds such rows, and `epireel label --bad` masks them."


class _UnloggedVersion:
    """Computed only when it is asked for, since it takes a digest of every row."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = replace(snapshot, catalog=snapshot.catalog.select(history.NAMING_COLUMNS))

    def __str__(self) -> str:
        return self._snapshot.version

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


class OpenStore:
    """One store. `unreadable` has the error of each record that was left out, by its path."""

    def __init__(
        self,
        storage: Storage,
        unreadable: dict[str, StoreError],
        version: str | _UnloggedVersion = "",
        at: str | None = None,
        size: int = 0,
    ) -> None:
        """`at` is the tag or the version that the user asked for. `size` is its number of episodes."""
        self.storage, self.unreadable, self._version, self.at = storage, unreadable, version, at
        self.size, self.cache = size, Cache(_CACHE_BYTES)
        self._newer_records: dict[str, str] = {}

    @property
    def members(self) -> list["OpenStore"]:
        return [self]

    @property
    def version(self) -> str:
        return str(self._version)

    def whole_catalog(self) -> pa.Table:
        """With the episodes that a selection lacks. It is read again."""
        return snapshot_at(self.storage, self.at).catalog

    def with_record(self, row: Mapping[str, Any], use: Callable[[Record], T]) -> T:
        """Call `use` with the record of a catalog row. If a file is gone, try again with a newer record."""
        try:
            record = read_record(self.storage, row["record"])[0]
            if record.arrays != row["arrays"]:  # a new store was made in the same place
                raise _replaced(row["id"])
            return use(record)
        except MissingFileError:
            for path in self._newer_paths(row["id"]):
                try:
                    if (record := read_record(self.storage, path)[0]).arrays == row["arrays"]:
                        return use(record)
                except MissingFileError:
                    continue
            raise

    def explained(self, row: Mapping[str, Any], error: StoreError, path: str | None) -> StoreError:
        """The error with the episode's id and what to do."""
        episode_id = row["id"]
        if error.episode == episode_id:
            return error
        if isinstance(error, RemovedError) or (isinstance(error, MissingFileError) and self._is_removed(row)):
            return StoreError(f"{episode_id} was removed after the store was opened.", episode=episode_id)
        if not isinstance(error, MissingFileError | DamageError):
            return StoreError(f"{episode_id}: {error.args[0]}", episode=episode_id)
        if isinstance(error, MissingFileError) and self._is_replaced(row):
            return _replaced(episode_id)
        where = f"{self.storage.where(path)}: " if path and isinstance(error, DamageError) else ""
        advice = _MARK_IT if isinstance(error, UndecodableError) else _REPAIR_IT
        return type(error)(f"{episode_id}: {where}{error.args[0]}. {advice}", episode=episode_id)

    def _is_removed(self, row: Mapping[str, Any]) -> bool:
        try:
            if layout.record_key(row["id"]) in take_snapshot(self.storage).removed:
                return True
            read_record(self.storage, row["record"])  # it may have been converted again since
        except StoreError as error:
            return isinstance(error, RemovedError)
        return False

    def _is_replaced(self, row: Mapping[str, Any]) -> bool:
        try:
            paths = list(self._newer_paths(row["id"]))
            return bool(paths) and read_record(self.storage, paths[-1])[0].arrays != row["arrays"]
        except StoreError:
            return False

    def _newer_paths(self, episode_id: str) -> Iterator[str]:
        """Where the episode's record was last seen, and then where it is now."""
        if episode_id in self._newer_records:
            yield self._newer_records[episode_id]
        table = take_snapshot(self.storage).catalog
        self._newer_records = dict(zip(table["id"].to_pylist(), table["record"].to_pylist(), strict=True))
        if episode_id in self._newer_records:
            yield self._newer_records[episode_id]


class OpenStores:
    """Several stores that are read as one. Each id is read from only one of them, so they can share a cache."""

    def __init__(self, stores: list[OpenStore]) -> None:
        self.members = list({(each.storage.name, each.at): copy.copy(each) for each in stores}.values())
        self.by_name, cache = {each.storage.name: each for each in self.members}, Cache(_CACHE_BYTES)
        for member in self.members:
            member.cache = cache
        self.unreadable = {path: error for each in stores for path, error in each.unreadable.items()}
        versions = dict.fromkeys((each.storage.name, each.version) for each in stores)
        self.version = " + ".join(version for _, version in versions)


def open_catalog(storage: Storage, snapshot: Snapshot, at: str | None = None) -> tuple[OpenStore, pa.Table]:
    """The catalog, without the episodes that this release cannot read."""
    table, unreadable = catalog.with_fields(snapshot.catalog), dict(snapshot.unreadable)
    requires = table["requires"].combine_chunks()
    is_known = np.isin(requires.flatten().to_numpy(zero_copy_only=False), list(record_file.UNDERSTOOD_REQUIREMENTS))
    for number in np.unique(requires.value_parent_indices().to_numpy()[~is_known]).tolist():
        row = table.slice(number, 1).to_pylist()[0]
        if error := record_file.unmet_requirements(row, storage.where(row["record"])):
            unreadable[row["record"]] = error
    if unreadable:
        is_unreadable = pc.is_in(table["record"], pa.array(list(unreadable), table["record"].type))
        table = table.filter(pc.invert(is_unreadable)).combine_chunks()
    version = snapshot.logged_version or _UnloggedVersion(snapshot)
    return OpenStore(storage, unreadable, version, at, len(table)), table


def join_catalogs(catalogs: list[tuple[str, pa.Table]]) -> pa.Table:
    """One catalog from those of several named stores. An episode that several hold is read from the first."""
    tables = [
        each.select(catalog.SCHEMA.names).append_column(STORE, pa.repeat(name, len(each))) for name, each in catalogs
    ]
    table = pa.concat_tables(tables).unify_dictionaries().combine_chunks().sort_by("id")  # a stable sort
    table = catalog.with_fields(table)
    is_first = np.ones(len(table), bool)
    is_first[1:] = pc.not_equal(table["id"][1:], table["id"][:-1]).to_numpy() if len(table) else False
    for number in np.flatnonzero(~is_first).tolist():
        one, other = table.slice(number - 1, 2).to_pylist()
        if differing := [name for name in one if name not in _MAY_DIFFER_IN_A_COPY and one[name] != other[name]]:
            raise UsageError(
                f"{one[STORE]} and {other[STORE]} both have {one['id']}, and differ in its {', '.join(differing)}. "
                "Open a selection without this episode, or convert one of the stores again with --id-prefix."
            )
    return table.filter(pa.array(is_first)).combine_chunks()


def _replaced(episode_id: str) -> StoreError:
    return StoreError(
        f"{episode_id} was replaced after the store was opened, and its earlier files are gone. Open the store again. "
        "A tag keeps a version's files through `epireel prune`, and for more than seven days.",
        episode=episode_id,
    )
