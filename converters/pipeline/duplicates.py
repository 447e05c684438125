"""Episodes of a store that are one recording under several ids. They share a `recording`, so no split parts them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

from ...schema.errors import StoreError
from ...schema.record import Record
from ...schema.snapshot import read_record
from ..writing.content import Content
from ..writing.remembering import remember
from ..writing.transaction import Transaction

_MOST_COMPARED = 8


class Duplicates:
    def __init__(self, writing: Transaction) -> None:
        self._writing = writing

    @cached_property
    def _by_digest(self) -> dict[str, dict[str, None]]:
        """The ids in the order in which they came. One that has other content by now may linger."""
        ids: dict[str, dict[str, None]] = defaultdict(dict)
        for row in self._writing.before.catalog.select(["id", "content_digest"]).to_pylist():
            ids[row["content_digest"]][row["id"]] = None
        return ids

    @cached_property
    def _without_digest(self) -> dict[int, list[str]]:
        """Those that earlier releases wrote, by their length. Each is read only once a new episode has that length."""
        ids: dict[int, list[str]] = defaultdict(list)
        for row in self._writing.before.catalog.select(["id", "frames", "content_digest"]).to_pylist():
            ids[row["frames"]] += [] if row["content_digest"] else [row["id"]]
        return ids

    def add(self, record: Record) -> None:
        self._by_digest[record.content_digest or ""].setdefault(record.id)

    def record(self, episode_id: str) -> Record:
        return read_record(self._writing.storage, self._writing.stored(episode_id, "record"))[0]

    def _candidates(self, digest: str, frames: int) -> list[str]:
        for episode_id in reversed(self._without_digest.pop(frames, [])):
            if self._writing.stored(episode_id, "content_digest"):  # it has been repaired since
                continue
            with suppress(StoreError):
                own = Content(self._writing.storage, self.record(episode_id)).digest()
                self._by_digest[own] = {episode_id: None} | self._by_digest[own]
        return [
            each for each in self._by_digest[digest] if self._writing.stored(each, "content_digest") in (None, digest)
        ]

    def of(self, record: Record) -> Iterator[Record]:
        """The stored episodes under other ids that are this recording."""
        content = Content(self._writing.storage, record)
        others = (
            each
            for each in self._candidates(record.content_digest or content.digest(), record.frames)
            if each != record.id
        )
        for episode_id in islice(others, _MOST_COMPARED):
            with suppress(StoreError):
                if content.is_recording_of(Content(self._writing.storage, other := self.record(episode_id))):
                    yield other

    def unite(self, converted: list[str], others: list[str]) -> Iterator[tuple[str, str]]:
        """Give each duplicate among these the `recording` of the first to come, and tell both ids.

        The others are looked at too, since a repair has just given them a digest, or a run was killed before this.
        """
        stored, is_new = self._writing.stored, set(converted)
        ids = [each for each in [*sorted(others), *sorted(converted)] if self._writing.holds(each)]
        for episode_id in ids:  # in this order, and not in that in which the workers ended
            if digest := stored(episode_id, "content_digest"):
                if episode_id in is_new:
                    self._by_digest[digest].pop(episode_id, None)
                self._by_digest[digest].setdefault(episode_id)
        for episode_id in ids:
            if not (digest := stored(episode_id, "content_digest")):
                continue
            alike = self._candidates(digest, stored(episode_id, "frames") if episode_id in is_new else 0)
            earlier = alike[: min(alike.index(episode_id), _MOST_COMPARED)]
            if not earlier or stored(episode_id, "recording") in {stored(each, "recording") for each in earlier}:
                continue
            with suppress(StoreError):
                if first := next((each for each in self.of(self.record(episode_id)) if each.id in earlier), None):
                    remember(self._writing, episode_id, None, {"recording": first.recording})
                    yield episode_id, first.id
