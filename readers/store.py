"""A store as it was when it was opened, or a selection of its episodes."""

import warnings
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.common.text import counted, normal_name
from epireel.readers import filters
from epireel.readers.episode import EpisodeReader, OpenStore, OpenStores
from epireel.schema import layout, record_file, spans
from epireel.schema.catalog import SCHEMA, STORE
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.fields import with_fields
from epireel.schema.snapshot import take_snapshot
from epireel.schema.spans import Array
from epireel.schema.storage import Location, Storage, open_storage

_MOST_NAMED = 20


def open_selection(store: Location) -> "Selection":
    storage = open_storage(store)
    snapshot = take_snapshot(storage)
    table, unreadable = with_fields(snapshot.catalog), dict(snapshot.unreadable)
    requires = table["requires"].combine_chunks()
    for number in np.unique(requires.value_parent_indices().to_numpy()[_is_unknown(requires.flatten())]).tolist():
        row = table.slice(number, 1).to_pylist()[0]
        if error := record_file.unmet_requirements(row, storage.where(row["record"])):
            unreadable[row["record"]] = error
    for error in unreadable.values():
        warnings.warn(f"An episode is left out: {error}", stacklevel=3)
    whole = Selection(OpenStore(storage, unreadable), table)
    return whole.where(~filters.equal_to(table, "record", list(unreadable))) if unreadable else whole


def _is_unknown(requirements: pa.Array) -> Array:
    return ~np.isin(requirements.to_numpy(zero_copy_only=False), list(record_file.UNDERSTOOD_REQUIREMENTS))


@dataclass(frozen=True, eq=False)
class Selection:
    opened: OpenStore | OpenStores
    catalog: pa.Table
    """A row for each episode, in the order of their ids."""
    part: filters.Part = None

    @classmethod
    def of_episode(cls, episode: EpisodeReader) -> "Selection":
        return cls(episode.store, with_fields(pa.Table.from_pylist([episode.row], SCHEMA)))

    @property
    def storage(self) -> Storage:
        """For what works on one store only."""
        if isinstance(self.opened, OpenStore):
            return self.opened.storage
        first, *others = self.by_store()
        if others:
            raise UsageError(
                f"This works on one store at a time, and these episodes lie in several: {self.name}. Choose one with "
                f"select(store={first.name!r})."
            )
        return first.storage

    @property
    def name(self) -> str:
        return " + ".join(each.storage.name for each in self.by_store())

    @cached_property
    def is_remote(self) -> bool:
        return any(each.storage.remote for each in self.by_store())

    def by_store(self) -> list["Selection"]:
        """A selection for each store that has episodes in this one, and never none."""
        if isinstance(self.opened, OpenStore):
            return [self]
        parts = [
            Selection(opened, self.catalog, self.part).where(filters.equal_to(self.catalog, STORE, name))
            for name, opened in self.opened.members.items()
        ]
        return [part for part in parts if len(part)] or parts[:1]

    def __len__(self) -> int:
        return len(self.catalog)

    def __iter__(self) -> Iterator[EpisodeReader]:
        return map(self.episode, range(len(self)))

    def by_id(self, episode_id: str) -> EpisodeReader:
        if (number := self.number_of(episode_id)) is not None:
            return self.episode(number)
        if path := layout.newest_records(self.opened.unreadable).get(layout.record_key(normal_name(episode_id))):
            raise self.opened.unreadable[path]
        ids = self.catalog["id"].to_pylist()
        raise UnknownKeyError(f"There is no episode {episode_id!r}. {suggest(episode_id, ids[:5000], most=3)}")

    def select(
        self,
        expression: pc.Expression | None,
        episodes: str | Iterable[str] | None,
        has: str | Iterable[str],
        columns: Mapping[str, Any],
    ) -> "Selection":
        chosen = np.ones(len(self), bool)
        for name, wanted in columns.items():
            chosen &= filters.equal_to(self.catalog, name, self._known_ids(wanted) if name == "id" else wanted)
        if episodes is not None:
            chosen &= filters.matching(self.catalog, "id", filters.as_list(episodes))
        if names := filters.as_list(has):
            chosen &= filters.having(self.catalog, names)
        if expression is not None:
            try:
                kept = self.catalog.filter(expression)["id"].to_pylist()
            except (pa.ArrowException, TypeError) as error:
                raise UsageError(
                    f"The expression does not fit the catalog: {str(error).splitlines()[0][:200]}"
                ) from None
            chosen &= filters.equal_to(self.catalog, "id", kept)
        return self.where(chosen)

    def _known_ids(self, wanted: Any) -> list[str]:
        """An id that the store has outside this selection is no mistake: conditions narrow each other."""
        given = wanted.to_pylist() if isinstance(wanted, pa.Array | pa.ChunkedArray) else wanted
        items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if wrong := [item for item in items if not isinstance(item, str)]:
            raise UsageError(f"id takes ids, which are text, not {wrong[0]!r:.80}.")
        ids, known = [normal_name(item) for item in items], set(self.catalog["id"].to_pylist())
        for storage in self.opened.storages:
            if not known.issuperset(ids):
                known.update(take_snapshot(storage).catalog["id"].to_pylist())
        if unknown := list(dict.fromkeys(each for each in ids if each not in known)):
            named = ", ".join(map(repr, unknown[:_MOST_NAMED])) + (", ..." if len(unknown) > _MOST_NAMED else "")
            raise UnknownKeyError(
                f"{self.name} lacks {counted(len(unknown), 'episode')} that id= names: {named}. "
                f"{suggest(unknown[0], sorted(known)[:5000], most=3)}"
            )
        return ids

    def episode(self, number: int) -> EpisodeReader:
        return self.opened.episode(self.catalog, number)

    def where(self, chosen: Array, part: filters.Part = None) -> "Selection":
        return Selection(self.opened, self.catalog.filter(pa.array(chosen)).combine_chunks(), part or self.part)

    def included(self, what: str, stacklevel: int = 2) -> "Selection":
        """Without the episodes that a user has excluded. `what` is told to leave them out."""
        is_excluded = self.catalog["excluded"].to_numpy()
        if not (count := int(is_excluded.sum())):
            return self
        message = f"{what}: left out {counted(count, 'excluded episode')}, of {len(self):,}."
        warnings.warn(message, stacklevel=stacklevel + 1)
        return self.where(~is_excluded)

    def withheld_mask(self, number: int) -> Array:
        """The episode's rows that lie on the other side of the source's split."""
        row = self.catalog.slice(number, 1)
        return spans.to_mask(filters.withheld(row, self.part)[1], row["frames"][0].as_py())

    def good_mask(self, number: int) -> Array:
        data = self.episode(number)
        return np.asarray(~spans.to_mask(data.bad_rows, data.frames) & ~self.withheld_mask(number))

    def number_of(self, episode_id: str) -> int | None:
        ids, wanted = self.catalog["id"], normal_name(episode_id)
        number = bisect_left(range(len(ids)), wanted, key=lambda number: ids[number].as_py())
        return number if number < len(ids) and ids[number].as_py() == wanted else None
