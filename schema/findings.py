"""What the checks have found in a store, as its history keeps it.

A call that changes the findings writes all of them into one file, named after its own number. The marker and each
later call name the file that counts. The records stay as they are, so a check makes no link or copy stale. Like the
log, the file holds no user's text, so a removal has nothing to erase in it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from epireel.schema import history, layout, past, spans
from epireel.schema.errors import DamageError, MissingFileError
from epireel.schema.record import Count, Record, Row, to_fields
from epireel.schema.record_file import decode_fields, encode_record
from epireel.schema.snapshot import Marker, take_snapshot
from epireel.schema.storage import Storage

DUPLICATE, LAGS = "duplicate", "lags"


class Finding(Struct, frozen=True, omit_defaults=True):
    """A fault in some rows of one episode. If it `spoils`, those rows are invalid for training."""

    check: str
    key: str | None
    start: Row
    stop: Row
    spoils: bool
    value: float
    limit: float
    detail: str | None = None
    """The elements of a vector, or the other stream or episode."""

    @property
    def reason(self) -> str:
        return f"{self.check}:{self.key}" if self.key else self.check


class CheckedEpisode(Struct, frozen=True, omit_defaults=True, kw_only=True):
    at: Count
    arrays: str
    """Those that were checked. If the episode has others, its findings are out of date."""
    fingerprint: str
    frames: Row
    shifts: dict[str, int] = {}
    limits: dict[str, float] = {}
    """Those that differ from the defaults."""
    findings: list[Finding] = []
    """Also those that were dismissed or marked."""
    groups: list[str] = []
    copied: bool = False
    """It came from another store."""

    @property
    def repeats(self) -> list[Finding]:
        return [each for each in self.findings if each.check == DUPLICATE]

    def is_of(self, record: Record) -> bool:
        """Whether the episode still is the recording that was checked."""
        return self.fingerprint in record.lineage

    def moved_to(self, record: Record) -> "CheckedEpisode":
        """With its findings on the rows that show their frames now. It has none if the recording is another."""
        if record.arrays == self.arrays:
            return self
        findings = []
        for each in self.findings if self.is_of(record) else ():
            then, now = self.shifts.get(each.key or "", 0), record.shift_of(each.key)
            # At another rate, they keep their share of the episode.
            start = (each.start + then) * record.frames // self.frames
            stop = -(-(each.stop + then) * record.frames // self.frames)
            pairs = spans.within(record.frames, [(start - now, stop - now)])
            findings += [replace(each, start=first, stop=last) for first, last in pairs]
        return replace(self, arrays="", frames=record.frames, shifts=record.labels.totals, findings=findings)


class CheckedGroup(Struct, frozen=True, omit_defaults=True):
    """What was found over several episodes at once. They name it in their `groups`."""

    of: str
    """`lags`, or the vector whose values were compared."""
    by: list[str]
    """The catalog's columns in which its episodes agree."""
    findings: list[Finding] = []
    lags: list[dict[str, Any]] = []
    outdated: bool = False
    """One of its episodes has changed, and was checked again without the others."""


class Findings(Struct, frozen=True):
    episodes: dict[str, CheckedEpisode] = {}
    groups: dict[str, CheckedGroup] = {}

    def members(self) -> dict[str, list[str]]:
        members = defaultdict(list)
        for episode_id, checked in self.episodes.items():
            for group in checked.groups:
                members[group].append(episode_id)
        return members

    def of(self, ids: Collection[str]) -> "Findings":
        episodes = {name: self.episodes[name] for name in sorted(ids) if name in self.episodes}
        used = {group for each in episodes.values() for group in each.groups}
        return Findings(episodes, {group: self.groups[group] for group in sorted(used)})

    def updated(self, new: "Findings") -> "Findings":
        """A result over many episodes stays until all of them are checked again: a part of them says less."""
        staying = {
            name: set(ids) for name, ids in self.members().items() if any(each not in new.episodes for each in ids)
        }
        groups = self.groups | new.groups
        for name, ids in staying.items():
            if any(new.episodes[each].arrays != self.episodes[each].arrays for each in ids & new.episodes.keys()):
                groups[name] = replace(groups[name], outdated=True)

        def is_covered(name: str, ids: list[str]) -> bool:
            own, others = groups[name], self.episodes[ids[0]].groups if ids[0] in self.episodes else []
            alike = (each for each in others if (groups[each].of, groups[each].by) == (own.of, own.by))
            return any(not groups[each].outdated and staying.get(each, set()).issuperset(ids) for each in alike)

        covered = {name for name, ids in new.members().items() if is_covered(name, ids)}
        episodes = dict(self.episodes)
        for episode_id, checked in new.episodes.items():
            before = episodes.get(episode_id)
            own = set(checked.groups) - covered | {
                each for each in (before.groups if before else ()) if each in staying
            }
            checked = replace(checked, groups=sorted(own))
            episodes[episode_id] = before if before and before == replace(checked, at=before.at) else checked
        return Findings(episodes, groups).of(episodes)

    def renamed(self, new_id: Callable[[str], str]) -> "Findings":
        """With other ids for the episodes that its results mention."""

        def finding(each: Finding) -> Finding:
            return replace(each, detail=new_id(each.detail or "")) if each.check == DUPLICATE else each

        def lag(row: dict[str, Any]) -> dict[str, Any]:
            return row | {"parts": [part | {"episodes": list(map(new_id, part["episodes"]))} for part in row["parts"]]}

        return Findings(
            {name: replace(each, findings=list(map(finding, each.findings))) for name, each in self.episodes.items()},
            {name: replace(each, lags=list(map(lag, each.lags))) for name, each in self.groups.items()},
        )


def encode_findings(findings: Findings) -> bytes:
    return encode_record(to_fields(findings))


def decode_findings(data: bytes, where: str) -> Findings:
    try:
        return msgspec.convert(decode_fields(data, where), Findings)
    except msgspec.ValidationError as error:
        raise DamageError(f"{where} does not hold findings: {error}") from None


def read_findings(storage: Storage, number: int) -> Findings:
    """Those that call `number` wrote. 0 stands for none."""
    if not number:
        return Findings()
    path = layout.findings_path(number)
    try:
        return decode_findings(storage.get(path), storage.where(path))
    except MissingFileError:
        raise DamageError(f"{storage.where(path)} was pruned or is lost") from None


def newest_number(storage: Storage, marker: Marker | None) -> int:
    """The call whose findings count now. The marker may be lost, or from an earlier release."""
    if marker and marker.findings is not None:
        return marker.findings
    return _number_after(storage, history.last_number(storage))


def number_at(storage: Storage, version: str) -> int:
    """The call whose findings counted at that version."""
    if number := history.number_in(version):
        return _number_after(storage, number)
    now = take_snapshot(storage)  # an earlier release has made that version, before or after a check
    following = (call.earlier_findings for call in past.calls(storage, now) if call.follows == version)
    return next(following, newest_number(storage, now.marker))


def _number_after(storage: Storage, call: int) -> int:
    return next((each.findings for each in history.calls_from(storage, call)), 0)
