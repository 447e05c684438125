"""Stopping an export or a link at rows that a check has found invalid, while nobody has decided on them."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from glob import escape
from typing import NamedTuple

from epireel.checks.kinds import limit_flags
from epireel.checks.known import Standing, duplicates_in, findings_in
from epireel.common.text import as_lines, counted
from epireel.readers.episode import Episode
from epireel.readers.opened import OpenStore
from epireel.readers.store import Store
from epireel.schema.errors import UsageError
from epireel.schema.findings import DUPLICATE, LAGS, Finding, Findings

_MOST_LISTED = 5
_MOST_IN_A_COMMAND = 20


class OpenFinding(NamedTuple):
    episode: Episode
    finding: Finding
    standing: Standing


def open_findings(store: Store) -> Iterator[OpenFinding]:
    """Those that spoil rows."""
    found = {each.storage.name: findings_in(each) for each in store.opened.members}
    duplicates = duplicates_in(list(found.values()))
    checked = (pair for each in found.values() for pair in each.findings.episodes.items())
    suspects = {name for name, own in checked if any(each.spoils for each in own.findings)}.union(duplicates.families)
    for number, name in enumerate(store.catalog["id"].to_pylist() if suspects else ()):
        if name in suspects:
            episode = store.episode(number)
            standing, findings = found[episode.storage.name].of(episode, duplicates)
            yield from (OpenFinding(episode, each, standing) for each in findings if each.spoils)


def in_rows(found: list[OpenFinding], runs: Mapping[str, list[tuple[int, int]]]) -> list[OpenFinding]:
    """`runs` are by id."""
    return [
        each
        for each in found
        if any(start < each.finding.stop and each.finding.start < stop for start, stop in runs.get(each.episode.id, ()))
    ]


def extent(found: list[OpenFinding]) -> str:
    return f"{counted(len(found), 'finding')} in {counted(len({each.episode.id for each in found}), 'episode')}"


def refusal(found: list[OpenFinding], opening: str, last_resort: str) -> str:
    lines = [f"{opening} rows that `epireel check` has found invalid, and nobody has decided on ({extent(found)}):"]
    for episode, each, standing in found[:_MOST_LISTED]:
        more = [each.detail] if each.check == DUPLICATE else []
        more += ["the episode has changed since"] if standing == Standing.OUTDATED else []
        lines.append(", ".join([f"  {episode.id} rows {each.start}:{each.stop}", each.reason, *filter(None, more)]))
    if len(found) > _MOST_LISTED:
        lines.append(f"  and {len(found) - _MOST_LISTED:,} more")
    obstacles = {each.episode.opened: _obstacle(each.episode.opened) for each in found}
    lines += dict.fromkeys(filter(None, obstacles.values()))
    if changeable := [each for each in found if not obstacles[each.episode.opened]]:
        lines += [f"{purpose}: {shlex.join(['epireel', *words])}" for purpose, words in _commands(changeable)]
        lines.append("In Python, open the store again afterwards.")
    return as_lines([*lines, last_resort])


def _obstacle(opened: OpenStore) -> str | None:
    if opened.at is not None:
        return f"{opened.at} cannot change. Decide on them in the store as it is now."
    try:
        opened.storage.require_writable()
    except UsageError:
        return f"{opened.storage.name} cannot be written. Decide on them in a copy, which `epireel convert` makes."
    return None


def _commands(found: list[OpenFinding]) -> Iterator[tuple[str, list[str]]]:
    yield from _checks_that_mark(found)
    episode, first, _ = found[0]
    label = ["label", episode.storage.name, "--episodes", escape(episode.id)]
    if first.check == DUPLICATE:
        yield f"If the outcome of {episode.id} is the wrong one, correct it, or exclude it", [*label, "--exclude"]
    reason = first.reason if first.key in episode.key_info else first.check  # a mapping may have renamed the key
    yield "To dismiss one", [*label, "--dismiss", f"{reason}@{first.start}:{first.stop}"]
    yield "To look at each, and decide there", ["view", episode.storage.name]


def _checks_that_mark(found: list[OpenFinding]) -> Iterator[tuple[str, list[str]]]:
    """One for each store and each way in which its episodes were checked. Under other limits it would find others."""
    ways = defaultdict[tuple[OpenStore, tuple[str, ...]], dict[str, None]](dict)
    stores = {opened: findings_in(opened) for opened in {each.episode.opened for each in found}}
    for episode, each, _ in found:
        known = stores[episode.opened]
        if each.check != DUPLICATE or each in known.of(episode).findings:  # else its twin is in another store
            by = _by(known.findings, episode.id)
            flags = [
                *limit_flags(known.findings.episodes[episode.id].limits),
                *(["--by", by] if by in episode.row else []),
            ]
            ways[episode.opened, tuple(flags)][episode.id] = None
    for (opened, same_flags), ids in ways.items():
        findings, check = stores[opened].findings, ["check", opened.storage.name, "--mark", *same_flags]
        limits = {tuple(each.limits.items()) for each in findings.episodes.values()}
        if len(ids) > _MOST_IN_A_COMMAND and len(limits) == 1:
            yield "To accept all that the store has, which leaves those rows out", check
        else:
            chosen = [word for each in ids for word in ("--episodes", escape(each))]
            yield f"To accept {'them' if len(ways) == 1 else 'some'}, which leaves those rows out", check + chosen


def _by(findings: Findings, episode_id: str) -> str:
    """The column over which a user has pooled its lags, if any. The default has two."""
    groups = (findings.groups[name] for name in findings.episodes[episode_id].groups)
    return next((each.by[0] for each in groups if each.of == LAGS and len(each.by) == 1), "")
