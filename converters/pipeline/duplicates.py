"""Episodes of a store that are one recording, twice or in pieces. They share a `recording`, so no split parts them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from heapq import nsmallest
from typing import Any

from epireel.converters.writing.content import MARKS, Content
from epireel.converters.writing.labels import remember
from epireel.converters.writing.transaction import Transaction
from epireel.schema import layout
from epireel.schema.errors import DamageError, MissingFileError, StoreError
from epireel.schema.record import Record
from epireel.schema.snapshot import read_record

_MOST_COMPARED = 8


class Duplicates:
    def __init__(self, writing: Transaction) -> None:
        self._writing = writing
        self._ranks: dict[str, int] = {}
        """The order in which episodes came, for those of this transaction. The others are earlier, and go by id."""

    @cached_property
    def _by_mark(self) -> dict[str, set[str]]:
        """By digest and by each word of the sketch. An id that has other content by now may linger."""
        ids = defaultdict(set)
        for row in self._writing.before.catalog.select(["id", *MARKS]).to_pylist():
            for mark in _marks_in(row):
                ids[mark].add(row["id"])
        return ids

    @cached_property
    def _unmarked(self) -> dict[int, list[str]]:
        """Those that earlier releases wrote, by their length. Each is read only once a new episode has that length."""
        ids: dict[int, list[str]] = defaultdict(list)
        for row in self._writing.before.catalog.select(["id", "frames", "content_digest"]).to_pylist():
            ids[row["frames"]] += [] if row["content_digest"] else [row["id"]]
        return ids

    def add(self, episode_id: str, marks: Mapping[str, Any] | None = None) -> None:
        """By default with the marks that the catalog has for it now."""
        for mark in _marks_in(marks or self._marks(episode_id)):
            self._by_mark[mark].add(episode_id)

    def _marks(self, episode_id: str) -> dict[str, Any]:
        return {name: self._writing.stored(episode_id, name) for name in MARKS}

    def _record(self, episode_id: str) -> Record:
        return read_record(self._writing.storage, self._writing.stored(episode_id, "record"))[0]

    def _candidates(
        self, episode_id: str, marks: Mapping[str, Any], frames: int, before: int | None = None
    ) -> list[str]:
        """Those that have most marks in common, and of those the first to have come."""
        for other in self._unmarked.pop(frames, []):
            with suppress(StoreError):
                known = self._marks(other)
                self.add(
                    other,
                    known if known["content_digest"] else Content(self._writing.storage, self._record(other)).marks(),
                )
        shared = Counter(other for mark in _marks_in(marks) for other in self._by_mark.get(mark, ()))
        del shared[episode_id]
        earlier = (
            other for other in shared if before is None or (self._ranks.get(other, -1), other) < (before, episode_id)
        )
        return nsmallest(_MOST_COMPARED, earlier, key=lambda other: (-shared[other], self._ranks.get(other, -1), other))

    def _confirmed(self, record: Record, candidates: list[str]) -> Iterator[Record]:
        content = Content(self._writing.storage, record)
        for episode_id in candidates:
            with suppress(StoreError):
                if content.is_recording_of(Content(self._writing.storage, other := self._record(episode_id))):
                    yield other

    def of(self, record: Record) -> Iterator[Record]:
        """The stored episodes under other ids that are this recording."""
        marks = {name: getattr(record, name) for name in MARKS}
        marks = marks if record.content_digest else Content(self._writing.storage, record).marks()
        return self._confirmed(record, self._candidates(record.id, marks, record.frames))

    def unite(self, converted: list[str], others: list[str], is_repair: bool) -> Iterator[tuple[str, str]]:
        """Give each duplicate among these the `recording` of the first to come, and tell both ids."""
        stored = self._writing.stored
        for episode_id in sorted(converted):  # and not in the order in which the workers ended
            if not is_repair or layout.record_number(stored(episode_id, "record")) == 1:
                self._ranks[episode_id] = len(self._ranks)
        ids = [each for each in [*others, *converted] if self._writing.holds(each)]
        for episode_id in ids if is_repair else ():
            self.add(episode_id)
        for episode_id in sorted(ids, key=lambda each: (self._ranks.get(each, -1), each)):
            marks, frames = self._marks(episode_id), stored(episode_id, "frames")
            earlier = self._candidates(episode_id, marks, frames, self._ranks.get(episode_id, -1))
            if not earlier or stored(episode_id, "recording") in {stored(each, "recording") for each in earlier}:
                continue
            with suppress(MissingFileError, DamageError):
                if first := next(self._confirmed(self._record(episode_id), earlier), None):
                    remember(self._writing, episode_id, None, {"recording": first.recording})
                    yield episode_id, first.id


def _marks_in(row: Mapping[str, Any]) -> list[str]:
    return [word for name in MARKS for word in (row.get(name) or "").split()]
