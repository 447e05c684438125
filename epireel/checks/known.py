"""What the checks know of a store's episodes now, for pages, plots and export. Nothing is decoded.

A finding is *open* while some of its rows are neither bad nor dismissed. It is *out of date* once its episode was
shifted or converted again. It then still counts, on the rows that show its frames, until the next check.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from epireel.checks import cache, keeping
from epireel.checks.duplicates import Duplicates
from epireel.checks.lags import Group, group_of
from epireel.checks.marks import undismissed
from epireel.common.text import printable
from epireel.readers.episode import Episode
from epireel.readers.opened import OpenStore
from epireel.readers.store import Store
from epireel.schema import catalog, spans
from epireel.schema.errors import DamageError, EpireelError, StoreError
from epireel.schema.findings import DUPLICATE, LAGS, CheckedGroup, Finding, Findings
from epireel.schema.past import snapshot_at

_EPISODE_BYTES = 1500
_NEEDED_COLUMNS = ("id", "record", "arrays", "frames", "keys", "bad_intervals", "dismissed_checks")


class Standing(StrEnum):
    UNCHECKED = "not checked"
    CURRENT = "checked"
    OUTDATED = "out of date"


class Known(NamedTuple):
    standing: Standing
    findings: list[Finding]
    """The open ones, by their first row."""


class GroupResult(NamedTuple):
    """It is about all the episodes that were checked together, whichever of them are selected."""

    group: Group
    episodes: list[str]
    is_outdated: bool
    findings: list[Finding]
    """About values that never or hardly vary. They have no rows."""
    lags: list[dict[str, Any]]
    """As in `CheckSummary.lags`."""


class DuplicateSet(NamedTuple):
    episodes: list[Episode]
    """All that are alike, whichever of them are selected."""
    spoils: bool
    """They have different outcomes."""


class StoreFindings:
    """Those of one open store. Get it from `findings_in`."""

    def __init__(self, opened: OpenStore, findings: Findings) -> None:
        self._opened, self.findings = opened, findings

    def of(self, episode: Episode, duplicates: Duplicates | None = None) -> Known:
        """`duplicates` may span more stores than this one."""
        if (checked := self.findings.episodes.get(episode.id)) is None:
            found, standing = [], Standing.UNCHECKED
        else:
            standing = Standing.CURRENT if checked.arrays == episode.row["arrays"] else Standing.OUTDATED
            moved = checked.moved_to(episode.record) if standing == Standing.OUTDATED and checked.findings else checked
            found = [each for each in moved.findings if each.check != DUPLICATE]
        left = undismissed(episode, [*found, *filter(None, [(duplicates or self._duplicates).of(episode.id)])])
        if episode.row["bad_intervals"]:
            left = (each for each in left if len(spans.gaps(episode.bad_rows, each.start, each.stop)))
        return Known(standing, sorted(left, key=lambda each: each.start))

    def groups_with(self, ids: set[str]) -> Iterator[GroupResult]:
        for name, members in self.findings.members().items():
            group = self.findings.groups[name]
            if (group.findings or group.lags) and not ids.isdisjoint(members):
                yield from self._result(group, members)

    def duplicate_sets_with(self, ids: set[str]) -> Iterator[DuplicateSet]:
        for name, family in self._duplicates.families.items():
            if name == next(iter(family)) and not ids.isdisjoint(family):
                alike = self._duplicates.alike(family)
                if found := [each for one in alike for each in self.of(one).findings if each.check == DUPLICATE]:
                    yield DuplicateSet(alike, any(each.spoils for each in found))

    def _result(self, group: CheckedGroup, members: list[str]) -> Iterator[GroupResult]:
        table = self.whole.catalog
        numbers = [self._numbers[each] for each in members if each in self._numbers]
        if not numbers or not set(group.by) <= set(table.column_names):  # they were removed, or a field was unset
            return
        rows = table.select(list({"id", "arrays", *group.by})).take(numbers).to_pylist()
        named, ids = group_of(rows[0], group.by), [row["id"] for row in rows]
        is_outdated = group.outdated or any(
            row["arrays"] != self.findings.episodes[row["id"]].arrays
            or (group.of == LAGS and group_of(row, group.by) != named)
            for row in rows
        )
        lags = [lag | {"group": named, "parts": list(self._present(lag["parts"]))} for lag in group.lags]
        yield GroupResult(named, ids, is_outdated, group.findings, lags)

    def _present(self, parts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for part in parts:
            if ids := [each for each in part["episodes"] if each in self._numbers]:
                yield part | {"episodes": ids}

    def episode(self, episode_id: str) -> Episode | None:
        return self.whole.episode(self._numbers[episode_id]) if episode_id in self._numbers else None

    @cached_property
    def _duplicates(self) -> Duplicates:
        return duplicates_in([self])

    @cached_property
    def whole(self) -> Store:
        """With the episodes that a selection lacks."""
        try:
            table = snapshot_at(self._opened.storage, self._opened.version).catalog
        except EpireelError:  # that version was pruned
            table = self._opened.whole_catalog()
        return Store(self._opened, catalog.with_fields(table))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.whole.catalog["id"].to_pylist())}


def duplicates_in(stores: list[StoreFindings]) -> Duplicates:
    """An id that several have is the first one's."""
    checked = {name: each for store in reversed(stores) for name, each in store.findings.episodes.items()}
    return Duplicates(checked, lambda name: next(filter(None, (store.episode(name) for store in stores)), None))


