"""A store, or a selection of its episodes."""

import operator
import os
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
import pyarrow as pa

from ..schema import columns, layout, spans
from ..schema.catalog import SCHEMA
from ..schema.errors import OutOfRangeError, UnknownKeyError, UsageError, suggest
from ..schema.record import unmet_requirements
from ..schema.snapshot import take_snapshot
from ..schema.spans import Array
from ..schema.storage import Location, open_storage
from ..schema.text import byte_size, counted, normal_name, printable
from . import selection
from .data import EpisodeData, OpenStore
from .episode import Episode
from .outputs import Keys
from .window_spec import WindowSpec
from .windows import Windows


def open(store: Location) -> "Store":
    """Open a folder, or an s3://, gs:// or http(s):// URL, as it is at this moment."""
    storage = open_storage(store)
    snapshot = take_snapshot(storage)
    table, unreadable = snapshot.catalog, dict(snapshot.unreadable)
    for number in np.flatnonzero(table["requires"].combine_chunks().value_lengths().to_numpy()).tolist():
        row = table.slice(number, 1).to_pylist()[0]
        if error := unmet_requirements(row, storage.where(row["record"])):
            unreadable[row["record"]] = error
    for error in unreadable.values():
        warnings.warn(f"An episode is left out: {error}", stacklevel=2)
    whole = Store(OpenStore(storage, unreadable), table)
    return whole._where(~selection.equal_to(table, "record", list(unreadable))) if unreadable else whole


def as_store(store: "Store | Episode | Location") -> "Store":
    if isinstance(store, Episode):
        return Store(store._data.store, pa.Table.from_pylist([store._data.row], SCHEMA))
    if not isinstance(store, Store | str | os.PathLike):
        raise UsageError(f"This takes a store, a selection, an episode or a path, not a {type(store).__name__}.")
    return store if isinstance(store, Store) else open(store)


