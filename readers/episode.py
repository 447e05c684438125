"""Checked, cached access to one episode's files, as they were when the store was opened."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import pyarrow as pa

from epireel.readers.cache import Cache
from epireel.schema import catalog, columns, edited, files, layout, side_files, spans
from epireel.schema.catalog import STORE
from epireel.schema.errors import DamageError, MissingFileError, StoreError, UndecodableError, episode_named_by
from epireel.schema.record import Key, Record, Span, bounds
from epireel.schema.snapshot import read_record, take_snapshot
from epireel.schema.spans import Array
from epireel.schema.storage import Storage
from epireel.schema.times import without_strays
from epireel.schema.video.index import ChunkIndex

T = TypeVar("T")

_CACHE_BYTES = 128 << 20
_REPAIR_IT = "Restore it from a copy, or run `epireel convert SRC --out STORE --repair`."
_MARK_IT = "The recording is faulty. `epireel verify --deep` finds such rows, and `epireel label --bad` masks them."
parse_keys = lru_cache(256)(catalog.parse_keys)


class OpenStore:
    """What a store and all its selections share."""

    def __init__(self, storage: Storage, unreadable: dict[str, StoreError], cache: Cache | None = None) -> None:
        self.storage, self.unreadable = storage, unreadable
        self.cache = Cache(_CACHE_BYTES) if cache is None else cache
        self._later_records: dict[str, str] = {}
        self.removed_since: dict[str, str] = {}

    @property
    def storages(self) -> list[Storage]:
        return [self.storage]

    def episode(self, table: pa.Table, number: int) -> "EpisodeReader":
        def load() -> EpisodeReader:
            return EpisodeReader(self, table.slice(number, 1).to_pylist()[0])

        return self.cache.get(("row", table["record"][number].as_py()), load, lambda data: 8000 + data.frames // 4)

    def later_records(self, episode_id: str) -> Iterator[str]:
        """Where the episode's record may have moved since: as last seen, then as the store is now."""
        if episode_id in self._later_records:
            yield self._later_records[episode_id]
        snapshot = take_snapshot(self.storage)
        table, self.removed_since = snapshot.catalog, snapshot.removed
        self._later_records = dict(zip(table["id"].to_pylist(), table["record"].to_pylist(), strict=True))
        if episode_id in self._later_records:
            yield self._later_records[episode_id]


class OpenStores:
    """Likewise for several that are read as one. No id is in two of them, so they can share a cache."""

    def __init__(self, stores: list[tuple[Storage, dict[str, StoreError]]]) -> None:
        cache = Cache(_CACHE_BYTES)
        self.members = {storage.name: OpenStore(storage, unreadable, cache) for storage, unreadable in stores}
        self.unreadable = {path: error for _, unreadable in stores for path, error in unreadable.items()}

    @property
    def storages(self) -> list[Storage]:
        return [member.storage for member in self.members.values()]

    def episode(self, table: pa.Table, number: int) -> "EpisodeReader":
        return self.members[table[STORE][number].as_py()].episode(table, number)


