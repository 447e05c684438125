"""Finding a recording among a store's episodes and its removed ones, by content and whatever its id.

Duplicates, and pieces of one recording, get the same `recording`, so that no split separates them. Digests give the
candidates, and `Content.is_recording_of` confirms them. A piece of under a third may be missed. Pieces that share no
rows are found only if they name their `recording` themselves, as exports do.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from heapq import nsmallest
from typing import Any

import pyarrow.compute as pc
from msgspec.structs import replace

from epireel.converters.writing.content import DIGEST_FIELDS, Content
from epireel.converters.writing.side_files import readable_removals, removed_by_users
from epireel.converters.writing.transaction import NewRecord, Transaction
from epireel.schema import FORMAT_VERSION, layout
from epireel.schema.errors import DamageError, MissingFileError, StoreError
from epireel.schema.migrations.conversions import ids_without_digests
from epireel.schema.record import Record, Removal, Requirement

_MOST_COMPARED = 8
_AMENDED_AT_ONCE = 64
_MOST_PER_WORD = 64
"""A word that more episodes share tells none apart. Without a limit, finding them would take quadratic time."""


class Duplicates:
    def __init__(self, writing: Transaction) -> None:
        self._writing = writing
        self._arrivals: dict[str, int] = {}
        """The order in which this transaction added its episodes."""
        self._compared: dict[frozenset[str], bool] = {}
        """For pairs of written episodes, by their `arrays`, whether they are one recording. Comparing decodes."""

    def add(self, episode_id: str) -> None:
        """Make a stored episode findable by the digests that it has now."""
        _list_under_words(self._ids_by_word, episode_id, self._stored_digests(episode_id))

    def of(self, record: Record) -> Iterator[Record]:
        """The stored episodes under other ids that are this recording."""
        if record.content_digest:
            digests = {name: getattr(record, name) for name in DIGEST_FIELDS}
        else:
            digests = Content(self._writing.storage, record).digests()
        return self._confirmed(record, self._best(self._shared_words(record.id, digests, record.frames)))

    def unite(self, converted: list[str], others: list[str], is_repair: bool) -> Iterator[tuple[str, str]]:
        """Give each duplicate among these the `recording` of the episode that came first. Yields both ids."""
        stored = self._writing.stored
        for episode_id in sorted(converted):  # and not in the order in which the workers ended
            if not is_repair or layout.record_number(stored(episode_id, "record")) == 1:
                self._arrivals[episode_id] = len(self._arrivals)
        ids = [each for each in [*others, *converted] if self._writing.holds(each)]
        cuts = defaultdict(list)
        for episode_id in ids:
            cuts[layout.uncut_id(episode_id)].append(episode_id)
            if is_repair:
                self.add(episode_id)
        waiting: dict[str, NewRecord] = {}

        def recording(episode_id: str) -> Any:
            return waiting[episode_id].record.recording if episode_id in waiting else stored(episode_id, "recording")

        def commit() -> None:
            group = list(waiting.values())
            waiting.clear()
            self._writing.commit_all(group, is_noticed=False)

        try:
            for episode_id in sorted(ids, key=self._rank):
                shared = self._shared_words(episode_id, self._stored_digests(episode_id), stored(episode_id, "frames"))
                rank = self._rank(episode_id)
                earlier = self._best({other: count for other, count in shared.items() if self._rank(other) < rank})
                if not earlier or recording(episode_id) in set(map(recording, earlier)):
                    continue
                with suppress(MissingFileError, DamageError):
                    record, fields = self._writing.read(episode_id)
                    if first := next(self._confirmed(record, earlier, by_checksums=True), None):
                        name = recording(first.id)
                        for cut in cuts[layout.uncut_id(episode_id)]:  # no split may part those either
                            with suppress(StoreError):  # verify reports it
                                own = fields if cut == episode_id else self._writing.read(cut)[1]
                                if name != recording(cut):
                                    waiting[cut] = self._writing.checked(own | {"recording": name})
                        yield episode_id, first.id
                if len(waiting) >= _AMENDED_AT_ONCE:
                    commit()
        finally:
            commit()

    @cached_property
    def _ids_by_word(self) -> dict[str, set[str]]:
        """By digest and by each word of the sketch. An id that has other content by now may still be listed."""
        ids = defaultdict[str, set[str]](set)
        for row in self._writing.before.catalog.select(["id", *DIGEST_FIELDS]).to_pylist():
            _list_under_words(ids, row["id"], row)
        return ids

    @cached_property
    def _unindexed(self) -> dict[int, list[str]]:
        """By length. Their digests are computed only when a new episode has that length."""
        return ids_without_digests(self._writing.before.catalog)

    def _stored_digests(self, episode_id: str) -> dict[str, Any]:
        return {name: self._writing.stored(episode_id, name) for name in DIGEST_FIELDS}

    def _rank(self, episode_id: str) -> tuple[int, str]:
        """Episodes of earlier transactions come first, in the order of their ids."""
        return self._arrivals.get(episode_id, -1), episode_id

    def _shared_words(self, episode_id: str, digests: Mapping[str, Any], frames: int) -> Counter[str]:
        """How many of these words each other episode has."""
        for other in self._unindexed.pop(frames, []):
            with suppress(StoreError):
                theirs = self._stored_digests(other)
                if not theirs["content_digest"]:
                    theirs = Content(self._writing.storage, self._writing.read(other)[0]).digests()
                _list_under_words(self._ids_by_word, other, theirs)
        shared = Counter(other for word in _words(digests) for other in self._ids_by_word.get(word, ()))
        del shared[episode_id]
        return shared

    def _best(self, shared: Mapping[str, int]) -> list[str]:
        return nsmallest(_MOST_COMPARED, shared, key=lambda other: (-shared[other], self._rank(other)))

    def _confirmed(self, record: Record, candidates: list[str], by_checksums: bool = False) -> Iterator[Record]:
        """With `by_checksums`, an exact copy counts without a look at its files, which may be damaged."""
        content = Content(self._writing.storage, record)
        for episode_id in candidates:
            try:
                other = self._writing.read(episode_id)[0]
                if (pair := frozenset([record.arrays, other.arrays])) not in self._compared:
                    theirs = Content(self._writing.storage, other)
                    is_copy = by_checksums and content.is_copy_of(theirs)
                    self._compared[pair] = is_copy or content.is_recording_of(theirs)
            except StoreError:
                continue
            if self._compared[pair]:
                yield other


class Removals:
    """The episodes that were removed before this transaction began."""

    def __init__(self, writing: Transaction) -> None:
        self._writing, self._paths = writing, removed_by_users(writing.storage, writing.before.removed)

    def has(self, episode_id: str) -> bool:
        return bool(self._paths) and layout.record_key(episode_id) in self._paths

    def read(self, episode_id: str) -> Removal | None:
        """None if there is none, or if it is damaged."""
        paths = [self._paths[layout.record_key(episode_id)]] if self.has(episode_id) else []
        return next(readable_removals(self._writing.storage, paths), None)

    @cached_property
    def readable(self) -> list[Removal]:
        return list(readable_removals(self._writing.storage, self._paths.values()))

    def cuts_of(self, episode_id: str) -> list[str]:
        """The stored and the removed episodes that a mapping has cut from the recording with this id."""
        return self._cuts.get(episode_id, [])

    @cached_property
    def _cuts(self) -> dict[str, list[str]]:
        ids, cuts = self._writing.before.catalog["id"], defaultdict(list)
        stored = ids.filter(pc.match_substring(ids, layout.CUT)).to_pylist()
        for name in [*stored, *(removal.id for removal in self.readable)]:
            if layout.uncut_id(name) != name:
                cuts[name.rpartition(layout.CUT)[0]].append(name)
        return cuts

    def of(self, record: Record, is_loose: bool, is_restored: Callable[[str], bool]) -> Removal | None:
        """The removal with the same values and packets. With `is_loose`, it may be encoded again or trimmed."""
        if is_restored(record.id):
            return None
        words = set((record.content_sketch or "").split())
        for removal in self.readable:
            is_same = removal.content_digest == record.content_digest
            if is_loose:
                is_same |= 2 * len(words.intersection((removal.content_sketch or "").split())) > len(words)
            elif is_same:
                is_same = removal.pictures_digest == Content(self._writing.storage, record).pictures_digest()
            if is_same and not is_restored(removal.id):
                return removal
        return None

    def amend(self, episode_id: str, fields: Mapping[str, str]) -> None:
        if (removal := self.read(episode_id)) and (amended := replace(removal, **fields)) != removal:
            self._writing.remove(amended)

    def supersede(self, episode_id: str) -> None:
        """Take an episode out of the store, and erase nothing."""
        stamp, content = (self._writing.stored(episode_id, name) for name in ("stamp", "fingerprint"))
        fields: dict[str, Any] = {"id": episode_id, "at": self._writing.call.at, "stamp": stamp, "lineage": [content]}
        requires = [Requirement.REMOVED.value]
        self._writing.remove(Removal(format_version=FORMAT_VERSION, requires=requires, superseded=True, **fields))

    def make_room_for(self, record: Record) -> None:
        """If another recording takes a removed episode's id, keep the removal under an id that no recording has."""
        removal = None if self._writing.holds(record.id) else self.read(record.id)
        if removal and removal.content_digest and removal.content_digest != record.content_digest:
            self._writing.remove(replace(removal, id=f"{removal.id} (formerly, {removal.content_digest:.8})"))


def amend_record(writing: Transaction, episode_id: str, changes: Mapping[str, Any], stamp: str | None = None) -> None:
    """Note what a run has learnt of a stored episode. Its labels and its data do not change."""
    try:
        record, fields = writing.read(episode_id)
    except StoreError:
        return  # verify reports it
    amended = fields | {"fingerprint": fields["fingerprint"] | {"stamp": stamp or record.fingerprint.stamp}, **changes}
    if amended != fields:
        writing.commit(amended, is_noticed=False)


def _list_under_words(ids: dict[str, set[str]], episode_id: str, digests: Mapping[str, Any]) -> None:
    for word in _words(digests):
        if len(ids[word]) < _MOST_PER_WORD:
            ids[word].add(episode_id)


def _words(digests: Mapping[str, Any]) -> list[str]:
    return [word for name in DIGEST_FIELDS for word in (digests.get(name) or "").split()]
