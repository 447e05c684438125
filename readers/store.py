"""A store as it was when it was opened, or a selection of its episodes.

A Store is a catalog, and the open store or stores that its rows point into. A method that needs a tool imports it
inside the method, since the tools import this module.
"""

import operator
import os
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.common.text import as_list, byte_size, counted, normal_name, printable
from epireel.readers import filters
from epireel.readers.episode import Episode
from epireel.readers.filters import Part, warn_of_mixed_rates
from epireel.readers.opened import OpenStore, OpenStores, join_catalogs, open_catalog
from epireel.readers.windows.spec import Keys, Signals, Transform, WindowSpec
from epireel.readers.windows.windows import Windows
from epireel.schema import columns, layout, limits, spans
from epireel.schema.catalog import SCHEMA, STORE, with_fields
from epireel.schema.conditions import matching
from epireel.schema.errors import OutOfRangeError, UnknownKeyError, UsageError, suggest
from epireel.schema.past import snapshot_at
from epireel.schema.spans import Array
from epireel.schema.storage import Location, Storage, open_storage

Dims = str | Iterable[int | str | bool] | Mapping[int | str, int | str] | None


class LeftOutWarning(UserWarning):
    """An episode's record is damaged, too new or erased, so the open store does not have that episode."""


def open(store: "Location | Iterable[Location | Store | Episode]", *, at: str | None = None) -> "Store":
    """Open a store as it is at this moment, or as it was. Only its catalog is read, and the records that differ.

        store = epireel.open("store")
        both = epireel.open(["store", "s3://bucket/other"])

    Args:
        store: a folder, or an s3://, gs://, hf:// or http(s):// URL. Or a list of these, of Stores and of Episodes,
            to read as one. The catalog then has the column `store`, and an episode that is the same in several counts
            once. The commands, and the functions that change a store, take one store at a time.
        at: a tag or a version of one store. A Store that is opened so cannot be edited. It lacks the episodes that
            were removed since, and a warning says so.

    Returns:
        A Store. An episode whose record is unreadable or too new is left out, with a warning.

    Raises:
        StoreError: there is no store there, it cannot be reached, its format is too new, or the version was pruned.
        UsageError: there is no such tag or version, or two stores differ in an episode with the same id.
    """
    if isinstance(store, str | bytes | os.PathLike) or not isinstance(store, Iterable):
        return open_store(store, at, stacklevel=2)
    if at is not None:
        raise UsageError("at= takes the path or URL of one store. For several, open each, and then open the list.")
    return _joined(list(map(as_store, [store] if isinstance(store, Store | Episode) else store)))


def as_store(store: "Store | Episode | Location") -> "Store":
    """For the public functions that take any of these."""
    if isinstance(store, Episode):
        return Store(store.opened, with_fields(pa.Table.from_pylist([store.row], SCHEMA)))
    if not isinstance(store, Store | str | os.PathLike):
        raise UsageError(f"This takes a store, a selection, an episode or a path, not a {type(store).__name__}.")
    return store if isinstance(store, Store) else open_store(store, stacklevel=3)


def open_store(location: Location, at: str | None = None, stacklevel: int = 1) -> "Store":
    snapshot = snapshot_at(storage := open_storage(location), at)
    opened, table = open_catalog(storage, snapshot, at)
    if gone := snapshot.erased:
        message = f"{at} had {counted(len(gone), 'more episode')}, removed since, such as {gone[0]}."
        warnings.warn(printable(message), LeftOutWarning, stacklevel=stacklevel + 1)
    for error in opened.unreadable.values():
        warnings.warn(f"An episode is left out: {error}", LeftOutWarning, stacklevel=stacklevel + 1)
    return Store(opened, table)


