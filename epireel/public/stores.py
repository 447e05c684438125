"""A store, or a selection of its episodes."""

import operator
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.common.text import byte_size, counted, printable
from epireel.public.episodes import Episode, reader_of
from epireel.public.windows import Windows
from epireel.readers.filters import warn_of_mixed_rates
from epireel.readers.joining import joined
from epireel.readers.store import Selection, open_selection
from epireel.readers.training.relative import Dims
from epireel.readers.windows.outputs import Keys
from epireel.readers.windows.signals import Signals
from epireel.readers.windows.spec import Transform, WindowSpec
from epireel.readers.windows.window_set import WindowSet
from epireel.schema import columns
from epireel.schema.errors import OutOfRangeError, UsageError
from epireel.schema.storage import Location


def open(store: "Location | Iterable[Location | Store | Episode]") -> "Store":
    """Open a store as it is at this moment. Only its catalog is read.

        store = epireel.open("store")
        both = epireel.open(["store", "s3://bucket/other"])

    Args:
        store: a folder, or an s3://, gs://, hf:// or http(s):// URL. Or a list of such, and of Stores and Episodes, to
            read as one. Their catalog then has the column `store`, and an episode that several hold alike counts once.

    Returns:
        A Store. An episode whose record is unreadable or too new is left out, with a warning.

    Raises:
        StoreError: there is no store there, it cannot be reached, or its format is too new.
        UsageError: two stores have different episodes under one id.
    """
    if isinstance(store, str | bytes | os.PathLike) or not isinstance(store, Iterable):
        return Store(open_selection(store))
    return Store(joined([selection_of(each) for each in ([store] if isinstance(store, Store | Episode) else store)]))


def selection_of(store: "Store | Episode | Location") -> Selection:
    if isinstance(store, Episode):
        return Selection.of_episode(reader_of(store))
    if not isinstance(store, Store | str | os.PathLike):
        raise UsageError(f"This takes a store, a selection, an episode or a path, not a {type(store).__name__}.")
    return store._selection if isinstance(store, Store) else open_selection(store)


