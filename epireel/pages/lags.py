"""What the measured lags come to: a sentence for each that is over its limit, and the command that removes it."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from epireel.checks.known import GroupResult, group_results
from epireel.checks.lags import can_be_removed, shift_flags
from epireel.common.text import counted, printable
from epireel.pages.overview import title_of
from epireel.readers.store import Store

Lag = dict[str, Any]


class Fault(NamedTuple):
    sentence: str
    command: str | None = None
    why_no_command: str | None = None


class Lags(NamedTuple):
    groups: list[GroupResult]
    faults: list[Fault]
    outdated: list[str]
    """A sentence for each group that is out of date."""
    verdict: str | None
    """The answer if there is no fault. None if all lags are out of date."""
    remarks: list[str]


def lags_of(store: Store) -> Lags:
    """Each is of all the episodes that were checked together, so a selection changes no lag and no command."""
    groups, faults = list[GroupResult](), list[Fault]()
    for part in store.by_store():
        own, shifted = [each for each in group_results(part) if each.lags], set[tuple[str, str]]()
        groups += own
        faults += [fault for each in own if not each.is_outdated for fault in _faults(part, each, shifted)]
    current = [each for each in groups if not each.is_outdated]
    outdated = [_outdated(each) for each in groups if each.is_outdated]
    remarks = [remark for each in current for remark in _remarks(each, len(groups) > 1)]
    covered = {episode for each in groups for episode in each.episodes}
    if groups and (others := len(set(store.catalog["id"].to_pylist()) - covered)):
        remarks.append(f"No lag has been looked for in {counted(others, 'other episode')}.")
    verdict = None if faults or (outdated and not current) else _verdict(current, bool(outdated))
    return Lags(groups, faults, outdated, verdict, remarks)


def _verdict(groups: list[GroupResult], has_outdated: bool) -> str:
    if not groups:
        return "No lags have been measured. `epireel check` measures them where there are two signals to compare."
    lags, others = [lag for each in groups for lag in each.lags], " other" if has_outdated else ""
    of_streams = [lag for lag in lags if lag["key"] != "state"]
    if any(map(_is_measured, of_streams or lags)):
        return f"No{others} lag{'' if all(map(_is_measured, lags)) else ' that could be measured'} is over its limit."
    return f"No{others} lag{' of a stream' if any(map(_is_measured, lags)) else ''} could be measured."


def _is_measured(lag: Lag) -> bool:
    return lag["frames"] is not None or bool(lag["parts"])


def _remarks(group: GroupResult, is_named: bool) -> Iterator[str]:
    where = f" in {group.group.name}" if is_named else ""
    measured = {lag["key"] for lag in group.lags if _is_measured(lag)}
    if unknown := dict.fromkeys(lag["key"] for lag in group.lags if lag["key"] not in measured):
        yield f"Could not be measured{where}: {', '.join(unknown)}."
    for lag in group.lags:
        if lag["key"] == "state" and lag["frames"] is not None:
            delay = f"The state{where} is {_amount(lag)} than the {lag['against']}"
            yield f"{delay}: that is the controller's delay, and no fault."
        elif lag["parts"] and lag["against"] == "state":
            yield f"For {lag['key']}{where}, {lag['why']}."


def _amount(lag: Lag) -> str:
    frames = abs(lag["frames"])
    return f"{frames:g} frame{'' if frames == 1 else 's'} {'earlier' if lag['frames'] < 0 else 'later'}"


def _over_the_limit(group: GroupResult) -> Iterator[tuple[Lag, Lag | None]]:
    """With the part that is. What follows from a stream's lag against the state is left out."""
    blamed = {lag["key"] for lag in group.lags if lag["wrong"] and lag["against"] == "state"}
    for lag in group.lags:
        if lag["wrong"] and (lag["against"] == "state" or blamed.isdisjoint([lag["key"], lag["against"]])):
            yield from [(lag, part) for part in lag["parts"] if part["wrong"]] if lag["parts"] else [(lag, None)]


def _outdated(group: GroupResult) -> str:
    were = [f"{lag['key']} was {_amount(part or lag)} than {lag['against']}" for lag, part in _over_the_limit(group)]
    return (
        f"The lags of {group.group.name} are out of date: its episodes were shifted or changed since the check"
        f"{', when ' if were else ''}{' and '.join(were)}. Run `epireel check` to measure them again."
    )


def _faults(store: Store, group: GroupResult, shifted: set[tuple[str, str]]) -> Iterator[Fault]:
    """`shifted` collects the streams and episodes of the commands so far."""
    for lag, part in _over_the_limit(group):
        ids, among = (part["episodes"], f"{len(part['episodes']):,} of ") if part else (group.episodes, "")
        sentence = (
            f"{lag['key']} shows events {_amount(part or lag)} than {lag['against']}, in {among}the "
            f"{counted(len(group.episodes), 'episode')} of {group.group.name}. The limit is {lag['limit']:g} frames."
        )
        moved = {(lag["key"], episode) for episode in ids}
        if not can_be_removed(lag, part):
            yield Fault(sentence, None, "Either of the two may be off. Compare them by eye, and shift the one that is.")
        elif at := store.opened.members[0].at:
            yield Fault(sentence, None, f"This is the store at {at}, which may have been shifted since. Omit --at.")
        elif moved & shifted:
            yield Fault(sentence, None, "A command above shifts some of these episodes. Run it, and check again.")
        else:
            shifted |= moved
            name = title_of(store)
            words = [
                "epireel",
                "shift",
                f"./{name}" if name.startswith("-") else name,
                *shift_flags(store, ids, lag, part),
            ]
            yield Fault(sentence, " ".join(map(_quoted, words)))


def _quoted(word: str) -> str:
    """A page shows control characters as escapes, which a shell reads only in $'...'."""
    if printable(word) == word:
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"
