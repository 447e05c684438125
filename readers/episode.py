"""One episode, with checked and cached access to its files as they were when the store was opened."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import pyarrow as pa

from epireel.common.text import as_lines, counted, printable
from epireel.readers.cache import Cache
from epireel.schema import catalog, columns, files, layout, spans
from epireel.schema.catalog import STORE
from epireel.schema.errors import (
    DamageError,
    MissingFileError,
    StoreError,
    UndecodableError,
    UnknownKeyError,
    episode_named_by,
    suggest,
)
from epireel.schema.record import Key, Record, Span, bounds, to_fields
from epireel.schema.snapshot import read_record, take_snapshot
from epireel.schema.spans import Array
from epireel.schema.storage import Storage
from epireel.schema.times import without_strays
from epireel.schema.video.chunk import ChunkIndex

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

    def episode(self, table: pa.Table, number: int) -> "Episode":
        def load() -> Episode:
            return Episode(self, table.slice(number, 1).to_pylist()[0])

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

    def episode(self, table: pa.Table, number: int) -> "Episode":
        return self.members[table[STORE][number].as_py()].episode(table, number)


class Episode:
    """One episode, in which row i of every key is the same moment. Get one by indexing a Store.

        episode["camera_top"][100:116], episode["state"]

    A key gives a Stream for pictures, and a NumPy array for a column. `len()` is its number of rows. A key that is not
    there raises UsageError, which is then a KeyError too, and a damaged file raises StoreError.
    """

    def __init__(self, store: OpenStore, row: dict[str, Any]) -> None:
        self.store, self.row = store, row
        self._id: str = row["id"]
        self.frames: int = row["frames"]
        self.key_info: dict[str, Key] = parse_keys(row["keys"])

    @property
    def id(self) -> str:
        """Its name in the store, which begins with its source.

        same = store[episode.id]
        """
        return self._id

    @property
    def task(self) -> str | None:
        """What was to be done: your label, else what the recording says, else None.

        prompt = episode.task or "do something"
        """
        task: str | None = self.row["task"]
        return task

    @property
    def outcome(self) -> str | None:
        """How it went: your label, else what the recording says, else None.

        succeeded = episode.outcome == "success"
        """
        outcome: str | None = self.row["outcome"]
        return outcome

    def __len__(self) -> int:
        return self.frames

    def keys(self) -> list[str]:
        """The names of its picture streams and numeric columns. Columns of text are in `table`.

        has_touch = "tactile_left" in episode.keys()
        """
        return list(self.key_info)

    def __contains__(self, key: object) -> bool:
        return key in self.key_info

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> Any:
        """A Stream for pictures, and a NumPy array for a column of the table."""
        if not isinstance(key, str):
            raise UnknownKeyError(f'An episode takes a key first and rows then, as in ep["state"][{key!r}].')
        if key in self.key_info:
            from epireel.readers.stream import Stream

            return Stream(self, key) if self.key_info[key].is_picture else self.column(key).copy()
        if key in self.table.column_names:
            return self.table[key].to_numpy()
        raise UnknownKeyError(f"{self.id} has no key {key!r}. {suggest(key, self.keys())}")

    @property
    def table(self) -> pa.Table:
        """A pyarrow.Table with a row for each frame: times, state, action, masks and the source's own columns.

        reasons = episode.table["bad_reasons"].to_pylist()
        """
        return self._read_table()

    @property
    def signals(self) -> Mapping[str, pa.Table]:
        """Whatever has a rate of its own, by name. Each is a pyarrow.Table, read when it is asked for.

        joints = episode.signals["left_joint_state"]
        """
        return _Signals(self)

    @property
    def side_files(self) -> Mapping[str, bytes]:
        """The recording's small files by name, byte for byte: its metadata, index and calibration files.

            text = episode.side_files["session_meta.json"].decode()

        A name that ends in `.wrapper` holds what a video, MCAP, HDF5 or Parquet file had beside its packets or values.
        docs/format.md says how to read one. An episode of 1.0.0 has none, until `epireel convert --repair` adds them.
        """
        return _SideFiles(self)

    @property
    def segments(self) -> list[tuple[int, int]]:
        """The (start, stop) pairs within which windows lie, half-open like a slice.

        start, stop = episode.segments[0]
        """
        return [(span["start"], span["stop"]) for span in self.row["segments"]]

    @property
    def metadata(self) -> dict[str, Any]:
        """The episode's record as a dict, with the task and the outcome as labelled. docs/format.md has its fields.

        notes = episode.metadata["notes"]
        """
        return to_fields(self.record) | {name: self.row[name] for name in ("task", "outcome")}

    def to_pandas(self) -> Any:
        """The table as a pandas DataFrame. Without pandas, EpireelError says how to install it.

        frame = episode.to_pandas()
        """
        return columns.to_frame(self.table, "pandas")

    def to_polars(self) -> Any:
        """The table as a polars DataFrame. Without polars, EpireelError says how to install it.

        frame = episode.to_polars()
        """
        return columns.to_frame(self.table, "polars")

    def show(self, keys: Sequence[str] | None = None, *, start: int = 0, stop: int | None = None) -> Any:
        """Play the streams side by side in a notebook, with the bad rows marked.

            episode.show(["view_left", "tactile_left"], start=100, stop=400)

        Args:
            keys: the streams. By default, all.
            start: the first row.
            stop: the row to stop before. Of a long range, only some rows are shown.

        Returns:
            Something that a notebook displays as a video.

        Raises:
            UsageError: there is no such stream, or the range is empty.
        """
        from epireel.pages.notebook import play

        return play(self, keys, start, stop)

    def plot(self, keys: Sequence[str] | None = None) -> Any:
        """Draw values over the rows, with the bad spans shaded and named.

            episode.plot(["state"]).savefig("state.png")

        Args:
            keys: numeric columns. By default the state, the action and what the source asks for, such as touch.

        Returns:
            A matplotlib Figure.

        Raises:
            UsageError: there is no such column.
            EpireelError: matplotlib is not installed.
        """
        from epireel.pages.notebook import plot_episode

        return plot_episode(self, keys)

    def _ipython_key_completions_(self) -> list[str]:
        return self.keys()

    def __repr__(self) -> str:
        row, keys = self.row, self.key_info
        lines = [
            f"<Episode {self.id}: {counted(len(self), 'row')} at {row['fps']:.1f} fps, {row['bad_frames']:,} bad>",
            f"  task: {row['task'] or 'none'}; outcome: {row['outcome'] or 'none'}" + "; excluded" * row["excluded"],
            f"  streams: {', '.join(name for name, key in keys.items() if key.is_picture) or 'none'}",
            f"  columns: {', '.join(name for name, key in keys.items() if not key.is_picture)}",
        ]
        return as_lines(lines)

    def _repr_html_(self) -> str:
        from epireel.pages import notebook

        return notebook.episode_html(self)

    def __dir__(self) -> list[str]:
        """The members that the manual shows. The others serve epireel's own tools, and may change."""
        return [
            "id",
            "keys",
            "metadata",
            "outcome",
            "plot",
            "segments",
            "show",
            "side_files",
            "signals",
            "table",
            "task",
            "to_pandas",
            "to_polars",
        ]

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

    def _read_table(self) -> pa.Table:
        def read(record: Record) -> pa.Table:
            table = files.read_table(self.store.storage, record, record.table)
            if record.table == self.row["table"] and not record.has_outdated_mask:
                return table
            derived = {
                name: files.read_table(self.store.storage, record, layout.derived_path(record.arrays, digest))
                for name, digest in json.loads(self.row["derived"]).items()
            }
            return columns.with_edits(columns.without_edits(table, record.labels), self.bad, self.spans, derived)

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
            keys = self.key_info
            return {name: columns.to_numpy(self.table[name], keys[name].shape, keys[name].dtype) for name in names}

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
            return files.unpack(files.read_archive(storage, path), name, storage.where(path))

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


class _Signals(Mapping[str, pa.Table]):
    def __init__(self, data: Episode) -> None:
        self._data = data

    def __getitem__(self, name: str) -> pa.Table:
        if name not in self:
            raise UnknownKeyError(f"{self._data.id} has no signal {name!r}. {suggest(str(name), self)}")
        return self._data.signal(name)

    def __contains__(self, name: object) -> bool:
        return name in self._data.record.signals

    def __iter__(self) -> Iterator[str]:
        return iter(self._data.record.signals)

    def __len__(self) -> int:
        return len(self._data.record.signals)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        return f"<Signals: {', '.join(self) or 'none'}>"


class _SideFiles(Mapping[str, bytes]):
    def __init__(self, data: Episode) -> None:
        self._data, self._names = data, sorted(name for names in data.record.side_files.values() for name in names)

    def __getitem__(self, name: str) -> bytes:
        if name not in self._names:
            raise UnknownKeyError(f"{self._data.id} has no side file {name!r}. {suggest(name, self._names)}")
        return self._data.side_file(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return printable(f"<Side files: {', '.join(self) or 'none'}>")