def findings_stamp(opened: OpenStore) -> tuple[int, int | None]:
    """It changes whenever the findings do."""
    return keeping.number_in_force(opened), cache.findings_stamp(opened)


def findings_in(opened: OpenStore) -> StoreFindings:
    """Raises DamageError if their file is lost or damaged."""
    stamp = findings_stamp(opened)
    try:
        return opened.cache.get(
            ("findings", opened.storage.name, stamp),
            lambda: StoreFindings(opened, keeping.load(opened, stamp[0])),
            lambda found: _EPISODE_BYTES * min(len(found.findings.episodes), 20_000),
        )
    except DamageError as error:
        raise DamageError(f"The findings cannot be read: {error.args[0]}. Run `epireel check` again.") from None


def _to_show(opened: OpenStore) -> StoreFindings:
    """An episode is still worth showing without them."""
    try:
        return findings_in(opened)
    except DamageError as error:
        warnings.warn(printable(str(error)), stacklevel=4)
        return StoreFindings(opened, Findings())


def known_of(episode: Episode) -> Known:
    return _to_show(episode.opened).of(episode)


def known_by_episode(store: Store) -> dict[str, Known]:
    """For each of its episodes. It reads the records only of those that were changed or have a dismissal."""
    known = dict.fromkeys(store.catalog["id"].to_pylist(), Known(Standing.UNCHECKED, []))
    for part in store.by_store():
        opened = part.opened.members[0]
        if (found := _to_show(opened)).findings.episodes:
            for row in part.catalog.select(_NEEDED_COLUMNS).to_pylist():
                known[row["id"]] = Known(Standing.OUTDATED, [])
                with suppress(StoreError):  # its page says what is damaged
                    known[row["id"]] = found.of(Episode(opened, row))
    return known


def duplicate_sets(store: Store) -> list[DuplicateSet]:
    """The sets with an open finding that any of its episodes is in."""
    found = [
        each
        for part in store.by_store()
        for each in _to_show(part.opened.members[0]).duplicate_sets_with(set(part.catalog["id"].to_pylist()))
    ]
    return sorted(found, key=lambda each: each.episodes[0].id)


def group_results(store: Store) -> list[GroupResult]:
    """Those that any of its episodes had a part in."""
    results = [
        result
        for part in store.by_store()
        for result in _to_show(part.opened.members[0]).groups_with(set(part.catalog["id"].to_pylist()))
    ]
    return sorted(results, key=lambda each: (each.group.name, each.episodes[0]))
