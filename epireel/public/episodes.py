"""One episode of a store."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from epireel.common.text import as_lines, counted, printable
from epireel.public.streams import Stream
from epireel.readers.episode import EpisodeReader
from epireel.schema import columns
from epireel.schema.errors import UnknownKeyError, suggest
from epireel.schema.record import to_fields


class Episode:
    """One episode, in which row i of every key is the same moment. Get one by indexing a Store.

        episode["camera_top"][100:116], episode["state"]

    A key gives a Stream for pictures, and a NumPy array for a column. `len()` is its number of rows. A key that is not
    there raises UsageError, which is then a KeyError too, and a damaged file raises StoreError.
    """

    def __init__(self, data: EpisodeReader) -> None:
        self._data = data

    @property
    def id(self) -> str:
        """Its name in the store, which begins with its source.

        same = store[episode.id]
        """
        return self._data.id

    @property
    def task(self) -> str | None:
        """What was to be done: your label, else what the recording says, else None.

        prompt = episode.task or "do something"
        """
        task: str | None = self._data.row["task"]
        return task

    @property
    def outcome(self) -> str | None:
        """How it went: your label, else what the recording says, else None.

        succeeded = episode.outcome == "success"
        """
        outcome: str | None = self._data.row["outcome"]
        return outcome

    def __len__(self) -> int:
        return self._data.frames

    def keys(self) -> list[str]:
        """The names of its picture streams and numeric columns. Columns of text are in `table`.

        has_touch = "tactile_left" in episode.keys()
        """
        return list(self._data.keys)

    def __contains__(self, key: object) -> bool:
        return key in self._data.keys

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> Any:
        """A Stream for pictures, and a NumPy array for a column of the table."""
        if not isinstance(key, str):
            raise UnknownKeyError(f'An episode takes a key first and rows then, as in ep["state"][{key!r}].')
        if key in self._data.keys:
            return Stream(self._data, key) if self._data.keys[key].is_picture else self._data.column(key).copy()
        if key in self.table.column_names:
            return self.table[key].to_numpy()
        raise UnknownKeyError(f"{self.id} has no key {key!r}. {suggest(key, self.keys())}")

    @property
    def table(self) -> pa.Table:
        """A pyarrow.Table with a row for each frame: times, state, action, masks and the source's own columns.

        reasons = episode.table["bad_reasons"].to_pylist()
        """
        return self._data.table()

    @property
    def signals(self) -> Mapping[str, pa.Table]:
        """Whatever has a rate of its own, by name. Each is a pyarrow.Table, read when it is asked for.

        joints = episode.signals["left_joint_state"]
        """
        return _Signals(self._data)

    @property
    def side_files(self) -> Mapping[str, bytes]:
        """The recording's small files by name, byte for byte: its metadata, index and calibration files.

            text = episode.side_files["session_meta.json"].decode()

        A name that ends in `.wrapper` holds what a video, MCAP, HDF5 or Parquet file had beside its packets or values.
        docs/format.md says how to read one. An episode of 1.0.0 has none, until `epireel convert --repair` adds them.
        """
        return _SideFiles(self._data)

    @property
    def segments(self) -> list[tuple[int, int]]:
        """The (start, stop) pairs within which windows lie, half-open like a slice.

        start, stop = episode.segments[0]
        """
        return [(span["start"], span["stop"]) for span in self._data.row["segments"]]

    @property
    def metadata(self) -> dict[str, Any]:
        """The episode's record as a dict, with the task and the outcome as labelled. docs/format.md has its fields.

        notes = episode.metadata["notes"]
        """
        return to_fields(self._data.record) | {name: self._data.row[name] for name in ("task", "outcome")}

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
        from epireel.display.player import play

        return play(self._data, keys, start, stop)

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
        from epireel.display.plots import plot_episode

        return plot_episode(self._data, keys)

    def _ipython_key_completions_(self) -> list[str]:
        return self.keys()

    def __repr__(self) -> str:
        row, keys = self._data.row, self._data.keys
        lines = [
            f"<Episode {self.id}: {counted(len(self), 'row')} at {row['fps']:.1f} fps, {row['bad_frames']:,} bad>",
            f"  task: {row['task'] or 'none'}; outcome: {row['outcome'] or 'none'}" + "; excluded" * row["excluded"],
            f"  streams: {', '.join(name for name, key in keys.items() if key.is_picture) or 'none'}",
            f"  columns: {', '.join(name for name, key in keys.items() if not key.is_picture)}",
        ]
        return as_lines(lines)

    def _repr_html_(self) -> str:
        from epireel.display import summaries

        return summaries.episode_html(self._data)


def reader_of(episode: Episode) -> EpisodeReader:
    return episode._data


class _Signals(Mapping[str, pa.Table]):
    def __init__(self, data: EpisodeReader) -> None:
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
    def __init__(self, data: EpisodeReader) -> None:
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