class EpisodeReader:
    def __init__(self, store: OpenStore, row: dict[str, Any]) -> None:
        self.store, self.row = store, row
        self.id: str = row["id"]
        self.frames: int = row["frames"]
        self.keys: dict[str, Key] = parse_keys(row["keys"])

    @cached_property
    def bad(self) -> list[Span]:
        return [Span(**span) for span in self.row["bad_intervals"]]

    @cached_property
    def bad_rows(self) -> Array:
        return spans.merge(bounds(self.bad))

    @cached_property
    def bad_bounds(self) -> list[int]:
        """Each start and stop of `bad_rows`, in order."""
        return list(self.bad_rows.ravel().tolist())

    @property
    def record(self) -> Record:
        """Its labels may be newer than the snapshot's, which are in `row` and `bad`."""
        return self.cached(("record",), lambda: self._with_record(lambda record: record), _weigh_record)

    def task_at(self, row: int) -> str | None:
        """The episode's task, unless it changes within the episode and no label has replaced it."""
        task: str | None = self.row["task"]
        if task != self.record.task:
            return task
        return next((span.reason for span in self.record.task_spans if span.start <= row < span.stop), task)

    @cached_property
    def spans(self) -> list[Span]:
        """A user's, each with its text as the reason."""
        return [Span(**span) for span in self.row["spans"]]

    def span_at(self, row: int) -> str | None:
        return next((span.reason for span in self.spans if span.start <= row < span.stop), None)

    def table(self) -> pa.Table:
        def read(record: Record) -> pa.Table:
            table = files.read_table(self.store.storage, record, record.table)
            if record.table == self.row["table"] and not record.has_outdated_mask:
                return table
            derived = {
                name: files.read_table(self.store.storage, record, layout.derived_path(record.arrays, digest))
                for name, digest in json.loads(self.row["derived"]).items()
            }
            return edited.with_edits(edited.without_edits(table, record.labels), self.bad, self.spans, derived)

        def load() -> pa.Table:
            try:
                return read(self.record)
            except MissingFileError:
                return self._with_record(read)

        return self.cached(("table",), load, lambda table: int(table.nbytes) + 1000 * table.num_columns)

    def column(self, name: str) -> Array:
        """Shared with other readers, so not to be changed."""
        return self.columns((name,))[name]

    def columns(self, names: tuple[str, ...]) -> dict[str, Array]:
        """Likewise. They are cached as one, since a look into the cache costs more than copying a window's rows."""

        def load() -> dict[str, Array]:
            keys = self.keys
            return {name: columns.to_numpy(self.table()[name], keys[name].shape, keys[name].dtype) for name in names}

        return self.cached(("columns", names), load, _weigh_columns)

    def steady_times(self) -> Array:
        """`timestamp_ns`, but a stray one is put where its row was. For whatever measures time from row to row."""
        return self.cached(
            ("steady times",), lambda: without_strays(self.column("timestamp_ns")), lambda times: times.nbytes + 500
        )

    def signal(self, name: str) -> pa.Table:
        with self.explaining_errors():
            return files.read_table(self.store.storage, self.record, self.record.signals[name])

    def index(self, stream: str, number: int) -> ChunkIndex:
        return self.cached(
            ("index", stream, number),
            lambda: files.read_index(self.store.storage, self.record, stream, number),
            lambda index: index.nbytes,
        )

    def side_file(self, name: str) -> bytes:
        def read(record: Record) -> bytes:
            path = next((path for path, names in record.side_files.items() if name in names), "")
            return side_files.unpack(side_files.read_archive(storage, path), name, storage.where(path))

        storage = self.store.storage
        with self.explaining_errors():
            return self._with_record(read)

    def cached(self, key: tuple[Any, ...], load: Callable[[], T], weigh: Callable[[T], int]) -> T:
        """Anything that is made from the episode's files, kept in its store's cache."""

        def explained_load() -> T:
            with self.explaining_errors():
                return load()

        return self.store.cache.get((self.row["record"], *key), explained_load, weigh)

    def _with_record(self, use: Callable[[Record], T]) -> T:
        """A relabel replaces the record, and maybe the table, but leaves the arrays."""
        try:
            record = read_record(self.store.storage, self.row["record"])[0]
            if record.arrays != self.row["arrays"]:  # the store was made anew in the same place
                raise self._replaced()
            return use(record)
        except MissingFileError:
            for path in self.store.later_records(self.id):
                try:
                    if (record := read_record(self.store.storage, path)[0]).arrays == self.row["arrays"]:
                        return use(record)
                except MissingFileError:
                    continue
            raise

    @contextmanager
    def explaining_errors(self, path: str | None = None) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            raise self.explained(error, path) from None

    def explained(self, error: StoreError, path: str | None = None) -> StoreError:
        """The error, naming this episode and saying what to do."""
        if episode_named_by(error) == self.id:
            return error
        if not isinstance(error, MissingFileError | DamageError):
            return StoreError(f"{self.id}: {error.args[0]}", episode=self.id)
        if isinstance(error, MissingFileError) and self._is_replaced():
            return self._replaced()
        if isinstance(error, MissingFileError) and layout.record_key(self.id) in self.store.removed_since:
            return StoreError(f"{self.id} was removed after the store was opened. Open it again.", episode=self.id)
        where = f"{self.store.storage.where(path)}: " if path and isinstance(error, DamageError) else ""
        advice = _MARK_IT if isinstance(error, UndecodableError) else _REPAIR_IT
        return type(error)(f"{self.id}: {where}{error.args[0]}. {advice}", episode=self.id)

    def _replaced(self) -> StoreError:
        return StoreError(f"{self.id} was replaced after the store was opened. Open the store again.", episode=self.id)

    def _is_replaced(self) -> bool:
        try:
            paths = list(self.store.later_records(self.id))
            return bool(paths) and read_record(self.store.storage, paths[-1])[0].arrays != self.row["arrays"]
        except StoreError:
            return False


def _weigh_columns(found: dict[str, Array]) -> int:
    return 500 + sum(values.nbytes + 500 for values in found.values())


def _weigh_record(record: Record) -> int:
    return 30_000 + 1000 * len(record.files) + 300 * len(record.findings)
