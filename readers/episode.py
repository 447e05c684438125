"""One episode: its values, its streams and its files, as they were when the store was opened.

Every file is checked against its checksum, and kept in the store's cache. A method that needs a tool imports it inside
the method, since the tools import this module.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from epireel.common.text import as_repr, counted, printable
from epireel.readers.opened import OpenStore
from epireel.schema import catalog, columns, files, layout, spans
from epireel.schema.errors import (
    MissingFileError,
    StoreError,
    UnknownKeyError,
    suggest,
)
from epireel.schema.migrations.records import has_outdated_mask
from epireel.schema.record import Key, Record, Span, bounds, to_fields
from epireel.schema.spans import Array
from epireel.schema.times import without_strays
from epireel.schema.video.chunk import ChunkIndex, Fetch

T = TypeVar("T")

parse_keys = lru_cache(256)(catalog.parse_keys)


class Packets(NamedTuple):
    """Where one chunk is read from."""

    chunk: ChunkIndex
    fetch: Fetch
    explained: Callable[[StoreError], StoreError]
    is_remote: bool


class Episode:
    """One episode, in which row i of every key is the same moment. Get one by indexing a Store.

        episode["camera_top"][100:116], episode["state"]

    A key gives a Stream for pictures, and a NumPy array for a column. Floats are float32 unless they need more
    precision, as times do. Integers are int64, and a null is NaN. `len()` is its number of rows. An unknown key raises
    UsageError, which is then a KeyError too, and a damaged file raises StoreError.
    """

    def __init__(self, opened: OpenStore, row: dict[str, Any]) -> None:
        self.opened, self.storage = opened, opened.storage
        self.row = row
        """Its row of the catalog."""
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
            raise UnknownKeyError(f'An episode takes a key, and then rows, as in episode["state"][{key!r}].')
        if key in self.key_info and self.key_info[key].is_picture:
            from epireel.readers.stream import Stream

            return Stream(self, key)
        if key in self.key_info:
            return self.column(key).copy()
        if key in self.table.column_names:
            return self.table[key].to_numpy()
        raise UnknownKeyError(f"{self.id} has no key {key!r}. {suggest(key, self.keys())}")

    @property
    def table(self) -> pa.Table:
        """A pyarrow.Table with a row for each frame: times, state, action, masks and the source's own columns.

        reasons = episode.table["bad_reasons"].to_pylist()
        """
        return self.cached(("table",), self._read_table, lambda table: int(table.nbytes) + 1000 * table.num_columns)

    @property
    def signals(self) -> Mapping[str, pa.Table]:
        """The data that has its own rate, by name. Each is a pyarrow.Table, read when it is asked for.

        joints = episode.signals["left_joint_state"]
        """
        return _LazyMapping(self.id, "signal", list(self.record.signals), self.signal)

    @property
    def side_files(self) -> Mapping[str, bytes]:
        """The recording's small files by name, byte for byte: its metadata, index and calibration files.

            text = episode.side_files["session_meta.json"].decode()

        A name that ends in `.wrapper` holds what a video, MCAP, HDF5 or Parquet file had beside its packets or values.
        docs/reference/format.md says how to read one. `epireel convert --repair` adds missing side files.
        """
        names = sorted(name for names in self.record.side_files.values() for name in names)
        return _LazyMapping(self.id, "side file", names, self.side_file)

    @property
    def segments(self) -> list[tuple[int, int]]:
        """The (start, stop) pairs that windows stay within, half-open like a slice.

        start, stop = episode.segments[0]
        """
        return [(span["start"], span["stop"]) for span in self.row["segments"]]

    @property
    def metadata(self) -> dict[str, Any]:
        """The episode's record as a dict (see docs/reference/format.md), with the task and the outcome as labelled.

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
        excluded = "; excluded" if row["excluded"] else ""
        lines = [
            f"<Episode {self.id}: {counted(len(self), 'row')} at {row['fps']:.1f} fps, {row['bad_frames']:,} bad>",
            f"  task: {row['task'] or 'none'}; outcome: {row['outcome'] or 'none'}{excluded}",
            f"  streams: {', '.join(name for name, key in keys.items() if key.is_picture) or 'none'}",
            f"  columns: {', '.join(name for name, key in keys.items() if not key.is_picture)}",
        ]
        return as_repr(lines)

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

    @property
    def record(self) -> Record:
        """Its labels may be newer than the snapshot's, which are in `row`, `bad` and `spans`."""
        return self.cached(("record",), lambda: self.opened.with_record(self.row, lambda record: record), _record_bytes)

    @cached_property
    def bad(self) -> list[Span]:
        """The bad intervals, each with its reason."""
        return [Span(**span) for span in self.row["bad_intervals"]]

    @cached_property
    def bad_rows(self) -> Array:
        """The bad intervals, merged."""
        return spans.merge(bounds(self.bad))

    @cached_property
    def bad_bounds(self) -> list[int]:
        """Each start and stop of `bad_rows`, in order."""
        return list(self.bad_rows.ravel().tolist())

    @cached_property
    def spans(self) -> list[Span]:
        """The spans that a user has labelled, each with its text as the reason."""
        return [Span(**span) for span in self.row["spans"]]

    def task_at(self, row: int) -> str | None:
        """The task at one row. A recording may change it within an episode, but a label holds for all rows."""
        task = self.task
        if task != self.record.task:
            return task
        return next((span.reason for span in self.record.task_spans if span.start <= row < span.stop), task)

    def column(self, name: str) -> Array:
        """A numeric column. It is shared through the cache, so it must not be changed."""
        return self.columns((name,))[name]

    def columns(self, names: tuple[str, ...]) -> dict[str, Array]:
        """Like `column`. They are cached as one entry, since a look-up costs more than copying a window's rows."""

        def load() -> dict[str, Array]:
            keys = self.key_info
            return {name: columns.to_numpy(self.table[name], keys[name].shape, keys[name].dtype) for name in names}

        return self.cached(("columns", names), load, _columns_bytes)

    def steady_times(self) -> Array:
        """`timestamp_ns` with its outliers corrected, for measuring the time between rows."""
        return self.cached(
            ("steady times",), lambda: without_strays(self.column("timestamp_ns")), lambda times: times.nbytes + 500
        )

    def signal(self, name: str) -> pa.Table:
        """Read one of `signals`."""
        with self.explaining_errors():
            return files.read_table(self.storage, self.record, self.record.signals[name])

    def side_file(self, name: str) -> bytes:
        """Read one of `side_files`."""

        def read(record: Record) -> bytes:
            path = next((path for path, names in record.side_files.items() if name in names), "")
            return files.unpack(files.read_archive(self.storage, path), name, self.storage.where(path))

        with self.explaining_errors():
            return self.opened.with_record(self.row, read)

    def chunk_index(self, stream: str, number: int) -> ChunkIndex:
        """The index of one chunk of a stream's packets."""
        return self.packets(stream, number).chunk

    def packets(self, stream: str, number: int) -> Packets:
        def load() -> Packets:
            storage, path = self.storage, self.record.chunk_path(stream, number)
            index = files.read_index(storage, self.record, stream, number)
            return Packets(index, partial(storage.get, path), partial(self.explained, path=path), storage.remote)

        return self.cached(("packets", stream, number), load, lambda packets: packets.chunk.nbytes)

    def cached(self, key: tuple[Any, ...], load: Callable[[], T], weigh: Callable[[T], int]) -> T:
        """Keep something that is made from the episode's files in the store's cache. `weigh` gives its bytes."""

        def explained_load() -> T:
            with self.explaining_errors():
                return load()

        return self.opened.cache.get((self.row["record"], *key), explained_load, weigh)

    @contextmanager
    def explaining_errors(self, path: str | None = None) -> Iterator[None]:
        """Pass each StoreError through `explained`."""
        try:
            yield
        except StoreError as error:
            raise self.explained(error, path) from None

    def explained(self, error: StoreError, path: str | None = None) -> StoreError:
        """The error with this episode's id, the damaged file's path and what to do."""
        return self.opened.explained(self.row, error, path)

    def _read_table(self) -> pa.Table:
        try:
            return self._table_of(self.record)
        except MissingFileError:
            return self.opened.with_record(self.row, self._table_of)

    def _table_of(self, record: Record) -> pa.Table:
        """The record's table, with the labels and derived columns of the snapshot."""
        table = files.read_table(self.storage, record, record.table)
        if record.table == self.row["table"] and not has_outdated_mask(record):
            return table
        derived = {
            name: files.read_table(self.storage, record, layout.derived_path(record.arrays, digest))
            for name, digest in json.loads(self.row["derived"]).items()
        }
        return columns.with_edits(columns.without_edits(table, record.labels), self.bad, self.spans, derived)


class _LazyMapping(Mapping[str, T]):
    """Reads a value when it is asked for."""

    def __init__(self, episode_id: str, noun: str, names: list[str], read: Callable[[str], T]) -> None:
        self._episode_id, self._noun, self._names, self._read = episode_id, noun, names, read

    def __getitem__(self, name: str) -> T:
        if name not in self._names:
            raise UnknownKeyError(f"{self._episode_id} has no {self._noun} {name!r}. {suggest(str(name), self._names)}")
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._names)

    def __repr__(self) -> str:
        return printable(f"<{self._noun.capitalize()}s: {', '.join(self._names) or 'none'}>")


def _columns_bytes(found: dict[str, Array]) -> int:
    return 500 + sum(values.nbytes + 500 for values in found.values())


def _record_bytes(record: Record) -> int:
    return 30_000 + 1000 * len(record.files) + 300 * len(record.findings)