class Store:
    """Episodes in the order of their ids. Get one from `epireel.open`, and a smaller one from `select`.

        episode = store[0]  # or store["lab/run_007"]; a slice gives a Store

    It has a length, can be iterated, and `id in store` works. An unknown number or id raises UsageError, which is then
    an IndexError or a KeyError too.

    It is one version of the store, and goes on reading that through later labels, shifts and overwrites. Without a tag,
    that lasts for seven days or until `prune`. It raises StoreError for an episode that was removed since. It never
    writes. It can be pickled, and is safe across threads and fork.
    """

    def __init__(self, opened: OpenStore | OpenStores, catalog: pa.Table, part: Part = None) -> None:
        self.opened, self._catalog, self.part = opened, catalog, part

    @property
    def catalog(self) -> pa.Table:
        """A pyarrow.Table with a row for each episode: `id`, `source`, `task`, `outcome`, `frames`, `fps` and more.

        ids = store.catalog["id"].to_pylist()
        """
        return self._catalog

    @property
    def version(self) -> str:
        """A short text that names the state of the whole store when it was opened. Every change gives a new one.

        For several stores that were opened as one, it is their versions, joined with " + ".

        same = epireel.open("store", at=store.version)
        """
        return self.opened.version

    def __len__(self) -> int:
        return len(self._catalog)

    def __iter__(self) -> Iterator[Episode]:
        return map(self._own_episode, range(len(self)))

    def __contains__(self, episode_id: object) -> bool:
        return isinstance(episode_id, str) and self.number_of(episode_id) is not None

    @overload
    def __getitem__(self, which: int | str) -> Episode: ...
    @overload
    def __getitem__(self, which: slice) -> "Store": ...

    def __getitem__(self, which: int | str | slice) -> "Episode | Store":
        if isinstance(which, slice):
            if (which.step or 1) < 0:
                raise UsageError("A selection is always in the order of its ids, so its step cannot be negative.")
            return self.where(np.isin(np.arange(len(self)), np.arange(len(self))[which]))
        if isinstance(which, str):
            return self._own_episode(self._required_number(which))
        if not hasattr(which, "__index__") or getattr(which, "ndim", 0) > 0:
            raise UsageError("A store takes a number, an id or a slice. For several ids, use select(id=[...]).")
        number, count = operator.index(which), len(self)
        if not -count <= number < count:
            raise OutOfRangeError(f"There is no episode {which}: the selection has {count}.")
        return self._own_episode(number % count)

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
            has: keys that they must have. "state" and "action" count only where they hold values.
            columns: for a catalog column, a value, None, or a list of values. Each `id` must be in the store, but
                need not be in this selection.

        Returns:
            A Store, which may be empty.

        Raises:
            UsageError: there is no such column or id, or a value or the expression does not fit the column.
        """
        chosen = np.ones(len(self), bool)
        for name, wanted in columns.items():
            if name == "id":
                wanted = filters.checked_ids(self.catalog, wanted, self.opened.members)
            chosen &= filters.equal_to(self.catalog, name, wanted)
        if episodes is not None:
            chosen &= matching(self.catalog, "id", as_list(episodes))
        if names := as_list(has):
            chosen &= filters.having(self.catalog, names)
        if expression is not None:
            chosen &= filters.satisfying(self.catalog, expression)
        return self.where(chosen)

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
        seed: int | None = None,
        seek_copy: Location | None = None,
    ) -> Windows:
        """Windows of `length` rows, as a map-style dataset. Nothing is decoded until one is read.

            windows = store.windows(1, keys=["camera_top", "state", "action"], offsets={"action": range(16)})

        Only the catalog is read. With `seconds`, `signals` or `where`, every episode's table is read once too, and
        with `seek_copy` its record.

        Args:
            length: rows in a window.
            stride: the distance between those rows.
            step: rows from one window's start to the next's. By default, `length`.
            mode: "segment" keeps windows within segments, starting at each one's first row. "window" uses the whole
                episode, starting at row 0.
            skip_bad: leave out windows with a bad row. Given a list of reasons, only rows with one of those count as
                bad, and segments continue through the others. "black" also means "black:camera_top" and the like.
            keys: names of streams, columns and catalog fields, or "span" for the text at the first row; or a mapping
                from a name of yours to a list of keys, of which an episode gives the first that it has. By default, all
                that the episodes share. "action" adds "action_valid", and invalid actions are NaN. A null text is "".
                A vector that a mapping shares between robots adds `<key>_mask`, which is false for what one lacks.
            offsets: for a key, its rows counted from the window's first, in place of the window's. A row past
                the segment's edge, or a skipped one, repeats the nearest good row towards the window's first. Adds
                `<key>_is_pad`, which is true there.
            optional: keys and signals that an episode may lack, and then reads as zeros. Adds `<key>_present`.
            pad_to: for a vector, the width to fill with zeros, whatever its space. Adds `<key>_mask`.
            size: (height, width) for every picture. Scaling is bilinear, and nearest for depth.
            fast_color: a faster way to RGB for 4:4:4 video, within one level of the exact pixels.
            valid_actions: keep only the windows whose actions are all valid.
            seconds: like `offsets`, but the rows nearest to these times after the window's first, whatever an episode's
                rate. Nothing is interpolated. Adds `<key>_seconds`, the times of the rows that were taken, and
                `<key>_is_pad`, which is also true where no row is within 3/4 of the median period.
            signals: for a signal, `...` for its messages during the window, or (start, stop) in seconds from the
                window's first row. Adds `<signal>.<column>`, `<signal>_seconds` and `<signal>_mask`, filled with zeros
                to the most messages that any window has. Messages of skipped rows or other segments are left out.
            where: a pyarrow.compute expression over an episode's table, which a window's first row must meet. Null
                counts as false. Windows stay `step` apart, so a shorter event can fall between two.
            transform: a function from a sample to what you get in its place. It runs where the sample is read, so in
                a DataLoader's worker, and must pickle if workers are spawned. It may change the sample's arrays. If it
                has a second argument `rng`, it gets a NumPy generator for this window. Under `shuffled`, that depends
                only on the seed, the epoch and the window, whatever the numbers of workers and ranks.
            seed: makes `rng` repeatable without `shuffled` too: a window then gets the same numbers at each read.
            seek_copy: a folder, for quick random access. Video with GOPs over 4 frames is encoded into it once, as the
                `seek` profile does, and is then read from there. So pictures have some loss, except depth and touch.
                With `size`, it has every larger stream of 8 bits at that size, with the same loss.
                Rows and labels still come from the store.

        Returns:
            Windows. If episodes are left out as excluded, or if they count time in rows while the episodes' rates
            differ, there is a warning.

        Raises:
            UsageError: an argument is wrong, or episodes lack a key or hold it in different shapes or spaces.
        """
        chosen = self.without_excluded("Windows")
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
            seed=seed,
        )
        windows = Windows(chosen, spec, valid_actions, where)
        if seek_copy is not None:
            from epireel.seek_copy import SeekCopy

            copy = SeekCopy(seek_copy, None if size is None else limits.picture_size("size", size))
            copy.complete(windows.streams_read())
            windows.spec = replace(windows.spec, seek_copy=copy)
        if spec.counts_rows:
            warn_of_mixed_rates(chosen.catalog, np.diff(windows.episode_bounds()) > 0, stacklevel=2)
        return windows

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
        """Exact statistics of a key, over the good rows and valid, finite values. The column is held in memory.

            mean = store.stats("state")["mean"]
            chunks = store.stats("action", offsets=range(50), relative_to="state", dims="*joint*")

        Args:
            key: a numeric column or a stream. Pictures give values for each channel, and depth leaves out 0.
            by: a catalog column. Each of its values then gets its own statistics.
            sample: for pictures, how many evenly spaced rows to decode.
            offsets: statistics for each of these rows after a window's first, over the samples of
                `windows(1, offsets=...)`. Padding does not count.
            seconds: like `offsets`, by time.
            pooled: one set of statistics for all the offsets together, in place of one for each.
            relative_to: a vector, such as "state", whose value at the window's first row is subtracted. Elements are
                paired by name, ignoring a leading `next_`, `target_`, `action_` or `state_`, or by position if they
                have no names. Names cannot show that an action is a difference already: check that yourself.
            dims: the elements that are relative, while the others stay absolute: numbers, globs of names or a mask.
                Or a mapping from each to its counterpart in `relative_to`. By default, all.

        Returns:
            A mapping of arrays: `count`, `min`, `max`, `mean`, `std`, `q01`, `q10`, `q50`, `q90` and `q99`. `std` is
            the population's, and quantiles interpolate linearly. Its attribute `version` is the store's. With `by`,
            a mapping from each value to such a mapping. `Normalizer` and `save_stats` take either.

        Raises:
            UsageError: the selection is empty, lacks the key, or holds it in different shapes or spaces; its
                datasets hold it in different units, such as degrees and radians; or an element cannot be made relative.
        """
        from epireel.readers.training.store_statistics import Chunk, statistics_of

        chunk = Chunk.checked(key, offsets, seconds, pooled, relative_to, dims)
        return statistics_of(self.without_excluded("Statistics"), key, by, sample, chunk)

    def split(self, validation: float = 0.1, *, seed: int = 0, by: str | None = None) -> tuple["Store", "Store"]:
        """Split by a hash of each recording, so that cuts stay together, and no new episode or label moves another.

            train, validation = store.split(0.1)

        With few recordings the share is rough. In several stores that were opened as one, a copy of an episode goes
        where the first store's goes. So keep the order of the stores, and add new episodes to the last.

        Args:
            validation: the share to hold out, on average.
            seed: each seed gives a different split.
            by: a catalog column, each of whose values should have validation episodes. It moves no episode.

        Returns:
            Two Stores: (train, validation). If a robot, a dataset or a value of `by` has no validation episode, there
            is a warning.

        Raises:
            UsageError: `validation` is not between 0 and 1, or the catalog has no such column.
        """
        from epireel.readers.training.splits import hash_split

        return hash_split(self.without_excluded("Split"), validation, seed, by)

    def source_split(self) -> tuple["Store", "Store"]:
        """Split as the source defines it, down to intervals of rows.

            train, test = store.source_split()

        No training window touches a test or guard interval, even with its offsets, seconds and signals. Episodes with
        no such split are for training. Windows, statistics and replay use only one side's rows; an Episode stays whole.

        Returns:
            Two Stores: (train, test). An episode may be in both, each with its own rows.

        Raises:
            UsageError: no episode's source defines a split, or the selection is split already.
        """
        from epireel.readers.training.splits import source_split

        return source_split(self.without_excluded("Split"))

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
        notes = f", {self.part} rows only" if self.part else ""
        notes += f", {count:,} excluded" if (count := self.catalog["excluded"].to_numpy().sum()) else ""
        sizes = f"{counted(rows, 'row')}, {bad:,} bad, {byte_size(size)}"
        return printable(f"<Store {self.name}: {episodes}, {sizes}{notes}>")

    def _repr_html_(self) -> str:
        from epireel.pages import notebook

        return notebook.store_html(self)

    def __dir__(self) -> list[str]:
        """The members that the manual shows. The others serve epireel's own tools, and may change."""
        return ["catalog", "select", "source_split", "split", "stats", "to_pandas", "to_polars", "version", "windows"]

    @property
    def storage(self) -> Storage:
        """For tools that work on one store only."""
        if isinstance(self.opened, OpenStore):
            return self.opened.storage
        first, *others = self.by_store()
        if others:
            raise UsageError(
                f"This works on one store at a time, and these episodes are in several: {self.name}. Choose one with "
                f"select(store={first.name!r})."
            )
        return first.storage

    @property
    def name(self) -> str:
        """Its path or URL, or several joined with +."""
        return " + ".join(each.storage.name for each in self.by_store())

    @property
    def is_whole(self) -> bool:
        """Whether it has all episodes of one store's version."""
        return isinstance(self.opened, OpenStore) and len(self) == self.opened.size

    @cached_property
    def is_remote(self) -> bool:
        return any(each.storage.remote for each in self.by_store())

    def by_store(self) -> list["Store"]:
        """A selection for each store that has episodes in this one. There is always at least one."""
        if isinstance(self.opened, OpenStore):
            return [self]
        parts = [
            Store(opened, self.catalog, self.part).where(filters.equal_to(self.catalog, STORE, name))
            for name, opened in self.opened.by_name.items()
        ]
        return [part for part in parts if len(part)] or parts[:1]

    def episode(self, number: int) -> Episode:
        """Like `self[number]`, but unchecked, and shared through the cache, so it must not be changed."""
        table, opened = self._catalog, self.opened
        member = opened if isinstance(opened, OpenStore) else opened.by_name[table[STORE][number].as_py()]
        return member.cache.get(
            ("row", table["record"][number].as_py()),
            lambda: Episode(member, table.slice(number, 1).to_pylist()[0]),
            lambda episode: 8000 + episode.frames // 4,
        )

    def number_of(self, episode_id: str) -> int | None:
        """The episode's row in the catalog."""
        ids, wanted = self.catalog["id"], normal_name(episode_id)
        number = bisect_left(range(len(ids)), wanted, key=lambda number: ids[number].as_py())
        return number if number < len(ids) and ids[number].as_py() == wanted else None

    def where(self, chosen: Array, part: Part = None) -> "Store":
        """The episodes for which the mask is true. `part` limits them to one side of the source's split."""
        return Store(self.opened, self.catalog.filter(pa.array(chosen)).combine_chunks(), part or self.part)

    def without_excluded(self, tool: str, stacklevel: int = 2) -> "Store":
        """Without the episodes that a user has excluded. If there are any, a warning names `tool`."""
        is_excluded = self.catalog["excluded"].to_numpy()
        if not (count := int(is_excluded.sum())):
            return self
        message = f"{tool}: left out {counted(count, 'excluded episode')}, of {len(self):,}."
        warnings.warn(message, stacklevel=stacklevel + 1)
        return self.where(~is_excluded)

    def other_split_mask(self, number: int) -> Array:
        """The episode's rows that belong to the other side of the source's split."""
        row = self.catalog.slice(number, 1)
        return spans.to_mask(filters.other_split_rows(row, self.part)[1], row["frames"][0].as_py())

    def good_mask(self, number: int) -> Array:
        """The episode's rows that are not bad, and belong to this side of the source's split."""
        episode = self.episode(number)
        return np.asarray(~spans.to_mask(episode.bad_rows, episode.frames) & ~self.other_split_mask(number))

    def _own_episode(self, number: int) -> Episode:
        """A new object, so that an attribute which a user sets on it reaches no other reader."""
        shared = self.episode(number)
        return Episode(shared.opened, shared.row)

    def _required_number(self, episode_id: str) -> int:
        if (number := self.number_of(episode_id)) is not None:
            return number
        if path := layout.newest_records(self.opened.unreadable).get(layout.record_key(normal_name(episode_id))):
            raise self.opened.unreadable[path]
        ids = self.catalog["id"].to_pylist()
        raise UnknownKeyError(f"There is no episode {episode_id!r}. {suggest(episode_id, ids[:5000], most=3)}")


def _joined(selections: list[Store]) -> Store:
    if not selections:
        raise UsageError("Give at least one store to open.")
    members = [member for selection in selections for member in selection.by_store()]
    part = filters.shared_part([(each.catalog, each.part) for each in selections])
    opened = OpenStores([opened for each in members for opened in each.opened.members])
    return Store(opened, join_catalogs([(each.name, each.catalog) for each in members]), part)