class Store:
    """Episodes in the order of their ids. Get one from `epireel.open`."""

    def __init__(self, opened: OpenStore, catalog: Any, part: selection.Part = None) -> None:
        self._opened, self._catalog, self._part = opened, catalog, part

    @property
    def catalog(self) -> Any:
        """A pyarrow.Table with a row for each episode."""
        return self._catalog

    def __len__(self) -> int:
        return len(self._catalog)

    def __iter__(self) -> Iterator[Episode]:
        return (Episode(self._episode(number)) for number in range(len(self)))

    def __contains__(self, episode_id: object) -> bool:
        return isinstance(episode_id, str) and self._number_of(episode_id) is not None

    @overload
    def __getitem__(self, which: int | str) -> Episode: ...
    @overload
    def __getitem__(self, which: slice) -> "Store": ...

    def __getitem__(self, which: int | str | slice) -> "Episode | Store":
        if isinstance(which, slice):
            if (which.step or 1) < 0:
                raise UsageError("A selection is always in the order of its ids, so its step cannot be negative.")
            return self._where(np.isin(np.arange(len(self)), np.arange(len(self))[which]))
        if isinstance(which, str):
            if (number := self._number_of(which)) is not None:
                return Episode(self._episode(number))
            if path := layout.newest_records(self._opened.unreadable).get(layout.record_key(normal_name(which))):
                raise self._opened.unreadable[path]
            ids = self._catalog["id"].to_pylist()
            raise UnknownKeyError(f"There is no episode {which!r}. {suggest(which, ids[:5000], most=3)}")
        if not hasattr(which, "__index__") or np.ndim(which):
            raise UsageError("A store takes a number, an id or a slice. For several ids, use select(episodes=[...]).")
        if not -len(self) <= operator.index(which) < len(self):
            raise OutOfRangeError(f"There is no episode {which}: the selection has {len(self)}.")
        return Episode(self._episode(operator.index(which) % len(self)))

    def select(
        self,
        expression: Any = None,
        /,
        *,
        episodes: str | Iterable[str] | None = None,
        has: str | Iterable[str] = (),
        **columns: Any,
    ) -> "Store":
        """The episodes that meet every condition.

        `expression` is a pyarrow.compute expression over the catalog, `episodes` one or more globs of ids, and `has`
        keys that they must have. A catalog column takes a value, None, or a list of values.
        """
        chosen = np.ones(len(self), bool)
        for name, wanted in columns.items():
            chosen &= selection.equal_to(self._catalog, name, wanted)
        if episodes is not None:
            chosen &= selection.matching(self._catalog, "id", selection.as_list(episodes))
        if names := selection.as_list(has):
            chosen &= selection.having(self._catalog, names)
        if expression is not None:
            try:
                kept = self._catalog.filter(expression)["id"].to_pylist()
            except (pa.ArrowException, TypeError) as error:
                raise UsageError(
                    f"The expression does not fit the catalog: {str(error).splitlines()[0][:200]}"
                ) from None
            chosen &= selection.equal_to(self._catalog, "id", kept)
        return self._where(chosen)

    def windows(
        self,
        length: int,
        stride: int = 1,
        step: int | None = None,
        mode: str = "segment",
        skip_bad: bool = True,
        keys: Keys = None,
        *,
        offsets: Mapping[str, Iterable[int]] | None = None,
        optional: str | Sequence[str] = (),
        pad_to: Mapping[str, int] | None = None,
        size: tuple[int, int] | None = None,
        fast_color: bool = False,
        valid_actions: bool = False,
    ) -> Windows:
        """Windows of `length` rows, `stride` rows apart, one every `step` rows (by default `length`).

        They lie within segments, or with `mode="window"` anywhere in an episode. With `skip_bad`, no row is bad.

        keys: names of streams, columns and catalog fields, or a mapping from a name of yours to the alternatives for
            it. By default, all that the episodes share.
        offsets: for a key, its rows counted from the window's first, in place of the window's. Adds `<key>_is_pad`.
        optional: keys that an episode may lack, and then reads as zeros. Adds `<key>_present`.
        pad_to: for a vector, the width to fill with zeros, whatever its space. Adds `<key>_mask`.
        size: (height, width) for every picture.
        fast_color: a faster way to RGB for 4:4:4 video, within one level of the exact pixels.
        valid_actions: keep only the windows whose actions are all valid.
        """
        spec = WindowSpec.checked(
            self._catalog, length, stride, step, mode, skip_bad, keys, offsets, optional, pad_to, size, fast_color
        )
        return Windows(self, spec, valid_actions)

    def stats(self, key: str, *, by: str | None = None, sample: int = 256) -> dict[Any, Any]:
        """Exact count, min, max, mean, std and quantiles over the good rows and valid values.

        With `by`, one such mapping for each value of that catalog column. Pictures give figures for each channel,
        from `sample` evenly spaced rows.
        """
        from .training.stats import stats

        return stats(self, key, by, sample)

    def split(self, validation: float = 0.1, *, seed: int = 0) -> tuple["Store", "Store"]:
        """(train, validation) by a hash of each recording, so cuts stay together and new episodes move no old one."""
        from .training.splits import hash_split

        return hash_split(self, validation, seed)

    def source_split(self) -> tuple["Store", "Store"]:
        """(train, test) as the source defines it, down to intervals of rows."""
        from .training.splits import source_split

        return source_split(self)

    def to_pandas(self) -> Any:
        """The catalog."""
        return columns.to_frame(self._catalog, "pandas")

    def to_polars(self) -> Any:
        """The catalog."""
        return columns.to_frame(self._catalog, "polars")

    def _episode(self, number: int) -> EpisodeData:
        return self._opened.episode(self._catalog, number)

    def _where(self, chosen: Array, part: selection.Part = None) -> "Store":
        return Store(self._opened, self._catalog.filter(pa.array(chosen)).combine_chunks(), part or self._part)

    def _withheld_mask(self, number: int) -> Array:
        """The episode's rows that lie on the other side of the source's split."""
        row = self._catalog.slice(number, 1)
        return spans.to_mask(selection.withheld(row, self._part)[1], row["frames"][0].as_py())

    def _good_mask(self, number: int) -> Array:
        data = self._episode(number)
        return np.asarray(~spans.to_mask(data.bad_rows, data.frames) & ~self._withheld_mask(number))

    def _number_of(self, episode_id: str) -> int | None:
        ids, wanted = self._catalog["id"], normal_name(episode_id)
        number = bisect_left(range(len(ids)), wanted, key=lambda number: ids[number].as_py())
        return number if number < len(ids) and ids[number].as_py() == wanted else None

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._catalog["id"].to_pylist())

    def __repr__(self) -> str:
        rows, bad, size = (int(self._catalog[name].to_numpy().sum()) for name in ("frames", "bad_frames", "bytes"))
        sources = ", ".join(f"{count} {name}" for name, count in Counter(self._catalog["source"].to_pylist()).items())
        episodes = counted(len(self), "episode") + (f" ({sources})" if sources else "")
        part = f", {self._part} rows only" if self._part else ""
        name = self._opened.storage.name
        return printable(f"<Store {name}: {episodes}, {counted(rows, 'row')}, {bad:,} bad, {byte_size(size)}{part}>")

    def _repr_html_(self) -> str:
        from .display import summaries

        return summaries.store_html(self)