class Store:
    """Episodes in the order of their ids. Get one from `epireel.open`, and a smaller one from `select`.

        episode = store[0]  # or store["lab/run_007"]; a slice gives a Store

    It has a length, can be iterated, and `id in store` works. A number or an id that is not there raises UsageError,
    which is then an IndexError or a KeyError too.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection

    @property
    def catalog(self) -> pa.Table:
        """A pyarrow.Table with a row for each episode: `id`, `source`, `task`, `outcome`, `frames`, `fps` and more.

        ids = store.catalog["id"].to_pylist()
        """
        return self._selection.catalog

    def __len__(self) -> int:
        return len(self._selection)

    def __iter__(self) -> Iterator[Episode]:
        return map(Episode, self._selection)

    def __contains__(self, episode_id: object) -> bool:
        return isinstance(episode_id, str) and self._selection.number_of(episode_id) is not None

    @overload
    def __getitem__(self, which: int | str) -> Episode: ...
    @overload
    def __getitem__(self, which: slice) -> "Store": ...

    def __getitem__(self, which: int | str | slice) -> "Episode | Store":
        if isinstance(which, slice):
            if (which.step or 1) < 0:
                raise UsageError("A selection is always in the order of its ids, so its step cannot be negative.")
            return Store(self._selection.where(np.isin(np.arange(len(self)), np.arange(len(self))[which])))
        if isinstance(which, str):
            return Episode(self._selection.by_id(which))
        if not hasattr(which, "__index__") or np.ndim(which):
            raise UsageError("A store takes a number, an id or a slice. For several ids, use select(id=[...]).")
        if not -len(self) <= operator.index(which) < len(self):
            raise OutOfRangeError(f"There is no episode {which}: the selection has {len(self)}.")
        return Episode(self._selection.episode(operator.index(which) % len(self)))

    def select(
        self,
        expression: pc.Expression | None = None,
        /,
        *,
        episodes: str | Iterable[str] | None = None,
        has: str | Iterable[str] = (),
        **columns: Any,
    ) -> "Store":
        """The episodes that meet every condition. Only the catalog is read.

            failures = store.select(pc.field("frames") > 100, outcome="failure", has="action")

        Args:
            expression: a pyarrow.compute expression over the catalog.
            episodes: one or more globs of ids.
            has: keys that they must have.
            columns: for a catalog column, a value, None, or a list of values. Each `id` must be one of the store's,
                though it need not be in this selection.

        Returns:
            A Store, which may be empty.

        Raises:
            UsageError: there is no such column or id, or a value or the expression does not fit the column.
        """
        return Store(self._selection.select(expression, episodes, has, columns))

    def windows(
        self,
        length: int,
        stride: int = 1,
        step: int | None = None,
        mode: str = "segment",
        skip_bad: bool | str | Iterable[str] = True,
        keys: Keys = None,
        *,
        offsets: Mapping[str, Iterable[int]] | None = None,
        optional: str | Sequence[str] = (),
        pad_to: Mapping[str, int] | None = None,
        size: tuple[int, int] | None = None,
        fast_color: bool = False,
        valid_actions: bool = False,
        seconds: Mapping[str, Iterable[float]] | None = None,
        signals: Signals = None,
        where: pc.Expression | None = None,
        transform: Transform | None = None,
    ) -> Windows:
        """Windows of `length` rows, as a map-style dataset. Nothing is decoded until one is read.

            windows = store.windows(1, keys=["camera_top", "state", "action"], offsets={"action": range(16)})

        Args:
            length: rows in a window.
            stride: how many rows apart they lie.
            step: rows from one window's start to the next's. By default, `length`.
            mode: "segment" keeps windows within segments, and "window" lets them lie anywhere in an episode.
            skip_bad: leave out windows with a bad row. Given a list of reasons, only rows with one of those count as
                bad, and segments run on through the others.
            keys: names of streams, columns and catalog fields, or "span" for the text at the first row; or a mapping
                from a name of yours to the alternatives for it. By default, all that the episodes share.
            offsets: for a key, its rows counted from the window's first, in place of the window's. Adds `<key>_is_pad`.
            optional: keys and signals that an episode may lack, and then reads as zeros. Adds `<key>_present`.
            pad_to: for a vector, the width to fill with zeros, whatever its space. Adds `<key>_mask`.
            size: (height, width) for every picture.
            fast_color: a faster way to RGB for 4:4:4 video, within one level of the exact pixels.
            valid_actions: keep only the windows whose actions are all valid.
            seconds: like `offsets`, but the rows nearest to these times after the window's first, whatever an episode's
                rate. Adds `<key>_is_pad`, and `<key>_seconds`, the times of the rows that were taken.
            signals: for a signal, `...` for its messages during the window, or (start, stop) in seconds from the
                window's first row. Adds `<signal>.<column>`, `<signal>_seconds` and `<signal>_mask`.
            where: a pyarrow.compute expression over an episode's table, which a window's first row must meet.
            transform: a function from a sample to what you get in its place. It runs where the sample is read, so in
                a DataLoader's worker, and must pickle if workers are spawned.

        Returns:
            Windows. If episodes are left out as excluded, or if they count time in rows while the episodes' rates
            differ, there is a warning.

        Raises:
            UsageError: an argument is wrong, or episodes lack a key or hold it in different shapes or spaces.
        """
        chosen = self._selection.included("Windows")
        spec = WindowSpec.checked(
            chosen.catalog,
            length,
            stride,
            step,
            mode,
            skip_bad,
            keys,
            offsets=offsets,
            optional=optional,
            pad_to=pad_to,
            size=size,
            fast_color=fast_color,
            seconds=seconds,
            signals=signals,
            transform=transform,
        )
        windows = WindowSet(chosen, spec, valid_actions, where)
        if spec.counts_rows:
            warn_of_mixed_rates(chosen.catalog, np.diff(windows.episode_bounds()) > 0, stacklevel=2)
        return Windows(windows)

    def stats(
        self,
        key: str,
        *,
        by: str | None = None,
        sample: int = 256,
        offsets: Iterable[int] | None = None,
        seconds: Iterable[float] | None = None,
        pooled: bool = False,
        relative_to: str | None = None,
        dims: Dims = None,
    ) -> dict[Any, Any]:
        """Exact statistics of a key, over the good rows and valid values.

            mean = store.stats("state")["mean"]
            chunks = store.stats("action", offsets=range(50), relative_to="state", dims="*joint*")

        Args:
            key: a numeric column or a stream. Pictures give figures for each channel.
            by: a catalog column, for each of whose values there are then figures of their own.
            sample: for pictures, how many evenly spaced rows to decode.
            offsets: figures for each of these rows after a window's first, over the windows of one row that have these
                offsets. Padding does not count.
            seconds: likewise, by time.
            pooled: one set of figures for all the offsets together, in place of one for each.
            relative_to: a vector, such as "state", whose value at the window's first row is taken away. Elements are
                paired by their names, or by position where they have none.
            dims: the elements that are relative, while the others stay absolute: numbers, globs of names or a mask.
                Or a mapping from each to its counterpart in `relative_to`. By default, all.

        Returns:
            A mapping of arrays: `count`, `min`, `max`, `mean`, `std`, `q01`, `q10`, `q50`, `q90` and `q99`. With `by`,
            a mapping from each value to such a mapping. `Normalizer` and `save_stats` take either.

        Raises:
            UsageError: the selection is empty, lacks the key, or holds it in different shapes or spaces; its
                datasets hold it in different units, such as degrees and radians; or an element cannot be made relative.
        """
        from epireel.readers.training.chunks import Chunk
        from epireel.readers.training.stats import stats

        chunk = Chunk.checked(key, offsets, seconds, pooled, relative_to, dims)
        return stats(self._selection.included("Statistics"), key, by, sample, chunk)

    def split(self, validation: float = 0.1, *, seed: int = 0, by: str | None = None) -> tuple["Store", "Store"]:
        """Split by a hash of each recording, so that cuts stay together, and no new episode or label moves another.

            train, validation = store.split(0.1)

        Args:
            validation: the share to hold out, on average.
            seed: another gives another split.
            by: a catalog column, each of whose values should have validation episodes. It moves no episode.

        Returns:
            Two Stores: (train, validation). If a robot, a dataset or a value of `by` has no validation episode, there
            is a warning.

        Raises:
            UsageError: `validation` is not between 0 and 1, or the catalog has no such column.
        """
        from epireel.readers.training.splits import hash_split

        train, held_out = hash_split(self._selection.included("Split"), validation, seed, by)
        return Store(train), Store(held_out)

    def source_split(self) -> tuple["Store", "Store"]:
        """Split as the source defines it, down to intervals of rows.

            train, test = store.source_split()

        Returns:
            Two Stores: (train, test). An episode may be in both, each with its own rows.

        Raises:
            UsageError: no episode's source defines a split, or the selection is split already.
        """
        from epireel.readers.training.splits import source_split

        train, test = source_split(self._selection.included("Split"))
        return Store(train), Store(test)

    def to_pandas(self) -> Any:
        """The catalog as a pandas DataFrame. Without pandas, EpireelError says how to install it.

        frame = store.to_pandas()
        """
        return columns.to_frame(self.catalog, "pandas")

    def to_polars(self) -> Any:
        """The catalog as a polars DataFrame. Without polars, EpireelError says how to install it.

        frame = store.to_polars()
        """
        return columns.to_frame(self.catalog, "polars")

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.catalog["id"].to_pylist())

    def __repr__(self) -> str:
        rows, bad, size = (int(self.catalog[name].to_numpy().sum()) for name in ("frames", "bad_frames", "bytes"))
        sources = ", ".join(f"{count} {name}" for name, count in Counter(self.catalog["source"].to_pylist()).items())
        episodes = counted(len(self), "episode") + (f" ({sources})" if sources else "")
        part = f", {self._selection.part} rows only" if self._selection.part else ""
        part += f", {count:,} excluded" if (count := self.catalog["excluded"].to_numpy().sum()) else ""
        name = self._selection.name
        return printable(f"<Store {name}: {episodes}, {counted(rows, 'row')}, {bad:,} bad, {byte_size(size)}{part}>")

    def _repr_html_(self) -> str:
        from epireel.display import summaries

        return summaries.store_html(self._selection)
